//! What a check says of a request that rules with fallbacks match.

use smallvec::SmallVec;

use crate::request::Request;
use crate::rulebook::Rulebook;
use crate::snapshot::{Condition, Rule, Source, TextTest};
use crate::wire::entry;

pub struct Relieved {
    /// In order, each with whether it may answer with a made-up success.
    pub rules: SmallVec<(usize, bool), 2>,
    /// The keys of its stale replies: its own, and the one for a reply that is marked public.
    pub names: Option<[u128; 2]>,
    /// The detours that its proxy has a route for, a line each.
    pub detours: String,
    pub is_head: bool,
}

impl Relieved {
    pub(super) fn new(book: &Rulebook, rules: &[usize], request: &Request) -> Self {
        let value = |key| request.values(key).next().unwrap_or_default();
        let method = value(entry::METHOD);
        let may_succeed = |rule| matches!(method, b"GET" | b"HEAD") || names_method(rule, method);
        let mut rules: SmallVec<_, _> = rules.iter().map(|&it| (it, may_succeed(&book.rules()[it].rule))).collect();
        // A plain Envoy is both the caller's and the Service's own proxy, and so finds a rule twice.
        rules.dedup_by_key(|&mut (index, _): &mut (usize, bool)| book.rules()[index].id);
        let names = request.values(entry::CALLER).next().map(|caller| {
            // After the space come the addresses that earlier proxies have written down.
            let public = book.digest.and(caller.split(|&byte| byte == b' ').next().unwrap_or_default());
            [public.and(caller).and(value(entry::CLIENT_IP)).and(value(entry::PRINCIPAL)).finish(), public.finish()]
        });
        Self {
            rules,
            names,
            detours: String::from_utf8_lossy(value(entry::DETOURS)).into(),
            is_head: method == b"HEAD",
        }
    }
}

/// Any item of the match may be the one that held, so each must name methods.
fn names_method(rule: &Rule, method: &[u8]) -> bool {
    let named = |clause: &'_ [Condition]| {
        clause.iter().find_map(|condition| match condition {
            Condition::Text(Source::Method, TextTest::OneOf(names)) => {
                Some(names.iter().any(|it| it.as_bytes() == method))
            }
            _ => None,
        })
    };
    let lists: Option<SmallVec<bool, 4>> = rule.matches.iter().map(|clause| named(clause)).collect();
    lists.is_some_and(|lists| lists.contains(&true))
}
