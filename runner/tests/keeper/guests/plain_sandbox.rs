//! What a plain sandbox's supervisor lets a guest do, and what it refuses.

use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::process::{self, Command};
use std::{env, fs};

use common::cause::NoSandbox;
use common::{Exit, Sandbox};
use gridlb_runner::{Confinement, Launch, NetworkPolicy, probe_sandbox};
use libc::{BPF_JEQ, BPF_JSET};
use rustix::process::{Signal, getpriority_process};

use super::{assert_refused, confined, guest, open_to_all, python, trying};
use crate::old_linux::{ALLOW, NUMBER, SECOND_ARGUMENT, fail, load, load_filter, unless};
use crate::test_site::{TestSite, is_alive, pid, script, until};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![
    a_guest_signals_its_own_processes_in_every_way,
    a_guest_signals_no_other_process_in_any_way,
    a_guest_changes_no_file_that_it_may_only_read,
    a_guest_spies_on_no_file_that_it_may_not_read,
    a_guest_reaches_the_host_only_on_opened_ports,
    a_guest_listens_only_for_itself_and_takes_no_port,
    a_port_that_a_guest_has_closed_is_no_longer_its_own,
    a_guest_has_unix_sockets_of_its_own,
    no_outside_socket_passes_for_a_guests_own,
    a_waiting_connect_holds_up_no_other_call,
    a_guests_shared_memory_is_its_own_and_goes_with_it,
];

/// These do not depend on Landlock's version.
pub const ONCE: Tests = tests![
    bad_arguments_get_errors,
    a_supervisor_works_at_a_guests_priority,
    a_guests_calls_fail_once_its_keeper_has_died,
    a_process_with_an_earlier_tasks_mark_gets_nothing,
    a_machine_whose_calls_are_supervised_already_has_no_sandbox,
    a_container_that_hides_a_guests_sockets_still_lets_it_connect,
    a_kernel_that_interrupts_waiting_calls_sends_each_signal_once,
];

/// These make a namespace, as root.
pub const IN_NAMESPACE: Tests = tests![a_signal_to_every_process_stays_within_the_task];

const PRELUDE: &str =
    "import ctypes, errno, fcntl, os, resource, signal, socket, subprocess, sys, threading, time
from socket import AF_UNIX
libc = ctypes.CDLL(None, use_errno=True)
def error(work, *args):
    try:
        if work(*args) == -1:
            return errno.errorcode[ctypes.get_errno()]
    except OSError as failure:
        return errno.errorcode[failure.errno]
def unix(call, address):
    made = socket.socket(AF_UNIX)
    getattr(made, call)(address)
    return made
";

fn code(text: &str) -> Launch {
    python(&format!("{PRELUDE}{text}"))
}

pub fn with_network(launch: Launch, outbound: bool, host_ports: &[u16]) -> Launch {
    let network = NetworkPolicy { outbound, host_ports: host_ports.into() };
    confined(launch, Confinement { network, ..Confinement::default() })
}

fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn a_guest_signals_its_own_processes_in_every_way() {
    let text = format!(
        "for end in [lambda pid: os.kill(pid, 15), lambda pid: os.killpg(pid, 15), lambda pid: libc.sigqueue(pid, 15, 0),
            lambda pid: libc.tgkill(pid, pid, 15), lambda pid: libc.syscall({tkill}, pid, 15),
            lambda pid: signal.pidfd_send_signal(os.pidfd_open(pid), 15)]:
    child = subprocess.Popen(['sleep', '999'], start_new_session=True)
    os.sched_setaffinity(child.pid, os.sched_getaffinity(0))
    end(child.pid)
    assert child.wait() == -15
assert error(os.kill, child.pid, 0) == 'ESRCH'
signal.pthread_sigmask(signal.SIG_BLOCK, [10])
for send in [lambda: os.kill(0, 10), lambda: os.killpg(os.getpgrp(), 10), lambda: signal.raise_signal(10),
             lambda: subprocess.run(['sh', '-c', 'kill -10 $PPID'])]:
    send()
    assert signal.sigwaitinfo([10]).si_pid != os.getppid()
waiter = threading.Thread(target=signal.sigwait, args=[[10]])
waiter.start()
signal.pthread_kill(waiter.ident, 10)
waiter.join()
fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, os.getpid())
print(subprocess.run(['timeout', '0.01', 'sleep', '999']).returncode)",
        tkill = libc::SYS_tkill
    );
    assert_eq!(TestSite::new().stdout(&guest(code(&text), &[])), "124\n");
}

