//! The running system, and what can be done to it.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::envoy::{Config, Envoy, manager};
use weir_tests::policy::{breaker, named, on, target_refs};
use weir_tests::process::{Process, Signal};
use weir_tests::shop::Shop;
use weir_tests::store::{Node, VALKEY};
use weir_tests::weir::{Daemon, Folder, Server};
use weir_tests::{eventually, until};

/// What the quota's limit is edited within.
pub const LIMITS: RangeInclusive<usize> = 8..=12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Api,
    Redis,
    Operator,
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    DeleteLeadersLease,
    RollServers,
    Break(Subject, Way),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    Kill,
    Freeze,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::Break(Subject::Api, Way::Kill),
        Self::Break(Subject::Api, Way::Freeze),
        Self::Break(Subject::Redis, Way::Kill),
        Self::Break(Subject::Redis, Way::Freeze),
        Self::Break(Subject::Operator, Way::Kill),
        Self::Break(Subject::Operator, Way::Freeze),
        Self::Break(Subject::Server, Way::Kill),
        Self::Break(Subject::Server, Way::Freeze),
        Self::RollServers,
        Self::DeleteLeadersLease,
    ];

    pub fn subject(self) -> Option<Subject> {
        if let Self::Break(subject, _) = self { Some(subject) } else { None }
    }
}

/// The first server and the first operator are frozen, but never killed, so that a leak would show in them.
pub struct World {
    pub envoy: Envoy,
    servers: Vec<Server>,
    operators: Vec<Daemon>,
    store: Node,
    cluster: Cluster,
    files: Folder,
    _shop: Shop,
}

/// It fails closed, so no fault excuses one request too many. Its second rule has room for two keys' worth.
fn quota(limit: usize, is_bad: bool) -> String {
    let rule = |name: &str, count| {
        format!("{{name: {name}, key: [{{header: {name}}}], limits: [{{fixedWindow: {{rate: {count}/10years}}}}]}}")
    };
    let bad =
        if is_bad { ", {name: bad, match: [{path: {regex: '('}}], limits: [{concurrency: {max: 1}}]}" } else { "" };
    let rules = format!("{}, {}{bad}", rule("key", if is_bad { 99 } else { limit }), rule("team", 2 * limit));
    named("quota", &format!("{}, failureMode: Deny, rules: [{rules}]", target_refs("Service/quota")))
}

fn policies() -> String {
    quota(*LIMITS.start(), false)
        + &on(
            "open",
            "{name: a, key: [{header: key}], limits: [{tokenBucket: {rate: 1000/s}}, {slidingWindow: {rate: 9000/s}}]}",
        )
        + &on("slots", "{name: a, key: [{header: team}], limits: [{concurrency: {max: 3, leaseTimeout: 2s}}]}")
        + &breaker(
            "flaky",
            "Service/flaky",
            "window: 2s, open: {duration: 1s, maxDuration: 2s}, halfOpen: {timeout: 2s}",
        )
}

impl World {
    pub async fn start() -> Result<Self> {
        let (cluster, shop, files) = (Cluster::start().await?, Shop::start().await?, Folder::with(&policies())?);
        let store = Node::start_with(VALKEY, "appendonly yes\nappendfsync no").await?;
        cluster.apply(&policies()).await?;
        let (mut operators, mut servers) = (Vec::new(), Vec::new());
        for name in ["--pod-name=a", "--pod-name=b"] {
            operators.push(cluster.operator_with(&[name]).await?);
        }
        for _ in 0..3 {
            servers
                .push(cluster.server_with(&["--redis", &store.url(), "--redis-timeout=1s", "--drain-delay=1s"]).await?);
        }
        let backends = (&["quota", "open", "slots", "flaky"][..], shop.address);
        let mut config = Config::render(files.0.path(), servers[0].grpc, backends, &[]).await?;
        config.edit(|config| {
            config["node"] = json!({"id": "chaos", "cluster": "chaos"});
            // A busy machine is not one of the faults.
            let filters = manager(config)["http_filters"].as_array_mut().into_iter().flatten();
            filters.filter_map(|it| it["typed_config"].get_mut("timeout")).for_each(|it| *it = "3s".into());
            // A file stands in for the headless Service.
            for cluster in config["static_resources"]["clusters"].as_array_mut().unwrap().iter_mut().take(2) {
                let source = json!({"path_config_source": {"path": files.path("endpoints.json")}});
                (cluster["type"], cluster["load_assignment"]) = ("EDS".into(), json!(null));
                cluster["eds_cluster_config"] = json!({"service_name": "weir", "eds_config": source});
            }
        })?;
        publish(&files, &servers, None)?;
        let envoy = Envoy::start("envoy", &config).await?;
        let world = Self { envoy, servers, operators, store, cluster, files, _shop: shop };
        world.check_calm(*LIMITS.start()).await?;
        Ok(world)
    }

