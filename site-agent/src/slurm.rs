//! What a script written for Slurm expects of each task: its numbers, its node and its output files.

use std::path::PathBuf;

use common::message::Attempt;
use common::{JobSpec, SlurmStyle};
use runner::Redirect;

/// Task 7 of array 42 has the job id 42000007.
const IDS_PER_ARRAY: u64 = 1_000_000;
/// What `%a` gives outside an array: Slurm's `NO_VAL`.
const NO_INDEX: u64 = 4_294_967_294;
/// Slurm pads no number beyond this.
const WIDEST: usize = 10;

pub struct Task<'a> {
    pub spec: &'a JobSpec,
    pub style: &'a SlurmStyle,
    pub attempt: Attempt,
    /// The host's name rather than the site's, since scripts connect to it.
    pub node: &'a str,
}

impl Task<'_> {
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let mut all = Vec::new();
        all.extend(["SLURM_JOB_ID", "SLURM_JOBID"].map(|name| (name, self.id().to_string())));
        all.extend(runner::slurm::NODE_NAMES.map(|name| (name, self.node.into())));
        if let Some(index) = self.index() {
            all.push(("SLURM_ARRAY_JOB_ID", self.spec.number.0.to_string()));
            all.push(("SLURM_ARRAY_TASK_ID", index.to_string()));
        }
        if self.attempt.ordinal() > 1 {
            all.push(("SLURM_RESTART_COUNT", (self.attempt.ordinal() - 1).to_string()));
        }
        all
    }

    pub fn redirect(&self) -> Redirect {
        let (stdout, keep_stdout) = self.file(&self.style.output);
        let (stderr, keep_stderr) = self.style.error.as_ref().map(|pattern| self.file(pattern)).unzip();
        Redirect { stdout, stderr, append: self.style.append, keep: [keep_stdout, keep_stderr == Some(true)] }
    }

    /// The name, and whether a file that has it already is another job's: each site numbers its own jobs.
    fn file(&self, pattern: &str) -> (PathBuf, bool) {
        let mut symbols = String::new();
        let name = self.expand(pattern, &mut symbols);
        let is_own = symbols.contains(['j', 'J'])
            || symbols.contains('A') && (symbols.contains('a') || !self.style.is_array);
        (name.into(), is_own && self.attempt.ordinal() == 1)
    }

    fn index(&self) -> Option<u64> {
        self.style.is_array.then_some(self.attempt.index.into())
    }

    fn id(&self) -> u64 {
        let job = self.spec.number.0;
        self.index().map_or(job, |index| job.saturating_mul(IDS_PER_ARRAY).saturating_add(index))
    }

    /// Follows "filename pattern" in sbatch(1). An unknown symbol stays as it is. Notes the `symbols` met.
    fn expand(&self, pattern: &str, symbols: &mut String) -> String {
        if pattern.contains('\\') {
            return pattern.replace('\\', "");
        }
        let (mut name, mut rest) = (String::new(), pattern);
        while let Some((before, after)) = rest.split_once('%') {
            name.push_str(before);
            let (width, tail) = after.split_at(after.bytes().take_while(u8::is_ascii_digit).count());
            let mut tail = tail.chars();
            let symbol = tail.next();
            symbols.extend(symbol);
            let value = symbol.and_then(|symbol| self.value(symbol, width.parse().unwrap_or(0)));
            rest = if value.is_some() { tail.as_str() } else { after };
            name.push_str(value.as_deref().unwrap_or("%"));
            // No system takes a longer one, and a long job name in a long pattern would fill the memory.
            if name.len() > common::limits::PATH_BYTES {
                return name;
            }
        }
        name + rest
    }

    fn value(&self, symbol: char, width: usize) -> Option<String> {
        let padded = |number: u64| format!("{number:0width$}", width = width.min(WIDEST));
        Some(match symbol {
            'A' => padded(self.spec.number.0),
            'a' => padded(self.index().unwrap_or(NO_INDEX)),
            'b' => padded(self.index().unwrap_or(NO_INDEX) % 10),
            'j' | 'J' => padded(self.id()),
            'n' | 't' => padded(0),
            'N' => self.node.into(),
            's' => "batch".into(),
            'u' => self.spec.user.name.clone(),
            'x' => self.spec.env.get("SLURM_JOB_NAME").cloned().unwrap_or_default(),
            '%' => "%".into(),
            _ => return None,
        })
    }
}
