//! Gathers all that a run has left in its run directory into one folder of results.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use common::Note;
use rustix::fs::{AtFlags, CWD, statat};
use uuid::Uuid;

use super::outside_files::{select_except, select_in_home};
use super::run_dir::{HOME, PARENT, RunDir, SANDBOX, TMP, TOP_NAMES, WORK};
use crate::sandbox::full::TEMPORARY_DIRS;
use files::symlinks::{SymlinkMap, is_portable, relative_text};
use files::tree::moving::{make_folder, merge, move_out, relink, rename};
use files::{ResultSelection, StagedInputs, places, select_results, tree};

/// The prefix of the name of the folder, in the run directory, that results are gathered in.
pub(super) const RESULTS_DIR_PREFIX: &str = "gridlb-results-";
/// The most of a path or a pattern that a note quotes.
const QUOTED_CHARS: usize = 200;

/// What gathering has found and moved.
pub(super) struct GatheredResults {
    /// The folder of results, or `None` if there is nothing to bring home.
    pub results: Option<PathBuf>,
    pub notes: Vec<Note>,
    /// Whether the working directory holds its inputs, untouched, and nothing else.
    pub leaves_only_inputs: bool,
}

/// A place outside a job's directory whose files come home too.
#[derive(Clone, Copy, PartialEq)]
enum OutsideDir {
    Home,
    Parent,
    Grandparent,
}

impl OutsideDir {
    /// The folder among the results that takes its files, unless the job has used that name.
    fn results_name(self) -> &'static str {
        match self {
            Self::Home => "gridlb-home",
            Self::Parent => "gridlb-parent",
            Self::Grandparent => "gridlb-grandparent",
        }
    }

    fn note(self, now_in: String) -> Note {
        match self {
            Self::Home => Note::FilesInHome { now_in },
            Self::Parent => Note::FilesInParent { now_in },
            Self::Grandparent => Note::FilesInGrandparent { now_in },
        }
    }
}

/// One of the run directory's directories that the job can write in.
struct WritableDir {
    /// Which directory it is. `None` is the working directory.
    folder: Option<OutsideDir>,
    dir: File,
    /// Its path in the run directory.
    at: PathBuf,
    /// Its path among the results.
    name: PathBuf,
    selection: ResultSelection,
}

impl RunDir {
    /// Gathers the results. It looks only in the working directory, unless the job has also written `elsewhere`.
    pub(super) fn gather(&self, outputs: &[String], elsewhere: bool) -> io::Result<GatheredResults> {
        let mut writables = self.writables(elsewhere)?;
        let mut links = SymlinkMap { texts: Default::default(), roots: [&self.path, &self.alias] };
        for writable in &mut writables {
            self.select_results(writable, outputs, &BTreeSet::new())?;
            let found = std::mem::take(&mut writable.selection.links);
            links.texts.extend(found.into_iter().map(|(link, text)| (writable.at.join(link), text)));
        }
        if !links.texts.is_empty() {
            self.select_link_targets(&mut writables, outputs, &links)?;
        }
        let work = writables.iter().find(|writable| writable.folder.is_none());
        let temporary_link = self.link_to_temporary_file(&writables, &links);
        // The task is about to fail, and all that a failed task leaves comes home.
        if !outputs.is_empty()
            && (temporary_link.is_some() || work.is_some_and(|work| work.selection.too_deep))
        {
            return self.gather(&[], elsewhere);
        }
        let mut gathered = GatheredResults {
            results: None,
            notes: work.map(|work| selection_notes(&work.selection)).unwrap_or_default(),
            leaves_only_inputs: work.is_some_and(|work| work.selection.leaves_only_inputs),
        };
        if writables.iter().all(|writable| writable.selection.is_empty()) {
            return Ok(gathered);
        }
        let path = self.path.join(format!("{RESULTS_DIR_PREFIX}{}", Uuid::new_v4()));
        let results = self.move_work(&writables, &path, outputs, &mut gathered)?;
        for writable in &mut writables {
            if let Err(error) = self.move_outside_files(writable, &results, &mut gathered.notes) {
                gathered.notes.push(not_kept(&writable.name, &error));
            }
        }
        if let Some((writable, link)) = temporary_link {
            gathered
                .notes
                .push(Note::LinkToTemporaryFile { link: quote(&writables[writable].name.join(link)) });
        }
        self.repair_links(&writables, &links, &results, &mut gathered.notes);
        gathered.results = Some(path);
        Ok(gathered)
    }

    /// Opens the writable directories, innermost first. The job may have removed any of them, or put a link in its
    /// place.
    fn writables(&self, elsewhere: bool) -> io::Result<Vec<WritableDir>> {
        let parent = self.open(CWD, &self.path.join(PARENT))?;
        let work = parent.as_ref().map(|parent| self.open(parent, WORK.as_ref())).transpose()?.flatten();
        let mut found = vec![(None, Path::new(PARENT).join(WORK), work)];
        if elsewhere {
            found.push((Some(OutsideDir::Home), HOME.into(), self.open(CWD, &self.home())?));
            found.push((Some(OutsideDir::Parent), PARENT.into(), parent));
            if self.owner.is_none() {
                found.push((Some(OutsideDir::Grandparent), PathBuf::new(), self.open(CWD, &self.path)?));
            }
        }
        let writable = |(folder, at, dir): (_, _, Option<File>)| {
            Some(WritableDir {
                folder,
                dir: dir?,
                at,
                name: PathBuf::new(),
                selection: ResultSelection::default(),
            })
        };
        Ok(found.into_iter().filter_map(writable).collect())
    }

