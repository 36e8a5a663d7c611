//! A Kubernetes control plane: etcd and kube-apiserver, with no nodes and no controllers.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rcgen::{CertifiedKey, generate_simple_self_signed};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::pod_network::PodNetwork;
use crate::process::{Finished, Process, free_address, run, tool};
use crate::weir::{self, Daemon, Server};
use crate::{checkout, eventually};

/// Where the operator keeps its snapshot.
pub const NAMESPACE: &str = "weir-system";

pub const ISTIO_CRDS: &str = "istio-crds.yaml";
pub const GATEWAY_API_CRDS: &str = "gateway-api-crds.yaml";
const POD_SOCKET: &str = "pods.sock";
/// It fails until a CRD is established. The API server holds for 2 s each object that is made just after that time.
const LONG_ESTABLISHED: &str = r#"[
    {"op": "test", "path": "/status/conditions/1/type", "value": "Established"},
    {"op": "test", "path": "/status/conditions/1/status", "value": "True"},
    {"op": "replace", "path": "/status/conditions/1/lastTransitionTime", "value": "2020-01-01T00:00:00Z"}]"#;

pub struct Cluster {
    pub api_server: Process,
    _etcd: Process,
    home: Home,
}

/// The folder with the cluster's keys and data.
struct Home(TempDir);

impl Home {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn kubectl(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = tool("kubectl")?;
        command.env_clear().env("HOME", self.0.path()).env("KUBECONFIG", self.path("kubeconfig")).args(arguments);
        Ok(command)
    }
}

