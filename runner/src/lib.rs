//! Starts, confines and reaps jobs, in a keeper process that outlives the agent.

mod launch;

pub use launch::{Account, Confinement, Launch};
