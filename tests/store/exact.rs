//! While Redis is healthy, a fleet admits what one server would.

use anyhow::Result;
use futures::future::try_join_all;
use weir_tests::process::Signal;
use weir_tests::rls::{Code, RateLimitResponse};
use weir_tests::store::{Node, PROGRAMS, Shards, VALKEY};
use weir_tests::{QUIET, until};

use crate::ONE_AT_A_TIME;
use crate::fleet::{Fleet, PATIENT, edge, report, rules};

const THOUSANDS: [(&str, &str); 4] = [
    ("token", "tokenBucket: {rate: 1/day, burst: 1000}"),
    ("fixed", "fixedWindow: {rate: 1000/year}"),
    ("sliding", "slidingWindow: {rate: 1000/day}"),
    ("slots", "concurrency: {max: 1000, leaseTimeout: 1h}"),
];

async fn each_limit_is_exact(url: &str) -> Result<()> {
    // Whoever comes in the first 3 s finds room in the queue only for the turns at 0 s and at 4 s.
    let leaky = ("leaky", "leakyBucket: {rate: 1/4s, maxWait: 4999ms}");
    let fleet = Fleet::start(3, &rules(&[THOUSANDS.as_slice(), &[leaky]].concat()), url, &[PATIENT]).await?;
    for (key, _) in THOUSANDS {
        assert_eq!(fleet.crowd(&edge(&[&format!("{key}=a")]), 256, 2000).await?, 1000, "{key}");
    }
    assert_eq!(fleet.crowd(&edge(&["leaky=a"]), 256, 256).await?, 2);
    fleet.never_fell_back().await
}

