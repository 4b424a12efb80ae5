//! All that a task writes comes home, in the shape that a run by hand would have left it in.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use api::State;
use rustix::process::Signal;

use crate::harness::{Grid, Ran, Site, is_root, lines, owners, until};

/// At home and as a guest, under each kind of account. The story is also told which site runs the jobs.
fn everywhere(story: impl Fn(&Grid, usize)) {
    for uid in owners() {
        for cores in [&["2"][..], &["0", "2"]] {
            let mut grid = Grid::empty();
            let shared = grid.shared();
            for cores in cores {
                grid.add_as(uid, &["--cores", cores, "--share", shared.to_str().unwrap()]);
            }
            grid.settle();
            println!("as {uid:?}, with cores {cores:?}");
            story(&grid, cores.len() - 1);
            // Only root could remove the test's read-only folders.
            shell(&grid[0], "chmod -R u+rwx .");
        }
    }
}

/// Runs a script as the site's user, with `gridlb` among its commands.
fn try_shell(site: &Site, script: &str) -> Ran {
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("gridlb() {{ \"$0\" \"$@\"; }}; umask 022; {script}")]).arg(&site.binary);
    shell.current_dir(&site.cwd).stdin(std::process::Stdio::null());
    shell.env_clear().env("PATH", "/usr/bin:/bin").env("GRIDLB_DIR", &site.dir);
    if let Some(uid) = site.uid {
        shell.uid(uid).gid(uid);
    }
    shell.output().unwrap().into()
}

#[track_caller]
fn shell(site: &Site, script: &str) -> Ran {
    let ran = try_shell(site, script);
    assert_eq!(ran.code, Some(0), "{script}: {ran:#?}");
    ran
}

/// Returns what `run` said.
#[track_caller]
fn run(site: &Site, options: &str, script: &str) -> String {
    shell(site, &format!("gridlb run {options} -- sh -ec '{script}'")).stderr
}

/// All below `dir`, each as `find -printf` shows it.
fn tree(site: &Site, dir: &str, format: &str) -> String {
    let found = shell(site, &format!("find {dir} -mindepth 1 -printf '{format}\\n' | sort")).stdout;
    found.lines().collect::<Vec<_>>().join(", ")
}

fn files(site: &Site, dir: &str) -> String {
    shell(site, &format!("find {dir} ! -type d -printf '%P\\n' | sort | xargs")).stdout.trim().into()
}

fn disk_mib(site: &Site, path: &str) -> u64 {
    shell(site, &format!("du -sm {path} | cut -f1")).stdout.trim().parse().unwrap()
}

