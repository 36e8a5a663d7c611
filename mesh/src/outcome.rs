//! What a proxy tells Weir of a call's outcome, for breakers and bills.

use serde_json::{Value, json};
use weir_engine::wire::{entry, metadata};

use crate::cel;
use crate::global::{header, metadata_action};
use crate::script::NOTES;

/// What a check says of the call besides.
pub fn actions() -> [Value; 3] {
    [
        ("content-type", entry::CONTENT_TYPE),
        ("content-length", entry::CONTENT_LENGTH),
        ("grpc-timeout", entry::DEADLINE),
    ]
    .map(|(name, key)| header(name, key))
}

/// The report's descriptors. Envoy drops each at its first action unless the call has tickets, and drops a time that
/// has no value.
pub fn descriptors() -> [Value; 3] {
    let tickets = |key| metadata_action(key, (metadata::NAMESPACE, metadata::TICKETS), false);
    // Both start after the check, so time in a leaky bucket is in neither.
    let time = |key, span| {
        let hits = json!({"format": format!("%COMMON_DURATION({span}:ms)%")});
        json!({"apply_on_stream_done": true, "actions": [tickets(key)], "hits_addend": hits})
    };
    [
        ending(tickets(entry::TICKETS), [note(entry::GRPC_CODE)]),
        time(entry::UPLOAD, "US_TX_BEG:US_TX_END"),
        time(entry::WAIT, "US_TX_END:US_RX_BEG"),
    ]
}

/// The report's descriptor for a call with bills.
pub fn bills() -> Value {
    let bills = metadata_action(entry::BILLS, (metadata::NAMESPACE, metadata::BILLS), false);
    ending(bills, [note(entry::USAGE), note(entry::COSTS), cel::action(entry::SIZE, "request.size")])
}

pub fn note(key: &str) -> Value {
    metadata_action(key, (NOTES, key), true)
}

/// A noted status comes first: it is the upstream's, which a fallback has covered.
fn ending(first: Value, more: impl IntoIterator<Item = Value>) -> Value {
    let notes = [entry::STATUS, entry::REFUSED].map(note);
    let seen = [cel::action(entry::STATUS, "response.code"), cel::action(entry::FLAGS, "response.flags")];
    let actions: Vec<_> = [first].into_iter().chain(notes).chain(seen).chain(more).collect();
    json!({"apply_on_stream_done": true, "actions": actions})
}
