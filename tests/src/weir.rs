//! The `weir` binary, as a command and as a daemon.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::process::Command;

use crate::client::Call;
use crate::process::{Finished, Process, free_address};
use crate::until;

/// The binary that `WEIR` names, or else the one that was built with this program, in a folder above it.
pub fn command() -> Result<Command> {
    let built = || std::env::current_exe().ok()?.ancestors().map(|it| it.join("weir")).find(|it| it.is_file());
    let path = std::env::var_os("WEIR").map(PathBuf::from).or_else(built).context("no weir; run `cargo build`")?;
    ensure!(path.exists(), "{} is missing; run `cargo build`", path.display());
    let mut command = Command::new(path);
    command.env_clear();
    Ok(command)
}

/// Runs a command that needs no cluster.
pub async fn run(arguments: &[&str]) -> Result<Finished> {
    crate::process::run(command()?.args(arguments), "").await
}

/// A server or an operator.
pub struct Daemon {
    pub process: Process,
    pub admin: SocketAddr,
}

impl Daemon {
    /// Returns once it is alive, ready or not.
    pub async fn start(mut command: Command) -> Result<Self> {
        let admin = free_address();
        command.env("WEIR_ADMIN", admin.to_string());
        let mut daemon = Self { process: Process::start(command)?, admin };
        daemon.probe("/healthz").await?;
        Ok(daemon)
    }

    pub async fn ready(&mut self) -> Result<()> {
        self.probe("/readyz").await
    }

    pub async fn restart(&mut self) -> Result<()> {
        self.process.restart()?;
        self.ready().await
    }

    pub fn get(&self, path: &str) -> Call {
        Call::get(self.admin, path)
    }

    /// The sum of the series whose lines hold all these texts.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> Result<u64> {
        let text = self.get("/metrics").text().await?;
        let named = text.lines().filter_map(|line| line.strip_prefix(name).filter(|rest| rest.starts_with([' ', '{'])));
        let series = named.filter(|line| labels.iter().all(|label| line.contains(label)));
        series.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u64>()?)).sum()
    }

    async fn probe(&mut self, path: &str) -> Result<()> {
        let call = self.get(path);
        self.process.wait_for(async || call.text().await.map(drop)).await
    }
}

/// `weir serve`.
pub struct Server {
    pub daemon: Daemon,
    pub grpc: SocketAddr,
}

impl Server {
    /// `command` has the arguments that say where the policies are.
    pub async fn start(mut command: Command) -> Result<Self> {
        let grpc = free_address();
        command.env("WEIR_GRPC", grpc.to_string());
        Ok(Self { daemon: Daemon::start(command).await?, grpc })
    }
}

/// A folder of policy files.
pub struct Folder(pub TempDir);

impl Folder {
    pub const FILE: &str = "policies.yaml";

    pub fn with(policies: &str) -> Result<Self> {
        let folder = Self(TempDir::with_prefix("weir-policies-")?);
        folder.write(Self::FILE, policies)?;
        Ok(folder)
    }

    /// Of a file in it, or with an empty name, its own.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        Ok(std::fs::write(self.0.path().join(name), bytes)?)
    }

    /// A server that is ready, and follows this folder.
    pub async fn serve(&self, flags: &[&str]) -> Result<Server> {
        let mut command = command()?;
        command.args(["serve", "--policies"]).arg(self.0.path()).args(flags);
        let mut server = Server::start(command).await?;
        server.daemon.ready().await?;
        Ok(server)
    }

    /// Replaces the policies, and waits until `server` has loaded the folder again.
    pub async fn edit(&self, server: &Server, policies: &str) -> Result<()> {
        let reloads = async || server.daemon.metric("weir_reloads_total", &[]).await;
        let before = reloads().await?;
        self.write(Self::FILE, policies)?;
        until(true, async || Ok(reloads().await? > before)).await
    }
}
