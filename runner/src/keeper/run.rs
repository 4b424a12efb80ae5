//! One run, from its launch to its outcome, on a thread of its own.

mod feeder;
mod outage;

use std::os::fd::AsFd;
use std::time::Instant;

use common::{Channel, Exit, Note, Outcome, Place, Usage, WallTime};

use self::feeder::Feeder;
use super::capture::{self, Capture};
use super::procs::{self, InputPipe, Process, Reaper};
use super::scratch::{Scratch, Slot};
use super::shortage::{Shortage, StartError};
use super::watch::{Stop, Watch};
use super::{command, wall_now};
use crate::sandbox::Reach;
use crate::sys::Spawner;
use crate::{Account, KeeperDirs, Launch, disk, process_state, sandbox};

/// What carrying out runs takes.
pub(super) struct Bench {
    pub dirs: KeeperDirs,
    pub scratch: Scratch,
    pub reaper: Reaper,
}

impl Bench {
    pub fn new(dirs: KeeperDirs) -> Self {
        Self { scratch: Scratch::new(dirs.clone()), dirs, reaper: Reaper::new() }
    }
}

/// After a shortage the run may be tried again. Also returns a slot that must be removed, which can take long.
pub(super) fn carry_out(
    bench: &Bench,
    launch: &Launch,
    stop: &Stop,
    spawner: &mut Spawner,
    on_start: impl FnOnce(WallTime, Option<Process>),
) -> (Result<Outcome, Shortage>, Option<Slot>) {
    let not_started = |error| match error {
        StartError::Failed(cause) => Ok(Outcome::bare(Exit::NotStarted(cause))),
        StartError::Short(shortage) => Err(shortage),
    };
    let (account, mut slot) = match outage::wait_out(launch, stop)
        .map_err(StartError::Failed)
        .and_then(|()| settle_in(bench, launch))
    {
        Ok(ready) => ready,
        Err(error) => return (not_started(error), None),
    };
    let stopped = || stop.requested().is_some();
    let laid = slot.as_mut().map_or(Ok(()), |slot| slot.lay_inputs(&bench.dirs, launch, &stopped));
    let outcome = match (stop.requested(), laid) {
        (Some(exit), _) => Ok(Outcome::bare(exit.clone())),
        (None, Err(error)) => not_started(StartError::of_inputs(&bench.dirs, launch, error)),
        (None, Ok(())) => execute(bench, launch, account.as_ref(), slot.as_mut(), stop, spawner, on_start)
            .or_else(not_started),
    };
    if let (Err(_), Some(slot)) = (&outcome, &mut slot) {
        // It holds the run's claim, which the next try needs for its own slot.
        slot.reusable = false;
    }
    // A clean slot is back in time for the run that takes this one's place.
    (outcome, slot.and_then(|slot| bench.scratch.give_back(slot)))
}

fn settle_in(bench: &Bench, launch: &Launch) -> Result<(Option<Account>, Option<Slot>), StartError> {
    let spec = &launch.spec;
    spec.validate().map_err(|error| StartError::Failed(error.to_string()))?;
    let confined = launch.confinement.is_some();
    let account = sandbox::account_for(launch.account.as_ref(), confined);
    account.iter().try_for_each(Account::check).map_err(|error| StartError::Failed(error.to_string()))?;
    let needed =
        confined || spec.place == Place::Fresh || matches!(spec.program, common::Program::Script { .. });
    let slot = needed.then(|| bench.scratch.take(account.as_ref(), launch)).transpose();
    Ok((account, slot.map_err(StartError::of("cannot make the job's directories"))?))
}

