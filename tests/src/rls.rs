//! A rate-limit client.

use std::time::Duration;

use crate::weir::{Folder, Server};
use anyhow::Result;
pub use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::{Entry, RateLimitOverride};
pub use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_client::RateLimitServiceClient;
pub use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use envoy_types::pb::google::protobuf::value::Kind;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

pub struct Rls {
    pub channel: Channel,
    pub server: Server,
    pub folder: Folder,
}

impl Rls {
    pub async fn serve(policies: &str, flags: &[&str]) -> Result<Self> {
        let folder = Folder::with(policies)?;
        let server = folder.serve(flags).await?;
        Ok(Self { channel: connect(&server).await?, server, folder })
    }

    pub async fn send(&self, call: RateLimitRequest) -> Result<RateLimitResponse, Status> {
        send(&self.channel, call).await
    }

    /// Sends the call so many times in a row, and counts the OKs.
    pub async fn passes(&self, call: &RateLimitRequest, times: usize) -> Result<usize> {
        passes(&self.channel, call, times).await
    }

    pub async fn metric(&self, name: &str, labels: &[&str]) -> Result<u64> {
        self.server.daemon.metric(name, labels).await
    }
}

pub async fn connect(server: &Server) -> Result<Channel> {
    Ok(Endpoint::from_shared(format!("http://{}", server.grpc))?.connect().await?)
}

pub async fn send(channel: &Channel, call: RateLimitRequest) -> Result<RateLimitResponse, Status> {
    Ok(RateLimitServiceClient::new(channel.clone()).should_rate_limit(call).await?.into_inner())
}

/// As Envoy does: the server is told the deadline, and a late answer is an error.
pub async fn send_within(channel: &Channel, call: RateLimitRequest, deadline: Duration) -> Result<RateLimitResponse> {
    let mut request = tonic::Request::new(call);
    request.set_timeout(deadline);
    Ok(RateLimitServiceClient::new(channel.clone()).should_rate_limit(request).await?.into_inner())
}

pub async fn passes(channel: &Channel, call: &RateLimitRequest, times: usize) -> Result<usize> {
    let mut passed = 0;
    for _ in 0..times {
        passed += usize::from(send(channel, call.clone()).await?.overall_code() == Code::Ok);
    }
    Ok(passed)
}

/// Each descriptor is written `key=value key=value`.
pub fn call(domain: &str, descriptors: &[&str]) -> RateLimitRequest {
    let entry = |(key, value): (&str, &str)| message(|it: &mut Entry| (it.key, it.value) = (key.into(), value.into()));
    let descriptor = |text: &&str| {
        let entries = text.split(' ').filter_map(|pair| pair.split_once('=')).map(entry).collect();
        message(|it: &mut RateLimitDescriptor| it.entries = entries)
    };
    message(|it: &mut RateLimitRequest| {
        (it.domain, it.descriptors) = (domain.into(), descriptors.iter().map(descriptor).collect());
    })
}

/// One of Envoy's messages, none of which can be written as a literal.
pub fn message<T: Default>(fill: impl FnOnce(&mut T)) -> T {
    let mut message = T::default();
    fill(&mut message);
    message
}

/// A descriptor's own limit.
pub fn limit(count: u32, unit: i32) -> RateLimitOverride {
    message(|it: &mut RateLimitOverride| (it.requests_per_unit, it.unit) = (count, unit))
}

/// A field of the dynamic metadata. Empty if there is none.
pub fn metadata<'a>(reply: &'a RateLimitResponse, field: &str) -> &'a str {
    match reply.dynamic_metadata.as_ref().and_then(|all| all.fields.get(field)?.kind.as_ref()) {
        Some(Kind::StringValue(text)) => text,
        _ => "",
    }
}
