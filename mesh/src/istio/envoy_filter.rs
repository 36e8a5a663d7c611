//! An EnvoyFilter, and how it is written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};
use weir_engine::degrade::Detour;

use super::workload::{Side, Spot, Workload};
use super::{Settings, Tls, without_nulls};
use crate::enforcement::{Destination, Filters, Route};
use crate::proxy::Proxy;
use crate::tuning::Tuning;
use crate::{cluster, detour, duration, typed};

const MANAGER: &str = "envoy.filters.network.http_connection_manager";
const ROUTER: &str = "envoy.filters.http.router";

/// Compares equal to another when its JSON would be the same, and is a small fraction of the size.
#[derive(Clone, Debug, PartialEq)]
pub struct EnvoyFilter {
    pub namespace: String,
    pub name: String,
    pub(super) workload: Workload,
    pub(super) proxy: Proxy,
    pub(super) settings: Arc<Settings>,
    /// The filters of the wider workloads whose patches this one has joined to its own.
    pub(super) replaces: BTreeSet<String>,
    /// By the port of their listener, or for all listeners.
    pub(super) filters: BTreeMap<Option<u16>, Filters>,
    pub(super) routes: Vec<(Spot, Route)>,
    /// For whole virtual hosts, each with its cluster.
    pub(super) detours: BTreeSet<(Spot, (Detour, String))>,
    pub(super) clusters: Vec<(Destination, Tuning)>,
}

impl EnvoyFilter {
    pub const API_VERSION: &str = "networking.istio.io/v1alpha3";
    /// The one way to set a cluster's thresholds. The CRD of an Istio before 1.31 refuses it.
    pub const REPLACE_LIST: &str = "MERGE_AND_REPLACE_LIST";

    /// Routes are of no use before their filters, so these are written first.
    pub fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    pub fn to_json(&self) -> Value {
        let mut patches = self.cluster_patches();
        patches.extend(self.replaces.iter().map(|name| self.filter_patch(None, name, "REMOVE", None)));
        patches.extend(self.filters.iter().flat_map(|(&port, filters)| self.filter_patches(port, filters)));
        patches.extend(self.routes.iter().flat_map(|(spot, route)| self.route_patches(spot, route)));
        patches.extend(self.detours.iter().map(|(spot, (to, cluster))| {
            let host = spot.host.as_ref().map(|name| json!({"name": name}));
            let place =
                json!({"routeConfiguration": {"portNumber": spot.port.filter(|_| host.is_none()), "vhost": host}});
            self.patch("HTTP_ROUTE", place, "INSERT_FIRST", Some(detour::route(to, cluster)))
        }));
        patches.extend(self.clusters.iter().map(|(Destination { host, port }, tuning)| {
            let operation = if matches!(tuning, Tuning::Pool(_)) { Self::REPLACE_LIST } else { "MERGE" };
            let place = json!({"cluster": {"service": host, "portNumber": port}});
            self.patch("CLUSTER", place, operation, Some(tuning.to_json()))
        }));
        // Istio applies the lowest first, and a narrower workload must have the last word.
        let mut spec = json!({"priority": self.workload.specificity() + 1, "configPatches": patches});
        if !self.workload.selector.is_empty() {
            spec["workloadSelector"] = json!({"labels": self.workload.selector});
        }
        let metadata = json!({"name": self.name, "namespace": self.namespace, "labels": self.settings.labels()});
        json!({"apiVersion": Self::API_VERSION, "kind": "EnvoyFilter", "metadata": metadata, "spec": spec})
    }

    fn patch(&self, apply_to: &str, mut place: Value, operation: &str, value: Option<Value>) -> Value {
        place["context"] = match self.workload.side {
            Side::Inbound => "SIDECAR_INBOUND",
            Side::Outbound => "SIDECAR_OUTBOUND",
            Side::Gateway => "GATEWAY",
        }
        .into();
        // An object in the root namespace would otherwise reach every namespace.
        if self.workload.namespace.as_ref() == Some(&self.settings.root_namespace) {
            place["proxy"] = json!({"metadata": {"NAMESPACE": self.settings.root_namespace}});
        }
        let mut patch = json!({"applyTo": apply_to, "match": place, "patch": {"operation": operation}});
        patch["patch"]["value"] = value.into();
        without_nulls(patch)
    }

