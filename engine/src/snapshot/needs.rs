//! What a rule needs of a proxy's config.

use super::{Condition, Cost, Measure, Rule, Source};
use crate::breaker::Purpose;
use crate::degrade::{Fallback, Relief, Role};
use crate::wire::entry;

impl Source {
    /// The key of the entry in a check that it is read from.
    pub fn entry(&self) -> String {
        match self {
            Self::Header(name) => format!("{}{name}", entry::HEADER),
            Self::JwtClaim(name) => format!("{}{name}", entry::JWT_CLAIM),
            Self::JwtClaimOrMember(name) => format!("{}{name}", entry::JWT_MEMBER),
            Self::Method => entry::METHOD.into(),
            Self::Host => entry::HOST.into(),
            Self::ClientIp => entry::CLIENT_IP.into(),
            Self::Principal => entry::PRINCIPAL.into(),
            Self::Cookie(_) => format!("{}cookie", entry::HEADER),
            Self::Path | Self::Target | Self::Query(_) => entry::PATH.into(),
        }
    }
}

impl Rule {
    /// The parts of a request that a proxy must send, some perhaps twice.
    pub fn sources(&self) -> impl Iterator<Item = Source> {
        let tested = self.matches.iter().chain(&self.except).flatten().map(Condition::source);
        let cost = if let Cost::Read(source) = &self.cost { Some(source) } else { None };
        let sent = tested.chain(&self.key).chain(cost).flat_map(|source| match source {
            Source::Target => [None, None],
            Source::Query(_) => [Some(Source::Path), None],
            Source::Cookie(_) => [Some(Source::Header("cookie".into())), None],
            Source::JwtClaimOrMember(name) => [Some(Source::JwtClaim(name.clone())), Some(source.clone())],
            other => [Some(other.clone()), None],
        });
        // Whatever the rule itself reads, any policy's `protect` is most likely to need these.
        let relieved = self.relief().map(|_| [Source::Path, Source::Method]);
        let kept = self.is_keeping().then_some([Source::ClientIp, Source::Principal]);
        sent.flatten().chain(relieved.into_iter().chain(kept).flatten())
    }

    pub fn relief(&self) -> Option<&Relief> {
        if let Some(Role::Relieve(relief)) = &self.degrade { Some(relief) } else { None }
    }

    pub fn fallbacks(&self) -> impl Iterator<Item = &Fallback> {
        self.relief().into_iter().flat_map(|relief| &relief.fallbacks)
    }

    /// Whether it serves stale replies.
    pub fn is_keeping(&self) -> bool {
        self.relief().and_then(Relief::keeps_for).is_some()
    }

    /// Whether it has the proxy change a request that goes on.
    pub fn changes_requests(&self) -> bool {
        self.fallbacks().any(|it| matches!(it, Fallback::Reroute { .. } | Fallback::Signal))
            || self.measure().is_some_and(|measure| !matches!(measure, Measure::Header(_)))
    }

    /// Whether it exempts requests from fallbacks by a claim, which only some proxies can see.
    pub fn protects_by_claim(&self) -> bool {
        let exempt = match self.degrade {
            Some(Role::Protect) => &self.matches[..],
            Some(Role::Relieve(_)) => &self.except,
            None => &[],
        };
        exempt.iter().flatten().any(|it| matches!(it.source(), Source::JwtClaim(_) | Source::JwtClaimOrMember(_)))
    }

    pub fn measure(&self) -> Option<&Measure> {
        if let Cost::Late { measure, .. } = &self.cost { Some(measure) } else { None }
    }

    pub fn is_meter(&self) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| breaker.purpose != Purpose::Break)
    }

    pub fn takes_tickets(&self) -> bool {
        self.breaker.as_ref().is_some_and(|breaker| breaker.purpose != Purpose::MeterCalls)
    }

    pub fn takes_leases(&self) -> bool {
        self.limits.iter().any(|limit| limit.takes_slots())
    }

    /// A name for each of its sources, and for the report if it needs one.
    ///
    /// A new rule reaches the server before its config reaches the proxies. Applied to an older config's checks, it
    /// would find every key missing, or never get its slots back, and so refuse everybody.
    pub fn needs(&self) -> impl Iterator<Item = String> {
        let names = self.sources().map(|source| source.entry());
        let reports = [
            (self.takes_leases(), entry::LEASE),
            (self.takes_tickets(), entry::TICKETS),
            (self.measure().is_some(), entry::BILLS),
            (self.relief().is_some(), "fallbacks"),
            (self.changes_requests(), "changes"),
        ];
        names.chain(reports.into_iter().filter(|(is_needed, _)| *is_needed).map(|(_, name)| name.into()))
    }
}
