//! `gridlb sim --experiment`. Its figures follow from the seeds alone.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::harness::{BINARY, Ran};

/// With what it drew in `plot.svg`.
fn sim(options: &str) -> (Ran, String) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(BINARY);
    command.arg("sim").args(options.split_whitespace()).current_dir(&folder).env_clear();
    (command.output().unwrap().into(), fs::read_to_string(folder.path().join("plot.svg")).unwrap_or_default())
}

#[test]
fn no_rule_for_reservations_accepts_clearly_more_than_the_default() {
    let (ran, svg) = sim("--experiment reservations --seeds 2 --json --svg plot.svg");
    let results: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(results["points"].as_array().unwrap().len(), 20);
    for figures in results["overall"].as_array().unwrap() {
        let lead = figures["over_default"]["mean"].as_f64().unwrap();
        assert!(lead < 0.2, "{figures}");
        assert!(svg.contains(figures["fit"].as_str().unwrap()));
    }
    assert!(svg.contains("flexibility") && !svg.contains("NaN"));
}

#[test]
fn more_budget_shortens_a_run_and_more_users_lengthen_it() {
    let (ran, svg) = sim("--experiment budgets --svg plot.svg");
    for finding in ["shortens the run in 20 of 20 steps", "lengthens it in 20 of 20 steps"] {
        assert!(ran.stdout.contains(finding), "{ran:#?}");
    }
    assert!(svg.contains("6 users"));
}

#[test]
fn an_experiment_that_cannot_be_run_is_refused_with_the_reason() {
    let cases = [
        ("", "GRID.toml"),
        ("--experiment luck", "reservations, budgets"),
        ("--experiment budgets --seeds 1", "2..=1000"),
        ("--experiment budgets grid.toml", "cannot be used with"),
        ("--experiment budgets --schedule a.csv", "cannot be used with"),
        ("--seeds 5", "--experiment"),
        ("grid.toml --seeds 5", "cannot be used with"),
        ("--experiment budgets --svg absent/plot.svg", "cannot write absent/plot.svg"),
    ];
    for (options, words) in cases {
        let (ran, _) = sim(options);
        assert!(ran.code != Some(0) && ran.stderr.contains(words), "{options}: {ran:#?}");
    }
}
