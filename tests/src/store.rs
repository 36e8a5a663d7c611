//! Real Valkey and Redis: one server, a primary with a replica and Sentinels, or a Cluster.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue};
use tempfile::TempDir;

use crate::pki::Authority;
use crate::process::{Process, free_address, run, tool};
use crate::until;

pub const VALKEY: &str = "valkey-server";
/// The programs in `.tools/bin`: the newest store that Weir is tested on, and the oldest that it supports.
pub const PROGRAMS: [&str; 2] = [VALKEY, "redis-server"];
/// The name that Sentinels know the primary by.
pub const MASTER: &str = "counters";

pub struct Node {
    pub process: Process,
    pub address: SocketAddr,
    _folder: TempDir,
}

impl Node {
    pub async fn start() -> Result<Self> {
        Self::start_with(VALKEY, "").await
    }

    /// `config` is lines of its config file.
    pub async fn start_with(program: &str, config: &str) -> Result<Self> {
        let (folder, address) = (TempDir::with_prefix("weir-store-")?, free_address());
        let file = folder.path().join("store.conf");
        let storage = if config.contains("sentinel ") { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
        std::fs::write(&file, format!("bind 127.0.0.1\nport {}\n{storage}\n{config}\n", address.port()))?;
        let mut command = tool(program)?;
        command.current_dir(&folder).arg(file).args(config.contains("sentinel ").then_some("--sentinel"));
        let mut node = Self { process: Process::start(command)?, address, _folder: folder };
        node.listening().await?;
        Ok(node)
    }

    /// With none of its data.
    pub async fn restart(&mut self) -> Result<()> {
        self.process.restart()?;
        self.listening().await
    }

    async fn listening(&mut self) -> Result<()> {
        let address = self.address;
        self.process.wait_for(async || Ok(tokio::net::TcpStream::connect(address).await.map(drop)?)).await
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address)
    }

    pub async fn connect(&self) -> Result<MultiplexedConnection> {
        let patient = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        Ok(redis::Client::open(self.url())?.get_multiplexed_async_connection_with_config(&patient).await?)
    }

    /// Runs a command whose words are separated by spaces.
    pub async fn ask<T: FromRedisValue>(&self, line: &str) -> Result<T> {
        let mut command = redis::Cmd::new();
        command.arg(line.split(' ').collect::<Vec<_>>());
        Ok(command.query_async(&mut self.connect().await?).await?)
    }

    pub async fn tell(&self, line: &str) -> Result<()> {
        self.ask(line).await
    }

    /// The number after `prefix` in `INFO`, or 0 if there is none.
    pub async fn info(&self, prefix: &str) -> Result<u64> {
        let text: String = self.ask("INFO everything").await?;
        let rest = text.lines().find_map(|line| line.strip_prefix(prefix)).unwrap_or("0");
        Ok(rest.split(|it: char| !it.is_ascii_digit()).next().unwrap_or_default().parse()?)
    }

    /// Fails unless every key will expire. Returns their names.
    pub async fn expiring_keys(&self) -> Result<Vec<String>> {
        let (keys, mut lives): (Vec<String>, _) = (self.ask("KEYS *").await?, redis::pipe());
        lives.ping().ignore();
        for key in &keys {
            lives.cmd("PTTL").arg(key);
        }
        let lives: Vec<i64> = lives.query_async(&mut self.connect().await?).await?;
        ensure!(!lives.contains(&-1), "a key has no TTL: {:?}", keys.iter().zip(lives).find(|(_, life)| *life == -1));
        Ok(keys)
    }
}

/// Config for TLS on a port of its own, where clients need a certificate too, and the folder that holds its files.
pub fn tls_config(authority: &Authority, port: u16) -> Result<(TempDir, String)> {
    let (folder, own) = (TempDir::with_prefix("weir-store-tls-")?, authority.issue("store")?);
    let mut lines = vec![format!("tls-port {port}")];
    for (name, text) in [("cert", own.certificate), ("key", own.key), ("ca-cert", authority.pem())] {
        std::fs::write(folder.path().join(name), text)?;
        lines.push(format!("tls-{name}-file {}", folder.path().join(name).display()));
    }
    Ok((folder, lines.join("\n")))
}

fn addresses(nodes: &[Node]) -> Vec<String> {
    nodes.iter().map(|node| node.address.to_string()).collect()
}

pub struct Sentinels {
    pub sentinels: Vec<Node>,
    /// The first is the primary at the start.
    pub servers: [Node; 2],
}

impl Sentinels {
    pub async fn start() -> Result<Self> {
        let primary = Node::start().await?;
        let place = format!("127.0.0.1 {}", primary.address.port());
        let replica = Node::start_with(VALKEY, &format!("replicaof {place}")).await?;
        until(true, async || Ok(replica.ask::<String>("INFO").await?.contains("master_link_status:up"))).await?;
        let config = format!(
            "sentinel monitor {MASTER} {place} 2\nsentinel down-after-milliseconds {MASTER} 1000\n\
             sentinel failover-timeout {MASTER} 3000"
        );
        let mut sentinels = Vec::new();
        for _ in 0..3 {
            sentinels.push(Node::start_with(VALKEY, &config).await?);
        }
        for sentinel in &sentinels {
            until(true, async || Ok(sentinel.ask::<String>("INFO").await?.contains("slaves=1,sentinels=3"))).await?;
        }
        Ok(Self { sentinels, servers: [primary, replica] })
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/{MASTER}", addresses(&self.sentinels).join(","))
    }

    /// The port of the primary, as the last Sentinel has it.
    pub async fn primary(&self) -> Result<u16> {
        Ok(self.sentinels[2].ask::<(String, u16)>(&format!("SENTINEL get-master-addr-by-name {MASTER}")).await?.1)
    }
}

pub struct Shards(pub Vec<Node>);

impl Shards {
    /// Three primaries, and so many replicas of each.
    pub async fn start(program: &str, replicas: usize) -> Result<Self> {
        let mut nodes = Vec::new();
        for _ in 0..3 * (1 + replicas) {
            let bus = free_address().port();
            let config = format!("cluster-enabled yes\ncluster-port {bus}\ncluster-node-timeout 2000");
            nodes.push(Node::start_with(program, &config).await?);
        }
        let shards = Self(nodes);
        shards.manage(&format!("create {} --cluster-replicas {replicas}", addresses(&shards.0).join(" "))).await?;
        for node in &shards.0 {
            until(true, async || Ok(node.ask::<String>("CLUSTER INFO").await?.contains("cluster_state:ok"))).await?;
        }
        Ok(shards)
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", self.0[0].address)
    }

    /// Runs `valkey-cli --cluster`.
    pub async fn manage(&self, line: &str) -> Result<()> {
        let mut command = tool("valkey-cli")?;
        run(command.arg("--cluster").args(line.split(' ')).arg("--cluster-yes"), "").await?.success().map(drop)
    }
}
