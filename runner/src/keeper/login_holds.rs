//! Keeps a logout from removing the semaphores and shared memory of jobs that a root keeper runs for users.
//!
//! logind removes all that a user owns of those, some seconds after the user's last session has ended. So while a user
//! both has jobs here and is logged in, the keeper holds one more session of theirs open, as cron does for its jobs.
//! Unlike lingering, that changes no setting, starts nothing for a user who is away, and ends with the keeper.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::lock;
use crate::Account;

/// logind has a file here for each user whom it knows, until it has cleaned up after them.
const LOGIND_USERS: &str = "/run/systemd/users";
/// By default, logind waits for ten seconds after a logout.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A session that has failed or been ended is opened again after this long.
const REOPEN_INTERVAL: Duration = Duration::from_secs(5);
/// Each try is a unit in the system's log, so the interval doubles up to this while sessions do not last.
const LONGEST_REOPEN_INTERVAL: Duration = Duration::from_secs(300);

/// For each user id, a count that every running job of theirs shares.
type RunningJobs = Mutex<BTreeMap<u32, UserJobs>>;

/// The users who have jobs running under their own accounts.
pub(super) struct LoginHolds {
    running: Arc<RunningJobs>,
    thread: Once,
}

#[derive(Default)]
struct UserJobs {
    holds: Arc<()>,
    /// Whether a job has begun since the last poll. A session lasts through the gaps between short tasks.
    has_begun: bool,
}

/// While this lives, no logout removes what its user's jobs have made.
pub(super) struct LoginHold(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

struct Session {
    /// It ends when its standard input is closed.
    process: Option<Child>,
    opened: Instant,
    /// How long after its opening it may be opened again.
    reopen_interval: Duration,
}

impl LoginHolds {
    pub fn new() -> Self {
        Self { running: Arc::default(), thread: Once::new() }
    }

    pub fn hold(&self, account: &Account) -> LoginHold {
        self.thread.call_once(|| {
            let running = Arc::downgrade(&self.running);
            let _ = thread::Builder::new().spawn(move || keep_sessions(&running));
        });
        let mut running = lock(&self.running);
        let jobs = running.entry(account.uid).or_default();
        jobs.has_begun = true;
        LoginHold(jobs.holds.clone())
    }
}

impl Session {
    /// If it has ended and is due to be opened again, returns the new session's `reopen_interval`.
    fn next_try(&mut self) -> Option<Duration> {
        let (has_ended, age) = (self.process.as_mut().is_none_or(has_exited), self.opened.elapsed());
        if !has_ended || age < self.reopen_interval {
            return None;
        }
        let doubled = self.reopen_interval * 2;
        Some(if age > doubled { REOPEN_INTERVAL } else { doubled.min(LONGEST_REOPEN_INTERVAL) })
    }
}

fn keep_sessions(running: &Weak<RunningJobs>) {
    let (mut sessions, mut closing) = (BTreeMap::<u32, Session>::new(), Vec::<Child>::new());
    while let Some(users) = running.upgrade().map(|running| users_with_jobs(&running)) {
        let unneeded = sessions.extract_if(.., |uid, _| !users.contains(uid));
        for mut process in unneeded.filter_map(|(_, session)| session.process) {
            process.stdin = None;
            closing.push(process);
        }
        closing.retain_mut(|process| !has_exited(process));
        for uid in users {
            if let Some(reopen_interval) =
                sessions.get_mut(&uid).map_or(Some(REOPEN_INTERVAL), Session::next_try)
                && Path::new(LOGIND_USERS).join(uid.to_string()).exists()
            {
                sessions.insert(
                    uid,
                    Session { process: open_session(uid), opened: Instant::now(), reopen_interval },
                );
            }
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn users_with_jobs(running: &RunningJobs) -> Vec<u32> {
    let mut running = lock(running);
    running.retain(|_, jobs| std::mem::take(&mut jobs.has_begun) || Arc::strong_count(&jobs.holds) > 1);
    running.keys().copied().collect()
}

fn has_exited(process: &mut Child) -> bool {
    !matches!(process.try_wait(), Ok(None))
}

/// `runuser --login` opens a session through PAM. It is run as a service, since logind opens none within another.
/// With `cat` for a shell, none of the user's own files is run.
fn open_session(uid: u32) -> Option<Child> {
    let (name, _) = Account::of_uid(uid).ok()??;
    let mut command = Command::new("systemd-run");
    command.args(["--system", "--quiet", "--collect", "--pipe", "--setenv=XDG_SESSION_CLASS=background"]);
    command.arg("--description=gridlb keeps a user's semaphores while their jobs run");
    // systemd would take a single dollar sign for the start of a variable.
    command.args(["--", "runuser", "--login", "--shell=/bin/cat", "--", &name.replace('$', "$$")]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_that_keeps_failing_is_tried_less_and_less_often() {
        let next_try = |interval, age| {
            let opened = Instant::now() - Duration::from_secs(age);
            let mut ended = Session { process: None, opened, reopen_interval: Duration::from_secs(interval) };
            ended.next_try().map(|next| next.as_secs())
        };
        assert_eq!(next_try(80, 1), None);
        assert_eq!(next_try(80, 80), Some(160));
        assert_eq!(next_try(300, 300), Some(300));
        assert_eq!(next_try(80, 200), Some(5));
    }
}