fn a_guest_signals_no_other_process_in_any_way() {
    let mut site = TestSite::new();
    // Nothing but a handler notices this signal, in case one does get out.
    let urgent = libc::SIGURG;
    let victim = format!(
        "signal.pthread_sigmask(signal.SIG_BLOCK, [{urgent}, 15])
print(os.getpid(), flush=True)
signal.sigwait([15])
print(len(signal.sigpending()))"
    );
    for victim in [code(&victim), guest(code(&victim), &[])] {
        let run = site.start(&victim);
        let pid = site.first_line(run).remove(0);
        let info = "b'\\0' * 8 + b'\\xff' * 120";
        let attempts = format!(
            "os.kill({pid}, {urgent})
             os.killpg({pid}, {urgent})
             syscall({}, ctypes.c_long(1 << 32 | {pid}), {urgent})
             syscall({}, {pid}, {urgent})
             syscall({}, {pid}, {pid}, {urgent})
             syscall({}, os.getpid(), {pid}, {urgent})
             syscall({}, {pid}, {urgent}, {info})
             syscall({}, {pid}, {pid}, {urgent}, {info})
             syscall({}, os.pidfd_open({pid}), {urgent}, None, 0)
             os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
            libc::SYS_kill,
            libc::SYS_tkill,
            libc::SYS_tgkill,
            libc::SYS_tgkill,
            libc::SYS_rt_sigqueueinfo,
            libc::SYS_rt_tgsigqueueinfo,
            libc::SYS_pidfd_send_signal,
        );
        assert_refused(&mut site, &[], &attempts);
        // Where Landlock guards these, they succeed, and no signal arrives.
        let by_descriptor = format!(
            "import struct
for own in [lambda end: fcntl.fcntl(end, fcntl.F_SETOWN, {pid}), lambda end: fcntl.fcntl(end, fcntl.F_SETOWN, -{pid}),
            lambda end: fcntl.fcntl(end, 15, struct.pack('ii', 1, {pid})),
            lambda end: fcntl.ioctl(end, 0x8901, struct.pack('i', {pid})),
            lambda end: fcntl.ioctl(end, 0x8902, struct.pack('i', {pid}))]:
    end, other = socket.socketpair()
    fcntl.fcntl(end, fcntl.F_SETSIG, {urgent})
    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    error(own, end)
    other.send(b'x')"
        );
        site.stdout(&guest(code(&by_descriptor), &[]));
        site.keeper().cancel(run);
        site.outcome(run);
        assert_eq!(site.printed(run, common::Channel::Stdout), format!("{pid}\n0\n"));
    }
}

fn a_signal_to_every_process_stays_within_the_task() {
    // If the rule failed, the signal would reach only this test's processes.
    if process::id() != 1 {
        let mut again = Command::new("unshare");
        again.args(["--pid", "--kill-child", "--mount-proc"]).arg(env::current_exe().unwrap());
        assert!(again.status().unwrap().success());
        return;
    }
    let mut site = TestSite::new();
    let other = site.start(&guest(script("echo up; exec sleep 999"), &[]));
    site.first_line(other);
    let text = "child = subprocess.Popen(['sleep', '999'], start_new_session=True)
os.kill(-1, 9)
print(child.wait())";
    assert_eq!(site.stdout(&guest(code(text), &[])), "-9\n");
    site.keeper().cancel(other);
    assert_eq!(site.outcome(other).exit, Exit::Cancelled);
}

