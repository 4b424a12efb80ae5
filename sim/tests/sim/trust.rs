//! The rules of trust, each from the side that is refused.

use common::message::{
    BalanceMessage, ClaimedRole, Greeting, HandoffMessage, Heartbeat, HeartbeatKind, Message, OfferAnswer,
    RunUpdate, StorePosition,
};
use common::{Exit, MasterClaim, Outcome, RosterChange, RosterRecord, Term, Time, WallTime};
use gridlb_sim::checks::run_until_converged;
use gridlb_sim::world::{FakeSigner, MachineSetup};
use gridlb_sim::{ms, secs};
use scheduler::{Invitation, JoinDenial, MembershipError, TaskPhase, TaskStage};

use crate::scenario::{CheckedWorld, ScenarioSteps, pinned, with_cores};

const SECRET: [u8; 32] = [7; 32];

fn newcomer(grid: &mut CheckedWorld, name: &str) -> usize {
    grid.add_machine(name, MachineSetup::cores(1))
}

fn signed(grid: &CheckedWorld, by: usize, fact: RosterChange) -> RosterRecord {
    RosterRecord::sign(&FakeSigner(grid.id(by)), grid.id(0), fact)
}

fn joining(grid: &CheckedWorld, at: usize) -> RosterChange {
    RosterChange::Join {
        site: grid.id(at),
        name: grid.machines()[at].name.clone(),
        admin: true,
        at: WallTime(0),
    }
}

fn admit(
    grid: &mut CheckedWorld,
    at: usize,
    peer: usize,
    credentials: Vec<RosterRecord>,
) -> Result<(), JoinDenial> {
    let peer = grid.id(peer);
    grid.call(at, |site, now| site.admit(now, peer, credentials)).unwrap()
}

fn remove(grid: &mut CheckedWorld, admin: usize, target: usize) -> Result<(), MembershipError> {
    let target = grid.id(target);
    grid.call(admin, |site, now| site.remove(now, target)).unwrap()
}

fn invite(grid: &mut CheckedWorld, admin: usize, life_ms: u64) -> Result<(), MembershipError> {
    let invitation =
        |wall: WallTime| Invitation { uses: 1, expires: WallTime(wall.0 + life_ms), admin: false };
    grid.call(admin, |site, now| site.invite(now, SECRET, invitation(now.wall))).unwrap()
}

fn redeem(grid: &mut CheckedWorld, name: &str, admin: usize) -> Option<JoinDenial> {
    let at = newcomer(grid, name);
    grid.enrol(at, admin, SECRET);
    grid.run(secs(1));
    grid.machines()[at].denial.clone()
}

fn lists(grid: &CheckedWorld, at: usize, member: usize) -> bool {
    grid.site(at).roster().get(grid.id(member)).is_some()
}

#[test]
fn an_uninvited_site_is_turned_away_and_leaves_nothing_behind() {
    with_cores(&[1, 1], |grid| {
        let (stranger, digest) = (newcomer(grid, "stranger"), grid.site(0).roster().digest());
        let own_word = signed(grid, stranger, joining(grid, stranger));
        assert_eq!(admit(grid, 0, stranger, vec![own_word]), Err(JoinDenial::NotInvited));
        let borrowed = grid.site(1).roster().credentials(grid.id(1));
        assert_eq!(admit(grid, 0, stranger, borrowed), Err(JoinDenial::NotInvited));
        assert_eq!(grid.site(0).roster().digest(), digest);
    });
}

#[test]
fn a_forged_record_and_one_from_another_grid_count_for_nothing() {
    with_cores(&[1, 1, 1], |grid| {
        let stranger = newcomer(grid, "stranger");
        let mut forged = signed(grid, stranger, joining(grid, stranger));
        forged.by = grid.id(0);
        let foreign = RosterRecord::sign(&FakeSigner(grid.id(0)), grid.id(stranger), joining(grid, stranger));
        let altered = RosterRecord::unverified(
            grid.id(0),
            joining(grid, stranger),
            signed(grid, 0, joining(grid, 2)).signature,
        );
        let records = vec![forged, foreign, altered];
        assert_eq!(admit(grid, 1, stranger, records.clone()), Err(JoinDenial::NotInvited));
        grid.deliver(2, 1, Message::Greeting(Greeting::Records(records)));
        assert!(!lists(grid, 1, stranger));
    });
}

