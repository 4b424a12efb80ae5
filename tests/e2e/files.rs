//! Inputs on their way to a job, and results on their way home.

mod result_layout;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use api::State;
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::harness::{Grid, Site, UNPRIVILEGED, install, is_root, lines, until, until_some};
use crate::jobs::at_home_and_abroad;

/// Enough that a test can step in while it is on its way.
const LARGE: u64 = 40 << 20;

fn write(site: &Site, name: impl AsRef<Path>, text: &str) {
    let path = site.cwd.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn write_noise(path: &Path, bytes: u64) {
    io::copy(&mut File::open("/dev/urandom").unwrap().take(bytes), &mut File::create(path).unwrap()).unwrap();
}

fn make_pipe(path: &Path) {
    mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
}

#[track_caller]
fn run(site: &Site, options: &str, script: &str) -> String {
    site.ok(&[&["run"], &words(options)[..], &["--", "sh", "-c", script]].concat())
}

#[track_caller]
fn refused(site: &Site, options: &str, cause: &str) {
    site.run(&[&["submit"], &words(options)[..], &["--", "true"]].concat()).failed_with(cause);
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// All that is not a directory below `dir`, in order.
fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let below = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => files(&entry.path()),
        _ => vec![entry.path()],
    };
    let mut found: Vec<_> = entries.flat_map(below).collect();
    found.sort();
    found
}

fn listing(dir: &Path) -> String {
    Vec::from_iter(files(dir).iter().map(|path| path.strip_prefix(dir).unwrap().to_string_lossy())).join(" ")
}

/// Waits for a file below `dir` of over a megabyte.
fn large_file(dir: &Path) -> PathBuf {
    let is_large = |path: &PathBuf| path.metadata().is_ok_and(|found| found.len() > 1 << 20);
    until_some("a large file is there", || files(dir).into_iter().find(is_large))
}

/// Bytes that the agent's process has written to files.
fn written(site: &Site) -> u64 {
    let counts = lines(format!("/proc/{}/io", site.pid()).as_ref());
    counts.iter().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
}

#[test]
fn an_input_is_fixed_at_submit() {
    at_home_and_abroad(|grid, _| {
        write(&grid[0], "data", "as submitted");
        let gate = grid.gate("go");
        let first = grid[0].submit(&["--cores", "2"], &gate.script());
        let id = grid[0].submit(&["--after", &first, "--input", "data"], "cat data");
        write(&grid[0], "data", "edited later");
        grid[0].ok(&["prune", "--all"]);
        gate.open();
        grid[0].ok(&["wait", &id]);
        assert_eq!(grid[0].ok(&["logs", &id]), "as submitted");
        assert_eq!(run(&grid[0], "--input data", "cat data"), "edited later");
    });
}

#[test]
fn a_folder_arrives_as_it_was_whatever_its_names() {
    at_home_and_abroad(|grid, _| {
        let (site, data) = (&grid[0], grid[0].cwd.join("data"));
        (0..100).for_each(|number| write(site, format!("data/many/{number}"), &format!("{}\n", number % 50)));
        write(site, OsStr::from_bytes(b"data/odd/-a b\n\xff*"), "odd\n");
        write(site, "data/nothing", "");
        write(site, "../far", "far\n");
        install(&data.join("tool"), "#!/bin/sh\necho tool");
        fs::create_dir(data.join("empty")).unwrap();
        symlink("../many/7", data.join("odd/near")).unwrap();
        symlink(site.home().join("far"), data.join("far")).unwrap();
        refused(site, "--input data", "an --input of its own");

        let script = "cd data; ./tool; cat many/* | wc -l; cat odd/-* odd/near far nothing; ls -d empty
                      stat -c %Y tool; [ -L odd/near ] && [ ! -x far ] && cp odd/-* empty";
        let modified = std::os::unix::fs::MetadataExt::mtime(&data.join("tool").metadata().unwrap());
        let printed = run(site, "--input data --input data/far --results out", script);
        assert_eq!(printed, format!("tool\n100\nodd\n7\nfar\nempty\n{modified}\n"));
        let copy = site.cwd.join(OsStr::from_bytes(b"out/data/empty/-a b\n\xff*"));
        assert_eq!(files(&site.cwd.join("out")), [copy]);
    });
}

