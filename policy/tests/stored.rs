//! What users have stored opens whole.
#![cfg(test)]

use std::collections::BTreeMap;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use weir_engine::key::Key;
use weir_engine::snapshot::{DecodeError, Origin, Rule, Snapshot, Source};
use weir_policy::files::PolicyFiles;
use weir_policy::switches;

const VERSION_1: &str = include_str!("stored/snapshot-v1.json");

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_version_1_snapshot_means_what_its_policies_compile_to() {
    for (policies, stored) in [("policies", VERSION_1), ("defences", include_str!("stored/defences-snapshot-v1.json"))]
    {
        let mut files =
            PolicyFiles::new(format!("{}/tests/stored/{policies}-v1alpha1.yaml", env!("CARGO_MANIFEST_DIR")));
        assert_eq!(files.load(), []);
        assert_eq!(&Snapshot::decode(&gzip(stored)).unwrap(), files.snapshot());
        assert_eq!(&Snapshot::decode(&files.snapshot().encode()).unwrap(), files.snapshot());
    }
}

#[test]
fn a_snapshot_that_is_cut_short_or_from_a_later_release_is_not_read() {
    let whole = gzip(VERSION_1);
    assert!(matches!(Snapshot::decode(&whole[..whole.len() - 1]), Err(DecodeError::Gzip(_))));
    assert!(matches!(Snapshot::decode(&gzip(r#"{"version":2,"other":[]}"#)), Err(DecodeError::Version(2))));
}

#[test]
fn version_1_switches_are_read_from_annotations_and_from_a_snapshot_and_name_the_same_key() {
    let rule = Rule { key: vec![Source::Header("x-api-key".into())], ..Rule::default() };
    let id = Key::typed(&rule, &["their-key".into()]).unwrap().id(Origin::default().id());
    let stored: BTreeMap<String, Value> = serde_json::from_str(include_str!("stored/switches-v1.json")).unwrap();
    let read = switches::read(&stored.iter().map(|(name, value)| (name.clone(), value.to_string())).collect());
    let effects: Vec<_> = read.into_values().map(|written| written.unwrap().effect).collect();
    let (raise, reset) = (format!("raise key {id} of a 5x"), format!("reset key {id} of a"));
    let said: Vec<_> = effects.iter().map(ToString::to_string).collect();
    assert_eq!(said, ["breaker open", &raise, "level 2", "pause", &reset]);

    let each: Vec<_> = stored.values().map(|it| json!({"effect": it["effect"], "since": 1, "until": 2})).collect();
    let snapshot = Snapshot::decode(&gzip(&json!({"version": 1, "policies": [], "switches": {"p": each}}).to_string()));
    assert!(snapshot.unwrap().switches["p"].iter().map(|switch| &switch.effect).eq(&effects));
}
