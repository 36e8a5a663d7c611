//! The routes that rerouted requests take. Each matches only Weir's answer, so no client can ask for one.

use serde_json::{Value, json};
use weir_engine::degrade::{Detour, Fallback};
use weir_engine::snapshot::Rule;
use weir_engine::wire::metadata;

pub fn all_of(rule: &Rule) -> impl Iterator<Item = &Detour> {
    rule.fallbacks().filter_map(|fallback| if let Fallback::Reroute { to, .. } = fallback { Some(to) } else { None })
}

pub fn route(to: &Detour, cluster: &str) -> Value {
    let asked = json!({
        "filter": metadata::NAMESPACE,
        "path": [{"key": metadata::DETOUR}],
        "value": {"string_match": {"exact": to.to_string()}},
    });
    json!({
        "name": format!("weir.reroute/{to}"),
        "match": {"prefix": "/", "dynamic_metadata": [asked]},
        "route": {"cluster": cluster, "timeout": "0s"},
    })
}
