//! Replicas that serve one folder of policies.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tonic::transport::Channel;
use weir_tests::policy::domain;
use weir_tests::rls::{self, Code, RateLimitRequest, RateLimitResponse, call};
use weir_tests::until;
use weir_tests::weir::{Folder, Server};

/// For tests of exactness, in which a busy machine must not pass for a failing Redis.
pub const PATIENT: &str = "--redis-timeout=20s";

pub struct Fleet {
    pub servers: Vec<Server>,
    pub channels: Vec<Channel>,
    pub folder: Folder,
}

/// A policy for the domain `edge`. Each rule is named for its descriptor's key.
pub fn rules(limits: &[(&str, &str)]) -> String {
    let each = limits
        .iter()
        .map(|(key, limit)| format!("{{name: {key}, descriptor: [{{key: {key}}}], limits: [{{{limit}}}]}}"));
    domain("edge", &each.collect::<Vec<_>>().join(", "))
}

pub fn edge(descriptors: &[&str]) -> RateLimitRequest {
    call("edge", descriptors)
}

pub fn report(reply: &RateLimitResponse) -> RateLimitRequest {
    call("weir.dev/report", &[&format!("lease={}", rls::metadata(reply, "lease"))])
}

impl Fleet {
    /// Returns once every replica counts in Redis, and knows of the others.
    pub async fn start(replicas: usize, policies: &str, url: &str, flags: &[&str]) -> Result<Self> {
        let fleet = Self::launch(replicas, policies, &[&["--redis", url], flags].concat()).await?;
        fleet.until_all("weir_store_up", 1).await?;
        fleet.until_all("weir_replicas", replicas as u64).await?;
        Ok(fleet)
    }

    /// Returns once every replica is ready.
    pub async fn launch(replicas: usize, policies: &str, flags: &[&str]) -> Result<Self> {
        let folder = Folder::with(policies)?;
        let servers = try_join_all((0..replicas).map(|_| folder.serve(flags))).await?;
        Ok(Self { channels: try_join_all(servers.iter().map(rls::connect)).await?, servers, folder })
    }

    pub async fn until_all(&self, metric: &str, value: u64) -> Result<()> {
        for server in &self.servers {
            until(value, async || server.daemon.metric(metric, &[]).await).await?;
        }
        Ok(())
    }

    /// The sum over the replicas.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> Result<u64> {
        Ok(try_join_all(self.servers.iter().map(|it| it.daemon.metric(name, labels))).await?.into_iter().sum())
    }

    /// To the replica whose turn it is.
    pub async fn send(&self, turn: usize, call: &RateLimitRequest) -> Result<RateLimitResponse> {
        Ok(rls::send(&self.channels[turn % self.channels.len()], call.clone()).await?)
    }

    pub async fn send_within(&self, turn: usize, call: &RateLimitRequest, deadline: Duration) -> Result<bool> {
        let reply = rls::send_within(&self.channels[turn % self.channels.len()], call.clone(), deadline).await?;
        Ok(reply.overall_code() == Code::Ok)
    }

    /// Sends the call so many times in a row, to each replica in turn, and counts the OKs.
    pub async fn passes(&self, call: &RateLimitRequest, times: usize) -> Result<usize> {
        self.crowd(call, 1, times).await
    }

    /// The same from so many callers at once, who share the calls between them.
    pub async fn crowd(&self, call: &RateLimitRequest, callers: usize, calls: usize) -> Result<usize> {
        let caller = async |first| {
            let mut passed = 0;
            for turn in (first..calls).step_by(callers) {
                passed += usize::from(self.send(turn, call).await?.overall_code() == Code::Ok);
            }
            anyhow::Ok(passed)
        };
        Ok(try_join_all((0..callers).map(caller)).await?.into_iter().sum())
    }

    pub async fn never_fell_back(&self) -> Result<()> {
        let count = self.metric("weir_store_fallbacks_total", &[]).await?;
        ensure!(count == 0, "{count} checks fell back:\n{}", self.servers[0].daemon.process.log());
        Ok(())
    }
}
