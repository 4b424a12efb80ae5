//! Gathers all that a run has left in its slot into one folder of results.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::Note;
use rustix::fs::{AtFlags, CWD, statat};
use uuid::Uuid;

use super::slot::{HOME, PARENT, Slot, TMP, WORK};
use super::strays::{choose_beside, choose_in_home};
use crate::files::links::{Links, is_portable, relative_text};
use crate::files::tree::moving::{make_folder, merge, move_out, relink, rename};
use crate::files::{Choice, Stock, choose, places, tree};

/// Begins the name of the folder, in the slot, that results are gathered in.
pub(super) const GATHERED: &str = "gridlb-results-";
/// The most of a path or a pattern that a note quotes.
const QUOTED_CHARS: usize = 200;

pub(super) struct Gathered {
    /// `None` if there is nothing to bring home.
    pub results: Option<PathBuf>,
    pub notes: Vec<Note>,
    /// Whether the working directory holds its inputs, untouched, and nothing else.
    pub leaves_stock: bool,
}

/// A place outside a job's directory whose files come home too.
#[derive(Clone, Copy, PartialEq)]
enum Outside {
    Home,
    Parent,
    Grandparent,
}

impl Outside {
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

/// One of the slot's directories that the job can write in.
struct Area {
    /// `None` for the working directory.
    folder: Option<Outside>,
    dir: File,
    /// Its path in the slot.
    at: PathBuf,
    /// Its path among the results.
    name: PathBuf,
    choice: Choice,
}

impl Slot {
    /// Looks only in the working directory, unless the job has also written `elsewhere`.
    pub(super) fn gather(&self, outputs: &[String], elsewhere: bool) -> io::Result<Gathered> {
        let mut areas = self.areas(elsewhere)?;
        let mut links = Links { texts: Default::default(), roots: [&self.path, &self.alias] };
        for area in &mut areas {
            self.choose(area, outputs, &BTreeSet::new())?;
            let found = std::mem::take(&mut area.choice.links);
            links.texts.extend(found.into_iter().map(|(link, text)| (area.at.join(link), text)));
        }
        if !links.texts.is_empty() {
            self.choose_targets(&mut areas, outputs, &links)?;
        }
        let work = areas.iter().find(|area| area.folder.is_none());
        let temporary_link = self.link_to_temporary_file(&areas, &links);
        // The task is about to fail, and all that a failed task leaves comes home.
        if !outputs.is_empty() && (temporary_link.is_some() || work.is_some_and(|work| work.choice.too_deep))
        {
            return self.gather(&[], elsewhere);
        }
        let mut gathered = Gathered {
            results: None,
            notes: work.map(|work| remarks(&work.choice)).unwrap_or_default(),
            leaves_stock: work.is_some_and(|work| work.choice.leaves_stock),
        };
        if areas.iter().all(|area| area.choice.is_empty()) {
            return Ok(gathered);
        }
        let path = self.path.join(format!("{GATHERED}{}", Uuid::new_v4()));
        let results = self.move_work(&areas, &path, outputs, &mut gathered)?;
        for area in &mut areas {
            if let Err(error) = self.move_stray(area, &results, &mut gathered.notes) {
                gathered.notes.push(not_kept(&area.name, &error));
            }
        }
        if let Some((area, link)) = temporary_link {
            gathered.notes.push(Note::LinkToTemporaryFile { link: quote(&areas[area].name.join(link)) });
        }
        self.mend_links(&areas, &links, &results, &mut gathered.notes);
        gathered.results = Some(path);
        Ok(gathered)
    }

