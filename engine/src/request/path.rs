//! The ways in which servers read a path.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

/// A path as policies spell it: decoded, with no query, `;parameter`, dot segment or doubled slash.
pub fn normalize(raw: &[u8]) -> Vec<u8> {
    tidy(&decode(without_query(raw)), Dots::Resolve)
}

/// A plain path has one reading. Servers disagree on the others, so those get one for each kind of server.
pub(super) fn readings(raw: &[u8]) -> SmallVec<Cow<'_, [u8]>, 1> {
    let path = without_query(raw);
    let odd = |pair: &[u8]| matches!(pair, [_, b'%' | b';' | b'\\'] | [b'/', b'/' | b'.']);
    if path.starts_with(b"/") && !path.windows(2).any(odd) {
        return SmallVec::from([path.into()]);
    }
    let decoded = decode(path);
    SmallVec::from([
        tidy(&decoded, Dots::Resolve).into(),
        // Servlet containers drop parameters before they decode.
        tidy(&decode(&tidy(path, Dots::Keep)), Dots::Resolve).into(),
        // Many routers never resolve dots: to them, `/orders/..%2F` is one order.
        tidy(&decoded, Dots::Keep).into(),
    ])
}

/// `/a/` and `/a` are one path to most routers. The root becomes empty, and so is a prefix of every path.
pub fn without_final_slash(path: &[u8]) -> &[u8] {
    path.strip_suffix(b"/").unwrap_or(path)
}

/// Whether `prefix`, which has no final slash, ends at a segment boundary of `path`.
pub(crate) fn has_prefix(path: &[u8], prefix: &[u8]) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
}

fn without_query(raw: &[u8]) -> &[u8] {
    &raw[..memchr::memchr2(b'?', b'#', raw).unwrap_or(raw.len())]
}

fn decode(path: &[u8]) -> Cow<'_, [u8]> {
    percent_decode(path).into()
}

#[derive(Clone, Copy, PartialEq)]
enum Dots {
    Resolve,
    Keep,
}

fn tidy(path: &[u8], dots: Dots) -> Vec<u8> {
    let mut tidy = Vec::with_capacity(path.len() + 1);
    let mut ends_in_slash = true;
    for segment in path.split(|byte| matches!(byte, b'/' | b'\\')) {
        ends_in_slash = true;
        match super::split_at_byte(segment, b';').0 {
            b"" | b"." => {}
            b".." if dots == Dots::Resolve => tidy.truncate(memchr::memrchr(b'/', &tidy).unwrap_or(0)),
            name => {
                tidy.push(b'/');
                tidy.extend(name);
                ends_in_slash = false;
            }
        }
    }
    if ends_in_slash {
        tidy.push(b'/');
    }
    tidy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_path_normalizes_alike() {
        for raw in ["/a", "//a", "/b/../a", "/%61", "/a;x=1", "/./a", "/b/%2e%2e/a", "/b%2f..%2fa", "\\a", "/../a?q"] {
            assert_eq!(normalize(raw.as_bytes()), b"/a", "{raw}");
        }
    }

    #[test]
    fn a_path_that_servers_disagree_on_has_each_reading() {
        let all = readings(b"/a;%2F../b");
        assert_eq!(all.as_slice(), [b"/b".as_slice(), b"/a/b", b"/a/../b"]);
    }

    #[test]
    fn a_prefix_ends_at_a_segment_boundary() {
        assert!(has_prefix(b"/orders", b"/orders") && has_prefix(b"/orders/1", b"/orders") && has_prefix(b"/x", b""));
        assert!(!has_prefix(b"/orders-old", b"/orders"));
    }
}
