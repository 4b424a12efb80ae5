//! The daemon that runs a site.
