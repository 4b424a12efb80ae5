//! Reads the workspace's sources, to check where words for users are kept.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The crates that state facts, and leave the advice to a front end.
const LOWER_CRATES: [&str; 6] = ["common", "files", "policy", "runner", "scheduler", "slurm-dialect"];
/// The options of Slurm's and systemd's commands that stand in a literal with a space.
const FOREIGN_PHRASES: [&str; 5] =
    ["--format=%", "sbatch --test-only", "write --name=VALUE", "--description=", "--property="];
/// Every reason code is a literal in one of these.
const CODE_SOURCES: [&str; 2] = ["common/src/cause", "site-agent/src/ops/describe/reasons.rs"];

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// The string literals in the Rust files under `path`, apart from those in comments, tests and serde's attributes.
fn literals(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| literals(&entry.unwrap().path())).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") || path.ends_with("tests.rs") {
        return Vec::new();
    }
    let source = fs::read_to_string(path).unwrap();
    let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: String = product
        .lines()
        .filter(|line| !line.trim_start().starts_with("//") && !line.contains("#[serde("))
        .collect();
    let code = code.replace(r"\\", "").replace(r#"\""#, "").replace(r#"'"'"#, "");
    let pieces: Vec<_> = code.split('"').collect();
    assert!(pieces.len() % 2 == 1, "the quotes in {} do not pair up", path.display());
    pieces.into_iter().skip(1).step_by(2).map(String::from).collect()
}

/// A literal that is one whole option is an argument for another program, and does not count.
fn names_an_option_or_a_command(literal: &str) -> bool {
    let has_option = literal.split("--").skip(1).any(|rest| rest.starts_with(char::is_alphabetic));
    let is_foreign = !literal.contains(' ') || FOREIGN_PHRASES.iter().any(|phrase| literal.contains(phrase));
    literal.contains("`gridlb ") || has_option && !is_foreign
}

#[test]
fn the_lower_crates_name_no_option_or_command_of_the_command_line() {
    let mut found = Vec::new();
    for name in LOWER_CRATES {
        found.extend(literals(&in_repository(name).join("src")));
    }
    found.retain(|literal| names_an_option_or_a_command(literal));
    assert!(found.is_empty(), "move this advice to site-agent/src/ops/describe/advice.rs: {found:#?}");
}

#[test]
fn the_manual_lists_every_reason_code_and_no_other() {
    let is_code = |literal: &String| {
        !literal.is_empty() && literal.chars().all(|letter| letter.is_ascii_lowercase() || letter == '-')
    };
    let mut codes = BTreeSet::new();
    for source in CODE_SOURCES {
        codes.extend(literals(&in_repository(source)).into_iter().filter(is_code));
    }
    // These are how a `PathUse` displays.
    codes.retain(|code| !["read", "written", "entered", "run"].contains(&code.as_str()));

    let page = fs::read_to_string(in_repository("docs/reference/reason-codes.md")).unwrap();
    let first_cells = page.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let listed: BTreeSet<_> = first_cells.map(String::from).collect();
    let differing: Vec<_> = listed.symmetric_difference(&codes).collect();
    assert!(
        differing.is_empty(),
        "add these to docs/reference/reason-codes.md, or take them out: {differing:?}"
    );
}
