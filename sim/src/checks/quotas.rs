//! No queue passes its limit, or holds cores that another does not lend.

use crate::world::Machine;

pub fn check(machine: &Machine) {
    let (rules, cores) = (&machine.setup.config.queues, machine.setup.config.kit.resources.cores);
    let mut claimed = 0;
    for (id, name, queue) in rules.iter() {
        let own = machine.keeper.at_work().filter(|&(asked, _)| rules.group(asked, 0).queue == id);
        let held: u32 = own.map(|(_, cores)| cores).sum();
        assert!(
            held * 100 <= cores * queue.limit,
            "{:?} gives {name} {held} cores, past its limit",
            machine.id
        );
        claimed += if queue.shareable { held } else { held.max(cores * queue.quota / 100) };
    }
    assert!(claimed <= cores, "{:?} has lent cores of a queue that is not shareable", machine.id);
}
