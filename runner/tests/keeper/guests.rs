//! The rules for guests, seen from the refused side. All that they try is on things that the test made.

use std::fs::{self, Permissions};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{Exit, Output, WorkingDirectory};
use gridlb_runner::{Confinement, Launch, preflight, probe_sandbox};

use crate::test_site::{PYTHON, TestSite, inline, is_root, names, program, script, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_guest_has_its_own_directories_and_low_priority,
    a_guest_cannot_touch_the_owners_files,
    sharing_opens_a_path_but_never_the_state_within_it,
    a_guest_cannot_touch_another_job,
    a_guest_cannot_use_outside_sockets,
    a_guest_cannot_use_calls_that_pass_the_sandbox_by,
    a_guest_finds_nothing_of_the_one_before,
    a_guest_reaches_only_what_is_shared_now,
    a_guests_limits_do_not_pass_to_a_local_job,
    guests_that_start_together_get_only_their_own_pipes,
    ordinary_programs_work_for_a_guest,
    vetting_sees_what_the_guest_would,
];

pub const OLD_KERNEL: Tests = tests![an_old_kernel_confines_guests_or_takes_none];

fn guest(launch: Launch, shared: &[&Path]) -> Launch {
    Launch {
        confinement: Some(
            Confinement { shared: shared.iter().map(PathBuf::from).collect(), ..Confinement::default() }
                .into(),
        ),
        ..launch
    }
}

/// Has a guest evaluate each line of Python, and fails if any of them works.
#[track_caller]
fn assert_refused(site: &mut TestSite, shared: &[&Path], attempts: &str) {
    let text = format!(
        "#!{PYTHON}
import ctypes, os, resource, socket, sys
from socket import AF_UNIX, SOCK_DGRAM
def syscall(*args):
    if ctypes.CDLL(None, use_errno=True).syscall(*args) < 0:
        raise OSError(ctypes.get_errno(), 'failed')
for attempt in sys.argv[1:]:
    try:
        eval(attempt)
        print('allowed:', attempt)
    except OSError as error:
        if error.errno not in (1, 13, 18, 30, 38, 95):
            print(error, attempt)"
    );
    let job =
        with(script(&text), |spec| spec.args = attempts.lines().map(|line| line.trim().into()).collect());
    assert_eq!(site.stdout(&guest(job, shared)), "");
}

fn open_to_all(path: &Path) {
    fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
}

/// Whether guests should be able to change modes by path, and have shared memory.
fn is_comfortable() -> bool {
    let namespaces = || Command::new("/usr/bin/unshare").args(["-Urm", "/bin/true"]).output();
    let allowed = std::env::var_os(crate::NO_NAMESPACES.0).is_none();
    is_root() || allowed && namespaces().is_ok_and(|output| output.status.success())
}

fn a_guest_has_its_own_directories_and_low_priority() {
    let mut site = TestSite::new();
    let text = "set -e; echo >~/a; mv ~/a $TMPDIR; touch made; head -c1 /dev/urandom >/dev/null
                test $(id -u) != 0; nice >/dev/stdout";
    assert_eq!(site.stdout(&guest(script(text), &[])), "19\n");
    assert_eq!(
        site.run(&guest(script("touch made"), &[])).output,
        Output::Spooled { files: true, lengths: [0, 0] }
    );
}

fn a_guest_cannot_touch_the_owners_files() {
    let mut site = TestSite::new();
    let home = site.open_dir("home");
    let (diary, state) = (home.join("diary"), site.state.clone());
    fs::write(&diary, "private").unwrap();
    open_to_all(&diary);
    let attempts = format!(
        "open({diary:?})
         open({diary:?}, 'a')
         os.listdir({home:?})
         os.mkdir({home:?} + '/new')
         os.truncate({diary:?}, 0)
         os.remove({diary:?})
         os.link({diary:?}, 'mine')
         os.chmod({diary:?}, 0)
         os.chmod('/proc/self/fd/%d' % os.open({diary:?}, os.O_PATH), 0)
         os.chown({diary:?}, -1, os.getgid())
         os.utime({diary:?}, (0, 0))
         os.listdir({state:?})
         os.chmod({state:?}, 0o777)
         open({state:?} + '/keeper/journal')"
    );
    assert_refused(&mut site, &[], &attempts);
}