    fn open(&self, at: impl std::os::fd::AsFd, path: &Path) -> io::Result<Option<File>> {
        let dir = match tree::open_dir(at, path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            other => other?,
        };
        // A walk reads all that belongs to the owner of its root.
        if let Some((uid, _)) = self.owner
            && dir.metadata()?.uid() != uid
        {
            return Err(io::Error::other("its directory has been replaced by another account's"));
        }
        Ok(Some(dir))
    }

    fn select_results(
        &self,
        writable: &mut WritableDir,
        outputs: &[String],
        targets: &BTreeSet<PathBuf>,
    ) -> io::Result<()> {
        let (dir, none) = (&writable.dir, StagedInputs::default());
        writable.selection = match writable.folder {
            None => {
                let staged = self.staged.as_ref().map_or(&none, |(_, staged)| staged);
                select_results(dir, staged, outputs, &targets.iter().chain(&self.logs).cloned().collect())?
            }
            Some(OutsideDir::Home) => select_in_home(dir, targets)?,
            Some(OutsideDir::Parent) => select_except(dir, |path| path == Path::new(WORK))?,
            Some(OutsideDir::Grandparent) => {
                select_except(dir, |path| TOP_NAMES.map(Path::new).contains(&path))?
            }
        };
        Ok(())
    }

