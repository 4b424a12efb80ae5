//! From options to a running site, and from a signal to a clean stop.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use common::{Kit, Resources, SiteName};
use scheduler::{Config, Event, Site};
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::{Agent, Clock};
use crate::backlog::Pace;
use crate::gpus::Gpus;
use crate::links::Links;
use crate::net::{self, BadToken, Identity, Socket, Token};
use crate::settings::{BadSettings, Options, Settings};
use crate::state_dir::StateDir;
use crate::store::{self, Db, StoreError};
use crate::{cluster, http, machine};

const DEFAULT_LISTEN: &str = "[::]:7411";
/// How long a stopping agent waits for its last write.
const LAST_WRITE: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Settings(#[from] BadSettings),
    #[error(
        "cannot use {0}: {1}: check that it is a directory of yours with free space, or choose another with --dir"
    )]
    Directory(PathBuf, io::Error),
    #[error(transparent)]
    Layout(runner::LayoutError),
    #[error("{0} is another user's, or anyone may write to it: choose a directory of your own with --dir")]
    NotPrivate(PathBuf),
    #[error("another agent is running in {0}: stop it, or give this one its own --dir")]
    InUse(PathBuf),
    #[error(
        "cannot read the site's key in {0}: {1}: restore it from a backup, or join afresh from a new --dir"
    )]
    Key(PathBuf, String),
    #[error("cannot use the store {0}: {1}. It is left as it is: {next}", next = next_step(.1))]
    Store(PathBuf, StoreError),
    #[error(
        "the site in this directory is named {0}, and a name cannot change: leave out --name, or use a new --dir"
    )]
    Renamed(SiteName),
    #[error(
        "the site in this directory belongs to another grid than the token: to join that one, move this \
         directory away, or use a new --dir"
    )]
    OtherGrid,
    #[error("the host's name does not make a site name: give one with --name")]
    Nameless,
    #[error(transparent)]
    Token(#[from] BadToken),
    #[error(transparent)]
    Tokens(#[from] http::TokenError),
    #[error("cannot join: {0}{next}", next = after_failed_join(.0))]
    Join(net::Error),
    #[error(
        "cannot join: the inviting site's answer does not make this site a member: ask for a new invitation"
    )]
    BadWelcome,
    #[error(transparent)]
    Network(#[from] net::Error),
    #[error("cannot start: {0}: check this account's limits on threads and open files")]
    System(io::Error),
}

fn after_failed_join(error: &net::Error) -> &'static str {
    match error {
        net::Error::Rejected(_) => "",
        _ => {
            ": check that the inviting site runs and that UDP gets through; `gridlb doctor --join TOKEN` says how"
        }
    }
}

fn next_step(error: &StoreError) -> &'static str {
    match error {
        StoreError::Newer(_) => "run the newer gridlb",
        error if error.is_out_of_space() => "free some space",
        _ => "restore the directory from a backup, or remove the site and join afresh from a new --dir",
    }
}

/// Runs a site until SIGTERM or SIGINT. Its jobs go on after that.
pub fn run(options: Options) -> Result<(), Error> {
    // Two threads, so that one large answer cannot hold up heartbeats.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(Error::System)?;
    let result = runtime.block_on(serve(options));
    runtime.shutdown_background();
    result
}

