//! Starts, confines and reaps jobs: in a keeper process that outlives the agent, or through Slurm.
//!
//! The agent holds a [`Backend`] and records the [`KeeperSnapshot::lineage`] with each run before it starts it.
//! After a restart, a run of the same lineage that the snapshot lacks has certainly never begun.

mod account;
mod backend;
mod boot;
mod client;
mod devices;
mod dirs;
mod disk;
mod enclosing;
mod files;
mod keeper;
mod launch;
mod layout;
mod lookup;
mod mounts;
mod open_files;
mod preflight;
mod process_state;
mod protocol;
mod sandbox;
mod shebang;
pub mod slurm;
mod stdin;
#[allow(unsafe_code)]
mod sys;

pub use account::own_home;
pub use backend::{Backend, LocalBackend};
pub use boot::boot_id;
pub use client::{KeeperClient, KeeperError, KeeperEvents};
pub use devices::{GpuDevice, gpu_devices};
pub use dirs::{KeeperDirs, RESERVE_BYTES};
pub use enclosing::EnclosingJob;
pub use files::{
    BlobStore, FileRequest, InputBaseline, InputSelection, InputSource, LISTED_CHANGES, ListedManifest,
    MissingFile, STAGING, StoredInputs, changed_inputs, check_outputs, land, land_once, open_result,
    open_results, pack, pack_folders, places, read_source, snapshot, stage, unstage,
};
pub use keeper::{await_erasure, internal_main, is_job, is_shortage, jobs_dir};
pub use launch::{Account, Confinement, Launch, Redirect, SECRET_VARIABLES};
pub use layout::{LayoutError, check as check_layout};
pub use lookup::socket_addresses;
pub use mounts::{HungMount, check_mounts};
pub use open_files::raise_open_files;
pub use preflight::{env_interpreter, first_match, preflight, remove_proof, write_proof};
pub use process_state::own_process_state;
pub use protocol::{KeeperEvent, KeeperSnapshot};
pub use sandbox::can_confine;
pub use stdin::{StdinChunk, StdinQueue};
pub use sys::block_sigttin;
