//! The paths that a guest may read and write, apart from its own directories.

use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use crate::hung_mounts::MAX_LINK_HOPS;
use crate::{Confinement, KeeperDirs, account, check_mounts};

/// The paths that every guest may read. Links among them are followed, since `resolv.conf` often leads into `/run`.
pub(crate) const SYSTEM_PATHS: [&str; 15] = [
    "/bin",
    "/etc",
    "/etc/resolv.conf",
    "/gnu/store",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/opt",
    "/proc",
    "/sbin",
    "/snap",
    "/sys",
    "/usr",
];

static SYSTEM: LazyLock<Vec<PathBuf>> = LazyLock::new(|| outermost(resolve_all(SYSTEM_PATHS)));

static SYSTEM_LINKS: LazyLock<Vec<(PathBuf, PathBuf)>> = LazyLock::new(|| {
    let dirs = SYSTEM_PATHS.map(Path::new).into_iter().filter(|path| mount_answers(path) && path.is_dir());
    dirs.flat_map(links_on_the_way).collect()
});

static HOMES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let mut homes = resolve_all(env::var_os("HOME").into_iter().chain(account::own_home().map(Into::into)));
    // Service accounts have homes such as `/` and `/usr/sbin`, which are nobody's private files.
    let programs = resolve_all(["/bin", "/sbin", "/usr/bin", "/usr/sbin"]);
    homes.retain(|home| !programs.iter().any(|path| path.starts_with(home)));
    homes
});

/// The paths that a guest may use, and those that are hidden from it. All are free of links.
pub(crate) struct AllowedPaths {
    shared: Vec<PathBuf>,
    aliases: Vec<PathBuf>,
    /// The site's state and the jobs' directories, which not even sharing opens.
    secret: Vec<PathBuf>,
}

impl AllowedPaths {
    pub fn new(dirs: &KeeperDirs, confinement: &Confinement) -> Self {
        let mut secret = resolve_all(dirs.scratches());
        secret.push(dirs.state().to_owned());
        // A guest could swap a shared path that lies inside another for a link to anywhere.
        let mut shared = outermost(resolve_all(outermost(confinement.shared.clone())));
        shared.retain(|path| mount_answers(path) && !secret.iter().any(|secret| path.starts_with(secret)));
        Self { shared, aliases: confinement.aliases.clone(), secret: outermost(secret) }
    }

    /// Whether the guest has the whole of `path`, which must be free of links.
    pub fn allows(&self, path: &Path, write: bool) -> bool {
        let within = |roots: &[PathBuf]| roots.iter().any(|root| path.starts_with(root));
        let touches = |hidden: &[PathBuf]| within(hidden) || hidden.iter().any(|hole| hole.starts_with(path));
        !touches(&self.secret) && (within(&self.shared) || !write && within(&SYSTEM) && !touches(&HOMES))
    }

    /// Whether `path` is out of the guest's reach. This judges by the name alone, so the answer tells nothing of what
    /// is there.
    pub fn hides(&self, path: &Path) -> bool {
        let within = |roots: &[PathBuf]| roots.iter().any(|root| path.starts_with(root));
        let system = SYSTEM_PATHS.iter().any(|root| path.starts_with(root)) && !within(&HOMES);
        !system && !within(&self.shared) && !within(&self.aliases)
    }

    pub fn readable(&self) -> impl Iterator<Item = PathBuf> {
        let holes = [&self.secret[..], &HOMES].concat();
        SYSTEM
            .iter()
            .filter(|root| mount_answers(root))
            .flat_map(move |root| paths_except(root.clone(), &holes))
    }

    pub fn writable(&self) -> impl Iterator<Item = PathBuf> {
        self.shared.iter().flat_map(|root| paths_except(root.clone(), &self.secret))
    }

    pub fn shared(&self) -> &[PathBuf] {
        &self.shared
    }

    /// The paths that a guest must not see, even where they lie in one that it may. Sharing a home opens it.
    pub fn hidden(&self) -> impl Iterator<Item = &PathBuf> {
        let is_shared = |home: &PathBuf| self.shared.iter().any(|root| home.starts_with(root));
        HOMES.iter().filter(move |home| !is_shared(home)).chain(&self.secret)
    }

    /// The links outside its paths that a guest has too: those at the top of the file system, and those on the way to
    /// the system's paths and the shared ones. Each comes with its text.
    pub fn links(&self) -> Vec<(PathBuf, PathBuf)> {
        let top = fs::read_dir("/").into_iter().flatten().flatten();
        let top = top.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
        let mut links: Vec<_> = SYSTEM_LINKS.clone();
        links.extend(top.flat_map(|entry| links_on_the_way(&entry.path())));
        links.extend(self.aliases.iter().flat_map(|alias| links_on_the_way(alias)));
        links
    }

    /// Whether a guest with a root of its own has every link on the way to `path`.
    pub fn has_links_to(&self, path: &Path) -> bool {
        let mut outside = links_on_the_way(path);
        outside.retain(|(link, _)| !self.allows(link, false));
        outside.is_empty() || {
            let known = self.links();
            outside.iter().all(|link| known.contains(link))
        }
    }
}

/// The system's directories, free of links. Those whose mounts hang are left out.
pub(super) fn system_roots() -> impl Iterator<Item = &'static PathBuf> {
    // The one file among them is the target of `/etc/resolv.conf`.
    SYSTEM.iter().filter(|root| mount_answers(root) && root.is_dir())
}

/// The links that are passed in following an absolute path, each by a path that is free of links, with its text.
pub(super) fn links_on_the_way(path: &Path) -> Vec<(PathBuf, PathBuf)> {
    let (mut links, mut reached, mut rest) = (Vec::new(), PathBuf::new(), path.to_owned());
    while links.len() < MAX_LINK_HOPS {
        let mut components = rest.components();
        let Some(component) = components.next() else { break };
        let mut after = components.as_path().to_owned();
        if component == Component::ParentDir {
            reached.pop();
        } else {
            reached.push(component);
        }
        if !mount_answers(&reached) {
            break;
        }
        if let Ok(text) = fs::read_link(&reached) {
            after = text.join(after);
            links.push((reached.clone(), text));
            reached.pop();
        }
        rest = after;
    }
    links
}

/// Landlock can only grant, so a tree with a hole in it becomes all that lies beside the way to the hole.
fn paths_except(root: PathBuf, holes: &[PathBuf]) -> Vec<PathBuf> {
    if holes.iter().any(|hole| root.starts_with(hole)) {
        return Vec::new();
    }
    if !holes.iter().any(|hole| hole.starts_with(&root)) {
        return vec![root];
    }
    let entries = fs::read_dir(&root).into_iter().flatten().flatten();
    entries.flat_map(|entry| paths_except(entry.path(), holes)).collect()
}

/// A guest does without a path whose mount hangs, so that one such path does not hold up every guest.
fn mount_answers(path: &Path) -> bool {
    check_mounts(path).is_ok()
}

/// A path whose mount hangs is taken as it is.
fn resolve_all(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Vec<PathBuf> {
    let resolve =
        |path: &Path| if mount_answers(path) { fs::canonicalize(path).ok() } else { Some(path.into()) };
    paths.into_iter().filter_map(|path| resolve(path.as_ref())).collect()
}

fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}
