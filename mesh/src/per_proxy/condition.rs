//! A PerProxy rule's `match` and `except`, as CEL that never fails.
//!
//! As in the server, doubt goes against the client: a request matches if it might, and is excepted only if it must be.

use weir_engine::snapshot::{Clause, Condition, Rule, Source, TextTest};

use crate::cel::{Part, all, any, quote};
use crate::proxy::Proxy;

const PATH: &str = "request.url_path";

#[derive(Clone, Copy, PartialEq)]
enum Sure {
    Might,
    Must,
}

/// The terms that must all hold for the rule to apply.
pub fn applies(rule: &Rule, proxy: &Proxy) -> impl Iterator<Item = String> {
    let clauses = |clauses: &[Clause], sure| {
        (!clauses.is_empty())
            .then(|| any(clauses.iter().map(|clause| all(clause.iter().map(|c| holds(c, sure, proxy))))))
    };
    let excepted = clauses(&rule.except, Sure::Must).map(|holds| format!("!({holds})"));
    clauses(&rule.matches, Sure::Might).into_iter().chain(excepted)
}

fn holds(condition: &Condition, sure: Sure, proxy: &Proxy) -> String {
    use TextTest::{OneOf, Prefix, Present};
    match condition {
        Condition::Text(Source::Path, Present(wanted)) => wanted.to_string(),
        Condition::Text(Source::Path, OneOf(paths)) => any(paths.iter().map(|exact| path(exact, false, sure))),
        Condition::Text(Source::Path, Prefix(prefix)) => path(prefix, true, sure),
        Condition::Text(Source::Method, OneOf(methods)) => {
            any(methods.iter().map(|name| format!("request.method.matches({})", quote(&format!(r"(?i)^\Q{name}\E$")))))
        }
        Condition::Text(Source::Principal, OneOf(names)) => {
            let Part { present, value } = proxy.principal();
            let spellings = names.iter().flat_map(|name| [format!("spiffe://{name}"), name.clone()]);
            all([present, any(spellings.map(|name| format!("{value} == {}", quote(&name))))])
        }
        Condition::Text(Source::Header(name), test) => header(Part::header(name), test, sure),
        // The compiler refuses anything else for this scope.
        _ => (sure == Sure::Might).to_string(),
    }
}

/// Envoy resolves dot segments and decodes letters. It leaves `//`, `;` and `%2F`, which servers read in many ways.
fn path(wanted: &str, is_prefix: bool, sure: Sure) -> String {
    let slashed = quote(&format!("{wanted}/"));
    let with_slash = if is_prefix { format!("{PATH}.startsWith({slashed})") } else { format!("{PATH} == {slashed}") };
    let plainly = any([format!("{PATH} == {}", quote(wanted)), with_slash]);
    let irregular = format!("{PATH}.matches({})", quote(r"//|;|\\|%(2[Ff]|3[Bb]|5[Cc])"));
    if sure == Sure::Must {
        return all([plainly, format!("!{irregular}")]);
    }
    let segments = wanted.split('/').skip(1).map(|segment| format!("{PATH}.contains({})", quote(segment)));
    any([plainly, all([irregular].into_iter().chain(segments))])
}

/// Envoy joins a repeated header's values with commas.
fn header(Part { present, value }: Part, wanted: &TextTest, sure: Sure) -> String {
    let call = |function: &str, text: String| format!("{value}.{function}({})", quote(&text));
    let passes = match (wanted, sure) {
        (TextTest::Present(true), _) => return present,
        (TextTest::Present(false), _) => return format!("!({present})"),
        (TextTest::OneOf(texts), _) => any(texts.iter().flat_map(|text| {
            let among = [
                call("startsWith", format!("{text},")),
                call("endsWith", format!(",{text}")),
                call("contains", format!(",{text},")),
            ];
            [format!("{value} == {}", quote(text))].into_iter().chain(among.into_iter().filter(|_| sure == Sure::Might))
        })),
        (TextTest::Prefix(text), Sure::Might) => {
            any([call("startsWith", text.clone()), call("contains", format!(",{text}"))])
        }
        (TextTest::Prefix(text), Sure::Must) => {
            all([call("startsWith", text.clone()), format!("!{}", call("contains", ",".into()))])
        }
        (TextTest::Regex(_), _) => (sure == Sure::Might).to_string(),
    };
    all([present, passes])
}
