//! Hands a proxy its mesh certificate over SDS, as the agent in its pod would.

use std::net::SocketAddr;

use anyhow::Result;
use envoy_types::pb::envoy::config::core::v3::DataSource;
use envoy_types::pb::envoy::config::core::v3::data_source::Specifier;
use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3::{
    CertificateValidationContext, Secret, TlsCertificate, secret,
};
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use envoy_types::pb::envoy::service::secret::v3::secret_discovery_service_server::{
    SecretDiscoveryService, SecretDiscoveryServiceServer,
};
use envoy_types::pb::google::protobuf::Any;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future};
use prost::Message;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use weir_tests::pki::Authority;
use weir_tests::rls::message;

type Answer<T> = Result<Response<T>, Status>;

struct Agent([Secret; 2]);

/// It serves until the test ends.
pub async fn start(authority: &Authority, id: &str) -> Result<SocketAddr> {
    let own = authority.issue(id)?;
    let inline = |text| Some(message(|it: &mut DataSource| it.specifier = Some(Specifier::InlineString(text))));
    let certificate = message(|it: &mut TlsCertificate| {
        (it.certificate_chain, it.private_key) = (inline(own.certificate), inline(own.key));
    });
    let roots = message(|it: &mut CertificateValidationContext| it.trusted_ca = inline(authority.pem()));
    let secrets =
        [("default", secret::Type::TlsCertificate(certificate)), ("ROOTCA", secret::Type::ValidationContext(roots))];
    let agent = Agent(
        secrets.map(|(name, secret)| message(|it: &mut Secret| (it.name, it.r#type) = (name.into(), Some(secret)))),
    );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(
        axum::serve(listener, Routes::new(SecretDiscoveryServiceServer::new(agent)).into_axum_router()).into_future(),
    );
    Ok(address)
}

#[tonic::async_trait]
impl SecretDiscoveryService for Agent {
    type DeltaSecretsStream = BoxStream<'static, Result<DeltaDiscoveryResponse, Status>>;
    type StreamSecretsStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;

    async fn stream_secrets(&self, asked: Request<Streaming<DiscoveryRequest>>) -> Answer<Self::StreamSecretsStream> {
        let secrets = self.0.clone();
        let first_times = asked.into_inner().try_filter(|request| future::ready(request.response_nonce.is_empty()));
        let answers = first_times.map_ok(move |DiscoveryRequest { resource_names, type_url, .. }| {
            let wanted = secrets.iter().filter(|secret| resource_names.contains(&secret.name));
            let packed = |secret: &Secret| {
                message(|it: &mut Any| (it.type_url, it.value) = (type_url.clone(), secret.encode_to_vec()))
            };
            let resources = wanted.map(packed).collect();
            message(|it: &mut DiscoveryResponse| {
                (it.version_info, it.nonce, it.resources, it.type_url) = ("1".into(), "1".into(), resources, type_url);
            })
        });
        Ok(Response::new(answers.boxed()))
    }

    async fn delta_secrets(&self, _: Request<Streaming<DeltaDiscoveryRequest>>) -> Answer<Self::DeltaSecretsStream> {
        Err(Status::unimplemented("Istio's proxies stream their secrets"))
    }

    async fn fetch_secrets(&self, _: Request<DiscoveryRequest>) -> Answer<DiscoveryResponse> {
        Err(Status::unimplemented("Istio's proxies stream their secrets"))
    }
}
