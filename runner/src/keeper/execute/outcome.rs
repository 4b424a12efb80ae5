//! Once a run's processes are gone, keeps its files and output, and works out its outcome.

use common::cause::LossCause;
use common::{Exit, Note, Outcome, ResourceUsage, WallTime, WorkingDirectory};
use files::disk;

use crate::keeper::output_capture::{self, OutputCapture};
use crate::keeper::run_control::RunControl;
use crate::keeper::scratch::RunDir;
use crate::keeper::supervisor::RunSupervisor;
use crate::sandbox::{self, AllowedPaths};
use crate::{Account, KeeperDirs, Launch, process_state};

/// What is known of a run when its main process has been reaped.
pub(super) struct EndedRun {
    pub started: WallTime,
    /// How its main process ended.
    pub exit: Exit,
    /// Why the keeper stopped the run, if it did. This takes the place of `exit` in the outcome.
    pub stopped: Option<Exit>,
    pub usage: ResourceUsage,
    pub notes: Vec<Note>,
}

impl EndedRun {
    pub fn into_outcome(
        mut self,
        dirs: &KeeperDirs,
        launch: &Launch,
        account: Option<&Account>,
        mut run_dir: Option<&mut RunDir>,
        supervisor: &mut RunSupervisor,
        control: &RunControl,
    ) -> Outcome {
        if let Some(redirect) = &launch.redirect
            && self.has_exited_cleanly()
        {
            let dir = match &launch.spec.place {
                WorkingDirectory::InPlace { dir, .. } => dir.clone(),
                WorkingDirectory::Fresh => run_dir.as_deref().map(RunDir::work).unwrap_or_default(),
            };
            self.notes.extend(output_capture::redirect_losses(redirect, &dir, account));
        }
        for channel in &mut supervisor.channels {
            channel.drain();
        }
        let files = match &mut run_dir {
            Some(run_dir) => self.keep_files(dirs, launch, account, run_dir, &supervisor.channels),
            None => false,
        };
        if supervisor.has_unsent_data() {
            self.notes.push(Note::DataUnsent);
        }
        self.notes.extend(process_state::shortfalls(&launch.spec.process));
        let output = supervisor.conclude_output(dirs, control, files);
        self.notes.extend(supervisor.channels.iter().flat_map(OutputCapture::losses));

        let exit = self.stopped.unwrap_or(self.exit);
        let mut outcome =
            Outcome { started: Some(self.started), usage: self.usage, output, ..Outcome::bare(exit) };
        if matches!(outcome.exit, Exit::Code(1..) | Exit::Signal(_))
            && let (Some(confinement), Some(run_dir)) = (&launch.confinement, run_dir)
        {
            let [_, stderr] = &supervisor.channels;
            self.notes.extend(
                sandbox::network_limit(stderr.tail(), &confinement.network).map(Note::NetworkLimited),
            );
            outcome.denied =
                sandbox::denial(stderr.tail(), &AllowedPaths::new(dirs, confinement), run_dir.path());
        }
        for note in self.notes {
            outcome.add_note(note);
        }
        outcome
    }

    fn has_exited_cleanly(&self) -> bool {
        self.stopped.is_none() && self.exit == Exit::Code(0)
    }

    /// Moves the run's results out of its directory. Returns whether there are any.
    fn keep_files(
        &mut self,
        dirs: &KeeperDirs,
        launch: &Launch,
        account: Option<&Account>,
        run_dir: &mut RunDir,
        channels: &[OutputCapture; 2],
    ) -> bool {
        // A script goes on after a write has failed, and exits with 0.
        let is_disk_full = disk::is_exhausted(run_dir.path(), account.is_none());
        let may_lose_output =
            |channel: &OutputCapture| channel.is_waiting_for_room() || !channel.losses().is_empty();
        let has_lost =
            is_disk_full || self.notes.iter().any(Note::is_loss) || channels.iter().any(may_lose_output);
        // What a failed task leaves, such as a checkpoint or a core dump, is not what its patterns were written for.
        let has_succeeded = self.has_exited_cleanly() && !has_lost;
        let outputs = if has_succeeded { &launch.spec.outputs[..] } else { &[] };
        // Separating results from inputs, or from what no pattern matches, takes new folders.
        if launch.spec.inputs.is_some() || !outputs.is_empty() || !has_succeeded {
            dirs.make_room_for_results();
        }
        match run_dir.keep_files(dirs, launch.run, outputs) {
            Ok(kept) => {
                self.notes.extend(kept.notes);
                if is_disk_full && kept.files && self.exit == Exit::Code(0) {
                    self.notes.push(Note::DiskFull);
                }
                kept.files
            }
            Err(error) => {
                self.exit = Exit::lost(LossCause::FilesNotKept { error: error.to_string() });
                false
            }
        }
    }
}
