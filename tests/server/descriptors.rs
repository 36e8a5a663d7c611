//! Domain policies, and what a call can ask for.

use anyhow::Result;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use envoy_types::pb::envoy::r#type::v3::RateLimitUnit;
use futures::future::try_join_all;
use weir_tests::policy::{allow, domain, on};

use weir_tests::rls::{Code, RateLimitRequest, Rls, call, connect, limit, metadata, passes};

fn per_user(count: u32) -> String {
    format!("{{name: user, descriptor: [{{key: user}}], {}}}", allow(count))
}

fn costing(hits: u64, descriptor: &str) -> RateLimitRequest {
    let mut call = call("edge", &[descriptor]);
    call.descriptors[0].hits_addend.get_or_insert_default().value = hits;
    call
}

fn with_hits(hits: u32, mut call: RateLimitRequest) -> RateLimitRequest {
    call.hits_addend = hits;
    call
}

async fn answer(rls: &Rls, call: RateLimitRequest) -> Result<(Code, u32)> {
    let reply = rls.send(call).await?;
    Ok((reply.overall_code(), reply.statuses[0].limit_remaining))
}

#[tokio::test]
async fn no_limit_admits_more_than_it_allows_at_any_concurrency() -> Result<()> {
    let limits = [
        "tokenBucket: {rate: 1/day, burst: 500}",
        "fixedWindow: {rate: 500/year}",
        "slidingWindow: {rate: 500/day}",
        "concurrency: {max: 500, leaseTimeout: 1h}",
        "leakyBucket: {rate: 1/year, maxWait: 0s}",
    ];
    let rules = limits
        .iter()
        .enumerate()
        .map(|(i, l)| format!("{{name: r{i}, descriptor: [{{key: k{i}}}], limits: [{{{l}}}]}}"));
    let rls = Rls::serve(&domain("edge", &rules.collect::<Vec<_>>().join(", ")), &["--threads=4"]).await?;
    let channels = try_join_all((0..8).map(|_| connect(&rls.server))).await?;
    for (index, wanted) in [500, 500, 500, 500, 1].into_iter().enumerate() {
        let call = call("edge", &[&format!("k{index}=same")]);
        let passed = try_join_all(channels.iter().cycle().take(64).map(|channel| passes(channel, &call, 16))).await?;
        assert_eq!(passed.iter().sum::<usize>(), wanted, "{}", limits[index]);
    }
    Ok(())
}

#[tokio::test]
async fn each_descriptor_has_a_status_and_a_refusal_spends_from_none() -> Result<()> {
    let site = "{name: site, descriptor: [{key: site}], limits: [{slidingWindow: {rate: 10/h}}]}";
    let rls = Rls::serve(&domain("edge", &format!("{}, {site}", per_user(1))), &[]).await?;
    let both = call("edge", &["site=a", "unknown=x", "user=ada"]);
    assert_eq!(rls.passes(&both, 5).await?, 1);

    let reply = rls.send(both).await?;
    let statuses = reply.statuses.iter().map(|status| {
        let limit = status.current_limit.as_ref().map(|limit| (limit.requests_per_unit, limit.unit()));
        (status.code(), limit, status.limit_remaining, status.duration_until_reset.is_some())
    });
    let wanted = [
        (Code::Ok, Some((10, Unit::Hour)), 9, true),
        (Code::Ok, None, 0, false),
        (Code::OverLimit, Some((1, Unit::Day)), 0, true),
    ];
    assert_eq!(statuses.collect::<Vec<_>>(), wanted);
    assert_eq!((metadata(&reply, "policy"), metadata(&reply, "rule")), ("shop/edge", "user"));
    Ok(())
}

