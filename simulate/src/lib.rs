//! Replays access logs through the engine, on the logs' own clock.
//!
//! [`log`] reads lines, `visit` keeps what the policies need of each, `order` sorts them by when they began, and
//! `replay` decides them. The [`Outcome`] is shown as text or by [`html`].
#![expect(clippy::cast_precision_loss, reason = "rates and shares are for the eye")]

pub mod html;
mod log;
mod order;
mod outcome;
mod replay;
mod visit;

use std::io::{self, BufRead};

use weir_engine::rulebook::{RuleRegexError, Rulebook};
use weir_engine::snapshot::Snapshot;

pub use self::outcome::*;
pub use self::visit::{Settings, TargetHosts};
use self::{order::Order, replay::Replay, visit::Reader, visit::Visit};

const BATCHES_WAITING: usize = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0}: {1}")]
    Read(String, io::Error),
    #[error(transparent)]
    Regex(#[from] RuleRegexError),
    #[error("no policy has the target {0}")]
    NoSuchTarget(String),
}

/// Each log has a name, and is in the order in which a proxy wrote it. They may cover the same time.
pub fn run(snapshot: &Snapshot, settings: &Settings, logs: Vec<(String, Box<dyn BufRead>)>) -> Result<Outcome, Error> {
    let (snapshot, mut notes) = replay::replayable(snapshot);
    let book = Rulebook::new(&snapshot, &weir_engine::digest::Secret([0; 16]), None)?;
    let mut reader = Reader::new(&snapshot, settings)?;
    let (mut order, mut replay) = (Order::new(logs), Replay::new(&book));
    // Reading takes about as long as deciding does, so each has a thread.
    std::thread::scope(|threads| {
        let (keys, (sender, batches)) = (reader.keys(), std::sync::mpsc::sync_channel::<Vec<Visit>>(BATCHES_WAITING));
        let replay = &mut replay;
        threads.spawn(move || batches.iter().flatten().for_each(|visit| replay.take(&visit, &keys)));
        while let Some(visits) = order.next_batch(&mut reader)? {
            _ = sender.send(visits.collect());
        }
        Ok::<_, Error>(())
    })?;
    notes.extend(reader.notes());
    let mut outcome = replay.finish(notes);
    (outcome.lines, outcome.unreadable, outcome.targets) = (order.lines, order.unreadable, reader.into_targets());
    Ok(outcome)
}
