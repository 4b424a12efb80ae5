//! A job's files: its inputs on their way to the site that runs it, and its results on their way home.
//!
//! Whoever made the files is not trusted, so no symbolic link among them is ever followed. Every function blocks.

mod atomic_write;
mod copy;
pub mod disk;
mod inputs;
mod results;
mod rights;
mod shortage;
pub mod tree;

pub use atomic_write::write_atomically;
pub use disk::RESERVE_BYTES;
pub use inputs::blob_store::{BlobStore, ListedManifest};
pub use inputs::changes::{InputBaseline, LISTED_CHANGES, changed_inputs, read_source};
pub use inputs::snapshot::{StoredInputs, snapshot};
pub use inputs::sources::{InputSelection, InputSource};
pub use inputs::staged::StagedInputs;
pub use inputs::transfer::{FileRequest, MissingFile};
pub use results::deliver::{STAGING, land, land_once, places, stage, unstage};
pub use results::open_delivered::{open_result, open_results};
pub use results::pack::pack_folders;
pub use results::select::{BadOutputs, ResultSelection, check_outputs, select_results};
pub use results::symlinks;
pub use rights::FileRights;
pub use shortage::is_shortage;
