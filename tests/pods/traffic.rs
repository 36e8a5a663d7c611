//! An Envoy pod, and continuous requests that detect an unchecked request or a lost count.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::process::Command;
use tokio::task::JoinSet;
use weir_tests::client::Call;
use weir_tests::cluster::NAMESPACE;
use weir_tests::process::run;
use weir_tests::shop::Shop;
use weir_tests::weir::Folder;
use weir_tests::{policy, until};

use crate::installation::{run_kubectl, run_kubectl_with_input};

const NODE_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 244, 0, 1);
pub const QUOTA: usize = 4;
const ENVOY_POD: &str = "apiVersion: v1
kind: Pod
metadata: {name: envoy}
spec:
  volumes: [{name: config, configMap: {name: envoy}}]
  containers:
    - name: envoy
      image: envoy:test
      args: [--concurrency, '1', --disable-hot-restart, -c, /config/envoy.yaml]
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
      volumeMounts: [{name: config, mountPath: /config}]";

pub struct Proxy {
    address: SocketAddr,
    _shop: Shop,
}

impl Proxy {
    /// Applies a policy, and starts an Envoy whose config the `weir` command renders.
    pub async fn start(mut weir: Command) -> Result<Self> {
        let rules = format!(
            "{{name: open, match: [{{path: {{prefix: /open}}}}], limits: [{{tokenBucket: {{rate: 100000/s}}}}]}},
            {{name: quota, match: [{{path: {{prefix: /quota}}}}], key: [{{header: x-key}}],
              limits: [{{fixedWindow: {{rate: {QUOTA}/month}}}}]}}"
        );
        let (policy, shop) = (policy::on("checkout", &rules), Shop::start_on(NODE_ADDRESS).await?);
        let policy_directory = Folder::with(&policy)?;
        weir.args(["render", "envoy", "--listen=0.0.0.0:8080", "--policies", &policy_directory.path("")]);
        weir.arg(format!("--weir=weir-server.{NAMESPACE}.svc.cluster.local:8081"));
        let config = run(weir.arg(format!("--backend=checkout={}", shop.address)), "").await?.success()?;
        run_kubectl_with_input("apply -n shop -f -", &policy).await?;
        run_kubectl_with_input("create -n shop configmap envoy --from-file=envoy.yaml=/dev/stdin", &config).await?;
        run_kubectl_with_input("create -n shop -f -", ENVOY_POD).await?;
        run_kubectl("wait -n shop --for=condition=Ready --timeout=2m pod/envoy wrl/checkout").await?;
        let ip = run_kubectl("get -n shop pod/envoy -o jsonpath={.status.podIP}").await?;
        let proxy = Self { address: SocketAddr::new(ip.parse()?, 8080), _shop: shop };
        until("checked 200", async || Ok(get_outcome(&Call::get(proxy.address, "/open")).await)).await?;
        Ok(proxy)
    }

    pub fn build_quota_call(&self, key: &str) -> Call {
        Call::get(self.address, "/quota").header("x-key", key)
    }

    /// Uses up the quota without being denied, so that only the store knows that it is spent.
    pub async fn spend_quota(&self, key: &str) -> Result<()> {
        ensure!(self.build_quota_call(key).passes(QUOTA).await? == QUOTA, "the quota of {key} was already in use");
        Ok(())
    }

    /// Sends about 50 requests a second that must be admitted. With `spent_key`, as many must be denied.
    pub fn start_traffic(&self, spent_key: Option<&str>) -> Traffic {
        let mut traffic = Traffic::default();
        let denied = spent_key.map(|key| (self.build_quota_call(key), "checked 429"));
        for (call, expected) in denied.into_iter().chain([(Call::get(self.address, "/open"), "checked 200")]) {
            let counts = Arc::clone(&traffic.counts);
            traffic.tasks.spawn(async move {
                loop {
                    let outcome = get_outcome(&call).await;
                    if outcome != expected {
                        println!("{}: expected {expected}, got {outcome}", jiff::Timestamp::now());
                    }
                    *counts.lock().unwrap().entry((expected, outcome)).or_default() += 1;
                    tokio::time::sleep(Duration::from_millis(15)).await;
                }
            });
        }
        traffic
    }
}

/// Only a reply that the server has checked has rate-limit headers.
async fn get_outcome(call: &Call) -> String {
    match call.send().await {
        Ok(reply) if reply.header("x-ratelimit-limit").is_empty() => format!("unchecked {}", reply.status),
        Ok(reply) => format!("checked {}", reply.status),
        Err(error) => error.to_string(),
    }
}

#[derive(Default)]
pub struct Traffic {
    /// By the expected and the actual outcome.
    counts: Arc<Mutex<BTreeMap<(&'static str, String), usize>>>,
    tasks: JoinSet<()>,
}

impl Traffic {
    /// Fails unless there were requests since the last call, and each had its expected outcome.
    pub fn verify_outcomes(&self, step: &str) -> Result<()> {
        let counts = std::mem::take(&mut *self.counts.lock().unwrap());
        println!("{step}: {counts:?}");
        let is_expected = counts.keys().all(|(expected, actual)| expected == actual);
        ensure!(is_expected && counts.len() == self.tasks.len(), "{step}: (expected, actual) outcomes: {counts:?}");
        Ok(())
    }
}
