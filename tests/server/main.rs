//! The `weir` command on files, and its gRPC port. Calls are made with Envoy's own message types.
#![cfg(test)]

mod bad_calls;
mod breaker_config;
mod descriptors;
mod docs;
mod import;
mod lifecycle;
mod looking;
mod observability;
mod overload;
mod reload;
mod render;
mod render_istio;
mod simulate;
mod validate;
