//! What a job asks for reaches Slurm, and how it ends comes back.

use std::fs;
use std::io::{Read, Write};
use std::process::Stdio;

use api::State;

use crate::ClusterGrid;
use crate::cluster::TestCluster;
use crate::harness::{Grid, Site, until};

#[track_caller]
fn reason(site: &Site, id: &str, state: State) -> String {
    site.until_state(id, state).tasks[0].reason.clone().unwrap_or_default()
}

#[test]
fn resources_go_to_slurm_and_logs_files_and_exit_codes_come_back() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&["--account", "physics"], &[0]);
    let (home, gate) = (&grid[1], grid.gate("go"));
    fs::write(home.cwd.join("data"), "payload").unwrap();
    let options = [
        "--cores",
        "2",
        "--memory",
        "100M",
        "--gpus",
        "1",
        "--time",
        "10m",
        "--input",
        "data",
        "--results",
        "out",
    ];
    let script =
        format!("echo gpu $CUDA_VISIBLE_DEVICES; {}; cp data copy; echo oops >&2; exit 7", gate.script());
    let id = home.submit(&options, &script);
    until("its log shows while it runs", || home.run(&["logs", &id]).stdout == "gpu 0\n");
    assert_eq!(
        cluster.jobs("running", "%C %m %b %l %a %N").concat().replace('/', ":"),
        "2 132M gres:gpu:1 12:00 physics n3"
    );

    gate.open();
    let task = &home.until_state(&id, State::Failed).tasks[0];
    assert_eq!((task.exit_code, task.site.as_ref().unwrap().as_str()), (Some(7), "a"));
    assert_eq!(home.ok(&["logs", "--stderr", &id]), "oops\n");
    assert_eq!(fs::read_to_string(home.cwd.join("out/copy")).unwrap(), "payload");
    until("nothing of it is left", || fs::read_dir(grid[0].dir.join("slurm/runs")).unwrap().count() == 1);

    home.run(&["submit", "--cores", "3", "--", "true"]).failed_with("the most that it could get is 2 cores");
    home.run(&["submit", "--time", "3d", "--", "true"])
        .failed_with("a allows a --time of at most 1440 minutes");
}

#[test]
fn a_script_for_slurm_can_call_srun_within_its_job() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[]);
    let site = &grid[0];
    let script = "#!/bin/sh\n#SBATCH -p main -n 2 -o steps\nsrun sh -c 'echo $SLURM_JOB_ID'\n";
    fs::write(site.cwd.join("job.sbatch"), script).unwrap();
    site.until_state(site.ok(&["submit", "job.sbatch"]).trim(), State::Succeeded);
    let job = cluster.jobs("all", "%i").concat();
    assert_eq!(fs::read_to_string(site.cwd.join("steps")).unwrap(), format!("{job}\n{job}\n"));
}

#[test]
fn a_guest_is_confined_on_the_node_and_cannot_submit_as_the_owner() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[0]);
    let (state, conf) = (grid[0].dir.display(), grid.shared().join("slurm.conf"));
    // All that sbatch needs but the way to munge.
    cluster.ok(&format!("cp slurm.conf {}", conf.display()));
    let attempts = [
        format!("cat {state}/key"),
        format!("ls {state}/slurm/runs"),
        format!("touch {}/mine", grid[0].cwd.display()),
        // In a full sandbox the parent is the sandbox's own init, which takes signals and ignores them.
        "[ $PPID != 1 ] && kill -0 $PPID".into(),
        "cat /proc/$PPID/environ".into(),
        format!("SLURM_CONF={} sbatch -J escaped -o /dev/null --wrap true", conf.display()),
    ];
    let script = attempts
        .map(|attempt| format!("if {attempt} > /dev/null 2>&1; then echo open; else echo shut; fi;"))
        .concat();
    let output_from = |site: &Site| {
        let id = site.submit(&[], &script);
        site.until_state(&id, State::Succeeded);
        site.ok(&["logs", &id])
    };
    assert_eq!(output_from(&grid[1]), "shut\n".repeat(6));
    assert_eq!(cluster.ok("squeue -h -t all -n escaped"), "");
    assert_eq!(output_from(&grid[0]), "open\n".repeat(6));
}

