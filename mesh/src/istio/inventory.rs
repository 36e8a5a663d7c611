//! The objects that decide where a target's traffic runs.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde_json::Value;
use weir_engine::snapshot::{GATEWAY_API, ISTIO};

use super::objects::{
    DestinationRule, Gateway, GatewayClass, IstioGateway, Namespace, Object, Pod, Route, Service, ServiceEntry,
    Sidecar, VirtualService,
};
use super::without_nulls;

/// A kind of object. Each is read at version `v1`.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub group: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
    table: fn(&mut Inventory) -> &mut dyn AnyTable,
}

pub const KINDS: [Kind; 12] = [
    Kind { group: "", name: "Namespace", plural: "namespaces", table: |all| &mut all.namespaces },
    Kind { group: "", name: "Pod", plural: "pods", table: |all| &mut all.pods },
    Kind { group: "", name: "Service", plural: "services", table: |all| &mut all.services },
    Kind { group: ISTIO, name: "ServiceEntry", plural: "serviceentries", table: |all| &mut all.entries },
    Kind { group: ISTIO, name: "Gateway", plural: "gateways", table: |all| &mut all.istio_gateways },
    Kind { group: ISTIO, name: "VirtualService", plural: "virtualservices", table: |all| &mut all.virtual_services },
    Kind { group: ISTIO, name: "Sidecar", plural: "sidecars", table: |all| &mut all.sidecars },
    Kind { group: ISTIO, name: "DestinationRule", plural: "destinationrules", table: |all| &mut all.destination_rules },
    Kind { group: GATEWAY_API, name: "GatewayClass", plural: "gatewayclasses", table: |all| &mut all.classes },
    Kind { group: GATEWAY_API, name: "Gateway", plural: "gateways", table: |all| &mut all.gateways },
    Kind { group: GATEWAY_API, name: "HTTPRoute", plural: "httproutes", table: |all| &mut all.http_routes },
    Kind { group: GATEWAY_API, name: "GRPCRoute", plural: "grpcroutes", table: |all| &mut all.grpc_routes },
];

/// A namespace, which is empty for a kind that has none, and a name.
pub type Key = (String, String);

#[derive(Default)]
pub struct Inventory {
    /// It has all of a cluster's objects, and not just those in some files.
    pub is_whole: bool,
    pub(super) namespaces: Table<Namespace>,
    pub(super) pods: Table<Pod>,
    pub(super) services: Table<Service>,
    pub(super) entries: Table<ServiceEntry>,
    pub(super) istio_gateways: Table<IstioGateway>,
    pub(super) virtual_services: Table<VirtualService>,
    pub(super) sidecars: Table<Sidecar>,
    pub(super) destination_rules: Table<DestinationRule>,
    pub(super) classes: Table<GatewayClass>,
    pub(super) gateways: Table<Gateway>,
    pub(super) http_routes: Table<Route>,
    pub(super) grpc_routes: Table<Route>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {kind} {name}: {cause}")]
pub struct Unreadable {
    kind: &'static str,
    name: String,
    cause: serde_json::Error,
}

impl Inventory {
    /// Returns whether anything that Weir reads has changed.
    pub fn insert(&mut self, kind: Kind, object: Value) -> Result<bool, Unreadable> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default().into();
        (kind.table)(self).insert(without_nulls(object)).map_err(|cause| Unreadable { kind: kind.name, name, cause })
    }

    /// Takes an object as it stands in a file, if it is of a kind that matters.
    pub fn insert_written(&mut self, mut object: Value) -> Result<(), Unreadable> {
        let group = object["apiVersion"].as_str().and_then(|text| text.split_once('/')).unwrap_or_default().0;
        let Some(kind) = KINDS.into_iter().find(|kind| kind.group == group && object["kind"] == kind.name) else {
            return Ok(());
        };
        if !["Namespace", "GatewayClass"].contains(&kind.name)
            && let Some(metadata) = object["metadata"].as_object_mut()
        {
            metadata.entry("namespace").or_insert("default".into());
        }
        self.insert(kind, object).map(drop)
    }

    pub fn remove(&mut self, kind: Kind, key: &Key) {
        (kind.table)(self).remove(key);
    }

    pub fn keys(&mut self, kind: Kind) -> BTreeSet<Key> {
        (kind.table)(self).keys()
    }
}

#[derive(Default)]
pub(super) struct Table<Spec: Default>(BTreeMap<Key, Object<Spec>>);

impl<Spec: Default> Table<Spec> {
    pub fn get(&self, namespace: &str, name: &str) -> Option<&Object<Spec>> {
        self.0.get(&(namespace.into(), name.into()))
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = &Object<Spec>> {
        let from_first = self.0.range((namespace.to_owned(), String::new())..).map(|(_, object)| object);
        from_first.take_while(move |object| object.meta.namespace == namespace)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object<Spec>> {
        self.0.values()
    }
}

trait AnyTable {
    fn insert(&mut self, object: Value) -> serde_json::Result<bool>;
    fn remove(&mut self, key: &Key);
    fn keys(&self) -> BTreeSet<Key>;
}

impl<Spec: Default + PartialEq + DeserializeOwned> AnyTable for Table<Spec> {
    fn insert(&mut self, object: Value) -> serde_json::Result<bool> {
        let object: Object<Spec> = serde_json::from_value(object)?;
        let key = (object.meta.namespace.clone(), object.meta.name.clone());
        let is_new = self.0.get(&key) != Some(&object);
        self.0.insert(key, object);
        Ok(is_new)
    }

    fn remove(&mut self, key: &Key) {
        self.0.remove(key);
    }

    fn keys(&self) -> BTreeSet<Key> {
        self.0.keys().cloned().collect()
    }
}
