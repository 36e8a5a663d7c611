//! A server, an Envoy and a shop, wired together.

use anyhow::Result;
use weir_tests::client::Call;
pub use weir_tests::envoy::manager;
use weir_tests::envoy::{Config, Envoy, VERSIONS};
use weir_tests::shop::Shop;
use weir_tests::weir::{Folder, Server};

/// The backends of every stack. The first is the default.
const SERVICES: [&str; 3] = ["checkout", "catalog", "payments"];

pub struct Stack {
    pub envoy: Envoy,
    pub server: Server,
    pub shop: Shop,
    pub folder: Folder,
}

impl Stack {
    pub fn get(&self, path: &str) -> Call {
        self.envoy.get(path)
    }

    pub async fn metric(&self, name: &str, labels: &[&str]) -> Result<u64> {
        self.server.daemon.metric(name, labels).await
    }
}

/// Runs `test` on a new stack for each version of Envoy.
pub async fn each(policies: &str, test: impl AsyncFn(&mut Stack) -> Result<()>) -> Result<()> {
    each_with(policies, &[], |_| Ok(()), test).await
}

/// The same, with flags for `weir render envoy` and changes to what it prints.
pub async fn each_with(
    policies: &str,
    flags: &[&str],
    adjust: impl Fn(&mut Config) -> Result<()>,
    test: impl AsyncFn(&mut Stack) -> Result<()>,
) -> Result<()> {
    for version in VERSIONS {
        println!("on {version}");
        let (folder, shop) = (Folder::with(policies)?, Shop::start().await?);
        let server = folder.serve(&[]).await?;
        let mut config = Config::render(folder.0.path(), server.grpc, (&SERVICES, shop.address), flags).await?;
        adjust(&mut config)?;
        test(&mut Stack { envoy: Envoy::start(version, &config).await?, server, shop, folder }).await?;
    }
    Ok(())
}

/// Puts an HTTP filter in front of the others.
pub fn insert_filter(config: &mut serde_json::Value, filter: serde_json::Value) {
    manager(config)["http_filters"].as_array_mut().unwrap().insert(0, filter);
}