fn a_guest_changes_no_file_that_it_may_only_read() {
    let mut site = TestSite::new();
    let (shared, private) = (site.open_dir("shared"), site.open_dir("private"));
    // A guest makes the file, so that its mode stops no later guest.
    let diary = private.join("diary");
    site.stdout(&guest(script(&format!("echo private >{}", diary.display())), &[&private]));
    symlink(&diary, shared.join("link")).unwrap();
    let state = || fs::metadata(&diary).map(|it| (it.len(), it.mode(), it.ctime(), it.ctime_nsec())).unwrap();
    let before = state();
    // Its own entry in `/proc` is a file of its account's that it may read.
    let attempts = format!(
        "os.chmod({shared:?} + '/link', 0o777)
         os.utime({shared:?} + '/link')
         os.chown({shared:?} + '/../private/diary', -1, os.getgid())
         os.chmod('diary', 0o777, dir_fd=os.open({private:?}, os.O_PATH))
         os.chmod('/proc/self/fd/%d' % os.open({diary:?}, os.O_PATH), 0o777)
         os.open({diary:?}, 3)
         os.open({diary:?}, 3 | os.O_TRUNC)
         os.setxattr({diary:?}, 'user.note', b'x')
         os.utime(os.open('/proc/self/comm', os.O_RDONLY))
         os.fchown(os.open('/proc/self/comm', os.O_RDONLY), -1, -1)
         os.open('/proc/self/comm', os.O_RDONLY | os.O_TRUNC)
         os.utime('/dev/null')
         os.chmod('../..', 0o777)
         os.chmod(open('tool', 'w').name, 0o4755)
         os.chown('tool', 0, 0)
         __import__('fcntl').fcntl(os.open('tool', os.O_RDONLY), 1040, bytes(8))
         syscall({setns}, -1, 0)",
        setns = libc::SYS_setns
    );
    assert_refused(&mut site, &[&shared], &attempts);
    assert_eq!(state(), before);

    let text = format!(
        "cd {}; set -e; touch -d @7 made; chmod 604 made; ln -s made new; touch -hd @9 new",
        shared.display()
    );
    site.stdout(&guest(script(&text), &[&shared]));
    let [made, link] = ["made", "new"].map(|name| fs::symlink_metadata(shared.join(name)).unwrap());
    assert_eq!((made.mode() & 0o7777, made.mtime(), link.mtime()), (0o604, 7, 9));
}

fn a_guest_spies_on_no_file_that_it_may_not_read() {
    let mut site = TestSite::new();
    let (shared, private) = (site.open_dir("shared"), site.open_dir("private"));
    let text = format!(
        "CREATE, DONT_FOLLOW, REPORT_NAMES = 0x100, 0x2000000, 0xc00
events = libc.inotify_init()
os.symlink({private:?}, 'link')
for path in [b{private:?}, b'link', b'/proc/self/fd/%d' % os.open('link', os.O_PATH)]:
    assert error(libc.inotify_add_watch, events, path, CREATE) == 'EACCES'
assert error(libc.fanotify_init, REPORT_NAMES, 0) == 'ENOSYS'
assert error(os.listxattr, 'link') == error(os.getxattr, 'link', 'user.note') == errno.errorcode[errno.ENOTSUP]
print([libc.inotify_add_watch(events, path, CREATE | DONT_FOLLOW) for path in [b'.', b'link', b{shared:?}, b'/etc']])
os.mkdir('made')
assert b'made' in os.read(events, 4096)"
    );
    assert_eq!(site.stdout(&guest(code(&text), &[&shared])), "[1, 2, 3, 4]\n");
}

fn a_guest_reaches_the_host_only_on_opened_ports() {
    let mut site = TestSite::new();
    let ((notebook, port), (_licences, opened)) = (listener(), listener());
    let datagrams = UdpSocket::bind("127.0.0.1:0").unwrap();
    let udp = datagrams.local_addr().unwrap().port();
    let attempts = format!(
        "socket.create_connection(('127.0.0.1', {port}))
         socket.create_connection(('0.0.0.0', {port}))
         socket.create_connection(('::ffff:127.0.0.1', {port}))
         socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {port}))
         socket.socket().sendmsg([b'x'], [], socket.MSG_FASTOPEN, ('127.0.0.1', {port}))
         socket.socket(proto=socket.IPPROTO_MPTCP)
         socket.socket(proto=socket.IPPROTO_SCTP)
         socket.socket(type=socket.SOCK_SEQPACKET)
         socket.socket(type=SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {udp}))
         socket.socket(type=SOCK_DGRAM).connect(('127.0.0.1', {udp}))
         socket.socket(type=SOCK_DGRAM, proto=socket.IPPROTO_ICMP)
         socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_TCP)
         socket.socket(socket.AF_VSOCK)
         socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
         socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_USERSOCK)
         socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'lo')
         socket.socket().setsockopt(socket.IPPROTO_TCP, 30, 1)
         syscall({}, 1, 8, None)",
        libc::SYS_seccomp
    );
    let allowed = format!(
        "socket.create_connection(('localhost', {opened}))
socket.create_connection(('127.0.0.1', {opened}), timeout=60)
print(error(socket.socket(type=socket.SOCK_DGRAM).sendmsg, [b'x'], [], 0, ('127.0.0.1', {udp})))"
    );
    for outbound in [true, false] {
        assert_eq!(site.stdout(&with_network(trying(&attempts), outbound, &[opened])), "");
        assert_eq!(site.stdout(&with_network(code(&allowed), outbound, &[opened])), "EPIPE\n");
    }
    notebook.set_nonblocking(true).unwrap();
    datagrams.set_nonblocking(true).unwrap();
    assert!(notebook.accept().is_err() && datagrams.recv(&mut [0]).is_err());
}