impl Cluster {
    /// With nothing of Weir's in it.
    pub async fn bare() -> Result<Self> {
        let home = Home(TempDir::with_prefix("weir-cluster-")?);
        let (store, peers) = (format!("http://{}", free_address()), format!("http://{}", free_address()));
        let mut etcd = tool("etcd")?;
        etcd.current_dir(home.0.path()).env("ETCD_UNSUPPORTED_ARCH", "arm64").args([
            "--unsafe-no-fsync".into(),
            format!("--listen-client-urls={store}"),
            format!("--advertise-client-urls={store}"),
            format!("--listen-peer-urls={peers}"),
            format!("--initial-advertise-peer-urls={peers}"),
            format!("--initial-cluster=default={peers}"),
        ]);
        let etcd = Process::start(etcd)?;

        let (address, token) = (free_address(), format!("{:032x}", rand::random::<u128>()));
        let CertifiedKey { cert, signing_key } = generate_simple_self_signed(["127.0.0.1".into()])?;
        let server = json!({"server": format!("https://{address}"), "certificate-authority": home.path("tls.crt")});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "local",
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
        });
        for (name, text) in [
            ("tls.crt", cert.pem()),
            ("tls.key", signing_key.serialize_pem()),
            ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
            ("kubeconfig", kubeconfig.to_string()),
            ("egress.json", PodNetwork::config(&home.path(POD_SOCKET)).to_string()),
        ] {
            std::fs::write(home.path(name), text)?;
        }
        let mut api_server = tool("kube-apiserver")?;
        api_server.current_dir(home.0.path()).args(API_SERVER_FLAGS.split_whitespace());
        api_server.args([format!("--etcd-servers={store}"), format!("--secure-port={}", address.port())]);
        let mut cluster = Self { api_server: Process::start(api_server)?, _etcd: etcd, home };
        cluster.ready().await?;
        Ok(cluster)
    }

    /// With Weir's CRDs, and the namespaces `weir-system` and `shop`.
    pub async fn start() -> Result<Self> {
        let cluster = Self::bare().await?;
        let (crds, shop) = (checkout("crds"), checkout("examples/00-namespace.yaml"));
        cluster.kubectl(&["apply", "-f", &crds.to_string_lossy(), "-f", &shop.to_string_lossy()]).await?;
        cluster.kubectl(&["create", "namespace", NAMESPACE]).await?;
        let age =
            ["patch", "-f", &crds.to_string_lossy(), "--subresource=status", "--type=json", "-p", LONG_ESTABLISHED];
        eventually(async || cluster.kubectl(&age).await).await?;
        Ok(cluster)
    }

    pub async fn ready(&mut self) -> Result<()> {
        let mut probe = self.home.kubectl(&["get", "--raw", "/readyz"])?;
        self.api_server.wait_for(async || run(&mut probe, "").await?.success().map(drop)).await
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.home.path("kubeconfig")
    }

    pub async fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<Finished> {
        run(&mut self.home.kubectl(arguments)?, input).await
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.try_kubectl(arguments, "").await?.success()
    }

    pub async fn apply(&self, yaml: &str) -> Result<()> {
        self.try_kubectl(&["apply", "-f", "-"], yaml).await?.success().map(drop)
    }

    /// Faster than [`Self::apply`] for many or large objects, which must not exist yet.
    pub async fn create_objects(&self, yaml: &str) -> Result<()> {
        self.try_kubectl(&["create", "--validate=false", "-f", "-"], yaml).await?.success().map(drop)
    }

    pub async fn get(&self, namespace: &str, object: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&["get", "-n", namespace, object, "-o", "json"]).await?)?)
    }

    /// A condition of `KIND/NAME`, by default a `wrl`, once it speaks of the present generation and has this reason.
    pub async fn condition(&self, (namespace, name): (&str, &str), kind: &str, reason: &str) -> Result<Value> {
        eventually(async || {
            let policy =
                self.get(namespace, &if name.contains('/') { name.into() } else { format!("wrl/{name}") }).await?;
            let conditions = policy["status"]["conditions"].as_array().into_iter().flatten();
            let current = conditions.filter(|it| it["observedGeneration"] == policy["metadata"]["generation"]);
            let found = current.into_iter().find(|it| it["type"] == kind && it["reason"] == reason);
            found.cloned().with_context(|| format!("{name} is not {kind} for {reason}: {}", policy["status"]))
        })
        .await
    }

    /// Installs the CRDs in one file of the folder that `MESH_CRDS` names.
    pub async fn install_crds(&self, file: &str) -> Result<()> {
        let folder = std::env::var("MESH_CRDS")
            .ok()
            .filter(|it| !it.is_empty())
            .context("set MESH_CRDS to the folder that ARCHITECTURE.md describes")?;
        self.kubectl(&["apply", "--server-side", "-f", &format!("{folder}/{file}")]).await?;
        self.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]).await.map(drop)
    }

    /// A kubeconfig for a service account, with a token that the API server has issued.
    pub async fn kubeconfig_for(&self, account: &str) -> Result<PathBuf> {
        let mut config: Value = serde_json::from_slice(&std::fs::read(self.kubeconfig())?)?;
        config["users"][0]["user"]["token"] =
            self.kubectl(&["create", "token", "-n", NAMESPACE, account]).await?.trim().into();
        std::fs::write(self.home.path(account), config.to_string())?;
        Ok(self.home.path(account))
    }

    pub async fn helm(&self, arguments: &[&str]) -> Result<Finished> {
        let mut command = tool("helm")?;
        command.env_clear().env("HOME", self.home.0.path()).env("KUBECONFIG", self.kubeconfig());
        run(command.args(["--namespace", NAMESPACE]).args(arguments), "").await
    }

    /// Kubernetes' garbage collector, with no other controller.
    pub fn collect_garbage(&self) -> Result<Process> {
        let mut command = tool("kube-controller-manager")?;
        command.args(["--controllers=garbagecollector", "--leader-elect=false", "--secure-port=0", "--kubeconfig"]);
        command.arg(self.kubeconfig());
        Process::start(command)
    }

    /// Until this is there, the API server reaches no pod.
    pub fn pod_network(&self) -> Result<PodNetwork> {
        PodNetwork::start(&self.home.path(POD_SOCKET))
    }

    /// A `weir` command that talks to this cluster.
    pub fn weir(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = weir::command()?;
        command.env("KUBECONFIG", self.kubeconfig()).args(arguments);
        Ok(command)
    }

    /// An operator that is ready. Restarted, it leads again at once.
    pub async fn operator(&self) -> Result<Daemon> {
        self.operator_with(&["--pod-name=only"]).await
    }

    pub async fn operator_with(&self, flags: &[&str]) -> Result<Daemon> {
        let mut operator =
            Daemon::start(self.weir(&[&["operator", "--namespace", NAMESPACE], flags].concat())?).await?;
        operator.ready().await?;
        Ok(operator)
    }

    /// A server that is ready.
    pub async fn server(&self) -> Result<Server> {
        self.server_with(&[]).await
    }

    pub async fn server_with(&self, flags: &[&str]) -> Result<Server> {
        let mut server =
            Server::start(self.weir(&[&["serve", "--cluster", "--namespace", NAMESPACE], flags].concat())?).await?;
        server.daemon.ready().await?;
        Ok(server)
    }
}

/// The API server refuses to put a loopback address in its own endpoints, so it keeps none.
const API_SERVER_FLAGS: &str = "
    --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
    --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv --authorization-mode=RBAC
    --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=tls.crt
    --service-account-signing-key-file=tls.key --service-cluster-ip-range=10.96.0.0/16
    --disable-admission-plugins=ServiceAccount --egress-selector-config-file=egress.json";
