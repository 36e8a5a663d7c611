//! A key as people see it and name it. Decisions use only digests.

use std::fmt::{self, Display};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::digest::{Digest, Secret};
use crate::request::{self, Pair, path};
use crate::snapshot::{Rule, Source};

/// A part whose name holds one of these is masked, whatever its value.
const SECRET_NAMES: [&str; 11] =
    ["auth", "cookie", "cred", "jwt", "key", "pass", "secret", "session", "sid", "sig", "token"];
/// A run of letters and digits this long is taken to be a secret, under any name.
const SECRET_RUN: usize = 16;
/// Only a secret this long can spare its last characters.
const LONG_SECRET: usize = 24;
const SHOWN_CHARACTERS: usize = 80;

/// Names a key of one policy, on every replica and through restarts. Whoever knows the policy's uid can test a guess
/// at its value, and learn no more than that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct KeyId(u64);

#[derive(Debug, thiserror::Error)]
pub enum BadKey {
    #[error("a key's id is the 16 hexadecimal digits that `weir top` shows")]
    Id,
    #[error("give one value for each part of the rule's key, in this order: {0}")]
    Parts(String),
    #[error("the rule has no key, so leave the value out")]
    Keyless,
    #[error("{0:?} is not an IP address")]
    Address(String),
}

impl Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for KeyId {
    type Err = BadKey;

    fn from_str(text: &str) -> Result<Self, BadKey> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Self).ok_or(BadKey::Id)
    }
}

impl From<KeyId> for String {
    fn from(id: KeyId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for KeyId {
    type Error = BadKey;

    fn try_from(text: String) -> Result<Self, BadKey> {
        text.parse()
    }
}

/// The value of each part of a rule's key. Of a descriptor, those are the entries that can vary.
#[derive(Clone, Default)]
pub struct Key(Vec<Vec<u8>>);

/// What a key's parts are gathered into.
pub(crate) trait Parts: Clone {
    #[must_use]
    fn with(self, value: &[u8]) -> Self;
}

impl Parts for Digest {
    fn with(self, value: &[u8]) -> Self {
        self.and(value)
    }
}

impl Parts for Key {
    fn with(mut self, value: &[u8]) -> Self {
        self.0.push(value.into());
        self
    }
}

/// Each part's name, and where a request has it.
fn parts(rule: &Rule) -> impl Iterator<Item = (String, Option<&Source>)> {
    let entries = rule.descriptor.iter().filter(|entry| entry.can_vary()).map(|entry| (entry.key.clone(), None));
    rule.key.iter().map(|source| (source.name(), Some(source))).chain(entries)
}

/// Strips what a client can vary without becoming anyone else.
pub(crate) fn essence<'t>(source: &Source, text: &'t [u8]) -> &'t [u8] {
    match source {
        Source::Path if text != b"/" => path::without_final_slash(text),
        // The scheme has no fixed case or spacing: `bearer  x` is `Bearer x`.
        Source::Header(name) if name == "authorization" => {
            memchr::memchr2(b' ', b'\t', text).map_or(text, |space| text[space..].trim_ascii())
        }
        _ => text,
    }
}

impl Key {
    pub(crate) fn of_entries(rule: &Rule, entries: &[Pair]) -> Self {
        let varying = rule.descriptor.iter().zip(entries).filter(|(entry, _)| entry.can_vary());
        Self(varying.map(|(_, (_, value))| value.to_vec()).collect())
    }

    /// From values as a person types them.
    pub fn typed(rule: &Rule, values: &[String]) -> Result<Self, BadKey> {
        let (names, sources): (Vec<_>, Vec<_>) = parts(rule).unzip();
        if values.len() != names.len() {
            return Err(if names.is_empty() { BadKey::Keyless } else { BadKey::Parts(names.join(", ")) });
        }
        let read = |(source, text): (Option<&Source>, &String)| {
            let raw = text.as_bytes();
            Ok(match source {
                Some(Source::ClientIp) if !raw.is_empty() => {
                    let address = text.trim_end_matches("/64").parse::<std::net::IpAddr>();
                    request::network(address.map_err(|_| BadKey::Address(text.clone()))?.to_canonical()).into()
                }
                Some(Source::Host) => request::host(raw).into(),
                Some(Source::Method) => raw.to_ascii_uppercase(),
                Some(Source::Principal) => request::principal(raw).into(),
                Some(Source::Path) => essence(&Source::Path, &path::normalize(raw)).into(),
                Some(source) => essence(source, raw).into(),
                None => raw.into(),
            })
        };
        sources.into_iter().zip(values).map(read).collect::<Result<_, _>>().map(Self)
    }

