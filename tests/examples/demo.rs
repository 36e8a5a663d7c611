//! `make demo`: a control plane, Weir, Envoy and a small shop on this machine, and what the examples do to traffic.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tokio::signal::unix::{SignalKind, signal};
use weir_tests::client::Call;
use weir_tests::cluster::Cluster;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::shop::{HOLD, STATUS, Shop};
use weir_tests::store::Node;
use weir_tests::weir::{Daemon, Server};
use weir_tests::{checkout, until};

const SERVICES: [&str; 6] = ["checkout", "catalog", "payments", "reports", "bank", "recommendations"];
const ORDER_RATE: &str = "/spec/rules/0/limits/0/slidingWindow/rate";

/// In the order in which they stop.
struct Demo {
    envoy: Envoy,
    server: Server,
    _operator: Daemon,
    cluster: Cluster,
    shop: Shop,
}

fn heading(text: &str) {
    println!("\n== {text}");
}

fn indented(text: &str) {
    for line in text.lines() {
        println!("   {line}");
    }
}

/// Sends a request so many times, and prints each reply. The demo fails unless `passing` of them pass.
async fn show(label: &str, call: &Call, times: usize, passing: usize) -> Result<()> {
    let mut passed = 0;
    for _ in 0..times {
        let reply = call.send().await?;
        let detail = match (reply.header("retry-after"), reply.header("x-ratelimit-remaining")) {
            ("", "") => String::new(),
            ("", remaining) => format!("{remaining} left"),
            (seconds, _) => format!("retry after {seconds} s  {}", reply.body),
        };
        indented(format!("{label}  ->  {}  {detail}", reply.status).trim_end());
        passed += usize::from(reply.status == 200);
    }
    ensure!(passed == passing, "{passed} requests passed, and {passing} should have");
    Ok(())
}

async fn envoy_for(server: &Server, shop: &Shop) -> Result<Envoy> {
    let config = Config::render(&checkout("examples"), server.grpc, (&SERVICES, shop.address), &[]).await?;
    Envoy::start("envoy", &config).await
}

fn order(envoy: &Envoy, key: &str) -> Call {
    envoy.get("/orders").host("checkout").post("{}").header("x-api-key", key)
}

impl Demo {
    async fn start() -> Result<Self> {
        println!("Starting etcd, kube-apiserver, the operator, the server, Envoy and the shop, all on loopback.");
        let (cluster, shop) = (Cluster::start().await?, Shop::start().await?);
        let (operator, server) = (cluster.operator().await?, cluster.server().await?);
        Ok(Self { envoy: envoy_for(&server, &shop).await?, server, _operator: operator, cluster, shop })
    }

    fn order(&self, key: &str) -> Call {
        order(&self.envoy, key)
    }

    /// Replaces one field of the checkout policy, and returns what kubectl says.
    async fn patch(&self, path: &str, value: &str) -> Result<String> {
        let edit = serde_json::json!([{"op": "replace", "path": path, "value": value}]).to_string();
        let said =
            self.cluster.try_kubectl(&["patch", "-n", "shop", "wrl/checkout", "--type=json", "-p", &edit], "").await?;
        Ok(said.stdout + &said.stderr)
    }

    async fn apply(&self) -> Result<()> {
        heading("kubectl apply -f examples/");
        self.cluster.kubectl(&["apply", "-f", &checkout("examples").to_string_lossy()]).await?;
        self.cluster.kubectl(&["wait", "-n", "shop", "--for=condition=Ready", "weir", "--all"]).await?;
        let table = self.cluster.kubectl(&["get", "-n", "shop", "weir"]).await?;
        indented(&table);
        Ok(())
    }

