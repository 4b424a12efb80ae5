//! Seeded storms, and named scenarios in the same world. The promises are checked throughout both.

mod budgets;
mod clusters;
mod election;
mod extremes;
mod grid;
mod moving;
mod placing;
mod queues;
mod reservations;
mod swarm;
mod trust;
