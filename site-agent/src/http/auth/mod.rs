//! Authentication: API tokens, and finding out who sent a request.

pub mod issuing;
pub mod middleware;
pub mod token_store;
