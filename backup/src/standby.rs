//! The states and timers of a site that is not master, from following the master to taking over from it.

use std::collections::BTreeMap;
use std::time::Duration;

use common::{FailureDetector, HeartbeatRate, LoadTable, MasterClaim, Rtt, SiteId, Term, Time};

/// How long a site that hears a doubt waits for the master, beyond two round trips.
const MASTER_PROBE_TIMEOUT: Duration = Duration::from_millis(55);
/// How long the backup waits for a veto, beyond three round trips. It must be longer than [`MASTER_PROBE_TIMEOUT`].
const VETO_TIMEOUT: Duration = Duration::from_millis(70);
/// How much longer any other candidate waits, since it has connections to open first.
const DIAL_ALLOWANCE: Duration = Duration::from_millis(250);
/// The time between the turns of candidates of neighbouring rank, beyond three round trips.
const TURN_SPACING: Duration = Duration::from_millis(100);
/// How long a site that has just started, or has heard another's doubt, holds back.
const HOLD_BACK_TIME: Duration = Duration::from_secs(1);

/// The state of a site that is not master: whom it follows, and how near it is to taking over.
#[derive(Debug)]
pub struct Standby {
    me: SiteId,
    term: Term,
    backup: Option<SiteId>,
    appointment: u64,
    table: LoadTable,
    phase: StandbyPhase,
    next_beat: Time,
    /// The site begins no pre-vote before this time.
    held_back_until: Time,
    /// Each doubter's round, and when its doubt arrived.
    doubts: BTreeMap<SiteId, (Time, Time)>,
}

#[derive(Clone, Copy, Debug)]
enum StandbyPhase {
    /// The master answers. The site is `probing` while it checks that for another site's doubt.
    Following { silence: FailureDetector, probing: bool },
    /// The site has no master. It looks for one until its turn comes.
    Leaderless { since: Time },
    /// The site has sent its doubt, and takes over unless a veto comes in time.
    PreVote { round: Time, silence: FailureDetector },
    /// The master said that it has stepped down, so there is nobody to ask about.
    MasterResigned,
}

/// What the standby needs to know of the rest of the site, when its master is silent.
#[derive(Clone, Copy, Debug)]
pub struct TakeoverContext {
    /// This site's place among those that may be master. `None` if it may not.
    pub rank: Option<usize>,
    /// The longest round trip to a site that could veto.
    pub farthest: Duration,
}

/// Something that a standby asks its site to do.
#[derive(Debug, PartialEq, Eq)]
pub enum StandbyAction {
    /// Ping the master.
    Ping,
    /// Ping the master and whoever may know of another. Only a wide search opens new connections.
    Search { is_wide: bool },
    /// Send every site a doubt.
    PreVote { round: Time },
    /// Become master.
    TakeOver,
}

impl Standby {
    /// A site that has no master: it has just started, or has resigned.
    pub fn leaderless(now: Time, me: SiteId, term: Term, table: LoadTable) -> Self {
        let (phase, held_back_until) = (StandbyPhase::Leaderless { since: now }, now + HOLD_BACK_TIME);
        let doubts = BTreeMap::new();
        Self { me, term, backup: None, appointment: 0, table, phase, next_beat: now, held_back_until, doubts }
    }

    pub fn following(now: Time, me: SiteId, claim: MasterClaim, rtt: Rtt, mut table: LoadTable) -> Self {
        table.renumber(0);
        let mut standby = Self { held_back_until: now, ..Self::leaderless(now, me, claim.term, table) };
        standby.heard(now, claim, rtt);
        standby
    }

    pub fn term(&self) -> Term {
        self.term
    }

    pub fn has_master(&self) -> bool {
        matches!(self.phase, StandbyPhase::Following { .. })
    }

    pub fn backup(&self) -> Option<SiteId> {
        self.backup
    }

    pub fn table(&self) -> &LoadTable {
        &self.table
    }

    pub fn table_mut(&mut self) -> &mut LoadTable {
        &mut self.table
    }

    /// Takes in a heartbeat from the master of this term.
    pub fn heard(&mut self, now: Time, claim: MasterClaim, rtt: Rtt) {
        let rest = self.heartbeat_rate().rest(rtt);
        if !rest.is_zero() && self.doubts.is_empty() {
            self.next_beat = now + self.heartbeat_rate().interval(rtt) + rest;
        }
        self.learn(now, claim);
        self.phase = StandbyPhase::Following {
            silence: FailureDetector::new(now, self.heartbeat_rate().timeout(rtt) + rest / 2),
            probing: false,
        };
    }

    /// The master has answered a ping sent at `echo`. Returns the doubts that this refutes.
    pub fn refuted(&mut self, echo: Time) -> Vec<(SiteId, Time)> {
        let refuted = self.doubts.extract_if(.., |_, (_, heard)| *heard <= echo);
        refuted.map(|(site, (round, _))| (site, round)).collect()
    }

    /// Another site is about to take over, so this one pings the master now.
    pub fn doubted(&mut self, now: Time, by: SiteId, round: Time, rtt: Rtt) {
        if self.doubts.get(&by).is_none_or(|&(known, _)| known != round) {
            self.doubts.insert(by, (round, now));
        }
        // A candidate's beat is itself a doubt, and two candidates would answer each other without end.
        if !matches!(self.phase, StandbyPhase::PreVote { .. }) {
            self.next_beat = now;
        }
        // The backup's own watch is as quick already, and it gives way to nobody.
        if self.heartbeat_rate() == HeartbeatRate::Slow {
            self.held_back_until = now + HOLD_BACK_TIME;
            if let StandbyPhase::Following { probing: false, .. } = self.phase {
                self.phase = StandbyPhase::Following {
                    silence: FailureDetector::new(now, MASTER_PROBE_TIMEOUT + rtt.bound() * 2),
                    probing: true,
                };
            }
        }
    }

