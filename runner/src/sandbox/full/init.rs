//! Process 1 of a full sandbox. It builds the sandbox, and then starts and reaps the tasks that the keeper sends.
//!
//! A guest cannot see, trace, stop or renice it. It ends when the keeper does, and the kernel then ends the guest.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use common::limits;
use landlock::ABI;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, retry_on_intr};
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit};
use rustix::{stdio, thread};

use super::error::{BuildError, Step};
use super::etc_files::EtcFile;
use super::protocol::{self, BuildPlan, InitReport, InitRequest, Vacated};
use super::residue::ResidueCheck;
use super::{root, rules};
use crate::sys::{self, ChildFds, ChildStack, GUEST_NICENESS, ProcessCommand, Reaped, SpawnError, SpawnStep};

/// The kernel lets ordinary users change a session's niceness only ten times a second, among them all.
const SESSION_NICENESS_RETRY: Duration = Duration::from_millis(100);

/// Runs init, whose standard input is its socket to the keeper. `own_mount` is the mount that holds its binary, if
/// one was made for it.
pub(crate) fn init_main(own_mount: Option<&OsString>) -> io::Result<()> {
    if process::getpid() != Pid::INIT {
        return Err(io::Error::other("`internal` is for the agent's own use"));
    }
    sys::close_inherited()?;
    let child_ended = sys::take_over_signals(libc::SIGCHLD)?;
    let socket = UnixStream::from(fcntl_dupfd_cloexec(stdio::stdin(), 3)?);
    let (plan, _) = protocol::receive::<BuildPlan>(&socket)?;
    match Init::build(plan, own_mount.map(Path::new)) {
        Ok((init, shared_memory)) => {
            protocol::send(&socket, &Ok::<(), BuildError>(()), &[shared_memory.as_fd()])?;
            init.serve(&socket, &child_ended)
        }
        Err(error) => protocol::send(&socket, &Err::<(), _>(error), &[]),
    }
}

/// The state of init, once its sandbox is built.
struct Init {
    ruleset: Option<OwnedFd>,
    /// The variables that the sandbox's network needs, each as `NAME=` and the whole entry.
    variables: Vec<(String, CString)>,
    residue: ResidueCheck,
    /// The file that sets the session's niceness, until that has been done.
    session_niceness: Option<File>,
    stack: ChildStack,
    /// The main process of the task that has processes here, if one has.
    main: Option<Pid>,
}

impl Init {
    /// Also returns the sandbox's `/dev/shm`.
    fn build(mut plan: BuildPlan, own_mount: Option<&Path>) -> Result<(Self, File), BuildError> {
        thread::set_name(c"gridlb-init").step("name the sandbox's first process")?;
        process::setsid().step("start a session")?;
        if let Some(own_mount) = own_mount {
            root::make_read_only(own_mount)?;
        }
        let session_niceness = File::options().write(true).open("/proc/self/autogroup").ok();
        // Every task inherits this, so the kernel picks one of them first when memory runs out.
        let _ = fs::write("/proc/self/oom_score_adj", sys::GUEST_OOM_SCORE);
        let network = guest_network::isolate(&plan.network).step("give the sandbox a network")?;
        plan.etc_files.push(EtcFile::new("resolv.conf", network.resolv_conf));
        let abi = ABI::from(plan.landlock_abi);
        root::build(&plan, rules::has_landlock(abi))?;

        let null = File::options().read(true).write(true).open("/dev/null").step("open /dev/null")?;
        let redirected =
            stdio::dup2_stdin(&null).and(stdio::dup2_stdout(&null)).and(stdio::dup2_stderr(&null));
        redirected.step("open /dev/null")?;
        let entry = |(name, value)| Some((format!("{name}="), CString::new(format!("{name}={value}")).ok()?));
        let init = Self {
            ruleset: rules::landlock_ruleset(abi, &plan.layout).step("make the Landlock rules")?,
            variables: network.variables.into_iter().filter_map(entry).collect(),
            residue: ResidueCheck::new(),
            session_niceness,
            stack: ChildStack::new(),
            main: None,
        };
        let shared_memory = File::open("/dev/shm").step("open /dev/shm")?;
        give_up_rights().step("give up the rights that building took")?;
        sys::load_filter(&rules::seccomp_filter(plan.largest_allocation)).step("load the seccomp filter")?;
        Ok((init, shared_memory))
    }

