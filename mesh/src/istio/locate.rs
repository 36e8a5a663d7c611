//! Finds the proxies and routes that carry a target's traffic, and no other.

mod outbound;
mod service;

use std::collections::{BTreeSet, HashSet};

use weir_engine::snapshot::{Policy, Target, TargetKind};

use super::gap::{Gap, Reason};
use super::gateway::{Carries, Gateway, Listener};
use super::inventory::Inventory;
use super::objects::{Meta, Object, Port, Service};
use super::registry::Registry;
use super::routing::{Entry, Routing};
use super::workload::{Pods, Side, Spot, Workload};
use crate::enforcement::Destination;

#[derive(Default)]
pub struct Location {
    pub uid: String,
    pub spots: BTreeSet<(Workload, Spot)>,
    /// If there are any, the spots have other traffic too, and the target's is what is bound for these.
    pub only_to: Vec<Destination>,
    /// Those of the spots that do have other traffic.
    pub mixed: BTreeSet<Spot>,
    /// Where an earlier proxy sends a request that one of these spots will then see.
    pub entrances: Vec<Destination>,
    /// HTTP traffic of the target's that the spots leave out.
    pub gaps: BTreeSet<Gap>,
    pub notes: BTreeSet<String>,
}

impl Location {
    fn add(&mut self, workload: &Workload, spot: Spot, is_mixed: bool) {
        self.mixed.extend(is_mixed.then(|| spot.clone()));
        self.spots.insert((workload.clone(), spot));
    }
}

pub struct Atlas<'a> {
    pub inventory: &'a Inventory,
    pub registry: &'a Registry<'a>,
    pub routing: &'a Routing<'a>,
    pub pods: &'a Pods<'a>,
}

/// How a target's rules are picked out of a virtual host.
#[derive(Clone, Copy, PartialEq)]
enum Prefer {
    /// So that a rule which is added later is limited from its first request.
    WholeHost,
    /// So that a rule which somebody else adds later is never limited.
    EachRule,
}

