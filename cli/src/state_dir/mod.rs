//! Chooses the state directory, and so the site, that a command uses.

mod machine_identity;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use site_agent::StateDir;

pub use self::machine_identity::MachineIdentity;
use self::machine_identity::SiteOwnership;
use crate::output::{self, text};

/// Where the system service keeps its site.
const SYSTEM_DIR: &str = "/var/lib/gridlb";

/// The result of looking for this machine's site in the user's home. Homes are often shared, so each machine has
/// its own directory there.
struct SiteSearch {
    /// The sites that are likeliest to be this machine's. It is empty if all are known to be other machines'.
    sites: Vec<PathBuf>,
    ownership: SiteOwnership,
    /// Where a new site would go.
    new_site_dir: PathBuf,
}

/// Chooses the site that a client command talks to, which may be the system service's. `given` is the value of
/// `--dir`.
pub fn choose(given: Option<PathBuf>) -> Result<PathBuf> {
    if uses_system_site(&given) { Ok(SYSTEM_DIR.into()) } else { own(given) }
}

/// Whether the user names no site and has none, on a machine whose system service has one.
pub fn uses_system_site(given: &Option<PathBuf>) -> bool {
    named(given.clone()).is_none()
        && StateDir::has_site(Path::new(SYSTEM_DIR))
        && !SiteSearch::run().is_ok_and(|search| search.ownership >= SiteOwnership::Likely)
}

/// Chooses the site that this user runs: `--dir`, else `GRIDLB_DIR`, else this machine's directory in the user's
/// home.
pub fn own(given: Option<PathBuf>) -> Result<PathBuf> {
    named(given).map_or_else(|| SiteSearch::run()?.into_dir(), Ok)
}

/// Chooses as [`own`] does, and fails if there is no site there.
pub fn existing(given: Option<PathBuf>) -> Result<PathBuf> {
    let dir = own(given)?;
    if !StateDir::has_site(&dir) {
        bail!("there is no site in {}", text::path(&dir));
    }
    Ok(dir)
}

/// Chooses as [`own`] does, for a start with an invitation. That founds no grid, so it is safe to pass over a site
/// that may be another machine's and make a new one.
pub fn own_or_new(given: Option<PathBuf>) -> Result<PathBuf> {
    if let Some(dir) = named(given) {
        return Ok(dir);
    }
    let search = SiteSearch::run()?;
    if search.ownership >= SiteOwnership::Renamed {
        return search.into_dir();
    }
    if !search.sites.is_empty() {
        output::notice(format!(
            "a join makes a new site: if this machine had one under another name, use `gridlb start --dir` with {}",
            search.list()
        ));
    }
    Ok(search.new_site_dir)
}

fn named(given: Option<PathBuf>) -> Option<PathBuf> {
    given.or_else(|| variable("GRIDLB_DIR")).map(|dir| std::path::absolute(&dir).unwrap_or(dir))
}

impl SiteSearch {
    fn run() -> Result<Self> {
        let (parent, machine) = (parent()?, MachineIdentity::this());
        let usual = parent.join(&machine.host);
        let mut search =
            Self { sites: Vec::new(), ownership: SiteOwnership::Foreign, new_site_dir: usual.clone() };
        if StateDir::has_site(&usual) && machine.ownership_of(&usual) == SiteOwnership::SameName {
            return Ok(Self { sites: vec![usual], ownership: SiteOwnership::SameName, ..search });
        }
        for entry in parent.read_dir().into_iter().flatten().flatten() {
            let dir = entry.path();
            if !StateDir::has_site(&dir) {
                continue;
            }
            let ownership = machine.ownership_of(&dir);
            if ownership > search.ownership {
                search.sites = vec![dir];
                search.ownership = ownership;
            } else if ownership == search.ownership && ownership != SiteOwnership::Foreign {
                search.sites.push(dir);
            }
        }
        search.sites.sort();
        // A directory never moves, so the usual one may belong to a machine that once had this name.
        let mut number = 1;
        while StateDir::has_site(&search.new_site_dir) {
            number += 1;
            search.new_site_dir = parent.join(format!("{}+{number}", machine.host));
        }
        Ok(search)
    }

    fn into_dir(self) -> Result<PathBuf> {
        match (self.sites.as_slice(), self.ownership) {
            ([], _) => Ok(self.new_site_dir),
            (_, SiteOwnership::Unknown) => bail!(
                "cannot tell whether this machine, perhaps under another name, ran the site in {}. If it did, run \
                 `gridlb start --dir` with that directory once, and later commands will find it. If this machine is \
                 new, run `gridlb start --join TOKEN`, with a token from `gridlb invite` at a site of the grid",
                self.list()
            ),
            ([site], _) => Ok(site.clone()),
            _ => bail!("this machine has several sites: give --dir or GRIDLB_DIR as {}", self.list()),
        }
    }

    fn list(&self) -> String {
        self.sites.iter().map(|dir| text::path(dir)).collect::<Vec<_>>().join(" or ")
    }
}

/// The folder that holds a directory for each machine.
fn parent() -> Result<PathBuf> {
    let home =
        || variable("HOME").or_else(|| runner::own_home().map(Into::into)).filter(|home| home.is_absolute());
    let state = variable("XDG_STATE_HOME")
        .filter(|path| path.is_absolute())
        .or_else(|| Some(home()?.join(".local/state")))
        .context("this account has no home directory: choose a state directory with --dir or GRIDLB_DIR")?;
    Ok(state.join("gridlb"))
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
