//! Clusters: how Envoy reaches Weir and the backends.

use std::net::IpAddr;
use std::str::FromStr;

use serde_json::{Value, json};

use crate::proxy::Proxy;
use crate::typed;

pub(crate) const CHECKS: &str = "weir.checks";
/// Apart from the checks, so that those held in a leaky bucket cannot crowd out the reports that free slots.
pub(crate) const REPORTS: &str = "weir.reports";

/// A host or an IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address such as 127.0.0.1:8081, [::1]:8081 or weir.internal:8081")]
pub struct BadAddress(String);

impl FromStr for Address {
    type Err = BadAddress;

    fn from_str(text: &str) -> Result<Self, BadAddress> {
        let named = || {
            let (host, port) = text.rsplit_once(':').filter(|(host, _)| is_host_name(host))?;
            Some(Self { host: host.into(), port: port.parse().ok()? })
        };
        text.parse::<std::net::SocketAddr>().ok().map(Self::from).or_else(named).ok_or_else(|| BadAddress(text.into()))
    }
}

impl From<std::net::SocketAddr> for Address {
    fn from(socket: std::net::SocketAddr) -> Self {
        Self { host: socket.ip().to_string(), port: socket.port() }
    }
}

impl Address {
    pub(crate) fn to_json(&self) -> Value {
        json!({"socket_address": {"address": self.host, "port_value": self.port}})
    }
}

pub(crate) fn is_host_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// An HTTP/1.1 cluster. A name is resolved again and again, so Envoy follows its replicas.
pub(crate) fn plain(name: &str, address: &Address) -> Value {
    // At Envoy's default of 1,024, checks past it would fail open and requests past it would get a 503.
    let wide = json!({"max_connections": 1_000_000, "max_pending_requests": 1_000_000, "max_requests": 1_000_000});
    let mut cluster = json!({
        "name": name,
        "connect_timeout": "1s",
        "circuit_breakers": {"thresholds": [wide]},
        "load_assignment": {
            "cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address.to_json()}}]}],
        },
    });
    if address.host.parse::<IpAddr>().is_err() {
        cluster["type"] = "STRICT_DNS".into();
        cluster["dns_lookup_family"] = "V4_PREFERRED".into();
    }
    cluster
}

pub(crate) fn http2(name: &str, address: &Address, options: &Value) -> Value {
    const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    let options = typed(OPTIONS, json!({"explicit_http_config": {"http2_protocol_options": options}}));
    let mut cluster = plain(name, address);
    cluster["typed_extension_protocol_options"] = json!({OPTIONS: options});
    cluster
}

/// The clusters that Weir's filters call.
pub(crate) fn weir(address: &Address, proxy: &Proxy) -> [Value; 2] {
    // A check has a long timeout, so it is the pings that find a server which has frozen.
    let pings = json!({"connection_keepalive": {"interval": "1s", "timeout": "1s"}});
    [CHECKS, REPORTS].map(|name| {
        let mut cluster = http2(&proxy.name(name), address, &pings);
        // A proxy starts whether or not it finds Weir, and passes over a replica that has stopped answering.
        cluster["wait_for_warm_on_init"] = false.into();
        // Left alone, each ejection lasts longer, up to 5 minutes. Overload would then idle half the fleet for that long.
        cluster["outlier_detection"] = json!({
            "base_ejection_time": "5s", "max_ejection_time": "5s", "interval": "1s", "max_ejection_percent": 50,
        });
        cluster
    })
}

/// A transport socket that checks the server's name. `own` is the field with the proxy's certificates, and its value.
pub(crate) fn tls(server: &Address, authority: &Value, (field, own): (&str, Value)) -> Value {
    let name = server.host.trim_end_matches('.');
    let kind = if name.parse::<IpAddr>().is_ok() { "IP_ADDRESS" } else { "DNS" };
    let context = json!({
        "alpn_protocols": ["h2"],
        "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
        field: own,
        "validation_context": {
            "trusted_ca": authority,
            "match_typed_subject_alt_names": [{"san_type": kind, "matcher": {"exact": name}}],
        },
    });
    let config =
        typed("envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext", json!({"common_tls_context": context}));
    json!({"name": "envoy.transport_sockets.tls", "typed_config": config})
}
