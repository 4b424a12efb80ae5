//! GPUs that a desktop or another user holds, and GPUs that break. A script stands in for `nvidia-smi`.

use std::fs;

use api::State;

use crate::harness::{Grid, Site, install, until};

const LOST: &str = "Unable to determine the device handle for GPU1: 0000:0A:00.0: Unknown Error";

/// Gives a site three GPUs. The file `processes` in its home lists their users, and `lost` makes GPU 1 fall off the
/// bus. The script `on_lost` then runs for any question that includes that GPU.
fn site_with_gpus(grid: &Grid, on_lost: &str) -> Site {
    let mut site = grid.prepare(&["--cores", "4"]);
    let home = site.home().to_owned();
    let script = format!(
        r#"#!/bin/sh
        cd {}
        gpus=${{4:-0 1 2}} code=0
        [ "${{4:-0}}" -lt 3 ] || {{ echo No devices were found; exit 6; }}
        if [ -e lost ] && [ "${{4:-1}}" = 1 ]; then echo '{LOST}'; {on_lost}; fi
        for gpu in $gpus; do
            [ -e lost ] && [ $gpu = 1 ] && continue
            case $1 in
                --query-gpu=index,uuid) echo $gpu, GPU-$gpu ;;
                --query-compute-apps=gpu_uuid,pid,used_memory,process_name) grep ^GPU-$gpu processes ;;
                *) exit 2 ;;
            esac
        done
        exit $code"#,
        home.display()
    );
    install(&home.join("nvidia-smi"), &script);
    fs::write(home.join("processes"), "").unwrap();
    site.agent_env.push(("PATH".into(), format!("{}:/usr/bin:/bin", home.display())));
    site
}

fn gpus_given(site: &Site, count: &str) -> String {
    site.ok(&["run", "--gpus", count, "--", "printenv", "CUDA_VISIBLE_DEVICES"]).trim().into()
}

#[test]
fn an_idle_desktop_leaves_its_gpu_free_and_a_real_user_is_named() {
    let mut grid = Grid::empty();
    let site = site_with_gpus(&grid, ":");
    let pid = std::process::id();
    let processes = format!(
        "GPU-0, {pid}, 500 MiB, /usr/libexec/gnome-remote-desktop-daemon\n\
         GPU-1, {pid}, 300 MiB, /opt/env/bin/python3\n\
         GPU-2, {pid}, 4096 MiB, /opt/google/chrome/chrome --type=gpu-process\n"
    );
    fs::write(site.home().join("processes"), processes).unwrap();
    grid.enter(site);
    assert_eq!(gpus_given(&grid[0], "1"), "0");

    until("the users are known", || grid[0].status().unavailable_gpus.len() == 2);
    let waiting = grid[0].submit(&["--gpus", "2"], "true");
    let user = grid[0].show(&waiting).summary.user;
    for said in [grid[0].ok(&["status"]), grid[0].ok(&["explain", &waiting])] {
        assert!(
            said.contains(&format!("GPU 1 is in use by python3 (pid {pid}, user {user}, 300.0 MiB)")),
            "{said}"
        );
        assert!(said.contains("GPU 2 is in use by chrome") && !said.contains("gnome"), "{said}");
    }
}

#[test]
fn the_healthy_gpus_are_offered_whichever_way_the_driver_reports_a_lost_one() {
    for on_lost in ["exit 15", "code=15", "code=0"] {
        let mut grid = Grid::empty();
        let site = site_with_gpus(&grid, on_lost);
        fs::write(site.home().join("lost"), "").unwrap();
        grid.enter(site);
        assert_eq!(gpus_given(&grid[0], "2"), "GPU-0,GPU-2", "{on_lost}");
        let status = grid[0].status();
        assert!(status.sites[0].gpus == 2 && status.notices.concat().contains(LOST), "{status:#?}");
    }
}

#[test]
fn a_gpu_that_falls_off_later_gets_no_tasks_until_it_is_back() {
    let mut grid = Grid::empty();
    let site = site_with_gpus(&grid, "exit 15");
    let lost = site.home().join("lost");
    grid.enter(site);
    assert_eq!(gpus_given(&grid[0], "2"), "0,1");
    fs::write(&lost, "").unwrap();
    until("the site notices", || grid[0].status().notices.concat().contains("no task gets GPU 1 until"));
    assert_eq!(gpus_given(&grid[0], "2"), "GPU-0,GPU-2");

    let all = grid[0].submit(&["--gpus", "3"], "true");
    until("it says why", || grid[0].ok(&["explain", &all]).contains(LOST));
    assert_eq!(grid[0].show(&all).summary.state, State::Pending);
    fs::remove_file(lost).unwrap();
    grid[0].ok(&["wait", &all]);
}

#[test]
fn one_slow_answer_at_the_start_costs_no_gpu() {
    let mut grid = Grid::empty();
    let site = site_with_gpus(&grid, "rm lost; exec sleep 600");
    fs::write(site.home().join("lost"), "").unwrap();
    grid.enter(site);
    assert_eq!(gpus_given(&grid[0], "3"), "0,1,2");
}
