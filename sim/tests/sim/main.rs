//! Seeded storms, and named scenarios in the same world. The promises are checked throughout both.

mod clusters;
mod election;
mod extremes;
mod grid;
mod moving;
mod placing;
mod queues;
mod swarm;
mod trust;
