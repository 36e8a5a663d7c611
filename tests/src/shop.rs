//! The application behind Envoy. It answers every path, over HTTP/1.1, HTTP/2 and gRPC.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::{HeaderMap, HeaderName, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::task::JoinSet;

/// A request with this header gets no answer until [`Shop::release`].
pub const HOLD: &str = "x-shop-hold";
/// Its answer begins at once, and ends at [`Shop::release`].
pub const STREAM: &str = "x-shop-stream";
/// Its answer begins after this many milliseconds.
pub const DELAY: &str = "x-shop-delay";
/// Its answer has this status, or for gRPC this code in its trailers.
pub const STATUS: &str = "x-shop-status";
/// Its answer is cut short.
pub const CUT: &str = "x-shop-cut";
/// Its answer's body is its own number, its method, its headers and its body.
pub const ECHO: &str = "x-shop-echo";
/// Its answer's body is its own body, in pieces of this many bytes.
pub const PARROT: &str = "x-shop-parrot";
/// Its answer's body has this many kilobytes.
pub const SIZE: &str = "x-shop-size";
/// Its answer has the header that this one spells, as `name: value`.
pub const ADD: &str = "x-shop-add";

pub struct Shop {
    pub address: SocketAddr,
    till: Arc<Till>,
    _server: JoinSet<std::io::Result<()>>,
}

#[derive(Default)]
struct Till {
    hits: AtomicUsize,
    status: AtomicU16,
    released: Arc<Notify>,
}

impl Shop {
    pub async fn start() -> Result<Self> {
        Self::start_on(Ipv4Addr::LOCALHOST).await
    }

    pub async fn start_on(ip: Ipv4Addr) -> Result<Self> {
        let listener = TcpListener::bind((ip, 0)).await?;
        let (address, till) = (listener.local_addr()?, Arc::<Till>::default());
        let mut server = JoinSet::new();
        server.spawn(axum::serve(listener, Router::new().fallback(answer).with_state(Arc::clone(&till))).into_future());
        Ok(Self { address, till, _server: server })
    }

    /// How many requests have arrived.
    pub fn hits(&self) -> usize {
        self.till.hits.load(SeqCst)
    }

    /// Gives every answer this status. Zero ends that.
    pub fn answer_with(&self, status: u16) {
        self.till.status.store(status, SeqCst);
    }

    /// Answers the requests that are held now.
    pub fn release(&self) {
        self.till.released.notify_waiters();
    }
}

async fn answer(State(till): State<Arc<Till>>, request: Request) -> Response {
    let added = request.headers().get(ADD).and_then(|text| {
        let (name, value) = text.to_str().ok()?.split_once(": ")?;
        Some((HeaderName::try_from(name).ok()?, http::HeaderValue::try_from(value).ok()?))
    });
    let status = StatusCode::from_u16(till.status.load(SeqCst));
    let mut response = as_asked(&till, request).await;
    response.headers_mut().extend(added);
    *response.status_mut() = status.unwrap_or(response.status());
    response
}

async fn as_asked(till: &Till, request: Request) -> Response {
    let released = Arc::clone(&till.released).notified_owned();
    let hit = till.hits.fetch_add(1, SeqCst);
    let (head, body) = request.into_parts();
    let sent = body.collect().await.map_or_default(http_body_util::Collected::to_bytes);
    let number = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok()?.parse::<u16>().ok());
    if let Some(millis) = number(DELAY) {
        tokio::time::sleep(Duration::from_millis(millis.into())).await;
    }
    if head.headers.contains_key(ECHO) {
        return format!("{hit} {} {:?}\n{}", head.method, head.headers, String::from_utf8_lossy(&sent)).into_response();
    }
    if let Some(kilobytes) = number(SIZE) {
        return "x".repeat(1000 * usize::from(kilobytes)).into_response();
    }
    if let Some(size) = number(PARROT) {
        let pieces: Vec<_> = sent.chunks(size.into()).map(Bytes::copy_from_slice).collect();
        let pieces = stream::iter(pieces).then(|piece| tokio::time::sleep(Duration::from_millis(1)).map(|()| piece));
        let end =
            stream::iter(head.headers.contains_key(STREAM).then_some(released)).then(|it| it.map(|()| Bytes::new()));
        return Body::from_stream(pieces.chain(end).map(Ok::<_, std::io::Error>)).into_response();
    }
    let is_grpc = head.headers.get("content-type").is_some_and(|kind| kind == "application/grpc");
    let kind = [("content-type", if is_grpc { "application/grpc" } else { "application/json" })];
    let first = stream::iter([Ok(Frame::data(Bytes::from_static(&[0; 5])))]);
    let trailers = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), number(STATUS).unwrap_or(0).into())]);
    if head.headers.contains_key(STREAM) {
        let end = stream::once(released).map(move |()| Ok::<_, std::io::Error>(Frame::trailers(trailers.clone())));
        return (kind, Body::new(StreamBody::new(first.chain(end)))).into_response();
    }
    if head.headers.contains_key(HOLD) {
        released.await;
    }
    if head.headers.contains_key(CUT) {
        let cut =
            stream::once(tokio::time::sleep(Duration::from_millis(20))).map(|()| Err(std::io::Error::other("cut")));
        return (kind, Body::new(StreamBody::new(first.chain(cut)))).into_response();
    }
    if is_grpc {
        let body = StreamBody::new(first.chain(stream::iter([Ok(Frame::trailers(trailers))])));
        return (kind, Body::new(body)).into_response();
    }
    let status = number(STATUS).and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or_default();
    (status, kind, "{\"ok\":true}\n").into_response()
}
