//! Turns options into a running site, and a signal into a clean stop.

mod error;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use common::SiteName;
use scheduler::{Event, OmittedRows, Site, SiteConfig};
use tokio::signal::unix::{SignalKind, signal};

pub use self::error::Error;
use crate::agent::{Agent, AgentSetup};
use crate::core::{AgentClock, AgentCore, QueueLoadPace};
use crate::disk::StateDir;
use crate::logging::LogQueue;
use crate::net::{InvitationToken, LateBoundNetwork, SiteIdentity, SiteSocket};
use crate::resources::{self, Hardware, SiteResources};
use crate::settings::{Options, Settings};
use crate::store::{self, Db, LoadedState, StoreWriter};
use crate::{blocking, http, machine};

const DEFAULT_LISTEN: &str = "[::]:7411";
/// How long a stopping agent waits for its last write.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs a site until SIGTERM or SIGINT. Its jobs go on after that.
///
/// `accepted` is given the state directory once the options have proved good, and before anyone is answered.
pub fn run(options: Options, accepted: impl FnOnce(&Path)) -> Result<(), Error> {
    // There are two threads, so that one large answer cannot hold up heartbeats.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(Error::System)?;
    let result = runtime.block_on(serve(options, accepted));
    runtime.shutdown_background();
    result
}

async fn serve(options: Options, accepted: impl FnOnce(&Path)) -> Result<(), Error> {
    let pace = QueueLoadPace::from_env();
    let PreparedSite { setup, writer, socket, addresses } = prepare(options, pace).await?;
    accepted(setup.dir.root());
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::System)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::System)?;
    let net = setup.net.clone();
    let agent = Agent::new(setup);
    net.set(socket.serve(agent.grid, agent.peers.clone()));
    http::start(&agent)?;
    tokio::spawn(agent.peers.clone().check_reachability(addresses));
    agent.spawn_background_tasks();
    let reading = tokio::spawn(agent.core.clone().read_backlog(pace));
    let (core, keeper_dirs) = (agent.core.clone(), agent.keeper_dirs.clone());
    let writing = blocking(move || writer.run(&*core, &keeper_dirs));
    tokio::select! {
        error = writing => return Err(Error::store(agent.dir.root(), error)),
        Ok(Err(error)) = reading => return Err(Error::store(agent.dir.root(), error)),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    shut_down(&agent, &net).await;
    Ok(())
}

/// A site that is in its grid, and has yet to answer anyone.
struct PreparedSite {
    setup: AgentSetup,
    writer: StoreWriter,
    socket: SiteSocket,
    /// The addresses at which other sites should dial this one.
    addresses: Vec<String>,
}

async fn prepare(options: Options, pace: QueueLoadPace) -> Result<PreparedSite, Error> {
    let token: Option<InvitationToken> = options.join.as_deref().map(str::parse).transpose()?;
    let path = options.dir.clone();
    let settings = Settings::new(options)?;
    let hardware = Hardware::find(&settings).await?;
    let dir = StateDir::open(&path)?;
    let root = dir.root().to_owned();
    runner::KeeperDirs::make_room(&root);
    let open_store = || Db::open(&root, pace.first).map_err(|error| Error::store(&root, error));
    // This comes before anything is written, so that a directory whose store is refused stays as it is.
    let store = (!Db::is_absent(&root)).then(open_store).transpose()?;
    let is_new = store.is_none();

    let keeper_dirs = dir.create_folders()?;
    let identity = Arc::new(dir.identity(is_new)?);
    let socket = listen(&dir, settings.listen.as_deref(), &identity).map_err(|error| match error {
        Error::Network(error) => settings.blame("listen", error).into(),
        other => other,
    })?;
    let addresses =
        if settings.advertise.is_empty() { socket.guess_addresses() } else { settings.advertise.clone() };
    let slurm = resources::find_cluster(&settings, &keeper_dirs).await?;
    let resources = SiteResources::new(&settings, hardware, slurm);
    if is_new {
        enter_grid(&dir, &socket, &identity, settings.name.clone(), token.as_ref()).await?;
    }
    let (db, loaded) = store.map_or_else(open_store, Ok)?;
    let grid = loaded.site.grid;
    if token.is_some_and(|token| token.grid != grid) {
        return Err(Error::OtherGrid(root));
    }

    let clock = AgentClock::start();
    let mut site = restore(clock, resources.site_config(&settings, addresses.clone()), identity, loaded);
    let name = own_name(&site, &settings, &root)?;
    if is_new && grid != site.id() {
        // It must not be given a role before anyone has managed to dial it.
        site.handle(clock.now(), Event::Reachability(common::Reachability::OutboundOnly));
    }
    let (port, place) = (socket.local_addr(), root.display());
    tracing::info!("site {name} has {resources}, listens on UDP {port}, and keeps its state in {place}");
    let (store, writer) = store::new(db);
    let core = AgentCore::new(site, clock, store, LogQueue::start().map_err(Error::System)?);
    let (settings, dir) = (Arc::new(settings), Arc::new(dir));
    let setup =
        AgentSetup { core, grid, settings, resources, dir, keeper_dirs, net: LateBoundNetwork::default() };
    Ok(PreparedSite { setup, writer, socket, addresses })
}

fn restore(clock: AgentClock, config: SiteConfig, identity: Arc<SiteIdentity>, loaded: LoadedState) -> Site {
    let omitted = OmittedRows { unread: loaded.unread, roster: None };
    let mut site = Site::restore_part(clock.now(), config, identity, loaded.site, loaded.rows, omitted);
    if let Some(position) = loaded.behind {
        tracing::warn!(
            "the store is a copy, or has lost its last writes: unfinished jobs are held for their owners"
        );
        site.handle(clock.now(), Event::Behind(position));
    } else if loaded.has_rebooted {
        site.wait_for_peer_check();
    }
    site
}

/// Returns what the roster calls this site, which the settings must not contradict.
fn own_name(site: &Site, settings: &Settings, root: &Path) -> Result<SiteName, Error> {
    let name = site.roster().name(site.id()).cloned();
    let name = name.ok_or_else(|| Error::Key(root.join("key"), "it is not the key of this store".into()))?;
    if settings.name.as_ref().is_some_and(|given| *given != name && given.qualified(site.id()) != name) {
        return Err(settings.blame("name", Error::Renamed(name)).into());
    }
    Ok(name)
}

async fn shut_down(agent: &Agent, net: &LateBoundNetwork) {
    agent.core.handle(Event::Leave);
    let _ = std::fs::remove_file(agent.dir.socket());
    let _ = tokio::time::timeout(LAST_WRITE_TIMEOUT, agent.core.durable()).await;
    net.close().await;
    let _ = tokio::time::timeout(LAST_WRITE_TIMEOUT, agent.core.store.read(Db::erase_old_runs)).await;
    tracing::info!("stopped; running jobs go on, and the next agent here adopts them");
}

/// Keeps the port of the last start where the choice is free, so that peers still find the site.
fn listen(dir: &StateDir, given: Option<&str>, identity: &Arc<SiteIdentity>) -> Result<SiteSocket, Error> {
    let last = dir.last_listen();
    let wanted = given.or(last.as_deref()).unwrap_or(DEFAULT_LISTEN);
    let (host, port) = wanted.rsplit_once(':').unwrap_or((wanted, ""));
    let bind = |address: &str| SiteSocket::bind(address, identity.clone());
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
    socket: &SiteSocket,
    identity: &SiteIdentity,
    name: Option<SiteName>,
    token: Option<&InvitationToken>,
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
