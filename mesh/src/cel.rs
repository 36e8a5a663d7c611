//! The pieces of CEL that name a request's parts. Users' text enters an expression only through [`quote`].

use serde_json::{Value, json};

use crate::typed;

const JWT_FILTER: &str = "envoy.filters.http.jwt_authn";

/// A CEL literal. JSON's escapes are a subset of CEL's.
pub fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

/// A part of a request that may be missing. `value` is an error unless `present` holds.
pub struct Part {
    pub present: String,
    pub value: String,
}

impl Part {
    /// All of a header's values, joined by commas.
    pub fn header(name: &str) -> Self {
        Self::at("request.headers", &[name])
    }

    pub fn principal() -> Self {
        let value = "connection.uri_san_peer_certificate";
        Self { present: format!("has({value})"), value: value.into() }
    }

    /// Only a token that the proxy has verified has claims here.
    pub fn raw_claim(name: &str) -> Self {
        Self::at("metadata.filter_metadata", &[JWT_FILTER, "payload", name])
    }

    /// A claim that is one value. Envoy would print every list alike, and numbers with only six digits.
    pub fn claim(name: &str) -> Self {
        let Self { present, value } = Self::raw_claim(name);
        let as_written = format!("type({value}) in [string, bool]");
        let fits_int = format!("type({value}) == double && {value} > -9e18 && {value} < 9e18");
        Self {
            present: all([present, any([as_written.clone(), fits_int])]),
            value: format!("({as_written} ? {value} : int({value}))"),
        }
    }

    fn at(root: &str, keys: &[&str]) -> Self {
        let mut value = root.to_owned();
        let steps = keys.iter().map(|key| {
            let present = format!("{} in {value}", quote(key));
            value = format!("{value}[{}]", quote(key));
            present
        });
        Self { present: all(steps), value }
    }
}

pub fn all(terms: impl IntoIterator<Item = String>) -> String {
    join(terms, " && ", "true")
}

pub fn any(terms: impl IntoIterator<Item = String>) -> String {
    join(terms, " || ", "false")
}

fn join(terms: impl IntoIterator<Item = String>, operator: &str, of_none: &str) -> String {
    match terms.into_iter().collect::<Vec<_>>().as_slice() {
        [] => of_none.into(),
        [only] => only.clone(),
        terms => format!("({})", terms.join(operator)),
    }
}

/// A rate-limit action that gives an expression's value, or no entry if it fails.
pub fn action(key: &str, expression: &str) -> Value {
    descriptor_action(json!({"descriptor_key": key, "text": expression, "skip_if_error": true}))
}

/// The same, but if it fails, Envoy drops the descriptor without running the actions after it.
pub fn gate(key: &str, expression: &str) -> Value {
    descriptor_action(json!({"descriptor_key": key, "text": expression}))
}

fn descriptor_action(fields: Value) -> Value {
    let config = typed("envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor", fields);
    json!({"extension": {"name": "envoy.rate_limit_descriptors.expr", "typed_config": config}})
}
