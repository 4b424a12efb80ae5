//! Who is calling, and what they may touch.

use std::sync::Arc;

use api::{JobRef, ProblemKind};
use runner::Account;

use crate::agent::Agent;
use crate::ops::RequestError;
use crate::store::StoredJob;

/// A user who may use this site. Operations check their rights against it.
#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    /// The agent's own account, or root.
    pub is_owner: bool,
}

impl Caller {
    /// Admits the user `uid`. `exceeded_share` is their share of connections, if this connection is past it.
    pub fn of(uid: u32, exceeded_share: Option<usize>) -> Result<Self, RequestError> {
        let own = rustix::process::geteuid().as_raw();
        if let Some(share) = exceeded_share {
            let message = format!(
                "your account has {share} connections to this agent, which is the most: \
                 end some commands, or give one `gridlb wait` many jobs"
            );
            return Err(ProblemKind::Unavailable.because(message).into());
        }
        match uid {
            _ if uid == own || uid == 0 => Ok(Self { uid, is_owner: true }),
            // Only root can run jobs as their submitters. The guests' account is nobody's.
            _ if own == 0 && uid != Account::guest().uid => Ok(Self { uid, is_owner: false }),
            _ => Err(ProblemKind::Forbidden
                .because("this agent does not serve your account: start your own")
                .into()),
        }
    }

    /// Whether this caller may see what belongs to the user `uid`.
    pub fn may_see(self, uid: u32) -> bool {
        self.is_owner || uid == self.uid
    }

    /// The one user whose jobs this caller may see, unless they may see all.
    pub fn sees_only(self) -> Option<u32> {
        (!self.is_owner).then_some(self.uid)
    }

    /// Refuses anyone but the site's owner.
    pub fn require_owner(self) -> Result<(), RequestError> {
        if self.is_owner {
            return Ok(());
        }
        Err(ProblemKind::Forbidden
            .because("only the account that runs the agent may do this: use sudo")
            .into())
    }

    /// Where users share a site, none may jump the others' queue.
    pub fn check_priority(self, priority: i32) -> Result<(), RequestError> {
        if self.is_owner || priority <= 0 {
            return Ok(());
        }
        Err(ProblemKind::Forbidden
            .because("only root may set a priority above 0 here: lower your other jobs' instead")
            .into())
    }

    /// The job that `id` names, if this caller may see it. The scheduler then has it, unless it has ended.
    pub async fn find(self, agent: &Arc<Agent>, id: &JobRef) -> Result<StoredJob, RequestError> {
        let missing = |message| RequestError(ProblemKind::NotFound.because(message));
        if let Some(site) =
            id.site.as_ref().filter(|&site| Some(site) != agent.core.name_of(agent.core.id).as_ref())
        {
            return Err(missing(match agent.core.view(|view| view.roster().find(site)) {
                Some(_) => format!("{id} was submitted at {site}: ask that site's agent"),
                None => {
                    format!("there is no job {id}, as the grid has no site named {site}: see `gridlb jobs`")
                }
            }));
        }
        let number = id.number;
        let stored = agent.core.store.read(move |db| db.job(number)).await?;
        let stored = stored.ok_or_else(|| match agent.core.view(|site| site.reservation(number).is_some()) {
            true => missing(format!(
                "{id} is a reservation, not a job: see `gridlb reserve list`, or give it up with `gridlb reserve cancel {id}`"
            )),
            false => missing(format!("there is no job {id} at this site: see `gridlb jobs`")),
        })?;
        if !self.may_see(stored.job.spec.user.uid) {
            return Err(ProblemKind::Forbidden
                .because(format!("{id} is another user's job: see `gridlb jobs` for yours"))
                .into());
        }
        agent.core.load_job(&stored).await?;
        match id.task.filter(|&index| !stored.job.tasks.contains(index)) {
            Some(index) => {
                let job = JobRef { task: None, ..id.clone() };
                Err(missing(format!("{job} has no task {index}: see `gridlb show {job}`")))
            }
            None => Ok(stored),
        }
    }
}
