//! Both kinds of Gateway, in one shape.

use weir_engine::snapshot::TargetKind;

use super::gap::{Gap, Reason};
use super::inventory::Inventory;
use super::objects::{self, AllowedRoutes, IstioGateway, Meta, Object, Service};
use super::registry::Registry;
use super::workload::{Side, Workload};

const CONTROLLER: &str = "istio.io/gateway-controller";
const NAME_LABEL: &str = "gateway.networking.k8s.io/gateway-name";

pub struct Gateway<'a> {
    pub kind: TargetKind,
    pub meta: &'a Meta,
    pub workloads: Result<Vec<Workload>, Gap>,
    /// Istio deploys its pods for it alone.
    pub is_managed: bool,
    pub listeners: Vec<Listener<'a>>,
}

pub struct Listener<'a> {
    /// What a `sectionName` may call it.
    pub names: [&'a str; 2],
    pub port: u16,
    /// In Istio's Gateway, each may start with the namespace that can use it.
    pub hosts: Vec<&'a str>,
    pub carries: Carries,
    pub allowed: Option<&'a AllowedRoutes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carries {
    Http,
    Https,
    Other,
}

impl<'a> Gateway<'a> {
    pub fn all(inventory: &'a Inventory, registry: &Registry) -> Vec<Self> {
        let of_api = inventory.gateways.iter().map(|gateway| Self::of_api(gateway, inventory, registry));
        inventory.istio_gateways.iter().map(Self::of_istio).chain(of_api).collect()
    }

    /// Its selector picks pods in every namespace.
    fn of_istio(Object { meta, spec, .. }: &'a Object<IstioGateway>) -> Self {
        let listeners = spec.servers.iter().map(|server| {
            let ends_tls =
                server.tls.as_ref().is_some_and(|tls| !tls.mode.is_empty() && !tls.mode.ends_with("PASSTHROUGH"));
            let carries = match server.port.protocol.to_ascii_uppercase().as_str() {
                "HTTPS" if ends_tls => Carries::Https,
                _ if server.port.may_be_http() => Carries::Http,
                _ => Carries::Other,
            };
            let hosts = server.hosts.iter().map(String::as_str).collect();
            Listener {
                names: [&server.port.name, &server.name],
                port: server.port.number,
                hosts,
                carries,
                allowed: None,
            }
        });
        let workload = Workload { side: Side::Gateway, namespace: None, selector: spec.selector.clone() };
        let (kind, listeners) = (TargetKind::IstioGateway, listeners.collect());
        Self { kind, meta, workloads: Ok(vec![workload]), is_managed: false, listeners }
    }

    fn of_api(gateway: &'a Object<objects::Gateway>, inventory: &Inventory, registry: &Registry) -> Self {
        let listeners = gateway.spec.listeners.iter().map(|listener| Listener {
            names: [&listener.name; 2],
            port: listener.port,
            hosts: vec![listener.hostname.as_deref().unwrap_or("*")],
            carries: match listener.protocol.as_str() {
                "HTTP" => Carries::Http,
                "HTTPS" => Carries::Https,
                _ => Carries::Other,
            },
            allowed: Some(&listener.allowed_routes),
        });
        let is_managed = gateway.spec.addresses.iter().all(|address| address.r#type != "Hostname");
        let workloads = check_class(&gateway.spec.class, inventory).and_then(|()| pods(gateway, is_managed, registry));
        Self { kind: TargetKind::Gateway, meta: &gateway.meta, workloads, is_managed, listeners: listeners.collect() }
    }
}

fn check_class(class: &str, inventory: &Inventory) -> Result<(), Gap> {
    match inventory.classes.get("", class).map(|class| class.spec.controller_name.as_str()) {
        Some(CONTROLLER) => Ok(()),
        None if class == "istio" => Ok(()),
        _ if class == "istio-waypoint" => Err(Reason::Unsupported.because("Weir does not configure ambient waypoints")),
        _ => Err(Reason::Unsupported.because(format!("gateway class {class} is not an Istio gateway"))),
    }
}

/// Istio gives a Gateway to the pods behind its Services.
fn pods(gateway: &Object<objects::Gateway>, is_managed: bool, registry: &Registry) -> Result<Vec<Workload>, Gap> {
    let Meta { namespace, name, .. } = &gateway.meta;
    let is_usable = |it: &&Object<Service>| it.meta.namespace == *namespace && !it.spec.selector.is_empty();
    let behind = |host: &str| {
        let service = registry.service(&registry.full_name(host, namespace)).filter(is_usable)?;
        Some(Workload::behind(service, Side::Gateway))
    };
    if is_managed {
        let selector = [(NAME_LABEL.into(), name.clone())].into();
        let by_label = Workload { side: Side::Gateway, namespace: Some(namespace.clone()), selector };
        return Ok(vec![behind(&format!("{name}-{}", gateway.spec.class)).unwrap_or(by_label)]);
    }
    let missing = |host| {
        Reason::NotAttached
            .because(format!("the gateway's address {host} is no Service with a selector in its namespace"))
    };
    let hosts = gateway.spec.addresses.iter().filter(|address| address.r#type == "Hostname");
    hosts.map(|address| behind(&address.value).ok_or_else(|| missing(&address.value))).collect()
}
