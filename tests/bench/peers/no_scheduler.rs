//! Running `/bin/true` with no scheduler at all. Each gives tasks a second.

use std::fs;
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{command, flush_disk};
use crate::measure::seconds;

/// What any scheduler must do for a task. On these options, `Command` calls `posix_spawn`.
pub fn floor(tasks: usize) -> f64 {
    let (root, taken) = (tempfile::tempdir().unwrap(), AtomicUsize::new(0));
    let work = || {
        let mut program = command("/bin/true");
        program.stdin(Stdio::inherit());
        while let task = taken.fetch_add(1, Ordering::Relaxed)
            && task < tasks
        {
            let dir = root.path().join(task.to_string());
            fs::create_dir(&dir).unwrap();
            assert!(program.current_dir(&dir).output().unwrap().status.success());
            fs::remove_dir(&dir).unwrap();
        }
    };
    flush_disk();
    tasks as f64 / seconds(|| std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work))))
}

pub fn xargs(tasks: usize) -> f64 {
    let script = format!("seq {tasks} | xargs -P4 -n1 /bin/true");
    flush_disk();
    tasks as f64 / seconds(|| assert!(command("/bin/sh").args(["-c", &script]).status().unwrap().success()))
}
