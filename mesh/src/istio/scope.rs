//! Which Services a proxy has a cluster for. A route to any other gives a 503.

use weir_engine::degrade::Detour;

use super::locate::Atlas;
use super::objects::{Egress, Object, Sidecar};
use super::registry::{intersection, names_namespace};
use super::workload::{Side, Spot, Workload};

/// What a `.` in the root namespace's Sidecar stands for, in namespaces that are not the Service's.
const ELSEWHERE: &str = "";

/// What hides a reroute's Service from some of the proxies that have this spot, if anything does.
pub fn hindrance(to: &Detour, (workload, spot): &(Workload, Spot), atlas: &Atlas, root: &str) -> Option<String> {
    let host = atlas.registry.unalias(atlas.registry.service_name(&to.service, &to.namespace));
    let exported = atlas.registry.host(&host, &to.namespace).ok()?.callers;
    let namespaces = match (workload.side, &workload.namespace) {
        (Side::Inbound, _) => return None,
        (Side::Gateway, None) => {
            atlas.pods.of_workload(workload).iter().map(|pod| Some(&*pod.meta.namespace)).collect()
        }
        (_, namespace) => vec![namespace.as_deref()],
    };
    if !namespaces.into_iter().all(|namespace| exported.iter().any(|it| it.covers(&Workload::callers(namespace)))) {
        return Some("its exportTo leaves out some of the target's callers".into());
    }
    let (called, _) = spot.host.as_ref().filter(|_| workload.side == Side::Outbound)?.rsplit_once(':')?;
    let (sidecar, _) = sidecars(workload, &to.namespace, atlas, root).find(|(sidecar, caller)| {
        let has = |host, port| sidecar.spec.egress.iter().any(|it| it.imports((&to.namespace, host), port, caller));
        has(called, spot.port) && !has(&host, Some(to.port))
    })?;
    Some(format!("Sidecar {}/{} does not list it in egress", sidecar.meta.namespace, sidecar.meta.name))
}

/// The Sidecars of these callers, each with the callers' namespace. The root namespace's default is for those with none.
fn sidecars<'a>(
    callers: &'a Workload,
    home: &'a str,
    atlas: &'a Atlas,
    root: &'a str,
) -> impl Iterator<Item = (&'a Object<Sidecar>, &'a str)> {
    let all = &atlas.inventory.sidecars;
    let default_in = |namespace| all.in_namespace(namespace).find(|it| it.spec.workload_selector.labels.is_empty());
    let namespaces = callers.namespace.as_deref().map_or_else(|| vec![home, ELSEWHERE], |only| vec![only]);
    let bare = namespaces.into_iter().filter(move |namespace| default_in(namespace).is_none());
    let own = all.iter().filter(|it| callers.namespace.as_ref().is_none_or(|only| *only == it.meta.namespace));
    own.map(|it| (it, &*it.meta.namespace))
        .chain(bare.filter_map(move |namespace| Some((default_in(root)?, namespace))))
}

impl Egress {
    fn imports(&self, (owner, host): (&str, &str), port: Option<u16>, caller: &str) -> bool {
        let names_it = |entry: &str| {
            entry.split_once('/').is_some_and(|(namespace, hosts)| {
                (namespace.is_empty() || names_namespace(namespace, caller, owner))
                    && intersection(hosts, host).is_some()
            })
        };
        let is_for_any_port = self.port.number == 0 || self.port.protocol.eq_ignore_ascii_case("HTTP_PROXY");
        (is_for_any_port || port == Some(self.port.number))
            && self.hosts.iter().any(|entry| names_it(entry))
            && !self.hosts.iter().filter_map(|entry| entry.strip_prefix('~')).any(names_it)
    }
}
