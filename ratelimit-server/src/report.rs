//! What proxies say of a call after its check: that its answer has begun, and that it is over.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use http::HeaderMap;
use tokio::task::JoinHandle;
use weir_engine::breaker::outcome::Report;
use weir_engine::breaker::ticket::Ticket;
use weir_engine::lease::Lease;
use weir_engine::receipt::{Malformed, Receipt};
use weir_engine::time::Micros;
use weir_engine::wire::entry;

use crate::breakers::Tickets;
use crate::call::{self, BadCall, number};
use crate::limiter::{Answer, Limiter, Receipts};
use crate::proto::RateLimitRequest;
use crate::reply;

fn tickets<'a>(lists: impl Iterator<Item = &'a [u8]>) -> Result<Tickets, Malformed> {
    lists.flat_map(|list| list.split(|&byte| byte == b'.')).map(Ticket::decode).collect()
}

fn outcome(call: &RateLimitRequest) -> Report {
    let value = |key| call.values(key).next();
    let time = |key: &str| {
        let descriptor = call.descriptors.iter().find(|it| it.entries.first().is_some_and(|first| first.key == key))?;
        descriptor.hits_addend.map(Micros::from_millis)
    };
    Report {
        is_final: true,
        status: number(value(entry::STATUS)).filter(|&status| status > 0),
        grpc_code: number(value(entry::GRPC_CODE)),
        flags: number(value(entry::FLAGS)).unwrap_or_default(),
        upload: time(entry::UPLOAD),
        wait: time(entry::WAIT),
        was_refused: value(entry::REFUSED).is_some(),
    }
}

impl Limiter {
    /// Frees a lease's slots, wherever they are. If that takes Redis, the result ends when it is done.
    pub(crate) fn release(&self, lease: &Lease) -> Option<JoinHandle<()>> {
        self.memory.release(lease);
        self.shared()?.release(lease)
    }

    /// For a response that the proxy did not receive, and so will never report.
    pub(crate) fn cancel_receipts(&self, receipts: &Receipts) {
        if let Some(lease) = &receipts.lease {
            self.release(lease);
        }
        self.with_breakers(|breakers| breakers.void(&receipts.tickets));
    }

    pub(crate) fn report(self: &Arc<Self>, call: &RateLimitRequest, headers: &HeaderMap) -> Result<Answer, BadCall> {
        let leases: Vec<_> = call.values(entry::LEASE).map(Lease::decode).collect::<Result<_, _>>()?;
        let tickets = tickets(call.values(entry::TICKETS))?;
        let outcome = outcome(call);
        if !tickets.is_empty() {
            self.with_breakers(|breakers| breakers.report(&tickets, &outcome));
        }
        let mut releases: Vec<_> = leases.iter().filter_map(|lease| self.release(lease)).collect();
        releases.extend(self.settle(call, &outcome)?);
        self.metrics.reports.inc();
        let reply = reply::plain(call.descriptors.len());
        let Some(store) = self.shared().filter(|_| !releases.is_empty()) else { return Ok(Answer::Now(reply, None)) };
        let freeing = tokio::time::timeout(store.budget(call::deadline(headers)), join_all(releases));
        Ok(Answer::Later(freeing.map(|_| reply.into()).boxed()))
    }

    pub(crate) fn begun(&self, headers: &HeaderMap) -> Result<(), Malformed> {
        let value = |name| headers.get(name).map(http::HeaderValue::as_bytes);
        let (tickets, status) = (tickets(value(entry::TICKETS).into_iter())?, number(value(entry::STATUS)));
        self.with_breakers(|breakers| breakers.report(&tickets, &Report { status, ..Report::default() }));
        Ok(())
    }
}
