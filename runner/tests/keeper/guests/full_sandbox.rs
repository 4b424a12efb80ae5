//! What only a full sandbox gives a guest, and keeps from it.

use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::{fs, io, thread};

use common::cause::LossCause;
use common::{Exit, Note, Requirements};
use gridlb_runner::{Confinement, Launch, NetworkPolicy, preflight};
use rustix::process::{Signal, kill_process};

use super::{assert_refused, confined, guest, is_full, open_to_all, python};
use crate::test_site::{TestSite, is_alive, pid, program, script, until, with};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    the_probe_finds_a_full_sandbox,
    a_guest_sees_only_its_own_processes,
    a_guest_cannot_disturb_its_init_or_the_kernels_settings,
    a_guest_has_a_tmp_of_its_own,
    a_link_into_a_guests_own_tmp_is_no_success,
    a_guest_cannot_reach_the_owners_loopback,
    an_opened_port_gets_all_that_a_guest_sent_before_its_end,
    an_opened_port_gets_a_message_from_a_guest_that_ends_at_once,
    two_guests_listen_on_one_port,
    a_port_is_free_again_for_the_next_task,
    a_guest_finds_its_account_and_its_host,
    a_guest_finds_its_account_where_run_is_shared,
    guests_that_run_together_have_different_ids,
    a_guests_shared_memory_counts_as_its_memory,
    a_guest_finds_nothing_of_the_one_before,
    one_submitters_tasks_reuse_a_sandbox_and_anothers_do_not,
    a_path_through_a_hidden_link_is_refused_beforehand,
    a_keeper_from_before_the_probe_starts_no_more_runs,
    a_guest_ends_with_its_keeper,
    a_guest_whose_init_is_killed_does_not_succeed,
];

/// The host's id of the process whose command line has this text.
fn host_pid(text: &str) -> Option<String> {
    let mut names =
        fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name().into_string().unwrap());
    let command = |pid: &str| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    names.find(|pid| command(pid).contains(text))
}

/// Starts a guest that leaves a `sleep` behind after `rest` of its script. Also returns the host's id of that.
fn start_sleeper(site: &TestSite, rest: &str) -> (common::RunId, String) {
    let seconds = format!("999.{}", uuid::Uuid::new_v4().as_u128() as u32);
    let run = site.start(&guest(script(&format!("sleep {seconds} & {rest}")), &[]));
    let command = format!("sleep\0{seconds}");
    until("the guest sleeps", || host_pid(&command).is_some());
    (run, host_pid(&command).unwrap())
}

fn the_probe_finds_a_full_sandbox() {
    assert!(is_full(), "{:?}", gridlb_runner::probe_sandbox());
}

fn a_guest_sees_only_its_own_processes() {
    let code = "import os\nprint([it for it in os.listdir('/proc') if it.isdigit()] == [str(os.getpid())])";
    assert_eq!(TestSite::new().stdout(&guest(python(code), &[])), "True\n");
}

fn a_guest_cannot_disturb_its_init_or_the_kernels_settings() {
    let mut site = TestSite::new();
    let attempts = format!(
        "syscall({ptrace}, {seize}, 1, 0, 0)
         open('/proc/1/mem')
         os.listdir('/proc/1/task')
         resource.prlimit(1, resource.RLIMIT_NOFILE, (1, 1))
         os.setpriority(os.PRIO_PROCESS, 1, 19)
         os.sched_setaffinity(1, [0])
         open('/proc/sys/kernel/ns_last_pid', 'w')
         open('/proc/sysrq-trigger', 'w')
         syscall({umount}, b'/proc/sys', 2)
         syscall({mount}, b'none', b'/tmp', b'tmpfs', 0, None)
         os.chroot('/tmp')
         socket.socket(socket.AF_VSOCK)
         os.mkdir('/new')
         os.mkdir('/dev/new')
         open('/etc/passwd', 'a')",
        ptrace = libc::SYS_ptrace,
        seize = libc::PTRACE_SEIZE,
        umount = libc::SYS_umount2,
        mount = libc::SYS_mount,
    );
    assert_refused(&mut site, &[], &attempts);
    let text = "kill -KILL 1; kill -STOP 1; grep -c '^Cap[IPEA].*0000000000000000' /proc/self/status";
    assert_eq!(site.stdout(&guest(script(text), &[])), "4\n");
}

fn a_guest_has_a_tmp_of_its_own() {
    let mut site = TestSite::new();
    let owners = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    open_to_all(owners.path());
    let text = format!(
        "set -e; test ! -e {0}; echo mine >{0}; cat {0}; echo >/var/tmp/too; ls -A $TMPDIR
         {python} -c 'import os, tempfile; os.rename(tempfile.mkstemp()[1], \"moved\")'",
        owners.path().display(),
        python = crate::test_site::PYTHON,
    );
    assert_eq!(site.stdout(&guest(script(&text), &[])), "mine\n");
    assert_eq!(fs::read(owners.path()).unwrap(), b"");
}

