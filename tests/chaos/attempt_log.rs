//! What the tasks themselves wrote down. Each attempt adds one line as it starts, and one just before it exits.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::harness::lines;

pub struct Start {
    pub attempt: u32,
    pub site: String,
    /// `None` if it did not get to its end.
    pub exit_code: Option<i32>,
}

impl std::fmt::Debug for Start {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "attempt {} at {}: {:?}", self.attempt, self.site, self.exit_code)
    }
}

/// By the task's name, as in `a-7.1`.
pub fn read(ledger: &Path) -> BTreeMap<String, Vec<Start>> {
    let mut tasks = BTreeMap::<_, Vec<Start>>::new();
    for line in lines(ledger) {
        let [task, attempt, site, event] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("torn: {line:?}")
        };
        let (starts, attempt) = (tasks.entry(task.to_owned()).or_default(), attempt.parse().unwrap());
        if event == "start" {
            starts.push(Start { attempt, site: site.into(), exit_code: None });
        } else {
            let start = starts.iter_mut().rfind(|start| start.attempt == attempt && start.site == site);
            start.unwrap().exit_code = Some(event.parse().unwrap());
        }
    }
    tasks
}

/// Returns as soon as a task of another site starts at `site`, or after `patience`.
pub fn await_a_guest(ledger: &Path, site: &str, patience: Duration) {
    let (mut file, mut news, began) = (File::open(ledger).unwrap(), String::new(), Instant::now());
    file.seek(SeekFrom::End(0)).unwrap();
    let (own, start) = (format!("{site}-"), format!(" {site} start"));
    while began.elapsed() < patience {
        file.read_to_string(&mut news).unwrap();
        if news.lines().any(|line| line.ends_with(&start) && !line.starts_with(&own)) {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
