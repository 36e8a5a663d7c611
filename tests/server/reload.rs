//! Files that change under a running server.

use std::cell::Cell;

use anyhow::Result;
use futures::future::try_join_all;
use weir_tests::policy::{allow, domain};
use weir_tests::until;

use weir_tests::rls::{Rls, call};

fn rule(key: &str, limits: &str) -> String {
    format!("{{name: {key}, descriptor: [{{key: {key}}}], {limits}}}")
}

#[tokio::test]
async fn an_edit_keeps_what_was_used_whatever_else_moves() -> Result<()> {
    for limit in [
        "tokenBucket: {rate: N/year}",
        "fixedWindow: {rate: N/year}",
        "slidingWindow: {rate: N/h}",
        "concurrency: {max: N}",
    ] {
        let user = |count: &str| rule("user", &format!("limits: [{{{}}}]", limit.replace('N', count)));
        let (rls, call) = (Rls::serve(&domain("edge", &user("5")), &[]).await?, call("edge", &["user=a"]));
        assert_eq!(rls.passes(&call, 6).await?, 5);
        rls.folder.edit(&rls.server, &domain("edge", &format!("{}, {}", rule("new", &allow(1)), user("8")))).await?;
        assert_eq!(rls.passes(&call, 6).await?, 3, "{limit}");
        rls.folder.edit(&rls.server, &domain("edge", &user("2"))).await?;
        assert_eq!((rls.passes(&call, 1).await?, rls.send(call).await?.statuses[0].limit_remaining), (0, 0));
    }
    Ok(())
}

#[tokio::test]
async fn reloading_drops_no_call_and_loses_no_count() -> Result<()> {
    let policy = |round| {
        domain(
            "edge",
            &format!(
                "{}, {}",
                rule("user", "limits: [{slidingWindow: {rate: 9000000/h}}]"),
                rule("other", &allow(round))
            ),
        )
    };
    let (rls, call, done) = (Rls::serve(&policy(1), &[]).await?, call("edge", &["user=a"]), Cell::new(false));
    let edits = async {
        for round in 2..8 {
            rls.folder.edit(&rls.server, &policy(round)).await?;
        }
        done.set(true);
        anyhow::Ok(())
    };
    let caller = async || {
        let mut sent = 0;
        while !done.get() {
            assert_eq!(rls.passes(&call, 1).await?, 1);
            sent += 1;
        }
        anyhow::Ok(sent)
    };
    let ((), sent) = tokio::try_join!(edits, try_join_all((0..8).map(|_| caller())))?;
    assert_eq!(rls.send(call.clone()).await?.statuses[0].limit_remaining, 9_000_000 - sent.iter().sum::<u32>() - 1);
    Ok(())
}

#[tokio::test]
async fn a_file_that_goes_bad_keeps_its_last_good_form_and_blocks_no_other() -> Result<()> {
    let good = domain("edge", &rule("user", &allow(1)));
    let rls = Rls::serve(&good, &[]).await?;
    for (round, bad) in [good.replace("1/day", "1/fortnight"), good.replace(']', "")].iter().enumerate() {
        rls.folder.edit(&rls.server, bad).await?;
        assert!(rls.metric("weir_policy_problems", &[]).await? > 0);
        assert_eq!(rls.passes(&call("edge", &[&format!("user={round}")]), 2).await?, 1);
    }
    rls.server
        .daemon
        .process
        .wait_for_log("policies.yaml:5: shop/edge: spec.rules[0].limits[0].tokenBucket.rate")
        .await?;

    rls.folder.write("more.yml", domain("more", &rule("user", &allow(1))))?;
    until(2, async || rls.metric("weir_policies", &[]).await).await?;
    rls.folder.edit(&rls.server, "# Nothing is left here.\n").await?;
    assert_eq!((rls.metric("weir_policies", &[]).await?, rls.metric("weir_policy_problems", &[]).await?), (1, 0));
    assert_eq!(rls.passes(&call("edge", &["user=0"]), 2).await?, 2);
    Ok(())
}

#[tokio::test]
async fn a_folder_that_vanishes_clears_no_policy() -> Result<()> {
    let rls = Rls::serve(&domain("edge", &rule("user", &allow(1))), &[]).await?;
    let elsewhere = tempfile::tempdir()?;
    std::fs::rename(rls.folder.0.path(), elsewhere.path().join("moved"))?;
    until(1, async || rls.metric("weir_policy_problems", &[]).await).await?;
    assert_eq!(rls.passes(&call("edge", &["user=a"]), 2).await?, 1);
    Ok(())
}
