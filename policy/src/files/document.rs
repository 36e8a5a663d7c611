//! Picks Weir's policies out of the documents in one file.

use std::path::Path;

use weir_engine::snapshot::{Origin, PolicyKind};

use super::FileProblem;
use super::yaml::{self, Node};
use crate::admit::{Candidate, Reason, Rejection};
use crate::compile::{Bodies, is_object_name};
use crate::crd;
use crate::problem::{Field, Problem};

const TOP_LEVEL: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

/// A policy with a name, and the text that it came from.
pub(super) struct Found {
    pub origin: Origin,
    pub tree: Node,
}

/// Adds to `problems` whatever kept a document from being read as far as its name. `other` is shown the
/// documents that are not Weir's.
pub(super) fn read(
    file: &Path,
    bytes: &[u8],
    problems: &mut Vec<FileProblem>,
    other: &mut impl FnMut(&Node),
) -> Vec<Found> {
    let (mut pending, failure) = yaml::parse::<Node>(file, bytes);
    problems.extend(failure);
    pending.reverse();
    let mut found = Vec::new();
    while let Some(tree) = pending.pop() {
        if tree.text("kind").is_some_and(|kind| kind.ends_with("List")) && tree.get("items").is_some() {
            pending.extend(tree.into_items("items").into_iter().rev());
            continue;
        }
        match origin(&tree) {
            Ok(Some(origin)) => found.push(Found { origin, tree }),
            Ok(None) => other(&tree),
            Err(problem) => {
                let line = Some(tree.line_of(&problem.field));
                problems.push(FileProblem { file: file.into(), line, message: problem.to_string() });
            }
        }
    }
    found
}

/// `None` for somebody else's object. A near miss is a problem: it would otherwise limit nothing, in silence.
fn origin(tree: &Node) -> Result<Option<Origin>, Problem> {
    let (our_version, our_kinds) =
        (crd::resource(PolicyKind::default()).api_version, PolicyKind::ALL.map(|it| format!("{it:?}")));
    let (version, kind) = (tree.text("apiVersion").unwrap_or_default(), tree.text("kind").unwrap_or_default());
    let group = version.split_once('/').map_or("", |(group, _)| group);
    let names_weir = version.to_ascii_lowercase().split(['.', '/']).next() == Some("weir");
    let known = our_kinds.iter().position(|ours| ours == kind).map(|index| PolicyKind::ALL[index]);
    if !names_weir && (known.is_none() || !group.is_empty()) {
        return Ok(None);
    }
    if version != our_version {
        return Err(Field::named("apiVersion").problem(format!("must be {our_version}")));
    }
    let unknown = || format!("{kind:?} is not a kind that Weir has; it has {}", our_kinds.join(", "));
    let kind = known.ok_or_else(|| Field::named("kind").problem(unknown()))?;
    let name = |key, default: Option<&str>| {
        let node = tree.get("metadata").and_then(|metadata| metadata.get(key));
        let text = node.map_or(default.ok_or("is required"), |node| node.as_text().ok_or("must be text; quote it"));
        let checked = text.map_err(String::from).and_then(|text| is_object_name(text).map(|()| text.to_owned()));
        checked.map_err(|cause| Field::named("metadata").key(key).problem(cause))
    };
    Ok(Some(Origin {
        kind,
        name: name("name", None)?,
        namespace: name("namespace", Some("default"))?,
        ..Origin::default()
    }))
}

/// Keeps the data of a ConfigMap that fallbacks may read.
pub(super) fn add_bodies(tree: &Node, bodies: &mut Bodies) {
    let Some(metadata) = tree.get("metadata").filter(|_| tree.text("kind") == Some("ConfigMap")) else { return };
    if let (Some(name), Some(data)) = (metadata.text("name"), tree.get("data"))
        && metadata.get("labels").is_some_and(|labels| labels.get(crd::BODY_LABEL).is_some())
    {
        let texts = data.keys().filter_map(|key| Some((key.into(), data.text(key)?.into())));
        bodies.insert((metadata.text("namespace").unwrap_or("default").into(), name.into()), texts.collect());
    }
}

pub(super) fn candidate(Found { origin, tree }: &Found, bodies: &Bodies) -> Candidate {
    let mut candidate = Candidate::compile(origin.clone(), tree.get("spec").map_or_default(Node::to_json), bodies);
    // A line that has slipped out of `spec`, such as `mode: Shadow`, must not be dropped unseen.
    let unknown = tree.keys().filter(|key| !TOP_LEVEL.contains(key));
    let mut problems: Vec<_> =
        unknown.map(|key| Field::named(key).problem("unknown field; should it be under spec?")).collect();
    if !problems.is_empty() {
        problems.extend(candidate.compiled.err().into_iter().flat_map(|rejection| rejection.problems));
        candidate.compiled = Err(Rejection { reason: Reason::Invalid, problems });
    }
    candidate
}
