//! Jobs that would read the results of one that has not ended.

use std::fs;

use crate::harness::{Grid, Site};

/// A sweep whose first task has ended, and whose second waits for the gate `go`.
fn half_done(grid: &Grid, options: &[&str]) -> String {
    let script =
        format!("[ $GRIDLB_TASK_ID = 1 ] || {}; echo $GRIDLB_TASK_ID > part", grid.gate("go").script());
    let id = grid[0].submit(&[&["--array", "1-2"], options].concat(), &script);
    grid[0].ok(&["wait", &format!("{id}.1")]);
    id
}

#[track_caller]
fn refused(site: &Site, line: &str, id: &str) {
    let args: Vec<_> = ["submit"].into_iter().chain(line.split(' ')).collect();
    site.run(&args).failed_with(&format!("add --after {id}"));
}

#[test]
fn unfinished_results_are_refused_as_an_input_however_they_are_named() {
    let grid = Grid::of(&[4]);
    let site = &grid[0];
    fs::create_dir(site.cwd.join("all")).unwrap();
    std::os::unix::fs::symlink("all", site.cwd.join("link")).unwrap();
    let id = half_done(&grid, &["--results", "link/parts"]);
    for input in ["all/parts", "all/parts/1/part", "all/parts/2", "all", "link/parts", "../work/all/parts/"] {
        refused(site, &format!("--input {input} -- true"), &id);
    }
    refused(site, "--results other -- cat all/parts/1/part", &id);
    refused(site, "-- cat all/parts/1/part", &id);
    refused(site, "--input . -- cat all/parts/2/part", &id);
    site.run(&["submit", "--results", "all/parts/../parts/", "--", "true"]).failed_with("--results");
    let by_default = half_done(&grid, &[]);
    refused(site, &format!("--input gridlb-{by_default} -- true"), &by_default);
    refused(site, &format!("--after {by_default} --input all -- true"), &id);

    fs::create_dir(site.cwd.join("real")).unwrap();
    std::os::unix::fs::symlink("real", site.cwd.join("alias")).unwrap();
    let aliased = site.submit(&["--hold", "--results", "alias"], "true");
    refused(site, "--input real -- true", &aliased);

    let whole = site.submit(&["--after", &id, "--input", "all"], "cat all/parts/*/part");
    grid.gate("go").open();
    site.ok(&["wait", &whole]);
    assert_eq!(site.ok(&["logs", &whole]), "1\n2\n");
    assert_eq!(site.ok(&["run", "--input", "all/parts", "--", "ls", "all/parts"]), "1\n2\n");
}

#[test]
fn the_working_folder_goes_without_unfinished_results_and_says_so() {
    let grid = Grid::of(&[2]);
    let site = &grid[0];
    fs::write(site.cwd.join("parts2"), "").unwrap();
    let id = half_done(&grid, &["--results", "parts"]);
    let ran = site.run(&["run", "--input", ".", "--", "ls"]);
    assert_eq!((ran.code, &*ran.stdout), (Some(0), "parts2\n"));
    assert!(ran.stderr.contains(&format!("add --after {id}")), "{ran:?}");
    site.ok(&["run", "--input", "parts2", "--", "true"]);
    grid.gate("go").open();
    site.ok(&["wait", &id]);
}
