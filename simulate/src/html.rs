//! The report as one page that needs nothing else.

use maud::{Markup, html};
use weir_engine::time::Micros;
use weir_page::{Line, Tone, band, count, document, moment, percent, plot, tile};

use crate::{BreakerOutcome, Outcome, RuleOutcome, Timeline};

/// Of each kind, those that refuse most. The JSON output has them all.
const MAX_SECTIONS: usize = 100;
const TRANSITIONS_SHOWN: usize = 12;

pub fn page(outcome: &Outcome) -> String {
    let (span, trips) = (outcome.span, outcome.breakers.iter().map(|breaker| breaker.trips).sum::<u64>());
    let tone = |count| if count > 0 { Tone::Bad } else { Tone::Good };
    let (matched, idle): (Vec<_>, Vec<_>) = outcome.rules.iter().partition(|rule| rule.matched > 0);
    let left_out = [matched.len(), outcome.breakers.len()].map(|all| all.saturating_sub(MAX_SECTIONS));
    let body = html! {
        header { h1 { "Weir simulation" } p { (moment(span.0)) " to " (moment(span.1)) " UTC" } }
        div.row {
            (tile("Requests", &count(outcome.requests), Tone::Plain))
            (tile("Refused", &count(outcome.refused), tone(outcome.refused)))
            (tile("Share refused", &percent(outcome.refused, outcome.requests), tone(outcome.refused)))
            (tile("Breaker trips", &count(trips), tone(trips)))
            (tile("Lines not read", &count(outcome.lines - outcome.requests), Tone::Plain))
        }
        @if !outcome.notes.is_empty() || !outcome.unreadable.is_empty() {
            section {
                h2.doubtful { "Before you rely on this" }
                ul {
                    @for note in &outcome.notes { li { (note) } }
                    @for skipped in &outcome.unreadable { li { (skipped) } }
                }
            }
        }
        section { h2 { "All requests" } (rates(&outcome.timeline, ["allowed", "refused"], span)) }
        @for one in matched.iter().take(MAX_SECTIONS) { (rule(one, span)) }
        @for one in outcome.breakers.iter().take(MAX_SECTIONS) { (breaker(one, span)) }
        section {
            h2 { "Targets" }
            table {
                tr { th { "Target" } th { "Hosts" } th.n { "Requests" } }
                @for it in &outcome.targets { tr { td { (it.target) } td { (it.hosts) } td.n { (count(it.requests)) } } }
            }
            @if !idle.is_empty() {
                p { "No request matched:" @for it in idle { " " code { (it.policy) "/" (it.rule) } } }
            }
            @if left_out != [0; 2] {
                p { (left_out[0]) " more rules and " (left_out[1]) " more breakers are in the output of -o json." }
            }
        }
    };
    document("Weir simulation", &body)
}

fn rates(timeline: &Timeline, names: [&'static str; 2], span: (Micros, Micros)) -> Markup {
    let lines = names.into_iter().zip([Tone::Good, Tone::Bad]).zip(timeline.rates(span.1 - span.0));
    plot(&lines.map(|((name, tone), values)| Line { name, tone, values }).collect::<Vec<_>>(), "/s", span)
}

fn rule(rule: &RuleOutcome, span: (Micros, Micros)) -> Markup {
    html! {
        section {
            h2 { (rule.policy) " · " (rule.rule) }
            p {
                "Refuses " strong.bad[rule.refused > 0] { (count(rule.refused)) } " of " (count(rule.matched))
                " requests (" (percent(rule.refused, rule.matched)) ")."
            }
            (rates(&rule.timeline, ["within its limits", "refused"], span))
            table {
                tr { th { "Limit" } th.n { "Keys" } th.n { "Peak" } th { "To refuse nobody" } th { "For 99% of keys" } }
                @for it in &rule.limits {
                    tr {
                        td { code { (it.limit) } } td.n { (count(it.keys)) } td.n { (count(it.peak)) }
                        td { code { (it.suggested) } }
                        td { @if let Some(less) = &it.suggested_for_most { code { (less) } } @else { "The same" } }
                    }
                }
            }
            @if !rule.refused_keys.is_empty() {
                table {
                    tr { th { "Most refused keys" } th.n { "Refused" } }
                    @for it in &rule.refused_keys { tr { td { code { (it.key) } } td.n { (count(it.refused)) } } }
                }
            }
        }
    }
}

fn breaker(breaker: &BreakerOutcome, span: (Micros, Micros)) -> Markup {
    let changes = breaker.transitions.iter().map(|it| (it.at, Tone::of(it.to), format!("{:?}", it.to)));
    let changes: Vec<_> = [(span.0, Tone::Good, "Closed".into())].into_iter().chain(changes).collect();
    html! {
        section {
            h2 { (breaker.policy) " · breaker" }
            p {
                "Trips: " strong.bad[breaker.trips > 0] { (count(breaker.trips)) } ". It refuses "
                (count(breaker.refused)) " of " (count(breaker.calls)) " calls. The worst window in the log has "
                (breaker.peak_error_percent) "% errors, and the p99 is " (breaker.p99_micros) "."
            }
            p { "Suggested: " code { (breaker.suggested) } }
            (rates(&breaker.timeline, ["other calls in the log", "errors in the log"], span))
            (band(&changes, span))
            table {
                @for it in breaker.transitions.iter().take(TRANSITIONS_SHOWN) {
                    tr {
                        td { (moment(it.at)) }
                        td class=(Tone::of(it.to).class()) { (format!("{:?}", it.to)) }
                        td { (format!("{:?}", it.cause)) }
                    }
                }
            }
        }
    }
}
