//! Turns one call into the charges that a store must run.

pub(crate) mod overrides;
mod relieved;

use std::num::{NonZeroU16, NonZeroU32};

use smallvec::SmallVec;

use self::overrides::Override;
pub use self::overrides::Reset;
pub use self::relieved::Relieved;
use crate::degrade::Role;
use crate::digest::{CounterId, Digest};
use crate::key::{self, Key, Parts};
use crate::limit::Limit;
use crate::matcher;
use crate::rate::{Period, Rate};
use crate::request::{MAX_READINGS, Pair, Readings, Request};
use crate::rulebook::{ActiveRule, Domain, Rulebook, limit_digest};
use crate::snapshot::{Cost, FailureMode, Mode, OnMissingKey, Source};
use crate::step::{Action, Charge, Fault, Outcome};
use crate::wire::{self, entry};
use crate::work::{self, WorkLimit, WorkMeter};

/// The limit of a charge that is denied without a counter.
const NO_COUNTER: Limit = Limit::FixedWindow { rate: Rate { count: NonZeroU32::MIN, period: Period::MONTH } };

/// One descriptor of a call.
#[derive(Clone, Copy)]
pub struct Descriptor<'a> {
    pub entries: &'a [Pair<'a>],
    /// Zero looks without spending.
    pub hits: u64,
    pub refund: bool,
    /// A fixed window that the proxy asks for, in place of any rule.
    pub own_limit: Option<(u32, Period)>,
}

impl<'a> Descriptor<'a> {
    /// An ordinary descriptor: one hit.
    pub fn of(entries: &'a [Pair<'a>]) -> Self {
        Self { entries, hits: 1, refund: false, own_limit: None }
    }
}

/// Something seen while matching that charges no counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// No policy has this domain or target.
    Unclaimed,
    Unlimited {
        rule: usize,
        descriptor: usize,
    },
    UnreadableCost {
        rule: usize,
    },
    /// The proxy's config is older than a rule, and does not give what the rule needs.
    StaleProxy,
    WorkLimitExceeded,
}

/// A key that a call is counted under, and the counters that it has.
pub struct Named {
    pub rule: usize,
    pub descriptor: usize,
    pub key: Key,
    pub counters: SmallVec<CounterId, 2>,
}

/// The charges of one call, gathered a descriptor at a time.
pub struct Check<'a> {
    book: &'a Rulebook,
    domain: &'a [u8],
    descriptors: usize,
    pub charges: SmallVec<Charge, 4>,
    pub notes: Vec<Note>,
    /// The rulebook's doors that the call came through.
    pub doors: SmallVec<usize, 2>,
    /// The rules with a breaker that the call must pass.
    pub breakers: SmallVec<usize, 2>,
    /// Set if it may be degraded.
    pub relieved: Option<Box<Relieved>>,
    /// Of its keys that a switch resets. They go before its charges.
    pub resets: Vec<Reset>,
    /// Only after [`Self::naming_keys`].
    pub named: Option<Vec<Named>>,
    /// The ids of the rules that those matched so far replace.
    replaced: Vec<u64>,
    meter: WorkMeter,
    /// The rule at which the work limit was exceeded. If that rule is enforced, the check's only charge denies it.
    pub work_limit_exceeded_at: Option<usize>,
}

/// The rules with fallbacks that a request has matched so far.
#[derive(Default)]
struct FallbackRules {
    indices: SmallVec<usize, 2>,
    is_protected: bool,
}

impl<'a> Check<'a> {
    pub fn new(book: &'a Rulebook, domain: &'a [u8]) -> Self {
        let (charges, notes, doors, breakers, relieved, resets, named, replaced) = Default::default();
        let meter = WorkMeter::new(WorkLimit::MAX);
        Self {
            book,
            domain,
            descriptors: 0,
            charges,
            notes,
            doors,
            breakers,
            relieved,
            resets,
            named,
            replaced,
            meter,
            work_limit_exceeded_at: None,
        }
    }

