//! Text files as editors save them.

/// Drops a byte-order mark, and makes every line end with LF. An error follows the file's name.
pub fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let text = String::from_utf8(bytes).map_err(|error| {
        let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = good.iter().filter(|&&byte| byte == b'\n').count() + 1;
        format!("is not UTF-8 at line {line}: save it as that")
    })?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    // Where lines end with LF, a lone CR is there on purpose.
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

/// The lines of an `--each-line` file that become tasks, each with its number in the file.
pub fn task_lines(text: &str) -> impl Iterator<Item = (usize, &str)> + Clone {
    (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty())
}
