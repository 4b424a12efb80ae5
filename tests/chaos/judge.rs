//! Holds what the origins say against the ledger, in which every start wrote a line.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use api::{JobPage, State, Task};

use crate::faults::Harm;
use crate::harness::{Grid, Site, lines, until};
use crate::load::leaves_a_file;
use crate::{CORES, ORIGINS};

#[derive(Default)]
pub struct Verdict {
    pub tasks: u64,
    pub moved: u64,
    pub lost: u64,
    /// Starts of an attempt after its first.
    pub doubled: u64,
    pub wrongs: Vec<String>,
}

/// One task's starts: each attempt's number and site.
type Starts = Vec<(u32, String)>;

pub fn judge(grid: &Grid, ledger: &Path, acknowledged: &[String], harm: &Harm) -> Verdict {
    let origins = &grid.sites[..ORIGINS];
    for origin in origins {
        until(&format!("every job of {} has ended", origin.name), || jobs(origin, "--active").is_empty());
    }
    let (mut verdict, mut ledger) = (Verdict::default(), read(ledger));
    let (mut listed, mut casualties) = (BTreeSet::new(), BTreeMap::<String, u64>::new());
    for (origin, id) in origins.iter().flat_map(|at| jobs(at, "--all").into_iter().map(move |id| (at, id))) {
        let (job, printed) = (origin.show(&id), origin.ok(&["logs", &id]));
        for task in &job.tasks {
            let name = format!("{id}.{}", task.index);
            let starts = ledger.remove(&name).unwrap_or_default();
            let attempts: BTreeSet<_> = starts.iter().map(|(attempt, _)| attempt).collect();
            verdict.tasks += 1;
            verdict.moved += u64::from(task.forwarded);
            verdict.lost += u64::from(task.state == State::Lost);
            verdict.doubled += (starts.len() - attempts.len()) as u64;
            let lost_at = (starts.iter().filter(|(attempt, _)| *attempt < task.attempts))
                .map(|(_, site)| site.clone())
                .chain(task.site.iter().filter(|_| task.state == State::Lost).map(ToString::to_string));
            lost_at.for_each(|site| *casualties.entry(site).or_default() += 1);

            let wrong = if attempts.len() < starts.len() {
                Some("started an attempt twice")
            } else if task.attempts > job.retries + 1 || attempts.last() > Some(&&task.attempts) {
                Some("had an attempt too many")
            } else if task.attempts > 1 && harm.keeper_kills.is_empty() {
                Some("was retried for no reason")
            } else {
                fault_in_result(&name, task, &starts, &printed)
            };
            verdict.wrongs.extend(wrong.map(|wrong| format!("{name} {wrong}: {starts:?}, {task:?}")));
        }
        listed.insert(id);
    }

    for (site, count) in casualties {
        let kills = harm.keeper_kills.get(&site).copied().unwrap_or(0);
        if count > kills * u64::from(CORES) {
            verdict.wrongs.push(format!("{site} lost {count} attempts, and its keeper died {kills} times"));
        }
    }
    let acknowledged: BTreeSet<_> = acknowledged.iter().cloned().collect();
    verdict.wrongs.extend(acknowledged.difference(&listed).map(|id| format!("{id} has been forgotten")));
    verdict.wrongs.extend(listed.difference(&acknowledged).map(|id| format!("{id} was never acknowledged")));
    verdict.wrongs.extend(ledger.keys().map(|name| format!("{name} ran, and no origin knows it")));
    for site in &grid.sites {
        let notices = site.status().notices.into_iter().filter(|notice| notice.contains("back in time"));
        verdict.wrongs.extend(notices.map(|notice| format!("{}: {notice}", site.name)));
    }
    verdict
}

fn fault_in_result(name: &str, task: &Task, starts: &Starts, printed: &str) -> Option<&'static str> {
    let last = task.site.as_ref().map(|site| (task.attempts, site.to_string()));
    let file = || fs::read_to_string(task.results.as_ref()?.join("result")).ok();
    if task.state == State::Lost {
        None
    } else if task.state != State::Succeeded {
        Some("did not succeed")
    } else if !last.is_some_and(|last| starts.contains(&last)) {
        Some("did not run where its origin says")
    } else if printed.lines().filter(|line| *line == name).count() != 1 {
        Some("has the wrong output")
    } else if leaves_a_file(task.index) && file() != Some(format!("{name}\n")) {
        Some("did not bring its file home")
    } else {
        None
    }
}

fn jobs(origin: &Site, which: &str) -> Vec<String> {
    let page: JobPage = serde_json::from_str(&origin.ok(&["jobs", which, "--json"])).unwrap();
    page.jobs.iter().map(|job| job.id.to_string()).collect()
}

fn read(ledger: &Path) -> BTreeMap<String, Starts> {
    let mut starts = BTreeMap::<_, Starts>::new();
    for line in lines(ledger) {
        let [task, attempt, site] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("torn: {line:?}") };
        starts.entry(task.to_owned()).or_default().push((attempt.parse().unwrap(), site.to_owned()));
    }
    starts
}
