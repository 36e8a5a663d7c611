//! Made-up access logs.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// After 10:00 UTC on a Monday.
    pub millis: i64,
    pub took: u32,
    pub status: u16,
    pub host: &'a str,
    pub path: &'a str,
    pub client: &'a str,
    pub agent: &'a str,
}

impl Request<'_> {
    pub fn at(millis: i64) -> Self {
        Self { millis, took: 5, status: 200, host: "checkout", path: "/", client: "192.0.2.7", agent: "curl/8" }
    }

    fn start(&self) -> String {
        format!("{:.3}", Timestamp::constant(1_799_056_800, 0) + SignedDuration::from_millis(self.millis))
    }

    /// In Istio's default text.
    pub fn text(&self) -> String {
        let Self { took, status, host, path, client, agent, .. } = self;
        format!(
            "[{}] \"GET {path} HTTP/1.1\" {status} - via_upstream - \"-\" 0 512 {took} {took} \"-\" \"{agent}\" \
             \"7c1d2f0e-5b1a-4c55-9a51-0c7e3f6a9d10\" \"{host}\" \"10.0.0.9:8080\" \
             outbound|80||{host}.shop.svc.cluster.local 10.0.0.4:41000 10.96.0.7:80 {client}:52000 - default\n",
            self.start()
        )
    }

    /// In Istio's default JSON.
    pub fn json(&self) -> String {
        let Self { took, status, host, path, client, agent, .. } = self;
        let line = json!({
            "authority": host, "bytes_received": 0, "bytes_sent": 512, "connection_termination_details": null,
            "downstream_local_address": "10.96.0.7:80", "downstream_remote_address": format!("{client}:52000"),
            "duration": took, "method": "GET", "path": path, "protocol": "HTTP/1.1",
            "request_id": "7c1d2f0e-5b1a-4c55-9a51-0c7e3f6a9d10", "requested_server_name": null,
            "response_code": status, "response_code_details": "via_upstream", "response_flags": "-",
            "route_name": "default", "start_time": self.start(),
            "upstream_cluster": format!("outbound|80||{host}.shop.svc.cluster.local"), "upstream_host": "10.0.0.9:8080",
            "upstream_local_address": "10.0.0.4:41000", "upstream_service_time": took.to_string(),
            "upstream_transport_failure_reason": null, "user_agent": agent, "x_forwarded_for": null,
        });
        format!("{line}\n")
    }
}
