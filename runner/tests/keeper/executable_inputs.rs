//! Programs that come as inputs, while other tasks are starting.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use ::files::{InputSelection, InputSource, snapshot};
use common::Exit;

use crate::test_site::{TestSite, program, script, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![an_input_can_be_run_while_other_tasks_are_slow_to_start];

fn an_input_can_be_run_while_other_tasks_are_slow_to_start() {
    let mut site = TestSite::new();
    let (big, slow) = (site.root().join("big"), site.root().join("slow"));
    for path in [&big, &slow] {
        fs::copy("/bin/true", path).unwrap();
    }
    fs::write(&big, [fs::read(&big).unwrap(), vec![1; 39 << 20]].concat()).unwrap();
    let job = script("./big");
    let sources = [InputSource { path: big, name: "big".into() }];
    let selection = InputSelection { sources: &sources, leaves_out: &|_| false };
    let (inputs, _) =
        snapshot(&site.dirs, job.run.origin, None::<&gridlb_runner::Account>, None, selection).unwrap();
    let Some(lease) = hold_up_exec(&slow) else { return println!("skipped: this file system has no leases") };

    // These children are born while the input is being written, and are stuck in `exec` until it has run.
    let run = site.start(&with(job, |spec| spec.inputs = Some(inputs)));
    let others: Vec<_> = (0..40).map(|_| site.start(&program(&slow))).collect();
    let outcome = site.outcome(run);
    drop(lease);
    assert_eq!(outcome.exit, Exit::Code(0), "{outcome:?}");
    for other in others {
        assert_eq!(site.outcome(other).exit, Exit::Code(0));
    }
}

/// Whoever opens the file waits until the result is dropped.
#[allow(unsafe_code)]
fn hold_up_exec(path: &Path) -> Option<File> {
    let file = File::open(path).unwrap();
    // SAFETY: neither call reads memory. The holder of a lease is sent SIGIO, which would end the test.
    let is_leased = unsafe {
        libc::signal(libc::SIGIO, libc::SIG_IGN);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0
    };
    is_leased.then_some(file)
}
