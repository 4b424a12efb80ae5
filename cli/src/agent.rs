//! `gridlb agent`: sets up logging and hands over to the daemon.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use common::{SiteName, Speed, limits};
use site_agent::StateDir;
use tracing_subscriber::filter::LevelFilter;

use crate::args::{Cli, CliCommand};
use crate::saved_options::{SavedOptions, UnsetOption};
use crate::state_dir::{self, MachineIdentity};

/// The options of `gridlb agent`, which `gridlb start` takes too.
#[derive(Debug, clap::Args)]
pub struct AgentArgs {
    /// The site's name [default: the host's name]
    #[arg(long)]
    name: Option<SiteName>,
    /// The UDP address on which to listen for other sites. Port 0 picks a free port, and later starts reuse it
    /// [default: port 7411 on all addresses]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// An address at which other sites reach this one (repeatable)
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Vec<String>,
    /// Give jobs exactly this many cores; with 0, no job runs here [default: the machine's cores, less what its
    /// other work uses]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=i64::from(limits::CORES)))]
    cores: Option<u32>,
    /// Give jobs this much memory, such as 64G [default: the machine's, or its cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = api::size::parse)]
    memory: Option<u64>,
    /// Give jobs this many GPUs [default: those that nvidia-smi finds, within CUDA_VISIBLE_DEVICES]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=i64::from(limits::GPUS)))]
    gpus: Option<u32>,
    /// How fast one core is, where 1 is a typical one [default: measure it]
    #[arg(long, value_name = "X", value_parser = site_agent::parse_speed)]
    speed: Option<Speed>,
    /// Accept a job from another site only if the load here would stay at or under this percentage [default: 100]
    #[arg(long, value_name = "PERCENT", value_parser = site_agent::parse_percentage)]
    accept_up_to: Option<u32>,
    /// A property of this site, which jobs can ask for with --require (repeatable)
    #[arg(long = "label", value_name = "K=V", value_parser = crate::submit::label)]
    labels: Vec<(String, String)>,
    /// Join a grid, with a token from `gridlb invite`
    #[arg(long, value_name = "TOKEN", env = "GRIDLB_JOIN", hide_env_values = true)]
    join: Option<String>,
    /// A site to ask directly for free cores when this one is full (repeatable) [default: the nearest few]
    #[arg(long = "neighbour", alias = "neighbor", value_name = "NAME")]
    neighbours: Vec<SiteName>,
    /// A folder that other sites mount too, such as an NFS share. Their jobs may read and write there (repeatable)
    #[arg(long, value_name = "PATH")]
    share: Vec<PathBuf>,
    /// Run the jobs that come from that site as if they were local, without a sandbox (repeatable)
    #[arg(long, value_name = "SITE")]
    trust: Vec<SiteName>,
    /// Whether other sites' jobs may connect to other machines [default: on]
    #[arg(long, value_name = "on|off", value_parser = site_agent::parse_switch)]
    guest_network: Option<bool>,
    /// A TCP port of this machine that other sites' jobs may reach, such as a licence server's (repeatable)
    #[arg(long = "guest-port", value_name = "PORT", value_parser = site_agent::parse_port)]
    guest_ports: Vec<u16>,
    /// The share that other sites' jobs together may take of the disk space that would be free without them
    /// [default: 50]
    #[arg(long, value_name = "PERCENT", value_parser = site_agent::parse_disk_share)]
    guest_disk: Option<u8>,
    /// Whether other sites' jobs are suspended when this site's own wait for their cores [default: on]
    #[arg(long, value_name = "on|off", value_parser = site_agent::parse_switch)]
    suspend_guests: Option<bool>,
    /// Whether to keep this machine from falling asleep while jobs run on it [default: on]
    #[arg(long, value_name = "on|off", value_parser = site_agent::parse_switch)]
    keep_awake: Option<bool>,
    /// Serve the HTTP API at this address, to clients with a token. It uses TLS unless the address is loopback
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// How to write the log on stderr
    #[arg(long, value_name = "FORMAT", env = "GRIDLB_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// Run this site's jobs through Slurm; this machine must be a login node. --cores then limits how many of the
    /// cluster's cores they use [default: 64]
    #[arg(long)]
    slurm: bool,
    /// The Slurm partition to submit to [default: the cluster's]
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
    /// The Slurm account to charge [default: yours]
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Forget an option that an earlier start gave, such as `share`, or one of its values, such as `trust=lab`
    /// (repeatable)
    #[arg(long, value_name = "OPTION[=VALUE]")]
    unset: Vec<UnsetOption>,
    /// Forget all the options that earlier starts gave
    #[arg(long, conflicts_with = "unset")]
    reset: bool,
    /// Leave the terminal's session, so that its hang-up and Ctrl-C do not reach the agent
    #[arg(long, hide = true)]
    detach: bool,
    /// The options above that were given on this command line, in the form in which they are saved.
    #[arg(skip)]
    pub typed: SavedOptions,
}

