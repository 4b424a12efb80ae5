//! Composes a case from seeded pieces: recipes, and the circumstances in which a user runs them.

use fastrand::Rng;

use crate::recipes::{self, Language, Recipe};

const UMASKS: [u32; 5] = [0o022, 0o077, 0o027, 0o002, 0o007];
/// An option of `ulimit`, and a soft limit that is under any usual hard one.
const LIMITS: [(char, u64); 7] =
    [('s', 65_536), ('s', 4_096), ('n', 200), ('n', 3_000), ('f', 500_000), ('t', 900), ('v', 16_000_000)];
const VARIABLES: [&str; 4] =
    ["LC_ALL=C", "LC_ALL=C.UTF-8", "LANG=C.UTF-8 TZ=EST5EDT", "LANG=C LC_CTYPE=C.UTF-8 TZ=JST-9"];
/// Ways to read all of the standard input, some of it, or none.
const READERS: [&str; 8] = [
    "cksum",
    "cat",
    "cat > stdin.copy",
    "cksum /dev/stdin; cat > /dev/null",
    "read -r first || echo 'no first line'; wc -l",
    "head -c 100 | od -c",
    "gzip -n > stdin.gz",
    ":",
];
/// A script's last line, and the exit code that a shell then reports.
const FAILURES: [(&str, i32); 9] = [
    ("false", 1),
    ("echo 'it went wrong' >&2; exit 3", 3),
    ("exit 255", 255),
    ("env no-such-program", 127),
    ("kill -TERM $$", 143),
    ("kill -KILL $$", 137),
    ("kill -SEGV $$", 139),
    ("kill -ABRT $$", 134),
    ("kill -INT $$", 130),
];

pub struct Case {
    pub number: u64,
    /// The names of its recipes.
    pub title: String,
    pub recipes: Vec<&'static Recipe>,
    pub script: String,
    pub launch: Launch,
    /// A run by hand that ends otherwise shows a broken recipe or a missing tool.
    pub exit_code: i32,
    pub umask: u32,
    /// Shell commands that set the umask, limits and variables that the command inherits.
    pub setup: String,
    pub stdin: Stdin,
    /// Whether the inputs are declared as `--input .`, and not one by one.
    pub declares_dot: bool,
    /// Why it cannot run as a guest.
    pub home_only: Option<&'static str>,
    pub inputs_seed: u64,
    pub outputs_seed: u64,
}

/// How the script is given to `gridlb run`.
pub enum Launch {
    /// `-- SHELL -c TEXT`
    Inline { shell: &'static str },
    /// As a script, which is not among the inputs.
    Script,
    /// `-- ./job`, which is among the inputs.
    Input,
    /// `-- python3 FILE`, with no shell between gridlb and Python.
    Python { file: String },
}

#[derive(Clone, Copy)]
pub enum Stdin {
    Absent,
    Piped,
    Redirected,
}

impl Case {
    /// Cases take turns through `recipes`, so that as many cases as recipes cover them all.
    pub fn compose(recipes: &'static [Recipe], seed: u64, number: u64) -> Self {
        let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ Rng::with_seed(!number).u64(..));
        let main = &recipes[number as usize % recipes.len()];
        let umask = pick(&mut rng, &UMASKS);
        let (limit, value) = pick(&mut rng, &LIMITS);
        let variables = pick(&mut rng, &VARIABLES);
        let mut case = Self {
            number,
            title: main.name.into(),
            recipes: vec![main],
            script: main.text.into(),
            launch: Launch::Script,
            exit_code: 0,
            umask,
            // A core file differs from run to run.
            setup: format!("umask {umask:03o}; ulimit -S -c 0 -{limit} {value}; export {variables}"),
            stdin: pick(&mut rng, &[Stdin::Absent, Stdin::Piped, Stdin::Redirected]),
            declares_dot: rng.u8(..4) == 0,
            home_only: main.home_only,
            inputs_seed: rng.u64(..),
            outputs_seed: rng.u64(..),
        };
        if main.language == Language::Python && rng.bool() {
            case.launch = Launch::Python { file: main.python_file() };
        } else {
            case.write_script(&mut rng, main, limit);
        }
        case
    }

    /// Puts up to two other recipes before `main`, and sometimes a failure after it.
    fn write_script(&mut self, rng: &mut Rng, main: &Recipe, limit: char) {
        let mut body = format!("set -e\numask; ulimit -S -{limit}\n{}\n", pick(rng, &READERS));
        for _ in 0..rng.u8(..3) {
            let other = &recipes::SHELL[rng.u32(..recipes::SHELL.len() as u32) as usize];
            let is_used = self.recipes.iter().any(|used| used.name == other.name);
            if !is_used && !other.must_be_last && other.home_only.is_none() {
                body += &format!("(\n{}\n)\n", other.command());
                self.title += &format!(", {}", other.name);
                self.recipes.push(other);
            }
        }
        body += &format!("{}\n", main.command());
        if rng.u8(..4) == 0 {
            let (line, code) = pick(rng, &FAILURES);
            body += &format!("{line}\n");
            self.exit_code = code;
        }
        let needs_bash = self.recipes.iter().any(|recipe| recipe.language == Language::Bash);
        let shell = if needs_bash || rng.bool() { "/bin/bash" } else { "/bin/sh" };
        self.script = format!("#!{shell}\n{body}");
        self.launch = match rng.u8(..3) {
            0 => Launch::Inline { shell },
            1 => Launch::Script,
            _ => Launch::Input,
        };
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.u32(..choices.len() as u32) as usize]
}