    async fn limit_each_key(&self) -> Result<()> {
        heading("Each API key may place 5 orders a minute");
        show("POST /orders, key one", &self.order("one"), 7, 5).await?;
        show("POST /orders, key two", &self.order("two"), 1, 1).await?;
        indented(&format!("The shop saw {} of these 8 requests.", self.shop.hits()));

        heading("Raise it to 7 with kubectl patch: the 5 that were used still count");
        let reloads = async || self.server.daemon.metric("weir_reloads_total", &[]).await;
        let (before, started) = (reloads().await?, Instant::now());
        self.patch(ORDER_RATE, "7/min").await?;
        until(before + 1, reloads).await?;
        indented(&format!("In force {} ms after kubectl started.", started.elapsed().as_millis()));
        show("POST /orders, key one", &self.order("one"), 3, 2).await
    }

    async fn pace(&self) -> Result<()> {
        heading("8 payments at once, for a provider that takes 5 a second: they queue for up to 1 s");
        let (call, started) = (self.envoy.get("/charge").host("payments").post("{}"), Instant::now());
        let timed = async || anyhow::Ok((call.status().await?, started.elapsed().as_millis()));
        let mut replies = try_join_all((0..8).map(|_| timed())).await?;
        replies.sort_unstable();
        for (status, millis) in &replies {
            indented(&format!("POST /charge  ->  {status}  after {millis:>4} ms"));
        }
        ensure!(replies[5].0 == 200 && replies[5].1 >= 1000, "the payments were not paced");
        Ok(())
    }

    async fn limit_concurrency(&self) -> Result<()> {
        heading("Each tenant may run 2 exports at once");
        let export = self.envoy.get("/export").host("reports").header("x-tenant", "acme").header("x-rows", "500");
        let (slow, before) = (export.clone().header(HOLD, "1"), self.shop.hits());
        let third = async {
            until(before + 2, async || Ok(self.shop.hits())).await?;
            show("GET /export, with 2 running", &export, 1, 0).await?;
            self.shop.release();
            until(2, async || self.server.daemon.metric("weir_reports_total", &[]).await).await
        };
        tokio::try_join!(slow.text(), slow.text(), third)?;
        show("GET /export, once they end ", &export, 1, 1).await
    }

    async fn shadow(&self) -> Result<()> {
        heading("A limit of 3 a minute in shadow mode changes no traffic");
        show("GET /search", &self.envoy.get("/search").host("catalog"), 5, 5).await?;
        let count = self.server.daemon.metric("weir_rule_decisions_total", &["scrapers", "shadow_refused"]).await?;
        indented(&format!("The metrics say that it would have refused {count}."));
        Ok(())
    }

