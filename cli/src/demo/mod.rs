//! `gridlb demo`: floods one site of a real grid, kills the master, and checks that no task suffered.

mod display;
mod grid;
mod job;
mod teardown;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use api::{JobRef, JobSummary, Role, Scope, WaitQuery, duration};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use self::display::DemoDisplay;
use self::grid::{CORES, DemoGrid};
use self::job::{DemoReport, TakeoverTiming};
use crate::dashboard::{self, SignInLink};
use crate::output::{self, OutputFormat, text};

/// The old master stays down for long enough to show the grid at work without it.
const DOWN_TIME: Duration = Duration::from_secs(2);
/// The most that any one step may take, on however slow a machine.
const STEP_TIMEOUT: Duration = Duration::from_secs(45);

/// The options of `gridlb demo`.
#[derive(Debug, clap::Args)]
pub struct DemoArgs {
    /// How many sites to start, from 2 to 32
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(2..=32))]
    sites: u32,
    /// Leave the grid running, to try commands and the dashboard on it
    #[arg(long)]
    keep: bool,
    /// Take down a grid that --keep left running, and delete its directory
    #[arg(long, value_name = "DIR", conflicts_with_all = ["sites", "keep", "json"])]
    stop: Option<PathBuf>,
    #[command(flatten)]
    format: OutputFormat,
}

pub async fn demo(args: DemoArgs) -> Result<ExitCode> {
    if let Some(root) = &args.stop {
        teardown::take_down(root).await?;
        output::notice(format!("stopped the grid and deleted {}", root.display()));
        return Ok(ExitCode::SUCCESS);
    }
    // Listening before anything exists means that no signal can skip the teardown.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;

    let grid = DemoGrid::new(args.sites)?;
    let display = DemoDisplay::new(args.format);
    let ending = tokio::select! {
        report = run_scenario(&grid, &display) => Ok(report),
        _ = interrupt.recv() => Err(130),
        _ = terminate.recv() => Err(143),
        _ = hangup.recv() => Err(129),
    };
    drop(display);

    let kept = args.keep && matches!(ending, Ok(Ok(_)));
    let taken_down = if kept { Ok(()) } else { grid.take_down().await };
    let is_taken_down = taken_down.inspect_err(output::error).is_ok();
    let mut report = match ending {
        Ok(report) => report?,
        Err(code) => return Ok(code.into()),
    };
    report.kept = kept.then(|| grid.root.clone());
    args.format.print(&report)?;
    Ok(if is_taken_down && report.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn run_scenario(grid: &DemoGrid, display: &DemoDisplay) -> Result<DemoReport> {
    let sites = grid.sites.len();
    display.say(&format!("Starting {sites} agents of {CORES} cores each, in {}", text::path(&grid.root)));
    grid.form().await?;

    let home = grid.submit_site();
    let link = SignInLink::new(&home.client, Scope::Full, dashboard::DEFAULT_LIFETIME, None).await?;
    display.say(&format!("Watch it in a browser: {}", link.url));
    let began = Instant::now();
    let id = home.client.submit(&job::job(grid)?).await?.id;
    display.say(&format!("Submitted {id} at {}: {} tasks of one second each", home.name, job::tasks(grid)));

    let finish = poll_until("the tasks to end", Duration::from_millis(1), async || {
        Ok(progress(grid, &id, 1000).await.filter(|job| job.state.has_ended()).map(|_| began.elapsed()))
    });
    let (took, takeover) = tokio::select! {
        result = async { tokio::try_join!(finish, kill_and_restart_master(grid, display, &id)) } => result?,
        never = display.watch(grid, &id) => match never {},
    };
    display.finish(grid, &id).await;
    job::verify(grid, id, took, takeover, link.url).await
}

/// Kills the master a third of the way through, and brings it back.
async fn kill_and_restart_master(
    grid: &DemoGrid,
    display: &DemoDisplay,
    id: &JobRef,
) -> Result<TakeoverTiming> {
    let victim = poll_until("the work to spread", Duration::from_millis(50), async || {
        let due = progress(grid, id, 0).await.is_some_and(|job| job.counts.ended() * 3 >= job.counts.total());
        let master = grid.submit_site().status().await?.and_then(|status| status.master);
        if !due {
            return Ok(None);
        }
        Ok(grid.sites.iter().find(|site| Some(&site.name) == master.as_ref()))
    })
    .await?;

    display.say(&format!("Killing the master, {}, with SIGKILL", victim.name));
    let killed = Instant::now();
    victim.kill()?;
    let mut successor = None;
    for site in grid.sites.iter().filter(|site| site.name != victim.name) {
        let follows = poll_until("a new master", Duration::from_millis(2), async || {
            Ok(site.status().await?.and_then(|status| status.master).filter(|master| *master != victim.name))
        });
        successor = Some(follows.await?);
    }
    let seconds = killed.elapsed().as_secs_f64();
    let to = successor.context("no site survived")?;
    display.say(&format!("{to} took over: every survivor followed it within {}", duration::show(seconds)));

    sleep(DOWN_TIME).await;
    display.say(&format!("Restarting {}", victim.name));
    grid.start(victim, None)?;
    let role = poll_until("the old master to return", Duration::from_millis(20), async || {
        let status = victim.status().await?;
        Ok(status
            .filter(|status| status.master.is_some() && status.role != Role::Master)
            .map(|status| status.role))
    })
    .await?;
    display.say(&format!("{} is back as a {role}", victim.name));
    Ok(TakeoverTiming { from: victim.name.clone(), to, seconds })
}

async fn progress(grid: &DemoGrid, id: &JobRef, timeout_ms: u64) -> Option<JobSummary> {
    grid.submit_site().client.wait(id, &WaitQuery { timeout_ms: Some(timeout_ms) }).await.ok()
}

/// Calls `ask` again after each `pause`, until it has an answer. `what` names the wait in the error.
async fn poll_until<T>(what: &str, pause: Duration, ask: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    let asking = async {
        loop {
            if let Some(answer) = ask().await? {
                return Ok(answer);
            }
            sleep(pause).await;
        }
    };
    match tokio::time::timeout(STEP_TIMEOUT, asking).await {
        Ok(answer) => answer,
        Err(_) => {
            bail!("the demo waited {STEP_TIMEOUT:?} for {what}: try fewer --sites, or a quieter machine")
        }
    }
}