fn a_guest_listens_only_for_itself_and_takes_no_port() {
    let mut site = TestSite::new();
    let (_owners, port) = listener();
    let text = format!(
        "server, unbound = socket.create_server(('', {port})), socket.socket()
unbound.listen()
for listener, port in [(server, {port}), (server, server.getsockname()[1]), (unbound, unbound.getsockname()[1])]:
    socket.create_connection(('localhost', port)).sendall(b'heard')
    assert listener.accept()[0].recv(5) == b'heard' and listener.getsockname()[0] == '127.0.0.1'
assert error(socket.create_server, ('', {port})) == 'EADDRINUSE'
print(server.getsockname()[1], flush=True)
time.sleep(999)"
    );
    for run in [(); 2].map(|()| site.start(&guest(code(&text), &[]))) {
        let real_port = site.first_line(run).remove(0);
        assert_refused(&mut site, &[], &format!("socket.create_connection(('127.0.0.1', {real_port}))"));
    }
}

fn a_port_that_a_guest_has_closed_is_no_longer_its_own() {
    let mut site = TestSite::new();
    let dir = site.open_dir("shared");
    let text = format!(
        "with socket.create_server(('', 0)) as server:
    port = server.getsockname()[1]
print(port, flush=True)
while not os.listdir({dir:?}):
    time.sleep(0.002)
assert error(socket.create_connection, ('127.0.0.1', port)) == 'ECONNREFUSED'"
    );
    let run = site.start(&guest(code(&text), &[&dir]));
    let (address, mut owners) = (format!("127.0.0.1:{}", site.first_line(run)[0]), None);
    until("the port is free", || {
        owners = TcpListener::bind(&address).ok();
        owners.is_some()
    });
    fs::write(dir.join("taken"), "").unwrap();
    assert_eq!(site.outcome(run).exit, Exit::Code(0));
}

fn a_guest_has_unix_sockets_of_its_own() {
    let site = TestSite::new();
    let text = "for address in ['relative', os.environ['TMPDIR'] + '/socket', '\\0abstract', '']:
    server = unix('bind', address)
    server.listen()
    for name in [address or server.getsockname(), server.getsockname()]:
        unix('connect', name).sendall(b'heard')
        assert server.accept()[0].recv(5) == b'heard'
server = unix('bind', '\\0abstract')
print('bound', flush=True)
time.sleep(999)";
    for run in [(); 2].map(|()| site.start(&guest(code(text), &[]))) {
        assert_eq!(site.first_line(run), ["bound"]);
    }
}

