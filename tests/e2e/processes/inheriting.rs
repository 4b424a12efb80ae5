//! What a job inherits from the shell that submits it, and what it does not from a job that does.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::harness::{Grid, Ran, Site, owners};
use crate::jobs::at_home_and_abroad;

/// Runs a line of bash as the site's user. `$GRIDLB` is the program.
#[track_caller]
fn in_shell(site: &Site, line: &str) -> Ran {
    let mut shell = Command::new("bash");
    shell.args(["-ec", line]).current_dir(&site.cwd).stdin(Stdio::null()).env_clear();
    shell.env("PATH", "/usr/bin:/bin").env("GRIDLB_DIR", &site.dir).env("GRIDLB", &site.binary);
    if let Some(uid) = site.uid {
        shell.uid(uid).gid(uid);
    }
    let ran = Ran::from(shell.output().unwrap());
    assert_eq!(ran.code, Some(0), "{ran:#?}");
    ran
}

#[test]
fn a_job_has_its_submitters_umask_and_limits() {
    at_home_and_abroad(|grid, _| {
        let report = "bash -c 'umask; ulimit -S -s -c -d -f -n -v -t; ulimit -H -n -t'";
        for state in ["umask 077; ulimit -Ss 65536; ulimit -n 333 -t 999 -v 99999999 -f 5000", "umask 002"] {
            let [by_hand, as_job] =
                ["", "$GRIDLB run --"].map(|run| in_shell(&grid[0], &format!("{state}; {run} {report}")));
            assert_eq!(as_job.stdout, by_hand.stdout);
        }
    });
}

#[test]
fn a_job_is_as_nice_as_its_submitter() {
    let grid = Grid::of(&[1]);
    let [by_hand, as_job] =
        ["", "$GRIDLB run --"].map(|run| in_shell(&grid[0], &format!("nice -n 7 {run} nice")));
    assert_eq!(as_job.stdout, by_hand.stdout);
}

#[test]
fn a_slurm_script_and_its_output_file_have_the_submitters_state_unless_it_says_otherwise() {
    let grid = Grid::of(&[1]);
    let site = &grid[0];
    let sites_own = in_shell(site, "ulimit -s").stdout;
    for (name, directive, stack) in [("all.out", "", "65536\n"), ("none.out", "--propagate=NONE", &sites_own)]
    {
        fs::write(site.cwd.join("job.sh"), format!("#!/bin/sh\n#SBATCH -o {name} {directive}\nulimit -s\n"))
            .unwrap();
        in_shell(site, "umask 077; ulimit -Ss 65536; $GRIDLB run job.sh");
        let output = site.cwd.join(name);
        assert_eq!(fs::read_to_string(&output).unwrap(), stack);
        assert_eq!(output.metadata().unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_limit_that_the_site_cannot_give_is_lowered_with_a_note() {
    for owner in owners() {
        let mut grid = Grid::empty();
        let mut site = grid.prepare_as(owner, &["--cores", "1"]);
        site.wrap(r#"[ $1 != agent ] || ulimit -s 16384; exec $real "$@""#);
        grid.enter(site);
        let ran = in_shell(&grid[0], "ulimit -Ss 65536; $GRIDLB run -- sh -c 'ulimit -s'");
        assert_eq!(ran.stdout, "16384\n");
        assert!(ran.stderr.contains("(ulimit -s)"), "{ran:#?}");
    }
}

#[test]
fn what_gridlb_set_for_a_job_does_not_pass_to_one_that_it_submits() {
    let mut grid = Grid::empty();
    let site = grid.prepare(&["--cores", "3"]);
    grid.enter(site);
    let report =
        r#"echo $OMP_NUM_THREADS $MKL_NUM_THREADS $BLIS_NUM_THREADS ${TMPDIR-none} $GRIDLB_JOB_ID ${HOME-}"#;
    let inner = format!("$GRIDLB run --cores 2 --workdir {} -- sh -c '{report}'", grid.shared().display());
    fs::write(grid[0].cwd.join("outer.sh"), format!("export BLIS_NUM_THREADS=5; echo $HOME; {inner}"))
        .unwrap();
    let ran =
        in_shell(&grid[0], "$GRIDLB run --env GRIDLB --env GRIDLB_DIR --env MKL_NUM_THREADS=1 outer.sh");
    let (outer_home, inner) = ran.stdout.split_once('\n').unwrap();
    assert!(inner.starts_with("2 1 5 none a-2") && !inner.contains(outer_home), "{ran:#?}");
}
