//! Formats reservations and credits as text.

use api::{Account, Ledger, LedgerEntry, Reservation, Reservations};

use super::{CommandOutput, table, text};

/// How many of the latest grants and charges are listed.
const ENTRIES_SHOWN: usize = 20;

impl CommandOutput for Reservation {
    fn lines(&self) -> Vec<String> {
        vec![self.id.to_string()]
    }

    fn hints(&self) -> Vec<String> {
        let (cores, start, end) = (
            text::count(self.cores.into(), "core"),
            text::time_with_offset(self.start),
            text::time_with_offset(self.end),
        );
        vec![format!(
            "{cores} at {} from {start} to {end}: submit with --reservation {}",
            sites(self),
            self.id
        )]
    }
}

/// The result of `gridlb reserve cancel`.
#[derive(serde::Serialize)]
pub struct CancelledReservation(pub Reservation);

impl CommandOutput for CancelledReservation {
    fn lines(&self) -> Vec<String> {
        vec![format!("{}: cancelled", self.0.id)]
    }
}

impl CommandOutput for Reservations {
    fn lines(&self) -> Vec<String> {
        let row = |it: &Reservation| {
            let (start, end, note) = (
                text::time_with_offset(it.start),
                text::time_with_offset(it.end),
                it.reason.as_deref().unwrap_or_default(),
            );
            [
                it.id.to_string(),
                text::escape_controls(&it.user),
                it.state.to_string(),
                it.cores.to_string(),
                sites(it),
                start,
                end,
                text::escape_controls(note),
            ]
        };
        let header = ["ID", "USER", "STATE", "CORES", "SITES", "START", "END", "NOTE"];
        table::render(header, self.reservations.iter().map(row))
    }

    fn hints(&self) -> Vec<String> {
        if self.reservations.is_empty() {
            vec!["no reservations: make one with `gridlb reserve`".into()]
        } else {
            Vec::new()
        }
    }
}

impl CommandOutput for Account {
    fn lines(&self) -> Vec<String> {
        vec![format!("{} has {:.2} credits here", text::escape_controls(&self.name), self.balance)]
    }
}

impl CommandOutput for Ledger {
    fn lines(&self) -> Vec<String> {
        if self.accounts.is_empty() {
            return Vec::new();
        }
        let account = |it: &Account| {
            [
                text::escape_controls(&it.name),
                format!("{:.2}", it.granted),
                format!("{:.2}", it.spent),
                format!("{:.2}", it.balance),
            ]
        };
        let entry = |it: &LedgerEntry| {
            let what = it.job.as_ref().map_or("grant".into(), ToString::to_string);
            [text::local_time(it.at), text::escape_controls(&it.account), what, format!("{:+.2}", it.credits)]
        };
        let accounts =
            table::render(["ACCOUNT", "GRANTED", "SPENT", "BALANCE"], self.accounts.iter().map(account));
        let entries = table::render(
            ["TIME", "ACCOUNT", "FOR", "CREDITS"],
            self.entries.iter().take(ENTRIES_SHOWN).map(entry),
        );
        [accounts, vec![String::new()], entries].concat()
    }

    fn hints(&self) -> Vec<String> {
        match self.entries.len() {
            _ if self.accounts.is_empty() => {
                vec!["no credits here: the site's owner gives some with `gridlb credits grant`".into()]
            }
            all if all > ENTRIES_SHOWN => vec![format!("--json lists all {all} entries")],
            _ => Vec::new(),
        }
    }
}

fn sites(reservation: &Reservation) -> String {
    reservation.sites.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}
