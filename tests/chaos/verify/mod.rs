//! Holds what the sites say, and all that has come home, against the ledger and the users' diaries.

mod attempts;
mod folders;
mod logs;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use api::{Job, State, Task};

use crate::attempt_log::{self, Start};
use crate::faults::{Harm, Kind};
use crate::harness::Site;
use crate::isolated_sites::{CORES, Lab, Login, SITES};
use crate::users::Diary;
use crate::{Scope, folder_contents};

/// A keeper holds on to a job's inputs for some seconds, in case another of its tasks comes.
const TIME_TO_TIDY: Duration = Duration::from_secs(60);
/// Of each kind of wrong.
const SHOWN: usize = 4;

#[derive(Default)]
pub struct Verdict {
    pub sweeps: usize,
    pub followed: usize,
    pub tasks: usize,
    pub moved: usize,
    pub attempts: usize,
    /// Tasks whose attempt that stands was not their last.
    pub overtaken: usize,
    /// Uses of `gridlb retry`, by the state that prompted them.
    pub retries: BTreeMap<State, usize>,
    pub bytes: u64,
    pub wrongs: Wrongs,
    /// By site: the attempts that ended in a way that only a keeper's death explains.
    casualties: BTreeMap<String, usize>,
}

/// The details of each kind of wrong.
#[derive(Default)]
pub struct Wrongs(BTreeMap<&'static str, Vec<String>>);

/// All that is known of one job.
struct Case<'a> {
    id: String,
    job: Job,
    diary: &'a Diary,
    login: &'a Login,
    /// By the task's index.
    starts: BTreeMap<u32, Vec<Start>>,
    /// By the index of each task that has succeeded: the attempt that stands.
    standing: BTreeMap<u32, u32>,
}

pub fn judge(lab: &Lab, scope: Scope, diaries: &[Diary], harm: &Harm) -> Verdict {
    let mut verdict = Verdict::default();
    // Once the sites hold nothing, no attempt is left that could still write anywhere.
    let deadline = Instant::now() + TIME_TO_TIDY;
    for site in &lab.grid.sites {
        while !leftovers(site).is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(100));
        }
        for path in leftovers(site) {
            verdict
                .wrongs
                .add("a site does not empty its spool or scratch", format!("{}: {path}", site.name));
        }
        for notice in site.status().notices.into_iter().filter(|notice| notice.contains("back in time")) {
            verdict.wrongs.add("a store has gone back in time", format!("{}: {notice}", site.name));
        }
    }

    let mut ledger = attempt_log::read(&lab.ledger);
    for origin in 0..SITES.len() {
        let login = lab.login(origin);
        let mut listed = login.jobs("sweep").unwrap();
        let mut folders = folder_contents::names(&login.results);
        for diary in diaries.iter().filter(|diary| diary.origin == origin) {
            verdict.wrongs.extend(&diary.wrongs);
            folders.retain(|name| *name != diary.sweep.name);
            let Some(id) = &diary.id else { continue };
            let Some(position) = listed.iter().position(|job| job.id == *id) else {
                verdict.wrongs.add("a job has been forgotten", id.to_string());
                continue;
            };
            listed.swap_remove(position);
            let job = login.job(id, Duration::ZERO).unwrap();
            let take = |task: &Task| {
                (task.index, ledger.remove(&format!("{id}.{}", task.index)).unwrap_or_default())
            };
            let starts = job.tasks.iter().map(take).collect();
            let mut case =
                Case { id: id.to_string(), job, diary, login: &login, starts, standing: BTreeMap::new() };
            case.standing = logs::standing_attempts(&case, &mut verdict);
            attempts::judge(&case, scope, harm, &mut verdict);
            logs::judge(&case, &mut verdict);
            folders::judge(&case, &mut verdict);
            verdict.count(&case);
        }
        for job in listed {
            verdict.wrongs.add("a job was never acknowledged", job.id.to_string());
        }
        for name in folders {
            verdict.wrongs.add("a results disk holds what is no sweep's", format!("{}: {name}", login.site));
        }
    }

    for name in ledger.into_keys() {
        verdict.wrongs.add("a task ran that no origin knows", name);
    }
    for (site, &count) in &verdict.casualties {
        let kills = harm.count(Kind::KeeperKill, site);
        if count > kills * CORES as usize {
            let detail = format!("{site} lost {count} attempts, and its keeper died {kills} times");
            verdict.wrongs.add("a site loses more than its keeper was running", detail);
        }
    }
    verdict
}

/// What `GRIDLB_ATTEMPT` may have been for the attempt that stands. It does not count those that were given back.
pub fn possible_attempts(task: &Task) -> RangeInclusive<u32> {
    task.attempt.saturating_sub(task.unstarted).max(1)..=task.attempt.min(task.attempts)
}

/// All in the keeper's spool, and all files in its scratch directory, where empty folders wait for the next job.
fn leftovers(site: &Site) -> Vec<String> {
    let mut found = folder_contents::names(&site.dir.join("keeper/spool"));
    let scratch = folder_contents::read(&site.dir.join("keeper/scratch"));
    found.extend(scratch.into_iter().filter(|(_, entry)| entry.bytes.is_some()).map(|(path, _)| path));
    found
}

impl Case<'_> {
    fn start(&self, index: u32, attempt: u32) -> Option<&Start> {
        self.starts.get(&index)?.iter().find(|start| start.attempt == attempt)
    }

    /// Names a task, with what the ledger and its origin say of it.
    fn describe(&self, task: &Task) -> String {
        let Task { index, state, site, attempt, attempts, unstarted, exit_code, reason, notes, .. } = task;
        let site = site.as_ref().map_or("no site", |site| site.as_str());
        format!(
            "{}.{index} ({state:?} at {site}, attempt {attempt} of {attempts} and {unstarted} unstarted, \
             exit {exit_code:?}, {reason:?}, {notes:?}; ledger {:?})",
            self.id, self.starts[index]
        )
    }
}

impl Verdict {
    fn count(&mut self, case: &Case) {
        self.sweeps += 1;
        self.followed += usize::from(case.diary.run.is_some());
        for task in &case.job.tasks {
            self.tasks += 1;
            self.moved += usize::from(task.forwarded);
            self.attempts += case.starts[&task.index].len();
            self.overtaken += usize::from(task.attempt < task.latest_attempt());
        }
        for &state in &case.diary.retries {
            *self.retries.entry(state).or_default() += 1;
        }
    }
}

impl Wrongs {
    pub fn add(&mut self, kind: &'static str, detail: String) {
        self.0.entry(kind).or_default().push(detail);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn extend(&mut self, other: &Self) {
        for (kind, details) in &other.0 {
            self.0.entry(kind).or_default().extend_from_slice(details);
        }
    }
}

impl fmt::Display for Wrongs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, details) in &self.0 {
            writeln!(f, "WRONG {} times: {kind}", details.len())?;
            for detail in details.iter().take(SHOWN) {
                writeln!(f, "    {detail}")?;
            }
        }
        Ok(())
    }
}
