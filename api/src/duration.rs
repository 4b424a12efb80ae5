//! Lengths of time, as people type and read them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Why some text is not a length of time.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadDuration {
    #[error("a bare number is ambiguous: add a unit, as in {0}s, {0}m or {0}h")]
    NoUnit(String),
    #[error("not a length of time: write it like 90s, 1h30m, 2d or 1:30:00")]
    Malformed,
    #[error("the time must be more than zero")]
    NotPositive,
}

/// Parses a length of time above zero, such as `90s`, `1h30m` or `1:30:00`.
pub fn parse(text: &str) -> Result<Duration, BadDuration> {
    let text = text.trim();
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || c == '.') {
        return Err(BadDuration::NoUnit(text.into()));
    }
    let signed = text
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .map_err(|_| BadDuration::Malformed)?;
    if !signed.is_positive() {
        return Err(BadDuration::NotPositive);
    }
    Ok(signed.unsigned_abs())
}

/// Shows a length of time in its two largest units, in a form that [`parse`] reads back.
pub fn show(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    let (minutes, hours) = (whole / 60, whole / 3600);
    match whole {
        _ if seconds < 0.9995 => format!("{:.0}ms", seconds.max(0.0) * 1000.0),
        0..60 => format!("{seconds:.1}s"),
        60..3600 => format!("{minutes}m{:02}s", whole % 60),
        3600..86_400 => format!("{hours}h{:02}m", minutes % 60),
        _ => format!("{}d{:02}h", hours / 24, hours % 24),
    }
}

/// Rounds a length of time up to whole seconds.
pub fn whole_seconds(span: Duration) -> u64 {
    span.as_secs().saturating_add(u64::from(span.subsec_nanos() > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        let cases = [
            ("90s", 90.0),
            ("90m", 5400.0),
            ("1h30m", 5400.0),
            ("1.5h", 5400.0),
            ("1:30:00", 5400.0),
            ("2d", 172_800.0),
            ("0.5s", 0.5),
        ];
        for (text, seconds) in cases {
            assert_eq!(parse(text), Ok(Duration::from_secs_f64(seconds)), "{text}");
        }
    }

    #[test]
    fn ambiguous_and_empty_times_are_refused() {
        assert!(parse("90").unwrap_err().to_string().contains("90s"));
        for text in ["", "10:00", "0s", "-5s", "1 month", "soon", "99999999999999999999d"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rounding_carries_into_the_next_unit() {
        assert_eq!(
            [0.25, 9.96, 59.7, 3599.6, 90_000.0].map(show),
            ["250ms", "10.0s", "1m00s", "1h00m", "1d01h"]
        );
    }
}
