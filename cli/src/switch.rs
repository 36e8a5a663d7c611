//! `weir breaker`, `weir degrade`, `weir override` and `weir pause`.

mod throw;

use std::num::NonZeroU16;

use anyhow::{Context, Result, bail, ensure};
use weir_engine::breaker::Switch as Position;
use weir_engine::key::{Key, KeyId};
use weir_engine::snapshot::PolicyKind;
use weir_engine::switch::{Change, Effect};
use weir_policy::crd;
use weir_policy::switches::MAX_RESET;

use self::throw::{Order, Terms};
use crate::access::{Cluster, Object};

#[derive(clap::Args)]
pub struct Breaker {
    /// What the breaker is to do.
    position: Wanted,
    /// The CircuitBreakerPolicy.
    policy: String,
    #[command(flatten)]
    terms: Terms,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Wanted {
    /// Refuse every call.
    Open,
    /// Let every call through.
    Close,
    /// Go by the calls' results again.
    Auto,
}

#[derive(clap::Args)]
pub struct Degrade {
    /// The DegradePolicy.
    policy: String,
    /// In place of spec.level. The policy's signals can still raise it.
    #[arg(long, value_parser = clap::value_parser!(u8).range(0..=3), required_unless_present = "end")]
    level: Option<u8>,
    /// End the switch now.
    #[arg(long, conflicts_with_all = ["level", "length"])]
    end: bool,
    #[command(flatten)]
    terms: Terms,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true).args(["raise", "block", "reset", "end"]))]
pub struct Override {
    /// The RateLimitPolicy.
    policy: String,
    /// The rule, if the policy has several.
    #[arg(long)]
    rule: Option<String>,
    /// The key's value, once for each of its parts. Only its id goes to the cluster.
    #[arg(long, value_name = "VALUE")]
    key: Vec<String>,
    /// In place of the value, the id that weir top or weir explain shows.
    #[arg(long, conflicts_with = "key")]
    id: Option<KeyId>,
    /// Make each of the rule's limits so many times as high for this key, such as 5x.
    #[arg(long, value_name = "TIMES", value_parser = times, conflicts_with_all = ["block", "reset"])]
    raise: Option<NonZeroU16>,
    /// Refuse all its requests that the rule matches.
    #[arg(long, conflicts_with = "reset")]
    block: bool,
    /// Give back what it has used, at its next request. By default that may come as late as the limits remember.
    #[arg(long)]
    reset: bool,
    /// End a raise or a block now, or with --reset, a reset.
    #[arg(long, conflicts_with = "length")]
    end: bool,
    #[command(flatten)]
    terms: Terms,
}

#[derive(clap::Args)]
pub struct Pause {
    /// The policies with this name. Put wrl/, wcb/ or wdp/ before it for one kind.
    #[arg(required_unless_present = "all")]
    policy: Option<String>,
    /// Every policy in the namespace, or with -A in the cluster.
    #[arg(long, conflicts_with = "policy")]
    all: bool,
    /// End the pause now.
    #[arg(long, conflicts_with = "length")]
    end: bool,
    #[command(flatten)]
    terms: Terms,
}

fn times(text: &str) -> Result<NonZeroU16, &'static str> {
    let number = text.trim_end_matches('x').parse::<NonZeroU16>().ok().filter(|times| times.get() > 1);
    number.ok_or("write a whole factor from 2x to 65535x")
}

/// The policies that `[KIND/]NAME` means, which are all in one namespace.
async fn named(cluster: &Cluster, kinds: &[PolicyKind], text: &str) -> Result<Vec<Object>> {
    let (prefix, name) = text.split_once('/').map_or((None, text), |(prefix, name)| (Some(prefix), name));
    let spells = |kind: PolicyKind, text: &str| {
        let resource = crd::resource(kind);
        [crd::short_name(kind), &resource.kind, &resource.plural].iter().any(|it| it.eq_ignore_ascii_case(text))
    };
    let picked: Vec<_> = kinds.iter().copied().filter(|&kind| prefix.is_none_or(|it| spells(kind, it))).collect();
    let found = cluster.policies(&picked, Some(name)).await?;
    let what = if let [only] = kinds { format!("{only:?}") } else { "policy".into() };
    let first = found.first().with_context(|| format!("there is no {what} {text} in {}", cluster.place()))?;
    let is_clear = found.iter().all(|it| it.origin.namespace == first.origin.namespace);
    ensure!(is_clear, "several namespaces have a {what} {text}; pick one with -n");
    Ok(found)
}

