//! What people may look at: the top keys, and how a request would fare. It holds no secret-like key in the clear.

mod explain;
mod top;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use subtle::ConstantTimeEq;
use weir_engine::serving::PASS_HEADER;

pub(crate) use self::top::Top;
use crate::Limiter;
use crate::call::MAX_MESSAGE_BYTES;

pub(crate) fn routes(limiter: &Arc<Limiter>) -> Router {
    let (watched, asked) = (Arc::clone(limiter), Arc::clone(limiter));
    let explain = async move |Json(question)| asked.explain(&question).await.map(Json).ok_or(NOT_READY);
    Router::new()
        .route("/top", get(async move || Json(watched.top.keys(watched.clock.now()))))
        .route("/explain", post(explain).layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES)))
}

const NOT_READY: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "no policies have been loaded yet\n");

/// The same, for a port that anybody can reach.
pub(crate) fn guarded(limiter: &Arc<Limiter>, pass: Arc<str>) -> Router {
    routes(limiter).route_layer(from_fn(move |request: Request, next: Next| {
        let shown = request.headers().get(PASS_HEADER).map_or(&[][..], http::HeaderValue::as_bytes);
        let may_look = bool::from(shown.ct_eq(pass.as_bytes()));
        async move {
            if may_look {
                next.run(request).await
            } else {
                (StatusCode::FORBIDDEN, "use weir top or weir explain\n").into_response()
            }
        }
    }))
}
