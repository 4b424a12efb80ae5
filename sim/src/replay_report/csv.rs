//! Writes a schedule as CSV. Sites' names never need quotes.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::Duration;

use super::finished;
use crate::replay::{GridModel, ReplaySchedule};

/// Writes one row for each job that ran, in the order of the sites and their traces.
pub fn write_schedule(grid: &GridModel, schedule: &ReplaySchedule, mut out: impl Write) -> io::Result<()> {
    let may_suspend = grid.sites.iter().any(|site| site.queues.is_configured || site.suspends_guests);
    writeln!(out, "origin,job,site,submit,start,end,cores{}", if may_suspend { ",suspended" } else { "" })?;
    for (home, job, run) in finished(grid, schedule) {
        let (origin, site) = (&grid.sites[home].name, &grid.sites[run.site].name);
        let [submit, start, end] = [job.submit, run.start, run.end].map(CsvSeconds);
        write!(out, "{origin},{},{site},{submit},{start},{end},{}", job.number, job.cores)?;
        if may_suspend {
            write!(out, ",{}", CsvSeconds(run.paused()))?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// Shows a time exactly, with no more decimals than it needs.
struct CsvSeconds(Duration);

impl Display for CsvSeconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.as_secs(), self.0.subsec_nanos()) {
            (whole, 0) => write!(f, "{whole}"),
            (whole, nanos) => write!(f, "{whole}.{}", format!("{nanos:09}").trim_end_matches('0')),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_seconds_have_no_decimals() {
        let shown =
            [0, 100_000, 1_050, 1_700_000_000_001].map(|count| CsvSeconds(crate::ms(count)).to_string());
        assert_eq!(shown, ["0", "100", "1.05", "1700000000.001"]);
    }
}
