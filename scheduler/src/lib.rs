//! One site's protocol, without I/O.
