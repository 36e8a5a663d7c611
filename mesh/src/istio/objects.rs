//! The fields that Weir reads of other people's objects.

mod destination_rule;

use std::collections::BTreeMap;

use serde::Deserialize;

pub use self::destination_rule::DestinationRule;

pub type Labels = BTreeMap<String, String>;

#[derive(Debug, PartialEq, Deserialize)]
pub struct Object<Spec: Default> {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    #[serde(default)]
    pub spec: Spec,
    #[serde(default)]
    pub status: Status,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub creation_timestamp: String,
    pub labels: Labels,
    pub annotations: Annotations,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
pub struct Annotations {
    #[serde(rename = "ambient.istio.io/redirection")]
    pub ambient: Option<String>,
    #[serde(rename = "sidecar.istio.io/status")]
    pub injected: Option<serde::de::IgnoredAny>,
    #[serde(rename = "networking.istio.io/exportTo")]
    pub export_to: Option<String>,
    #[serde(rename = "traffic.sidecar.istio.io/includeInboundPorts")]
    pub included_ports: Option<String>,
    #[serde(rename = "traffic.sidecar.istio.io/excludeInboundPorts")]
    pub excluded_ports: Option<String>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Of a pod.
    pub phase: Phase,
    /// Of a route.
    pub parents: Vec<ParentStatus>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
pub enum Phase {
    #[serde(alias = "Succeeded", alias = "Failed")]
    Over,
    #[default]
    #[serde(other)]
    Live,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ParentStatus {
    pub parent_ref: Reference,
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
pub struct Namespace {}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    pub args: Vec<Argument>,
    pub ports: Vec<Port>,
}

/// Istio starts a gateway as `proxy router`. No other argument is kept, since any may be secret.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Argument {
    Router,
    #[serde(other)]
    Other,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Service {
    pub external_name: Option<String>,
    pub selector: Labels,
    pub ports: Vec<Port>,
}

/// Of a container, a Service, a ServiceEntry or a server of Istio's Gateway.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: String,
    #[serde(alias = "port", alias = "containerPort")]
    pub number: u16,
    pub protocol: String,
    pub app_protocol: Option<String>,
    #[serde(rename = "targetPort")]
    pub target: Option<TargetPort>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum TargetPort {
    Number(u16),
    Name(String),
}

impl Port {
    /// Whether Istio reads a Service's port as HTTP, or looks to see if it is.
    pub fn may_be_http_in_service(&self) -> bool {
        let name = self.app_protocol.as_ref().unwrap_or(&self.name).to_ascii_lowercase();
        match name.split('-').next().unwrap_or_default() {
            _ if !["", "TCP"].contains(&&*self.protocol) => false,
            "http" | "http2" | "http_proxy" | "grpc" | "kubernetes.io/h2c" | "kubernetes.io/ws" => true,
            "tcp" | "tls" | "https" | "mongo" | "mysql" | "redis" | "udp" | "kubernetes.io/wss" => false,
            _ => ![25, 53, 3306, 27017].contains(&self.number),
        }
    }

    /// The same, where Istio's own kinds state a protocol.
    pub fn may_be_http(&self) -> bool {
        ["", "HTTP", "HTTP2", "GRPC", "GRPC-WEB"].iter().any(|known| self.protocol.eq_ignore_ascii_case(known))
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceEntry {
    pub hosts: Vec<String>,
    pub ports: Vec<Port>,
    pub export_to: Vec<String>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct IstioGateway {
    pub selector: Labels,
    pub servers: Vec<Server>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Server {
    pub name: String,
    pub port: Port,
    pub hosts: Vec<String>,
    pub tls: Option<Tls>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Tls {
    pub mode: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VirtualService {
    pub hosts: Vec<String>,
    pub gateways: Vec<String>,
    pub export_to: Vec<String>,
    pub http: Vec<HttpRule>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HttpRule {
    pub name: String,
    pub r#match: Vec<HttpMatch>,
    pub route: Vec<Weighted>,
    pub delegate: Option<Reference>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Weighted {
    pub destination: Host,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Host {
    pub host: String,
    pub port: Port,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct HttpMatch {
    pub name: String,
    pub gateways: Vec<String>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sidecar {
    pub workload_selector: WorkloadSelector,
    pub ingress: Vec<Server>,
    pub egress: Vec<Egress>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Egress {
    pub port: Port,
    /// Each is `NAMESPACE/HOST`. One that starts with `~` is left out.
    pub hosts: Vec<String>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct WorkloadSelector {
    pub labels: Labels,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GatewayClass {
    pub controller_name: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Gateway {
    #[serde(rename = "gatewayClassName")]
    pub class: String,
    pub listeners: Vec<Listener>,
    pub addresses: Vec<GatewayAddress>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct GatewayAddress {
    pub r#type: String,
    pub value: String,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Listener {
    pub name: String,
    pub hostname: Option<String>,
    pub port: u16,
    pub protocol: String,
    pub allowed_routes: AllowedRoutes,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct AllowedRoutes {
    pub namespaces: AllowedNamespaces,
    pub kinds: Vec<Reference>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct AllowedNamespaces {
    pub from: String,
    pub selector: Selector,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    pub match_labels: Labels,
    pub match_expressions: Vec<Requirement>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    pub values: Vec<String>,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        let holds = |Requirement { key, operator, values }: &Requirement| match operator.as_str() {
            "Exists" | "DoesNotExist" => labels.contains_key(key) == (operator == "Exists"),
            _ => labels.get(key).is_some_and(|value| values.contains(value)) == (operator == "In"),
        };
        selects(&self.match_labels, labels) && self.match_expressions.iter().all(holds)
    }
}

pub fn selects(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// An HTTPRoute or a GRPCRoute.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Route {
    pub parent_refs: Vec<Reference>,
    pub hostnames: Vec<String>,
    pub rules: Vec<RouteRule>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteRule {
    pub name: Option<String>,
    pub backend_refs: Vec<Reference>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Reference {
    pub kind: Option<String>,
    pub namespace: Option<String>,
    pub name: String,
    pub section_name: Option<String>,
    pub port: Option<u16>,
}
