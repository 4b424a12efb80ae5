//! Users at each site, who submit a sweep and retry it until it has succeeded, whatever befalls their agent.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use api::{Job, JobRef, State, Task};
use fastrand::Rng;

use crate::Scope;
use crate::folder_contents;
use crate::harness::Ran;
use crate::isolated_sites::{Lab, Login, SITES};
use crate::sweep_job::Sweep;
use crate::verify::{Wrongs, possible_attempts};

const USERS_PER_SITE: usize = 3;
const GLANCE: Duration = Duration::from_millis(100);
/// How long after the last fault a sweep may take to succeed.
const TIMEOUT: Duration = Duration::from_secs(90);

/// What a command may say when its agent is down or its disk is full, and it has done nothing.
const REFUSALS: [&str; 4] = ["no agent is running", "is full", "make room", "No space left on device"];
/// What it may say when it cannot know whether it has had its effect.
const DOUBTS: [&str; 3] =
    ["unless the agent stops first", "may have queued", "connection to the agent broke"];

pub struct Load {
    /// When the faults ended.
    calm: Arc<OnceLock<Instant>>,
    users: Vec<JoinHandle<Vec<Diary>>>,
}

/// What a user did about one sweep, and saw of it.
pub struct Diary {
    pub sweep: Sweep,
    pub origin: usize,
    pub began: Instant,
    /// `None` if it never became a job.
    pub id: Option<JobRef>,
    /// Each attempt that was seen to leave its task failed or lost, and when.
    pub setbacks: Vec<(Instant, Task)>,
    /// For each `gridlb retry`, the state that prompted it.
    pub retries: Vec<State>,
    /// How `gridlb run` ended, and the job just then.
    pub run: Option<(Ran, Job)>,
    pub wrongs: Wrongs,
}

enum Submitted {
    /// With its `gridlb run`, if it is followed.
    As(JobRef, Option<Child>),
    Maybe,
    No,
}

struct User {
    number: usize,
    login: Login,
    ledger: PathBuf,
    scope: Scope,
    dice: Rng,
    calm: Arc<OnceLock<Instant>>,
}

impl Load {
    pub fn start(lab: &Lab, scope: Scope, seed: u64) -> Self {
        let (calm, mut dice) = (Arc::<OnceLock<_>>::default(), Rng::with_seed(!seed));
        let users = (0..SITES.len() * USERS_PER_SITE).map(|number| {
            let (login, ledger) = (lab.login(number % SITES.len()), lab.ledger.clone());
            let user = User { number, login, ledger, scope, dice: dice.fork(), calm: calm.clone() };
            thread::spawn(move || user.work())
        });
        Self { users: users.collect(), calm }
    }

    /// Lets each user see their last sweep through.
    pub fn finish(mut self) -> Vec<Diary> {
        let _ = self.calm.set(Instant::now());
        self.users.drain(..).flat_map(|user| user.join().unwrap()).collect()
    }
}

impl Drop for Load {
    /// After a panic the users give up at once, and end their commands.
    fn drop(&mut self) {
        let _ = self.calm.set(Instant::now().checked_sub(TIMEOUT).unwrap_or_else(Instant::now));
        if thread::panicking() {
            thread::sleep(GLANCE * 5);
        }
    }
}

impl User {
    fn work(mut self) -> Vec<Diary> {
        // Sweeps have their own dice, so that a seed gives the same ones whatever becomes of them.
        let mut sweeps = self.dice.fork();
        let (mut diaries, mut doubtful) = (Vec::new(), Vec::new());
        while self.calm.get().is_none() {
            let name = format!("sweep-{}-{:05}", self.number, diaries.len() + doubtful.len());
            let mut diary = Diary {
                sweep: Sweep::new(name, &self.login, &mut sweeps),
                origin: self.number % SITES.len(),
                began: Instant::now(),
                id: None,
                setbacks: Vec::new(),
                retries: Vec::new(),
                run: None,
                wrongs: Wrongs::default(),
            };
            match self.submit(&mut diary) {
                Submitted::As(id, run) => self.see_through(&mut diary, id, run),
                Submitted::Maybe => {
                    doubtful.push(diary);
                    continue;
                }
                Submitted::No => {}
            }
            diaries.push(diary);
        }
        for mut diary in doubtful {
            if let Some(id) = self.find(&diary.sweep) {
                self.see_through(&mut diary, id, None);
            }
            diaries.push(diary);
        }
        diaries
    }

    /// Tries again for as long as it is refused.
    fn submit(&self, diary: &mut Diary) -> Submitted {
        let sweep = &diary.sweep;
        while !self.has_given_up() {
            let mut command = self.command(sweep, if sweep.is_followed { "run" } else { "submit" });
            command.args(sweep.arguments()).arg(&self.ledger);
            let ran = if sweep.is_followed {
                command.stdout(File::create(sweep.table()).unwrap());
                let mut run = command.stderr(File::create(said(sweep)).unwrap()).spawn().unwrap();
                while run.try_wait().unwrap().is_none() && !self.has_given_up() {
                    if let Some(id) = self.find(sweep) {
                        return Submitted::As(id, Some(run));
                    }
                    thread::sleep(GLANCE);
                }
                let ran = end_run(&mut run, sweep);
                if !says(&ran, &DOUBTS)
                    && let Some(id) = self.find(sweep)
                {
                    return Submitted::As(id, Some(run));
                }
                ran
            } else {
                let ran = Ran::from(command.output().unwrap());
                if ran.code == Some(0) {
                    return Submitted::As(ran.stdout.trim().parse().unwrap(), None);
                }
                ran
            };
            if says(&ran, &DOUBTS) {
                return Submitted::Maybe;
            }
            if !says(&ran, &REFUSALS) {
                diary.wrongs.add("a submit fails for no reason", format!("{}: {ran:?}", sweep.name));
                return Submitted::Maybe;
            }
            thread::sleep(GLANCE);
        }
        diary.wrongs.add("a site refuses submits after the faults have ended", sweep.name.clone());
        Submitted::No
    }

