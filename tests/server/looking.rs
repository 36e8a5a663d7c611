//! `weir explain` and `weir top`, on one server's console.

use anyhow::Result;
use serde_json::Value;
use weir_tests::policy::{allow, breaker, degrade, on};
use weir_tests::process::{Process, free_address};
use weir_tests::rls::{Rls, call};
use weir_tests::weir;

async fn serve(policies: &str) -> Result<(Rls, String)> {
    let console = format!("--console={}", free_address());
    Ok((Rls::serve(policies, &[&console]).await?, console))
}

async fn ask(line: &str, console: &str) -> Result<Value> {
    let words: Vec<_> = line.split(' ').chain([console, "-ojson"]).collect();
    Ok(serde_json::from_str(&weir::run(&words).await?.success()?)?)
}

/// A request to a line: its Service, method and path, its verdict, and the rules that act.
const VERDICTS: &str = "
calm GET /made-up  degraded first
calm POST /made-up allowed
calm GET /signal   degraded signal
calm GET /stale    degraded stale
calm PUT /stale    allowed
calm GET /limited  allowed
full GET /signal   refused a
full GET /made-up  degraded a first
full GET /limited  degraded a limited
full GET /detour   refused a
open GET /signal   refused (breaker)
open GET /detour   degraded (breaker) detour";

#[tokio::test]
async fn explain_names_the_one_fallback_that_would_serve_and_counts_none() -> Result<()> {
    let (level, respond) = ("levelAtLeast: 1", "respond: {status: 200}");
    let rules = [
        ("first", "made-up", level, respond),
        ("second", "made-up", level, respond),
        ("signal", "signal", level, "signal: {}"),
        ("stale", "stale", level, "stale: {}"),
        ("detour", "detour", level, "reroute: {service: other, port: 80}"),
        ("limited", "limited", "events: [RateLimited]", respond),
    ];
    let rules = rules.map(|(name, path, when, fallback)| {
        format!(
            "{{name: {name}, match: [{{path: {{prefix: /{path}}}}}], when: {{{when}}}, fallback: [{{{fallback}}}]}}"
        )
    });
    let policies = on("full", &format!("{{name: a, {}}}", allow(1)))
        + &breaker("open", "Service/open", "state: ForcedOpen")
        + &degrade(
            "soft",
            "Service/calm Service/full Service/open",
            &format!("level: 1, rules: [{}]", rules.join(",")),
        );
    let (rls, console) = serve(&policies).await?;
    assert_eq!(rls.passes(&call("weir.dev/check", &["target=shop/Service/full path=/"]), 2).await?, 1);
    for line in VERDICTS.lines().skip(1) {
        let words: Vec<_> = line.split_whitespace().collect();
        let answer =
            ask(&format!("explain {} -X {} {}", words[0], words[1], words[2]), &console).await?["answers"][0].take();
        let acting =
            answer["rules"].as_array().unwrap().iter().filter(|rule| rule["acts"] == true).map(|it| &it["rule"]);
        assert_eq!([&answer["verdict"]].into_iter().chain(acting).collect::<Vec<_>>(), words[3..], "{line}");
    }
    assert_eq!(rls.metric("weir_rule_decisions_total", &["soft"]).await?, 0);
    Ok(())
}

#[tokio::test]
async fn top_blames_only_the_key_that_is_over_and_outlasts_its_server() -> Result<()> {
    let (mut rls, console) = serve(&on("a", &format!("{{name: a, key: [{{query: u}}], {}}}", allow(1)))).await?;
    for query in ["u=zed", "u=amy&u=zed"] {
        rls.send(call("weir.dev/check", &[&format!("target=shop/Service/a path=/?{query}")])).await?;
    }
    let refused = ask("top", &console).await?["mostRefused"].take();
    assert_eq!((refused.as_array().unwrap().len(), &refused[0]["key"]), (1, &"u=zed".into()));
    assert!(refused[0]["requests"].as_f64() <= Some(0.25), "{refused}");
    assert!(ask("top typo", &console).await?["warnings"].to_string().contains("No policy named typo"));

    let mut command = weir::command()?;
    command.args(["top", "--watch", &console]);
    let watching = Process::start(command)?;
    watching.wait_for_log("BUSIEST").await?;
    rls.server.daemon.process.kill();
    watching.wait_for_log("no server replica answers").await?;
    rls.server.daemon.restart().await?;
    rls.passes(&call("weir.dev/check", &["target=shop/Service/a path=/?u=back"]), 1).await?;
    watching.wait_for_log("u=back").await
}
