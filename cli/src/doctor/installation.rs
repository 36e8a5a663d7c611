//! The checks on what Weir needs, and on its own parts.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::Value;
use weir_engine::serving::{Serving, Store};
use weir_engine::snapshot::PolicyKind;
use weir_policy::crd;

use super::{Finding, ok, problem, warning};
use crate::access::{Cluster, plainly};
use crate::output::counted;

const OLDEST_ISTIO: (u32, u32) = (1, 28);

/// A field that this release has, and the installed schema lacks.
fn missing_field(ours: &Value, theirs: &Value) -> Option<String> {
    let (ours, theirs) = (ours.get("items").unwrap_or(ours), theirs.get("items").unwrap_or(theirs));
    ours["properties"].as_object()?.iter().find_map(|(name, schema)| match theirs["properties"].get(name) {
        None => Some(name.clone()),
        Some(known) => missing_field(schema, known).map(|rest| format!("{name}.{rest}")),
    })
}

pub(super) async fn crds(cluster: &Cluster) -> Result<Vec<Finding>> {
    let (api, mut findings) = (Api::<CustomResourceDefinition>::all(cluster.client.clone()), Vec::new());
    let schema = |it: &CustomResourceDefinition| {
        serde_json::to_value(it.spec.versions.first().and_then(|it| it.schema.as_ref()?.open_api_v3_schema.as_ref()))
    };
    for ours in PolicyKind::ALL.map(crd::definition) {
        let (name, fix) = (ours.name_any(), "Upgrade the chart, or run: weir render crds | kubectl apply -f -");
        let Some(theirs) = api.get_opt(&name).await.map_err(plainly)? else {
            findings.push(problem("crds", format!("{name} is not installed."), fix));
            continue;
        };
        let older = missing_field(&schema(&ours)?, &schema(&theirs)?);
        findings
            .extend(older.map(|it| problem("crds", format!("{name} is older than this release: it lacks {it}."), fix)));
    }
    findings.extend(findings.is_empty().then(|| ok("crds", "All three are installed, and have every field.")));
    Ok(findings)
}

pub(super) async fn istio(cluster: &Cluster) -> Result<Vec<Finding>> {
    let all = Api::<Deployment>::all(cluster.client.clone()).list(&ListParams::default().labels("app=istiod")).await;
    let check = |istiod: Deployment| {
        let name = format!("{}/{}", istiod.namespace().unwrap_or_default(), istiod.name_any());
        let image =
            istiod.spec.and_then(|it| it.template.spec?.containers.into_iter().next()?.image).unwrap_or_default();
        let tag = image.split('@').next().and_then(|it| it.rsplit(':').next()).unwrap_or_default();
        let mut numbers = tag.trim_start_matches('v').split(['.', '-']).map(|number| number.parse::<u32>().ok());
        let upgrade = format!("Use Istio {}.{} or later, and restart its proxies.", OLDEST_ISTIO.0, OLDEST_ISTIO.1);
        match numbers.next().flatten().zip(numbers.next().flatten()) {
            Some(version) if version >= OLDEST_ISTIO => ok("istio", format!("{name} is Istio {tag}.")),
            Some(_) => {
                problem("istio", format!("{name} is Istio {tag}, whose proxies refuse Weir's filters."), upgrade)
            }
            None => warning("istio", format!("The image of {name} does not tell its version: {image}"), upgrade),
        }
    };
    let mut findings: Vec<_> = all.map_err(plainly)?.into_iter().map(check).collect();
    let none = "No istiod runs in this cluster. Without Istio, proxies need config from weir render envoy.";
    findings.extend(findings.is_empty().then(|| ok("istio", none)));
    Ok(findings)
}

fn look_at(cluster: &Cluster, component: &str) -> String {
    let selector = format!("app.kubernetes.io/name=weir,app.kubernetes.io/component={component}");
    format!("See why with: kubectl -n {} describe pods -l {selector}", cluster.home)
}

pub(super) async fn operator(cluster: &Cluster) -> Result<Vec<Finding>> {
    let message = format!("No operator leads in {}, so edits and new switches wait.", cluster.home);
    let fix = format!("{}. If Weir runs elsewhere, give --weir-namespace.", look_at(cluster, "operator"));
    Ok(vec![if cluster.has_leader().await? { ok("operator", "One leads.") } else { problem("operator", message, fix) }])
}

