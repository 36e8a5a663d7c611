//! Policies from a file or a folder of YAML, as users keep it.

mod document;
pub(crate) mod yaml;

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;
use weir_engine::snapshot::{Origin, Snapshot};

use self::document::Found;
use crate::admit::{Budgets, Candidate, OtherNamespaces, Reason, Rejection, admit};
use crate::compile::Bodies;
use crate::problem::{Field, Problem};

/// A problem, with its place on disk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileProblem {
    pub file: PathBuf,
    pub line: Option<u64>,
    pub message: String,
}

impl Display for FileProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))?;
        write!(f, ": {}", self.message)
    }
}

/// Differs whenever loading again could give another result.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(Vec<(PathBuf, Option<[i128; 4]>)>);

/// What each file held, before any of it is parsed.
pub struct Contents(Vec<Result<(PathBuf, Vec<u8>), FileProblem>>);

/// The policies under one path. Across loads, a policy that goes bad keeps its last good form.
pub struct PolicyFiles {
    path: PathBuf,
    snapshot: Snapshot,
    /// The file that each policy was last seen in.
    homes: Vec<(PathBuf, Origin)>,
}

impl PolicyFiles {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), snapshot: Snapshot::default(), homes: Vec::new() }
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let stamp = |file: &Path| {
            let meta = file.metadata().ok()?;
            Some([meta.ino().into(), meta.len().into(), meta.ctime().into(), meta.ctime_nsec().into()])
        };
        let files = list(&self.path, is_yaml).map(|listed| listed.unwrap_or_else(|problem| problem.file));
        Fingerprint(files.map(|file| (file.clone(), stamp(&file))).collect())
    }

    pub fn read(&self) -> Contents {
        Contents(
            list(&self.path, is_yaml).map(|file| file.and_then(|it| Ok((it.clone(), yaml::bytes(&it)?)))).collect(),
        )
    }

    /// Updates the snapshot, and returns every problem in order of file and line.
    pub fn load_from(&mut self, contents: Contents) -> Vec<FileProblem> {
        self.load_with(contents, |_, _| None)
    }

    /// The same, with the files as they are now.
    pub fn load(&mut self) -> Vec<FileProblem> {
        self.load_from(self.read())
    }

    /// The same, and gives `other` each object that is not a policy. What that returns is a problem.
    pub fn load_with_others(
        &mut self,
        mut other: impl FnMut(serde_json::Value) -> Result<(), String>,
    ) -> Vec<FileProblem> {
        self.load_with(self.read(), |file, tree| {
            let line = Some(tree.line_of(&Field::named("kind")));
            other(tree.to_json()).err().map(|message| FileProblem { file: file.into(), line, message })
        })
    }

    fn load_with(
        &mut self,
        contents: Contents,
        mut other: impl FnMut(&Path, &yaml::Node) -> Option<FileProblem>,
    ) -> Vec<FileProblem> {
        let (mut problems, mut others, mut bodies) = (Vec::new(), Vec::new(), Bodies::new());
        let mut found: Vec<(PathBuf, Found)> = Vec::new();
        for read in contents.0 {
            match read {
                Ok((file, bytes)) => {
                    let policies = document::read(&file, &bytes, &mut problems, &mut |tree| {
                        document::add_bodies(tree, &mut bodies);
                        others.extend(other(&file, tree));
                    });
                    found.extend(policies.into_iter().map(|policy| (file.clone(), policy)));
                }
                Err(problem) => problems.push(problem),
            }
        }
        let unreadable: HashSet<PathBuf> = problems.iter().map(|problem| problem.file.clone()).collect();

        let mut first_seen = HashMap::new();
        found.retain(|(file, policy)| {
            let name = Field::named("metadata").key("name");
            let Some(first) = first_seen.get(&policy.origin.key()) else {
                let place = format!("{}:{}", file.display(), policy.tree.line_of(&name));
                first_seen.insert(policy.origin.key(), place);
                return true;
            };
            problems.push(locate(file, policy, &name.problem(format!("this policy is also defined at {first}"))));
            false
        });

        let mut homes: Vec<_> = found.iter().map(|(file, f)| (file.clone(), f.origin.clone())).collect();
        let mut candidates: Vec<_> = found.iter().map(|(_, policy)| document::candidate(policy, &bodies)).collect();
        // A policy that may only be hidden by a fault in its file has not been deleted.
        for (file, origin) in self.homes.drain(..) {
            if !first_seen.contains_key(&origin.key()) && file.ancestors().any(|path| unreadable.contains(path)) {
                let compiled = Err(Rejection { reason: Reason::Invalid, problems: Vec::new() });
                candidates.push(Candidate { origin: origin.clone(), compiled });
                homes.push((file, origin));
            }
        }

        let (snapshot, rulings) = admit(&candidates, &self.snapshot, Budgets::FILES, &OtherNamespaces::default());
        for ((file, policy), ruling) in found.iter().zip(rulings) {
            problems.extend(ruling.rejection.iter().flat_map(|r| &r.problems).map(|p| locate(file, policy, p)));
        }
        (self.snapshot, self.homes) = (snapshot, homes);
        problems.extend(others);
        problems.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        problems
    }
}

/// Hidden entries are passed over: editors keep copies there, and so does a mounted ConfigMap.
pub(crate) fn list(path: &Path, is_wanted: fn(&Path) -> bool) -> impl Iterator<Item = Result<PathBuf, FileProblem>> {
    let walk = WalkDir::new(path).follow_links(true).sort_by_file_name().into_iter();
    let visible = walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path()));
    visible.filter_map(move |entry| match entry {
        Ok(entry) if entry.depth() == 0 => (!entry.file_type().is_dir()).then(|| Ok(entry.into_path())),
        Ok(entry) => (entry.file_type().is_file() && is_wanted(entry.path())).then(|| Ok(entry.into_path())),
        // Emacs locks a file with a hidden link to nowhere.
        Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => None,
        Err(error) => Some(Err(FileProblem {
            file: error.path().unwrap_or(path).into(),
            line: None,
            message: error.io_error().map_or_else(|| error.to_string(), ToString::to_string),
        })),
    })
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// The endings that `kubectl apply -f` reads.
fn is_yaml(path: &Path) -> bool {
    path.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end.eq_ignore_ascii_case(known)))
}

fn locate(file: &Path, policy: &Found, problem: &Problem) -> FileProblem {
    let message = format!("{}: {problem}", policy.origin.full_name());
    FileProblem { file: file.into(), line: Some(policy.tree.line_of(&problem.field)), message }
}
