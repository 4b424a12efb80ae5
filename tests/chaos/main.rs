//! Real agents run sweeps while they are killed, frozen and short of disk. Every byte that comes home is then judged.
//!
//! `GRIDLB_FAULTS=500 cargo test --release --test chaos -- --nocapture` is the long run. `GRIDLB_SEED` chooses
//! other faults and other sweeps.

mod attempt_log;
mod faults;
mod fillable_disk;
mod folder_contents;
#[path = "../harness/mod.rs"]
mod harness;
mod isolated_sites;
mod sweep_job;
mod users;
mod verify;

use std::time::Instant;

use faults::Faults;
use harness::setting;
use isolated_sites::Lab;
use users::Load;
use verify::Verdict;

/// The fewer the kinds of fault, the fewer the excuses for an attempt that does not stand.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scope {
    /// Agents are killed, and they and keepers are frozen, but no site is given up on.
    Agents,
    AgentsAndKeepers,
    /// Also full disks, freezes that outlast `lost_after`, and `gridlb retry` of unreachable tasks.
    Everything,
}

fn storm(scope: Scope, usual_faults: u64, has_disks: bool) {
    let (seed, began) = (setting("GRIDLB_SEED").unwrap_or(1), Instant::now());
    println!("{scope:?}: GRIDLB_SEED={seed}");
    let mut lab = Lab::new(scope, has_disks);
    let load = Load::start(&lab, scope, seed);
    let count = setting("GRIDLB_FAULTS").unwrap_or(usual_faults);
    let harm = Faults::new(&mut lab, scope, seed).inflict(count as usize);
    let diaries = load.finish();
    lab.grid.settle();

    let Verdict { sweeps, followed, tasks, moved, attempts, overtaken, retries, bytes, wrongs, .. } =
        verify::judge(&lab, scope, &diaries, &harm);
    let faults = harm.by_kind();
    println!(
        "{scope:?}, in {} s\n  {} faults: {faults:?}\n  {sweeps} sweeps, {followed} of them under `run`\n  \
         {tasks} tasks, {moved} of them moved\n  {attempts} attempts; an earlier one stands in {overtaken} tasks\n  \
         retries by hand: {retries:?}\n  {bytes} bytes checked",
        began.elapsed().as_secs(),
        faults.values().sum::<usize>(),
    );
    assert!(wrongs.is_empty(), "{scope:?}: GRIDLB_SEED={seed}\n{wrongs}");
    assert!(moved > 0 && attempts > tasks, "too little ran for this to prove anything");
}

#[test]
fn through_every_kind_of_fault_each_result_is_whole_and_of_one_attempt() {
    fillable_disk::in_a_mount_namespace(|has_disks| storm(Scope::Everything, 60, has_disks));
}

#[test]
fn when_only_agents_die_no_attempt_is_lost_or_starts_twice() {
    storm(Scope::Agents, 30, false);
}

#[test]
fn when_keepers_die_too_no_attempt_starts_twice_and_only_their_tasks_are_lost() {
    storm(Scope::AgentsAndKeepers, 30, false);
}
