//! Asking the system about hosts and accounts, in a way that a static binary can.
//!
//! A static glibc would load this machine's NSS modules, which were built for another glibc and may crash it.
//! The machine's own `getent` can load them.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::process::{Command, Stdio};

const GETENT: &str = "/usr/bin/getent";

/// What `HOST:PORT` stands for. It blocks.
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
    let answer =
        getent("ahosts", host).ok_or_else(|| io::Error::new(ErrorKind::NotFound, "no such host is known"))?;
    let line = |line: &str| Some(SocketAddr::new(line.split_whitespace().next()?.parse().ok()?, port));
    // Each address comes once for each kind of socket.
    Ok(answer.lines().filter(|line| line.contains(" STREAM")).filter_map(line).collect())
}

pub(crate) fn getent(database: &str, key: &str) -> Option<String> {
    let mut command = Command::new(GETENT);
    let output = command.args([database, "--", key]).env_clear().stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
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
