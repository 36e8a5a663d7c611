//! Real Envoys that take their config from real istiod, under STRICT mTLS: `make test-istio`.
#![cfg(test)]

mod agent;
mod breaker;
mod degrade;
mod dns;
mod identity;
mod mesh;
mod reach;
mod targets;
