//! Steady traffic, the record of its answers, and what that record must show.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::task::{JoinHandle, JoinSet};
use weir_tests::client::Call;
use weir_tests::shop::{DELAY, STATUS};

use crate::world::LIMITS;

const HOSTS: [&str; 4] = ["quota", "open", "slots", "flaky"];
const EVERY: Duration = Duration::from_millis(6);
/// Each key sends this many, which is more than any limit that it meets.
const PER_KEY: usize = 30;

#[derive(Debug)]
struct Entry {
    host: &'static str,
    key: usize,
    sent: Instant,
    /// Zero if no answer came.
    status: u16,
    /// Weir's figures are on it, so it did not just fail open.
    is_counted: bool,
}

pub struct History {
    traffic: JoinHandle<Vec<Entry>>,
    is_over: Arc<AtomicBool>,
    is_failing: Arc<AtomicBool>,
    exact: Vec<Range<Instant>>,
}

async fn send(envoy: SocketAddr, step: usize, is_failing: bool) -> Entry {
    let (host, key, sent) = (HOSTS[step % HOSTS.len()], step / HOSTS.len() / PER_KEY, Instant::now());
    let call = Call::get(envoy, "/").host(host).header("key", key.to_string()).header("team", key.to_string());
    let call = if host == "flaky" && is_failing { call.header(STATUS, "500") } else { call.header(DELAY, "5") };
    let reply = tokio::time::timeout(Duration::from_secs(20), call.send()).await.ok().and_then(Result::ok);
    let is_counted = reply.as_ref().is_some_and(|reply| reply.headers.contains_key("x-ratelimit-limit"));
    Entry { host, key, sent, status: reply.map_or(0, |reply| reply.status), is_counted }
}

impl History {
    pub fn record(envoy: SocketAddr) -> Self {
        let [is_over, is_failing]: [Arc<AtomicBool>; 2] = Default::default();
        let (stops, fails) = (Arc::clone(&is_over), Arc::clone(&is_failing));
        let traffic = tokio::spawn(async move {
            let (mut pace, mut calls) = (tokio::time::interval(EVERY), JoinSet::new());
            for step in (0..usize::MAX).take_while(|_| !stops.load(Relaxed)) {
                pace.tick().await;
                calls.spawn(send(envoy, step, fails.load(Relaxed)));
            }
            calls.join_all().await
        });
        Self { traffic, is_over, is_failing, exact: Vec::new() }
    }

    pub fn upstream_fails(&self, fails: bool) {
        self.is_failing.store(fails, Relaxed);
    }

    /// Nothing that was sent in this time may have failed, open or closed.
    pub fn must_be_exact(&mut self, time: Range<Instant>) {
        self.exact.push(time);
    }

    pub async fn check(self) -> Result<()> {
        self.is_over.store(true, Relaxed);
        let (entries, mut admitted, mut rolled) = (self.traffic.await?, HashMap::<_, usize>::new(), 0);
        for entry in &entries {
            let possible: &[u16] = match entry.host {
                "open" => &[200],
                "slots" => &[200, 429],
                "quota" => &[200, 429, 503],
                _ => &[200, 500, 503],
            };
            ensure!(possible.contains(&entry.status), "a request failed: {entry:?}");
            if entry.host != "flaky" && self.exact.iter().any(|time| time.contains(&entry.sent)) {
                ensure!(entry.is_counted, "a rolling restart failed a check: {entry:?}");
                rolled += 1;
            }
            *admitted.entry(entry.key).or_default() += usize::from(entry.host == "quota" && entry.status == 200);
        }
        let most = admitted.values().max().copied().unwrap_or_default();
        ensure!(LIMITS.contains(&most), "a key got {most} requests through");
        let tripped = entries.iter().filter(|it| it.host == "flaky" && it.status == 503).count();
        println!("{} requests, {rolled} in rolling restarts, {tripped} at an open breaker", entries.len());
        ensure!(rolled > 0, "no request met a rolling restart");
        Ok(())
    }
}
