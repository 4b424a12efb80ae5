//! `gridlb plan`, which needs no agent.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BINARY, Ran};

/// Its one best mapping ends at 4.5.
const SMALL: &str = "3 2 0\n1.5\n4\n3\n9\n8\n2\n";

fn plan(text: &str, options: &[&str]) -> Ran {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("times.txt"), text).unwrap();
    let mut command = Command::new(BINARY);
    command.current_dir(&dir).env_clear().args(["plan", "times.txt"]).args(options).output().unwrap().into()
}

#[track_caller]
fn planned(text: &str, algorithm: &str) -> Value {
    let ran = plan(text, &["--json", "--algorithm", algorithm]);
    assert_eq!(ran.code, Some(0), "{ran:?}");
    serde_json::from_str(&ran.stdout).unwrap()
}

#[test]
fn people_get_the_makespan_and_a_row_for_each_machine() {
    let table = "MACHINE  TASKS  ENDS  BUSY\n0        2      4.5   100.0%\n1        1      2     44.4%\n";
    assert_eq!(plan(SMALL, &[]).stdout, format!("Makespan: 4.5\n\n{table}"));
}

#[test]
fn a_matrix_reads_the_same_however_it_was_saved() {
    for text in [
        SMALL,
        "\u{feff}3 2 0\r\n1.5\r\n4\r\n3\r\n9\r\n8\r\n2",
        "\n3\t2\t\n\n1.5\t4\n 3  9 \n8\t2\n\n",
        "3 2\r15e-1 4.0E+00 3 9 8 +2.\r",
        "# seconds\n3 2\n1.5 4\n3 inf\nInfinity 2\n",
    ] {
        assert_eq!(planned(text, "default"), json!({"makespan": 4.5, "assignment": [0, 0, 1]}), "{text:?}");
    }
    assert_eq!(planned("0 2\n", "default"), json!({"makespan": 0.0, "assignment": []}));
}

#[test]
fn each_makespan_follows_from_its_assignment_and_the_default_has_the_least() {
    let mut dice = fastrand::Rng::with_seed(1);
    let rows: Vec<[u32; 4]> = (0..24).map(|_| std::array::from_fn(|_| dice.u32(1..1_000))).collect();
    let text: String = rows.iter().map(|[a, b, c, d]| format!("{a} {b} {c} {d}\n")).collect();
    let [default, others @ ..] = ["default", "BNPP", "min-min", "max-min", "sufferage"].map(|algorithm| {
        let answer = planned(&format!("24 4\n{text}"), algorithm);
        let mut ends = [0; 4];
        for (task, row) in rows.iter().enumerate() {
            let machine = answer["assignment"][task].as_u64().unwrap() as usize;
            ends[machine] += row[machine];
        }
        let makespan = ends.into_iter().max().unwrap();
        assert_eq!(answer["makespan"], f64::from(makespan), "{algorithm}");
        makespan
    });
    assert!(others.iter().all(|&other| default < other), "{default} {others:?}");
}

#[test]
fn a_bad_file_is_told_by_its_line_and_cause() {
    for (text, words) in [
        ("\n", " is empty"),
        ("1.5 4\n3 9\n", ", line 1: \"1.5 4\" is not a header"),
        ("2 2 7\n", ", line 1: \"2 2 7\" is not a header"),
        ("2 0\n", ", line 1: there are no machines"),
        ("9999999999 9999999999\n1\n", ", line 1: 9999999999 by 9999999999 is past the limit"),
        ("1000000 20\n1\n", ", line 2: the file ends after 1 time, but the header calls for 20000000"),
        ("1 2\n1\n2\n\n3\n", ", line 5: there are too many times"),
        ("3 2\n1 2 3\n4 5 6\n", ", line 2: it has 3 times, but the header gives 2 machines"),
        ("2 3\n1 2 3\n4\t\t6\n", ", line 3: it has 2 times, and the lines above have 3"),
        ("1 2\n1,5 2\n", ", line 2: \"1,5\" is not a time: write decimals as"),
        ("1 2\n1 NaN\n", ", line 2: \"NaN\" is not a time"),
        ("1 2\n#N/A\n1\n", ", line 2: \"#N/A\" is not a time"),
        ("1 2\n1 -1\n", ", line 2: \"-1\" is negative"),
        ("1 2\n1 1e999\n", ", line 2: \"1e999\" is too large"),
        ("2 2\n1\n2\ninf\ninf\n", ", line 4: task 1 can run on no machine"),
    ] {
        plan(text, &[]).failed_with(&format!("\"times.txt\"{words}"));
    }
}

#[test]
fn an_unknown_algorithm_is_wrong_usage() {
    let ran = plan(SMALL, &["--algorithm", "fastest"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("use default, bnpp"), "{ran:?}");
}

#[test]
fn too_many_tasks_for_the_slow_heuristics_are_still_planned_by_the_rest() {
    let text = format!("20001 1\n{}", "1\n".repeat(20_001));
    plan(&text, &["--algorithm", "sufferage"]).failed_with("takes at most 20000 on 1 machine: use default");
    assert_eq!(planned(&text, "default")["makespan"], 20_001.0);
}
