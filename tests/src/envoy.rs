//! Real Envoy.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::client::Call;
use crate::process::{Process, free_address, run, tool};
use crate::weir;

/// The programs in `.tools/bin`: the newest Envoy that Weir is tested on, and the oldest that it supports.
pub const VERSIONS: [&str; 2] = ["envoy", "envoy-oldest"];

pub struct Envoy {
    pub process: Process,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    _config: NamedTempFile,
}

/// A bootstrap, and the addresses in it.
pub struct Config {
    pub text: String,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
}

impl Config {
    /// What `weir render envoy` prints, with each of `services` at `backend`.
    pub async fn render(
        policies: &Path,
        weir: SocketAddr,
        (services, backend): (&[&str], SocketAddr),
        flags: &[&str],
    ) -> Result<Self> {
        let (listen, admin) = (free_address(), free_address());
        let mut command = weir::command()?;
        command.args(["render", "envoy", "--policies"]).arg(policies).args(flags);
        command.args([format!("--listen={listen}"), format!("--envoy-admin={admin}"), format!("--weir={weir}")]);
        command.args(services.iter().map(|service| format!("--backend={service}={backend}")));
        Ok(Self { text: run(&mut command, "").await?.success()?, listen, admin })
    }

    /// Makes the changes that a user would make by hand.
    pub fn edit(&mut self, change: impl FnOnce(&mut Value)) -> Result<()> {
        let mut config = serde_yaml::from_str(&self.text)?;
        change(&mut config);
        self.text = config.to_string();
        Ok(())
    }
}

impl Envoy {
    pub async fn start(version: &str, config: &Config) -> Result<Self> {
        Self::start_with(version, config, &[]).await
    }

    pub async fn start_with(version: &str, config: &Config, environment: &[(&str, &str)]) -> Result<Self> {
        let file = NamedTempFile::with_suffix("-envoy.yaml")?;
        std::fs::write(&file, &config.text)?;
        let mut command = tool(version)?;
        command.args(["--concurrency", "1", "--disable-hot-restart", "--log-level", "warn"]);
        command.args(["--file-flush-interval-msec", "50", "-c"]).arg(file.path());
        // As in Istio.
        command.args(["--drain-strategy", "immediate"]);
        command.envs(environment.iter().copied());
        let mut process = Process::start(command)?;
        process.wait_for(async || Call::get(config.admin, "/ready").text().await.map(drop)).await?;
        Ok(Self { process, listen: config.listen, admin: config.admin, _config: file })
    }

    pub fn get(&self, path: &str) -> Call {
        Call::get(self.listen, path)
    }

    /// The sum of the counters whose names match.
    pub async fn stat(&self, regex: &str) -> Result<u64> {
        let text = Call::get(self.admin, &format!("/stats?filter={regex}")).text().await?;
        Ok(text.lines().filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
    }
}

/// Has a rendered bootstrap write an access log. With no `format`, it is in Envoy's default text.
pub fn add_access_log(config: &mut Value, file: &str, format: Option<&Value>) {
    let kind = "type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog";
    let log = json!({"name": "file", "typed_config": {"@type": kind, "path": file, "log_format": format}});
    let logs = &mut manager(config)["access_log"];
    *logs = logs.as_array().into_iter().flatten().cloned().chain([log]).collect();
}

/// Where a rendered bootstrap has its connection manager.
pub fn manager(config: &mut Value) -> &mut Value {
    &mut config["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
}
