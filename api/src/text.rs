//! Reads text files in the forms in which editors save them.

/// A file is not UTF-8. The message is worded to follow the file's name.
#[derive(Debug, thiserror::Error)]
#[error("is not UTF-8 at line {line}: save it as that")]
pub struct NotUtf8 {
    line: usize,
}

/// Drops a byte-order mark, and makes every line end with LF.
pub fn decode(bytes: Vec<u8>) -> Result<String, NotUtf8> {
    let text = String::from_utf8(bytes).map_err(|error| {
        let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = good.iter().filter(|&&byte| byte == b'\n').count() + 1;
        NotUtf8 { line }
    })?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    // Where lines end with LF, a lone CR is there on purpose.
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

/// The lines of an `--each-line` file that become tasks, each with its number in the file.
pub fn task_lines(text: &str) -> impl Iterator<Item = (usize, &str)> + Clone {
    (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty())
}
