//! Which targets a line was on its way to. A log does not say, so this goes by its host, cluster and route.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;
use std::sync::Arc;

use foldhash::HashMap;
use weir_engine::explain::Pick;
use weir_engine::request;
use weir_engine::snapshot::{Snapshot, Target, TargetKind};

use crate::log::{Field, Line};
use crate::{Error, TargetUse};

/// Clients choose the host, so there may be any number.
const MAX_REMEMBERED: usize = 100_000;
const MAX_REMEMBERED_BYTES: usize = 512;
/// Istio's clusters for the hosts that the mesh does not know.
const UNLISTED: [&str; 3] = ["PassthroughCluster", "BlackHoleCluster", "AllowAnyDynamicDNSCluster"];
const HOSTS_SHOWN: usize = 3;

/// `TARGET=HOST`, where the host `*` stands for every line.
#[derive(Clone, Debug)]
pub struct TargetHosts {
    text: String,
    pick: Pick,
    host: String,
}

impl FromStr for TargetHosts {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (target, host) = text.split_once('=').unwrap_or((text, "*"));
        Ok(Self { text: target.into(), pick: target.parse()?, host: host.to_ascii_lowercase() })
    }
}

struct Known {
    namespace: String,
    target: Target,
    /// A Service has one for its own sidecars, and one for its callers.
    ids: BTreeSet<String>,
    /// What the user has said, in place of any guess.
    hosts: Vec<String>,
    seen_hosts: BTreeSet<String>,
}

/// The lines that have the same targets.
struct Route {
    targets: Vec<usize>,
    ids: Arc<[String]>,
    requests: u64,
}

pub(super) struct Targets {
    known: Vec<Known>,
    namespaces: BTreeSet<String>,
    /// The targets that a name in a line could mean.
    by_name: HashMap<String, Vec<usize>>,
    /// Those that may take a line which does not name them.
    open: Vec<usize>,
    routes: Vec<Route>,
    numbered: HashMap<Vec<usize>, usize>,
    /// By a line's host, cluster and route.
    remembered: HashMap<Vec<u8>, usize>,
    scratch: Vec<u8>,
    strays: BTreeSet<String>,
    /// Whether there are lines from callers, and from the sidecars of what they call.
    has_sides: [bool; 2],
}

/// The name and perhaps the namespace, if a host can be a Service's.
fn service(host: &str, is_namespace: impl Fn(&str) -> bool) -> (&str, Option<&str>) {
    match host.splitn(4, '.').collect::<Vec<_>>()[..] {
        [name, namespace, "svc", ..] => (name, Some(namespace)),
        [name, namespace] if is_namespace(namespace) => (name, Some(namespace)),
        _ => (host.split('.').next().unwrap_or_default(), None),
    }
}

impl Targets {
    pub fn new(snapshot: &Snapshot, given: &[TargetHosts]) -> Result<Self, Error> {
        let mut all = BTreeMap::new();
        for (policy, target) in snapshot.policies.iter().flat_map(|it| it.targets().iter().map(move |to| (it, to))) {
            let (namespace, target) = (policy.origin.namespace.clone(), target.clone());
            let hosts = given.iter().filter(|it| it.pick.names(&target)).map(|it| it.host.clone()).collect();
            let (id, [ids, seen_hosts]) = (policy.target_id(&target), Default::default());
            let known = Known { namespace: namespace.clone(), target: target.clone(), ids, hosts, seen_hosts };
            all.entry((namespace, target.to_string())).or_insert(known).ids.insert(id);
        }
        let known: Vec<_> = all.into_values().collect();
        if let Some(unknown) = given.iter().find(|it| !known.iter().any(|known| it.pick.names(&known.target))) {
            return Err(Error::NoSuchTarget(unknown.text.clone()));
        }
        let mut by_name = HashMap::<_, Vec<_>>::default();
        for (index, known) in known.iter().enumerate().filter(|(_, it)| !it.target.is_gateway()) {
            by_name.entry(known.target.name.clone()).or_default().push(index);
        }
        let is_open = |it: &Known| by_name.len() == 1 || it.target.is_gateway() || !it.hosts.is_empty();
        let open = (0..known.len()).filter(|&index| is_open(&known[index])).collect();
        let (routes, numbered, remembered, scratch, strays, has_sides) = Default::default();
        let namespaces = known.iter().map(|it| it.namespace.clone()).collect();
        Ok(Self { known, namespaces, by_name, open, routes, numbered, remembered, scratch, strays, has_sides })
    }

