//! What a folder holds, and how that differs from what it should.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// By the path below the folder.
pub type Tree = BTreeMap<String, Entry>;

pub struct Entry {
    pub mode: u32,
    /// `None` for anything but a file.
    pub bytes: Option<Vec<u8>>,
}

/// In order, hidden ones included. A missing folder has none.
pub fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Leaves out what is deleted meanwhile.
pub fn read(dir: &Path) -> Tree {
    let (mut tree, mut unread) = (Tree::new(), names(dir));
    while let Some(name) = unread.pop() {
        let path = dir.join(&name);
        let Ok(found) = path.symlink_metadata() else { continue };
        if found.is_dir() {
            unread.extend(names(&path).iter().map(|inner| format!("{name}/{inner}")));
        }
        let bytes = if found.is_file() { fs::read(&path).ok() } else { None };
        tree.insert(name, Entry { mode: found.mode() & 0o7777, bytes });
    }
    tree
}

pub fn size(tree: &Tree) -> u64 {
    tree.values().flat_map(|entry| &entry.bytes).map(|bytes| bytes.len() as u64).sum()
}

/// Demands the same names and bytes.
pub fn compare(found: &Tree, expected: &Tree) -> Result<(), String> {
    if !found.keys().eq(expected.keys()) {
        return Err(format!("it holds {:?}, and not {:?}", found.keys(), expected.keys()));
    }
    for ((name, found), expected) in found.iter().zip(expected.values()) {
        match (&found.bytes, &expected.bytes) {
            (Some(found), Some(expected)) => {
                compare_bytes(found, expected).map_err(|difference| format!("{name}: {difference}"))?;
            }
            (None, None) => {}
            _ => return Err(format!("{name} is of the wrong type")),
        }
    }
    Ok(())
}

pub fn compare_modes(found: &Tree, expected: &Tree) -> Result<(), String> {
    for (name, Entry { mode, .. }) in found {
        if let Some(expected) = expected.get(name).filter(|expected| expected.mode != *mode) {
            return Err(format!("{name} has mode {mode:o}, and not {:o}", expected.mode));
        }
    }
    Ok(())
}

/// For an attempt that was cut short: each of its files must be the start of what it would have become.
pub fn compare_unfinished(found: &Tree, expected: &Tree) -> Result<(), String> {
    for (name, entry) in found {
        let is_start = match (&entry.bytes, expected.get(name).map(|entry| &entry.bytes)) {
            (Some(found), Some(Some(expected))) => expected.starts_with(found),
            (None, Some(None)) => true,
            _ => false,
        };
        if !is_start {
            return Err(format!("{name} is not what the attempt wrote, among {:?}", found.keys()));
        }
    }
    Ok(())
}

pub fn compare_bytes(found: &[u8], expected: &[u8]) -> Result<(), String> {
    if found == expected {
        return Ok(());
    }
    let at = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
    let around =
        |bytes: &[u8]| bytes[at.saturating_sub(24)..bytes.len().min(at + 24)].escape_ascii().to_string();
    Err(format!(
        "{} bytes of {}, which near byte {at} read \"{}\" and not \"{}\"",
        found.len(),
        expected.len(),
        around(found),
        around(expected)
    ))
}