#[test]
fn a_bad_input_or_pattern_is_refused_with_nothing_queued() {
    let mut grid = Grid::empty();
    grid.add_as(None, &["--cores", "1"]);
    let site = &grid[0];
    ["../one/same", "../two/same", "secret", "pipes/plain"].iter().for_each(|name| write(site, name, name));
    make_pipe(&site.cwd.join("pipes/pipe"));
    refused(site, "--input absent", "absent");
    refused(site, "--input ../one/same --input ../two/same", "two inputs");
    refused(site, "--input pipes", "a pipe");
    refused(site, "--input ../state/key", "this site's state");
    refused(site, "--output out[", "bad pattern");
    if is_root() {
        fs::set_permissions(site.cwd.join("secret"), fs::Permissions::from_mode(0o600)).unwrap();
        site.run_as(UNPRIVILEGED, &words("submit --input secret -- true")).failed_with("Permission denied");
    }
    site.run(&["show", "1"]).failed_with("1");

    fs::remove_file(site.cwd.join("pipes/pipe")).unwrap();
    fs::remove_file(&site.binary).unwrap();
    grid[0].binary = crate::harness::BINARY.into();
    assert_eq!(run(&grid[0], "--input ..", "ls a"), "agent.log\none\ntwo\nwork\n");
}

#[test]
fn only_what_a_job_creates_or_changes_comes_home() {
    at_home_and_abroad(|grid, _| {
        let site = &grid[0];
        words("kept touched rewritten grown gone")
            .iter()
            .for_each(|name| write(site, format!("in/{name}"), "old"));
        let script =
            "cd in; touch -r rewritten $TMPDIR/t; printf new 1<>rewritten; touch -r $TMPDIR/t rewritten
                      touch touched; echo er >>grown; rm gone; echo >new";
        run(site, "--input in --results out", script);
        assert_eq!(listing(&site.cwd.join("out")), "in/grown in/new in/rewritten in/touched");
        assert_eq!(lines(&site.cwd.join("out/in/rewritten")), ["new"]);
        assert_eq!(run(site, "--input in --results none", "cat in/*"), "old".repeat(5));
        assert!(!site.cwd.join("none").exists());
    });
}

#[test]
fn each_task_starts_with_clean_inputs_and_an_untouched_copy_is_used_again() {
    at_home_and_abroad(|grid, _| {
        write(&grid[0], "in/data", "clean");
        let script = "echo $(cat in/data; find . | sort) >~/seen; mv ~/seen in/seen; stat -c %z in/data
            case $GRIDLB_TASK_ID in 1) echo >>in/data;; 2) mkfifo in/pipe;; 3) rm in/data;; 4) chmod 0 in;; esac";
        let printed = run(&grid[0], "--array 1-8 --cores 2 --input in --results out", script);
        fs::set_permissions(grid[0].cwd.join("out/4/in"), fs::Permissions::from_mode(0o700)).unwrap();
        for task in 1..=8 {
            assert_eq!(lines(&grid[0].cwd.join(format!("out/{task}/in/seen"))), ["clean. ./in ./in/data"]);
        }
        let copies: std::collections::BTreeSet<_> = printed.lines().collect();
        assert!(copies.len() < 8, "{printed}");
    });
}

#[test]
fn output_chooses_what_comes_home() {
    at_home_and_abroad(|grid, _| {
        let site = &grid[0];
        ["named", "other"].iter().for_each(|name| write(site, name, ""));
        let options = "--input named --input other --results out --output named --output plots \
                       --output plots/a --output **/*.csv";
        run(site, options, "mkdir -p plots x/y; touch plots/a plots/b top.csv x/y/z.csv x/not.log junk");
        assert_eq!(listing(&site.cwd.join("out")), "named plots/a plots/b top.csv x/y/z.csv");

        site.run(&["run", "--results", "deep", "--", "mkdir", "-p", &"d/".repeat(130)])
            .failed_with("folders deep was not kept");

        run(site, "--results typo --output r.text", "touch r.txt");
        assert_eq!(listing(&site.cwd.join("typo")), "r.txt");
    });
}

#[test]
fn a_child_reads_its_parents_real_results_and_nothing_else() {
    at_home_and_abroad(|grid, _| {
        let (site, gate) = (&grid[0], grid.gate("go"));
        write(site, "early", "early\n");
        let script = format!("{}; echo fresh >made; ln -s {}/early link", gate.script(), site.cwd.display());
        let [plain, displaced] = ["plain", "taken"].map(|dir| site.submit(&["--results", dir], &script));
        let child = |parent: &str, input: &str| {
            let options = ["--after", parent, "--input", "early", "--input", input];
            site.submit(&options, "cat early */made")
        };
        let readers = [child(&plain, "plain/made"), child(&displaced, "taken/made")];
        let doomed = [(child(&plain, "plain/link"), "leads out"), (child(&plain, "plain/absent"), "absent")];
        write(site, "taken/made", "stale\n");
        gate.open();
        site.run(&["wait", &displaced]).failed_with("taken.2");
        for id in readers.iter().chain([&child(&displaced, "taken/made")]) {
            site.ok(&["wait", id]);
            assert_eq!(site.ok(&["logs", id]), "early\nfresh\n");
        }
        for (id, cause) in doomed {
            site.until_state(&id, State::Failed);
            assert!(site.ok(&["show", &id, "--json"]).contains(cause));
        }
    });
}

