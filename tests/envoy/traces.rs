//! Weir's spans, in the traces that real Envoy starts.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{TraceService, TraceServiceServer};
use opentelemetry_proto::tonic::collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse};
use opentelemetry_proto::tonic::trace::v1::Span;
use serde_json::json;
use tonic::{Request, Response, Status};
use weir_tests::envoy::{Config, Envoy, manager};
use weir_tests::eventually;
use weir_tests::policy::{allow, on};
use weir_tests::process::{Signal, free_address};
use weir_tests::shop::Shop;
use weir_tests::weir::Folder;

#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        call: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = call.into_inner().resource_spans.into_iter().flat_map(|it| it.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|it| it.spans));
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tokio::test]
async fn a_sampled_request_gets_a_span_under_envoys_that_names_the_rule_and_no_key() -> Result<()> {
    let (collector, address, shop) = (Collector::default(), free_address(), Shop::start().await?);
    tokio::spawn(tonic::transport::Server::builder().serve(address, TraceServiceServer::new(collector.clone())));
    let folder = Folder::with(&on("checkout", &format!("{{name: per-key, key: [{{header: key}}], {}}}", allow(1))))?;
    let mut server = folder.serve(&["--otlp", &format!("http://{address}")]).await?;
    let backends = ["--backend", &format!("collector={address}")];
    let mut config = Config::render(folder.0.path(), server.grpc, (&["checkout"], shop.address), &backends).await?;
    config.edit(|config| {
        manager(config)["tracing"] = json!({"provider": {"name": "otel", "typed_config": {
            "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
            "grpc_service": {"envoy_grpc": {"cluster_name": "grpc/collector", "authority": "collector"}},
        }}});
    })?;
    let envoy = Envoy::start("envoy", &config).await?;
    for (trace, sampled, status) in [("11", "00", 200), ("22", "01", 429)] {
        let parent = format!("00-{}-{}-{sampled}", trace.repeat(16), "33".repeat(8));
        let call = envoy.get("/").host("checkout").header("key", "hunter2").header("traceparent", parent);
        assert_eq!(call.status().await?, status);
    }
    server.daemon.process.signal(Signal::INT)?;
    assert!(server.daemon.process.exit().await?.success());

    let spans = || collector.0.lock().unwrap().clone();
    let [ours] = &spans().into_iter().filter(|it| it.name == "weir check").collect::<Vec<_>>()[..] else {
        panic!("{:?}", spans());
    };
    let text = format!("{ours:?}");
    assert!(text.contains("per-key") && text.contains("OVER_LIMIT") && !text.contains("hunter2"), "{text}");
    let parent = eventually(async || spans().into_iter().find(|it| it.span_id == ours.parent_span_id).context("none"));
    assert_eq!((&parent.await?.trace_id, &ours.trace_id), (&vec![0x22; 16], &vec![0x22; 16]));
    Ok(())
}
