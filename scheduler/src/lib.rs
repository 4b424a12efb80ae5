//! One site's protocol: roster, election, load reports, handoff and the states of jobs. No I/O.
//!
//! A driver, which is the daemon or the simulator, owns a [`Site`] and keeps to this contract:
//!
//! 1. Give it each [`Event`] with [`Site::handle`], and [`Event::Tick`] once [`Site::deadline`] has come.
//!    Users' commands are methods, such as [`Site::submit`].
//! 2. After any call, carry out what [`Site::poll_effect`] returns, in order.
//! 3. Write each [`Batch`] from [`Site::take_batch`] atomically, one at a time, and then send
//!    [`Event::Synced`]. The site holds back every effect that depends on a write until then.
//! 4. After a crash, pass the stored rows to [`Site::restore`].

mod balance;
mod booking;
mod config;
mod durable;
mod event;
mod grid;
mod handoff;
mod jobs;
mod market;
mod outbox;
mod rollback;
mod runs;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use common::message::{Handoff, Mark, Message};
use common::{Background, Cluster, JobNo, Notary, Now, Pace, SiteId, Time};

pub use booking::{Agreement, BadReservation, Hold, Refusal, Reservation};
pub use config::{Config, Rule};
pub use durable::{Batch, Key, Row, SiteRow};
pub use event::{Collect, Effect, Event, KeeperState, Start};
pub use grid::{Denial, Invitation, Member, MembershipError, Roster, founding_rows, joining_rows};
pub use jobs::{End, Ending, Input, Job, Move, Phase, Progress, Stage, SubmitError, Task, Volume};
pub use market::{Account, Entry, EntryId, LedgerFull, Stake};
pub use policy::{Figures, Forecast, Order, planner::Algorithm, reserving::Fit, sharing};
pub use runs::{QueueView, Shortage};
pub use view::{Counters, Link, MemberView, Obstacle, Revision, RoleView, Traffic, Wait, Workload};

use balance::{Asking, Lending, Reporter};
use booking::{Bookings, Calendar};
use grid::{Peers, Role};
use handoff::Inbox;
use jobs::{Backlog, Ledger};
use market::{Bidder, Teller};
use outbox::Outbox;
use rollback::Probation;
use runs::Runs;

/// How often a site looks over its peers.
const ROUND: Duration = Duration::from_millis(500);
/// A timer this late means that the process was not running.
const STALL: Duration = Duration::from_millis(25);

pub struct Site {
    me: SiteId,
    config: Config,
    notary: Arc<dyn Notary>,
    now: Now,
    own: SiteRow,
    /// The mark of the store as this process found it.
    loaded: Mark,
    /// The last mark that was given out.
    sealed: Mark,
    out: Outbox,
    /// Shared, until it changes, by the sites of one simulation.
    roster: Arc<Roster>,
    invitations: BTreeMap<[u8; 32], Invitation>,
    peers: Peers,
    role: Role,
    leaving: bool,
    probation: Probation,
    reporter: Reporter,
    asking: Asking,
    lending: Lending,
    /// Jobs that were submitted here, wherever they run.
    ledger: Ledger,
    /// Offers that other sites made to this one.
    inbox: Inbox,
    /// Tasks that run here, wherever they were submitted.
    runs: Runs,
    /// Reservations that were asked for here, and those that hold cores here.
    bookings: Bookings,
    calendar: Calendar,
    /// This site's jobs with a budget, and the bids and accounts that it keeps for all.
    bidder: Bidder,
    teller: Teller,
    background: Background,
    cluster: Cluster,
    counters: Counters,
    /// Stamps given out since the agent started.
    stamps: u64,
    next_round: Time,
    /// Since when heartbeats have been off.
    dozing: Option<Time>,
}

/// What the rows that a site is restored from leave out.
#[derive(Default)]
pub struct Omitted {
    /// From this number on, the [plain](Progress::is_plain) jobs that none of the rows follows. Those must come
    /// through [`Site::read_page`].
    pub unread: Option<JobNo>,
    /// The records in this.
    pub roster: Option<Arc<Roster>>,
}

impl Site {
    /// `rows` are all that the store holds but `own`, in any order. Ended jobs may be left out.
    pub fn restore(now: Now, config: Config, notary: Arc<dyn Notary>, own: SiteRow, rows: Vec<Row>) -> Self {
        Self::restore_part(now, config, notary, own, rows, Omitted::default())
    }

