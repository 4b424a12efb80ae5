//! How a task ended, and where its files are.

use std::path::PathBuf;

use common::message::Attempt;
use common::{Exit, Note, ResourceUsage, SiteId, WallTime};
use serde::{Deserialize, Serialize};

use super::TaskStage;

/// How a task ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskEnd {
    pub ending: EndState,
    /// The attempt whose result stands, and its site. `None` if the task was waiting.
    pub attempt: Option<(u32, SiteId)>,
    pub exit: Exit,
    pub started: Option<WallTime>,
    pub usage: ResourceUsage,
    /// What its sandbox seems to have denied it.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub denied: Option<String>,
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub notes: Vec<Note>,
    /// When the files of an attempt that did not succeed were put in place. A retry recognises them by this time.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub landed: Option<WallTime>,
    /// Where the files that it created are.
    #[serde(default, skip_serializing_if = "super::job::is_default")]
    pub results: Option<PathBuf>,
}

/// The four ways in which a task can end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndState {
    Succeeded,
    Failed,
    Cancelled,
    Lost,
}

/// A task's end while its files are being moved into place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Landing {
    pub end: TaskEnd,
    pub staged: Option<StagedFiles>,
    /// The task's other attempts that had not been concluded. Nothing of theirs is kept.
    pub losers: Vec<Attempt>,
}

/// An attempt's files, whole and on disk in a hidden folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StagedFiles {
    pub path: PathBuf,
    /// The folder's inode number, which finds it again if the agent dies just after renaming it.
    pub inode: u64,
    pub dest: PathBuf,
}

impl EndState {
    pub(crate) fn of(exit: &Exit) -> Self {
        match exit {
            Exit::Code(0) => Self::Succeeded,
            Exit::Cancelled | Exit::DependencyFailed(_) => Self::Cancelled,
            Exit::Lost(_) => Self::Lost,
            _ => Self::Failed,
        }
    }
}

impl TaskEnd {
    pub(crate) fn new(exit: Exit) -> Self {
        let ending = EndState::of(&exit);
        Self {
            ending,
            attempt: None,
            exit,
            started: None,
            usage: ResourceUsage::default(),
            denied: None,
            notes: Vec::new(),
            landed: None,
            results: None,
        }
    }

    pub(crate) fn add_note(&mut self, note: Note) {
        note.add_to(&mut self.notes, &mut self.exit);
        self.ending = EndState::of(&self.exit);
    }

    /// Whether it has succeeded, and a script that looks for its files where they belong would not find them.
    pub fn is_displaced(&self) -> bool {
        self.ending == EndState::Succeeded
            && self.notes.iter().any(|note| matches!(note, Note::ResultsDisplaced { .. }))
    }

    pub(crate) fn stage(&self) -> TaskStage {
        match self.ending {
            EndState::Succeeded => TaskStage::Succeeded,
            EndState::Failed => TaskStage::Failed,
            EndState::Cancelled => TaskStage::Cancelled,
            EndState::Lost => TaskStage::Lost,
        }
    }
}
