//! The files of envoyproxy/ratelimit, on disk or in ConfigMaps.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::Spanned;

use crate::files::{self, FileProblem, yaml};

/// A file, a descriptor, a limit or an item of `replaces`. That server knows one set of fields for all four, and passes
/// over a field in the wrong place.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Node {
    pub domain: Option<String>,
    pub descriptors: Option<Vec<Spanned<Node>>>,
    pub key: Option<String>,
    pub value: Option<String>,
    pub rate_limit: Option<Box<Spanned<Node>>>,
    pub shadow_mode: Option<bool>,
    pub quota_mode: Option<bool>,
    pub detailed_metric: Option<bool>,
    pub value_to_metric: Option<bool>,
    pub share_threshold: Option<bool>,
    pub metadata: Option<IgnoredAny>,
    pub unit: Option<String>,
    pub requests_per_unit: Option<u32>,
    pub unlimited: Option<bool>,
    pub name: Option<String>,
    pub replaces: Option<Vec<Node>>,
}

impl Node {
    /// The fields that it sets of those that belong on a descriptor.
    pub fn descriptor_fields(&self) -> impl Iterator<Item = &'static str> {
        set([
            ("key", self.key.is_some()),
            ("value", self.value.is_some()),
            ("rate_limit", self.rate_limit.is_some()),
            ("shadow_mode", self.shadow_mode.is_some()),
            ("share_threshold", self.share_threshold.is_some()),
        ])
    }

    /// The same for those that belong under `rate_limit`.
    pub fn limit_fields(&self) -> impl Iterator<Item = &'static str> {
        set([
            ("unit", self.unit.is_some()),
            ("requests_per_unit", self.requests_per_unit.is_some()),
            ("unlimited", self.unlimited.is_some()),
            ("name", self.name.is_some()),
            ("replaces", self.replaces.is_some()),
        ])
    }
}

fn set(fields: [(&'static str, bool); 5]) -> impl Iterator<Item = &'static str> {
    fields.into_iter().filter_map(|(name, is_set)| is_set.then_some(name))
}

pub(super) struct Source {
    /// For one in a ConfigMap, with the key after it. Lines count from the start of that value.
    pub file: PathBuf,
    /// A ConfigMap's.
    pub namespace: Option<String>,
    pub root: Node,
}

/// That server reads every file in its folder, whatever its ending.
pub(super) fn read(path: &Path, problems: &mut Vec<FileProblem>) -> Vec<Source> {
    let mut sources = Vec::new();
    for listed in files::list(path, |_| true) {
        match listed.and_then(|file| Ok((yaml::bytes(&file)?, file))) {
            Ok((bytes, file)) => sources.extend(in_file(&file, &bytes, problems)),
            Err(problem) => problems.push(problem),
        }
    }
    sources
}

fn in_file(file: &Path, bytes: &[u8], problems: &mut Vec<FileProblem>) -> Vec<Source> {
    let (mut objects, failure) = yaml::parse::<yaml::Node>(file, bytes);
    if !objects.iter().any(|object| object.text("kind").is_some()) {
        return parse(file, None, bytes, problems);
    }
    problems.extend(failure);
    let mut sources = Vec::new();
    objects.reverse();
    while let Some(object) = objects.pop() {
        let (Some("ConfigMap"), Some(data)) = (object.text("kind"), object.get("data")) else {
            objects.extend(object.into_items("items").into_iter().rev());
            continue;
        };
        let namespace = object.get("metadata").and_then(|metadata| metadata.text("namespace"));
        for (key, text) in data.keys().filter_map(|key| Some((key, data.text(key)?))) {
            let place = PathBuf::from(format!("{}[{key}]", file.display()));
            sources.extend(parse(&place, namespace, text.as_bytes(), problems));
        }
    }
    sources
}

fn parse(file: &Path, namespace: Option<&str>, bytes: &[u8], problems: &mut Vec<FileProblem>) -> Vec<Source> {
    let (roots, failure) = yaml::parse::<Option<Node>>(file, bytes);
    problems.extend(failure);
    let source = |root| Source { file: file.into(), namespace: namespace.map(Into::into), root };
    roots.into_iter().flatten().map(source).collect()
}
