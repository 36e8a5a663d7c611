//! Load for any server of Envoy's rate-limit API. Prints one line of JSON.
//!
//! `cargo run --release -p weir-load -- 127.0.0.1:8081`

mod calls;
mod link;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use hdrhistogram::Histogram;
use mio::{Events, Interest, Poll, Token};

use self::calls::Shape;
use self::link::{Ending, Link};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// With this much unsent, an open loop gives a call up, as a proxy with a full buffer would.
const MAX_UNSENT_BYTES: usize = 64 << 20;

#[derive(Parser)]
#[command(args_override_self = true)]
struct Load {
    /// The server's gRPC port.
    address: SocketAddr,
    #[arg(long, default_value = "5")]
    seconds: f64,
    /// End sooner, after so many.
    #[arg(long, default_value_t = u64::MAX)]
    calls: u64,
    #[arg(long, default_value = "4")]
    connections: usize,
    /// Calls under way on each connection.
    #[arg(long, default_value = "32")]
    in_flight: usize,
    /// An open loop: so many calls a second, whatever the answers. Each is timed from when it was due.
    #[arg(long)]
    rate: Option<f64>,
    /// Give each call this deadline. An answer that misses it counts as late.
    #[arg(long, value_name = "MS")]
    deadline: Option<u64>,
    #[command(flatten)]
    shape: Shape,
}

struct Tally {
    micros: Histogram<u64>,
    refused: u64,
    failed: u64,
    late: u64,
}

struct Run<'a> {
    load: &'a Load,
    poll: Poll,
    links: Vec<Link>,
    sent: u64,
    tally: Tally,
}

impl Run<'_> {
    fn connect(&self, index: usize) -> Result<Link> {
        let address = self.load.address;
        let mut link = Link::open(address, self.load.deadline).with_context(|| format!("cannot reach {address}"))?;
        self.poll.registry().register(&mut link.socket, Token(index), Interest::READABLE | Interest::WRITABLE)?;
        Ok(link)
    }

    fn call(&mut self, index: usize, due: Instant) {
        let (link, number) = (&mut self.links[index], self.sent);
        if link.unsent() < MAX_UNSENT_BYTES {
            link.call(due, |message| self.load.shape.write(number, message));
        } else {
            self.tally.failed += 1;
        }
        self.sent += 1;
    }

    /// Takes in answers, and in a closed loop sends as many calls. A connection that the server closes is made again.
    fn serve(&mut self, index: usize, buffer: &mut [u8]) -> Result<()> {
        let (tally, deadline) = (&mut self.tally, self.load.deadline.map_or(Duration::MAX, Duration::from_millis));
        let read = self.links[index].read(buffer, |took, ending| match ending {
            Ending::Failed => tally.failed += 1,
            _ if took > deadline => tally.late += 1,
            _ => {
                tally.micros.saturating_record(took.as_micros().try_into().unwrap_or(u64::MAX));
                tally.refused += u64::from(ending == Ending::Refused);
            }
        });
        if read.is_err() {
            self.tally.failed += self.links[index].under_way() as u64;
            self.links[index] = self.connect(index)?;
        }
        let now = Instant::now();
        while self.load.rate.is_none()
            && self.links[index].under_way() < self.load.in_flight
            && self.sent < self.load.calls
        {
            self.call(index, now);
        }
        self.links[index].flush();
        Ok(())
    }

    fn run(&mut self, started: Instant) -> Result<()> {
        let (mut events, mut buffer, load) = (Events::with_capacity(1024), vec![0; 256 << 10], self.load);
        while let now = Instant::now()
            && (now - started).as_secs_f64() < load.seconds
            && (self.sent < load.calls || self.links.iter().any(|link| link.under_way() > 0))
        {
            let (first, count) = (self.sent, self.links.len() as u64);
            #[expect(clippy::cast_precision_loss, reason = "no run has 2^53 calls")]
            while let Some(due) = load.rate.map(|rate| started + Duration::from_secs_f64(self.sent as f64 / rate))
                && due <= now
            {
                self.call((self.sent % count).try_into()?, due);
            }
            for number in first..self.sent.min(first + count) {
                self.links[usize::try_from(number % count)?].flush();
            }
            // An open loop spins, since no timer is fine enough.
            self.poll.poll(&mut events, Some(Duration::from_millis(if load.rate.is_some() { 0 } else { 10 })))?;
            if events.is_empty() {
                // Redis may be on this CPU too.
                std::thread::yield_now();
            }
            events.iter().try_for_each(|event| self.serve(event.token().0, &mut buffer))?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let load = Load::parse();
    let tally = Tally { micros: Histogram::new_with_max(100_000_000, 3)?, refused: 0, failed: 0, late: 0 };
    let mut run = Run { load: &load, poll: Poll::new()?, links: Vec::new(), sent: 0, tally };
    run.links = (0..load.connections).map(|index| run.connect(index)).collect::<Result<_>>()?;
    // A connection's start is no part of any call's time.
    std::thread::sleep(Duration::from_millis(50));
    let started = Instant::now();
    run.run(started)?;
    let Tally { micros, refused, failed, late } = run.tally;
    ensure!(!micros.is_empty(), "no call was answered in time; {failed} failed");
    let report = serde_json::json!({
        "per_second": u128::from(micros.len()) * 1_000_000 / started.elapsed().as_micros(),
        "p50_us": micros.value_at_quantile(0.5),
        "p99_us": micros.value_at_quantile(0.99),
        "p999_us": micros.value_at_quantile(0.999),
        "max_us": micros.max(),
        "calls": micros.len(),
        "refused": refused,
        "failed": failed,
        "late": late,
    });
    println!("{report}");
    Ok(())
}
