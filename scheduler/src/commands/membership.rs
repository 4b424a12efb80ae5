//! Changing the roster: inviting, admitting, draining and removing, and passing the news on.

use std::sync::Arc;

use common::message::{Greeting, Message, StorePosition};
use common::{
    JobNo, Now, Reachability, RosterChange, RosterRecord, Signer, SiteId, SiteName, SiteProfile, Term,
    Ticket, WallTime,
};
use serde::{Deserialize, Serialize};

use crate::grid::MAX_CREDENTIALS;
use crate::outbox::When;
use crate::{Effect, Roster, Row, RowKey, Site, SiteRow};

const MAX_INVITATIONS: usize = 10_000;
/// How long an expired invitation is remembered, so that its holder is told why it failed.
const EXPIRED_INVITATION_RETENTION_MS: u64 = 30 * 24 * 3_600_000;

/// Permission for a number of sites to join the grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    pub uses: u32,
    pub expires: WallTime,
    pub admin: bool,
}

/// Why a site is turned away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JoinDenial {
    NotInvited,
    /// It has been removed, as these records prove.
    Removed(Vec<RosterRecord>),
    UnknownInvitation,
    Expired,
    Spent,
    NameTaken(SiteName),
    IssuerNotAdmin,
    GridFull,
}

/// Why a change to the grid's membership is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MembershipError {
    #[error("this site is not an admin of the grid")]
    NotAdmin,
    #[error("this site has {MAX_INVITATIONS} invitations on record")]
    TooManyInvitations,
}

/// The store of a site that founds a grid.
pub fn founding_rows(signer: &dyn Signer, name: SiteName, at: WallTime) -> (SiteRow, Vec<Row>) {
    let site = signer.site();
    let join = RosterRecord::sign(signer, site, RosterChange::Join { site, name, admin: true, at });
    (first_row(site), vec![Row::Record(join)])
}

/// The store of a site that [`Site::enrol`] has answered with `records`, if they do make it a member.
pub fn joining_rows(
    signer: &dyn Signer,
    grid: SiteId,
    mut records: Vec<RosterRecord>,
) -> Option<(SiteRow, Vec<Row>)> {
    records.retain(|record| record.is_genuine(signer, grid));
    let mut roster = Roster::new(grid);
    let rows = roster.merge(records).added.into_iter().map(Row::Record).collect();
    roster.get(signer.site()).map(|_| (first_row(grid), rows))
}

fn first_row(grid: SiteId) -> SiteRow {
    let position = StorePosition { next_job: JobNo(1), ..StorePosition::default() };
    SiteRow {
        grid,
        position,
        term: Term { epoch: 0, master: grid },
        led: 0,
        next_ticket: Ticket(1),
        queued: Default::default(),
        holding: None,
    }
}

impl Site {
    /// Records an invitation under the hash of its secret.
    pub fn invite(
        &mut self,
        now: Now,
        hash: [u8; 32],
        invitation: Invitation,
    ) -> Result<(), MembershipError> {
        self.require_admin()?;
        let stale = self.invitations.extract_if(.., |_, old| {
            old.expires.0.saturating_add(EXPIRED_INVITATION_RETENTION_MS) < now.wall.0
        });
        for (hash, _) in stale {
            self.out.delete(RowKey::Invitation(hash));
        }
        if self.invitations.len() >= MAX_INVITATIONS {
            return Err(MembershipError::TooManyInvitations);
        }
        self.invitations.insert(hash, invitation);
        self.out.put(Row::Invitation(hash, invitation));
        Ok(())
    }