    /// Applies to the descriptors that are added from now on.
    pub fn set_work_limit(&mut self, limit: WorkLimit) {
        self.meter = WorkMeter::new(limit);
    }

    pub fn used_work_units(&self) -> usize {
        self.meter.used_units()
    }

    /// Keeps the text of each key, which takes time.
    #[must_use]
    pub fn naming_keys(self) -> Self {
        Self { named: Some(Vec::new()), ..self }
    }

    /// The rules that have a part in it, some perhaps twice.
    pub fn rules(&self) -> impl Iterator<Item = usize> {
        let unlimited = |note: &Note| if let Note::Unlimited { rule, .. } = note { Some(*rule) } else { None };
        let reliefs = self.relieved.iter().flat_map(|it| &it.rules).map(|(rule, _)| *rule);
        let charged = self.charges.iter().map(|charge| charge.rule);
        charged.chain(self.notes.iter().filter_map(unlimited)).chain(self.breakers.iter().copied()).chain(reliefs)
    }

    fn reads_keys_of(&self, active: &ActiveRule) -> bool {
        self.named.is_some() || !active.overrides.is_empty()
    }

    pub fn add(&mut self, descriptor: Descriptor) {
        if self.work_limit_exceeded_at.is_some() {
            return;
        }
        if self.domain == wire::CHECK_DOMAIN.as_bytes() {
            let mut request = Request::new(descriptor.entries);
            request.meter = self.meter;
            self.add_request(&mut request);
            self.meter = request.meter;
        } else if let Some(domain) = self.book.domains.get(self.domain) {
            self.doors.extend((self.descriptors == 0).then_some(domain.door));
            self.add_hand_written(domain, descriptor);
            if self.meter.is_exhausted() {
                self.abort_at(domain.override_rule);
            }
        } else {
            self.notes.push(Note::Unclaimed);
        }
        self.descriptors += 1;
    }

