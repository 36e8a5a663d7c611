//! Costs that only the answer tells.

use anyhow::Result;
use futures::future::try_join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use weir_tests::client::Call;
use weir_tests::policy::on;
use weir_tests::shop::{ADD, DELAY, PARROT, STATUS, STREAM};
use weir_tests::until;

use crate::fallbacks::hear;
use crate::rig::Rig;

fn budget(limit: &str, cost: &str) -> String {
    on(
        "payments",
        &format!("{{name: a, key: [{{header: key}}], cost: {{{cost}}}, limits: [{{{limit}: {{rate: 1000/year}}}}]}}"),
    )
}

impl Rig {
    /// Asks with a call that costs nothing, and whose own estimate is 100.
    async fn until_left(&self, key: &str, left: u64) -> Result<()> {
        let call = self.call(0, "/").header("key", key).header(STATUS, "400").header(ADD, "x-cost: 0");
        until((left - 100).to_string(), async || Ok(call.send().await?.header("x-ratelimit-remaining").to_owned()))
            .await
    }
}

#[tokio::test]
async fn a_response_header_is_charged_in_full_even_past_the_budget() -> Result<()> {
    for limit in ["fixedWindow", "slidingWindow", "tokenBucket"] {
        let rig = Rig::start(&budget(limit, "responseHeader: X-Cost, estimate: 100")).await?;
        for (turn, key) in ["a", "b"].into_iter().enumerate() {
            let costing = |cost: &str| rig.call(turn, "/").header("key", key).header(ADD, format!("x-cost: {cost}"));
            for (cost, left) in [("500", 500), ("6.5", 493), ("-3", 393), ("lots", 293)] {
                costing(cost).text().await?;
                rig.until_left(key, left).await?;
            }
            costing("1200").text().await?;
            until(429, async || costing("0").status().await).await?;
        }
    }
    Ok(())
}

const OPENAI: &str = r#"{"choices":[{"message":{"content":"\"usage\":{\"total_tokens\":1}"}}],
    "usage":{"prompt_tokens":30,"completion_tokens":12,"total_tokens":42}}"#;
const OPENAI_EVENTS: &str = "data: {\"usage\":null}\n\n\
    data: {\"usage\":{\"prompt_tokens\": 30, \"completion_tokens\": 12, \"total_tokens\": 42}}\n\ndata: [DONE]\n\n";
const ANTHROPIC: &str = r#"{"usage":{"input_tokens":20,"cache_read_input_tokens":10,"output_tokens":12},
    "content":[{"type":"tool_use","input":{"usage":{"input_tokens":0,"output_tokens":0}}}]}"#;
const ANTHROPIC_EVENTS: &str = "event: message_start\ndata: {\"message\":{\"usage\":{\"input_tokens\":30,\
    \"output_tokens\":1}}}\n\nevent: message_delta\ndata: {\"usage\":{\"output_tokens\":12}}\n\n";

#[tokio::test]
async fn tokens_are_read_from_json_and_events_however_they_are_split_and_an_imitation_lowers_nothing() -> Result<()> {
    let rig = Rig::start(&budget("fixedWindow", "llmTokens: Total")).await?;
    for (kind, cost) in [("Total", 42), ("Input", 30), ("Output", 12)] {
        rig.edit(&budget("fixedWindow", &format!("llmTokens: {kind}, estimate: 100"))).await?;
        for (index, answer) in [OPENAI, OPENAI_EVENTS, ANTHROPIC, ANTHROPIC_EVENTS].into_iter().enumerate() {
            let key = format!("{kind}{index}");
            for (turn, piece) in [(0, "3"), (1, "7"), (1, "9999")] {
                assert_eq!(
                    rig.call(turn, "/").header("key", &key).header(PARROT, piece).post(answer).text().await?,
                    answer
                );
            }
            rig.until_left(&key, 1000 - 3 * cost).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn parallel_calls_reserve_their_estimates() -> Result<()> {
    let rig = Rig::start(&budget("fixedWindow", "llmTokens: Total")).await?;
    // Each reserves 44 for its body and 256 for its answer, and the fourth still finds something left.
    let calls: Vec<_> = (0..20).map(|turn| rig.call(turn, "/").header(DELAY, "900").post("a".repeat(176))).collect();
    let statuses = try_join_all(calls.iter().map(Call::status)).await?;
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 4);
    Ok(())
}

#[tokio::test]
async fn a_stream_is_not_held_back_and_a_client_that_hangs_up_is_still_charged() -> Result<()> {
    let rig = Rig::start(&budget("fixedWindow", "llmTokens: Total, estimate: 100")).await?;
    let body = "data: {\"usage\":{\"input_tokens\":400,\"output_tokens\":1}}\n\ndata: a\n\ndata: b\n\ndata: end";
    for (envoy, key) in rig.envoys.iter().zip(["a", "b"]) {
        let mut client = TcpStream::connect(envoy.listen).await?;
        let head =
            format!("host: payments\r\nkey: {key}\r\n{PARROT}: 999\r\n{STREAM}: 1\r\ncontent-length: {}", body.len());
        client.write_all(format!("POST / HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).await?;
        hear(&mut client, "data: end").await?;
        drop(client);
        rig.until_left(key, 1000 - 403).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_prompt_of_undeclared_length_is_charged_though_the_answer_has_no_usage() -> Result<()> {
    let rig = Rig::start(&budget("fixedWindow", "llmTokens: Input, estimate: 100")).await?;
    for (envoy, key) in rig.envoys.iter().zip(["a", "b"]) {
        let mut client = TcpStream::connect(envoy.listen).await?;
        let head = format!("POST / HTTP/1.1\r\nhost: payments\r\nkey: {key}\r\ntransfer-encoding: chunked\r\n\r\n");
        client.write_all(format!("{head}7d0\r\n{}\r\n0\r\n\r\n", "a".repeat(2000)).as_bytes()).await?;
        hear(&mut client, "true}").await?;
        rig.until_left(key, 500).await?;
    }
    Ok(())
}
