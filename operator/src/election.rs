//! Leader election through a Lease.
//!
//! A leader stops [`RENEW_DEADLINE`] after it sent its last successful renewal. Another replica takes over only after it
//! has seen the Lease unchanged for [`LEASE_DURATION`], which is longer. Each measures that on its own monotonic clock.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::RETRY;

const LEASE_NAME: &str = "weir-operator";
const LEASE_SECONDS: u16 = 8;
const LEASE_DURATION: Duration = Duration::from_secs(LEASE_SECONDS as u64);
const RENEW_DEADLINE: Duration = Duration::from_secs(6);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// The Kubernetes limit on the name of a field manager.
const MAX_MANAGER_BYTES: usize = 128;

pub(crate) struct Election {
    api: Api<Lease>,
    identity: String,
    /// The last version of the Lease that was read, and when it was first read.
    observed: Option<(Option<LeaseSpec>, Instant)>,
}

impl Election {
    pub fn new(client: Client, namespace: &str, identity: String) -> Self {
        Self { api: Api::namespaced(client, namespace), identity, observed: None }
    }

    /// Waits until this replica holds the Lease. Returns the time at which the successful write was sent.
    pub async fn acquire_lease(&mut self, on_standby: impl Fn()) -> Instant {
        loop {
            let started = Instant::now();
            match timeout(REQUEST_TIMEOUT, self.try_hold()).await {
                Ok(Ok(true)) => return started,
                Ok(Ok(false)) => on_standby(),
                Ok(Err(error)) => tracing::warn!(%error, "cannot take part in the election; trying again"),
                Err(_) => tracing::warn!("the API server did not respond in the election; trying again"),
            }
            sleep(RETRY / 2).await;
        }
    }

    /// Renews the Lease, and returns as soon as this replica must stop leading.
    pub async fn renew_until_lost(&mut self, mut renewed_at: Instant) {
        loop {
            let renewing = async {
                loop {
                    sleep(RETRY).await;
                    let started = Instant::now();
                    match timeout(REQUEST_TIMEOUT, self.try_hold()).await {
                        Ok(Ok(is_holder)) => return is_holder.then_some(started),
                        Ok(Err(error)) => tracing::warn!(%error, "cannot renew the Lease; trying again"),
                        Err(_) => {}
                    }
                }
            };
            let Ok(Some(started)) = timeout_at(renewed_at + RENEW_DEADLINE, renewing).await else { return };
            renewed_at = started;
        }
    }

    /// Lets another replica lead at once. If this fails, the Lease expires.
    pub async fn release_lease(&self) {
        let releasing = async {
            let lease = self.api.get(LEASE_NAME).await.ok()?;
            lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| **holder == self.identity)?;
            self.api
                .replace(LEASE_NAME, &self.build_params(), &Lease { spec: Some(LeaseSpec::default()), ..lease })
                .await
                .ok()
        };
        _ = timeout(REQUEST_TIMEOUT, releasing).await;
    }

    /// Takes or renews the Lease. Returns false if another replica holds it.
    async fn try_hold(&mut self) -> kube::Result<bool> {
        let lease = self.api.get_opt(LEASE_NAME).await?;
        let spec = lease.as_ref().and_then(|lease| lease.spec.clone());
        let get_holder =
            |spec: &Option<LeaseSpec>| spec.as_ref()?.holder_identity.clone().filter(|holder| !holder.is_empty());
        // If the Lease has been deleted, its last holder may not have noticed yet.
        if lease.is_some() && self.observed.as_ref().is_none_or(|(observed, _)| *observed != spec) {
            self.observed = Some((spec.clone(), Instant::now()));
        }
        if let Some((observed, since)) = &self.observed
            && get_holder(observed).is_some_and(|holder| holder != self.identity)
            && since.elapsed() < LEASE_DURATION
        {
            return Ok(false);
        }
        let now = MicroTime(Timestamp::now());
        let is_renewal = get_holder(&spec).as_ref() == Some(&self.identity);
        let spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(LEASE_SECONDS.into()),
            acquire_time: spec.and_then(|spec| spec.acquire_time).filter(|_| is_renewal).or(Some(now.clone())),
            renew_time: Some(now),
            ..LeaseSpec::default()
        });
        // The resource version in the metadata makes the write fail if another replica has written first.
        let written = if let Some(lease) = lease {
            self.api.replace(LEASE_NAME, &self.build_params(), &Lease { spec, ..lease }).await?
        } else {
            let metadata = ObjectMeta { name: Some(LEASE_NAME.into()), ..ObjectMeta::default() };
            self.api.create(&self.build_params(), &Lease { metadata, spec }).await?
        };
        self.observed = Some((written.spec, Instant::now()));
        Ok(true)
    }

    fn build_params(&self) -> PostParams {
        let field_manager = self.identity[..self.identity.floor_char_boundary(MAX_MANAGER_BYTES)].to_owned();
        PostParams { field_manager: Some(field_manager), ..PostParams::default() }
    }
}

/// Who leads, if anybody's hold has not run out.
pub async fn get_leader(leases: &Api<Lease>) -> kube::Result<Option<String>> {
    let lease = leases.get_opt(LEASE_NAME).await?.and_then(|lease| lease.spec).unwrap_or_default();
    let ends = lease.renew_time.map(|at| at.0.as_second() + i64::from(lease.lease_duration_seconds.unwrap_or(0)));
    Ok(lease.holder_identity.filter(|_| ends >= Some(Timestamp::now().as_second())))
}
