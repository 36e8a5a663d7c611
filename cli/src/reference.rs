//! The CRDs as a page of the manual.

use anyhow::Result;
use serde_json::Value;
use weir_engine::snapshot::PolicyKind;
use weir_policy::crd;

/// A field with fields of its own that has been listed, and where.
type Listed<'a> = Vec<(&'a Value, String)>;

pub fn page() -> Result<String> {
    let all = serde_json::to_value(PolicyKind::ALL.map(crd::definition))?;
    let mut lines = vec![
        "# Reference\n\nEvery field of `weir.dev/v1alpha1`. `weir render reference` writes this page from the types that \
         the CRDs are made from.\nA field in bold is required."
            .to_owned(),
    ];
    let mut listed = Listed::new();
    for (kind, crd) in PolicyKind::ALL.into_iter().zip(all.as_array().into_iter().flatten()) {
        let (root, short) = (&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], crd::short_name(kind));
        lines.push(format!("\n## {kind:?}\n\n{} Its short name is `{short}`.", text(&root["description"])));
        for part in ["spec", "status"] {
            lines.push(format!("\n| `{part}` | Type | Meaning |\n|---|---|---|"));
            rows(&root["properties"][part], ("", &format!("{short}.{part}.")), &mut listed, &mut lines);
        }
    }
    Ok(lines.join("\n") + "\n")
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace('\n', " ").replace('|', "\\|").replace('*', "\\*")
}

fn rows<'a>(parent: &'a Value, (path, home): (&str, &str), listed: &mut Listed<'a>, lines: &mut Vec<String>) {
    for (name, field) in parent["properties"].as_object().into_iter().flatten() {
        let (item, place) = (field.get("items").unwrap_or(field), format!("{path}{name}"));
        let is_required = parent["required"].as_array().is_some_and(|all| all.iter().any(|it| it == name));
        // Kubernetes' own type is known from elsewhere.
        let fields = item.get("properties").filter(|_| name != "conditions");
        let twin = listed.iter().find(|(known, _)| Some(*known) == fields).map(|(_, at)| format!(" As `{at}`."));
        let default = field.get("default").filter(|it| it.is_string() || it.is_number());
        let default = default.map(|it| format!(" The default is `{}`.", it.to_string().trim_matches('"')));
        let meaning =
            [Some(text(&field["description"])), default, twin.clone()].map(Option::unwrap_or_default).concat();
        let bold = if is_required { "**" } else { "" };
        lines.push(format!("| {bold}`{place}`{bold} | {} | {meaning} |", kind(field)));
        if let (Some(fields), None) = (fields, twin) {
            listed.push((fields, format!("{home}{place}")));
            rows(item, (&format!("{place}{}.", if field == item { "" } else { "[]" }), home), listed, lines);
        }
    }
}

fn kind(field: &Value) -> String {
    let bound = |name: &str| field[name].as_f64();
    if let Some(choices) = field["enum"].as_array() {
        let choices = choices.iter().filter(|it| !it.is_null()).map(|it| it.to_string().replace('"', ""));
        return choices.collect::<Vec<_>>().join(", ");
    }
    match (field["type"].as_str(), bound("maxItems"), bound("minimum").zip(bound("maximum"))) {
        (Some("array"), Some(most), _) => format!("list (up to {most}) of {}", kind(&field["items"])),
        (Some("array"), ..) => format!("list of {}", kind(&field["items"])),
        (_, _, Some((least, most))) => format!("{least} to {most}"),
        (name, ..) => name.unwrap_or("integer or string").into(),
    }
}