    /// `policy` is from [`crate::snapshot::Origin::id`].
    pub fn id(&self, policy: u64) -> KeyId {
        let digest = self.0.iter().fold(Digest::new(&Secret([0; 16])).and(policy.to_be_bytes()), Digest::and);
        KeyId((digest.finish() >> 64) as u64)
    }

    /// Short and printable, with whatever may be a secret masked.
    pub fn label(&self, rule: &Rule) -> String {
        let parts = parts(rule).zip(&self.0).map(|((name, source), it)| format!("{name}={}", shown(&name, source, it)));
        Some(parts.collect::<Vec<_>>().join(" ")).filter(|it| !it.is_empty()).unwrap_or_else(|| "(all)".into())
    }
}

/// The value of the part with this name, as it may be shown. A descriptor's entries have no source.
pub fn shown(name: &str, source: Option<&Source>, value: &[u8]) -> String {
    let text = String::from_utf8_lossy(value);
    // Envoy gives this name to values that are written into its config.
    let is_secret = name != "generic_key" && SECRET_NAMES.iter().any(|word| name.to_ascii_lowercase().contains(word));
    let text = match source {
        _ if value.is_empty() => "(missing)".into(),
        Some(Source::ClientIp) => network_text(value),
        Some(Source::Host | Source::Method | Source::Principal | Source::Target) => text.into(),
        Some(Source::Cookie(_)) => masked(&text),
        _ if is_secret => masked(&text),
        _ if text.starts_with('/') => text.split('/').map(masked_if_random).collect::<Vec<_>>().join("/"),
        _ => masked_if_random(&text),
    };
    let cut = text.chars().nth(SHOWN_CHARACTERS).map(|_| '…');
    text.chars().take(SHOWN_CHARACTERS).map(|it| if it.is_control() { '\u{fffd}' } else { it }).chain(cut).collect()
}

fn network_text(octets: &[u8]) -> String {
    match (<[u8; 4]>::try_from(octets), <[u8; 8]>::try_from(octets)) {
        (Ok(v4), _) => Ipv4Addr::from(v4).to_string(),
        (_, Ok(v6)) => format!("{}/64", Ipv6Addr::from(u128::from(u64::from_be_bytes(v6)) << 64)),
        _ => String::new(),
    }
}

fn masked(text: &str) -> String {
    let length = text.chars().count();
    "****".chars().chain(text.chars().skip(if length >= LONG_SECRET { length - 4 } else { length })).collect()
}

/// Words joined by dashes are a name. With digits or capitals among them, they may be a UUID or a token.
fn masked_if_random(text: &str) -> String {
    let mut runs = text.split(|it: char| !it.is_ascii_alphanumeric() && !"-_+/=".contains(it));
    let is_random = runs.any(|run| {
        let odd = run.bytes().filter(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase()).count();
        run.len() >= SECRET_RUN && (odd >= 4 || run.split(['-', '_']).any(|word| word.len() >= SECRET_RUN))
    });
    if is_random { masked(text) } else { text.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(source: Source, value: &str) -> String {
        let rule = Rule { key: vec![source], ..Rule::default() };
        Key::typed(&rule, &[value.into()]).unwrap().label(&rule)
    }

    #[test]
    fn what_may_be_a_secret_is_masked_by_its_name_or_its_shape() {
        let header = |name: &str| Source::Header(name.into());
        for (source, value, shown) in [
            (header("x-api-key"), "hunter2", "x-api-key=****"),
            (header("authorization"), "Bearer 0123456789abcdef01234567", "authorization=****4567"),
            (Source::Cookie("u".into()), "alice", "u=****"),
            (header("x-tenant"), "5f0c6a7e-0f6b-4c57-9d0e-1c2b3a4d5e6f", "x-tenant=****5e6f"),
            (header("x-tenant"), "northern-wholesale-eu1", "x-tenant=northern-wholesale-eu1"),
            (header("x-tenant"), "a\u{1b}[2Jb", "x-tenant=a\u{fffd}[2Jb"),
            (header("x-tenant"), "", "x-tenant=(missing)"),
            (Source::Path, "/hooks//T0A1B2C3D4E5F6G7H8/run/", "path=/hooks/****/run"),
            (Source::ClientIp, "2001:db8::7", "client address=2001:db8::/64"),
        ] {
            assert_eq!(label(source, value), shown);
        }
    }
}
