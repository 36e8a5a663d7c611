//! Passwords, users and TLS, and what is said when Redis cannot be used.

use anyhow::Result;
use weir_tests::pki::Authority;
use weir_tests::process::{free_address, run};
use weir_tests::store::{MASTER, Node, PROGRAMS, Shards, VALKEY, tls_config};
use weir_tests::weir::{self, Folder};
use weir_tests::{checkout, until};

use crate::ONE_AT_A_TIME;
use crate::fleet::{Fleet, PATIENT, edge, report, rules};

const PASSWORD: &str = "s3cr3t/p@ss:word";

fn policies() -> String {
    rules(&[("user", "slidingWindow: {rate: 3/day}}, {concurrency: {max: 2}")])
}

/// Uses every command that the script has.
async fn counts(url: &str, flags: &[&str]) -> Result<Fleet> {
    let fleet = Fleet::start(2, &policies(), url, &[flags, &[PATIENT]].concat()).await?;
    let (call, mut refund) = (edge(&["user=a"]), edge(&["user=a"]));
    refund.descriptors[0].is_negative_hits = true;
    fleet.passes(&call, 1).await?;
    fleet.passes(&refund, 1).await?;
    fleet.send(1, &report(&fleet.send(0, &call).await?)).await?;
    assert_eq!(fleet.passes(&call, 6).await?, 2);
    fleet.never_fell_back().await?;
    Ok(fleet)
}

/// The rules that the docs give for Weir's user.
fn documented_user() -> Result<String> {
    let page = std::fs::read_to_string(checkout("docs/redis.md"))?.replace("\\\n", "");
    let rules = page.lines().find_map(|line| line.strip_prefix("valkey-cli ACL SETUSER ")).unwrap();
    Ok(format!("user default off\nuser {}", rules.replace('\'', "").replace("PASSWORD", PASSWORD)))
}

fn flag(files: &Folder, name: &str, text: &str) -> Result<String> {
    files.write(name, text)?;
    Ok(format!("--redis-{name}={}", files.0.path().join(name).display()))
}

#[tokio::test]
async fn the_documented_user_is_enough_and_its_password_may_be_in_a_file_or_the_url() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let files = Folder::with("")?;
    let file = flag(&files, "password-file", &format!("\u{feff}{PASSWORD}\r\n"))?;
    for program in PROGRAMS {
        let node = Node::start_with(program, &documented_user()?).await?;
        counts(&format!("redis://weir@{}", node.address), &[&file]).await?;
        counts(&format!("redis://weir:{PASSWORD}@{}/3", node.address), &[]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_wrong_password_is_named_never_shown_and_mended_by_changing_the_file() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (files, node) = (Folder::with("")?, Node::start_with(VALKEY, &format!("requirepass {PASSWORD}")).await?);
    let flags = [&*flag(&files, "password-file", "s3cr3t-wrong")?, "--log-level=debug", "--redis", &node.url()];
    let fleet = Fleet::launch(1, &policies(), &flags).await?;
    let daemon = &fleet.servers[0].daemon;
    let status = daemon.get("/serving").text().await?;
    assert!(status.contains("WRONGPASS"), "{status}");

    flag(&files, "password-file", PASSWORD)?;
    fleet.until_all("weir_store_up", 1).await?;
    let mut help = weir::command()?;
    let help = run(help.env("WEIR_REDIS", "redis://:s3cr3t@host").args(["serve", "--help"]), "").await?.success()?;
    assert!(![status, help, daemon.process.log()].concat().contains("s3cr3t"));
    Ok(())
}

#[tokio::test]
async fn tls_with_a_client_certificate_reaches_a_server_and_the_primary_that_a_sentinel_names() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (authority, files) = (Authority::new()?, Folder::with("")?);
    let [port, sentinel_port] = [0; 2].map(|_| free_address().port());
    let (tls, sentinel_tls) = (tls_config(&authority, port)?, tls_config(&authority, sentinel_port)?);
    let _node = Node::start_with(VALKEY, &format!("{}\nrequirepass {PASSWORD}", tls.1)).await?;
    let watching = format!("sentinel monitor {MASTER} 127.0.0.1 {port} 1\nsentinel auth-pass {MASTER} {PASSWORD}");
    let users = "user default off\nuser watcher on >other +sentinel|get-master-addr-by-name";
    let config = format!("{}\ntls-replication yes\n{users}\n{watching}", sentinel_tls.1);
    let _sentinel = Node::start_with(VALKEY, &config).await?;

    let own = authority.issue("weir")?;
    let flags = [
        &*flag(&files, "cert", &own.certificate)?,
        &flag(&files, "key", &own.key)?,
        &flag(&files, "password-file", PASSWORD)?,
        &flag(&files, "sentinel-password-file", "other")?,
        "--redis-sentinel-user=watcher",
        &flag(&files, "ca", &authority.pem())?,
    ];
    let url = format!("rediss://localhost:{port}");
    counts(&url, &flags).await?;
    counts(&format!("rediss+sentinel://localhost:{sentinel_port}/{MASTER}/1"), &flags).await?;

    flag(&files, "ca", &Authority::new()?.pem())?;
    let fleet = Fleet::launch(1, &policies(), &[&flags[..], &["--redis", &url]].concat()).await?;
    fleet.servers[0].daemon.process.wait_for_log("invalid peer certificate").await
}

