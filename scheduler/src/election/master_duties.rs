//! What the master sends in order to keep its role, and to keep its backup ready.

use common::SiteId;
use common::message::{BalanceMessage, Message};
use master::{Master, MasterAction};

use super::role::ElectionRole;
use crate::outbox::When;
use crate::{Effect, Site};

impl Site {
    /// Fires the master's timers, and sends what it has for its backup and its followers.
    pub(crate) fn drive_master(&mut self) {
        while let ElectionRole::Master(master) = &mut self.role {
            match master.poll(self.heartbeats_paused.unwrap_or(self.now.time)) {
                None => return,
                Some(MasterAction::Copy(site, delta)) => {
                    self.out.emit(
                        Effect::Send(
                            site,
                            Message::Balance(BalanceMessage::Table { term: master.term(), delta }),
                        ),
                        When::Now,
                    );
                }
                Some(MasterAction::Announce) => {
                    self.ping_peers_if(|master, site| !master.is_followed_by(site))
                }
                Some(MasterAction::Appointed) => self.ping_peers_if(Master::is_followed_by),
            }
        }
    }

    fn ping_peers_if(&mut self, is_chosen: impl Fn(&Master, SiteId) -> bool) {
        let ElectionRole::Master(master) = &self.role else { return };
        let chosen: Vec<_> = self.peer_ids().filter(|&site| is_chosen(master, site)).collect();
        for site in chosen {
            self.ping(site);
        }
    }
}
