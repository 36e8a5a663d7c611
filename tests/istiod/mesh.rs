//! The mesh of `fixtures/mesh.yaml`, running.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::watch;
use weir_tests::client::Call;
use weir_tests::cluster::{Cluster, GATEWAY_API_CRDS, ISTIO_CRDS, NAMESPACE};
use weir_tests::envoy::{Config, Envoy};
use weir_tests::eventually;
use weir_tests::istio::fixture;
use weir_tests::pki::Authority;
use weir_tests::policy::{allow, targeting};
use weir_tests::process::{Process, free_address};
use weir_tests::shop::Shop;
use weir_tests::weir::{Daemon, Folder, Server};

use crate::{agent, dns};

/// The last byte of each proxy's address.
pub const INGRESS: u8 = 2;
pub const EDGE: u8 = 3;
const CHECKOUT: u8 = 4;
const CART: u8 = 5;
pub const CALLER: u8 = 6;
const WEIR_PORT: u16 = 18090;

/// For each proxy: its kind, namespace, account and labels, and whether it expects iptables.
const PROXIES: [(u8, &str, &str, &str, &str, &str); 5] = [
    (INGRESS, "router", "istio-system", "ingress", "{istio: ingressgateway}", "NONE"),
    (EDGE, "router", "shop", "edge", "{gateway.networking.k8s.io/gateway-name: edge}", "NONE"),
    (CHECKOUT, "sidecar", "shop", "checkout", "{app: checkout, tier: web}", "REDIRECT"),
    (CART, "sidecar", "shop", "cart", "{app: cart}", "NONE"),
    (CALLER, "sidecar", "other", "caller", "{app: caller}", "NONE"),
];

/// Stock Envoy lacks the filters that these switch off.
const ISTIOD_ENVIRONMENT: &str = "POD_NAMESPACE=istio-system PILOT_ENABLE_METADATA_EXCHANGE=false
    PILOT_ENABLE_ALPN_FILTER=false ENABLE_CA_SERVER=false PILOT_CERT_PROVIDER=none ENABLE_LEADER_ELECTION=false
    VALIDATION_WEBHOOK_CONFIG_NAME= INJECTION_WEBHOOK_CONFIG_NAME= PILOT_ENABLE_GATEWAY_API_DEPLOYMENT_CONTROLLER=false";

pub struct Mesh {
    pub proxies: Vec<Envoy>,
    pub servers: Vec<Server>,
    _operator: Daemon,
    _istiod: Process,
    pub cluster: Cluster,
    pub shop: Shop,
    files: Folder,
    /// The middle bytes of every address, so that two runs do not meet.
    network: [u8; 2],
    replicas: watch::Sender<Vec<Ipv4Addr>>,
}

impl Mesh {
    /// The server takes only callers with a mesh certificate.
    pub async fn start() -> Result<Self> {
        let (cluster, shop, files, authority) =
            (Cluster::start().await?, Shop::start().await?, Folder::with("")?, Authority::new()?);
        let network = [rand::random_range(1..255), rand::random()];
        cluster.install_crds(ISTIO_CRDS).await?;
        cluster.install_crds(GATEWAY_API_CRDS).await?;
        for file in ["mesh.yaml", "loopback.yaml"] {
            let text = fixture(file)?;
            let text = text.replace("19000", &shop.address.port().to_string());
            cluster.apply(&text.replace("127.0.9.", &format!("127.{}.{}.", network[0], network[1]))).await?;
        }
        let own = authority.issue("cluster.local/ns/weir-system/sa/weir-server")?;
        for (name, text) in [("ca.crt", authority.pem()), ("tls.crt", own.certificate), ("tls.key", own.key)] {
            files.write(name, text)?;
        }
        let (xds, replicas) = (free_address(), watch::Sender::default());
        let (resolver, istiod) = (dns::start(replicas.subscribe()).await?, start_istiod(&cluster, &files, xds).await?);
        let ca = format!("--weir-ca={}", files.0.path().join("ca.crt").display());
        let operator = cluster.operator_with(&[&format!("--weir=weir.test.:{WEIR_PORT}"), &ca, "--weir-mtls"]).await?;
        let (proxies, servers) = (Vec::new(), Vec::new());
        let mut mesh =
            Self { proxies, servers, _operator: operator, _istiod: istiod, cluster, shop, files, network, replicas };
        mesh.add_replica().await?;

        for (last, kind, namespace, account, labels, interception) in PROXIES {
            let secrets = agent::start(&authority, &format!("cluster.local/ns/{namespace}/sa/{account}")).await?;
            let id = format!("{kind}~{}~{account}.{namespace}~{namespace}.svc.cluster.local", mesh.address(last));
            let metadata = json!({
                "NAMESPACE": namespace, "SERVICE_ACCOUNT": account, "LABELS": serde_yaml::from_str::<Value>(labels)?,
                "INTERCEPTION_MODE": interception, "CLUSTER_ID": "Kubernetes", "ISTIO_VERSION": "1.28.0",
            });
            let config =
                bootstrap(&json!({"id": id, "cluster": account, "metadata": metadata}), xds, secrets, resolver);
            let environment =
                [("TRUST_DOMAIN", "cluster.local"), ("POD_NAMESPACE", namespace), ("SERVICE_ACCOUNT", account)];
            let version = std::env::var("ENVOY").unwrap_or_else(|_| "envoy".into());
            mesh.proxies.push(Envoy::start_with(&version, &config, &environment).await?);
        }
        Ok(mesh)
    }

    fn address(&self, last: u8) -> Ipv4Addr {
        Ipv4Addr::new(127, self.network[0], self.network[1], last)
    }

