//! Certificates for mTLS.

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// Both in PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Test authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for loopback and `weir.test`, with this SPIFFE id.
    pub fn issue(&self, id: &str) -> Result<Identity> {
        let (mut params, key) =
            (CertificateParams::new(["localhost", "127.0.0.1", "weir.test"].map(String::from))?, KeyPair::generate()?);
        params.subject_alt_names.push(SanType::URI(format!("spiffe://{id}").try_into()?));
        Ok(Identity { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }
}
