//! What the policies need of one line: its targets, and the parts of the request that their rules read.

mod targets;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;
use smallvec::SmallVec;
use weir_engine::breaker::outcome::Report;
use weir_engine::request::Pair;
use weir_engine::snapshot::{Rule, Snapshot, Source};
use weir_engine::time::Micros;
use weir_engine::wire::entry;

pub use self::targets::TargetHosts;
use self::targets::Targets;
use crate::log::{Field, Line, Unreadable};
use crate::{Error, TargetUse};

#[derive(Default)]
pub struct Settings {
    pub targets: Vec<TargetHosts>,
    /// How many load balancers append to `x-forwarded-for`, for a log with no remote address.
    pub trusted_hops: usize,
}

pub(crate) struct Visit {
    pub start: Micros,
    pub duration: Micros,
    pub report: Report,
    targets: Arc<[String]>,
    /// Each is its part's index and its length, in four bytes each, and then its text.
    values: SmallVec<u8, 64>,
}

impl Visit {
    /// Those of the check that its proxy would have sent.
    pub fn entries<'a>(&'a self, keys: &'a [String]) -> SmallVec<Pair<'a>, 8> {
        let targets = self.targets.iter().map(|id| (entry::TARGET.as_bytes(), id.as_bytes()));
        let mut rest = self.values.as_slice();
        let values = std::iter::from_fn(|| {
            let (part, after) = rest.split_first_chunk()?;
            let (length, after) = after.split_first_chunk()?;
            let (value, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            rest = after;
            Some((keys.get(u32::from_le_bytes(*part) as usize)?.as_bytes(), value))
        });
        targets.chain(values).collect()
    }

    /// What it takes in memory.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + if self.values.spilled() { self.values.capacity() } else { 0 }
    }
}

enum Place {
    Field(Field),
    Client,
    Extra(usize),
    /// An extra field, unless it is a list.
    Claim(usize),
    /// The texts in an extra field that is a list.
    Members(usize),
}

struct Part {
    source: Option<Source>,
    /// In a check.
    key: String,
    place: Place,
    is_seen: bool,
}

pub(crate) struct Reader {
    parts: Vec<Part>,
    extras: Vec<String>,
    targets: Targets,
    trusted_hops: usize,
    /// The times that the rules need, and that no line has had yet.
    untimed: Vec<(Field, &'static str)>,
}

impl Reader {
    pub fn new(snapshot: &Snapshot, settings: &Settings) -> Result<Self, Error> {
        let rules = || snapshot.policies.iter().flat_map(|policy| &policy.rules);
        let mut extras = Vec::new();
        let mut extra = |name: String| {
            let name = name.to_ascii_lowercase().replace('-', "_");
            extras.iter().position(|known| *known == name).unwrap_or_else(|| {
                extras.push(name);
                extras.len() - 1
            })
        };
        let parts = rules().flat_map(Rule::sources).collect::<BTreeSet<_>>().into_iter().filter_map(|source| {
            let place = match &source {
                Source::Path => Place::Field(Field::Path),
                Source::Method => Place::Field(Field::Method),
                Source::Host => Place::Field(Field::Authority),
                Source::Principal => Place::Field(Field::Principal),
                Source::ClientIp => Place::Client,
                Source::Header(name) if name == "user-agent" => Place::Field(Field::UserAgent),
                Source::Header(name) if name == "x-request-id" => Place::Field(Field::RequestId),
                Source::Header(name) if name == "x-forwarded-for" => Place::Field(Field::ForwardedFor),
                Source::Header(name) => Place::Extra(extra(name.clone())),
                Source::JwtClaim(name) => Place::Claim(extra(format!("jwt_{name}"))),
                Source::JwtClaimOrMember(name) => Place::Members(extra(format!("jwt_{name}"))),
                _ => return None,
            };
            Some(Part { key: source.entry(), source: Some(source), place, is_seen: false })
        });
        let mut parts: Vec<_> = parts.collect();
        if rules().any(|rule| rule.measure().is_some()) {
            let (key, place) = (entry::CONTENT_LENGTH.into(), Place::Field(Field::Received));
            parts.push(Part { source: None, key, place, is_seen: false });
        }
        let targets = Targets::new(snapshot, &settings.targets)?;
        let has_breaker = rules().any(|rule| rule.breaker.is_some());
        let times = [
            (
                has_breaker || rules().any(Rule::takes_leases),
                (Field::Duration, "duration, so each request ended at once"),
            ),
            (has_breaker, (Field::ServiceTime, "upstream_service_time, so no call was slow")),
        ];
        let untimed = times.into_iter().filter_map(|(is_needed, time)| is_needed.then_some(time)).collect();
        Ok(Self { parts, extras, targets, trusted_hops: settings.trusted_hops, untimed })
    }

