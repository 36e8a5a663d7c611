//! Which proxies a patch is for, and where in their config it goes.

use std::collections::{BTreeSet, HashMap};

use super::inventory::Inventory;
use super::objects::{Argument, Labels, Object, Phase, Pod, Service, selects};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Inbound,
    Outbound,
    Gateway,
}

/// One side of the proxies that a selector picks.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Workload {
    pub side: Side,
    /// `None` is every namespace.
    pub namespace: Option<String>,
    pub selector: Labels,
}

impl Workload {
    pub fn callers(namespace: Option<&str>) -> Self {
        Self { side: Side::Outbound, namespace: namespace.map(Into::into), selector: Labels::new() }
    }

    /// The pods that a Service selects.
    pub fn behind(service: &Object<Service>, side: Side) -> Self {
        Self { side, namespace: Some(service.meta.namespace.clone()), selector: service.spec.selector.clone() }
    }

    pub fn has(&self, pod: &Object<Pod>) -> bool {
        self.namespace.as_ref().is_none_or(|name| *name == pod.meta.namespace)
            && selects(&self.selector, &pod.meta.labels)
    }

    /// Whether every proxy of `other` is one of these.
    pub fn covers(&self, other: &Self) -> bool {
        self.side == other.side
            && selects(&self.selector, &other.selector)
            && (self.namespace.is_none() || self.namespace == other.namespace)
    }

    /// Higher than that of any other workload that covers this one.
    pub fn specificity(&self) -> usize {
        self.selector.len() + usize::from(self.namespace.is_some())
    }
}

/// A place among a proxy's routes. What is `None` is not narrowed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Spot {
    pub port: Option<u16>,
    pub host: Option<String>,
    pub route: Option<String>,
}

impl Spot {
    /// This spot, and each wider one that holds it.
    pub fn and_wider(&self) -> BTreeSet<Self> {
        let host = Self { route: None, ..self.clone() };
        [self.clone(), Self { host: None, ..host.clone() }, host].into()
    }
}

/// What carries a pod's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataPlane {
    Sidecar,
    Gateway,
    Ambient,
    None,
}

impl Object<Pod> {
    pub fn data_plane(&self) -> DataPlane {
        match self.spec.containers.iter().chain(&self.spec.init_containers).find(|it| it.name == "istio-proxy") {
            Some(proxy) if proxy.args.contains(&Argument::Router) => DataPlane::Gateway,
            Some(_) => DataPlane::Sidecar,
            None if self.meta.annotations.injected.is_some() => DataPlane::Sidecar,
            None if self.meta.annotations.ambient.as_deref() == Some("enabled") => DataPlane::Ambient,
            None => DataPlane::None,
        }
    }
}

/// The pods that have not finished, by label.
pub struct Pods<'a>(HashMap<(&'a str, &'a str), Vec<&'a Object<Pod>>>);

impl<'a> Pods<'a> {
    pub fn of(inventory: &'a Inventory) -> Self {
        let mut pods = Self(HashMap::new());
        for pod in inventory.pods.iter().filter(|pod| pod.status.phase == Phase::Live) {
            for (key, value) in &pod.meta.labels {
                pods.0.entry((key, value)).or_default().push(pod);
            }
        }
        pods
    }

    /// None for a workload with no selector.
    pub fn of_workload(&self, workload: &Workload) -> Vec<&'a Object<Pod>> {
        let labelled =
            workload.selector.iter().map(|(key, value)| self.0.get(&(&**key, &**value)).map_or(&[][..], |it| it));
        let fewest = labelled.min_by_key(|pods| pods.len()).unwrap_or_default().iter().copied();
        fewest.filter(|pod| workload.has(pod)).collect()
    }

    pub fn share_a_proxy(&self, a: &Workload, b: &Workload) -> bool {
        a.covers(b) || b.covers(a) || a.side == b.side && self.of_workload(a).iter().any(|pod| b.has(pod))
    }

    /// For each pod, the one workload that all of its `workloads` cover. That is where their patches are joined.
    pub fn overlaps<'w>(&self, workloads: impl Iterator<Item = &'w Workload>) -> BTreeSet<Workload> {
        let mut joint: HashMap<(&str, &str, Side), Workload> = HashMap::new();
        for workload in workloads {
            for pod in self.of_workload(workload) {
                let key = (&*pod.meta.namespace, &*pod.meta.name, workload.side);
                let joint = joint.entry(key).or_insert_with(|| workload.clone());
                joint.selector.extend(workload.selector.clone());
                joint.namespace = joint.namespace.take().or_else(|| workload.namespace.clone());
            }
        }
        joint.into_values().collect()
    }
}
