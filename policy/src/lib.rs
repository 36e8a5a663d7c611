//! What users write, and how it becomes a snapshot.
//!
//! [`crd`] holds the types. [`compile`] checks one policy and names every problem. [`admit`] settles a whole set,
//! keeping the last good form of a bad edit. [`files`] does both for YAML on disk. [`switches`] are annotations
//! on a policy, and [`import`] writes policies from another product's files.

pub mod admit;
pub mod compile;
pub mod crd;
pub mod files;
pub mod import;
pub mod problem;
pub mod switches;
pub mod time;
pub mod units;
