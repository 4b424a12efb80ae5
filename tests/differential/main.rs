//! Runs everyday commands by hand and through gridlb, and demands the same exit code, output and files.
//!
//! `GRIDLB_SEED` chooses other cases, `GRIDLB_CASES` says how many, and `GRIDLB_CASE` runs only the one with
//! that number. To cover another command, add it to a list in `recipes/`.

mod case;
mod compare;
mod expected_results;
mod folder_contents;
#[path = "../harness/mod.rs"]
mod harness;
mod inputs;
mod output_patterns;
mod recipes;
mod run_case;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use case::Case;
use harness::setting;
use recipes::Recipe;
use run_case::Lab;

/// How many cases run at once. Each site has a core for each.
const WORKERS: usize = 4;

#[test]
fn shell_commands_do_what_they_do_by_hand() {
    check(recipes::SHELL, "shell");
}

#[test]
#[ignore = "needs Python, make and other tools: run `.ci/run differential`"]
fn python_and_other_tools_do_what_they_do_by_hand() {
    check(recipes::TOOLS, "python -- --ignored");
}

/// `filter` is what makes `cargo test` run the calling test alone.
fn check(recipes: &'static [Recipe], filter: &str) {
    let seed = setting("GRIDLB_SEED").unwrap_or(1);
    let numbers = match setting("GRIDLB_CASE") {
        Some(number) => number..number + 1,
        None => 0..setting("GRIDLB_CASES").unwrap_or(recipes.len() as u64),
    };
    let lab = Lab::start();
    let (next, failures) = (AtomicU64::new(numbers.start), Mutex::new(Vec::new()));
    let work = || {
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            if number >= numbers.end {
                return;
            }
            let case = Case::compose(recipes, seed, number);
            if numbers.end - numbers.start == 1 {
                println!("The script:\n{}", case.script);
            }
            if let Some(reason) = case.home_only {
                println!("case {number} ({}) runs only at home: {reason}", case.title);
            }
            if let Err(report) = lab.check(&case) {
                let repeat = format!(
                    "GRIDLB_SEED={seed} GRIDLB_CASE={number} cargo test --test differential {filter}"
                );
                let report = format!("case {number} ({})\n{report}  To repeat it: {repeat}\n", case.title);
                failures.lock().unwrap().push((number, report));
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(work);
        }
    });

    // The agents stop first, since a panic would print their whole logs.
    drop(lab);
    let mut failures = failures.into_inner().unwrap();
    failures.sort();
    for (_, report) in &failures {
        println!("{report}");
    }
    assert!(failures.is_empty(), "{} of {} cases failed", failures.len(), numbers.count());
}