fn a_link_into_a_guests_own_tmp_is_no_success() {
    let outcome = TestSite::new().run(&guest(script("echo 42 >/tmp/answer; ln -s /tmp/answer answer"), &[]));
    assert_eq!(outcome.exit, Exit::Incomplete);
    assert_eq!(outcome.notes, [Note::LinkToTemporaryFile { link: "answer".into() }]);
}

fn a_guest_cannot_reach_the_owners_loopback() {
    let (notebook, datagrams) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let [tcp, udp] = [notebook.local_addr(), datagrams.local_addr()].map(|address| address.unwrap().port());
    let attempts = format!(
        "socket.create_connection(('127.0.0.1', {tcp}))
         socket.create_connection((socket.gethostname(), {tcp}))
         (s := socket.socket(type=SOCK_DGRAM), s.connect(('127.0.0.1', {udp})), s.send(b'x'), s.recv(1))"
    );
    assert_refused(&mut TestSite::new(), &[], &attempts);
}

fn an_opened_port_gets_all_that_a_guest_sent_before_its_end() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let received = thread::spawn(move || io::copy(&mut server.accept().unwrap().0, &mut io::sink()).unwrap());
    let code = format!(
        "import os, socket
open('/tmp/left', 'w')
socket.create_connection(('127.0.0.1', {port})).sendall(bytes(20_000_000))
os._exit(0)"
    );
    let network = NetworkPolicy { outbound: false, host_ports: vec![port] };
    TestSite::new().stdout(&confined(python(&code), Confinement { network, ..Confinement::default() }));
    assert_eq!(received.join().unwrap(), 20_000_000);
}

fn an_opened_port_gets_a_message_from_a_guest_that_ends_at_once() {
    let mut site = TestSite::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let port = server.local_addr().unwrap().port();
    // The file in `/tmp` makes each sandbox end with its task.
    let text = format!("#!/bin/bash\n: >/tmp/left; echo done >/dev/tcp/127.0.0.1/{port}");
    for _ in 0..10 {
        let network = NetworkPolicy { outbound: false, host_ports: vec![port] };
        site.stdout(&confined(script(&text), Confinement { network, ..Confinement::default() }));
        let mut accepted = None;
        until("the guest's connection arrives", || {
            accepted = server.accept().ok();
            accepted.is_some()
        });
        assert_eq!(io::read_to_string(accepted.unwrap().0).unwrap(), "done\n");
    }
}

fn a_port_is_free_again_for_the_next_task() {
    let mut site = TestSite::new();
    let code = "import socket
server = socket.socket()
server.bind(('', 6006))
server.listen()
client = socket.create_connection(('127.0.0.1', 6006))
server.accept()[0].close()";
    for _ in 0..3 {
        site.stdout(&guest(python(code), &[]));
    }
}

fn two_guests_listen_on_one_port() {
    let site = TestSite::new();
    let code = "import socket, time
server = socket.create_server(('', 6006))
socket.create_connection(('localhost', 6006)).sendall(b'heard')
print(server.accept()[0].recv(5).decode(), flush=True)
time.sleep(999)";
    for run in [(); 2].map(|()| site.start(&guest(python(code), &[]))) {
        assert_eq!(site.first_line(run), ["heard"]);
    }
}

fn a_guest_finds_its_account_and_its_host() {
    let code = "import os, pty, pwd, socket
entry = pwd.getpwuid(os.getuid())
socket.create_server((socket.gethostbyname(socket.gethostname()), 0))
print(entry.pw_name, entry.pw_dir == os.environ['HOME'], os.isatty(pty.openpty()[1]))";
    assert_eq!(TestSite::new().stdout(&guest(python(code), &[])), "ada True True\n");
}

fn a_guest_finds_its_account_where_run_is_shared() {
    assert_eq!(TestSite::new().stdout(&guest(script("id -un"), &["/run".as_ref()])), "ada\n");
}

fn guests_that_run_together_have_different_ids() {
    if !fs::exists("/proc/sys/kernel/ns_last_pid").unwrap() {
        return;
    }
    let site = TestSite::new();
    let runs = [(); 3].map(|()| site.start(&guest(script("echo $$; exec sleep 999"), &[])));
    let [first, second, third] = runs.map(|run| site.first_line(run));
    assert!(first != second || second != third);
}