    async fn breaker(&self) -> Result<()> {
        let shows = async |state| {
            let field = async || Ok(self.cluster.get("shop", "wcb/bank").await?["status"]["state"].take());
            until(state, field).await?;
            self.cluster.kubectl(&["get", "-n", "shop", "wcb"]).await.map(|table| indented(&table))
        };
        heading("The bank starts to fail: at half of 4 calls its breaker opens, and the bank gets no more");
        let (call, before) = (self.envoy.get("/transfer").host("bank").post("{}"), self.shop.hits());
        show("POST /transfer", &call, 2, 2).await?;
        show("POST /transfer", &call.clone().header(STATUS, "500"), 2, 0).await?;
        shows("Open").await?;
        show("POST /transfer", &call, 3, 0).await?;
        indented(&format!("The bank saw {} of these 7 requests.", self.shop.hits() - before));

        heading("That raises the degrade level, and recommendations are given up");
        self.recommend(1, r#"{"items": []}"#).await?;

        heading("After 3 s two probes pass. They succeed, so it closes");
        shows("HalfOpen").await?;
        show("POST /transfer", &call, 2, 2).await?;
        shows("Closed").await?;

        heading("After 2 s of calm, full service is back");
        self.recommend(0, r#"{"ok":true}"#).await
    }

    async fn recommend(&self, level: u8, body: &str) -> Result<()> {
        until(level, async || Ok(self.cluster.get("shop", "wdp/recommendations").await?["status"]["level"].take()))
            .await?;
        indented(&self.cluster.kubectl(&["get", "-n", "shop", "wdp"]).await?);
        let said = self.envoy.get("/for-you").host("recommendations").text().await?;
        indented(&format!("GET /for-you  ->  200  {said}"));
        ensure!(said.trim() == body, "the answer should have been {body}");
        Ok(())
    }

    async fn mistakes(&self) -> Result<()> {
        heading("kubectl refuses a mistake that the schema can see");
        indented(
            &self
                .patch("/spec/rules/0/onMissingKey", "Ignore")
                .await?
                .replace(", <nil>", "\n")
                .lines()
                .take(2)
                .collect::<Vec<_>>()
                .join("\n"),
        );

        heading("Any other is explained in status, and the last good form stays in force");
        self.patch("/spec/rules/0/key/0/header", "x-forwarded-for").await?;
        let accepted = self.cluster.condition(("shop", "checkout"), "Accepted", "Invalid").await?;
        indented(accepted["message"].as_str().unwrap_or_default());
        show("POST /orders, key one", &self.order("one"), 1, 0).await?;
        self.cluster.kubectl(&["apply", "-f", &checkout("examples").to_string_lossy()]).await.map(drop)
    }

    async fn fleet(&self) -> Result<()> {
        heading("Two more replicas, each behind its own Envoy, share a Valkey: 5 orders a minute between them");
        let (mut valkey, mut fleet) = (Node::start().await?, Vec::new());
        for _ in 0..2 {
            let server = self.cluster.server_with(&["--redis", &valkey.url(), "--redis-timeout=200ms"]).await?;
            fleet.push((envoy_for(&server, &self.shop).await?, server));
        }
        let all = async |metric, value| {
            try_join_all(fleet.iter().map(|(_, it)| until(value, async || it.daemon.metric(metric, &[]).await))).await
        };
        let orders = async |key, times, [first, second]: [usize; 2]| {
            show(&format!("POST /orders, key {key}, replica 1"), &order(&fleet[0].0, key), times, first).await?;
            show(&format!("POST /orders, key {key}, replica 2"), &order(&fleet[1].0, key), times, second).await
        };
        all("weir_replicas", 2).await?;
        orders("three", 3, [3, 2]).await?;

        heading("Kill Valkey: no request fails, and each replica enforces its share, rounded down");
        valkey.process.kill();
        orders("four", 3, [2, 2]).await?;
        self.cluster.condition(("shop", "checkout"), "StoreReady", "LocalShares").await?;
        indented(&self.cluster.kubectl(&["get", "-n", "shop", "wrl/checkout"]).await?);

        heading("Start it again: the replicas find it by themselves");
        valkey.restart().await?;
        all("weir_store_up", 1).await?;
        orders("five", 3, [3, 2]).await
    }

    fn invite(&self) {
        heading("Still running. In another terminal, try:");
        let (kubectl, envoy) = (checkout(".tools/bin/kubectl"), self.envoy.listen);
        indented(&format!(
            "export KUBECONFIG={}\n\
             {kubectl} -n shop get weir -o wide\n\
             {kubectl} -n shop edit wrl checkout\n\
             curl -i -X POST -H 'host: checkout' -H 'x-api-key: mine' http://{envoy}/orders\n\
             curl -s http://{}/metrics | grep rule_decisions\n\n\
             Edits to numbers and paths are live at once. Ctrl-C stops everything.",
            self.cluster.kubeconfig().display(),
            self.server.daemon.admin,
            kubectl = kubectl.display(),
        ));
    }
}

async fn tour(keep: bool) -> Result<()> {
    let demo = Demo::start().await?;
    demo.apply().await?;
    demo.limit_each_key().await?;
    demo.pace().await?;
    demo.limit_concurrency().await?;
    demo.shadow().await?;
    demo.breaker().await?;
    demo.mistakes().await?;
    demo.fleet().await?;
    if keep {
        demo.invite();
        std::future::pending::<()>().await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let keep = std::env::args().any(|argument| argument == "--keep");
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        result = tour(keep) => result?,
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    println!(
        "\nStopped everything.{}",
        if keep { "" } else { " `make demo KEEP=1` leaves it running for you to try." }
    );
    Ok(())
}
