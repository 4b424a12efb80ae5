//! Finds, in a failed guest's standard error, the sign that its sandbox was the cause.

use std::path::Path;

use super::AllowedPaths;

/// How programs report what Landlock and read-only mounts answer, and a path that a guest's own root lacks.
const REFUSALS: [&str; 5] = [
    "permission denied",
    "read-only file system",
    "no such file or directory",
    "directory nonexistent",
    "not found",
];
const LINE_CHARS: usize = 300;

/// The last line that reports a refusal, and names a path outside `allowed_paths` and the guest's own `run_dir`.
pub(crate) fn denial(stderr: &[u8], allowed_paths: &AllowedPaths, run_dir: &Path) -> Option<String> {
    let hidden = |word: &str| {
        let path = Path::new(word);
        // Two slashes are what is left of a URL.
        let absolute = word.len() > 1 && word.starts_with('/') && !word.starts_with("//");
        word.starts_with("../../") || absolute && !path.starts_with(run_dir) && allowed_paths.hides(path)
    };
    let tells = |line: &&str| {
        let lower = line.to_lowercase();
        let mut words = line.split(|c: char| c.is_whitespace() || "'\"`‘’“”:,=()[]<>".contains(c));
        REFUSALS.iter().any(|text| lower.contains(text)) && words.any(hidden)
    };
    let text = String::from_utf8_lossy(stderr);
    let line = text.rsplit(['\n', '\r']).find(tells)?;
    Some(line.trim().chars().filter(|c| !c.is_control()).take(LINE_CHARS).collect())
}
