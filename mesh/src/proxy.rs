//! How one kind of proxy differs from another: what it knows of the client, and the names of its filters.

use serde_json::{Value, json};
use weir_engine::snapshot::Source;

use crate::cel::{Part, all, any, quote};
use crate::{dormant_filter, typed};

/// Set by the proxy over whatever the client sent, and removed before the request goes on.
const PEER_ADDRESS: &str = "x-weir-peer-address";
const OWN_PRINCIPAL: &str = "x-weir-own-principal";
pub(crate) const PEER_HEADERS: [&str; 2] = [PEER_ADDRESS, OWN_PRINCIPAL];
const PEER_FILTER: &str = "weir.peer";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Proxy {
    /// Ends the names of its checks and clusters, so that two sets of them on one proxy stay apart.
    pub suffix: String,
    pub role: Role,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Envoy has worked out the client's address from the connection and its trusted hops.
    #[default]
    Edge,
    /// A sidecar before a service. Envoy there takes the address from `x-forwarded-for`, which any caller can write.
    Inbound { gateway_namespaces: Vec<String> },
    /// A sidecar beside a caller. The caller has no certificate of its own, and is whoever the sidecar is.
    Outbound,
}

impl Proxy {
    pub(crate) fn name(&self, name: &str) -> String {
        format!("{name}{}", self.suffix)
    }

    pub(crate) fn principal(&self) -> Part {
        if self.role == Role::Outbound { Part::header(OWN_PRINCIPAL) } else { Part::principal() }
    }

    /// `None` where Envoy's own idea of the address is sound.
    pub(crate) fn client_address(&self) -> Option<String> {
        let peer = Part::header(PEER_ADDRESS).value;
        let Role::Inbound { gateway_namespaces } = &self.role else { return (self.role != Role::Edge).then_some(peer) };
        let Part { present, value } = Part::principal();
        let homes =
            gateway_namespaces.iter().map(|name| format!("{value}.contains({})", quote(&format!("/ns/{name}/sa/"))));
        let from_gateway = all([present, any(homes)]);
        // A gateway appends its own peer. If anything came before that, it also says which entry it believes.
        let (chain, believed) = (Part::header("x-forwarded-for"), Part::header("x-envoy-external-address"));
        let is_alone = all([chain.present, format!("!{}.contains(\",\")", chain.value)]);
        let told = format!("{is_alone} ? {} : {} ? {} : {peer}", chain.value, believed.present, believed.value);
        Some(format!("{from_gateway} ? ({told}) : {peer}"))
    }

    /// Whether this part of a request is read from the headers that [`Self::peer_filter`] sets.
    pub(crate) fn reads_peer(&self, source: &Source) -> bool {
        match source {
            Source::ClientIp => self.role != Role::Edge,
            Source::Principal => self.role == Role::Outbound,
            _ => false,
        }
    }

    pub(crate) fn peer_route_config() -> (String, Value) {
        (
            PEER_FILTER.into(),
            typed("envoy.extensions.filters.http.header_mutation.v3.HeaderMutationPerRoute", json!({})),
        )
    }

    pub(crate) fn peer_filter() -> Value {
        let principal =
            "spiffe://%ENVIRONMENT(TRUST_DOMAIN)%/ns/%ENVIRONMENT(POD_NAMESPACE)%/sa/%ENVIRONMENT(SERVICE_ACCOUNT)%";
        let set = [(PEER_ADDRESS, "%DOWNSTREAM_DIRECT_REMOTE_ADDRESS_WITHOUT_PORT%"), (OWN_PRINCIPAL, principal)].map(
            |(key, value)| json!({"append": {"header": {"key": key, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}}),
        );
        let fields = json!({"mutations": {"request_mutations": set}});
        dormant_filter(PEER_FILTER, &typed("envoy.extensions.filters.http.header_mutation.v3.HeaderMutation", fields))
    }
}