#[test]
fn a_cancel_ends_the_batch_job_and_so_does_scancel_the_task() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[]);
    let (site, script) = (&grid[0], "echo began; setsid sleep 600 & sleep 600");
    for by_gridlb in [true, false] {
        let id = site.submit(&[], script);
        until("it has begun", || site.run(&["logs", &id]).stdout == "began\n");
        if by_gridlb {
            site.ok(&["cancel", &id]);
        } else {
            cluster.ok("scancel -u slurm");
        }
        site.until_state(&id, State::Cancelled);
        assert_eq!(site.ok(&["logs", &id]), "began\n");
        until("its cores are free", || cluster.jobs("pending,running,completing", "%i").is_empty());
    }

    cluster.fill_with_other_jobs(60);
    let id = site.submit(&[], script);
    until("it says why it waits", || site.ok(&["explain", &id]).contains("Slurm has it as job"));
    site.ok(&["cancel", &id]);
    assert_eq!(site.until_state(&id, State::Cancelled).tasks[0].attempts, 0);
    until("it has left the queue", || cluster.jobs("pending", "%i").is_empty());
}

#[test]
fn time_and_memory_limits_are_named_whether_the_job_or_slurm_set_them() {
    let settings = [
        "JobAcctGatherType=jobacct_gather/linux",
        "JobAcctGatherParams=OverMemoryKill",
        "JobAcctGatherFrequency=task=1",
        "DefMemPerCPU=100",
    ];
    let ClusterGrid { cluster, grid } = &ClusterGrid::with(&settings, &[], &[]);
    let site = &grid[0];
    let slurms = site.submit(&[], "sleep 600");
    site.until_state(&slurms, State::Running);
    // Slurm looks for overruns twice a minute.
    let shorten_limit = format!("scontrol update job {} EndTime=now+2", cluster.jobs("running", "%i")[0]);
    until("its end is set before that has passed", || cluster.run(&shorten_limit).code == Some(0));

    let hog = "dd if=/dev/zero bs=300M count=1 iflag=fullblock | sleep 600";
    let (own, default) = (site.submit(&["--time", "1s"], "sleep 600"), site.submit(&[], hog));
    assert!(reason(site, &own, State::Failed).contains("time limit of 1"));
    assert!(reason(site, &default, State::Failed).contains("memory that Slurm gave it"));
    assert!(
        reason(site, &site.submit(&["--memory", "50M"], hog), State::Failed).contains("memory limit of 50")
    );
    assert!(reason(site, &slurms, State::Failed).contains("time that Slurm gave it"));
}

#[test]
fn an_agent_that_could_not_submit_says_why_and_does_not_start() {
    let grid = Grid::empty();
    let cluster = TestCluster::start(&grid, &[]);
    let mut site = cluster.prepare(&grid, &["--partition", "gpu"]);
    site.start_in_vain().failed_with(r#"no partition named "gpu", only main, short"#);

    site.options = vec!["--slurm".into(), "--partition".into(), "short".into()];
    site.start();
    let offered = site.status().sites.remove(0);
    assert_eq!((offered.cores, offered.labels["partition"].as_str()), (2, "short"));
    site.stop();
    site.options = vec!["--reset".into()];
    site.start_in_vain().failed_with("submits to Slurm: add --slurm");
}

#[test]
fn a_batch_job_reads_what_is_piped_to_run_as_it_comes() {
    let ClusterGrid { cluster: _cluster, grid } = &ClusterGrid::new(&[], &[0]);
    let mut run = grid[1].command(&["run", "--", "sh", "-c", "read first; echo $first; wc -c"]);
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut answer) = (run.stdin.take().unwrap(), [0; 4]);
    input.write_all(b"one\n").unwrap();
    run.stdout.as_mut().unwrap().read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"one\n");
    input.write_all(&vec![0; 50_000_000]).unwrap();
    drop(input);
    let ended = run.wait_with_output().unwrap();
    assert_eq!((ended.status.code(), &ended.stdout[..]), (Some(0), &b"50000000\n"[..]));
}
