//! The thread that answers the calls which the filter holds back.
//!
//! Each worker has one filter and one supervisor, for one task after another. The thread ends once no process is
//! under the filter. If it ended sooner, the kernel would fail those calls.

use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::setpriority_process;

use super::call::{Answer, Call};
use super::filter::FILTER;
use super::listeners::Listeners;
use super::rights::ThreadRights;
use super::{
    Grants, PlainSandbox, TaskMark, affinity, allocation, metadata, shared_memory, signals, sockets, watches,
};
use crate::Account;
use crate::keeper::lock;
use crate::sys::{GUEST_NICENESS, Notification, SeccompListener, SeccompThread};

/// The most calls of one task that may wait for something else, such as a connection.
const MAX_POSTPONED: usize = 256;
/// A postponed call is tried again after an eighth of its age, within these bounds.
const RETRY_INTERVALS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(200)];
/// While this many supervisors are stuck in calls for tasks that have ended, no new one is started.
const MAX_STUCK: usize = 64;

/// The supervisor's thread holds this lock while it works on a call.
type CurrentTask = Mutex<Task>;

static STUCK: Mutex<Vec<Weak<CurrentTask>>> = Mutex::new(Vec::new());

/// A handle on a supervisor, and on the thread that starts its guests.
pub(crate) struct Supervisor {
    pub seccomp_thread: SeccompThread,
    task: Arc<CurrentTask>,
}

/// What the supervisor knows of the task that it serves.
pub(super) struct Task {
    pub mark: TaskMark,
    pub account: Option<Account>,
    pub grants: Arc<Grants>,
    pub listeners: Listeners,
}

/// A call that is to be tried again.
struct Postponed {
    notification: Notification,
    received: Instant,
    due: Instant,
}

impl Supervisor {
    /// Readies a supervisor for a new task, whose processes must carry the mark. It is the `last` one, unless that is
    /// stuck, as on a mount that hangs.
    pub fn for_task(
        last: Option<Self>,
        sandbox: &PlainSandbox,
        account: Option<&Account>,
    ) -> Result<(Self, TaskMark), Errno> {
        let mark = TaskMark::next();
        let grants = sandbox.grants.clone();
        let task = Task { mark, account: account.cloned(), grants, listeners: Listeners::default() };
        if let Some(last) = last {
            if let Ok(mut current) = last.task.clone().try_lock() {
                *current = task;
                return Ok((last, mark));
            }
            lock(&STUCK).push(Arc::downgrade(&last.task));
        }
        Ok((Self::start(task)?, mark))
    }

    fn start(task: Task) -> Result<Self, Errno> {
        let mut stuck = lock(&STUCK);
        stuck.retain(|supervisor| supervisor.strong_count() > 0);
        if stuck.len() >= MAX_STUCK {
            return Err(Errno::BUSY);
        }
        drop(stuck);
        let (seccomp_thread, listener) = SeccompThread::new(&FILTER)?;
        let task = Arc::new(Mutex::new(task));
        let served = task.clone();
        let builder = thread::Builder::new().name("gridlb-sandbox".into());
        builder.spawn(move || serve(&listener, &served)).map_err(|_| Errno::AGAIN)?;
        Ok(Self { seccomp_thread, task })
    }
}

fn serve(listener: &SeccompListener, task: &CurrentTask) {
    // All of this thread's work is a guest's. On Linux the call changes the calling thread alone.
    let _ = setpriority_process(None, GUEST_NICENESS);
    let (mut rights, mut postponed) = (ThreadRights::default(), Vec::<Postponed>::new());
    loop {
        let pause = postponed.iter().map(|call| call.due.saturating_duration_since(Instant::now())).min();
        let mut ready = [PollFd::new(listener, PollFlags::IN)];
        let _ = poll(&mut ready, pause.and_then(|pause| Timespec::try_from(pause).ok()).as_ref());
        if ready[0].revents().contains(PollFlags::HUP) {
            return;
        }
        let now = Instant::now();
        let mut due: Vec<_> = postponed.extract_if(.., |call| call.due <= now).collect();
        if ready[0].revents().contains(PollFlags::IN) {
            due.extend(listener.receive().map(|notification| Postponed {
                notification,
                received: now,
                due: now,
            }));
        }
        for Postponed { notification, received, .. } in due {
            let call = Call { listener, notification, age: now - received };
            let mut task = lock(task);
            let answer = rights.assume(task.account.as_ref()).and_then(|()| decide(&call, &mut task));
            drop(task);
            match answer {
                Ok(Answer::Return(value)) => listener.answer(&notification, Ok(value)),
                Ok(Answer::Continue) => listener.let_continue(&notification),
                Ok(Answer::Later) if postponed.len() < MAX_POSTPONED => {
                    let pause = (call.age / 8).clamp(RETRY_INTERVALS[0], RETRY_INTERVALS[1]);
                    postponed.push(Postponed { notification, received, due: Instant::now() + pause });
                }
                Ok(Answer::Later) => listener.answer(&notification, Err(Errno::NOBUFS)),
                Err(errno) => listener.answer(&notification, Err(errno)),
            }
        }
    }
}

fn decide(call: &Call, task: &mut Task) -> Result<Answer, Errno> {
    let number = call.number();
    // These first let through what needs no right of the task's.
    if shared_memory::CALLS.contains(&number) {
        return shared_memory::decide(call, task);
    }
    if signals::CALLS.contains(&number) {
        return signals::decide(call, task.mark);
    }
    if number == libc::SYS_fallocate {
        return allocation::decide(call, &task.grants);
    }
    task.mark.check(call.thread())?;
    match number {
        libc::SYS_sched_setaffinity => affinity::decide(call, task.mark),
        libc::SYS_inotify_add_watch => watches::decide(call, &task.grants),
        _ if sockets::CALLS.contains(&number) => sockets::decide(call, task),
        _ => metadata::decide(call, &task.grants),
    }
}
