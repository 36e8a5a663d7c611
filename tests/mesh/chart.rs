//! The Helm chart.

use anyhow::Result;
use serde_json::{Value, json};
use weir_tests::cluster::{Cluster, NAMESPACE};
use weir_tests::istio::{documents, fixture};
use weir_tests::pki::Authority;
use weir_tests::process::{Finished, Signal, free_address};
use weir_tests::store::{Node, VALKEY};
use weir_tests::{checkout, until};

use crate::kubelet::Kubelet;
use crate::{add_mesh, envoy_filters};

const EVERYTHING: &str = "server.tls.secretName=weir-tls,server.tls.requireMeshIdentity=true,server.countPerReplica=true,\
                          server.autoscaling.enabled=true,mesh.gatewayNamespaces={istio-system,edge}";

async fn helm(cluster: &Cluster, verb: &str, values: &str) -> Result<Finished> {
    cluster.helm(&[verb, "weir", &checkout("charts/weir").to_string_lossy(), &format!("--set={values}")]).await
}

fn object(kind: &str, name: &str, field: &str, data: &Value) -> String {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": NAMESPACE}, field: data})
        .to_string()
}

/// Weir's namespace refuses any pod outside the restricted profile.
async fn restricted_cluster() -> Result<Cluster> {
    let cluster = Cluster::bare().await?;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    cluster
        .apply(
            &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}})
                .to_string(),
        )
        .await?;
    cluster.kubectl(&["create", "namespace", "shop"]).await?;
    Ok(cluster)
}

#[tokio::test]
async fn it_installs_runs_on_its_own_roles_upgrades_and_uninstalls_leaving_no_filter() -> Result<()> {
    let cluster = restricted_cluster().await?;
    add_mesh(&cluster).await?;
    helm(&cluster, "install", "valkey.enabled=false").await?.success()?;
    let kubelet = Kubelet::new(&cluster)?;
    let mut running = [kubelet.run("weir-operator").await?, kubelet.run("weir-server").await?];
    assert_eq!(envoy_filters(&cluster).await?, [Value::Null; 0]);
    cluster.apply(&fixture("policies.yaml")?).await?;
    cluster.kubectl(&["wait", "-n", "shop", "--for=condition=Ready", "wrl", "--all"]).await?;

    // As if an older chart had installed the CRD.
    let crd = "crd/ratelimitpolicies.weir.dev";
    cluster
        .kubectl(&[
            "patch",
            crd,
            "--field-manager=helm",
            "--type=json",
            r#"-p=[{"op":"remove","path":"/spec/names/shortNames"}]"#,
        ])
        .await?;
    helm(&cluster, "upgrade", EVERYTHING).await?.success()?;
    assert_eq!(cluster.get("default", crd).await?["spec"]["names"]["shortNames"], json!(["wrl"]));
    let authority = Authority::new()?;
    let own = authority.issue("weir")?;
    let files = json!({"ca.crt": authority.pem(), "tls.crt": own.certificate, "tls.key": own.key});
    cluster.apply(&object("Secret", "weir-tls", "stringData", &files)).await?;
    cluster
        .apply(&object("ConfigMap", "istio-ca-root-cert", "data", &json!({"root-cert.pem": authority.pem()})))
        .await?;
    let upgraded = [kubelet.run("weir-operator").await?, kubelet.run("weir-server").await?];
    for old in &mut running {
        old.process.signal(Signal::INT)?;
        assert!(old.process.exit().await?.success());
    }
    let filters = async || anyhow::Ok(Value::from(envoy_filters(&cluster).await?).to_string());
    until(true, async || Ok(filters().await?.contains("sds-grpc"))).await?;
    cluster
        .kubectl(&[
            "patch",
            "-n",
            "shop",
            "envoyfilter",
            "--type=merge",
            r#"-p={"spec":{"workloadSelector":{"labels":{"never":"true"}}}}"#,
            &cart_filter(&cluster).await?,
        ])
        .await?;
    until(false, async || Ok(filters().await?.contains("never"))).await?;
    cluster.kubectl(&["delete", "-n", "shop", "wrl/callers", "wcb/callers"]).await?;
    until(false, async || Ok(filters().await?.contains("weir-callers"))).await?;
    cluster.condition(("shop", "inbound"), "Ready", "Ready").await?;
    for log in running.iter().chain(&upgraded).map(|daemon| daemon.process.log()) {
        assert!(!log.contains("orbidden") && !log.contains("WARN") && !log.contains("ERROR"), "{log}");
    }

    let _collector = cluster.collect_garbage()?;
    cluster.helm(&["uninstall", "weir"]).await?.success()?;
    until(0, async || Ok(envoy_filters(&cluster).await?.len())).await?;
    until(true, async || Ok(cluster.get(NAMESPACE, "cm/weir-snapshot").await.is_err())).await?;
    assert_eq!(cluster.get("shop", "wrl/inbound").await?["spec"]["rules"][0]["name"], "flood");
    helm(&cluster, "install", "").await?.success().map(drop)
}

