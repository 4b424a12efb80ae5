//! Asks the system about hosts and accounts, in a way that a static binary can.
//!
//! A static glibc would load this machine's NSS modules, which were built for another glibc and may crash it.
//! The machine's own `getent` can load them.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

const GETENT: &str = "/usr/bin/getent";
/// The resolver itself waits five seconds for each name server.
const HOST_LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);

/// Resolves `HOST:PORT` to its addresses. It blocks.
pub fn socket_addresses(address: &str) -> io::Result<Vec<SocketAddr>> {
    // A system without `getent` has no modules either, and glibc reads /etc/hosts and asks DNS by itself.
    if cfg!(target_feature = "crt-static")
        && address.parse::<SocketAddr>().is_err()
        && Path::new(GETENT).exists()
    {
        return through_getent(address);
    }
    Ok(address.to_socket_addrs()?.collect())
}

fn through_getent(address: &str) -> io::Result<Vec<SocketAddr>> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) =
        parts.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, "invalid socket address"))?;
    let answer = getent("ahosts", host, HOST_LOOKUP_TIMEOUT)?
        .ok_or_else(|| io::Error::new(ErrorKind::NotFound, "no such host is known"))?;
    let line = |line: &str| Some(SocketAddr::new(line.split_whitespace().next()?.parse().ok()?, port));
    // Each address comes once for each kind of socket.
    Ok(answer.lines().filter(|line| line.contains(" STREAM")).filter_map(line).collect())
}

/// Looks up `key`, and returns `None` if the system has no such entry, or no `getent`. An error means that there was no
/// answer.
pub(crate) fn getent(database: &str, key: &str, timeout: Duration) -> io::Result<Option<String>> {
    let mut command = Command::new(GETENT);
    command.args([database, "--", key]).env_clear();
    let mut child = match command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            return Ok(None);
        }
        spawned => spawned?,
    };
    let output = child.stdout.take().map_or(Ok(Vec::new()), |pipe| read_within(pipe, timeout));
    if output.is_err() {
        let _ = child.kill();
    }
    let (status, output) = (child.wait()?, output?);
    Ok(status.success().then(|| String::from_utf8_lossy(&output).into_owned()))
}

fn read_within(mut pipe: ChildStdout, timeout: Duration) -> io::Result<Vec<u8>> {
    let (began, mut output, mut buffer) = (Instant::now(), Vec::new(), [0; 4096]);
    loop {
        let left = timeout.saturating_sub(began.elapsed()).try_into().ok();
        match poll(&mut [PollFd::new(&pipe, PollFlags::IN)], left.as_ref()) {
            Ok(0) => return Err(io::Error::new(ErrorKind::TimedOut, "getent does not answer")),
            Err(Errno::INTR) => continue,
            ready => ready?,
        };
        match pipe.read(&mut buffer)? {
            0 => return Ok(output),
            count => output.extend_from_slice(&buffer[..count]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn getent_gives_each_address_once() {
        assert_eq!(through_getent("127.0.0.1:7411").unwrap(), ["127.0.0.1:7411".parse().unwrap()]);
        assert_eq!(through_getent("localhost:port").unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
