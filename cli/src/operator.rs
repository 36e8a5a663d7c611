//! `weir operator`.

use anyhow::Result;
use prometheus_client::registry::Registry;
use weir_operator::{Config, MeshConfig};
use weir_policy::admit::Budgets;
use weir_server::admin::Router;

use crate::daemon::{self, Daemon};
use crate::mesh::MeshFlags;
use crate::size::parse_size;

#[derive(clap::Args)]
pub struct Operator {
    /// The namespace that Weir runs in. Policies are read from every namespace.
    #[arg(long, env = "WEIR_NAMESPACE", value_name = "NS")]
    namespace: String,
    /// The mesh to configure.
    #[arg(long, env = "WEIR_MESH", default_value = "auto")]
    mesh: Mesh,
    /// A ClusterRole to own all that the operator writes, so that Kubernetes deletes it all with the role.
    #[arg(long, env = "WEIR_OWNER", value_name = "NAME")]
    owner: Option<String>,
    /// This replica's name in the election. With the same name, a restarted leader leads again at once.
    #[arg(long, env = "WEIR_POD_NAME", value_name = "NAME")]
    pod_name: Option<String>,
    /// The most server memory that one namespace's policies may take. An edit that exceeds it is refused.
    #[arg(long, env = "WEIR_NAMESPACE_BUDGET", value_name = "SIZE", default_value = "64Mi")]
    #[arg(value_parser = |text: &str| parse_size(text, 64 << 10, 1 << 30))]
    namespace_budget: usize,
    /// The same for all namespaces together. Keep it under a quarter of the server's memory limit.
    #[arg(long, env = "WEIR_TOTAL_BUDGET", value_name = "SIZE", default_value = "320Mi")]
    #[arg(value_parser = |text: &str| parse_size(text, 1 << 20, 64 << 30))]
    total_budget: usize,
    #[command(flatten)]
    daemon: Daemon,
    #[command(flatten)]
    istio: MeshFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mesh {
    /// Istio, from the moment that its CRDs are installed.
    Auto,
    /// Istio. Without it, no policy with targets is ready.
    Istio,
    /// No mesh: proxies take their config from `weir render envoy`.
    None,
}

impl Operator {
    pub fn run(&self) -> Result<()> {
        let settings = self.istio.settings(&self.namespace)?;
        let mesh =
            MeshConfig { settings, authority_file: self.istio.weir_ca.clone(), is_required: self.mesh == Mesh::Istio };
        let config = Config {
            namespace: self.namespace.clone(),
            identity: self.pod_name.clone().unwrap_or_else(|| daemon::unique_name("weir-operator")),
            owner: self.owner.clone(),
            mesh: (self.mesh != Mesh::None).then_some(mesh),
            budgets: Budgets { namespace_bytes: self.namespace_budget, total_bytes: self.total_budget },
        };
        self.daemon.run(async {
            let stop = daemon::stop_signal()?;
            let mut registry = Registry::with_prefix("weir");
            let operator = weir_operator::Operator::new(daemon::cluster().await?, config, &mut registry);
            let admin = daemon::listen_if_asked("--admin", self.daemon.admin)?;
            let readiness = daemon::serve_admin(admin, registry, Router::new());
            operator.run(|| readiness.set(true), stop).await;
            Ok(())
        })
    }
}
