//! The chart and the image in real pods. `make test-cluster` runs this inside the node that `node/run.sh` creates.
#![cfg(test)]

mod durability;
mod installation;
mod traffic;
mod upgrade;
