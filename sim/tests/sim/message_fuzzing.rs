//! A member may say anything that the types allow. That must never panic, overflow or hang a site.
//! `GRIDLB_LIES` is the number of seeds.

use std::sync::Arc;
use std::time::Duration;

use common::cause::{HoldRefusal, LossCause, StartDelay, UnfitCause};
use common::message::*;
use common::*;
use gridlb_sim::world::{
    FakeSigner, Machine, MachineSetup, Observation, Observer, SeededRng, SimulatedJob, World,
};
use gridlb_sim::{ms, secs};
use scheduler::Row;
use uuid::Uuid;

const FUZZING_SITE: usize = 1;

/// A member's lies can break the promises about its own guests, so none is checked here.
struct NoChecks;

impl Observer for NoChecks {
    fn observe(&mut self, _: &Machine, _: Observation<'_>) {}
}

#[test]
fn no_message_from_a_member_upsets_a_site() {
    let seeds = std::env::var("GRIDLB_LIES").map_or(100, |count| count.parse().expect("a number of seeds"));
    for seed in 0..seeds {
        println!("seed {seed}");
        let mut world = World::new(seed, NoChecks);
        world.found_grid([2, 4, 4].map(MachineSetup::cores));
        world.run(secs(2));
        for _ in 0..300 {
            let to = world.rng.pick(&[0, 2]);
            let message = MessageFuzzer::facing(&mut world, to).message();
            world.deliver(FUZZING_SITE, to, message);
            match world.rng.below(40) {
                0 => world.kill(to),
                1..4 => {
                    let budget = world.rng.chance(0.3).then_some(1.0);
                    world.grant(to, FUZZING_SITE, 1.0);
                    _ = world.submit(
                        to,
                        SimulatedJob {
                            tasks: 12,
                            retries: 1,
                            budget,
                            length: ms(200),
                            ..SimulatedJob::default()
                        },
                    )
                }
                4 => world.retry(to, JobNo(1), None),
                _ => {}
            }
            world.boot(to);
            let span = world.rng.span(ms(100));
            world.run(span);
        }
        world.run(secs(3));
    }
}

/// Mixes extreme values with those that the victim expects, so that messages get past its first checks.
struct MessageFuzzer {
    rng: SeededRng,
    sites: Vec<SiteId>,
    term: Term,
    position: StorePosition,
    tickets: Vec<Ticket>,
    now: Time,
}

impl MessageFuzzer {
    fn facing(world: &mut World<NoChecks>, victim: usize) -> Self {
        let rng = SeededRng::new(world.rng.number(..));
        let disk = world.machines()[victim].disk.as_ref().expect("it has joined");
        let tickets = disk.rows.values().filter_map(|row| match row {
            Row::Task(_, _, task) => task.placement().map(|(_, ticket)| ticket),
            Row::Run(run, _) => Some(run.ticket),
            _ => None,
        });
        Self {
            rng,
            sites: vec![world.id(0), world.id(1), world.id(2), SiteId([0; 32]), SiteId([255; 32])],
            term: disk.site.term,
            position: disk.site.position,
            tickets: tickets.chain([disk.site.next_ticket]).collect(),
            now: world.clocks(victim).time,
        }
    }

    fn message(&mut self) -> Message {
        match self.rng.below(14) {
            0 | 1 => Message::Heartbeat(self.beat()),
            2 => Message::Greeting(self.greeting()),
            3 if self.flag() => Message::Election(ElectionMessage::Doubt { round: self.time() }),
            3 => Message::Election(ElectionMessage::Veto { round: self.time(), claim: self.claim() }),
            4..8 => Message::Balance(self.balance()),
            8 => self.booking(),
            9 => self.market(),
            _ => Message::Handoff(self.handoff()),
        }
    }

