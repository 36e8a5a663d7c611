//! Writes RateLimitPolicies that match as envoyproxy/ratelimit's files do.

mod source;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::{Value, json};
use serde_saphyr::Spanned;
use weir_engine::key::shown;
use weir_engine::snapshot::{Origin, PolicyKind};

use self::source::Node;
use crate::compile::{Bodies, compile};
use crate::crd;
use crate::files::FileProblem;

/// Leaves room in a rule's 63 characters for a number.
const MAX_NAME_BYTES: usize = 56;
const UNITS: [&str; 7] = ["second", "minute", "hour", "day", "week", "month", "year"];

#[derive(Default)]
pub struct Imported {
    pub policies: Vec<Value>,
    /// With any, no policy is to be used.
    pub problems: Vec<FileProblem>,
    /// What will not be as it was.
    pub warnings: Vec<FileProblem>,
}

#[derive(Default)]
struct Domain {
    rules: Vec<Value>,
    names: Names,
    /// The rules made from the limits with each `name`.
    named: BTreeMap<String, Vec<String>>,
    /// A rule's index, its problem if they are too many, and the names of the limits that it replaces.
    replacing: Vec<(usize, FileProblem, Vec<String>)>,
    /// Each node, by its own key and value and those above it.
    seen: HashSet<Vec<String>>,
}

#[derive(Default)]
struct Names(HashSet<String>, BTreeMap<String, usize>);

impl Names {
    /// One that Kubernetes takes, and that is like no earlier one.
    fn new_from(&mut self, text: &str) -> String {
        let words: Vec<_> = text.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect();
        let mut stem = if words.is_empty() { "any".into() } else { words.join("-").to_ascii_lowercase() };
        stem.truncate(MAX_NAME_BYTES);
        let stem = stem.trim_end_matches('-');
        let (mut name, uses) = (stem.to_owned(), self.1.entry(stem.into()).or_insert(1));
        while !self.0.insert(name.clone()) {
            *uses += 1;
            name = format!("{stem}-{uses}");
        }
        name
    }
}

/// With `merge`, files may share a domain. A policy's namespace is `namespace`, or else its ConfigMap's.
pub fn ratelimit(path: &Path, namespace: Option<&str>, merge: bool) -> Imported {
    let (mut out, mut domains) = (Imported::default(), BTreeMap::new());
    let sources = source::read(path, &mut out.problems);
    for source in &sources {
        let mut walk = Walk { file: &source.file, out: &mut out, above: Vec::new() };
        let Some(name) = source.root.domain.as_ref().filter(|name| !name.is_empty()) else {
            walk.refuse(None, "domain: is required".into());
            continue;
        };
        let (first, domain) = domains.entry(name).or_insert_with(|| (source, Domain::default()));
        if !merge && !std::ptr::eq(*first, source) {
            let file = first.file.display();
            walk.refuse(None, format!("domain: {name:?} is also in {file}; use --merge for MERGE_DOMAIN_CONFIG"));
            continue;
        }
        walk.misplaced(None, source.root.descriptor_fields().chain(source.root.limit_fields()), "at the top");
        walk.children(&source.root, domain);
    }
    if sources.is_empty() && out.problems.is_empty() {
        Walk { file: path, out: &mut out, above: Vec::new() }.refuse(None, "it holds no domain".into());
    }
    let mut names = Names::default();
    for (name, (source, domain)) in domains {
        let mut walk = Walk { file: &source.file, out: &mut out, above: Vec::new() };
        walk.finish(name, domain, (names.new_from(name), namespace.or(source.namespace.as_deref())));
    }
    out
}

struct Walk<'a> {
    file: &'a Path,
    out: &'a mut Imported,
    /// The entries that lead to the node in hand, as that server and as Weir spell them.
    above: Vec<(String, Value)>,
}

