//! A whole config for plain Envoy: one listener that routes by Host.

mod backend;

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde_json::{Value, json};
use weir_engine::degrade::Detour;
use weir_engine::snapshot::{Policy, Rule, Snapshot, Source};

pub use self::backend::Backend;
use crate::cluster::{self, Address};
use crate::enforcement::{Attached, Claim, Filters, Route};
use crate::proxy::Proxy;
use crate::tuning::Tuning;
use crate::{detour, duration, typed};

/// Where this Envoy stands.
pub struct Site {
    pub listen: SocketAddr,
    pub weir: Address,
    pub tls: Option<TlsFiles>,
    /// The first also serves every host that names no other.
    pub backends: Vec<Backend>,
    /// How many load balancers in front of Envoy append to `x-forwarded-for`.
    pub trusted_hops: u32,
    pub admin: Option<SocketAddr>,
}

/// For the calls to Weir. The paths are on Envoy's machine.
pub struct TlsFiles {
    pub authority: String,
    /// Envoy's own certificate, and its key.
    pub identity: Option<(String, String)>,
}

#[derive(Debug, thiserror::Error)]
pub enum SiteError {
    #[error("backend {0} is given twice")]
    Twice(String),
    #[error("backend {backend} is a target in the namespaces {first} and {second}; name it {backend}.NAMESPACE")]
    Ambiguous { backend: String, first: String, second: String },
}

impl Site {
    pub fn render(&self, snapshot: &Snapshot) -> Result<Value, SiteError> {
        let (mut filters, proxy) = (Filters::default(), Proxy::default());
        let mut clusters = cluster::weir(&self.weir, &proxy).to_vec();
        if let Some(TlsFiles { authority, identity }) = &self.tls {
            let own = identity.iter().map(
                |(chain, key)| json!({"certificate_chain": {"filename": chain}, "private_key": {"filename": key}}),
            );
            let socket = cluster::tls(&self.weir, &json!({"filename": authority}), ("tls_certificates", own.collect()));
            for cluster in &mut clusters {
                cluster["transport_socket"] = socket.clone();
            }
        }
        let mut hosts = Vec::new();
        for (index, backend) in self.backends.iter().enumerate() {
            let name = &backend.name;
            if self.backends[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(SiteError::Twice(name.clone()));
            }
            let (http, grpc) = (format!("http/{name}"), format!("grpc/{name}"));
            let attached = attached(backend, snapshot)?;
            let tunings: Vec<_> = attached.iter().flat_map(|it| Tuning::all_of(it.policy)).collect();
            for cluster in
                [cluster::plain(&http, &backend.address), cluster::http2(&grpc, &backend.address, &json!({}))]
            {
                // The first policy to have a setting has the last word.
                clusters.push(tunings.iter().rev().fold(cluster, |cluster, it| merged(it.to_json(), cluster)));
            }
            let mut domains = backend.domains(&self.backends);
            domains.extend((index == 0).then(|| "*".into()));
            let route = Route::new(&attached, &proxy, |to| self.backend_for(to).is_some());
            // By default none, as in Istio: Envoy's 15 s would cut streams short.
            let timeout = duration(route.timeout.unwrap_or_default());
            filters.add(&route);
            let mut routes = Vec::new();
            for (to, Backend { name, .. }) in route.detours().filter_map(|to| Some((to, self.backend_for(to)?))) {
                let mut for_grpc = detour::route(to, &format!("grpc/{name}"));
                for_grpc["match"]["grpc"] = json!({});
                routes.extend([for_grpc, detour::route(to, &format!("http/{name}"))]);
            }
            routes.extend([
                json!({"match": {"prefix": "/", "grpc": {}}, "route": {"cluster": grpc, "timeout": timeout}}),
                json!({"match": {"prefix": "/"}, "route": {"cluster": http, "timeout": timeout}}),
            ]);
            hosts.push(merged(
                route.to_json(&proxy).into(),
                json!({"name": name, "domains": domains, "routes": routes}),
            ));
        }
        let listener = json!({
            "name": "ingress",
            "address": Address::from(self.listen).to_json(),
            "filter_chains": [{"filters": [self.connection_manager(&filters, &hosts)]}],
        });
        let mut config = json!({"static_resources": {"listeners": [listener], "clusters": clusters}});
        if let Some(admin) = self.admin {
            config["admin"] = json!({"address": Address::from(admin).to_json()});
        }
        Ok(config)
    }

