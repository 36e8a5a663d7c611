//! Turns a snapshot into Envoy configuration. Pure.
//!
//! `enforcement` says what a set of routes needs, whoever delivers it. [`bootstrap`] wraps that as a whole config for
//! plain Envoy, and [`istio`] as EnvoyFilters.

pub mod bootstrap;
mod cel;
pub mod cluster;
mod detour;
mod enforcement;
mod global;
pub mod istio;
mod outcome;
mod per_proxy;
mod proxy;
mod script;
mod tuning;

use serde_json::Value;

/// `fields`, marked as the protobuf message `name`.
fn typed(name: &str, mut fields: Value) -> Value {
    if let Some(fields) = fields.as_object_mut() {
        fields.shift_insert(0, "@type".into(), format!("type.googleapis.com/{name}").into());
    }
    fields
}

/// An HTTP filter that runs only on the routes that ask for it.
fn dormant_filter(name: &str, config: &Value) -> Value {
    serde_json::json!({"name": name, "disabled": true, "typed_config": config})
}

/// Turns a dormant filter on for a route, with no config of the route's own. istiod drops a patch whose config has no
/// type, so this has a type that no filter takes, and that Envoy may pass over.
fn awake() -> Value {
    let nothing = typed("envoy.config.route.v3.FilterAction", serde_json::json!({}));
    typed("envoy.config.route.v3.FilterConfig", serde_json::json!({"config": nothing, "is_optional": true}))
}

/// A protobuf duration in JSON.
fn duration(length: weir_engine::time::Micros) -> String {
    format!("{}s", std::time::Duration::from(length).as_secs_f64())
}
