//! The flags that say how to reach Redis.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use weir_server::RedisSettings;

#[derive(clap::Args)]
#[command(next_help_heading = "Redis")]
#[expect(clippy::doc_markdown, reason = "these comments are the help text")]
pub struct RedisFlags {
    /// Share counters with other replicas: redis://[USER@]HOST[:PORT][/DB], redis+sentinel://HOST,HOST/MASTER[/DB] or
    /// redis+cluster://HOST,HOST. Start it with rediss for TLS.
    // Read as text, because clap would print a bad value, and any password in it.
    #[arg(long = "redis", env = "WEIR_REDIS", value_name = "URL", hide_env_values = true)]
    url: Option<String>,
    /// Holds the password. All these files are read again for each new connection.
    #[arg(long = "redis-password-file", env = "WEIR_REDIS_PASSWORD_FILE", value_name = "FILE", requires = "url")]
    password_file: Option<PathBuf>,
    /// With --cluster, for the chart's Valkey: watch this key of a Secret, and set Valkey's password when it changes.
    #[arg(long = "redis-password-secret", env = "WEIR_REDIS_PASSWORD_SECRET", value_name = "NAME/KEY")]
    #[arg(requires_all = ["password_file", "cluster"], value_parser = parse_secret_key)]
    pub password_secret: Option<(String, String)>,
    /// The Sentinels' own ACL user.
    #[arg(long = "redis-sentinel-user", env = "WEIR_REDIS_SENTINEL_USER", value_name = "NAME", requires = "url")]
    sentinel_user: Option<String>,
    /// Holds the Sentinels' own password.
    #[arg(long = "redis-sentinel-password-file", env = "WEIR_REDIS_SENTINEL_PASSWORD_FILE")]
    #[arg(value_name = "FILE", requires = "url")]
    sentinel_password_file: Option<PathBuf>,
    /// Trust these PEM certificates in place of the system's.
    #[arg(long = "redis-ca", env = "WEIR_REDIS_CA", value_name = "FILE", requires = "url")]
    authority: Option<PathBuf>,
    /// Show Redis this PEM certificate chain.
    #[arg(long = "redis-cert", env = "WEIR_REDIS_CERT", value_name = "FILE", requires_all = ["url", "key"])]
    certificate: Option<PathBuf>,
    /// That certificate's private key.
    #[arg(long = "redis-key", env = "WEIR_REDIS_KEY", value_name = "FILE", requires = "certificate")]
    key: Option<PathBuf>,
    /// What every key starts with. Servers with the same prefix are one fleet.
    #[arg(long = "redis-prefix", env = "WEIR_REDIS_PREFIX", value_name = "TEXT", default_value = "weir")]
    #[arg(value_parser = prefix)]
    prefix: String,
    /// The longest that a check waits for Redis. It never waits for more than 3/5 of its caller's deadline.
    #[arg(long = "redis-timeout", env = "WEIR_REDIS_TIMEOUT", value_name = "DURATION", default_value = "100ms")]
    #[arg(value_parser = timeout)]
    timeout: Duration,
    /// How many replicas to share each limit with, if Redis fails before it has told this one.
    #[arg(long = "replicas", env = "WEIR_REPLICAS", value_name = "N", default_value = "1", requires = "url")]
    replicas: NonZeroU32,
}

fn prefix(text: &str) -> Result<String, &'static str> {
    let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.:".contains(it));
    if is_plain && (1..=64).contains(&text.len()) {
        Ok(text.into())
    } else {
        Err("use 1 to 64 letters, digits and -_.:")
    }
}

fn parse_secret_key(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('/').map(|(name, key)| (name.into(), key.into())).ok_or("write it as NAME/KEY")
}

fn timeout(text: &str) -> Result<Duration, String> {
    let length = weir_policy::units::duration(text).map(Duration::from).map_err(|error| error.to_string())?;
    let range = Duration::from_millis(1)..=Duration::from_mins(1);
    if range.contains(&length) { Ok(length) } else { Err("it must be from 1ms to 60s".into()) }
}

impl RedisFlags {
    pub fn settings(&self) -> Result<Option<RedisSettings>> {
        let Some(url) = &self.url else { return Ok(None) };
        Ok(Some(RedisSettings {
            url: url.parse().context("cannot use the URL in --redis")?,
            password_file: self.password_file.clone(),
            managed_password: self.password_secret.as_ref().map(|_| Arc::default()),
            sentinel_user: self.sentinel_user.clone(),
            sentinel_password_file: self.sentinel_password_file.clone(),
            authority: self.authority.clone(),
            identity: self.certificate.clone().zip(self.key.clone()),
            prefix: self.prefix.clone(),
            timeout: self.timeout,
            replicas: self.replicas,
        }))
    }
}
