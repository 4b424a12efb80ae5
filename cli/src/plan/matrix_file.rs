//! Reads a matrix of expected times, in the form of Braun et al.'s benchmark.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use policy::planner::{BadMatrix, RunTimeMatrix};

use crate::output::text::count;

const MAX_BYTES: u64 = 512 << 20;
const MAX_TASKS: usize = 1_000_000;
const MAX_MACHINES: usize = 100_000;
const MAX_TIMES: usize = 20_000_000;

pub fn read(path: &Path) -> Result<RunTimeMatrix> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read {path:?}: {error}: give the path of a matrix file"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{path:?} is over {} MiB: split the batch", MAX_BYTES >> 20);
    let text = api::text::decode(bytes).map_err(|error| anyhow!("{path:?} {error}"))?;

    let lines = (1_usize..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
    // Below the header, `#` starts a spreadsheet's error, which must not pass for a comment.
    let mut lines = lines.skip_while(|(_, line)| line.starts_with('#'));
    let at = |number: usize, error: anyhow::Error| anyhow!("{path:?}, line {number}: {error}");
    let Some((mut last, header)) = lines.next() else {
        bail!("{path:?} is empty: start it with the line `TASKS MACHINES`");
    };
    let mut body = MatrixBuilder::from_header(header).map_err(|error| at(last, error))?;
    let mut first_lines = Vec::new();
    for (number, line) in lines {
        body.add(line).map_err(|error| at(number, error))?;
        first_lines.resize(body.times.len().div_ceil(body.machines), number);
        last = number;
    }
    if body.times.len() < body.expected() {
        let (found, header) = (count(body.times.len() as u64, "time"), body.describe_header());
        return Err(at(
            last,
            anyhow!("the file ends after {found}, but {header}: add the rest, or correct it"),
        ));
    }
    RunTimeMatrix::new(body.machines, body.times).map_err(|error| match error {
        BadMatrix::Nowhere { task } => {
            at(first_lines[task], anyhow!("{error}: give it a time, or remove it"))
        }
        _ => anyhow!("{path:?}: {error}"),
    })
}

/// Collects the times as they are read. Nothing is allocated ahead, since a header may claim any size.
struct MatrixBuilder {
    tasks: usize,
    machines: usize,
    times: Vec<f64>,
    /// How many times each line holds, which the first line decides.
    width: Option<usize>,
}

impl MatrixBuilder {
    fn from_header(header: &str) -> Result<Self> {
        let numbers: Vec<Option<usize>> =
            header.split_whitespace().take(4).map(|it| it.parse().ok()).collect();
        let ([Some(tasks), Some(machines)] | [Some(tasks), Some(machines), Some(0)]) = numbers[..] else {
            bail!(
                "{} is not a header: start with `TASKS MACHINES`, two whole numbers with a space between",
                excerpt(header)
            );
        };
        ensure!(
            machines > 0,
            "there are no machines: the header is `TASKS MACHINES`, with at least 1 machine"
        );
        ensure!(
            tasks <= MAX_TASKS && machines <= MAX_MACHINES && tasks.saturating_mul(machines) <= MAX_TIMES,
            "{tasks} by {machines} is past the limit of {MAX_TASKS} tasks, {MAX_MACHINES} machines and \
             {MAX_TIMES} times: split the batch"
        );
        Ok(Self { tasks, machines, times: Vec::new(), width: None })
    }

    fn add(&mut self, line: &str) -> Result<()> {
        let before = self.times.len();
        for word in line.split_whitespace() {
            let time = time(word)?;
            ensure!(
                self.times.len() < self.expected(),
                "there are too many times, as {}: remove the rest, or correct it",
                self.describe_header()
            );
            self.times.push(time);
        }
        // With lines of any length, a gap or a transposed table would shift times to other machines unseen.
        let width = self.times.len() - before;
        let found = || count(width as u64, "time");
        match self.width.replace(width) {
            Some(usual) => ensure!(
                width == usual,
                "it has {}, and the lines above have {usual}: make them alike, with inf where a task cannot run",
                found()
            ),
            None => ensure!(
                [1, self.machines, self.expected()].contains(&width),
                "it has {}, but the header gives {}: put one time on a line, or all of one task's",
                found(),
                count(self.machines as u64, "machine")
            ),
        }
        Ok(())
    }

    fn expected(&self) -> usize {
        self.tasks * self.machines
    }

    fn describe_header(&self) -> String {
        format!("the header calls for {} ({} by {})", self.expected(), self.tasks, self.machines)
    }
}

fn time(word: &str) -> Result<f64> {
    let advice = match word.parse::<f64>() {
        Ok(time) if (0.0..=RunTimeMatrix::LONGEST).contains(&time) => return Ok(time),
        // Digits that overflow also parse as infinity.
        Ok(f64::INFINITY) if !word.contains(|c: char| c.is_ascii_digit()) => return Ok(f64::INFINITY),
        Ok(time) if time < 0.0 => "is negative: write inf where a task cannot run",
        Ok(time) if time > 0.0 => "is too large: use a longer unit, or inf where a task cannot run",
        _ if word.contains([',', ';']) => {
            "is not a time: write decimals as 1234.5, with spaces between times"
        }
        _ => "is not a time: write a number, or inf where a task cannot run",
    };
    bail!("{} {advice}", excerpt(word))
}

fn excerpt(text: &str) -> String {
    format!("{:?}", console::truncate_str(text, 40, "…"))
}
