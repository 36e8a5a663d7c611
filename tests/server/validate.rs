//! `weir validate`.

use std::path::Path;

use anyhow::Result;
use weir_tests::checkout;
use weir_tests::policy::{allow, domain, on};
use weir_tests::process::{Finished, run};
use weir_tests::weir::{self, Folder};

async fn validate(folder: &Path) -> Result<Finished> {
    run(weir::command()?.current_dir(folder).args(["validate", "."]), "").await
}

async fn validate_bytes(bytes: impl AsRef<[u8]>) -> Result<Finished> {
    let folder = Folder::with("")?;
    folder.write(Folder::FILE, bytes)?;
    validate(folder.0.path()).await
}

#[tokio::test]
async fn the_examples_have_no_problems() -> Result<()> {
    assert_eq!(validate(&checkout("examples")).await?.success()?, ".: 7 policies, 10 rules, no problems\n");
    Ok(())
}

#[tokio::test]
async fn every_problem_is_named_with_its_file_line_field_and_cause() -> Result<()> {
    let policy = "\
apiVersion: weir.dev/v1alpha1
kind: RateLimitPolicy
metadata: {name: checkout}
spec:
  targetRefs: [{kind: Service, name: checkout}]
  rules:
    - name: first
      match:
        - path: {regex: '(unclosed'}
      limits:
        - tokenBucket: {rate: 10/fortnight}
    - name: second
      limts: []
mode: Shadow
";
    let ended = validate_bytes(policy).await?;
    assert_eq!(ended.code, Some(1));
    let wanted = [
        "9: default/checkout: spec.rules[0].match[0].path.regex: \"(unclosed\" is not a usable regex: unclosed group",
        "11: default/checkout: spec.rules[0].limits[0].tokenBucket.rate: \"10/fortnight\" is not a rate",
        "12: default/checkout: spec.rules[1].limits: set limits",
        "13: default/checkout: spec.rules[1].limts: unknown field",
        "14: default/checkout: mode: unknown field; should it be under spec?",
    ];
    assert_eq!(ended.stdout.lines().count(), wanted.len(), "{}", ended.stdout);
    for (line, wanted) in ended.stdout.lines().zip(wanted) {
        assert!(line.starts_with(&format!("./policies.yaml:{wanted}")), "{line}");
    }
    Ok(())
}

#[tokio::test]
async fn a_file_as_people_save_it_reads_like_a_clean_one() -> Result<()> {
    let clean = on("checkout", &format!("{{name: a, {}}}", allow(1)));
    let json = serde_yaml::from_str::<serde_json::Value>(&clean)?;
    let others = "---\napiVersion: kuadrant.io/v1\nkind: RateLimitPolicy\n---\napiVersion: v1\nkind: Service\n";
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("# A comment\n---\n---\n{clean}...\n---\n# The end"),
        format!("{others}{clean}"),
        format!("{{apiVersion: v1, kind: List, items: [{json}]}}"),
        format!("{json:#}").replace("  ", "\t"),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let ended = validate_bytes(&bytes).await?;
        assert_eq!(ended.stdout, ".: 1 policy, 1 rule, no problems\n", "{}", String::from_utf8_lossy(&bytes));
    }
    Ok(())
}

#[tokio::test]
async fn what_would_otherwise_limit_nothing_in_silence_is_a_problem() -> Result<()> {
    let clean = on("checkout", &format!("{{name: a, {}}}", allow(1)));
    let replacing =
        |name| domain("a", &format!("{{name: a, descriptor: [{{key: k}}], deny: true, replaces: [{name}]}}"));
    for (text, cause) in [
        (clean.replace("v1alpha1", "v1"), "apiVersion: must be weir.dev/v1alpha1"),
        (clean.replace("RateLimitPolicy", "RatelimitPolicy"), "is not a kind that Weir has"),
        (clean.repeat(2), "also defined at ./policies.yaml:4"),
        (clean.replace("name: a,", "name: a, name: b,"), "name"),
        (clean.replace("1/day", "1/M"), "a minute or a month"),
        (replacing("a"), "rules[0].replaces: no other rule of this policy is named \"a\""),
        (replacing("b"), "rules[0].replaces: no other rule of this policy is named \"b\""),
    ] {
        let ended = validate_bytes(&text).await?;
        assert!(ended.code == Some(1) && ended.stdout.contains(cause), "{cause}: {ended:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_file_past_the_limits_on_size_nesting_or_aliases_is_refused() -> Result<()> {
    let doubling = (0..40).map(|n| format!("a{}: &a{0} [*a{n}, *a{n}]\n", n + 1)).collect::<Vec<_>>().concat();
    for bytes in [vec![b'#'; 33 << 20], vec![b'['; 100_000], format!("a0: &a0 x\n{doubling}").into(), vec![0xff; 9]] {
        let ended = validate_bytes(&bytes).await?;
        assert!(ended.code == Some(1) && ended.stdout.starts_with("./policies.yaml"), "{ended:?}");
    }
    Ok(())
}

#[tokio::test]
async fn regexes_that_would_fill_a_servers_memory_and_a_mapping_that_is_too_wide_are_refused() -> Result<()> {
    let rule = |n| format!("{{name: r{n}, match: [{{path: {{regex: '/{n}(?:[a-z]x?){{1,900}}'}}}}], {}}},", allow(1));
    let fat = |name, rules| on(name, &(0..rules).map(rule).collect::<String>());
    let wide = (0..=10_000).map(|n| format!("k{n}: 1\n")).collect::<Vec<_>>().concat();
    for (text, cause) in [
        (fat("a", 2400), "the policy's regexes take over 128 MiB"),
        (fat("a", 1200) + &fat("b", 1200) + &fat("c", 1200), "shop/c: spec: the policies of namespace shop use"),
        (wide, "may have 10000 keys"),
    ] {
        let ended = validate_bytes(&text).await?;
        assert!(ended.code == Some(1) && ended.stdout.matches(cause).count() == 1, "{ended:?}");
    }
    Ok(())
}
