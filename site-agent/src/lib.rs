//! The daemon that runs a site.

pub mod net;
