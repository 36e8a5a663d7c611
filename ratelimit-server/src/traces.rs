//! A span for each call whose proxy is tracing its request. It names the policy and the rule, and no key.

use std::collections::HashMap;

use futures::FutureExt;
use http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status as SpanStatus, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{ExporterBuildError, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};
use prost::Message;
use prost_types::value::Kind;
use tonic::Status;
use weir_engine::wire::metadata;

use crate::limiter::Answer;
use crate::proto::RateLimitResponse;

const PARENT: &str = "traceparent";
const FIELDS: [&str; 5] =
    [metadata::POLICY, metadata::RULE, metadata::SHADOW_POLICY, metadata::SHADOW_RULE, metadata::DEGRADED];

#[derive(Clone)]
pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Traces {
    /// Sends to an OTLP collector over gRPC. Spans that it cannot take are dropped, and hold up no call.
    pub fn new(collector: &str) -> Result<Self, ExporterBuildError> {
        let exporter = SpanExporter::builder().with_tonic().with_endpoint(collector).build()?;
        let resource = Resource::builder().with_service_name("weir").build();
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).with_resource(resource).build();
        Ok(Self { tracer: provider.tracer("weir"), provider })
    }

    /// Sends what is left.
    pub async fn finish(self) {
        _ = tokio::task::spawn_blocking(move || self.provider.shutdown()).await;
    }

    /// `None` unless the proxy has sampled this request.
    pub(crate) fn start(&self, name: &'static str, headers: &HeaderMap) -> Option<Span> {
        let carrier = HashMap::from([(PARENT.to_owned(), headers.get(PARENT)?.to_str().ok()?.to_owned())]);
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        let span = || self.tracer.span_builder(name).with_kind(SpanKind::Server);
        parent.span().span_context().is_sampled().then(|| span().start_with_context(&self.tracer, &parent))
    }
}

/// Ends the span when the answer is decided.
pub(crate) fn follow(mut span: Span, answer: Result<Answer, Status>) -> Result<Answer, Status> {
    match answer {
        Ok(Answer::Now(ref reply, _)) => end(span, reply),
        Ok(Answer::Later(deciding)) => {
            return Ok(Answer::Later(deciding.inspect(|it| end(span, &it.response)).boxed()));
        }
        Err(ref status) => span.set_status(SpanStatus::error(status.message().to_owned())),
    }
    answer
}

fn end(mut span: Span, reply: &RateLimitResponse) {
    span.set_attribute(KeyValue::new("weir.code", reply.overall_code().as_str_name()));
    let mut fields = prost_types::Struct::decode(reply.dynamic_metadata.clone()).unwrap_or_default().fields;
    for name in FIELDS {
        if let Some(Kind::StringValue(text)) = fields.remove(name).and_then(|value| value.kind) {
            span.set_attribute(KeyValue::new(format!("weir.{name}"), text));
        }
    }
}