    /// Weir's own clusters, which no Sidecar, `exportTo` or DestinationRule can hide or change.
    fn cluster_patches(&self) -> Vec<Value> {
        let clusters =
            self.filters.values().any(Filters::calls_weir).then(|| cluster::weir(&self.settings.weir, &self.proxy));
        let patches = clusters.into_iter().flatten().map(|mut cluster| {
            cluster["transport_socket"] = self.settings.tls.as_ref().map(|tls| self.transport_socket(tls)).into();
            self.patch("CLUSTER", json!({}), "ADD", Some(cluster))
        });
        patches.collect()
    }

    fn transport_socket(&self, tls: &Tls) -> Value {
        let agent = json!({"api_type": "GRPC", "transport_api_version": "V3", "set_node_on_first_message_only": true,
            "grpc_services": [{"envoy_grpc": {"cluster_name": "sds-grpc"}}]});
        // Exactly as Istio writes it, so that Envoy shares the one subscription.
        let source = json!({"api_config_source": agent, "initial_fetch_timeout": "0s", "resource_api_version": "V3"});
        let own = tls.shows_identity.then(|| json!([{"name": "default", "sds_config": source}]));
        let authority = json!({"inline_string": tls.authority});
        cluster::tls(&self.settings.weir, &authority, ("tls_certificate_sds_secret_configs", own.into()))
    }

    /// Just before the router, where JWT claims have been verified. Istio does not notice a filter that is there
    /// already, so each is removed first.
    fn filter_patches(&self, port: Option<u16>, filters: &Filters) -> Vec<Value> {
        let mut patches = Vec::new();
        for filter in filters.to_json(&self.proxy) {
            patches.push(self.filter_patch(port, filter["name"].as_str().unwrap_or_default(), "REMOVE", None));
            patches.push(self.filter_patch(port, ROUTER, "INSERT_BEFORE", Some(filter)));
        }
        let fields = json!({"local_reply_config": {"mappers": filters.mappers()}});
        let config = typed("envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager", fields);
        patches.push(self.patch(
            "NETWORK_FILTER",
            self.listener(port, None),
            "MERGE",
            Some(json!({"typed_config": config})),
        ));
        patches
    }

    fn filter_patch(&self, port: Option<u16>, at: &str, operation: &str, filter: Option<Value>) -> Value {
        self.patch("HTTP_FILTER", self.listener(port, Some(at)), operation, filter)
    }

    /// Inbound ports are filter chains of one listener.
    fn listener(&self, port: Option<u16>, http_filter: Option<&str>) -> Value {
        let (chain, listener) = if self.workload.side == Side::Inbound { (port, None) } else { (None, port) };
        let filter = json!({"name": MANAGER, "subFilter": http_filter.map(|name| json!({"name": name}))});
        json!({"listener": {"portNumber": listener, "filterChain": {"destinationPort": chain, "filter": filter}}})
    }

    fn route_patches(&self, spot: &Spot, route: &Route) -> impl Iterator<Item = Value> {
        let host = spot
            .host
            .as_ref()
            .map(|name| json!({"name": name, "route": spot.route.as_ref().map(|name| json!({"name": name}))}));
        // A caller's virtual host has the port in its name, and its route config is named in more than one way.
        let port = spot.port.filter(|_| host.is_none());
        let place = (host.is_some() || port.is_some()).then(|| json!({"portNumber": port, "vhost": host}));
        let apply_to = if spot.route.is_some() { "HTTP_ROUTE" } else { "VIRTUAL_HOST" };
        let filters = self.patch(
            apply_to,
            json!({"routeConfiguration": place}),
            "MERGE",
            Some(route.to_json(&self.proxy).into()),
        );
        let timeout = route.timeout.map(duration).map(|timeout| {
            // Merged into a redirect, it would make a route with no cluster.
            let host = json!({"name": spot.host, "route": {"name": spot.route, "action": "ROUTE"}});
            // For gRPC, Istio's routes go by the second.
            let value = json!({"route": {"timeout": timeout, "max_grpc_timeout": timeout}});
            self.patch(
                "HTTP_ROUTE",
                json!({"routeConfiguration": {"portNumber": port, "vhost": host}}),
                "MERGE",
                Some(value),
            )
        });
        [filters].into_iter().chain(timeout)
    }
}
