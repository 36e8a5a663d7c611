//! One HTTP/2 connection.
//!
//! A general gRPC stack costs several times what a decision does: a task for each call, and layers of boxed bodies.
//! So a check that has arrived whole is answered on the connection's own task, and the answers to one read leave in one
//! write. A check that is still arriving gets a task. Every other call, and every malformed check, goes to tonic.

mod cancellation;
mod intake;
mod memory;
mod streams;
mod turns;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use self::intake::Backlog;
pub(crate) use self::memory::{ConnectionBudget, ConnectionMemory};
use self::streams::{Stream, Streams};
use self::turns::Turn;
pub(crate) use self::turns::Turns;
use crate::call;
use crate::limiter::Limiter;

/// Far above use: a refused stream is a check that fails open.
const MAX_STREAMS: u32 = 100_000;
const WINDOW_BYTES: u32 = 16 << 20;
const MAX_HEADER_BYTES: u32 = 16 << 10;
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Services {
    pub limiter: Arc<Limiter>,
    /// Every service, the limiter's included.
    pub tonic: Routes,
}

impl Services {
    /// Once `closing` is cancelled, tells the caller to go elsewhere, and finishes its calls.
    pub async fn serve(
        self,
        io: impl AsyncRead + AsyncWrite + Unpin,
        memory: Arc<ConnectionMemory>,
        mut turns: Turns,
        closing: CancellationToken,
    ) -> Result<(), h2::Error> {
        let mut settings = h2::server::Builder::new();
        settings
            .initial_connection_window_size(WINDOW_BYTES)
            .initial_window_size(WINDOW_BYTES / 8)
            .max_header_list_size(MAX_HEADER_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            // Envoy resets a call whenever its client leaves. At h2's default of 20, a burst of those would close the
            // connection and let every check on it through.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize);
        let (socket, mut intake) = intake::meter(io, &self.limiter.metrics);
        let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, settings.handshake::<_, Bytes>(socket));
        let mut connection = handshake.await.map_err(|_| h2::Reason::SETTINGS_TIMEOUT)??;
        let mut pings = connection.ping_pong().ok_or(h2::Reason::INTERNAL_ERROR)?;
        let (mut closing, mut batch) = (pin!(closing.cancelled().fuse()), Vec::<Stream>::new());
        let mut turn = None;
        let limiter = Arc::clone(&self.limiter);
        let streams = Arc::new(Streams::new(self, memory));
        poll_fn(|context| {
            drop(turn.take());
            if closing.poll_unpin(context).is_ready() {
                connection.graceful_shutdown();
            }
            // Each poll also writes what is waiting, so nothing is answered until all has been accepted.
            let end = loop {
                match connection.poll_accept(context) {
                    Poll::Ready(Some(Ok(stream))) => batch.push(stream),
                    end => break end.map(|result| result.transpose().map(drop)),
                }
            };
            streams.cancel_responses(intake.take_reset_stream_ids());
            if end.is_ready() {
                return end;
            }
            if !streams.memory.update_reservation() {
                limiter.metrics.refused_connections.inc();
                return Poll::Ready(Err(h2::Reason::ENHANCE_YOUR_CALM.into()));
            }
            // In memory, a check is over before the next one starts.
            if limiter.shared().is_some() && !batch.is_empty() {
                turn = ready!(turns.poll_take(context, batch.len()));
            }
            let patience = || batch.last().map_or(Duration::MAX, |(last, _)| call::deadline(last.headers()).into());
            let backlog = intake.turn(&mut pings, context, patience);
            if backlog == Backlog::Hopeless {
                limiter.metrics.shed.inc();
                return Poll::Ready(Err(h2::Reason::ENHANCE_YOUR_CALM.into()));
            }
            if !batch.is_empty() || backlog == Backlog::Some {
                // The turn may have ended within the last call, whose rest comes with the next.
                let whole = batch.len() - usize::from(backlog == Backlog::Some && batch.len() > 1);
                batch
                    .drain(..whole.min(turn.as_ref().map_or(usize::MAX, Turn::calls)))
                    .for_each(|stream| streams.dispatch(stream));
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }
}
