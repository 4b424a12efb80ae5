//! A job of the load: its inputs, and the bytes that each attempt of each of its tasks must give.

use std::fmt::Write;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use common::Channel;
use fastrand::Rng;

use crate::folder_contents::{Entry, Tree};
use crate::isolated_sites::{Login, SITES};

/// How `work.sh` exits on an attempt that is meant to fail.
pub const PLANNED_FAILURE: i32 = 3;
const NOTES: &str = "notes\n";

pub struct Sweep {
    pub name: String,
    /// Where it is submitted from. It holds the script and the inputs, and is on no disk that fills.
    pub dir: PathBuf,
    /// On the origin's results disk. It holds `out` and `out.attempt-N`, and nothing else.
    pub results: PathBuf,
    pub is_array: bool,
    /// Whether it is followed by `gridlb run > file`.
    pub is_followed: bool,
    pub retries: u32,
    pub umask: u32,
    /// Its `--site`.
    pub site: Option<&'static str>,
    salt: u32,
    data: Vec<u8>,
    tasks: Vec<Plan>,
}

struct Plan {
    rows: u32,
    pause_ms: u32,
    prints_data: bool,
    makes_files: bool,
    fails_on: &'static [u32],
}

/// One attempt of one task, numbered as `GRIDLB_ATTEMPT` is.
pub struct Attempt<'a> {
    sweep: &'a Sweep,
    plan: &'a Plan,
    number: u32,
    tag: String,
}

impl Sweep {
    /// Makes one up, and writes its inputs.
    pub fn new(name: String, login: &Login, dice: &mut Rng) -> Self {
        // A large input makes transfers long enough for a fault to cut them.
        let is_large = dice.u8(..12) == 0;
        let is_array = dice.u8(..4) > 0;
        let most_tasks = if is_large { 3 } else { 16 };
        let count = if is_array { dice.usize(1..=most_tasks) } else { 1 };
        let mut data = vec![0; if is_large { dice.usize(1 << 20..3 << 20) } else { dice.usize(..60_000) }];
        dice.fill(&mut data);
        let sweep = Self {
            dir: login.home.join("sweeps").join(&name),
            results: login.results.join(&name),
            name,
            is_array,
            is_followed: dice.u8(..3) == 0,
            retries: dice.u32(..3),
            umask: [0o022, 0o077, 0o002][dice.usize(..3)],
            site: SITES.get(dice.usize(..2 * SITES.len())).copied(),
            salt: dice.u32(..),
            data,
            tasks: (0..count).map(|_| Plan::new(dice)).collect(),
        };
        sweep.write_inputs(login);
        // Results arrive in another way when their folder is there already.
        if dice.bool() {
            login.make_dir(&sweep.out(), sweep.folder_mode());
        }
        sweep
    }

    fn write_inputs(&self, login: &Login) {
        let mut plans = String::new();
        for (index, Plan { rows, pause_ms, prints_data, makes_files, fails_on }) in (1..).zip(&self.tasks) {
            let fails_on: String = fails_on.iter().map(|attempt| format!("{attempt},")).collect();
            let (salt, pause) = (self.salt, f64::from(*pause_ms) / 1000.0);
            writeln!(plans, "{index} {salt} {rows} {pause} {prints_data} {makes_files} ,{fails_on}").unwrap();
        }
        for dir in [&self.results, &self.dir, &self.dir.join("in")] {
            login.make_dir(dir, 0o755);
        }
        let files: [(_, &[u8]); _] = [
            ("work.sh", include_bytes!("work.sh")),
            ("in/plan", plans.as_bytes()),
            ("in/data", &self.data),
            ("in/notes", NOTES.as_bytes()),
        ];
        for (name, bytes) in files {
            let path = self.dir.join(name);
            fs::write(&path, bytes).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
            login.give(&path);
        }
    }

    /// For `submit` or `run`. The ledger's path must follow them.
    pub fn arguments(&self) -> Vec<String> {
        let mut words = vec![
            format!("--name={}", self.name),
            format!("--retries={}", self.retries),
            format!("--results={}", self.out().display()),
            "--input=in".into(),
        ];
        if self.is_array {
            words.push(format!("--array=1-{}", self.tasks.len()));
        }
        if let Some(site) = self.site {
            words.push(format!("--site={site}"));
        }
        words.push("work.sh".into());
        words
    }

    pub fn task_count(&self) -> usize {
        self.tasks.len()
    }

    pub fn out(&self) -> PathBuf {
        self.results.join("out")
    }

    /// Where a task's files are in `folder`, which is `out` or `out.attempt-N`.
    pub fn place(&self, folder: PathBuf, index: u32) -> PathBuf {
        if self.is_array { folder.join(index.to_string()) } else { folder }
    }

    /// The file that takes the standard output of `gridlb run`.
    pub fn table(&self) -> PathBuf {
        self.dir.join("table")
    }

    pub fn folder_mode(&self) -> u32 {
        0o777 & !self.umask
    }

    pub fn makes_files(&self, index: u32) -> bool {
        self.tasks[index as usize - 1].makes_files
    }

    pub fn attempt(&self, job: &str, index: u32, number: u32) -> Attempt<'_> {
        let tag = format!("{} {job}.{index} {number}", self.salt);
        Attempt { sweep: self, plan: &self.tasks[index as usize - 1], number, tag }
    }
}

impl Plan {
    fn new(dice: &mut Rng) -> Self {
        Self {
            // The first is short enough to travel with the result, and the second is spooled.
            rows: if dice.u8(..4) > 0 { dice.u32(1..20) } else { dice.u32(400..2_000) },
            pause_ms: if dice.u8(..8) > 0 { dice.u32(..100) } else { dice.u32(300..900) },
            prints_data: dice.u8(..6) == 0,
            makes_files: dice.u8(..3) > 0,
            fails_on: match dice.u8(..12) {
                0 => &[1],
                1 => &[1, 2],
                // Such a task must succeed even if its first attempt is given up, and its second fails sooner.
                2..5 => &[2],
                _ => &[],
            },
        }
    }
}

impl Attempt<'_> {
    pub fn output(&self, channel: Channel) -> Vec<u8> {
        let Self { sweep, plan, tag, .. } = self;
        if channel == Channel::Stderr {
            return format!("{tag} begins\n{tag} ends\n").into();
        }
        let rows = |part| (1..=plan.rows).map(|row| format!("{tag} {part} {row}\n")).collect::<String>();
        let data = if plan.prints_data { &sweep.data[..] } else { &[] };
        [rows("head").as_bytes(), data, rows("tail").as_bytes()].concat()
    }

    pub fn files(&self) -> Tree {
        if !self.plan.makes_files {
            return Tree::new();
        }
        let line = format!("{}\n", self.tag);
        let (line, usual) = (line.as_bytes(), 0o666 & !self.sweep.umask);
        let file = |mode, parts: &[&[u8]]| Entry { mode, bytes: Some(parts.concat()) };
        Tree::from([
            (format!("attempt-{}", self.number), file(usual, &[line])),
            ("deep".into(), Entry { mode: self.sweep.folder_mode(), bytes: None }),
            ("deep/blob".into(), file(usual, &[line, &self.sweep.data, line])),
            ("in".into(), Entry { mode: 0o755, bytes: None }),
            ("in/notes".into(), file(0o644, &[NOTES.as_bytes(), line])),
            ("tool".into(), file(0o750, &[line])),
        ])
    }
}
