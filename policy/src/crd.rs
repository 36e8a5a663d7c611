//! The custom resources. Doc comments here are what `kubectl explain` shows.
//!
//! The schema and its CEL rules refuse what they can at `kubectl apply`. Files never meet an API server, so
//! [`crate::compile`] holds a policy to the same schema, and checks the rest.
#![expect(clippy::doc_markdown, reason = "kubectl explain shows these comments as plain text")]

mod breaker;
mod degrade;
mod matching;
mod rate_limit;
mod status;
mod target;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use kube::core::ApiResource;
use serde_json::{Value, json};
use weir_engine::snapshot::PolicyKind;

pub use self::breaker::*;
pub use self::degrade::*;
pub use self::matching::*;
pub use self::rate_limit::*;
pub use self::status::*;
pub use self::target::*;

/// A Kubernetes object's name.
pub(crate) const OBJECT_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
/// A name that is safe in a metric label, a header and an Envoy stat.
pub(crate) const PLAIN_NAME: &str = "^[A-Za-z0-9][-A-Za-z0-9_.]*$";
/// An HTTP token: a method, or the name of a header or cookie.
pub(crate) const TOKEN: &str = "^[-A-Za-z0-9!#$%&'*+.^_`|~]+$";
/// Printable ASCII.
pub(crate) const PRINTABLE: &str = "^[ -~]*$";

pub fn definition(kind: PolicyKind) -> CustomResourceDefinition {
    match kind {
        PolicyKind::RateLimitPolicy => RateLimitPolicy::crd(),
        PolicyKind::CircuitBreakerPolicy => CircuitBreakerPolicy::crd(),
        PolicyKind::DegradePolicy => DegradePolicy::crd(),
    }
}

pub fn resource(kind: PolicyKind) -> ApiResource {
    match kind {
        PolicyKind::RateLimitPolicy => RateLimitPolicy::api_resource(),
        PolicyKind::CircuitBreakerPolicy => CircuitBreakerPolicy::api_resource(),
        PolicyKind::DegradePolicy => DegradePolicy::api_resource(),
    }
}

pub fn short_name(kind: PolicyKind) -> &'static str {
    let names = [RateLimitPolicy::shortnames(), CircuitBreakerPolicy::shortnames(), DegradePolicy::shortnames()];
    names[kind as usize][0]
}

/// A value for `x-kubernetes-validations`, from pairs of a CEL rule and its message.
fn cel(rules: &[(&str, &str)]) -> Value {
    rules.iter().map(|(rule, message)| json!({"rule": rule, "message": message})).collect()
}

/// A value for `x-kubernetes-validations` that asks for exactly one of the fields.
fn cel_one_of(fields: &[&str]) -> Value {
    let count: Vec<_> = fields.iter().map(|field| format!("(has(self.{field}) ? 1 : 0)")).collect();
    cel(&[(&format!("{} == 1", count.join(" + ")), &one_of_message(fields))])
}

pub(crate) fn one_of_message(fields: &[&str]) -> String {
    format!("set exactly one of {}", fields.join(", "))
}
