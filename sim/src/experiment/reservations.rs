//! Books the same random requests under each rule of [`policy::reserving`], varying one thing at a time.

use std::io;
use std::time::Duration;

use common::{Period, WallTime};
use fastrand::Rng;
use policy::reservation_placement::{FitRule, RecentReservationLengths, openings, place};
use serde::Serialize;

use super::plot::{self, IntervalPanel};
use super::{ConfidenceInterval, ProgressCallback, for_each_seed};

/// How many requests are measured in each trial. Others fill the calendar first.
const REQUESTS: u32 = 1_000;
const MAX_REQUEST_CORES: u32 = 8;
/// A request's window opens up to this many minutes after the request is made.
const MAX_NOTICE_MINUTES: f64 = 360.0;
const BASELINE: TrialParameters = TrialParameters { flexibility: 2.0, minutes: 60.0, load: 1.2, cores: 32 };

/// The results of the experiment on the rules that place a reservation.
#[derive(Debug, Serialize)]
pub struct ReservationResults {
    pub seeds: u32,
    pub requests: u32,
    pub default: FitRule,
    /// Each rule's results, averaged over all points.
    pub overall: [FitRuleStats; 6],
    pub points: Vec<ReservationPoint>,
}

/// Each rule's results when one parameter has one value, and the others are at the baseline.
#[derive(Debug, Serialize)]
pub struct ReservationPoint {
    pub axis: VariedParameter,
    pub value: f64,
    pub fits: [FitRuleStats; 6],
}

/// How well one rule placed the requests.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FitRuleStats {
    pub fit: FitRule,
    pub accepted_pct: ConfidenceInterval,
    /// How many percentage points more of the same requests it accepted than First Fit.
    pub over_first_fit: ConfidenceInterval,
    /// How many points more it accepted than the default rule, which shows whether that is really the best.
    pub over_default: ConfidenceInterval,
    pub utilisation_pct: ConfidenceInterval,
    pub slowdown: ConfidenceInterval,
}

/// The parameter that a series of trials varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum VariedParameter {
    /// How much longer a window is than its request, on average, in lengths of that request.
    Flexibility,
    /// The mean length of a request.
    Minutes,
    /// The core time that is asked for, divided by the core time that the site has.
    Load,
    Cores,
}

/// A value for each [`VariedParameter`].
#[derive(Clone, Copy)]
struct TrialParameters {
    flexibility: f64,
    minutes: f64,
    load: f64,
    cores: u32,
}

/// A request for `cores` over `length`, anywhere within `window`.
struct RandomRequest {
    made: WallTime,
    window: Period,
    length: Duration,
    cores: u32,
}

/// How one rule fared under one seed.
#[derive(Clone, Copy)]
struct ReservationTrial {
    accepted_pct: f64,
    utilisation_pct: f64,
    slowdown: f64,
}

impl VariedParameter {
    const ALL: [Self; 4] = [Self::Flexibility, Self::Minutes, Self::Load, Self::Cores];

    fn values(self) -> [f64; 5] {
        match self {
            Self::Flexibility => [0.5, 1.0, 2.0, 4.0, 8.0],
            Self::Minutes => [15.0, 30.0, 60.0, 120.0, 240.0],
            Self::Load => [0.6, 0.9, 1.2, 1.5, 1.8],
            Self::Cores => [8.0, 16.0, 32.0, 64.0, 128.0],
        }
    }

    fn at(self, value: f64) -> TrialParameters {
        match self {
            Self::Flexibility => TrialParameters { flexibility: value, ..BASELINE },
            Self::Minutes => TrialParameters { minutes: value, ..BASELINE },
            Self::Load => TrialParameters { load: value, ..BASELINE },
            Self::Cores => TrialParameters { cores: value as u32, ..BASELINE },
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Flexibility => "flexibility",
            Self::Minutes => "mean minutes",
            Self::Load => "load",
            Self::Cores => "cores",
        }
    }
}

impl ReservationResults {
    pub fn measure(seeds: u32, progress: ProgressCallback) -> Self {
        let points: Vec<_> =
            VariedParameter::ALL.iter().flat_map(|&axis| axis.values().map(|value| (axis, value))).collect();
        let trials: Vec<Vec<[ReservationTrial; 6]>> = for_each_seed(seeds, progress, |seed| {
            points.iter().map(|&(axis, value)| axis.at(value).try_all(seed)).collect()
        });
        // One seed's points share their draws, so together they make one sample.
        let stats = |among: std::ops::Range<usize>| {
            let interval = |of: &dyn Fn(&[ReservationTrial; 6]) -> f64| {
                let mean = |all: &Vec<_>| all[among.clone()].iter().map(of).sum::<f64>() / among.len() as f64;
                ConfidenceInterval::of(trials.iter().map(mean))
            };
            FitRule::ALL.map(|fit| {
                let at = fit as usize;
                let over =
                    |other: FitRule| interval(&|all| all[at].accepted_pct - all[other as usize].accepted_pct);
                FitRuleStats {
                    fit,
                    accepted_pct: interval(&|all| all[at].accepted_pct),
                    over_first_fit: over(FitRule::FirstFit),
                    over_default: over(FitRule::default()),
                    utilisation_pct: interval(&|all| all[at].utilisation_pct),
                    slowdown: interval(&|all| all[at].slowdown),
                }
            })
        };
        let point = |(at, &(axis, value))| ReservationPoint { axis, value, fits: stats(at..at + 1) };
        Self {
            seeds,
            requests: REQUESTS,
            default: FitRule::default(),
            overall: stats(0..points.len()),
            points: points.iter().enumerate().map(point).collect(),
        }
    }

