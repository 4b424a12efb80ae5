//! Processes that outlive a job's command, and output that is cut.

use std::fs;
use std::path::Path;
use std::time::Duration;

use common::{Channel, Exit, Note, WorkingDirectory};
use gridlb_runner::Launch;

use crate::test_site::{PYTHON, TestSite, inline, is_alive, script, until, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    helpers_finish_their_files_and_their_output_is_kept,
    a_helper_with_work_in_hand_gets_more_than_a_moment,
    a_helper_whose_data_is_still_in_its_buffer_is_waited_for,
    an_idle_leftover_is_stopped_and_does_not_keep_a_helper_from_its_end,
    a_helper_that_is_cut_off_while_it_writes_is_no_success,
    each_run_waits_for_its_own_helpers_alone,
    a_job_can_be_cancelled_while_its_helpers_work,
    output_past_the_limit_is_no_success,
];

pub const SLOW: Tests = tests![a_helper_that_never_ends_is_cut_off];

const ENDLESS: &str = "while :; do echo x >> endless; sleep 0.1; done";

fn bash(dir: &Path, text: &str) -> Launch {
    let place = WorkingDirectory::InPlace { dir: dir.into(), proof: None };
    with(script(&format!("#!/bin/bash\n{text}")), |spec| spec.place = place)
}

fn read(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap()
}

fn helpers_finish_their_files_and_their_output_is_kept() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    for (text, printed) in [
        ("seq 300000 > >(gzip > n.gz)", ""),
        ("gzip -dc n.gz | tail -n 1", "300000\n"),
        ("exec > >(tee log); echo answer", "answer\n"),
        ("(sleep 0.3; echo late) &", "late\n"),
        ("setsid env -i /bin/sh -c '/bin/sleep 0.3; echo hidden' &", "hidden\n"),
    ] {
        let outcome = site.run(&bash(&dir, text));
        let expected = (Exit::Code(0), inline(printed, ""), vec![]);
        assert_eq!((outcome.exit, outcome.output, outcome.notes), expected, "{text}");
    }
    assert_eq!(read(&dir, "log"), "answer\n");
}

fn a_helper_with_work_in_hand_gets_more_than_a_moment() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let runs = [
        "for n in 1 2 3 4 5; do sleep 1; echo -n $n >> slow; done &",
        "echo -n data > >(sleep 5; cat > unread)",
        "(echo -n first; sleep 5; echo -n second) > begun &",
        "(for n in 1 2; do echo -n $n >> rows; sleep 3; done) &",
        "(sleep 4; echo -n late > late) &",
    ]
    .map(|text| site.start(&bash(&dir, text)));
    for run in runs {
        let outcome = site.outcome(run);
        assert_eq!((outcome.exit, outcome.notes), (Exit::Code(0), vec![]));
    }
    assert_eq!(["slow", "unread", "begun"].map(|name| read(&dir, name)), ["12345", "data", "firstsecond"]);
    assert_eq!(["rows", "late"].map(|name| read(&dir, name)), ["12", "late"]);
}

fn a_helper_whose_data_is_still_in_its_buffer_is_waited_for() {
    if !Path::new(PYTHON).exists() {
        return;
    }
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let program = "import threading; f = open('f', 'w'); f.write('a'); threading.Event().wait(4); f.close()";
    let outcome = site.run(&bash(&dir, &format!("{PYTHON} -c \"{program}\" &")));
    assert_eq!((outcome.exit, outcome.notes, read(&dir, "f")), (Exit::Code(0), vec![], "a".into()));
}

