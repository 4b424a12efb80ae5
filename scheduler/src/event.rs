//! What goes into a site, and what comes out.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use common::cause::{LossCause, StartDelay, StartFailure, UnfitCause};
use common::message::{Attempt, Message, StorePosition};
use common::{
    BackgroundLoad, ClusterLoad, Digest, JobNo, JobSpec, Outcome, Resources, RosterRecord, RunId, SiteId,
    Ticket, WallTime,
};
use uuid::Uuid;

use crate::{FetchedResults, Job, LandedResults, Landing};

/// Something that the driver tells a site.
#[derive(Clone, Debug)]
pub enum Event {
    Tick,
    /// The batch with this position is durable.
    Synced(StorePosition),
    /// There is a new connection to this peer. Messages on the last one may have been lost.
    Connected(SiteId),
    Disconnected(SiteId),
    Message(SiteId, Message),
    /// Roster records that came some other way than in a message.
    Records(Vec<RosterRecord>),
    /// A peer has tried to dial this site, with this result.
    Reachability(common::Reachability),
    Background(BackgroundLoad),
    Cluster(ClusterLoad),
    /// The bytes a second at which files have just gone to this site, or a probe says that they would.
    Bandwidth(SiteId, u64),
    /// The GPUs, by position, on which work is running that is not this site's.
    GpusInUse(BTreeSet<u32>),
    /// The store once had this position or a later one, and has since gone back in time.
    Behind(StorePosition),
    KeeperUp(KeeperState),
    KeeperDown,
    /// The cluster holds this run up, for this reason.
    Parked(RunId, StartDelay),
    /// The run cannot start for the shortage that is described. The keeper goes on trying.
    Short(RunId, StartDelay),
    Started(RunId, WallTime),
    Ended(RunId, Outcome),
    /// Answers [`Effect::Preflight`].
    PreflightDone {
        origin: SiteId,
        job: Uuid,
        verdict: Result<(), UnfitCause>,
    },
    /// Answers [`Effect::Preflight`] with no verdict, since this site is short of something that the check needs.
    PreflightDeferred {
        origin: SiteId,
        job: Uuid,
        cause: StartDelay,
    },
    /// Answers [`Effect::CollectResults`], with what has come home or why it cannot be had.
    Collected {
        site: SiteId,
        ticket: Ticket,
        fetched: Result<FetchedResults, LossCause>,
    },
    /// Answers [`Effect::LandResults`].
    Landed {
        job: JobNo,
        index: u32,
        landed: LandedResults,
    },
    /// Answers [`Effect::FixInputs`], with the manifest of all the job's inputs, and their size.
    InputsFixed {
        job: JobNo,
        inputs: Result<(Digest, u64), StartFailure>,
    },
    /// The agent is about to stop.
    Leave,
}

/// All the runs that the keeper knows.
#[derive(Clone, Debug, Default)]
pub struct KeeperState {
    /// While this stays the same, a claimed run that is not listed has never started.
    pub journal_id: Uuid,
    /// The journal ids of keepers from before an upgrade, of which the same holds. Their runs are listed too.
    pub older: Vec<Uuid>,
    /// The runs in a cluster's queue, where they stay without an agent.
    pub waiting: Vec<RunId>,
    pub running: Vec<(RunId, WallTime)>,
    pub ended: Vec<(RunId, Outcome)>,
}

/// Something that a site asks its driver to do.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Send a message. If there is no connection, drop the message and dial.
    Send(SiteId, Message),
    Disconnect(SiteId),
    /// Have the keeper start this run, unless it knows it already.
    Start(StartRun),
    Stop(RunId),
    /// Have the cluster or the keeper end this run as [`Returned`](common::Exit::Returned), unless it has started.
    Withdraw(RunId),
    /// Suspend this run's processes, or with `false` resume them.
    Suspend(RunId, bool),
    /// The keeper need not remember this ended run.
    Forget(RunId),
    /// Find out whether this job could run here as a guest.
    Preflight {
        origin: SiteId,
        spec: Arc<JobSpec>,
    },
    Collect(CollectResults),
    Land(LandResults),
    /// Measure how fast files would go to this site, and answer with [`Event::Bandwidth`] if that works.
    Probe(SiteId),
    /// Store the inputs that this job's parents have made.
    FixInputs(Arc<Job>),
    /// Every task of this job has ended.
    JobEnded(Arc<Job>),
}

/// All that the keeper needs in order to start a run.
#[derive(Clone, Debug)]
pub struct StartRun {
    pub run: RunId,
    pub spec: Arc<JobSpec>,
    pub attempt: Attempt,
    /// The task's own last argument.
    pub line: Option<String>,
    /// Its GPUs, by position among the site's.
    pub gpus: Vec<u32>,
    /// Runs start in order, each once it fits in this beside those that have.
    pub room: Resources,
    /// If it has not started by then, it ends as [`Returned`](common::Exit::Returned).
    pub patience: Option<Duration>,
}

/// Bring a run's spooled output and files home, durably. Keep trying while [`Site::awaits`] it.
///
/// [`Site::awaits`]: crate::Site::awaits
#[derive(Clone, Debug)]
pub struct CollectResults {
    pub site: SiteId,
    pub job: Arc<Job>,
    pub attempt: Attempt,
    pub files: bool,
    /// The bytes of stdout and of stderr that its site stored.
    pub lengths: [u64; 2],
    /// Another attempt may yet stand, so these files go straight to a folder of their own. If not, they are staged.
    pub superseded: bool,
}

/// Stop collecting a task's other attempts, delete what has come of them, and move the staged files into place.
/// It is asked again after a restart.
#[derive(Clone, Debug)]
pub struct LandResults {
    pub job: Arc<Job>,
    pub index: u32,
    /// The number of the task's latest attempt.
    pub attempts: u32,
    pub landing: Box<Landing>,
}
