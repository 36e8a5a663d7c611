//! Gathers located targets into EnvoyFilters, so that each request makes one check in each proxy.
//!
//! Envoy takes a filter's config from the narrowest place that has one, and Istio takes it from the last patch. Neither
//! merges. So a route's patch also holds the targets of its virtual host, and a workload's patches also hold those of
//! each wider workload, whose filters it removes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use weir_engine::snapshot::Snapshot;

use super::envoy_filter::EnvoyFilter;
use super::inventory::Key;
use super::locate::Location;
use super::registry::Registry;
use super::workload::{Pods, Side, Spot, Workload};
use super::{Settings, fingerprint};
use crate::enforcement::{Attached, Claim, Route};
use crate::proxy::{Proxy, Role};

pub struct Located {
    pub name: String,
    pub location: Location,
    pub token: Option<String>,
    /// Indices into the snapshot.
    pub policies: Vec<usize>,
}

pub type Targets = BTreeMap<String, Located>;
/// The ids of the targets at each spot.
type Spots<'a> = BTreeMap<&'a Spot, BTreeSet<&'a str>>;

/// Also returns the EnvoyFilters that each target needs.
pub fn envoy_filters(
    snapshot: &Snapshot,
    targets: &Targets,
    (pods, registry): (&Pods, &Registry),
    settings: &Arc<Settings>,
) -> (Vec<EnvoyFilter>, HashMap<String, BTreeSet<Key>>) {
    let mut own: BTreeMap<Workload, Spots> = BTreeMap::new();
    for (id, target) in targets {
        for (workload, spot) in &target.location.spots {
            own.entry(workload.clone()).or_default().entry(spot).or_default().insert(id);
        }
    }
    for joint in pods.overlaps(own.keys()) {
        own.entry(joint).or_default();
    }
    let mut widest_first: Vec<_> = own.iter().collect();
    widest_first.sort_by_key(|(workload, _)| workload.specificity());

    let (mut written, mut needed) = (Vec::new(), HashMap::<_, BTreeSet<_>>::new());
    let mut inserted: Vec<(&Workload, &Spots, Vec<String>)> = Vec::new();
    for (workload, own_spots) in widest_first {
        let mut main = empty(workload, settings);
        let mut spots = own_spots.clone();
        let wider = inserted.iter().take_while(|(wider, ..)| wider.specificity() < workload.specificity());
        for (_, more, names) in wider.filter(|(wider, ..)| wider.covers(workload)) {
            for (spot, ids) in *more {
                spots.entry(spot).or_default().extend(ids);
            }
            main.replaces.extend(names.iter().cloned());
        }
        // Routes on gateways and callers go in an object for each target: all together, they could outgrow one.
        let (blank, mut apart) = (EnvoyFilter { replaces: BTreeSet::new(), ..main.clone() }, BTreeMap::new());
        for (&spot, narrowest) in &spots {
            let ids = spot.and_wider().iter().filter_map(|wider| spots.get(wider)).flatten().copied().collect();
            let attached = attached(&ids, (workload.side, spot), narrowest, snapshot, targets);
            // From a Service's own sidecar, the request would go on under that Service's identity.
            let route = Route::new(&attached, &main.proxy, |to| {
                workload.side != Side::Inbound && registry.cluster(to).is_some()
            });
            main.filters.entry(spot.port).or_default().add(&route);
            let home = match narrowest.first() {
                Some(&id) if spot.host.is_some() => apart.entry(id).or_insert_with(|| EnvoyFilter {
                    name: name(&targets[id].name, &format!("{} {id}", blank.name)),
                    ..blank.clone()
                }),
                _ => &mut main,
            };
            let detours = route.detours().filter_map(|to| Some((to.clone(), registry.cluster(to)?)));
            home.detours.extend(detours.map(|detour| (Spot { route: None, ..spot.clone() }, detour)));
            home.routes.push((spot.clone(), route));
            for id in ids {
                let keys = [&blank.name, &home.name].map(|name| (blank.namespace.clone(), name.clone()));
                needed.entry(id.to_owned()).or_default().extend(keys);
            }
        }
        inserted.push((workload, own_spots, main.filters.values().flat_map(|it| it.own_names(&main.proxy)).collect()));
        written.extend([main].into_iter().chain(apart.into_values()));
    }
    (written, needed)
}

pub fn empty(workload: &Workload, settings: &Arc<Settings>) -> EnvoyFilter {
    let Workload { side, namespace, selector } = workload;
    let (word, role) = match side {
        Side::Inbound => ("inbound", Role::Inbound { gateway_namespaces: settings.gateway_namespaces.clone() }),
        Side::Outbound => ("callers", Role::Outbound),
        Side::Gateway => ("gateway", Role::Edge),
    };
    let identity = serde_json::json!([settings.installation, word, namespace, selector]).to_string();
    let hint: Vec<_> = [word].into_iter().chain(selector.values().map(String::as_str)).collect();
    EnvoyFilter {
        namespace: namespace.clone().unwrap_or_else(|| settings.root_namespace.clone()),
        name: name(&hint.join("-"), &identity),
        workload: workload.clone(),
        proxy: Proxy { suffix: format!(".{}", fingerprint(&identity, 10)), role },
        settings: Arc::clone(settings),
        replaces: BTreeSet::new(),
        filters: BTreeMap::new(),
        routes: Vec::new(),
        detours: BTreeSet::new(),
        clusters: Vec::new(),
    }
}

pub fn name(hint: &str, identity: &str) -> String {
    let plain = hint.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' });
    format!("weir-{}-{}", plain.take(40).collect::<String>(), fingerprint(identity, 10))
}

/// `ids` are the targets that have the spot's traffic, and `narrowest` those that were located at it.
fn attached<'a>(
    ids: &BTreeSet<&str>,
    (side, spot): (Side, &Spot),
    narrowest: &BTreeSet<&str>,
    snapshot: &'a Snapshot,
    targets: &Targets,
) -> Vec<Attached<'a>> {
    let mut claims: BTreeMap<usize, Vec<Claim>> = BTreeMap::new();
    for &id in ids {
        let Located { location, token, policies, .. } = &targets[id];
        let name = token.as_ref().map_or_else(|| id.into(), |token| format!("{id}@{token}"));
        for &policy in policies {
            claims.entry(policy).or_default().push(Claim { name: name.clone(), only_to: location.only_to.clone() });
        }
    }
    // A request goes from a caller's sidecar, through any gateway, to a service's sidecar.
    let comes_after = |location: &Location| {
        let is_inbound = location.spots.iter().any(|(workload, _)| workload.side == Side::Inbound);
        !location.entrances.is_empty() && (side == Side::Outbound || side == Side::Gateway && is_inbound)
    };
    let attached = claims.into_iter().map(|(index, claims)| {
        let policy = &*snapshot.policies[index];
        let later = policy.target_ids().filter(|id| comes_after(&targets[id].location));
        let later = later.map(|id| Claim { only_to: targets[&id].location.entrances.clone(), name: id }).collect();
        let is_sole =
            policy.target_ids().any(|id| narrowest.contains(&*id) && !targets[&id].location.mixed.contains(spot));
        Attached { policy, targets: claims, later, is_sole }
    });
    attached.collect()
}