#[test]
fn an_invitation_works_once_before_it_expires_and_only_at_its_issuer() {
    with_cores(&[1, 1], |grid| {
        invite(grid, 0, 60_000).unwrap();
        assert_eq!(redeem(grid, "elsewhere", 1), Some(JoinDenial::UnknownInvitation));
        assert_eq!(redeem(grid, "s1", 0), Some(JoinDenial::NameTaken("s1".parse().unwrap())));
        assert_eq!(redeem(grid, "first", 0), None);
        grid.kill(0);
        grid.boot(0);
        assert_eq!(redeem(grid, "second", 0), Some(JoinDenial::Spent));

        invite(grid, 1, 60_000).unwrap();
        grid.run(secs(60));
        assert_eq!(redeem(grid, "late", 1), Some(JoinDenial::Expired));
    });
}

#[test]
fn a_removed_site_is_told_so_and_its_guests_are_lost() {
    with_cores(&[1, 1, 1], |grid| {
        let job = grid.give(0, pinned(2, secs(100)));
        grid.run(secs(1));
        let credentials = grid.site(2).roster().credentials(grid.id(2));
        remove(grid, 1, 2).unwrap();
        grid.run(secs(5));
        assert!(matches!(admit(grid, 0, 2, credentials), Err(JoinDenial::Removed(_))));
        assert!(!lists(grid, 2, 2));
        assert_eq!((grid.count(0, job, TaskStage::Lost), grid.machines()[2].keeper.held().0.cores), (1, 0));
    });
}

#[test]
fn what_a_removed_admin_signed_unseen_is_void_and_the_rest_stands() {
    with_cores(&[1, 1, 1], |grid| {
        let (seen, unseen) = (newcomer(grid, "seen"), newcomer(grid, "unseen"));
        grid.join(seen, 2, false);
        run_until_converged(grid);
        grid.partition(&[2, unseen]);
        remove(grid, 0, 2).unwrap();
        grid.join(unseen, 2, true);
        remove(grid, 2, 1).unwrap();
        grid.run(secs(5));
        let unseen_records = grid.site(2).roster().records().cloned().collect();
        grid.deliver(seen, 0, Message::Greeting(Greeting::Records(unseen_records)));

        grid.restore_network();
        run_until_converged(grid);
        assert_eq!([0, 1, 2, seen, unseen].map(|at| lists(grid, 0, at)), [true, true, false, true, false]);
        assert!(!lists(grid, unseen, unseen));
    });
}

#[test]
fn a_site_that_knows_its_removal_to_be_void_is_let_back_in() {
    with_cores(&[1; 4], |grid| {
        grid.partition(&[0, 1]);
        remove(grid, 0, 2).unwrap();
        remove(grid, 2, 0).unwrap();
        remove(grid, 2, 1).unwrap();
        grid.run(secs(5));
        assert!(!lists(grid, 3, 1));
        // Only site 1 is left to say that site 2 had lost its authority.
        grid.kill(0);
        grid.restore_network();
        grid.elect(&[1, 3], secs(20));
        assert_eq!([0, 1, 2, 3].map(|at| lists(grid, 3, at)), [false, true, false, true]);
    });
}

#[test]
fn admins_that_remove_each_other_take_nobody_else_with_them() {
    with_cores(&[1; 5], |grid| {
        let removals = [(1, 2), (2, 1), (2, 3), (3, 4)]
            .map(|(by, at)| signed(grid, by, RosterChange::Remove { site: grid.id(at), keeps: Vec::new() }));
        grid.deliver(1, 0, Message::Greeting(Greeting::Records(removals.into())));
        assert_eq!([1, 2, 3, 4].map(|at| lists(grid, 0, at)), [false, false, true, false]);
    });
}

#[test]
fn a_removed_admin_cannot_sign_its_way_back_in() {
    with_cores(&[1; 3], |grid| {
        for (inviter, name) in [(1, "a"), (2, "b")] {
            let at = newcomer(grid, name);
            grid.join(at, inviter, true);
            run_until_converged(grid);
        }
        // Both ways round, as the order in which joins are counted must not matter.
        for (remover, removed) in [(3, 2), (4, 1)] {
            remove(grid, remover, removed).unwrap();
            run_until_converged(grid);
            let (site, digest) = (grid.id(remover), grid.site(0).roster().digest());
            let demotion =
                RosterChange::Join { site, name: "x".parse().unwrap(), admin: false, at: WallTime(0) };
            for fact in [demotion, RosterChange::Remove { site, keeps: Vec::new() }, joining(grid, removed)] {
                let credentials = vec![signed(grid, removed, fact)];
                assert!(matches!(admit(grid, 0, removed, credentials), Err(JoinDenial::Removed(_))));
            }
            assert_eq!(grid.site(0).roster().digest(), digest);
        }
    });
}