/// An error means that the command never began.
fn execute(
    bench: &Bench,
    launch: &Launch,
    account: Option<&Account>,
    mut slot: Option<&mut Slot>,
    stop: &Stop,
    spawner: &mut Spawner,
    on_start: impl FnOnce(WallTime, Option<Process>),
) -> Result<Outcome, StartError> {
    let capture = |channel| {
        Capture::new(&bench.dirs, launch, channel, account)
            .map_err(StartError::of("cannot capture the job's output"))
    };
    let ((stdout, stdout_pipe), (mut stderr, stderr_pipe)) =
        (capture(Channel::Stdout)?, capture(Channel::Stderr)?);
    if launch.confinement.is_some() {
        stderr.keep_tail();
    }
    let feeder = Feeder::new(&bench.dirs, launch, account)
        .map_err(StartError::of("cannot pass on the job's standard input"))?;
    let (started, began) = (wall_now(), Instant::now());
    let pipes = command::Pipes {
        stdin: feeder.as_ref().map(Feeder::pipe),
        stdout: stdout_pipe.as_fd(),
        stderr: stderr_pipe.as_fd(),
    };
    let spawned = command::start(bench, launch, account, slot.as_deref_mut(), pipes, &stop.starting, spawner);
    let aborted = if stop.starting.finish() { stop.requested().cloned() } else { None };
    if let (Some(exit), Err(_)) = (&aborted, &spawned) {
        return Ok(Outcome::bare(exit.clone()));
    }
    let (child, process) = spawned?;
    if let Some(feeder) = &feeder {
        feeder.begin();
    }
    let stdin = feeder.as_ref().and_then(|feeder| InputPipe::id_of(feeder.pipe()));
    on_start(started, process);

    // Our copies of the write ends stay open, so the main process's exit is the only thing to wake up for.
    let mut watch = Watch::new(&launch.spec, child, &bench.reaper, [stdout, stderr], began);
    let mut notes = Vec::new();
    let stopped = aborted
        .or_else(|| watch.until_exit(stop))
        .or_else(|| procs::see_off(&mut watch, stop, stdin, &mut notes));
    // A job that is short of memory gets no grace in which to take more.
    if stopped.as_ref().is_some_and(|exit| *exit != Exit::OutOfMemory) {
        watch.terminate();
    }
    let elapsed = watch.worked();
    let (reaped, alone) = watch.reap();
    notes.extend(feeder.and_then(Feeder::finish));

    let (mut exit, usage) = match reaped {
        Ok(reaped) => {
            let usage = Usage {
                elapsed,
                cpu: reaped.cpu,
                disk_bytes: reaped.disk_bytes,
                peak_memory: watch.gauge.conclude(&reaped),
            };
            (if watch.gauge.is_over() { Exit::OutOfMemory } else { reaped.exit }, usage)
        }
        Err(error) => (Exit::Lost(format!("its exit could not be read: {error}")), Usage::default()),
    };
    let own = slot.as_ref().map(|slot| slot.path().to_owned());
    if let Some(redirect) = launch.redirect.as_ref().filter(|_| stopped.is_none() && exit == Exit::Code(0)) {
        let dir = match &launch.spec.place {
            Place::InPlace { dir, .. } => dir.clone(),
            Place::Fresh => slot.as_deref().map(Slot::work).unwrap_or_default(),
        };
        notes.extend(capture::redirect_losses(redirect, &dir, account));
    }
    watch.channels.iter_mut().for_each(Capture::drain);
    // A script goes on after a write has failed, and exits with 0.
    let is_disk_full = own.as_deref().is_some_and(|dir| disk::is_exhausted(dir, account));
    let may_lose_output = |channel: &Capture| channel.is_waiting_for_room() || !channel.losses().is_empty();
    let has_lost =
        is_disk_full || notes.iter().any(Note::is_loss) || watch.channels.iter().any(may_lose_output);
    let mut files = false;
    // What a failed task leaves, such as a checkpoint or a core dump, is not what its patterns were written for.
    let has_succeeded = stopped.is_none() && exit == Exit::Code(0) && !has_lost;
    let outputs = if has_succeeded { &launch.spec.outputs[..] } else { &[] };
    if let Some(slot) = slot {
        slot.reusable &= alone;
        // To part results from inputs, or from what no pattern matches, takes new folders.
        if launch.spec.inputs.is_some() || !outputs.is_empty() || !has_succeeded {
            bench.dirs.make_room_for_results();
        }
        match slot.keep_files(&bench.dirs, launch.run, outputs) {
            Ok(kept) => {
                files = kept.files;
                notes.extend(kept.notes);
                if is_disk_full && files && exit == Exit::Code(0) {
                    notes.push(Note::DiskFull);
                }
            }
            Err(error) => exit = Exit::Lost(format!("its files could not be kept: {error}")),
        }
    }
    notes.extend(process_state::shortfalls(&launch.spec.process));
    let output = watch.conclude_output(&bench.dirs, stop, files);
    notes.extend(watch.channels.iter().flat_map(Capture::losses));
    let exit = stopped.unwrap_or(exit);
    let failed = matches!(exit, Exit::Code(1..) | Exit::Signal(_));
    let denied = launch.confinement.as_ref().zip(own).filter(|_| failed).and_then(|(confinement, own)| {
        sandbox::denial(watch.channels[1].tail(), &Reach::new(&bench.dirs, confinement), &own)
    });
    let mut outcome = Outcome { started: Some(started), usage, output, denied, ..Outcome::bare(exit) };
    for note in notes {
        outcome.add_note(note);
    }
    Ok(outcome)
}
