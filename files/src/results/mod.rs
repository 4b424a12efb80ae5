//! A job's results: selected where it ran, sent home as a tar stream, and delivered to their destination.

pub(crate) mod deliver;
pub(crate) mod open_delivered;
pub(crate) mod pack;
pub(crate) mod select;
pub mod symlinks;
mod unpack;
