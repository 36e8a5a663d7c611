//! A snapshot, or one shard of it, as it is stored: versioned JSON in gzip.
//!
//! A later release may have written it. Each policy is therefore decoded by itself, and one with an unknown field,
//! variant or required feature is reported as unsupported.

use std::collections::BTreeMap;
use std::io::{BufWriter, Read};
use std::sync::Arc;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Origin, Policy, Snapshot};

pub const FORMAT_VERSION: u32 = 1;
/// Above the size of any shard that the largest namespace budget admits.
const MAX_DECODED_BYTES: usize = 512 << 20;
/// The values of `requiredFeatures` that this release implements.
const SUPPORTED_FEATURES: [&str; 0] = [];

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the snapshot is not whole gzip data: {0}")]
    Gzip(#[from] std::io::Error),
    #[error("the snapshot does not parse: {0}")]
    Json(#[from] serde_json::Error),
    #[error("the snapshot has format version {0}, and this release reads version {FORMAT_VERSION}")]
    Version(u32),
    #[error("the snapshot is over {} MiB uncompressed", MAX_DECODED_BYTES >> 20)]
    TooLarge,
}

/// A policy that this release must not confirm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnsupportedPolicy {
    /// As [`Origin::key`] gives it.
    pub key: String,
    pub uid: String,
    pub cause: String,
}

impl UnsupportedPolicy {
    pub fn new(origin: &Origin, cause: String) -> Self {
        Self { key: origin.key(), uid: origin.uid.clone(), cause }
    }
}

#[derive(Deserialize)]
struct Version {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Stored<Policies, Tokens, Switches> {
    version: u32,
    policies: Policies,
    #[serde(default)]
    tokens: Tokens,
    #[serde(default)]
    switches: Switches,
}

/// The part of a stored policy that every release can read.
#[derive(Default, Deserialize)]
struct PolicyHeader {
    origin: BTreeMap<String, serde_json::Value>,
}

impl Snapshot {
    /// The same snapshot always gives the same bytes.
    pub fn encode(&self) -> Vec<u8> {
        let stored = Stored {
            version: FORMAT_VERSION,
            policies: &self.policies,
            tokens: &self.tokens,
            switches: &self.switches,
        };
        let mut bytes = Vec::new();
        // Writing these types to memory cannot fail. Dropping the writers finishes the gzip stream.
        _ = serde_json::to_writer(BufWriter::new(GzEncoder::new(&mut bytes, Compression::fast())), &stored);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut json = Vec::new();
        if GzDecoder::new(bytes).take(MAX_DECODED_BYTES as u64 + 1).read_to_end(&mut json)? > MAX_DECODED_BYTES {
            return Err(DecodeError::TooLarge);
        }
        let Version { version } = serde_json::from_slice(&json)?;
        if version != FORMAT_VERSION {
            return Err(DecodeError::Version(version));
        }
        let stored: Stored<Vec<&RawValue>, _, BTreeMap<String, Vec<&RawValue>>> = serde_json::from_slice(&json)?;
        let mut snapshot = Self { tokens: stored.tokens, ..Self::default() };
        for raw in stored.policies {
            match decode_policy(raw) {
                Ok(policy) => snapshot.policies.push(Arc::new(policy)),
                Err(cause) => snapshot.unsupported.push(describe_unsupported(raw, cause)),
            }
        }
        for (key, raw_switches) in stored.switches {
            for raw in raw_switches {
                match decode_strictly(raw) {
                    Ok(switch) => snapshot.switches.entry(key.clone()).or_default().push(switch),
                    Err(cause) => {
                        let cause = format!("one of its switches: {cause}");
                        snapshot.unsupported.push(UnsupportedPolicy { key: key.clone(), uid: String::new(), cause });
                    }
                }
            }
        }
        Ok(snapshot)
    }
}

fn decode_policy(raw: &RawValue) -> Result<Policy, String> {
    let policy: Policy = decode_strictly(raw)?;
    match policy.required_features.iter().find(|feature| !SUPPORTED_FEATURES.contains(&feature.as_str())) {
        Some(feature) => Err(format!("unknown feature {feature:?}")),
        None => Ok(policy),
    }
}

/// Fails on an unknown field at any depth.
fn decode_strictly<T: DeserializeOwned>(raw: &RawValue) -> Result<T, String> {
    let mut unknown_field = None;
    let mut deserializer = serde_json::Deserializer::from_str(raw.get());
    let value = serde_ignored::deserialize(&mut deserializer, |path| unknown_field = Some(path.to_string()));
    let value = value.map_err(|error| error.to_string())?;
    unknown_field.map_or(Ok(value), |path| Err(format!("unknown field {path}")))
}

fn describe_unsupported(raw: &RawValue, cause: String) -> UnsupportedPolicy {
    let PolicyHeader { origin } = serde_json::from_str(raw.get()).unwrap_or_default();
    let get_field = |name: &str, default| origin.get(name).and_then(serde_json::Value::as_str).unwrap_or(default);
    let key = [get_field("kind", "RateLimitPolicy"), get_field("namespace", ""), get_field("name", "")].join("/");
    UnsupportedPolicy { key, uid: get_field("uid", "").into(), cause }
}
