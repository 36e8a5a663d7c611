//! `weir render envoy`. The `envoy` suite runs what it prints.

use anyhow::Result;
use weir_tests::checkout;
use weir_tests::envoy::VERSIONS;
use weir_tests::policy::{allow, on};
use weir_tests::process::{Finished, run, tool};
use weir_tests::weir::{self, Folder};

async fn render(policies: &std::path::Path, flags: &str) -> Result<Finished> {
    run(weir::command()?.args(["render", "envoy", "--policies"]).arg(policies).args(flags.split(' ')), "").await
}

#[tokio::test]
async fn the_examples_render_as_the_golden_file_and_every_envoy_accepts_it() -> Result<()> {
    let backends =
        "--backend checkout=127.0.0.1:9000 catalog.shop=[::1]:9001 payments=localhost:9002 reports=127.0.0.1:9003";
    let config = render(&checkout("examples"), backends).await?.success()?;
    insta::assert_snapshot!("examples", config);
    for version in VERSIONS {
        run(tool(version)?.args(["--mode", "validate", "--config-yaml", &config]), "").await?.success()?;
    }
    Ok(())
}

#[tokio::test]
async fn what_the_config_cannot_enforce_is_a_warning() -> Result<()> {
    let policies = on("checkout", &format!("{{name: a, key: [{{jwtClaim: sub}}], {}}}", allow(1)))
        + &on("catalog", &format!("{{name: a, {}}}", allow(1)));
    let ended = render(Folder::with(&policies)?.0.path(), "--backend checkout=127.0.0.1:9000").await?;
    assert_eq!(ended.code, Some(0));
    assert!(ended.stderr.contains("shop/checkout: JWT claims are missing until"), "{}", ended.stderr);
    assert!(ended.stderr.contains("shop/catalog: Service/catalog is not limited here"), "{}", ended.stderr);
    Ok(())
}

#[tokio::test]
async fn a_bad_policy_or_backend_prints_no_config() -> Result<()> {
    let good = on("checkout", &format!("{{name: a, {}}}", allow(1)));
    for (policies, backends, cause) in [
        (good.replace("1/day", "0/day"), "checkout=127.0.0.1:1", "policies.yaml:5"),
        (good.clone(), "checkout", "write SERVICE=ADDR"),
        (good.clone(), "checkout=127.0.0.1", "is not an address"),
        (good.clone(), "checkout=127.0.0.1:1 checkout=127.0.0.1:2", "given twice"),
        (good.clone() + &good.replace("shop", "other"), "checkout=127.0.0.1:1", "name it checkout.NAMESPACE"),
    ] {
        let ended = render(Folder::with(&policies)?.0.path(), &format!("--backend {backends}")).await?;
        assert!(ended.code != Some(0) && ended.stdout.is_empty() && ended.stderr.contains(cause), "{ended:?}");
    }
    Ok(())
}