    /// Adds what the selected links lead to, where patterns or the list of caches would leave that behind.
    fn select_link_targets(
        &self,
        writables: &mut [WritableDir],
        outputs: &[String],
        links: &SymlinkMap,
    ) -> io::Result<()> {
        let targets = links.targets(writables.iter().flat_map(WritableDir::selected).collect());
        for writable in writables {
            if writable.folder == Some(OutsideDir::Home) || writable.folder.is_none() && !outputs.is_empty() {
                let within = targets.iter().filter_map(|path| path.strip_prefix(&writable.at).ok());
                let within: BTreeSet<_> = within.map(PathBuf::from).collect();
                if !within.is_empty() {
                    // The first walk has read the directory to its end.
                    writable.dir.rewind()?;
                    self.select_results(writable, outputs, &within)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the folder of results at `path`, with what is selected in the working directory.
    fn move_work(
        &self,
        writables: &[WritableDir],
        path: &Path,
        outputs: &[String],
        gathered: &mut GatheredResults,
    ) -> io::Result<File> {
        let Some(work) = writables.iter().find(|writable| writable.folder.is_none()) else {
            self.make(path)?;
            return tree::open_dir(CWD, path);
        };
        let takes_all = self.staged.as_ref().is_none_or(|(_, staged)| staged.is_empty())
            && (outputs.is_empty() || !work.selection.unmatched.is_empty());
        let (parent, run_dir) = (tree::open_dir(CWD, self.path.join(PARENT))?, File::open(&self.path)?);
        let name = path.file_name().unwrap_or_default();
        // If the selected files cannot be moved singly, as on a full disk, too much comes home and not too little.
        if !takes_all && self.make(path).is_ok() {
            let (results, mut losses) = (tree::open_dir(CWD, path)?, Vec::new());
            if self.move_selected(work, &results, &mut losses) {
                return Ok(results);
            }
            gathered.leaves_only_inputs = false;
            if merge(&run_dir, name, &parent, WORK.as_ref(), tree::MAX_DEPTH).is_err() {
                gathered.notes.extend(losses);
                return Ok(results);
            }
        }
        // One rename also takes along the folders of other accounts, which could not be moved singly.
        rename(&parent, WORK.as_ref(), &run_dir, name)?;
        gathered.leaves_only_inputs = false;
        self.open(CWD, path)?.ok_or(ErrorKind::NotFound.into())
    }

    /// Moves what is selected outside the working directory to a folder of its own, under a name that is free.
    fn move_outside_files(
        &self,
        writable: &mut WritableDir,
        results: &File,
        notes: &mut Vec<Note>,
    ) -> io::Result<()> {
        let Some(folder) = writable.folder else { return Ok(()) };
        if writable.selection.is_empty() {
            return Ok(());
        }
        let is_free = |name: &PathBuf| statat(results, name, AtFlags::SYMLINK_NOFOLLOW).is_err();
        writable.name =
            places(folder.results_name().as_ref()).find(is_free).ok_or(ErrorKind::AlreadyExists)?;
        let dir =
            make_folder(results, writable.name.as_os_str(), self.file_settings.folder_mode(), self.owner)?;
        notes.push(folder.note(quote(&writable.name)));
        self.move_selected(writable, &dir, notes);
        Ok(())
    }

    /// Moves what is selected, and returns whether all of it has moved. What has moved is kept either way.
    fn move_selected(&self, writable: &WritableDir, to: &File, notes: &mut Vec<Note>) -> bool {
        let loss = match move_out(&writable.selection, &writable.dir, to, self.owner) {
            Ok(stuck) => stuck.first().map(|(path, error)| not_kept(&writable.name.join(path), error)),
            Err(error) => Some(not_kept(&writable.name.join("."), &error)),
        };
        let is_whole = loss.is_none();
        notes.extend(loss);
        is_whole
    }

    /// The first selected link that leads to data in `TMPDIR` or in a private `/tmp`, as its area's position and its path there.
    fn link_to_temporary_file(
        &self,
        writables: &[WritableDir],
        links: &SymlinkMap,
    ) -> Option<(usize, PathBuf)> {
        writables.iter().enumerate().find_map(|(position, writable)| {
            let mut found =
                writable.links_through_slot(links).into_iter().chain(writable.links_into_tmp(links));
            let (link, _) = found.find(|(_, target)| {
                (target.starts_with(TMP) || target.starts_with(SANDBOX)) && self.holds_data(target)
            })?;
            Some((position, link))
        })
    }

    /// Makes the links that lead to one of the job's files by way of the run directory lead to it among the results.
    fn repair_links(
        &self,
        writables: &[WritableDir],
        links: &SymlinkMap,
        results: &File,
        notes: &mut Vec<Note>,
    ) {
        let mut first_loss = None;
        for writable in writables {
            for (link, target) in writable.links_through_slot(links) {
                let moved = writable.name.join(link);
                if !target.starts_with(TMP)
                    && let Some(target) = writables.iter().find_map(|writable| writable.place_of(&target))
                    && let Err(error) = relink(results, &moved, &relative_text(&moved, &target), self.owner)
                {
                    first_loss.get_or_insert(not_kept(&moved, &error));
                }
            }
        }
        notes.extend(first_loss);
    }

    /// Whether there is a file, or a folder that is not empty, at this path in the run directory.
    fn holds_data(&self, path: &Path) -> bool {
        let Ok(mut dir) = tree::open_dir(CWD, &self.path) else { return false };
        for name in path {
            match tree::open_dir(&dir, name) {
                Ok(inner) => dir = inner,
                Err(_) => {
                    let found = tree::pin(&dir, name).and_then(|pinned| pinned.metadata());
                    return found.is_ok_and(|found| !tree::is_socket_or_pipe(&found));
                }
            }
        }
        !tree::names(&dir).is_ok_and(|names| names.is_empty())
    }
}

impl WritableDir {
    /// What is selected, by its paths in the run directory.
    fn selected(&self) -> impl Iterator<Item = PathBuf> {
        self.selection.paths.iter().map(|path| self.at.join(path))
    }

    /// The selected links that would break if they were moved: each one's path here, and its target's in the run
    /// directory.
    fn links_through_slot(&self, links: &SymlinkMap) -> Vec<(PathBuf, PathBuf)> {
        let mut found = Vec::new();
        for selected in self.selected() {
            for (link, text) in links.within(&selected) {
                if let Ok(inner) = link.strip_prefix(&self.at)
                    && !is_portable(text, inner.iter().count())
                    && let Some(target) = links.named_by(link, text)
                {
                    found.push((inner.to_owned(), target));
                }
            }
        }
        found
    }

    /// The selected links that lead into `/tmp`: each one's path here, and where its target is in the run directory if
    /// the job had a `/tmp` of its own.
    fn links_into_tmp(&self, links: &SymlinkMap) -> Vec<(PathBuf, PathBuf)> {
        let mut found = Vec::new();
        for selected in self.selected() {
            for (link, text) in links.within(&selected) {
                if let Ok(inner) = link.strip_prefix(&self.at)
                    && let Some(rest) = TEMPORARY_DIRS.iter().find_map(|dir| text.strip_prefix(dir).ok())
                    && !rest.components().any(|part| part == Component::ParentDir)
                    && rest != Path::new("")
                {
                    found.push((inner.to_owned(), Path::new(SANDBOX).join(rest)));
                }
            }
        }
        found
    }

    /// Where a path in the run directory is among the results, if it lies in this area and the area is there.
    fn place_of(&self, path: &Path) -> Option<PathBuf> {
        let inner = path.strip_prefix(&self.at).ok()?;
        (self.folder.is_none() || !self.selection.is_empty()).then(|| self.name.join(inner))
    }
}

fn selection_notes(work: &ResultSelection) -> Vec<Note> {
    let mut notes = Vec::new();
    if let Some((pattern, others)) = work.unmatched.split_first() {
        notes.push(Note::PatternUnmatched { pattern: quote(pattern.as_ref()), others: others.len() as u32 });
    }
    if work.too_deep {
        notes.push(Note::FilesTooDeep { depth: tree::MAX_DEPTH as u32 });
    }
    notes
}

pub(super) fn not_kept(path: &Path, cause: &dyn std::fmt::Display) -> Note {
    Note::FileNotKept { path: quote(path), cause: cause.to_string() }
}

fn quote(path: &Path) -> String {
    path.to_string_lossy().chars().take(QUOTED_CHARS).collect()
}
