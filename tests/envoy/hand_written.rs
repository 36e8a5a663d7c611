//! A rate-limit filter that the user wrote, against a domain policy.

use anyhow::Result;
use serde_json::json;
use weir_tests::checkout;
use weir_tests::envoy::Config;

use crate::stack::{each_with, insert_filter, manager};

#[tokio::test]
async fn the_example_domain_limits_descriptors_from_a_hand_written_filter() -> Result<()> {
    let add_filter = |config: &mut Config| {
        config.edit(|config| {
            let filter = json!({"name": "mine", "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit",
                "domain": "edge",
                "timeout": "5s",
                "rate_limit_service": {"grpc_service": {"envoy_grpc": {"cluster_name": "weir.checks"}}},
            }});
            insert_filter(config, filter);
            manager(config)["route_config"]["virtual_hosts"][0]["typed_per_filter_config"]["mine"] = json!({
                "@type": "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute",
                "rate_limits": [{
                    "actions": [{"request_headers": {"header_name": "user", "descriptor_key": "user"}}],
                    "hits_addend": {"number": 60},
                }],
            });
        })
    };
    let policy = std::fs::read_to_string(checkout("examples/edge.yaml"))?.replace("100/min", "100/year");
    each_with(&policy, &[], add_filter, async |stack| {
        for (user, passes) in [(b"ada".as_slice(), 1), (b"\xff", 1), (b"acme", 3)] {
            assert_eq!(stack.get("/").header("user", user).passes(3).await?, passes);
        }
        Ok(())
    })
    .await
}
