//! The master's role.
