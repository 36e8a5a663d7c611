//! What needs Chromium or promtool on PATH: `make test-monitoring`.
#![cfg(test)]

mod alerts;
mod pages;