impl Breaker {
    pub async fn run(&self) -> Result<()> {
        let cluster = self.terms.access.connect().await?;
        let policy = named(&cluster, &[PolicyKind::CircuitBreakerPolicy], &self.policy).await?.remove(0);
        let position = match self.position {
            Wanted::Open => Position::ForcedOpen,
            Wanted::Close => Position::ForcedClosed,
            Wanted::Auto => Position::Auto,
        };
        // Only a spec that forces the breaker needs a switch to keep it automatic.
        let ends =
            position == Position::Auto && policy.whole.data["spec"]["state"].as_str().is_none_or(|it| it == "Auto");
        self.terms.throw(&cluster, vec![policy], Order::new(Effect::Breaker(position), ends)).await
    }
}

impl Degrade {
    pub async fn run(&self) -> Result<()> {
        let cluster = self.terms.access.connect().await?;
        let policies = named(&cluster, &[PolicyKind::DegradePolicy], &self.policy).await?;
        self.terms.throw(&cluster, policies, Order::new(Effect::Level(self.level.unwrap_or(0)), self.end)).await
    }
}

impl Pause {
    pub async fn run(&self) -> Result<()> {
        let cluster = self.terms.access.connect().await?;
        let policies = match &self.policy {
            Some(name) => named(&cluster, &PolicyKind::ALL, name).await?,
            None => cluster.policies(&PolicyKind::ALL, None).await?,
        };
        ensure!(!policies.is_empty(), "there are no policies in {}", cluster.place());
        self.terms.throw(&cluster, policies, Order::new(Effect::Pause, self.end)).await
    }
}

impl Override {
    pub async fn run(&self) -> Result<()> {
        let cluster = self.terms.access.connect().await?;
        let object = named(&cluster, &[PolicyKind::RateLimitPolicy], &self.policy).await?.remove(0);
        let order = self.order(&object)?;
        self.terms.throw(&cluster, vec![object], order).await
    }

    fn order(&self, object: &Object) -> Result<Order> {
        let change = match self.raise {
            Some(times) => Change::Raise(times),
            None if self.reset => Change::Reset,
            None => Change::Block,
        };
        let order = |rule: &str, id| Order::new(Effect::Key { rule: rule.into(), id, change }, self.end);
        let policy = match (throw::compiled(object), &self.rule, self.id) {
            // The rule may be gone by now.
            (_, Some(rule), Some(id)) if self.end => return Ok(order(rule, id)),
            (Some(policy), ..) => policy,
            (None, Some(rule), Some(id)) if self.reset => return Ok(order(rule, id).lasting(MAX_RESET)),
            (None, Some(rule), Some(id)) => return Ok(order(rule, id)),
            _ => bail!("the policy's latest edit is not valid, so name the key with --rule and --id"),
        };
        let is_meant = |name: &String| self.rule.as_ref().is_none_or(|wanted| wanted == name);
        let [rule] = policy.counting_rules().filter(|rule| is_meant(&rule.name)).collect::<Vec<_>>()[..] else {
            let names: Vec<_> = policy.counting_rules().take(20).map(|rule| rule.name.as_str()).collect();
            bail!("give --rule one of the rules that Weir counts: {}", names.join(", "));
        };
        ensure!(!self.block || self.id.is_some() || !self.key.is_empty(), "say whom to block, with --key or --id");
        let id = self.id.map_or_else(|| Key::typed(rule, &self.key).map(|key| key.id(policy.origin.id())), Ok)?;
        let memory = rule.limits.iter().map(|limit| limit.memory()).max().filter(|_| self.reset);
        Ok(memory.into_iter().fold(order(&rule.name, id), |order, memory| order.lasting(memory.min(MAX_RESET))))
    }
}