    fn beat(&mut self) -> Heartbeat {
        let kinds = [HeartbeatKind::Ping { sent: self.time() }, HeartbeatKind::Pong { echo: self.time() }];
        let stances = [
            ClaimedRole::Leads(self.claim()),
            ClaimedRole::Follows(self.term()),
            ClaimedRole::Leaderless(self.term()),
        ];
        let (kind, claimed_role) = (self.rng.pick(&kinds), self.rng.pick(&stances));
        Heartbeat {
            kind,
            claimed_role,
            leaving: self.flag(),
            position: self.position(),
            roster: self.number(),
            table: self.number(),
        }
    }

    fn greeting(&mut self) -> Greeting {
        match self.rng.below(8) {
            0 | 1 => Greeting::Hello { roster: self.number() },
            2 => Greeting::Welcome { records: Vec::new(), mine: self.position(), yours: self.position() },
            3 | 4 => Greeting::Ready,
            _ => Greeting::Records(self.list(Self::record)),
        }
    }

    fn record(&mut self) -> RosterRecord {
        let fact = if self.flag() {
            RosterChange::Drain {
                site: self.site(),
                draining: self.flag(),
                evicting: self.flag(),
                version: self.number(),
            }
        } else {
            let addresses = vec!["a".repeat(self.rng.pick(&[0, 9, 400])); self.rng.pick(&[0, 1, 20])];
            let profile = SiteProfile {
                capacity: self.capacity(),
                addresses,
                reachability: self.rng.pick(&[Reachability::Dialable, Reachability::OutboundOnly]),
                ..SiteProfile::default()
            };
            RosterChange::Profile { profile, version: self.number() }
        };
        RosterRecord::sign(&FakeSigner(self.sites[FUZZING_SITE]), self.sites[0], fact)
    }

    fn balance(&mut self) -> BalanceMessage {
        let (term, stamp) = (self.term(), self.stamp());
        match self.rng.below(9) {
            0 => BalanceMessage::Report { term, stamp, load: self.load() },
            1 => {
                let entries =
                    self.list(|liar| (liar.site(), LoadEntry { load: liar.load(), up: liar.flag() }));
                BalanceMessage::Table {
                    term,
                    delta: LoadTableDelta { from: self.number(), to: self.number(), entries },
                }
            }
            2 => {
                let kinds = self.list(|liar| (liar.requirements().into(), liar.flag()));
                let pinned = self.list(Self::site);
                let need = RoomRequest { episode: self.stamp(), cores: self.number(), kinds, pinned };
                BalanceMessage::Ask { term, stamp, need: self.flag().then_some(need) }
            }
            3 => BalanceMessage::Introduce { asker: self.site() },
            4 => BalanceMessage::DialBack { site: self.site() },
            5 => BalanceMessage::Want { stamp, task_sizes: self.list(Self::task_size) },
            6 => BalanceMessage::Check(
                self.offer(OfferId { number: Ticket(0), floor: Ticket(0), generation: 0 }).spec,
            ),
            7 => BalanceMessage::Checked {
                job: Uuid::nil(),
                verdict: self.maybe(Self::size).map(FreeCapacity::open).ok_or(UnfitCause::MalformedOffer),
            },
            _ => {
                let (free, spare, quick) = (self.size(), self.size(), self.size());
                let free_capacity = FreeCapacity {
                    free,
                    spare,
                    until: self.span(),
                    short_task_resources: quick,
                    queueable_work: self.span(),
                };
                let [speed, next, usual] = [(); 3].map(|()| self.number() as u32);
                let site_forecast = SiteForecast { speed: speed.into(), next, usual, wait: self.span() };
                BalanceMessage::Room(RoomReport { free_capacity, site_forecast, generation: self.number() })
            }
        }
    }

    fn booking(&mut self) -> Message {
        let booking = match self.rng.below(5) {
            0 => ReservationMessage::Inquire { cores: self.cores(), now: WallTime(self.number()) },
            1 => ReservationMessage::Openings(Ok(self.list(Self::period))),
            2 => ReservationMessage::Hold { period: self.period(), cores: self.cores(), user: String::new() },
            3 => ReservationMessage::Release,
            _ => ReservationMessage::Held(self.maybe(Self::number).ok_or(HoldRefusal::Draining)),
        };
        Message::Reservation(JobNo(self.number()), booking)
    }