    /// Returns the results as an SVG chart.
    pub fn draw(&self) -> io::Result<String> {
        let row = |measure, of: fn(&FitRuleStats) -> ConfidenceInterval| {
            VariedParameter::ALL.map(|axis| {
                let points = || self.points.iter().filter(move |point| point.axis == axis);
                let lines =
                    FitRule::ALL.map(|fit| points().map(|point| of(&point.fits[fit as usize])).collect());
                let ticks = points().map(|point| point.value.to_string()).collect();
                IntervalPanel { x_label: axis.name(), measure, ticks, lines: lines.into() }
            })
        };
        let rows = [
            row("accepted (%)", |it| it.accepted_pct),
            row("accepted over first-fit (points)", |it| it.over_first_fit),
            row("utilisation (%)", |it| it.utilisation_pct),
            row("slowdown", |it| it.slowdown),
        ];
        let title = format!("Placing reservations: means of {} seeds, with 95% intervals", self.seeds);
        plot::draw(
            &title,
            &FitRule::ALL.map(|fit| fit.to_string()),
            VariedParameter::ALL.len(),
            rows.as_flattened(),
        )
    }
}

impl TrialParameters {
    fn try_all(self, seed: u64) -> [ReservationTrial; 6] {
        let (requests, measured) = self.requests(seed);
        FitRule::ALL.map(|fit| self.book(fit, &requests, measured))
    }

    /// Returns random requests, and the period in which they are measured. That begins once the calendar has
    /// filled.
    fn requests(self, seed: u64) -> (Vec<RandomRequest>, Period) {
        let mut rng = Rng::with_seed(seed);
        let span = |minutes: f64| Duration::from_secs_f64(minutes * 60.0);
        let exponential = |rng: &mut Rng, mean: f64| -mean * (1.0 - rng.f64()).ln();
        let gap = self.minutes * f64::from(1 + MAX_REQUEST_CORES) / 2.0 / (self.load * f64::from(self.cores));
        let start = WallTime(0) + span(MAX_NOTICE_MINUTES + 3.0 * self.minutes * (1.0 + self.flexibility));
        let (mut requests, mut made, mut counted) = (Vec::new(), WallTime(0), 0);
        while counted < REQUESTS {
            made = made + span(exponential(&mut rng, gap));
            counted += u32::from(made >= start);
            let minutes = exponential(&mut rng, self.minutes).round().max(1.0);
            let (opens, length) = (made + span(MAX_NOTICE_MINUTES * rng.f64()), span(minutes));
            let window = Period {
                start: opens,
                end: opens + length + span(minutes * 2.0 * self.flexibility * rng.f64()),
            };
            requests.push(RandomRequest { made, window, length, cores: rng.u32(1..=MAX_REQUEST_CORES) });
        }
        (requests, Period { start, end: made })
    }

    fn book(self, fit: FitRule, requests: &[RandomRequest], measured: Period) -> ReservationTrial {
        let (mut holds, mut recent) = (Vec::<(Period, u32)>::new(), RecentReservationLengths::default());
        let (mut accepted, mut used, mut slowdown) = (0.0, 0.0, 0.0);
        for &RandomRequest { made, window, length, cores } in requests {
            holds.retain(|(period, _)| period.end > made);
            let free = openings(self.cores, holds.iter().copied(), cores, made);
            let placed = place(fit, &free, window, length, &recent);
            recent.note(length);
            let Some(placed) = placed else { continue };
            holds.push((placed, cores));
            used += placed.meet(measured).map_or(0.0, |part| part.length().as_secs_f64() * f64::from(cores));
            if made >= measured.start {
                accepted += 1.0;
                slowdown += (placed.end - window.start).div_duration_f64(length);
            }
        }
        ReservationTrial {
            accepted_pct: 100.0 * accepted / f64::from(REQUESTS),
            utilisation_pct: 100.0 * used / (measured.length().as_secs_f64() * f64::from(self.cores)),
            slowdown: slowdown / accepted,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roomy_site_accepts_all_at_once_and_is_used_as_much_as_it_is_asked() {
        let [first_fit, ..] = TrialParameters { load: 0.2, cores: 256, ..BASELINE }.try_all(1);
        assert_eq!((first_fit.accepted_pct, first_fit.slowdown), (100.0, 1.0));
        assert!((first_fit.utilisation_pct - 20.0).abs() < 2.5, "{}", first_fit.utilisation_pct);
    }

    #[test]
    fn without_flexibility_the_rules_are_all_the_same() {
        let accepted = VariedParameter::Flexibility.at(0.0).try_all(1).map(|trial| trial.accepted_pct);
        assert!(accepted == [accepted[0]; 6] && accepted[0] < 90.0, "{accepted:?}");
    }
}
