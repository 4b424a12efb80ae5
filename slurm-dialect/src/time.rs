//! Time limits as Slurm writes them.

use std::time::Duration;

use crate::values::SbatchValueError;

/// Reads minutes, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`. Zero and `UNLIMITED` mean no limit, and give `None`.
pub fn parse(text: &str) -> Result<Option<Duration>, SbatchValueError> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_ascii_lowercase().as_str()) {
        return Ok(None);
    }
    let units: &[u64] = match (text.split_once('-'), text.matches(':').count()) {
        (Some((days, _)), _) if days.contains(':') || text.matches('-').count() > 1 => &[],
        (Some(_), _) => &[86_400, 3600, 60, 1],
        (None, 0 | 1) => &[60, 1],
        (None, _) => &[3600, 60, 1],
    };
    let mut seconds = 0;
    for (position, part) in text.split(['-', ':']).enumerate() {
        let (Ok(count), Some(unit)) = (part.parse::<u32>(), units.get(position)) else {
            return Err(SbatchValueError::Time);
        };
        seconds += u64::from(count) * unit;
    }
    Ok((seconds > 0).then(|| Duration::from_secs(seconds)))
}

/// The value for `--time`: whole minutes, rounded up, or zero for no limit.
pub fn to_minutes(limit: Option<Duration>) -> u64 {
    limit.map_or(0, |limit| limit.as_secs().div_ceil(60))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_have_slurms_units() {
        let seconds = |text| parse(text).unwrap().map_or(0, |limit| limit.as_secs());
        assert_eq!(
            ["10", "10:00", "12:0:0", "0-2:00", "1-12", "4-00:00:00", "0", "UNLIMITED"].map(seconds),
            [600, 600, 43_200, 7200, 129_600, 345_600, 0, 0]
        );
        for bad in ["", "1h", "1:2:3:4", "1-2-3", "1:2-3", "-5", "1.5"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_limit_is_rounded_up_to_minutes() {
        assert_eq!([None, Some(Duration::from_secs(61))].map(to_minutes), [0, 2]);
    }
}
