//! Reads the parts of a request from the raw attributes of a check.
//!
//! A client can often write one thing in several ways, or give several values, and Weir cannot know which of them the
//! application will go by. So each part has a list of *readings*. A rule matches if any reading does, an exception
//! holds only if all do, and a key is charged under each.

pub mod path;

use std::borrow::Cow;
use std::net::IpAddr;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use crate::snapshot::Source;
use crate::wire::{self, entry};
use crate::work::{self, WorkLimit, WorkMeter};

/// The most readings kept for one part of a request, and the most keys that one rule charges.
pub const MAX_READINGS: usize = 16;

/// A descriptor entry: its key and its value.
pub type Pair<'a> = (&'a [u8], &'a [u8]);

/// The distinct readings of one part of a request. None means that the part is absent.
#[derive(Debug, Default)]
pub(crate) struct Readings<'a> {
    list: SmallVec<Cow<'a, [u8]>, 1>,
    /// There were more than were kept, so the part could be anything.
    pub truncated: bool,
}

impl<'a> Readings<'a> {
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.list.iter().map(AsRef::as_ref)
    }

    pub fn is_absent(&self) -> bool {
        self.list.is_empty() && !self.truncated
    }

    fn push(&mut self, reading: impl Into<Cow<'a, [u8]>>) {
        let reading = reading.into();
        if !self.list.contains(&reading) {
            if self.list.len() < MAX_READINGS {
                self.list.push(reading);
            } else {
                self.truncated = true;
            }
        }
    }
}

/// One request. Each part is read once, when a rule first asks for it.
pub(crate) struct Request<'a> {
    entries: &'a [Pair<'a>],
    read: SmallVec<(&'a Source, Readings<'a>), 4>,
    pub meter: WorkMeter,
}

