//! Times how long a whole fleet takes to refuse, from the report that crosses a breaker's threshold.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use weir_tests::policy::breaker;
use weir_tests::rls::{self, call, metadata};
use weir_tests::store::Node;
use weir_tests::weir::Folder;

const TRIPS: usize = 40;
/// Beside those that trip.
const IDLE_BREAKERS: usize = 1000;
const FAILURES: usize = 20;

async fn measure(trip: &str) -> Result<()> {
    let fields = format!("trip: {{{trip}}}");
    let each =
        (0..TRIPS + IDLE_BREAKERS).map(|index| breaker(&format!("s{index}"), &format!("Service/s{index}"), &fields));
    let (redis, folder) = (Node::start().await?, Folder::with(&each.collect::<String>())?);
    let flags = ["--redis", &redis.url()];
    let servers = try_join_all((0..3).map(|_| folder.serve(&flags))).await?;
    let channels = try_join_all(servers.iter().map(rls::connect)).await?;
    let mut millis = Vec::new();
    for index in 0..TRIPS {
        let check = call("weir.dev/check", &[&format!("target=shop/Service/s{index}>callers")]);
        let mut crossed = Instant::now();
        for channel in channels.iter().cycle().take(FAILURES) {
            let tickets = metadata(&rls::send(channel, check.clone()).await?, "tickets").to_owned();
            ensure!(!tickets.is_empty(), "the breaker tripped too soon");
            crossed = Instant::now();
            rls::send(channel, call("weir.dev/report", &[&format!("tickets={tickets} status=500")])).await?;
        }
        for channel in &channels {
            while rls::passes(channel, &check, 1).await? == 1 {}
        }
        millis.push(crossed.elapsed().as_millis());
    }
    millis.sort_unstable();
    println!("| `{trip}` | {} ms | {} ms |", millis[TRIPS / 2], millis[TRIPS - 1]);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    println!("| Trip | Median | Worst |\n|---|--:|--:|");
    measure("errorPercent: 50").await?;
    measure(&format!("consecutiveErrors: {FAILURES}")).await
}