    /// Redeems an invitation. The answer, which is the whole roster, may be sent once it is durable.
    pub fn enrol(
        &mut self,
        now: Now,
        site: SiteId,
        name: SiteName,
        hash: [u8; 32],
    ) -> Result<Vec<RosterRecord>, JoinDenial> {
        self.advance(now);
        let mut invitation = *self.invitations.get(&hash).ok_or(JoinDenial::UnknownInvitation)?;
        // A member is only asking again for an answer that it missed.
        if self.roster.get(site).is_none() {
            if let Some(proof) = self.roster.proof_of_removal(site) {
                return Err(JoinDenial::Removed(proof));
            }
            self.require_admin().map_err(|_| JoinDenial::IssuerNotAdmin)?;
            invitation.uses = invitation.uses.checked_sub(1).ok_or(JoinDenial::Spent)?;
            if invitation.expires <= now.wall {
                return Err(JoinDenial::Expired);
            } else if self.roster.find(&name).is_some() {
                return Err(JoinDenial::NameTaken(name));
            } else if self.roster.is_full() {
                return Err(JoinDenial::GridFull);
            }
            self.invitations.insert(hash, invitation);
            self.out.put(Row::Invitation(hash, invitation));
            self.declare(RosterChange::Join { site, name, admin: invitation.admin, at: now.wall });
            self.settle();
        }
        Ok(self.roster.records().cloned().collect())
    }

    /// Decides whether a connection may stay. The peer may have joined where this site has not heard,
    /// or know that its removal is void.
    pub fn admit(
        &mut self,
        now: Now,
        peer: SiteId,
        mut credentials: Vec<RosterRecord>,
    ) -> Result<(), JoinDenial> {
        if self.roster.get(peer).is_none() {
            let denial = |roster: &Roster| {
                roster.proof_of_removal(peer).map_or(JoinDenial::NotInvited, JoinDenial::Removed)
            };
            credentials.truncate(MAX_CREDENTIALS);
            // A stranger's connection costs one signature check at most.
            let vouched = credentials
                .iter()
                .find(|record| !self.roster.holds(record) && self.roster.name(record.by).is_some());
            vouched
                .filter(|record| record.is_genuine(&*self.signer, self.own.grid))
                .ok_or_else(|| denial(&self.roster))?;
            // The merge is tried on a copy, so that a site that stays out leaves nothing behind.
            let mut trial = Roster::clone(&self.roster);
            let new = trial.merge(self.genuine(credentials)).added;
            trial.get(peer).ok_or_else(|| denial(&trial))?;
            self.advance(now);
            self.adopt(Some(peer), new);
            self.settle();
        }
        if self.is_peer(peer) { Ok(()) } else { Err(JoinDenial::NotInvited) }
    }

    /// Stops a site from taking new tasks, or lets it again. Only an admin may do that to another site.
    pub fn set_draining(&mut self, now: Now, site: SiteId, draining: bool) -> Result<(), MembershipError> {
        // The site may have yet to hear of an earlier order to evict, which this record replaces.
        let evicting = draining && self.roster.get(site).is_some_and(|member| member.evicting);
        self.declare_drain(now, site, draining, evicting)
    }

    /// Drains a site, and has it evict its guests as soon as it hears of that, unless it has been resumed by then.
    pub fn drain_now(&mut self, now: Now, site: SiteId) -> Result<(), MembershipError> {
        self.declare_drain(now, site, true, true)
    }

    fn declare_drain(
        &mut self,
        now: Now,
        site: SiteId,
        draining: bool,
        evicting: bool,
    ) -> Result<(), MembershipError> {
        if site != self.me {
            self.require_admin()?;
        }
        self.advance(now);
        self.declare(RosterChange::Drain {
            site,
            draining,
            evicting,
            version: self.roster.next_version(site),
        });
        self.settle();
        Ok(())
    }

    /// Removes a site from the grid. The joins and removals that it is known to have signed still stand.
    pub fn remove(&mut self, now: Now, site: SiteId) -> Result<(), MembershipError> {
        self.require_admin()?;
        self.advance(now);
        let signed = self.roster.records().filter(|record| record.by == site);
        let membership = signed.filter(|record| {
            matches!(*record.change(), RosterChange::Join { .. } | RosterChange::Remove { .. })
        });
        self.declare(RosterChange::Remove {
            site,
            keeps: membership.map(|record| record.signature.clone()).collect(),
        });
        self.settle();
        Ok(())
    }

