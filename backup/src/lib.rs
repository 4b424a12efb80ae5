//! The backup's role.
