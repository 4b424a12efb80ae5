//! Spans of time as Slurm writes them.

use std::time::Duration;

/// Minutes, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`. Zero means no limit.
pub fn parse_time(text: &str) -> Result<Option<Duration>, String> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_ascii_lowercase().as_str()) {
        return Ok(None);
    }
    let units: &[u64] = match (text.split_once('-'), text.matches(':').count()) {
        (Some((days, _)), _) if days.contains(':') || text.matches('-').count() > 1 => &[],
        (Some(_), _) => &[86_400, 3600, 60, 1],
        (None, 0 | 1) => &[60, 1],
        (None, _) => &[3600, 60, 1],
    };
    let parts = text.split(['-', ':']).enumerate();
    let seconds = parts.map(|(at, part)| Some(u64::from(part.parse::<u32>().ok()?) * units.get(at)?));
    let seconds: Option<u64> = seconds.sum();
    let seconds = seconds.ok_or("not a time: write minutes, HOURS:MM:SS or DAYS-HOURS:MM:SS")?;
    Ok((seconds > 0).then(|| Duration::from_secs(seconds)))
}