    fn market(&mut self) -> Message {
        let [rate, allowed, spent] = [(); 3].map(|()| Credits(self.number()));
        let market = match self.rng.below(3) {
            0 => BidMessage::Bid(Bid {
                user: "ada".into(),
                rate,
                allowed,
                spent,
                task_size: self.task_size(),
                tasks: self.cores(),
            }),
            1 => BidMessage::Quote(Quote { others: rate, spent, balance: allowed }),
            _ => BidMessage::Won { tasks: self.cores(), generation: self.number() },
        };
        Message::Market(JobNo(self.number()), market)
    }

    fn period(&mut self) -> Period {
        Period { start: WallTime(self.number()), end: WallTime(self.number()) }
    }

    fn handoff(&mut self) -> HandoffMessage {
        let ticket = self.ticket();
        let floor = if self.rng.chance(0.02) { self.ticket() } else { Ticket(0) };
        let id = OfferId { number: ticket, floor, generation: self.position().generation };
        match self.rng.below(10) {
            0..3 => HandoffMessage::Offer(self.offer(id)),
            3 => HandoffMessage::Withdraw(id),
            4 => {
                let answers = [
                    OfferAnswer::Took { below: self.ticket() },
                    OfferAnswer::Unfit(UnfitCause::MalformedOffer),
                    OfferAnswer::Forgotten,
                ];
                HandoffMessage::Answer { offer: ticket, answer: self.rng.pick(&answers) }
            }
            5 => self.rng.pick(&[
                HandoffMessage::Cancel(ticket),
                HandoffMessage::Recall(ticket),
                HandoffMessage::Inquire(ticket),
                HandoffMessage::Confirm(ticket),
            ]),
            6 => HandoffMessage::Update(ticket, RunUpdate::Started(WallTime(self.number()))),
            7 => HandoffMessage::Update(
                ticket,
                self.rng.pick(&[
                    RunUpdate::Parked(StartDelay::StateDiskFull),
                    RunUpdate::Suspended(WallTime(0), None),
                ]),
            ),
            _ => HandoffMessage::Update(ticket, RunUpdate::Ended(self.outcome())),
        }
    }

    fn offer(&mut self, id: OfferId) -> Offer {
        let (task_size, mut next) = (self.task_size(), id.number.0);
        let uuid = Uuid::from_u128(self.rng.below(3) as u128);
        let Resources { cores, memory, gpus } = task_size.size;
        let spec =
            SimulatedJob { cores, memory, gpus, ..SimulatedJob::default() }.spec(uuid, JobNo(self.number()));
        let tasks = self.list(|liar| {
            let ticket = Ticket(next);
            next = next.wrapping_add(1);
            Attempt { ticket, index: liar.cores(), number: liar.cores(), unstarted: liar.cores() }
        });
        Offer {
            id,
            spec: Arc::new(spec),
            task_size,
            tasks,
            may_restart: self.flag(),
            is_array: self.flag(),
            lines: self.list(|_| String::new()),
            position: self.position(),
        }
    }

    fn outcome(&mut self) -> Outcome {
        let exits = [
            Exit::Code(0),
            Exit::Signal(i32::MIN),
            Exit::Cancelled,
            Exit::Returned,
            Exit::Preempted,
            Exit::Evicted(common::cause::EvictionCause::DiskShare),
            Exit::DependencyFailed(JobNo(self.number())),
            Exit::not_started(UnfitCause::MalformedOffer),
            Exit::lost(LossCause::KeeperDied),
        ];
        Outcome {
            denied: None,
            notes: Vec::new(),
            exit: self.rng.pick(&exits),
            started: self.maybe(|liar| WallTime(liar.number())),
            usage: ResourceUsage {
                elapsed: self.span(),
                cpu: self.span(),
                peak_memory: self.number(),
                disk_bytes: self.number(),
            },
            output: self
                .rng
                .pick(&[Output::default(), Output::Spooled { files: true, lengths: [0, u64::MAX] }]),
        }
    }

