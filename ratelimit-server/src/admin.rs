//! Probes and metrics over HTTP. Nothing here changes anything.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::Json;
pub use axum::Router;
use axum::http::{StatusCode, Uri, header};
use axum::routing::get;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use crate::{Limiter, inspect};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What `/readyz` says. It starts out unready.
#[derive(Clone, Default)]
pub struct Readiness(Arc<AtomicBool>);

impl Readiness {
    pub fn set(&self, ready: bool) {
        self.0.store(ready, Relaxed);
    }
}

/// `/serving`, where the operator asks what this replica has in force, and for whoever has `pass`, the keys.
pub fn serving(limiter: Arc<Limiter>, replica: String, pass: &str) -> Router {
    let routes = inspect::guarded(&limiter, pass.into());
    let get_status = async move |uri: Uri| {
        let since = uri.query().and_then(|query| query.strip_prefix("since=")?.parse().ok());
        Json(limiter.serving(replica, since))
    };
    routes.route("/serving", get(get_status))
}

/// Serves `/healthz`, `/readyz` and `/metrics`, beside `others`.
pub async fn serve(listener: TcpListener, registry: Registry, readiness: Readiness, others: Router) -> io::Result<()> {
    let registry = Arc::new(registry);
    let ready = async move || {
        if readiness.0.load(Relaxed) {
            (StatusCode::OK, "ready\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
        }
    };
    let metrics = async move || {
        let mut text = String::new();
        encode(&mut text, &registry).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
        Ok::<_, StatusCode>(([(header::CONTENT_TYPE, OPEN_METRICS)], text))
    };
    let routes =
        others.route("/healthz", get(async || "ok\n")).route("/readyz", get(ready)).route("/metrics", get(metrics));
    axum::serve(listener, routes).await
}
