//! Limits on time and memory, GPUs, labels, and what a site says that it has.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use api::{State, Task};

use crate::harness::{Grid, Site, has_processes, install, is_root, lines, until, until_some};
use crate::jobs::at_home_and_abroad;

const MIB: u64 = 1 << 20;
const SHOW_GPUS: &str = r#"echo "[${CUDA_VISIBLE_DEVICES-unset}]""#;

fn ended(site: &Site, id: &str) -> Task {
    site.run(&["wait", id]);
    site.show(id).tasks.remove(0)
}

#[track_caller]
fn assert_failed(task: &Task, words: &str) {
    assert!(
        task.state == State::Failed && task.reason.as_ref().is_some_and(|why| why.contains(words)),
        "{task:#?}"
    );
}

fn host_of(site: &Site, options: &[&str]) -> String {
    site.ok(&[&["run"], options, &["--", "printenv", "GRIDLB_SITE"]].concat()).trim().into()
}

fn first_line(site: &Site, id: &str) -> String {
    until_some("the job prints", || {
        site.run(&["logs", id]).stdout.split_once('\n').map(|(line, _)| line.into())
    })
}

/// A shell command that fills this much memory, and then runs more Perl.
fn hog(mib: u64, then: &str) -> String {
    format!("perl -e 'vec($x, {}, 8) = 1; {then}'", mib * MIB)
}

fn put_on_path(site: &mut Site, name: &str, script: &str) {
    install(&site.home().join(name), &format!("#!/bin/sh\n{script}\n"));
    site.agent_env.push(("PATH".into(), format!("{}:/usr/bin:/bin", site.home().display())));
}

/// Gives a site GPUs with the UUIDs `GPU-0` and so on. Returns the file that lists their processes.
fn fit_gpus(site: &mut Site, count: u32) -> PathBuf {
    let processes = site.home().join("gpu-processes");
    fs::write(&processes, "").unwrap();
    let script = format!(
        r#"case "$*" in
            "--query-gpu=index,uuid --format=csv,noheader") seq 0 {} | sed 's/.*/&, GPU-&/' ;;
            "--query-compute-apps=gpu_uuid,pid,used_memory,process_name --format=csv,noheader") cat {} ;;
            *) exit 2 ;;
        esac"#,
        count - 1,
        processes.display()
    );
    put_on_path(site, "nvidia-smi", &script);
    processes
}

fn owners_process(gpu: u32) -> String {
    format!("GPU-{gpu}, {}\n", std::process::id())
}

#[test]
fn a_job_gets_term_at_its_time_limit_even_while_the_agent_is_dead() {
    at_home_and_abroad(|grid, host| {
        let ledger = grid.ledger("signals");
        let script = format!(
            "trap 'echo term >> {}; exit 0' TERM; echo $GRIDLB_RUN_TAG; sleep 600 & wait",
            ledger.display()
        );
        let id = grid[0].submit(&["--time", "3s"], &script);
        let tag = first_line(&grid[0], &id);
        grid[host].kill();
        until("the job is stopped", || !has_processes(&tag));
        grid[host].start();
        assert_failed(&ended(&grid[0], &id), "time limit");
        assert_eq!(lines(&ledger), ["term"]);
    });
}

#[test]
fn a_job_that_ignores_term_at_its_time_limit_is_killed() {
    let grid = Grid::of(&[1]);
    let id = grid[0].submit(&["--time", "1s"], "trap '' TERM; sleep 600");
    assert_failed(&ended(&grid[0], &id), "time limit");
}

#[test]
fn a_job_that_passes_its_memory_limit_fails_and_says_so() {
    at_home_and_abroad(|grid, _| {
        let worker = hog(40, "sleep 600");
        let together = format!("{worker} & (setsid {worker} &); {worker}");
        for script in [hog(100, "sleep 600"), together, hog(70, "")] {
            let task = ended(&grid[0], &grid[0].submit(&["--memory", "64M"], &script));
            assert_failed(&task, "memory limit of 64");
            assert!(task.peak_memory_bytes > Some(64 * MIB), "{task:#?}");
        }
    });
}

