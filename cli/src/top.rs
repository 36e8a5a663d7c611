//! `weir top`.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use weir_engine::serving::TopKey;
use weir_page::number;

use crate::output::{Output, counted};
use crate::servers::ServerAccess;

const EVERY: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Top {
    /// Only this RateLimitPolicy's keys.
    policy: Option<String>,
    /// How many keys to show in each list.
    #[arg(long, value_name = "N", default_value = "10")]
    limit: usize,
    /// Print again every 2 s. This is the default for text on a terminal.
    #[arg(long, short)]
    watch: bool,
    /// Print once, even on a terminal.
    #[arg(long, conflicts_with = "watch")]
    once: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: ServerAccess,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    #[serde(skip)]
    namespace: Option<String>,
    replicas: usize,
    busiest: Vec<TopKey>,
    most_refused: Vec<TopKey>,
    warnings: Vec<String>,
}

impl Top {
    pub async fn run(&self) -> Result<()> {
        let is_screen = self.output.is_text() && std::io::stdout().is_terminal() && !self.once;
        let show = |report: Report| {
            write!(std::io::stdout(), "{}", if is_screen { CLEAR_SCREEN } else { "" })?;
            self.output.print(&report, || text(&report))
        };
        show(self.report().await?)?;
        if !(is_screen || self.watch) {
            return Ok(());
        }
        loop {
            tokio::time::sleep(EVERY).await;
            // Replicas come and go, above all in an incident.
            match self.report().await {
                Ok(report) => show(report)?,
                Err(error) => eprintln!("warning: {error:#}"),
            }
        }
    }

    async fn report(&self) -> Result<Report> {
        let (servers, namespace) = self.access.connect().await?;
        let (answers, mut warnings) = servers.gather::<Vec<TopKey>>("/top", None).await?;
        let is_wanted = |row: &TopKey| {
            namespace.as_ref().is_none_or(|it| *it == row.namespace)
                && self.policy.as_ref().is_none_or(|it| *it == row.policy)
        };
        let replicas = answers.len();
        let mut busiest = TopKey::merged(answers.into_iter().flat_map(|(_, rows)| rows).filter(is_wanted));
        let mut most_refused = TopKey::most_refused(&busiest);
        busiest.truncate(self.limit);
        most_refused.truncate(self.limit);
        let idle = self.policy.as_ref().filter(|_| busiest.is_empty());
        warnings
            .extend(idle.map(|it| format!("No policy named {it} has counted a request. weir status has the names.")));
        Ok(Report { namespace, replicas, busiest, most_refused, warnings })
    }
}

fn text(report: &Report) -> Vec<String> {
    let place = report.namespace.as_ref().map_or_else(|| "all namespaces".into(), |it| format!("namespace {it}"));
    let mut lines = vec![format!("The last 10 s in {place}, on {}", counted(report.replicas, "replica", "replicas"))];
    for (title, rows) in [("BUSIEST", &report.busiest), ("MOST REFUSED", &report.most_refused)] {
        lines.extend([String::new(), format!("{title}\tID\tPOLICY\tRULE\tREQUESTS/S\tREFUSED/S")]);
        lines.extend(rows.iter().map(|TopKey { namespace, policy, rule, id, key, requests, refused }| {
            format!("{key}\t{id}\t{namespace}/{policy}\t{rule}\t{}\t{}", number(*requests), number(*refused))
        }));
        lines.extend(rows.is_empty().then(|| "(none)".into()));
    }
    lines.extend(report.warnings.iter().cloned());
    lines
}
