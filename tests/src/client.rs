//! An HTTP client that sends what it is given, however odd, on a connection of its own.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http::HeaderMap;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpSocket;

#[derive(Clone, Debug)]
#[must_use]
pub struct Call {
    to: SocketAddr,
    from: Ipv4Addr,
    method: String,
    host: String,
    path: String,
    headers: Vec<(String, Vec<u8>)>,
    body: Bytes,
    http2: bool,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// With the trailers.
    pub headers: HeaderMap,
    pub body: String,
}

impl Reply {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }
}

impl Call {
    pub fn get(to: SocketAddr, path: &str) -> Self {
        let (method, host, path) = ("GET".into(), "localhost".into(), path.into());
        Self { to, from: Ipv4Addr::LOCALHOST, method, host, path, headers: vec![], body: Bytes::new(), http2: false }
    }

    pub fn method(self, method: &str) -> Self {
        Self { method: method.into(), ..self }
    }

    pub fn host(self, host: &str) -> Self {
        Self { host: host.into(), ..self }
    }

    /// Adds a header, beside any of the same name.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.push((name.into(), value.as_ref().into()));
        self
    }

    pub fn post(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self.method("POST") }
    }

    /// Connects from 127.0.0.`last`.
    pub fn client(self, last: u8) -> Self {
        Self { from: Ipv4Addr::new(127, 0, 0, last), ..self }
    }

    pub fn http2(self) -> Self {
        Self { http2: true, ..self }
    }

    /// A gRPC call with an empty message.
    pub fn grpc(self) -> Self {
        self.http2().post([0_u8; 5].as_slice()).header("content-type", "application/grpc").header("te", "trailers")
    }

    pub async fn send(&self) -> Result<Reply> {
        let socket = TcpSocket::new_v4()?;
        if self.to.ip().is_loopback() {
            socket.bind((self.from, 0).into())?;
        }
        let io = TokioIo::new(socket.connect(self.to).await?);
        let request = http::Request::builder().method(self.method.as_str());
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, &**value));
        let body = Full::new(self.body.clone());
        let response = if self.http2 {
            let (mut sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(connection);
            sender.send_request(request.uri(format!("http://{}{}", self.host, self.path)).body(body)?).await?
        } else {
            let (mut sender, connection) = http1::handshake(io).await?;
            tokio::spawn(connection);
            sender.send_request(request.uri(&self.path).header("host", &self.host).body(body)?).await?
        };
        let (mut head, body) = response.into_parts();
        let body = body.collect().await?;
        head.headers.extend(body.trailers().cloned().unwrap_or_default());
        let body = String::from_utf8_lossy(&body.to_bytes()).into();
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
    }

    pub async fn status(&self) -> Result<u16> {
        Ok(self.send().await?.status)
    }

    /// The body of a 200.
    pub async fn text(&self) -> Result<String> {
        let reply = self.send().await?;
        ensure!(reply.status == 200, "{} answered {reply:?}", self.path);
        Ok(reply.body)
    }

    /// Sends this so many times in a row, and counts the 200s. Every other reply must be a 429.
    pub async fn passes(&self, times: usize) -> Result<usize> {
        let mut passed = 0;
        for _ in 0..times {
            let reply = self.send().await?;
            ensure!(matches!(reply.status, 200 | 429), "{self:?} got {reply:?}");
            passed += usize::from(reply.status == 200);
        }
        Ok(passed)
    }
}
