//! A JSON line, with the field names of Istio or of Envoy Gateway. Only what is wanted is decoded.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Field, Line, Unreadable};

fn field(name: &str) -> Option<Field> {
    Some(match name {
        "start_time" => Field::Start,
        "method" | ":method" => Field::Method,
        "path" | ":path" | "x-envoy-origin-path" => Field::Path,
        "response_code" => Field::Status,
        "response_flags" => Field::Flags,
        "bytes_received" => Field::Received,
        "duration" => Field::Duration,
        "upstream_service_time" | "x-envoy-upstream-service-time" => Field::ServiceTime,
        "x_forwarded_for" | "x-forwarded-for" => Field::ForwardedFor,
        "user_agent" | "user-agent" => Field::UserAgent,
        "request_id" | "x-request-id" => Field::RequestId,
        "authority" | ":authority" => Field::Authority,
        "upstream_cluster" => Field::Cluster,
        "downstream_remote_address" => Field::RemoteAddress,
        "route_name" => Field::Route,
        "downstream_peer_uri_san" => Field::Principal,
        "grpc_status_number" => Field::GrpcCode,
        _ => return None,
    })
}

/// A log shipper may add fields of its own with these names, so they only fill a gap.
fn stand_in(name: &str) -> Option<Field> {
    Some(match name {
        "timestamp" => Field::Start,
        "status" => Field::Status,
        "host" => Field::Authority,
        _ => return None,
    })
}

pub(super) fn read<'a>(bytes: &'a [u8], extras: &[String], line: &mut Line<'a>) -> Result<(), Unreadable> {
    let mut parser = serde_json::Deserializer::from_str(str::from_utf8(bytes).map_err(|_| Unreadable::Json)?);
    parser.deserialize_map(Fields { extras, line }).and_then(|()| parser.end()).map_err(|_| Unreadable::Json)
}

struct Fields<'s, 'a> {
    extras: &'s [String],
    line: &'s mut Line<'a>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn is_spelling(name: &str, wanted: &str) -> bool {
    let plain = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    name.len() == wanted.len() && name.bytes().map(plain).eq(wanted.bytes())
}

/// A number is its own text.
fn text(value: &RawValue) -> Cow<'_, [u8]> {
    match value.get().as_bytes() {
        b"null" | b"\"-\"" => Cow::default(),
        [b'"', plain @ .., b'"'] if !plain.contains(&b'\\') => plain.into(),
        [b'"', ..] => serde_json::from_str::<String>(value.get()).unwrap_or_default().into_bytes().into(),
        other => other.into(),
    }
}

impl<'a> Visitor<'a> for Fields<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(Text(name)) = map.next_key()? {
            if let Some(field) = field(&name).or_else(|| stand_in(&name).filter(|&it| self.line.get(it).is_none())) {
                self.line.set(field, text(map.next_value()?));
            } else if let Some(index) = self.extras.iter().position(|wanted| is_spelling(&name, wanted)) {
                self.line.extras.push((index, text(map.next_value()?)));
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
