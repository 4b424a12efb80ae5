//! Who may do what, each rule seen from the side that is refused, under a root agent and an unprivileged one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::PathBuf;

use api::{JobPage, SiteState, State};

use crate::harness::{Grid, Site, UNPRIVILEGED, install_binary, is_root, lines, owners, until};

const ALICE: u32 = 54_001;
const BOB: u32 = 54_002;
const NOBODY: u32 = 65_534;

/// Tells `story` once for each kind of account, with a one-core site for each list of options.
fn under_each_owner(sites: &[&[&str]], story: impl Fn(&mut Grid, Option<u32>)) {
    for owner in owners() {
        let mut grid = Grid::empty();
        for options in sites {
            grid.add_as(owner, &[&["--cores", "1"], *options].concat());
        }
        grid.settle();
        story(&mut grid, owner);
    }
}

fn knows(site: &Site, name: &str) -> bool {
    site.status().sites.iter().any(|known| known.name.to_string() == name)
}

/// The site has learned of its removal, still serves its own user, and has no way to use `other`.
fn assert_shut_out(site: &Site, other: &Site) {
    until("the site knows", || site.status().notices.iter().any(|notice| notice.contains("was removed")));
    assert!(!knows(other, &site.name));
    assert_eq!(site.run(&["run", "--site", &other.name, "--", "true"]).code, Some(1));
    other.run(&["submit", "--site", &site.name, "--", "true"]).failed_with("no site named");
    assert_eq!(site.run(&["invite"]).code, Some(1));
    site.ok(&["run", "--", "true"]);
    assert_eq!(other.status().counters.jobs_received, 0);
}

/// A directory that only this user can enter.
fn private_dir(path: PathBuf, uid: Option<u32>) -> PathBuf {
    fs::create_dir(&path).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
    chown(&path, uid, uid).unwrap();
    path
}

#[test]
fn a_removed_site_is_shut_out_and_its_key_cannot_join_again() {
    under_each_owner(&[&[], &[]], |grid, _| {
        grid[0].ok(&["site", "remove", "b"]);
        assert_shut_out(&grid[1], &grid[0]);

        grid[1].stop();
        for file in ["store.db", "store.db-wal", "store.counter"] {
            let _ = fs::remove_file(grid[1].dir.join(file));
        }
        grid[1].options = vec!["--join".into(), grid[0].ok(&["invite"]).trim().into()];
        grid[1].start_in_vain().failed_with("was removed");
    });
}

#[test]
fn a_site_removed_while_it_was_down_hears_it_from_any_member() {
    under_each_owner(&[&[], &[], &[]], |grid, _| {
        // Unlike a kill, a stop leaves it sure to remember where the other member is.
        grid[2].stop();
        grid[0].ok(&["site", "remove", "c"]);
        until("the other member knows", || !knows(&grid[1], "c"));
        grid[0].kill();
        grid[2].start();
        assert_shut_out(&grid[2], &grid[1]);
    });
}

#[test]
fn a_second_admin_invites_and_removes_with_the_founder_gone() {
    under_each_owner(&[&[], &[]], |grid, owner| {
        let join = |grid: &mut Grid, token: String| {
            let mut site = grid.prepare_as(owner, &["--cores", "1", "--join", token.trim()]);
            site.start();
            grid.sites.push(site);
            grid.settle();
        };
        join(grid, grid[0].ok(&["invite", "--admin"]));
        let founders_token = grid[0].ok(&["invite"]);
        grid[0].kill();
        join(grid, grid[2].ok(&["invite"]));
        grid[2].ok(&["site", "remove", "b"]);
        grid[2].ok(&["site", "remove", "a"]);
        until("the newcomer knows", || grid[3].status().sites.len() == 2);
        assert_shut_out(&grid[1], &grid[3]);
        grid[0].start();
        assert_shut_out(&grid[0], &grid[3]);
        grid.prepare(&["--join", founders_token.trim()]).start_in_vain().failed_with("no longer an admin");
    });
}

