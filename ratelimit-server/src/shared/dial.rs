//! Connects to one server, and makes sure that it is of the kind that the URL says.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ErrorKind, IntoConnectionInfo, RedisConnectionInfo,
    RedisError, TlsCertificates, Value,
};

use super::keys::Keys;
use super::password::{ManagedPassword, trim_password};
use super::url::{Address, Kind, RedisUrl};
use crate::tls::{self, BadTlsFile};

/// How long a server may say nothing before its connection is given up, unless `timeout` is longer.
const SILENCE: Duration = Duration::from_secs(1);

/// The files are read for each new connection.
pub struct RedisSettings {
    pub url: RedisUrl,
    pub password_file: Option<PathBuf>,
    /// Set if Weir owns this Valkey, and so changes its password.
    pub managed_password: Option<Arc<ManagedPassword>>,
    pub sentinel_user: Option<String>,
    pub sentinel_password_file: Option<PathBuf>,
    pub authority: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub prefix: String,
    /// The longest that a check waits for Redis.
    pub timeout: Duration,
    /// The size of the fleet, until Redis has told it.
    pub replicas: NonZeroU32,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot read {0}: {1}")]
    File(PathBuf, std::io::Error),
    #[error("{0} is for TLS, so the URL must start with rediss")]
    NotTls(PathBuf),
    #[error("{0}")]
    Redis(#[from] RedisError),
    #[error(transparent)]
    Tls(#[from] BadTlsFile),
    #[error("no answer in {0:?}; if it does not use TLS, start the URL with redis, not rediss")]
    NoHandshake(Duration),
    #[error("no answer in {0:?}")]
    Silent(Duration),
    #[error("it does not accept the password in its Secret; run kubectl rollout restart statefulset/weir-valkey")]
    OutdatedPassword,
    #[error("it is {0}")]
    Unfit(&'static str),
    #[error("the Sentinel knows no master called {0:?}")]
    UnknownMaster(String),
    #[error("the answer is not one that Weir can read")]
    Unreadable,
}

impl Failure {
    pub(super) fn is_cluster_down(&self) -> bool {
        matches!(self, Self::Redis(error) if error.code() == Some("CLUSTERDOWN"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// Holds counters.
    Primary,
    /// Knows where the primaries are.
    Guide,
}

fn read(file: &Path) -> Result<Vec<u8>, Failure> {
    std::fs::read(file).map_err(|cause| Failure::File(file.into(), cause))
}

fn read_text(file: &Path) -> Result<String, Failure> {
    std::fs::read_to_string(file).map_err(|cause| Failure::File(file.into(), cause))
}

/// Some managed services have one endpoint that is not a Cluster node, and still reject a script whose keys span slots.
pub(super) async fn detect_slot_enforcement(
    keys: &Keys,
    connection: &mut MultiplexedConnection,
) -> Result<bool, Failure> {
    let mut call = redis::cmd("EVAL");
    call.arg("#!lua flags=no-writes\nreturn 1").arg(2).arg(&[0, 1].map(|group| keys.get_probe_key(group)));
    match call.exec_async(connection).await {
        Err(error) if error.to_string().to_ascii_uppercase().contains("CROSSSLOT") => Ok(true),
        result => Ok(result.map(|()| false)?),
    }
}

/// A user that may not ask is left to know for itself.
pub(super) async fn warn_of_eviction(address: &Address, connection: &mut MultiplexedConnection) {
    let memory: String = redis::cmd("INFO").arg("memory").query_async(connection).await.unwrap_or_default();
    let has = |line: &str| memory.lines().any(|it| it == line);
    if memory.contains("maxmemory_policy:") && !has("maxmemory:0") && !has("maxmemory_policy:noeviction") {
        tracing::warn!(%address, "Redis evicts keys when it is full, which resets limits; set maxmemory-policy noeviction");
    }
}

impl RedisSettings {
    /// Finds the mistakes that need no server to show.
    pub(super) fn verify(&self) -> Result<(), Failure> {
        let tls_file = self.authority.as_ref().or(self.identity.as_ref().map(|(certificate, _)| certificate));
        if let Some(file) = tls_file.filter(|_| !self.url.is_tls) {
            return Err(Failure::NotTls(file.clone()));
        }
        let certificates = self.authority.iter().chain(self.identity.iter().map(|(certificate, _)| certificate));
        certificates.into_iter().try_for_each(|file| tls::certificates(file).map(drop))?;
        [false, true]
            .into_iter()
            .try_for_each(|is_sentinel| self.client(&self.url.hosts[0], is_sentinel, None).map(drop))
    }

    pub(super) async fn unless_silent<T, E: Into<Failure>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failure> {
        let limit = SILENCE.max(self.timeout);
        tokio::time::timeout(limit, work).await.map_err(|_| Failure::Silent(limit))?.map_err(Into::into)
    }

    pub(super) async fn dial(&self, address: &Address, role: Role) -> Result<MultiplexedConnection, Failure> {
        let (Some(managed), Some(file)) = (&self.managed_password, &self.password_file) else {
            return self.dial_with_password(address, role, None).await;
        };
        for password in managed.list_candidates(read_text(file)?) {
            match self.dial_with_password(address, role, Some(&password)).await {
                Err(Failure::Redis(error)) if error.kind() == ErrorKind::AuthenticationFailed => {}
                result => return result.inspect(|_| managed.record_accepted(password)),
            }
        }
        Err(Failure::OutdatedPassword)
    }

    /// `password` replaces the one in the settings.
    async fn dial_with_password(
        &self,
        address: &Address,
        role: Role,
        password: Option<&str>,
    ) -> Result<MultiplexedConnection, Failure> {
        let is_sentinel = role == Role::Guide && self.url.kind != Kind::Cluster;
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = self.client(address, is_sentinel, password)?;
        let mut connection =
            match self.unless_silent(client.get_multiplexed_async_connection_with_config(&config)).await {
                Err(Failure::Silent(time)) if self.url.is_tls => Err(Failure::NoHandshake(time)),
                connected => connected,
            }?;
        let hello: HashMap<String, Value> =
            self.unless_silent(redis::cmd("HELLO").arg(2).query_async(&mut connection)).await?;
        let field = |name: &str| match hello.get(name) {
            Some(Value::BulkString(text)) => str::from_utf8(text).unwrap_or_default(),
            _ => "",
        };
        let major = field("version").split('.').next().and_then(|major| major.parse::<u32>().ok());
        Err(Failure::Unfit(match field("mode") {
            "sentinel" if is_sentinel => return Ok(connection),
            "sentinel" => "a Sentinel; write the URL as redis+sentinel://HOST:PORT/MASTER",
            "cluster" if self.url.kind != Kind::Cluster => "a Cluster node; write the URL as redis+cluster://HOST:PORT",
            "standalone" if role == Role::Guide => "a single server; write the URL as redis://HOST:PORT",
            _ if major.is_some_and(|major| major < 7) => "older than Redis 7",
            _ if role == Role::Primary && field("role") == "replica" => "a read-only replica",
            _ => return Ok(connection),
        }))
    }

    fn client(
        &self,
        Address { host, port }: &Address,
        is_sentinel: bool,
        password: Option<&str>,
    ) -> Result<Client, Failure> {
        let (user, file, written, database) = if is_sentinel {
            (&self.sentinel_user, &self.sentinel_password_file, &None, 0)
        } else {
            (&self.url.user, &self.password_file, &self.url.password, self.url.database)
        };
        let mut login = RedisConnectionInfo::default().set_db(database.into()).set_skip_set_lib_name();
        if let Some(user) = user {
            // Without a password, the client would stay the default user.
            login = login.set_username(user).set_password("");
        }
        let file_text = file.as_deref().map(read_text).transpose()?;
        if let Some(password) = password.or(file_text.as_deref().map(trim_password)).or(written.as_deref()) {
            login = login.set_password(password);
        }
        let (host, port) = (host.clone(), *port);
        let address = if self.url.is_tls {
            ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
        } else {
            ConnectionAddr::Tcp(host, port)
        };
        let tcp = TcpSettings::default().set_nodelay(true);
        let info = address.into_connection_info()?.set_redis_settings(login).set_tcp_settings(tcp);
        if !self.url.is_tls {
            return Ok(Client::open(info)?);
        }
        let identity = self.identity.as_ref().map(|(certificate, key)| {
            Ok::<_, Failure>(ClientTlsConfig { client_cert: read(certificate)?, client_key: read(key)? })
        });
        let root_cert = self.authority.as_deref().map(read).transpose()?;
        Ok(Client::build_with_tls(info, TlsCertificates { client_tls: identity.transpose()?, root_cert })?)
    }
}
