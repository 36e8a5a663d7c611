//! YAML as a tree that remembers its line numbers.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{Spanned, UserMessageFormatter};

use super::FileProblem;
use crate::problem::{Field, Step};

const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_KEYS: usize = 10_000;
const MAX_DEPTH: usize = 64;
/// In one document. A policy of 10,000 rules has about a tenth of this.
const MAX_NODES: usize = 3_000_000;

pub(crate) struct Node {
    line: u64,
    content: Content,
}

enum Content {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

pub(crate) fn bytes(file: &Path) -> Result<Vec<u8>, FileProblem> {
    let problem = |message| Err(FileProblem { file: file.into(), line: None, message });
    let mut bytes = Vec::new();
    match File::open(file).and_then(|open| open.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 <= MAX_FILE_BYTES => Ok(bytes),
        Ok(_) => problem(format!("the file is over {} MiB", MAX_FILE_BYTES >> 20)),
        Err(error) => problem(error.to_string()),
    }
}

/// The file's documents, up to the first that cannot be read.
pub(crate) fn parse<T: DeserializeOwned>(file: &Path, mut bytes: &[u8]) -> (Vec<T>, Option<FileProblem>) {
    let problem = |line, message| Some(FileProblem { file: file.into(), line, message });
    let options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_documents: MAX_NODES,
            max_aliases: MAX_NODES,
            max_merge_keys: MAX_NODES,
            // One anchor used by a thousand rules is ordinary. What aliases expand to has its own limit.
            enforce_alias_anchor_ratio: false,
        },
    };
    let mut documents = Vec::new();
    for document in serde_saphyr::read_with_options(&mut bytes, options) {
        match document {
            Ok(document) => documents.push(document),
            Err(error) => {
                let message = format!("cannot read this YAML: {}", error.render_with_formatter(&UserMessageFormatter));
                return (documents, problem(error.location().map(|place| place.line()), message));
            }
        }
    }
    (documents, None)
}

impl Node {
    fn entries(&self) -> &[(String, Self)] {
        if let Content::Map(entries) = &self.content { entries } else { &[] }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries().iter().map(|(key, _)| key.as_str())
    }

    /// A key with no value counts as absent.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let (_, node) = self.entries().iter().find(|(name, _)| name == key)?;
        (!matches!(node.content, Content::Scalar(Value::Null))).then_some(node)
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Content::Scalar(value) = &self.content { value.as_str() } else { None }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_text()
    }

    pub fn into_items(self, key: &str) -> Vec<Self> {
        let Content::Map(entries) = self.content else { return Vec::new() };
        match entries.into_iter().find(|(name, _)| name == key) {
            Some((_, Self { content: Content::List(items), .. })) => items,
            _ => Vec::new(),
        }
    }

    pub fn to_json(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_json).collect(),
            Content::Map(entries) => entries.iter().map(|(key, node)| (key.clone(), node.to_json())).collect(),
        }
    }

    /// The line of a field, or of the nearest thing around it that is written.
    pub fn line_of(&self, field: &Field) -> u64 {
        let reached = field.0.iter().try_fold(self, |node, step| {
            let child = match (step, &node.content) {
                (Step::Key(key), _) => node.get(key),
                (Step::Index(index), Content::List(items)) => items.get(*index),
                _ => None,
            };
            child.ok_or(node)
        });
        reached.unwrap_or_else(|nearest| nearest).line
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Content>::deserialize(deserializer)?;
        Ok(Self { line: spanned.referenced.line(), content: spanned.value })
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Content, E> {
            Ok(Content::Scalar(value.into()))
        })*
    };
}

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    /// kubectl sends `1e6` and `10.0` as whole numbers.
    fn visit_f64<E>(self, value: f64) -> Result<Content, E> {
        Ok(Content::Scalar(value.to_string().parse::<i64>().map_or_else(|_| value.into(), Value::from)))
    }

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Content, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Content::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Content, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, node)) = map.next_entry::<Spanned<String>, Node>()? {
            if entries.len() == MAX_KEYS {
                return Err(serde::de::Error::custom(format!("a mapping may have {MAX_KEYS} keys")));
            }
            // A field is where its key is, even when its value starts on the next line.
            entries.push((key.value, Node { line: key.referenced.line(), content: node.content }));
        }
        Ok(Content::Map(entries))
    }
}
