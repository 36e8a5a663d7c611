//! Faults in a seeded order, under traffic through Envoy and edits of the policies.
//!
//! By default each fault happens once. `CHAOS_SECONDS` runs on for so long, two faults at a time, and `CHAOS_SEED` picks
//! another order.
#![cfg(test)]

mod history;
mod world;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use self::history::History;
use self::world::{Fault, LIMITS, World};

fn setting(name: &str) -> Result<u64> {
    std::env::var(name).map_or(Ok(0), |text| text.parse().context(name.to_owned()))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_guarantees_hold_while_every_part_is_killed_frozen_and_restarted() -> Result<()> {
    let (mut random, length) = (StdRng::seed_from_u64(setting("CHAOS_SEED")?), setting("CHAOS_SECONDS")?);
    let (mut world, started, mut due) = (World::start().await?, Instant::now(), Fault::ALL.to_vec());
    let (mut history, mut footprints) = (History::record(world.envoy.listen), Vec::new());
    due.shuffle(&mut random);
    while !due.is_empty() || started.elapsed().as_secs() < length {
        let mut faults = due.pop().map_or_else(|| Fault::ALL.sample(&mut random, 2).copied().collect(), |it| vec![it]);
        faults.sort();
        faults.dedup_by_key(|fault| fault.subject());
        let (began, is_rolling) = (Instant::now(), faults.contains(&Fault::RollServers));
        faults.retain(|&fault| !is_rolling || fault == Fault::RollServers);
        history.upstream_fails(!is_rolling && random.random());
        world.inflict(&faults).await?;
        world.try_edit(random.random_range(LIMITS), random.random_ratio(1, 3)).await;
        tokio::time::sleep(Duration::from_millis(random.random_range(500..4000))).await;
        world.check_probes(&faults).await?;
        if is_rolling {
            history.must_be_exact(began..Instant::now());
        }
        history.upstream_fails(false);
        world.heal(&faults).await?;
        world.check_calm(random.random_range(LIMITS)).await.with_context(|| format!("after {faults:?}"))?;
        footprints.push(world.footprints()?);
        println!(
            "{:4.0?} {faults:?} took {:.1?}; KiB and descriptors: {:?}",
            started.elapsed(),
            began.elapsed(),
            footprints.last()
        );
    }
    history.check().await?;

    // Each process has met every fault by the end of the first pass, or has had time to grow to its size.
    let (early, late) = footprints.split_at((footprints.len() / 4).clamp(Fault::ALL.len() / 2, 2 * Fault::ALL.len()));
    for process in 0..2 {
        let [memory, descriptors] = [0, 1].map(|it| early.iter().map(|all| all[process][it]).max().unwrap());
        let [last_memory, last_descriptors] = late.last().unwrap()[process];
        assert!(last_memory <= memory * 5 / 4 && last_descriptors <= descriptors + 8, "{footprints:?}");
    }
    Ok(())
}
