//! Costs that are known only afterwards: a check reserves an estimate, and the report settles it.

use std::sync::Arc;

use base64::prelude::*;
use tokio::task::JoinHandle;
use weir_engine::bill::{Bill, Usage};
use weir_engine::breaker::outcome::Report;
use weir_engine::receipt::{Malformed, Receipt};
use weir_engine::rulebook::Rulebook;
use weir_engine::snapshot::Measure;
use weir_engine::step::Charge;
use weir_engine::wire::{entry, metadata};

use crate::call::number;
use crate::limiter::Limiter;
use crate::proto::{RateLimitRequest, RateLimitResponse};

/// Has the proxy measure what the charges' estimates stand for, and bring back their bills.
pub(crate) fn ask(charges: &[Charge], book: &Rulebook, reply: &mut RateLimitResponse) {
    if !charges.iter().any(|charge| charge.is_estimate) {
        return;
    }
    let billed = charges.iter().filter_map(|charge| Some((Bill::of(charge, rand::random)?, charge.rule)));
    let (bills, mut measures): (Vec<_>, Vec<_>) =
        billed.filter_map(|(bill, rule)| Some((bill.encode(), book.rules()[rule].rule.measure()?))).unzip();
    if bills.is_empty() {
        return;
    }
    let headers = measures.extract_if(.., |measure| matches!(measure, Measure::Header(_)));
    let headers: Vec<_> =
        headers.filter_map(|it| if let Measure::Header(name) = it { Some(name.as_str()) } else { None }).collect();
    let fields = [
        (metadata::BILLS, bills.join(".")),
        (metadata::COST_HEADERS, headers.join(" ")),
        (metadata::TOKENS, if measures.is_empty() { "" } else { "true" }.into()),
    ];
    reply.add_fields(fields.into_iter().filter(|(_, text)| !text.is_empty()));
}

fn usage(call: &RateLimitRequest, report: &Report, measure: &Measure) -> Usage {
    let mut counts = call.values(entry::USAGE).flat_map(|text| text.split(u8::is_ascii_whitespace));
    let [input, output, total, events] = std::array::from_fn(|_| number(counts.next()).unwrap_or_default());
    let header = || {
        let Measure::Header(name) = measure else { return None };
        let costs = String::from_utf8(BASE64_STANDARD.decode(call.values(entry::COSTS).next()?).ok()?).ok()?;
        let stated = costs.split(' ').find_map(|pair| pair.strip_prefix(name.as_str())?.strip_prefix('='))?;
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
        stated.parse::<f64>().ok().filter(|&number| number >= 0.0).map(|number| number.ceil() as u64)
    };
    let request_bytes = number(call.values(entry::SIZE).next()).unwrap_or_default();
    Usage {
        request_bytes,
        input,
        output,
        total,
        events,
        header: header(),
        is_whole: report.flags == 0,
        is_error: report.is_refusal(),
    }
}

impl Limiter {
    /// If that takes Redis, the result ends when it is done.
    pub(crate) fn settle(
        self: &Arc<Self>,
        call: &RateLimitRequest,
        report: &Report,
    ) -> Result<Option<JoinHandle<()>>, Malformed> {
        let texts = call.values(entry::BILLS).flat_map(|list| list.split(|&byte| byte == b'.'));
        let bills: Vec<_> = texts.map(Bill::decode).collect::<Result<_, _>>()?;
        let Some(loaded) = self.loaded().filter(|_| !bills.is_empty()) else { return Ok(None) };
        let new = bills.iter().filter(|bill| !loaded.breakers.is_repeat(bill));
        let mut charges: Vec<_> = new
            .filter_map(|bill| loaded.book.settlement(bill, |measure| bill.cost(measure, usage(call, report, measure))))
            .collect();
        if self.shared().is_none() {
            self.run_in_memory(&loaded, &mut charges);
            return Ok(None);
        }
        let limiter = Arc::clone(self);
        Ok(Some(tokio::spawn(async move { limiter.run_alone(&loaded, &mut charges).await })))
    }
}