#[tokio::test]
async fn the_most_specific_rule_wins_and_each_value_has_its_own_counter() -> Result<()> {
    let rule = |name, descriptor, count| format!("{{name: {name}, descriptor: [{descriptor}], {}}}", allow(count));
    let rules = [
        per_user(1),
        rule("partner", "{key: user, value: acme}", 2),
        rule("bots", "{key: user, value: 'bot-*-eu'}", 3),
        rule("deep", "{key: user}, {key: path, value: /a}", 4),
        "{name: staff, descriptor: [{key: user, value: root}], unlimited: true}".into(),
    ];
    let rls = Rls::serve(&domain("edge", &rules.join(", ")), &[]).await?;
    for (descriptor, wanted) in [
        ("user=ada", 1),
        ("user=grace", 1),
        ("user=acme", 2),
        ("user=bot-1-eu", 3),
        ("user=bot-2-eu", 3),
        ("user=bot-2-us", 1),
        ("user=ada path=/a", 4),
        ("user=ada path=/b", 6),
        ("user=acme path=/a", 6),
        ("user=root", 6),
    ] {
        assert_eq!(rls.passes(&call("edge", &[descriptor]), 6).await?, wanted, "{descriptor}");
    }
    assert_eq!(rls.passes(&call("other", &["user=ada"]), 2).await?, 2);
    assert_eq!(rls.metric("weir_unclaimed_total", &[]).await?, 2);
    Ok(())
}

#[tokio::test]
async fn hits_come_from_the_descriptor_or_the_call_and_can_be_given_back() -> Result<()> {
    let rls = Rls::serve(&domain("edge", &per_user(100)), &[]).await?;
    assert_eq!(answer(&rls, with_hits(10, call("edge", &["user=a"]))).await?, (Code::Ok, 90));
    assert_eq!(answer(&rls, with_hits(10, costing(30, "user=a"))).await?, (Code::Ok, 60));
    assert_eq!(answer(&rls, costing(0, "user=a")).await?, (Code::Ok, 60));
    assert_eq!(answer(&rls, costing(u64::MAX, "user=a")).await?, (Code::OverLimit, 60));
    for (hits, remaining) in [(15, 75), (u64::MAX, 100)] {
        let mut refund = costing(hits, "user=a");
        refund.descriptors[0].is_negative_hits = true;
        assert_eq!(answer(&rls, refund).await?, (Code::Ok, remaining));
    }
    Ok(())
}

#[tokio::test]
async fn a_cost_known_only_afterwards_is_charged_in_full_even_past_the_budget() -> Result<()> {
    let org = format!("{{name: org, descriptor: [{{key: org}}], {}}}", allow(100));
    for rules in [format!("{}, {org}", per_user(3000)), format!("{org}, {}", per_user(3000))] {
        let rls = Rls::serve(&domain("edge", &rules), &[]).await?;
        let report = call("edge", &["user=a weir.dev/spent=1", "org=b weir.dev/spent=1"]);
        assert_eq!(rls.passes(&with_hits(120, report), 1).await?, 1);
        let reply = rls.send(call("edge", &["user=a", "org=b"])).await?;
        assert_eq!((reply.overall_code(), metadata(&reply, "rule")), (Code::OverLimit, "org"));
        assert_eq!(reply.statuses[0].limit_remaining, 2880);
        // 21 tokens at 100 a day.
        let retry_after = reply.response_headers_to_add.iter().find(|header| header.key == "retry-after").unwrap();
        assert!((18_100..=18_144).contains(&retry_after.value.parse::<u32>()?), "{retry_after:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_descriptors_own_limit_takes_the_place_of_its_rule() -> Result<()> {
    let rls = Rls::serve(&domain("edge", &per_user(1)), &[]).await?;
    for (user, count) in [("user=a", 3), ("user=b", 0), ("unruled=c", 2)] {
        let mut call = call("edge", &[user]);
        call.descriptors[0].limit = Some(limit(count, RateLimitUnit::Year.into()));
        assert_eq!(rls.passes(&call, 5).await?, count as usize);
    }
    Ok(())
}

#[tokio::test]
async fn reporting_a_lease_twice_frees_one_slot() -> Result<()> {
    let rls = Rls::serve(&on("checkout", "{name: slots, limits: [{concurrency: {max: 2}}]}"), &[]).await?;
    let check = call("weir.dev/check", &["target=shop/Service/checkout"]);
    let first = rls.send(check.clone()).await?;
    assert_eq!(rls.passes(&check, 3).await?, 1);
    let report = call("weir.dev/report", &[&format!("lease={}", metadata(&first, "lease"))]);
    assert_eq!(rls.passes(&report, 2).await?, 2);
    assert_eq!(rls.passes(&check, 3).await?, 1);
    assert_eq!((rls.passes(&report, 1).await?, rls.passes(&check, 1).await?), (1, 0));
    Ok(())
}
