//! `weir import ratelimit`, and the policies that it prints.

use anyhow::Result;
use serde_json::json;
use weir_tests::process::Finished;
use weir_tests::rls::{Rls, call};
use weir_tests::weir::{self, Folder};

const CONFIG: &str = "
domain: Edge_API
descriptors:
  - {key: user, rate_limit: {name: each, unit: YEAR, requests_per_unit: 2}}
  - {key: user, value: 007, rate_limit: {unlimited: true}}
  - {key: user, value: yes}
  - {key: user, value: banned, rate_limit: {unit: second}}
  - {key: user, value: bot-*, share_threshold: true, rate_limit: {unit: year, requests_per_unit: 3}}
  - {key: user, value: '*-test', shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}
  - key: plan
    value: gold
    detailed_metric: true
    descriptors:
      - key: user
        rate_limit: {unit: year, requests_per_unit: 4, replaces: [{name: each}], shadow_mode: true}
";

async fn import(text: &str, flags: &[&str]) -> Result<Finished> {
    let folder = Folder::with(text)?;
    weir::run(&[&["import", "ratelimit", &folder.path("")], flags].concat()).await
}

#[tokio::test]
async fn globs_unlimited_zero_replaces_shadow_and_shared_thresholds_work_as_they_did() -> Result<()> {
    let rls = Rls::serve(&import(CONFIG, &[]).await?.success()?, &[]).await?;
    for (descriptors, passes) in [
        (&["user=ada"][..], 2),
        (&["user=007"], 6),
        (&["user=7"], 2),
        (&["user=yes"], 6),
        (&["user=banned"], 0),
        (&["user=bot-test"], 3),
        (&["user=bot-2"], 0),
        (&["user=a-test"], 6),
        (&["user=ada", "plan=gold user=ada"], 4),
        (&["plan=gold user=bob", "user=bob"], 4),
        (&["user=bob"], 2),
        (&["plan=gold"], 6),
    ] {
        assert_eq!(rls.passes(&call("Edge_API", descriptors), 6).await?, passes, "{descriptors:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_config_map_or_a_file_from_windows_reads_alike_and_each_loss_is_named() -> Result<()> {
    let plain = import(CONFIG, &["-n", "shop"]).await?;
    for loss in [":4: unit: a year will be", ":10: detailed_metric: is not", ":15: shadow_mode: has no effect under"] {
        assert!(plain.stderr.contains(loss), "{}", plain.stderr);
    }
    let map = json!({"kind": "ConfigMap", "metadata": {"namespace": "shop"}, "data": {"config.yaml": CONFIG}});
    let list = json!({"kind": "List", "items": [{"kind": "Service"}, map]});
    assert_eq!(import(&serde_yaml::to_string(&list)?, &[]).await?.success()?, plain.stdout);
    let saved = format!("\u{feff}---\n# limits{CONFIG}---\n").replace('\n', "\r\n");
    assert_eq!(import(&saved, &["-n", "shop"]).await?.success()?, plain.stdout);

    let bad = import(&CONFIG.replace("unit: second", "unit: fortnight"), &[]).await?;
    assert!(
        bad.code == Some(1) && bad.stdout.is_empty() && bad.stderr.contains("yaml:7: unit: \"fortnight\""),
        "{bad:?}"
    );
    let limit =
        |key: String, more| format!("  - {{key: {key}, rate_limit: {{unit: day, requests_per_unit: 1, {more}}}}}\n");
    let many: String = (0..257).map(|number| limit(format!("k{number}"), "name: each")).collect();
    let wide =
        import(&format!("domain: a\ndescriptors:\n{}{many}", limit("all".into(), "replaces: [{name: each}]")), &[])
            .await?;
    assert!(wide.code == Some(1) && wide.stderr.contains("yaml:3: replaces: it names over 256 limits"), "{wide:?}");
    Ok(())
}

#[tokio::test]
async fn every_shell_gets_completions_for_every_command() -> Result<()> {
    for shell in ["bash", "zsh", "fish"] {
        let script = weir::run(&["completion", shell]).await?.success()?;
        assert!(
            ["override", "ratelimit", "all-namespaces", "reason"].iter().all(|word| script.contains(word)),
            "{shell}"
        );
    }
    Ok(())
}
