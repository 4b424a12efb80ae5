//! Bounds the names that other sites send, before it is stored.

/// The most that is kept of a name.
const MAX_TEXT_BYTES: usize = 500;

pub(crate) fn truncate_text(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    text
}
