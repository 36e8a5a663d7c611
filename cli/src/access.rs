//! How the commands that people run reach a cluster and its policies.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DynamicObject, ListParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use weir_engine::serving::{Served, Serving};
use weir_engine::snapshot::{Origin, PolicyKind};
use weir_policy::crd::{self, PolicyStatus};
use weir_policy::switches::{self, Written};

const API_PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Access {
    /// The policies' namespace [default: the context's, or for doctor all].
    #[arg(long, short, env = "WEIR_NAMESPACE", value_name = "NS", global = true)]
    namespace: Option<String>,
    /// Take the policies of every namespace.
    #[arg(long, short = 'A', global = true)]
    all_namespaces: bool,
    /// The kubeconfig's context to use.
    #[arg(long, env = "WEIR_CONTEXT", value_name = "NAME", global = true)]
    context: Option<String>,
    /// In place of KUBECONFIG and ~/.kube/config.
    #[arg(long, env = "WEIR_KUBECONFIG", value_name = "FILE", global = true)]
    kubeconfig: Option<PathBuf>,
    /// The namespace that Weir runs in.
    #[arg(long, env = "WEIR_WEIR_NAMESPACE", value_name = "NS", default_value = "weir-system", global = true)]
    weir_namespace: String,
}

pub struct Cluster {
    pub client: Client,
    /// `None` for all.
    pub namespace: Option<String>,
    pub home: String,
}

/// A policy as the cluster has it.
pub struct Object {
    pub origin: Origin,
    pub status: PolicyStatus,
    pub whole: DynamicObject,
}

impl Object {
    pub fn new(kind: PolicyKind, whole: DynamicObject) -> Self {
        let status = serde_json::from_value(whole.data["status"].clone()).unwrap_or_default();
        Self { origin: weir_operator::origin(kind, &whole.metadata), status, whole }
    }

    /// Whether it is ready, the reason, and the message. A condition that speaks of an older generation says nothing.
    pub fn readiness(&self) -> (bool, &str, &str) {
        let ready = self.status.conditions.iter().find(|it| it.type_ == "Ready");
        let ready = ready.filter(|it| it.observed_generation == Some(self.origin.generation));
        let unseen = (false, "Unseen", "The operator has not seen this generation.");
        ready.map_or(unseen, |it| (it.status == "True", &it.reason, &it.message))
    }

    pub fn switches_on(&self, now: Timestamp) -> impl Iterator<Item = Written> {
        switches::read(self.whole.annotations()).into_values().flatten().filter(move |it| it.is_on(now))
    }

    /// What each replica that has it says of it.
    pub fn served<'a>(&self, answers: &'a [Serving]) -> impl Iterator<Item = &'a Served> + use<'a> {
        let key = self.origin.key();
        answers.iter().filter_map(move |answer| answer.policies.as_ref()?.get(&key))
    }

    pub fn last_called(&self, answers: &[Serving]) -> Option<Timestamp> {
        let called = self.served(answers).filter_map(|it| Timestamp::from_second(it.last_called?.cast_signed()).ok());
        called.chain(self.status.last_called_time.as_ref().map(|time| time.0)).max()
    }

    pub fn full_name(&self) -> String {
        format!("{} in {}", self.short_name(), self.origin.namespace)
    }

    /// As kubectl takes it.
    pub fn short_name(&self) -> String {
        format!("{}/{}", crd::short_name(self.origin.kind), self.whole.name_any())
    }
}

impl Access {
    pub fn named_namespace(&self) -> Option<String> {
        self.namespace.clone().filter(|_| !self.all_namespaces)
    }

    pub async fn connect(&self) -> Result<Cluster> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        let mut config = match (&self.kubeconfig, &self.context) {
            (Some(file), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await.context("no cluster to talk to; set KUBECONFIG")?,
        };
        let namespace = self.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        (config.connect_timeout, config.read_timeout) = (Some(API_PATIENCE), Some(API_PATIENCE));
        let (client, home) = (config.try_into()?, self.weir_namespace.clone());
        Ok(Cluster { client, namespace: (!self.all_namespaces).then_some(namespace), home })
    }
}

/// The API server's own words, without the rest of its answer.
pub fn plainly(error: kube::Error) -> anyhow::Error {
    if let kube::Error::Api(status) = error { anyhow::anyhow!("{}", status.message) } else { error.into() }
}

impl Cluster {
    pub fn api(&self, kind: PolicyKind, namespace: Option<&str>) -> Api<DynamicObject> {
        let (client, resource) = (self.client.clone(), crd::resource(kind));
        match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        }
    }

    /// Those of these kinds, or just those with this name.
    pub async fn policies(&self, kinds: &[PolicyKind], name: Option<&str>) -> Result<Vec<Object>> {
        let params = ListParams { field_selector: name.map(|it| format!("metadata.name={it}")), ..Default::default() };
        let lists = kinds.iter().map(async |&kind| {
            let list = self.api(kind, self.namespace.as_deref()).list(&params).await.map_err(|error| match error {
                kube::Error::Api(status) if status.code == 404 => {
                    anyhow::anyhow!("its CRD is not installed; run weir doctor")
                }
                other => plainly(other),
            });
            let list = list.with_context(|| format!("cannot list {}", crd::resource(kind).plural))?;
            anyhow::Ok(list.items.into_iter().map(move |object| Object::new(kind, object)))
        });
        let mut all: Vec<_> = try_join_all(lists).await?.into_iter().flatten().collect();
        all.sort_by(|a, b| a.origin.namespace.cmp(&b.origin.namespace));
        Ok(all)
    }

    pub fn place(&self) -> String {
        self.namespace.as_ref().map_or_else(|| "any namespace".into(), |it| format!("namespace {it}"))
    }

    pub async fn has_leader(&self) -> Result<bool> {
        let leader = weir_operator::get_leader(&Api::namespaced(self.client.clone(), &self.home)).await;
        Ok(leader.map_err(plainly)?.is_some())
    }
}
