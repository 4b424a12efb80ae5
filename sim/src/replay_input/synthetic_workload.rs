//! Makes a site's jobs from a seed: random arrivals, from users who each have a usual run time.

use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;

use super::grid_file::WorkloadTable;
use super::limits;
use super::values::Seed;
use crate::replay::{SiteModel, TraceJob};

/// The parameters from which a site's jobs are generated. Times are in seconds.
pub struct SyntheticWorkload {
    pub jobs: u64,
    duration: f64,
    mean_run: f64,
    spread: f64,
    widths: Vec<u32>,
    users: u32,
    estimate_error: Option<f64>,
    seed: u64,
}

/// Why a site's `workload` cannot be generated.
#[derive(Debug, thiserror::Error)]
pub(super) enum WorkloadError {
    #[error("widths is empty: write it like [1, 1, 4]")]
    NoWidths,
    #[error("load and rate say the same: keep one of them")]
    LoadAndRate,
    #[error("a site with no cores has no load: give a rate")]
    LoadWithoutCores,
    #[error("give two of jobs, duration, and load or rate, as in {{ jobs = 1000, load = 0.8 }}")]
    WrongKeys,
    #[error("its jobs would take over 10 years to arrive: give fewer, or a higher load or rate")]
    TooLong,
    #[error("the site also has a trace: keep one of them")]
    AlsoHasTrace,
    #[error(transparent)]
    TooManyJobs(#[from] limits::TotalExceeded),
}

/// How one generated user's jobs differ from those of others.
struct UserProfile {
    /// The user's usual run time, relative to other users'.
    usual_run: f64,
    /// The user's estimate divided by the true run time, or `None` if the user gives no estimates.
    overestimate: Option<f64>,
}

impl SyntheticWorkload {
    pub fn new(
        table: &WorkloadTable,
        site: &SiteModel,
        grid_seed: Option<Seed>,
    ) -> Result<Self, WorkloadError> {
        let widths =
            table.widths.as_ref().map_or(vec![1], |widths| widths.iter().map(|width| width.0).collect());
        if widths.is_empty() {
            return Err(WorkloadError::NoWidths);
        }
        let mean_width = widths.iter().copied().map(f64::from).sum::<f64>() / widths.len() as f64;
        let mean_run = table.mean_run.map_or(600.0, |run| run.0.as_secs_f64());
        let rate = match (table.load, table.rate) {
            (Some(_), Some(_)) => return Err(WorkloadError::LoadAndRate),
            (Some(_), None) if site.cores == 0 => {
                return Err(WorkloadError::LoadWithoutCores);
            }
            (Some(load), None) => Some(load.0 * f64::from(site.cores) * site.speed / (mean_run * mean_width)),
            (None, rate) => rate.map(|rate| rate.0),
        };
        let (jobs, duration) = match (table.jobs, table.duration.map(|span| span.0.as_secs_f64()), rate) {
            (Some(jobs), Some(duration), None) => (jobs.0, duration),
            (Some(jobs), None, Some(rate)) => (jobs.0, jobs.0 as f64 / rate),
            (None, Some(duration), Some(rate)) => ((duration * rate).round() as u64, duration),
            _ => {
                return Err(WorkloadError::WrongKeys);
            }
        };
        if duration > limits::SPAN.as_secs_f64() {
            return Err(WorkloadError::TooLong);
        }
        // The name is mixed in, so that sites differ, and adding one leaves the others' jobs as they were.
        let seed = table.seed.or(grid_seed).map_or(0, |seed| seed.0);
        let seed = site
            .name
            .as_str()
            .bytes()
            .fold(seed, |seed, byte| Rng::with_seed(seed).u64(..) ^ u64::from(byte));
        Ok(Self {
            jobs,
            duration,
            mean_run,
            spread: table.spread.map_or(0.5, |spread| spread.0),
            widths,
            users: table.users.map_or(8, |users| users.0),
            estimate_error: table.estimate_error.map_or(Some(2.0), |error| error.0),
            seed,
        })
    }

