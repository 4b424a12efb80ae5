//! A network namespace that is removed on drop, with all that was started in it.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::harness::is_root;

pub struct Namespace {
    pub name: String,
    daemons: Vec<Child>,
}

impl Namespace {
    pub fn new(label: &str) -> Self {
        assert!(is_root(), "making network namespaces needs root");
        let name = format!("gridlb-{}-{label}", std::process::id());
        succeed(Command::new("ip").args(["netns", "add", &name]));
        let namespace = Self { name, daemons: Vec::new() };
        namespace.ip("link set lo up");
        // No name server is ever asked.
        namespace.write_etc("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n");
        namespace
    }

    #[track_caller]
    pub fn ip(&self, words: &str) {
        succeed(Command::new("ip").args(["-netns", &self.name]).args(words.split(' ')));
    }

    #[track_caller]
    pub fn nft(&self, rules: &str) {
        self.run(&["nft", rules]);
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        succeed(self.command().args(args))
    }

    /// Its standard input stays open: the VDE tools exit when that ends, and so never outlive the test.
    pub fn start(&mut self, args: &[&str]) {
        self.run(&["which", args[0]]);
        let mut command = self.command();
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        self.daemons.push(command.spawn().unwrap());
    }

    /// What programs in the namespace see in place of this file of `/etc`.
    pub fn write_etc(&self, file: &str, text: &str) {
        fs::create_dir_all(self.etc()).unwrap();
        fs::write(self.etc().join(file), text).unwrap();
    }

    fn etc(&self) -> PathBuf {
        PathBuf::from("/etc/netns").join(&self.name)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]);
        command
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        for mut daemon in self.daemons.drain(..).rev() {
            let _ = daemon.kill();
            if let Ok(output) = daemon.wait_with_output()
                && std::thread::panicking()
            {
                eprint!("{}", String::from_utf8_lossy(&output.stderr));
            }
        }
        let _ = Command::new("ip").args(["netns", "delete", &self.name]).status();
        let _ = fs::remove_dir_all(self.etc());
    }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
