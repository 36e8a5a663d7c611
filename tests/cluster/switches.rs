//! The incident switches, and the runbook.

use anyhow::Result;
use tokio::process::Command;
use weir_tests::process::{Signal, run};
use weir_tests::{checkout, until};

use crate::ONE_AT_A_TIME;
use crate::site::{Site, items};

const SECRET: &str = "sk-live-4f9a0c1d2e3b4a5968778695";

/// The status of a GET, through each replica.
async fn statuses(site: &Site, host: &str) -> Result<[u16; 2]> {
    Ok([site.envoys[0].get("/").host(host).status().await?, site.envoys[1].get("/").host(host).status().await?])
}

#[tokio::test]
async fn a_switch_is_live_when_its_command_returns_survives_restarts_and_gitops_and_ends_with_no_operator() -> Result<()>
{
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut site = Site::start().await?;
    site.weir("breaker open bank -n shop --for 10m --reason maintenance").await?;
    assert_eq!(statuses(&site, "bank").await?, [503; 2]);
    let row = site.status("bank").await?;
    assert_eq!((&row["state"], &row["switches"][0]["reason"]), (&"ForcedOpen".into(), &"maintenance".into()));
    assert!(site.weir("status -n shop").await?.contains("maintenance (admin)"));

    site.apply_examples(&[]).await?;
    site.apply_examples(&["--server-side", "--force-conflicts", "--field-manager=gitops"]).await?;
    // A bad edit leaves the last good form in force, and the switch on it.
    site.cluster.kubectl(&["patch", "-n", "shop", "wcb/bank", "--type=merge", r#"-p={"spec":{"window":"0"}}"#]).await?;
    site.cluster.condition(("shop", "wcb/bank"), "Accepted", "Invalid").await?;
    site.operator.restart().await?;
    site.servers[0].daemon.restart().await?;
    until([503; 2], async || statuses(&site, "bank").await).await?;
    site.weir("breaker close bank -n shop").await?;
    for _ in 0..10 {
        assert_eq!(site.envoys[0].get("/").host("bank").header("x-shop-status", "500").status().await?, 500);
    }
    site.weir("breaker auto bank -n shop --reason mended").await?;
    assert_eq!(site.status("bank").await?["state"], "Closed");
    until(true, async || Ok(site.events("SwitchOff").await?.contains("breaker closed was ended early: mended")))
        .await?;
    assert_eq!(site.events("SwitchOn").await?.matches("maintenance (admin)").count(), 1);

    assert_eq!(site.order(0, "a").passes(6).await?, 5);
    let degraded = async |site: &Site| {
        anyhow::Ok(
            site.envoys[1].get("/").host("recommendations").send().await?.headers.contains_key("x-weir-degraded"),
        )
    };
    site.weir("degrade recommendations -n shop --level 2 --for 6s").await?;
    site.weir("pause checkout -n shop --for 6s").await?;
    site.operator.process.kill();
    assert_eq!((degraded(&site).await?, site.order(1, "a").status().await?), (true, 200));
    until((false, 429), async || Ok((degraded(&site).await?, site.order(1, "a").status().await?))).await?;
    assert_eq!(site.status("recommendations").await?["state"], "Level 0");

    let unheard = site.try_weir("pause catalog -n shop").await?;
    assert!(unheard.code == Some(1) && unheard.stderr.contains("not every server replica"), "{unheard:?}");
    assert!(unheard.stdout.contains("PerProxy rules"), "{unheard:?}");
    site.operator.restart().await?;
    until("Paused", async || Ok(site.status("catalog").await?["mode"].take())).await?;
    until(true, async || Ok(site.events("SwitchOff").await?.contains("Its time is over: level 2"))).await
}

#[tokio::test]
async fn an_override_touches_one_key_that_is_named_by_value_or_by_id_and_a_reset_happens_once() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut site = Site::start().await?;
    assert_eq!((site.order(0, SECRET).passes(7).await?, site.order(0, "other").passes(6).await?), (5, 5));
    let id = site.json("top -n shop").await?["mostRefused"][0]["id"].as_str().unwrap().to_owned();
    let on = "override checkout -n shop --rule per-key";

    site.weir(&format!("{on} --id {id} --raise 2x")).await?;
    assert_eq!((site.order(1, SECRET).passes(7).await?, site.order(1, "other").passes(1).await?), (5, 0));
    site.weir(&format!("{on} --key {SECRET} --reset")).await?;
    assert_eq!(site.order(0, SECRET).passes(4).await?, 4);
    assert_eq!((site.order(1, SECRET).passes(9).await?, site.order(1, "other").passes(1).await?), (6, 0));
    site.servers[0].daemon.restart().await?;
    until(429, async || site.order(0, "other").status().await).await?;
    assert_eq!(site.order(0, SECRET).passes(2).await?, 0);

    // Neither a question nor a request that Redis misses uses a reset up.
    site.weir(&format!("{on} --key other --reset")).await?;
    let asked = site.json("explain -n shop checkout /orders -X POST -H x-api-key:other").await?;
    assert_eq!(asked["answers"][0]["verdict"], "allowed");
    site.weir(&format!("{on} --key other --reset --end")).await?;
    assert_eq!(site.order(1, "other").status().await?, 429);
    site.weir(&format!("{on} --key other --reset")).await?;
    let is_up = async |site: &Site| site.servers[1].daemon.metric("weir_store_up", &[]).await;
    site.store.process.signal(Signal::STOP)?;
    until(0, async || is_up(&site).await).await?;
    assert_eq!(site.order(1, "other").status().await?, 429);
    site.store.process.signal(Signal::CONT)?;
    until(1, async || is_up(&site).await).await?;
    assert_eq!(site.order(1, "other").passes(6).await?, 5);
    assert!(
        site.weir(&format!("override checkout -n shop --rule gone --id {id} --end")).await?.contains("no such switch")
    );

    site.weir(&format!("{on} --key new --block")).await?;
    let blocked = site.order(1, "new").send().await?;
    assert_eq!((blocked.status, blocked.header("retry-after")), (429, ""));
    assert_eq!(site.order(1, "newer").status().await?, 200);
    site.weir(&format!("{on} --key new --end")).await?;
    assert_eq!(site.order(0, "new").passes(6).await?, 5);
    assert!(!site.cluster.kubectl(&["get", "-n", "shop", "weir,events", "-o", "yaml"]).await?.contains(SECRET));

    for (line, cause) in [
        ("override checkout -n shop --key a --block", "per-key, whole-shop"),
        ("override checkout -n shop --rule whole-shop --block", "say whom to block"),
        ("override checkout -n shop --rule per-key --reset", "in this order: x-api-key"),
        ("override catalog -n shop --key nobody --block", "not an IP address"),
        ("breaker open checkout -n shop", "no CircuitBreakerPolicy checkout in namespace shop"),
        ("pause checkout", "in namespace default"),
        ("pause checkout -n shop --for 31d", "from 1s to 30d"),
    ] {
        let ended = site.try_weir(line).await?;
        assert!(ended.code != Some(0) && ended.stderr.contains(cause), "{ended:?}");
    }
    site.cluster.kubectl(&["annotate", "-n", "shop", "wrl/checkout", "switch.weir.dev/pause=please"]).await?;
    until(true, async || Ok(site.events("SwitchRefused").await?.contains("pause: it does not parse"))).await?;
    assert_eq!(site.order(0, "other").status().await?, 429);
    Ok(())
}

#[tokio::test]
async fn every_command_in_the_runbook_runs() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let site = Site::start().await?;
    let weir = std::path::PathBuf::from(weir_tests::weir::command()?.as_std().get_program());
    let path = std::env::join_paths([weir.parent().unwrap(), &checkout(".tools/bin")])?;
    let page = std::fs::read_to_string(checkout("docs/runbook.md"))?;
    let mut said = String::new();
    for line in page.split("```").filter_map(|block| block.strip_prefix("sh\n")).flat_map(str::lines) {
        let mut shell = Command::new("/bin/sh");
        shell.env_clear().env("PATH", &path).env("KUBECONFIG", site.cluster.kubeconfig()).args(["-c", line]);
        let out = run(shell.env("HOME", site.cluster.kubeconfig().with_file_name("")), "").await?.success()?;
        said.extend(["$ ", line, "\n", &out]);
    }
    println!("{said}");
    assert!(said.contains("ruling Weir out (admin)"), "{said}");
    let status = site.json("status -A").await?;
    let left: Vec<_> =
        items(&status["policies"]).flat_map(|it| items(&it["switches"])).map(|it| &it["reason"]).collect();
    assert_eq!(left, ["their sale", "retries from our own bug"]);
    assert_eq!(site.order(0, "their-key").passes(51).await?, 50);
    Ok(())
}