    /// Waits for the agent, if it is down.
    fn find(&self, sweep: &Sweep) -> Option<JobRef> {
        while !self.has_given_up() {
            if let Ok(mut jobs) = self.login.jobs(&sweep.name) {
                return jobs.pop().map(|job| job.id);
            }
            thread::sleep(GLANCE);
        }
        None
    }

    /// Whether the job ever succeeds is for the judge to say.
    fn see_through(&mut self, diary: &mut Diary, id: JobRef, mut run: Option<Child>) {
        diary.id = Some(id.clone());
        let mut inspected = BTreeSet::new();
        while !self.has_given_up() {
            let has_run_ended = run.as_mut().is_some_and(|run| run.try_wait().unwrap().is_some());
            let Ok(job) = self.login.job(&id, GLANCE) else {
                thread::sleep(GLANCE);
                continue;
            };
            for task in &job.tasks {
                let is_new = |(_, seen): &(_, Task)| (seen.index, seen.attempt) != (task.index, task.attempt);
                if is_setback(task) && diary.setbacks.iter().all(is_new) {
                    diary.setbacks.push((Instant::now(), task.clone()));
                }
                if task.state == State::Succeeded && inspected.insert(task.index) {
                    inspect(diary, &id, task);
                }
            }
            if has_run_ended {
                diary.run = run.take().map(|mut run| (end_run(&mut run, &diary.sweep), job.clone()));
            }
            if job.summary.state == State::Succeeded && run.is_none() {
                return;
            }
            self.retry(diary, &job, run.is_some());
            if job.summary.state.has_ended() {
                thread::sleep(GLANCE / 4);
            }
        }
        if let Some(mut run) = run {
            let ran = end_run(&mut run, &diary.sweep);
            diary.wrongs.add("`run` never returns", format!("{id}: {ran:?}"));
        }
    }

    /// Retries the whole job once it has ended, and now and then one task before that.
    fn retry(&mut self, diary: &mut Diary, job: &Job, is_followed: bool) {
        let mut id = job.summary.id.clone();
        // Where no site is given up on, every attempt must have a cause that the ledger shows.
        let is_wanted = |task: &&Task| match task.state {
            State::Unreachable => self.scope == Scope::Everything,
            _ => is_setback(task) && !is_followed,
        };
        let Some(task) = job.tasks.iter().find(is_wanted) else { return };
        if !job.summary.state.has_ended() {
            if self.dice.u8(..3) > 0 {
                return;
            }
            if diary.sweep.is_array && (self.scope != Scope::Everything || self.dice.bool()) {
                id.task = Some(task.index);
            }
        }
        let ran = Ran::from(self.command(&diary.sweep, "retry").arg(id.to_string()).output().unwrap());
        if ran.code == Some(0) || says(&ran, &DOUBTS) {
            diary.retries.push(task.state);
        } else if !says(&ran, &REFUSALS) {
            diary.wrongs.add("a retry fails for no reason", format!("{id}: {ran:?}"));
        }
    }

    fn command(&self, sweep: &Sweep, verb: &str) -> Command {
        let mut command = self.login.command(&sweep.dir, sweep.umask);
        command.arg(verb);
        command
    }

    fn has_given_up(&self) -> bool {
        self.calm.get().is_some_and(|calm| calm.elapsed() > TIMEOUT)
    }
}

/// A user may read a task's files as soon as it shows as succeeded, so they must be whole by then.
fn inspect(diary: &mut Diary, id: &JobRef, task: &Task) {
    let sweep = &diary.sweep;
    let found = folder_contents::read(&sweep.place(sweep.out(), task.index));
    let compare = |number| {
        folder_contents::compare(&found, &sweep.attempt(&id.to_string(), task.index, number).files())
    };
    if let Some(Err(difference)) = possible_attempts(task).map(compare).min() {
        let detail = format!("{id}.{}: {difference}", task.index);
        diary.wrongs.add("a task shows as succeeded while its files are not whole", detail);
    }
}

fn is_setback(task: &Task) -> bool {
    task.state.has_ended() && task.state != State::Succeeded
}

fn says(ran: &Ran, phrases: &[&str]) -> bool {
    ran.code == Some(1) && phrases.iter().any(|phrase| ran.stderr.contains(phrase))
}

/// The file that takes the standard error of `gridlb run`.
fn said(sweep: &Sweep) -> PathBuf {
    sweep.dir.join("said")
}

fn end_run(run: &mut Child, sweep: &Sweep) -> Ran {
    let _ = run.kill();
    let code = run.wait().unwrap().code();
    let said = fs::read_to_string(said(sweep)).unwrap_or_default();
    // The rest is the tasks' own.
    let notices = said.lines().filter(|line| !line.ends_with(" begins") && !line.ends_with(" ends"));
    Ran { code, stdout: String::new(), stderr: notices.collect::<Vec<_>>().join("\n") }
}
