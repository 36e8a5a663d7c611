//! Starting, probes, reflection and the drain.

use anyhow::Result;
use futures::{StreamExt, stream};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;
use weir_tests::policy::{allow, domain};
use weir_tests::process::{Signal, run};
use weir_tests::weir::{self, Folder};
use weir_tests::{checkout, until};

use weir_tests::rls::{Rls, call};

const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";

async fn health(rls: &Rls, service: &str) -> Result<ServingStatus> {
    let mut client = HealthClient::new(rls.channel.clone());
    Ok(client.check(HealthCheckRequest { service: service.into() }).await?.into_inner().status())
}

#[tokio::test]
async fn health_and_reflection_know_the_service() -> Result<()> {
    let rls = Rls::serve(&std::fs::read_to_string(checkout("examples/edge.yaml"))?, &[]).await?;
    assert_eq!([health(&rls, "").await?, health(&rls, SERVICE).await?], [ServingStatus::Serving; 2]);

    let questions = [MessageRequest::ListServices(String::new()), MessageRequest::FileContainingSymbol(SERVICE.into())];
    let questions = questions.map(|ask| ServerReflectionRequest { host: String::new(), message_request: Some(ask) });
    let answers =
        ServerReflectionClient::new(rls.channel.clone()).server_reflection_info(stream::iter(questions)).await?;
    let answers: Vec<_> = answers.into_inner().map(|answer| answer.unwrap().message_response.unwrap()).collect().await;
    let [MessageResponse::ListServicesResponse(list), MessageResponse::FileDescriptorResponse(files)] = &*answers
    else {
        panic!("{answers:?}");
    };
    assert!(list.service.iter().any(|service| service.name == SERVICE));
    assert!(String::from_utf8_lossy(&files.file_descriptor_proto[0]).contains("ShouldRateLimit"));
    Ok(())
}

#[tokio::test]
async fn on_sigterm_it_turns_unready_goes_on_serving_and_finishes_held_calls() -> Result<()> {
    let paced = "{name: paced, descriptor: [{key: paced}], limits: [{leakyBucket: {rate: 1/5s, maxWait: 9s}}]}";
    let rules = format!("{paced}, {{name: user, descriptor: [{{key: user}}], {}}}", allow(3));
    let mut rls = Rls::serve(&domain("edge", &rules), &["--drain-delay=2s"]).await?;
    let drain = async {
        until(1, async || rls.metric("weir_held_checks", &[]).await).await?;
        rls.server.daemon.process.signal(Signal::TERM)?;
        until(503, async || rls.server.daemon.get("/readyz").status().await).await?;
        assert_eq!(health(&rls, "").await?, ServingStatus::NotServing);
        assert_eq!(rls.server.daemon.get("/healthz").status().await?, 200);
        rls.passes(&call("edge", &["user=a"]), 5).await
    };
    let held = call("edge", &["paced=a"]);
    assert_eq!(tokio::try_join!(rls.passes(&held, 2), drain)?, (2, 3));
    assert!(rls.server.daemon.process.exit().await?.success());
    Ok(())
}

#[tokio::test]
async fn what_keeps_it_from_starting_is_named() -> Result<()> {
    let (bad, taken) = (Folder::with(&domain("edge", "{name: a}"))?, std::net::TcpListener::bind("127.0.0.1:0")?);
    let (examples, busy) = (checkout("examples"), taken.local_addr()?.to_string());
    for (path, grpc, cause) in [
        (bad.0.path(), "127.0.0.1:0", "policies.yaml:5: shop/edge: spec.rules[0].limits"),
        (&bad.0.path().join("absent"), "127.0.0.1:0", "absent: No such file"),
        (&examples, &busy, &format!("cannot listen on {busy} (--grpc)")),
    ] {
        let ended = run(weir::command()?.args(["serve", "--grpc", grpc, "--policies"]).arg(path), "").await?;
        assert!(ended.code == Some(1) && ended.stderr.contains(cause), "{ended:?}");
    }
    Ok(())
}
