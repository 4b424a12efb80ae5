//! The product as users meet it: real agents on loopback, driven through the command line.

mod activity;
mod background;
mod backlog;
mod bad_input;
mod balancing;
mod budgets;
mod bulk;
mod demo;
mod doctor;
mod election;
mod examples;
mod fate;
mod field;
mod files;
#[path = "../harness/mod.rs"]
mod harness;
mod http;
mod http_guards;
mod http_jobs;
mod jobs;
mod limits;
mod manual;
mod plan;
mod prediction;
mod queues;
mod reservations;
mod resources;
mod sbatch;
mod sim;
mod sim_experiments;
mod snakemake;
mod storage;
mod submit;
mod trust;
mod versions;
mod workflow;
