//! Tests that no invitation token or message, however malformed, causes a panic or takes much memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::cause::UnfitCause;
use common::message::{BalanceMessage, ElectionMessage, Greeting, HandoffMessage, Message, OfferAnswer};
use common::{
    Capacity, RosterChange, RosterRecord, Signature, SiteId, SiteProfile, Ticket, Time, WallTime, limits,
    wire,
};
use gridlb_site_agent::net::{BadInvitation, InvitationToken};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// An allocator that counts the bytes that each thread asks for.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

fn decodes_within_bounds(bytes: &[u8]) -> bool {
    ALLOCATED.set(0);
    let _ = wire::decode::<Message>(bytes);
    ALLOCATED.get() <= 3 * limits::FRAME_BYTES
}

fn tokens() -> impl Strategy<Value = InvitationToken> {
    let address =
        prop_oneof!["[a-z.]{1,294}:7[0-9]{3}", any::<std::net::SocketAddr>().prop_map(|a| a.to_string())];
    (any::<([u8; 32], Option<[u8; 32]>, [u8; 16], u64)>(), vec(address, 0..=limits::ADDRESSES)).prop_map(
        |((grid, issuer, secret, expires), addresses)| InvitationToken {
            grid: SiteId(grid),
            issuer: SiteId(issuer.unwrap_or(grid)),
            addresses,
            secret,
            expires: WallTime(expires),
        },
    )
}

fn messages() -> Vec<Message> {
    let site = SiteId([1; 32]);
    let profile = SiteProfile {
        capacity: Capacity::cores(4),
        addresses: vec!["host:1".into()],
        reachability: common::Reachability::Dialable,
        ..SiteProfile::default()
    };
    let changes = [
        RosterChange::Join { site, name: "lab".parse().unwrap(), admin: true, at: WallTime(1) },
        RosterChange::Remove { site, keeps: vec![Signature(vec![2; 4])] },
        RosterChange::Profile { profile, version: 1 },
    ];
    let records = changes.map(|change| RosterRecord::unverified(site, change, Signature(vec![3; 4])));
    vec![
        Message::Greeting(Greeting::Records(records.into())),
        Message::Election(ElectionMessage::Doubt { round: Time(5) }),
        Message::Balance(BalanceMessage::Introduce { asker: site }),
        Message::Handoff(HandoffMessage::Answer {
            offer: Ticket(1),
            answer: OfferAnswer::Unfit(UnfitCause::PathMissing { path: "/bin/tool".into() }),
        }),
        Message::Handoff(HandoffMessage::Cancel(Ticket(300))),
    ]
}

/// Mostly small numbers, which get past enum tags, and the markers of long integers.
fn likely_bytes() -> impl Strategy<Value = u8> {
    prop_oneof![6 => 0..5u8, 1 => 250..=255u8, 1 => any::<u8>()]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_token_is_one_safe_word_that_reads_back(token in tokens()) {
        let text = token.to_string();
        prop_assert!(text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)));
        prop_assert_eq!(format!(" {text}\n").parse(), Ok(token));
    }

    #[test]
    fn a_cut_or_mistyped_token_is_called_damaged(token in tokens(), at: Index, typo in "[A-Za-z0-9]") {
        let mut text = token.to_string();
        let at = "gridlb1_".len() + at.index(text.len() - "gridlb1_".len());
        prop_assert_eq!(text[..at].parse::<InvitationToken>(), Err(BadInvitation::Damaged));
        if text[at..=at] != typo {
            text.replace_range(at..=at, &typo);
            prop_assert_eq!(text.parse::<InvitationToken>(), Err(BadInvitation::Damaged));
        }
    }

    #[test]
    fn other_text_is_no_token(text in "(gridlb1_)?\\PC{0,200}") {
        prop_assert!(text.parse::<InvitationToken>().is_err());
    }

    #[test]
    fn arbitrary_bytes_do_no_harm(inputs in vec(vec(likely_bytes(), 0..200), 10)) {
        prop_assert!(inputs.iter().all(|bytes| decodes_within_bounds(bytes)));
    }

    #[test]
    fn a_mutated_message_does_no_harm(
        message in select(messages()),
        edits in vec((any::<Index>(), vec(likely_bytes(), 1..9)), 1..4),
    ) {
        let mut bytes = wire::encode(&message);
        for (at, new) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..=at, new);
            prop_assert!(decodes_within_bounds(&bytes));
        }
    }
}