    pub fn ids_for(&mut self, line: &Line) -> Arc<[String]> {
        let fields = [Field::Authority, Field::Cluster, Field::Route].map(|field| line.get(field).unwrap_or_default());
        self.scratch.clear();
        for field in fields {
            self.scratch.extend_from_slice(field);
            self.scratch.push(b'\n');
        }
        let route = self.remembered.get(&self.scratch).copied().unwrap_or_else(|| {
            let [host, cluster, route] =
                [&*request::host(fields[0]), fields[1], fields[2]].map(|it| String::from_utf8_lossy(it).into_owned());
            let route = self.find(&host, &cluster, &route);
            if self.remembered.len() < MAX_REMEMBERED && self.scratch.len() <= MAX_REMEMBERED_BYTES {
                self.remembered.insert(self.scratch.clone(), route);
            }
            route
        });
        self.routes[route].requests += 1;
        Arc::clone(&self.routes[route].ids)
    }

    fn find(&mut self, host: &str, cluster: &str, route: &str) -> usize {
        // Istio's clusters are `outbound|PORT|SUBSET|HOST`, and its names for HTTPRoutes `NAMESPACE.NAME.RULE`.
        let bound_for = cluster.strip_prefix("outbound|").and_then(|it| it.rsplit('|').next());
        let called = service(bound_for.unwrap_or(host), |name| self.namespaces.contains(name));
        // A Service's cluster has its whole name.
        let is_outside = (bound_for.is_some() || UNLISTED.contains(&cluster)) && called.1.is_none();
        let named_route = route.split('.').nth(1).map(|name| (name, route.split('.').next()));
        let names = [Some(called), named_route];
        self.has_sides[0] |= bound_for.is_some();
        self.has_sides[1] |= cluster.starts_with("inbound|");
        let is_named = |it: &Known| {
            names
                .iter()
                .flatten()
                .any(|(name, space)| *name == it.target.name && space.is_none_or(|s| s == it.namespace))
        };
        let takes = |it: &Known| match it.hosts.as_slice() {
            [] if is_outside && it.target.kind == TargetKind::Service => false,
            [] if it.target.is_gateway() || is_named(it) => true,
            [] => self.by_name.len() == 1 && !(called.1.is_some() && it.target.kind == TargetKind::Service),
            hosts => hosts.iter().any(|wanted| wanted == "*" || wanted == host),
        };
        let meant = names.iter().flatten().filter_map(|(name, _)| self.by_name.get(*name)).flatten();
        let targets: BTreeSet<_> = meant.chain(&self.open).copied().filter(|&it| takes(&self.known[it])).collect();
        let targets: Vec<_> = targets.into_iter().collect();

        let shown: String = host.chars().filter(|it| !it.is_control()).take(80).collect();
        let note = |hosts: &mut BTreeSet<String>| hosts.extend((hosts.len() <= HOSTS_SHOWN).then(|| shown.clone()));
        for &index in &targets {
            note(&mut self.known[index].seen_hosts);
        }
        if targets.is_empty() {
            note(&mut self.strays);
        }
        *self.numbered.entry(targets.clone()).or_insert_with(|| {
            let ids = targets.iter().flat_map(|&index| self.known[index].ids.iter().cloned()).collect();
            self.routes.push(Route { targets, ids, requests: 0 });
            self.routes.len() - 1
        })
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let strays = self.routes.iter().find(|route| route.targets.is_empty()).map(|route| {
            let (count, hosts) = (weir_page::count(route.requests), listed(&self.strays));
            format!("{count} requests were for no policy's target: {hosts}. Give them one with --target NAME=HOST.")
        });
        let twice =
            "There are inbound lines and outbound ones. A request that was logged at both ends is counted twice.";
        let sections = self.known.iter().filter(|it| it.target.section.is_some() && it.hosts.is_empty()).map(|it| {
            format!(
                "{}/{} got the lines of its whole target, since a log does not name a section.",
                it.namespace, it.target
            )
        });
        strays.into_iter().chain(sections).chain((self.has_sides == [true; 2]).then(|| twice.into()))
    }

    pub fn into_uses(self) -> Vec<TargetUse> {
        let new = |it: &Known| TargetUse {
            target: format!("{}/{}", it.namespace, it.target),
            hosts: listed(&it.seen_hosts),
            requests: 0,
        };
        let mut uses: Vec<_> = self.known.iter().map(new).collect();
        for route in &self.routes {
            route.targets.iter().for_each(|&index| uses[index].requests += route.requests);
        }
        uses
    }
}

fn listed(hosts: &BTreeSet<String>) -> String {
    let more = (hosts.len() > HOSTS_SHOWN).then_some("and more");
    hosts.iter().take(HOSTS_SHOWN).map(String::as_str).chain(more).collect::<Vec<_>>().join(", ")
}
