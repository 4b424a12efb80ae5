//! Decides as whom a job runs, and whether in a sandbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use common::cause::UnfitCause;
use common::{Sandbox, SiteId, User};
use runner::{Account, Confinement};

use super::account_cache::{AccountKey, AccountLookupTimeout, has_own_account};
use super::{AccountCache, is_root};
use crate::core::AgentCore;
use crate::settings::Settings;

/// Applies the site's `--trust` and `--share` settings to each job's origin and user.
pub struct TrustPolicy {
    core: Arc<AgentCore>,
    settings: Arc<Settings>,
    accounts: Arc<AccountCache>,
    confinement: Arc<Confinement>,
    sandbox: Sandbox,
}

/// The account and the sandbox that a run is given.
pub struct RunRights {
    /// `None` stands for the agent's own account.
    pub account: Option<Account>,
    pub confinement: Option<Arc<Confinement>>,
}

impl TrustPolicy {
    pub fn new(
        core: &Arc<AgentCore>,
        settings: &Arc<Settings>,
        accounts: &Arc<AccountCache>,
        sandbox: Sandbox,
    ) -> Arc<Self> {
        Arc::new(Self {
            core: core.clone(),
            settings: settings.clone(),
            accounts: accounts.clone(),
            confinement: Arc::new(settings.confinement(core.id)),
            sandbox,
        })
    }

    pub fn warn_without_sandbox(&self) {
        if let Sandbox::None(why) = &self.sandbox {
            let notice = format!(
                "this site cannot confine guests ({why}), so it takes jobs only from sites named by --trust: see \
                 `gridlb doctor`"
            );
            self.core.notices.set("sandbox", notice);
        }
    }

    fn trusts(&self, origin: SiteId) -> bool {
        !self.settings.trust.is_empty()
            && self.core.view(|site| {
                site.roster().get(origin).is_some_and(|member| self.settings.trust.contains(&member.name))
            })
    }

    /// Whether [`Self::rights`] has no look-up to wait for.
    pub fn knows_rights(&self, origin: SiteId, user: &User) -> bool {
        let accounts = &self.accounts;
        if origin == self.core.id {
            !has_own_account(user.uid) || accounts.knows(&AccountKey::Uid(user.uid))
        } else {
            !self.trusts(origin) || !is_root() || accounts.knows(&AccountKey::Name(user.name.clone()))
        }
    }

    /// Waits out a directory server's outage, for as long as a site may be out of reach.
    pub async fn await_rights(&self, origin: SiteId, user: &User) -> Result<(), UnfitCause> {
        let began = Instant::now();
        while let Err(cause) = self.rights(origin, user).await {
            if self.knows_rights(origin, user) || began.elapsed() > self.settings.lost_after {
                return Err(cause);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    /// Returns the rights of a job from this origin and user, or why it cannot run here.
    pub async fn rights(&self, origin: SiteId, user: &User) -> Result<RunRights, UnfitCause> {
        let unconfined = |account| Ok(RunRights { account, confinement: None });
        let unanswered = |AccountLookupTimeout| UnfitCause::AccountLookupTimeout;
        if origin == self.core.id {
            return unconfined(self.accounts.exact_account(user.uid).await.map_err(unanswered)?);
        }
        let trusted = self.trusts(origin);
        if trusted && !is_root() {
            return unconfined(None);
        }
        // A trusted site's root, or a user with no account here, is a guest like any other.
        if trusted
            && let Some((_, account)) =
                self.accounts.look_up(AccountKey::Name(user.name.clone())).await.map_err(unanswered)?
            && account.uid != 0
            && account.uid != Account::guest().uid
        {
            return unconfined(Some(account));
        }
        if let Sandbox::None(why) = &self.sandbox {
            // A trusted site may run jobs as any user here but root, so `nobody` gives it nothing more.
            if trusted {
                return unconfined(Some(Account::guest()));
            }
            return Err(UnfitCause::OriginNotTrusted(why.clone()));
        }
        let confinement = Some(self.confinement.clone());
        Ok(RunRights { account: is_root().then(Account::guest), confinement })
    }
}
