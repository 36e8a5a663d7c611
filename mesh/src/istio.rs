//! Policies as Istio objects.
//!
//! Istio says nothing when a patch matches nothing. So each target is first located among the routes that Istio will
//! build, and what cannot be located is a [`Gap`] for the policy's status.

mod clusters;
mod envoy_filter;
mod gap;
mod gateway;
mod inventory;
mod locate;
mod objects;
mod patches;
mod references;
mod registry;
mod routing;
mod scope;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ring::digest::{SHA256, digest};
use serde_json::Value;
use weir_engine::snapshot::Snapshot;

pub use self::envoy_filter::EnvoyFilter;
pub use self::gap::{Gap, Reason};
use self::gateway::Gateway;
pub use self::inventory::{Inventory, KINDS, Key, Kind, Unreadable};
use self::locate::Atlas;
use self::registry::Registry;
use self::routing::Routing;
use self::workload::Pods;
pub use self::workload::Side;
use crate::cluster::Address;

/// How this mesh is set up, and how its proxies reach Weir.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The namespace that Weir runs in.
    pub installation: String,
    pub weir: Address,
    pub tls: Option<Tls>,
    pub root_namespace: String,
    pub cluster_domain: String,
    /// Workloads in these namespaces are believed when they say who their client is.
    pub gateway_namespaces: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// In PEM, who signed the server's certificate.
    pub authority: String,
    /// Proxies present their mesh certificate.
    pub shows_identity: bool,
}

impl Tls {
    /// Why this text cannot be the authority, if it cannot.
    pub fn fault_in_authority(text: &str) -> Option<&'static str> {
        if text.contains("-----END CERTIFICATE-----") {
            text.contains("PRIVATE KEY").then_some("holds a private key, which every proxy would get")
        } else {
            Some("holds no PEM certificate")
        }
    }
}

impl Settings {
    /// On every object of this installation's, and on no other.
    pub fn labels(&self) -> BTreeMap<&'static str, &str> {
        [("app.kubernetes.io/managed-by", "weir"), ("weir.dev/installation", &self.installation)].into()
    }
}

#[derive(Default)]
pub struct Plan {
    pub filters: Vec<EnvoyFilter>,
    /// By the target's id.
    pub targets: BTreeMap<String, Placement>,
    /// By the policy's key, the filters and gaps of what it asks for besides its targets.
    pub clusters: BTreeMap<String, Placement>,
}

/// Where one target is enforced.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// What its proxies show to the server. An object from a file has no uid to make one from.
    pub token: Option<String>,
    /// None if it is enforced nowhere.
    pub sides: BTreeSet<Side>,
    /// The EnvoyFilters that it needs.
    pub filters: BTreeSet<Key>,
    pub gaps: BTreeSet<Gap>,
    pub notes: BTreeSet<String>,
}

impl Plan {
    pub fn new(snapshot: &Snapshot, inventory: &Inventory, settings: &Arc<Settings>) -> Self {
        let (registry, pods) = (Registry::new(inventory, &settings.cluster_domain), Pods::of(inventory));
        let gateways = Gateway::all(inventory, &registry);
        let routing = Routing::new(inventory, &registry, &gateways);
        let atlas = Atlas { inventory, registry: &registry, routing: &routing, pods: &pods };

        let mut targets: BTreeMap<String, patches::Located> = BTreeMap::new();
        for (index, policy) in snapshot.policies.iter().enumerate() {
            for (id, target) in policy.target_ids().zip(policy.targets()) {
                let located = targets.entry(id).or_insert_with_key(|id| {
                    let location = atlas.locate(policy, target);
                    // Only those who can read the target, or its proxies' config, know its uid.
                    let token = (!location.uid.is_empty()).then(|| fingerprint(&format!("{} {id}", location.uid), 32));
                    patches::Located { name: target.name.clone(), location, token, policies: Vec::new() }
                });
                located.policies.push(index);
            }
        }
        let (mut filters, mut needed) = patches::envoy_filters(snapshot, &targets, (&pods, &registry), settings);
        let (more, mut clusters) = clusters::envoy_filters(snapshot, &targets, &atlas, settings);
        filters.extend(more);
        for policy in &snapshot.policies {
            for gap in references::gaps(policy, snapshot, &targets, &atlas, &settings.root_namespace) {
                clusters.entry(policy.origin.key()).or_default().gaps.insert(gap);
            }
        }
        let placements = targets.into_iter().map(|(id, patches::Located { location, token, .. })| {
            let sides = location.spots.iter().map(|(workload, _)| workload.side).collect();
            let filters = needed.remove(&id).unwrap_or_default();
            (id, Placement { token, sides, filters, gaps: location.gaps, notes: location.notes })
        });
        Self { filters, targets: placements.collect(), clusters }
    }

    pub fn tokens(&self) -> BTreeMap<String, String> {
        self.targets.iter().filter_map(|(id, placement)| Some((id.clone(), placement.token.clone()?))).collect()
    }
}

/// So many hex digits of a digest.
fn fingerprint(text: &str, digits: usize) -> String {
    let digest = digest(&SHA256, text.as_bytes());
    let nibbles = digest.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.filter_map(|nibble| char::from_digit(nibble.into(), 16)).take(digits).collect()
}

/// Kubernetes reads a null field as an absent one, and does not store it.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let set = fields.into_iter().filter(|(_, value)| !value.is_null());
            set.map(|(key, value)| (key, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}
