//! Builds a site from what its store holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::message::StorePosition;
use common::{BackgroundLoad, ClusterLoad, JobNo, Now, Signer};

use crate::balance::{LoadReporter, RoomLender, RoomRequests};
use crate::bids::{Accounts, Bidder};
use crate::election::ElectionRole;
use crate::grid::PeerLinks;
use crate::handoff::{OfferAnswers, Preflights};
use crate::jobs::{JobTable, UnreadJobs};
use crate::outbox::Outbox;
use crate::prediction::SiteShortages;
use crate::reservations::{HoldCalendar, OwnReservations};
use crate::rollback::RollbackCheck;
use crate::runs::RunTable;
use crate::{Roster, Row, Site, SiteConfig, SiteCounters, SiteRow};

/// What the rows that a site is restored from leave out.
#[derive(Default)]
pub struct OmittedRows {
    /// The [plain](crate::JobProgress::is_plain) jobs from this number on are left out, unless one of the rows
    /// follows them. They must come through [`Site::read_page`].
    pub unread: Option<JobNo>,
    /// If this is set, it is the roster, and its records are left out.
    pub roster: Option<Arc<Roster>>,
}

impl Site {
    /// `rows` are all that the store holds but `own`, in any order. Ended jobs may be left out.
    pub fn restore(
        now: Now,
        config: SiteConfig,
        signer: Arc<dyn Signer>,
        own: SiteRow,
        rows: Vec<Row>,
    ) -> Self {
        Self::restore_part(now, config, signer, own, rows, OmittedRows::default())
    }

    /// Like [`Site::restore`], from only some of the rows.
    pub fn restore_part(
        now: Now,
        config: SiteConfig,
        signer: Arc<dyn Signer>,
        mut own: SiteRow,
        mut rows: Vec<Row>,
        OmittedRows { unread, roster }: OmittedRows,
    ) -> Self {
        let me = signer.site();
        let loaded = own.position;
        // Following the wall clock keeps these unique even if the store has gone back in time.
        // If the clock has too, its last digits still make a stride that the lost time did not take.
        let stride = 1 + now.wall.0 % 1_024;
        own.position.session = now.wall.0.max(loaded.session + stride);
        own.next_ticket.0 = (own.next_ticket.0 + (stride << 15)).max(now.wall.0.saturating_mul(1 << 15));
        let mut site = Self {
            me,
            signer,
            now,
            loaded,
            sealed: StorePosition::default(),
            out: Outbox::new(me, own.position),
            roster: roster.unwrap_or_else(|| Arc::new(Roster::new(own.grid))),
            invitations: BTreeMap::new(),
            peers: PeerLinks::new(now.time),
            role: ElectionRole::leaderless(now.time, me, own.term),
            leaving: false,
            rollback_check: RollbackCheck::Over,
            reporter: LoadReporter::default(),
            room_requests: RoomRequests::default(),
            room_lender: RoomLender::default(),
            job_table: JobTable::new(me, config.clone()),
            offer_answers: OfferAnswers::default(),
            ended_attempts: BTreeMap::new(),
            preflights: Preflights::default(),
            shortages: SiteShortages::default(),
            runs: RunTable::default(),
            reservations: OwnReservations::default(),
            calendar: HoldCalendar::default(),
            bidder: Bidder::default(),
            accounts: Accounts::default(),
            background: BackgroundLoad::default(),
            cluster: ClusterLoad::default(),
            heartbeats_paused: None,
            counters: SiteCounters::default(),
            stamps: 0,
            next_periodic_check: now.time,
            own,
            config,
        };
        rows.sort_by_cached_key(Row::key);
        site.job_table.unread_jobs = unread.map(|next| UnreadJobs::new(next, now));
        site.load(rows);
        site.count_unread_jobs();
        site.out.touch();
        site.publish_profile(None);
        site.begin_rollback_check();
        site.repeat_to_receiver(me);
        site.repeat_to_origin(me);
        site.drop_former_members();
        site.resume_reservations();
        site.settle();
        site
    }

    fn load(&mut self, rows: Vec<Row>) {
        let mut records = Vec::new();
        for row in rows {
            match row {
                Row::Record(record) => records.push(record),
                Row::Invitation(hash, invitation) => drop(self.invitations.insert(hash, invitation)),
                Row::Peer(site, row) => self.peers.get(site).row = row,
                Row::Lesson(similarity, lesson) => self.job_table.history.load(similarity, lesson),
                Row::Reservation(number, reservation) => self.load_reservation(number, reservation),
                Row::Hold(asker, number, hold) => self.calendar.load(asker, number, hold),
                Row::Account(name, account) => self.accounts.load_account(name, account),
                Row::Entry(id, entry) => self.accounts.load_entry(id, entry),
                Row::Job(job) => self.job_table.load_job(self.now, job),
                Row::Progress(number, progress) => self.job_table.load_progress(number, progress),
                Row::Task(number, index, task) => self.job_table.load_task(number, index, task),
                Row::Spec(origin, spec) => self.runs.load_spec(origin, spec),
                Row::Run(id, row) => self.runs.load_run(self.now.time, id, row),
                Row::Answer(origin, offer, answer) => self.offer_answers.load_answer(origin, offer, answer),
                Row::Output { .. } => {}
            }
        }
        if !records.is_empty() {
            Arc::make_mut(&mut self.roster).merge(records);
        }
    }
}
