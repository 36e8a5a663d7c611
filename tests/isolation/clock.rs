//! A system clock that is wrong when the server starts, and is then corrected.

use std::time::UNIX_EPOCH;

use anyhow::Result;
use tempfile::TempDir;
use tokio::process::Command;
use weir_tests::checkout;
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::envoy::{Config, Envoy};
use weir_tests::policy::{breaker, on};
use weir_tests::process::run;
use weir_tests::shop::Shop;
use weir_tests::weir::{Folder, Server};

use crate::SERIAL_LOCK;

const DAY_SECONDS: u64 = 86_400;

#[tokio::test]
async fn switches_and_daily_windows_follow_a_corrected_clock() -> Result<()> {
    let _guard = SERIAL_LOCK.lock().await;
    let directory = TempDir::new()?;
    let (library, offset_file) = (directory.path().join("clock_offset.so"), directory.path().join("offset"));
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"]).arg(&library);
    run(compiler.arg(checkout("tests/isolation/clock_offset.c")), "").await?.success()?;
    std::fs::write(&offset_file, "")?;

    let policies = on("checkout", "{name: a, limits: [{fixedWindow: {rate: 100/day}}]}")
        + &breaker("bank", "Service/checkout", "trip: {errorPercent: 50}");
    let (cluster, shop, files) = (Cluster::start().await?, Shop::start().await?, Folder::with(&policies)?);
    let _operator = cluster.operator().await?;
    let mut command = cluster.weir(&["serve", "--cluster", "--namespace", NAMESPACE])?;
    command.env("LD_PRELOAD", &library).env("CLOCK_OFFSET_FILE", &offset_file);
    let server = Server::start(command).await?;
    let config = Config::render(files.0.path(), server.grpc, (&["checkout"], shop.address), &[]).await?;
    let envoy = Envoy::start("envoy", &config).await?;
    cluster.apply(&policies).await?;
    cluster.kubectl(&["wait", "-n", "shop", "--for=condition=Ready", "weir", "--all"]).await?;

    // In minutes, rounded.
    let get_window_offset = async || {
        let reset: u64 = envoy.get("/").send().await?.header("x-ratelimit-reset").parse()?;
        anyhow::Ok((DAY_SECONDS - (UNIX_EPOCH.elapsed()?.as_secs() + reset) % DAY_SECONDS + 30) / 60 % (24 * 60))
    };
    assert_eq!(get_window_offset().await?, 120);
    std::fs::remove_file(&offset_file)?;
    assert_eq!(get_window_offset().await?, 0);
    run(&mut cluster.weir(&["breaker", "open", "bank", "-n", "shop", "--for", "15m"])?, "").await?.success()?;
    assert_eq!(envoy.get("/").status().await?, 503);
    Ok(())
}
