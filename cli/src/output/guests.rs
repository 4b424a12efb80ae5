//! Formats a site's guests as text.

use api::{CachedInputs, Guest, GuestChange, Guests};
use bytesize::ByteSize;

use super::{CommandOutput, table, text};

impl CommandOutput for Guests {
    fn lines(&self) -> Vec<String> {
        let row = |guest: &Guest| {
            [
                guest.id.to_string(),
                text::escape_controls(&guest.user),
                guest.state.to_string(),
                guest.cores.to_string(),
                text::or_dash(guest.memory_bytes.map(ByteSize)),
                guest.gpus.to_string(),
                text::or_dash(guest.since.map(text::local_time)),
                ByteSize(guest.stored_bytes).to_string(),
            ]
        };
        let header = ["ID", "USER", "STATE", "CORES", "MEMORY", "GPUS", "SINCE", "STORED"];
        let mut lines = table::render(header, self.guests.iter().map(row));
        if !lines.is_empty() && !self.cached.is_empty() {
            lines.push(String::new());
        }
        let row = |cached: &CachedInputs| [cached.site.to_string(), ByteSize(cached.bytes).to_string()];
        lines.extend(table::render(["SITE", "CACHED INPUTS"], self.cached.iter().map(row)));
        lines
    }

    fn hints(&self) -> Vec<String> {
        if self.guests.is_empty() { vec!["no other site has tasks here".into()] } else { Vec::new() }
    }
}

impl CommandOutput for GuestChange {
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if self.ended > 0 {
            lines.push(format!("ended {}", text::count(self.ended, "task")));
        }
        if self.cleared > 0 {
            lines.push(format!("deleted the output and files of {}", text::count(self.cleared, "task")));
        }
        if self.cache_bytes > 0 {
            lines.push(format!("deleted {} of cached inputs", ByteSize(self.cache_bytes)));
        }
        if lines.is_empty() {
            lines.push("there was nothing to do".into());
        }
        lines
    }

    fn hints(&self) -> Vec<String> {
        self.notices.clone()
    }
}
