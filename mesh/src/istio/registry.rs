//! Hosts as Istio knows them: whose they are, and which callers see them.

use std::collections::{BTreeSet, HashMap};

use weir_engine::degrade::Detour;

use super::gap::{Gap, Reason};
use super::inventory::Inventory;
use super::objects::{Meta, Object, Port, Service, ServiceEntry};
use super::workload::Workload;

pub struct Registry<'a> {
    inventory: &'a Inventory,
    /// Such as `.svc.cluster.local`.
    suffix: String,
    entries: HashMap<&'a str, Vec<&'a Object<ServiceEntry>>>,
}

/// A host as its callers' sidecars have it.
pub struct Host<'a> {
    /// Those that may carry HTTP.
    pub ports: Vec<&'a Port>,
    pub callers: Vec<Workload>,
    /// Another namespace has a ServiceEntry for the same host.
    pub is_shared: bool,
}

impl<'a> Registry<'a> {
    pub fn new(inventory: &'a Inventory, cluster_domain: &str) -> Self {
        let mut entries: HashMap<_, Vec<_>> = HashMap::new();
        for entry in inventory.entries.iter() {
            entry.spec.hosts.iter().for_each(|host| entries.entry(host.as_str()).or_default().push(entry));
        }
        Self { inventory, suffix: format!(".svc.{cluster_domain}"), entries }
    }

    /// A name with no dot is a Service in `namespace`.
    pub fn full_name(&self, host: &str, namespace: &str) -> String {
        if host.contains(['.', '*']) { host.into() } else { self.service_name(host, namespace) }
    }

    pub fn service_name(&self, name: &str, namespace: &str) -> String {
        format!("{name}.{namespace}{}", self.suffix)
    }

    pub fn service(&self, host: &str) -> Option<&'a Object<Service>> {
        let (name, namespace) = host.strip_suffix(&self.suffix)?.split_once('.')?;
        self.inventory.services.get(namespace, name)
    }

    /// The cluster that a sidecar or a gateway has for it, if there is such a Service and port.
    pub fn cluster(&self, to: &Detour) -> Option<String> {
        let service = self.inventory.services.get(&to.namespace, &to.service)?;
        let host = self.unalias(self.service_name(&to.service, &to.namespace));
        service.spec.ports.iter().any(|port| port.number == to.port).then(|| format!("outbound|{}||{host}", to.port))
    }

    /// Istio sends what is routed to an ExternalName Service to the host that it names.
    pub fn unalias(&self, host: String) -> String {
        let alias = self.service(&host).and_then(|service| service.spec.external_name.as_ref());
        alias.map_or(host, |name| name.trim_end_matches('.').into())
    }

    /// Whether it is a plain name outside the cluster that no ServiceEntry declares.
    pub fn is_undeclared(&self, host: &str) -> bool {
        !host.contains('*') && !host.ends_with(&self.suffix) && !self.entries.contains_key(host)
    }

    /// The host, if it is `namespace`'s own.
    pub fn host(&self, host: &str, namespace: &str) -> Result<Host<'a>, Gap> {
        let foreign = |owner| Err(Reason::RefNotPermitted.because(format!("host {host} belongs to namespace {owner}")));
        if let Some((_, owner)) = host.strip_suffix(&self.suffix).and_then(|rest| rest.rsplit_once('.'))
            && owner != namespace
        {
            return foreign(owner);
        }
        if let Some(service) = self.service(host) {
            let ports = service.spec.ports.iter().filter(|port| port.may_be_http_in_service()).collect();
            let exported = service.meta.annotations.export_to.iter().flat_map(|list| list.split(',')).map(str::trim);
            return Ok(Host { ports, callers: callers(exported, &service.meta), is_shared: false });
        }
        let all = self.entries.get(host).into_iter().flatten();
        let (own, others): (Vec<&Object<_>>, Vec<&Object<_>>) =
            all.partition(|entry| entry.meta.namespace == namespace);
        let Some(first) = own.first() else {
            let unknown = || Err(Reason::NotAttached.because(format!("host {host} is no Service or ServiceEntry")));
            return others.first().map_or_else(unknown, |other| foreign(&other.meta.namespace));
        };
        let ports = own.iter().flat_map(|entry| &entry.spec.ports).filter(|port| port.may_be_http()).collect();
        // A sidecar prefers its own namespace's entry. Elsewhere, which one it takes is Istio's to say.
        let seen_by = match others.as_slice() {
            [] => callers(first.spec.export_to.iter().map(String::as_str), &first.meta),
            _ => vec![Workload::callers(Some(namespace))],
        };
        Ok(Host { ports, callers: seen_by, is_shared: !others.is_empty() })
    }
}

/// The sidecars that an `exportTo` list names.
pub fn callers<'e>(export_to: impl Iterator<Item = &'e str>, owner: &Meta) -> Vec<Workload> {
    let names: BTreeSet<&str> = export_to.collect();
    if names.is_empty() || names.contains("*") {
        return vec![Workload::callers(None)];
    }
    let listed = names.into_iter().filter(|&name| name != "~");
    listed.map(|name| Workload::callers(Some(if name == "." { &owner.namespace } else { name }))).collect()
}

/// Whether the `NAMESPACE` of a `NAMESPACE/HOST`, in a Gateway or Sidecar for `home`, takes in `owner`.
pub fn names_namespace(written: &str, home: &str, owner: &str) -> bool {
    written == "*" || owner == if written == "." { home } else { written }
}

/// The narrower of two hosts that may start with `*`, if one holds the other.
pub fn intersection<'h>(a: &'h str, b: &'h str) -> Option<&'h str> {
    let holds =
        |wide: &str, narrow: &str| wide == narrow || wide.strip_prefix('*').is_some_and(|end| narrow.ends_with(end));
    if holds(a, b) { Some(b) } else { holds(b, a).then_some(a) }
}
