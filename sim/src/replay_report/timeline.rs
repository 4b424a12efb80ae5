//! Load and wait over time, averaged over equal steps.

use std::time::Duration;

use super::finished;
use super::policy_stats::{percent, wait};
use crate::replay::{GridModel, ReplaySchedule};

pub const STEPS: usize = 120;

/// The time from the first submit to the last end under any policy, so that all policies share one axis.
#[derive(Clone, Copy)]
pub struct TimeAxis {
    start: Duration,
    pub seconds: f64,
}

/// The load and the waits under one policy, in each step of a [`TimeAxis`].
pub struct LoadTimeline {
    /// Percent of cores in use, for each site and step.
    pub sites: Vec<[f64; STEPS]>,
    pub grid: [f64; STEPS],
    /// The mean wait in seconds of the jobs that were submitted in each step.
    pub waits: [Option<f64>; STEPS],
}

impl TimeAxis {
    pub fn covering<'a>(grid: &'a GridModel, schedules: impl Iterator<Item = &'a ReplaySchedule>) -> Self {
        let submits = grid.sites.iter().flat_map(|site| &site.jobs).map(|job| job.submit);
        let start = submits.min().unwrap_or_default();
        let ends = schedules.flat_map(|schedule| finished(grid, schedule)).map(|(.., run)| run.end);
        Self { start, seconds: ends.max().unwrap_or_default().saturating_sub(start).as_secs_f64().max(1.0) }
    }

    /// Converts a time to a number of steps, which may be fractional.
    fn place(self, time: Duration) -> f64 {
        time.saturating_sub(self.start).as_secs_f64() / self.seconds * STEPS as f64
    }
}

impl LoadTimeline {
    pub fn new(grid: &GridModel, schedule: &ReplaySchedule, time_axis: TimeAxis) -> Self {
        let mut busy = vec![[0.0; STEPS]; grid.sites.len()];
        let mut waits = [(0.0, 0.0); STEPS];
        for (_, job, run) in finished(grid, schedule) {
            for stretch in run.stretches() {
                let (start, end) = (time_axis.place(stretch.start), time_axis.place(stretch.end));
                let steps =
                    busy[run.site].iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize);
                for (step, cores) in steps {
                    *cores += f64::from(job.cores) * (end.min(step as f64 + 1.0) - start.max(step as f64));
                }
            }
            let (sum, count) = &mut waits[(time_axis.place(job.submit) as usize).min(STEPS - 1)];
            *sum += wait(job, run);
            *count += 1.0;
        }
        let all_cores = grid.sites.iter().map(|site| f64::from(site.cores)).sum();
        let sites = busy.iter().zip(&grid.sites);
        Self {
            sites: sites.map(|(busy, site)| busy.map(|cores| percent(cores, site.cores.into()))).collect(),
            grid: std::array::from_fn(|step| percent(busy.iter().map(|site| site[step]).sum(), all_cores)),
            waits: waits.map(|(sum, count)| (count > 0.0).then(|| sum / count)),
        }
    }

    /// At each step, the load that `share` of the sites are at or under.
    pub fn quantile(&self, share: f64) -> [f64; STEPS] {
        std::array::from_fn(|step| {
            let mut loads: Vec<f64> = self.sites.iter().map(|site| site[step]).collect();
            loads.sort_unstable_by(f64::total_cmp);
            loads[((loads.len() - 1) as f64 * share).round() as usize]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replay::{FinishedRun, LinkModel, SiteModel, TraceJob};
    use crate::secs;

    #[test]
    fn a_run_counts_in_each_step_for_the_part_that_it_covers() {
        let job = TraceJob {
            number: 1,
            submit: secs(1000),
            run: secs(1185),
            estimate: None,
            cores: 2,
            user: 0,
            input: 0,
        };
        let (name, link) = ("a".parse().unwrap(), LinkModel::default());
        let site = SiteModel {
            suspends_guests: false,
            name,
            cores: 4,
            speed: 1.0,
            neighbours: Vec::new(),
            link,
            queues: Default::default(),
            jobs: vec![job],
        };
        let grid = GridModel { sites: vec![site], ..GridModel::default() };
        let run = FinishedRun {
            site: 0,
            start: secs(1015),
            end: secs(2200),
            pauses: [secs(1100)..secs(1110)].into(),
        };
        let schedule = ReplaySchedule { runs: vec![vec![Some(run)]], ..ReplaySchedule::default() };
        let timeline =
            LoadTimeline::new(&grid, &schedule, TimeAxis::covering(&grid, [&schedule].into_iter()));
        assert_eq!([0, 1, 2, 10, STEPS - 1].map(|step| timeline.grid[step]), [0.0, 25.0, 50.0, 0.0, 50.0]);
        assert_eq!(timeline.waits[..2], [Some(25.0), None]);
    }
}
