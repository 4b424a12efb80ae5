//! A mount, or a directory server, that never answers. Each hangs only in one agent's own mount namespace.

use std::fs;
use std::path::{Path, PathBuf};

use api::State;

use crate::harness::{Grid, Site, UNPRIVILEGED, install};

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
