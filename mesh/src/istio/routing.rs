//! The routes that Istio will give to gateways and to callers' sidecars, under the names that it will give them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use weir_engine::snapshot::TargetKind;

use super::gap::{Gap, Reason};
use super::gateway::{Carries, Gateway, Listener};
use super::inventory::Inventory;
use super::objects::{HttpMatch, HttpRule, Labels, Meta, Object, Reference, Route, VirtualService};
use super::registry::{self, Registry, intersection, names_namespace};
use super::workload::Workload;

/// One rule of a VirtualService, an HTTPRoute or a GRPCRoute.
pub struct Rule<'a> {
    pub kind: TargetKind,
    pub owner: &'a Meta,
    pub section: Option<&'a str>,
    /// Of the Envoy routes that it becomes. None if a patch cannot name them.
    pub names: Vec<String>,
    /// Each host, with its port if the rule gives one.
    pub backends: Vec<(String, Option<u16>)>,
}

/// A rule in a virtual host.
pub struct Entry<'a> {
    pub rule: Rc<Rule<'a>>,
    pub workload: Workload,
    /// `None` in a sidecar.
    pub via: Option<(&'a Gateway<'a>, &'a Listener<'a>)>,
}

pub struct Routing<'a> {
    /// By the host and port of a virtual host.
    pub hosts: BTreeMap<(String, u16), Vec<Entry<'a>>>,
    /// Where a route was meant to run and does not, by the address of its metadata.
    gaps: HashMap<*const Meta, Vec<Gap>>,
    inventory: &'a Inventory,
    registry: &'a Registry<'a>,
    gateways: HashMap<(bool, &'a str, &'a str), &'a Gateway<'a>>,
}

