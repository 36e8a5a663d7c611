//! Malformed and oversized calls.

use anyhow::Result;
use prost::Message;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tonic::Code::{InvalidArgument, OutOfRange};
use weir_tests::client::Call;
use weir_tests::policy::{allow, domain};

use weir_tests::rls::{Rls, call, limit};

const METHOD: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

async fn serve() -> Result<Rls> {
    Rls::serve(&domain("edge", &format!("{{name: user, descriptor: [{{key: user}}], {}}}", allow(1))), &[]).await
}

fn frame(message: &[u8]) -> Vec<u8> {
    [&[0], u32::try_from(message.len()).unwrap().to_be_bytes().as_slice(), message].concat()
}

#[tokio::test]
async fn a_call_that_is_empty_or_too_large_gets_a_status_that_says_why_and_spends_nothing() -> Result<()> {
    let rls = serve().await?;
    let mut no_unit = call("edge", &["user=a", "user=a"]);
    no_unit.descriptors[1].limit = Some(limit(1, 99));
    for (call, code, cause) in [
        (call("", &["user=a"]), InvalidArgument, "the domain is empty"),
        (call("edge", &[]), InvalidArgument, "0 descriptors"),
        (call("edge", &["user=a"; 129]), InvalidArgument, "from 1 to 128"),
        (call("edge", &["user=a", &"k=v ".repeat(1025)]), InvalidArgument, "descriptors[1] has more than 1024"),
        (no_unit, InvalidArgument, "descriptors[1].limit"),
        (call("weir.dev/report", &["lease=forged"]), InvalidArgument, "not one that Weir issued"),
        (call("edge", &[&format!("user={}", "a".repeat(1 << 20))]), OutOfRange, "1048576"),
    ] {
        let status = rls.send(call).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(cause), "{cause}: {status:?}");
    }
    assert_eq!(rls.passes(&call("edge", &["user=a"]), 2).await?, 1);
    Ok(())
}

#[tokio::test]
async fn broken_framing_gets_a_status_and_harms_no_other_call() -> Result<()> {
    let rls = serve().await?;
    let whole = frame(&call("edge", &["user=a"]).encode_to_vec());
    let compressed = [&[1], &whole[1..]].concat();
    for body in
        [vec![], whole[..whole.len() - 1].to_vec(), frame(b"\xff\xff\xff"), compressed, vec![0, 255, 255, 255, 255]]
    {
        let reply = Call::get(rls.server.grpc, METHOD).grpc().post(body).send().await?;
        assert!(
            !["", "0"].contains(&reply.header("grpc-status")) && !reply.header("grpc-message").is_empty(),
            "{reply:?}"
        );
    }
    assert_eq!(Call::get(rls.server.grpc, "/no.Such/Method").grpc().send().await?.header("grpc-status"), "12");
    assert!(Call::get(rls.server.grpc, "/").send().await.is_err());
    assert_eq!(rls.passes(&call("edge", &["user=a"]), 2).await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_call_with_random_bytes_changed_is_always_answered() -> Result<()> {
    let rls = serve().await?;
    let mut random = StdRng::seed_from_u64(7);
    let mut seed = call("edge", &["user=a weir.dev/spent=1", "user=b"]);
    seed.descriptors[1].limit = Some(limit(1, 1));
    for _ in 0..500 {
        let mut message = seed.encode_to_vec();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..message.len());
            message[at] = random.random();
        }
        let reply = Call::get(rls.server.grpc, METHOD).grpc().post(frame(&message)).send().await?;
        assert_ne!(reply.header("grpc-status"), "", "{message:?}");
    }
    assert!(!rls.server.daemon.process.log().contains("panicked"));
    Ok(())
}
