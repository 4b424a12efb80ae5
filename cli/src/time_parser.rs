//! Parses a point in time as people type it, such as `2h` or `2027-05-01 09:00`.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail};
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Timestamp, Zoned};

/// All of a command's spans count from this one reading, so that `--from 10s --by 20s` is ten seconds exactly.
static NOW: LazyLock<Zoned> = LazyLock::new(Zoned::now);

/// Parses a date and time, or a span from now.
pub fn parse(text: &str) -> Result<Timestamp> {
    parse_in(text.trim(), &NOW)
}

pub fn now() -> Timestamp {
    NOW.timestamp()
}

fn parse_in(text: &str, now: &Zoned) -> Result<Timestamp> {
    if ["now", "0s"].contains(&text) {
        return Ok(now.timestamp());
    }
    if let Ok(time) = text.replace(" +", "+").replace(" -", "-").parse::<Timestamp>() {
        return Ok(time);
    }
    if let Ok(local) = text.parse::<DateTime>() {
        return from_local_time(local, now.time_zone());
    }
    let today = now.date();
    if text.contains(':') && !text.contains([' ', '-']) {
        bail!("{text} could be a time of day or a span: write it like \"{today} 17:30\", or 17h30m");
    }
    let Ok(span) = api::duration::parse(text) else {
        bail!("write a span such as 2h, or a date and time such as \"{today} 17:30\"");
    };
    now.timestamp().checked_add(span).map_err(|_| anyhow!("that is too far away: give a nearer time"))
}

fn from_local_time(local: DateTime, zone: &TimeZone) -> Result<Timestamp> {
    let time = zone.to_ambiguous_timestamp(local);
    match time.offset() {
        AmbiguousOffset::Unambiguous { .. } => Ok(time.unambiguous()?),
        AmbiguousOffset::Gap { .. } => {
            bail!("{local} does not exist here, as the clocks go forward then: give another time")
        }
        AmbiguousOffset::Fold { before, after } => bail!(
            "{local} comes twice here, as the clocks go back then: add {before} or {after} to say which"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2027-01-02T11:00Z".parse::<Timestamp>().unwrap().to_zoned(zone);
        parse_in(text, &now).map(|time| time.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_span_a_local_time_and_one_with_an_offset_are_all_moments() {
        for text in ["2h", "2027-01-02 14:00", "2027-01-02T15:00+02", "2027-01-02 15:00 +02"] {
            assert_eq!(read(text).unwrap(), "2027-01-02T13:00:00Z");
        }
    }

    #[test]
    fn what_could_mean_two_moments_or_none_is_refused() {
        assert!(read("2027-10-31 02:30").unwrap_err().contains("add +02 or +01"));
        assert!(read("2027-03-28 02:30").unwrap_err().contains("does not exist"));
        assert!(read("2027-02-30 09:00").unwrap_err().contains("or a date and time"));
        assert!(read("17:30").unwrap_err().contains("time of day or a span"));
    }
}
