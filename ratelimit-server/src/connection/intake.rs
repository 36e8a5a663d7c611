//! How much of a connection is read at a time, and when it is given up.
//!
//! Left alone, h2 reads all that has come before it hands over a call, and so moves a flood into memory. Here it gets a
//! little at a time, and the rest waits in the caller's buffers.
//!
//! That queue is first come, first served. Once it is longer than the callers' deadline, every answer is too late, and
//! refusing a call costs nearly as much as answering it. So the connection is closed, which empties the queue for
//! nothing. The caller makes another, and is answered in time again.

use std::io::Result;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use h2::{Ping, PingPong};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::cancellation::FrameScanner;
use crate::metrics::Metrics;

/// About 200 calls, so that one busy connection does not hold up the others on its thread.
const MAX_TURN_BYTES: usize = 12 << 10;
const MIN_TURN_BYTES: usize = 1 << 10;
/// What all connections' turns add up to, between those two. A call takes 50 times its size while it is answered.
const ROUND_BYTES: usize = 512 << 10;
/// While there is a backlog.
const ASK_EVERY: Duration = Duration::from_millis(20);
const LEAST_PATIENCE: Duration = Duration::from_millis(50);

/// It does not offer vectored writes. Given them, h2 makes a system call for each message over 256 bytes, which most
/// refusals are. Without them, it gathers messages of up to 1 KiB into one write. That doubles the rate of refusals.
pub(super) struct Socket<T> {
    io: T,
    allowed: Arc<AtomicUsize>,
    scanner: FrameScanner,
    reset_stream_ids: Arc<Mutex<Vec<u32>>>,
    /// While the peer does not read its responses, no more requests are read.
    is_write_blocked: bool,
}

pub(super) struct Intake {
    reset_stream_ids: Arc<Mutex<Vec<u32>>>,
    /// The bytes that are left of this turn.
    allowed: Arc<AtomicUsize>,
    /// All of the server's connections, and those with a backlog.
    open: Gauge,
    behind: Gauge,
    is_behind: bool,
    /// When the last ping was sent.
    asked: Instant,
    is_asking: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backlog {
    None,
    /// The socket will wake nobody for it.
    Some,
    Hopeless,
}

pub(super) fn meter<T>(io: T, metrics: &Metrics) -> (Socket<T>, Intake) {
    let (allowed, open) = (Arc::new(AtomicUsize::new(MIN_TURN_BYTES)), metrics.connections.clone());
    open.inc();
    let behind = metrics.backlogged.clone();
    let reset_stream_ids = Arc::default();
    let socket = Socket {
        io,
        allowed: Arc::clone(&allowed),
        scanner: FrameScanner::new(),
        reset_stream_ids: Arc::clone(&reset_stream_ids),
        is_write_blocked: false,
    };
    (
        socket,
        Intake { reset_stream_ids, allowed, open, behind, is_behind: false, asked: Instant::now(), is_asking: false },
    )
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.open.dec();
        self.behind.dec_by(self.is_behind.into());
    }
}

impl Intake {
    /// The streams that the peer has reset since the last call.
    pub fn take_reset_stream_ids(&self) -> Vec<u32> {
        std::mem::take(&mut self.reset_stream_ids.lock())
    }

    /// Ends a turn. `patience` is how long the connection's callers wait.
    pub fn turn(&mut self, pings: &mut PingPong, context: &mut Context, patience: impl Fn() -> Duration) -> Backlog {
        let is_behind = self.allowed.load(Relaxed) == 0;
        if std::mem::replace(&mut self.is_behind, is_behind) != is_behind {
            self.behind.inc_by(if is_behind { 1 } else { -1 });
        }
        // Any of the idle connections may be next, but one that is busy among idle ones need not share with them.
        let sharers = usize::try_from(if is_behind { &self.behind } else { &self.open }.get()).unwrap_or_default();
        self.allowed.store((ROUND_BYTES / sharers.max(1)).clamp(MIN_TURN_BYTES, MAX_TURN_BYTES), Relaxed);
        // An empty socket proves nothing, since the caller's own buffer may be full. But the answer to a ping waits in
        // the same queue as a new call does.
        self.is_asking = self.is_asking && pings.poll_pong(context).is_pending();
        if !is_behind {
            return Backlog::None;
        }
        let waited = self.asked.elapsed();
        if self.is_asking && waited > patience().max(LEAST_PATIENCE) {
            return Backlog::Hopeless;
        }
        if !self.is_asking && waited > ASK_EVERY {
            (self.is_asking, self.asked) = (pings.send_ping(Ping::opaque()).is_ok(), Instant::now());
        }
        Backlog::Some
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Socket<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, into: &mut ReadBuf) -> Poll<Result<()>> {
        let allowed = self.allowed.load(Relaxed);
        if allowed == 0 || self.is_write_blocked {
            return Poll::Pending;
        }
        let mut part = ReadBuf::new(into.initialize_unfilled_to(allowed.min(into.remaining())));
        ready!(Pin::new(&mut self.io).poll_read(context, &mut part))?;
        let length = part.filled().len();
        let Self { scanner, reset_stream_ids, .. } = &mut *self;
        scanner.scan(part.filled(), |stream_id| reset_stream_ids.lock().push(stream_id));
        into.advance(length);
        self.allowed.store(allowed - length, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Socket<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        let result = Pin::new(&mut self.io).poll_write(context, bytes);
        if std::mem::replace(&mut self.is_write_blocked, result.is_pending()) && result.is_ready() {
            // A read that was suspended has registered no waker.
            context.waker().wake_by_ref();
        }
        result
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
