//! Accepts gRPC connections and gives each to one worker thread.
//!
//! A connection's calls share its HTTP/2 state, so they are cheapest on one thread. Each worker is therefore a runtime
//! of its own, and none steals work.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Handle};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::connection::{ConnectionBudget, ConnectionMemory, HANDSHAKE_TIMEOUT, Services, Turns};
use crate::memory_budget::MemoryBudget;
use crate::tls::Tls;

/// Finds proxies that vanished without closing their connection.
const PROBE_AFTER: Duration = Duration::from_mins(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub(crate) struct Workers {
    threads: Vec<(Handle, Turns)>,
    connections: TaskTracker,
    budget: Arc<ConnectionBudget>,
    closing: CancellationToken,
}

impl Workers {
    /// The threads last as long as the process.
    pub fn start(count: NonZeroUsize, budget: MemoryBudget) -> io::Result<Self> {
        let start = |index| {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let handle = runtime.handle().clone();
            let thread = std::thread::Builder::new().name(format!("grpc-{index}"));
            thread.spawn(move || {
                weir_engine::pattern::set_thread_cache_limit(budget.regex_cache_bytes / count);
                runtime.block_on(std::future::pending::<()>());
            })?;
            Ok((handle, Turns::new()))
        };
        let threads = (0..count.get()).map(start).collect::<io::Result<_>>()?;
        let budget = Arc::new(ConnectionBudget::new(budget.connection_bytes));
        Ok(Self { threads, budget, connections: TaskTracker::new(), closing: CancellationToken::new() })
    }

    /// Runs `work` among the connections, where it need wake no other thread if there is only one.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.threads[0].0.spawn(work);
    }

    /// Accepts connections, for as long as it is polled.
    pub async fn accept(&self, listener: TcpListener, tls: Option<&Tls>, services: Services) {
        loop {
            match listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
                Ok((stream, peer)) => {
                    let Some(memory) = self.budget.try_open(peer.ip()) else {
                        services.limiter.metrics.refused_connections.inc();
                        continue;
                    };
                    let idlest = self.threads.iter().min_by_key(|(runtime, _)| runtime.metrics().num_alive_tasks());
                    let (runtime, turns) = idlest.unwrap_or(&self.threads[0]);
                    let eviction = memory.eviction.clone();
                    let served = serve(
                        stream,
                        tls.map(Tls::acceptor),
                        services.clone(),
                        memory,
                        turns.clone(),
                        self.closing.clone(),
                    );
                    let logged = async move {
                        match eviction.run_until_cancelled(served).await {
                            Some(Ok(())) => {}
                            Some(Err(error)) => tracing::debug!(%error, "connection lost"),
                            None => tracing::debug!(%peer, "closed a connection of the peer that uses the most memory"),
                        }
                    };
                    self.connections.spawn_on(logged, runtime);
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    /// Tells every caller to go elsewhere, and waits until their calls have finished.
    pub async fn close(&self) {
        self.closing.cancel();
        self.connections.close();
        self.connections.wait().await;
    }
}

async fn serve(
    stream: std::net::TcpStream,
    tls: Option<TlsAcceptor>,
    services: Services,
    memory: Arc<ConnectionMemory>,
    turns: Turns,
    closing: CancellationToken,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE_AFTER))?;
    let stream = TcpStream::from_std(stream)?;
    let served = match tls {
        Some(tls) => {
            services.serve(timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??, memory, turns, closing).await
        }
        None => services.serve(stream, memory, turns, closing).await,
    };
    served.map_err(io::Error::other)
}
