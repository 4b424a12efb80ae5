//! A real Slurm cluster for one test, in namespaces of its own.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::harness::{Grid, Ran, Site, install, is_root, lines, until};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/slurm/cluster.sh");

/// Three nodes of two cores each. Its daemons and jobs end when it is dropped.
pub struct TestCluster {
    dir: PathBuf,
    /// The id of the account `slurm`, which the agent must use too. Daemons that are not root can run no other account's jobs.
    pub uid: u32,
    /// The parent of the cluster's namespaces.
    unshare: Child,
}

impl TestCluster {
    /// `settings` are further lines for `slurm.conf`. The calling thread, and all that it starts, move into the
    /// cluster's network for good.
    pub fn start(grid: &Grid, settings: &[&str]) -> Self {
        assert!(is_root(), "these tests make namespaces: run them with .ci/run slurm");
        let uid = runner::Account::of_name("slurm").unwrap().expect("install slurm-wlm").uid;
        let dir = grid.root().join("cluster");
        let mut command = Command::new("unshare");
        command
            .args(["--net", "--pid", "--fork", "--mount-proc", "--kill-child", SCRIPT])
            .arg(&dir)
            .args(settings);
        let log = File::create(grid.root().join("cluster.log")).unwrap();
        let unshare = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap();
        let cluster = Self { dir, uid, unshare };
        until("the cluster's controller has started", || cluster.dir.join("controller.pid").exists());
        let network = File::open(format!("/proc/{}/ns/net", cluster.unshare.id())).unwrap();
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        until("its nodes are idle", || {
            cluster.run("sinfo -h -p main -t idle -o %D/%t").stdout.trim() == "3/idle"
        });
        cluster
    }

    /// Returns a site of this cluster that has not been started. Each call to Slurm is noted for [`Self::calls`].
    pub fn prepare(&self, grid: &Grid, options: &[&str]) -> Site {
        let shared = grid.shared();
        let mut site = grid.prepare_as(
            Some(self.uid),
            &[&["--slurm", "--share", shared.to_str().unwrap()], options].concat(),
        );
        site.configure("[slurm]\npoll = \"300ms\"");
        let (tools, calls) = (self.dir.join("tools"), self.dir.join("calls"));
        fs::create_dir_all(&tools).unwrap();
        fs::write(&calls, "").unwrap();
        chown(&calls, Some(self.uid), None).unwrap();
        for tool in ["sbatch", "squeue"] {
            self.wrap(tool, "exec $real \"$@\"");
        }
        site.agent_env.extend([
            ("SLURM_CONF".into(), self.dir.join("slurm.conf").display().to_string()),
            ("PATH".into(), format!("{}:/usr/bin:/bin", tools.display())),
            // A user's own defaults must not hide the site's jobs from it.
            ("SQUEUE_PARTITION".into(), "short".into()),
        ]);
        site
    }

    /// Has the agent find a script in place of one of Slurm's commands, which is `$real` there.
    pub fn wrap(&self, tool: &str, script: &str) {
        let (path, calls) = (self.dir.join("tools").join(tool), self.dir.join("calls"));
        let text =
            format!("#!/bin/sh\nreal=/usr/bin/{tool}\necho {tool} \"$@\" >> {}\n{script}\n", calls.display());
        install(&path.with_extension("new"), &text);
        fs::rename(path.with_extension("new"), path).unwrap();
    }

    /// Returns the agent's calls that hold these words.
    pub fn calls(&self, words: &str) -> Vec<String> {
        lines(&self.dir.join("calls")).into_iter().filter(|call| call.contains(words)).collect()
    }

    /// Runs a shell command as a user of the cluster.
    pub fn run(&self, line: &str) -> Ran {
        let mut shell = Command::new("sh");
        shell.args(["-c", line]).current_dir(&self.dir).uid(self.uid).gid(self.uid).env_clear();
        shell
            .env("PATH", "/usr/bin:/bin")
            .env("SLURM_CONF", self.dir.join("slurm.conf"))
            .output()
            .unwrap()
            .into()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let ran = self.run(line);
        assert_eq!(ran.code, Some(0), "{line}: {ran:#?}");
        ran.stdout.trim().into()
    }

    /// Takes every core with jobs that are not gridlb's, each with this time limit, until [`Self::cancel_other_jobs`].
    pub fn fill_with_other_jobs(&self, minutes: u32) {
        self.ok(&format!(
            "sbatch -J others -a 1-3 -c 2 --mem 100 -t {minutes} -o /dev/null --wrap 'sleep 600'"
        ));
        until("the cluster is full", || self.ok("sinfo -h -p main -o %C") == "6/0/0/6");
    }

    pub fn cancel_other_jobs(&self) {
        self.ok("scancel -n others");
    }

    /// One of squeue's fields, for each batch job of gridlb's in these states.
    pub fn jobs(&self, states: &str, field: &str) -> Vec<String> {
        let listing = self.ok(&format!("squeue -h -t {states} -S i -o '%j {field}'"));
        listing
            .lines()
            .filter(|line| line.contains("@gridlb"))
            .map(|line| line.split_once(' ').unwrap().1.into())
            .collect()
    }

    pub fn begin_outage(&self) {
        fs::write(self.dir.join("outage"), "").unwrap();
        self.ok("scontrol shutdown slurmctld");
    }

    pub fn end_outage(&self) {
        fs::remove_file(self.dir.join("outage")).unwrap();
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        // `unshare` returns once its child has died, and that dies only after all else in its namespace.
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.unshare.id())).unwrap_or_default();
        for pid in children.split_whitespace() {
            crate::harness::signal(pid.parse().unwrap(), Signal::KILL);
        }
        let _ = self.unshare.wait();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.with_extension("log")).unwrap_or_default();
            eprintln!("--- the cluster's log\n{log}");
        }
    }
}
