//! Starts, confines and reaps jobs: in a keeper process that outlives the agent, or through Slurm.
//!
//! The agent holds a [`Backend`] and records the [`KeeperSnapshot::journal_id`] with each run before it starts it.
//! After a restart, a run with the same journal id that the snapshot lacks has certainly never begun.

mod account;
mod backend;
mod boot_id;
mod client;
mod enclosing_job;
mod getent;
mod gpu_devices;
mod hung_mounts;
mod keeper;
mod keeper_dirs;
mod launch;
mod layout_version;
mod open_file_limit;
mod pack_results;
mod preflight;
mod process_state;
mod protocol;
mod sandbox;
mod shebang;
pub mod slurm;
mod stdin_queue;
#[allow(unsafe_code)]
mod sys;

pub use account::own_home;
pub use backend::{Backend, LocalBackend};
pub use boot_id::boot_id;
pub use client::{KeeperClient, KeeperError, KeeperEvents};
pub use enclosing_job::EnclosingJob;
pub use getent::socket_addresses;
pub use gpu_devices::{GpuDevice, GpuDriver, gpu_devices, gpu_driver};
pub use guest_network::NetworkPolicy;
pub use hung_mounts::{HungMount, check_mounts};
pub use keeper::{
    CGROUPS_VARIABLE, DiskReservation, GuestDiskMeter, ShareRefusal, await_erasure, has_stored_files,
    internal_main, is_job, jobs_dir, stored_bytes,
};
pub use keeper_dirs::KeeperDirs;
pub use launch::{Account, Confinement, DiskShare, Launch, Redirect, SECRET_VARIABLES};
pub use layout_version::{LayoutError, check as check_layout};
pub use open_file_limit::raise_open_files;
pub use pack_results::pack;
pub use preflight::{
    ProgramSearch, env_interpreter, find_program, first_match, preflight, remove_proof, write_proof,
};
pub use process_state::own_process_state;
pub use protocol::{KeeperEvent, KeeperSnapshot};
pub use sandbox::probe_sandbox;
pub use stdin_queue::{StdinChunk, StdinQueue};
pub use sys::block_sigttin;
