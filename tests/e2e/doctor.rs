//! `gridlb doctor` against real faults. Those that need a firewall or a second host are in `tests/network`.

use std::fs;
use std::net::UdpSocket;

use api::Check::{Address, Agent, Disk, Invitation, Port, Sandbox, Sites, Version};
use api::Severity::{Ok, Problem, Warning};
use common::SandboxKind;

use crate::harness::{Grid, Site, UNPRIVILEGED, install_binary, is_root, until};
use crate::storage::{on_a_small_disk, unshare};

/// With no cores, whether this machine has a sandbox does not matter.
const IDLE: [&str; 2] = ["--cores", "0"];

fn address(site: &Site) -> String {
    site.log().split("listens on UDP ").nth(1).and_then(|rest| rest.split(',').next()).unwrap().into()
}

#[test]
fn a_sound_grid_passes_and_a_site_that_stops_answering_is_named_with_its_address() {
    let mut grid = Grid::of(&[0, 0, 0]);
    for site in &grid.sites {
        site.doctor(&[])
            .has_problems(&[])
            .has(Ok, Port, &["dialled this site"])
            .has(Ok, Sites, &["all 2 other sites answer"])
            .has(Ok, Version, &[env!("CARGO_PKG_VERSION")]);
    }
    assert!(grid[0].ok(&["doctor"]).contains("ok       the agent of a is running\n"));

    grid[2].freeze();
    let found = grid[0].doctor(&[]);
    let silence = format!("c cannot be reached: no answer from {}", address(&grid[2]));
    let finding = found.has_problems(&[Sites]).find(Problem, Sites, &[&silence, "site remove c"]);
    assert_eq!(finding.expect(&silence).sites, ["c".parse().unwrap()]);
    grid[2].doctor(&[]).has_problems(&[Agent]).has(Problem, Agent, &["no answer from the agent"]);
}

#[test]
fn with_no_agent_the_machine_is_still_checked_and_nothing_is_made() {
    let grid = Grid::empty();
    let site = grid.prepare(&[]);
    let found = site.doctor(&[]);
    found.has_problems(&[Agent]).has(Problem, Agent, &["no agent is running", "`gridlb start`"]);
    for check in [Disk, Sandbox] {
        assert!(found.0.findings.iter().any(|finding| finding.check == check), "{found:#?}");
    }
    assert!(site.run(&["doctor"]).stdout.contains("\n         fix: `gridlb start --join TOKEN` joins"));
    assert!(!site.dir.exists());
}

#[test]
fn an_address_with_the_wrong_port_or_of_another_site_is_told_from_a_blocked_port() {
    let mut grid = Grid::of(&[0]);
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    for (advertised, flaw) in [
        (silent.local_addr().unwrap().to_string(), "has the wrong port"),
        (address(&grid[0]), "leads to a different site"),
    ] {
        let at = grid.add(&["--cores", "0", "--advertise", &advertised]);
        until("it has been dialled back in vain", || {
            grid[at].status().notices.concat().contains("cannot dial")
        });
        let fix = format!("--advertise {}", address(&grid[at]));
        grid[at].doctor(&[]).has(Problem, Address, &[&format!("{advertised} {flaw}"), &fix]);
    }
}

#[test]
fn a_full_disk_is_found_under_the_state_or_under_the_jobs() {
    let Some((grid, filler)) = on_a_small_disk() else { return };
    grid[0].doctor(&[]).has_problems(&[]).has(Warning, Disk, &["state", "nearly full"]);
    fs::write(filler, vec![0; 6 << 20]).unwrap();
    grid[0].doctor(&[]).has_problems(&[Disk]).has(Problem, Disk, &["state", "is full", "gridlb prune"]);

    let mut grid = Grid::empty();
    let mut site = grid.prepare(&IDLE);
    let (scratch, unshare) = (site.dir.join("keeper/scratch"), unshare());
    fs::create_dir_all(&scratch).unwrap();
    site.wrap(&format!(
        r#"[ $1 = agent ] || exec $real "$@"
           exec {unshare} sh -c 'mount -t tmpfs -o size=1m,mode=700 none {} && exec "$@"' sh $real "$@""#,
        scratch.display()
    ));
    grid.enter(site);
    grid[0].doctor(&[]).has_problems(&[Disk]).has(Problem, Disk, &["jobs' directories", "is full"]);
}