async fn serve(options: Options) -> Result<(), Error> {
    let token: Option<Token> = options.join.as_deref().map(str::parse).transpose()?;
    let (path, settings) = (options.dir.clone(), Settings::new(options)?);
    let cores = settings.cores.unwrap_or_else(machine::cores);
    let speed = settings.speed.unwrap_or_else(machine::speed);
    // A site that runs nothing on this machine has no use for them.
    let gpus = if settings.slurm.is_some() { Some(0) } else { settings.gpus.or((cores == 0).then_some(0)) };
    let gpus = Gpus::find(gpus).await;
    let gpus = gpus.map_err(|error| settings.blame("gpus", error))?;
    let dir = StateDir::open(&path)?;
    let root = dir.root().to_owned();
    let unusable = |cause| Error::Directory(root.clone(), cause);
    let is_new = Db::is_absent(&root);
    let identity = Arc::new(dir.identity(is_new)?);
    let runner = runner::Dirs::new(&root).map_err(|error| match error {
        runner::LayoutError::Io(cause) => unusable(cause),
        refusal => Error::Layout(refusal),
    })?;
    let socket = listen(&dir, settings.listen.as_deref(), &identity).map_err(|error| match error {
        Error::Network(error) => settings.blame("listen", error).into(),
        other => other,
    })?;
    let addresses =
        if settings.advertise.is_empty() { socket.guess_addresses() } else { settings.advertise.clone() };
    let slurm = cluster::find(&settings, &runner).await?;
    if is_new {
        enter_grid(&dir, &socket, &identity, settings.name.clone(), token.as_ref()).await?;
    }

    let pace = Pace::new();
    let (db, loaded) = Db::open(&root, pace.first).map_err(|error| Error::Store(Db::path(&root), error))?;
    let grid = loaded.site.grid;
    if token.is_some_and(|token| token.grid != grid) {
        return Err(Error::OtherGrid);
    }
    let kit = slurm.as_ref().map(|slurm| cluster::kit(slurm, &settings)).unwrap_or_else(|| {
        let memory = settings.memory.unwrap_or_else(machine::memory);
        Kit::new(Resources { cores, memory, gpus: gpus.count() }, settings.labels.clone())
    });
    let offer = match &slurm {
        _ if kit.resources.cores == 0 => "0 cores".into(),
        Some(slurm) => format!("a share of {} in Slurm's partition {}", kit.resources, slurm.partition.name),
        None => kit.resources.to_string(),
    };
    let config = Config {
        kit,
        longest: slurm.as_ref().and_then(|slurm| slurm.default_time()),
        addresses: addresses.clone(),
        neighbours: settings.neighbours.clone(),
        thresholds: settings.load,
        lost_after: settings.lost_after,
        speed,
        accept_up_to: settings.accept_up_to,
        order: settings.order,
        queues: settings.rules.clone(),
        disk: settings.classes.map(|classes| classes.disk()),
        fit: settings.reservations.fit,
        planner: settings.planner,
        probe: settings.probe.is_some(),
        ..Config::default()
    };
    let clock = Clock::start();
    let mut site = Site::restore_part(
        clock.now(),
        config,
        identity.clone(),
        loaded.site,
        loaded.rows,
        scheduler::Omitted { unread: loaded.unread, roster: None },
    );
    let name = site.roster().name(site.id()).cloned();
    let name = name.ok_or_else(|| Error::Key(root.join("key"), "it is not the key of this store".into()))?;
    if settings.name.as_ref().is_some_and(|given| *given != name && given.qualified(site.id()) != name) {
        return Err(settings.blame("name", Error::Renamed(name)).into());
    }
    if let Some(mark) = loaded.behind {
        tracing::warn!(
            "the store is a copy, or has lost its last writes: unfinished jobs are held for their owners"
        );
        site.handle(clock.now(), Event::Behind(mark));
    }
    if is_new && grid != site.id() {
        // It must not be given a role before anyone has managed to dial it.
        site.handle(clock.now(), Event::Dialable(false));
    }

    let (store, writer) = store::new(db);
    let agent = Agent::new((site, grid), clock, settings, gpus, dir, (runner, slurm), store);
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::System)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::System)?;
    tracing::info!(
        "site {name} has {offer}, listens on UDP {}, and keeps its state in {}",
        socket.local_addr(),
        root.display()
    );
    let links = Links::new(agent.clone());
    let _ = agent.net.set(socket.serve(grid, links.clone()));
    if let Err(why) = &agent.trust.sandbox {
        agent.notice(
            "sandbox",
            Some(format!(
                "this site cannot confine guests ({why}), so it takes jobs only from sites named by --trust"
            )),
        );
    }

    http::start(&agent)?;
    tokio::spawn(links.prove_dialable(addresses));
    tokio::spawn(agent.clone().run_timers());
    let running = agent.clone();
    tokio::spawn(async move {
        // Nothing starts without the keeper, so no job can take a GPU that the owner is using.
        running.clone().watch_gpus().await;
        running.attend_keeper().await;
    });
    tokio::spawn(agent.clone().keep_history_bounded());
    if agent.settings.cores.is_none() && agent.slurm.is_none() {
        tokio::spawn(agent.clone().sample_other_work(cores));
    }
    let (writing, reading) = (agent.clone(), tokio::spawn(agent.clone().read_backlog(pace)));
    tokio::select! {
        error = crate::blocking(move || writer.run(&writing)) => return Err(Error::Store(Db::path(&root), error)),
        Ok(Err(error)) = reading => return Err(Error::Store(Db::path(&root), error)),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    leave(&agent).await;
    Ok(())
}

async fn leave(agent: &Arc<Agent>) {
    agent.handle(Event::Leave);
    let _ = std::fs::remove_file(agent.dir.socket());
    let _ = tokio::time::timeout(LAST_WRITE, agent.durable()).await;
    agent.net().close().await;
    let _ = tokio::time::timeout(LAST_WRITE, agent.store.read(Db::checkpoint)).await;
    tracing::info!("stopped; running jobs go on, and the next agent here adopts them");
}

/// Keeps the port of the last start where the choice is free, so that peers still find the site.
fn listen(dir: &StateDir, given: Option<&str>, identity: &Arc<Identity>) -> Result<Socket, Error> {
    let last = dir.last_listen();
    let wanted = given.or(last.as_deref()).unwrap_or(DEFAULT_LISTEN);
    let (host, port) = wanted.rsplit_once(':').unwrap_or((wanted, ""));
    let bind = |address: &str| Socket::bind(address, identity.clone());
    let socket = match last.as_deref().and_then(|last| last.rsplit_once(':')) {
        Some((_, last_port)) if port == "0" => {
            bind(&format!("{host}:{last_port}")).or_else(|_| bind(wanted))?
        }
        None if given.is_none() => bind(wanted).or_else(|_| bind(&format!("{host}:0")))?,
        _ => bind(wanted)?,
    };
    let kept = format!("{host}:{}", socket.local_addr().port());
    dir.save_listen(&kept).map_err(|cause| Error::Directory(dir.root().into(), cause))?;
    Ok(socket)
}

/// Founds a grid or joins one, and makes the store.
async fn enter_grid(
    dir: &StateDir,
    socket: &Socket,
    identity: &Identity,
    name: Option<SiteName>,
    token: Option<&Token>,
) -> Result<(), Error> {
    let name = name.or_else(|| machine::host_name().parse().ok()).ok_or(Error::Nameless)?;
    let (site, rows) = match token {
        None => {
            tracing::info!("founding a grid: let other sites in with `gridlb invite`");
            scheduler::founding_rows(identity, name, std::time::SystemTime::now().into())
        }
        Some(token) => {
            let records = socket.join(token, name).await.map_err(Error::Join)?;
            scheduler::joining_rows(identity, token.grid, records).ok_or(Error::BadWelcome)?
        }
    };
    Db::create(dir.root(), site, rows).map_err(|error| Error::Store(Db::path(dir.root()), error))
}