#[test]
fn pages_that_workers_share_and_untouched_ones_do_not_count_against_the_limit() {
    at_home_and_abroad(|grid, _| {
        // Perl leaves a read buffer untouched until data comes.
        let script = hog(60, "sysread(STDIN, $y, 1 << 29); fork; fork; fork; sleep 1; 1 until wait < 0");
        let task = ended(&grid[0], &grid[0].submit(&["--memory", "150M"], &script));
        assert_eq!(task.state, State::Succeeded, "{task:#?}");
    });
}

#[test]
fn peak_memory_is_the_jobs_own_however_small() {
    at_home_and_abroad(|grid, _| {
        for (script, mib) in [("true", 0..3), ("sleep 0.5", 0..3), (&*hog(50, ""), 50..80)] {
            let peak = ended(&grid[0], &grid[0].submit(&[], script)).peak_memory_bytes.unwrap();
            assert!(peak > 0 && mib.contains(&(peak / MIB)), "{script} took {peak}");
        }
    });
}

#[test]
fn memory_and_labels_steer_a_job_and_an_impossible_one_is_refused() {
    let mut grid = Grid::empty();
    grid.add(&["--cores", "2", "--memory", "1 GiB", "--label", "disk=slow"]);
    let mut big = grid.prepare(&["--label", "disk=fast"]);
    big.configure(
        "\u{feff}cores = 2\r\nmemory = \"8gb\"\r\ngpus = 2\r\n[labels]\r\ndisk = \"odd\"\r\ncuda = 12\r\n",
    );
    grid.enter(big);
    grid.settle();
    for (options, host) in [
        (["--memory", "1G"], "a"),
        (["--memory", "8G"], "b"),
        (["--require", "disk=slow"], "a"),
        (["--require", "disk=fast"], "b"),
        (["--require", "cuda=12"], "b"),
        (["--gpus", "2"], "b"),
    ] {
        assert_eq!(host_of(&grid[0], &options), host, "{options:?}");
    }
    for (option, value, words) in
        [("--gpus", "4", "2 GPUs"), ("--memory", "9G", "8.0 GiB"), ("--require", "disk=odd", "disk=odd")]
    {
        grid[0].run(&["submit", option, value, "--", "true"]).failed_with(words);
    }
}

#[test]
fn a_site_labels_itself_with_its_cluster_tools_unless_its_owner_does() {
    let mut grid = Grid::of(&[0]);
    for options in [&["--cores", "1", "--label", "srun=no"][..], &["--cores", "1", "--label", "module=no"]] {
        let mut site = grid.prepare(options);
        put_on_path(&mut site, "srun", "");
        site.agent_env.push(("LMOD_CMD".into(), "/opt/lmod".into()));
        grid.enter(site);
    }
    grid.settle();
    assert_eq!(host_of(&grid[0], &["--require", "module=yes"]), "b");
    assert_eq!(host_of(&grid[0], &["--require", "srun=yes"]), "c");
}

#[test]
fn every_bad_value_in_the_config_file_is_named_with_its_line() {
    let grid = Grid::empty();
    let mut site = grid.prepare(&["--config", "site.toml"]);
    site.agent_env.push(("CUDA_VISIBLE_DEVICES".into(), "0".into()));
    for (text, words) in [
        ("memory = 4096", "ambiguous"),
        ("output_limit = \"lots\"", "not a size"),
        ("Memory = \"4G\"", "unknown field"),
        ("gpus = -1", "whole number"),
        ("cores = 2000000", "at most"),
        ("gpus = 2", "CUDA_VISIBLE_DEVICES"),
        ("share = [\"missing\"]", "cannot share"),
        ("advertise = [\"lab\"]", "HOST:PORT"),
        ("load.light = 99", "must rise"),
        ("labels.cuda = 12.10", "in quotes"),
        ("labels.\"\" = \"x\"", "label"),
    ] {
        fs::write(site.cwd.join("site.toml"), format!("# A site.\n\n{text}\n")).unwrap();
        let ran = site.start_in_vain();
        ran.failed_with(words);
        ran.failed_with("line 3");
    }
    site.options.extend(["--share".into(), "absent".into()]);
    fs::write(site.cwd.join("site.toml"), "share = [\".\"]").unwrap();
    assert!(!site.start_in_vain().stderr.contains("line"));
}