fn no_outside_socket_passes_for_a_guests_own() {
    let mut site = TestSite::new();
    let [shared, folder, private] = ["shared", "shared/folder", "private"].map(|name| site.open_dir(name));
    let (control, log) = (folder.join("control"), folder.join("log"));
    let _owners = (UnixListener::bind(&control).unwrap(), UnixDatagram::bind(&log).unwrap());
    open_to_all(&control);
    open_to_all(&log);
    let other = "server = unix('bind', '\\0name')
server.listen()
print(server.getsockname().hex(), flush=True)
time.sleep(999)";
    let name = site.first_line(site.start(&guest(code(other), &[]))).remove(0);
    let attempts = format!(
        "socket.socket(AF_UNIX).connect({control:?})
         (os.symlink({control:?}, 'link'), socket.socket(AF_UNIX).connect('link'))
         socket.socket(AF_UNIX).connect('/proc/self/fd/%d' % os.open({control:?}, os.O_PATH))
         os.link({control:?}, 'linked')
         os.rename({control:?}, 'moved')
         os.rename({folder:?}, 'moved')
         socket.socket(AF_UNIX).connect(bytes.fromhex('{name}'))
         socket.socket(AF_UNIX).bind({private:?} + '/new')
         (os.symlink({private:?}, 'way'), socket.socket(AF_UNIX).bind('way/new'))
         socket.socket(AF_UNIX, SOCK_DGRAM).sendmsg([b'x'], [], 0, {log:?})"
    );
    assert_refused(&mut site, &[&shared], &attempts);
}

fn a_waiting_connect_holds_up_no_other_call() {
    let text = "server = unix('bind', 'socket')
server.listen(0)
first = unix('connect', 'socket')
waiter = threading.Thread(target=unix, args=['connect', 'socket'])
waiter.start()
hasty = socket.socket(AF_UNIX)
hasty.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, (0).to_bytes(8, 'little') + (20000).to_bytes(8, 'little'))
print(error(hasty.connect, 'socket'), waiter.is_alive(), error(os.chmod, 'socket', 0o700))
server.accept()
waiter.join()";
    assert_eq!(TestSite::new().stdout(&guest(code(text), &[])), "EAGAIN True None\n");
}

fn a_guests_shared_memory_is_its_own_and_goes_with_it() {
    let mut site = TestSite::new();
    let owners = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    open_to_all(owners.path());
    let (path, name) = (owners.path(), owners.path().file_name().unwrap());
    let text = format!(
        "libc.sem_open.restype = ctypes.c_long
assert error(libc.shm_open, b{name:?}, os.O_RDWR, 0) == error(libc.shm_unlink, b{name:?}) == 'ENOENT'
assert error(open, {path:?}) == error(os.open, '/dev/shm/../..' + {path:?}, os.O_NOFOLLOW) == 'EACCES'
assert not libc.sem_open(b{name:?}, 0)
os.write(libc.shm_open(b{name:?}, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), b'mine')
assert libc.sem_open(b{name:?}, os.O_CREAT, 0o600, 1) == libc.sem_open(b{name:?}, 0) != 0
print(os.read(libc.shm_open(b{name:?}, os.O_RDONLY, 0), 4).decode())"
    );
    for _ in 0..2 {
        assert_eq!(site.stdout(&guest(code(&text), &[])), "mine\n");
    }
    assert_eq!(fs::read(path).unwrap(), b"");
    assert!(!path.with_file_name(format!("sem.{}", name.display())).exists());
}

fn bad_arguments_get_errors() {
    let calls = [
        libc::SYS_bind,
        libc::SYS_connect,
        libc::SYS_listen,
        libc::SYS_fchmodat,
        libc::SYS_fchownat,
        libc::SYS_utimensat,
        libc::SYS_inotify_add_watch,
        libc::SYS_sched_setaffinity,
        libc::SYS_pidfd_send_signal,
    ];
    // The only names and addresses among these arguments are the guest's own.
    let text = format!(
        "import itertools
local, tcp = socket.socket(AF_UNIX), socket.socket()
numbers = [ctypes.c_long(it) for it in [0, -1, 2, -1 << 31, 1 << 62]]
texts = [b'', b'.', b'\\1\\0', b'\\xff' * 5000]
for call, first, second, third in itertools.product({calls:?}, [-100, -1 << 31, local.fileno(), tcp.fileno()],
                                                    numbers + texts, numbers + [110, 128, texts[-1]]):
    if second != b'.' or call != {}:
        libc.syscall(call, first, second, third, 0, 0)
print(error(os.kill, -1 << 31, 0), error(os.kill, os.getpid(), 99), error(os.chmod, '.', 0o700))",
        libc::SYS_fchmodat
    );
    assert_eq!(TestSite::new().stdout(&guest(code(&text), &[])), "ESRCH EINVAL None\n");
}