impl<'a> Request<'a> {
    pub fn new(entries: &'a [Pair<'a>]) -> Self {
        Self { entries, read: SmallVec::new(), meter: WorkMeter::new(WorkLimit::MAX) }
    }

    pub fn entry_count(&self) -> usize {
        self.entries.len()
    }

    /// The value of each entry with this key.
    pub fn values(&self, wanted: &'static str) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.entries.iter().filter(move |(key, _)| *key == wanted.as_bytes()).map(|(_, value)| *value)
    }

    pub fn target_ids(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.values(entry::TARGET).map(wire::target_id)
    }

    /// An IPv4 address in IPv6 form counts as IPv4.
    pub fn client_ip(&self) -> Option<IpAddr> {
        let address: IpAddr = str::from_utf8(self.entry(entry::CLIENT_IP, "")?).ok()?.parse().ok()?;
        Some(address.to_canonical())
    }

    pub fn readings(&mut self, source: &'a Source) -> &Readings<'a> {
        self.readings_with_meter(source).0
    }

    /// Once the meter is exhausted, an attribute that has not been parsed yet has no readings.
    pub fn readings_with_meter(&mut self, source: &'a Source) -> (&Readings<'a>, &mut WorkMeter) {
        self.meter.consume_units(8 * self.read.len());
        let index = self.read.iter().position(|(known, _)| *known == source).unwrap_or_else(|| {
            let may_parse = self.meter.consume_units(self.estimate_parse_work(source));
            self.read.push((source, if may_parse { self.parse(source) } else { Readings::default() }));
            self.read.len() - 1
        });
        (&self.read[index].1, &mut self.meter)
    }

    fn estimate_parse_work(&self, source: &Source) -> usize {
        let count_bytes = |prefix, name| self.entry(prefix, name).map_or(0, <[u8]>::len);
        let count_header_bytes = |name| count_bytes(entry::HEADER, name).max(count_bytes(entry::FIRST_HEADER, name));
        let scan_units = match source {
            Source::Path | Source::Query(_) => 4 * count_bytes(entry::PATH, ""),
            Source::Cookie(_) => 4 * count_header_bytes("cookie"),
            Source::Header(name) => count_bytes(entry::HEADER, name),
            Source::Host => count_bytes(entry::HOST, ""),
            _ => 0,
        };
        work::LOOKUP + 8 * self.entries.len() + scan_units
    }

    fn all(&self, prefix: &str, name: &str) -> impl Iterator<Item = &'a [u8]> {
        let named = |key: &[u8]| key.strip_prefix(prefix.as_bytes()) == Some(name.as_bytes());
        self.entries.iter().filter(move |(key, _)| named(key)).map(|(_, value)| *value)
    }

    fn entry(&self, prefix: &str, name: &str) -> Option<&'a [u8]> {
        self.all(prefix, name).next()
    }

    fn parse(&self, source: &Source) -> Readings<'a> {
        let mut readings = Readings::default();
        let mut add = |reading: Cow<'a, [u8]>| readings.push(reading);
        match source {
            Source::Target => self.target_ids().map(Cow::from).for_each(add),
            Source::Path => self.entry(entry::PATH, "").into_iter().flat_map(path::readings).for_each(add),
            Source::Method => self.entry(entry::METHOD, "").into_iter().map(method).for_each(add),
            Source::Host => self.entry(entry::HOST, "").into_iter().map(host).for_each(add),
            Source::ClientIp => self.client_ip().into_iter().map(network).for_each(add),
            Source::Principal => {
                self.entry(entry::PRINCIPAL, "").into_iter().for_each(|raw| add(principal(raw).into()));
            }
            Source::JwtClaim(name) => self.entry(entry::JWT_CLAIM, name).into_iter().map(Cow::from).for_each(add),
            Source::JwtClaimOrMember(name) => {
                let values = self.all(entry::JWT_CLAIM, name).chain(self.all(entry::JWT_MEMBER, name));
                readings.list.extend(values.map(Cow::from));
                readings.truncated = readings.list.len() > entry::MAX_MEMBERS;
            }
            Source::Query(name) => query(self.entry(entry::PATH, "").unwrap_or_default(), name).for_each(add),
            Source::Header(name) => return self.header(name),
            Source::Cookie(name) => {
                let headers = self.header("cookie");
                headers.iter().flat_map(|header| cookies(header, name)).for_each(|value| add(value.into()));
                readings.truncated |= headers.truncated;
            }
        }
        readings
    }

    /// Envoy gives the first value and, if they contain a comma, all values joined by commas. Past the first, a comma may or may not part two
    /// values, so both the piece up to the next comma and all that follows are readings.
    fn header(&self, name: &str) -> Readings<'a> {
        let mut readings = Readings::default();
        let joined = self.entry(entry::HEADER, name);
        let Some(first) = self.entry(entry::FIRST_HEADER, name).or(joined) else { return readings };
        readings.push(first);
        let mut rest = joined.and_then(|joined| joined.get(first.len() + 1..));
        for _ in 0..MAX_READINGS {
            let Some(values) = rest else { return readings };
            let (piece, after) = split_at_byte(values, b',');
            readings.push(piece.trim_ascii());
            readings.push(values.trim_ascii());
            rest = after;
        }
        readings.truncated |= rest.is_some();
        readings
    }
}

/// What comes before the first `separator`, and what comes after it, if there is one.
fn split_at_byte(text: &[u8], separator: u8) -> (&[u8], Option<&[u8]>) {
    memchr::memchr(separator, text).map_or((text, None), |at| (&text[..at], Some(&text[at + 1..])))
}

fn method(raw: &[u8]) -> Cow<'_, [u8]> {
    if raw.iter().any(u8::is_ascii_lowercase) { raw.to_ascii_uppercase().into() } else { raw.into() }
}

/// A host in lower case, with no port and no final dot.
pub fn host(raw: &[u8]) -> Cow<'_, [u8]> {
    let name = match memchr::memchr(b']', raw) {
        Some(end) if raw.starts_with(b"[") => &raw[..=end],
        _ => split_at_byte(raw, b':').0,
    };
    let name = name.strip_suffix(b".").unwrap_or(name);
    if name.iter().any(u8::is_ascii_uppercase) { name.to_ascii_lowercase().into() } else { name.into() }
}

