//! Unusual circumstances for a site: another account, a wrapper around its agent, a config file, bare HTTP.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::chown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{BINARY, Grid, Ran, Site, TIMEOUT, is_root};

/// An account with no name and no rights.
pub const UNPRIVILEGED: u32 = 54_321;

/// Each kind of account that these tests can give an agent, as [`Site::uid`] takes it.
pub fn owners() -> Vec<Option<u32>> {
    if is_root() { vec![None, Some(UNPRIVILEGED)] } else { vec![None] }
}

/// Makes an executable file. Another process writes it: one forked while we had it open would keep it busy.
pub fn install(path: &Path, text: &str) {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"printf %s "$1" > "$0" && chmod 755 "$0""#]).arg(path).arg(text);
    assert!(shell.status().unwrap().success());
}

/// Puts the program at `path`, since other accounts may have no way into the build directory.
pub fn install_binary(path: &Path) {
    if fs::hard_link(BINARY, path).is_err() {
        assert!(Command::new("cp").arg(BINARY).arg(path).status().unwrap().success());
    }
}

impl Grid {
    /// [`Grid::prepare`] for one of the [`owners`], with a program that any account can run.
    pub fn prepare_as(&self, uid: Option<u32>, options: &[&str]) -> Site {
        let mut site = self.prepare(options);
        site.binary = site.home().join("gridlb");
        install_binary(&site.binary);
        site.uid = uid;
        for dir in [site.home(), site.cwd.clone()] {
            chown(dir, uid, uid).unwrap();
        }
        site
    }

    pub fn add_as(&mut self, uid: Option<u32>, options: &[&str]) -> usize {
        self.enter(self.prepare_as(uid, options))
    }
}

impl Site {
    /// The directory that holds its state and working directories.
    pub fn home(&self) -> PathBuf {
        self.cwd.parent().unwrap().into()
    }

    /// Gives later starts a config file.
    pub fn configure(&mut self, text: &str) {
        let path = self.home().join("site.toml");
        fs::write(&path, text).unwrap();
        self.options.extend(["--config".into(), path.to_str().unwrap().into()]);
    }

    /// Puts a shell script in the program's place. It finds the real one in `$real`.
    pub fn wrap(&mut self, script: &str) {
        let wrapper = self.home().join("wrapper");
        install(&wrapper, &format!("#!/bin/sh\nreal={}\n{script}\n", self.binary.display()));
        self.binary = wrapper;
    }

    /// Runs a command as another local user, from a test that is root.
    pub fn run_as(&self, uid: u32, args: &[&str]) -> Ran {
        self.command(args).uid(uid).gid(uid).output().unwrap().into()
    }

    pub fn connect(&self) -> UnixStream {
        let socket = UnixStream::connect(self.dir.join(api::SOCKET)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket
    }

    /// Sends these bytes to the control socket, and returns the answer's status and body.
    pub fn exchange(&self, request: &[u8]) -> (u16, String) {
        let (mut socket, mut answer) = (self.connect(), Vec::new());
        // A refusal may come, and the socket close, before the request has all been sent.
        let _ = socket.write_all(request);
        let _ = socket.read_to_end(&mut answer);
        let answer = String::from_utf8(answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").expect("an answer");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }

    pub fn http(&self, method: &str, route: &str, body: &str) -> (u16, String) {
        self.exchange(request(method, route, body).as_bytes())
    }
}

pub fn request(method: &str, route: &str, body: &str) -> String {
    format!(
        "{method} /api/v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}
