//! The fixtures for Istio, and what `weir render istio` makes of them.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::checkout;
use crate::process::run;
use crate::weir::{self, Folder};

pub fn fixture(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(checkout("tests/fixtures").join(name))?)
}

pub fn documents(yaml: &str) -> Result<Vec<Value>> {
    let all = serde_yaml::Deserializer::from_str(yaml).map(Value::deserialize).collect::<Result<Vec<_>, _>>()?;
    Ok(all.into_iter().filter(|document| !document.is_null()).collect())
}

/// The objects, and the warnings.
pub async fn render(objects: &str, flags: &[&str]) -> Result<(Vec<Value>, String)> {
    let folder = Folder::with(objects)?;
    let ended =
        run(weir::command()?.args(["render", "istio", "--policies"]).arg(folder.0.path()).args(flags), "").await?;
    let warnings = ended.stderr.clone();
    Ok((documents(&ended.success()?)?, warnings))
}

/// `mesh.yaml` and `policies.yaml`.
pub fn whole_fixture() -> Result<String> {
    Ok(format!("{}---\n{}", fixture("mesh.yaml")?, fixture("policies.yaml")?))
}

/// The patches of these EnvoyFilters.
pub fn patches(filters: &[Value]) -> impl Iterator<Item = &Value> {
    filters.iter().flat_map(|filter| filter["spec"]["configPatches"].as_array().into_iter().flatten())
}
