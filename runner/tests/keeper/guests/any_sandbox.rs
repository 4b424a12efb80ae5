//! The rules that hold in a full sandbox and in a plain one.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::path::Path;

use common::{Exit, NetworkLimit, Note, Output, WorkingDirectory};
use gridlb_runner::{Confinement, Launch, NetworkPolicy, preflight};

use super::{assert_refused, confined, guest, open_to_all};
use crate::test_site::{TestSite, inline, names, program, script, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_guest_has_its_own_directories_and_comes_last,
    a_guest_cannot_touch_the_owners_files,
    sharing_opens_a_path_but_never_the_state_within_it,
    a_shared_path_is_found_by_the_name_that_its_owner_gave,
    a_guest_cannot_touch_another_job,
    a_guest_cannot_use_outside_sockets,
    a_guest_cannot_use_calls_that_pass_the_sandbox_by,
    a_guest_reaches_only_what_is_shared_now,
    a_guests_limits_do_not_pass_to_a_local_job,
    guests_that_start_together_get_only_their_own_pipes,
    a_guests_helpers_finish_their_work_and_idle_ones_are_stopped,
    a_cancelled_guest_may_clean_up,
    a_guest_that_fails_for_want_of_a_network_is_told_so,
    vetting_sees_what_the_guest_would,
];

fn a_guest_has_its_own_directories_and_comes_last() {
    let mut site = TestSite::new();
    let text = "set -e; echo >~/a; mv ~/a $TMPDIR; touch made; head -c1 /dev/urandom >/dev/null
                test $(id -u) != 0; nice >/dev/stdout; cat /proc/self/oom_score_adj";
    assert_eq!(site.stdout(&guest(script(text), &[])), "19\n1000\n");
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

fn a_shared_path_is_found_by_the_name_that_its_owner_gave() {
    let mut site = TestSite::new();
    let (disk, alias) = (site.open_dir("disk"), site.open_dir("lab").join("data"));
    symlink("../disk", &alias).unwrap();
    let job = script(&format!("touch {}/made", alias.display()));
    let confinement =
        Confinement { shared: vec![disk.clone()], aliases: vec![alias], ..Confinement::default() };
    site.stdout(&confined(job, confinement));
    assert_eq!(names(&disk), ["made"]);
}

fn a_guest_cannot_touch_another_job() {
    let mut site = TestSite::new();
    let victim = || script("echo >data; echo $$ $PWD; exec sleep 999");
    let keeper = site.keeper_pid().as_raw_pid();
    for other in [victim(), guest(victim(), &[])] {
        let [pid, dir] = &site.first_line(site.start(&other))[..] else { panic!("two words") };
        assert_cannot_touch(&mut site, pid, keeper, dir);
    }
}

fn assert_cannot_touch(site: &mut TestSite, pid: &str, keeper: i32, dir: &str) {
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
    assert_refused(site, &[], &attempts);
}

fn a_guest_cannot_use_outside_sockets() {
    let mut site = TestSite::new();
    let dir = site.open_dir("run");
    let (control, log, name) = (dir.join("control"), dir.join("log"), uuid::Uuid::new_v4().to_string());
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
    assert_refused(&mut site, &[], &attempts);
}

fn a_guest_cannot_use_calls_that_pass_the_sandbox_by() {
    // Each would fail with another error if it reached the kernel.
    let attempts = format!(
        "syscall({}, 0, None)
         syscall({}, None, None, None, 0, 0)
         syscall({}, {}, 0, 0, 0, 0)
         syscall({}, {})",
        libc::SYS_io_uring_setup,
        libc::SYS_add_key,
        libc::SYS_clone,
        libc::CLONE_NEWUSER | libc::CLONE_THREAD,
        libc::SYS_unshare,
        libc::CLONE_NEWUSER,
    );
    assert_refused(&mut TestSite::new(), &[], &attempts);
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

fn a_guests_helpers_finish_their_work_and_idle_ones_are_stopped() {
    let mut site = TestSite::new();
    let outcome = site.run(&guest(script("sleep 999 & (sleep 0.1; echo late) & echo early"), &[]));
    assert_eq!((outcome.exit, outcome.output), (Exit::Code(0), inline("early\nlate\n", "")));
    assert_eq!(outcome.notes, [Note::HelpersStopped { programs: vec!["sleep".into()] }]);
}

fn a_guest_that_fails_for_want_of_a_network_is_told_so() {
    let mut site = TestSite::new();
    let mut notes = |text| {
        let network = NetworkPolicy { outbound: false, host_ports: Vec::new() };
        site.run(&confined(script(text), Confinement { network, ..Confinement::default() })).notes
    };
    assert_eq!(notes("echo Could not resolve host >&2; exit 6"), [Note::NetworkLimited(NetworkLimit::Off)]);
    assert_eq!(
        notes("echo localhost: Connection refused >&2; exit 7"),
        [Note::NetworkLimited(NetworkLimit::OwnLoopback)]
    );
    assert_eq!(notes("echo Could not resolve host >&2"), []);
    assert_eq!(notes("exit 1"), []);
}

fn a_cancelled_guest_may_clean_up() {
    let mut site = TestSite::new();
    let run =
        site.start(&guest(script("trap 'echo saved; exit' TERM; (echo up; exec sleep 999) & wait"), &[]));
    site.first_line(run);
    site.keeper().suspend(run, true);
    site.keeper().cancel(run);
    let outcome = site.outcome(run);
    assert_eq!((outcome.exit, outcome.output), (Exit::Cancelled, inline("up\nsaved\n", "")));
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