impl Atlas<'_> {
    pub fn locate(&self, policy: &Policy, target: &Target) -> Location {
        let (inventory, namespace) = (self.inventory, &*policy.origin.namespace);
        let (name, section) = (&*target.name, target.section.as_deref());
        let mut location = Location::default();
        let found = &mut location;
        let result = match target.kind {
            TargetKind::Service if target.is_in_callers => {
                inventory.services.get(namespace, name).map(|it| (&it.meta, self.callers_of(it, section, found)))
            }
            TargetKind::Service => {
                inventory.services.get(namespace, name).map(|it| (&it.meta, self.service(it, section, found)))
            }
            TargetKind::ServiceEntry => {
                inventory.entries.get(namespace, name).map(|it| (&it.meta, self.entry(it, section, found)))
            }
            TargetKind::Gateway | TargetKind::IstioGateway => self
                .routing
                .gateway(target.kind, namespace, name)
                .ok()
                .map(|it| (it.meta, self.gateway(it, section, found))),
            TargetKind::VirtualService => inventory.virtual_services.get(namespace, name).map(|it| {
                let has_section = it.spec.http.iter().any(|rule| Some(&*rule.name) == section);
                (&it.meta, self.route(&it.meta, section, has_section, found))
            }),
            TargetKind::HTTPRoute | TargetKind::GRPCRoute => {
                let routes =
                    if target.kind == TargetKind::HTTPRoute { &inventory.http_routes } else { &inventory.grpc_routes };
                routes.get(namespace, name).map(|it| {
                    let has_section = it.spec.rules.iter().any(|rule| rule.name.as_deref() == section);
                    (&it.meta, self.route(&it.meta, section, has_section, found))
                })
            }
        };
        match result {
            Some((meta, result)) => {
                location.uid.clone_from(&meta.uid);
                location.gaps.extend(result.err());
                self.check_callers(meta, &mut location);
            }
            None => _ = location.gaps.insert(self.missing(namespace, target)),
        }
        if location.spots.is_empty() && location.gaps.is_empty() {
            location
                .gaps
                .insert(Reason::NotAttached.because("no HTTP route of a gateway or a sidecar leads through it"));
        }
        if !location.gaps.is_empty() {
            location.entrances.clear();
        }
        location
    }

    fn missing(&self, namespace: &str, target: &Target) -> Gap {
        let is_istios =
            target.kind == TargetKind::Gateway && self.inventory.istio_gateways.get(namespace, &target.name).is_some();
        let hint = if is_istios { "; for Istio's Gateway of that name, set group: networking.istio.io" } else { "" };
        Reason::TargetNotFound.because(format!("it does not exist in namespace {namespace}{hint}"))
    }

    /// Only sidecars get callers' patches, and the traffic to a host in ambient mode may pass none.
    fn check_callers(&self, target: &Meta, found: &mut Location) {
        let exists = |name: &String| !self.inventory.is_whole || self.inventory.namespaces.get("", name).is_some();
        found.spots.retain(|(workload, _)| workload.namespace.iter().all(exists));
        let in_callers = found.spots.iter().filter(|(workload, _)| workload.side == Side::Outbound);
        let mut hosts = in_callers.filter_map(|(_, spot)| Some(spot.host.as_ref()?.rsplit_once(':')?.0));
        if hosts.any(|host| self.is_ambient(self.registry.service(host).map_or(target, |service| &service.meta))) {
            let message = "callers in ambient mode are not limited, since Weir does not configure waypoints";
            found.gaps.insert(Reason::Unsupported.because(message));
        }
    }

    fn is_ambient(&self, object: &Meta) -> bool {
        let namespace = self.inventory.namespaces.get("", &object.namespace).map(|namespace| &namespace.meta);
        let label = |key| [object].into_iter().chain(namespace).find_map(|meta| meta.labels.get(key));
        label("istio.io/use-waypoint").is_some_and(|name| name != "none")
            || label("istio.io/dataplane-mode").is_some_and(|mode| mode == "ambient")
    }

    fn gateway(&self, gateway: &Gateway, section: Option<&str>, found: &mut Location) -> Result<(), Gap> {
        let is_picked = |listener: &Listener| section.is_none_or(|name| listener.names.contains(&name));
        let (picked, rest): (Vec<_>, Vec<_>) = gateway.listeners.iter().partition(|listener| is_picked(listener));
        let workloads = gateway.workloads.as_ref().map_err(Clone::clone)?;
        let sections = picked.iter().map(|listener| (listener.port, listener.carries != Carries::Other));
        check_sections(sections.collect(), section, found)?;
        // Istio folds a port's plain virtual hosts into one when they have the same routes.
        let is_folded = |a: &&Listener| rest.iter().any(|b| a.port == b.port && b.carries == Carries::Http);
        if gateway.kind == TargetKind::IstioGateway && picked.iter().any(is_folded) {
            return Err(
                Reason::Ambiguous.because("another server has the same port; target the Gateway, and match on host")
            );
        }
        let is_own =
            |entry: &Entry| entry.via.is_some_and(|(via, listener)| std::ptr::eq(via, gateway) && is_picked(listener));
        let is_shared = || {
            let mut others = self.routing.hosts.values().flatten().filter(|entry| !is_own(entry));
            others.any(|entry| workloads.iter().any(|own| self.pods.share_a_proxy(own, &entry.workload)))
        };
        if gateway.is_managed && section.is_none() && !is_shared() {
            found.spots.extend(workloads.iter().map(|workload| (workload.clone(), Spot::default())));
            self.add_entrances(workloads, found);
        } else {
            self.pick(is_own, Prefer::WholeHost, found);
        }
        Ok(())
    }

    fn route(&self, route: &Meta, section: Option<&str>, has_section: bool, found: &mut Location) -> Result<(), Gap> {
        if let Some(name) = section.filter(|_| !has_section) {
            return Err(Reason::TargetNotFound.because(format!("it has no rule named {name}")));
        }
        let is_own = |entry: &Entry| {
            std::ptr::eq(entry.rule.owner, route) && section.is_none_or(|name| entry.rule.section == Some(name))
        };
        self.pick(is_own, Prefer::EachRule, found);
        found.gaps.extend(self.routing.gaps_of(route).iter().cloned());
        self.add_gateway_entrances(found);
        Ok(())
    }

    /// Adds the spots that hold the entries which are the target's own, and no others.
    fn pick(&self, is_own: impl Fn(&Entry) -> bool, prefer: Prefer, found: &mut Location) {
        for ((host, port), entries) in self.routing.hosts.iter().filter(|(_, entries)| entries.iter().any(&is_own)) {
            let (own, others): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| is_own(entry));
            for workload in own.iter().map(|entry| &entry.workload).collect::<HashSet<_>>() {
                let beside: Vec<_> =
                    others.iter().filter(|other| self.pods.share_a_proxy(workload, &other.workload)).collect();
                let own: Vec<_> =
                    own.iter().filter(|entry| entry.workload == *workload).map(|entry| &entry.rule).collect();
                if beside.is_empty() && (prefer == Prefer::WholeHost || own.iter().any(|rule| rule.names.is_empty())) {
                    found.spots.insert((workload.clone(), spot(workload, host, *port, None)));
                    continue;
                }
                for rule in own {
                    let is_alike = |other: &&&&Entry| {
                        rule.names.is_empty() || other.rule.names.iter().any(|it| rule.names.contains(it))
                    };
                    if let Some(Entry { rule: other, .. }) = beside.iter().find(is_alike) {
                        let other = format!("{:?} {}/{}", other.kind, other.owner.namespace, other.owner.name);
                        let cure = "give each rule a name that no other has";
                        let message = format!(
                            "on {host}:{port}, its traffic cannot be told from other traffic of {other}; {cure}"
                        );
                        found.gaps.insert(Reason::Ambiguous.because(message));
                    } else {
                        found.spots.extend(
                            rule.names.iter().map(|name| (workload.clone(), spot(workload, host, *port, Some(name)))),
                        );
                    }
                }
            }
        }
    }

    /// A target on both sidecars and a gateway is the usual way out through an egress gateway.
    fn add_gateway_entrances(&self, found: &mut Location) {
        if found.spots.iter().any(|(workload, _)| workload.side == Side::Outbound) {
            let gateways = found.spots.iter().map(|(workload, _)| workload).filter(|it| it.side == Side::Gateway);
            self.add_entrances(&gateways.cloned().collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>(), found);
        }
    }

    /// The Services that lead to these gateways.
    fn add_entrances(&self, gateways: &[Workload], found: &mut Location) {
        for gateway in gateways {
            let pods = self.pods.of_workload(gateway);
            let leads_in = |service: &&Object<Service>| {
                let behind = Workload::behind(service, Side::Gateway);
                !behind.selector.is_empty() && (pods.iter().any(|pod| behind.has(pod)) || gateway.covers(&behind))
            };
            let hosts = self
                .inventory
                .services
                .iter()
                .filter(leads_in)
                .map(|it| self.registry.service_name(&it.meta.name, &it.meta.namespace));
            found.entrances.extend(hosts.map(|host| Destination { host, port: None }));
        }
    }
}

