//! The list of a job's inputs. It may come from another site, so it is checked as it is built.
//!
//! It is stored as NUL-terminated fields, since names need not be text: a header, then a kind and a path for each
//! entry.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use common::Digest;
use common::limits::{INPUT_FILES, MANIFEST_BYTES, PATH_BYTES};

use super::blob_store::{from_hex, hex};
use crate::copy::ZeroRuns;
use crate::tree::MAX_DEPTH;
use crate::tree::mode_and_time::safe_mode;

const HEADER: &[u8] = b"gridlb inputs 2\0";
/// A manifest of version 1 says only whether a file is executable, and nothing of folders' modes, holes or hard links.
const VERSION_1_HEADER: &[u8] = b"gridlb inputs 1\0";
/// The most that an entry takes, beside its path and a link's target.
const ENTRY_BYTES: usize = 128;
/// The extra bytes in the entry of a sparse or hard-linked file.
const SPARSE_OR_LINKED_BYTES: usize = 40;
const NAME_BYTES: usize = 255;

/// One file, folder or link among a job's inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ManifestEntry {
    /// A folder, with its mode if that is known.
    Dir(Option<u32>),
    Link(PathBuf),
    File(ManifestFile),
}

/// What a manifest records of one plain file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ManifestFile {
    pub digest: Digest,
    pub size: u64,
    pub mode: u32,
    /// The time of modification, in nanoseconds since 1970.
    pub modified: u64,
    /// How much of a sparse file is data.
    pub sparse_bytes: Option<u64>,
    /// The names of one hard-linked file have the same number here.
    pub link_group: Option<u64>,
}

impl ManifestFile {
    pub fn disk_bytes(&self) -> u64 {
        self.sparse_bytes.unwrap_or(self.size)
    }

    pub fn zeros(&self) -> ZeroRuns {
        if self.sparse_bytes.is_some() { ZeroRuns::Skipped } else { ZeroRuns::Written }
    }
}

/// The list of a job's inputs. Each entry's parents are directories that come before it, and no link leads out.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest {
    entries: BTreeMap<PathBuf, ManifestEntry>,
    bytes: usize,
}

impl Manifest {
    pub fn entries(&self) -> &BTreeMap<PathBuf, ManifestEntry> {
        &self.entries
    }

    /// Sites name a file to each other by its position here.
    pub fn files(&self) -> impl Iterator<Item = &ManifestFile> {
        self.entries.values().filter_map(|entry| match entry {
            ManifestEntry::File(content) => Some(content),
            ManifestEntry::Dir(_) | ManifestEntry::Link(_) => None,
        })
    }

    /// Adds an entry and the folders above it. Adding the same entry again changes nothing but a folder's unknown mode.
    pub fn add(&mut self, given: &Path, entry: ManifestEntry) -> io::Result<()> {
        let refuse = |why: &str| Err(invalid(format!("the input {given:?} {why}")));
        let path = normalized(given);
        let depth = path.iter().count();
        if !path.components().all(|part| matches!(part, Component::Normal(name) if name.len() <= NAME_BYTES))
        {
            return refuse("cannot be named so in the job's directory: give a relative path without ..");
        } else if depth > MAX_DEPTH || path.as_os_str().len() > PATH_BYTES {
            return refuse(&format!(
                "is over {MAX_DEPTH} folders deep or {PATH_BYTES} bytes long: move it up"
            ));
        } else if matches!(&entry, ManifestEntry::Link(target) if !stays_inside(target, depth)) {
            return refuse("is a link that leads out of the job's directory: name its target instead");
        } else if depth == 0 {
            return if matches!(entry, ManifestEntry::Dir(_)) {
                Ok(())
            } else {
                refuse("is no folder: give it a name")
            };
        }
        if let Some(parent) = path.parent()
            && !matches!(self.entries.get(parent), Some(ManifestEntry::Dir(_)))
        {
            self.add(parent, ManifestEntry::Dir(None))?;
        }
        if let Some(earlier) = self.entries.get_mut(&path) {
            match (earlier, entry) {
                (ManifestEntry::Dir(known), ManifestEntry::Dir(mode)) => *known = known.or(mode),
                (ManifestEntry::File(earlier), ManifestEntry::File(content))
                    if earlier.digest == content.digest => {}
                (ManifestEntry::Link(earlier), ManifestEntry::Link(target)) if *earlier == target => {}
                _ => return Err(clash(&path)),
            }
            return Ok(());
        }
        let extra = match &entry {
            ManifestEntry::Link(target) => target.as_os_str().len(),
            ManifestEntry::File(content) if content.sparse_bytes.or(content.link_group).is_some() => {
                SPARSE_OR_LINKED_BYTES
            }
            ManifestEntry::File(_) | ManifestEntry::Dir(_) => 0,
        };
        self.bytes += ENTRY_BYTES + path.as_os_str().len() + extra;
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
                ManifestEntry::Dir(None) => bytes.push(b'd'),
                ManifestEntry::Dir(Some(mode)) => bytes.extend(format!("d{mode:o}").bytes()),
                ManifestEntry::Link(target) => bytes.extend([b"l", target.as_os_str().as_bytes()].concat()),
                ManifestEntry::File(ManifestFile {
                    digest,
                    size,
                    mode,
                    modified,
                    sparse_bytes,
                    link_group,
                }) => {
                    let [sparse, group] = [sparse_bytes, link_group]
                        .map(|number| number.map_or("-".into(), |number| number.to_string()));
                    let text = format!("F{} {size} {modified} {mode:o} {sparse} {group}", hex(*digest));
                    bytes.extend(text.bytes());
                }
            }
            bytes.extend([b"\0", path.as_os_str().as_bytes(), b"\0"].concat());
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let malformed = || invalid("the list of inputs is malformed".into());
        let body = bytes
            .strip_prefix(HEADER)
            .or_else(|| bytes.strip_prefix(VERSION_1_HEADER))
            .ok_or_else(malformed)?;
        let mut fields = body.split_inclusive(|&byte| byte == 0).map(|field| field.strip_suffix(b"\0"));
        let mut manifest = Self::default();
        while let Some(kind) = fields.next() {
            let (entry, path) = kind.and_then(parse).zip(fields.next().flatten()).ok_or_else(malformed)?;
            manifest.add(Path::new(OsStr::from_bytes(path)), entry)?;
        }
        Ok(manifest)
    }
}

