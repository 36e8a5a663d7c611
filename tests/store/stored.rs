//! What is in Redis.

use anyhow::Result;
use weir_tests::checkout;
use weir_tests::store::Node;

use crate::ONE_AT_A_TIME;
use crate::fleet::{Fleet, PATIENT, edge, rules};

const KINDS: [(&str, &str); 4] = [
    ("token", "tokenBucket: {rate: 1/10year, burst: 9}"),
    ("fixed", "fixedWindow: {rate: 9/10year}"),
    ("sliding", "slidingWindow: {rate: 9/10year}"),
    ("slots", "concurrency: {max: 9, leaseTimeout: 1d}"),
];

#[tokio::test]
async fn key_values_appear_in_no_key_or_value_and_two_prefixes_share_nothing() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start_with(weir_tests::store::VALKEY, "rdbcompression no").await?;
    let descriptors = KINDS.map(|(key, _)| format!("{key}=sk-live-{{1}} \r\n"));
    for prefix in ["one", "two"] {
        let fleet = Fleet::start(1, &rules(&KINDS), &node.url(), &[PATIENT, "--redis-prefix", prefix]).await?;
        assert_eq!(fleet.passes(&edge(&descriptors.each_ref().map(String::as_str)), 12).await?, 9);
    }
    let keys = node.expiring_keys().await?;
    // Only a sample of the counters is recorded in a namespace's usage.
    assert_eq!(keys.iter().filter(|key| !key.contains(":usage:")).count(), 2 * (KINDS.len() + 2), "{keys:?}");
    for key in keys {
        let value: Vec<u8> = node.ask(&format!("DUMP {key}")).await?;
        assert!(key.starts_with("one:1:{") || key.starts_with("two:1:{"), "{key}");
        assert!(!(key + &String::from_utf8_lossy(&value)).contains("sk-live"));
    }
    Ok(())
}

/// The file has the commands that make each key, with binary words in hexadecimal. Its counters last until 2100.
async fn load_stored_keys(node: &Node, name: &str) -> Result<()> {
    let bytes = |word: &str| match word.strip_prefix("0x") {
        Some(hex) => (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect(),
        None => Vec::from(word),
    };
    for line in std::fs::read_to_string(checkout("policy/tests/stored").join(name))?.lines() {
        redis::Cmd::new()
            .arg(line.split(' ').map(bytes).collect::<Vec<_>>())
            .exec_async(&mut node.connect().await?)
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn usage_samples_in_format_1_still_count_against_the_budget() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start_with(weir_tests::store::VALKEY, "maxmemory 4mb").await?;
    load_stored_keys(&node, "redis-v1.txt").await?;
    load_stored_keys(&node, "redis-usage-v1.txt").await?;
    let fleet = Fleet::start(1, &rules(&KINDS), &node.url(), &[PATIENT]).await?;
    // Usage is read when a sampled key is written.
    for key in 0..500 {
        fleet.send(0, &edge(&[&format!("fixed=k{key}")])).await?;
    }
    let serving = fleet.servers[0].daemon.get("/serving");
    weir_tests::until(true, async || Ok(serving.text().await?.contains("exhaustedBudgets"))).await
}

#[tokio::test]
async fn counters_in_format_1_still_count() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let node = Node::start().await?;
    load_stored_keys(&node, "redis-v1.txt").await?;
    let fleet = Fleet::start(1, &rules(&KINDS), &node.url(), &[PATIENT]).await?;
    for (key, left) in [("fixed", 6), ("sliding", 4), ("slots", 7)] {
        assert_eq!(fleet.passes(&edge(&[&format!("{key}=a0")]), 9).await?, left, "{key}");
    }
    let mut look = edge(&["token=a0"]);
    look.descriptors[0].hits_addend.get_or_insert_default().value = 0;
    let reset = fleet.send(0, &look).await?.statuses[0].duration_until_reset.unwrap().seconds;
    let full_at = std::time::UNIX_EPOCH.elapsed()?.as_secs() + reset.cast_unsigned();
    assert!(full_at.abs_diff(4_102_444_800) < 60, "{full_at}");
    Ok(())
}
