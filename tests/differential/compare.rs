//! Says in a line each how two outputs, or two folders, differ.

use std::fmt::Debug;
use std::path::Path;

use crate::folder_contents::{Entry, Kind, Listing};

/// The start of 2024. An earlier time was set or copied, and must be exact. A later one is the time of the run.
const RECENT: i64 = 1_704_067_200;
/// How much of a line is shown, before and after the first byte that differs.
const CONTEXT_BYTES: usize = 30;

#[derive(Default)]
pub struct Differences(pub Vec<String>);

impl Differences {
    pub fn value<T: PartialEq + Debug>(&mut self, what: &str, expected: T, got: T) {
        if expected != got {
            self.0.push(format!("{what}: expected {expected:?}, got {got:?}"));
        }
    }

    pub fn bytes(&mut self, what: &str, expected: &[u8], got: &[u8]) {
        if expected == got {
            return;
        }
        let at = expected.iter().zip(got).take_while(|(one, other)| one == other).count();
        let line = expected[..at].iter().filter(|&&byte| byte == b'\n').count() + 1;
        let show = |bytes: &[u8]| {
            let part = &bytes[at.saturating_sub(CONTEXT_BYTES)..bytes.len().min(at + CONTEXT_BYTES)];
            format!("\"{}\" of {} bytes", part.escape_ascii(), bytes.len())
        };
        self.0.push(format!("{what}, line {line}: expected {}, got {}", show(expected), show(got)));
    }

    pub fn folders(&mut self, what: &str, expected: &Listing, got: &Listing) {
        let name = |path: &Path| format!("{:?}", Path::new(what).join(path));
        for (word, one, other) in [("missing", expected, got), ("unexpected", got, expected)] {
            for path in one.keys().filter(|path| !other.contains_key(*path)) {
                // A whole folder takes one line.
                if path.parent().is_none_or(|folder| folder == Path::new("") || other.contains_key(folder)) {
                    self.0.push(format!("{} is {word}", name(path)));
                }
            }
        }
        for (path, entry) in expected {
            if let Some(other) = got.get(path) {
                self.entries(&name(path), entry, other);
                let what = format!("{}, other names", name(path));
                self.value(&what, other_names(expected, path), other_names(got, path));
            }
        }
    }

    fn entries(&mut self, name: &str, expected: &Entry, got: &Entry) {
        match (&expected.kind, &got.kind) {
            (Kind::File { bytes, holes }, Kind::File { bytes: got_bytes, holes: got_holes }) => {
                self.bytes(name, bytes, got_bytes);
                self.value(&format!("{name}, holes"), holes, got_holes);
            }
            (kind, other) => self.value(name, describe(kind), describe(other)),
        }
        if expected.mode != got.mode {
            self.0.push(format!("{name}, mode: expected {:03o}, got {:03o}", expected.mode, got.mode));
        }
        self.value(&format!("{name}, owner"), expected.owner, got.owner);
        self.value(&format!("{name}, time"), time(expected), time(got));
    }
}

fn describe(kind: &Kind) -> String {
    match kind {
        Kind::Folder => "a folder".into(),
        Kind::File { .. } => "a file".into(),
        Kind::Link(text) => format!("a link to {text:?}"),
        Kind::Special => "a pipe or socket".into(),
    }
}

fn time(entry: &Entry) -> String {
    let (seconds, nanoseconds) = entry.modified;
    if seconds < RECENT { format!("{seconds}.{nanoseconds:09}") } else { "recent".into() }
}

/// The hard links to a file.
fn other_names<'a>(listing: &'a Listing, path: &Path) -> Vec<&'a Path> {
    let entry = &listing[path];
    if entry.kind == Kind::Folder {
        return Vec::new();
    }
    let same = listing.iter().filter(|(name, other)| other.inode == entry.inode && *name != path);
    same.map(|(name, _)| name.as_path()).collect()
}

#[test]
fn each_kind_of_difference_between_two_folders_is_seen() {
    let original =
        "mkdir empty; echo 1 >a; ln a b; ln -s a link; truncate -s 1M holes; touch -d 2020-01-01 old";
    let changes = [
        (":", None),
        ("rmdir empty", Some("is missing")),
        ("touch extra", Some("is unexpected")),
        ("echo 2 >a", Some("line 1")),
        ("rm b; cp a b", Some("other names")),
        ("ln -sf b link", Some("a link to")),
        ("chmod +x a", Some("mode")),
        ("touch old", Some("time")),
        ("echo | dd of=holes conv=notrunc status=none", Some("holes: expected")),
    ];
    let list = |change: &str| {
        let dir = tempfile::tempdir().unwrap();
        let mut shell = std::process::Command::new("sh");
        assert!(
            shell
                .args(["-ec", &format!("{original}; {change}")])
                .current_dir(&dir)
                .status()
                .unwrap()
                .success()
        );
        crate::folder_contents::read(dir.path())
    };
    for (change, words) in changes {
        let mut differences = Differences::default();
        differences.folders("results", &list(":"), &list(change));
        let said = differences.0.join("\n");
        assert!(words.map_or(said.is_empty(), |words| said.contains(words)), "{change}: {said}");
    }
}