    pub fn read(&mut self, bytes: &[u8]) -> Result<Visit, Unreadable> {
        let line = Line::parse(bytes, &self.extras)?;
        let ((start, duration), mut values) = (line.times()?, SmallVec::new());
        self.untimed.retain(|&(field, _)| line.get(field).is_none());
        let extra = |wanted| line.extras.iter().find(|(index, _)| *index == wanted).map(|(_, it)| &**it);
        for (index, part) in self.parts.iter_mut().enumerate() {
            let value = match part.place {
                Place::Field(field) => line.get(field),
                Place::Client => client(&line, self.trusted_hops),
                Place::Extra(wanted) | Place::Claim(wanted) | Place::Members(wanted) => extra(wanted),
            };
            let Some(value) = value.filter(|value| !value.is_empty()) else { continue };
            part.is_seen = true;
            let list = || value.starts_with(b"[").then(|| serde_json::from_slice::<Vec<Value>>(value).ok()).flatten();
            match part.place {
                Place::Members(_) => list()
                    .iter()
                    .flatten()
                    .filter_map(Value::as_str)
                    .try_for_each(|it| push(&mut values, index, it.as_bytes()))?,
                Place::Claim(_) if list().is_some() => {}
                _ => push(&mut values, index, value)?,
            }
        }
        Ok(Visit { start, duration, report: line.report(), targets: self.targets.ids_for(&line), values })
    }

    /// What [`Visit::entries`] needs.
    pub fn keys(&self) -> Vec<String> {
        self.parts.iter().map(|part| part.key.clone()).collect()
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let unseen = self.parts.iter().filter(|part| !part.is_seen).filter_map(|part| {
            let field = match part.place {
                Place::Extra(index) | Place::Claim(index) => &self.extras[index],
                Place::Members(_) => return None,
                Place::Client => "downstream_remote_address",
                Place::Field(Field::Principal) => "downstream_peer_uri_san",
                Place::Field(_) => "of that name",
            };
            let source = part.source.as_ref()?;
            Some(format!(
                "No line has the {source}, so the rules that read it took it as missing, and their figures may be far \
                 off. Log it in JSON, as the field {field}."
            ))
        });
        let untimed = self.untimed.iter().map(|(_, loss)| format!("No line has the field {loss}."));
        unseen.chain(untimed).chain(self.targets.notes())
    }

    pub fn into_targets(self) -> Vec<TargetUse> {
        self.targets.into_uses()
    }
}

fn push(values: &mut SmallVec<u8, 64>, part: usize, text: &[u8]) -> Result<(), Unreadable> {
    for number in [part, text.len()] {
        values.extend_from_slice_copy(&u32::try_from(number).map_err(|_| Unreadable::Long)?.to_le_bytes());
    }
    values.extend_from_slice_copy(text);
    Ok(())
}

fn client<'a>(line: &'a Line, trusted_hops: usize) -> Option<&'a [u8]> {
    match line.get(Field::RemoteAddress) {
        Some([b'[', rest @ ..]) => rest.split(|&byte| byte == b']').next(),
        Some(address) if memchr::memchr_iter(b':', address).count() == 1 => address.split(|&it| it == b':').next(),
        Some(address) => Some(address),
        None => line.get(Field::ForwardedFor)?.rsplit(|&byte| byte == b',').nth(trusted_hops).map(<[u8]>::trim_ascii),
    }
}
