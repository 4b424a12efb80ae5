//! The free text within a cause, bounded in length.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The most that is kept of one text. A refusal may quote what it refuses, so it can be long.
pub(super) const MAX_BYTES: usize = 500;

/// A path, a name or a system's error within a cause. It is cut to 500 bytes when it is made or
/// decoded, so a peer cannot have a site keep more.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct CauseText(Box<str>);

impl CauseText {
    /// The text that `value` displays.
    pub fn of(value: impl fmt::Display) -> Self {
        value.to_string().into()
    }
}

impl From<&str> for CauseText {
    fn from(text: &str) -> Self {
        Self(text[..text.floor_char_boundary(MAX_BYTES)].into())
    }
}

impl From<String> for CauseText {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&Path> for CauseText {
    fn from(path: &Path) -> Self {
        Self::of(path.display())
    }
}

impl fmt::Display for CauseText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