    /// Ends with an error when the keeper hangs up.
    fn serve(mut self, socket: &UnixStream, child_ended: &OwnedFd) -> io::Result<()> {
        loop {
            self.lower_session();
            let timeout = self.session_niceness.as_ref().and(SESSION_NICENESS_RETRY.try_into().ok());
            let mut fds =
                [socket.as_fd(), child_ended.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            let [has_request, has_ended] = fds.map(|fd| !fd.revents().is_empty());
            if has_ended {
                let _ = rustix::io::read(child_ended, &mut [0; size_of::<libc::signalfd_siginfo>()]);
                self.reap(socket)?;
            }
            if has_request {
                match protocol::receive(socket)? {
                    (InitRequest::Start { command, has_cgroup }, mut fds) => {
                        let cgroup = fds.pop_if(|_| has_cgroup);
                        protocol::send(socket, &self.start(command, fds, cgroup), &[])?
                    }
                    (InitRequest::KillAll, _) => sys::kill_all_in_namespace(),
                }
            }
        }
    }

    /// Some kernels share the CPU out by session first, and a process's own niceness counts only within that.
    fn lower_session(&mut self) {
        self.session_niceness.take_if(|file| {
            let written = file.write(GUEST_NICENESS.to_string().as_bytes());
            !written.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        });
    }

    fn start(
        &mut self,
        mut command: ProcessCommand,
        fds: Vec<OwnedFd>,
        cgroup: Option<OwnedFd>,
    ) -> InitReport {
        let [stdout, stderr, stdin @ ..] = &fds[..] else {
            return InitReport::NotStarted(SpawnStep::Process, Errno::MFILE.raw_os_error());
        };
        for (prefix, entry) in &self.variables {
            command.env.retain(|given| !given.as_bytes().starts_with(prefix.as_bytes()));
            command.env.push(entry.clone());
        }
        let child_fds = ChildFds {
            stdin: stdin.first().map(AsFd::as_fd),
            stdout: stdout.as_fd(),
            stderr: stderr.as_fd(),
            cgroup: cgroup.as_ref().map(AsFd::as_fd),
        };
        match sys::spawn_from_init(
            &command,
            child_fds,
            self.ruleset.as_ref().map(AsFd::as_fd),
            &mut self.stack,
        ) {
            Ok(pid) => {
                self.main = Some(pid);
                InitReport::Started
            }
            Err(SpawnError(step, errno)) => InitReport::NotStarted(step, errno.raw_os_error()),
        }
    }

    /// Reaps every child that has ended, the task's orphans too. Tells the keeper what it must hear of that.
    fn reap(&mut self, socket: &UnixStream) -> io::Result<()> {
        let Some(main_pid) = self.main else { return Ok(()) };
        let report = |main, all| protocol::send(socket, &InitReport::Ended { main, all }, &[]);
        let mut main = None;
        loop {
            match sys::reap_any() {
                Reaped::Child(pid, report) if pid == main_pid => main = Some(report),
                Reaped::Child(..) => {}
                Reaped::NoneEnded if main.is_some() => return report(main, None),
                Reaped::NoneEnded => return Ok(()),
                Reaped::NoChildren => break,
            }
        }
        self.main = None;
        // On a real network, what a program has sent goes on its way after the program has ended.
        let mut has_sent_all = guest_network::finish_uploads(Duration::ZERO);
        if !has_sent_all {
            // The keeper hears of the exit first, or the wait could put the task past its time limit.
            if main.is_some() {
                report(main.take(), None)?;
            }
            has_sent_all = guest_network::finish_uploads(Duration::from_secs(limits::GUEST_UPLOAD_SECONDS));
        }
        report(main, Some(Vacated { is_as_new: has_sent_all && self.residue.is_as_new(), has_sent_all }))
    }
}

/// Leaves init with no capability that passes through an `exec`, and closed to the tasks that share its account.
fn give_up_rights() -> Result<(), Errno> {
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // The owner must still be able to start processes after a guest has started all that it can.
    let half = process::getrlimit(Resource::Nproc).current.map(|limit| limit / 2);
    process::setrlimit(Resource::Nproc, Rlimit { current: half, maximum: half })?;
    let mut capabilities = thread::capabilities(None)?;
    // This clears the ambient set too. The permitted set stays, since the kernel lets no process with fewer
    // capabilities change init's priority or cores.
    capabilities.inheritable = thread::CapabilitySet::empty();
    if !process::geteuid().is_root() {
        capabilities.effective = thread::CapabilitySet::empty();
    }
    thread::set_capabilities(None, capabilities)
}
