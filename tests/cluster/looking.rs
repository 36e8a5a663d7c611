//! `weir top`, `weir explain` and `weir doctor`, and who may use them.

use anyhow::Result;
use serde_json::{Value, json};
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::pod_network::POD_IP;
use weir_tests::policy::{allow, domain, on};
use weir_tests::process::run;
use weir_tests::{checkout, rls, until};

use crate::ONE_AT_A_TIME;
use crate::site::{Site, items};

#[tokio::test]
async fn top_adds_up_the_replicas_and_explain_says_why_and_spends_nothing() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let site = Site::start().await?;
    let secret = "sk-live-4f9a0c1d2e3b4a5968778695";
    assert_eq!(site.order(0, secret).passes(4).await? + site.order(1, secret).passes(16).await?, 5);
    assert_eq!(site.order(1, "quiet").passes(2).await?, 2);
    let top = site.json("top -n shop").await?;
    let worst = &top["mostRefused"][0];
    assert_eq!((&top["replicas"], &worst["key"]), (&json!(2), &json!("x-api-key=****8695")));
    assert_eq!((items(&top["mostRefused"]).count(), &top["busiest"][0]["rule"]), (1, &json!("whole-shop")));
    assert!(worst["refused"].as_f64() < worst["requests"].as_f64());
    assert!(!site.weir("top -A").await?.contains(secret));
    assert_eq!(site.json("top").await?["busiest"], json!([]));

    let explain =
        async |flags: &str| anyhow::Ok(site.json(&format!("explain -n shop {flags}")).await?["answers"][0].take());
    for _ in 0..5 {
        let answer = explain("checkout /orders -X POST -H x-api-key:quiet").await?;
        let window = &answer["rules"][0]["limits"][0];
        assert_eq!(
            (&answer["verdict"], &window["used"], &window["remaining"]),
            (&json!("allowed"), &json!(2), &json!(3))
        );
        assert!((1..=62_000_000).contains(&window["resetMicros"].as_u64().unwrap()));
    }
    assert_eq!(site.order(0, "quiet").passes(4).await?, 3);
    let refused = explain(&format!("Service/checkout //orders/1 -X post -H X-Api-Key:{secret}")).await?;
    assert_eq!((&refused["verdict"], &refused["rules"][0]["limits"][0]["keyId"]), (&json!("refused"), &worst["id"]));
    for (flags, because) in [
        ("checkout /orders", "the method is not POST"),
        ("checkout /cart -X POST", "the path does not start with /orders"),
        ("checkout /orders -X POST --client-ip 192.0.2.9", "except[0] holds"),
        ("catalog", "each proxy counts it by itself"),
        ("reports /export", "its key is missing, and onMissingKey is Deny"),
        ("bank", "the breaker is closed"),
        ("recommendations", "it waits for level 1 (it is 0) or UpstreamError"),
        ("--domain edge --descriptor user=acme", "another rule is more specific"),
    ] {
        let text = site.weir(&format!("explain -n shop {flags}")).await?;
        assert!(text.contains(because), "{text}");
    }
    assert!(site.try_weir("explain checkout").await?.stderr.contains("no policy in force has that target"));
    Ok(())
}

/// Its warnings and problems, a line each, and how it ended.
async fn doctor(cluster: &Cluster) -> Result<(String, Option<i32>)> {
    let ended = run(&mut cluster.weir(&["doctor", "-o", "json"])?, "").await?;
    let report: Value = serde_json::from_str(&ended.stdout)?;
    let bad: Vec<_> = items(&report["findings"]).filter(|it| it["level"] != "ok").collect();
    assert!(bad.iter().all(|it| it["fix"].is_string()), "{report}");
    Ok((bad.iter().map(|it| it["message"].to_string()).collect::<Vec<_>>().join("\n"), ended.code))
}

