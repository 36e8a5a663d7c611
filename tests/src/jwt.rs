//! Tokens, and the key that verifies them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::hmac;
use serde_json::{Value, json};

pub const ISSUER: &str = "https://login.example.com";

/// Signs with a secret of its own.
pub struct Issuer([u8; 32]);

impl Default for Issuer {
    fn default() -> Self {
        Self(rand::random())
    }
}

impl Issuer {
    pub fn jwks(&self) -> String {
        json!({"keys": [{"kty": "oct", "alg": "HS256", "k": URL_SAFE_NO_PAD.encode(self.0)}]}).to_string()
    }

    /// The value of an `authorization` header.
    pub fn bearer(&self, mut claims: Value) -> String {
        claims["iss"] = ISSUER.into();
        let signed = [json!({"alg": "HS256"}), claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), signed.as_bytes());
        format!("Bearer {signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }
}
