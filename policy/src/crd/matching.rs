use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{PLAIN_NAME, PRINTABLE, TOKEN, cel_one_of};

pub(crate) const TEXT_TESTS: [&str; 4] = ["exact", "prefix", "regex", "present"];

/// A kind of request. All of the fields that are set must hold.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct Match {
    /// The path, decoded and normalised, without its query. A prefix ends at a segment boundary.
    #[schemars(extend("x-kubernetes-validations" = cel_one_of(&TEXT_TESTS)))]
    #[schemars(transform = starts_with_slash)]
    pub path: Option<TextMatch>,
    /// The host, in lower case and without its port.
    #[schemars(extend("x-kubernetes-validations" = cel_one_of(&TEXT_TESTS)))]
    pub host: Option<TextMatch>,
    /// HTTP methods, of which any one may hold.
    #[schemars(length(min = 1, max = 16), inner(length(max = 32), pattern(TOKEN)))]
    pub methods: Option<Vec<String>>,
    /// Request headers, which must all hold.
    #[schemars(length(min = 1, max = 16))]
    pub headers: Option<Vec<NamedMatch>>,
    /// Query parameters, which must all hold.
    #[schemars(length(min = 1, max = 16))]
    pub query: Option<Vec<NamedMatch>>,
    /// Top-level claims of a JWT that the proxy has verified, which must all hold. A list of texts holds if any
    /// member does.
    #[schemars(length(min = 1, max = 16))]
    pub jwt_claims: Option<Vec<NamedMatch>>,
    /// Networks such as 192.0.2.0/24, or single addresses. The client may be in any one.
    #[serde(rename = "clientCIDRs")]
    #[schemars(length(min = 1, max = 1024), with = "Option<Vec<Network>>")]
    pub client_cidrs: Option<Vec<String>>,
    /// Identities from the caller's mTLS certificate, such as cluster.local/ns/shop/sa/cart, of which any one may
    /// hold. A * matches any run of characters.
    #[schemars(length(min = 1, max = 64), inner(length(min = 1, max = 512)))]
    pub principals: Option<Vec<String>>,
    /// A gRPC service, a method, or both.
    pub grpc: Option<GrpcMatch>,
}

#[derive(JsonSchema)]
#[schemars(extend("anyOf" = [{"format": "cidr"}, {"format": "ipv4"}, {"format": "ipv6"}]))]
struct Network(#[expect(dead_code, reason = "only its schema is used")] String);

fn starts_with_slash(schema: &mut schemars::Schema) {
    for test in ["exact", "prefix"] {
        if let Some(field) = schema.pointer_mut(&format!("/properties/{test}")) {
            field["pattern"] = "^/[^?#*]*$".into();
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct TextMatch {
    /// The whole text.
    #[schemars(length(max = 1024))]
    pub exact: Option<String>,
    /// The start of the text.
    #[schemars(length(max = 1024))]
    pub prefix: Option<String>,
    /// A regular expression in RE2 style that must match the whole text.
    #[schemars(length(max = 1024))]
    pub regex: Option<String>,
    /// True if there must be a value, false if there must be none.
    pub present: Option<bool>,
}

/// A name, and exactly one of exact, prefix, regex and present.
// Counted as properties: this deep in the schema, a CEL rule would be over the API server's cost budget.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("minProperties" = 2, "maxProperties" = 2))]
pub struct NamedMatch {
    /// The name of the header, parameter or claim.
    #[schemars(length(min = 1, max = 256), pattern(PRINTABLE))]
    pub name: String,
    #[serde(flatten)]
    pub text: TextMatch,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("minProperties" = 1))]
pub struct GrpcMatch {
    /// The service's full name, such as shop.v1.Checkout.
    #[schemars(length(max = 512), pattern(PLAIN_NAME))]
    pub service: Option<String>,
    /// The method's name, such as PlaceOrder.
    #[schemars(length(max = 256), pattern(PLAIN_NAME))]
    pub method: Option<String>,
}