#[test]
fn a_retrys_files_are_kept_apart() {
    at_home_and_abroad(|grid, _| {
        write(&grid[0], "log", "");
        let script = "echo $GRIDLB_ATTEMPT >>log; touch try$GRIDLB_ATTEMPT; [ $GRIDLB_ATTEMPT = 2 ]";
        run(&grid[0], "--retries 1 --input log --results out", script);
        assert_eq!(listing(&grid[0].cwd), "log out/log out/try2 out.attempt-1/log out.attempt-1/try1");
        assert_eq!(lines(&grid[0].cwd.join("out/log")), ["2"]);
    });
}

#[test]
fn a_file_is_sent_once_however_many_tasks_and_jobs_use_it() {
    let grid = Grid::of(&[0, 8]);
    write_noise(&grid[0].cwd.join("one"), LARGE / 2);
    fs::copy(grid[0].cwd.join("one"), grid[0].cwd.join("two")).unwrap();
    let gate = grid.gate("go");
    let first = grid[0].submit(&[], &gate.script());
    let submit = |name| grid[0].submit(&["--after", &first, "--array", "1-3", "--input", name], "true");
    let ids = ["one", "two"].map(submit);
    gate.open();
    grid[0].ok(&["wait", &ids[0], &ids[1]]);
    run(&grid[0], "--input one --input two", "cmp one two");
    assert!((LARGE / 2..LARGE).contains(&written(&grid[1])), "{}", written(&grid[1]));
}

#[test]
fn an_input_resumes_after_either_agent_is_killed() {
    let mut grid = Grid::of(&[0, 1]);
    let original = grid.shared().join("large");
    write_noise(&original, LARGE);
    let id = grid[0]
        .submit(&["--input", original.to_str().unwrap()], &format!("cmp large {}", original.display()));
    let part = large_file(&grid[1].dir.join("inputs"));
    let size = || part.metadata().map_or(LARGE, |found| found.len());
    until("a quarter has come", || size() > LARGE / 4);
    grid[1].kill();
    let before = size();
    grid[1].start();
    until("half has come", || size() > LARGE / 2);
    grid[0].kill();
    grid[0].start();
    grid[0].ok(&["wait", &id]);
    assert!(written(&grid[1]) < LARGE - before + LARGE / 8, "{} after {before}", written(&grid[1]));
}

#[test]
fn results_resume_after_their_site_is_killed() {
    let mut grid = Grid::of(&[0, 1]);
    let original = grid.shared().join("large");
    write_noise(&original, LARGE);
    let id = grid[0].submit(&["--results", "out"], &format!("cp {} .", original.display()));
    let part = large_file(&grid[0].cwd);
    until("a third has come", || part.metadata().map_or(true, |found| found.len() > LARGE / 3));
    grid[1].kill();
    grid[1].start();
    grid[0].ok(&["wait", &id]);
    assert!(written(&grid[0]) < LARGE + LARGE / 4, "{}", written(&grid[0]));
    assert_eq!(listing(&grid[0].cwd), "out/large");
    assert!(fs::read(grid[0].cwd.join("out/large")).unwrap() == fs::read(original).unwrap());
}

#[test]
fn a_task_whose_results_cannot_be_written_can_be_cancelled() {
    at_home_and_abroad(|grid, _| {
        let (site, gate) = (&grid[0], grid.gate("go"));
        let id = site.submit(&["--results", "loop/a/out"], &format!("{}; touch made", gate.script()));
        symlink("loop", site.cwd.join("loop")).unwrap();
        gate.open();
        until("the trouble shows", || site.ok(&["show", &id, "--json"]).contains("symbolic links"));
        site.ok(&["cancel", &id]);
        site.until_state(&id, State::Lost);
    });
}

#[test]
fn files_travel_between_agents_that_are_not_root() {
    let mut grid = Grid::empty();
    for cores in ["0", "1"] {
        grid.add_as(is_root().then_some(UNPRIVILEGED), &["--cores", cores]);
    }
    write(&grid[0], "in/data", "old");
    run(
        &grid[0],
        "--input in --results out",
        "mkdir in/new; cp in/data in/new; chmod 0 in/new/data in/new in",
    );
    for path in ["out/in", "out/in/new", "out/in/new/data"].map(|path| grid[0].cwd.join(path)) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0, "{path:?}");
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
    }
    assert_eq!(listing(&grid[0].cwd.join("out")), "in/new/data");
}

