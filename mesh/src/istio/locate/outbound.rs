//! Targets that are enforced in whichever proxy sends the request to them: a caller's sidecar, or a gateway.

use super::{Atlas, Location, http_ports, spot};
use crate::enforcement::Destination;
use crate::istio::gap::{Gap, Reason};
use crate::istio::objects::{Object, Port, Service, ServiceEntry};
use crate::istio::registry::Host;
use crate::istio::routing::Entry;
use crate::istio::workload::Workload;

impl Atlas<'_> {
    pub(super) fn entry(
        &self,
        entry: &Object<ServiceEntry>,
        section: Option<&str>,
        found: &mut Location,
    ) -> Result<(), Gap> {
        let ports = http_ports(&entry.spec.ports, section, Port::may_be_http, found)?;
        self.hosts(&entry.spec.hosts, &entry.meta.namespace, &ports, section.is_some(), found);
        Ok(())
    }

    pub(super) fn callers_of(
        &self,
        service: &Object<Service>,
        section: Option<&str>,
        found: &mut Location,
    ) -> Result<(), Gap> {
        if service.spec.external_name.is_some() {
            return Err(Reason::Unsupported.because("it is another name for a host; target that host's ServiceEntry"));
        }
        let ports = http_ports(&service.spec.ports, section, Port::may_be_http_in_service, found)?;
        let name = self.registry.service_name(&service.meta.name, &service.meta.namespace);
        self.hosts(&[name], &service.meta.namespace, &ports, section.is_some(), found);
        Ok(())
    }

    fn hosts(&self, names: &[String], namespace: &str, ports: &[&Port], by_port: bool, found: &mut Location) {
        for name in names {
            let Ok(host) = self.registry.host(name, namespace).map_err(|gap| found.gaps.insert(gap)) else { continue };
            if host.is_shared {
                let note = format!("Another namespace also declares {name}, so only callers in this one are limited.");
                found.notes.insert(note);
            }
            for port in ports {
                self.own_virtual_host(name, &host, port.number, by_port, found);
            }
            self.routes_to(name, &host, by_port, found);
        }
        found.only_to.sort();
        found.only_to.dedup();
        self.add_gateway_entrances(found);
    }

    fn own_virtual_host(&self, name: &str, host: &Host, port: u16, by_port: bool, found: &mut Location) {
        let entries = self.routing.hosts.get(&(name.into(), port)).into_iter().flatten();
        let (onward, elsewhere): (Vec<_>, Vec<_>) =
            entries.flat_map(|entry| &entry.rule.backends).partition(|(backend, _)| backend == name);
        // A route may change the port, as it does to originate TLS.
        let reached = onward.iter().filter_map(|(_, port)| *port).chain([port]);
        found.only_to.extend(reached.map(|port| Destination { host: name.into(), port: by_port.then_some(port) }));
        for callers in &host.callers {
            found.add(callers, spot(callers, name, port, None), !elsewhere.is_empty());
        }
    }

    fn routes_to(&self, name: &str, host: &Host, by_port: bool, found: &mut Location) {
        let leads_here = |entry: &&Entry| {
            let owner = Workload::callers(Some(&entry.rule.owner.namespace));
            entry.rule.backends.iter().any(|(backend, _)| backend == name)
                && host.callers.iter().any(|it| it.covers(&owner))
        };
        for ((virtual_host, port), entries) in &self.routing.hosts {
            for entry in entries.iter().filter(leads_here) {
                let mut workloads: Vec<_> =
                    host.callers.iter().filter(|callers| entry.workload.covers(callers)).collect();
                workloads.extend(workloads.is_empty().then_some(&entry.workload));
                // A name may be another rule's too, or be none at all. `only_to` sorts that out.
                let names = entry.rule.names.iter().map(Some).chain(entry.rule.names.is_empty().then_some(None));
                for route in names {
                    let alike = entries.iter().filter(|other| route.is_none_or(|it| other.rule.names.contains(it)));
                    let is_mixed =
                        by_port || alike.flat_map(|it| &it.rule.backends).any(|(backend, _)| backend != name);
                    for workload in &workloads {
                        found.add(workload, spot(workload, virtual_host, *port, route), is_mixed);
                    }
                }
            }
        }
    }
}
