//! TLS on the server's gRPC port.

use anyhow::Result;
use weir_tests::envoy::{Config, Envoy};
use weir_tests::pki::Authority;
use weir_tests::policy::{allow, on};
use weir_tests::shop::Shop;
use weir_tests::weir::Folder;

fn write_files(folder: &Folder, authority: &Authority) -> Result<()> {
    let own = authority.issue("weir")?;
    folder.write("ca.crt", authority.pem())?;
    folder.write("tls.crt", own.certificate)?;
    folder.write("tls.key", own.key)
}

#[tokio::test]
async fn the_server_takes_only_its_authoritys_callers_and_follows_new_files() -> Result<()> {
    let (folder, shop) =
        (Folder::with(&on("checkout", &format!("{{name: a, {}}}", allow(100))))?, Shop::start().await?);
    let (old, new) = (Authority::new()?, Authority::new()?);
    write_files(&folder, &old)?;
    let flags = [("cert", "tls.crt"), ("key", "tls.key"), ("client-ca", "ca.crt")];
    let flags = flags.map(|(flag, file)| format!("--tls-{flag}={}", folder.0.path().join(file).display()));
    let server = folder.serve(&flags.each_ref().map(String::as_str)).await?;

    // An Envoy that trusts one authority, and has a certificate from another.
    let proxy = async |secured: Option<(&Authority, &Authority)>| {
        let (own, mut flags) = (Folder::with("")?, Vec::new());
        if let Some((trusted, signer)) = secured {
            let identity = signer.issue("proxy")?;
            for (name, text) in [("ca", trusted.pem()), ("cert", identity.certificate), ("key", identity.key)] {
                own.write(name, text)?;
                flags.push(format!("--weir-{name}={}", own.path(name)));
            }
        }
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let config = Config::render(folder.0.path(), server.grpc, (&["checkout"], shop.address), &flags).await?;
        Envoy::start("envoy", &config).await
    };
    let is_served = async |envoy: &Envoy| anyhow::Ok(envoy.get("/").send().await?.header("x-ratelimit-limit") == "100");
    let connected = proxy(Some((&old, &old))).await?;
    assert!(is_served(&connected).await?);
    assert!(!is_served(&proxy(Some((&old, &new))).await?).await? && !is_served(&proxy(None).await?).await?);

    folder.write("tls.key", new.issue("weir")?.key)?;
    server.daemon.process.wait_for_log("keeping the TLS files in use").await?;
    assert!(is_served(&proxy(Some((&old, &old))).await?).await?);

    write_files(&folder, &new)?;
    server.daemon.process.wait_for_log("the new TLS files are in use").await?;
    assert!(is_served(&proxy(Some((&new, &new))).await?).await? && is_served(&connected).await?);
    assert!(!is_served(&proxy(Some((&new, &old))).await?).await?);
    Ok(())
}
