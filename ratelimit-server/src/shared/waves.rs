//! Takes one check through Redis.
//!
//! On one server that is one atomic step. On a Cluster its counters may lie in several slots, and a part that was spent
//! is undone if another refuses. Until then it holds room that others could use. So the first wave, which goes to every
//! slot at once, takes only from limits that have plenty left. The scarcest of the rest goes second, alone, and the
//! others third. A caller who is over its own limit thus keeps nobody out of a shared one.

use std::time::Instant;

use foldhash::HashMap;
use futures::future::join_all;
use smallvec::SmallVec;
use tokio::sync::oneshot;
use tokio::time::timeout_at;
use weir_engine::digest::CounterId;
use weir_engine::limit::Limit;
use weir_engine::step::{Action, Charge, Spending};

use super::node::{Job, Redirect};
use super::part::Part;
use super::refusals::Sighting;
use super::{SharedStore, Terms, keys};

/// A slot that has moved on, and is moving again.
const MAX_REDIRECTS: usize = 3;

pub(super) type Answer = oneshot::Receiver<(Part, Option<Redirect>)>;
pub(super) type Indices = SmallVec<usize, 4>;

/// What Redis did not decide of a check, and what it showed of the counters.
#[derive(Default)]
pub(super) struct Findings {
    pub lost: Indices,
    /// Those of the lost that may have run, or may yet, and the answer that would tell.
    pub doubtful: Vec<(Indices, Option<Answer>)>,
    pub sightings: HashMap<CounterId, Sighting>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wave {
    Plentiful,
    Scarcest,
    Rest,
}

enum Miss {
    /// It did not run, and can only with a call for each counter.
    Split,
    Unsent,
    Doubtful(Option<Answer>),
}

impl SharedStore {
    /// `charges` are gathered.
    pub(super) async fn run_waves(&self, charges: &mut [Charge], terms: &Terms) -> Findings {
        let mut todo: Indices = (0..charges.len()).filter(|&index| charges[index].touches_counter()).collect();
        let group = |charge: &Charge| if self.common.is_sharded() { keys::group(charge.counter) } else { 0 };
        todo.sort_by_key(|&index| group(&charges[index]));
        let (mut findings, mut wave, mut singly) = (Findings::default(), Wave::Plentiful, false);
        let over_budget = self.common.usage.find_exhausted(charges);
        while !todo.is_empty() {
            let is_together =
                |a: &Charge, b: &Charge| if singly { a.counter == b.counter } else { group(a) == group(b) };
            let all = std::mem::take(&mut todo);
            let mut parts: SmallVec<_, 4> = all.chunk_by(|&a, &b| is_together(&charges[a], &charges[b])).collect();
            let keeps_reserve = wave == Wave::Plentiful && parts.len() > 1;
            if wave == Wave::Scarcest {
                parts.sort_by_key(|part| part.iter().map(|&index| scarcity(&charges[index])).min());
                todo.extend(parts.drain(1..).flatten().copied());
            }
            let asked_at = Instant::now();
            let ask = |indices: &&[usize]| {
                let part = Part {
                    keeps_reserve,
                    over_budget: over_budget.clone(),
                    ..Part::new(charges, indices, terms.patience, terms.lease_tag)
                };
                self.ask(part, singly, terms)
            };
            let answers: SmallVec<_, 1> = match parts.as_slice() {
                [only] => [ask(only).await].into(),
                several => join_all(several.iter().map(ask)).await.into(),
            };

            let mut split = Indices::new();
            for (indices, answer) in parts.into_iter().zip(answers) {
                match answer {
                    Ok(part) => todo.extend(findings.record(charges, indices, part, asked_at)),
                    Err(Miss::Split) if !singly => split.extend_from_slice_copy(indices),
                    Err(miss) => {
                        findings.lost.extend_from_slice_copy(indices);
                        if let Miss::Doubtful(answer) = miss {
                            findings.doubtful.push((indices.into(), answer));
                        }
                    }
                }
            }
            let spending = Spending::of(charges);
            todo.retain(|&index| spending.allows(&charges[index]));
            wave = match wave {
                _ if !split.is_empty() => Wave::Plentiful,
                Wave::Plentiful => Wave::Scarcest,
                Wave::Scarcest => Wave::Rest,
                Wave::Rest => break,
            };
            singly |= !split.is_empty();
            todo.extend(split);
            todo.sort_unstable_by_key(|&index| (group(&charges[index]), index));
        }
        findings.lost.extend(todo);
        findings
    }

    async fn ask(&self, mut part: Part, alone: bool, terms: &Terms) -> Result<Part, Miss> {
        let group = keys::group(part.charges[0].counter);
        let (mut node, mut asking) = (self.routes.owner(group).ok_or(Miss::Unsent)?, false);
        for _ in 0..=MAX_REDIRECTS {
            let (done, mut answer) = oneshot::channel();
            let send_by = terms.started + terms.budget * 3 / 4;
            node.submit(Job { part, alone, asking, send_by, done }, terms.started, terms.budget);
            let Ok(answered) = timeout_at((terms.started + terms.budget).into(), &mut answer).await else {
                return Err(Miss::Doubtful(Some(answer)));
            };
            let (returned, redirect) = answered.map_err(|_| Miss::Doubtful(None))?;
            (node, asking) = match redirect {
                None => return Ok(returned),
                Some(Redirect::Moved(address)) => (self.routes.moved(group, &address), false),
                Some(Redirect::Ask(address)) if alone => (self.routes.node(&address), true),
                Some(Redirect::Ask(_) | Redirect::Split) => return Err(Miss::Split),
                Some(Redirect::Unsent) => break,
            };
            part = returned;
        }
        Err(Miss::Unsent)
    }
}

/// Least for the charge that is likeliest to refuse. Queues go last, since a turn cannot always be given back.
fn scarcity(charge: &Charge) -> (bool, bool, u64) {
    let is_queue = matches!(charge.limit, Limit::LeakyBucket { .. });
    (charge.shadow, is_queue, u64::from(charge.outcome.standing.remaining) / charge.units.max(1))
}

impl Findings {
    /// Copies a part's outcomes into its check. Returns the charges that have room, but are not spent yet.
    fn record(&mut self, charges: &mut [Charge], indices: &[usize], part: Part, asked_at: Instant) -> Indices {
        let mut unspent = Indices::new();
        for (&index, ran) in indices.iter().zip(&part.charges) {
            charges[index].outcome = ran.outcome;
            match ran.action {
                Action::Skip => self.lost.push(index),
                Action::Take if ran.units > 0 && ran.outcome.spent_until.is_none() => unspent.push(index),
                _ => {}
            }
        }
        let sighting = |(id, counter)| (id, Sighting { counter, store_time: part.now, asked_at });
        self.sightings.extend(part.tested.into_iter().map(sighting));
        unspent
    }
}