    /// Enforcing rules are evaluated first, so that the work of a shadow rule cannot cause a denial.
    fn add_request<'r>(&mut self, request: &mut Request<'r>)
    where
        'a: 'r,
    {
        let book = self.book;
        let mut targets = SmallVec::<_, 2>::new();
        for name in request.values(entry::TARGET).filter(|name| !name.is_empty()) {
            if let Some(target) = book.target(name) {
                targets.extend(target.representative_rule.map(|rule| (rule, &target.index)));
                self.doors.push(target.door);
            } else {
                self.notes.push(Note::Unclaimed);
            }
        }
        let mut candidates = SmallVec::new();
        let mut fallback_rules = FallbackRules::default();
        'phases: for is_enforcing in [true, false] {
            let is_in_phase = |rule: usize| book.rules()[rule].is_enforcing == is_enforcing;
            for (rule, index) in targets.iter().filter(|(rule, _)| is_in_phase(*rule)) {
                index.propose(request, &mut candidates);
                if request.meter.is_exhausted() {
                    self.abort_at(*rule);
                    break 'phases;
                }
            }
            // A policy may reach a route through two of its targets, and still charges once.
            candidates.sort_unstable();
            candidates.dedup();
            for &rule in candidates.iter().filter(|&&rule| is_in_phase(rule)) {
                self.evaluate_rule(rule, request, &mut fallback_rules);
                if request.meter.is_exhausted() {
                    self.abort_at(rule);
                    break 'phases;
                }
            }
        }
        let is_denied = self.work_limit_exceeded_at.is_some_and(|rule| book.rules()[rule].is_enforcing);
        if !fallback_rules.indices.is_empty() && !fallback_rules.is_protected && !is_denied {
            fallback_rules.indices.sort_unstable();
            self.relieved = Some(Relieved::new(book, &fallback_rules.indices, request).into());
        }
    }

    /// Adds nothing to the check if the request's meter runs out.
    fn evaluate_rule<'r>(&mut self, index: usize, request: &mut Request<'r>, fallback_rules: &mut FallbackRules)
    where
        'a: 'r,
    {
        let book = self.book;
        let active = &book.rules()[index];
        let is_provided = is_provided_for(active, request);
        if matches!(active.rule.degrade, Some(Role::Protect)) {
            fallback_rules.is_protected |= !is_provided || matcher::applies(&active.rule, request, &book.regexes);
            return;
        }
        if !is_provided {
            return self.notes.push(Note::StaleProxy);
        }
        let is_match = !is_charged_later(active, request) && matcher::applies(&active.rule, request, &book.regexes);
        if !is_match || !request.meter.consume_units(work::CHARGE * active.rule.limits.len().max(1)) {
            return;
        }
        if active.rule.breaker.is_some() {
            return self.breakers.push(index);
        }
        if active.rule.degrade.is_some() {
            return fallback_rules.indices.push(index);
        }
        match self.price(index, request) {
            _ if request.meter.is_exhausted() => {}
            Ok((digests, cost)) if self.reads_keys_of(active) => {
                let texts = keys(active, Key::default(), request).unwrap_or_default();
                for key in digests.into_iter().zip(texts).filter(|_| !request.meter.is_exhausted()) {
                    self.charge_named(index, key, Action::Take, cost);
                }
            }
            Ok((keys, cost)) => keys.into_iter().for_each(|key| self.charge(index, key, Action::Take, cost, None)),
            Err(fault) => self.charge(index, book.digest, Action::Refuse(fault), 0, None),
        }
    }

    /// Ends a check that has exceeded its work limit at `rule`. A shadow rule records a denial and changes nothing else.
    #[cold]
    fn abort_at(&mut self, rule: usize) {
        self.work_limit_exceeded_at = Some(rule);
        self.notes.push(Note::WorkLimitExceeded);
        let active = &self.book.rules()[rule];
        if active.rule.is_meter() {
            return;
        }
        if active.rule.mode == Mode::Enforce {
            self.charges.clear();
            self.breakers.clear();
            self.resets.clear();
        }
        self.push(rule, (NO_COUNTER, 0), 0, Action::Refuse(Fault::WorkLimitExceeded), 0);
    }

    /// The keys that a matching rule counts this request under, and what it costs.
    fn price<'r>(&mut self, index: usize, request: &mut Request<'r>) -> Result<(Keys<Digest>, u64), Fault>
    where
        'a: 'r,
    {
        let active = &self.book.rules()[index];
        let keys = keys(active, self.book.digest, request)?;
        let cost = match &active.rule.cost {
            Cost::Fixed(cost) => cost.get().into(),
            Cost::Late { estimate: Some(estimate), .. } => estimate.get().into(),
            Cost::Late { measure, .. } => {
                let length = request.values(entry::CONTENT_LENGTH).next().and_then(|text| str::from_utf8(text).ok());
                measure.estimate(length.and_then(|text| text.parse().ok()).unwrap_or_default())
            }
            Cost::Read(_) if keys.is_empty() => 0,
            Cost::Read(source) => {
                let (readings, meter) = request.readings_with_meter(source);
                if !meter.consume_units(8 * readings.iter().map(<[u8]>::len).sum::<usize>()) {
                    return Err(Fault::WorkLimitExceeded);
                }
                let (cost, readable) = read_cost(readings);
                if !readable {
                    self.notes.push(Note::UnreadableCost { rule: index });
                    if active.policy.failure_mode == FailureMode::Deny {
                        return Err(Fault::UnreadableCost);
                    }
                }
                cost
            }
        };
        Ok((keys, cost))
    }

    fn add_hand_written(&mut self, domain: &Domain, descriptor: Descriptor) {
        let (entries, action) = match descriptor.entries.split_last() {
            Some(((key, _), rest)) if *key == wire::SPENT.as_bytes() => (rest, Action::Settle),
            _ => (descriptor.entries, Action::Take),
        };
        let action = if descriptor.refund { Action::Refund } else { action };

        let value_bytes: usize = entries.iter().map(|(_, value)| value.len()).sum();
        if let Some((count, period)) = descriptor.own_limit {
            self.meter.consume_units(work::CHARGE + value_bytes);
            let key = entries.iter().fold(self.book.digest, |digest, (key, value)| digest.and(key).and(value));
            let Some(count) = NonZeroU32::new(count) else { return self.deny(domain.override_rule, action) };
            let limit = Limit::FixedWindow { rate: Rate { count, period } };
            let id = limit_digest(self.book.digest.and(self.domain), limit.kind(), limit.period()).finish();
            return self.push(domain.override_rule, (limit, id), key.finish(), action, descriptor.hits);
        }

        let book = self.book;
        for &index in domain.tree.find(entries, &mut self.meter) {
            let active = &book.rules()[index];
            let rule = &active.rule;
            if !self.meter.consume_units(work::CHARGE * rule.limits.len().max(1) + value_bytes) {
                return;
            }
            let values = entries.iter().zip(&rule.descriptor).filter(|(_, entry)| !entry.is_shared);
            let key = values.fold(book.digest, |digest, ((_, value), _)| digest.and(value));
            let each = if let Cost::Fixed(cost) = rule.cost { cost.get().into() } else { 1 };
            let cost = descriptor.hits.saturating_mul(each);
            if rule.is_denying {
                self.deny(index, action);
            } else if rule.limits.is_empty() {
                self.notes.push(Note::Unlimited { rule: index, descriptor: self.descriptors });
            } else if self.reads_keys_of(active) {
                self.charge_named(index, (key, Key::of_entries(rule, entries)), action, cost);
            } else {
                self.charge(index, key, action, cost, None);
            }
            self.replaced.extend(&active.replaces);
        }
        if !self.replaced.is_empty()
            && self.meter.consume_units(self.replaced.len() * (self.charges.len() + self.notes.len()))
        {
            let stays = |rule: usize| !self.replaced.contains(&book.rules()[rule].id);
            self.charges.retain(|charge| stays(charge.rule));
            self.notes.retain(|note| !matches!(*note, Note::Unlimited { rule, .. } if !stays(rule)));
        }
    }

    /// For a limit of nothing, which needs no counter.
    fn deny(&mut self, rule: usize, action: Action) {
        let action = if action == Action::Take { Action::Refuse(Fault::ZeroLimit) } else { Action::Skip };
        self.push(rule, (NO_COUNTER, 0), 0, action, 0);
    }

    fn charge_named(&mut self, rule: usize, (digest, key): (Digest, Key), action: Action, cost: u64) {
        let (active, first) = (&self.book.rules()[rule], self.charges.len());
        let Override { times, is_blocked, reset } =
            active.overrides.get(&key.id(active.policy_id)).copied().unwrap_or_default();
        let action = if is_blocked && action == Action::Take { Action::Refuse(Fault::Blocked) } else { action };
        self.charge(rule, digest, action, cost, times);
        let added = &self.charges[first..];
        self.resets.extend(reset.and_then(|claim| Reset::new(claim, added)));
        if let Some(named) = &mut self.named {
            let counters = added.iter().map(|charge| charge.counter).collect();
            named.push(Named { rule, descriptor: self.descriptors, key, counters });
        }
    }

    fn charge(&mut self, index: usize, key: Digest, action: Action, cost: u64, times: Option<NonZeroU16>) {
        let active = &self.book.rules()[index];
        let key = key.finish();
        for (&limit, &id) in active.rule.limits.iter().zip(&active.limit_ids) {
            self.push(index, (times.map_or(limit, |times| limit.times(times)), id), key, action, cost);
        }
    }

    fn push(&mut self, rule: usize, (limit, limit_id): (Limit, u128), key: u128, action: Action, cost: u64) {
        let active = &self.book.rules()[rule];
        let is_estimate = active.rule.measure().is_some();
        self.charges.push(Charge {
            counter: CounterId(limit_id ^ key),
            limit_id,
            limit,
            action,
            units: limit.units(if is_estimate { cost.min(limit.capacity().into()) } else { cost }),
            is_estimate,
            shadow: active.rule.mode == Mode::Shadow,
            failure_mode: active.policy.failure_mode,
            namespace_id: active.namespace_id,
            policy_id: active.policy_id,
            rule,
            descriptor: self.descriptors,
            outcome: Outcome::default(),
        });
    }
}

