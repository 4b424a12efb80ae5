//! From options to a running site, and from a signal to a clean stop.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use common::SiteName;
use scheduler::{Event, OmittedRows, Site, SiteConfig};
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::{Agent, Clock, Parts};
use crate::backlog::Pace;
use crate::links::Links;
use crate::net::{Identity, Socket, Token};
use crate::offer::{Hardware, Offer};
use crate::settings::{Options, Settings};
use crate::state_dir::StateDir;
use crate::store::{self, Db, Loaded, Writer};
use crate::{Error, blocking, cluster, http, machine};

const DEFAULT_LISTEN: &str = "[::]:7411";
/// How long a stopping agent waits for its last write.
const LAST_WRITE: Duration = Duration::from_secs(2);

/// Runs a site until SIGTERM or SIGINT. Its jobs go on after that.
///
/// `accepted` is given the state directory once the options have proved good, and before anyone is answered.
pub fn run(options: Options, accepted: impl FnOnce(&Path)) -> Result<(), Error> {
    // Two threads, so that one large answer cannot hold up heartbeats.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(Error::System)?;
    let result = runtime.block_on(serve(options, accepted));
    runtime.shutdown_background();
    result
}

async fn serve(options: Options, accepted: impl FnOnce(&Path)) -> Result<(), Error> {
    let pace = Pace::new();
    let Prepared { agent, writer, socket, addresses } = prepare(options, pace).await?;
    accepted(agent.dir.root());
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::System)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::System)?;
    let links = Links::new(agent.clone());
    let _ = agent.net.set(socket.serve(agent.grid, links.clone()));
    agent.warn_without_sandbox();
    http::start(&agent)?;
    tokio::spawn(links.prove_dialable(addresses));
    spawn_duties(&agent);
    let (writing, reading) = (agent.clone(), tokio::spawn(agent.clone().read_backlog(pace)));
    tokio::select! {
        error = blocking(move || writer.run(&writing)) => return Err(Error::store(agent.dir.root(), error)),
        Ok(Err(error)) = reading => return Err(Error::store(agent.dir.root(), error)),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    leave(&agent).await;
    Ok(())
}

/// A site that is in its grid, and has yet to answer anyone.
struct Prepared {
    agent: Arc<Agent>,
    writer: Writer,
    socket: Socket,
    /// Where others should dial it.
    addresses: Vec<String>,
}

async fn prepare(options: Options, pace: Pace) -> Result<Prepared, Error> {
    let token: Option<Token> = options.join.as_deref().map(str::parse).transpose()?;
    let (path, settings) = (options.dir.clone(), Settings::new(options)?);
    let hardware = Hardware::find(&settings).await?;
    let dir = StateDir::open(&path)?;
    let root = dir.root().to_owned();
    runner::KeeperDirs::make_room(&root);
    let open_store = || Db::open(&root, pace.first).map_err(|error| Error::store(&root, error));
    // Before all that writes, so that a directory whose store is refused stays as it is.
    let store = (!Db::is_absent(&root)).then(open_store).transpose()?;
    let is_new = store.is_none();

    let runner = dir.furnish()?;
    let identity = Arc::new(dir.identity(is_new)?);
    let socket = listen(&dir, settings.listen.as_deref(), &identity).map_err(|error| match error {
        Error::Network(error) => settings.blame("listen", error).into(),
        other => other,
    })?;
    let addresses =
        if settings.advertise.is_empty() { socket.guess_addresses() } else { settings.advertise.clone() };
    let offer = Offer::new(&settings, hardware, cluster::find(&settings, &runner).await?);
    if is_new {
        enter_grid(&dir, &socket, &identity, settings.name.clone(), token.as_ref()).await?;
    }
    let (db, loaded) = store.map_or_else(open_store, Ok)?;
    let grid = loaded.site.grid;
    if token.is_some_and(|token| token.grid != grid) {
        return Err(Error::OtherGrid(root));
    }

    let clock = Clock::start();
    let mut site = restore(clock, offer.config(&settings, addresses.clone()), identity, loaded);
    let name = own_name(&site, &settings, &root)?;
    if is_new && grid != site.id() {
        // It must not be given a role before anyone has managed to dial it.
        site.handle(clock.now(), Event::Reachability(common::Reachability::OutboundOnly));
    }
    let (port, place) = (socket.local_addr(), root.display());
    tracing::info!("site {name} has {offer}, listens on UDP {port}, and keeps its state in {place}");
    let (store, writer) = store::new(db);
    let agent = Agent::new(Parts { site, grid, clock, settings, offer, dir, runner, store });
    Ok(Prepared { agent, writer, socket, addresses })
}

fn restore(clock: Clock, config: SiteConfig, identity: Arc<Identity>, loaded: Loaded) -> Site {
    let omitted = OmittedRows { unread: loaded.unread, roster: None };
    let mut site = Site::restore_part(clock.now(), config, identity, loaded.site, loaded.rows, omitted);
    if let Some(position) = loaded.behind {
        tracing::warn!(
            "the store is a copy, or has lost its last writes: unfinished jobs are held for their owners"
        );
        site.handle(clock.now(), Event::Behind(position));
    } else if loaded.has_rebooted {
        site.await_a_witness();
    }
    site
}

/// What the roster calls this site, which the settings must not contradict.
fn own_name(site: &Site, settings: &Settings, root: &Path) -> Result<SiteName, Error> {
    let name = site.roster().name(site.id()).cloned();
    let name = name.ok_or_else(|| Error::Key(root.join("key"), "it is not the key of this store".into()))?;
    if settings.name.as_ref().is_some_and(|given| *given != name && given.qualified(site.id()) != name) {
        return Err(settings.blame("name", Error::Renamed(name)).into());
    }
    Ok(name)
}

/// Starts the work that goes on for as long as the agent does.
fn spawn_duties(agent: &Arc<Agent>) {
    tokio::spawn(agent.clone().run_timers());
    let running = agent.clone();
    tokio::spawn(async move {
        running.resume_stdin().await;
        // Nothing starts without the keeper, so no job can take a GPU that the owner is using.
        running.clone().watch_gpus().await;
        running.attend_keeper().await;
    });
    tokio::spawn(agent.clone().keep_history_bounded());
    if agent.settings.cores.is_none() && agent.slurm.is_none() {
        tokio::spawn(agent.clone().sample_other_work(machine::cores()));
    }
}

async fn leave(agent: &Arc<Agent>) {
    agent.handle(Event::Leave);
    let _ = std::fs::remove_file(agent.dir.socket());
    let _ = tokio::time::timeout(LAST_WRITE, agent.durable()).await;
    agent.net().close().await;
    let _ = tokio::time::timeout(LAST_WRITE, agent.store.read(Db::erase_old_runs)).await;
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
    Db::create(dir.root(), site, rows).map_err(|error| Error::store(dir.root(), error))
}
