//! A core over a real store in a temporary directory, for tests that drive one part alone.

use std::sync::Arc;
use std::time::SystemTime;

use runner::KeeperDirs;
use scheduler::{Site, SiteConfig};

use super::{AgentClock, AgentCore};
use crate::disk::StateDir;
use crate::logging::LogQueue;
use crate::net::SiteIdentity;
use crate::store::{self, Db};

/// A site named `home` that is alone in its grid. It has no network, no keeper and no effect handler.
pub struct TestCore {
    pub core: Arc<AgentCore>,
    pub dir: Arc<StateDir>,
    pub keeper_dirs: KeeperDirs,
}

impl TestCore {
    pub fn new() -> Self {
        let path = std::env::temp_dir().join(format!("gridlb-core-{}", uuid::Uuid::new_v4()));
        let dir = Arc::new(StateDir::open(&path).unwrap());
        let keeper_dirs = dir.create_folders().unwrap();
        let identity = Arc::new(SiteIdentity::generate());
        let (site_row, rows) =
            scheduler::founding_rows(&*identity, "home".parse().unwrap(), SystemTime::now().into());
        Db::create(dir.root(), site_row, rows).unwrap();
        let (db, loaded) = Db::open(dir.root(), 1).unwrap();
        let clock = AgentClock::start();
        let site = Site::restore(clock.now(), SiteConfig::default(), identity, loaded.site, loaded.rows);
        let (store, writer) = store::new(db);
        let core = AgentCore::new(site, clock, store, LogQueue::start().unwrap());
        let (source, dirs) = (core.clone(), keeper_dirs.clone());
        std::thread::spawn(move || writer.run(&*source, &dirs));
        Self { core, dir, keeper_dirs }
    }
}

impl Drop for TestCore {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(self.dir.root());
    }
}