impl AgentArgs {
    /// Returns the invitation from `--join` or `GRIDLB_JOIN`, if there is one.
    pub fn token(&self) -> Result<Option<String>> {
        match self.join.as_deref().map(str::trim) {
            // Compose files and units set a variable to nothing where they mean to leave it out.
            Some("") if std::env::var_os("GRIDLB_JOIN").is_some() => Ok(None),
            // This is most likely a `$(gridlb invite)` that failed. Going on would found a second grid.
            Some("") => {
                bail!("the token for --join is empty: get one with `gridlb invite` at a site of the grid")
            }
            token => Ok(token.map(Into::into)),
        }
    }

    /// Chooses the state directory. `given` is the value of `--dir`.
    pub fn dir(&self, given: Option<PathBuf>) -> Result<PathBuf> {
        if self.token()?.is_some() { state_dir::own_or_new(given) } else { state_dir::own(given) }
    }

    /// Returns the options that are saved in `dir`, with the changes that this command line makes.
    pub fn options_in_force(&self, dir: &Path) -> Result<SavedOptions> {
        let saved = if self.reset { SavedOptions::default() } else { SavedOptions::load(dir)? };
        saved.with_changes(&self.typed, &self.unset)
    }

    /// Parses the options in force, as if they had all been typed.
    fn with_saved_options(&self, dir: &Path) -> Result<Self> {
        if StateDir::has_site(dir) {
            // The options in another user's directory, or in a newer release's, must not be read.
            StateDir::prepare(dir)?;
        }
        let mut words: Vec<OsString> = vec!["gridlb".into(), "agent".into()];
        words.extend(self.options_in_force(dir)?.words());
        let line = Cli::read(&words).context("cannot use the kept options: give them again, with --reset")?;
        let CliCommand::Agent(args) = line.command else { unreachable!("the second word is `agent`") };
        Ok(Self { join: self.join.clone(), detach: self.detach, ..args })
    }
}

/// How the agent writes its log.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    /// One JSON object on each line
    Json,
}

pub fn agent(dir: Option<PathBuf>, typed: AgentArgs) -> Result<ExitCode> {
    let prepared = typed.dir(dir).and_then(|dir| Ok((typed.with_saved_options(&dir)?, dir)));
    let format = prepared.as_ref().map_or(typed.log_format, |(args, _)| args.log_format);
    let log = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(log_level()?)
        .with_target(false)
        // Otherwise the library would report a closed stderr on stderr, and panic.
        .log_internal_errors(false);
    match format {
        LogFormat::Text => log.with_ansi(console::colors_enabled_stderr()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    match (prepared.and_then(|(args, dir)| run(dir, args)), format) {
        // Whatever collects the log must be able to read why the agent gave up.
        (Err(error), LogFormat::Json) => {
            tracing::error!("{error}");
            Ok(ExitCode::FAILURE)
        }
        (result, _) => result,
    }
}

fn run(dir: PathBuf, args: AgentArgs) -> Result<ExitCode> {
    if args.detach {
        // This fails only for the leader of a process group, and `start` never makes the agent one.
        let _ = rustix::process::setsid();
    }
    tracing::info!("options in force: {}", args.typed);
    let options = site_agent::Options {
        dir,
        join: args.token()?,
        name: args.name,
        listen: args.listen,
        advertise: args.advertise,
        cores: args.cores,
        memory: args.memory,
        gpus: args.gpus,
        speed: args.speed,
        accept_up_to: args.accept_up_to,
        labels: args.labels,
        neighbours: args.neighbours,
        share: args.share,
        trust: args.trust,
        guest_network: args.guest_network,
        guest_ports: args.guest_ports,
        guest_disk: args.guest_disk,
        suspend_guests: args.suspend_guests,
        keep_awake: args.keep_awake,
        http: args.http,
        slurm: args.slurm,
        partition: args.partition,
        account: args.account,
        config: args.config,
    };
    site_agent::run(options, |dir| {
        args.typed.save(dir);
        MachineIdentity::this().record(dir);
    })?;
    Ok(ExitCode::SUCCESS)
}

fn log_level() -> Result<LevelFilter> {
    match std::env::var("GRIDLB_LOG").unwrap_or_default().as_str() {
        "" => Ok(LevelFilter::INFO),
        level => level
            .parse()
            .map_err(|_| anyhow!("GRIDLB_LOG is {level:?}: set it to error, warn, info, debug or trace")),
    }
}
