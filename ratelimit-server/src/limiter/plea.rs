//! A check that may be degraded: by its level or its breakers, then by its limits, and last by the upstream's answer.

use std::sync::Arc;

use weir_engine::degrade::Trigger;
use weir_engine::wire::header;

use super::check::{Charges, Run};
use super::{Limiter, Loaded, Reply};
use crate::degrade::{Plea, Served};
use crate::proto::RateLimitResponse;
use crate::proto::rate_limit_response::Code;
use crate::reply;

impl Limiter {
    pub(super) async fn degrade(
        self: &Arc<Self>,
        loaded: &Arc<Loaded>,
        plea: &Plea,
        mut charges: Charges,
        mut run: Run,
    ) -> Reply {
        let mut served = self.choose_first(loaded, plea, run.passage.refusal.is_some()).await;
        match served {
            Some((rule, made_up @ Served::Reply { .. })) if run.passage.refusal.is_none() => {
                loaded.breakers.bypass(&mut run.passage);
                self.metrics.refused.inc();
                let mut reply = reply::plain(run.call.descriptors.len());
                made_up.write(loaded, rule, plea.caller, &mut reply);
                return reply.into();
            }
            Some((_, Served::Detour(..))) => loaded.breakers.bypass(&mut run.passage),
            _ => {}
        }
        let is_open = run.passage.refusal.is_some();
        let Reply { response: mut reply, held, receipts } = self.limit(loaded, &mut charges, run).reply().await;
        if reply.overall_code() == Code::OverLimit {
            if !is_open {
                // A request that no wait would help, such as one without its key, is not just rate limited.
                let is_limited = reply.response_headers_to_add.iter().any(|it| it.key == header::RETRY_AFTER);
                served = self.choose(loaded, plea, false, is_limited.then_some(Trigger::RateLimited)).await;
            }
            let Some((_, fallback)) = &served else { return Reply { response: reply, held, receipts } };
            reply = without_refusal(reply, matches!(fallback, Served::Reply { status: 400.., .. }));
        }
        if !matches!(served, Some((_, Served::Reply { .. }))) {
            self.prepare(loaded, plea, served.is_none(), &mut reply);
        }
        if let Some((rule, served)) = served {
            served.write(loaded, rule, plea.caller, &mut reply);
        }
        Reply { response: reply, held, receipts }
    }
}

/// Keeps only the headers that tell a client where it stands.
fn without_refusal(refusal: RateLimitResponse, is_error: bool) -> RateLimitResponse {
    let mut headers = refusal.response_headers_to_add;
    headers.retain(|it| it.key.starts_with(b"x-ratelimit-") || is_error && it.key == header::RETRY_AFTER);
    RateLimitResponse { response_headers_to_add: headers, ..reply::plain(refusal.statuses.len()) }
}