fn an_idle_leftover_is_stopped_and_does_not_keep_a_helper_from_its_end() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let mut texts = vec![
        "exec > >(gzip > log.gz); sleep 999 & echo $!".to_owned(),
        "(sleep 999; touch woken) > quiet &".to_owned(),
    ];
    if Path::new(PYTHON).exists() {
        let server =
            "s = socket.socket(socket.AF_UNIX); s.bind('socket'); s.listen(); print('up'); s.accept()";
        let start = format!("{PYTHON} -uc \"import socket; {server}\" > server.log &");
        texts.push(format!("{start} until [ -s server.log ]; do sleep 0.05; done"));
    }
    let limited = |text| with(bash(&dir, text), |spec| spec.time_limit = Some(Duration::from_secs(8)));
    let runs: Vec<_> = texts.iter().map(|text| site.start(&limited(text))).collect();
    for run in runs {
        let outcome = site.outcome(run);
        assert_eq!(outcome.exit, Exit::Code(0), "{outcome:?}");
        assert!(matches!(&outcome.notes[..], [note] if note.to_string().contains("idle")), "{outcome:?}");
    }
    assert!(!is_alive(site.stdout(&bash(&dir, "gzip -dc log.gz")).trim()));
    assert!(!dir.join("woken").exists());
}

#[track_caller]
fn assert_cut_off(site: &mut TestSite, job: &Launch) {
    let outcome = site.run(job);
    assert_eq!(outcome.exit, Exit::Incomplete);
    let [note] = &outcome.notes[..] else { panic!("{outcome:?}") };
    assert!(note.to_string().contains("bash"), "{note}");
    assert!(!is_alive(site.printed(job.run, Channel::Stdout).trim()));
}

fn a_helper_that_is_cut_off_while_it_writes_is_no_success() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let asleep_between_writes = "(echo 1 >> rows; sleep 999; echo 2 >> rows)";
    for text in [
        format!("{ENDLESS} & echo $!"),
        format!("{asleep_between_writes} & echo $!; until [ -s rows ]; do sleep 0.05; done"),
    ] {
        let job = with(bash(&dir, &text), |spec| spec.time_limit = Some(Duration::from_secs(3)));
        assert_cut_off(&mut site, &job);
    }
}

fn a_helper_that_never_ends_is_cut_off() {
    let mut site = TestSite::new();
    let job = bash(&site.open_dir("project"), &format!("{ENDLESS} & echo $!"));
    assert_cut_off(&mut site, &job);
}

fn each_run_waits_for_its_own_helpers_alone() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let work = "until [ -e go ]; do echo x >> $0.busy; sleep 0.1; done; echo done > $0";
    let hidden = "setsid env -i PATH=/usr/bin:/bin";
    let helpers = [
        ("session", String::new()),
        ("tag", "exec >/dev/null 2>&1; setsid".into()),
        ("output", hidden.into()),
        ("none", format!("exec >/dev/null 2>&1; {hidden}")),
    ];
    let runs = helpers.map(|(name, prefix)| {
        let run = site.start(&bash(&dir, &format!("{prefix} sh -c '{work}' {name} &")));
        until("the helper works", || dir.join(format!("{name}.busy")).exists());
        (name, run)
    });
    for _ in 0..3 {
        assert_eq!(site.stdout(&script("sleep 0.1 & echo quick")), "quick\n");
    }
    fs::write(dir.join("go"), "").unwrap();
    for (name, run) in runs {
        assert_eq!(site.outcome(run).exit, Exit::Code(0));
        assert_eq!(read(&dir, name), "done\n");
    }
}

fn a_job_can_be_cancelled_while_its_helpers_work() {
    let mut site = TestSite::new();
    let run = site.start(&bash(&site.open_dir("project"), &format!("{ENDLESS} & echo $$ $!")));
    let pids = site.first_line(run);
    until("the command has exited", || !is_alive(&pids[0]));
    site.keeper().cancel(run);
    assert_eq!(site.outcome(run).exit, Exit::Cancelled);
    assert!(!is_alive(&pids[1]));
}

fn output_past_the_limit_is_no_success() {
    let outcome = TestSite::new().run(&Launch { output_limit: 4, ..script("echo abc; echo abcd >&2") });
    assert_eq!((outcome.exit, outcome.output), (Exit::Incomplete, inline("abc\n", "abcd")));
    assert_eq!(outcome.notes, [Note::OutputOverLimit { channel: Channel::Stderr, limit: 4 }]);
}