#[test]
fn a_member_that_is_no_admin_can_drain_only_itself_and_neither_invite_nor_remove() {
    under_each_owner(&[&[], &[]], |grid, _| {
        for args in
            [&["invite"][..], &["site", "remove", "a"], &["site", "drain", "a"], &["site", "resume", "a"]]
        {
            grid[1].run(args).failed_with("not an admin");
        }
        grid[1].ok(&["site", "drain", "b"]);
        let states = || grid[0].status().sites.iter().map(|site| site.state).collect::<Vec<_>>();
        until("the founder sees it", || states() == [SiteState::Up, SiteState::Draining]);
    });
}

#[test]
fn an_unprivileged_agent_refuses_other_users_even_if_its_socket_is_opened_to_them() {
    if !is_root() {
        return;
    }
    let mut grid = Grid::empty();
    grid.add_as(Some(UNPRIVILEGED), &["--cores", "1"]);
    let site = &grid[0];
    site.submit(&[], "true");
    site.run_as(ALICE, &["status"]).failed_with("permission denied");
    for path in [site.dir.clone(), site.dir.join(api::SOCKET)] {
        fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    for line in [
        "status",
        "jobs",
        "invite",
        "site drain a",
        "submit -- true",
        "show 1",
        "wait 1",
        "logs 1",
        "retry 1",
        "cancel 1",
    ] {
        site.run_as(ALICE, &line.split(' ').collect::<Vec<_>>()).failed_with("does not serve your account");
    }
}

#[test]
fn a_root_agent_runs_each_users_jobs_as_that_user_and_keeps_them_apart() {
    if !is_root() {
        return;
    }
    let mut grid = Grid::empty();
    grid.add_as(None, &["--cores", "2"]);
    let site = &grid[0];
    assert_eq!(
        site.run_as(ALICE, &["run", "--", "sh", "-c", "id -u; id -G"]).stdout,
        format!("{ALICE}\n{NOBODY}\n")
    );
    assert_eq!(site.run_as(ALICE, &["submit", "--", "sleep", "600"]).stdout, "a-2\n");
    for command in ["show", "wait", "logs", "cancel", "retry"] {
        site.run_as(BOB, &[command, "2"]).failed_with("another user's job");
    }
    let listed = |uid| {
        serde_json::from_str::<JobPage>(&site.run_as(uid, &["jobs", "--json"]).stdout).unwrap().jobs.len()
    };
    assert_eq!([ALICE, BOB, 0].map(listed), [2, 0, 2]);
    for args in [&["invite"][..], &["site", "drain", "a"], &["site", "remove", "a"]] {
        site.run_as(BOB, args).failed_with("only the account that runs the agent");
    }
    site.run_as(NOBODY, &["status"]).failed_with("does not serve your account");

    let names = fs::read_dir(&site.dir).unwrap().map(|entry| entry.unwrap());
    let open = names.filter(|entry| entry.metadata().unwrap().mode() & 0o077 != 0);
    assert_eq!(open.map(|entry| entry.file_name()).collect::<Vec<_>>(), [api::SOCKET]);
    site.until_state("2", State::Running);
    assert_eq!(site.run_as(ALICE, &["cancel", "2"]).code, Some(0));
}

#[test]
fn a_root_agent_writes_results_only_where_their_owner_could() {
    if !is_root() {
        return;
    }
    let mut grid = Grid::empty();
    grid.add_as(None, &["--cores", "1"]);
    let site = &grid[0];
    let [own, bobs] = [ALICE, BOB].map(|uid| private_dir(grid.root().join(uid.to_string()), Some(uid)));
    let run = |option, dir: PathBuf| {
        site.run_as(ALICE, &["run", option, dir.to_str().unwrap(), "--", "sh", "-c", "echo secret > result"])
    };
    assert_eq!(run("--results", own.join("out")).code, Some(0));
    assert_eq!(fs::metadata(own.join("out/result")).unwrap().uid(), ALICE);
    run("--results", bobs.join("out")).failed_with("Permission denied");
    run("--workdir", bobs.clone()).failed_with("a directory that you can enter");

    // She can look into this directory, so only the write itself is refused.
    run("--results", site.cwd.join("out")).failed_with("its files are in");
    assert_eq!(site.cwd.read_dir().unwrap().count() + bobs.read_dir().unwrap().count(), 0);
    let kept = site.show("2").tasks[0].results.clone().unwrap().join("result");
    let read = |uid| site.run_as(uid, &["run", "--", "cat", kept.to_str().unwrap()]).stdout;
    assert_eq!([ALICE, BOB].map(read), ["secret\n", ""]);
}

#[test]
fn a_guest_cannot_reach_the_sites_key_store_socket_or_owners_home() {
    for owner in owners() {
        let mut grid = Grid::empty();
        grid.add_as(owner, &["--cores", "0"]);
        let (shared, home) = (grid.shared(), grid.root().join("home"));
        let mut host = grid.prepare_as(owner, &["--cores", "1", "--share", shared.to_str().unwrap()]);
        host.agent_env.push(("HOME".into(), home.to_str().unwrap().into()));
        // Open to all, so that only the sandbox stands in the way.
        fs::create_dir(&home).unwrap();
        fs::set_permissions(&home, Permissions::from_mode(0o777)).unwrap();
        fs::write(home.join("diary"), "secret").unwrap();
        install_binary(&shared.join("gridlb"));
        grid.enter(host);

        let (state, home, shared) = (grid[1].dir.display(), home.display(), shared.display());
        let tries = [
            format!("{shared}/gridlb --version"),
            format!("cat {state}/key"),
            format!("cat {state}/store.db"),
            format!("cat {state}/keeper/journal"),
            format!("rm {state}/store.counter"),
            format!("{shared}/gridlb --dir {state} status"),
            format!("cat {home}/diary"),
            format!("touch {home}/profile"),
            format!("cat /proc/{}/environ", grid[1].pid()),
            format!("kill -0 {}", grid[1].pid()),
        ];
        let script = r#"for try; do if $try > /dev/null; then echo "$try"; fi; done"#;
        let mut args = vec!["run", "--", "sh", "-c", script, "sh"];
        args.extend(tries.iter().map(String::as_str));
        assert_eq!(grid[0].ok(&args).trim(), tries[0]);
        assert_ne!(grid[0].ok(&["run", "--", "id", "-u"]), "0\n");
    }
}

#[test]
fn a_guest_can_write_only_where_its_host_shares() {
    under_each_owner(&[&[], &[]], |grid, owner| {
        let ledger = grid.ledger("ledger");
        grid.add_as(owner, &["--cores", "1", "--share", grid.shared().to_str().unwrap()]);
        grid.settle();
        let script = format!("echo $GRIDLB_SITE >> {}", ledger.display());
        let allowed = |site| grid[0].run(&["run", "--site", site, "--", "sh", "-c", &script]).code == Some(0);
        assert_eq!(["b", "c"].map(allowed), [false, true]);
        assert_eq!(lines(&ledger), ["c"]);
    });
}

#[test]
fn trust_frees_only_the_named_sites_jobs_and_never_makes_them_root() {
    under_each_owner(&[&[], &[], &["--trust", "a"]], |grid, owner| {
        let diary = grid.root().join("diary");
        fs::write(&diary, "secret").unwrap();
        let args = ["run", "--site", "c", "--", "sh", "-c", "id -u; cat $0", diary.to_str().unwrap()];
        let own = owner.unwrap_or(rustix::process::geteuid().as_raw());
        if own != 0 {
            assert_eq!(
                [0, 1].map(|at| grid[at].run(&args).stdout),
                [format!("{own}\nsecret"), format!("{own}\n")]
            );
            return;
        }
        let (named, guest) = (named_account(), format!("{NOBODY}\n"));
        assert_eq!(grid[0].run_as(named, &args).stdout, format!("{named}\nsecret"));
        assert_eq!(grid[1].run_as(named, &args).stdout, guest, "from a site that is not trusted");
        assert_eq!(grid[0].run_as(ALICE, &args).stdout, guest, "with no account there");
        assert_eq!(grid[0].run(&args).stdout, guest, "as root");
    });
}

/// Any account that has a name, and is neither root nor the guests'.
fn named_account() -> u32 {
    let accounts = lines("/etc/passwd".as_ref());
    let mut ids = accounts.iter().filter_map(|line| line.split(':').nth(2)?.parse().ok());
    ids.find(|uid| ![0, NOBODY].contains(uid)).unwrap()
}
