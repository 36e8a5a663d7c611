//! Traffic through real Envoy, on config from `weir render envoy`. Each test runs on every version.
#![cfg(test)]

mod algorithms;
mod buffers;
mod bypass;
mod hand_written;
mod identity;
mod istio_config;
mod keys;
mod outage;
mod per_proxy;
mod replies;
mod simulate;
mod stack;
mod tls;
mod traces;
