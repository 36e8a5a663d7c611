//! How many calls a thread starts before it goes round its other tasks.
//!
//! A check on Redis passes through several tasks, and each waits behind all that are ready to run. If thousands of calls
//! were started at once, they would wait out their time for Redis inside the server, and be counted by `failureMode`.
//! So connections take turns. A turn lasts for one round of the thread's tasks, however long Redis takes.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;

const CALLS_AT_ONCE: u16 = 256;

/// One thread's. Each of its connections has a clone.
#[derive(Clone)]
pub(crate) struct Turns {
    places: PollSemaphore,
    /// It stays the same while it waits, since asking for another number starts at the back.
    wanted: Option<u16>,
}

/// It lasts until it is dropped.
pub(super) struct Turn(OwnedSemaphorePermit);

impl Turn {
    /// How many calls it may start. One that has every place may start all that were read, so that none pile up.
    pub fn calls(&self) -> usize {
        Some(self.0.num_permits()).filter(|&places| places < CALLS_AT_ONCE.into()).unwrap_or(usize::MAX)
    }
}

impl Turns {
    pub fn new() -> Self {
        Self { places: PollSemaphore::new(Arc::new(Semaphore::new(CALLS_AT_ONCE.into()))), wanted: None }
    }

    pub(super) fn poll_take(&mut self, context: &mut Context, calls: usize) -> Poll<Option<Turn>> {
        let wanted = *self.wanted.get_or_insert(u16::try_from(calls).unwrap_or(u16::MAX).min(CALLS_AT_ONCE));
        let turn = ready!(self.places.poll_acquire_many(context, wanted.into()));
        self.wanted = None;
        Poll::Ready(turn.map(Turn))
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn connections_wait_in_order_and_keep_their_place_as_more_calls_come() {
        let (thread, context) = (Turns::new(), &mut Context::from_waker(Waker::noop()));
        let [mut first, mut second, mut third] = [(); 3].map(|()| thread.clone());
        let turn = first.poll_take(context, 100_000);
        assert!(matches!(&turn, Poll::Ready(Some(it)) if it.calls() >= 100_000));
        assert!(second.poll_take(context, 200).is_pending());
        assert!(third.poll_take(context, 100).is_pending() && second.poll_take(context, 210).is_pending());
        drop(turn);
        let turn = second.poll_take(context, 220);
        assert!(matches!(&turn, Poll::Ready(Some(it)) if it.calls() == 200));
        assert!(third.poll_take(context, 100).is_pending());
        drop(turn);
        assert!(third.poll_take(context, 100).is_ready());
    }
}
