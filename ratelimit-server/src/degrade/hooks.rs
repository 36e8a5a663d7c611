//! What a proxy's script posts after the check: a good reply to keep, and an error that needs a fallback.

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use weir_engine::degrade::Relief;
use weir_engine::time::Micros;

use super::shelf::Kept;
use super::{Asker, Served};
use crate::limiter::{Limiter, Loaded};
use crate::proto::rate_limit_response::HeaderValue;

const MAX_BODY_BYTES: usize = 256 << 10;
/// The script waits 250 ms.
const PATIENCE: Micros = Micros::from_millis(250);

pub(crate) fn routes(limiter: Arc<Limiter>) -> Router {
    let routes = Router::new().route("/weir.dev/keep", post(keep)).route("/weir.dev/rescue", post(rescue));
    routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(limiter)
}

/// Names a rule and a request, for the script to bring back.
pub(super) fn token(rule: u64, asker: &Asker) -> String {
    let [own, public] = asker.names.unwrap_or_default();
    format!("{rule:x}.{own:x}.{public:x}.{}.{}", u8::from(asker.may_succeed), u8::from(asker.is_head))
}

fn read_token<'a>(headers: &HeaderMap, loaded: &'a Loaded) -> Option<(usize, &'a Relief, Asker)> {
    let numbers = headers.get("token")?.to_str().ok()?.split('.').map(|part| u128::from_str_radix(part, 16).ok());
    let [rule, own, public, may_succeed, is_head] = numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
    let rule = loaded.book.relief(rule.try_into().ok()?)?;
    let asker = Asker {
        names: (own != 0).then_some([own, public]),
        may_succeed: may_succeed != 0,
        is_head: is_head != 0,
        ..Asker::default()
    };
    Some((rule, loaded.book.rules()[rule].rule.relief()?, asker))
}

async fn keep(State(limiter): State<Arc<Limiter>>, headers: HeaderMap, body: Bytes) -> StatusCode {
    let kept = async {
        let loaded = limiter.loaded()?;
        let (rule, _, asker) = read_token(&headers, &loaded)?;
        let fields = headers.iter().filter_map(|(name, value)| {
            let key = name.as_str().strip_prefix("kept-")?.to_owned().into();
            Some(HeaderValue { key, value: value.to_str().ok()?.to_owned().into() })
        });
        // A copy, since the body may be a small part of a large buffer.
        let kept = Kept { micros: loaded.breakers.now().0, headers: fields.collect(), body: body.to_vec().into() };
        let (name, policy) =
            (asker.names?[usize::from(headers.contains_key("public"))], &loaded.book.rules()[rule].policy);
        let max_age = policy.rules.iter().filter_map(|rule| rule.relief()?.keeps_for()).max()?;
        limiter.shelf.keep((&loaded.book.rules()[rule]).into(), name, kept, max_age).await;
        limiter.metrics.kept.inc();
        Some(())
    };
    kept.await.map_or(StatusCode::BAD_REQUEST, |()| StatusCode::OK)
}

async fn rescue(State(limiter): State<Arc<Limiter>>, headers: HeaderMap) -> Response {
    let reply = async {
        let loaded = limiter.loaded()?;
        let (rule, _, asker) = read_token(&headers, &loaded)?;
        let patience = limiter.shared().map_or_default(|store| store.budget(PATIENCE));
        let Served::Reply { status, headers, body, .. } = limiter.relieve(&loaded, rule, &asker, patience).await?
        else {
            return None;
        };
        let body = if asker.is_head { Bytes::new() } else { body };
        let head = Response::builder().header("x-weir-status", status).header("cache-control", "no-store");
        let head = head.header("x-weir-degraded", super::label(&loaded.book.rules()[rule]));
        headers.iter().fold(head, |head, it| head.header(&*it.key, &*it.value)).body(body.into()).ok()
    };
    reply.await.unwrap_or_else(|| StatusCode::OK.into_response())
}
