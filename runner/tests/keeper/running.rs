//! What a job gets, what comes back from it, and how it is stopped.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use common::{Channel, Exit, Output, WorkingDirectory};
use gridlb_runner::{
    Account, Confinement, KeeperEvent, Launch, Redirect, preflight, remove_proof, write_proof,
};
use uuid::Uuid;

use crate::test_site::{TestSite, inline, is_alive, is_root, names, program, script, until, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_job_starts_and_ends_with_its_code_and_output,
    arguments_arrive_exactly,
    a_fresh_job_gets_its_own_environment_and_none_of_the_agents,
    a_job_inherits_no_descriptor_or_signal_setting,
    a_job_in_place_keeps_its_environment,
    a_job_finds_nothing_of_the_one_before,
    another_jobs_output_file_is_moved_aside,
    a_command_that_cannot_begin_says_why,
    long_output_is_spooled_byte_for_byte,
    endless_output_is_capped_and_holds_nobody_up,
    idle_leftovers_die_with_their_job_and_spare_other_jobs,
    cancel_gives_the_whole_tree_its_grace,
    cancel_kills_what_ignores_term,
    a_job_runs_as_its_account_or_not_at_all,
    vetting_names_what_is_missing,
    a_proof_shows_that_a_directory_is_shared,
];

pub const BENCHMARKS: Tests = tests![launch_rate];

fn a_job_starts_and_ends_with_its_code_and_output() {
    let mut site = TestSite::new();
    let run = site.start(&script("echo out; echo err >&2; exit 3"));
    let Some(KeeperEvent::Started(_, started)) = site.event() else { panic!("no start") };
    let outcome = site.outcome(run);
    assert_eq!((outcome.exit, outcome.started), (Exit::Code(3), Some(started)));
    assert_eq!(outcome.output, inline("out\n", "err\n"));
    assert!(outcome.usage.peak_memory > 0);

    let silent = script("kill -KILL $$");
    assert_eq!(site.run(&silent).exit, Exit::Signal(9));
    assert!(!site.dirs.output(silent.run, Channel::Stdout).exists());
}

fn arguments_arrive_exactly() {
    let args = ["a b", "", "$HOME", "'\"", "*\n"].map(String::from);
    let job = with(script("#!/bin/sh -e\nprintf '[%s]' \"$@\" $-"), |spec| spec.args = args.into());
    assert_eq!(TestSite::new().stdout(&job), "[a b][][$HOME]['\"][*\n][e]");
}

fn environment(site: &mut TestSite, job: &Launch) -> BTreeMap<String, String> {
    let text = site.stdout(job);
    text.lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

fn a_fresh_job_gets_its_own_environment_and_none_of_the_agents() {
    let mut job = with(program("/usr/bin/env"), |spec| {
        spec.requirements = common::Requirements::cores(3).into();
        spec.env.extend([("MKL_NUM_THREADS".into(), "9".into()), ("GRIDLB_JOB".into(), "forged".into())]);
    });
    job.env.insert("GRIDLB_JOB".into(), "1".into());
    let env = environment(&mut TestSite::new(), &job);
    assert_eq!(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "GRIDLB_JOB"].map(|name| &env[name]), ["3", "9", "1"]);
    assert!(env["HOME"].ends_with("/home") && env["TMPDIR"].ends_with("/tmp"));
    assert!(!env.contains_key("AGENTS_SECRET"));
}

fn a_job_inherits_no_descriptor_or_signal_setting() {
    let leaked = rustix::io::dup(fs::File::open("/dev/null").unwrap()).unwrap();
    let mut site = TestSite::new();
    let mut ask = |path, args: &[&str]| {
        site.stdout(&with(program(path), |spec| spec.args = args.iter().map(|&arg| arg.into()).collect()))
    };
    let masks = ask("/bin/sed", &["-n", r"s/^Sig\(Blk\|Ign\):\t//p", "/proc/self/status"]);
    assert_eq!(masks, "0000000000000000\n".repeat(2));
    assert_eq!(ask("/bin/ls", &["/proc/self/fd"]), "0\n1\n2\n3\n");
    assert_eq!(ask("/bin/readlink", &["/proc/self/fd/0"]), "/dev/null\n");
    drop(leaked);
}

fn a_job_in_place_keeps_its_environment() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let job = with(script("touch made; echo $HOME ${TMPDIR-none} $OMP_NUM_THREADS"), |spec| {
        spec.place = WorkingDirectory::InPlace { dir: dir.clone(), proof: None };
        spec.env.insert("HOME".into(), "/home/ada".into());
    });
    assert_eq!(site.run(&job).output, inline("/home/ada none 1\n", ""));
    assert_eq!(names(&dir), ["made"]);
}

