//! A Service is enforced in its own sidecars, where no caller can skip it.

use std::collections::BTreeSet;

use super::{Atlas, Location, http_ports};
use crate::enforcement::Destination;
use crate::istio::gap::{Gap, Reason};
use crate::istio::objects::{Object, Pod, Port, Service, TargetPort, selects};
use crate::istio::workload::{DataPlane, Side, Spot, Workload};

/// The ports of `pods` that a Service's port leads to.
fn target_ports(port: &Port, pods: &[&Object<Pod>]) -> BTreeSet<u16> {
    match &port.target {
        None => [port.number].into(),
        Some(TargetPort::Number(number)) => [*number].into(),
        Some(TargetPort::Name(name)) => {
            let offered = pods.iter().flat_map(|pod| &pod.spec.containers).flat_map(|container| &container.ports);
            offered.filter(|offered| offered.name == *name).map(|offered| offered.number).collect()
        }
    }
}

/// Whether the pod's annotations let its sidecar have this port's traffic.
fn is_captured(pod: &Object<Pod>, port: u16) -> bool {
    let has = |list: &str| list.split(',').any(|item| item.trim() == "*" || item.trim().parse() == Ok(port));
    let annotations = &pod.meta.annotations;
    annotations.included_ports.as_deref().is_none_or(has) && !annotations.excluded_ports.as_deref().is_some_and(has)
}

impl Atlas<'_> {
    pub(super) fn service(
        &self,
        service: &Object<Service>,
        section: Option<&str>,
        found: &mut Location,
    ) -> Result<(), Gap> {
        let ports = http_ports(&service.spec.ports, section, Port::may_be_http_in_service, found)?;
        if service.spec.selector.is_empty() {
            return Err(
                Reason::Unsupported.because("it selects no pods; for a host outside the mesh, target a ServiceEntry")
            );
        }
        let workload = Workload::behind(service, Side::Inbound);
        let pods = self.pods.of_workload(&workload);
        self.check_sidecars(service, &pods, found)?;

        let neighbours = self.inventory.services.in_namespace(&service.meta.namespace).filter(|other| {
            let selector = &other.spec.selector;
            let has_pod = || pods.iter().any(|pod| selects(selector, &pod.meta.labels));
            !selector.is_empty()
                && (selects(selector, &workload.selector) || selects(&workload.selector, selector) || has_pod())
        });
        let neighbours: Vec<_> = neighbours.collect();
        for port in ports {
            let numbers = target_ports(port, &pods);
            if numbers.is_empty() {
                found
                    .gaps
                    .insert(Reason::NotAttached.because(format!("no pod has the targetPort of port {}", port.number)));
            }
            for number in numbers {
                let ways_in =
                    neighbours.iter().flat_map(|&other| other.spec.ports.iter().map(move |port| (other, port)));
                let is_same =
                    |port: &Port| ["", "TCP"].contains(&&*port.protocol) && target_ports(port, &pods).contains(&number);
                let ways_in: Vec<_> = ways_in.filter(|(_, port)| is_same(port)).collect();
                if let Some(cause) = self.hides_requests(service, number, &ways_in, &pods) {
                    found.gaps.insert(
                        Reason::Unsupported.because(format!("its sidecars see no HTTP on port {number}: {cause}")),
                    );
                    continue;
                }
                found.spots.insert((workload.clone(), Spot { port: Some(number), ..Spot::default() }));
                // Every Service whose pods are all among these is a way in.
                let within =
                    ways_in.iter().filter(|(other, _)| workload.covers(&Workload::behind(other, Side::Inbound)));
                found.entrances.extend(within.map(|(Object { meta, .. }, port)| Destination {
                    host: self.registry.service_name(&meta.name, &meta.namespace),
                    port: Some(port.number),
                }));
            }
        }
        Ok(())
    }

    /// An error if no pod has a sidecar, and a gap if only some have.
    fn check_sidecars(
        &self,
        service: &Object<Service>,
        pods: &[&Object<Pod>],
        found: &mut Location,
    ) -> Result<(), Gap> {
        let without: Vec<_> = pods.iter().map(|pod| pod.data_plane()).filter(|&it| it != DataPlane::Sidecar).collect();
        let expected = (pods.is_empty() && self.is_ambient(&service.meta)).then_some(DataPlane::Ambient);
        let gap = Reason::Unsupported.because(match without.first().copied().or(expected) {
            None => return Ok(()),
            Some(DataPlane::Gateway) => "its pods are gateways; target the Gateway",
            Some(DataPlane::Ambient) => "it is in ambient mode, and Weir does not configure waypoints",
            Some(_) if without.len() == pods.len() => "its pods have no Istio sidecar",
            Some(_) => "some of its pods have no Istio sidecar",
        });
        if without.len() == pods.len() {
            return Err(gap);
        }
        found.gaps.insert(gap);
        Ok(())
    }

    /// Why a sidecar has no HTTP filters for this port of the pods, if it has none.
    fn hides_requests(
        &self,
        service: &Object<Service>,
        port: u16,
        ways_in: &[(&Object<Service>, &Port)],
        pods: &[&Object<Pod>],
    ) -> Option<String> {
        if !pods.iter().all(|pod| is_captured(pod, port)) {
            return Some("a pod's annotations keep the port from its sidecar".into());
        }
        let mut listing = self.inventory.sidecars.in_namespace(&service.meta.namespace).filter(|sidecar| {
            let selector = &sidecar.spec.workload_selector.labels;
            let applies =
                selects(selector, &service.spec.selector) || pods.iter().any(|pod| selects(selector, &pod.meta.labels));
            applies && !sidecar.spec.ingress.is_empty()
        });
        // A Sidecar's list takes the place of the Services' ports. Otherwise, the oldest Service gives the protocol.
        if let Some(Object { meta, spec, .. }) = listing.next() {
            let is_listed =
                spec.ingress.iter().any(|it| it.port.number == port && (it.port.may_be_http() || it.tls.is_some()));
            return (!is_listed).then(|| format!("Sidecar {} does not list it as HTTP", meta.name));
        }
        let (oldest, way) =
            ways_in.iter().min_by_key(|(other, _)| (&other.meta.creation_timestamp, &other.meta.name))?;
        (!way.may_be_http_in_service()).then(|| format!("Service {} declares it as TCP or TLS", oldest.meta.name))
    }
}
