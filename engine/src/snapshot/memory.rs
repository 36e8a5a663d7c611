//! An estimate of the memory that a policy takes in a server. Namespace budgets are counted in it.

use super::{Condition, Policy, Response, Rule, TextTest};
use crate::degrade::Fallback;

/// These include indexes, metric series and the second copy that exists during a reload.
const POLICY_BYTES: usize = 2000;
const TARGET_BYTES: usize = 1000;
const RULE_BYTES: usize = 3000;
const BREAKER_BYTES: usize = 8000;
const ITEM_BYTES: usize = 200;
/// A string exists as stored JSON, decoded, and in the previous snapshot.
const TEXT_COPIES: usize = 3;
/// A string in a condition or a descriptor is also in each copy of its rule, and in an index.
const INDEXED_TEXT_COPIES: usize = 16;

impl Policy {
    pub fn estimate_memory_bytes(&self) -> usize {
        let rule_bytes: usize = self.rules.iter().map(|rule| estimate_rule(rule, self.targets().len().max(1))).sum();
        // A rule's metric series have the policy's name as a label.
        let label_bytes = INDEXED_TEXT_COPIES * self.origin.name.len() * (1 + self.rules.len());
        POLICY_BYTES + TARGET_BYTES * self.targets().len() + rule_bytes + label_bytes + self.regex_bytes()
    }
}

/// Each of the `target_count` targets has its own index.
fn estimate_rule(rule: &Rule, target_count: usize) -> usize {
    let estimate_item = |text: &str| ITEM_BYTES + INDEXED_TEXT_COPIES * text.len();
    let conditions = rule.matches.iter().chain(&rule.except).flatten().map(|condition| match condition {
        Condition::ClientIn(networks) => ITEM_BYTES * networks.len(),
        Condition::Text(_, TextTest::OneOf(values)) => values.iter().map(|value| estimate_item(value)).sum(),
        Condition::Text(_, TextTest::Prefix(text) | TextTest::Regex(text)) => estimate_item(text),
        Condition::Text(_, TextTest::Present(_)) => ITEM_BYTES,
    });
    let entries = rule.descriptor.iter().flat_map(|entry| [Some(&entry.key), entry.value.as_ref()]).flatten();
    let names = entries.chain(&rule.replaces).map(|text| estimate_item(text));
    let sources = rule.sources().map(|source| estimate_item(&source.name()));
    let fallbacks = rule.fallbacks().map(|fallback| match fallback {
        Fallback::Respond { response, .. } => ITEM_BYTES + estimate_response(response),
        _ => ITEM_BYTES,
    });
    RULE_BYTES
        + if rule.breaker.is_some() { BREAKER_BYTES } else { 0 }
        + ITEM_BYTES * rule.limits.len()
        + conditions.sum::<usize>() * target_count.div_ceil(2)
        + names.chain(sources).chain(fallbacks).sum::<usize>()
        + estimate_response(&rule.response)
}

fn estimate_response(response: &Response) -> usize {
    let headers =
        response.headers.iter().map(|(name, value)| ITEM_BYTES + 2 * TEXT_COPIES * (name.len() + value.len()));
    let body = response.body.as_deref().unwrap_or_default();
    // JSON writes a control character as six bytes.
    let escape_bytes = 5 * body.bytes().filter(u8::is_ascii_control).count();
    headers.sum::<usize>() + TEXT_COPIES * body.len() + escape_bytes
}