impl<'a> Routing<'a> {
    pub fn new(inventory: &'a Inventory, registry: &'a Registry<'a>, gateways: &'a [Gateway<'a>]) -> Self {
        let gateways =
            gateways.iter().map(|it| ((it.kind == TargetKind::IstioGateway, &*it.meta.namespace, &*it.meta.name), it));
        let mut routing =
            Self { hosts: BTreeMap::new(), gaps: HashMap::new(), inventory, registry, gateways: gateways.collect() };
        let mut oldest_first: Vec<_> = inventory.virtual_services.iter().collect();
        oldest_first.sort_by_key(|service| &service.meta.creation_timestamp);
        let mut taken = HashSet::new();
        for service in oldest_first {
            routing.add_virtual_service(service, &mut taken);
        }
        inventory.http_routes.iter().for_each(|route| routing.add_route(TargetKind::HTTPRoute, route));
        inventory.grpc_routes.iter().for_each(|route| routing.add_route(TargetKind::GRPCRoute, route));
        routing
    }

    pub fn gateway(&self, kind: TargetKind, namespace: &str, name: &str) -> Result<&'a Gateway<'a>, Gap> {
        let found = self.gateways.get(&(kind == TargetKind::IstioGateway, namespace, name)).copied();
        found.ok_or_else(|| Reason::NotAttached.because(format!("Gateway {namespace}/{name} does not exist")))
    }

    pub fn gaps_of(&self, route: &Meta) -> &[Gap] {
        self.gaps.get(&std::ptr::from_ref(route)).map_or(&[], |gaps| gaps)
    }

    fn note(&mut self, route: &Meta, result: Result<(), Gap>) {
        if let Err(gap) = result {
            self.gaps.entry(route).or_default().push(gap);
        }
    }

    /// `taken` holds the hosts that an older VirtualService routes for sidecars, which use only one.
    fn add_virtual_service(&mut self, service: &'a Object<VirtualService>, taken: &mut HashSet<(String, Workload)>) {
        let Object { meta, spec, .. } = service;
        let hosts: Vec<_> = spec.hosts.iter().map(|host| self.registry.full_name(host, &meta.namespace)).collect();
        let named = spec.gateways.iter().map(|name| gateway_named(name, &meta.namespace));
        for gateway in named.chain(spec.gateways.is_empty().then_some(None)) {
            let rules: Vec<_> = spec.http.iter().filter_map(|rule| self.istio_rule(meta, rule, gateway)).collect();
            let Some((namespace, name)) = gateway else {
                for host in &hosts {
                    let result = self.add_for_mesh(service, host, &hosts, &rules, taken);
                    self.note(meta, result);
                }
                continue;
            };
            let gateway = self.gateway(TargetKind::IstioGateway, namespace, name);
            let result = gateway.and_then(|gateway| self.attach(gateway, |_| true, &hosts, meta, &rules));
            self.note(meta, result);
        }
    }

    fn add_for_mesh(
        &mut self,
        Object { meta, spec, .. }: &Object<VirtualService>,
        name: &str,
        all_hosts: &[String],
        rules: &[Rc<Rule<'a>>],
        taken: &mut HashSet<(String, Workload)>,
    ) -> Result<(), Gap> {
        let (ports, seen_by): (BTreeSet<_>, _) = if self.registry.is_undeclared(name) {
            // Istio serves such a host on port 80, or on the ports of the declared hosts beside it.
            let beside = all_hosts.iter().filter_map(|host| self.registry.host(host, &meta.namespace).ok());
            (
                beside.flat_map(|host| host.ports).map(|port| port.number).chain([80]).collect(),
                vec![Workload::callers(None)],
            )
        } else {
            let host = self.registry.host(name, &meta.namespace)?;
            (host.ports.iter().map(|port| port.number).collect(), host.callers)
        };
        let exported = registry::callers(spec.export_to.iter().map(String::as_str), meta);
        let pairs = exported.iter().flat_map(|a| seen_by.iter().map(move |b| (a, b)));
        let both = pairs.filter_map(|(a, b)| if a.covers(b) { Some(b) } else { b.covers(a).then_some(a) });
        let free: Vec<_> = both.filter(|&callers| taken.insert((name.into(), callers.clone()))).cloned().collect();
        if free.is_empty() {
            return Err(Reason::NotAttached.because(format!("sidecars take another route, or none, to {name}")));
        }
        self.add_to_callers(name, ports, &free, rules)
    }

    /// The rule as one gateway has it, or as sidecars do. `None` if its matches are all for others.
    fn istio_rule(&self, owner: &'a Meta, rule: &'a HttpRule, gateway: Option<(&str, &str)>) -> Option<Rc<Rule<'a>>> {
        let is_here = |item: &&HttpMatch| {
            item.gateways.is_empty()
                || item.gateways.iter().any(|name| gateway_named(name, &owner.namespace) == gateway)
        };
        let ends =
            rule.r#match.iter().filter(is_here).map(|item| &*item.name).chain(rule.r#match.is_empty().then_some(""));
        let names: BTreeSet<_> =
            ends.map(|end| if end.is_empty() { rule.name.clone() } else { format!("{}.{end}", rule.name) }).collect();
        names.first()?;
        let delegate = rule.delegate.as_ref().and_then(|to| {
            self.inventory.virtual_services.get(to.namespace.as_ref().unwrap_or(&owner.namespace), &to.name)
        });
        let delegated = delegate.into_iter().flat_map(|to| to.spec.http.iter().map(move |rule| (rule, &to.meta)));
        let backends = [(rule, owner)].into_iter().chain(delegated).flat_map(|(rule, home)| {
            rule.route.iter().map(|route| &route.destination).map(move |to| {
                let host = self.registry.unalias(self.registry.full_name(&to.host, &home.namespace));
                (host, Some(to.port.number).filter(|&number| number > 0))
            })
        });
        let is_named = rule.delegate.is_none() && !names.contains("");
        let (names, backends) = (names.into_iter().filter(|_| is_named).collect(), backends.collect());
        Some(Rc::new(Rule { kind: TargetKind::VirtualService, owner, section: Some(&rule.name), names, backends }))
    }

    fn add_route(&mut self, kind: TargetKind, route: &'a Object<Route>) {
        let Object { meta, spec, status } = route;
        let rules = spec.rules.iter().enumerate().map(|(index, rule)| {
            let backend = |to: &Reference| match to.kind.as_deref() {
                Some("Hostname") => to.name.clone(),
                _ => self.registry.service_name(&to.name, to.namespace.as_ref().unwrap_or(&meta.namespace)),
            };
            let name = rule.name.clone().unwrap_or_else(|| format!("{}.{}.{index}", meta.namespace, meta.name));
            let backends = rule.backend_refs.iter().map(|to| (self.registry.unalias(backend(to)), to.port)).collect();
            Rc::new(Rule { kind, owner: meta, section: rule.name.as_deref(), names: vec![name], backends })
        });
        let rules: Vec<_> = rules.collect();
        for parent in &spec.parent_refs {
            let said =
                status.parents.iter().filter(|said| said.parent_ref == *parent).flat_map(|said| &said.conditions);
            let refusal = said.into_iter().find(|it| it.r#type == "Accepted" && it.status == "False");
            let result = self.add_to_parent(kind, route, parent, &rules).and_then(|()| {
                let refused = |reason| Reason::NotAttached.because(format!("{} refuses it: {reason}", parent.name));
                refusal.map_or(Ok(()), |condition| Err(refused(&condition.reason)))
            });
            self.note(meta, result);
        }
    }

    fn add_to_parent(
        &mut self,
        kind: TargetKind,
        route: &Object<Route>,
        parent: &Reference,
        rules: &[Rc<Rule<'a>>],
    ) -> Result<(), Gap> {
        let home = &route.meta.namespace;
        let namespace = parent.namespace.as_ref().unwrap_or(home);
        let is_picked = |name: &str, port: u16| {
            parent.section_name.as_ref().is_none_or(|it| it == name) && parent.port.is_none_or(|it| it == port)
        };
        let hosts = match parent.kind.as_deref().unwrap_or("Gateway") {
            "Gateway" => {
                let gateway = self.gateway(TargetKind::Gateway, namespace, &parent.name)?;
                let labels = self.inventory.namespaces.get("", home).map(|namespace| &namespace.meta.labels);
                let takes =
                    |it: &Listener| is_picked(it.names[0], it.port) && allows(it, kind, namespace == home, labels);
                let any = ["*".into()];
                let hosts = if route.spec.hostnames.is_empty() { &any[..] } else { &route.spec.hostnames };
                return self.attach(gateway, takes, hosts, &route.meta, rules);
            }
            "Service" => vec![self.registry.service_name(&parent.name, namespace)],
            "ServiceEntry" => {
                self.inventory.entries.get(namespace, &parent.name).map_or_default(|it| it.spec.hosts.clone())
            }
            other => return Err(Reason::Unsupported.because(format!("Weir does not follow a route to a {other}"))),
        };
        hosts.iter().try_for_each(|name| {
            let host = self.registry.host(name, home)?;
            let ports = host.ports.iter().filter(|port| is_picked(&port.name, port.number)).map(|port| port.number);
            self.add_to_callers(name, ports.collect(), &host.callers, rules)
        })
    }

    fn add_to_callers(
        &mut self,
        host: &str,
        ports: BTreeSet<u16>,
        callers: &[Workload],
        rules: &[Rc<Rule<'a>>],
    ) -> Result<(), Gap> {
        if ports.is_empty() {
            return Err(Reason::Unsupported.because(format!("host {host} has no HTTP port")));
        }
        for port in ports {
            self.add((host.into(), port), callers, None, rules);
        }
        Ok(())
    }

    fn attach(
        &mut self,
        gateway: &'a Gateway<'a>,
        takes: impl Fn(&Listener) -> bool,
        hosts: &[String],
        owner: &Meta,
        rules: &[Rc<Rule<'a>>],
    ) -> Result<(), Gap> {
        let (workloads, home) = (gateway.workloads.as_ref().map_err(Clone::clone)?, &gateway.meta.namespace);
        let mut is_attached = false;
        for listener in
            gateway.listeners.iter().filter(|listener| listener.carries != Carries::Other && takes(listener))
        {
            let offered = listener.hosts.iter().filter_map(|entry| {
                let (namespace, host) = entry.split_once('/').unwrap_or(("*", entry));
                names_namespace(namespace, home, &owner.namespace).then_some(host)
            });
            let shared = offered.flat_map(|offered| hosts.iter().filter_map(move |host| intersection(offered, host)));
            for host in shared.map(str::to_ascii_lowercase).collect::<BTreeSet<_>>() {
                self.add((host, listener.port), workloads, Some((gateway, listener)), rules);
                is_attached = true;
            }
        }
        let refused = || format!("no HTTP listener of Gateway {home}/{} takes it", gateway.meta.name);
        if is_attached { Ok(()) } else { Err(Reason::NotAttached.because(refused())) }
    }

    fn add(
        &mut self,
        host: (String, u16),
        workloads: &[Workload],
        via: Option<(&'a Gateway<'a>, &'a Listener<'a>)>,
        rules: &[Rc<Rule<'a>>],
    ) {
        let entries = self.hosts.entry(host).or_default();
        for workload in workloads {
            entries.extend(rules.iter().map(|rule| Entry { rule: Rc::clone(rule), workload: workload.clone(), via }));
        }
    }
}

/// The namespace and name of a gateway as a VirtualService in `home` may write it, or `None` for the sidecars.
fn gateway_named<'n>(text: &'n str, home: &'n str) -> Option<(&'n str, &'n str)> {
    let mut labels = text.split('.');
    match text.split_once('/') {
        None if text == "mesh" => None,
        None => labels.next().map(|name| (labels.next().unwrap_or(home), name)),
        Some((".", name)) => Some((home, name)),
        in_full => in_full,
    }
}

/// `labels` are those of the route's namespace.
fn allows(listener: &Listener, kind: TargetKind, is_at_home: bool, labels: Option<&Labels>) -> bool {
    listener.allowed.is_some_and(|allowed| {
        let is_kind = |listed: &Reference| listed.kind == Some(format!("{kind:?}"));
        (allowed.kinds.is_empty() || allowed.kinds.iter().any(is_kind))
            && match allowed.namespaces.from.as_str() {
                "All" => true,
                "Selector" => allowed.namespaces.selector.matches(labels.unwrap_or(&Labels::new())),
                _ => is_at_home,
            }
    })
}
