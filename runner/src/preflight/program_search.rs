//! Finds the file that a program's name stands for, by the rules of `execvp`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use crate::{HungMount, check_mounts};

/// What `execvp` searches when `PATH` is not set.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// The result of looking for a program.
#[derive(Debug, PartialEq, Eq)]
pub enum ProgramSearch {
    Found(PathBuf),
    /// No file of that name may be run. This is the first one that has the name.
    NotExecutable(PathBuf),
    NotFound,
}

/// Finds what `execvp` would run in `dir` for the calling thread's account, with `search` as its `PATH`.
///
/// A name with a slash is a path, and is not searched for. Directories, and files that the account may not run,
/// are passed over. An empty or relative entry of `search` starts at `dir`, and finds nothing without one. Links
/// are left as they are, because a virtual environment's `python` finds its packages by the path that started it.
pub fn find_program(name: &Path, search: &OsStr, dir: Option<&Path>) -> Result<ProgramSearch, HungMount> {
    let has_slash = name.as_os_str().as_bytes().contains(&b'/');
    let folders = if has_slash { vec![PathBuf::new()] } else { std::env::split_paths(search).collect() };
    let mut result = ProgramSearch::NotFound;
    for folder in folders {
        let path: PathBuf = dir.unwrap_or(Path::new("")).join(folder).join(name).components().collect();
        if !path.is_absolute() {
            continue;
        }
        check_mounts(&path)?;
        if !path.is_file() {
            continue;
        }
        if may_execute(&path) {
            return Ok(ProgramSearch::Found(path));
        }
        if result == ProgramSearch::NotFound {
            result = ProgramSearch::NotExecutable(path);
        }
    }
    Ok(result)
}

/// Finds a program on the `PATH` of a job with this environment. `dir` is where the job starts, if that exists yet.
pub fn first_match(
    name: &Path,
    env: &BTreeMap<String, String>,
    dir: Option<&Path>,
) -> Result<Option<PathBuf>, HungMount> {
    Ok(match find_program(name, search_path(env), dir)? {
        ProgramSearch::Found(path) => Some(path),
        ProgramSearch::NotExecutable(_) | ProgramSearch::NotFound => None,
    })
}

pub(super) fn search_path(env: &BTreeMap<String, String>) -> &OsStr {
    env.get("PATH").map_or(DEFAULT_PATH, String::as_str).as_ref()
}

fn may_execute(file: &Path) -> bool {
    match accessat(CWD, file, Access::EXEC_OK, AtFlags::EACCESS) {
        // Before Linux 5.8 only the real user's rights can be asked about.
        Err(Errno::NOSYS) => file.metadata().is_ok_and(|found| found.permissions().mode() & 0o111 != 0),
        answer => answer.is_ok(),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::process::Command;

    use super::ProgramSearch::{Found, NotExecutable, NotFound};
    use super::*;
    use crate::Account;

    /// Each of `.`, `bin` and `linked` has a `tool` that runs. In `text` it may not be run, and in `folder` it is
    /// a directory.
    fn tools() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path();
        for folder in ["bin", "linked", "text", "folder/tool"] {
            fs::create_dir_all(dir.join(folder)).unwrap();
        }
        for file in ["tool", "bin/tool", "linked/tool"] {
            std::os::unix::fs::symlink("/bin/sh", dir.join(file)).unwrap();
        }
        fs::write(dir.join("text/tool"), "").unwrap();
        root
    }

    fn find(name: &str, search: &str, dir: Option<&Path>) -> ProgramSearch {
        find_program(name.as_ref(), search.as_ref(), dir).unwrap()
    }

    #[test]
    fn the_first_file_that_may_be_run_is_found_and_stays_a_link() {
        let root = tools();
        let dir = root.path();
        assert_eq!(find("tool", "none:folder:text:linked:bin", Some(dir)), Found(dir.join("linked/tool")));
        assert_eq!(find("tool", "folder:text", Some(dir)), NotExecutable(dir.join("text/tool")));
        assert_eq!(find("tool", "folder", Some(dir)), NotFound);
        assert_eq!(find("", "bin", Some(dir)), NotFound);
    }

    #[test]
    fn a_name_with_a_slash_is_not_searched_for() {
        let root = tools();
        let dir = root.path();
        assert_eq!(find("./tool", "bin", Some(dir)), Found(dir.join("tool")));
        assert_eq!(find("bin/tool", dir.to_str().unwrap(), Some(&dir.join("text"))), NotFound);
        assert_eq!(find("/bin/sh", "none", None), Found("/bin/sh".into()));
    }

    #[test]
    fn empty_and_relative_entries_start_at_the_directory_if_there_is_one() {
        let root = tools();
        let dir = root.path();
        assert_eq!(find("tool", "text::bin", Some(dir)), Found(dir.join("tool")));
        let search = format!(":bin:{}/linked", dir.display());
        assert_eq!(find("tool", &search, None), Found(dir.join("linked/tool")));
    }

    #[test]
    fn without_a_path_the_systems_folders_are_searched() {
        assert_eq!(first_match("sh".as_ref(), &BTreeMap::new(), None).unwrap(), Some("/bin/sh".into()));
    }

    #[test]
    fn a_program_that_only_others_may_run_is_passed_over() {
        let root = tools();
        let dir = root.path();
        for folder in [".", "text", "bin"] {
            fs::set_permissions(dir.join(folder), Permissions::from_mode(0o755)).unwrap();
        }
        // Only its group may run it. Root may run whatever anyone may, and so searches as a guest.
        fs::set_permissions(dir.join("text/tool"), Permissions::from_mode(0o654)).unwrap();
        let account = rustix::process::geteuid().is_root().then(Account::guest);
        let found = Account::act(account.as_ref(), || find("tool", "text:bin", Some(dir))).unwrap();
        assert_eq!(found, Found(dir.join("bin/tool")));
    }

    #[test]
    fn env_runs_the_same_file() {
        let root = tools();
        let dir = root.path();
        for folder in [".", "bin"] {
            // A shell writes the script, since a file that this process holds open for writing may not be run.
            let write = "rm tool; printf '#!/bin/sh\\necho $0' > tool; chmod +x tool";
            assert!(
                Command::new("sh")
                    .args(["-c", write])
                    .current_dir(dir.join(folder))
                    .status()
                    .unwrap()
                    .success()
            );
        }
        for search in ["folder:text:bin", "text::bin", "", "bin:", "text", "none"] {
            let mut env = Command::new("/usr/bin/env");
            let ran = env.arg("tool").env("PATH", search).current_dir(dir).output().unwrap();
            let by_env = match ran.status.code() {
                Some(0) => Found(dir.join(String::from_utf8_lossy(&ran.stdout).trim())),
                Some(126) => NotExecutable(dir.join("text/tool")),
                _ => NotFound,
            };
            assert_eq!(find("tool", search, Some(dir)), by_env, "{search}");
        }
    }
}