    fn backend_for(&self, to: &Detour) -> Option<&Backend> {
        self.backends.iter().find(|backend| backend.is_named(&to.namespace, &to.service))
    }

    /// What the policies ask for that this config does not give.
    pub fn warnings(&self, snapshot: &Snapshot) -> Vec<String> {
        let mut warnings = Vec::new();
        for policy in &snapshot.policies {
            let mut warn = |text: String| warnings.push(format!("{}: {text}", policy.origin.full_name()));
            if let Some(domain) = policy.domain() {
                warn(format!("domain {domain:?} needs a rate-limit filter of your own"));
            }
            for target in policy.targets() {
                if !self.backends.iter().any(|backend| backend.stands_for(&policy.origin.namespace, target)) {
                    warn(format!("{target} is not limited here; add --backend {}=ADDR", target.name));
                }
            }
            for to in policy.rules.iter().flat_map(detour::all_of).filter(|to| self.backend_for(to).is_none()) {
                warn(format!("nothing is rerouted to {0}; add --backend {0}=ADDR", to.service));
            }
            for text in unverified_sources(policy) {
                warn(text.into());
            }
        }
        warnings.dedup();
        warnings
    }

    fn connection_manager(&self, weirs: &Filters, hosts: &[Value]) -> Value {
        let router = typed("envoy.extensions.filters.http.router.v3.Router", json!({}));
        let mut filters = weirs.to_json(&Proxy::default());
        filters.push(json!({"name": "envoy.filters.http.router", "typed_config": router}));
        let fields = json!({
            "stat_prefix": "ingress",
            // Otherwise the client's address would be whatever it wrote in x-forwarded-for.
            "use_remote_address": true,
            "xff_num_trusted_hops": self.trusted_hops,
            "normalize_path": true,
            "http_filters": filters,
            "route_config": {"ignore_port_in_host_matching": true, "virtual_hosts": hosts},
            "local_reply_config": {"mappers": weirs.mappers()},
        });
        json!({
            "name": "envoy.filters.network.http_connection_manager",
            "typed_config": typed("envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager", fields),
        })
    }
}

fn merged(mut more: Value, mut fields: Value) -> Value {
    for (key, value) in more.as_object_mut().into_iter().flatten() {
        fields[key] = value.take();
    }
    fields
}

fn attached<'a>(backend: &Backend, snapshot: &'a Snapshot) -> Result<Vec<Attached<'a>>, SiteError> {
    let mut home: Option<&str> = None;
    let mut attached = Vec::new();
    for policy in &snapshot.policies {
        let namespace = policy.origin.namespace.as_str();
        let targets: Vec<_> = policy.targets().iter().filter(|target| backend.stands_for(namespace, target)).collect();
        if targets.iter().any(|target| !target.is_gateway()) && *home.get_or_insert(namespace) != namespace {
            let first = home.unwrap_or_default().into();
            return Err(SiteError::Ambiguous { backend: backend.name.clone(), first, second: namespace.into() });
        }
        if !targets.is_empty() {
            let targets =
                targets.iter().map(|target| Claim { name: policy.target_id(target), only_to: vec![] }).collect();
            attached.push(Attached { policy, targets, later: vec![], is_sole: true });
        }
    }
    Ok(attached)
}

fn unverified_sources(policy: &Policy) -> BTreeSet<&'static str> {
    let warnings =
        policy.rules.iter().filter(|rule| !rule.is_keeping()).flat_map(Rule::sources).filter_map(
            |source| match source {
                Source::JwtClaim(_) => {
                    Some("JWT claims are missing until you add a jwt_authn filter; see docs/envoy.md")
                }
                Source::Principal => Some("principals are missing until the listener asks for client certificates"),
                _ => None,
            },
        );
    warnings.collect()
}
