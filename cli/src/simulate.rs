//! `weir simulate`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressStyle};
use weir_page::{count, moment, percent};
use weir_simulate::{Outcome, Settings, TargetHosts};

use crate::files;
use crate::output::Output;

/// Apart from 1 for an error and 2 for a wrong flag.
const OVER_BUDGET: u8 = 3;
const BUFFER_BYTES: usize = 256 << 10;
const RULES_SHOWN: usize = 30;
const ITEMS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Simulate {
    /// A YAML file, or a folder of them.
    #[arg(long, env = "WEIR_POLICIES", value_name = "PATH")]
    policies: PathBuf,
    /// An access log in Envoy's or Istio's default text, or in JSON. It may be a .gz, or - for standard input. Give
    /// each proxy's by itself.
    #[arg(long, env = "WEIR_LOG", value_name = "FILE", required = true, num_args = 1..)]
    log: Vec<PathBuf>,
    /// Also write a report with plots here.
    #[arg(long, env = "WEIR_HTML", value_name = "FILE")]
    html: Option<PathBuf>,
    /// Which lines are for a target, where its name does not tell. Without a host, all are.
    #[arg(long, value_name = "[KIND/]NAME[=HOST]")]
    target: Vec<TargetHosts>,
    /// How many load balancers append to x-forwarded-for, for a log with no remote address.
    #[arg(long, env = "WEIR_TRUSTED_HOPS", value_name = "N", default_value = "0")]
    trusted_hops: usize,
    /// Exit with 3 if more than this share of the targets' requests would be refused, such as 0.5%.
    #[arg(long, env = "WEIR_MAX_REFUSED", value_name = "PERCENT", value_parser = share)]
    max_refused: Option<f64>,
    /// Exit with 3 if breakers would trip more often than this.
    #[arg(long, env = "WEIR_MAX_TRIPS", value_name = "N")]
    max_trips: Option<u64>,
    #[command(flatten)]
    output: Output,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok().filter(|number| (0.0..=100.0).contains(number));
    number.ok_or("write a share from 0% to 100%")
}

/// `progress` shows only on a terminal.
fn open(path: &Path, progress: &ProgressBar) -> Result<(String, Box<dyn BufRead>)> {
    let failed = || format!("cannot read {}", path.display());
    let raw: Box<dyn Read> = if path == Path::new("-") {
        Box::new(progress.wrap_read(std::io::stdin()))
    } else {
        let file = File::open(path).with_context(failed)?;
        progress.inc_length(file.metadata().with_context(failed)?.len());
        Box::new(progress.wrap_read(file))
    };
    let is_packed = path.extension().is_some_and(|end| end == "gz");
    let plain = if is_packed { Box::new(MultiGzDecoder::new(raw)) } else { raw };
    Ok((path.display().to_string(), Box::new(BufReader::with_capacity(BUFFER_BYTES, plain))))
}

impl Simulate {
    pub fn run(&self) -> Result<ExitCode> {
        let snapshot = files::load_clean(&self.policies, &mut std::io::stderr())?;
        let progress = ProgressBar::new(0).with_style(ProgressStyle::with_template("{wide_bar} {bytes}, {eta} left")?);
        let logs = self.log.iter().map(|path| open(path, &progress)).collect::<Result<_>>()?;
        let settings = Settings { targets: self.target.clone(), trusted_hops: self.trusted_hops };
        let outcome = weir_simulate::run(&snapshot, &settings, logs);
        progress.finish_and_clear();
        let outcome = outcome?;

        let causes: Vec<_> = outcome.unreadable.iter().map(ToString::to_string).collect();
        ensure!(outcome.requests > 0, "the log has no request that can be read. {}", causes.join(" "));
        self.output.print(&outcome, || text(&outcome))?;
        if let Some(file) = &self.html {
            let written = std::fs::write(file, weir_simulate::html::page(&outcome));
            written.with_context(|| format!("cannot write {} (--html)", file.display()))?;
        }
        // A gate that has tried nothing must not pass.
        let is_gate = self.max_refused.is_some() || self.max_trips.is_some();
        ensure!(!is_gate || outcome.targeted > 0, "no request was for a policy's target");
        ensure!(!is_gate || outcome.requests * 2 > outcome.lines, "most of the log could not be read");
        #[expect(clippy::cast_precision_loss, reason = "no log has 2^53 lines")]
        let refused = 100.0 * outcome.refused as f64 / outcome.targeted as f64;
        let trips = outcome.breakers.iter().map(|breaker| breaker.trips).sum::<u64>();
        let excess = [
            self.max_refused.filter(|&most| refused > most).map(|most| format!("over {most}% would be refused")),
            self.max_trips.filter(|&most| trips > most).map(|most| format!("breakers would trip over {most} times")),
        ];
        excess.iter().flatten().for_each(|line| eprintln!("weir: {line}"));
        Ok(if excess.iter().any(Option::is_some) { OVER_BUDGET.into() } else { ExitCode::SUCCESS })
    }
}

fn text(outcome: &Outcome) -> Vec<String> {
    let share = |part, whole| format!("{} of {} ({})", count(part), count(whole), percent(part, whole));
    let (from, to) = (moment(outcome.span.0), moment(outcome.span.1));
    let mut lines =
        vec![format!("Would refuse {} requests, from {from} to {to} UTC.", share(outcome.refused, outcome.requests))];
    for rule in outcome.rules.iter().take(RULES_SHOWN) {
        lines.extend([
            String::new(),
            format!("{} {}: refuses {}", rule.policy, rule.rule, share(rule.refused, rule.matched)),
        ]);
        lines.extend(
            rule.refused_keys.iter().take(ITEMS_SHOWN).map(|it| format!("  {}\t{} refused", it.key, count(it.refused))),
        );
        for it in &rule.limits {
            let most = it.suggested_for_most.as_ref().map(|less| format!(", or for 99% of keys {less}"));
            lines.push(format!("  {} saw a peak of {}, over {} keys", it.limit, count(it.peak), count(it.keys)));
            lines.push(format!("    to refuse nobody, {}{}", it.suggested, most.unwrap_or_default()));
        }
    }
    for it in outcome.breakers.iter().take(RULES_SHOWN) {
        let refused = share(it.refused, it.calls);
        lines.extend([String::new(), format!("{} breaker: trips: {}; refuses {refused}", it.policy, count(it.trips))]);
        lines.extend(
            it.transitions
                .iter()
                .take(ITEMS_SHOWN)
                .map(|it| format!("  {}\t{:?}\t{:?}", moment(it.at), it.to, it.cause)),
        );
        lines.push(format!(
            "  the worst window has {}% errors, and the p99 is {}",
            it.peak_error_percent, it.p99_micros
        ));
        lines.push(format!("    to stay closed, {}", it.suggested));
    }
    lines.extend([String::new(), "TARGET\tREQUESTS\tHOSTS".into()]);
    let targets = outcome.targets.iter().take(RULES_SHOWN);
    lines.extend(targets.map(|it| format!("{}\t{}\t{}", it.target, count(it.requests), it.hosts)));
    let is_cut = outcome.rules.len().max(outcome.breakers.len()).max(outcome.targets.len()) > RULES_SHOWN;
    let remarks = outcome.notes.iter().cloned().chain(outcome.unreadable.iter().map(ToString::to_string));
    let remarks: Vec<_> = remarks.chain(is_cut.then(|| "Some lists are cut short; -o json has all.".into())).collect();
    lines.extend((!remarks.is_empty()).then(String::new).into_iter().chain(remarks));
    lines
}
