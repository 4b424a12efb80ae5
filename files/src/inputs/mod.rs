//! A job's inputs: read once at submit, stored by content, sent to other sites, and copied to where the job runs.

pub(crate) mod blob_store;
pub(crate) mod changes;
pub(crate) mod manifest;
pub(crate) mod snapshot;
pub(crate) mod sources;
pub(crate) mod staged;
pub(crate) mod transfer;
