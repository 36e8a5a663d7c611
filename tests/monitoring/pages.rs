//! The console and the simulation's report in headless Chromium.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;
use weir_tests::client::Call;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::log::Request;
use weir_tests::policy::{breaker, on};
use weir_tests::process::{free_address, run};
use weir_tests::shop::{STATUS, Shop};
use weir_tests::store::Node;
use weir_tests::weir::{self, Folder};
use weir_tests::{checkout, eventually};

const MARKUP: &str = "<img src=x onerror=alert(1)>";
const AS_TEXT: &str = "&lt;img src=x onerror=alert(1)&gt;";
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --hide-scrollbars --enable-logging=stderr";

/// The page as Chromium has it after its scripts have run for a while. It must have loaded with no complaint.
async fn browse(url: &str, name: &str, height: u32) -> Result<String> {
    let (profile, shots) = (Folder::with("")?, std::env::var("SHOTS").ok().filter(|it| !it.is_empty()));
    let picture = shots.map_or_else(|| profile.path("shot.png"), |folder| format!("{folder}/{name}.png"));
    let mut chromium = Command::new("chromium");
    chromium.args(FLAGS.split_whitespace()).args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", profile.path(""))).arg(format!("--window-size=1200,{height}"));
    chromium.args(["--virtual-time-budget=2500", "--dump-dom", &format!("--screenshot={picture}"), url]);
    let ended = run(&mut chromium, "").await.context("cannot run chromium; install it, and put it on PATH")?;
    assert!(!ended.stderr.contains(":CONSOLE"), "{}", ended.stderr);
    assert!(std::fs::metadata(picture)?.len() > 20_000, "the screenshot is nearly blank");
    let page = ended.success()?;
    assert!(page.contains(AS_TEXT) && !page.contains("<img") && !page.contains("://"), "{page}");
    Ok(page)
}

fn has_all(page: &str, texts: &[&str]) -> Result<()> {
    texts.iter().find(|text| !page.contains(**text)).map_or(Ok(()), |text| anyhow::bail!("no {text:?} in {page}"))
}

/// Shoppers, a flood that comes and goes, and a bank that fails for a time.
async fn traffic(envoy: SocketAddr) -> Result<()> {
    let mut pace = tokio::time::interval(Duration::from_millis(20));
    for step in 0_u32.. {
        pace.tick().await;
        let (second, get) = (step / 50 % 20, |host: &str, path: &str| Call::get(envoy, path).host(host));
        let key = if (4..14).contains(&second) && step % 4 > 0 { 0 } else { step };
        get("checkout", "/orders")
            .method("POST")
            .header("x-api-key", format!("sk-live-{:024x}", key + 0x7e21))
            .send()
            .await?;
        get("bank", "/").header(STATUS, if (3..11).contains(&second) { "503" } else { "200" }).send().await?;
        get("catalog", "/search").client([2, 2, 3, 4][step as usize % 4]).send().await?;
        get("recommendations", "/").send().await?;
        if step % 3 == 0 {
            get("reports", "/export").header("x-tenant", MARKUP).send().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_console_shows_rates_breakers_levels_keys_and_the_store() -> Result<()> {
    let (mut store, shop, console) = (Node::start().await?, Shop::start().await?, free_address());
    let mut command = weir::command()?;
    command
        .args(["serve", "--console", &console.to_string(), "--redis", &store.url(), "--policies"])
        .arg(checkout("examples"));
    let mut server = weir::Server::start(command).await?;
    server.daemon.ready().await?;
    let services = ["checkout", "bank", "catalog", "recommendations", "reports"];
    let config = Config::render(&checkout("examples"), server.grpc, (&services, shop.address), &[]).await?;
    let envoy = Envoy::start("envoy", &config).await?;
    tokio::spawn(traffic(envoy.listen));
    let shows =
        async |texts: &[&str]| eventually(async || has_all(&Call::get(console, "/live").text().await?, texts)).await;
    shows(&["ProbesPassed"]).await?;

    let page = browse(&format!("http://{console}/"), "console", 1500).await?;
    let marks = ["<title>Open</title>", "<title>Level 1</title>", "<path class=\"bad\"", "x-api-key=****7e21"];
    has_all(&page, &[&marks[..], &["per-key", "in shadow", "client address=127.0.0.2", ">Redis</strong>"]].concat())?;
    assert!(!page.contains("sk-live") && page.contains("<body class=\"live\""), "the script has not refreshed it");
    assert!(weir::run(&["top", "--console", &console.to_string()]).await?.success()?.contains("****7e21"));

    store.process.kill();
    shows(&["Redis is failing", "<title>Failing</title>"]).await?;
    assert_eq!(Call::get(console, "/").host("evil.example").status().await?, 403);
    assert_eq!(Call::get(console, "/").method("POST").status().await?, 405);
    Ok(())
}

#[tokio::test]
async fn the_report_is_one_file_with_plots() -> Result<()> {
    let rule = "{name: per-agent, key: [{header: user-agent}], limits: [{tokenBucket: {rate: 5/s, burst: 20}}]}";
    let folder = Folder::with(&(on("checkout", rule) + &breaker("checkout", "Service/checkout", "")))?;
    let agents: Vec<_> = (0..300).map(|number| format!("shop-app/{number}")).collect();
    let calm = (0..24_000).zip(agents.iter().cycle()).map(|(step, agent)| {
        let status = if (15_000..17_000).contains(&step) && step % 3 > 0 { 503 } else { 200 };
        Request { agent, status, ..Request::at(step * 25) }
    });
    let mut requests: Vec<_> =
        calm.chain((0..6000).map(|step| Request { agent: MARKUP, ..Request::at(120_000 + step * 10) })).collect();
    requests.sort_by_key(|it| it.millis);
    folder.write("log", requests.iter().map(Request::json).chain(["not a request".into()]).collect::<String>())?;
    let (log, html) = (folder.path("log"), folder.path("report.html"));
    println!(
        "{}",
        weir::run(&["simulate", "--policies", &folder.path(""), "--log", &log, "--html", &html]).await?.success()?
    );
    let page = browse(&format!("file://{html}"), "report", 1400).await?;
    has_all(&page, &["30,000", "<path class=\"bad\"", "<title>Open</title>", "tokenBucket: {rate: 130/s}", "Not read"])
}
