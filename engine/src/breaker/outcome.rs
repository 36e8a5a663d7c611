//! Judges a call from what its proxy says of it.

use super::Breaker;
use super::ticket::Ticket;
use crate::time::Micros;

/// Envoy's response flags.
mod flag {
    const NO_HEALTHY_HOST: u64 = 1 << 1;
    pub const TIMEOUT: u64 = 1 << 2;
    const LOCAL_RESET: u64 = 1 << 3;
    const REMOTE_RESET: u64 = 1 << 4;
    const CONNECT_FAILURE: u64 = 1 << 5;
    const CONNECTION_CLOSED: u64 = 1 << 6;
    const RETRIES_SPENT: u64 = 1 << 15;
    const LONGEST_STREAM: u64 = 1 << 19;
    pub const PROTOCOL_ERROR: u64 = 1 << 23;
    const DNS_FAILURE: u64 = 1 << 26;
    pub const UPSTREAM_FAILED: u64 = NO_HEALTHY_HOST
        | TIMEOUT
        | LOCAL_RESET
        | REMOTE_RESET
        | CONNECT_FAILURE
        | CONNECTION_CLOSED
        | LONGEST_STREAM
        | PROTOCOL_ERROR
        | DNS_FAILURE;

    const CLIENT_CLOSED: u64 = 1 << 14;
    const STREAM_IDLE: u64 = 1 << 16;
    const CLIENT_PROTOCOL_ERROR: u64 = 1 << 18;
    const CLIENT_RESET: u64 = 1 << 28;
    pub const CLIENT_LEFT: u64 = CLIENT_CLOSED | STREAM_IDLE | CLIENT_PROTOCOL_ERROR | CLIENT_RESET;

    /// With any other, such as a full connection pool, it was the proxy that refused. Injected delay is no refusal.
    pub const KNOWN: u64 = UPSTREAM_FAILED | CLIENT_LEFT | RETRIES_SPENT | 1 << 9;
}

const DEADLINE_EXCEEDED: u8 = 4;
const SWITCHING_PROTOCOLS: u16 = 101;
/// A caller who leaves sooner than this has not given the upstream a chance.
const FAIR_WAIT: Micros = Micros::SECOND;

/// What a proxy says of a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// False for the note that an answer has begun.
    pub is_final: bool,
    pub status: Option<u16>,
    pub grpc_code: Option<u8>,
    pub flags: u64,
    /// How long it took to send the request to the upstream. `None` if it was never all sent.
    pub upload: Option<Micros>,
    /// From then until the upstream's headers came.
    pub wait: Option<Micros>,
    /// Weir refused it at a later proxy.
    pub was_refused: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "nearly every combination occurs")]
pub struct Outcome {
    /// It is over, and says something of the upstream's health.
    pub counts: bool,
    pub is_over: bool,
    /// The upstream began an answer, good or bad.
    pub is_answered: bool,
    /// Its caller left after a fair wait. It is no error, but goes on looking like a call that hangs.
    pub is_still_owed: bool,
    pub failed: bool,
    pub is_slow: bool,
}

impl Outcome {
    /// Of a call that never reached the upstream.
    pub const VOID: Self =
        Self { counts: false, is_over: true, is_answered: false, is_still_owed: false, failed: false, is_slow: false };

    pub fn is_bad(self) -> bool {
        self.failed || self.is_slow
    }
}

impl Report {
    /// Whether the call was turned down. One that timed out or was left may have cost the upstream as much as any.
    pub fn is_refusal(&self) -> bool {
        self.was_refused || self.status >= Some(400) && self.flags & (flag::TIMEOUT | flag::CLIENT_LEFT) == 0
    }

    pub fn judge(&self, breaker: &Breaker, ticket: Ticket, now: Micros) -> Outcome {
        let (has, age) = (|flags| self.flags & flags != 0, now - ticket.issued);
        // Anybody can send gRPC to an upstream that does not speak it.
        let is_misdirected = has(flag::PROTOCOL_ERROR) && self.grpc_code.is_some() && self.wait.is_none();
        if self.was_refused || is_misdirected || has(!flag::KNOWN) && !has(flag::UPSTREAM_FAILED) {
            return Outcome::VOID;
        }
        // Either side ends a WebSocket by closing it.
        if self.status == Some(SWITCHING_PROTOCOLS) {
            return Outcome { counts: self.is_final, is_over: self.is_final, is_answered: true, ..Outcome::VOID };
        }
        // A caller's own deadline is its way of leaving. As an error, it would let any caller trip the breaker.
        let is_due = ticket.deadline > Micros::ZERO && age.0 >= ticket.deadline.0 / 10 * 9;
        let gave_up = is_due && (has(flag::TIMEOUT) || self.grpc_code == Some(DEADLINE_EXCEEDED));
        let (broke, left) = (has(flag::UPSTREAM_FAILED) && !gave_up, has(flag::CLIENT_LEFT) || gave_up);

        let is_answered = self.wait.is_some() || !broke && !left && self.status.is_some();
        let unanswered_for = self.upload.filter(|_| !is_answered).map_or_default(|upload| age - upload);
        let is_error = match (self.grpc_code, self.status) {
            (Some(code), _) => breaker.grpc_codes.contains(&code),
            (_, status) => breaker.statuses.iter().any(|&(low, high)| status.is_some_and(|it| low <= it && it <= high)),
        };
        let failed = broke || unanswered_for >= breaker.patience() || is_error && is_answered && !gave_up;
        let is_slow = breaker.is_slow(self.wait.unwrap_or(unanswered_for));
        let counts = self.is_final && (failed || is_slow || !left && is_answered);
        let is_still_owed = !counts && unanswered_for >= FAIR_WAIT;
        Outcome { counts, is_over: self.is_final, is_answered, is_still_owed, failed, is_slow }
    }
}
