//! `gridlb demo`: floods one site of a real grid, kills the master, and checks that no task suffered.

mod flood;
mod grid;
mod teardown;
mod view;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use api::{JobRef, JobSummary, Role, Scope, WaitQuery, duration};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use self::flood::{Takeover, Verdict};
use self::grid::{CORES, Grid};
use self::view::View;
use crate::dashboard::{self, Link};
use crate::output::{self, Format, text};

/// Long enough to see the grid at work without its old master.
const DOWN_TIME: Duration = Duration::from_secs(2);
/// The most that any one step may take, on however slow a machine.
const STEP_LIMIT: Duration = Duration::from_secs(45);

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
    format: Format,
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

    let grid = Grid::new(args.sites)?;
    let view = View::new(args.format);
    let ending = tokio::select! {
        verdict = play(&grid, &view) => Ok(verdict),
        _ = interrupt.recv() => Err(130),
        _ = terminate.recv() => Err(143),
        _ = hangup.recv() => Err(129),
    };
    drop(view);

    let kept = args.keep && matches!(ending, Ok(Ok(_)));
    let taken_down = if kept { Ok(()) } else { grid.take_down().await };
    let clean = taken_down.inspect_err(output::error).is_ok();
    let mut verdict = match ending {
        Ok(verdict) => verdict?,
        Err(code) => return Ok(code.into()),
    };
    verdict.kept = kept.then(|| grid.root.clone());
    args.format.print(&verdict)?;
    Ok(if clean && verdict.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn play(grid: &Grid, view: &View) -> Result<Verdict> {
    let sites = grid.sites.len();
    view.say(&format!("Starting {sites} agents of {CORES} cores each, in {}", text::path(&grid.root)));
    grid.form().await?;

    let home = grid.flooded();
    let link = Link::new(&home.client, Scope::Full, dashboard::LIFE, None).await?;
    view.say(&format!("Watch it in a browser: {}", link.url));
    let began = Instant::now();
    let id = home.client.submit(&flood::job(grid)?).await?.id;
    view.say(&format!("Submitted {id} at {}: {} tasks of one second each", home.name, flood::tasks(grid)));

    let finish = until("the tasks to end", Duration::from_millis(1), async || {
        Ok(progress(grid, &id, 1000).await.filter(|job| job.state.has_ended()).map(|_| began.elapsed()))
    });
    let (took, takeover) = tokio::select! {
        result = async { tokio::try_join!(finish, crash(grid, view, &id)) } => result?,
        never = view.watch(grid, &id) => match never {},
    };
    view.finish(grid, &id).await;
    flood::judge(grid, id, took, takeover, link.url).await
}

/// Kills the master a third of the way through, and brings it back.
async fn crash(grid: &Grid, view: &View, id: &JobRef) -> Result<Takeover> {
    let victim = until("the work to spread", Duration::from_millis(50), async || {
        let due = progress(grid, id, 0).await.is_some_and(|job| job.counts.ended() * 3 >= job.counts.total());
        let master = grid.flooded().status().await?.and_then(|status| status.master).filter(|_| due);
        Ok(grid.sites.iter().find(|site| Some(&site.name) == master.as_ref()))
    })
    .await?;

    view.say(&format!("Killing the master, {}, with SIGKILL", victim.name));
    let killed = Instant::now();
    victim.kill()?;
    let mut successor = None;
    for site in grid.sites.iter().filter(|site| site.name != victim.name) {
        let follows = until("a new master", Duration::from_millis(2), async || {
            Ok(site.status().await?.and_then(|status| status.master).filter(|master| *master != victim.name))
        });
        successor = Some(follows.await?);
    }
    let seconds = killed.elapsed().as_secs_f64();
    let to = successor.context("no site survived")?;
    view.say(&format!("{to} took over: every survivor followed it within {}", duration::show(seconds)));

    sleep(DOWN_TIME).await;
    view.say(&format!("Restarting {}", victim.name));
    grid.start(victim, None)?;
    let role = until("the old master to return", Duration::from_millis(20), async || {
        let status = victim.status().await?;
        Ok(status
            .filter(|status| status.master.is_some() && status.role != Role::Master)
            .map(|status| status.role))
    })
    .await?;
    view.say(&format!("{} is back as a {role}", victim.name));
    Ok(Takeover { from: victim.name.clone(), to, seconds })
}

async fn progress(grid: &Grid, id: &JobRef, timeout_ms: u64) -> Option<JobSummary> {
    grid.flooded().client.wait(id, &WaitQuery { timeout_ms: Some(timeout_ms) }).await.ok()
}

/// Asks again after each `pause`, until there is an answer.
async fn until<T>(what: &str, pause: Duration, ask: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    let asking = async {
        loop {
            if let Some(answer) = ask().await? {
                return Ok(answer);
            }
            sleep(pause).await;
        }
    };
    match tokio::time::timeout(STEP_LIMIT, asking).await {
        Ok(answer) => answer,
        Err(_) => bail!("the demo waited {STEP_LIMIT:?} for {what}: try fewer --sites, or a quieter machine"),
    }
}