fn a_guests_shared_memory_counts_as_its_memory() {
    let mut site = TestSite::new();
    let limited = |launch| {
        let mut requirements = Requirements::cores(1);
        requirements.resources.memory = 50 << 20;
        guest(with(launch, |spec| spec.requirements = requirements.into()), &[])
    };
    for rest in ["", "sleep 999"] {
        let job = limited(script(&format!("head -c 60M /dev/zero >/dev/shm/big; {rest}")));
        assert_eq!(site.run(&job).exit, Exit::OutOfMemory, "{rest}");
    }
    // Pages that are both in a file there and mapped count once. It stays for several samples.
    let code = "import mmap, time
file = open('/dev/shm/mapped', 'w+b')
file.truncate(30 << 20)
memory = mmap.mmap(file.fileno(), 0)
for at in range(0, 30 << 20, 4096):
    memory[at] = 1
time.sleep(0.5)";
    site.stdout(&limited(python(code)));
}

fn a_guest_finds_nothing_of_the_one_before() {
    let mut site = TestSite::new();
    let mut run = |code: &str| {
        site.stdout(&guest(python(&format!("import ctypes, os\nc = ctypes.CDLL(None)\n{code}")), &[]))
    };
    let look = "print(os.path.exists('/tmp/left'), os.listdir('/dev/shm'), os.stat('/dev/shm').st_mode)
print(c.shmget(7, 0, 0), c.semget(7, 0, 0), c.msgget(7, 0), c.mq_open(b'/left', os.O_RDONLY))";
    let new = run(look);
    for mess in [
        "open('/tmp/left', 'w')",
        "open('/dev/shm/left', 'w')",
        "c.chmod(b'/dev/shm', 0o700)",
        "assert c.shmget(7, 1, 0o1600) >= 0",
        "assert c.semget(7, 1, 0o1600) >= 0",
        "assert c.msgget(7, 0o1600) >= 0",
        "c.mq_open(b'/left', os.O_CREAT, 0o600, None)",
    ] {
        run(mess);
        assert_eq!(run(look), new, "{mess}");
    }
}

fn one_submitters_tasks_reuse_a_sandbox_and_anothers_do_not() {
    let mut site = TestSite::new();
    // A sandbox's processes are numbered in order, and its account has its submitter's name.
    let job = || guest(script("echo $$; echo >result"), &[]);
    let mut next_pid = || site.stdout(&job()).trim().parse::<i64>().unwrap();
    until("two tasks share a sandbox", || next_pid() + 1 == next_pid());
    let others = with(guest(script("id -un"), &[]), |spec| spec.user.name = "bob".into());
    assert_eq!(site.stdout(&others), "bob\n");
}

fn a_path_through_a_hidden_link_is_refused_beforehand() {
    let site = TestSite::new();
    let link = site.open_dir("venv").join("python");
    symlink("/bin/sh", &link).unwrap();
    let check = |job: Launch| preflight(&site.dirs, &job.spec, None, job.confinement.as_deref());
    assert!(check(guest(program(&link), &[])).is_err());
    assert_eq!(check(guest(program(&link), &[link.parent().unwrap()])), Ok(()));
}

fn a_keeper_from_before_the_probe_starts_no_more_runs() {
    let mut site = TestSite::new();
    let (old, running) = (site.keeper_pid(), site.start(&script("echo up; exec sleep 999")));
    site.first_line(running);
    site.disconnect();
    assert!(is_full());
    assert_eq!(site.connect().running.len(), 1);
    assert_ne!(site.keeper_pid(), old);
}

fn a_guest_ends_with_its_keeper() {
    let mut site = TestSite::new();
    let keeper = site.keeper_pid();
    let (run, sleeper) = start_sleeper(&site, "wait");
    site.signal_keeper(keeper, Signal::KILL);
    until("the guest ends", || !is_alive(&sleeper));
    let ended = site.connect().ended;
    let (_, outcome) = ended.iter().find(|(ended, _)| *ended == run).unwrap();
    assert_eq!(outcome.exit, Exit::lost(LossCause::KeeperDied));
}

fn a_guest_whose_init_is_killed_does_not_succeed() {
    let mut site = TestSite::new();
    let (run, sleeper) = start_sleeper(&site, "wait");
    let parent_of = |pid: &str| {
        let listed =
            Command::new("awk").args(["/^PPid/ { printf $2 }", &format!("/proc/{pid}/status")]).output();
        String::from_utf8(listed.unwrap().stdout).unwrap()
    };
    kill_process(pid(&parent_of(&parent_of(&sleeper))), Signal::KILL).unwrap();
    assert_eq!(site.outcome(run).exit, Exit::Signal(libc::SIGKILL));
    assert!(!is_alive(&sleeper));
    site.stdout(&guest(script("true"), &[]));
}