#[test]
fn files_written_in_home_or_above_the_directory_arrive_and_run_says_where() {
    everywhere(|grid, _| {
        let site = &grid[0];
        let said = run(site, "--results a", "mkdir -p ~/res ../res; echo 42 >~/res/answer; echo 7 >../res/b");
        assert_eq!(files(site, "a"), "gridlb-home/res/answer gridlb-parent/res/b");
        assert_eq!(lines(&site.cwd.join("a/gridlb-home/res/answer")), ["42"]);
        assert!(said.contains("gridlb-home") && said.contains("gridlb-parent"), "{said}");

        let script = "mkdir gridlb-home; touch gridlb-home/own junk ~/stray $TMPDIR/scratch";
        let said = run(site, "--output gridlb-home --results b", script);
        assert_eq!(files(site, "b"), "gridlb-home.2/stray gridlb-home/own");
        assert!(said.contains("gridlb-home.2"), "{said}");

        shell(site, r#"echo 'cd "$(dirname "$0")"; touch beside' >job.sh; gridlb run --results c job.sh"#);
        assert_eq!(files(site, "c"), "gridlb-parent/beside");

        // Two folders up, a job can write only where it has its agent's account.
        let ran = try_shell(site, "gridlb run --results d -- touch ../../far");
        match ran.code {
            Some(0) => assert_eq!(files(site, "d"), "gridlb-grandparent/far"),
            _ => assert!(site.uid.is_none() && ran.stderr.contains("Permission denied"), "{ran:?}"),
        }

        run(site, "--results e", "touch made; cd ..; mv $OLDPWD moved; ln -s moved $OLDPWD");
        assert_eq!(files(site, "e"), "gridlb-parent/gridlb-work gridlb-parent/moved/made");
    });
}

#[test]
fn caches_in_home_stay_behind_and_other_hidden_files_come() {
    everywhere(|grid, _| {
        let site = &grid[0];
        let caches =
            "cd; mkdir -p .cache/pip .nv .config/matplotlib .keras; touch .cache/pip/a .keras/keras.json";
        run(site, "--results none", caches);
        assert!(!site.cwd.join("none").exists());
        let script = format!("ln -s ~/.cache/log log; {caches} .cache/log; mkdir .myapp; touch .myapp/model");
        run(site, "--results out", &script);
        assert_eq!(files(site, "out"), "gridlb-home/.cache/log gridlb-home/.myapp/model log");
        assert!(site.cwd.join("out/log").exists());
    });
}

#[test]
fn the_home_of_a_guest_that_runs_in_place_comes_home() {
    let grid = Grid::of(&[0, 1]);
    let options = format!("--workdir {}", grid.shared().display());
    run(&grid[0], &options, "echo 42 >~/answer");
    let results = grid[0].show("1").tasks[0].results.clone().unwrap();
    assert!(results.starts_with(grid.shared()), "{results:?}");
    assert_eq!(lines(&results.join("gridlb-home/answer")), ["42"]);
    let web = grid[0].web("reader", "read");
    assert_eq!(web.send("GET", "jobs/1/file?path=gridlb-home/answer", "").text(), "42\n");
}

#[test]
fn a_dead_keepers_successor_brings_home_what_lay_outside_and_removes_tmpdir() {
    everywhere(|grid, host| {
        let site = &grid[0];
        let script = format!("touch ck ~/a ../b $TMPDIR/c; echo $TMPDIR; {}", grid.gate("never").script());
        let id = site.submit(&["--results", "out"], &script);
        until("the files are written", || site.run(&["logs", &id]).stdout.ends_with('\n'));
        let tmp = site.ok(&["logs", &id]);
        grid[host].signal_keeper(Signal::KILL);
        site.until_state(&id, State::Lost);
        assert_eq!(files(site, "out"), "ck gridlb-home/a gridlb-parent/b");
        let shortcut: std::path::PathBuf = Path::new(tmp.trim()).components().take(3).collect();
        assert!(shortcut.symlink_metadata().is_err(), "{shortcut:?}");
    });
}

#[test]
fn files_that_a_dead_keeper_had_begun_to_gather_come_home_in_their_places() {
    everywhere(|grid, host| {
        let site = &grid[0];
        let script = format!("mkdir d; touch a b d/a d/b; pwd -P; {}", grid.gate("never").script());
        let id = site.submit(&["--results", "out"], &script);
        until("the files are written", || site.run(&["logs", &id]).stdout.ends_with('\n'));
        let work = site.ok(&["logs", &id]);
        let half_gather = "to=../../gridlb-results-0; mkdir -p $to/d; mv a $to; mv d/a $to/d
                           chown -R --reference=. $to";
        shell(&grid[host], &format!("cd {}; {half_gather}", work.trim()));
        grid[host].signal_keeper(Signal::KILL);
        site.until_state(&id, State::Lost);
        assert_eq!(files(site, "out"), "a b d/a d/b");
    });
}

#[test]
fn tmpdir_is_short_private_and_holds_sockets() {
    everywhere(|grid, _| {
        let script = "[ ${#TMPDIR} -le 40 ]; [ $(stat -c %a $TMPDIR) = 700 ]; touch $TMPDIR/a";
        run(&grid[0], "", script);
        if Path::new("/usr/bin/python3").exists() {
            // Older kernels let no guest use a Unix socket.
            let code = "import multiprocessing as m, socket
try: socket.socket(socket.AF_UNIX)
except OSError: raise SystemExit
assert m.Manager().list([1])[0] == 1";
            grid[0].ok(&["run", "--", "/usr/bin/python3", "-c", code]);
        }
    });
}

#[test]
fn one_pattern_that_matches_nothing_brings_everything_home() {
    everywhere(|grid, _| {
        let site = &grid[0];
        let said = run(site, "--output log.txt --output modle.pt --results out", "touch log.txt model.pt");
        assert_eq!(files(site, "out"), "log.txt model.pt");
        assert!(said.contains("modle.pt"), "{said}");
    });
}

#[test]
fn a_slurm_scripts_output_file_comes_home_whatever_its_patterns() {
    let grid = Grid::of(&[1]);
    let script = "#!/bin/sh\n#SBATCH -e ./errors\necho loss; touch model junk\n";
    fs::write(grid[0].cwd.join("job.sh"), script).unwrap();
    grid[0].ok(&["run", "--output", "model", "--results", "out", "job.sh"]);
    assert_eq!(files(&grid[0], "out"), "errors model slurm-1.out");
}

#[test]
fn an_input_that_was_written_touched_moved_or_given_a_mode_comes_home() {
    everywhere(|grid, _| {
        let site = &grid[0];
        shell(site, "mkdir -p in/emptied in/closed in/same; cd in; touch kept touched mode old gone");
        shell(site, "cd in; touch emptied/a closed/kept; echo 1 >same/bytes");
        let script = "cd in; echo 1 >same/bytes; touch touched; chmod 600 mode; mv old new; rm gone emptied/a
                      mkdir fresh; chmod 700 closed";
        run(site, "--input in --results out", script);
        let expected = "closed, emptied, fresh, mode, new, same, same/bytes, touched";
        assert_eq!(tree(site, "out/in", "%P"), expected);
        assert_eq!(site.cwd.join("out/in/closed").metadata().unwrap().mode() & 0o777, 0o700);
    });
}

#[test]
fn modes_and_exact_times_are_those_of_a_run_by_hand() {
    everywhere(|grid, _| {
        let site = &grid[0];
        shell(
            site,
            "mkdir -p in/ro; cd in; touch key ro/a tool; chmod 600 key; chmod 750 tool .; chmod 555 ro",
        );
        let script =
            "stat -c %n%a in in/* >seen; echo >>in/key; mkdir -p d/ro d/open; touch d/ro/f d/all d/none
                      ln -s all d/link; touch -hd 2020-02-02T02:02:02.123456789Z seen in/key in d/*/* d/* d
                      chmod 666 d/all; chmod 0 d/none; chmod 444 d/ro/f; chmod 500 d/ro; chmod 1777 d/open";
        shell(site, &format!("mkdir hand; cp -a in hand; cd hand; {script}"));
        run(site, "--input in --results out", script);
        let format = "%P %y %m %T@";
        assert_eq!(tree(site, "out/d", format), tree(site, "hand/d", format));
        assert!(tree(site, "hand/in", format).starts_with(&tree(site, "out/in", format)));
        let [ours, theirs] = ["out", "hand"].map(|dir| site.cwd.join(dir));
        assert_eq!(lines(&ours.join("seen")), lines(&theirs.join("seen")));
        let look = |dir: &Path| dir.join("in").metadata().map(|it| (it.mode(), it.mtime_nsec())).unwrap();
        assert_eq!(look(&ours), look(&theirs));
    });
}

#[test]
fn the_results_of_a_private_umask_are_private() {
    everywhere(|grid, _| {
        let job = "sh -c 'echo >>in/data; mkdir d; touch d/a ~/b'";
        let script =
            format!("umask 077; mkdir in; touch in/data; gridlb run --input in/data --results out -- {job}");
        shell(&grid[0], &script);
        assert_eq!(files(&grid[0], "out"), "d/a gridlb-home/b in/data");
        assert_eq!(shell(&grid[0], "find out -perm /077").stdout, "");
    });
}

/// 2 MiB of data in a file of 64, in more runs than a tar header holds, and 2 MiB under three names.
const SPARSE_AND_LINKED: &str = "mkdir d; head -c 2M /dev/urandom >d/a; ln d/a d/b; ln d/a d/c
    for at in $(seq 32); do dd if=d/a of=d/sparse bs=64K count=1 seek=$((at * 30)) status=none; done
    truncate -s 64M d/sparse; truncate -s 9M d/hollow; cksum d/* >sums";

#[test]
fn sparse_and_hard_linked_results_keep_their_size_at_home_and_in_the_apis_archive() {
    let grid = Grid::of(&[0, 1]);
    let site = &grid[0];
    run(site, "--results out", SPARSE_AND_LINKED);
    let archive = site.web("reader", "read").send("GET", "jobs/1/results", "").body().unwrap();
    assert!(archive.len() < 5 << 20, "{}", archive.len());
    fs::write(site.cwd.join("all.tar"), archive).unwrap();
    let mut dirs = vec!["out", "gnu"];
    shell(site, "mkdir gnu; tar -xf all.tar -C gnu");
    if Path::new("/usr/bin/python3").exists() {
        shell(site, "/usr/bin/python3 -m tarfile -e all.tar python");
        dirs.push("python");
    }
    for dir in dirs {
        shell(site, &format!("cd {dir}; cksum d/* | cmp - sums; [ d/a -ef d/c ]"));
        assert!(disk_mib(site, dir) <= 6, "{dir}");
    }
    assert_eq!(tree(site, "gnu", "%P %T@"), tree(site, "out", "%P %T@"));
}

#[test]
fn sparse_and_hard_linked_inputs_keep_their_size_and_stay_behind() {
    let grid = Grid::of(&[0, 1]);
    shell(&grid[0], SPARSE_AND_LINKED);
    let script = "cksum d/* | cmp - sums; [ d/a -ef d/c ]; [ $(du -sm d | cut -f1) -le 6 ]";
    run(&grid[0], "--input d --input sums --results out", script);
    assert!(!grid[0].cwd.join("out").exists());
    for site in &grid.sites {
        assert!(disk_mib(site, "../state/inputs") <= 6, "{}", site.name);
    }
}

#[test]
fn links_to_a_tasks_own_files_still_lead_there_and_one_into_tmpdir_is_a_loss() {
    everywhere(|grid, _| {
        let site = &grid[0];
        let script =
            "mkdir d ../up; echo 1 >a; echo 2 >../up/b; echo 3 >~/c; ln -s $PWD/a d/a; ln -s ../../up/b d/b
                      ln -s ~/c d/c; ln -s $PWD/d/a ~/back; ln -s /etc/passwd system; mkfifo pipe ~/pipe";
        run(site, "--results out", script);
        assert_eq!(shell(site, "cd out; cat d/a d/b d/c gridlb-home/back").stdout, "1\n2\n3\n1\n");
        assert_eq!(fs::read_link(site.cwd.join("out/system")).unwrap(), Path::new("/etc/passwd"));

        let job = "sh -c 'echo 1 >$TMPDIR/model; ln -s $TMPDIR/model best'";
        try_shell(site, &format!("gridlb run --results lossy -- {job}")).failed_with("TMPDIR");
    });
}

#[test]
fn a_file_that_cannot_be_kept_is_a_loss_and_the_others_come() {
    if !is_root() {
        return;
    }
    let mut grid = Grid::empty();
    grid.add_as(owners()[1], &["--cores", "1"]);
    let (site, secret) = (&grid[0], grid.shared().join("secret"));
    fs::write(&secret, "another's").unwrap();
    chown(&secret, Some(1), Some(1)).unwrap();
    fs::set_permissions(&secret, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    let job = format!("sh -c 'touch mine; mv {} .'", secret.display());
    try_shell(site, &format!("gridlb run --results out -- {job}")).failed_with("\"secret\"");
    assert_eq!(files(site, "out"), "mine");
}
