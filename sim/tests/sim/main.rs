//! Runs with random faults, and named scenarios, in the same simulated world. The promises are checked throughout
//! both.

mod budgets;
mod clusters;
mod election;
mod guests;
mod handoff;
mod message_fuzzing;
mod queues;
mod reservations;
mod scenario;
mod site_choice;
mod swarm;
mod trust;
