//! The streams of one connection, from a request's headers to its response.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures::future::{Either, select};
use futures::{StreamExt, stream};
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use prost::Message;
use tokio::time::timeout;
use tonic::Status;
use tower_service::Service;
use weir_engine::wire::{BEGUN_PATH, CHECK_DOMAIN};

use super::Services;
use super::cancellation::SentReceipts;
use super::memory::{Allocation, ConnectionMemory};
use crate::call::MAX_MESSAGE_BYTES;
use crate::limiter::{Answer, Receipts, Reply};
use crate::proto::{RateLimitRequest, RateLimitResponse};
use crate::reply;

const CHECK_PATH: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
/// Before each gRPC message: whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// The key and the length that precede the domain, which is a request's first field.
const DOMAIN_OFFSET: usize = PREFIX_BYTES + 2;
/// From a request's headers to the end of its body.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// The state of a stream in h2, and of its task.
const STREAM_BYTES: usize = 2 << 10;
const HEADER_ENTRY_BYTES: usize = 128;
/// A response body from this size on is sent from its shared buffer, and is not copied.
const MIN_SHARED_BODY_BYTES: usize = 1 << 10;
const RAW_BODY_FIELD: u32 = 5;

pub(super) type Stream = (Request<RecvStream>, SendResponse<Bytes>);

pub(super) struct Streams {
    pub services: Services,
    pub memory: Arc<ConnectionMemory>,
    sent_receipts: Mutex<SentReceipts>,
}

/// Response bytes that count against the connection until h2 has written or discarded them.
struct ResponseBuffer {
    bytes: Vec<u8>,
    _allocation: Allocation,
}

impl AsRef<[u8]> for ResponseBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

enum CheckBody {
    /// It is complete, or long enough to show that it is invalid.
    Received(Bytes, Option<Allocation>),
    TooLarge,
}

impl Streams {
    pub fn new(services: Services, memory: Arc<ConnectionMemory>) -> Self {
        Self { services, memory, sent_receipts: Mutex::default() }
    }

    /// Releases what the responses on `reset_stream_ids` had issued.
    pub fn cancel_responses(&self, reset_stream_ids: Vec<u32>) {
        let mut sent_receipts = self.sent_receipts.lock();
        for receipts in reset_stream_ids.into_iter().filter_map(|stream_id| sent_receipts.remove(stream_id)) {
            self.services.limiter.cancel_receipts(&receipts);
        }
        sent_receipts.prune(|bytes| self.memory.update_receipt_budget(bytes));
    }

