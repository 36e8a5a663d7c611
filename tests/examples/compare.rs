//! Asks a running envoyproxy/ratelimit, and a Weir with the imported policies, about the same random descriptors.
//!
//! `compare FOLDER ADDRESS` takes that server's config folder and its gRPC address. It spends from that server's limits.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_yaml::Value;
use tonic::transport::Endpoint;
use weir_tests::rls::{self, Code, RateLimitResponse, Rls};
use weir_tests::weir;

const CALLS: usize = 20_000;

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| serde_yaml::to_string(value).unwrap_or_default().trim().into(), Into::into)
}

/// A walk down the tree, which now and then takes a wrong key or value, stops short, or goes too far.
fn descriptor(root: &Value, random: &mut StdRng) -> String {
    let (mut node, mut entries) = (root, Vec::new());
    while let Some(next) = node["descriptors"].as_sequence().and_then(|all| all.choose(random)) {
        let mut filler = || ["", "a", "b", "foo", "bar/x", "test1", "ab"].choose(random).copied().unwrap_or_default();
        let written = next.get("value").map_or("*".into(), text);
        let pieces: Vec<_> = written.split('*').collect();
        let value = pieces[1..].iter().fold(pieces[0].to_owned(), |value, piece| value + filler() + piece);
        let (odd, key) = (filler(), text(&next["key"]));
        entries.push(match random.random_range(0..12) {
            0 => format!("other={value}"),
            1 => format!("{key}={odd}{value}"),
            2 => format!("{key}={value}{odd}"),
            _ => format!("{key}={value}"),
        });
        node = if random.random_ratio(1, 10) { &Value::Null } else { next };
    }
    entries.extend((entries.is_empty() || random.random_ratio(1, 20)).then(|| "extra=1".into()));
    entries.join(" ")
}

/// Each descriptor's limit. One of nothing shows as a refusal, with or without its zero.
fn limits(reply: &RateLimitResponse) -> Vec<Option<(u32, i32)>> {
    let each = reply.statuses.iter().map(|status| match &status.current_limit {
        Some(limit) if limit.requests_per_unit > 0 => Some((limit.requests_per_unit, limit.unit)),
        _ => (status.code() == Code::OverLimit).then_some((0, 0)),
    });
    each.collect()
}

#[tokio::main]
async fn main() -> Result<()> {
    let [_, folder, address] = &std::env::args().collect::<Vec<_>>()[..] else { anyhow::bail!("give FOLDER ADDRESS") };
    let ours = Rls::serve(&weir::run(&["import", "ratelimit", "--merge", folder]).await?.success()?, &[]).await?;
    let theirs = Endpoint::from_shared(format!("http://{address}"))?.connect().await?;
    let files = std::fs::read_dir(folder)?.map(|file| Ok(serde_yaml::from_slice(&std::fs::read(file?.path())?)?));
    let (roots, mut random) = (files.collect::<Result<Vec<Value>>>()?, StdRng::seed_from_u64(1));
    let (mut differences, mut limited, mut distinct) = (0, 0, HashSet::new());
    for _ in 0..CALLS {
        let root = roots.choose(&mut random).context("the folder is empty")?;
        let descriptors: Vec<_> = (0..random.random_range(1..=3)).map(|_| descriptor(root, &mut random)).collect();
        let call = rls::call(&text(&root["domain"]), &descriptors.iter().map(String::as_str).collect::<Vec<_>>());
        let (a, b) = (limits(&ours.send(call.clone()).await?), limits(&rls::send(&theirs, call).await?));
        if a != b {
            differences += 1;
            println!("{} {descriptors:?}: Weir has {a:?}, and the other {b:?}", text(&root["domain"]));
        }
        limited += usize::from(b.iter().any(Option::is_some));
        distinct.extend(descriptors);
    }
    println!(
        "{CALLS} calls, {} distinct descriptors, {limited} calls with a limit, {differences} differ",
        distinct.len()
    );
    ensure!(differences == 0, "the servers differ");
    Ok(())
}