#[test]
fn each_job_sees_its_own_gpus_among_those_visible_to_the_agent() {
    at_home_and_abroad(|grid, host| {
        grid[host].stop();
        fit_gpus(&mut grid[host], 4);
        grid[host].agent_env.push(("CUDA_VISIBLE_DEVICES".into(), "3,GPU-1".into()));
        grid[host].start();
        let script = format!("{SHOW_GPUS}; {}", grid.gate("gate").script());
        until("the GPUs are known", || grid[0].run(&["run", "--gpus", "2", "--", "true"]).code == Some(0));
        let ids = [(); 2].map(|()| grid[0].submit_running(&["--gpus", "1"], &script));
        let expected = if host == 0 { ["[3]", "[1]"] } else { ["[GPU-3]", "[GPU-1]"] };
        assert_eq!(ids.map(|id| first_line(&grid[0], &id)), expected);
        grid.gate("gate").open();
        assert_eq!(
            grid[0].ok(&["run", "--env", "CUDA_VISIBLE_DEVICES=0", "--", "sh", "-c", SHOW_GPUS]),
            "[]\n"
        );
    });
}

#[test]
fn a_gpu_that_the_owner_is_using_is_not_free_until_the_owner_stops() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "2"]);
    let processes = fit_gpus(&mut site, 2);
    fs::write(&processes, owners_process(0)).unwrap();
    grid.enter(site);
    assert_eq!(grid[0].ok(&["run", "--gpus", "1", "--", "sh", "-c", SHOW_GPUS]), "[1]\n");
    let both = grid[0].submit(&["--gpus", "2"], SHOW_GPUS);
    assert_eq!(grid[0].show(&both).summary.state, State::Pending);
    fs::write(&processes, "").unwrap();
    assert_eq!(first_line(&grid[0], &both), "[0,1]");
}

#[test]
fn a_sites_own_job_on_a_gpu_is_not_taken_for_the_owner() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "2"]);
    let processes = fit_gpus(&mut site, 2);
    grid.enter(site);
    // Listed on both, while it holds only the first.
    let pid = first_line(&grid[0], &grid[0].submit(&["--gpus", "1"], "sleep 600 & echo $!; wait"));
    fs::write(&processes, format!("GPU-0, {pid}\nGPU-1, {pid}\n")).unwrap();
    grid[0].stop();
    grid[0].start();
    assert_eq!(first_line(&grid[0], &grid[0].submit(&["--gpus", "1"], SHOW_GPUS)), "[1]");
}

#[test]
fn a_gpu_job_moves_when_the_gpus_at_home_are_busy_though_its_cores_are_idle() {
    let mut grid = Grid::empty();
    let mut home = grid.prepare(&["--cores", "16"]);
    fs::write(fit_gpus(&mut home, 2), owners_process(1)).unwrap();
    grid.enter(home);
    let holder = grid[0].submit(&["--gpus", "1"], "sleep 600");
    grid[0].until_state(&holder, State::Running);
    grid.add(&["--cores", "1", "--gpus", "1"]);
    grid.settle();
    let id = grid[0].submit(&["--gpus", "1"], "echo $GRIDLB_SITE $CUDA_VISIBLE_DEVICES");
    assert_eq!(first_line(&grid[0], &id), "b 0");
}

#[test]
fn a_site_starts_without_gpus_when_nvidia_smi_fails_or_hangs() {
    for script in ["echo NVIDIA-SMI has failed; exit 9", "exec sleep 600"] {
        let mut grid = Grid::empty();
        let mut site = grid.prepare(&["--cores", "1"]);
        put_on_path(&mut site, "nvidia-smi", script);
        grid.enter(site);
        assert!(grid[0].log().contains("nvidia-smi found no GPUs"));
        grid[0].run(&["submit", "--gpus", "1", "--", "true"]).failed_with("GPU");
    }
}

