//! Checks after each write that a job's stored counts match its tasks' rows, and that it obeys its cap and its
//! parents.

use std::collections::BTreeSet;

use scheduler::{RowKey, TaskStage, WriteBatch};

use crate::world::Machine;

const STAGES: [TaskStage; 6] = [
    TaskStage::Pending,
    TaskStage::Running,
    TaskStage::Succeeded,
    TaskStage::Failed,
    TaskStage::Cancelled,
    TaskStage::Lost,
];

pub fn check(machine: &Machine, batch: &WriteBatch, may_lose: bool) {
    let touched = batch.changes.keys().filter_map(|key| match key {
        RowKey::Job(number) | RowKey::Progress(number) | RowKey::Task(number, _) => Some(*number),
        _ => None,
    });
    let Some(disk) = &machine.disk else { return };
    for number in touched.collect::<BTreeSet<_>>() {
        let name = (machine.id, number);
        let Some((job, progress)) = disk.job(number) else { panic!("{name:?} is only partly on disk") };
        let mut counts = [0; STAGES.len()];
        for (index, task) in disk.tasks(number) {
            assert!(job.tasks.contains(index), "{name:?} has a row for {index}, which is no task of it");
            counts[task.stage() as usize] += 1;
        }
        counts[progress.untouched_task().stage() as usize] += job.tasks.len() - counts.iter().sum::<u64>();
        assert_eq!(
            STAGES.map(|stage| progress.count(stage)),
            counts,
            "the tally of {name:?} is not its rows'"
        );
        let placed = disk.tasks(number).filter(|(_, task)| task.placement().is_some()).count();
        assert!(job.at_once.is_none_or(|most| placed <= most as usize), "{name:?} has {placed} tasks placed");
        let succeeded = |&parent| disk.job(parent).is_some_and(|(_, progress)| progress.has_succeeded());
        let free = job.late_inputs.is_empty() && job.after.iter().all(succeeded);
        assert!(free || placed == 0, "{name:?} did not wait for its parents and their results");
        let open = progress.count(TaskStage::Pending) + progress.count(TaskStage::Running);
        assert_eq!(progress.ended.is_some(), open == 0, "{name:?} has {open} open tasks, and ended or not");
        assert!(
            may_lose || progress.count(TaskStage::Lost) == 0,
            "{name:?} lost a task to agents and links alone"
        );
    }
}
