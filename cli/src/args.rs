//! The commands, with their help. Each command's options live beside its code, and `help.rs` puts it in a group.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{FromArgMatches, Parser, Subcommand};

use crate::output::OutputFormat;
use crate::saved_options::SavedOptions;
use crate::submit::JobArgs;
use crate::{
    agent, api_access, dashboard, demo, follow, generate, jobs, plan, sim, sites, snakemake, start_stop,
};

/// A batch grid for a lab's machines, with no controller to keep alive
#[derive(Debug, Parser)]
#[command(
    name = "gridlb",
    version,
    max_term_width = 110,
    after_help = "Examples:
  gridlb start                 make this machine a site, which runs jobs
  gridlb run -- hostname       run a command on the grid
  gridlb help submit           show a command's options and examples
  gridlb demo                  watch a grid share its load and survive a crash"
)]
pub struct Cli {
    /// The folder where the site keeps its jobs and settings [env: GRIDLB_DIR] [default:
    /// ~/.local/state/gridlb/HOSTNAME]
    #[arg(long, global = true, display_order = 100)]
    pub dir: Option<PathBuf>,
    #[command(subcommand)]
    pub command: CliCommand,
}

/// Every command of `gridlb`.
#[derive(Debug, Subcommand)]
pub enum CliCommand {
    /// Watch a trial grid on this machine share work and survive a crash
    ///
    /// It starts several sites in a temporary folder, gives one of them too much work, and kills the site that
    /// coordinates them midway. Then it checks that every task ran exactly once.
    #[command(after_help = "Examples:
  gridlb demo
  gridlb demo --sites 8 --keep")]
    Demo(demo::DemoArgs),
    /// Make this machine a site: one that accepts and runs jobs
    ///
    /// It starts the site's agent, a background process that outlives your logout. The first start creates a new
    /// grid, or joins one with --join.
    ///
    /// Options are kept for later starts. Give an option again to change it, or drop it with --unset or --reset.
    #[command(after_help = "Examples:
  gridlb start
  gridlb start --cores 8 --join TOKEN
  gridlb start --unset trust")]
    Start(start_stop::StartArgs),
    /// Stop this site's background process; running jobs go on
    #[command(after_help = "Example:\n  gridlb stop && gridlb start")]
    Stop,
    /// Run this site in the foreground, as a service or container needs
    ///
    /// The agent is the process that `gridlb start` runs in the background. Its first start creates a new grid, or
    /// joins one with --join. Later starts need no token. Options are kept, as for `gridlb start`.
    #[command(after_help = "Examples:
  gridlb agent --name lab
  gridlb agent --name hpc --cores 32 --join TOKEN")]
    Agent(agent::AgentArgs),
    /// Check this site, its network and its disks, and suggest fixes
    ///
    /// It exits 1 if it finds a problem, and 0 if it has only warnings.
    #[command(after_help = "Examples:
  gridlb doctor
  gridlb doctor --join TOKEN")]
    Doctor(crate::doctor::DoctorArgs),
    /// Assign tasks to machines, given each task's time on each
    #[command(after_help = "Examples:
  gridlb plan times.txt
  gridlb plan times.txt --algorithm bnpp --json")]
    Plan(plan::PlanArgs),
    /// Simulate a grid, to see what joining its sites would gain
    ///
    /// It needs no agent. GRID.toml has a table like this for each site:
    ///
    ///   [[site]]
    ///   name = "lab"
    ///   cores = 64
    ///   trace = "lab.swf.gz"    # or: workload = { jobs = 1000, load = 0.8 }
    #[command(
        verbatim_doc_comment,
        after_help = "Examples:
  gridlb sim examples/sim/imbalance.toml --svg imbalance.svg
  gridlb sim grid.toml --policy default --schedule schedule.csv --json
  gridlb sim --experiment reservations --svg reservations.svg"
    )]
    Sim(sim::SimArgs),
    /// Run Snakemake workflows on the grid
    #[command(
        subcommand,
        after_help = "Example:
  gridlb snakemake profile ~/.config/snakemake/gridlb
  snakemake --profile gridlb"
    )]
    Snakemake(snakemake::SnakemakeCommand),
    #[command(flatten)]
    Client(ClientCommand),
    /// Make shell completions, man pages or a systemd unit
    #[command(subcommand, after_help = "Example:\n  source <(gridlb generate completions bash)")]
    Generate(generate::GenerateCommand),
}

