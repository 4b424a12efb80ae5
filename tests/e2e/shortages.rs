//! A site that jobs have filled, or that is short of something that a start needs.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Instant;

use api::State;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::harness::{Grid, Site, UNPRIVILEGED, is_root, until, until_some};

/// A disk that outlives the agent whose state is on it. A process keeps its mount namespace alive.
struct Disk {
    holder: Child,
    filler: PathBuf,
}

impl Disk {
    /// Leaves this much free.
    fn fill_but(&self, mib: u64) {
        let disk = rustix::fs::statvfs(&self.filler).unwrap();
        fs::write(&self.filler, vec![0; (disk.f_bavail * disk.f_frsize - (mib << 20)) as usize]).unwrap();
    }

    fn free(&self) {
        fs::write(&self.filler, "").unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}

/// Site `a` has `cores`. Site `b` has one, and its state and its jobs' directories are on a tmpfs with these options.
fn beside_a_small_disk(cores: &str, options: &str) -> Option<(Disk, Grid)> {
    beside_a_small_disk_with(cores, &["--cores", "1", "--trust", "a"], options)
}

fn beside_a_small_disk_with(cores: &str, site_options: &[&str], options: &str) -> Option<(Disk, Grid)> {
    let mut grid = Grid::empty();
    grid.add(&["--cores", cores]);
    // A root agent would keep jobs' directories elsewhere.
    let uid = is_root().then_some(UNPRIVILEGED);
    let mut site = grid.prepare_as(uid, site_options);
    fs::create_dir(&site.dir).unwrap();
    chown(&site.dir, uid, uid).unwrap();
    let script = format!("mount -t tmpfs -o {options},mode=700 none $0 && touch $0/filler && exec sleep 999");
    let mut holder = Command::new("unshare");
    holder.args(["-cm", "--keep-caps", "sh", "-c", &script]).arg(&site.dir);
    if let Some(uid) = uid {
        holder.uid(uid).gid(uid);
    }
    let holder = holder.spawn().unwrap();
    let (pid, view) = (holder.id(), site.home().join("view"));
    std::os::unix::fs::symlink(format!("/proc/{pid}/root{}", site.dir.display()), &view).unwrap();
    let mut disk = Disk { holder, filler: view.join("filler") };
    let is_mounted = until_some("the disk is mounted", || match disk.holder.try_wait().unwrap() {
        Some(_) => Some(false),
        None => disk.filler.exists().then_some(true),
    });
    if !is_mounted {
        eprintln!("skipped: this system allows no mount namespace");
        return None;
    }
    site.wrap(&format!(
        r#"[ $1 = agent ] || exec $real --dir {} "$@"
           exec nsenter -t {pid} -U -m --preserve-credentials $real "$@""#,
        view.display()
    ));
    grid.enter(site);
    grid.settle();
    Some((disk, grid))
}

fn is_full(site: &Site) -> bool {
    site.status().notices.concat().contains("is full")
}

#[track_caller]
fn until_waits_for(site: &Site, id: &str, words: &str) -> api::Job {
    until_some(&format!("{id} waits, with {words:?}"), || {
        let job = site.show(id);
        assert_eq!(job.summary.state, State::Pending, "{job:#?}");
        job.summary.reason.as_ref().is_some_and(|reason| reason.contains(words)).then_some(job)
    })
}

#[track_caller]
fn until_it_works_again(site: &Site) {
    until("the site has room", || !is_full(site));
    assert_eq!(site.ok(&["run", "--", "echo", "again"]), "again\n");
}

const FILL_BLOCKS: &str = "cat /dev/zero > big";
const FILL_INODES: &str = "i=0; while true > $i; do i=$((i + 1)); done; false";

#[test]
fn a_site_whose_disk_a_job_has_filled_sends_the_files_home_and_carries_on() {
    let Some((_disk, grid)) = beside_a_small_disk("0", "size=32m,nr_inodes=300") else { return };
    for (origin, place) in [(&grid[0], &["--site", "b"][..]), (&grid[1], &[])] {
        for (script, folder, file) in [(FILL_BLOCKS, "blocks", "big"), (FILL_INODES, "inodes", "100")] {
            let id = origin.submit(&[place, &["--results", folder]].concat(), script);
            origin.until_state(&id, State::Failed);
            assert!(origin.cwd.join(folder).join(file).exists());
            let stderr = origin.ok(&["logs", "--stderr", &id]);
            assert!(stderr.contains("No space left on device"), "{stderr:?}: {:#?}", origin.show(&id));
            until_it_works_again(&grid[1]);
        }
    }
}

#[test]
fn a_script_that_exits_with_0_over_a_file_that_the_full_disk_cut_is_no_success() {
    let Some((_disk, grid)) = beside_a_small_disk("0", "size=32m") else { return };
    let script = "head -c 40000000 /dev/zero > big; echo done";
    let id = grid[0].submit(&["--site", "b", "--results", "out"], script);
    grid[0].run(&["wait", &id]).failed_with("its files may be cut short");
    assert!(grid[0].cwd.join("out/big").exists());
}

#[test]
fn on_a_tmpfs_an_input_that_is_changed_through_a_mapping_comes_home_and_is_not_passed_on() {
    const PYTHON: &str = "/usr/bin/python3";
    if !fs::exists(PYTHON).unwrap() {
        return eprintln!("skipped: there is no {PYTHON}");
    }
    let Some((_disk, grid)) = beside_a_small_disk("0", "size=256m") else { return };
    fs::write(grid[0].cwd.join("count"), "1").unwrap();
    let add = "import mmap; f = open('count', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] += 1";
    grid[0].ok(&["run", "--array", "1-2", "--input", "count", "--results", "out", "--", PYTHON, "-c", add]);
    for task in ["1", "2"] {
        assert_eq!(fs::read_to_string(grid[0].cwd.join("out").join(task).join("count")).unwrap(), "2");
    }
}

#[test]
fn a_site_restarts_on_a_disk_that_a_running_guest_has_filled_and_a_cancel_frees_it() {
    for script in [FILL_BLOCKS, FILL_INODES] {
        let Some((_disk, mut grid)) = beside_a_small_disk("0", "size=32m,nr_inodes=300") else { return };
        let (full, gate) = (grid.shared().join("full"), grid.gate("go"));
        let script = format!("{}; ({script}) 2>&-; touch {}; sleep 999", gate.script(), full.display());
        let id = grid[0].submit_running(&["--site", "b", "--results", "out"], &script);
        // A clean stop frees the store's log and the socket, and the guest takes those too.
        grid[1].stop();
        gate.open();
        until("the guest has filled the disk", || full.exists());
        grid[1].start();
        grid[1].run(&["submit", "--", "true"]).failed_with("is full");
        grid[1].ok(&["prune", "--all"]);
        grid[0].ok(&["cancel", &id]);
        grid[0].until_state(&id, State::Cancelled);
        until_it_works_again(&grid[1]);
    }
}

#[test]
fn a_guest_that_only_a_full_site_can_run_waits_at_home_and_says_why() {
    let Some((disk, grid)) = beside_a_small_disk("0", "size=32m") else { return };
    disk.fill_but(2);
    let (began, id) = (Instant::now(), grid[0].submit(&["--site", "b"], "echo $GRIDLB_ATTEMPT"));
    until_waits_for(&grid[0], &id, "b cannot start it now (the disk that holds the site's state is full");
    until("it has come back twice", || grid[0].show(&id).tasks[0].unstarted >= 2);
    disk.free();
    let job = grid[0].until_state(&id, State::Succeeded);
    assert_eq!(grid[0].ok(&["logs", &id]), "1\n");
    assert!(u64::from(job.tasks[0].unstarted) <= began.elapsed().as_secs() + 1, "{job:#?}");
}

#[test]
fn a_sweep_loses_no_task_to_a_full_site() {
    let Some((disk, grid)) = beside_a_small_disk("1", "size=32m") else { return };
    disk.fill_but(2);
    let gate = grid.gate("go");
    let id = grid[0].submit(&["--array", "1-4"], &gate.script());
    until("b has given a task back", || grid[0].show(&id).tasks.iter().any(|task| task.unstarted > 0));
    gate.open();
    let job = grid[0].until_state(&id, State::Succeeded);
    assert!(job.tasks.iter().all(|task| !task.forwarded && task.attempts == 1), "{job:#?}");
}

#[test]
fn inputs_wait_for_room_unless_they_could_never_fit() {
    let Some((disk, grid)) = beside_a_small_disk("0", "size=96m") else { return };
    let submit = |name: &str, mib: usize| {
        fs::write(grid[0].cwd.join(name), vec![1; mib << 20]).unwrap();
        grid[0].submit(&["--site", "b", "--input", name], &format!("wc -c < {name}"))
    };
    let huge = grid[0].until_state(&submit("huge", 40), State::Failed);
    assert!(huge.tasks[0].reason.as_ref().unwrap().contains("whole disk has 96"), "{huge:#?}");

    disk.fill_but(30);
    let id = submit("small", 1);
    until_waits_for(&grid[0], &id, "MiB free");
    disk.free();
    grid[0].ok(&["wait", &id]);
    assert_eq!(grid[0].ok(&["logs", &id]), "1048576\n");
}

#[test]
fn a_task_whose_inputs_cannot_be_copied_waits_for_that_much_room() {
    let Some((disk, grid)) = beside_a_small_disk("0", "size=96m") else { return };
    let (site, gate) = (&grid[1], grid.gate("go"));
    site.submit_running(&[], &gate.script());
    fs::write(site.cwd.join("data"), vec![1; 8 << 20]).unwrap();
    let id = site.submit(&["--input", "data"], "wc -c < data");
    disk.fill_but(6);
    gate.open();
    until_waits_for(site, &id, "no room for its 8 MiB of inputs");
    disk.free();
    site.ok(&["wait", &id]);
    assert_eq!(site.ok(&["logs", &id]), "8388608\n");
}

#[test]
fn a_task_at_home_waits_out_a_shortage_or_moves_to_a_site_with_room() {
    let mut grid = Grid::of(&[1]);
    grid[0].ok(&["run", "--", "true"]);
    let keeper = Pid::from_raw(grid[0].keeper().unwrap());
    let limit =
        |current| prlimit(keeper, Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) });
    let usual = limit(Some(8)).unwrap();
    let id = grid[0].submit(&[], "true");
    until_waits_for(&grid[0], &id, "Too many open files");
    limit(usual.current).unwrap();
    assert_eq!(grid[0].until_state(&id, State::Succeeded).tasks[0].attempts, 1);

    limit(Some(8)).unwrap();
    let id = grid[0].submit(&["--results", "out"], "echo $GRIDLB_SITE");
    until_waits_for(&grid[0], &id, "Too many open files");
    grid.add(&["--cores", "1", "--trust", "a"]);
    grid[0].ok(&["wait", &id]);
    assert_eq!(grid[0].ok(&["logs", &id]), "b\n");
    limit(usual.current).unwrap();
}