#[test]
fn a_guest_can_open_its_own_gpu_and_the_control_nodes_and_no_others() {
    if !is_root() || !Command::new("unshare").args(["-m", "true"]).status().is_ok_and(|exit| exit.success()) {
        return eprintln!("skipped: making device nodes takes root and a mount namespace");
    }
    let mut grid = Grid::of(&[0]);
    let mut site = grid.prepare(&["--cores", "1"]);
    fs::write(fit_gpus(&mut site, 2), owners_process(0)).unwrap();
    // In a `/dev` that only this agent sees, each node is another `/dev/null`.
    site.wrap(
        r#"[ "$1" = agent ] || exec $real "$@"
        exec unshare -m sh -ec 'mount -t tmpfs -o mode=755 tmpfs /dev
            for node in null nvidia0 nvidia1 nvidiactl nvidia-uvm; do mknod -m 666 /dev/$node c 1 3; done
            exec "$@"' sh $real "$@""#,
    );
    grid.enter(site);
    grid.settle();
    let keeper = until_some("the keeper runs", || grid[1].keeper());
    let script = format!(
        "for path in /dev/nvidia0 /dev/nvidia1 /dev/nvidiactl /dev/nvidia-uvm /proc/self/comm /proc/{keeper}/comm; \
         do if (: >> $path); then echo $path; fi; done"
    );
    let opened = |gpus| grid[0].ok(&["run", "--gpus", gpus, "--", "sh", "-c", &script]);
    assert_eq!(opened("1"), "/dev/nvidia1\n/dev/nvidiactl\n/dev/nvidia-uvm\n/proc/self/comm\n");
    assert_eq!(opened("0"), "/proc/self/comm\n");
}

#[test]
fn a_guest_that_fails_on_a_hidden_path_is_told_what_the_owner_can_do() {
    let grid = Grid::of(&[0, 1]);
    let hidden = grid[0].cwd.join("data.csv");
    fs::write(&hidden, "").unwrap();
    let read = format!("cat {}", hidden.display());
    let noisy = format!("seq 100000 >&2; {read}; echo giving up >&2; exit 1");
    let task = ended(&grid[0], &grid[0].submit(&[], &noisy));
    assert_failed(&task, "data.csv: ");
    assert_failed(&task, "--share");
    for script in [
        &*format!("{read}; true"),
        "echo 'git@host: Permission denied (publickey).' >&2; exit 1",
        "touch mine; $PWD/mine",
        "cat /usr/no/such/file",
    ] {
        assert_eq!(ended(&grid[0], &grid[0].submit(&[], script)).reason, None, "{script}");
    }
}

/// Submits a script from the shared directory, where it then runs.
fn sbatch(grid: &Grid, text: &str) -> String {
    fs::write(grid.shared().join("job.sh"), format!("#!/bin/sh\n{text}\n")).unwrap();
    let output = grid[0].command(&["submit", "job.sh"]).current_dir(grid.shared()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
fn a_slurm_scripts_output_goes_to_the_files_that_its_patterns_name() {
    at_home_and_abroad(|grid, _| {
        let read = |name: &str| lines(&grid.shared().join(name));
        let array = "#SBATCH -J fit -a 7-8 -o %x-%A_%3a-%j-100%%.out -e %a%q.err\n\
                     echo $SLURM_JOB_ID $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID; echo oops >&2";
        grid[0].ok(&["wait", &sbatch(grid, array)]);
        assert_eq!(read("fit-1_007-1000007-100%.out"), ["1000007 1 7"]);
        assert_eq!(read("8%q.err"), ["oops"]);
        for (mode, expected) in [("truncate", "2 oops"), ("append", "2 oops 3 oops"), ("truncate", "4 oops")]
        {
            let script = format!("#SBATCH -o log --open-mode={mode}\necho $SLURM_JOBID; echo oops >&2");
            grid[0].ok(&["wait", &sbatch(grid, &script)]);
            assert_eq!(read("log").join(" "), expected);
        }
    });
}

#[test]
fn a_guests_output_file_is_opened_inside_its_sandbox() {
    let grid = Grid::of(&[0, 1]);
    let private = grid[1].cwd.join("notes");
    fs::write(&private, "mine\n").unwrap();
    std::os::unix::fs::symlink(&private, grid.shared().join("link.out")).unwrap();
    assert_failed(&ended(&grid[0], &sbatch(&grid, "#SBATCH -o link.out\necho theirs")), "link.out");
    assert_eq!(lines(&private), ["mine"]);
}