/// Submits a job for the second site, and spoils its stored input before it can be fetched.
fn submit_spoiled(grid: &Grid, spoil: fn(&Path)) -> String {
    let gate = grid.gate("go");
    write_noise(&grid[0].cwd.join("data"), 2 << 20);
    let first = grid[0].submit(&[], &gate.script());
    let id = grid[0].submit(&["--after", &first, "--input", "data"], "true");
    let blob = large_file(&grid[0].dir.join("inputs"));
    fs::remove_file(&blob).unwrap();
    spoil(&blob);
    gate.open();
    id
}

#[test]
fn a_stalled_fetch_holds_up_no_other_job_and_can_be_cancelled() {
    let grid = Grid::of(&[0, 2]);
    let id = submit_spoiled(&grid, make_pipe);
    until("the fetch has begun", || !files(&grid[1].dir.join("inputs")).is_empty());
    write(&grid[0], "small", "small");
    assert_eq!(run(&grid[0], "--input small", "cat small"), "small");
    grid[0].ok(&["cancel", &id]);
    grid[0].until_state(&id, State::Cancelled);
}

#[test]
fn a_guest_whose_input_is_damaged_or_never_comes_is_given_back() {
    let damage: fn(&Path) = |blob| write_noise(blob, 2 << 20);
    for (spoil, cause) in [(damage, "does not match its hash"), (make_pipe, "nothing came")] {
        let mut grid = Grid::of(&[0]);
        let mut host = grid.prepare(&["--cores", "1", "--share", grid.shared().to_str().unwrap()]);
        host.configure(if cause == "nothing came" { "lost_after = \"1s\"" } else { "" });
        grid.enter(host);
        let id = submit_spoiled(&grid, spoil);
        grid[0].until_state(&id, State::Failed);
        assert!(grid[0].ok(&["show", &id, "--json"]).contains(cause));
    }
}

#[test]
fn inputs_go_with_the_last_job_that_uses_them_and_a_guests_after_a_day() {
    let grid = Grid::of(&[0, 2]);
    let (site, gate) = (&grid[0], grid.gate("go"));
    ["shared", "ended"].iter().for_each(|name| write(site, name, name));
    let stored = |at: usize| files(&grid[at].dir.join("inputs"));
    let prune = |at: usize| _ = grid[at].ok(&["prune", "--all"]);
    run(site, "--input shared --input ended", "true");
    let id = site.submit(&["--input", "shared"], &gate.script());
    site.until_state(&id, State::Running);
    until("one file and its list are left", || {
        prune(0);
        stored(0).len() == 2
    });

    stored(1).iter().for_each(|path| File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap());
    until("the guest's site keeps just what runs", || {
        prune(1);
        stored(1).len() == 2
    });
    gate.open();
    site.ok(&["wait", &id]);
    until("nothing is stored", || {
        (0..2).for_each(prune);
        stored(0).is_empty() && stored(1).is_empty()
    });
}

#[test]
fn a_chosen_link_brings_home_what_it_leads_to() {
    let grid = Grid::of(&[1]);
    let script = "mkdir ck9 ck10; echo old >ck9/w; echo new >ck10/w; echo v >vocab; ln -s ../vocab ck10/v; \
        ln -s ck10 best; ln -s best latest; ln -s ../away out; ln -s loop loop";
    let id = grid[0].submit(&words("--output latest --output out --output loop --results r"), script);
    grid[0].ok(&["wait", &id]);
    assert_eq!(listing(&grid[0].cwd.join("r")), "best ck10/v ck10/w latest loop out vocab");
    assert_eq!(lines(&grid[0].cwd.join("r/latest/v")), ["v"]);
}

#[test]
fn the_files_of_a_task_whose_keeper_dies_come_home() {
    at_home_and_abroad(|grid, host| {
        write(&grid[0], "data", "unchanged");
        for (options, dir) in [("--input data", "with-input"), ("--output ck", "with-pattern")] {
            let options = [&words(options)[..], &["--results", dir]].concat();
            let script = format!("echo 1 >ck; echo 2 >log; echo saved; {}", grid.gate("never").script());
            let id = grid[0].submit(&options, &script);
            until("the files are written", || grid[0].run(&["logs", &id]).stdout == "saved\n");
            grid[host].signal_keeper(rustix::process::Signal::KILL);
            grid[0].until_state(&id, State::Lost);
            assert_eq!(listing(&grid[0].cwd.join(dir)), "ck log");
        }
    });
}