    /// The innermost come first. The job may have removed any of them, or put a link in its place.
    fn areas(&self, elsewhere: bool) -> io::Result<Vec<Area>> {
        let parent = self.open(CWD, &self.path.join(PARENT))?;
        let work = parent.as_ref().map(|parent| self.open(parent, WORK.as_ref())).transpose()?.flatten();
        let mut found = vec![(None, Path::new(PARENT).join(WORK), work)];
        if elsewhere {
            found.push((Some(Outside::Home), HOME.into(), self.open(CWD, &self.home())?));
            found.push((Some(Outside::Parent), PARENT.into(), parent));
            if self.owner.is_none() {
                found.push((Some(Outside::Grandparent), PathBuf::new(), self.open(CWD, &self.path)?));
            }
        }
        let area = |(folder, at, dir): (_, _, Option<File>)| {
            Some(Area { folder, dir: dir?, at, name: PathBuf::new(), choice: Choice::default() })
        };
        Ok(found.into_iter().filter_map(area).collect())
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

    fn choose(&self, area: &mut Area, outputs: &[String], targets: &BTreeSet<PathBuf>) -> io::Result<()> {
        let (dir, none) = (&area.dir, Stock::default());
        area.choice = match area.folder {
            None => {
                let stock = self.stock.as_ref().map_or(&none, |(_, stock)| stock);
                choose(dir, stock, outputs, &targets.iter().chain(&self.logs).cloned().collect())?
            }
            Some(Outside::Home) => choose_in_home(dir, targets)?,
            Some(Outside::Parent) => choose_beside(dir, |path| path == Path::new(WORK))?,
            Some(Outside::Grandparent) => {
                choose_beside(dir, |path| [PARENT, HOME, TMP].map(Path::new).contains(&path))?
            }
        };
        Ok(())
    }

    /// Adds what the chosen links lead to, where patterns or the list of caches would leave that behind.
    fn choose_targets(&self, areas: &mut [Area], outputs: &[String], links: &Links) -> io::Result<()> {
        let targets = links.targets(areas.iter().flat_map(Area::chosen).collect());
        for area in areas {
            if area.folder == Some(Outside::Home) || area.folder.is_none() && !outputs.is_empty() {
                let within = targets.iter().filter_map(|path| path.strip_prefix(&area.at).ok());
                let within: BTreeSet<_> = within.map(PathBuf::from).collect();
                if !within.is_empty() {
                    // The first walk has read the directory to its end.
                    area.dir.rewind()?;
                    self.choose(area, outputs, &within)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the folder of results at `path`, with what is chosen in the working directory.
    fn move_work(
        &self,
        areas: &[Area],
        path: &Path,
        outputs: &[String],
        gathered: &mut Gathered,
    ) -> io::Result<File> {
        let Some(work) = areas.iter().find(|area| area.folder.is_none()) else {
            self.make(path)?;
            return tree::open_dir(CWD, path);
        };
        let takes_all = self.stock.as_ref().is_none_or(|(_, stock)| stock.is_empty())
            && (outputs.is_empty() || !work.choice.unmatched.is_empty());
        let (parent, slot) = (tree::open_dir(CWD, self.path.join(PARENT))?, File::open(&self.path)?);
        let name = path.file_name().unwrap_or_default();
        // If the chosen files cannot be moved singly, as on a full disk, too much comes home and not too little.
        if !takes_all && self.make(path).is_ok() {
            let (results, mut losses) = (tree::open_dir(CWD, path)?, Vec::new());
            if self.move_chosen(work, &results, &mut losses) {
                return Ok(results);
            }
            gathered.leaves_stock = false;
            if merge(&slot, name, &parent, WORK.as_ref(), tree::DEPTH).is_err() {
                gathered.notes.extend(losses);
                return Ok(results);
            }
        }
        // One rename also takes along the folders of other accounts, which could not be moved singly.
        rename(&parent, WORK.as_ref(), &slot, name)?;
        gathered.leaves_stock = false;
        self.open(CWD, path)?.ok_or(ErrorKind::NotFound.into())
    }

    /// Moves what is chosen outside the working directory to a folder of its own, under a name that is free.
    fn move_stray(&self, area: &mut Area, results: &File, notes: &mut Vec<Note>) -> io::Result<()> {
        let Some(folder) = area.folder.filter(|_| !area.choice.is_empty()) else { return Ok(()) };
        let is_free = |name: &PathBuf| statat(results, name, AtFlags::SYMLINK_NOFOLLOW).is_err();
        area.name = places(folder.results_name().as_ref()).find(is_free).ok_or(ErrorKind::AlreadyExists)?;
        let dir = make_folder(results, area.name.as_os_str(), self.tenant.folder_mode(), self.owner)?;
        notes.push(folder.note(quote(&area.name)));
        self.move_chosen(area, &dir, notes);
        Ok(())
    }

    /// Returns whether all of it has moved. What has is kept either way.
    fn move_chosen(&self, area: &Area, to: &File, notes: &mut Vec<Note>) -> bool {
        let loss = match move_out(&area.choice, &area.dir, to, self.owner) {
            Ok(stuck) => stuck.first().map(|(path, error)| not_kept(&area.name.join(path), error)),
            Err(error) => Some(not_kept(&area.name.join("."), &error)),
        };
        let is_whole = loss.is_none();
        notes.extend(loss);
        is_whole
    }

    /// The first chosen link that leads to data in `TMPDIR`, as its area's position and its path there.
    fn link_to_temporary_file(&self, areas: &[Area], links: &Links) -> Option<(usize, PathBuf)> {
        areas.iter().enumerate().find_map(|(position, area)| {
            let mut found = area.links_through_slot(links).into_iter();
            let (link, _) = found.find(|(_, target)| target.starts_with(TMP) && self.holds_data(target))?;
            Some((position, link))
        })
    }

    /// Makes the links that lead to one of the job's files by way of the slot lead to it among the results.
    fn mend_links(&self, areas: &[Area], links: &Links, results: &File, notes: &mut Vec<Note>) {
        let mut first_loss = None;
        for area in areas {
            for (link, target) in area.links_through_slot(links) {
                let moved = area.name.join(link);
                if !target.starts_with(TMP)
                    && let Some(target) = areas.iter().find_map(|area| area.place_of(&target))
                    && let Err(error) = relink(results, &moved, &relative_text(&moved, &target), self.owner)
                {
                    first_loss.get_or_insert(not_kept(&moved, &error));
                }
            }
        }
        notes.extend(first_loss);
    }

    /// Whether there is a file, or a folder that is not empty, at this path in the slot.
    fn holds_data(&self, path: &Path) -> bool {
        let Ok(mut dir) = tree::open_dir(CWD, &self.path) else { return false };
        for name in path {
            match tree::open_dir(&dir, name) {
                Ok(inner) => dir = inner,
                Err(_) => {
                    let found = tree::pin(&dir, name).and_then(|pinned| pinned.metadata());
                    return found.is_ok_and(|found| !tree::is_leftover(&found));
                }
            }
        }
        !tree::names(&dir).is_ok_and(|names| names.is_empty())
    }
}

impl Area {
    /// By their paths in the slot.
    fn chosen(&self) -> impl Iterator<Item = PathBuf> {
        self.choice.paths.iter().map(|path| self.at.join(path))
    }

    /// The chosen links that would break if they were moved: each one's path here, and its target's in the slot.
    fn links_through_slot(&self, links: &Links) -> Vec<(PathBuf, PathBuf)> {
        let mut found = Vec::new();
        for chosen in self.chosen() {
            for (link, text) in links.within(&chosen) {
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

    /// Where a path in the slot is among the results, if it lies in this area and the area is there.
    fn place_of(&self, path: &Path) -> Option<PathBuf> {
        let inner = path.strip_prefix(&self.at).ok()?;
        (self.folder.is_none() || !self.choice.is_empty()).then(|| self.name.join(inner))
    }
}

fn remarks(work: &Choice) -> Vec<Note> {
    let mut notes = Vec::new();
    if let Some((pattern, others)) = work.unmatched.split_first() {
        notes.push(Note::PatternUnmatched { pattern: quote(pattern.as_ref()), others: others.len() as u32 });
    }
    if work.too_deep {
        notes.push(Note::FilesTooDeep { depth: tree::DEPTH as u32 });
    }
    notes
}

pub(super) fn not_kept(path: &Path, cause: &dyn std::fmt::Display) -> Note {
    Note::FileNotKept { path: quote(path), cause: cause.to_string() }
}

fn quote(path: &Path) -> String {
    path.to_string_lossy().chars().take(QUOTED_CHARS).collect()
}
