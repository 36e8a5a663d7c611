//! A page that shows what this replica is doing. Nothing here changes anything.

mod history;
mod view;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use http::uri::Authority;
use http::{StatusCode, header};
use parking_lot::Mutex;
use tokio::net::TcpListener;

use self::history::History;
use crate::{Limiter, inspect};

pub async fn serve(listener: TcpListener, limiter: Arc<Limiter>, replica: String) -> io::Result<()> {
    let history = Arc::new(Mutex::new(History::default()));
    let live = {
        let (history, limiter) = (Arc::clone(&history), Arc::clone(&limiter));
        move || view::live(&limiter, &history.lock())
    };
    let whole = live.clone();
    let script = ([(header::CONTENT_TYPE, "text/javascript")], include_str!("console/refresh.js"));
    let mut routes: Router = inspect::routes(&limiter)
        .route("/", get(async move || Html(view::page(&replica, &whole()))))
        .route("/live", get(async move || Html(live().into_string())))
        .route("/refresh.js", get(async move || script));
    if listener.local_addr()?.ip().is_loopback() {
        routes = routes.layer(from_fn(by_address_only));
    }
    let record = async {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            seconds.tick().await;
            history.lock().record(&limiter);
        }
    };
    tokio::select! {
        result = axum::serve(listener, routes) => result,
        never = record => never,
    }
}

/// Otherwise any website could point a name of its own at loopback, and read the console through a visitor's browser.
async fn by_address_only(request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if host.is_some_and(|it| it.host() == "localhost" || it.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()) {
        next.run(request).await
    } else {
        (StatusCode::FORBIDDEN, "open the console as localhost, or by its address\n").into_response()
    }
}