    pub fn restore_part(
        now: Now,
        config: Config,
        notary: Arc<dyn Notary>,
        mut own: SiteRow,
        mut rows: Vec<Row>,
        Omitted { unread, roster }: Omitted,
    ) -> Self {
        let me = notary.site();
        let loaded = own.mark;
        // Following the wall clock keeps these unique even if the store has gone back in time.
        // If the clock has too, its last digits still make a stride that the lost time did not take.
        let stride = 1 + now.wall.0 % 1_024;
        own.mark.session = now.wall.0.max(loaded.session + stride);
        own.next_ticket.0 = (own.next_ticket.0 + (stride << 15)).max(now.wall.0.saturating_mul(1 << 15));
        let mut site = Self {
            me,
            notary,
            now,
            loaded,
            sealed: Mark::default(),
            out: Outbox::new(me, own.mark),
            roster: roster.unwrap_or_else(|| Arc::new(Roster::new(own.grid))),
            invitations: BTreeMap::new(),
            peers: Peers::new(now.time),
            role: Role::adrift(now.time, me, own.term),
            leaving: false,
            probation: Probation::Over,
            reporter: Reporter::default(),
            asking: Asking::default(),
            lending: Lending::default(),
            ledger: Ledger::new(me, config.clone()),
            inbox: Inbox::default(),
            runs: Runs::default(),
            bookings: Bookings::default(),
            calendar: Calendar::default(),
            bidder: Bidder::default(),
            teller: Teller::default(),
            background: Background::default(),
            cluster: Cluster::default(),
            dozing: None,
            counters: Counters::default(),
            stamps: 0,
            next_round: now.time,
            own,
            config,
        };
        rows.sort_by_cached_key(Row::key);
        site.ledger.backlog = unread.map(|next| Backlog::new(next, now));
        site.load(rows);
        site.begin_backlog();
        site.out.touch();
        site.publish_profile(None);
        site.begin_probation();
        site.repeat_to_receiver(me);
        site.repeat_to_origin(me);
        site.drop_former_members();
        site.resume_bookings();
        site.settle();
        site
    }

    pub fn id(&self) -> SiteId {
        self.me
    }

    pub fn handle(&mut self, now: Now, event: Event) {
        self.handle_all(now, [event]);
    }