    /// Signs a new profile if the roster's is out of date.
    pub(crate) fn publish_profile(&mut self, found: Option<Reachability>) {
        let Some(listed) = self.roster.get(self.me).map(|member| &member.profile) else { return };
        let addresses = self.config.addresses.clone();
        let reachability = match found {
            _ if addresses.is_empty() => Reachability::OutboundOnly,
            Some(found) => found,
            // New addresses are taken to work until a peer has tried them.
            None if listed.addresses != addresses => Reachability::Dialable,
            None => listed.reachability,
        };
        let (capacity, sandbox) = (self.config.capacity_for_guests(), self.config.sandbox.clone());
        let profile = SiteProfile { capacity, addresses, reachability, sandbox };
        if *listed != profile {
            self.declare(RosterChange::Profile { profile, version: self.roster.next_version(self.me) });
        }
    }

    pub(crate) fn learn(&mut self, from: Option<SiteId>, records: Vec<RosterRecord>) {
        self.adopt(from, self.genuine(records));
        // A store that went back in time may be handed a later profile of its own.
        self.publish_profile(None);
    }

    /// Ends all dealings with sites that are no longer peers.
    pub(crate) fn drop_former_members(&mut self) {
        let involved = self.peers.ids().chain(self.job_table.tickets.sites()).chain(self.runs.origins());
        let mut former: Vec<_> = involved.filter(|&site| site != self.me && !self.is_peer(site)).collect();
        former.sort();
        former.dedup();
        for site in former {
            if self.peers.get(site).connected {
                self.out.emit(Effect::Disconnect(site), When::Durable);
            }
            self.disconnected(site);
            self.role.exclude(self.now.time, site);
            self.room_requests.forget(site);
            self.room_lender.forget(site);
            self.lose_tasks_at(site);
            self.cancel_guests_of(site);
        }
        self.fail_stranded_jobs(..);
    }

    fn require_admin(&self) -> Result<(), MembershipError> {
        self.roster.get(self.me).filter(|member| member.admin).map(drop).ok_or(MembershipError::NotAdmin)
    }

    fn genuine(&self, mut records: Vec<RosterRecord>) -> Vec<RosterRecord> {
        records
            .retain(|record| !self.roster.holds(record) && record.is_genuine(&*self.signer, self.own.grid));
        records
    }

    fn declare(&mut self, fact: RosterChange) {
        self.adopt(None, vec![RosterRecord::sign(&*self.signer, self.own.grid, fact)]);
    }

    /// Merges records into the roster, and passes them on. Their author tells all that it can reach, and anyone
    /// else goes through the master.
    fn adopt(&mut self, from: Option<SiteId>, records: Vec<RosterRecord>) {
        if records.is_empty() {
            return;
        }
        let merged = Arc::make_mut(&mut self.roster).merge(records);
        if merged.added.is_empty() {
            return;
        }
        for signature in merged.replaced {
            self.out.delete(RowKey::Record(signature));
        }
        for record in &merged.added {
            self.out.put(Row::Record(record.clone()));
        }
        let master = self.role.term().master;
        let hears = |site| Some(site) != from && (from.is_none() || master == self.me || site == master);
        for site in
            self.peers.connected().filter(|&site| hears(site) && self.is_peer(site)).collect::<Vec<_>>()
        {
            let news = Message::Greeting(Greeting::Records(merged.added.clone()));
            self.out.emit(Effect::Send(site, news), When::Durable);
        }
        if merged.added.iter().any(|record| matches!(*record.change(), RosterChange::Remove { .. })) {
            self.drop_former_members();
        }
        if let Some(master) = self.role.master_mut() {
            master.roster_changed();
        }
    }
}
