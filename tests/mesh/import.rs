//! envoyproxy/ratelimit's own test files are accepted or refused as it does, and the API server takes the policies.

use anyhow::{Context, Result};
use weir_tests::cluster::Cluster;
use weir_tests::process::Finished;
use weir_tests::rls::{Rls, call};
use weir_tests::weir::{self, Folder};

async fn import(names: &str) -> Result<Finished> {
    let (from, folder) = (std::env::var("MESH_CRDS").context("set MESH_CRDS")?, Folder::with("")?);
    let (flags, names): (Vec<_>, Vec<_>) = names.split(' ').partition(|word| word.starts_with('-'));
    for (index, name) in names.iter().enumerate() {
        folder.write(&format!("{index}-{name}"), std::fs::read(format!("{from}/ratelimit-config/{name}.yaml"))?)?;
    }
    weir::run(&[&["import", "ratelimit", &folder.path("")], &flags[..]].concat()).await
}

#[tokio::test]
async fn what_that_server_refuses_is_refused_with_the_cause() -> Result<()> {
    for (names, cause) in [
        ("empty_domain", "domain: is required"),
        ("basic_config duplicate_domain", "is also in"),
        ("merge_domain_key1 merge_domain_key2", "--merge"),
        ("empty_key", "key: is required"),
        ("duplicate_key", "key1_value1 is given twice"),
        ("merge_domain_key1 merge_domain_key1 --merge", "key1_value1 is given twice"),
        ("bad_limit_unit", "\"foo\" is not one of"),
        ("unlimited_with_unit", "cannot go with unlimited"),
        ("replaces_self", "another limit"),
        ("replaces_empty", "another limit"),
        ("bad_yaml", "cannot read this YAML"),
        ("misspelled_key", "ratelimit"),
        ("misspelled_key2", "requestsperunit"),
        ("non_string_key", "0-non_string_key:1"),
        ("non_map_list", "0-non_map_list:3"),
    ] {
        let ended = import(names).await?;
        assert!(ended.code == Some(1) && ended.stdout.is_empty() && ended.stderr.contains(cause), "{names}: {ended:?}");
    }
    Ok(())
}

#[tokio::test]
async fn what_it_accepts_becomes_policies_that_pick_the_same_limits() -> Result<()> {
    let cluster = Cluster::start().await?;
    for (names, limits) in [
        (
            "basic_config",
            "key1=value1:0,key1=value1 subkey1=a:5,key1=value1 subkey1=subvalue1:10,key2=a:20,key2=value3:0",
        ),
        ("merge_domain_key1 merge_domain_key2 --merge", "key1=value1:10,key2=value2:20"),
        ("shadowmode_config", "key1=value1 subkey1=subvalue1:10"),
        ("wildcard", "wild=foo1:20,wild=bar:0,noWild=foo1:0"),
        ("share_threshold", "files=files/a:100"),
        ("metadata", "key2=a:20"),
    ] {
        let policies = import(names).await?.success()?;
        cluster.apply(&policies).await?;
        let rls = Rls::serve(&policies, &[]).await?;
        for (descriptor, limit) in limits.split(',').filter_map(|it| it.split_once(':')) {
            let found = rls.send(call("test-domain", &[descriptor])).await?.statuses.remove(0).current_limit;
            assert_eq!(found.map_or(0, |it| it.requests_per_unit).to_string(), limit, "{names}: {descriptor}");
        }
    }
    import("duplicate_domain").await?.success().map(drop)
}