/// A check that does not say what it provides is taken to provide everything.
fn is_provided_for(active: &ActiveRule, request: &mut Request) -> bool {
    request.meter.consume_units(work::RULE + request.entry_count() * (4 + active.target_ids.len()));
    request.values(entry::PROVIDES).all(|provided| {
        request.meter.consume_units(provided.len() * active.needs.len())
            && active.needs.iter().all(|need| provided.split(|&byte| byte == b'\n').any(|line| line == need.as_bytes()))
    })
}

/// Whether the next proxy charges the same counters. Keyed by target, another target's are not the same.
fn is_charged_later(active: &ActiveRule, request: &Request) -> bool {
    let mut own =
        request.values(entry::LATER).filter(|later| active.target_ids.iter().any(|id| id.as_bytes() == *later));
    own.any(|later| !active.rule.key.contains(&Source::Target) || request.target_ids().any(|id| id == later))
}

type Keys<K> = SmallVec<K, 1>;

/// One key for each combination of the parts' readings, or none if the rule skips the request.
fn keys<'r, K: Parts>(active: &'r ActiveRule, empty: K, request: &mut Request<'r>) -> Result<Keys<K>, Fault> {
    let rule = &active.rule;
    let mut keys: Keys<K> = SmallVec::from([empty]);
    for source in &rule.key {
        let (readings, meter) = request.readings_with_meter(source);
        if !meter.consume_units(keys.len() * readings.iter().map(|text| work::LOOKUP + text.len()).sum::<usize>()) {
            return Err(Fault::WorkLimitExceeded);
        }
        let mut values: SmallVec<&[u8], 2> = readings.iter().map(|text| key::essence(source, text)).collect();
        if *source == Source::Target {
            // The route may belong to other policies' targets too.
            values.retain(|id| active.target_ids.iter().any(|own| own.as_bytes() == *id));
        }
        values.sort_unstable();
        values.dedup();
        if readings.truncated || keys.len() * values.len() > MAX_READINGS {
            return Err(Fault::AmbiguousKey);
        }
        // An empty value is a missing one. Beside a real value it is still charged: the application may go by it.
        let missing = values.first().is_none_or(|value| value.is_empty());
        match rule.on_missing_key {
            OnMissingKey::Deny if missing => return Err(Fault::MissingKey),
            OnMissingKey::Skip => values.retain(|value| !value.is_empty()),
            _ if values.is_empty() => values.push(b""),
            _ => {}
        }
        keys = keys.iter().flat_map(|key| values.iter().map(|value| key.clone().with(value))).collect();
    }
    request.meter.consume_units(work::CHARGE * rule.limits.len() * keys.len().saturating_sub(1));
    Ok(keys)
}

/// The highest cost that the client states, and whether all that it states are numbers. Nothing is free.
fn read_cost(readings: &Readings) -> (u64, bool) {
    let mut cost = 1;
    let mut readable = !readings.is_absent();
    for text in readings.iter().flat_map(|text| text.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii) {
        // Whatever a lenient application would take for a number is charged as that number.
        match str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok()) {
            #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
            Some(number) if number >= 0.0 => cost = cost.max(number.ceil() as u64),
            _ => readable = false,
        }
    }
    if readings.truncated { (u64::MAX, false) } else { (cost, readable) }
}
