//! TLS for the gRPC port, from files that may be replaced at any time.

use std::convert::Infallible;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

const POLL: Duration = Duration::from_secs(1);

/// All in PEM.
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// If set, a caller needs a certificate that one of these has signed.
    pub client_authority: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {file} for TLS: {cause}")]
pub struct BadTlsFile {
    file: PathBuf,
    cause: Box<dyn Error + Send + Sync>,
}

fn in_file<T, E: Into<Box<dyn Error + Send + Sync>>>(file: &Path, result: Result<T, E>) -> Result<T, BadTlsFile> {
    result.map_err(|cause| BadTlsFile { file: file.into(), cause: cause.into() })
}

pub(crate) fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, BadTlsFile> {
    let all: Vec<_> = in_file(file, CertificateDer::pem_file_iter(file).and_then(Iterator::collect))?;
    in_file(file, if all.is_empty() { Err("it holds no certificate") } else { Ok(all) })
}

impl TlsFiles {
    fn contents(&self) -> Vec<Option<Vec<u8>>> {
        [&self.certificate, &self.key]
            .into_iter()
            .chain(&self.client_authority)
            .map(|file| std::fs::read(file).ok())
            .collect()
    }

    fn load(&self) -> Result<Arc<ServerConfig>, BadTlsFile> {
        #[expect(deprecated, reason = "kube brings ring already, and the other provider is a large C library")]
        let crypto = Arc::new(ring::default_provider());
        let verifier = match &self.client_authority {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(file) => {
                let mut roots = RootCertStore::empty();
                in_file(file, certificates(file)?.into_iter().try_for_each(|root| roots.add(root)))?;
                in_file(file, WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&crypto)).build())?
            }
        };
        let (chain, key) =
            (certificates(&self.certificate)?, in_file(&self.key, PrivateKeyDer::from_pem_file(&self.key))?);
        let versions = ServerConfig::builder_with_provider(crypto).with_safe_default_protocol_versions();
        let config = versions.and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        let mut config = in_file(&self.key, config)?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(config.into())
    }
}

pub struct Tls {
    files: TlsFiles,
    config: ArcSwap<ServerConfig>,
    first_read: Vec<Option<Vec<u8>>>,
}

impl Tls {
    pub fn new(files: TlsFiles) -> Result<Self, BadTlsFile> {
        Ok(Self { first_read: files.contents(), config: files.load()?.into(), files })
    }

    pub(crate) fn acceptor(&self) -> TlsAcceptor {
        self.config.load_full().into()
    }

    /// New connections get new files. Files that do not go together, as halfway through a change, are passed over.
    pub(crate) async fn follow(&self) -> Infallible {
        let mut last = self.first_read.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let contents = self.files.contents();
            if contents != last {
                last = contents;
                match self.files.load().map(|config| self.config.store(config)) {
                    Ok(()) => tracing::info!("the new TLS files are in use"),
                    Err(error) => tracing::error!(%error, "keeping the TLS files in use"),
                }
            }
        }
    }
}