fn a_supervisor_works_at_a_guests_priority() {
    let mut site = TestSite::new();
    let keeper = site.keeper_pid();
    site.first_line(site.start(&guest(script("chmod 700 .; echo up; exec sleep 999"), &[])));
    let is_supervisor = |thread: &fs::DirEntry| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "gridlb-sandbox\n")
    };
    let threads = fs::read_dir(format!("/proc/{keeper}/task")).unwrap().flatten().filter(is_supervisor);
    let mut ids = threads.map(|thread| pid(thread.file_name().to_str().unwrap()));
    assert!(ids.any(|id| getpriority_process(Some(id)) == Ok(19)));
    assert_eq!(getpriority_process(Some(keeper)), getpriority_process(None));
}

fn a_guests_calls_fail_once_its_keeper_has_died() {
    let mut site = TestSite::new();
    let (keeper, dir) = (site.keeper_pid(), site.open_dir("shared"));
    let text = format!(
        "print(os.getpid(), flush=True)
while not (found := error(os.chmod, '.', 0o700)):
    time.sleep(0.002)
open({dir:?} + '/found', 'w').write(error(os.chmod, '.', 0o700))"
    );
    let pid = site.first_line(site.start(&guest(code(&text), &[&dir]))).remove(0);
    site.signal_keeper(keeper, Signal::KILL);
    until("the guest ends", || !is_alive(&pid));
    assert_eq!(fs::read_to_string(dir.join("found")).unwrap(), "ENOSYS");
}

fn a_process_with_an_earlier_tasks_mark_gets_nothing() {
    let text = "LOCKS = 10
mark = resource.getrlimit(LOCKS)[1]
if os.fork() == 0:
    resource.setrlimit(LOCKS, (mark - 1, mark - 1))
    print(error(os.kill, os.getppid(), 0), error(os.chmod, '.', 0o700), error(unix, 'bind', 'socket'))
    print(error(libc.setrlimit, LOCKS, (ctypes.c_long * 2)(mark, mark)))
else:
    os.wait()";
    assert_eq!(TestSite::new().stdout(&guest(code(text), &[])), "EPERM EPERM EPERM\nEPERM\n");
}

fn a_machine_whose_calls_are_supervised_already_has_no_sandbox() {
    load_filter(&[ALLOW], libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    let Sandbox::None(why @ NoSandbox::PlainFailed { .. }) = probe_sandbox() else { panic!("a sandbox") };
    assert!(why.to_string().contains("already supervises"), "{why}");
}

fn a_container_that_hides_a_guests_sockets_still_lets_it_connect() {
    // Docker does both of these by default.
    load_filter(
        &[load(NUMBER), unless(BPF_JEQ, libc::SYS_pidfd_getfd as u32, 1), fail(libc::EPERM), ALLOW],
        0,
    );
    let _ = rustix::thread::remove_capability_from_bounding_set(rustix::thread::CapabilitySet::SYS_PTRACE);
    let ((_notebook, port), (_licences, opened)) = (listener(), listener());
    let text = format!(
        "import multiprocessing
for timeout in [None, 60]:
    socket.create_connection(('localhost', {opened}), timeout).sendall(b'x')
with multiprocessing.Pool(1) as pool:
    pool.apply(os.chmod, ['.', 0o700])
assert error(libc.inotify_init) == 'ENOSYS'
print(error(socket.create_connection, ('127.0.0.1', {port})), error(socket.socket().listen), error(unix, 'bind', 'a'))"
    );
    assert_eq!(
        TestSite::new().stdout(&with_network(code(&text), true, &[opened])),
        "ECONNREFUSED EACCES EACCES\n"
    );
}

fn a_kernel_that_interrupts_waiting_calls_sends_each_signal_once() {
    let unknown_flag = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV as u32;
    let (is_seccomp, has_flag) =
        (unless(BPF_JEQ, libc::SYS_seccomp as u32, 3), unless(BPF_JSET, unknown_flag, 1));
    load_filter(&[load(NUMBER), is_seccomp, load(SECOND_ARGUMENT), has_flag, fail(libc::EINVAL), ALLOW], 0);
    let job = script("trap 'echo once; exit' TERM; kill -TERM -$$; while :; do :; done");
    assert_eq!(TestSite::new().stdout(&guest(job, &[])), "once\n");
}
