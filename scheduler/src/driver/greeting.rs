//! The greeting that opens each connection, after which every part of the site repeats what it has open with that
//! peer.

use common::SiteId;
use common::message::{Greeting, Message};

use crate::outbox::When;
use crate::{Effect, Site};

impl Site {
    pub(crate) fn connected(&mut self, site: SiteId) {
        if !self.is_peer(site) {
            return;
        }
        self.out.set_greeted(site, false);
        self.reservations.require_reconfirmation(site);
        let peer = self.peers.get(site);
        peer.connected = true;
        peer.heard = Some(self.now.time);
        self.say_hello(site);
        self.ping(site);
    }

    fn say_hello(&mut self, site: SiteId) {
        self.out.emit(
            Effect::Send(site, Message::Greeting(Greeting::Hello { roster: self.roster.digest() })),
            When::Now,
        );
    }

    pub(crate) fn on_greeting(&mut self, from: SiteId, greeting: Greeting) {
        match greeting {
            Greeting::Hello { roster } => {
                let differs = roster != self.roster.digest();
                let records = if differs { self.roster.records().cloned().collect() } else { Vec::new() };
                let (mine, yours) = (self.position_for_peers(), self.peers.get(from).row.seen);
                self.out.emit(
                    Effect::Send(from, Message::Greeting(Greeting::Welcome { records, mine, yours })),
                    When::Now,
                );
                // Only the other end saw the connection change, but either may have lost messages.
                if self.out.is_greeted(from) {
                    self.out.emit(Effect::Send(from, Message::Greeting(Greeting::Ready)), When::Now);
                }
                if let Some(master) = self.role.master_mut() {
                    master.reconnected(from);
                }
                self.room_lender.reconnected(from);
            }
            Greeting::Welcome { records, mine, yours } => {
                self.learn(Some(from), records);
                if !self.is_peer(from) {
                    return;
                }
                self.check_position(from, yours);
                self.note_position(from, mine);
                self.out.set_greeted(from, true);
                self.out.emit(Effect::Send(from, Message::Greeting(Greeting::Ready)), When::Now);
            }
            Greeting::Ready if self.out.is_greeted(from) => self.repeat_to(from),
            // Its half of the greeting is over and ours is not, so our hello may have been lost.
            Greeting::Ready => self.say_hello(from),
            Greeting::Records(records) => self.learn(Some(from), records),
        }
    }

    /// Says again whatever is still open with a peer, as the last connection may have lost it.
    fn repeat_to(&mut self, site: SiteId) {
        self.repeat_to_receiver(site);
        self.repeat_to_origin(site);
        self.repeat_reservations(site);
        self.room_requests.repeat_to(site);
        self.room_lender.repeat_to(site);
        if let Some(master) = self.role.master_mut() {
            master.greeted(site);
        }
        if self.role.leader() == Some(site) {
            self.address_new_master();
        }
    }
}
