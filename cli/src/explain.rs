//! `weir explain`.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use serde::Serialize;
use weir_engine::explain::{Entries, Explanation, Finding, Pick, Question};
use weir_engine::serving::Store;
use weir_engine::snapshot::{Mode, PolicyKind};
use weir_engine::wire::entry;
use weir_policy::crd;

use crate::output::{Output, roughly};
use crate::servers::ServerAccess;

#[derive(clap::Args)]
pub struct Explain {
    /// What the request passes, as [KIND/]NAME[:SECTION]. Put commas between a gateway, its route and the Service.
    #[arg(required_unless_present = "domain", value_parser = targets)]
    targets: Option<std::vec::Vec<Pick>>,
    /// The request's path, with its query.
    #[arg(default_value = "/")]
    path: String,
    /// The request's method.
    #[arg(long, short = 'X', default_value = "GET")]
    method: String,
    /// A header of the request's.
    #[arg(long, short = 'H', value_name = "NAME: VALUE", value_parser = |text: &str| pair(text, ':'))]
    header: Vec<(String, String)>,
    /// The request's host.
    #[arg(long)]
    host: Option<String>,
    /// The client's address.
    #[arg(long, value_name = "IP")]
    client_ip: Option<IpAddr>,
    /// The client's identity in the mesh.
    #[arg(long, value_name = "ID")]
    principal: Option<String>,
    /// A claim of its JWT. Give a list's members one by one.
    #[arg(long, value_name = "NAME=VALUE", value_parser = |text: &str| pair(text, '='))]
    claim: Vec<(String, String)>,
    /// In place of targets, the domain of a call with hand-written descriptors.
    #[arg(long, conflicts_with_all = ["targets", "header", "host", "client_ip", "principal", "claim"])]
    #[arg(requires = "descriptor")]
    domain: Option<String>,
    /// One descriptor of that call.
    #[arg(long, value_name = "KEY=VALUE[,KEY=VALUE]", requires = "domain", value_parser = descriptor)]
    descriptor: Vec<Entries>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: ServerAccess,
}

#[derive(Serialize)]
struct Answer<'a> {
    replica: &'a str,
    #[serde(flatten)]
    explanation: Explanation,
}

fn targets(text: &str) -> Result<Vec<Pick>, std::convert::Infallible> {
    text.split(',').map(str::parse).collect()
}

fn pair(text: &str, between: char) -> Result<(String, String), String> {
    let (name, value) =
        text.split_once(between).ok_or_else(|| format!("put {between:?} between a name and a value"))?;
    Ok((name.trim().into(), value.trim().into()))
}

fn descriptor(text: &str) -> Result<Entries, String> {
    text.split(',').map(|entry| pair(entry, '=')).collect()
}

impl Explain {
    /// What a proxy would put into its check.
    fn entries(&self) -> Entries {
        let named = |wanted: &str| {
            let found = self.header.iter().filter(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.as_str()).collect::<Vec<_>>()
        };
        let first = |name| named(name).first().map(ToString::to_string);
        let fixed = [
            (entry::PATH, Some(self.path.clone())),
            (entry::METHOD, Some(self.method.to_ascii_uppercase())),
            (entry::HOST, self.host.clone().or_else(|| first("host"))),
            (entry::CONTENT_LENGTH, first("content-length")),
            (entry::CONTENT_TYPE, first("content-type")),
            (entry::CALLER, self.method.eq_ignore_ascii_case("GET").then(String::new)),
            (entry::CLIENT_IP, self.client_ip.map(|address| address.to_string())),
            (entry::PRINCIPAL, self.principal.clone()),
        ];
        let mut entries: Entries = fixed.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect();
        for (name, value) in &self.header {
            let name = name.to_ascii_lowercase();
            entries.push((format!("{}{name}", entry::FIRST_HEADER), value.clone()));
            entries.push((format!("{}{name}", entry::HEADER), named(&name).join(",")));
        }
        for (name, value) in &self.claim {
            let is_list = self.claim.iter().filter(|(other, _)| other == name).count() > 1;
            entries
                .push((format!("{}{name}", if is_list { entry::JWT_MEMBER } else { entry::JWT_CLAIM }), value.clone()));
        }
        entries
    }

    pub async fn run(&self) -> Result<()> {
        let (servers, namespace) = self.access.connect().await?;
        let question = if let Some(domain) = self.domain.clone() {
            Question::Call { domain, descriptors: self.descriptor.clone() }
        } else {
            let targets = self.targets.clone().unwrap_or_default();
            Question::Request { namespace, targets, entries: self.entries() }
        };
        let (mut answers, missing) =
            servers.gather::<Explanation>("/explain", Some(&serde_json::to_vec(&question)?)).await?;
        for line in missing {
            eprintln!("warning: {line}");
        }
        answers.retain(|(_, answer)| !answer.rules.is_empty());
        ensure!(!answers.is_empty(), "no policy in force has that target or domain; see weir status -A");
        // Replicas that share Redis agree.
        if answers.iter().all(|(_, answer)| answer.store == Store::Redis) {
            answers.truncate(1);
        }
        let answer = |(replica, explanation)| Answer { replica, explanation };
        let answers: Vec<_> = answers.into_iter().map(answer).collect();
        self.output.print(&serde_json::json!({"answers": answers}), || {
            answers.iter().map(|answer| text(answer, answers.len() > 1)).collect::<Vec<_>>().join(&String::new())
        })
    }
}

fn text(answer: &Answer, is_one_of_many: bool) -> Vec<String> {
    let name = |it: &Finding| format!("{}/{} {}", crd::short_name(it.kind), it.policy, it.rule);
    let place = if is_one_of_many { format!(" by replica {}", answer.replica) } else { String::new() };
    let verdict = format!("{:?}", answer.explanation.verdict).to_lowercase();
    let mut lines = vec![format!("The request would be {verdict}{place}. Nothing was spent.")];
    if let Store::RedisFailing(cause) = &answer.explanation.store {
        lines.push(format!("Redis is failing, so these may be the replica's own counts: {cause}"));
    }
    let (matching, others): (Vec<_>, Vec<_>) = answer.explanation.rules.iter().partition(|rule| rule.matches);
    for rule in matching {
        let what = match (rule.acts, rule.mode) {
            (false, Mode::Enforce) => "matches",
            (false, Mode::Shadow) => "matches, in shadow",
            (true, Mode::Shadow) => "would act, but is in shadow",
            (true, Mode::Enforce) if rule.kind == PolicyKind::DegradePolicy => "DEGRADES",
            (true, Mode::Enforce) => "REFUSES",
        };
        lines.extend([String::new(), format!("{} {what}: {}", name(rule), rule.because)]);
        lines.extend((!rule.limits.is_empty()).then(|| "  LIMIT\tKEY\tID\tUSED\tLEFT\tRESETS IN".into()));
        lines.extend(rule.limits.iter().map(|it| {
            let reset = if it.used == 0 { "-".into() } else { roughly(it.reset_micros) };
            format!("  {}\t{}\t{}\t{}\t{}\t{reset}", it.limit, it.key, it.key_id, it.used, it.remaining)
        }));
    }
    if !others.is_empty() {
        lines.extend([String::new(), "DOES NOT MATCH\tBECAUSE".into()]);
        lines.extend(others.into_iter().map(|rule| format!("{}\t{}", name(rule), rule.because)));
    }
    lines
}