#[tokio::test]
async fn doctor_finds_each_fault_and_gives_its_fix() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let mut site = Site::start().await?;
    site.order(0, "a").send().await?;
    let (said, code) = doctor(&site.cluster).await?;
    assert!(code == Some(0) && said.contains("called for wcb/bank") && !said.contains("checkout"), "{said}");

    let create = "create deployment istiod --image=example.com:5000/pilot:1.27.3-distroless";
    site.cluster.kubectl(&create.split(' ').collect::<Vec<_>>()).await?;
    let old = r#"-p=[{"op":"remove","path":"/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/switches"}]"#;
    site.cluster.kubectl(&["patch", "crd/degradepolicies.weir.dev", "--type=json", old]).await?;
    site.cluster
        .apply(&on("bad", "{name: a, match: [{path: {regex: '('}}], limits: [{concurrency: {max: 1}}]}"))
        .await?;
    site.cluster.condition(("shop", "bad"), "Accepted", "Invalid").await?;
    site.store.process.kill();
    site.operator.process.kill();
    site.servers[1].daemon.process.kill();
    for fault in ["1.27.3", "lacks status.switches", "wrl/bad", "Redis is failing", "No operator", "Cannot ask"] {
        until(Ok::<_, String>(Some(1)), async || {
            doctor(&site.cluster).await.map(|(said, code)| if said.contains(fault) { Ok(code) } else { Err(said) })
        })
        .await?;
    }
    assert!(site.weir("status -A").await?.contains("No operator is running"));
    site.cluster.kubectl(&["delete", "crd/degradepolicies.weir.dev"]).await?;
    assert!(doctor(&site.cluster).await?.0.contains("degradepolicies.weir.dev is not installed"));
    assert!(site.try_weir("status").await?.stderr.contains("cannot list degradepolicies: its CRD is not installed"));
    Ok(())
}

#[tokio::test]
async fn a_pod_is_reached_through_the_api_server_and_rbac_decides_who_may_look_and_who_may_act() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let cluster = Cluster::start().await?;
    let kubectl = async |line: &str| cluster.kubectl(&line.split(' ').collect::<Vec<_>>()).await;
    cluster.helm(&["install", "weir", &checkout("charts/weir").to_string_lossy()]).await?.success()?;
    kubectl("-n weir-system run one --image=weir").await?;
    kubectl(&format!(r#"-n weir-system patch pod one --subresource=status -p={{"status":{{"podIP":"{POD_IP}"}}}}"#))
        .await?;
    let uid = cluster.get(NAMESPACE, "pod/one").await?["metadata"]["uid"].as_str().unwrap().to_owned();
    let (network, _operator) = (cluster.pod_network()?, cluster.operator().await?);
    let server = cluster.server_with(&["--pod-name=one", "--pod-uid", &uid]).await?;
    cluster.apply(&domain("edge", &format!("{{name: a, descriptor: [{{key: user}}], {}}}", allow(2)))).await?;
    cluster.condition(("shop", "edge"), "Ready", "Ready").await?;
    let (channel, call) = (rls::connect(&server).await?, rls::call("edge", &["user=ada"]));
    assert_eq!(rls::passes(&channel, &call, 3).await?, 2);
    assert_eq!(server.daemon.get("/top").status().await?, 403);
    assert_eq!(server.daemon.get("/explain").header("x-weir-pass", "").post("{}").status().await?, 403);

    kubectl("-n weir-system create serviceaccount ada").await?;
    let config = cluster.kubeconfig_for("ada").await?;
    let as_ada = async |line: &str| {
        let mut command = cluster.weir(&line.split(' ').collect::<Vec<_>>())?;
        run(command.args(["-n", "shop", "--context", "local", "--kubeconfig"]).arg(&config), "").await
    };
    let grant = async |place: &str, role: &str| {
        let name = role.rsplit('=').next().unwrap();
        kubectl(&format!("-n {place} create rolebinding {name} {role} --serviceaccount=weir-system:ada")).await
    };
    let works =
        async |line: &str, text: &str| until(true, async || Ok(as_ada(line).await?.success()?.contains(text))).await;
    let explain = "explain --domain edge --descriptor user=ada";

    grant("shop", "--clusterrole=weir-view").await?;
    works("status", "wrl/edge").await?;
    for line in ["top", explain, "pause edge"] {
        let ended = as_ada(line).await?;
        assert!(ended.code == Some(1) && (ended.stdout.clone() + &ended.stderr).contains("forbidden"), "{ended:?}");
    }
    assert_eq!(network.tunnels(), 0);
    grant(NAMESPACE, "--role=weir-look").await?;
    works("top", "user=ada").await?;
    works(explain, "would be refused").await?;
    assert!(network.tunnels() > 0);
    grant("shop", "--clusterrole=weir-edit").await?;
    works("override edge --key ada --reset", "is live").await?;
    assert_eq!(rls::passes(&channel, &call, 3).await?, 2);
    Ok(())
}
