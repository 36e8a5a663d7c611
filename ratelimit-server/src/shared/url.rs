//! The URL in `--redis`. No error repeats any of it, since it may hold a password.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Single,
    Sentinel { master: String },
    Cluster,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub host: String,
    pub port: u16,
}

#[derive(Clone)]
pub struct RedisUrl {
    pub(super) kind: Kind,
    pub(super) is_tls: bool,
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    pub(super) hosts: Vec<Address>,
    pub(super) database: u16,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadUrl {
    #[error("it must start with redis://, redis+sentinel:// or redis+cluster://, or with rediss for TLS")]
    Scheme,
    #[error("write each server as HOST or HOST:PORT, and an IPv6 address in brackets")]
    Host,
    #[error("redis:// takes one server; for several, use redis+sentinel:// or redis+cluster://")]
    SeveralHosts,
    #[error("a Sentinel URL needs the master's name, as in redis+sentinel://HOST:26379/mymaster")]
    NoMaster,
    #[error("the database must be a number, and a Cluster has only 0")]
    Database,
    #[error("it takes no options after ? or #; see --help for the --redis-* flags")]
    Options,
    #[error("the user and the password must be UTF-8")]
    Encoding,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl Address {
    fn parse(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = match text.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']')?,
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let port = if port.is_empty() { default_port } else { port.strip_prefix(':')?.parse().ok()? };
        let is_plain = !host.is_empty() && host.chars().all(|it| it.is_ascii_alphanumeric() || "-._:".contains(it));
        is_plain.then(|| Self { host: host.into(), port })
    }

    /// A server that this one has named. An empty host is this one's own.
    pub fn beside(&self, host: &str, port: u16) -> Self {
        Self { host: if host.is_empty() { &self.host } else { host }.into(), port }
    }
}

fn decoded(text: &str) -> Result<Option<String>, BadUrl> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| BadUrl::Encoding)?;
    Ok((!text.is_empty()).then(|| text.into()))
}

impl FromStr for RedisUrl {
    type Err = BadUrl;

    fn from_str(text: &str) -> Result<Self, BadUrl> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(BadUrl::Scheme)?;
        let (transport, kind) = scheme.split_once('+').unwrap_or((scheme, ""));
        let is_tls = match transport {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(BadUrl::Scheme),
        };
        // At the last @, so that a password which nobody escaped is never taken for a host.
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        if rest.contains(['?', '#']) {
            return Err(BadUrl::Options);
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (kind, port, database) = match kind {
            "" if hosts.contains(',') => return Err(BadUrl::SeveralHosts),
            "" => (Kind::Single, 6379, path),
            "cluster" if !["", "0"].contains(&path) => return Err(BadUrl::Database),
            "cluster" => (Kind::Cluster, 6379, path),
            "sentinel" => {
                let (master, database) = path.split_once('/').unwrap_or((path, ""));
                (Kind::Sentinel { master: decoded(master)?.ok_or(BadUrl::NoMaster)? }, 26_379, database)
            }
            _ => return Err(BadUrl::Scheme),
        };
        Ok(Self {
            kind,
            is_tls,
            user: decoded(user)?,
            password: decoded(password)?,
            hosts: hosts
                .split(',')
                .map(|host| Address::parse(host, port))
                .collect::<Option<_>>()
                .ok_or(BadUrl::Host)?,
            database: if database.is_empty() { 0 } else { database.parse().map_err(|_| BadUrl::Database)? },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        let RedisUrl { kind, is_tls, user, password, hosts, database } = text.parse().unwrap();
        let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
        format!("{kind:?} {is_tls} {user:?} {password:?} {} {database}", hosts.join(" "))
    }

    #[test]
    fn each_form_is_read() {
        assert_eq!(read("redis://a\n"), "Single false None None a:6379 0");
        assert_eq!(read("valkeys://me:p%20w@[::1]:7/3"), r#"Single true Some("me") Some("p w") [::1]:7 3"#);
        assert_eq!(read("redis://:a/b@c?#:@h/"), r#"Single false None Some("a/b@c?#:") h:6379 0"#);
        assert_eq!(read("rediss+cluster://a,b:1"), "Cluster true None None a:6379 b:1 0");
        assert_eq!(read("redis+sentinel://a,b/m/2"), r#"Sentinel { master: "m" } false None None a:26379 b:26379 2"#);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, error) in [
            ("host:6379", BadUrl::Scheme),
            ("http://a", BadUrl::Scheme),
            ("redis+ring://a", BadUrl::Scheme),
            ("redis://", BadUrl::Host),
            ("redis://user:password", BadUrl::Host),
            ("redis://::1", BadUrl::Host),
            ("redis://a,b", BadUrl::SeveralHosts),
            ("redis+sentinel://a", BadUrl::NoMaster),
            ("redis://a/mymaster", BadUrl::Database),
            ("redis+cluster://a/1", BadUrl::Database),
            ("redis://a?password=x", BadUrl::Options),
            ("redis://:%ff@a", BadUrl::Encoding),
        ] {
            assert_eq!(text.parse::<RedisUrl>().err(), Some(error), "{text}");
        }
    }
}