    fn process(&mut self, subject: Subject, way: Way) -> &mut Process {
        let index = usize::from(way == Way::Kill);
        match subject {
            Subject::Api => &mut self.cluster.api_server,
            Subject::Redis => &mut self.store.process,
            Subject::Operator => &mut self.operators[index].process,
            Subject::Server => &mut self.servers[index].daemon.process,
        }
    }

    pub async fn inflict(&mut self, faults: &[Fault]) -> Result<()> {
        for &fault in faults {
            match fault {
                Fault::Break(subject, Way::Kill) => self.process(subject, Way::Kill).kill(),
                Fault::Break(subject, Way::Freeze) => self.process(subject, Way::Freeze).signal(Signal::STOP)?,
                Fault::DeleteLeadersLease => {
                    self.cluster.kubectl(&["delete", "--wait=false", "-n", NAMESPACE, "lease/weir-operator"]).await?;
                }
                Fault::RollServers => {
                    for index in 1..self.servers.len() {
                        self.servers[index].daemon.process.signal(Signal::TERM)?;
                        publish(&self.files, &self.servers, Some(index))?;
                        ensure!(self.servers[index].daemon.process.exit().await?.success(), "a drain failed");
                        self.servers[index].daemon.restart().await?;
                        publish(&self.files, &self.servers, None)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub async fn heal(&mut self, faults: &[Fault]) -> Result<()> {
        for &fault in faults {
            match fault {
                Fault::Break(subject, Way::Kill) => self.process(subject, Way::Kill).restart()?,
                Fault::Break(subject, Way::Freeze) => self.process(subject, Way::Freeze).signal(Signal::CONT)?,
                _ => {}
            }
        }
        self.cluster.ready().await?;
        for daemon in self.servers.iter_mut().map(|server| &mut server.daemon).chain(&mut self.operators) {
            daemon.ready().await?;
        }
        Ok(())
    }

    /// It may fail, since the API server may be gone.
    pub async fn try_edit(&self, limit: usize, is_bad: bool) {
        _ = tokio::time::timeout(weir_tests::QUIET, self.cluster.apply(&quota(limit, is_bad))).await;
    }

    /// Losing another part fails no server's probe.
    pub async fn check_probes(&self, faults: &[Fault]) -> Result<()> {
        for (index, server) in self.servers.iter().enumerate() {
            let own = [Way::Freeze, Way::Kill].get(index).map(|&way| Fault::Break(Subject::Server, way));
            if own.is_none_or(|own| !faults.contains(&own)) {
                server.daemon.get("/readyz").text().await.with_context(|| format!("during {faults:?}"))?;
            }
        }
        Ok(())
    }

    /// With no restart but the victim's own, all is as if nothing had happened.
    pub async fn check_calm(&self, limit: usize) -> Result<()> {
        eventually(async || self.cluster.apply(&quota(limit, false)).await).await?;
        for server in &self.servers {
            until(1, async || server.daemon.metric("weir_store_up", &[]).await).await?;
        }
        eventually(async || self.cluster.get(NAMESPACE, "lease/weir-operator").await).await?;
        until(1, async || {
            let [a, b] = [0, 1].map(|index| self.operators[index].metric("weir_operator_leader", &[]));
            Ok(a.await? + b.await?)
        })
        .await?;
        self.cluster.condition(("shop", "quota"), "Ready", "Ready").await?;
        // Ready means in force, and the first key's refusals leave the second all of its share.
        let team = rand::random::<u64>().to_string();
        for key in ["first", "second"] {
            let call = self.envoy.get("/").host("quota").header("team", &team).header("key", format!("{team}-{key}"));
            let passed = call.passes(3 * limit).await?;
            ensure!(passed == limit, "the {key} key got {passed} of {limit}");
        }
        for host in ["flaky", "slots"] {
            let call = self.envoy.get("/").host(host);
            until(10, async || call.passes(10).await).await.context(host)?;
        }
        Ok(())
    }

    /// The resident KiB and the open descriptors of the first server and the first operator.
    pub fn footprints(&self) -> Result<[[u64; 2]; 2]> {
        let of = |process: &Process| anyhow::Ok([process.memory("VmRSS")?, process.descriptors()?]);
        Ok([of(&self.servers[0].daemon.process)?, of(&self.operators[0].process)?])
    }
}

fn publish(files: &Folder, servers: &[Server], without: Option<usize>) -> Result<()> {
    let listed = servers.iter().enumerate().filter(|(index, _)| Some(*index) != without).map(|(_, server)| {
        json!({"endpoint": {"address": {"socket_address": {"address": "127.0.0.1", "port_value": server.grpc.port()}}}})
    });
    let kind = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";
    let all =
        json!({"@type": kind, "cluster_name": "weir", "endpoints": [{"lb_endpoints": listed.collect::<Vec<_>>()}]});
    files.write(".next", json!({"resources": [all]}).to_string())?;
    Ok(std::fs::rename(files.path(".next"), files.path("endpoints.json"))?)
}
