//! A shop at ten times its capacity, without Weir and with `docs/scenarios/flash-sale.yaml`. It prints the table in
//! `docs/performance.md`, and draws `docs/overload.svg`.

use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use weir_tests::checkout;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::weir::Folder;

/// Both services use one database, with so many connections and so long a query. With the timer's own delay, that
/// is about 200 requests a second.
const DATABASE: (usize, Duration) = (8, Duration::from_millis(39));
const RUSH: std::ops::Range<u32> = 5..25;
const SECONDS: u32 = 30;

/// For each second, the times in milliseconds of the checkouts that succeeded, and of those that were given up.
type Run = Vec<(Vec<u32>, usize)>;

/// Requests a second, of which one in five is a checkout.
fn rate(second: u32) -> u32 {
    if RUSH.contains(&second) { 2000 } else { 100 }
}

async fn run(policies: &str) -> Result<Run> {
    let (listener, database) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(Semaphore::new(DATABASE.0)));
    // A request leaves the queue if its client does, but a query that has begun runs to its end.
    let query = async move || {
        let connection = database.acquire_owned().await;
        _ = tokio::spawn(async move { (sleep(DATABASE.1).await, connection.is_ok()) }).await;
    };
    let (backends, folder) =
        ((["checkout", "recommendations"].as_slice(), listener.local_addr()?), Folder::with(policies)?);
    let mut shop = JoinSet::new();
    shop.spawn(axum::serve(listener, Router::new().fallback(query)).into_future());
    let server = folder.serve(&[]).await?;
    let mut config = Config::render(folder.0.path(), server.grpc, backends, &[]).await?;
    // Envoy gives up for the clients. If they did so themselves, it would close their connections for the resets.
    config.text = config.text.replace("timeout: 0s", "timeout: 1s");
    let envoy = Envoy::start("envoy", &config).await?;

    let mut senders = Vec::new();
    for _ in 0..8 {
        let socket = TcpStream::connect(envoy.listen).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        senders.push(sender);
    }
    let (start, mut calls) = (Instant::now(), JoinSet::new());
    let schedule = (0..SECONDS).flat_map(|second| (0..rate(second)).map(move |nth| (second, nth)));
    for ((second, nth), sender) in schedule.zip(senders.iter().cycle()) {
        let due = start + Duration::from_secs(second.into()) + Duration::from_secs(1) * nth / rate(second);
        sleep_until(due).await;
        let (mut sender, host) = (sender.clone(), if nth % 5 == 0 { "checkout" } else { "recommendations" });
        let request = http::Request::get(format!("http://{host}/{nth}")).body(Empty::<Bytes>::new())?;
        let answer = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            body.collect().await?;
            anyhow::Ok((second, host, head.status.as_u16(), due.elapsed()))
        };
        calls.spawn(answer);
    }
    let mut run: Run = vec![Default::default(); SECONDS as usize];
    for result in calls.join_all().await {
        match result? {
            (second, "checkout", 200, took) => run[second as usize].0.push(took.as_millis().try_into()?),
            (second, "checkout", 504, _) => run[second as usize].1 += 1,
            (_, _, 200 | 429 | 504, _) => {}
            (_, host, status, _) => anyhow::bail!("{host} answered {status}"),
        }
    }
    Ok(run)
}

/// Of the checkouts that were not refused at once. One that was given up counts as the client's patience.
fn p99(seconds: &[(Vec<u32>, usize)]) -> usize {
    let mut times: Vec<_> =
        seconds.iter().flat_map(|(times, late)| [times.clone(), vec![1000; *late]].concat()).collect();
    times.sort_unstable();
    times.get(times.len() * 99 / 100).map_or(0, |&millis| millis as usize)
}

fn plot(runs: &[(&str, &str, Run); 2]) -> Result<String> {
    type Figure = fn(&[(Vec<u32>, usize)]) -> usize;
    let panels: [(&str, usize, Figure); 2] =
        [("Checkout: successes a second", 250, |second| second[0].0.len()), ("Checkout: p99 in ms", 1000, p99)];
    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 290' font-family='sans-serif' font-size='12'>\n\
         <rect width='760' height='290' fill='white'/>\n",
    );
    for ((title, top, figure), left) in panels.into_iter().zip([50, 430]) {
        writeln!(svg, "<g transform='translate({left} 35)'><text y='-15' font-weight='bold'>{title}</text>")?;
        writeln!(svg, "<rect x='{}' width='{}' height='200' fill='#eee'/>", RUSH.start * 10, RUSH.len() * 10)?;
        for step in 0..=5 {
            let (y, value, x) = (200 - step * 40, top * step / 5, step * 60);
            writeln!(
                svg,
                "<path d='M0 {y}h300' stroke='#ccc'/><text x='-6' y='{}' text-anchor='end'>{value}</text>",
                y + 4
            )?;
            writeln!(svg, "<text x='{x}' y='216' text-anchor='middle'>{} s</text>", x / 10)?;
        }
        for ((name, colour, run), x) in runs.iter().zip([0, 100]) {
            let point = |(index, second)| format!("{},{}", index * 10 + 5, 200 - figure(second).min(top) * 200 / top);
            let points: Vec<_> = run.chunks(1).enumerate().map(point).collect();
            writeln!(svg, "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>", points.join(" "))?;
            writeln!(svg, "<text x='{x}' y='240' fill='{colour}' font-weight='bold'>{name}</text>")?;
        }
        svg += "<text x='190' y='240' fill='#666'>Grey: ten times capacity</text></g>\n";
    }
    Ok(svg + "</svg>\n")
}

#[tokio::main]
async fn main() -> Result<()> {
    let policies = std::fs::read_to_string(checkout("docs/scenarios/flash-sale.yaml"))?;
    let runs = [("Without Weir", "#c2410c", run("").await?), ("With Weir", "#1d4ed8", run(&policies).await?)];
    println!("| During the rush | Checkouts a second | p99 |\n|---|--:|--:|");
    for (name, _, run) in &runs {
        let rush = &run[RUSH.start as usize..RUSH.end as usize];
        let successes = rush.iter().map(|(times, _)| times.len()).sum::<usize>() / rush.len();
        println!("| {name} | {successes} | {} ms |", p99(rush));
    }
    Ok(std::fs::write(checkout("docs/overload.svg"), plot(&runs)?)?)
}
