//! Files come home whole, and land nowhere but in their directory.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use ::files::{RESERVE_BYTES, land_once, stage};
use common::{Exit, Note, Output};
use gridlb_runner::{Account, Launch, Redirect, pack};
use rustix::process::Signal;
use tar::{Builder, EntryType, Header};

use crate::test_site::{TestSite, is_root, names, script, until, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    created_files_come_home_and_links_stay_links,
    a_tree_of_any_depth_is_cleared_away,
    a_dead_keepers_files_go_to_the_run_that_made_them,
    the_files_of_a_first_release_keeper_that_died_come_home,
    a_failed_start_leaves_nothing_for_the_next_job,
    many_small_files_stop_short_of_the_disks_reserve,
    unpacking_never_overwrites,
    a_truncated_stream_leaves_nothing,
    no_entry_lands_outside,
];

fn unpack(input: impl Read + Send, dest: &Path, account: Option<&Account>) -> io::Result<PathBuf> {
    Account::act(account, || {
        let (staging, inode) = stage(input, dest, "key", None)?;
        land_once(&staging, inode, dest)
    })?
}

fn created_files_come_home_and_links_stay_links() {
    let mut site = TestSite::new();
    let (home, account) = (site.open_dir("home"), is_root().then(Account::guest));
    let long = "n".repeat(200);
    let text = format!(
        "mkdir d; echo deep >d/{long}; chmod 0 d/* d; echo >tool; chmod 4755 tool
         mkfifo pipe; ln -s {} link; ln -s {long} long; echo no >$TMPDIR/not-a-result
         ln tool twin; echo data | dd of=sparse bs=1M seek=1 status=none",
        site.state.display()
    );
    let job = Launch { account: account.clone(), ..script(&text) };
    assert!(matches!(site.run(&job).output, Output::Spooled { files: true, .. }));
    site.disconnect();
    site.await_keepers_exit();

    let mut stream = Vec::new();
    pack(&site.dirs, job.run, 0, &mut stream).unwrap();
    for skip in (1..stream.len()).step_by(509) {
        let mut rest = Vec::new();
        pack(&site.dirs, job.run, skip as u64, &mut rest).unwrap();
        assert!(rest == stream[skip..], "{skip}");
    }
    let dest = unpack(&stream[..], &home.join("results/1"), account.as_ref()).unwrap();
    assert_eq!(names(&dest), ["d", "link", "long", "sparse", "tool", "twin"]);
    for path in [dest.join("d"), dest.join("d").join(&long)] {
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0);
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
    }
    assert_eq!(fs::read_to_string(dest.join("d").join(&long)).unwrap(), "deep\n");
    assert_eq!(fs::read_link(dest.join("link")).unwrap(), site.state);
    assert_eq!(fs::read_link(dest.join("long")).unwrap(), Path::new(&long));
    let tool = dest.join("tool").metadata().unwrap();
    assert_eq!(tool.mode() & 0o7700, 0o700);
    assert_ne!(tool.uid(), 0);
}

fn a_tree_of_any_depth_is_cleared_away() {
    let mut site = TestSite::new();
    let job = script(&format!("mkdir -p {}; chmod 0 d/d", "d/".repeat(400)));
    let outcome = site.run(&job);
    assert_eq!((outcome.exit, outcome.notes), (Exit::Incomplete, vec![Note::FilesTooDeep { depth: 128 }]));
    let mut stream = Vec::new();
    pack(&site.dirs, job.run, 0, &mut stream).unwrap();
    unpack(&stream[..], &site.root().join("out"), None).unwrap();
    fs::set_permissions(site.root().join("out/d/d"), fs::Permissions::from_mode(0o700)).unwrap();
    site.keeper().forget(job.run);
    until("the files are gone", || names(&site.state.join("keeper/spool")).is_empty());
}

fn a_dead_keepers_files_go_to_the_run_that_made_them() {
    for outputs in [vec![], vec!["b".to_owned()]] {
        let mut site = TestSite::new();
        let (keeper, before) = (site.keeper_pid(), script("echo $PWD"));
        let dir = site.stdout(&before);
        let job = with(script("touch a b; echo $PWD; exec sleep 999"), |spec| spec.outputs = outputs);
        assert_eq!(site.first_line(site.start(&job)), [dir.trim()]);
        let spool = names(&site.state.join("keeper/spool"));
        assert!(!spool.contains(&format!("{}.claim", before.run)));
        site.signal_keeper(keeper, Signal::KILL);
        site.connect();

        let mut stream = Vec::new();
        pack(&site.dirs, job.run, 0, &mut stream).unwrap();
        assert_eq!(names(&unpack(&stream[..], &site.root().join("out"), None).unwrap()), ["a", "b"]);
    }
}

