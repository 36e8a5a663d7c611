//! What the long-running commands share: logs, the admin port, signals and the cluster.

use std::io::IsTerminal;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use prometheus_client::registry::Registry;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use weir_server::admin::{self, Readiness, Router};

/// Every proxy connects to a new replica at once. One that finds this queue full tries again only after a second,
/// and its checks fail meanwhile. The usual length is 128, and the kernel may cut this one short.
const BACKLOG: u32 = 65_535;

#[derive(clap::Args)]
pub struct Daemon {
    /// Serve /healthz, /readyz and /metrics here.
    #[arg(long, env = "WEIR_ADMIN", value_name = "ADDR")]
    pub admin: Option<SocketAddr>,
    /// How to write logs to standard error.
    #[arg(long, env = "WEIR_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The least that is logged.
    #[arg(long, env = "WEIR_LOG_LEVEL", default_value = "info", value_parser = ["error", "warn", "info", "debug"])]
    log_level: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Daemon {
    /// Sets up logs, and runs `work` on this thread.
    pub fn run(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        // Libraries stay quiet: their debug logs can hold what a request carried.
        let filter = EnvFilter::new(format!("error,kube_client=off,weir={}", self.log_level));
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr).with_target(false);
        match self.log_format {
            LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
        crate::block_on(work)
    }
}

pub fn serve_admin(listener: Option<TcpListener>, registry: Registry, others: Router) -> Readiness {
    let readiness = Readiness::default();
    if let Some(listener) = listener {
        tokio::spawn(admin::serve(listener, registry, readiness.clone(), others));
    }
    readiness
}

pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:08x}", rand::random::<u32>())
}

pub fn listen_if_asked(flag: &str, address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    address.map(|address| listen(flag, address)).transpose()
}

pub fn listen(flag: &str, address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    let listener = bind().with_context(|| format!("cannot listen on {address} ({flag})"))?;
    tracing::info!(address = %listener.local_addr()?, "listening for {}", flag.trim_start_matches('-'));
    Ok(listener)
}

/// Resolves with the first of SIGTERM and SIGINT. Both are caught from this call on.
pub fn stop_signal() -> Result<impl Future<Output = SignalKind>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => SignalKind::terminate(),
            _ = interrupt.recv() => SignalKind::interrupt(),
        }
    })
}

pub async fn cluster() -> Result<kube::Client> {
    kube::Client::try_default().await.context("no cluster to talk to; set KUBECONFIG, or run in a pod")
}
