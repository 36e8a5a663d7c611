//! Holds a policy to its CRD's schema, as the API server would, but names every problem and in plain words.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;
use weir_engine::snapshot::PolicyKind;

use crate::crd::{self, OBJECT_NAME, PLAIN_NAME, PRINTABLE, TOKEN};
use crate::problem::{Field, Problems};

static SPECS: LazyLock<[Value; PolicyKind::ALL.len()]> = LazyLock::new(|| {
    PolicyKind::ALL.map(|kind| {
        let mut crd = serde_json::to_value(crd::definition(kind)).unwrap_or_default();
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"].take()
    })
});

/// The patterns that no parser stands behind. Rates, durations and paths get better messages from theirs.
static PATTERNS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let described = [
        (OBJECT_NAME, "lower-case letters, digits, '-' and '.', with a letter or digit at each end"),
        (PLAIN_NAME, "letters, digits, '-', '_' and '.', starting with a letter or digit"),
        (TOKEN, "an HTTP token, with no spaces or separators such as ':'"),
        (PRINTABLE, "printable ASCII"),
    ];
    described.into_iter().filter_map(|(pattern, meaning)| Some((Regex::new(pattern).ok()?, meaning))).collect()
});

fn check_pattern(pattern: &str, text: &str) -> Result<(), String> {
    match PATTERNS.iter().find(|(regex, _)| regex.as_str() == pattern) {
        Some((regex, meaning)) if !regex.is_match(text) => Err(format!("{text:?} must be {meaning}")),
        _ => Ok(()),
    }
}

pub(crate) fn is_object_name(text: &str) -> Result<(), String> {
    if text.len() > 253 { Err("must be at most 253 characters".into()) } else { check_pattern(OBJECT_NAME, text) }
}

/// Also drops null fields, as the API server does: `match:` with nothing after it is no `match`.
pub(super) fn check_spec(kind: PolicyKind, spec: &mut Value, field: &Field, problems: &mut Problems) {
    check(spec, &SPECS[kind as usize], field, problems);
}

fn check(value: &mut Value, schema: &Value, field: &Field, problems: &mut Problems) {
    let wanted = schema["type"].as_str().unwrap_or_default();
    let result = match (wanted, &mut *value) {
        ("object", Value::Object(object)) => {
            object.retain(|_, value| !value.is_null());
            for key in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                if !object.contains_key(key) {
                    problems.add(&field.key(key), "is required");
                }
            }
            for (key, value) in object {
                match schema["properties"].get(key) {
                    Some(schema) => check(value, schema, &field.key(key), problems),
                    None => problems.add(&field.key(key), unknown_field(schema)),
                }
            }
            Ok(())
        }
        ("array", Value::Array(items)) => {
            let size = within(items.len() as i128, schema, ["minItems", "maxItems"], "have", " items");
            for (index, item) in items.iter_mut().enumerate() {
                check(item, &schema["items"], &field.index(index), problems);
            }
            size
        }
        ("string", Value::String(text)) => {
            within(text.chars().count() as i128, schema, ["minLength", "maxLength"], "have", " characters")
                .and_then(|()| check_pattern(schema["pattern"].as_str().unwrap_or_default(), text))
        }
        ("integer", Value::Number(number)) if !number.is_f64() => {
            within(number.as_i128().unwrap_or_default(), schema, ["minimum", "maximum"], "be", "")
        }
        ("boolean", Value::Bool(_)) | ("", Value::String(_)) => Ok(()),
        ("", Value::Number(number)) if number.as_i64().is_some_and(|it| i32::try_from(it).is_ok()) => Ok(()),
        ("string", Value::Bool(_) | Value::Number(_)) => {
            Err(format!("must be text, but YAML reads it as {value}; quote it"))
        }
        _ => Err(format!("must be {}", describe(wanted))),
    };
    let result = result.and_then(|()| match schema["enum"].as_array() {
        Some(allowed) if !allowed.contains(value) => {
            let allowed: Vec<_> = allowed.iter().filter(|value| !value.is_null()).map(Value::to_string).collect();
            Err(format!("{value} is not one of {}", allowed.join(", ").replace('"', "")))
        }
        _ => Ok(()),
    });
    problems.check(field, result);
}

fn within(size: i128, schema: &Value, [min, max]: [&str; 2], verb: &str, unit: &str) -> Result<(), String> {
    #[expect(clippy::cast_possible_truncation, reason = "the schema's bounds are whole numbers")]
    let bound = |keyword: &str| schema[keyword].as_f64().map(|bound| bound as i128);
    match (bound(min), bound(max)) {
        (Some(1), _) if size == 0 && !unit.is_empty() => Err("must not be empty".into()),
        (Some(min), _) if size < min => Err(format!("must {verb} at least {min}{unit}")),
        (_, Some(max)) if size > max => Err(format!("must {verb} at most {max}{unit}")),
        _ => Ok(()),
    }
}

fn unknown_field(schema: &Value) -> String {
    let known: Vec<_> = schema["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str()).collect();
    format!("unknown field; the fields here are {}", known.join(", "))
}

fn describe(json_type: &str) -> &'static str {
    match json_type {
        "object" => "a mapping of fields",
        "array" => "a list",
        "integer" => "a whole number",
        "boolean" => "true or false",
        "" => "a whole number or text",
        _ => "text",
    }
}
