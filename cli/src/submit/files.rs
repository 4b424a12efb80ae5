//! Which of the submitter's files a job names, and what they are called in a fresh directory.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use api::Input;

use super::utf8;

/// Every task gets every input, so past this many the user should choose what travels.
const MAX_UNDECLARED_INPUTS: usize = 100;
/// This many words are looked up one by one. For more, it is quicker to list the directory.
const MAX_SINGLE_LOOKUPS: usize = 2_000;
/// A directory with more entries is not listed.
const MAX_LISTED_ENTRIES: usize = 100_000;

/// What a job in a fresh directory starts with, and what it sends home.
#[derive(Debug, Default)]
pub struct JobFiles {
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
}

impl JobFiles {
    /// Reads the values of `--input` and `--output`.
    pub fn declared(here: &Path, inputs: &[PathBuf], outputs: &[PathBuf]) -> Result<Self> {
        let output = |given: &PathBuf| {
            let name = relative_to(here, given).with_context(|| {
                format!(
                    "{given:?} is outside the job's directory: give --output a path that the job writes there"
                )
            })?;
            utf8(name.as_os_str())
        };
        let mut outputs = outputs.iter().map(output).collect::<Result<Vec<_>>>()?;
        // `--output .` is everything.
        if outputs.iter().any(String::is_empty) {
            outputs.clear();
        }
        Ok(Self { inputs: inputs.iter().map(|given| input(here, given)).collect::<Result<_>>()?, outputs })
    }

    /// Whether a path that is relative to `here` leads to the same file in the job's directory.
    pub fn has_input(&self, here: &Path, path: &str) -> bool {
        normalize_inside(Path::new(path)).is_some_and(|name| {
            self.inputs
                .iter()
                .any(|input| name.starts_with(&input.name) && input.source == here.join(&input.name))
        })
    }

    /// Adds to the inputs the files that `words` name and the user did not declare. Returns notices for the user.
    pub fn add_named_inputs<'a>(
        &mut self,
        here: &Path,
        words: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<String>> {
        let declared = self.names();
        let mut added = BTreeSet::new();
        let mut first_folder = None;
        for word in existing_paths(here, words) {
            let Some(name) = normalize_inside(Path::new(word)) else {
                let Some(last) = Path::new(word).file_name() else { continue };
                bail!(
                    "the job names {word:?}, which is outside the fresh directory that it runs in: \
                     give it as --input, and call it {last:?} in the command"
                );
            };
            let holds_declared =
                declared.range(name.clone()..).next().is_some_and(|path| path.starts_with(&name));
            if name == Path::new("") || holds_declared || name.ancestors().any(|path| declared.contains(path))
            {
                continue;
            }
            // A folder is not added, since it may be huge, or may only be where the job writes.
            if here.join(&name).is_file() {
                added.insert(name);
            } else {
                first_folder.get_or_insert(word);
            }
            ensure!(
                added.len() <= MAX_UNDECLARED_INPUTS,
                "the job names over {MAX_UNDECLARED_INPUTS} files here that are not among its inputs, such as {word:?}: \
                 give their folder as --input, or run in place with only `--workdir .`"
            );
        }
        let sent = added.first().map(|first| match added.len() - 1 {
            0 => format!("the job names {first:?}, so that travels with it as an --input"),
            more => format!("the job names {first:?} and {more} more, so those travel with it as --input"),
        });
        self.inputs.extend(added.into_iter().map(|name| Input { source: here.join(&name), name }));
        Ok(sent.into_iter().chain(first_folder.map(not_found)).collect())
    }

    /// Points out a file that a script or `sh -c` seems to want and will not find. It is a guess, since
    /// the job may as well write that file.
    pub fn missing_file_notice<'a>(
        &self,
        here: &Path,
        texts: impl Iterator<Item = &'a str>,
    ) -> Option<String> {
        let declared = self.names();
        let code = texts.flat_map(str::lines).filter(|line| !line.trim_start().starts_with('#'));
        let words =
            code.flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'`;|&<()=".contains(c)));
        let mut previous_word = "";
        words.filter(|word| !word.is_empty()).find_map(|word| {
            let path = Path::new(word);
            let is_written = previous_word.ends_with('>');
            previous_word = word;
            if is_written || !here.join(path).is_file() {
                return None;
            }
            let is_declared = |name: &Path| name.ancestors().any(|path| declared.contains(path));
            match normalize_inside(path) {
                Some(name) => (!is_declared(&name)).then(|| not_found(word)),
                None => self.inputs.iter().find_map(|input| {
                    let name: PathBuf =
                        input.name.join(path.strip_prefix(&input.source).ok()?).components().collect();
                    Some(format!(
                        "the job names {word:?}, which other sites may not have: call its copy {name:?}"
                    ))
                }),
            }
        })
    }

    fn names(&self) -> BTreeSet<PathBuf> {
        let inputs = self.inputs.iter().map(|input| input.name.clone());
        inputs.chain(self.outputs.iter().map(PathBuf::from)).collect()
    }
}

/// Returns the first word that is a relative path to something that exists. A fresh directory would not have it.
pub fn first_existing_path<'a>(here: &Path, words: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    existing_paths(here, words).next()
}

fn not_found(word: &str) -> String {
    format!(
        "the job names {word:?}, which it will not find in its fresh directory unless you add it with --input"
    )
}

/// A word may be a path, or end with one as in `--file=data.csv`.
fn path_candidates(word: &str) -> impl Iterator<Item = &str> {
    [word].into_iter().chain(word.split_once('=').map(|(_, value)| value))
}

