//! Files come home whole, and land nowhere but in their directory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use common::{Channel, Output};
use gridlb_runner::{Account, Launch, pack, unpack};
use rustix::process::Signal;
use tar::{Builder, EntryType, Header};

use crate::site::{Site, is_root, names, script, until, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    created_files_come_home_and_links_stay_links,
    a_tree_of_any_depth_is_cleared_away,
    a_dead_keepers_files_go_to_the_run_that_made_them,
    unpacking_never_overwrites,
    a_truncated_stream_leaves_nothing,
    no_entry_lands_outside,
];

fn created_files_come_home_and_links_stay_links() {
    let mut site = Site::new();
    let (home, account) = (site.open_dir("home"), is_root().then(Account::guest));
    let long = "n".repeat(200);
    let text = format!(
        "mkdir d; echo deep >d/{long}; chmod 0 d/* d; echo >tool; chmod 4755 tool
         mkfifo pipe; ln -s {} link; ln -s {long} long; echo no >~/not-a-result",
        site.state.display()
    );
    let job = Launch { account: account.clone(), ..script(&text) };
    assert_eq!(site.run(&job).output, Output::Spooled { files: true });
    site.disconnect();
    site.await_keepers_exit();

    let mut stream = Vec::new();
    pack(&site.dirs, job.run, 0, &mut stream).unwrap();
    for skip in [1, 512, 1538, 2048, stream.len() - 1] {
        let mut rest = Vec::new();
        pack(&site.dirs, job.run, skip as u64, &mut rest).unwrap();
        assert!(rest == stream[skip..], "{skip}");
    }
    let dest = unpack(&stream[..], &home.join("results/1"), "key", account.as_ref()).unwrap();
    assert_eq!(names(&dest), ["d", "link", "long", "tool"]);
    assert_eq!(fs::read_to_string(dest.join("d").join(&long)).unwrap(), "deep\n");
    assert_eq!(fs::read_link(dest.join("link")).unwrap(), site.state);
    assert_eq!(fs::read_link(dest.join("long")).unwrap(), Path::new(&long));
    let tool = dest.join("tool").metadata().unwrap();
    assert_eq!(tool.mode() & 0o7700, 0o700);
    assert_ne!(tool.uid(), 0);
}

fn a_tree_of_any_depth_is_cleared_away() {
    let mut site = Site::new();
    let job = script(&format!("mkdir -p {}; chmod 0 d/d", "d/".repeat(400)));
    site.stdout(&job);
    assert!(site.printed(job.run, Channel::Stderr).contains("folders deep was not kept"));
    let mut stream = Vec::new();
    pack(&site.dirs, job.run, 0, &mut stream).unwrap();
    unpack(&stream[..], &site.root().join("out"), "key", None).unwrap();
    site.keeper().forget(job.run);
    until("the files are gone", || names(&site.state.join("keeper/spool")).is_empty());
}

fn a_dead_keepers_files_go_to_the_run_that_made_them() {
    for (outputs, kept) in [(vec![], &["a", "b"][..]), (vec!["b".to_owned()], &["b"])] {
        let mut site = Site::new();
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
        assert_eq!(names(&unpack(&stream[..], &site.root().join("out"), "key", None).unwrap()), kept);
    }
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
    assert_eq!(unpack(&stream[..], &dest, "key", None).unwrap(), dest);
    let other = archive(&[(EntryType::Regular, "a", "2")]);
    for _repeated_after_a_crash in 0..2 {
        assert_eq!(unpack(&other[..], &dest, "key", None).unwrap(), dir.path().join("out.3"));
    }
    assert_eq!(names(dir.path()), ["out", "out.2", "out.3"]);
    assert_eq!(dest.join("a").metadata().unwrap().mode() & 0o7000, 0);
}

fn a_truncated_stream_leaves_nothing() {
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let stream = archive(&[(EntryType::Regular, "a", "text"), (EntryType::Regular, "b", "text")]);
    for length in [0, 100, 512, 514, 1024, 2048] {
        assert!(unpack(&stream[..length], &dir.path().join("out"), "key", None).is_err(), "{length}");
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
        &[(Char, "device", "")],
        &[(GNULongName, "././@LongLink", &huge), (Regular, "a", "x")],
    ] {
        assert!(unpack(&archive(entries)[..], &dir.path().join("out"), "key", None).is_err());
        assert_eq!(names(dir.path()), ["victim"]);
        assert_eq!(fs::read_to_string(&victim).unwrap(), "mine");
    }
}