    pub fn generate(&self) -> Vec<TraceJob> {
        let rng = &mut Rng::with_seed(self.seed);
        let users: Vec<UserProfile> = (0..self.users)
            .map(|_| {
                let (usual_run, share) = (log_normal(rng, 2.0 * self.spread), rng.f64());
                UserProfile {
                    usual_run,
                    overestimate: self.estimate_error.map(|error| 1.0 + 2.0 * error * share),
                }
            })
            .collect();
        // A Poisson process with a known count is that many uniform draws.
        let mut drawn: Vec<(f64, u32, f64)> = (0..self.jobs)
            .map(|_| {
                let user = rng.u32(..self.users);
                (
                    rng.f64() * self.duration,
                    user,
                    users[user as usize].usual_run * log_normal(rng, self.spread),
                )
            })
            .collect();
        drawn.sort_by(|a, b| a.0.total_cmp(&b.0));
        // Without this scaling, a few users with long jobs would move the mean, and the load with it.
        let scale = self.mean_run * self.jobs as f64 / drawn.iter().map(|&(.., run)| run).sum::<f64>();
        let job = |((submit, user, run), number): ((f64, u32, f64), u64)| {
            let run = (run * scale).max(0.001);
            // Noise keeps a run time from being read off its estimate.
            let noise = 0.5 + rng.f64();
            let overestimate = users[user as usize].overestimate;
            TraceJob {
                number,
                submit: time(submit),
                run: time(run),
                estimate: overestimate.map(|overestimate| time(run * (1.0 + (overestimate - 1.0) * noise))),
                cores: self.widths[rng.u64(..self.widths.len() as u64) as usize],
                user: user + 1,
                input: 0,
            }
        };
        drawn.into_iter().zip(1..).map(job).collect()
    }
}

/// Draws from a log-normal distribution, by the Box-Muller transform.
fn log_normal(rng: &mut Rng, sigma: f64) -> f64 {
    (sigma * (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()).exp()
}

fn time(seconds: f64) -> Duration {
    Duration::from_millis((seconds * 1000.0).round() as u64).min(limits::SPAN)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replay::LinkModel;
    use crate::secs;

    fn jobs(name: &str, table: &str) -> Vec<TraceJob> {
        let (name, link) = (name.parse().unwrap(), LinkModel::default());
        let site = SiteModel {
            suspends_guests: false,
            name,
            cores: 16,
            speed: 2.0,
            neighbours: Vec::new(),
            link,
            queues: Default::default(),
            jobs: Vec::new(),
        };
        SyntheticWorkload::new(&toml::from_str(table).unwrap(), &site, None).unwrap().generate()
    }

    #[test]
    fn the_load_asked_for_is_the_load_offered() {
        let jobs = jobs("a", "duration = '10d'\nload = 0.75\nmean_run = '5m'\nwidths = [1, 1, 4]");
        let work: f64 = jobs.iter().map(|job| job.run.as_secs_f64() * f64::from(job.cores)).sum();
        assert!((work / (16.0 * 2.0 * 864_000.0) - 0.75).abs() < 0.02);
        assert!(jobs.is_sorted_by_key(|job| job.submit) && jobs.last().unwrap().submit <= secs(864_000));
        assert!(jobs.iter().all(|job| job.estimate >= Some(job.run)));
    }

    #[test]
    fn the_seed_and_the_name_decide_the_jobs() {
        let with = |name, seed| jobs(name, &format!("jobs = 20\nrate = '1/m'\nseed = {seed}"));
        assert_eq!(with("a", 1), with("a", 1));
        assert!(with("a", 1) != with("a", 2) && with("a", 1) != with("b", 1) && with("a", 1) != with("b", 2));
    }

    #[test]
    fn runs_can_be_equal_and_estimates_exact_or_absent() {
        let with =
            |error| jobs("a", &format!("jobs = 9\nduration = '1h'\nspread = 0\nestimate_error = {error}"));
        assert!(with("0").iter().all(|job| job.run == secs(600) && job.estimate == Some(job.run)));
        assert!(with("'unknown'").iter().all(|job| job.estimate.is_none()));
    }
}
