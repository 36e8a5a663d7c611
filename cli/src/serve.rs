//! `weir serve`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::net::TcpListener;
use tokio::signal::unix::SignalKind;
use weir_operator::Registration;
use weir_operator::snapshot_store::SnapshotStore;
use weir_server::{Limiter, MemoryBudget, Server, Tls, TlsFiles, Traces, admin, console};

use crate::daemon::{self, Daemon};
use crate::files;
use crate::redis::RedisFlags;
use crate::size::parse_size;

#[derive(clap::Args)]
pub struct Serve {
    /// A YAML file, or a folder of them. Changes are picked up as they happen.
    #[arg(long, env = "WEIR_POLICIES", value_name = "PATH")]
    #[arg(required_unless_present = "cluster", conflicts_with = "cluster")]
    policies: Option<PathBuf>,
    /// Serve the operator's snapshot in place of files.
    #[arg(long, env = "WEIR_CLUSTER", requires = "namespace")]
    cluster: bool,
    /// With --cluster, the namespace that the operator writes to.
    #[arg(long, env = "WEIR_NAMESPACE", value_name = "NS")]
    namespace: Option<String>,
    /// Answer rate-limit calls here.
    #[arg(long, env = "WEIR_GRPC", value_name = "ADDR", default_value = "127.0.0.1:8081")]
    grpc: SocketAddr,
    /// Serve a read-only console here. It asks for no password, and shows keys that are not secret-like.
    #[arg(long, env = "WEIR_CONSOLE", value_name = "ADDR")]
    console: Option<SocketAddr>,
    /// Send a span for each call that its proxy traces to this OTLP/gRPC collector, as `http://HOST:4317`.
    #[arg(long, env = "WEIR_OTLP", value_name = "URL")]
    otlp: Option<String>,
    /// The most keys to hold in memory, at under 100 bytes each. Past it, new keys follow their policy's failureMode.
    #[arg(long, env = "WEIR_MAX_KEYS", value_name = "N", default_value = "10000000")]
    max_keys: NonZeroUsize,
    /// The memory from which the budgets for counters, connections and caches are derived [default: the container's
    /// limit, or else the machine's memory].
    #[arg(long, env = "WEIR_MEMORY_LIMIT", value_name = "SIZE")]
    #[arg(value_parser = |text: &str| parse_size(text, 32 << 20, 1 << 40))]
    memory_limit: Option<usize>,
    /// Threads that answer calls [default: one for each CPU].
    #[arg(long, env = "WEIR_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// After SIGTERM, how long to go on serving while unready, so that proxies can move away.
    #[arg(long, env = "WEIR_DRAIN_DELAY", value_name = "DURATION", default_value = "3s")]
    #[arg(value_parser = |text: &str| weir_policy::units::duration(text).map(Duration::from))]
    drain_delay: Duration,
    /// Use TLS on the gRPC port, with this PEM certificate chain. The TLS files are read again as they change.
    #[arg(long, env = "WEIR_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key.
    #[arg(long, env = "WEIR_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Take only callers whose certificate one of these has signed.
    #[arg(long, env = "WEIR_TLS_CLIENT_CA", value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// With --cluster, where the operator reaches the admin port [default: the address in --admin].
    #[arg(long, env = "WEIR_POD_IP", value_name = "IP")]
    pod_ip: Option<IpAddr>,
    /// With --cluster, this replica's name in status.
    #[arg(long, env = "WEIR_POD_NAME", value_name = "NAME")]
    pod_name: Option<String>,
    /// With --cluster, has Kubernetes sign this replica out when its pod is deleted.
    #[arg(long, env = "WEIR_POD_UID", value_name = "UID", requires = "pod_name")]
    pod_uid: Option<String>,
    #[command(flatten)]
    daemon: Daemon,
    #[command(flatten)]
    redis: RedisFlags,
}