#[tokio::test]
async fn replicas_share_the_charts_own_valkey_or_an_existing_redis_with_its_secrets() -> Result<()> {
    let cluster = restricted_cluster().await?;
    let kubelet = Kubelet::new(&cluster)?;
    helm(&cluster, "install", "").await?.success()?;
    let _valkey = kubelet.start("weir-valkey").await?;
    helm(&cluster, "upgrade", "valkey.enabled=true,server.replicas=3").await?.success()?;
    let _operator = kubelet.run("weir-operator").await?;
    let servers = [kubelet.run("weir-server").await?, kubelet.run("weir-server").await?];
    for server in &servers {
        until(1, async || server.metric("weir_store_up", &[]).await).await?;
        until(2, async || server.metric("weir_replicas", &[]).await).await?;
    }
    let stranger = redis::Client::open(format!("redis://{}", kubelet.valkey))?;
    assert_eq!(redis::cmd("DBSIZE").exec(&mut stranger.get_connection()?).unwrap_err().code(), Some("NOAUTH"));

    let (authority, port) = (Authority::new()?, free_address().port());
    let own = authority.issue("weir")?;
    let (_files, tls) = weir_tests::store::tls_config(&authority, port)?;
    let _redis = Node::start_with(VALKEY, &format!("{tls}\nuser weir on >secret ~* +@all")).await?;
    let files = json!({"ca.crt": authority.pem(), "tls.crt": own.certificate, "tls.key": own.key, "word": "secret"});
    cluster.apply(&object("Secret", "redis", "stringData", &files)).await?;
    let secrets = "redis.secretName=redis,redis.passwordKey=word,redis.tls.secretName=redis";
    let values = format!("redis.url=rediss://weir@localhost:{port},{secrets},redis.tls.clientCertificate=true");
    helm(&cluster, "upgrade", &values).await?.success()?;
    let server = kubelet.run("weir-server").await?;
    until(1, async || server.metric("weir_store_up", &[]).await).await
}

async fn cart_filter(cluster: &Cluster) -> Result<String> {
    let names =
        cluster.kubectl(&["get", "-n", "shop", "envoyfilters", "-o", "jsonpath={.items[*].metadata.name}"]).await?;
    Ok(names.split(' ').find(|name| name.contains("cart")).unwrap().into())
}

#[tokio::test]
async fn bad_values_are_refused_with_the_reason_and_the_roles_allow_no_more_than_is_needed() -> Result<()> {
    let cluster = restricted_cluster().await?;
    for (values, cause) in [
        ("valkey.enabled=false,server.replicas=2", "N replicas would admit N times each limit"),
        ("valkey.enabled=false,server.autoscaling.enabled=true", "Redis"),
        ("server.tls.requireMeshIdentity=true", "needs server.tls.secretName"),
        ("server.tls.requireMeshIdentity=true,server.tls.secretName=a,mesh.kind=none", "only Istio's certificates"),
        ("redis.url=redis://me:hunter2@redis", "must not hold a password"),
        ("redis.url=redis:6379", "must start with redis://"),
        ("redis.url=redis://redis,valkey.enabled=true", "takes the place of redis.url"),
        ("redis.url=redis://redis,redis.tls.secretName=ca", "starts with rediss"),
        ("valkey.enabled=false,redis.secretName=passwords", "need redis.url"),
        ("server.replica=2", "replica"),
        ("mesh.kind=linkerd", "kind"),
    ] {
        let ended = helm(&cluster, "install", values).await?;
        assert!(ended.code == Some(1) && ended.stderr.contains(cause), "{ended:?}");
    }
    let rendered = documents(&helm(&cluster, "template", "serviceMonitor.enabled=true").await?.success()?)?;
    let monitor = &rendered.iter().find(|it| it["kind"] == "ServiceMonitor").unwrap()["spec"]["endpoints"][0]["port"];
    let mut services = rendered.iter().filter(|it| it["kind"] == "Service" && it["metadata"]["name"] != "weir-valkey");
    assert!(services.all(|it| it["spec"]["ports"].as_array().unwrap().iter().any(|port| port["name"] == *monitor)));

    let exported = helm(&cluster, "template", "server.exportTo={shop,edge}").await?.success()?;
    assert!(exported.contains(r#"exportTo: "shop,edge""#), "{exported}");

    // CRDs that were applied by hand do not stand in the way.
    cluster.kubectl(&["apply", "-f", &checkout("crds").to_string_lossy()]).await?;
    helm(&cluster, "install", "").await?.success()?;
    for (account, request) in [
        ("operator", "get secrets"),
        ("operator", "patch configmaps/other"),
        ("operator", "patch ratelimitpolicies"),
        ("operator", "patch services"),
        ("server", "patch configmaps/weir-snapshot"),
        ("server", "list secrets"),
        ("server", "list ratelimitpolicies"),
        ("server", "patch leases/weir-operator"),
    ] {
        let arguments =
            format!("auth can-i {request} -n {NAMESPACE} --as=system:serviceaccount:{NAMESPACE}:weir-{account}");
        assert_eq!(
            cluster.try_kubectl(&arguments.split(' ').collect::<Vec<_>>(), "").await?.stdout,
            "no\n",
            "{account} {request}"
        );
    }
    Ok(())
}
