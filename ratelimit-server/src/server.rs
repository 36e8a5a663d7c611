//! The server's life: it loads policies, serves, and drains.

use std::cell::Cell;
use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use futures::future::OptionFuture;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};
use weir_engine::snapshot::Snapshot;

use crate::admin::Readiness;
use crate::call::MAX_MESSAGE_BYTES;
use crate::connection::Services;
use crate::limiter::Limiter;
use crate::listener::Workers;
use crate::loader;
use crate::proto::rate_limit_service_server::{RateLimitServiceServer, SERVICE_NAME};
use crate::tls::Tls;

/// A health watch never ends by itself, so a drain waits only this long once no check is held.
const LAST_CALLS: Duration = Duration::from_secs(1);

pub struct Server {
    pub limiter: Arc<Limiter>,
    pub listener: TcpListener,
    pub tls: Option<Tls>,
    pub threads: NonZeroUsize,
    pub readiness: Readiness,
}

impl Server {
    /// Serves the latest of `snapshots` until `stop` resolves. It then turns unready, goes on serving for the time
    /// that `stop` gave, and finishes the calls under way.
    pub async fn run(
        self,
        snapshots: impl Stream<Item = Snapshot>,
        stop: impl Future<Output = Duration>,
    ) -> io::Result<()> {
        let limiter = self.limiter;
        let (reporter, health) = health_reporter();
        let probes = Probes { reporter, readiness: self.readiness, is_draining: Cell::new(false) };
        probes.set(ServingStatus::NotServing).await;
        let services = services(&limiter, Routes::new(health))?;
        let workers = Workers::start(self.threads, limiter.budget)?;
        limiter.shared().into_iter().for_each(|store| workers.spawn(Arc::clone(store).keep()));
        workers.spawn(Arc::clone(&limiter).keep_breakers());

        let until_drained = async {
            let delay = stop.await;
            probes.is_draining.set(true);
            probes.set(ServingStatus::NotServing).await;
            tracing::info!(?delay, "draining");
            tokio::time::sleep(delay).await;
        };
        tokio::select! {
            () = until_drained => {}
            never = loader::run(snapshots, &limiter, async || probes.set(ServingStatus::Serving).await) => match never {},
            Some(never) = OptionFuture::from(self.tls.as_ref().map(Tls::follow)) => match never {},
            () = workers.accept(self.listener, self.tls.as_ref(), services) => {}
            () = limiter.sweep() => {}
        }
        loop {
            let held = limiter.holds_calls();
            if tokio::time::timeout(LAST_CALLS, workers.close()).await.is_ok() || !(held || limiter.holds_calls()) {
                return Ok(());
            }
        }
    }
}

/// The gRPC health service and `/readyz`, which always agree.
struct Probes {
    reporter: HealthReporter,
    readiness: Readiness,
    is_draining: Cell<bool>,
}

impl Probes {
    async fn set(&self, status: ServingStatus) {
        let status = if self.is_draining.get() { ServingStatus::NotServing } else { status };
        for service in ["", SERVICE_NAME] {
            self.reporter.set_service_status(service, status).await;
        }
        self.readiness.set(status == ServingStatus::Serving);
    }
}

fn services(limiter: &Arc<Limiter>, health: Routes) -> io::Result<Services> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(crate::proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let tonic = Routes::from(health.into_axum_router().merge(crate::degrade::hooks::routes(Arc::clone(limiter))))
        .add_service(RateLimitServiceServer::new(Arc::clone(limiter)).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(reflection().build_v1().map_err(io::Error::other)?)
        .add_service(reflection().build_v1alpha().map_err(io::Error::other)?);
    Ok(Services { limiter: Arc::clone(limiter), tonic })
}