    pub async fn add_replica(&mut self) -> Result<()> {
        let address = self.address(10 + u8::try_from(self.servers.len())?);
        let grpc = SocketAddr::from((address, WEIR_PORT));
        let mut command =
            self.cluster.weir(&["serve", "--cluster", "--namespace", NAMESPACE, "--grpc", &grpc.to_string()])?;
        command.current_dir(self.files.0.path()).args([
            "--tls-cert=tls.crt",
            "--tls-key=tls.key",
            "--tls-client-ca=ca.crt",
        ]);
        let mut daemon = Daemon::start(command).await?;
        daemon.ready().await?;
        self.servers.push(Server { daemon, grpc });
        self.replicas.send_modify(|all| all.push(address));
        Ok(())
    }

    /// A request to a proxy, for a URL such as `shop.example:18082/orders`. Proxies listen on 18080 by default.
    pub fn call(&self, proxy: u8, url: &str) -> Call {
        let (host, path) = url.split_at(url.find('/').unwrap());
        let port = host.split_once(':').map_or(18080, |(_, port)| port.parse().unwrap());
        Call::get((self.address(proxy), port).into(), path).host(host)
    }

    /// Replaces the policy `shop/test`, and waits until it is ready.
    pub async fn apply(&self, targets: &str, rules: &str) -> Result<()> {
        self.cluster.apply(&targeting("test", targets, rules)).await?;
        self.cluster.condition(("shop", "test"), "Ready", "Ready").await.map(drop)
    }

    /// Allows each `key` header 3 requests on these targets. Each of `limited` must get exactly that, and each of `free`
    /// must pass with no call to Weir.
    pub async fn prove(&self, targets: &str, limited: &[(u8, &str)], free: &[(u8, &str)]) -> Result<()> {
        self.apply(targets, &format!("{{name: a, key: [{{header: key}}], {}}}", allow(3))).await?;
        let attempt = eventually(async || {
            for &(proxy, url) in limited {
                let (call, hits) =
                    (self.call(proxy, url).header("key", rand::random::<u64>().to_string()), self.shop.hits());
                let passed = (call.passes(5).await?, self.shop.hits() - hits);
                ensure!(passed == (3, 3), "{url} at proxy {proxy}: {passed:?} passed");
            }
            for &(proxy, url) in free {
                let before = self.checks().await?;
                ensure!(
                    self.call(proxy, url).passes(5).await? == 5 && self.checks().await? == before,
                    "{url} is checked"
                );
            }
            Ok(())
        });
        attempt.await.with_context(|| format!("with {targets}"))?;
        self.assert_nothing_rejected().await
    }

    pub async fn checks(&self) -> Result<u64> {
        self.servers[0].daemon.metric("weir_checks_total", &[]).await
    }

    /// The sum over all proxies.
    pub async fn stat(&self, regex: &str) -> Result<u64> {
        Ok(futures::future::try_join_all(self.proxies.iter().map(|proxy| proxy.stat(regex))).await?.iter().sum())
    }

    pub async fn assert_nothing_rejected(&self) -> Result<()> {
        assert_eq!(self.stat("update_rejected").await?, 0);
        Ok(())
    }
}

async fn start_istiod(cluster: &Cluster, files: &Folder, xds: SocketAddr) -> Result<Process> {
    let program = std::env::var("ISTIOD").ok().filter(|path| !path.is_empty());
    let program = program.context("set ISTIOD to the path of a pilot-discovery binary")?;
    files.write("mesh", "{rootNamespace: istio-system}")?;
    let (mut command, http) = (Command::new(program), free_address());
    command.env_clear().envs(ISTIOD_ENVIRONMENT.split_whitespace().filter_map(|pair| pair.split_once('=')));
    command
        .current_dir(files.0.path())
        .args(["discovery", "--meshConfig=mesh", "--kubeconfig"])
        .arg(cluster.kubeconfig());
    command.args([
        format!("--grpcAddr={xds}"),
        format!("--httpAddr={http}"),
        format!("--monitoringAddr={}", free_address()),
    ]);
    command.args(["--secureGRPCAddr=", "--httpsAddr=", "--ctrlz_port=0"]);
    let mut istiod = Process::start(command)?;
    istiod.wait_for(async || Call::get(http, "/ready").text().await.map(drop)).await?;
    Ok(istiod)
}

fn bootstrap(node: &Value, xds: SocketAddr, secrets: SocketAddr, resolver: SocketAddr) -> Config {
    const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    let socket = |at: SocketAddr| json!({"socket_address": {"address": at.ip(), "port_value": at.port()}});
    let cluster = |name: &str, at| {
        let options = json!({"@type": format!("type.googleapis.com/{OPTIONS}"), "explicit_http_config": {"http2_protocol_options": {}}});
        let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": socket(at)}}]}]);
        json!({"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}, "typed_extension_protocol_options": {OPTIONS: options}})
    };
    let admin = free_address();
    let config = json!({
        "node": node,
        "admin": {"address": socket(admin)},
        "static_resources": {"clusters": [cluster("xds-grpc", xds), cluster("sds-grpc", secrets)]},
        "dynamic_resources": {
            "ads_config": {"api_type": "DELTA_GRPC", "grpc_services": [{"envoy_grpc": {"cluster_name": "xds-grpc"}}]},
            "lds_config": {"ads": {}},
            "cds_config": {"ads": {}},
        },
        "typed_dns_resolver_config": {"name": "envoy.network.dns_resolver.cares", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig",
            "resolvers": [socket(resolver)],
        }},
    });
    Config { text: config.to_string(), listen: admin, admin }
}
