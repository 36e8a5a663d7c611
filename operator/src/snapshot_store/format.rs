//! The stored format of a snapshot, version 2.
//!
//! ConfigMap `weir-snapshot` holds a manifest, which lists each namespace's shards. A shard is an encoded [`Snapshot`]
//! with a part of the content, split into chunks that each fit in a ConfigMap. A chunk's ConfigMap is named by its
//! digest and is written before the manifest, so a change takes effect in one write.
//!
//! In version 1, the same ConfigMap holds one complete encoded snapshot under another key.

use std::collections::BTreeMap;
use std::io::{self, BufWriter};
use std::sync::Arc;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use weir_engine::snapshot::Snapshot;

pub(super) const MANIFEST_NAME: &str = "weir-snapshot";
pub(super) const MANIFEST_KEY: &str = "manifest.json.gz";
pub(super) const VERSION_1_KEY: &str = "snapshot.json.gz";
pub(super) const CHUNK_KEY: &str = "chunk";
pub(super) const CHUNK_NAME_PREFIX: &str = "weir-snapshot-";
const MANIFEST_VERSION: u32 = 2;
/// A ConfigMap holds 1 MiB.
const MAX_CHUNK_BYTES: usize = 900_000;

/// The names of a shard's chunks, in order.
pub(super) type ChunkNames = Vec<String>;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    version: u32,
    pub namespaces: BTreeMap<String, Vec<ChunkNames>>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Chunk {
    pub name: String,
    pub bytes: Arc<[u8]>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Shard(pub(super) Vec<Chunk>);

impl Chunk {
    pub fn new(bytes: &[u8]) -> Self {
        let prefix = digest(&SHA256, bytes).as_ref().first_chunk().copied().unwrap_or_default();
        Self { name: format!("{CHUNK_NAME_PREFIX}{:032x}", u128::from_be_bytes(prefix)), bytes: bytes.into() }
    }
}

impl Shard {
    pub fn encode(content: &Snapshot) -> Self {
        Self(content.encode().chunks(MAX_CHUNK_BYTES).map(Chunk::new).collect())
    }
}

impl Manifest {
    pub fn new(namespaces: &BTreeMap<String, Vec<Shard>>) -> Self {
        let list_names = |shard: &Shard| shard.0.iter().map(|chunk| chunk.name.clone()).collect();
        let namespaces =
            namespaces.iter().map(|(name, shards)| (name.clone(), shards.iter().map(list_names).collect()));
        Self { version: MANIFEST_VERSION, namespaces: namespaces.collect() }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        // Writing to memory cannot fail. Dropping the writers finishes the gzip stream.
        _ = serde_json::to_writer(BufWriter::new(GzEncoder::new(&mut bytes, Compression::default())), self);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let manifest: Self = serde_json::from_str(&io::read_to_string(GzDecoder::new(bytes))?)?;
        if manifest.version != MANIFEST_VERSION {
            let version = manifest.version;
            return Err(io::Error::other(format!(
                "it has format version {version}, and this release reads version {MANIFEST_VERSION}"
            )));
        }
        Ok(manifest)
    }
}