    fn claim(&mut self) -> MasterClaim {
        MasterClaim {
            term: self.term(),
            followed: self.flag(),
            backup: self.maybe(Self::site),
            appointment: self.number(),
        }
    }

    fn term(&mut self) -> Term {
        let others =
            [self.sites[FUZZING_SITE], self.site()].map(|master| Term { epoch: self.number(), master });
        self.rng.pick(&[self.term, self.term, others[0], others[1]])
    }

    fn position(&mut self) -> StorePosition {
        let [generation, commits, session, job] = [(); 4].map(|()| self.number());
        if self.flag() {
            self.position
        } else {
            StorePosition { generation, commits, session, next_job: JobNo(job), seal: job }
        }
    }

    fn stamp(&mut self) -> SequenceNumber {
        SequenceNumber {
            session: self.rng.pick(&[0, u64::MAX]),
            count: self.rng.pick(&[self.now.0, self.now.0, u64::MAX]),
        }
    }

    fn task_size(&mut self) -> TaskSize {
        let [estimate, typical, expected] = [(); 3].map(|()| self.maybe(Self::span));
        TaskSize { size: self.size(), estimate, typical, expected, is_proven: self.flag() }
    }

    fn load(&mut self) -> Load {
        Load {
            capacity: self.number(),
            demand: self.number(),
            speed: (self.number() as u32).into(),
            backfill_cores: self.number() as u32,
        }
    }

    fn ticket(&mut self) -> Ticket {
        if self.rng.chance(0.7) { self.rng.pick(&self.tickets) } else { Ticket(self.number()) }
    }

    fn time(&mut self) -> Time {
        if self.flag() { self.now } else { Time(self.number()) }
    }

    fn site(&mut self) -> SiteId {
        self.rng.pick(&self.sites)
    }

    fn span(&mut self) -> Duration {
        self.rng.pick(&[Duration::ZERO, Duration::from_nanos(1), ms(5), secs(u64::MAX / 2), Duration::MAX])
    }

    fn capacity(&mut self) -> Capacity {
        Capacity {
            resources: self.size(),
            labels: self.maybe(|_| SimulatedJob::label()).into_iter().collect(),
            per_task_limit: self.maybe(Self::size),
            backend: self.rng.pick(&[BackendCapabilities::LOCAL, BackendCapabilities::SLURM]),
            max_time_limit: self.maybe(Self::span),
        }
    }

    fn requirements(&mut self) -> Requirements {
        let Capacity { resources, labels, .. } = self.capacity();
        Requirements { resources, labels }
    }

    fn size(&mut self) -> Resources {
        let (memory, gpus) = (self.maybe(Self::number), self.maybe(Self::cores));
        Resources { cores: self.cores(), memory: memory.unwrap_or(0), gpus: gpus.unwrap_or(0) }
    }

    fn cores(&mut self) -> u32 {
        self.rng.pick(&[0, 1, 1, 1, 2, limits::CORES, u32::MAX])
    }

    fn number(&mut self) -> u64 {
        let any = self.rng.number(..);
        self.rng.pick(&[0, 1, 4_000, any, u64::MAX - 2, u64::MAX - 1, u64::MAX])
    }

    fn flag(&mut self) -> bool {
        self.rng.chance(0.5)
    }

    fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.flag().then(|| make(self))
    }

    fn list<T>(&mut self, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let length =
            if self.rng.chance(0.005) { 20_000 } else { self.rng.pick(&[0, 1, 2, 3, limits::BATCH]) };
        (0..length).map(|_| make(self)).collect()
    }
}
