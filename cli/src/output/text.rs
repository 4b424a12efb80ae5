//! Formats single values as text: names, paths, counts and times.

use std::fmt::Display;
use std::path::Path;

use jiff::Timestamp;
use jiff::tz::TimeZone;

/// Spells out the characters that could drive a terminal, break a line or reorder it.
pub fn escape_controls(text: &str) -> String {
    let mut cleaned = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            cleaned.extend(c.escape_default());
        } else {
            cleaned.push(c);
        }
    }
    cleaned
}

pub fn path(path: &Path) -> String {
    escape_controls(&path.to_string_lossy())
}

/// Quotes a word as it would have to be typed in a shell.
pub fn quote(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "%+,-./:=@_".contains(c)) {
        word.to_owned()
    } else {
        format!("'{}'", escape_controls(word).replace('\'', r"'\''"))
    }
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn local_time(time: Timestamp) -> String {
    time.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// Shows a time with its UTC offset, for people at several sites to agree on. It can be typed back in as it is.
pub fn time_with_offset(time: Timestamp) -> String {
    time.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S %:z").to_string()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(escape_controls("a\x1b[2J\n\u{9b}\u{202e}é"), r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }

    #[test]
    fn words_are_quoted_only_where_a_shell_needs_it() {
        assert_eq!(["--x=a/b", "", "a b", "it's"].map(quote), ["--x=a/b", "''", "'a b'", r"'it'\''s'"]);
    }
}