#[test]
fn a_missing_sandbox_is_a_problem_once_an_untrusted_site_has_joined() {
    let mut grid = Grid::empty();
    let mut site = grid.prepare(&["--cores", "1"]);
    site.agent_env.push(("GRIDLB_LANDLOCK_ABI".into(), "0".into()));
    site.agent_env.push(("GRIDLB_NO_NAMESPACES".into(), "1".into()));
    grid.enter(site);
    grid[0].doctor(&[]).has_problems(&[]).has(Warning, Sandbox, &["no Landlock"]);

    grid.add(&IDLE);
    grid.settle();
    grid[0].doctor(&[]).has_problems(&[Sandbox]).has(Problem, Sandbox, &["jobs from b", "--trust b"]);
    let seen_from_b = |grid: &Grid| grid[1].status().sites.remove(0);
    until("b knows that a would refuse", || seen_from_b(&grid).refuses_jobs);
    let status = grid[1].run(&["status"]);
    assert!(status.stdout.contains("none, refuses you"), "{}", status.stdout);
    assert!(
        status.stderr.contains("a would refuse") && status.stderr.contains("--trust b"),
        "{}",
        status.stderr
    );
    assert!(grid[0].status().sites.iter().all(|site| !site.refuses_jobs));

    grid[0].stop();
    grid[0].options.extend(["--trust", "b", "--trust", "typo"].map(String::from));
    grid[0].start();
    grid.settle();
    grid[0].doctor(&[]).has_problems(&[]).has(Warning, Agent, &["--trust names typo"]);
    until("b knows that it is trusted", || !seen_from_b(&grid).refuses_jobs);
    assert_eq!(seen_from_b(&grid).sandbox, SandboxKind::None);
    assert_ne!(grid[1].ok(&["run", "--site", "a", "--", "id", "-u"]), "0\n");
}

#[test]
fn a_plain_sandbox_is_a_warning_with_the_command_that_improves_it() {
    let mut grid = Grid::of(&[0]);
    let mut site = grid.prepare(&["--cores", "1"]);
    site.agent_env.push(("GRIDLB_NO_NAMESPACES".into(), "1".into()));
    grid.enter(site);
    grid.settle();
    let seen = grid[0].status().sites.remove(1);
    if seen.sandbox == SandboxKind::None {
        return eprintln!("skipped: this kernel has no Landlock");
    }
    assert_eq!((seen.sandbox, seen.refuses_jobs), (SandboxKind::Plain, false));
    grid[1].doctor(&[]).has_problems(&[]).has(Warning, Sandbox, &["plain sandbox", "imitate"]);
    assert!(
        grid[1].ok(&["doctor"]).lines().any(|line| line.trim().starts_with("unset GRIDLB_NO_NAMESPACES"))
    );
    assert!(grid[1].run(&["status"]).stderr.contains("gridlb doctor"));
}

#[test]
fn a_program_that_was_replaced_under_its_agent_is_noticed_until_the_restart() {
    let mut grid = Grid::empty();
    grid.add_as(None, &IDLE);
    fs::remove_file(&grid[0].binary).unwrap();
    install_binary(&grid[0].binary);
    grid[0].doctor(&[]).has_problems(&[]).has(Warning, Version, &["replaced", "gridlb stop"]);
    grid[0].stop();
    grid[0].start();
    assert_eq!(grid[0].doctor(&[]).find(Warning, Version, &[]), None);
}

#[test]
fn only_the_owner_can_have_the_agent_dial() {
    if !is_root() {
        return eprintln!("skipped: only a root agent serves other users");
    }
    let mut grid = Grid::empty();
    grid.add_as(None, &IDLE);
    grid.add(&IDLE);
    grid[1].freeze();
    let ran = grid[0].run_as(UNPRIVILEGED, &["doctor"]);
    assert!(ran.code == Some(0) && ran.stdout.contains("the network was not checked"), "{ran:#?}");
}

#[test]
fn an_invitation_is_checked_without_being_spent() {
    let mut grid = Grid::of(&[0]);
    let [token, brief] =
        ["1h", "1s"].map(|life| grid[0].ok(&["invite", "--expires", life]).trim().to_owned());
    let mut newcomer = grid.prepare(&["--join", &token]);
    let check = |token: &str| newcomer.doctor(&["--join", token]);
    check(&token[..token.len() - 9]).has(Problem, Invitation, &["copy all of it again"]);
    until("the brief one has expired", || check(&brief).find(Problem, Invitation, &["expired"]).is_some());
    check(&token).has_problems(&[]).has(Ok, Invitation, &[&format!("answers at {}", address(&grid[0]))]);

    grid[0].freeze();
    let silence = format!("no answer from {}", address(&grid[0]));
    check(&token).has_problems(&[Invitation]).has(Problem, Invitation, &[&silence, "its agent runs"]);
    let failed = newcomer.start_in_vain();
    failed.failed_with(&silence);
    failed.failed_with("gridlb doctor --join");

    grid[0].thaw();
    newcomer.start();
    assert_eq!(newcomer.status().sites.len(), 2);
}
