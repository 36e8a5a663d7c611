//! The server's replicas: each signs in with a Lease that says where it is, and the leader asks each what it serves.
//!
//! Nobody renews these Leases. A replica that has lost the API server may still be serving, so only asking can tell.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures::future::join_all;
use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::DeleteParams;
use kube::runtime::reflector;
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, timeout};
use weir_engine::serving::{ExhaustedBudget, Served, Serving, Store};
use weir_engine::snapshot::Policy;

use crate::contact::{AskError, LABEL, Replica};
use crate::watch::retrying;

const ASK_EVERY: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(2);
/// For a silent replica with no pod. One with a pod may be serving for as long as the pod is there.
const FORGET_AFTER: Duration = Duration::from_mins(1);

/// What the replicas that take traffic have said.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Fleet {
    /// By the replica's name, and then by the policy's key.
    pub answers: BTreeMap<String, BTreeMap<String, Served>>,
    exhausted_budgets: Vec<ExhaustedBudget>,
    /// Where each of them counts.
    pub stores: Vec<Store>,
    /// The names of those that said nothing.
    pub silent: Vec<String>,
}

/// The responses of one round. Their policies may be incremental.
pub(crate) struct FleetUpdate {
    responses: Vec<Serving>,
    silent: Vec<String>,
}

impl Fleet {
    /// Returns the keys of the policies whose entries have changed, and whether every status may be affected.
    pub fn apply_update(&mut self, update: FleetUpdate) -> (Vec<String>, bool) {
        let mut previous = std::mem::replace(self, Self { silent: update.silent, ..Self::default() });
        let mut changed_keys = Vec::new();
        let mut has_new_replica = false;
        for response in update.responses {
            let Some(policies) = response.policies else { continue };
            let answer = match previous.answers.remove(&response.replica) {
                Some(mut answer) if response.is_incremental => {
                    changed_keys.extend(policies.keys().cloned());
                    answer.extend(policies);
                    answer
                }
                Some(answer) => {
                    changed_keys.extend(
                        policies.iter().filter(|(key, it)| answer.get(*key) != Some(it)).map(|(key, _)| key.clone()),
                    );
                    policies
                }
                None => {
                    has_new_replica = true;
                    policies
                }
            };
            self.answers.insert(response.replica, answer);
            self.stores.push(response.store);
            self.exhausted_budgets.extend(response.exhausted_budgets);
        }
        let affects_all = has_new_replica
            || !previous.answers.is_empty()
            || (&previous.stores, &previous.silent) != (&self.stores, &self.silent)
            || previous.exhausted_budgets.len() != self.exhausted_budgets.len();
        (changed_keys, affects_all)
    }

    pub fn find_exhausted_budget(&self, policy: &Policy) -> Option<&ExhaustedBudget> {
        let origin = &policy.origin;
        let mut budgets = self.exhausted_budgets.iter().filter(|budget| budget.namespace == origin.namespace);
        let budget = budgets.find(|budget| budget.policy.as_ref().is_none_or(|name| *name == origin.name));
        budget.filter(|_| policy.counting_rules().next().is_some())
    }

    /// In seconds since the epoch.
    pub fn last_called(&self, key: &str) -> Option<u64> {
        self.served(key).filter_map(|served| served.last_called).max()
    }

    /// What each replica that has it says of one policy.
    pub fn served(&self, key: &str) -> impl Iterator<Item = &Served> {
        self.answers.values().filter_map(move |answer| answer.get(key))
    }
}

/// Asks round after round.
pub(crate) fn fleet(client: Client, namespace: &str) -> impl Stream<Item = FleetUpdate> + use<> {
    let api = Api::<Lease>::namespaced(client, namespace);
    let (leases, writer) = reflector::store();
    let watch = reflector::reflector(writer, watcher::watcher(api.clone(), watcher::Config::default().labels(LABEL)));
    let rounds = stream::unfold(
        Roll { api, leases, silent_since: HashMap::new(), sequences: HashMap::new() },
        async |mut roll| {
            roll.leases.wait_until_ready().await.ok()?;
            tokio::time::sleep(ASK_EVERY).await;
            // On a task of its own, so that a replica is not blamed for a time when the operator was busy with writes.
            let round = tokio::spawn(async move { (Some(roll.call().await), roll) });
            round.await.ok()
        },
    );
    stream::select(rounds, retrying("the replicas", watch).map(|_| None)).filter_map(std::future::ready)
}

struct Roll {
    api: Api<Lease>,
    leases: reflector::Store<Lease>,
    silent_since: HashMap<String, Instant>,
    /// The sequence number of each replica's response in the last round.
    sequences: HashMap<String, u64>,
}

impl Roll {
    async fn call(&mut self) -> FleetUpdate {
        let mut leases = self.leases.state();
        leases.sort_by_key(|lease| lease.name_any());
        let sequences = std::mem::take(&mut self.sequences);
        let ask = async |replica: Replica| {
            let path = format!("/serving?since={}", sequences.get(&replica.name).copied().unwrap_or_default());
            timeout(PATIENCE, replica.ask::<Serving>(None, &path, None)).await
        };
        let answers = join_all(leases.iter().map(|lease| ask(Replica::of(lease))).collect::<Vec<_>>()).await;
        let mut fleet = FleetUpdate { responses: Vec::new(), silent: Vec::new() };
        let before = std::mem::take(&mut self.silent_since);
        for (lease, answer) in leases.iter().zip(answers) {
            let name = lease.name_any();
            let since = before.get(&name).copied().unwrap_or_else(Instant::now);
            let is_gone = match answer {
                Ok(Ok(serving)) if serving.replica == name => {
                    self.sequences.insert(name, serving.sequence);
                    fleet.responses.push(serving);
                    continue;
                }
                Ok(Ok(_) | Err(AskError::Gone)) => true,
                _ => lease.owner_references().is_empty() && since.elapsed() > FORGET_AFTER,
            };
            if is_gone {
                tracing::info!(replica = name, "a replica has gone");
                _ = timeout(PATIENCE, self.api.delete(&name, &DeleteParams::default())).await;
            } else {
                self.silent_since.insert(name.clone(), since);
                fleet.silent.push(name);
            }
        }
        fleet
    }
}