/// The commands that talk to a running agent.
#[derive(Debug, Subcommand)]
pub enum ClientCommand {
    /// Print a token that lets another machine join this grid
    #[command(after_help = "Example:\n  gridlb invite --uses 5 --expires 2d")]
    Invite(sites::InviteArgs),
    /// List the grid's sites (its machines and clusters) and their load
    #[command(after_help = "Example:\n  gridlb status --json")]
    Status(OutputFormat),
    /// List other sites' tasks here, end them, or delete their files
    #[command(after_help = "Examples:
  gridlb guests
  gridlb guests end lab-42.7
  gridlb guests clear --all")]
    Guests(crate::guests::GuestsArgs),
    /// Show this site's queues, their quotas and the cores that they use
    #[command(after_help = "Example:\n  gridlb queues --json")]
    Queues(OutputFormat),
    /// Book cores ahead of time, at one site or several
    ///
    /// It prints the reservation's id. Give that to `gridlb submit --reservation` to run a job on those cores.
    #[command(after_help = "Examples:
  gridlb reserve --cores 16 --for 2h --from \"2027-05-01 09:00\" --by \"2027-05-01 18:00\"
  gridlb reserve --cores 8 --for 30m --site lab --site server
  gridlb submit --reservation lab-7 --cores 8 -- ./demo")]
    Reserve(crate::reservations::ReserveArgs),
    /// Show or grant the credits that jobs spend to bid for busy cores
    #[command(after_help = "Examples:
  gridlb credits
  gridlb credits grant ada@lab 500")]
    Credits(crate::credits::CreditsArgs),
    /// Print a link that signs you in to this site's web page
    #[command(after_help = "Examples:
  gridlb dashboard
  gridlb dashboard --read-only --expires 30d")]
    Dashboard(dashboard::DashboardArgs),
    /// Stop a site from starting jobs, let it resume, or remove it
    #[command(subcommand, after_help = "Example:\n  gridlb site drain hpc")]
    Site(sites::SiteCommand),
    /// Create, list or revoke tokens for the HTTP API
    #[command(subcommand, after_help = "Example:\n  gridlb token create laptop --scope full")]
    Token(api_access::TokenCommand),
    /// Print the URL of this site's HTTP API
    ///
    /// If the site was started without --http, this opens a port that only this machine can reach.
    #[command(after_help = "Examples:
  curl -H \"Authorization: Bearer $TOKEN\" $(gridlb api)/api/v1/jobs
  gridlb api --certificate > lab.pem")]
    Api(api_access::ApiArgs),
    /// Queue a job, print its id, and return at once
    #[command(
        override_usage = "gridlb submit [OPTIONS] -- COMMAND [ARG]...\n       gridlb submit [OPTIONS] SCRIPT [ARG]...",
        after_help = "Examples:
  gridlb submit --cores 4 -- python train.py
  gridlb submit --array 1-100 --estimate 5m sweep.sh
  gridlb submit --each-line params.txt --input data --results fits fit.sh
  gridlb submit --after lab-42 --input fits --results report summarise.sh
  gridlb submit job.sbatch"
    )]
    Submit {
        #[command(flatten)]
        job: JobArgs,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Run a job, show its output as it comes, and exit with its code
    ///
    /// The job reads your standard input. Ctrl-C cancels the job. If your terminal closes, the job runs on.
    #[command(
        override_usage = "gridlb run [OPTIONS] -- COMMAND [ARG]...\n       gridlb run [OPTIONS] SCRIPT [ARG]...",
        after_help = "Examples:
  gridlb run -- python train.py
  seq 100 | gridlb run -- wc -l
  gridlb run --array 1-3 -- sh -c 'echo $GRIDLB_TASK_ID at $GRIDLB_SITE'"
    )]
    Run {
        /// Give the job no standard input, and leave yours unread
        #[arg(short = 'n', long)]
        no_stdin: bool,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Wait for jobs to end, and exit 0 only if every task succeeded
    #[command(after_help = "Example:\n  gridlb wait lab-42 lab-43 && echo done")]
    Wait(follow::WaitArgs),
    /// List the jobs submitted at this site, newest first
    #[command(after_help = "Examples:
  gridlb jobs --active
  gridlb jobs --state failed --name sweep")]
    Jobs(jobs::ListArgs),
    /// Show a job's details, and the state of each of its tasks
    #[command(after_help = "Examples:
  gridlb show lab-42
  gridlb show 42.7 --json")]
    Show(jobs::OneJobArgs),
    /// Print a job's output
    ///
    /// For an array, it prints each task's output in turn, in order of index.
    #[command(after_help = "Examples:
  gridlb logs -f lab-42
  gridlb logs --stderr lab-42.7")]
    Logs(follow::LogsArgs),
    /// Cancel jobs or tasks, whether they are waiting or running
    #[command(after_help = "Example:\n  gridlb cancel lab-42 lab-43.7")]
    Cancel(jobs::ManyJobsArgs),
    /// Run again the tasks of a job that did not succeed
    ///
    /// If the job's script, inputs or --each-line file have changed since you submitted it, choose which version to
    /// use with --as-submitted or --as-now.
    #[command(after_help = "Examples:\n  gridlb retry lab-42\n  gridlb retry lab-42 --as-now")]
    Retry(jobs::RetryArgs),
    /// Say why a job is waiting, or why it moved or failed
    ///
    /// For a waiting job, it also says when the job should start.
    #[command(after_help = "Example:\n  gridlb explain lab-42")]
    Explain(jobs::OneJobArgs),
    /// Keep jobs from starting until you release them
    ///
    /// Tasks that are running already go on.
    #[command(after_help = "Example:\n  gridlb hold lab-42")]
    Hold(jobs::ManyJobsArgs),
    /// Let held jobs start
    #[command(after_help = "Example:\n  gridlb release lab-42")]
    Release(jobs::ManyJobsArgs),
    /// Change the priority of a waiting job
    #[command(after_help = "Example:\n  gridlb priority lab-42 10")]
    Priority(jobs::PriorityArgs),
    /// Delete old jobs and their logs; the files that they made stay
    #[command(after_help = "Example:\n  gridlb prune --older-than 7d")]
    Prune(jobs::PruneArgs),
}

