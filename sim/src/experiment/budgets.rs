//! Follows one user's job among others that bid for the same servers, as its budget and their number vary.

use std::io;

use fastrand::Rng;
use serde::Serialize;

use super::bidding_game::{Bidder, play_to_equilibrium};
use super::plot::{self, IntervalPanel};
use super::{ConfidenceInterval, ProgressCallback, for_each_seed};

const SERVERS: usize = 48;
const CORES: f64 = 8.0;
/// The lowest and highest speed of one core, in millions of instructions a second.
const MIPS: (f64, f64) = (96.0, 384.0);
const BUDGETS: [u32; 5] = [50, 75, 100, 125, 150];
const USERS: [u32; 5] = [2, 3, 4, 5, 6];
/// The range for the part of a server's speed that a job gets. If this did not vary, all would bid alike.
const SPEED_FRACTION: (f64, f64) = (0.5, 1.0);
/// The size of each job, in millions of instructions.
const WORK: f64 = 2e6;
/// Each job spreads its budget over this many seconds. No job runs for nearly as long.
const DEADLINE: f64 = 600.0;

/// The results of the experiment on budgets.
#[derive(Debug, Serialize)]
pub struct BudgetResults {
    pub seeds: u32,
    /// The points are ordered by number of users, and then by budget.
    pub points: Vec<BudgetPoint>,
}

/// How the followed job fared with one budget, among one number of users.
#[derive(Debug, Serialize)]
pub struct BudgetPoint {
    pub users: u32,
    pub budget: u32,
    pub run_s: ConfidenceInterval,
    /// The change in `run_s` from the next smaller budget, on the same seeds.
    pub from_less_budget_s: Option<ConfidenceInterval>,
    /// The change in `run_s` from one user fewer, on the same seeds.
    pub from_fewer_users_s: Option<ConfidenceInterval>,
    pub spent: ConfidenceInterval,
    /// The rounds of bidding that it took, starting from no bids, until no bidder could gain 0.1%.
    pub rounds: ConfidenceInterval,
    pub most_rounds: u32,
}

/// How the followed job fared under one seed.
#[derive(Clone, Copy)]
struct BudgetTrial {
    run_s: f64,
    spent: f64,
    rounds: u32,
}

impl BudgetResults {
    pub fn measure(seeds: u32, progress: ProgressCallback) -> Self {
        let trials = for_each_seed(seeds, progress, |seed| {
            USERS.map(|users| BUDGETS.map(|budget| run(seed, users, budget)))
        });
        let point = |row: usize, column: usize| {
            let here = || trials.iter().map(move |all| all[row][column]);
            let from = |other_row: usize, other_column: usize| {
                ConfidenceInterval::of(
                    trials.iter().map(|all| all[row][column].run_s - all[other_row][other_column].run_s),
                )
            };
            BudgetPoint {
                users: USERS[row],
                budget: BUDGETS[column],
                run_s: ConfidenceInterval::of(here().map(|trial| trial.run_s)),
                from_less_budget_s: column.checked_sub(1).map(|less| from(row, less)),
                from_fewer_users_s: row.checked_sub(1).map(|fewer| from(fewer, column)),
                spent: ConfidenceInterval::of(here().map(|trial| trial.spent)),
                rounds: ConfidenceInterval::of(here().map(|trial| trial.rounds.into())),
                most_rounds: here().map(|trial| trial.rounds).max().unwrap_or(0),
            }
        };
        let cells = (0..USERS.len()).flat_map(|row| (0..BUDGETS.len()).map(move |column| (row, column)));
        Self { seeds, points: cells.map(|(row, column)| point(row, column)).collect() }
    }

    /// Groups the points into one row for each number of users.
    pub fn rows(&self) -> &[[BudgetPoint; BUDGETS.len()]] {
        self.points.as_chunks().0
    }

    /// Returns the results as an SVG chart.
    pub fn draw(&self) -> io::Result<String> {
        let panel = |measure, of: fn(&BudgetPoint) -> ConfidenceInterval| IntervalPanel {
            x_label: "budget",
            measure,
            ticks: BUDGETS.map(|budget| budget.to_string()).into(),
            lines: self.rows().iter().map(|row| row.iter().map(of).collect()).collect(),
        };
        let panels = [
            panel("run time (s)", |it| it.run_s),
            panel("credits spent", |it| it.spent),
            panel("rounds to converge", |it| it.rounds),
        ];
        let title = format!("One job among bidders: means of {} seeds, with 95% intervals", self.seeds);
        plot::draw(&title, &USERS.map(|users| format!("{users} users")), panels.len(), &panels)
    }
}

/// Runs one trial, and follows the first user's job. All jobs start together, and whenever one ends the rest bid
/// again.
fn run(seed: u64, users: u32, budget: u32) -> BudgetTrial {
    let mut rng = Rng::with_seed(seed);
    let mut draw = |(least, most): (f64, f64)| least + (most - least) * rng.f64();
    let speeds = [(); SERVERS].map(|()| CORES * draw(MIPS));
    // Spending `budget left / time left` keeps that rate the same throughout.
    let bidder = |user| {
        let drawn = draw((BUDGETS[0].into(), BUDGETS[BUDGETS.len() - 1].into()));
        let budget = if user == 0 { budget.into() } else { drawn };
        Bidder::new(budget / DEADLINE, speeds.map(|speed| speed * draw(SPEED_FRACTION)).into())
    };
    let mut bidders: Vec<_> = (0..users).map(bidder).collect();
    let mut left = vec![WORK; bidders.len()];
    let mut trial = BudgetTrial { run_s: 0.0, spent: 0.0, rounds: play_to_equilibrium(&mut bidders) };
    loop {
        let job_speeds: Vec<f64> = bidders.iter().map(|bidder| speed_of(bidder, &bidders)).collect();
        let ends = left.iter().zip(&job_speeds).map(|(left, speed)| left / speed).enumerate();
        let Some((first, after)) = ends.min_by(|(_, a), (_, b)| a.total_cmp(b)) else { return trial };
        trial.run_s += after;
        // Time that nobody else wants is free.
        trial.spent += if bidders.len() > 1 { bidders[0].rate * after } else { 0.0 };
        if first == 0 {
            return trial;
        }
        for (left, speed) in left.iter_mut().zip(job_speeds) {
            *left -= speed * after;
        }
        left.remove(first);
        bidders.remove(first);
        play_to_equilibrium(&mut bidders);
    }
}

/// A job's speed in MIPS. A server is shared in proportion to the bids for it, or equally if there are none.
fn speed_of(bidder: &Bidder, all: &[Bidder]) -> f64 {
    let from = |server: usize| {
        let bids: f64 = all.iter().map(|other| other.bids[server]).sum();
        bidder.worths[server] * if bids > 0.0 { bidder.bids[server] / bids } else { 1.0 / all.len() as f64 }
    };
    (0..SERVERS).map(from).sum()
}
