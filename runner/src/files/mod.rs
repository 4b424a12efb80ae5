//! A run's files on their way home. Whoever made them is not trusted, so no link is ever followed.

mod pack;
pub(crate) mod tree;
mod unpack;

pub use pack::pack;
pub use unpack::unpack;
