use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weir_engine::snapshot::{GATEWAY_API, ISTIO};

use super::{OBJECT_NAME, PLAIN_NAME, cel};

pub(crate) const WRONG_GROUP: &str = "this kind is not in this group: a Service has none, routes are in \
    gateway.networking.k8s.io, ServiceEntry and VirtualService are in networking.istio.io, and both have a Gateway";

/// An object in the policy's own namespace.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = cel(&[(
    &format!(
        "!has(self.group) || (self.kind == 'Service' ? self.group in ['', 'core'] : \
         self.group == '{ISTIO}' ? !self.kind.endsWith('Route') : \
         self.group == '{GATEWAY_API}' && self.kind in ['Gateway', 'HTTPRoute', 'GRPCRoute'])"
    ),
    WRONG_GROUP,
)])))]
pub struct TargetRef {
    /// The kind's API group. Needed only for Istio's Gateway: networking.istio.io.
    #[schemars(length(max = 253))]
    pub group: Option<String>,
    /// The kind of object.
    pub kind: Kind,
    /// The object's name.
    #[schemars(length(max = 253), pattern(OBJECT_NAME))]
    pub name: String,
    /// The name of one port, listener or route rule of the object. Without it, all of them.
    #[schemars(length(max = 253), pattern(PLAIN_NAME))]
    pub section_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, JsonSchema)]
pub enum Kind {
    Service,
    ServiceEntry,
    Gateway,
    HTTPRoute,
    GRPCRoute,
    VirtualService,
}
