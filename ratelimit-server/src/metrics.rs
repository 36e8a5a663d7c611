//! The server's metrics. Labels come from policies and never from requests, so traffic cannot add a series.

use std::collections::HashSet;

use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use weir_engine::check::Note;
use weir_engine::rulebook::ActiveRule;
use weir_engine::step::Charge;

pub(crate) type Labelled = Family<[(&'static str, &'static str); 1], Counter>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct RuleLabels {
    namespace: String,
    policy: String,
    rule: String,
    result: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RuleResult {
    Allowed,
    Refused,
    ShadowRefused,
}

/// In the order of [`RuleResult`].
const RULE_RESULTS: [&str; 3] = ["allowed", "refused", "shadow_refused"];

/// One rule's series, in the order of [`RULE_RESULTS`].
pub(crate) struct RuleTally([(RuleLabels, Counter); 3]);

impl RuleTally {
    pub fn counts(&self) -> [u64; 3] {
        self.0.each_ref().map(|(_, counter)| counter.get())
    }

    /// A rule with fallbacks refuses a request by serving one.
    pub fn count_fallback(&self, is_shadow: bool) {
        self.0[if is_shadow { RuleResult::ShadowRefused } else { RuleResult::Refused } as usize].1.inc();
    }
}

pub(crate) struct Metrics {
    pub allowed: Counter,
    pub refused: Counter,
    pub invalid: Counter,
    pub unavailable: Counter,
    pub reports: Counter,
    pub kept: Counter,
    pub shed: Counter,
    pub duration: Histogram,
    pub store_full: Counter,
    pub too_large: Counter,
    pub refused_connections: Counter,
    pub memory_limit: Gauge,
    pub held: Gauge,
    pub connections: Gauge,
    pub backlogged: Gauge,
    pub keys: Gauge,
    pub policies: Gauge,
    pub reloads: Counter,
    unclaimed: Counter,
    unreadable_cost: Counter,
    stale_proxy: Counter,
    work_limit: Counter,
    rules: Family<RuleLabels, Counter>,
}

pub(crate) fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let checks = add(registry, "checks", "Checks, by their answer", Labelled::default());
        let check = |result| checks.get_or_create_owned(&[("result", result)]);
        let errors = add(registry, "evaluation_errors", "Checks that were not counted exactly", Labelled::default());
        let error = |cause| errors.get_or_create_owned(&[("cause", cause)]);
        let buckets = Histogram::new(exponential_buckets(1e-6, 4.0, 9));
        Self {
            allowed: check("allowed"),
            refused: check("refused"),
            invalid: check("invalid"),
            unavailable: check("unavailable"),
            store_full: error("store_full"),
            unreadable_cost: error("unreadable_cost"),
            stale_proxy: error("stale_proxy"),
            work_limit: error("work_limit"),
            too_large: error("too_large"),
            refused_connections: add(
                registry,
                "refused_connections",
                "Connections closed because their address exceeded its memory budget",
                Counter::default(),
            ),
            memory_limit: add(
                registry,
                "memory_limit_bytes",
                "The limit that the memory budgets are derived from",
                Gauge::default(),
            ),
            duration: add(registry, "check_duration_seconds", "Time to decide, without a leaky bucket's wait", buckets),
            reports: add(registry, "reports", "Reports of a request's end", Counter::default()),
            kept: add(registry, "kept_replies", "Replies taken for stale fallbacks", Counter::default()),
            shed: add(registry, "shed_connections", "Connections closed for being too far behind", Counter::default()),
            unclaimed: add(
                registry,
                "unclaimed",
                "Domains or targets in checks that no policy has",
                Counter::default(),
            ),
            connections: add(registry, "connections", "Connections to the gRPC port", Gauge::default()),
            backlogged: add(registry, "backlogged_connections", "Those with calls still unread", Gauge::default()),
            held: add(registry, "held_checks", "Checks that are waiting in a leaky bucket", Gauge::default()),
            keys: add(registry, "keys", "Keys in memory, as counted against --max-keys", Gauge::default()),
            policies: add(registry, "policies", "Policies in force", Gauge::default()),
            reloads: add(registry, "reloads", "Times that policies were loaded", Counter::default()),
            rules: add(registry, "rule_decisions", "What each rule decided", Family::default()),
        }
    }

    /// The series for these rules. A rule that stays keeps its counts, and one that has gone loses its series.
    pub fn tallies(&self, rules: &[ActiveRule], previous: &[RuleTally]) -> Vec<RuleTally> {
        let tally = |active: &ActiveRule| {
            let origin = &active.policy.origin;
            RuleTally(RULE_RESULTS.map(|result| {
                let (namespace, policy) = (origin.namespace.clone(), origin.name.clone());
                let labels = RuleLabels { namespace, policy, rule: active.rule.name.clone(), result };
                let counter = self.rules.get_or_create_owned(&labels);
                (labels, counter)
            }))
        };
        let tallies: Vec<_> = rules.iter().map(tally).collect();
        let kept: HashSet<_> = tallies.iter().flat_map(|tally| &tally.0).map(|(labels, _)| labels).collect();
        for (labels, _) in previous.iter().flat_map(|tally| &tally.0).filter(|(labels, _)| !kept.contains(labels)) {
            self.rules.remove(labels);
        }
        tallies
    }

    /// `charges` are in order of descriptor and rule. A rule that had room for a refused request counts nothing.
    pub fn count(
        &self,
        admitted: bool,
        charges: &[Charge],
        notes: &[Note],
        breakers: &[(usize, RuleResult)],
        tallies: &[RuleTally],
    ) {
        (if admitted { &self.allowed } else { &self.refused }).inc();
        for same in charges.chunk_by(|a, b| (a.descriptor, a.rule) == (b.descriptor, b.rule)) {
            let [(_, allowed), (_, refused), (_, shadow_refused)] = &tallies[same[0].rule].0;
            if same.iter().any(Charge::refuses) {
                (if same[0].shadow { shadow_refused } else { refused }).inc();
            } else if admitted {
                allowed.inc();
            }
        }
        for &(rule, decided) in breakers.iter().filter(|(_, decided)| admitted || *decided != RuleResult::Allowed) {
            tallies[rule].0[decided as usize].1.inc();
        }
        for note in notes {
            match *note {
                Note::Unclaimed => self.unclaimed.inc(),
                Note::UnreadableCost { .. } => self.unreadable_cost.inc(),
                Note::WorkLimitExceeded => self.work_limit.inc(),
                Note::StaleProxy => self.stale_proxy.inc(),
                Note::Unlimited { rule, .. } => tallies[rule].0[0].1.inc_by(admitted.into()),
            };
        }
    }
}
