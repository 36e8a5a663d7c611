//! The default text formats. Istio's has three more fields after the flags, and six more at the end.

use super::{Field, Line, Unreadable};

const BETWEEN_QUOTED: &[u8] = b"\" \"";

struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    /// Takes the text before `end`, and `end` too.
    fn until(&mut self, end: &[u8]) -> Option<&'a [u8]> {
        let at = memchr::memchr_iter(end[0], self.0).find(|&at| self.0[at..].starts_with(end))?;
        let taken = &self.0[..at];
        self.0 = &self.0[at + end.len()..];
        Some(taken)
    }

    /// The same, from the other end.
    fn after(&mut self, start: &[u8]) -> Option<&'a [u8]> {
        let at = memchr::memrchr_iter(start[0], self.0).find(|&at| self.0[at..].starts_with(start))?;
        let taken = &self.0[at + start.len()..];
        self.0 = &self.0[..at];
        Some(taken)
    }
}

/// `bytes` start with a bracket.
pub(super) fn read<'a>(bytes: &'a [u8], line: &mut Line<'a>) -> Result<(), Unreadable> {
    let mut rest = Rest(&bytes[1..]);
    line.set(Field::Start, rest.until(b"] \"").ok_or(Unreadable::Format)?);
    fields(rest, line).ok_or(Unreadable::Fields)
}

fn fields<'a>(mut rest: Rest<'a>, line: &mut Line<'a>) -> Option<()> {
    line.set(Field::Method, rest.until(b" ")?);
    line.set(Field::Path, rest.until(b" ")?);
    rest.until(b"\" ")?;
    line.set(Field::Status, rest.until(b" ").filter(|text| text.iter().all(u8::is_ascii_digit))?);
    line.set(Field::Flags, rest.until(b" ")?);
    if !rest.0.first()?.is_ascii_digit() {
        rest.until(b"\"")?;
        rest.until(b"\" ")?;
    }
    line.set(Field::Received, rest.until(b" ")?);
    rest.until(b" ")?;
    line.set(Field::Duration, rest.until(b" ").filter(|text| text.iter().all(u8::is_ascii_digit))?);
    line.set(Field::ServiceTime, rest.until(b" \"")?);
    line.set(Field::ForwardedFor, rest.until(BETWEEN_QUOTED)?);

    // Envoy escapes nothing, and a user agent can hold quotes. So what follows that is read from the end.
    let mut tail = rest.after(b"\"")?.split(|&byte| byte == b' ').skip(1);
    rest.after(BETWEEN_QUOTED)?;
    line.set(Field::Authority, rest.after(BETWEEN_QUOTED)?);
    line.set(Field::RequestId, rest.after(BETWEEN_QUOTED)?);
    line.set(Field::UserAgent, rest.0);
    for (skipped, field) in [(0, Field::Cluster), (2, Field::RemoteAddress), (1, Field::Route)] {
        line.set(field, tail.nth(skipped).unwrap_or_default());
    }
    Some(())
}