impl Serve {
    pub fn run(&self) -> Result<()> {
        // In milliseconds. By default, the tables that the store has outgrown stay resident for seconds.
        mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 5);
        self.daemon.run(async {
            let traces = self.otlp.as_deref().map(Traces::new).transpose().context("cannot use --otlp")?;
            let served = Box::pin(self.serve(traces.clone())).await;
            OptionFuture::from(traces.map(Traces::finish)).await;
            served
        })
    }

    async fn serve(&self, traces: Option<Traces>) -> Result<()> {
        let delay = |signal| if signal == SignalKind::terminate() { self.drain_delay } else { Duration::ZERO };
        let stop = daemon::stop_signal()?.map(delay);
        let name = daemon::unique_name(self.pod_name.as_deref().unwrap_or("weir-server"));
        let (mut registry, pass) = (Registry::with_prefix("weir"), format!("{:032x}", rand::random::<u128>()));
        let budget = MemoryBudget::new(self.memory_limit.map_or_else(read_memory_limit, Ok)?, self.max_keys.get());
        let redis = self.redis.settings()?;
        let managed_password = redis.as_ref().and_then(|settings| settings.managed_password.clone());
        let limiter = Limiter::new(budget, redis, traces, &mut registry);
        let limiter = Arc::new(limiter.context("cannot use the --redis flags")?);
        if let Some(path) = &self.policies {
            let problems = Gauge::default();
            registry.register("policy_problems", "Problems in the policy files", problems.clone());
            let snapshots = files::follow(path, problems)?;
            let admin = daemon::listen_if_asked("--admin", self.daemon.admin)?;
            return Ok(self.server(limiter, (admin, registry), (&name, &pass))?.run(snapshots, stop).await?);
        }

        let (client, namespace) = (daemon::cluster().await?, self.namespace.as_deref().unwrap_or_default());
        // The operator needs a port to ask at.
        let admin = daemon::listen("--admin", self.daemon.admin.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()))?;
        let address = admin.local_addr()?;
        let address = SocketAddr::new(self.pod_ip.unwrap_or(address.ip()), address.port());
        let server = self.server(limiter, (Some(admin), registry), (&name, &pass))?;
        let pod = self.pod_name.clone().zip(self.pod_uid.clone());
        let registration = Registration::new(client.clone(), namespace, &name, (address, pass), pod);
        if let (Some((secret, key)), Some(password)) = (&self.redis.password_secret, managed_password) {
            let texts = weir_operator::watch_password(client.clone(), namespace, secret, key.clone());
            tokio::spawn(texts.map(move |text| password.set_desired(text)).collect::<()>());
        }
        tokio::select! {
            result = server.run(SnapshotStore::new(client, namespace).snapshots(), stop) => result?,
            () = registration.keep() => {}
        }
        registration.leave().await;
        Ok(())
    }

    fn server(
        &self,
        limiter: Arc<Limiter>,
        (admin, registry): (Option<TcpListener>, Registry),
        (name, pass): (&str, &str),
    ) -> Result<Server> {
        let files = self.tls_cert.clone().zip(self.tls_key.clone());
        let tls = files.map(|(certificate, key)| {
            Tls::new(TlsFiles { certificate, key, client_authority: self.tls_client_ca.clone() })
        });
        let (tls, listener) = (tls.transpose()?, daemon::listen("--grpc", self.grpc)?);
        let threads = self.threads.map_or_else(std::thread::available_parallelism, Ok)?;
        if let Some(listener) = daemon::listen_if_asked("--console", self.console)? {
            tokio::spawn(console::serve(listener, Arc::clone(&limiter), name.into()));
        }
        let readiness = daemon::serve_admin(admin, registry, admin::serving(Arc::clone(&limiter), name.into(), pass));
        Ok(Server { limiter, listener, tls, threads, readiness })
    }
}

/// The limit of this process's cgroup, or else the machine's memory.
fn read_memory_limit() -> Result<usize> {
    let pid = sysinfo::get_current_pid().map_err(anyhow::Error::msg)?;
    let mut system = System::new()?;
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    // Without a cgroup namespace, a container's own cgroup is mounted as the root.
    let cgroups = [system.process(pid).and_then(sysinfo::Process::cgroup_limits), system.cgroup_limits()];
    let bytes = cgroups.into_iter().flatten().map(|limits| limits.total_memory).fold(system.total_memory(), u64::min);
    usize::try_from(bytes).ok().filter(|&bytes| bytes > 0).context("cannot read the memory limit; set --memory-limit")
}
