//! A job's files on their way out and home. Whoever made them is not trusted, so no link is ever followed.

mod blobs;
mod choose;
mod compare;
mod exchange;
mod landed;
mod landing;
pub(crate) mod links;
mod manifest;
mod pack;
mod pour;
mod snapshot;
mod sources;
mod stock;
pub(crate) mod tree;
mod unpack;

pub use blobs::{BlobStore, ListedManifest};
pub use choose::check_outputs;
pub(crate) use choose::{Choice, choose};
pub use compare::{InputBaseline, LISTED_CHANGES, changed_inputs, read_source};
pub use exchange::{FileRequest, MissingFile};
pub use landed::{open_result, open_results};
pub use landing::{STAGING, land, land_once, places, stage, unstage};
pub use pack::{pack, pack_folders};
pub use snapshot::{StoredInputs, snapshot};
pub use sources::{InputSelection, InputSource};
pub(crate) use stock::Stock;
