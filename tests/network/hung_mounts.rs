//! A mount, or a directory server, that never answers. Each hangs only in one agent's own mount namespace.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use api::State;

use crate::harness::{Grid, Site, UNPRIVILEGED, install, until, until_some};

/// Runs the site's agent in a mount namespace of its own, after these shell commands.
fn isolate(site: &mut Site, setup: &str) {
    let inner = site.home().join("isolated");
    install(&inner, &format!("#!/bin/sh -e\n{setup}\nexec \"$@\"\n"));
    site.wrap(&format!(
        "[ \"$1\" = agent ] || exec \"$real\" \"$@\"\nexec unshare --mount {} \"$real\" \"$@\"",
        inner.display()
    ));
}

/// A command that mounts a FUSE file system whose server, descriptor 9, is never read.
fn hang(dir: &Path) -> String {
    format!(
        "exec 9<>/dev/fuse; mount -ic -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0,allow_other hung {}",
        dir.display()
    )
}

/// A folder with a program in it, in the shared directory.
fn folder(grid: &Grid) -> PathBuf {
    let dir = grid.shared().join("nas");
    fs::create_dir(&dir).unwrap();
    install(&dir.join("tool"), "#!/bin/sh\necho from the tool\n");
    dir
}

fn threads(site: &Site, name: &str) -> usize {
    let all = fs::read_dir(format!("/proc/{}/task", site.pid())).unwrap().flatten();
    all.filter(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(|comm| comm.trim() == name))
        .count()
}

#[test]
fn a_site_refuses_the_job_that_needs_its_hung_mount_and_takes_the_others() {
    let mut grid = Grid::of(&[1]);
    let (dir, shared) = (folder(&grid), grid.shared());
    std::os::unix::fs::symlink("nas", shared.join("link")).unwrap();
    let mut b = grid.prepare(&["--cores", "1", "--share", shared.to_str().unwrap()]);
    isolate(&mut b, &hang(&dir));
    grid.enter(b);
    grid.settle();

    let cause = format!("the file system mounted at {} does not answer", dir.display());
    for tool in [dir.join("tool"), shared.join("link/tool"), dir.join("tool")] {
        grid[0].run(&["run", "--site", "b", "--", tool.to_str().unwrap()]).failed_with(&cause);
    }
    assert_eq!(grid[0].ok(&["run", "--site", "b", "--", "sh", "-c", "echo $GRIDLB_SITE"]), "b\n");
    assert_eq!(threads(&grid[1], "mount-check"), 1);
    grid[1].stop();
}

#[test]
fn a_submit_that_names_a_hung_mount_is_refused_and_holds_up_no_other() {
    let mut grid = Grid::empty();
    let dir = folder(&grid);
    let mut a = grid.prepare(&["--cores", "1"]);
    isolate(&mut a, &hang(&dir));
    grid.enter(a);

    let [dir, tool, results] =
        [dir.clone(), dir.join("tool"), dir.join("out")].map(|path| path.to_str().unwrap().to_owned());
    for options in [["--workdir", &dir], ["--input", &tool], ["--results", &results]] {
        let submit = [&["submit"], &options[..], &["--", "true"]].concat();
        grid[0].run(&submit).failed_with(&format!("mounted at {dir} does not answer"));
    }
    assert_eq!(grid[0].ok(&["run", "--", "echo", "well"]), "well\n");
}

#[test]
fn a_task_waits_for_its_users_groups_while_getent_hangs_and_other_users_tasks_run() {
    let mut grid = Grid::empty();
    let mut a = grid.prepare_as(None, &["--cores", "2"]);
    let (getent, outage) = (a.home().join("getent"), a.home().join("outage"));
    install(&getent, &format!("#!/bin/sh\n[ -e {} ] && exec /bin/sleep 60\nexit 2\n", outage.display()));
    isolate(&mut a, &format!("mount --bind {} /usr/bin/getent", getent.display()));
    grid.enter(a);
    let held = grid[0].run_as(UNPRIVILEGED, &["submit", "--hold", "--", "true"]).stdout.trim().to_owned();

    fs::write(&outage, "").unwrap();
    grid[0].stop();
    grid[0].start();
    grid[0].ok(&["release", &held]);
    assert_eq!(grid[0].ok(&["run", "--", "echo", "root's"]), "root's\n");
    grid[0].run_as(UNPRIVILEGED, &["submit", "--", "true"]).failed_with("getent passwd");
    assert!(!grid[0].show(&held).summary.state.has_ended());

    fs::remove_file(outage).unwrap();
    grid[0].until_state(&held, State::Succeeded);
}

#[test]
fn a_task_that_is_stuck_before_its_exec_can_be_cancelled() {
    let mut grid = Grid::empty();
    let dir = folder(&grid);
    let mut a = grid.prepare(&["--cores", "1"]);
    isolate(&mut a, &hang(&dir));
    grid.enter(a);
    let (a, program) = (&grid[0], grid.shared().join("program"));
    install(&program, &format!("#!{}/tool\n", dir.display()));

    let id = a.ok(&["submit", "--", program.to_str().unwrap()]).trim().to_owned();
    let keeper = until_some("there is a keeper", || a.keeper());
    until("the keeper has a child", || {
        let mut threads = fs::read_dir(format!("/proc/{keeper}/task")).unwrap().flatten();
        threads.any(|thread| fs::read(thread.path().join("children")).is_ok_and(|list| !list.is_empty()))
    });
    a.ok(&["cancel", &id]);
    a.until_state(&id, State::Cancelled);
    assert_eq!(a.ok(&["run", "--", "echo", "next"]), "next\n");
}

#[test]
fn guests_run_beside_a_shared_directory_that_hangs_and_an_own_task_waits_for_it() {
    let mut grid = Grid::of(&[1]);
    let dir = folder(&grid);
    let mut b = grid.prepare(&["--cores", "2", "--share", dir.to_str().unwrap()]);
    isolate(&mut b, "");
    grid.enter(b);
    grid.settle();
    let (a, b) = (&grid[0], &grid[1]);
    let own = b.submit(&["--hold", "--site", "b", "--workdir", dir.to_str().unwrap()], "./tool");

    // The mount's server lives until its input is closed.
    let script = format!("{}; echo mounted; cat; exec 9<&-; umount -cl {}", hang(&dir), dir.display());
    let mut server = Command::new("nsenter");
    server.args(["--mount", "--target", &b.pid().to_string(), "sh", "-ec", &script]);
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    server.stdout.as_mut().unwrap().read_exact(&mut [0; 8]).unwrap();
    until("the agent has seen the mount", || {
        b.run(&["submit", "--hold", "--workdir", dir.to_str().unwrap(), "--", "true"])
            .stderr
            .contains("mounted at")
    });

    b.ok(&["release", &own]);
    assert_eq!(a.ok(&["run", "--site", "b", "--", "echo", "guest"]), "guest\n");
    assert!(!b.show(&own).summary.state.has_ended());
    b.ok(&["cancel", &own]);
    b.until_state(&own, State::Cancelled);
    assert!(server.wait().unwrap().success());
}