#[test]
fn only_an_admin_invites_removes_or_drains_another() {
    with_cores(&[1, 1], |grid| {
        let (plain, friend) = (newcomer(grid, "plain"), newcomer(grid, "friend"));
        grid.join(plain, 0, false);
        run_until_converged(grid);
        let (target, refused) = (grid.id(1), Err(MembershipError::NotAdmin));
        assert_eq!(invite(grid, plain, 1_000), refused);
        assert_eq!(remove(grid, plain, 1), refused);
        assert_eq!(grid.call(plain, |site, now| site.set_draining(now, target, true)).unwrap(), refused);

        // Nor does it help to sign the records by hand.
        let digest = grid.site(0).roster().digest();
        let facts = [
            joining(grid, friend),
            joining(grid, plain),
            RosterChange::Remove { site: target, keeps: Vec::new() },
            RosterChange::Drain { site: target, draining: true, evicting: true, version: 9 },
        ];
        let records = facts.map(|fact| signed(grid, plain, fact)).into();
        grid.deliver(plain, 0, Message::Greeting(Greeting::Records(records)));
        assert_eq!(grid.site(0).roster().digest(), digest);
    });
}

#[test]
fn a_site_cannot_claim_the_term_of_another_or_write_its_table() {
    with_cores(&[1; 4], |grid| {
        let ((master, backup), epoch) = (grid.pair(), grid.epoch(0));
        let [liar, named] = grid.all_but(&[master, backup])[..] else { unreachable!() };
        let term = Term { epoch: epoch + 9, master: grid.id(named) };
        let claimed_role =
            ClaimedRole::Leads(MasterClaim { term, followed: true, backup: None, appointment: 1 });
        for to in [master, backup] {
            let kind = HeartbeatKind::Pong { echo: Time(u64::MAX) };
            let beat = Heartbeat {
                kind,
                claimed_role,
                leaving: false,
                position: StorePosition::default(),
                roster: 0,
                table: 0,
            };
            grid.deliver(liar, to, Message::Heartbeat(beat));
        }
        let entries = vec![(grid.id(named), common::LoadEntry::default())];
        let delta = common::LoadTableDelta { from: 0, to: u64::MAX, entries };
        let term = Term { epoch, master: grid.id(master) };
        grid.deliver(liar, backup, Message::Balance(BalanceMessage::Table { term, delta }));
        assert_eq!((grid.pair(), grid.epoch(master)), ((master, backup), epoch));
        assert!(grid.site(backup).members().all(|member| member.up));
    });
}

#[test]
fn a_site_cannot_touch_tickets_that_are_not_its_own() {
    with_cores(&[1, 1, 1], |grid| {
        grid.intercept(|message| {
            matches!(message, Message::Handoff(HandoffMessage::Answer { .. } | HandoffMessage::Update(..)))
        });
        let job = grid.give(0, pinned(1, secs(1)));
        grid.run(ms(100));
        let TaskPhase::Offered { ticket, offer, .. } = *grid.first_task(0, job).phase() else {
            panic!("it is on offer")
        };
        // Once while the task runs, and once while its result waits to be confirmed.
        for _ in 0..2 {
            let refusal = HandoffMessage::Answer { offer, answer: OfferAnswer::Took { below: offer } };
            let failure = HandoffMessage::Update(ticket, RunUpdate::Ended(Outcome::bare(Exit::Code(1))));
            for (to, lie) in [
                (0, refusal),
                (0, failure),
                (1, HandoffMessage::Cancel(ticket)),
                (1, HandoffMessage::Confirm(ticket)),
            ] {
                grid.deliver(2, to, Message::Handoff(lie));
            }
            grid.run(secs(2));
        }
        grid.take_intercepted();
        grid.close_connection(0, 1);
        grid.finish(0, job);
        assert_eq!((grid.count(0, job, TaskStage::Succeeded), grid.ran_at(0, job)), (1, vec![1]));
    });
}
