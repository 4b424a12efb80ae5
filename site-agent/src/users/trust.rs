//! As whom a job runs, and whether in a sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{JobSpec, Place, SiteId, User};
use runner::{Account, Confinement};
use scheduler::Event;

use crate::accounts::{Accounts, Unanswered, Who};
use crate::agent::Agent;
use crate::timed;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub struct Trust {
    /// Why this machine cannot confine guests, if it cannot.
    pub sandbox: Result<(), String>,
    accounts: Accounts,
}

pub struct Rights {
    pub account: Option<Account>,
    pub confinement: Option<Confinement>,
}

impl Trust {
    pub fn new() -> Self {
        Self { sandbox: runner::can_confine(), accounts: Accounts::default() }
    }

    pub async fn user(&self, uid: u32) -> User {
        let found = self.accounts.look_up(Who::Uid(uid)).await.unwrap_or_default();
        User { uid, name: found.map_or_else(|| uid.to_string(), |(name, _)| name) }
    }

    /// The account for a local user's jobs and files. `None` is the agent's own.
    pub async fn exact_account(&self, uid: u32) -> Result<Option<Account>, Unanswered> {
        if !has_own_account(uid) {
            return Ok(None);
        }
        let found = self.accounts.look_up(Who::Uid(uid)).await?;
        Ok(Some(found.map_or_else(|| without_groups(uid), |(_, account)| account)))
    }

    /// [`Self::exact_account`], but without the user's groups while the system does not say which they are.
    pub async fn account(&self, uid: u32) -> Option<Account> {
        self.exact_account(uid).await.unwrap_or_else(|_| Some(without_groups(uid)))
    }
}

fn try_resources() -> std::io::Result<()> {
    std::fs::File::open("/dev/null")?;
    std::thread::Builder::new().spawn(|| ()).map(drop)
}

fn has_own_account(uid: u32) -> bool {
    uid != 0 && is_root()
}

fn without_groups(uid: u32) -> Account {
    Account { uid, ..Account::guest() }
}

impl Agent {
    pub fn warn_without_sandbox(&self) {
        let warning = |why| {
            format!(
                "this site cannot confine guests ({why}), so it takes jobs only from sites named by --trust"
            )
        };
        self.notice("sandbox", self.trust.sandbox.as_ref().err().map(warning));
    }

    fn trusts(&self, origin: SiteId) -> bool {
        !self.settings.trust.is_empty()
            && self.view(|site| {
                site.roster().get(origin).is_some_and(|member| self.settings.trust.contains(&member.name))
            })
    }

    /// Whether [`Self::rights`] has no look-up to wait for.
    pub fn knows_rights(&self, origin: SiteId, user: &User) -> bool {
        let accounts = &self.trust.accounts;
        if origin == self.id {
            !has_own_account(user.uid) || accounts.knows(&Who::Uid(user.uid))
        } else {
            !self.trusts(origin) || !is_root() || accounts.knows(&Who::Name(user.name.clone()))
        }
    }

    /// Waits out a directory server's outage, for as long as a site may be out of reach.
    pub async fn await_rights(&self, origin: SiteId, user: &User) -> Result<(), String> {
        let began = Instant::now();
        while let Err(cause) = self.rights(origin, user).await {
            if self.knows_rights(origin, user) || began.elapsed() > self.settings.lost_after {
                return Err(cause);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    pub async fn rights(&self, origin: SiteId, user: &User) -> Result<Rights, String> {
        let unconfined = |account| Ok(Rights { account, confinement: None });
        let unanswered = |error: Unanswered| error.to_string();
        if origin == self.id {
            return unconfined(self.trust.exact_account(user.uid).await.map_err(unanswered)?);
        }
        let trusted = self.trusts(origin);
        if trusted && !is_root() {
            return unconfined(None);
        }
        // A trusted site's root, or a user with no account here, is a guest like any other.
        if trusted
            && let Some((_, account)) =
                self.trust.accounts.look_up(Who::Name(user.name.clone())).await.map_err(unanswered)?
            && account.uid != 0
            && account.uid != Account::guest().uid
        {
            return unconfined(Some(account));
        }
        self.trust
            .sandbox
            .clone()
            .map_err(|why| format!("it cannot confine guests ({why}), and takes jobs only by --trust"))?;
        let confinement = Some(Confinement { shared: self.settings.share.clone() });
        Ok(Rights { account: is_root().then(Account::guest), confinement })
    }

    /// Tells the scheduler whether another site's job could run here.
    pub async fn vet(self: Arc<Self>, origin: SiteId, spec: Arc<JobSpec>) {
        let (job, agent) = (spec.uuid, self.clone());
        let rights = self.rights(origin, &spec.user).await;
        let put_off = |cause| self.handle(Event::PreflightDeferred { origin, job, cause });
        if let Err(cause) = &rights
            && !self.knows_rights(origin, &spec.user)
        {
            return put_off(cause.clone());
        }
        let verdict = timed::brief(move || {
            let Rights { account, confinement } = rights?;
            if let Place::InPlace { dir, .. } = &spec.place {
                runner::check_mounts(dir).map_err(|hung| hung.to_string())?;
                if !dir.canonicalize().is_ok_and(|dir| agent.settings.shares(&dir)) {
                    return Err(format!("it does not --share {}", dir.display()));
                }
            }
            agent.slurm.iter().try_for_each(|slurm| slurm.vet(&spec, confinement.is_some()))?;
            runner::preflight(&agent.runner, &spec, account.as_ref(), confinement.as_ref())
        });
        let verdict = match verdict.await {
            Ok(verdict) => verdict,
            Err(timeout) => return put_off(timeout.to_string()),
        };
        // A check that could not open a file or start a thread says nothing about the job.
        if verdict.is_err()
            && let Err(error) = try_resources()
            && runner::is_shortage(&error)
        {
            return put_off(format!("its agent cannot check the job: {error}"));
        }
        self.handle(Event::PreflightDone { origin, job, verdict });
    }

    /// Leaves the token by which other sites know an in-place job's directory for the same one.
    pub async fn write_proof(&self, spec: &JobSpec) -> std::io::Result<()> {
        let Place::InPlace { dir, proof: Some(proof) } = spec.place.clone() else { return Ok(()) };
        let account = self.trust.account(spec.user.uid).await;
        timed::brief(move || runner::write_proof(&dir, proof, account.as_ref())).await?
    }

    pub async fn remove_proof(self: Arc<Self>, spec: Arc<JobSpec>) {
        let Place::InPlace { dir, proof: Some(proof) } = spec.place.clone() else { return };
        let account = self.trust.account(spec.user.uid).await;
        let removal = timed::brief(move || runner::remove_proof(&dir, proof, account.as_ref()));
        if let Err(error) = removal.await.flatten() {
            tracing::debug!(%error, "cannot remove a job's token from its directory");
        }
    }
}
