//! The console's HTML.
#![expect(clippy::cast_precision_loss, reason = "these numbers are for the eye")]

use std::cmp::Reverse;

use foldhash::HashMap;
use maud::{Markup, html};
use weir_engine::breaker::Switch;
use weir_engine::breaker::record::State;
use weir_engine::serving::{Store, TopKey};
use weir_engine::snapshot::Mode;
use weir_engine::time::Micros;
use weir_page::{Line, Tone, band, count, document, moment, number, plot, tile};

use super::history::{Counts, History, Second};
use crate::limiter::{Limiter, Loaded};

/// Of each table. Those that need a look come first.
const ROWS: usize = 30;
const KEY_ROWS: usize = 10;

pub(super) fn page(replica: &str, live: &Markup) -> String {
    let body = html! {
        header {
            h1 { "Weir" }
            p { "Replica " (replica) ". Rates and keys are its own share of the traffic. Times are UTC." }
        }
        p #lost .bad { "The server does not answer. This is what it last said." }
        main { (live) }
        script src="refresh.js" {}
    };
    document("Weir console", &body)
}

pub(super) fn live(limiter: &Limiter, history: &History) -> Markup {
    let Some(loaded) = limiter.loaded() else { return html! { section { "No policies have been loaded yet." } } };
    let [allowed, refused, _] = history.seconds.back().map_or_default(|last| last.checks);
    let (store, keys) = (limiter.store(), limiter.top.keys(limiter.clock.now()));
    let (name, tone) = match store {
        Store::Memory => ("Memory", Tone::Good),
        Store::Redis => ("Redis", Tone::Good),
        Store::RedisFailing(_) => ("Redis is failing", Tone::Bad),
    };
    let health = |it: &Second| if it.is_store_failing { (Tone::Bad, "Failing") } else { (Tone::Good, "Healthy") };
    html! {
        div.row {
            (tile("Allowed a second", &count(allowed), Tone::Good))
            (tile("Refused a second", &count(refused), if refused > 0 { Tone::Bad } else { Tone::Plain }))
            (tile("Policies", &count(loaded.snapshot.policies.len() as u64), Tone::Plain))
            (tile("Store", name, tone))
        }
        (switches(&loaded))
        section { h2 { "Checks" } (rates(history, |second| second.checks)) }
        (rules(&loaded, history))
        div.row { (breakers(&loaded, history)) (levels(&loaded, history)) }
        div.row { (top("Busiest keys", &keys)) (top("Most refused keys", &TopKey::most_refused(&keys))) }
        @if store != Store::Memory {
            section {
                h2 { "Redis" }
                @if let Store::RedisFailing(cause) = &store { p.bad { (cause) } }
                (timeline(history, health))
            }
        }
    }
}

fn rates(history: &History, of: impl Fn(&Second) -> Counts) -> Markup {
    let named = [("allowed", Tone::Good), ("refused", Tone::Bad), ("would be refused", Tone::Doubtful)];
    let lines = named.into_iter().enumerate().map(|(index, (name, tone))| Line {
        name,
        tone,
        values: history.seconds.iter().map(|second| of(second)[index] as f64).collect(),
    });
    plot(&lines.collect::<Vec<_>>(), "/s", history.span())
}

fn timeline<N: ToString>(history: &History, of: impl Fn(&Second) -> (Tone, N)) -> Markup {
    let states = history.seconds.iter().map(|second| (second.at, of(second)));
    let mut changes: Vec<_> = states.map(|(at, (tone, name))| (at, tone, name.to_string())).collect();
    changes.dedup_by(|later, earlier| later.2 == earlier.2);
    band(&changes, history.span())
}

fn switches(loaded: &Loaded) -> Markup {
    let all = loaded.snapshot.switches.iter().flat_map(|(policy, all)| all.iter().map(move |it| (policy, it)));
    html! {
        @if all.clone().next().is_some() {
            section {
                h2.doubtful { "Switches that are on" }
                table { @for (policy, switch) in all.take(ROWS) {
                    tr { td { (policy) } td { (switch.effect) } td.n { "until " (moment(switch.until)) } }
                } }
            }
        }
    }
}