fn a_job_finds_nothing_of_the_one_before() {
    let mut site = TestSite::new();
    for mess in ["touch ~/a", "mkdir -m 0 $TMPDIR/b", "chmod 0 .", "rmdir $PWD", "touch c", "rm -r ~", "true"]
    {
        site.stdout(&script(mess));
        assert_eq!(site.stdout(&script("find . ~ $TMPDIR -mindepth 1 && touch ~/x && rm ~/x")), "", "{mess}");
    }
}

fn another_jobs_output_file_is_moved_aside() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let redirect = Redirect { stdout: dir.join("out"), stderr: None, append: false, keep: [true, false] };
    for word in ["first", "second", "third"] {
        site.stdout(&Launch { redirect: Some(redirect.clone()), ..script(&format!("echo {word}")) });
    }
    let found = names(&dir)
        .into_iter()
        .map(|name| format!("{name}: {}", fs::read_to_string(dir.join(&name)).unwrap()));
    assert_eq!(found.collect::<String>(), "out: third\nout.1: first\nout.2: second\n");
}

fn a_command_that_cannot_begin_says_why() {
    let mut site = TestSite::new();
    let nowhere = WorkingDirectory::InPlace { dir: "/no/dir".into(), proof: None };
    for (job, cause) in [
        (program("/no/program"), "/no/program does not exist"),
        (script("#!/no/python\n"), "/no/python does not exist"),
        (with(script(""), |spec| spec.place = nowhere), "/no/dir does not exist"),
        (program("/dev/null"), "Permission denied"),
        (with(script(""), |spec| spec.args = vec!["\0".into()]), "NUL"),
    ] {
        let outcome = site.run(&job);
        assert!(
            matches!(&outcome.exit, Exit::NotStarted(why) if why.to_string().contains(cause)),
            "{outcome:?}"
        );
        assert_eq!(outcome.started, None);
    }
}

fn long_output_is_spooled_byte_for_byte() {
    let mut site = TestSite::new();
    let source = site.root().join("random");
    let bytes: Vec<u8> = (0..20_000).flat_map(|_| Uuid::new_v4().into_bytes()).collect();
    fs::write(&source, &bytes).unwrap();
    let mut job = script(&format!("cat {}", source.display()));
    job.output_limit = bytes.len() as u64;
    assert_eq!(site.run(&job).output, Output::Spooled { files: false, lengths: [bytes.len() as u64, 0] });
    assert!(fs::read(site.dirs.output(job.run, Channel::Stdout)).unwrap() == bytes);

    let mut output = |err: u32| site.run(&script(&format!("printf %8192s; printf %{err}s >&2"))).output;
    assert!(matches!(output(8192), Output::Inline { .. }));
    assert_eq!(output(8193), Output::Spooled { files: false, lengths: [8192, 8193] });
}

fn endless_output_is_capped_and_holds_nobody_up() {
    let mut site = TestSite::new();
    let run = site.start(&Launch { output_limit: 4, ..script("yes") });
    site.first_line(run);
    assert_eq!(site.stdout(&script("echo quick")), "quick\n");
    site.keeper().cancel(run);
    assert_eq!(site.outcome(run).output, inline("y\ny\n", ""));
}

fn idle_leftovers_die_with_their_job_and_spare_other_jobs() {
    let mut site = TestSite::new();
    let other = site.start(&script("(setsid sleep 999 & echo $!); sleep 999"));
    let others_daemon = site.first_line(other);
    let leftovers = site.stdout(&script("sleep 999 & echo $!; (setsid sleep 999 & echo $!)"));
    assert!(!leftovers.lines().any(is_alive));
    assert!(is_alive(&others_daemon[0]));
}

fn cancel_gives_the_whole_tree_its_grace() {
    let mut site = TestSite::new();
    let escapee = r#"trap "sleep 0.2; echo saved; exit" TERM; echo $$; while :; do sleep 0.05; done"#;
    let run = site.start(&script(&format!("(setsid sh -c '{escapee}' &); echo $$; sleep 999")));
    until("the escapee is an orphan with its trap set", || {
        site.printed(run, Channel::Stdout).lines().count() == 2
    });
    let pids = site.printed(run, Channel::Stdout);
    site.keeper().cancel(run);
    assert_eq!(site.outcome(run).exit, Exit::Cancelled);
    assert!(site.printed(run, Channel::Stdout).ends_with("saved\n"));
    assert!(!pids.lines().any(is_alive));
}

