//! The flags that describe an Istio mesh.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use weir_mesh::cluster::Address;
use weir_mesh::istio::{Settings, Tls};

#[derive(clap::Args)]
#[command(next_help_heading = "Istio")]
pub struct MeshFlags {
    /// Where proxies find the server's gRPC port [default: the Service weir-server, port 8081].
    #[arg(long, env = "WEIR_WEIR", value_name = "ADDR")]
    weir: Option<Address>,
    /// Have proxies use TLS to the server, and trust these certificates.
    #[arg(long, env = "WEIR_WEIR_CA", value_name = "FILE")]
    pub weir_ca: Option<PathBuf>,
    /// Have proxies present their mesh certificate to the server.
    #[arg(long, env = "WEIR_WEIR_MTLS", requires = "weir_ca")]
    weir_mtls: bool,
    /// Istio's root namespace.
    #[arg(long, env = "WEIR_ISTIO_NAMESPACE", value_name = "NS", default_value = "istio-system")]
    istio_namespace: String,
    /// The cluster's DNS domain.
    #[arg(long, env = "WEIR_CLUSTER_DOMAIN", value_name = "DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,
    /// Sidecars believe workloads in these namespaces about their client's address [default: Istio's root namespace].
    #[arg(long, env = "WEIR_GATEWAY_NAMESPACE", value_name = "NS", value_delimiter = ',')]
    gateway_namespace: Vec<String>,
}

impl MeshFlags {
    /// For a Weir that runs in `namespace`.
    pub fn settings(&self, namespace: &str) -> Result<Settings> {
        let tls = self.weir_ca.as_ref().map(|file| {
            let authority =
                std::fs::read_to_string(file).with_context(|| format!("cannot read {} (--weir-ca)", file.display()))?;
            if let Some(fault) = Tls::fault_in_authority(&authority) {
                bail!("{} {fault} (--weir-ca)", file.display());
            }
            Ok(Tls { authority, shows_identity: self.weir_mtls })
        });
        // The final dot spares each proxy a lookup in every search domain.
        let service = || format!("weir-server.{namespace}.svc.{}.:8081", self.cluster_domain).parse();
        let mut gateway_namespaces = self.gateway_namespace.clone();
        gateway_namespaces.extend(gateway_namespaces.is_empty().then(|| self.istio_namespace.clone()));
        Ok(Settings {
            installation: namespace.into(),
            weir: self.weir.clone().map_or_else(service, Ok)?,
            tls: tls.transpose()?,
            root_namespace: self.istio_namespace.clone(),
            cluster_domain: self.cluster_domain.clone(),
            gateway_namespaces,
        })
    }
}
