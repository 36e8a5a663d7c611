//! How proxies reach the server.

use anyhow::Result;
use weir_tests::policy::allow;
use weir_tests::until;

use crate::mesh::{CALLER, Mesh};

#[tokio::test]
async fn a_proxy_follows_the_server_from_one_replica_to_three_and_outlives_them_all() -> Result<()> {
    let mut mesh = Mesh::start().await?;
    mesh.apply("ServiceEntry/llm", &format!("{{name: a, {}}}", allow(1_000_000))).await?;
    let call = mesh.call(CALLER, "llm.example/");
    for replicas in 1..=3 {
        until(true, async || {
            call.passes(3).await?;
            Ok(mesh.servers[replicas - 1].daemon.metric("weir_checks_total", &[]).await? > 0)
        })
        .await?;
        if replicas < 3 {
            mesh.add_replica().await?;
        }
    }
    mesh.servers.clear();
    assert_eq!(call.passes(10).await?, 10);
    mesh.cluster.condition(("shop", "test"), "Ready", "NoReplicas").await.map(drop)
}