/// Returns the relative paths among the words that lead from `here` to something that exists.
fn existing_paths<'a>(here: &Path, words: impl Iterator<Item = &'a str>) -> impl Iterator<Item = &'a str> {
    let mut listing = None;
    words.flat_map(path_candidates).enumerate().filter_map(move |(count, word)| {
        if count == MAX_SINGLE_LOOKUPS {
            listing = list_names(here);
        }
        let may_exist = match Path::new(word).components().find(|part| *part != Component::CurDir) {
            Some(Component::Normal(first)) => listing.as_ref().is_none_or(|names| names.contains(first)),
            Some(Component::RootDir) => false,
            _ => !word.is_empty(),
        };
        (may_exist && here.join(word).exists()).then_some(word)
    })
}

fn list_names(dir: &Path) -> Option<HashSet<OsString>> {
    let names = dir.read_dir().ok()?.take(MAX_LISTED_ENTRIES).map(|entry| Some(entry.ok()?.file_name()));
    names.collect::<Option<HashSet<_>>>().filter(|names| names.len() < MAX_LISTED_ENTRIES)
}

/// An input under `here` keeps its path in the job's directory, and any other goes by its last name.
fn input(here: &Path, given: &Path) -> Result<Input> {
    let source: PathBuf = here.join(given).components().collect();
    utf8(source.as_os_str())?;
    let last = || {
        source
            .file_name()
            .map(PathBuf::from)
            .or_else(|| Some(source.canonicalize().ok()?.file_name()?.into()))
    };
    let name = relative_to(here, given).or_else(last);
    let name =
        name.with_context(|| format!("{given:?} has no name to go by: give --input a file or folder in it"))?;
    Ok(Input { source, name })
}

/// Returns a path under `here` as a relative one. It need not exist, and may reach `here` through links, as
/// `$PWD` does.
fn relative_to(here: &Path, given: &Path) -> Option<PathBuf> {
    normalize_inside(given).or_else(|| {
        let path = here.join(given);
        let start = path.ancestors().find(|dir| dir.canonicalize().is_ok_and(|dir| dir == here))?;
        normalize_inside(path.strip_prefix(start).ok()?)
    })
}

/// Removes `.` and `..` from a relative path. Returns `None` if it leaves the directory that it starts in.
fn normalize_inside(path: &Path) -> Option<PathBuf> {
    let mut name = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(part) => name.push(part),
            Component::CurDir => {}
            Component::ParentDir if name.pop() => {}
            _ => return None,
        }
    }
    Some(name)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// `project` holds `train.py` and `data/a.csv`, and has `far.csv` and a link to itself beside it.
    fn project() -> (tempfile::TempDir, PathBuf) {
        let root = tempfile::tempdir().unwrap();
        let here = root.path().canonicalize().unwrap().join("project");
        fs::create_dir_all(here.join("data")).unwrap();
        for name in ["train.py", "data/a.csv", "../far.csv"] {
            fs::write(here.join(name), "").unwrap();
        }
        std::os::unix::fs::symlink(&here, root.path().join("link")).unwrap();
        (root, here)
    }

    #[test]
    fn an_input_under_this_directory_keeps_its_path_and_any_other_its_last_name() {
        let (root, here) = project();
        let name = |given: &Path| input(&here, given).unwrap().name.into_os_string();
        for given in ["./data/a.csv", "../project/data/a.csv"] {
            assert_eq!(name(given.as_ref()), "data/a.csv");
        }
        assert_eq!(name(&root.path().join("link/data/unmade")), "data/unmade");
        assert_eq!(["data/", ".", "../far.csv"].map(|given| name(given.as_ref())), ["data", "", "far.csv"]);
        assert!(input(&here, "/".as_ref()).is_err());
    }

    #[test]
    fn a_word_that_leads_to_a_file_here_is_found() {
        let (_root, here) = project();
        let first = |line: &'static str| first_existing_path(&here, line.split(' '));
        assert_eq!(first("-u train.py"), Some("train.py"));
        assert_eq!(first("--file=train.py"), Some("train.py"));
        assert_eq!(first("/etc  --key= new.csv"), None);
    }

    #[test]
    fn a_script_that_will_miss_a_file_is_pointed_out() {
        let (_root, here) = project();
        let files = JobFiles::declared(&here, &["data".into()], &[]).unwrap();
        let missing_file_notice = |text: &str| files.missing_file_notice(&here, [text].into_iter());
        assert!(missing_file_notice("x=$(python train.py)").unwrap().contains("--input"));
        assert!(
            missing_file_notice(&format!("wc {}/data/a.csv", here.display()))
                .unwrap()
                .ends_with("\"data/a.csv\"")
        );
        assert_eq!(missing_file_notice("# train.py\n/bin/sh data/a.csv > train.py"), None);
    }

    #[test]
    fn an_undeclared_file_travels_and_an_undeclared_folder_is_pointed_out() {
        let (_root, here) = project();
        let add_named_inputs = |declared: &str, line: &str| {
            let mut files = JobFiles::declared(&here, &[declared.into()], &[])?;
            files
                .add_named_inputs(&here, line.split(' '))
                .map(|notices| (files.inputs.len(), notices.concat()))
        };
        assert_eq!(add_named_inputs("data", "data/a.csv .").unwrap(), (1, String::new()));
        assert_eq!(add_named_inputs("data/a.csv", "data").unwrap(), (1, String::new()));
        assert_eq!(add_named_inputs("data", "train.py ./train.py").unwrap().0, 2);
        assert!(add_named_inputs("train.py", "data").unwrap().1.contains("will not find"));
        assert!(
            add_named_inputs("../far.csv", "../far.csv")
                .unwrap_err()
                .to_string()
                .contains("call it \"far.csv\"")
        );
    }
}