fn the_files_of_a_first_release_keeper_that_died_come_home() {
    let mut site = TestSite::new();
    let keeper = site.keeper_pid();
    let job = script("touch made ~/saved; echo $HOME; exec sleep 999");
    let home = site.first_line(site.start(&job)).remove(0);
    site.signal_keeper(keeper, Signal::KILL);
    // That release had `work` and `script` in the slot, and a shorter claim.
    let slot = Path::new(&home).parent().unwrap();
    fs::rename(slot.join("parent/gridlb-work"), slot.join("work")).unwrap();
    fs::rename(slot.join("parent"), slot.join("script")).unwrap();
    let claim =
        format!(r#"{{"slot":{:?},"owner":null,"inputs":null,"outputs":[]}}"#, slot.file_name().unwrap());
    fs::write(site.state.join(format!("keeper/spool/{}.claim", job.run)), claim).unwrap();
    site.connect();

    let mut stream = Vec::new();
    pack(&site.dirs, job.run, 0, &mut stream).unwrap();
    let dest = unpack(&stream[..], &site.root().join("out"), None).unwrap();
    assert_eq!(names(&dest), ["gridlb-home", "made"]);
}

fn a_failed_start_leaves_nothing_for_the_next_job() {
    let mut site = TestSite::new();
    let redirect = Redirect { stdout: "slurm.out".into(), stderr: None, append: false, keep: [false; 2] };
    let job = Launch { redirect: Some(redirect), ..script("#!/absent") };
    assert!(matches!(site.run(&job).exit, Exit::NotStarted(_)));
    assert_eq!(site.stdout(&script("ls -A")), "");
}

fn many_small_files_stop_short_of_the_disks_reserve() {
    const DISK: &str = "GRIDLB_TEST_SMALL_DISK";
    let Some(disk) = std::env::var_os(DISK) else {
        // The test runs again, with a small disk in a mount namespace of its own.
        let dir = tempfile::tempdir_in("/tmp").unwrap();
        let on_small_disk = |command: &str| {
            let mut unshare = Command::new("/usr/bin/unshare");
            let script = format!("mount -t tmpfs -o size=6m none ${DISK} && exec {command}");
            unshare.args([if is_root() { "-m" } else { "-Urm" }, "sh", "-c", &script]).env(DISK, dir.path());
            unshare
                .stdin(fs::File::open(crate::test_site::EXE).unwrap())
                .status()
                .is_ok_and(|exit| exit.success())
        };
        return assert!(!on_small_disk("true") || on_small_disk("/proc/self/fd/0"));
    };
    /// Notes the least that was free while it was read.
    struct Watched<'a>(&'a [u8], &'a Path, &'a mut u64);
    impl Read for Watched<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let disk = rustix::fs::statvfs(self.1)?;
            *self.2 = (*self.2).min(disk.f_bavail * disk.f_frsize);
            self.0.read(buffer)
        }
    }
    let (disk, mut least) = (Path::new(&disk), u64::MAX);
    let paths: Vec<_> = (0..2000).map(|number| number.to_string()).collect();
    let stream = archive(&Vec::from_iter(paths.iter().map(|path| (EntryType::Regular, &**path, "x"))));
    let error = unpack(Watched(&stream, disk, &mut least), &disk.join("out"), None).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    assert!((RESERVE_BYTES..RESERVE_BYTES + (1 << 20)).contains(&least), "{least}");
}

/// Each entry is a kind, a name, and the content or the link's target.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for &(kind, name, text) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let link = kind.is_symlink() || kind.is_hard_link();
        let (target, content) = if link { (text, "") } else { ("", text) };
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o6755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

fn unpacking_never_overwrites() {
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let (dest, stream) = (dir.path().join("out"), archive(&[(EntryType::Regular, "a", "1")]));
    fs::create_dir(&dest).unwrap();
    fs::write(dir.path().join("out.2"), "mine").unwrap();
    assert_eq!(unpack(&stream[..], &dest, None).unwrap(), dest);
    let other = archive(&[(EntryType::Regular, "a", "2")]);
    for _repeated_after_a_crash in 0..2 {
        assert_eq!(unpack(&other[..], &dest, None).unwrap(), dir.path().join("out.3"));
    }
    assert_eq!(names(dir.path()), ["out", "out.2", "out.3"]);
    assert_eq!(dest.join("a").metadata().unwrap().mode() & 0o7000, 0);
}

fn a_truncated_stream_leaves_nothing() {
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let stream = archive(&[(EntryType::Regular, "a", "text"), (EntryType::Regular, "b", "text")]);
    for length in [0, 100, 512, 514, 1024, 2048] {
        assert!(unpack(&stream[..length], &dir.path().join("out"), None).is_err(), "{length}");
        assert!(names(dir.path()).is_empty());
    }
}

fn no_entry_lands_outside() {
    use EntryType::{Char, GNULongName, Link, Regular, Symlink};
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let victim = dir.path().join("victim");
    fs::write(&victim, "mine").unwrap();
    let huge = "n".repeat(1 << 20);
    for entries in [
        &[(Regular, "../escaped", "x")][..],
        &[(Regular, victim.to_str().unwrap(), "x")],
        &[(Symlink, "up", ".."), (Regular, "up/escaped", "x")],
        &[(Symlink, "file", "../victim"), (Regular, "file", "x")],
        &[(Link, "hard", "../victim")],
        &[(Symlink, "up", ".."), (Link, "hard", "up/victim")],
        &[(Symlink, "file", "../victim"), (Link, "hard", "file")],
        &[(Char, "device", "")],
        &[(GNULongName, "././@LongLink", &huge), (Regular, "a", "x")],
    ] {
        assert!(unpack(&archive(entries)[..], &dir.path().join("out"), None).is_err());
        assert_eq!(names(dir.path()), ["victim"]);
        assert_eq!(fs::read_to_string(&victim).unwrap(), "mine");
    }
}
