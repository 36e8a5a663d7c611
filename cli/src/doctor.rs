//! `weir doctor`.

mod installation;
mod policies;

use anyhow::{Result, ensure};
use serde::Serialize;
use weir_engine::snapshot::PolicyKind;

use crate::access::{Access, Cluster};
use crate::output::{Output, counted};

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: Access,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    fix: String,
}

fn ok(check: &'static str, message: impl Into<String>) -> Finding {
    Finding { check, level: Level::Ok, message: message.into(), fix: String::new() }
}

fn warning(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { level: Level::Warning, fix: fix.into(), ..ok(check, message) }
}

fn problem(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { level: Level::Problem, ..warning(check, message, fix) }
}

fn or_unchecked(check: &'static str, found: Result<Vec<Finding>>) -> Vec<Finding> {
    let fix = "If that is a matter of rights, ask for the role weir-look, or for one that can read this.";
    found.unwrap_or_else(|error| vec![warning(check, format!("Not checked: {error:#}"), fix)])
}

impl Doctor {
    pub async fn run(&self) -> Result<()> {
        // The installation serves every namespace.
        let cluster = Cluster { namespace: self.access.named_namespace(), ..self.access.connect().await? };
        cluster.client.apiserver_version().await.map_err(crate::access::plainly)?;
        let (crds, istio, operator, servers, volume, policies) = tokio::join!(
            installation::crds(&cluster),
            installation::istio(&cluster),
            installation::operator(&cluster),
            installation::servers(&cluster),
            installation::check_valkey_volume(&cluster),
            cluster.policies(&PolicyKind::ALL, None),
        );
        let (servers, answers) = match servers {
            Ok((findings, answers)) => (Ok(findings), answers),
            Err(error) => (Err(error), Vec::new()),
        };
        let policies = policies.map(|all| policies::check(&all, &answers, &cluster.place()));
        let checks = [
            ("crds", crds),
            ("istio", istio),
            ("operator", operator),
            ("replicas", servers),
            ("volume", volume),
            ("policies", policies),
        ];
        let findings: Vec<_> = checks.into_iter().flat_map(|(check, found)| or_unchecked(check, found)).collect();
        self.output.print(&serde_json::json!({"findings": findings}), || findings.iter().flat_map(text).collect())?;
        let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();
        ensure!(problems == 0, "{}", counted(problems, "problem", "problems"));
        Ok(())
    }
}

fn text(finding: &Finding) -> impl Iterator<Item = String> {
    let level = match finding.level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Problem => "PROBLEM",
    };
    let fix = (!finding.fix.is_empty()).then(|| format!("\t\tFix: {}", finding.fix));
    [format!("{level}\t{}\t{}", finding.check, finding.message)].into_iter().chain(fix)
}