    /// Decides once, after the last of them.
    pub fn handle_all(&mut self, now: Now, events: impl IntoIterator<Item = Event>) {
        let mut is_news = self.advance(now);
        for event in events {
            // This is the commonest event, and no decision depends on it.
            is_news |= !matches!(event, Event::Synced(_));
            self.apply(event);
        }
        if is_news {
            self.settle();
        }
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Tick => {}
            Event::Synced(mark) => self.out.synced(self.now.time, mark),
            Event::Connected(peer) => self.connected(peer),
            Event::Disconnected(peer) => self.disconnected(peer),
            Event::Message(from, message) => self.receive(from, message),
            Event::Records(records) => self.learn(None, records),
            Event::Dialable(dialable) => self.publish_profile(Some(dialable)),
            Event::Background(load) => self.background = load,
            Event::Cluster(cluster) => self.on_survey(cluster),
            Event::Bandwidth(peer, rate) => self.on_bandwidth(peer, rate),
            Event::GpusInUse(gpus) => self.runs.set_foreign_gpus(gpus),
            Event::InputsFixed { job, inputs } => self.inputs_fixed(job, inputs),
            Event::Behind(mark) => self.found_behind(mark),
            Event::KeeperUp(state) => self.keeper_up(state),
            Event::KeeperDown => self.runs.keeper = None,
            Event::Parked(run, why) => self.run_parked(run, why),
            Event::Started(run, at) => self.run_started(run, at),
            Event::Ended(run, outcome) => self.run_ended(run, outcome),
            Event::Vetted { origin, job, verdict } => self.vetted(origin, job, verdict),
            Event::Collected { site, ticket, results } => self.collected(site, ticket, results),
            Event::Leave => self.leave(),
        }
    }

    /// When the next [`Event::Tick`] is due.
    pub fn deadline(&self) -> Time {
        let watch = match self.dozing {
            Some(_) => self.role.next_look().unwrap_or(Time(u64::MAX)),
            None => (self.next_round + Pace::SLACK).min(self.role.deadline()),
        };
        let timers = [
            self.reporter.deadline(),
            self.asking.deadline(),
            self.lending.deadline(),
            self.probation.deadline(),
            self.runs.grace_ends,
            self.calendar.next_change,
        ];
        timers.into_iter().flatten().fold(watch, Time::min)
    }

    /// Turns heartbeats, and all else that only guards against failure, off or on again. A simulator
    /// does this at every site at once, to cross months in which it knows that nothing fails.
    pub fn set_dozing(&mut self, now: Now, dozing: bool) {
        if let Some(since) = self.dozing.take() {
            self.role.excuse(now.time - since);
            self.peers.excuse(now.time, now.time - since, |peer| peer.connected);
            self.now = now;
        }
        self.handle(now, Event::Tick);
        self.dozing = dozing.then_some(now.time);
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        loop {
            let mut effect = self.out.poll()?;
            if let Effect::Send(_, Message::Handoff(Handoff::Offer(offer))) = &mut effect {
                offer.mark = self.mark_for_peers();
            }
            // The keeper may have changed while the claim was being written.
            if !matches!(&effect, Effect::Start(start) if !self.runs.may_start(start)) {
                return Some(effect);
            }
        }
    }

    /// All that has changed since the last batch, if anything has.
    pub fn take_batch(&mut self) -> Option<Batch> {
        self.ledger.save_progress(&mut self.out);
        self.own.queued = self.ledger.volume();
        self.out.take_batch(self.now.time, &mut self.own)
    }

    pub fn has_batch(&self) -> bool {
        self.out.is_dirty()
    }

    /// If not, the batch may be left for a moment, to share a write with the next.
    pub fn is_batch_urgent(&self) -> bool {
        self.out.urgent
    }

    /// Everything decided so far is durable once the batch with this many commits is.
    pub fn barrier(&self) -> u64 {
        self.out.barrier()
    }

    fn load(&mut self, rows: Vec<Row>) {
        let mut records = Vec::new();
        for row in rows {
            match row {
                Row::Record(record) => records.push(record),
                Row::Invitation(hash, invitation) => drop(self.invitations.insert(hash, invitation)),
                Row::Peer(site, row) => self.peers.get(site).row = row,
                Row::Lesson(habit, lesson) => self.ledger.history.load(habit, lesson),
                Row::Reservation(number, reservation) => self.load_reservation(number, reservation),
                Row::Hold(asker, number, hold) => self.calendar.load(asker, number, hold),
                Row::Account(name, account) => drop(self.teller.accounts.insert(name, account)),
                Row::Entry(id, entry) => drop(self.teller.entries.insert(id, entry)),
                Row::Job(job) => self.ledger.load_job(self.now, job),
                Row::Progress(number, progress) => self.ledger.load_progress(number, progress),
                Row::Task(number, index, task) => self.ledger.load_task(number, index, task),
                Row::Spec(origin, spec) => self.runs.load_spec(origin, spec),
                Row::Run(id, row) => self.runs.load_run(self.now.time, id, row),
                Row::Answer(origin, offer, answer) => self.inbox.load_answer(origin, offer, answer),
                Row::Output { .. } => {}
            }
        }
        if !records.is_empty() {
            Arc::make_mut(&mut self.roster).merge(records);
        }
    }

    fn receive(&mut self, from: SiteId, message: Message) {
        if !self.is_peer(from) {
            return;
        }
        self.peers.get(from).heard = Some(self.now.time);
        match message {
            Message::Beat(beat) => self.on_beat(from, beat),
            Message::Election(election) => self.on_election(from, election),
            Message::Greeting(greeting) => self.on_greeting(from, greeting),
            // The sender repeats these once the greeting is over.
            _ if !self.out.is_greeted(from) => {}
            Message::Balance(balance) => self.on_balance(from, balance),
            Message::Handoff(handoff) => self.on_handoff(from, handoff),
            Message::Booking(number, booking) => self.on_booking(from, number, booking),
            Message::Market(job, market) => self.on_market(from, job, market),
        }
    }

    /// Moves the clock on, and fires what has come due. Returns whether anything had.
    fn advance(&mut self, now: Now) -> bool {
        let deadline = self.deadline();
        let late = now.time - deadline.max(self.now.time);
        self.now = now;
        if late > STALL && self.dozing.is_none() {
            self.role.excuse(late + STALL);
            self.peers.excuse(now.time, late, |_| true);
        }
        self.probation.expire(now.time);
        let is_round = now.time >= self.next_round && self.dozing.is_none();
        if is_round {
            self.next_round = now.time + ROUND;
            self.asking.renew_if_due(now.time);
            self.keep_in_touch();
            self.give_up_on_silent_sites();
            self.drop_unwanted_results();
            self.ledger.parking.expire(now.time);
            self.tend_bookings();
            self.tend_bids();
        }
        if is_round || self.calendar.next_change.is_some_and(|at| now.time >= at) {
            self.read_calendar();
        }
        self.inbox.expire_verdicts(now.time);
        is_round || now.time >= deadline
    }

    /// Draws every conclusion from the present state. Each entry point ends here.
    fn settle(&mut self) {
        loop {
            while let Some(handoff) = self.out.poll_loopback() {
                self.on_handoff(self.me, handoff);
            }
            self.ledger.retire_ended(self.now.wall, &mut self.out);
            self.bid_if_due();
            self.start_what_fits();
            self.use_reservations();
            self.recall_to_home();
            if !self.out.has_loopback() {
                break;
            }
        }
        self.drive_standby();
        self.use_rooms();
        let load = self.load_now();
        self.report_load(load);
        self.ask_for_room(load);
        self.introduce();
        self.lend_room();
        self.drive_master();
    }
}
