//! The way from the API server to pods, which it refuses to find on loopback.
//!
//! A test gives a pod an address from a range for documentation, and the API server asks a tunnel for it, as it does
//! under Konnectivity. The tunnel leads to the same port on loopback.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufStream};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;

pub const POD_IP: &str = "192.0.2.1";

pub struct PodNetwork {
    tunnels: Arc<AtomicUsize>,
    _server: JoinSet<()>,
}

impl PodNetwork {
    pub(crate) fn config(socket: &Path) -> Value {
        let connection = json!({"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": socket}}});
        json!({
            "apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        })
    }

    pub(crate) fn start(socket: &Path) -> Result<Self> {
        let (listener, tunnels, mut server) =
            (UnixListener::bind(socket)?, Arc::<AtomicUsize>::default(), JoinSet::new());
        let count = Arc::clone(&tunnels);
        server.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, SeqCst);
                tokio::spawn(tunnel(stream));
            }
        });
        Ok(Self { tunnels, _server: server })
    }

    /// How many connections the API server has made to pods.
    pub fn tunnels(&self) -> usize {
        self.tunnels.load(SeqCst)
    }
}

async fn tunnel(stream: UnixStream) -> Result<()> {
    let (mut stream, mut head) = (BufStream::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    let port = head.strip_prefix(&format!("CONNECT {POD_IP}:")).and_then(|rest| rest.split(' ').next());
    let mut pod = TcpStream::connect((Ipv4Addr::LOCALHOST, port.context("no such pod")?.parse()?)).await?;
    stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    stream.flush().await?;
    Ok(tokio::io::copy_bidirectional(&mut stream, &mut pod).await.map(drop)?)
}