fn sharing_opens_a_path_but_never_the_state_within_it() {
    let mut site = TestSite::at("lab/gridlb/state");
    let [lab, _, state, project] =
        ["lab", "lab/gridlb", "lab/gridlb/state", "lab/project"].map(|d| site.open_dir(d));
    let key = state.join("key");
    fs::write(&key, "secret").unwrap();
    open_to_all(&key);
    symlink(&state, lab.join("shortcut")).unwrap();

    let job = with(script("touch made ~/a $TMPDIR/b"), |spec| {
        spec.place = WorkingDirectory::InPlace { dir: project.clone(), proof: None };
        spec.env.insert("HOME".into(), "/home/ada".into());
    });
    site.stdout(&guest(job, &[&lab]));
    assert_eq!(names(&project), ["made"]);
    let attempts = format!(
        "open({key:?})
         open({key:?}, 'a')
         os.chmod({key:?}, 0)
         open({lab:?} + '/shortcut/key')
         os.listdir({state:?})
         os.rename({lab:?} + '/gridlb', {project:?} + '/taken')"
    );
    assert_refused(&mut site, &[&lab, &state], &attempts);
}

fn a_guest_cannot_touch_another_job() {
    let mut site = TestSite::new();
    let other = site.start(&guest(script("echo >data; echo $$ $PPID $PWD; exec sleep 999"), &[]));
    let [pid, keeper, dir] = &site.first_line(other)[..] else { panic!("three words") };
    let attempts = format!(
        "os.kill({pid}, 0)
         os.kill({keeper}, 0)
         syscall({ptrace}, {seize}, {pid}, 0, 0)
         open('/proc/{pid}/environ').read()
         open('/proc/{pid}/mem')
         open('/proc/{pid}/cwd/data')
         open('/proc/{pid}/fd/1', 'w')
         open('/proc/{pid}/oom_score_adj', 'w')
         resource.prlimit({pid}, resource.RLIMIT_NOFILE, (1, 1))
         os.setpriority(os.PRIO_PROCESS, {pid}, 19)
         open('{dir}/data')
         os.chmod('{dir}/data', 0)",
        ptrace = libc::SYS_ptrace,
        seize = libc::PTRACE_SEIZE,
    );
    assert_refused(&mut site, &[], &attempts);
}

fn a_guest_cannot_use_outside_sockets() {
    let mut site = TestSite::new();
    let shared = site.open_dir("shared");
    let (control, log, name) = (shared.join("control"), shared.join("log"), uuid::Uuid::new_v4().to_string());
    let _listeners = (
        UnixListener::bind(&control).unwrap(),
        UnixDatagram::bind(&log).unwrap(),
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap(),
    );
    open_to_all(&control);
    open_to_all(&log);
    let attempts = format!(
        "socket.socket(AF_UNIX).connect({control:?})
         socket.socket(AF_UNIX).connect({:?})
         socket.socket(AF_UNIX).connect('\\x00{name}')
         socket.socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', {log:?})",
        site.state.join("keeper/socket")
    );
    assert_refused(&mut site, &[&shared], &attempts);
}

fn a_guest_cannot_use_calls_that_pass_the_sandbox_by() {
    // Each would fail with another error if it reached the kernel.
    let attempts = format!(
        "syscall({}, 0, None)
         syscall({}, None, None, None, 0, 0)
         syscall({}, {}, 0, 0, 0, 0)",
        libc::SYS_io_uring_setup,
        libc::SYS_add_key,
        libc::SYS_clone,
        libc::CLONE_PARENT | libc::CLONE_THREAD,
    );
    assert_refused(&mut TestSite::new(), &[], &attempts);
}

fn a_guest_finds_nothing_of_the_one_before() {
    let mut site = TestSite::new();
    let mut python = |code: &str| {
        let text = format!("#!{PYTHON} -S\nimport ctypes, os\nc = ctypes.CDLL(None)\n{code}");
        site.stdout(&guest(script(&text), &[]))
    };
    // Without namespaces, these things would be the machine's own.
    let ipc = fs::read_link("/proc/self/ns/ipc").unwrap();
    if python("print(os.readlink('/proc/self/ns/ipc'))").trim() == ipc.to_str().unwrap() {
        return;
    }
    let look = "shm = os.stat('/dev/shm')
print(os.listdir('/dev/shm'), os.listxattr('/dev/shm'), shm.st_mode, shm.st_mtime == 7)
print(c.shmget(7, 0, 0), c.semget(7, 0, 0), c.msgget(7, 0), c.mq_open(b'/left', os.O_RDONLY))";
    let new = python(look);
    for mess in [
        "open('/dev/shm/left', 'w')",
        "c.chmod(b'/dev/shm', 0o700)",
        "c.utime(b'/dev/shm', (ctypes.c_long * 2)(7, 7))",
        "c.setxattr(b'/dev/shm', b'user.left', b'x', 1, 0)",
        "c.shmget(7, 1, 0o1600)",
        "c.semget(7, 1, 0o1600)",
        "c.msgget(7, 0o1600)",
        "c.mq_open(b'/left', os.O_CREAT, 0o600, None)",
    ] {
        python(mess);
        assert_eq!(python(look), new, "{mess}");
    }
}