fn parse(field: &[u8]) -> Option<ManifestEntry> {
    let mode = |text: &str, is_dir| Some(safe_mode(u32::from_str_radix(text, 8).ok()?, is_dir));
    let optional = |text: &str| if text == "-" { Some(None) } else { text.parse().ok().map(Some) };
    match field.split_first()? {
        (b'd', []) => Some(ManifestEntry::Dir(None)),
        (b'd', text) => Some(ManifestEntry::Dir(Some(mode(str::from_utf8(text).ok()?, true)?))),
        (b'l', target) => Some(ManifestEntry::Link(OsStr::from_bytes(target).into())),
        (kind, rest) => {
            let words: Vec<_> = str::from_utf8(rest).ok()?.splitn(6, ' ').collect();
            let [digest, size, modified, bits, sparse, group] = match (kind, &words[..]) {
                (b'F', words) => words.try_into().ok()?,
                (b'f', &[digest, size, modified]) => [digest, size, modified, "644", "-", "-"],
                (b'x', &[digest, size, modified]) => [digest, size, modified, "755", "-", "-"],
                _ => return None,
            };
            Some(ManifestEntry::File(ManifestFile {
                digest: from_hex(digest)?,
                size: size.parse().ok()?,
                modified: modified.parse().ok()?,
                mode: mode(bits, false)?,
                sparse_bytes: optional(sparse)?,
                link_group: optional(group)?,
            }))
        }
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

/// The same path without `.` and without doubled or trailing slashes.
pub(crate) fn normalized(path: &Path) -> PathBuf {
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
        format!("F{} 3 7 640 2 9", "ab".repeat(32))
    }

    #[test]
    fn a_manifest_of_the_first_release_still_opens() {
        let old = format!("gridlb inputs 1\0d\0bin\0x{} 3 7\0bin/tool\0", "ab".repeat(32));
        let manifest = Manifest::decode(old.as_bytes()).unwrap();
        let tool = manifest.files().next().unwrap();
        assert_eq!((tool.size, tool.modified, tool.mode), (3, 7, 0o755));
        assert_eq!(manifest.entries[Path::new("bin")], ManifestEntry::Dir(None));
    }

    #[test]
    fn a_manifest_is_read_back_whole_or_not_at_all() {
        let manifest = decode(&[&file(), "a/b\n c", "l../a", "a/up", "d750", "empty"]).unwrap();
        let bytes = manifest.encode();
        assert_eq!(manifest.entries.len(), 4);
        assert_eq!(Manifest::decode(&bytes).unwrap(), manifest);
        for length in (0..bytes.len()).filter(|&length| !bytes[..length].ends_with(b"\0")) {
            assert!(Manifest::decode(&bytes[..length]).is_err(), "{length}");
        }
    }

    #[test]
    fn nothing_in_a_manifest_reaches_outside_the_jobs_directory() {
        let (file, deep, long) = (&*file(), "d/".repeat(MAX_DEPTH + 1), "n".repeat(NAME_BYTES + 1));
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
