//! `weir simulate` on made-up logs.

use std::io::Write;

use anyhow::Result;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use weir_tests::log::Request;
use weir_tests::policy::{allow, breaker, on};
use weir_tests::process::Finished;
use weir_tests::weir::{self, Folder};

async fn run(policies: &str, logs: &[(&str, &[u8])], flags: &[&str]) -> Result<Finished> {
    let (folder, files) = (Folder::with(policies)?, Folder::with("")?);
    let mut arguments = vec!["simulate".into(), format!("--policies={}", folder.path(""))];
    for (name, bytes) in logs {
        files.write(name, bytes)?;
        arguments.push(format!("--log={}", files.path(name)));
    }
    weir::run(&arguments.iter().map(String::as_str).chain(flags.iter().copied()).collect::<Vec<_>>()).await
}

async fn outcome(policies: &str, log: &str, flags: &[&str]) -> Result<Value> {
    let ended = run(policies, &[("log", log.as_bytes())], &[&["-ojson"], flags].concat()).await?;
    Ok(serde_json::from_str(&ended.success()?)?)
}

fn per_client(limit: &str) -> String {
    on("checkout", &format!("{{name: a, key: [{{request: ClientIP}}], limits: [{{{limit}}}]}}"))
}

#[tokio::test]
async fn it_names_whom_a_rule_refuses_and_what_it_suggests_refuses_nobody() -> Result<()> {
    let clients: Vec<_> = (0..200).map(|last| format!("10.1.0.{last}")).collect();
    let calm = (0..2000).zip(clients.iter().cycle()).map(|(step, client)| Request { client, ..Request::at(step * 10) });
    let flood = (0..500).map(|step| Request { took: 100, ..Request::at(5500 + step * 2) });
    let requests: Vec<_> = calm.chain(flood).collect();
    let [text, in_json] = [Request::text, Request::json].map(|form| requests.iter().map(form).collect::<String>());
    for (limit, refused, peak) in [
        ("fixedWindow: {rate: 10/s}", 480, 250),
        ("slidingWindow: {rate: 10/s}", 490, 500),
        ("tokenBucket: {rate: 10/s, burst: 20}", 471, 500),
        ("concurrency: {max: 5}", 450, 50),
    ] {
        let found = outcome(&per_client(limit), &text, &[]).await?;
        assert_eq!(found, outcome(&per_client(limit), &in_json, &[]).await?);
        let (rule, advice) = (&found["rules"][0], &found["rules"][0]["limits"][0]);
        assert_eq!(rule["refusedKeys"], json!([{"key": "client address=192.0.2.7", "refused": refused}]), "{limit}");
        assert_eq!((&advice["peak"], &advice["keys"]), (&json!(peak), &json!(201)));
        let with = async |field: &str| outcome(&per_client(advice[field].as_str().unwrap()), &text, &[]).await;
        assert_eq!(with("suggested").await?["refused"], 0);
        assert_eq!(with("suggestedForMost").await?["rules"][0]["refusedKeys"].as_array().unwrap().len(), 1);
    }
    Ok(())
}

#[tokio::test]
async fn a_breaker_trips_when_the_errors_end_and_the_exit_code_says_so() -> Result<()> {
    let policy = breaker("b", "Service/checkout", "trip: {consecutiveErrors: 5}, open: {duration: 10s}");
    let request = |step: i64| Request {
        took: 50,
        status: if (100..110).contains(&step) { 503 } else { 200 },
        ..Request::at(step * 100)
    };
    let log: String = (0..400).map(|step| request(step).text()).collect();
    let found = outcome(&policy, &log, &["--max-trips=1", "--max-refused=25%"]).await?;
    let (start, found) = (found["spanMicros"][0].as_u64().unwrap(), &found["breakers"][0]);
    let moves = found["transitions"].as_array().unwrap().iter();
    let moves: Vec<_> =
        moves.map(|it| format!("{} {}", (it["at"].as_u64().unwrap() - start) / 1000, it["to"])).collect();
    assert_eq!(moves, ["10450 \"Open\"", "20500 \"HalfOpen\"", "20750 \"Closed\""]);
    assert_eq!((&found["refused"], &found["peakErrorPercent"]), (&json!(100), &json!(10)));
    let calmer = breaker("b", "Service/checkout", &format!("trip: {{{}}}", found["suggested"].as_str().unwrap()));
    assert_eq!(outcome(&calmer, &log, &[]).await?["refused"], 0);
    for flag in ["--max-trips=0", "--max-refused=24.9%"] {
        assert_eq!(run(&policy, &[("log", log.as_bytes())], &[flag]).await?.code, Some(3));
    }
    Ok(())
}

#[tokio::test]
async fn logs_are_merged_by_time_however_they_were_saved_and_bad_lines_are_counted_and_explained() -> Result<()> {
    let policy = per_client("fixedWindow: {rate: 3/s}");
    let lines = |first: i64| (0..6000).map(move |step| Request::at(first + step * 500));
    let saved: String =
        lines(0).map(|it| ["[pod/a/istio-proxy] ", it.text().trim_end(), "\r\n\r\n"].concat()).collect();
    let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(lines(100).map(|it| it.json()).collect::<String>().as_bytes())?;
    let tcp = Request::at(0).text().replace("GET / HTTP/1.1", "- - -");
    let bad = format!(
        "starting envoy\nhunter2\n{{\"path\": \n{{\"msg\": 1}}\n{tcp}{}\n[2027-01-04T10:00:00Z] \"GET",
        "x".repeat(3 << 20)
    );
    let (saved, packed) = (format!("\u{feff}{saved}"), packed.finish()?);
    let logs = [("a", saved.as_bytes()), ("b.gz", &packed), ("c", bad.as_bytes())];
    let said = run(&policy, &logs, &[]).await?.success()?;
    for text in [
        "Would refuse 3,000 of 12,000 (25.00%)",
        "c:1, and 1 more like it: it is neither JSON nor",
        "c:3: it is not whole JSON",
        "c:4: it has no start_time",
        "c:5: it is not an HTTP request",
        "c:6: it is over 1 MiB",
        "c:7: it starts as the default text does",
    ] {
        assert!(said.contains(text), "{text}: {said}");
    }
    assert!(!said.contains("hunter2") && !said.contains("replayed late"), "{said}");
    assert_eq!(run(&policy, &logs[2..], &[]).await?.code, Some(1));
    Ok(())
}