fn a_guest_reaches_only_what_is_shared_now() {
    let mut site = TestSite::new();
    let dir = site.open_dir("project");
    let text = format!("echo >{}/made", dir.display());
    let first = guest(script(&text), &[&dir]);
    site.stdout(&first);
    let same_job = with(script(&text), |spec| spec.uuid = first.spec.uuid);
    assert_ne!(site.run(&guest(same_job, &[])).exit, Exit::Code(0));

    site.stdout(&guest(script(&text), &[&dir]));
    fs::rename(&dir, site.root().join("private")).unwrap();
    site.stdout(&guest(script(&text), &[&site.open_dir("project")]));
    assert_eq!(names(&dir), ["made"]);
}

fn a_guests_limits_do_not_pass_to_a_local_job() {
    let mut site = TestSite::new();
    let look =
        || script("grep -E '^(NoNewPrivs|Seccomp)' /proc/self/status; readlink /proc/self/ns/mnt; nice");
    let free = site.stdout(&look());
    for _ in 0..4 {
        assert!(site.stdout(&guest(look(), &[])).starts_with("NoNewPrivs:\t1\nSeccomp:\t2\n"));
        assert_eq!(site.stdout(&look()), free);
    }
}

fn guests_that_start_together_get_only_their_own_pipes() {
    let mut site = TestSite::new();
    let job =
        |number| script(&format!("echo {number} >&2; echo {number} $(ls /proc/self/fd); exec sleep 999"));
    let runs: Vec<_> = (0..24).map(|number| site.start(&guest(job(number), &[]))).collect();
    for (number, run) in runs.into_iter().enumerate() {
        site.first_line(run);
        site.keeper().cancel(run);
        assert_eq!(site.outcome(run).output, inline(&format!("{number} 0 1 2 3\n"), &format!("{number}\n")));
    }
}

fn ordinary_programs_work_for_a_guest() {
    let mut site = TestSite::new();
    let python = |code: &str| guest(script(&format!("#!{PYTHON}\n{code}")), &[]);
    let threads =
        "import asyncio, subprocess\nasyncio.run(asyncio.to_thread(subprocess.run, ['echo', 'hello']))";
    assert_eq!(site.stdout(&python(threads)), "hello\n");
    if !is_comfortable() {
        return;
    }
    let pool =
        "import multiprocessing as m\nwith m.get_context('fork').Pool(2) as p: print(p.map(abs, [-1, -2]))";
    assert_eq!(site.stdout(&python(pool)), "[1, 2]\n");
    site.stdout(&guest(script("echo true >tool && chmod +x tool && ./tool && cp -p tool copy"), &[]));
    if Path::new("/usr/bin/gcc").exists() {
        site.stdout(&guest(script("echo 'int main(){}' >a.c && gcc a.c && ./a.out"), &[]));
    }
}

fn vetting_sees_what_the_guest_would() {
    let site = TestSite::new();
    let dir = site.open_dir("project");
    let tool = dir.join("tool");
    fs::write(&tool, "#!/bin/sh\n").unwrap();
    open_to_all(&tool);
    let check = |job: Launch| {
        preflight(&site.dirs, &job.spec, None, job.confinement.as_deref()).map_err(|cause| cause.to_string())
    };
    let within = |dir: &Path| {
        with(script(""), |spec| spec.place = WorkingDirectory::InPlace { dir: dir.into(), proof: None })
    };
    assert_eq!(check(guest(program("/bin/sh"), &[])), Ok(()));
    assert_eq!(
        check(guest(program(&tool), &[])),
        Err(format!("{} is not shared with guests", tool.display()))
    );
    assert_eq!(check(guest(program(&tool), &[&dir])), Ok(()));
    assert_eq!(check(guest(within(&dir), &[site.root()])), Ok(()));
    assert!(check(guest(within(&dir), &[])).is_err());
    assert!(check(guest(within(&site.state), &[site.root()])).is_err());
}

fn an_old_kernel_confines_guests_or_takes_none() {
    let has_landlock = std::env::var(crate::ABI).unwrap() != "0";
    assert_eq!(!matches!(probe_sandbox(), common::Sandbox::None(_)), has_landlock && is_root());
    if !matches!(probe_sandbox(), common::Sandbox::None(_)) {
        a_guest_has_its_own_directories_and_low_priority();
        a_guest_cannot_touch_the_owners_files();
        return a_guest_cannot_use_outside_sockets();
    }
    let (mut site, job) = (TestSite::new(), guest(script(""), &[]));
    assert!(preflight(&site.dirs, &job.spec, None, job.confinement.as_deref()).is_err());
    assert!(matches!(site.run(&job).exit, Exit::NotStarted(_)));
}