    pub fn dispatch(self: &Arc<Self>, (mut request, mut respond): Stream) {
        let is_check = request.uri().path() == CHECK_PATH;
        if !is_check && request.uri().path() == BEGUN_PATH {
            let mut head = Response::new(());
            *head.status_mut() =
                self.services.limiter.begun(request.headers()).map_or(StatusCode::BAD_REQUEST, |()| StatusCode::OK);
            _ = respond.send_response(head, true);
            return;
        }
        let first = match request.body_mut().poll_data(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(Ok(first))) => first,
            _ => Bytes::new(),
        };
        if is_check
            && request.body().is_end_stream()
            && let Some(call) = decode_message(&first)
        {
            return self.handle_check(call, first.len(), request.headers(), respond);
        }
        let header_bytes = request.headers().values().map(|value| HEADER_ENTRY_BYTES + value.len()).sum::<usize>();
        let allocation = self.memory.allocate(STREAM_BYTES + header_bytes + first.len());
        // A slice would keep the whole read buffer alive.
        let first = Bytes::copy_from_slice(&first);
        let streams = Arc::clone(self);
        tokio::spawn(async move {
            let _allocation = allocation;
            _ = request.body_mut().flow_control().release_capacity(first.len());
            if is_check {
                streams.serve_split_check(first, (request, respond)).await
            } else {
                Box::pin(streams.serve_with_tonic(first, (request, respond))).await
            }
        });
    }

    fn handle_check(
        self: &Arc<Self>,
        call: RateLimitRequest,
        bytes: usize,
        headers: &HeaderMap,
        mut respond: SendResponse<Bytes>,
    ) {
        let bytes = bytes + call.count_decoded_bytes();
        match self.services.limiter.answer(call, headers) {
            Ok(Answer::Now(response, receipts)) => self.send_check_response(&mut respond, response, receipts),
            Ok(Answer::Later(deciding)) => {
                let allocation = self.memory.allocate(STREAM_BYTES + bytes);
                let streams = Arc::clone(self);
                tokio::spawn(async move {
                    let Reply { response, held, receipts } = deciding.await;
                    // The number of delayed responses has its own limit.
                    drop(allocation);
                    if let Some(held) = held {
                        unless_reset(&mut respond, held.wait()).await;
                    }
                    streams.send_check_response(&mut respond, response, receipts);
                });
            }
            Err(status) => _ = respond.send_response(status.into_http::<()>(), true),
        }
    }

    fn send_check_response(
        &self,
        respond: &mut SendResponse<Bytes>,
        response: RateLimitResponse,
        receipts: Option<Box<Receipts>>,
    ) {
        // Sending fails if the caller has already cancelled the check.
        match (self.send_message(respond, response), receipts) {
            (Ok(()), Some(receipts)) => self.sent_receipts.lock().insert(respond.stream_id().as_u32(), *receipts),
            (Err(_), Some(receipts)) => self.services.limiter.cancel_receipts(&receipts),
            (_, None) => {}
        }
    }

    fn send_message(
        &self,
        respond: &mut SendResponse<Bytes>,
        mut response: RateLimitResponse,
    ) -> Result<(), h2::Error> {
        let length = response.encoded_len();
        let is_body_shared = response.raw_body.len() >= MIN_SHARED_BODY_BYTES;
        let shared_body = if is_body_shared { std::mem::take(&mut response.raw_body) } else { Bytes::new() };
        let mut bytes = vec![0; PREFIX_BYTES + length - shared_body.len()];
        let mut unwritten = &mut bytes[1..];
        unwritten.put_u32(length.try_into().map_err(|_| Reason::INTERNAL_ERROR)?);
        response.encode_raw(&mut unwritten);
        if is_body_shared {
            prost::encoding::encode_key(RAW_BODY_FIELD, prost::encoding::WireType::LengthDelimited, &mut unwritten);
            prost::encoding::encode_varint(shared_body.len() as u64, &mut unwritten);
        }
        let allocation = self.memory.allocate(STREAM_BYTES / 2 + bytes.len());

        let mut head = Response::new(());
        head.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
        let mut trailers = HeaderMap::new();
        trailers.insert(Status::GRPC_STATUS, const { HeaderValue::from_static("0") });
        let mut stream = respond.send_response(head, false)?;
        stream.send_data(Bytes::from_owner(ResponseBuffer { bytes, _allocation: allocation }), false)?;
        if is_body_shared {
            stream.send_data(shared_body, false)?;
        }
        stream.send_trailers(trailers)
    }

    /// Returns `None` if the stream fails.
    async fn serve_split_check(self: Arc<Self>, first: Bytes, (mut request, mut respond): Stream) -> Option<()> {
        let Ok(body) = timeout(BODY_TIMEOUT, self.receive_check(first, request.body_mut())).await else {
            let status = Status::deadline_exceeded(format!("the request body did not end within {BODY_TIMEOUT:?}"));
            return respond.send_response(status.into_http::<()>(), true).ok().map(drop);
        };
        let CheckBody::Received(bytes, _allocation) = body? else { return self.deny_oversized_check(&mut respond) };
        match decode_message(&bytes) {
            Some(call) if self.memory.try_allocate(call.count_decoded_bytes()).is_none() => {
                self.deny_oversized_check(&mut respond)?;
            }
            Some(call) => self.handle_check(call, bytes.len(), request.headers(), respond),
            None => Box::pin(self.serve_with_tonic(bytes, (request, respond))).await?,
        }
        Some(())
    }

    fn deny_oversized_check(&self, respond: &mut SendResponse<Bytes>) -> Option<()> {
        self.services.limiter.metrics.too_large.inc();
        self.send_message(respond, reply::build_overload_denial()).ok()
    }

    async fn receive_check(&self, first: Bytes, body: &mut RecvStream) -> Option<CheckBody> {
        let mut bytes = Vec::from(first);
        let mut allocation = None;
        loop {
            if let Some(&[_, length @ ..]) = bytes.first_chunk::<PREFIX_BYTES>() {
                let length = u32::from_be_bytes(length) as usize;
                if length > MAX_MESSAGE_BYTES {
                    if bytes.get(DOMAIN_OFFSET..).is_some_and(|rest| rest.starts_with(CHECK_DOMAIN.as_bytes())) {
                        return Some(CheckBody::TooLarge);
                    }
                    if bytes.len() >= DOMAIN_OFFSET + CHECK_DOMAIN.len() {
                        break;
                    }
                } else if bytes.len() > PREFIX_BYTES + length {
                    break;
                } else if allocation.is_none() {
                    let Some(granted) = self.memory.try_allocate(length) else { return Some(CheckBody::TooLarge) };
                    allocation = Some(granted);
                    bytes.reserve_exact(PREFIX_BYTES + length - bytes.len());
                }
            }
            let Some(chunk) = body.data().await.transpose().ok()? else { break };
            body.flow_control().release_capacity(chunk.len()).ok()?;
            bytes.extend_from_slice(&chunk);
        }
        Some(CheckBody::Received(bytes.into(), allocation))
    }

    /// `first` is the part of the body that has been read already. Returns `None` if the stream fails.
    async fn serve_with_tonic(&self, first: Bytes, (request, mut respond): Stream) -> Option<()> {
        // The service may keep every chunk until the stream ends.
        let allocations = Arc::new(Mutex::new(Vec::new()));
        let request = request.map(|mut body| {
            let mut window = body.flow_control().clone();
            let (memory, allocations) = (Arc::clone(&self.memory), Arc::clone(&allocations));
            let rest = stream::poll_fn(move |context| body.poll_data(context)).map(move |chunk| {
                let chunk = chunk?;
                let allocation =
                    memory.try_allocate(HEADER_ENTRY_BYTES + chunk.len()).ok_or(Reason::ENHANCE_YOUR_CALM)?;
                allocations.lock().push(allocation);
                window.release_capacity(chunk.len()).map(|()| Bytes::copy_from_slice(&chunk))
            });
            StreamBody::new(stream::iter([Ok(first)]).chain(rest).map(|chunk| chunk.map(http_body::Frame::data)))
        });
        let responding = timeout(BODY_TIMEOUT, self.services.tonic.clone().call(request));
        let Ok(response) = unless_reset(&mut respond, responding).await?.ok()?;
        let (head, mut body) = response.into_parts();
        let has_status = head.headers.contains_key(Status::GRPC_STATUS);
        let mut stream = respond.send_response(Response::from_parts(head, ()), has_status).ok()?;
        loop {
            // The next message is made only once the caller has room for it, so a slow reader builds no queue.
            stream.reserve_capacity(1);
            while stream.capacity() == 0 {
                poll_fn(|context| stream.poll_capacity(context)).await?.ok()?;
            }
            let Either::Right((frame, _)) = select(poll_fn(|context| stream.poll_reset(context)), body.frame()).await
            else {
                return None;
            };
            let Some(frame) = frame else { return stream.send_data(Bytes::new(), true).ok() };
            match frame.ok()?.into_data() {
                Ok(data) => {
                    let allocation = self.memory.allocate(data.len());
                    let buffer = ResponseBuffer { bytes: data.into(), _allocation: allocation };
                    stream.send_data(Bytes::from_owner(buffer), false).ok()?;
                }
                Err(frame) => return stream.send_trailers(frame.into_trailers().ok()?).ok(),
            }
        }
    }
}

/// The call, if `data` is exactly one sound message.
fn decode_message(data: &Bytes) -> Option<RateLimitRequest> {
    let (&[0, length @ ..], message) = data.split_first_chunk::<PREFIX_BYTES>()? else { return None };
    let fits = u32::from_be_bytes(length) as usize == message.len() && message.len() <= MAX_MESSAGE_BYTES;
    fits.then(|| RateLimitRequest::decode(data.slice(PREFIX_BYTES..)).ok())?
}

/// Drops `work` if the caller leaves first.
async fn unless_reset<T>(respond: &mut SendResponse<Bytes>, work: impl Future<Output = T>) -> Option<T> {
    match select(poll_fn(|context| respond.poll_reset(context)), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((result, _)) => Some(result),
    }
}