#[tokio::test]
async fn three_replicas_and_256_callers_admit_exactly_the_limit_on_one_server() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    for program in PROGRAMS {
        each_limit_is_exact(&Node::start_with(program, "").await?.url()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn three_replicas_and_256_callers_admit_exactly_the_limit_on_a_cluster() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    for program in PROGRAMS {
        each_limit_is_exact(&Shards::start(program, 0).await?.url()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn across_slots_one_callers_refusals_do_not_drain_the_limit_that_all_share() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let shards = Shards::start(VALKEY, 0).await?;
    for kind in ["tokenBucket", "slidingWindow", "fixedWindow"] {
        let limits = [5, 10, 100].map(|count| format!("{kind}: {{rate: {count}/year}}"));
        let policies = rules(&[("user", &limits[0]), ("site", &limits[1]), ("region", &limits[2])]);
        let fleet = Fleet::start(2, &policies, &shards.url(), &[PATIENT, "--redis-prefix", kind]).await?;
        for site in 0..6 {
            let by =
                |user| edge(&[&format!("region=r{site}"), &format!("site=s{site}"), &format!("user={user}{site}")]);
            assert_eq!(fleet.crowd(&by("a"), 64, 100).await?, 5, "{kind}");
            assert_eq!(fleet.crowd(&by("b"), 64, 100).await?, 5, "{kind}");
            let refused = fleet.send(0, &by("c")).await?;
            let left: Vec<_> = refused.statuses.iter().map(|status| status.limit_remaining).collect();
            assert_eq!(left, [90, 0, 5], "{kind}");
        }
        fleet.never_fell_back().await?;
    }
    for shard in &shards.0 {
        assert_ne!(shard.expiring_keys().await?, [] as [String; 0]);
    }
    Ok(())
}

#[tokio::test]
async fn five_limits_on_a_cluster_cost_one_round_trip() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let shards = Shards::start(VALKEY, 0).await?;
    let policies = rules(&["a", "b", "c", "d", "e"].map(|key| (key, "tokenBucket: {rate: 10/day}")));
    let fleet = Fleet::start(1, &policies, &shards.url(), &[PATIENT]).await?;
    let calls = async || fleet.metric("weir_store_calls_total", &[]).await;

    // All that is sent is sent before any shard has answered.
    shards.0.iter().try_for_each(|shard| shard.process.signal(Signal::STOP))?;
    let thaw = async {
        tokio::time::sleep(QUIET / 4).await;
        let sent = calls().await;
        shards.0.iter().try_for_each(|shard| shard.process.signal(Signal::CONT))?;
        sent
    };
    let five = edge(&["a=1", "b=2", "c=3", "d=4", "e=5"]);
    let (passed, sent) = tokio::try_join!(fleet.passes(&five, 1), thaw)?;
    assert_eq!((passed, calls().await?), (1, sent));
    assert!((2..=5).contains(&sent));
    fleet.never_fell_back().await
}

/// Times go to the nearest minute, since the fleets are not asked at the same instant.
fn gist(reply: &RateLimitResponse) -> String {
    let statuses: Vec<_> = reply.statuses.iter().map(|it| (it.code, &it.current_limit, it.limit_remaining)).collect();
    let rounded = |number: u64| if number < 30 { number } else { (number + 30) / 60 * 60 };
    let headers: Vec<_> =
        reply.response_headers_to_add.iter().map(|it| (&it.key, it.value.parse().map(rounded))).collect();
    format!("{} {statuses:?} {headers:?} {:?}", reply.overall_code, reply.raw_body)
}

#[tokio::test]
async fn memory_one_server_and_a_cluster_give_the_same_replies_to_the_same_calls() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (node, shards) = (Node::start().await?, Shards::start(VALKEY, 0).await?);
    let limits = [
        ("token", "tokenBucket: {rate: 1/h, burst: 12}"),
        ("sliding", "slidingWindow: {rate: 9/5h}"),
        ("slots", "concurrency: {max: 7, leaseTimeout: 150m}"),
        ("trial", "slidingWindow: {rate: 4/day}"),
    ];
    let policies = rules(&limits).replace("name: trial,", "name: trial, mode: Shadow,");
    let fleets = [
        Fleet::launch(1, &policies, &[]).await?,
        Fleet::start(2, &policies, &node.url(), &[PATIENT]).await?,
        Fleet::start(2, &policies, &shards.url(), &[PATIENT]).await?,
    ];
    let mut refusals = 0;
    for turn in 0..200_usize {
        let pick = |salt: usize, choices: usize| (turn * 31 + salt).pow(2) % 1009 % choices;
        let descriptors = [1, 2].map(|salt| format!("{}={}-{}", limits[pick(salt, 4)].0, turn / 50, pick(salt + 2, 2)));
        let mut call = edge(&[&descriptors[0], &descriptors[1]]);
        call.hits_addend = [1, 1, 2, 3][pick(5, 4)];
        call.descriptors[0].is_negative_hits = pick(6, 9) == 0;
        let replies = try_join_all(fleets.iter().map(|fleet| fleet.send(turn, &call))).await?;
        assert_eq!([&replies[1], &replies[2]].map(gist), [&replies[0]; 2].map(gist), "{turn}: {call:?}");
        refusals += usize::from(replies[0].overall_code() == Code::OverLimit);
    }
    assert!((30..170).contains(&refusals), "{refusals}");
    Ok(())
}

#[tokio::test]
async fn a_report_to_any_replica_frees_one_slot_and_counts_outlast_every_replica() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let (policies, call) = (rules(&[("slots", "concurrency: {max: 2, leaseTimeout: 1h}")]), edge(&["slots=a"]));
    let fleet = Fleet::start(2, &policies, &node.url(), &[PATIENT]).await?;
    let first = fleet.send(0, &call).await?;
    assert_eq!(fleet.passes(&call, 2).await?, 1);
    drop(fleet);

    let fleet = Fleet::start(2, &policies, &node.url(), &[PATIENT]).await?;
    assert_eq!(fleet.passes(&call, 1).await?, 0);
    fleet.passes(&report(&first), 2).await?;
    assert_eq!(fleet.passes(&call, 4).await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_slot_whose_caller_left_before_the_answer_is_freed() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    let (policies, call) = (rules(&[("slots", "concurrency: {max: 1, leaseTimeout: 1h}")]), edge(&["slots=a"]));
    let fleet = Fleet::start(1, &policies, &node.url(), &[PATIENT]).await?;
    node.process.signal(Signal::STOP)?;
    assert!(tokio::time::timeout(QUIET / 8, fleet.send(0, &call)).await.is_err());
    tokio::time::sleep(QUIET / 8).await;
    node.process.signal(Signal::CONT)?;
    until(1, async || fleet.metric("weir_checks_total", &["allowed"]).await).await?;
    until(1, async || fleet.passes(&call, 1).await).await
}