impl Cli {
    /// Parses a command line, and fills in the fields that clap cannot.
    pub fn read(words: &[OsString]) -> Result<Self, clap::Error> {
        let matches = crate::help::command_line().try_get_matches_from(words)?;
        let mut cli = Self::from_arg_matches(&matches)?;
        if let CliCommand::Agent(agent) | CliCommand::Start(start_stop::StartArgs { agent, .. }) =
            &mut cli.command
            && let Some((_, typed)) = matches.subcommand()
        {
            agent.typed = SavedOptions::typed(typed);
        }
        if let CliCommand::Client(ClientCommand::Submit { job, .. } | ClientCommand::Run { job, .. }) =
            &mut cli.command
        {
            // Only `--` tells a command from a script, and clap does not say whether it saw one.
            job.is_command = words.iter().rev().nth(job.words.len()).is_some_and(|word| word == "--");
        }
        Ok(cli)
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn job(line: &str) -> (bool, String) {
        let words: Vec<OsString> = line.split(' ').map(Into::into).collect();
        match Cli::read(&words).unwrap().command {
            CliCommand::Client(ClientCommand::Submit { job, .. } | ClientCommand::Run { job, .. }) => {
                (job.is_command, job.words.join(" ".as_ref()).into_string().unwrap())
            }
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn every_command_has_an_example() {
        fn check(command: &clap::Command) {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.starts_with("Example"), "{}", command.get_name());
            for subcommand in command.get_subcommands() {
                check(subcommand);
            }
        }
        check(&Cli::command());
        Cli::command().debug_assert();
    }

    #[test]
    fn all_that_follows_the_command_or_script_belongs_to_the_job() {
        assert_eq!(job("gridlb run --cores 2 -- ls --dir -- x"), (true, "ls --dir -- x".into()));
        assert_eq!(job("gridlb submit job.sh --json -h"), (false, "job.sh --json -h".into()));
        assert_eq!(job("gridlb submit job.sh -- x"), (false, "job.sh -- x".into()));
        assert_eq!(job("gridlb submit job.sh --"), (false, "job.sh --".into()));
    }
}
