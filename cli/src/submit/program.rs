//! Finds the program that a job runs, or reads its script.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use common::{BadJob, limits};
use runner::ProgramSearch::{Found, NotExecutable, NotFound};

/// Finds the program as a shell in `dir` would, with `search` as its `PATH`. An error says what the user can do.
pub fn find(name: &str, search: &OsStr, dir: &Path) -> Result<PathBuf> {
    let has_path = name.contains('/');
    let found = runner::find_program(name.as_ref(), search, Some(dir)).map_err(|hung| {
        anyhow!("cannot look for the program {name:?}: {hung}: submit it again once the mount works")
    })?;
    match found {
        Found(program) => Ok(program),
        NotExecutable(file) => {
            bail!("{file:?} is not executable: `chmod +x` it, or leave out `--` to send it as a script")
        }
        NotFound if has_path && dir.join(name).is_dir() => bail!("{name:?} is a directory: name a program"),
        NotFound if name.starts_with('/') => bail!("the program {name:?} was not found: check its path"),
        NotFound if has_path => {
            bail!("the program {name:?} was not found in {}: check its path", dir.display())
        }
        NotFound if dir.join(name).is_file() => {
            bail!("the program {name:?} was not found on your PATH: write ./{name} for the file here")
        }
        NotFound if name.contains(' ') => bail!(
            "the program {name:?} was not found on your PATH: no shell reads the command, so drop the quotes \
             or use `sh -c`"
        ),
        NotFound => {
            bail!("the program {name:?} was not found on your PATH: check its name, or give its full path")
        }
    }
}

/// Reads a script as text, without the marks that an editor on Windows leaves.
pub fn read_script(path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(limits::SCRIPT_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow!(
                "the script {path:?} was not found: check its path, or put `--` before it if it is a program"
            )
        }
        _ => anyhow!("cannot read the script {path:?}: {error}: name a text file that you can read"),
    })?;
    ensure!(!bytes.contains(&0), "{path:?} is not a text script: put `--` before it to run it as a program");
    ensure!(bytes.len() <= limits::SCRIPT_BYTES, BadJob::ScriptSize);
    api::text::decode(bytes).map_err(|error| anyhow!("the script {path:?} {error}"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_first_executable_on_the_path_is_found_and_stays_a_link() {
        let temp = tempfile::tempdir().unwrap();
        let dir = temp.path();
        fs::create_dir(dir.join("venv")).unwrap();
        fs::write(dir.join("python"), "").unwrap();
        std::os::unix::fs::symlink("/bin/sh", dir.join("venv/python")).unwrap();

        assert_eq!(find("python", ".:venv".as_ref(), dir).unwrap(), dir.join("venv/python"));
        assert_eq!(find("./venv/python", "".as_ref(), dir).unwrap(), dir.join("venv/python"));
        let refusal = |name| find(name, "nowhere".as_ref(), dir).unwrap_err().to_string();
        assert!(refusal("./python").contains("not executable"));
        assert!(refusal("python").contains("write ./python"));
        assert!(refusal("").contains("not found"));
    }

    #[test]
    fn a_script_saved_on_windows_reads_as_the_clean_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}#!/bin/sh\r\necho hi\r\n").unwrap();
        assert_eq!(read_script(file.path().to_str().unwrap()).unwrap(), "#!/bin/sh\necho hi\n");
    }
}