#[tokio::test]
async fn it_says_what_the_log_lacks_and_which_lines_went_to_which_target() -> Result<()> {
    let keyed = on("checkout", &format!("{{name: a, key: [{{header: X-Api-Key}}], {}}}", allow(1)));
    let log: String =
        ["checkout", "checkout", "catalog"].map(|host| Request { host, ..Request::at(0) }.json()).concat();
    let found = outcome(&keyed, &log, &[]).await?;
    let notes = found["notes"].to_string();
    assert!(notes.contains("as the field x_api_key") && notes.contains("no policy's target: catalog"), "{notes}");
    assert_eq!(found["refused"], 1);
    assert_eq!(outcome(&keyed, &log, &["--target=checkout"]).await?["refused"], 2);
    assert_eq!(outcome(&keyed, &log, &["--target=Service/checkout=catalog"]).await?["refused"], 0);
    let with_keys = log.replacen("{\"auth", "{\"x-api-key\":\"a\",\"auth", 1);
    assert_eq!(outcome(&keyed, &with_keys, &[]).await?["refused"], 0);
    let gate = run(&keyed, &[("log", log.as_bytes())], &["--target=checkout=nowhere", "--max-refused=1%"]).await?;
    assert_eq!(gate.code, Some(1));
    Ok(())
}

#[tokio::test]
async fn suggestions_hold_for_a_queue_with_a_long_period_and_for_a_short_slow_spell() -> Result<()> {
    let log: String = (0..100).map(|step| Request::at(step * 1000).text()).collect();
    let found = outcome(&per_client("leakyBucket: {rate: 10/hour}"), &log, &[]).await?;
    let suggested = found["rules"][0]["limits"][0]["suggested"].as_str().unwrap();
    assert_eq!(outcome(&per_client(suggested), &log, &[]).await?["refused"], 0, "{suggested}");

    let request =
        |step: i64| Request { took: if (5000..5080).contains(&step) { 90 } else { 5 }, ..Request::at(step * 100) };
    let log: String = (0..10_000).map(|step| request(step).text()).collect();
    let found = outcome(&breaker("b", "Service/checkout", ""), &log, &[]).await?;
    assert_eq!(found["breakers"][0]["suggested"], "errorPercent: 10, slowCalls: {longerThan: 160ms, percent: 50}");
    Ok(())
}

/// A JSON line with these fields in place of its own, or after them.
fn changed(millis: i64, fields: &Value) -> String {
    let mut line: serde_json::Map<_, _> = serde_json::from_str(&Request::at(millis).json()).unwrap();
    line.extend(fields.as_object().unwrap().clone());
    format!("{}\n", Value::from(line))
}

#[tokio::test]
async fn json_is_read_as_proxies_and_log_shippers_write_it() -> Result<()> {
    let rule = |fields: &str| on("checkout", &format!("{{name: a, {fields}}}"));
    let (one, admins) = (rule(&allow(1)), "except: [{jwtClaims: [{name: groups, exact: admin}]}]");
    let both = one.clone() + &one.replace("namespace: shop", "namespace: staging").replace("1/day", "2/day");
    for (policies, fields, refused) in [
        (&one, json!({"upstream_cluster": "outbound|443||checkout.example.com"}), 0),
        (&one, json!({"upstream_cluster": "PassthroughCluster", "authority": "api.example.com"}), 0),
        (&both, json!({"upstream_cluster": null, "authority": "checkout.staging"}), 1),
        (&both, json!({"upstream_cluster": null, "host": "node-7", "timestamp": 7, "status": "info"}), 2),
        (&rule("limits: [{concurrency: {max: 1}}]"), json!({"duration": 3000.5}), 2),
        (&rule(&format!("{admins}, {}", allow(1))), json!({"jwt_groups": ["staff", "admin"]}), 0),
        (&rule(&format!("{admins}, {}", allow(1))), json!({"jwt_groups": ["staff"]}), 2),
    ] {
        let log = [0, 100, 200].map(|millis| changed(millis, &fields)).concat();
        assert_eq!(outcome(policies, &log, &[]).await?["refused"], refused, "{fields}");
    }

    let log = ["/?u=zed", "/?u=amy&u=zed", "/?u=zed&u=zoe"].map(|path| changed(0, &json!({"path": path}))).concat();
    let found = outcome(&rule(&format!("key: [{{query: u}}], {}", allow(1))), &log, &[]).await?;
    assert_eq!(found["rules"][0]["refusedKeys"], json!([{"key": "u=zed", "refused": 2}]));

    let untimed = changed(0, &json!({"upstream_service_time": null}));
    let found = outcome(&breaker("b", "Service/checkout/admin", ""), &untimed, &[]).await?;
    let notes = found["notes"].to_string();
    assert!(notes.contains("field upstream_service_time") && notes.contains("does not name a section"), "{notes}");
    assert_eq!(found["breakers"][0]["suggested"], "errorPercent: 10");
    Ok(())
}