    /// Another site has had an answer from a master, so the pre-vote of this `round` has failed.
    pub fn vetoed(&mut self, now: Time, round: Time, claim: MasterClaim, rtt: Rtt) {
        if matches!(self.phase, StandbyPhase::PreVote { round: open, .. } if open == round) {
            if claim.term == self.term {
                self.learn(now, claim);
            } else {
                // Our own master's next heartbeat, if there is one, names the backup again.
                self.backup = None;
                self.appointment = 0;
            }
            self.phase = StandbyPhase::Leaderless { since: now };
            self.held_back_until = now + self.heartbeat_rate().timeout(rtt);
        }
    }

    /// The master says that it leads no more, and follows nobody.
    pub fn resigned(&mut self, now: Time) {
        if self.heartbeat_rate() == HeartbeatRate::Fast {
            self.phase = StandbyPhase::MasterResigned;
        } else if self.has_master() {
            self.master_gone(now);
        }
    }

    /// The master is gone for certain, but a successor probably exists.
    pub fn master_gone(&mut self, now: Time) {
        self.phase = StandbyPhase::Leaderless { since: now };
        self.next_beat = now;
        self.held_back_until =
            now + if self.heartbeat_rate() == HeartbeatRate::Fast { Duration::ZERO } else { HOLD_BACK_TIME };
    }

    /// Discounts time in which this process did not run: a starved backup must change nothing.
    pub fn excuse(&mut self, stall: Duration) {
        match &mut self.phase {
            StandbyPhase::Following { silence, .. } | StandbyPhase::PreVote { silence, .. } => {
                silence.extend(stall)
            }
            StandbyPhase::Leaderless { .. } | StandbyPhase::MasterResigned => {}
        }
    }

    /// When [`Self::poll`] is next due. A pre-vote begins with a heartbeat, so it needs no timer of its own.
    pub fn deadline(&self) -> Time {
        match self.phase {
            StandbyPhase::Following { silence, .. } | StandbyPhase::PreVote { silence, .. } => {
                self.next_beat.min(silence.deadline())
            }
            StandbyPhase::Leaderless { .. } | StandbyPhase::MasterResigned => self.next_beat,
        }
    }

    /// Call until it returns `None` or [`StandbyAction::TakeOver`]. `rtt` is the round trip to the master.
    pub fn poll(
        &mut self,
        now: Time,
        rtt: Rtt,
        context: impl Fn() -> TakeoverContext,
    ) -> Option<StandbyAction> {
        match self.phase {
            StandbyPhase::Following { silence, .. } if silence.expired(now) => {
                self.phase = StandbyPhase::Leaderless { since: now };
                self.next_beat = now;
            }
            StandbyPhase::PreVote { silence, .. } if !silence.expired(now) => {}
            StandbyPhase::PreVote { .. } | StandbyPhase::MasterResigned if context().rank.is_some() => {
                return Some(StandbyAction::TakeOver);
            }
            StandbyPhase::PreVote { .. } | StandbyPhase::MasterResigned => {
                self.phase = StandbyPhase::Leaderless { since: now }
            }
            StandbyPhase::Following { .. } | StandbyPhase::Leaderless { .. } => {}
        }
        if now < self.next_beat {
            return None;
        }
        let (action, wait) = match self.phase {
            StandbyPhase::Following { probing: false, .. } => {
                (StandbyAction::Ping, self.heartbeat_rate().interval(rtt))
            }
            StandbyPhase::Following { probing: true, .. } => {
                (StandbyAction::Ping, HeartbeatRate::Fast.interval(rtt) / 2)
            }
            StandbyPhase::PreVote { round, .. } => {
                (StandbyAction::PreVote { round }, HeartbeatRate::Fast.interval(rtt) / 2)
            }
            StandbyPhase::Leaderless { since } => {
                // The backup is about to take over, and a handshake from every site would only slow it.
                let is_wide = self.backup.is_none() || now - since >= HOLD_BACK_TIME / 2;
                (StandbyAction::Search { is_wide }, self.begin_pre_vote_if_due(now, since, context()))
            }
            StandbyPhase::MasterResigned => return None,
        };
        self.next_beat = now + wait;
        Some(action)
    }

    /// Begins a pre-vote if this site's turn has come. Returns the time until the next thing to do.
    fn begin_pre_vote_if_due(&mut self, now: Time, since: Time, context: TakeoverContext) -> Duration {
        let search = HeartbeatRate::Slow.interval(Rtt::default());
        let Some(rank) = context.rank else { return search };
        let trips = context.farthest * 3;
        let (delay, window) = match self.heartbeat_rate() {
            HeartbeatRate::Fast => (Duration::ZERO, VETO_TIMEOUT + trips),
            // Ranks share turns further down, so that a thousand dead sites cost only seconds.
            HeartbeatRate::Slow => (
                (TURN_SPACING + trips) * (rank * rank + 1).ilog2(),
                VETO_TIMEOUT + DIAL_ALLOWANCE + trips * 2,
            ),
        };
        let turn = since.max(self.held_back_until) + delay;
        if now >= turn {
            self.phase = StandbyPhase::PreVote { round: now, silence: FailureDetector::new(now, window) };
        }
        search.min(turn - now)
    }

    fn learn(&mut self, now: Time, claim: MasterClaim) {
        if claim.appointment > self.appointment {
            self.backup = claim.backup;
            self.appointment = claim.appointment;
            self.next_beat = now;
        }
    }

    fn heartbeat_rate(&self) -> HeartbeatRate {
        if self.backup == Some(self.me) { HeartbeatRate::Fast } else { HeartbeatRate::Slow }
    }
}
