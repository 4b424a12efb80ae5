//! The site's side of the driver's contract: events and time go in, and effects and batches come out.

mod greeting;
mod keepalive;
mod settle;

use std::time::Duration;

use common::message::{HandoffMessage, Message};
use common::{HeartbeatRate, Now, SiteId, Time};

use crate::{Effect, Event, Site, WriteBatch};

/// How often a site runs its periodic checks of peers, reservations and bids.
pub(crate) const PERIODIC_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A timer this late means that the process was not running.
const STALL_THRESHOLD: Duration = Duration::from_millis(25);

impl Site {
    /// Applies one event, and acts on the new state.
    pub fn handle(&mut self, now: Now, event: Event) {
        self.handle_all(now, [event]);
    }

    /// Applies several events, and acts once, after the last of them.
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

    /// When the next [`Event::Tick`] is due.
    pub fn deadline(&self) -> Time {
        let watch = match self.heartbeats_paused {
            Some(_) => self.role.next_look().unwrap_or(Time(u64::MAX)),
            None => (self.next_periodic_check + HeartbeatRate::SLACK).min(self.role.deadline()),
        };
        let timers = [
            self.reporter.deadline(),
            self.room_requests.deadline(),
            self.room_lender.deadline(),
            self.rollback_check.deadline(),
            self.runs.grace_ends,
            self.calendar.next_change(),
        ];
        timers.into_iter().flatten().fold(watch, Time::min)
    }

    /// Turns heartbeats, and all else that only guards against failure, off or on again. A simulator
    /// does this at every site at once, to cross months in which it knows that nothing fails.
    pub fn pause_heartbeats(&mut self, now: Now, paused: bool) {
        if let Some(since) = self.heartbeats_paused.take() {
            self.role.excuse(now.time - since);
            self.peers.excuse(now.time, now.time - since, |peer| peer.connected);
            self.now = now;
        }
        self.handle(now, Event::Tick);
        self.heartbeats_paused = paused.then_some(now.time);
    }

    /// The next effect for the driver to carry out, if one is ready.
    pub fn poll_effect(&mut self) -> Option<Effect> {
        loop {
            let mut effect = self.out.poll()?;
            if let Effect::Send(_, Message::Handoff(HandoffMessage::Offer(offer))) = &mut effect {
                offer.position = self.position_for_peers();
            }
            // The keeper may have changed while the claim was being written.
            if !matches!(&effect, Effect::Start(start) if !self.runs.may_start(start)) {
                return Some(effect);
            }
        }
    }

    /// All that has changed since the last batch, if anything has.
    pub fn take_batch(&mut self) -> Option<WriteBatch> {
        self.job_table.save_progress(&mut self.out);
        self.own.queued = self.job_table.usage();
        self.out.take_batch(self.now.time, &mut self.own)
    }

    /// Whether anything waits to be written.
    pub fn has_batch(&self) -> bool {
        self.out.is_dirty()
    }

    /// Whether something waits for the next batch. If not, it may be left for a moment, to share a write with the
    /// next.
    pub fn is_batch_urgent(&self) -> bool {
        self.out.is_urgent()
    }

    /// Everything decided so far is durable once the batch with this many commits is.
    pub fn barrier(&self) -> u64 {
        self.out.barrier()
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Tick => {}
            Event::Synced(position) => self.out.synced(self.now.time, position),
            Event::Connected(peer) => self.connected(peer),
            Event::Disconnected(peer) => self.disconnected(peer),
            Event::Message(from, message) => self.receive(from, message),
            Event::Records(records) => self.learn(None, records),
            Event::Reachability(found) => self.publish_profile(Some(found)),
            Event::Background(load) => self.background = load,
            Event::Cluster(cluster) => self.on_cluster_load(cluster),
            Event::Bandwidth(peer, rate) => self.on_bandwidth(peer, rate),
            Event::GpusInUse(gpus) => self.runs.set_foreign_gpus(gpus),
            Event::InputsFixed { job, inputs } => self.inputs_fixed(job, inputs),
            Event::Behind(position) => self.on_rollback(position),
            Event::KeeperUp(state) => self.keeper_up(state),
            Event::KeeperDown => self.runs.keeper = None,
            Event::Parked(run, why) => self.run_parked(run, why),
            Event::Short(run, cause) => self.run_short(run, cause),
            Event::Started(run, at) => self.run_started(run, at),
            Event::Ended(run, outcome) => self.run_ended(run, outcome),
            Event::PreflightDone { origin, job, verdict } => self.on_preflight_done(origin, job, verdict),
            Event::PreflightDeferred { origin, job, cause } => self.on_preflight_deferred(origin, job, cause),
            Event::Collected { site, ticket, fetched } => self.collected(site, ticket, fetched),
            Event::Landed { job, index, landed } => self.landed(job, index, landed),
            Event::Leave => self.leave(),
        }
    }

    fn receive(&mut self, from: SiteId, message: Message) {
        if !self.is_peer(from) {
            return;
        }
        self.peers.get(from).heard = Some(self.now.time);
        match message {
            Message::Heartbeat(beat) => {
                self.note_beat(from, beat);
                self.on_beat(from, beat);
            }
            Message::Election(election) => self.on_election(from, election),
            Message::Greeting(greeting) => self.on_greeting(from, greeting),
            // The sender repeats these once the greeting is over.
            _ if !self.out.is_greeted(from) => {}
            Message::Balance(balance) => self.on_balance(from, balance),
            Message::Handoff(handoff) => self.receive_handoff(from, handoff),
            Message::Reservation(number, booking) => self.on_reservation_message(from, number, booking),
            Message::Market(job, market) => self.on_bid_message(from, job, market),
        }
    }

    fn receive_handoff(&mut self, from: SiteId, message: HandoffMessage) {
        if let Some(settled) = self.on_handoff(from, message) {
            self.on_offer_settled(settled);
        }
    }

    /// Moves the clock on, and fires what has come due. Returns whether anything had.
    pub(crate) fn advance(&mut self, now: Now) -> bool {
        let deadline = self.deadline();
        let late = now.time - deadline.max(self.now.time);
        self.now = now;
        if late > STALL_THRESHOLD && self.heartbeats_paused.is_none() {
            self.role.excuse(late + STALL_THRESHOLD);
            self.peers.excuse(now.time, late, |_| true);
        }
        self.rollback_check.expire(now.time);
        let is_check_due = now.time >= self.next_periodic_check && self.heartbeats_paused.is_none();
        if is_check_due {
            self.next_periodic_check = now.time + PERIODIC_CHECK_INTERVAL;
            self.room_requests.renew_if_due(now.time);
            self.send_keepalives();
            self.abandon_silent_sites();
            self.review_ended_attempts();
            self.job_table.parked_tasks.expire(now.time);
            self.review_reservations();
            self.review_bids();
        }
        if is_check_due || self.calendar.next_change().is_some_and(|at| now.time >= at) {
            self.read_calendar();
        }
        self.preflights.expire_verdicts(now.time);
        is_check_due || now.time >= deadline
    }
}
