//! One line of an access log: Envoy's or Istio's default text, or JSON.

mod json;
mod text;

use std::borrow::Cow;
use std::time::Duration;

use weir_engine::breaker::outcome::Report;
use weir_engine::time::Micros;

/// Envoy's short names for its response flags, in the order of their bits.
const FLAGS: [&str; 30] = [
    "LH", "UH", "UT", "LR", "UR", "UF", "UC", "UO", "NR", "DI", "FI", "RL", "UAEX", "RLSE", "DC", "URX", "SI", "IH",
    "DPE", "UMSDR", "RFCF", "NFCF", "DT", "UPE", "NC", "OM", "DF", "DO", "DR", "UDO",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("it is neither JSON nor Envoy's or Istio's default text")]
    Format,
    #[error("it starts as the default text does, but its fields are not those of the default")]
    Fields,
    #[error("it is not whole JSON")]
    Json,
    #[error("it has no start_time such as 2027-01-04T10:00:00.000Z")]
    Time,
    #[error("it is not an HTTP request: it has no method or no path")]
    NotHttp,
    #[error("it has zero bytes, as UTF-16 does; save the log as UTF-8")]
    Wide,
    #[error("it is over 1 MiB")]
    Long,
}

/// What both default formats have, and what JSON is known to add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Start,
    Method,
    Path,
    Status,
    Flags,
    Received,
    Duration,
    ServiceTime,
    ForwardedFor,
    UserAgent,
    RequestId,
    Authority,
    Cluster,
    RemoteAddress,
    Route,
    Principal,
    GrpcCode,
}

#[derive(Default)]
pub(crate) struct Line<'a> {
    fields: [Option<Cow<'a, [u8]>>; Field::GrpcCode as usize + 1],
    /// Of JSON: each with its index among the names that were asked for.
    pub extras: smallvec::SmallVec<(usize, Cow<'a, [u8]>), 4>,
}

impl<'a> Line<'a> {
    /// `extras` are in lower case, with `_` for `-`. Whatever `kubectl logs` puts before a line is passed over.
    pub fn parse(bytes: &'a [u8], extras: &[String]) -> Result<Self, Unreadable> {
        let mut line = Self::default();
        let is_start = |&at: &usize| bytes[at] == b'{' || bytes.get(at + 5) == Some(&b'-') && bytes[at + 1] == b'2';
        match memchr::memchr2_iter(b'{', b'[', bytes).find(is_start).map(|at| &bytes[at..]) {
            _ if bytes.iter().take(4).any(|&byte| byte == 0) => return Err(Unreadable::Wide),
            Some(rest @ [b'{', ..]) => json::read(rest, extras, &mut line)?,
            Some(rest) => text::read(rest, &mut line)?,
            None => return Err(Unreadable::Format),
        }
        Ok(line)
    }

    /// Envoy writes a dash for what is missing.
    fn set(&mut self, field: Field, value: impl Into<Cow<'a, [u8]>>) {
        self.fields[field as usize] = Some(value.into()).filter(|value| !matches!(**value, [] | [b'-']));
    }

    pub fn get(&self, field: Field) -> Option<&[u8]> {
        self.fields[field as usize].as_deref()
    }

    fn number<T: std::str::FromStr>(&self, field: Field) -> Option<T> {
        str::from_utf8(self.get(field)?).ok()?.parse().ok()
    }

    fn millis(&self, field: Field) -> Option<Micros> {
        let fraction =
            || Some(Duration::try_from_secs_f64(self.number::<f64>(field)? / 1e3).ok()?.min(Micros::DAY.into()).into());
        self.number(field).map(Micros::from_millis).or_else(fraction)
    }

    /// When the request began, and how long it took.
    pub fn times(&self) -> Result<(Micros, Micros), Unreadable> {
        let start = self.get(Field::Start).and_then(|text| {
            let time = jiff::fmt::temporal::DateTimeParser::new().parse_timestamp(text).ok()?;
            Some(Micros::from(time)).filter(|&time| time < Micros::HORIZON)
        });
        let start = start.ok_or(Unreadable::Time)?;
        self.get(Field::Method).and(self.get(Field::Path)).ok_or(Unreadable::NotHttp)?;
        Ok((start, self.millis(Field::Duration).unwrap_or_default().min(Micros::DAY)))
    }

    /// What its proxy would have reported.
    pub fn report(&self) -> Report {
        let names = self.get(Field::Flags).into_iter().flat_map(|list| list.split(|&byte| byte == b','));
        let bits = names.filter_map(|name| FLAGS.iter().position(|known| known.as_bytes() == name));
        Report {
            is_final: true,
            status: self.number(Field::Status).filter(|&status| status > 0),
            grpc_code: self.number(Field::GrpcCode),
            flags: bits.fold(0, |flags, bit| flags | 1 << bit),
            upload: Some(Micros::ZERO),
            wait: self.millis(Field::ServiceTime),
            was_refused: false,
        }
    }
}