#[tokio::test]
async fn a_cluster_takes_the_documented_user() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let shards = Shards::start(VALKEY, 0).await?;
    for node in &shards.0 {
        for user in documented_user()?.lines().rev() {
            let words: Vec<_> = user.split_whitespace().skip(1).collect();
            node.tell(&format!("ACL SETUSER {}", words.join(" "))).await?;
        }
    }
    counts(&shards.url().replace("//", &format!("//weir:{PASSWORD}@")), &[]).await.map(drop)
}

#[tokio::test]
async fn a_url_of_the_wrong_kind_is_told_which_to_use_and_checks_are_still_answered() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let (single, shards) = (Node::start().await?, Shards::start(VALKEY, 0).await?);
    let sentinel =
        Node::start_with(VALKEY, &format!("sentinel monitor a 127.0.0.1 {} 1", single.address.port())).await?;
    let [single, shard, sentinel] = [&single, &shards.0[0], &sentinel].map(|node| node.address);
    for (url, advice) in [
        (format!("redis://{shard}"), "it is a Cluster node; write the URL as redis+cluster://"),
        (format!("redis://{sentinel}"), "it is a Sentinel; write the URL as redis+sentinel://"),
        (format!("redis+cluster://{single}"), "it is a single server; write the URL as redis://"),
        (format!("redis+cluster://{sentinel}"), "it is a Sentinel"),
        (format!("redis+sentinel://{single}/a"), "it is a single server"),
        (format!("redis+sentinel://{shard}/a"), "it is a Cluster node"),
        (format!("redis+sentinel://{sentinel}/b"), "the Sentinel knows no master called"),
        (format!("rediss://{single}"), "if it does not use TLS"),
    ] {
        let fleet = Fleet::launch(1, &policies(), &["--redis", &url]).await?;
        until(true, async || Ok(fleet.servers[0].daemon.process.log().contains(advice)))
            .await
            .map_err(|it| it.context(url))?;
        assert_eq!(fleet.passes(&edge(&["user=a"]), 5).await?, 2);
    }
    Ok(())
}

#[tokio::test]
async fn a_redis_that_would_evict_counters_is_warned_of() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    for (policy, warns) in [("volatile-lru", true), ("noeviction", false)] {
        let node = Node::start_with(VALKEY, &format!("maxmemory 1gb\nmaxmemory-policy {policy}")).await?;
        let fleet = Fleet::start(1, &policies(), &node.url(), &[]).await?;
        assert_eq!(fleet.servers[0].daemon.process.log().contains("set maxmemory-policy noeviction"), warns);
    }
    Ok(())
}

#[tokio::test]
async fn a_mistake_in_the_flags_stops_the_start_and_shows_no_password() -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock().await;
    let files = Folder::with(&policies())?;
    let not_pem = flag(&files, "ca", "text")?;
    for (flags, cause) in [
        (["--redis=http://:s3cr3t@localhost", PATIENT], "--redis: it must start with redis://"),
        (["--redis=redis://:s3cr3t@localhost:port", PATIENT], "HOST:PORT"),
        (["--redis=redis://localhost", "--redis-password-file=absent"], "cannot read absent"),
        (["--redis=redis://localhost", &not_pem], "must start with rediss"),
        (["--redis=rediss://localhost", &not_pem], "/ca for TLS: it holds no certificate"),
        (["--redis=redis://localhost", "--redis-prefix={a}"], "letters, digits"),
    ] {
        let ended = run(weir::command()?.args(["serve", "--policies"]).arg(files.0.path()).args(flags), "").await?;
        assert!(ended.code > Some(0) && ended.stderr.contains(cause) && !ended.stderr.contains("s3cr3t"), "{ended:?}");
    }
    Ok(())
}
