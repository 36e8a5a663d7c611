//! `weir simulate` on what real Envoy logged, against what the live server did.

use std::time::Duration;

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use weir_tests::envoy::{Config, add_access_log};
use weir_tests::policy::on;
use weir_tests::until;
use weir_tests::weir::{self, Folder};

use crate::stack::each_with;

const REQUESTS: usize = 3000;

#[tokio::test]
async fn it_predicts_the_live_servers_refusals_within_one_percent_from_text_and_from_json() -> Result<()> {
    let policies = on(
        "checkout",
        "{name: bucket, key: [{header: user-agent}], match: [{path: {prefix: /orders}}], \
           limits: [{tokenBucket: {rate: 10/s, burst: 15}}]}, \
         {name: window, key: [{query: user}], match: [{path: {prefix: /search}}], limits: [{slidingWindow: {rate: 20/2s}}]}",
    ) + &on(
        "catalog",
        "{name: quota, key: [{request: ClientIP}], limits: [{fixedWindow: {rate: 100/year}}]}",
    );
    let logs = Folder::with("")?;
    let fields = json!({
        "start_time": "%START_TIME%", "method": "%REQ(:METHOD)%", "path": "%REQ(:PATH)%", "duration": "%DURATION%",
        "authority": "%REQ(:AUTHORITY)%", "user_agent": "%REQ(USER-AGENT)%", "response_code": "%RESPONSE_CODE%",
        "downstream_remote_address": "%DOWNSTREAM_REMOTE_ADDRESS%",
    });
    let log = |config: &mut Config| {
        config.edit(|config| {
            for (name, format) in [("text", None), ("json", Some(json!({"json_format": fields})))] {
                logs.write(name, "").unwrap();
                add_access_log(config, &logs.path(name), format.as_ref());
            }
        })
    };
    each_with(&policies, &["--trusted-hops=1"], log, async |stack| {
        let (mut random, mut pace) = (StdRng::seed_from_u64(7), tokio::time::interval(Duration::from_millis(2)));
        let mut live = 0_u64;
        for _ in 0..REQUESTS {
            let who = random.random_range(0..9).min(random.random_range(0..9));
            let (host, path) =
                [("checkout", "/orders/1"), ("checkout", "/search"), ("catalog", "/")][random.random_range(0..3)];
            let call =
                stack.get(&format!("{path}?user={who}")).host(host).header("user-agent", format!("app \"{who}\" \"x"));
            pace.tick().await;
            live += u64::from(call.header("x-forwarded-for", format!("192.0.2.{who}")).status().await? == 429);
        }
        assert!(live > 500, "{live}");
        for name in ["text", "json"] {
            until(REQUESTS, async || Ok(std::fs::read_to_string(logs.path(name))?.lines().count())).await?;
            let flags = [
                "simulate",
                "-ojson",
                "--trusted-hops=1",
                "--policies",
                &stack.folder.path(""),
                "--log",
                &logs.path(name),
            ];
            let outcome: Value = serde_json::from_str(&weir::run(&flags).await?.success()?)?;
            let predicted = outcome["refused"].as_u64().unwrap();
            println!("{name}: {predicted} predicted, {live} live");
            assert!(
                outcome["requests"] == REQUESTS && predicted.abs_diff(live) * 100 <= live,
                "{live} live: {outcome}"
            );
        }
        Ok(())
    })
    .await
}
