//! Brings an ended run's long output and created files home, before its task counts as ended.

mod fetch;
mod landing;
mod output_files;
mod paths;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::cause::LossCause;
use common::{Channel, JobNo, SiteId, Ticket};
use runner::{Account, KeeperDirs};
use scheduler::{CollectResults, Event, FetchedResults, Job};
use tokio::sync::{Semaphore, watch};

use self::fetch::{FetchError, ResultsFetch};
use self::landing::discard_staged;
use self::paths::results_dir;
pub use self::paths::{make_dir, results_place, superseded_place};
use crate::core::AgentCore;
use crate::disk::{StateDir, fs_timeout};
use crate::settings::Settings;
use crate::transfer::{FIRST_RETRY_DELAY, TransferClient};
use crate::users::AccountCache;
use crate::{blocking, lock};

/// Each site has a limit of its own, so that a slow one holds up no other.
const MAX_FETCHES_PER_SITE: usize = 8;
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const CHANNELS: [Channel; 2] = [Channel::Stdout, Channel::Stderr];

/// Fetches the results of this site's tasks, and puts them in their place.
pub struct ResultsCollector {
    core: Arc<AgentCore>,
    settings: Arc<Settings>,
    dir: Arc<StateDir>,
    keeper_dirs: KeeperDirs,
    accounts: Arc<AccountCache>,
    transfers: Arc<TransferClient>,
    /// Limits the fetches from each site.
    permits: Mutex<HashMap<SiteId, Arc<Semaphore>>>,
    /// Why the last try failed, for each run that is still being tried.
    last_errors: Mutex<HashMap<Ticket, String>>,
    /// Tells a transfer to stop. Whatever may still write its files holds a receiver.
    stop_signals: Mutex<HashMap<Ticket, watch::Sender<bool>>>,
}

impl ResultsCollector {
    pub fn new(
        core: &Arc<AgentCore>,
        settings: &Arc<Settings>,
        dir: &Arc<StateDir>,
        keeper_dirs: &KeeperDirs,
        accounts: &Arc<AccountCache>,
        transfers: &Arc<TransferClient>,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            settings: settings.clone(),
            dir: dir.clone(),
            keeper_dirs: keeper_dirs.clone(),
            accounts: accounts.clone(),
            transfers: transfers.clone(),
            permits: Mutex::default(),
            last_errors: Mutex::default(),
            stop_signals: Mutex::default(),
        })
    }

    /// Returns why the last try to fetch a run's results failed, while they are still being tried.
    pub fn last_error(&self, ticket: Ticket) -> Option<String> {
        lock(&self.last_errors).get(&ticket).cloned()
    }

    /// Returns once nothing more of this run will be written.
    async fn stop(&self, ticket: Ticket) {
        let Some(transfer) = lock(&self.stop_signals).get(&ticket).cloned() else { return };
        transfer.send_replace(true);
        transfer.closed().await;
    }

    /// Fetches a run's results, for as long as they are wanted, and tells the scheduler how that went.
    pub async fn collect(self: Arc<Self>, run: CollectResults) {
        let (site, ticket) = (run.site, run.attempt.ticket);
        let writing = lock(&self.stop_signals).entry(ticket).or_default().subscribe();
        let mut stop = writing.clone();
        let mut fetched = Err(LossCause::ResultsNotFetched { error: "another attempt stands".into() });
        // A stop may have come before the signal above existed. The scheduler then no longer awaits the run.
        if self.core.view(|view| view.awaits(site, ticket)) {
            tokio::select! {
                result = self.fetch_until_done(&run, &writing) => fetched = result,
                _ = stop.wait_for(|&stop| stop) => {}
            }
        }
        if fetched.is_err() {
            self.remove_logs(run.job.spec.number, run.attempt.index, run.attempt.number).await;
        }
        let has_files = fetched.is_ok();
        let collected = Event::Collected { site, ticket, fetched };
        let is_wanted = self.core.view_then_handle(|view| view.awaits(site, ticket), collected);
        if has_files && !is_wanted {
            let CollectResults { job, attempt, .. } = run;
            self.remove_logs(job.spec.number, attempt.index, attempt.number).await;
            let account = self.accounts.account(job.spec.user.uid).await;
            let discard = move || discard_staged(&job, attempt.index, &[attempt.number]);
            let _ = blocking(move || Account::act(account.as_ref(), discard)).await;
        }
        lock(&self.last_errors).remove(&ticket);
        lock(&self.stop_signals).remove(&ticket);
    }

    async fn remove_logs(&self, job: JobNo, index: u32, attempt: u32) {
        for channel in CHANNELS {
            let _ = tokio::fs::remove_file(self.dir.log(job, index, attempt, channel)).await;
        }
    }

    async fn fetch_until_done(
        &self,
        run: &CollectResults,
        writing: &watch::Receiver<bool>,
    ) -> Result<FetchedResults, LossCause> {
        let mut pause = FIRST_RETRY_DELAY;
        let permits = lock(&self.permits)
            .entry(run.site)
            .or_insert_with(|| Semaphore::new(MAX_FETCHES_PER_SITE).into())
            .clone();
        loop {
            let permit = permits.acquire().await;
            let mut trying = std::pin::pin!(ResultsFetch { collector: self, run, writing }.fetch());
            let tried = tokio::select! {
                tried = &mut trying => {
                    drop(permit);
                    tried
                }
                // Its thread cannot be called back, but other jobs' results need not wait for it.
                error = until_hung(&run.job) => {
                    drop(permit);
                    lock(&self.last_errors).insert(run.attempt.ticket, error.to_string());
                    trying.await
                }
            };
            match tried {
                Ok(fetched) => return Ok(fetched),
                Err(FetchError::Transient(error)) if self.keeps_trying(run, &error) => {}
                Err(FetchError::Transient(error) | FetchError::Permanent(error)) => {
                    return Err(LossCause::ResultsNotFetched { error: error.to_string() });
                }
            }
            tokio::time::sleep(pause).await;
            pause = MAX_RETRY_DELAY.min(pause * 2);
        }
    }

    /// A cancelled task's results are worth waiting out a broken link for, but not a full disk.
    fn keeps_trying(&self, run: &CollectResults, error: &io::Error) -> bool {
        let (site, ticket) = (run.site, run.attempt.ticket);
        let is_link = matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::TimedOut);
        lock(&self.last_errors).insert(ticket, error.to_string());
        self.core.view(|view| view.awaits(site, ticket) && (is_link || !view.is_cancelled(site, ticket)))
    }
}

/// Returns once the mount that takes the job's results does not answer.
async fn until_hung(job: &Job) -> io::Error {
    loop {
        tokio::time::sleep(MAX_RETRY_DELAY).await;
        if let Err(error) = fs_timeout::check_mounts(results_dir(job).into_iter().collect()).await {
            return error;
        }
    }
}
