//! Checks the planner on matrices with known results.
//!
//! `reference.tsv` has the columns `instance` (a file's name), `best_known`, and one for each heuristic.

use std::fs;
use std::path::Path;

use gridlb_policy::planner::{Algorithm, RunTimeMatrix, map, thorough};

use crate::{percent_over, timed};

/// The reference has three decimals.
const ROUNDING: f64 = 0.001;

pub fn run(dir: &Path) -> Result<(), String> {
    let table = read(&dir.join("reference.tsv"))?;
    let mut rows = table.lines().map(|line| line.split('\t').collect::<Vec<_>>());
    let header = rows.next().unwrap_or_default();
    let mut differing = 0;
    println!("\nMakespans, with the reference in brackets");
    for row in rows {
        let known = |column: &str| {
            let cell = header.iter().zip(&row).find(|(title, _)| **title == column);
            cell.and_then(|(_, cell)| cell.parse::<f64>().ok()).ok_or(format!("{} has no {column}", row[0]))
        };
        let matrix = parse(&read(&dir.join(row[0]))?).ok_or(format!("{} is not a matrix", row[0]))?;
        let best = known("best_known")?;
        println!("{}", row[0]);
        for &algorithm in &Algorithm::ALL[1..] {
            let (found, expected) = (map(&matrix, algorithm, 0).makespan, known(algorithm.name())?);
            differing += usize::from((found - expected).abs() > ROUNDING);
            println!("  {algorithm:10}{found:14.3} ({expected:.3})  {:+.1}%", percent_over(found, best));
        }
        let (mapping, time) = timed(&matrix, Algorithm::Default, thorough(&matrix));
        let gap = percent_over(mapping.makespan, best);
        println!("  default   {:14.3} ({best:.3})  {gap:+.2}% in {time:.2?}", mapping.makespan);
    }
    if differing > 0 { Err(format!("{differing} makespans differ from the reference")) } else { Ok(()) }
}

fn read(path: &Path) -> Result<String, String> {
    fs::read_to_string(path).map_err(|error| format!("cannot read {path:?}: {error}: give an absolute path"))
}

fn parse(text: &str) -> Option<RunTimeMatrix> {
    let (header, body) = text.split_once('\n')?;
    let machines = header.split_whitespace().nth(1)?.parse().ok()?;
    RunTimeMatrix::new(
        machines,
        body.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?,
    )
    .ok()
}
