//! Lost replies, restarts, outages and failed nodes neither lose a job nor run it twice.

use api::State;

use crate::ClusterGrid;
use crate::harness::{lines, until};

/// A script for [`crate::cluster::TestCluster::wrap`] that lets predictions through.
fn on_submit(script: &str) -> String {
    format!("case \"$*\" in *--test-only*) exec $real \"$@\";; esac\n{script}")
}

#[test]
fn a_submit_whose_reply_is_lost_is_not_repeated() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[]);
    let (site, ledger) = (&grid[0], grid.ledger("ran"));
    cluster.fill_with_other_jobs(60);
    let timeout = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation";
    cluster.wrap("sbatch", &on_submit(&format!("$real \"$@\" > /dev/null; echo '{timeout}' >&2; exit 1")));
    let id = site.submit(&[], &format!("echo ran >> {}", ledger.display()));
    until("the job is found in the queue", || site.ok(&["explain", &id]).contains("Slurm has it as job"));
    cluster.cancel_other_jobs();
    site.until_state(&id, State::Succeeded);
    assert_eq!((cluster.calls("--parsable").len(), lines(&ledger).len()), (1, 1));
}

#[test]
fn a_run_that_slurm_has_twice_starts_once() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[]);
    let (site, ledger, gate) = (&grid[0], grid.ledger("ran"), grid.gate("go"));
    cluster.wrap("sbatch", &on_submit("$real \"$@\" > /dev/null; exec $real \"$@\""));
    let id = site.submit(&[], &format!("echo ran >> {}; {}", ledger.display(), gate.script()));
    until("one of the two has given up", || cluster.jobs("completed", "%i").len() == 1);
    gate.open();
    site.until_state(&id, State::Succeeded);
    assert_eq!(lines(&ledger).len(), 1);
}

#[test]
fn a_restarted_agent_adopts_jobs_that_run_wait_or_were_being_submitted() {
    let ClusterGrid { cluster, grid } = &mut ClusterGrid::new(&[], &[]);
    let (ledger, gate) = (grid.ledger("ran"), grid.gate("go"));
    let script = format!("echo $GRIDLB_JOB_ID >> {}; {}; echo done", ledger.display(), gate.script());
    let mut ids = vec![grid[0].submit(&["--cores", "2", "--gpus", "2"], &script)];
    grid[0].until_state(&ids[0], State::Running);
    cluster.ok("scontrol update PartitionName=main State=DOWN");
    ids.push(grid[0].submit(&[], &script));
    until("the second waits", || cluster.jobs("pending", "%i").len() == 1);
    // The agent dies between Slurm's taking the third and its hearing so.
    let reply = grid.gate("reply");
    cluster.wrap("sbatch", &on_submit(&format!("$real \"$@\"; {}", reply.script())));
    ids.push(grid[0].submit(&[], &script));
    until("the third waits", || cluster.jobs("pending", "%i").len() == 2);
    grid[0].kill();
    reply.open();

    grid[0].start();
    until("it has found the third", || grid[0].ok(&["explain", &ids[2]]).contains("Slurm has it as job"));
    grid[0].kill();
    cluster.ok("scontrol update PartitionName=main State=UP");
    gate.open();
    until("all end without an agent", || cluster.jobs("completed", "%i").len() == 3);
    grid[0].start();
    for id in &ids {
        grid[0].until_state(id, State::Succeeded);
        assert_eq!(grid[0].ok(&["logs", id]), "done\n");
    }
    assert_eq!((cluster.calls("--parsable").len(), lines(&ledger).len()), (3, 3));
}

#[test]
fn an_outage_of_the_controller_is_ridden_out_even_by_a_new_agent() {
    let ClusterGrid { cluster, grid } = &mut ClusterGrid::new(&[], &[]);
    let (ledger, gate) = (grid.ledger("ran"), grid.gate("go"));
    let script = format!("echo $GRIDLB_JOB_ID >> {}; {}", ledger.display(), gate.script());
    let before = grid[0].submit(&[], &script);
    grid[0].until_state(&before, State::Running);
    cluster.begin_outage();
    until("the owner is told", || grid[0].status().notices.concat().contains("Slurm does not answer"));
    grid[0].kill();
    grid[0].start();

    let (site, during) = (&grid[0], grid[0].submit(&[], &script));
    until("the new job says why it waits", || {
        site.ok(&["explain", &during]).contains("Slurm does not answer")
    });
    gate.open();
    site.until_state(&before, State::Succeeded);
    cluster.end_outage();
    site.until_state(&during, State::Succeeded);
    until("the notice has gone", || site.status().notices.is_empty());
    assert_eq!(lines(&ledger), [before, during]);
}

#[test]
fn a_task_whose_node_fails_is_lost_and_runs_again_only_with_retries() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[]);
    let site = &grid[0];
    let script = "echo attempt $GRIDLB_ATTEMPT; [ $GRIDLB_ATTEMPT = 2 ] || sleep 600";
    let ids = [site.submit(&[], script), site.submit(&["--retries", "1"], script)];
    for id in &ids {
        until("it has begun", || site.run(&["logs", id]).stdout == "attempt 1\n");
    }
    cluster.ok(&format!(
        "scontrol update NodeName={} State=DOWN Reason=test",
        cluster.jobs("running", "%N").join(",")
    ));
    let lost = site.until_state(&ids[0], State::Lost);
    assert!(lost.tasks[0].reason.as_ref().unwrap().contains("its node of the cluster failed"), "{lost:#?}");
    assert_eq!(site.ok(&["logs", &ids[0]]), "attempt 1\n");
    assert_eq!(site.until_state(&ids[1], State::Succeeded).tasks[0].attempts, 2);
}

#[test]
fn a_task_whose_batch_job_is_killed_outright_is_lost_with_its_output_kept() {
    let ClusterGrid { grid, .. } = &ClusterGrid::new(&[], &[]);
    let site = &grid[0];
    let (gate, script) = (grid.gate("go"), "echo partial > file; echo said");
    let id = site.submit(&["--results", "out"], &format!("{script}; {}; kill -9 $PPID", gate.script()));
    until("it has spoken", || site.run(&["logs", &id]).stdout == "said\n");
    gate.open();
    site.until_state(&id, State::Lost);
    assert_eq!(
        (site.ok(&["logs", &id]), lines(&site.cwd.join("out/file")).concat()),
        ("said\n".into(), "partial".into())
    );
}

#[test]
fn a_drained_partition_is_waited_out() {
    let ClusterGrid { cluster, grid } = &ClusterGrid::new(&[], &[]);
    cluster.ok("scontrol update PartitionName=main State=DRAIN");
    let id = grid[0].submit(&[], "true");
    until("it says why it waits", || grid[0].ok(&["explain", &id]).contains("takes no jobs for now"));
    cluster.ok("scontrol update PartitionName=main State=UP");
    grid[0].until_state(&id, State::Succeeded);
}
