//! The last good reply, and who gets it.

use anyhow::Result;
use weir_tests::client::Call;
use weir_tests::shop::{ADD, ECHO};
use weir_tests::{QUIET, until};

use crate::fallbacks::one_rule;
use crate::rig::Rig;

fn policy(level: u8, max_age: &str) -> String {
    let fallback = format!("fallback: [{{stale: {{maxAge: {max_age}}}}}, {{respond: {{body: none}}}}]");
    one_rule(&format!("level: {level}"), &format!("when: {{levelAtLeast: 1, events: [UpstreamError]}}, {fallback}"))
}

impl Rig {
    async fn until_kept(&self, count: u64) -> Result<()> {
        until(count, async || self.metric("weir_kept_replies_total", &[]).await).await
    }
}

#[tokio::test]
async fn a_reply_is_taken_once_shared_by_replicas_and_served_on_an_error_and_by_level_until_it_is_too_old() -> Result<()>
{
    let rig = Rig::start(&policy(0, "10m")).await?;
    let call = |turn| rig.call(turn, "/a?b").header(ECHO, "1").header("user-agent", turn.to_string());
    let good = call(0).text().await?;
    rig.until_kept(1).await?;
    assert_eq!(call(0).passes(20).await?, 20);
    rig.shop.answer_with(502);
    for turn in 0..2 {
        let reply = call(turn).send().await?;
        assert_eq!((reply.status, &reply.body, reply.header("x-weir-degraded")), (200, &good, "soft/a"));
        assert!(reply.header("content-type").starts_with("text/plain") && !reply.header("age").is_empty());
    }
    rig.until_kept(1).await?;
    rig.edit(&policy(1, "10m")).await?;
    let hits = rig.shop.hits();
    assert_eq!([call(0).text().await?, call(1).text().await?], [good.as_str(); 2]);
    assert_eq!(rig.shop.hits(), hits);
    rig.edit(&policy(1, "1s")).await?;
    tokio::time::sleep(QUIET * 2).await;
    assert_eq!(call(0).send().await?.body, "none");
    Ok(())
}

#[tokio::test]
async fn one_callers_reply_never_reaches_another() -> Result<()> {
    let rig = Rig::start(&policy(0, "10m")).await?;
    let names = ["authorization", "cookie", "x-api-key", "x-some-tenant", "accept-language"];
    let call = |turn, name: &str, who: &str| rig.call(turn, &format!("/{turn}")).header(ECHO, "1").header(name, who);
    let public = |turn| call(turn, ADD, "cache-control: public");
    for turn in 0..2 {
        for name in names {
            call(turn, name, "ann").text().await?;
        }
        public(turn).text().await?;
    }
    rig.until_kept(12).await?;
    rig.shop.answer_with(500);
    for turn in 0..2 {
        for name in names {
            assert!(call(turn, name, "ann").text().await?.contains(&format!("\"{name}\": \"ann\"")));
            let others: [Call; 6] = [
                call(turn, name, "bob"),
                call(turn, name, "ann").header(name, "bob"),
                call(turn, name, "ann").client(9),
                call(turn, name, "ann").header("x-forwarded-for", "192.0.2.1"),
                call(turn, name, "ann").method("POST"),
                call(turn, "dnt", "1"),
            ];
            for other in others {
                assert_eq!(other.send().await?.body, "none", "{other:?}");
            }
        }
        assert_eq!(public(turn).client(9).status().await?, 200);
        assert_eq!(public(turn).header("cookie", "a").status().await?, 503);
    }
    Ok(())
}

#[tokio::test]
async fn a_reply_with_a_cookie_no_store_an_unseen_vary_or_a_large_body_is_not_kept() -> Result<()> {
    let rig = Rig::start(&policy(0, "10m")).await?;
    let mut calls = Vec::new();
    for call in rig.both("/") {
        let headers = ["set-cookie: a=b", "cache-control: private, No-Store", "vary: *", "vary: accept, User-Agent"];
        calls.extend(headers.map(|header| call.clone().header(ADD, header)));
        calls.push(call.header(ECHO, "1").post("a".repeat(300_000)).method("GET"));
    }
    for call in &calls {
        call.text().await?;
    }
    rig.call(0, "/other").text().await?;
    rig.until_kept(1).await?;
    rig.shop.answer_with(500);
    for call in &calls {
        assert_ne!(call.status().await?, 200);
    }
    Ok(())
}