#[test]
fn a_site_that_has_no_descriptor_to_check_a_job_with_does_not_refuse_it_for_good() {
    let grid = Grid::of(&[0, 1]);
    grid[1].ok(&["run", "--", "true"]);
    let (agent, usual) = (Pid::from_raw(grid[1].pid()), getrlimit(Resource::Nofile));
    let usual = prlimit(agent, Resource::Nofile, Rlimit { current: Some(3), ..usual }).unwrap();
    // The check reads a token in the job's directory.
    let id = grid[0].submit(&["--workdir", grid.shared().to_str().unwrap()], "true");
    until_waits_for(&grid[0], &id, "b cannot start it now (its agent cannot check the job");
    prlimit(agent, Resource::Nofile, usual).unwrap();
    grid[0].ok(&["wait", &id]);
}

#[test]
fn a_job_waits_for_room_to_store_what_its_parent_made() {
    let Some((disk, grid)) = beside_a_small_disk("0", "size=96m") else { return };
    let (site, gate) = (&grid[1], grid.gate("go"));
    let parent = site.submit(&["--results", "made"], &format!("{}; seq 500000 > data", gate.script()));
    let child = site.submit(&["--after", &parent, "--input", "made"], "wc -l < made/data");
    disk.fill_but(30);
    gate.open();
    until("the site says why", || site.status().notices.concat().contains("waits to store its inputs"));
    until_waits_for(site, &child, "gridlb status");
    disk.free();
    site.ok(&["wait", &child]);
    assert_eq!(site.ok(&["logs", &child]), "500000\n");
    assert!(site.status().notices.iter().all(|notice| !notice.contains("inputs")));
}

