//! Bounds the text that other sites send, before it is stored.

/// The most that is kept of a name or a cause. A refusal may quote what it refuses, so it can be long.
const MAX_TEXT_BYTES: usize = 500;

pub(crate) fn truncate_text(mut cause: String) -> String {
    cause.truncate(cause.floor_char_boundary(MAX_TEXT_BYTES));
    cause
}