fn cancel_kills_what_ignores_term() {
    let mut site = TestSite::new();
    let run = site.start(&script("trap '' TERM; setsid sleep 999 & echo $$ $!; sleep 999"));
    let (pids, asked) = (site.first_line(run), Instant::now());
    site.keeper().cancel(run);
    assert_eq!(site.outcome(run).exit, Exit::Cancelled);
    assert!(asked.elapsed() >= Duration::from_secs(5));
    assert!(!pids.iter().any(|pid| is_alive(pid)));
}

fn a_job_runs_as_its_account_or_not_at_all() {
    let mut site = TestSite::new();
    let account = Account { uid: 54322, gid: 54323, groups: vec![54324] };
    let text = "touch $PWD/a ~/b $TMPDIR/c; echo $(id -u) $(id -G) >/dev/stdout";
    let job = Launch { account: Some(account.clone()), ..script(text) };
    if !is_root() {
        assert!(matches!(site.run(&job).exit, Exit::NotStarted(_)));
        return assert!(Account::act(Some(&account), || ()).is_err());
    }
    assert_eq!(site.stdout(&job), "54322 54323 54324\n");
    assert!(Account::act(Some(&account), || fs::read_dir(&site.state).is_err()).unwrap());
    assert!(fs::read_dir(&site.state).is_ok());
    let (name, root) = Account::of_uid(0).unwrap().unwrap();
    assert_eq!((Account::of_name(&name).unwrap(), Account::of_name("0").unwrap()), (Some(root), None));
}

fn vetting_names_what_is_missing() {
    let site = TestSite::new();
    let check = |job: Launch| {
        preflight(&site.dirs, &job.spec, None, None).err().map(|cause| cause.to_string()).unwrap_or_default()
    };
    assert_eq!(check(program("/bin/sh")), "");
    assert_eq!(check(script("#!/usr/bin/env sh")), "");
    assert_eq!(check(program("/opt/x/python")), "/opt/x/python does not exist");
    assert_eq!(check(program("/usr")), "/usr is not a program");
    assert_eq!(check(script("#!/no/perl -w")), "/no/perl does not exist");
    assert_eq!(check(script("#!/usr/bin/env cobol")), "cobol is not on the job's PATH");
    assert_eq!(
        check(with(script(""), |spec| spec.readable_paths = vec!["/no/venv".into()])),
        "/no/venv does not exist"
    );
}

fn a_proof_shows_that_a_directory_is_shared() {
    let site = TestSite::new();
    let (dir, proof) = (site.open_dir("project"), Uuid::new_v4());
    let account = is_root().then(Account::guest);
    let job = with(script(""), |spec| {
        spec.place = WorkingDirectory::InPlace { dir: dir.clone(), proof: Some(proof) }
    });
    let check = || preflight(&site.dirs, &job.spec, account.as_ref(), None);
    assert!(check().unwrap_err().to_string().contains("not the same directory"));
    write_proof(&dir, proof, account.as_ref()).unwrap();
    assert_eq!(check(), Ok(()));
    assert_ne!(dir.join(&names(&dir)[0]).metadata().unwrap().uid(), 0);
    remove_proof(&dir, proof, account.as_ref()).unwrap();
    assert!(names(&dir).is_empty());
}

fn launch_rate() {
    const TASKS: u32 = 4000;
    const SLOTS: u32 = 4;
    let report = |what: &str, began: Instant| {
        println!("{what}: {:.0} a second", f64::from(TASKS) / began.elapsed().as_secs_f64());
    };
    let began = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..SLOTS {
            let mut command = std::process::Command::new("/bin/true");
            scope.spawn(move || {
                for _ in 0..TASKS / SLOTS {
                    drop(command.env_clear().status());
                }
            });
        }
    });
    report("bare spawn loop", began);
    let mut site = TestSite::new();
    for (what, confinement) in [("local", None), ("guest", Some(Confinement::default().into()))] {
        let task = || Launch { confinement: confinement.clone(), ..program("/bin/true") };
        let began = Instant::now();
        for _ in 0..SLOTS {
            let _ = site.start(&task());
        }
        let mut ended = 0;
        while ended < TASKS {
            let Some(KeeperEvent::Ended(run, outcome)) = site.event() else { continue };
            assert_eq!(outcome.exit, Exit::Code(0));
            site.keeper().forget(run);
            ended += 1;
            if ended + SLOTS <= TASKS {
                site.start(&task());
            }
        }
        report(what, began);
    }
}
