//! `gridlb sim`: runs a replay or an experiment, and writes its results.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{panic, thread};

use anyhow::{Context, Result, bail};
use sim::experiment::{BudgetResults, ProgressCallback, ReservationResults};
use sim::replay::{self, ReplayPolicy, ReplaySchedule};
use sim::replay_input::{self, ReplayInput};
use sim::replay_report::{self, PolicyStats};

use crate::output::sim::{PolicyComparison, input_warnings};
use crate::output::{self, CommandOutput, OutputFormat, text};

/// The options of `gridlb sim`.
#[derive(Debug, clap::Args)]
pub struct SimArgs {
    /// A file that lists the sites, each with a job log in Standard Workload Format (SWF) or a workload to generate
    #[arg(value_name = "GRID.toml", required_unless_present_any = ["experiment", "seeds"])]
    grid: Option<PathBuf>,
    /// Run a built-in experiment, instead of a grid
    #[arg(long, conflicts_with_all = ["grid", "policy", "schedule"])]
    experiment: Option<ExperimentArg>,
    /// How many random workloads the experiment averages over
    #[arg(long, value_name = "N", default_value_t = 30, requires = "experiment", conflicts_with = "grid")]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=i64::from(replay_input::limits::SEEDS)))]
    seeds: u32,
    /// Simulate only this rule for moving jobs between sites [default: compare all three]
    #[arg(long)]
    policy: Option<PolicyArg>,
    /// Write where and when each job ran, under --policy or else the default policy
    #[arg(long, value_name = "FILE.csv")]
    schedule: Option<PathBuf>,
    /// Write a chart of load and wait over time, or of the experiment's results
    #[arg(long, value_name = "FILE.svg")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum PolicyArg {
    /// What real gridlb sites do
    Default,
    /// A site over 80% load hands jobs to one that stays at or under 80%
    Published,
    /// No job moves
    Isolated,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ExperimentArg {
    /// Compare the six rules that place a reservation
    Reservations,
    /// See how a budget, and the number of bidders, change a job's run time
    Budgets,
}

pub fn sim(args: SimArgs) -> Result<ExitCode> {
    match (args.experiment, args.grid.clone()) {
        (Some(ExperimentArg::Reservations), _) => {
            run_experiment(args, ReservationResults::measure, ReservationResults::draw)
        }
        (Some(ExperimentArg::Budgets), _) => {
            run_experiment(args, BudgetResults::measure, BudgetResults::draw)
        }
        (None, Some(grid)) => replay_grid(args, ReplayInput::read(&grid)?),
        (None, None) => bail!("there is nothing to simulate: give a GRID.toml, or --experiment"),
    }
}

fn run_experiment<R: CommandOutput>(
    args: SimArgs,
    measure: fn(u32, ProgressCallback) -> R,
    draw: fn(&R) -> io::Result<String>,
) -> Result<ExitCode> {
    let svg = args.svg.map(|path| OutputFile::open(path, &mut Vec::new())).transpose()?;
    let bar = output::progress_bar(args.seeds.into(), "{percent}%")?;
    bar.set_message(format!("running {}", text::count(args.seeds.into(), "seed")));
    let results = measure(args.seeds, &|| bar.inc(1));
    drop(bar);
    if let Some(svg) = svg {
        svg.write_with(|out| out.write_all(draw(&results)?.as_bytes()))?;
    }
    args.format.print(&results)?;
    Ok(ExitCode::SUCCESS)
}

fn replay_grid(args: SimArgs, input: ReplayInput) -> Result<ExitCode> {
    let mut taken = input.files.clone();
    let csv = args.schedule.map(|path| OutputFile::open(path, &mut taken)).transpose()?;
    let svg = args.svg.map(|path| OutputFile::open(path, &mut taken)).transpose()?;
    for notice in input_warnings(&input) {
        output::notice(notice);
    }

    let (policies, chosen): (&[ReplayPolicy], _) = match args.policy {
        None => (&replay_report::POLICIES, ReplayPolicy::Default),
        Some(PolicyArg::Default) => (&[ReplayPolicy::Default], ReplayPolicy::Default),
        Some(PolicyArg::Published) => (&[ReplayPolicy::Published], ReplayPolicy::Published),
        Some(PolicyArg::Isolated) => (&[ReplayPolicy::Isolated], ReplayPolicy::Isolated),
    };
    let schedules = replay_all(&input, policies)?;
    let stats = schedules.iter().map(|(policy, schedule)| PolicyStats::new(&input.grid, *policy, schedule));
    let comparison = PolicyComparison::new(&input, stats.collect());
    if let Some((csv, (_, schedule))) = csv.zip(schedules.iter().find(|(policy, _)| *policy == chosen)) {
        csv.write_with(|out| replay_report::write_schedule(&input.grid, schedule, out))?;
    }
    if let Some(svg) = svg {
        svg.write_with(|out| out.write_all(replay_report::draw(&input.grid, &schedules)?.as_bytes()))?;
    }
    args.format.print(&comparison)?;
    Ok(ExitCode::SUCCESS)
}

/// Replays the input under each policy, with a thread for each.
fn replay_all(input: &ReplayInput, policies: &[ReplayPolicy]) -> Result<Vec<(ReplayPolicy, ReplaySchedule)>> {
    let bar = &output::progress_bar(input.jobs() * policies.len() as u64, "{percent}%")?;
    bar.set_message(format!("replaying {}", text::count(input.jobs(), "job")));
    let one = |policy| {
        let mut shown = 0;
        let mut progress = |ended: u64| bar.inc(ended.saturating_sub(std::mem::replace(&mut shown, ended)));
        (policy, replay::replay(&input.grid, policy, &mut progress))
    };
    thread::scope(|scope| {
        let start = |&policy| thread::Builder::new().spawn_scoped(scope, move || one(policy));
        let threads: Vec<_> = policies.iter().map(start).collect::<Result<_, _>>().context("cannot start")?;
        Ok(threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|bug| panic::resume_unwind(bug)))
            .collect())
    })
}

/// An output file. It is opened before the replay, so that a wrong path fails at once, and emptied only after.
struct OutputFile {
    path: PathBuf,
    file: File,
}

impl OutputFile {
    /// Opens the file, unless it is one of the files in `taken`, and adds it to those.
    fn open(path: PathBuf, taken: &mut Vec<PathBuf>) -> Result<Self> {
        let identity =
            |path| fs::metadata(path).ok().filter(Metadata::is_file).map(|file| (file.dev(), file.ino()));
        if identity(&path).is_some_and(|this| taken.iter().any(|other| identity(other) == Some(this))) {
            bail!("cannot write {}: this replay already uses that file: give another name", path.display());
        }
        match File::options().write(true).create(true).truncate(false).open(&path) {
            Ok(file) => {
                taken.push(path.clone());
                Ok(Self { path, file })
            }
            Err(error) => bail!(
                "cannot write {}: {error}: give a file in a folder that you can write to",
                path.display()
            ),
        }
    }

    fn write_with(self, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
        let replace = || {
            // A pipe or a terminal has no length.
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            let mut out = BufWriter::new(&self.file);
            write(&mut out)?;
            out.flush()
        };
        match replace() {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.with_context(|| format!("cannot write {}", self.path.display())),
        }
    }
}
