//! The values of directives, in Slurm's notation.

use api::JobRef;
pub use runner::slurm::parse_time as time;

pub fn count(text: &str) -> Result<u32, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or("not a count: write a whole number from 1".into())
}

/// A bare number is in MiB.
pub fn memory(text: &str) -> Result<u64, String> {
    let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "M" } else { "" };
    api::size::parse(&format!("{text}{unit}"))
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct GpuRequest {
    pub count: u32,
    pub model: Option<String>,
}

/// `2` or `a100:2`.
pub fn gpus(text: &str) -> Result<GpuRequest, String> {
    let (model, count) = text.split_once(':').map_or((None, text), |(model, count)| (Some(model), count));
    let count = count.parse().map_err(|_| "not a number of GPUs: write it like 2 or a100:2")?;
    Ok(GpuRequest { count, model: model.map(Into::into) })
}

/// `gpu`, `gpu:2`, `gpu:a100` or `gpu:a100:2`.
pub fn gres(text: &str) -> Result<GpuRequest, String> {
    match text.strip_prefix("gres/").unwrap_or(text).split(':').collect::<Vec<_>>()[..] {
        _ if text.eq_ignore_ascii_case("none") => Ok(GpuRequest::default()),
        _ if text.contains(',') => {
            Err("gridlb schedules GPUs of one kind, and no other resource: keep one".into())
        }
        ["gpu"] => gpus("1"),
        ["gpu", last] => gpus(last).or_else(|_| gpus(&format!("{last}:1"))),
        ["gpu", model, count] => gpus(&format!("{model}:{count}")),
        _ => Err("the only such resource here is gpu: remove the line, or ask with --gpus".into()),
    }
}

/// `afterok:1:2,afterok:3`.
pub fn parents(text: &str) -> Result<Vec<JobRef>, String> {
    let mut parents = Vec::new();
    for part in text.split(',') {
        let ids = part.strip_prefix("afterok:").filter(|ids| !ids.contains('?'));
        let ids =
            ids.ok_or("a job can only wait for others to succeed: write afterok:ID, or give --after")?;
        for id in ids.split(':') {
            parents.push(id.parse().map_err(|_| format!("{id:?} is not a job id: give one with --after"))?);
        }
    }
    Ok(parents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_have_slurms_units() {
        let seconds = |text| time(text).unwrap().map_or(0, |limit| limit.as_secs());
        assert_eq!(
            ["10", "10:00", "12:0:0", "0-2:00", "1-12", "4-00:00:00", "0", "UNLIMITED"].map(seconds),
            [600, 600, 43_200, 7200, 129_600, 345_600, 0, 0]
        );
        for bad in ["", "1h", "1:2:3:4", "1-2-3", "1:2-3", "-5", "1.5"] {
            assert!(time(bad).is_err(), "{bad}");
        }
        assert_eq!(
            ["1000", "5g", "16gb", "8192MB"].map(|text| memory(text).unwrap() >> 20),
            [1000, 5120, 16_384, 8192]
        );
    }

    #[test]
    fn gpus_may_have_a_model_and_a_count() {
        let read = |text| gres(text).map(|gpus| (gpus.count, gpus.model.unwrap_or_default())).ok();
        assert_eq!(["gpu", "gpu:2"].map(read), [Some((1, "".into())), Some((2, "".into()))]);
        assert_eq!(
            ["gpu:a100", "gpu:a100:4"].map(read),
            [Some((1, "a100".into())), Some((4, "a100".into()))]
        );
        assert_eq!(["mps:50", "gpu:1,lscratch:10"].map(read), [None, None]);
    }

    #[test]
    fn only_success_can_be_waited_for() {
        assert_eq!(parents("afterok:1:lab-2,afterok:3").unwrap().len(), 3);
        for bad in ["afterany:1", "singleton", "afterok:1?afterok:2", "afterok:$ID"] {
            assert!(parents(bad).is_err(), "{bad}");
        }
    }
}
