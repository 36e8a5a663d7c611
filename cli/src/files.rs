//! Policies from files: checking them once, and following them as they change.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::{Stream, stream};
use prometheus_client::metrics::gauge::Gauge;
use weir_engine::degrade::Role;
use weir_engine::snapshot::Snapshot;
use weir_mesh::istio::Inventory;
use weir_policy::files::{FileProblem, PolicyFiles};

use crate::output::counted;

/// Polling sees what file events miss: swapped links, and network and container mounts.
const POLL: Duration = Duration::from_millis(100);

/// The policies, if there is no problem with any. Problems go to `out`.
pub fn load_clean(path: &Path, out: &mut impl Write) -> Result<Snapshot> {
    let mut files = PolicyFiles::new(path);
    refuse(&files.load(), path, out)?;
    Ok(files.snapshot().clone())
}

/// The same, with the other objects that stand beside them.
pub fn load_with_targets(path: &Path, out: &mut impl Write) -> Result<(Snapshot, Inventory)> {
    let (mut files, mut inventory) = (PolicyFiles::new(path), Inventory::default());
    refuse(
        &files.load_with_others(|object| inventory.insert_written(object).map_err(|error| error.to_string())),
        path,
        out,
    )?;
    Ok((files.snapshot().clone(), inventory))
}

pub fn refuse(problems: &[FileProblem], path: &Path, out: &mut impl Write) -> Result<()> {
    problems.iter().try_for_each(|problem| writeln!(out, "{problem}"))?;
    ensure!(problems.is_empty(), "{} in {}", counted(problems.len(), "problem", "problems"), path.display());
    Ok(())
}

pub fn validate(path: &Path) -> Result<()> {
    let mut out = std::io::stdout().lock();
    let policies = load_clean(path, &mut out)?.policies;
    // Signals and `protect` compile to rules too, and one that was written may compile to two.
    let written = policies.iter().map(|policy| {
        let rules = policy.rules.iter().filter(|rule| !rule.is_meter() && rule.degrade != Some(Role::Protect));
        rules.map(|rule| &rule.name).collect::<HashSet<_>>().len()
    });
    let rules = counted(written.sum(), "rule", "rules");
    Ok(writeln!(out, "{}: {}, {rules}, no problems", path.display(), counted(policies.len(), "policy", "policies"))?)
}

/// The snapshot now, and again after each change. A bad policy holds up no other, and counts in `problems`.
pub fn follow(path: &Path, problems: Gauge) -> Result<impl Stream<Item = Snapshot> + use<>> {
    let load = move |files: &mut PolicyFiles, contents| {
        let found = files.load_from(contents);
        for problem in &found {
            tracing::error!("{problem}");
        }
        problems.set(found.len().try_into().unwrap_or(i64::MAX));
        found.is_empty()
    };
    let mut files = PolicyFiles::new(path);
    let (mut loaded, contents) = (files.fingerprint(), files.read());
    if !load(&mut files, contents) && files.snapshot().policies.is_empty() {
        bail!("no policy in {} can be served", path.display());
    }
    let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
    sender.try_send(files.snapshot().clone())?;
    std::thread::spawn(move || {
        weir_server::give_way();
        let mut last_seen = files.fingerprint();
        loop {
            std::thread::sleep(POLL);
            let seen = files.fingerprint();
            // Only what has stood still is read, so that a file caught half-written drops no policy.
            if seen != loaded && seen == last_seen {
                let contents = files.read();
                // A change from here on waits for the next round. Parsing may take longer than the time between edits.
                if files.fingerprint() == seen {
                    load(&mut files, contents);
                    loaded = last_seen;
                    if sender.blocking_send(files.snapshot().clone()).is_err() {
                        return;
                    }
                }
            }
            last_seen = seen;
        }
    });
    Ok(stream::poll_fn(move |context| receiver.poll_recv(context)))
}