/// A gateway listens on its Service's target port, which may be any. Its virtual hosts are named alike either way.
fn spot(workload: &Workload, host: &str, port: u16, route: Option<&String>) -> Spot {
    Spot {
        port: (workload.side != Side::Gateway).then_some(port),
        host: Some(format!("{host}:{port}")),
        route: route.cloned(),
    }
}

fn http_ports<'p>(
    ports: &'p [Port],
    section: Option<&str>,
    is_http: fn(&Port) -> bool,
    found: &mut Location,
) -> Result<Vec<&'p Port>, Gap> {
    let picked = || ports.iter().filter(|port| section.is_none_or(|name| port.name == name));
    check_sections(picked().map(|port| (port.number, is_http(port))).collect(), section, found)?;
    Ok(picked().filter(|port| is_http(port)).collect())
}

/// `picked` has each port that the target names, and whether Envoy sees the requests on it.
fn check_sections(mut picked: Vec<(u16, bool)>, section: Option<&str>, found: &mut Location) -> Result<(), Gap> {
    if let Some(name) = section.filter(|_| picked.is_empty()) {
        return Err(Reason::TargetNotFound.because(format!("it has no port or listener named {name}")));
    }
    let opaque: Vec<_> = picked.extract_if(.., |(_, is_http)| !*is_http).map(|(port, _)| port.to_string()).collect();
    if picked.is_empty() {
        return Err(Reason::Unsupported
            .because("it has no HTTP port, and Envoy sees no requests in TCP or in TLS that it does not end"));
    }
    found
        .notes
        .extend((!opaque.is_empty()).then(|| format!("Port {} is TCP or TLS, and is not limited.", opaque.join(", "))));
    Ok(())
}