/// Istio's policies write an identity without its scheme, and certificates with it.
pub fn principal(raw: &[u8]) -> &[u8] {
    raw.strip_prefix(b"spiffe://").unwrap_or(raw)
}

/// One IPv6 subscriber has a whole /64 to choose addresses from.
pub(crate) fn network<'a>(address: IpAddr) -> Cow<'a, [u8]> {
    match address {
        IpAddr::V4(v4) => v4.octets().to_vec().into(),
        IpAddr::V6(v6) => v6.octets()[..8].to_vec().into(),
    }
}

fn query<'a>(path: &'a [u8], name: &str) -> impl Iterator<Item = Cow<'a, [u8]>> {
    let query = split_at_byte(split_at_byte(path, b'#').0, b'?').1.unwrap_or_default();
    let pairs = query.split(|&byte| byte == b'&').map(|pair| split_at_byte(pair, b'='));
    pairs.filter(move |(key, _)| form_decode(key) == name.as_bytes()).map(|(_, v)| form_decode(v.unwrap_or_default()))
}

/// `form_urlencoded` would turn bytes that are not UTF-8 into one replacement character, and so merge keys.
fn form_decode(text: &[u8]) -> Cow<'_, [u8]> {
    if text.contains(&b'+') {
        let spaced: Vec<u8> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
        percent_decode(&spaced).collect::<Vec<u8>>().into()
    } else {
        percent_decode(text).into()
    }
}

/// Frameworks strip quotes and decode escapes, so those make no new key.
fn cookies(header: &[u8], name: &str) -> impl Iterator<Item = Vec<u8>> {
    let pairs = header.split(|&byte| byte == b';').map(|pair| split_at_byte(pair, b'='));
    pairs.filter(|(key, _)| key.trim_ascii() == name.as_bytes()).map(|(_, value)| {
        let value = value.unwrap_or_default().trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|inner| inner.strip_suffix(b"\""));
        percent_decode(unquoted.unwrap_or(value)).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(entries: &[(&str, &str)], source: &Source) -> Vec<String> {
        let pairs: Vec<Pair> = entries.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())).collect();
        Request::new(&pairs).readings(source).iter().map(|reading| String::from_utf8_lossy(reading).into()).collect()
    }

    #[test]
    fn a_comma_in_one_header_does_not_make_two_values() {
        let entries = [("h1:agent", "A (b, c)"), ("h:agent", "A (b, c)")];
        assert_eq!(read(&entries, &Source::Header("agent".into())), ["A (b, c)"]);
    }

    #[test]
    fn a_repeated_header_is_read_as_its_first_its_last_and_all_between() {
        let entries = [("h1:key", "a,b"), ("h:key", "a,b,c,d")];
        assert_eq!(read(&entries, &Source::Header("key".into())), ["a,b", "c", "c,d", "d"]);
    }

    #[test]
    fn a_query_parameter_is_decoded_in_name_and_value() {
        let entries = [("path", "/a?x=1&%6bey=a%20b&key=a+b&key=c&key#key=d")];
        assert_eq!(read(&entries, &Source::Query("key".into())), ["a b", "c", ""]);
    }

    #[test]
    fn a_cookie_is_found_in_any_cookie_header_however_it_is_quoted() {
        let entries = [("h1:cookie", "a=1; id=\"x\"; xid=2"), ("h:cookie", "a=1; id=\"x\"; xid=2,id=%78; id=y")];
        assert_eq!(read(&entries, &Source::Cookie("id".into())), ["x", "y"]);
    }

    #[test]
    fn a_host_loses_its_port_capitals_and_final_dot() {
        for (raw, plain) in [("Shop.Example.:8080", "shop.example"), ("[::1]:80", "[::1]"), ("a:", "a")] {
            assert_eq!(read(&[("host", raw)], &Source::Host), [plain]);
        }
    }
}
