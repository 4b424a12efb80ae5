//! Sends stored inputs to another site: first the manifest, and then the missing files, end to end.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::path::Path;

use common::Digest;
use common::limits::MANIFEST_BYTES;
use serde::{Deserialize, Serialize};

use super::blob_store::{BlobStore, publish, unfinished};
use super::manifest::{Manifest, ManifestFile, invalid};
use crate::copy::{ZeroRuns, append_stream, hash, send};

/// A file that this site lacks.
#[derive(Clone, Copy, Debug)]
pub struct MissingFile {
    pub digest: Digest,
    pub size: u64,
    position: u32,
    content: ManifestFile,
}

/// A request for the rest of a file. It names the file by its position in the manifest, so nothing else can be asked
/// for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileRequest {
    position: u32,
    from: u64,
}

/// The sending side. `skip` counts the bytes that an earlier try has delivered.
impl BlobStore {
    pub fn send_manifest(&self, manifest: Digest, skip: u64, out: &mut impl Write) -> io::Result<()> {
        let list = File::open(self.list(manifest))?;
        send(&list, skip, list.metadata()?.len(), out)
    }

    pub fn send(
        &self,
        manifest: Digest,
        wants: &[FileRequest],
        mut skip: u64,
        out: &mut impl Write,
    ) -> io::Result<()> {
        let files: Vec<_> = self.manifest(manifest)?.files().copied().collect();
        for want in wants {
            let file = files.get(want.position as usize).ok_or(ErrorKind::NotFound)?;
            let left = file.size.saturating_sub(want.from);
            if skip < left {
                send(&File::open(self.blob(file.digest))?, want.from + skip, file.size, out)?;
            }
            skip = skip.saturating_sub(left);
        }
        Ok(())
    }
}

/// The receiving side. Only one caller at a time may work on a given manifest or file.
impl BlobStore {
    /// How much of a manifest has come already.
    pub fn begin(&self, manifest: Digest) -> io::Result<u64> {
        self.prepare()?;
        let list = open(&self.list(manifest))?;
        list.set_modified(std::time::SystemTime::now())?;
        Ok(list.metadata()?.len())
    }

    /// Takes the rest of a manifest, and returns each file that is missing once, largest first.
    /// `None` means that what had come earlier was damaged, and has been dropped.
    pub fn receive_manifest(
        &self,
        manifest: Digest,
        input: impl BufRead,
    ) -> io::Result<Option<Vec<MissingFile>>> {
        let list = self.list(manifest);
        // The extra bytes leave room for the header.
        let most = (MANIFEST_BYTES as u64 + 64).saturating_sub(length(&list));
        if !complete(&list, manifest, ZeroRuns::Written, input.take(most))? {
            return Ok(None);
        }
        let (files, mut seen) = (Manifest::decode(&fs::read(unfinished(&list))?)?, HashSet::new());
        let mut missing: Vec<_> = (0..)
            .zip(files.files())
            .filter(|(_, file)| seen.insert(file.digest) && !self.has(file.digest))
            .map(|(position, file)| MissingFile {
                digest: file.digest,
                size: file.size,
                position,
                content: *file,
            })
            .collect();
        let left = missing.iter().map(|file| file.content.disk_bytes().min(self.bytes_left(file)));
        self.check_room(left.fold(0, u64::saturating_add))?;
        missing.sort_by_key(|file| std::cmp::Reverse(file.size));
        Ok(Some(missing))
    }

    /// How much of a file has yet to come.
    pub fn bytes_left(&self, file: &MissingFile) -> u64 {
        file.size - self.want(file).from
    }

    pub fn want(&self, file: &MissingFile) -> FileRequest {
        FileRequest { position: file.position, from: length(&self.blob(file.digest)).min(file.size) }
    }

    /// Takes what was wanted of each file. Returns those whose earlier part was damaged, and has been dropped.
    pub fn receive(&self, files: &[MissingFile], mut input: impl BufRead) -> io::Result<Vec<MissingFile>> {
        let (mut whole, mut damaged) = (Vec::new(), Vec::new());
        for file in files {
            let blob = self.blob(file.digest);
            let rest = input.by_ref().take(self.bytes_left(file));
            if complete(&blob, file.digest, file.content.zeros(), rest)? {
                whole.push((unfinished(&blob), blob));
            } else {
                damaged.push(*file);
            }
        }
        publish(&whole).map(|()| damaged)
    }

    /// Records that none of a manifest's files is missing any more.
    pub fn finish(&self, manifest: Digest) -> io::Result<()> {
        publish(&[(unfinished(&self.list(manifest)), self.list(manifest))])
    }
}

/// Appends the rest, and checks the whole. A crash can damage an earlier part, so that gets a second chance.
fn complete(name: &Path, digest: Digest, zeros: ZeroRuns, rest: impl BufRead) -> io::Result<bool> {
    let file = open(name)?;
    let mut hasher = hash(&file)?;
    let resumed = hasher.count() > 0;
    append_stream(rest, &file, zeros, |bytes| hasher.write_all(bytes))?;
    if hasher.finalize() == digest.0 {
        return Ok(true);
    }
    file.set_len(0)?;
    if resumed { Ok(false) } else { Err(invalid("what its origin sent does not match its hash".into())) }
}

fn open(name: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create(true).open(unfinished(name))
}

fn length(name: &Path) -> u64 {
    unfinished(name).metadata().map_or(0, |found| found.len())
}