#[test]
fn guests_files_and_inputs_stay_within_their_share_of_the_disk() {
    let options = ["--cores", "1", "--guest-disk", "10"];
    let Some((disk, grid)) = beside_a_small_disk_with("0", &options, "size=200m") else { return };
    let id = grid[0].submit(&["--site", "b", "--results", "out"], "echo begun; head -c 30M /dev/zero > big");
    grid[0].run(&["wait", &id]).failed_with("raise --guest-disk");
    assert_eq!(grid[0].ok(&["logs", &id]), "begun\n");
    assert!(!grid[0].cwd.join("out/big").exists());

    let submit = |name: &str, mib: usize| {
        fs::write(grid[0].cwd.join(name), vec![1; mib << 20]).unwrap();
        grid[0].submit(&["--site", "b", "--input", name], &format!("wc -c < {name}"))
    };
    grid[0].run(&["wait", &submit("huge", 21)]).failed_with("guests may never take more than 20 MiB");

    disk.fill_but(80);
    let id = submit("large", 5);
    until_waits_for(&grid[0], &id, "guests' share of the disk has no room for its 5 MiB of inputs");
    disk.free();
    grid[0].ok(&["wait", &id]);
    // Inputs that are no longer in use make way for the next job's.
    grid[0].ok(&["wait", &submit("next", 7)]);
}
