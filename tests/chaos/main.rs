//! Real agents under steady load, killed and frozen at random, and judged by what the jobs themselves wrote.
//!
//! `GRIDLB_KILLS=1000 cargo test --release --test chaos -- --nocapture` is the long run. `GRIDLB_SEED` chooses
//! another series of faults.

mod faults;
#[path = "../harness/mod.rs"]
mod harness;
mod judge;
mod load;

use faults::{Faults, Scope};
use harness::Grid;
use load::Load;

const CORES: u32 = 2;
/// The other sites only take work.
const ORIGINS: usize = 3;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

fn storm(scope: Scope) {
    let seed = setting("GRIDLB_SEED").unwrap_or(1);
    println!("{scope:?}: GRIDLB_SEED={seed}");
    let mut grid = Grid::of(&[CORES; 5]);
    let ledger = grid.ledger("ledger");
    let load = Load::start(&grid, &ledger, seed);
    let harm = Faults::new(&mut grid, scope, seed).until_kills(setting("GRIDLB_KILLS").unwrap_or(30));
    let acknowledged = load.finish();
    grid.settle();

    let verdict = judge::judge(&grid, &ledger, &acknowledged, &harm);
    println!(
        "{scope:?}: {} kills ({} of keepers), {} freezes, {} tasks ({} moved), {} lost, {} doubled",
        harm.kills,
        harm.keeper_kills.values().sum::<u64>(),
        harm.freezes,
        verdict.tasks,
        verdict.moved,
        verdict.lost,
        verdict.doubled
    );
    assert!(verdict.wrongs.is_empty(), "GRIDLB_SEED={seed}\n{}", verdict.wrongs.join("\n"));
}

#[test]
fn when_only_agents_die_every_task_succeeds_exactly_once() {
    storm(Scope::Agents);
}

#[test]
fn when_keepers_die_too_no_attempt_starts_twice_and_only_their_tasks_are_lost() {
    storm(Scope::AgentsAndKeepers);
}
