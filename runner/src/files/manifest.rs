//! The list of a job's inputs. It may come from another site, so it is checked as it is built.
//!
//! Stored as NUL-terminated fields, since names need not be text: a header, then a kind and a path for each entry.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use common::Digest;
use common::limits::{INPUT_FILES, MANIFEST_BYTES, PATH_BYTES};

use super::blobs::{from_hex, hex};
use super::tree::DEPTH;

const HEADER: &[u8] = b"gridlb inputs 1\0";
/// The most that an entry takes, beside its path and a link's target.
const ENTRY_BYTES: usize = 128;
const NAME_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Dir,
    Link(PathBuf),
    File(Content),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Content {
    pub digest: Digest,
    pub size: u64,
    pub executable: bool,
    /// Nanoseconds since 1970.
    pub modified: u64,
}

/// Each entry's parents are directories that come before it, and no link leads out.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest {
    entries: BTreeMap<PathBuf, Entry>,
    bytes: usize,
}

impl Manifest {
    pub fn entries(&self) -> &BTreeMap<PathBuf, Entry> {
        &self.entries
    }

    /// Sites name a file to each other by its position here.
    pub fn files(&self) -> impl Iterator<Item = &Content> {
        self.entries.values().filter_map(|entry| match entry {
            Entry::File(content) => Some(content),
            Entry::Dir | Entry::Link(_) => None,
        })
    }

    /// Adds the folders above it too. To add the same entry again changes nothing.
    pub fn add(&mut self, given: &Path, entry: Entry) -> io::Result<()> {
        let refuse = |why: &str| Err(invalid(format!("the input {given:?} {why}")));
        let path = plain(given);
        let depth = path.iter().count();
        if !path.components().all(|part| matches!(part, Component::Normal(name) if name.len() <= NAME_BYTES))
        {
            return refuse("cannot be named so in the job's directory: give a relative path without ..");
        } else if depth > DEPTH || path.as_os_str().len() > PATH_BYTES {
            return refuse(&format!("is over {DEPTH} folders deep or {PATH_BYTES} bytes long: move it up"));
        } else if matches!(&entry, Entry::Link(target) if !stays_inside(target, depth)) {
            return refuse("is a link that leads out of the job's directory: name its target instead");
        } else if depth == 0 {
            return if entry == Entry::Dir { Ok(()) } else { refuse("is no folder: give it a name") };
        }
        if let Some(parent) = path.parent().filter(|&parent| self.entries.get(parent) != Some(&Entry::Dir)) {
            self.add(parent, Entry::Dir)?;
        }
        if let Some(earlier) = self.entries.get(&path) {
            return if *earlier == entry { Ok(()) } else { Err(clash(&path)) };
        }
        let target = if let Entry::Link(target) = &entry { target.as_os_str().len() } else { 0 };
        self.bytes += ENTRY_BYTES + path.as_os_str().len() + target;
        if self.entries.len() >= INPUT_FILES || self.bytes > MANIFEST_BYTES {
            return Err(invalid(format!(
                "a job's inputs hold at most {INPUT_FILES} files and folders, whose list takes at most {} MiB: \
                 pack them into an archive",
                MANIFEST_BYTES >> 20
            )));
        }
        self.entries.insert(path, entry);
        Ok(())
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = HEADER.to_vec();
        for (path, entry) in &self.entries {
            match entry {
                Entry::Dir => bytes.push(b'd'),
                Entry::Link(target) => bytes.extend([b"l", target.as_os_str().as_bytes()].concat()),
                Entry::File(Content { digest, size, executable, modified }) => {
                    let kind = if *executable { 'x' } else { 'f' };
                    bytes.extend(format!("{kind}{} {size} {modified}", hex(*digest)).bytes());
                }
            }
            bytes.extend([b"\0", path.as_os_str().as_bytes(), b"\0"].concat());
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let malformed = || invalid("the list of inputs is malformed".into());
        let body = bytes.strip_prefix(HEADER).ok_or_else(malformed)?;
        let mut fields = body.split_inclusive(|&byte| byte == 0).map(|field| field.strip_suffix(b"\0"));
        let mut manifest = Self::default();
        while let Some(kind) = fields.next() {
            let (entry, path) = kind.and_then(parse).zip(fields.next().flatten()).ok_or_else(malformed)?;
            manifest.add(Path::new(OsStr::from_bytes(path)), entry)?;
        }
        Ok(manifest)
    }
}

fn parse(field: &[u8]) -> Option<Entry> {
    match field.split_first()? {
        (b'd', []) => Some(Entry::Dir),
        (b'l', target) => Some(Entry::Link(OsStr::from_bytes(target).into())),
        (kind @ (b'f' | b'x'), rest) => {
            let mut words = str::from_utf8(rest).ok()?.splitn(3, ' ');
            Some(Entry::File(Content {
                digest: from_hex(words.next()?)?,
                size: words.next()?.parse().ok()?,
                modified: words.next()?.parse().ok()?,
                executable: *kind == b'x',
            }))
        }
        _ => None,
    }
}

/// Whether a link `depth` names below a folder points into it. A `..` after a name could undo another link.
pub(crate) fn stays_inside(target: &Path, depth: usize) -> bool {
    let parts = || target.components().filter(|&part| part != Component::CurDir);
    let climbs = parts().take_while(|&part| part == Component::ParentDir).count();
    !target.as_os_str().is_empty()
        && climbs < depth
        && parts().skip(climbs).all(|part| matches!(part, Component::Normal(_)))
}

/// Without `.` and doubled or trailing slashes.
pub(crate) fn plain(path: &Path) -> PathBuf {
    path.components().filter(|&part| part != Component::CurDir).collect()
}

pub(crate) fn clash(name: &Path) -> io::Error {
    invalid(format!("two inputs would both be {name:?} in the job's directory: rename one, or leave it out"))
}

pub(crate) fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(fields: &[&str]) -> io::Result<Manifest> {
        let body: String = fields.iter().map(|field| format!("{field}\0")).collect();
        Manifest::decode(&[HEADER, body.as_bytes()].concat())
    }

    fn file() -> String {
        format!("x{} 3 7", "ab".repeat(32))
    }

    #[test]
    fn a_manifest_is_read_back_whole_or_not_at_all() {
        let manifest = decode(&[&file(), "a/b\n c", "l../a", "a/up", "d", "empty"]).unwrap();
        let bytes = manifest.encode();
        assert_eq!(manifest.entries.len(), 4);
        assert_eq!(Manifest::decode(&bytes).unwrap(), manifest);
        for length in (0..bytes.len()).filter(|&length| !bytes[..length].ends_with(b"\0")) {
            assert!(Manifest::decode(&bytes[..length]).is_err(), "{length}");
        }
    }

    #[test]
    fn nothing_in_a_manifest_reaches_outside_the_jobs_directory() {
        let (file, deep, long) = (&*file(), "d/".repeat(DEPTH + 1), "n".repeat(NAME_BYTES + 1));
        for fields in [
            &[file, "../escaped"][..],
            &[file, "a/../../escaped"],
            &[file, "/escaped"],
            &[file, ""],
            &[file, &long],
            &["d", &deep],
            &["l/", "root"],
            &["l", "nothing"],
            &["l..", "up"],
            &["l../..", "a/up"],
            &["l.", "here", "lhere/..", "up"],
            &["la", "link", file, "link/through"],
            &["la", "link", file, "link"],
            &[file, "a/b", "l.", "a"],
            &["f../../key 1 1", "a"],
            &["p", "pipe"],
            &["d"],
        ] {
            assert!(decode(fields).is_err(), "{fields:?}");
        }
    }
}