/// Also returns what they said.
pub(super) async fn servers(cluster: &Cluster) -> Result<(Vec<Finding>, Vec<Serving>)> {
    let (servers, fix) = (cluster.servers().await?, look_at(cluster, "server"));
    let (mut findings, mut answers) = (Vec::new(), Vec::new());
    for (name, answer) in servers.ask::<Serving>("/serving", None).await {
        match answer {
            Err(error) => findings.push(problem("replicas", format!("Cannot ask {name}: {error:#}."), &fix)),
            Ok(Serving { policies: None, .. }) => {
                findings.push(problem("replicas", format!("{name} has no snapshot yet."), "Start the operator."));
            }
            Ok(answer) => answers.push(answer),
        }
    }
    if servers.replicas.is_empty() {
        findings.push(problem("replicas", format!("No server runs in {}, so nothing is limited.", cluster.home), fix));
    } else if !answers.is_empty() {
        findings.push(ok("replicas", format!("{} serving.", counted(answers.len(), "is", "are"))));
        findings.push(store(&answers));
        findings.extend(check_budgets(&answers));
    }
    Ok((findings, answers))
}

fn store(answers: &[Serving]) -> Finding {
    let failing = |it: &Serving| if let Store::RedisFailing(cause) = &it.store { Some(cause.clone()) } else { None };
    let count = answers.len();
    if let Some(cause) = answers.iter().find_map(failing) {
        let fix = "Bring Redis back, or mend redis.url and its Secret. The replicas rejoin by themselves.";
        problem("store", format!("Redis is failing, so each policy's failureMode applies: {cause}"), fix)
    } else if answers.iter().all(|it| it.store == Store::Redis) {
        ok("store", "Every replica counts in Redis.")
    } else if count == 1 {
        ok("store", "The one replica counts in its memory, so quotas are reset when it restarts.")
    } else {
        let message = format!("{count} replicas count apart, and so admit up to {count} times each limit.");
        warning("store", message, "Set redis.url or valkey.enabled in the chart, or run one replica.")
    }
}

fn check_budgets(answers: &[Serving]) -> impl Iterator<Item = Finding> {
    let exhausted = answers.iter().flat_map(|answer| &answer.exhausted_budgets);
    let by_owner: BTreeMap<_, _> = exhausted.map(|budget| ((&budget.namespace, &budget.policy), budget)).collect();
    by_owner.into_values().map(|budget| {
        let value = if budget.is_in_redis { "Redis's maxmemory (valkey.maxMemory)" } else { "server.maxKeys" };
        let fix = format!("Find the source of the keys with weir top, or raise {value}.");
        warning("store", format!("{budget}, so new keys follow failureMode."), fix)
    })
}

/// Finds nothing if the chart's Valkey is not installed.
pub(super) async fn check_valkey_volume(cluster: &Cluster) -> Result<Vec<Finding>> {
    let selector = ListParams::default().labels("app.kubernetes.io/name=weir,app.kubernetes.io/component=valkey");
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), &cluster.home).list(&selector).await.map_err(plainly)?;
    if pods.items.is_empty() {
        return Ok(Vec::new());
    }
    let mut volumes = pods.into_iter().filter_map(|pod| pod.spec?.volumes).flatten();
    let Some(source) = volumes.find_map(|volume| volume.persistent_volume_claim) else {
        let message = "Valkey has no persistent volume, so quotas are reset when its pod is deleted or evicted.";
        let fix = "Set valkey.persistence.enabled=true and valkey.persistence.storageClass in the chart.";
        return Ok(vec![warning("volume", message, fix)]);
    };
    let claims = Api::<PersistentVolumeClaim>::namespaced(cluster.client.clone(), &cluster.home);
    let claim = claims.get_opt(&source.claim_name).await.map_err(plainly)?;
    let phase = claim.and_then(|claim| claim.status?.phase).unwrap_or_else(|| "missing".into());
    Ok(vec![if phase == "Bound" {
        ok("volume", "Valkey keeps its data on a persistent volume.")
    } else {
        let message = format!("The PersistentVolumeClaim {} is {phase}, so Valkey cannot start.", source.claim_name);
        let fix = "Create a default StorageClass, or set valkey.persistence.storageClass in the chart. \
                   To run without a volume, set valkey.persistence.enabled=false.";
        problem("volume", message, fix)
    }])
}