impl Walk<'_> {
    fn refuse(&mut self, line: Option<u64>, message: String) {
        self.out.problems.push(FileProblem { file: self.file.into(), line, message });
    }

    fn warn(&mut self, line: Option<u64>, message: String) {
        self.out.warnings.push(FileProblem { file: self.file.into(), line, message });
    }

    fn misplaced(&mut self, line: Option<u64>, fields: impl Iterator<Item = &'static str>, place: &str) {
        for field in fields {
            self.warn(line, format!("{field}: has no effect {place}, there or here"));
        }
    }

    fn children(&mut self, parent: &Node, domain: &mut Domain) {
        for Spanned { value: node, referenced, .. } in parent.descriptors.iter().flatten() {
            let line = Some(referenced.line());
            let Some(key) = node.key.as_ref().filter(|key| !key.is_empty()) else {
                self.refuse(line, "key: is required".into());
                continue;
            };
            let (mut entry, mut text) = (json!({"key": key}), key.clone());
            if let Some(value) = node.value.as_ref().filter(|value| !value.is_empty()) {
                (entry["value"], text) = (value.clone().into(), format!("{key}_{value}"));
            }
            if node.share_threshold == Some(true) {
                entry["shared"] = true.into();
                if !text.contains('*') {
                    self.refuse(line, "share_threshold: needs a value with a *".into());
                }
            }
            self.misplaced(line, node.limit_fields(), "outside rate_limit");
            self.name_losses(line, node);
            self.above.push((text, entry));
            let path: Vec<_> = self.above.iter().map(|(text, _)| text.clone()).collect();
            if domain.seen.insert(path.clone()) {
                self.rule(node, domain);
                self.children(node, domain);
            } else {
                self.refuse(line, format!("the descriptor {} is given twice", path.join(".")));
            }
            self.above.pop();
        }
    }

    fn name_losses(&mut self, line: Option<u64>, node: &Node) {
        let (is_on, no_values) = (|flag| flag == Some(true), "no metric has a request's values; see weir top");
        let losses = [
            ("quota_mode", is_on(node.quota_mode), "the rule refuses by itself, even if other quotas have room"),
            ("detailed_metric", is_on(node.detailed_metric), no_values),
            ("value_to_metric", is_on(node.value_to_metric), no_values),
            ("metadata", node.metadata.is_some(), "an answer's metadata names the policy and the rule"),
            ("a * in a key", node.key.iter().any(|key| key.contains('*')), "only a value can be a glob"),
        ];
        for (field, _, instead) in losses.into_iter().filter(|(_, is_set, _)| *is_set) {
            self.warn(line, format!("{field}: is not carried over; {instead}"));
        }
    }

    /// A node with no limit and nothing under it still keeps its values from less specific rules.
    fn rule(&mut self, node: &Node, domain: &mut Domain) {
        let limit = node.rate_limit.as_deref();
        if limit.is_none() && node.descriptors.as_ref().is_some_and(|all| !all.is_empty()) {
            return;
        }
        let given = limit.and_then(|limit| limit.value.name.clone()).filter(|name| !name.is_empty());
        // A rule's name goes into metrics, so it has no value that may be a secret.
        let words = self.above.iter().map(|(_, entry)| {
            let key = entry["key"].as_str().unwrap_or_default();
            format!("{key} {}", entry["value"].as_str().map_or_else(String::new, |it| shown(key, None, it.as_bytes())))
        });
        let name = domain.names.new_from(&given.clone().unwrap_or_else(|| words.collect::<Vec<_>>().join(" ")));
        let entries: Value = self.above.iter().map(|(_, entry)| entry.clone()).collect();
        let mut rule = json!({"name": name, "descriptor": entries});
        if node.shadow_mode == Some(true) {
            rule["mode"] = "Shadow".into();
        }
        let (field, value) = limit.map_or(("unlimited", true.into()), |limit| self.limit(limit));
        rule[field] = value;
        for Spanned { value: limit, referenced, .. } in limit.into_iter().filter(|it| it.value.replaces.is_some()) {
            let names = limit.replaces.iter().flatten().map(|item| item.name.clone().unwrap_or_default());
            let names: Vec<_> = names.collect();
            if names.iter().any(|name| name.is_empty() || Some(name) == given.as_ref()) {
                self.refuse(Some(referenced.line()), "replaces: each item needs the name of another limit".into());
            }
            let message = format!("replaces: it names over {} limits", crd::MAX_REPLACED);
            let if_too_many = FileProblem { file: self.file.into(), line: Some(referenced.line()), message };
            domain.replacing.push((domain.rules.len(), if_too_many, names));
        }
        if let Some(given) = given {
            domain.named.entry(given).or_default().push(name);
        }
        domain.rules.push(rule);
    }

    /// The rule's field for it, and that field's value.
    fn limit(&mut self, Spanned { value: limit, referenced, .. }: &Spanned<Node>) -> (&'static str, Value) {
        let (line, unit) = (Some(referenced.line()), limit.unit.as_deref().unwrap_or_default().to_ascii_lowercase());
        let others = [("descriptors", limit.descriptors.is_some()), ("quota_mode", limit.quota_mode.is_some())];
        let others = others.into_iter().filter_map(|(name, is_set)| is_set.then_some(name));
        self.misplaced(line, limit.descriptor_fields().chain(others), "under rate_limit");
        let is_unlimited = limit.unlimited == Some(true);
        match (is_unlimited, UNITS.contains(&unit.as_str()), unit.as_str()) {
            (true, true, _) => self.refuse(line, "unit: cannot go with unlimited".into()),
            (false, false, _) => self.refuse(line, format!("unit: {unit:?} is not one of {}", UNITS.join(", "))),
            (false, _, "week") => self.warn(line, "unit: a week will start on Monday, not Thursday".into()),
            (false, _, "month" | "year") => self.warn(line, format!("unit: a {unit} will be the calendar's")),
            _ => {}
        }
        match limit.requests_per_unit.unwrap_or_default() {
            _ if is_unlimited => ("unlimited", true.into()),
            0 => ("deny", true.into()),
            count => ("limits", json!([{"fixedWindow": {"rate": format!("{count}/{unit}")}}])),
        }
    }

    fn finish(&mut self, name: &str, mut domain: Domain, (object, namespace): (String, Option<&str>)) {
        for (index, if_too_many, wanted) in domain.replacing {
            for unknown in wanted.iter().filter(|&it| !it.is_empty() && !domain.named.contains_key(it)) {
                self.warn(None, format!("replaces: no limit is named {unknown:?}, so it has no effect there or here"));
            }
            let rules = wanted.iter().filter_map(|it| domain.named.get(it)).flatten();
            let rules: Vec<_> = rules.take(crd::MAX_REPLACED + 1).collect();
            if rules.len() > crd::MAX_REPLACED {
                self.out.problems.push(if_too_many);
            } else if !rules.is_empty() {
                domain.rules[index]["replaces"] = json!(rules);
            }
        }
        if domain.rules.is_empty() {
            return self.warn(None, format!("domain {name:?} has no descriptors, so it gets no policy"));
        }
        let spec = json!({"domain": name, "rules": domain.rules});
        if self.out.problems.is_empty() {
            for problem in compile(Origin::default(), spec.clone(), &Bodies::new()).err().into_iter().flatten() {
                self.refuse(None, format!("the policy for {name:?} is more than Weir takes: {problem}"));
            }
        }
        let (kind, mut metadata) = (crd::resource(PolicyKind::RateLimitPolicy), json!({"name": object}));
        if let Some(namespace) = namespace {
            metadata["namespace"] = namespace.into();
        }
        let policy = json!({"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, "spec": spec});
        self.out.policies.push(policy);
    }
}