fn rules(loaded: &Loaded, history: &History) -> Markup {
    let mut totals = HashMap::<u64, (u64, u64)>::default();
    for (&id, [allowed, refused, shadow]) in history.seconds.iter().flat_map(|second| &second.rules) {
        let total = totals.entry(id).or_default();
        *total = (total.0 + refused + shadow, total.1 + allowed);
    }
    let mut busy: Vec<_> = loaded.book.rules().iter().filter_map(|it| Some((totals.remove(&it.id)?, it))).collect();
    busy.sort_by_key(|&(total, _)| Reverse(total));
    html! {
        section {
            h2 { "Rules with traffic" }
            table {
                tr { th { "Policy" } th { "Rule" } th.n { "Allowed/s" } th.n { "Refused/s" } th.wide {} }
                @for (_, active) in busy.iter().take(ROWS) {
                    @let counts = |second: &Second| second.rules.get(&active.id).copied().unwrap_or_default();
                    @let [allowed, refused, shadow] = history.seconds.back().map_or_default(counts);
                    tr {
                        td { (active.policy.origin.full_name()) }
                        td { (active.rule.name) @if active.rule.mode == Mode::Shadow { " " small { "in shadow" } } }
                        td.n { (count(allowed)) }
                        td.n.bad[refused > 0].doubtful[shadow > 0] { (count(refused + shadow)) }
                        td.wide { (rates(history, counts)) }
                    }
                }
            }
            (rest(busy.len()))
        }
    }
}

fn rest(rows: usize) -> Markup {
    html! { small { @if rows == 0 { "None." } @else if rows > ROWS { "And " (rows - ROWS) " more." } } }
}

fn breakers(loaded: &Loaded, history: &History) -> Markup {
    let origins = loaded.snapshot.policies.iter().map(|policy| &policy.origin);
    let mut all: Vec<_> = origins.filter_map(|origin| Some((origin, loaded.breakers.view(origin.id())?))).collect();
    all.sort_by_key(|(_, view)| Reverse((view.in_effect(), view.transitions.last().map_or(Micros::ZERO, |it| it.at))));
    html! {
        section {
            h2 { "Breakers" }
            table { @for (origin, view) in all.iter().take(ROWS) {
                @let id = origin.id();
                tr {
                    td { (origin.full_name()) }
                    td {
                        span class=(Tone::of(view.in_effect()).class()) { (view.name()) }
                        @if let (Switch::Auto, Some(last)) = (view.switch, view.transitions.last()) {
                            br; small { (format!("{:?}", last.cause)) }
                        }
                    }
                    td.wide { (timeline(history, |second| {
                        let state = second.breakers.get(&id).copied().unwrap_or(State::Closed);
                        (Tone::of(state), format!("{state:?}"))
                    })) }
                }
            } }
            (rest(all.len()))
        }
    }
}

fn levels(loaded: &Loaded, history: &History) -> Markup {
    let origins = loaded.snapshot.policies.iter().map(|policy| &policy.origin);
    let mut all: Vec<_> = origins.filter_map(|origin| Some((origin, loaded.levels.view(origin.id())?))).collect();
    all.sort_by_key(|(_, view)| Reverse(view.level));
    let tone = |level| [Tone::Good, Tone::Doubtful].get(usize::from(level)).copied().unwrap_or(Tone::Bad);
    html! {
        section {
            h2 { "Degrade levels" }
            table { @for (origin, view) in all.iter().take(ROWS) {
                @let id = origin.id();
                tr {
                    td { (origin.full_name()) }
                    td { span class=(tone(view.level).class()) { "Level " (view.level) } br; small { (view.cause) } }
                    td.wide { (timeline(history, |second| {
                        let level = second.levels.get(&id).copied().unwrap_or_default();
                        (tone(level), format!("Level {level}"))
                    })) }
                }
            } }
            (rest(all.len()))
        }
    }
}

fn top(title: &str, keys: &[TopKey]) -> Markup {
    html! {
        section {
            h2 { (title) }
            table {
                tr { th { "Key" } th { "Rule" } th.n { "Requests/s" } th.n { "Refused/s" } }
                @for row in keys.iter().take(KEY_ROWS) {
                    tr {
                        td { code { (row.key) } br; small { (row.id) } }
                        td { (row.rule) br; small { (row.namespace) "/" (row.policy) } }
                        td.n { (number(row.requests)) }
                        td.n.bad[row.refused > 0.0] { (number(row.refused)) }
                    }
                }
            }
        }
    }
}
