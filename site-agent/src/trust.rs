//! As whom a job runs, and whether in a sandbox.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use common::{JobSpec, Place, SiteId, User};
use runner::{Account, Confinement};
use scheduler::Event;

use crate::agent::Agent;
use crate::{blocking, lock};

/// How long a look-up is kept. One can mean running a program or asking a directory server.
const ACCOUNT_LIFE: Duration = Duration::from_secs(60);

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub struct Trust {
    /// Why this machine cannot confine guests, if it cannot.
    pub sandbox: Result<(), String>,
    accounts: Mutex<HashMap<Who, (Instant, Found)>>,
}

/// An account and its name.
type Found = Option<(String, Account)>;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Who {
    Uid(u32),
    Name(String),
}

pub struct Rights {
    pub account: Option<Account>,
    pub confinement: Option<Confinement>,
}

impl Trust {
    pub fn new() -> Self {
        Self { sandbox: runner::can_confine(), accounts: Mutex::default() }
    }

    pub async fn user(&self, uid: u32) -> User {
        User {
            uid,
            name: self.look_up(Who::Uid(uid)).await.map_or_else(|| uid.to_string(), |(name, _)| name),
        }
    }

    /// The account for a local user's jobs and files. `None` is the agent's own.
    pub async fn account(&self, uid: u32) -> Option<Account> {
        if !is_root() || uid == 0 {
            return None;
        }
        Some(
            self.look_up(Who::Uid(uid))
                .await
                .map_or(Account { uid, ..Account::guest() }, |(_, account)| account),
        )
    }

    async fn look_up(&self, who: Who) -> Found {
        if let Some((_, found)) = lock(&self.accounts).get(&who).filter(|(at, _)| at.elapsed() < ACCOUNT_LIFE)
        {
            return found.clone();
        }
        let key = who.clone();
        let found = blocking(move || match who {
            Who::Uid(uid) => Account::of_uid(uid),
            Who::Name(name) => Account::of_name(&name).map(|account| (name, account)),
        });
        let found = found.await;
        let mut accounts = lock(&self.accounts);
        accounts.retain(|_, (at, _)| at.elapsed() < ACCOUNT_LIFE);
        accounts.insert(key, (Instant::now(), found.clone()));
        found
    }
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

    pub async fn rights(&self, origin: SiteId, user: &User) -> Result<Rights, String> {
        let unconfined = |account| Ok(Rights { account, confinement: None });
        if origin == self.id {
            return unconfined(self.trust.account(user.uid).await);
        }
        let trusted = self.view(|site| {
            site.roster().get(origin).is_some_and(|member| self.settings.trust.contains(&member.name))
        });
        if trusted && !is_root() {
            return unconfined(None);
        }
        // A trusted site's root, or a user with no account here, is a guest like any other.
        if trusted
            && let Some((_, account)) = self.trust.look_up(Who::Name(user.name.clone())).await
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
        let verdict = blocking(move || {
            let Rights { account, confinement } = rights?;
            if let Place::InPlace { dir, .. } = &spec.place
                && !dir.canonicalize().is_ok_and(|dir| agent.settings.shares(&dir))
            {
                return Err(format!("it does not --share {}", dir.display()));
            }
            agent.slurm.iter().try_for_each(|slurm| slurm.vet(&spec, confinement.is_some()))?;
            runner::vet(&agent.runner, &spec, account.as_ref(), confinement.as_ref())
        });
        self.handle(Event::Vetted { origin, job, verdict: verdict.await });
    }

    /// Leaves the token by which other sites know an in-place job's directory for the same one.
    pub async fn write_proof(&self, spec: &JobSpec) -> std::io::Result<()> {
        let Place::InPlace { dir, proof: Some(proof) } = spec.place.clone() else { return Ok(()) };
        let account = self.trust.account(spec.user.uid).await;
        blocking(move || runner::write_proof(&dir, proof, account.as_ref())).await
    }

    pub async fn remove_proof(self: Arc<Self>, spec: Arc<JobSpec>) {
        let Place::InPlace { dir, proof: Some(proof) } = spec.place.clone() else { return };
        let account = self.trust.account(spec.user.uid).await;
        if let Err(error) = blocking(move || runner::remove_proof(&dir, proof, account.as_ref())).await {
            tracing::debug!(%error, "cannot remove a job's token from its directory");
        }
    }
}
