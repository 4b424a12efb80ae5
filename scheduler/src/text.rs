//! Bounds the text that other sites send, before it is stored.

/// A refusal is stored, and may quote what it refuses.
const CAUSE_BYTES: usize = 500;

pub(crate) fn shorten(mut cause: String) -> String {
    cause.truncate(cause.floor_char_boundary(CAUSE_BYTES));
    cause
}
