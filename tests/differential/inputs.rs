//! Writes a case's project: the inputs that every recipe may count on, with seeded content, sizes and modes.
//!
//! | Path | What it is |
//! | --- | --- |
//! | `table.csv` | `id,group,value`, and at least three rows |
//! | `words.txt` | Lines of words |
//! | `blob.bin` | Random bytes |
//! | `data/` | Files with odd names, some read-only. `data/first.txt` is always there, and is writable |
//! | `data/deep/er/leaf.txt`, `data/empty/` | A nested file, and an empty folder |
//! | `data/latest`, `data/twin.txt` | A symbolic and a hard link to `data/first.txt` |
//! | `data/sparse.img` | A file with holes |
//! | `bin/tool`, `bin/shell` | A script that prints its arguments, and a compiled program |
//!
//! Only files get old times, since an input folder or link does not take its time to the task.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use fastrand::Rng;

use crate::case::{Case, Launch, pick};

const NAMES: [&[u8]; 14] = [
    b"run 1 (final).txt",
    b"-rf",
    b".hidden",
    b"it's \"quoted\".txt",
    b"line\nbreak",
    b"tab\there",
    b"star*[1]?.dat",
    b"back\\slash",
    b"$HOME; x",
    b"trailing dot. ",
    b"latin1-\xe9.txt",
    "größe-数据.csv".as_bytes(),
    b"FIRST.txt",
    &[b'n'; 240],
];
/// These lie on both sides of the sizes of pages, pipes and buffers.
const SIZES: [usize; 9] = [0, 1, 100, 511, 4_096, 4_097, 65_536, 70_001, 300_000];
const WRITABLE_MODES: [u32; 5] = [0o644, 0o600, 0o664, 0o640, 0o755];
const WORDS: [&str; 8] = ["alpha", "Beta", "gamma", "delta", "naïve", "ZETA", "eta", "42"];

/// Fills the new folder `project`, and writes the command's standard input to `stdin`.
pub fn write(case: &Case, project: &Path, stdin: &Path) {
    let mut writer = Writer { project, rng: Rng::with_seed(case.inputs_seed) };
    for folder in ["bin", "data", "data/deep", "data/deep/er", "data/empty"] {
        let mode = pick(&mut writer.rng, &[0o755, 0o700, 0o750, 0o775]);
        fs::create_dir_all(project.join(folder)).unwrap();
        fs::set_permissions(project.join(folder), Permissions::from_mode(mode)).unwrap();
    }
    writer.write_data();
    writer.file("bin/tool", b"#!/bin/sh\nprintf '<%s>\\n' \"$@\"\n", &[0o755, 0o700, 0o555]);
    writer.file("bin/shell", &fs::read("/bin/sh").unwrap(), &[0o755, 0o750, 0o500]);
    if let Launch::Input = case.launch {
        writer.file("job", case.script.as_bytes(), &[0o755, 0o700]);
    }
    for (name, text) in case.recipes.iter().flat_map(|recipe| recipe.inputs()) {
        writer.file(name, text.as_bytes(), &[0o644]);
    }
    let bytes = if writer.rng.bool() { writer.words() } else { writer.noise() };
    fs::write(stdin, bytes).unwrap();
}

struct Writer<'a> {
    project: &'a Path,
    rng: Rng,
}

impl Writer<'_> {
    fn write_data(&mut self) {
        let mut table = String::from("id,group,value\n");
        for id in 0..pick(&mut self.rng, &[3, 50, 3_000]) {
            table += &format!("{id},{},{}\n", pick(&mut self.rng, &WORDS), self.rng.i32(-500..5_000));
        }
        self.file("table.csv", table.as_bytes(), &WRITABLE_MODES);
        for name in ["words.txt", "data/first.txt", "data/deep/er/leaf.txt"] {
            let words = self.words();
            self.file(name, &words, &WRITABLE_MODES);
        }
        let noise = self.noise();
        self.file("blob.bin", &noise, &WRITABLE_MODES);
        for name in NAMES {
            if self.rng.u8(..3) == 0 {
                let noise = self.noise();
                self.file(
                    Path::new("data").join(OsStr::from_bytes(name)),
                    &noise,
                    &[0o644, 0o444, 0o400, 0o666],
                );
            }
        }
        let data = self.project.join("data");
        symlink("first.txt", data.join("latest")).unwrap();
        fs::hard_link(data.join("first.txt"), data.join("twin.txt")).unwrap();

        let sparse = File::create(data.join("sparse.img")).unwrap();
        sparse.set_len(1 << 20).unwrap();
        for _ in 0..self.rng.u8(..4) {
            sparse.write_all_at(b"an island of data", self.rng.u64(..1 << 20)).unwrap();
        }
        self.finish(&sparse, &WRITABLE_MODES);
    }

    fn file(&mut self, name: impl AsRef<Path>, bytes: &[u8], modes: &[u32]) {
        let file = File::create(self.project.join(name)).unwrap();
        file.write_all_at(bytes, 0).unwrap();
        self.finish(&file, modes);
    }

    /// Gives the file one of `modes`, and a time between 2001 and 2017.
    fn finish(&mut self, file: &File, modes: &[u32]) {
        let age = Duration::new(self.rng.u64(1_000_000_000..1_500_000_000), self.rng.u32(..1_000_000_000));
        file.set_modified(UNIX_EPOCH + age).unwrap();
        file.set_permissions(Permissions::from_mode(pick(&mut self.rng, modes))).unwrap();
    }

    fn words(&mut self) -> Vec<u8> {
        let mut text = String::from("alpha\n");
        for _ in 0..pick(&mut self.rng, &[5, 400, 15_000]) {
            text += pick(&mut self.rng, &WORDS);
            text += pick(&mut self.rng, &[" ", " ", "\t", "\n"]);
        }
        text.into()
    }

    fn noise(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; pick(&mut self.rng, &SIZES)];
        self.rng.fill(&mut bytes);
        bytes
    }
}
