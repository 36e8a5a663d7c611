//! Asking a server replica something, at the address in its Lease.

use std::io::ErrorKind;
use std::net::SocketAddr;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use weir_engine::serving::PASS_HEADER;

pub(crate) const LABEL: &str = "weir.dev/replica";
pub(crate) const ADDRESS: &str = "weir.dev/admin";
pub(crate) const PASS: &str = "weir.dev/pass";
const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum AskError {
    #[error("nothing listens at its address")]
    Gone,
    #[error("its Lease has no address")]
    NoAddress,
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("it answered {0}: {1}")]
    Status(StatusCode, String),
    #[error(transparent)]
    Other(#[from] Box<dyn std::error::Error + Send + Sync>),
}

fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> AskError {
    error.into().into()
}

#[derive(Clone)]
pub struct Replica {
    pub name: String,
    address: Option<SocketAddr>,
    pass: String,
    /// Its namespace and name.
    pod: Option<(String, String)>,
}

impl Replica {
    pub(crate) fn of(lease: &Lease) -> Self {
        let pod = lease.owner_references().first().map(|pod| (lease.namespace().unwrap_or_default(), pod.name.clone()));
        let note = |key| lease.annotations().get(key);
        let (address, pass) = (note(ADDRESS).and_then(|it| it.parse().ok()), note(PASS).cloned().unwrap_or_default());
        Self { name: lease.name_any(), address, pass, pod }
    }

    /// A server's console, which asks for no pass.
    pub fn at(address: SocketAddr) -> Self {
        Self { name: address.to_string(), address: Some(address), pass: String::new(), pod: None }
    }

    /// Those that have signed in.
    pub async fn all(client: Client, namespace: &str) -> kube::Result<Vec<Self>> {
        let leases = Api::<Lease>::namespaced(client, namespace).list(&ListParams::default().labels(LABEL)).await?;
        Ok(leases.iter().map(Self::of).collect())
    }

    /// With a `body` it is a POST. With `through`, a replica that has a pod is reached by way of the API server.
    pub async fn ask<T: DeserializeOwned>(
        &self,
        through: Option<&Client>,
        path: &str,
        body: Option<Vec<u8>>,
    ) -> Result<T, AskError> {
        let address = self.address.ok_or(AskError::NoAddress)?;
        let request = Request::builder().method(if body.is_some() { "POST" } else { "GET" });
        let request = request.header(PASS_HEADER, &self.pass).header("content-type", "application/json");
        let body = body.unwrap_or_default();
        if let (Some(client), Some((namespace, pod))) = (through, &self.pod) {
            let uri = format!("/api/v1/namespaces/{namespace}/pods/{pod}:{}/proxy{path}", address.port());
            return match client.request(request.uri(uri).body(body).map_err(other)?).await {
                Err(kube::Error::Api(status)) => Err(AskError::Refused(status)),
                answer => answer.map_err(other),
            };
        }
        let socket = match TcpStream::connect(address).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Err(AskError::Gone),
            socket => socket.map_err(other)?,
        };
        let request = request.uri(path).header("host", address.to_string()).body(Full::new(Bytes::from(body)));
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.map_err(other)?;
        let exchange = async move {
            let (head, body) = sender.send_request(request.map_err(other)?).await.map_err(other)?.into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await?.to_bytes();
            if !head.status.is_success() {
                return Err(AskError::Status(head.status, String::from_utf8_lossy(&body).trim().into()));
            }
            serde_json::from_slice(&body).map_err(other)
        };
        tokio::join!(exchange, connection).0
    }
}
