//! Plans a guest's root: which of the host's paths appear in it, and how.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::sandbox::SandboxSpec;
use crate::sandbox::allowed_paths::{links_on_the_way, system_roots};

/// The directories that show the sandbox's private directory in place of the host's.
pub(crate) const TEMPORARY_DIRS: [&str; 2] = ["/tmp", "/var/tmp"];
/// The directories that init mounts anew before any layer.
const KERNEL_DIRS: [&str; 3] = ["/dev", "/proc", "/sys"];
const SHM: &str = "/dev/shm";

/// What appears at one path of a guest's root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Layer {
    /// The host's tree at the same path.
    ReadOnly,
    Writable,
    /// The host's directory at this other path, which the guest may write.
    Private(OsString),
    /// A read-only directory that holds only the way to the layers below it.
    Empty,
    /// A symbolic link with this text.
    Link(OsString),
}

/// The plan of a guest's root.
#[derive(Serialize, Deserialize)]
pub(super) struct RootLayout {
    /// Each comes after the layers that it lies in.
    layers: Vec<(OsString, Layer)>,
    /// The directories that are there only as the way to a layer. A guest may not list them, or a program that
    /// looked for files in one would take it for empty.
    pub passages: Vec<OsString>,
}

impl RootLayout {
    pub fn for_guest(spec: &SandboxSpec) -> Self {
        let mut layers = Layers::of_system();
        for dir in TEMPORARY_DIRS.map(Path::new) {
            // The host's may be a link, as where `/var/tmp` leads to `/tmp`.
            layers.set(&fs::canonicalize(dir).unwrap_or(dir.into()), Layer::Private(spec.private_dir.into()));
        }
        for path in spec.allowed_paths.shared() {
            layers.share(path);
        }
        for path in spec.allowed_paths.hidden() {
            layers.hide(path);
        }
        layers.set(spec.run_dir, Layer::Writable);
        let own = TEMPORARY_DIRS.map(Path::new).into_iter().chain([spec.tmpdir]);
        for (link, text) in spec.allowed_paths.links().into_iter().chain(own.flat_map(links_on_the_way)) {
            layers.link(&link, text);
        }
        layers.finish()
    }

    pub fn for_probe() -> Self {
        Layers::of_system().finish()
    }

    pub fn layers(&self) -> impl Iterator<Item = (&Path, &Layer)> {
        self.layers.iter().map(|(path, layer)| (Path::new(path), layer))
    }

    pub fn writable(&self) -> impl Iterator<Item = &Path> {
        self.layers()
            .filter(|(_, layer)| matches!(layer, Layer::Writable | Layer::Private(_)))
            .map(|(path, _)| path)
    }
}

/// A layout in the making. Paths sort by their components, so each comes after its ancestors.
#[derive(Default)]
struct Layers(BTreeMap<PathBuf, Layer>);

impl Layers {
    fn of_system() -> Self {
        let mut layers = Self::default();
        for root in system_roots() {
            layers.set(root, Layer::ReadOnly);
        }
        layers
    }

    fn set(&mut self, path: &Path, layer: Layer) {
        let is_kernels = KERNEL_DIRS.iter().any(|dir| path.starts_with(dir)) && !path.starts_with(SHM);
        if !is_kernels {
            self.0.insert(path.into(), layer);
        }
    }

    /// The innermost layer at or above `path`.
    fn holder<'a>(&self, path: &'a Path) -> Option<(&'a Path, &Layer)> {
        path.ancestors().find_map(|above| Some((above, self.0.get(above)?)))
    }

    fn share(&mut self, path: &Path) {
        self.0.retain(|inner, _| !inner.starts_with(path));
        if path.parent().is_some() {
            return self.set(path, Layer::Writable);
        }
        // The root itself stays the guest's own.
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.set(&entry.path(), Layer::Writable);
            }
        }
    }

    fn hide(&mut self, path: &Path) {
        match self.holder(path) {
            Some((_, Layer::ReadOnly)) => {}
            Some((shared, Layer::Writable)) => {
                // A mount point cannot be renamed. Otherwise a guest could move the secret to where the next sandbox
                // does not hide it.
                for between in path.ancestors().skip(1).take_while(|above| above.starts_with(shared)) {
                    self.set(between, Layer::Writable);
                }
            }
            _ => return,
        }
        self.set(path, Layer::Empty);
    }

    fn link(&mut self, link: &Path, text: PathBuf) {
        if !matches!(self.holder(link), Some((_, Layer::ReadOnly | Layer::Writable))) {
            self.set(link, Layer::Link(text.into()));
        }
    }

    /// Puts the ways to the layers in `/tmp` and `/dev/shm` out of the guest's reach, so that each stays as it was made.
    fn finish(mut self) -> RootLayout {
        let mut first_steps = Vec::new();
        for path in self.0.keys() {
            let holder = path.parent().and_then(|parent| self.holder(parent));
            let writable_dir = match holder {
                Some((dir, Layer::Private(_))) => dir,
                None if path.starts_with(SHM) => Path::new(SHM),
                _ => continue,
            };
            first_steps
                .extend(path.ancestors().find(|step| step.parent() == Some(writable_dir)).map(PathBuf::from));
        }
        for step in first_steps {
            self.0.entry(step).or_insert(Layer::Empty);
        }
        let is_passage = |path: &&Path| {
            matches!(self.holder(path), None | Some((_, Layer::Empty))) && !Path::new(SHM).starts_with(path)
        };
        let passages: BTreeSet<_> =
            self.0.keys().flat_map(|path| path.ancestors()).filter(is_passage).collect();
        RootLayout {
            passages: passages.into_iter().map(Into::into).collect(),
            layers: self.0.into_iter().map(|(path, layer)| (path.into(), layer)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(layers: Layers) -> Vec<String> {
        layers.finish().layers().map(|(path, layer)| format!("{} {layer:?}", path.display())).collect()
    }

    #[test]
    fn a_secret_in_a_shared_path_is_covered_and_the_way_to_it_is_pinned() {
        let mut layers = Layers::default();
        layers.share("/lab".as_ref());
        layers.hide("/lab/ada/state".as_ref());
        layers.hide("/home/ada".as_ref());
        layers.set("/lab/ada/state/run".as_ref(), Layer::Writable);
        let expected =
            ["/lab Writable", "/lab/ada Writable", "/lab/ada/state Empty", "/lab/ada/state/run Writable"];
        assert_eq!(listed(layers), expected);
    }

    #[test]
    fn the_way_to_a_layer_in_a_private_directory_is_read_only() {
        let mut layers = Layers::default();
        layers.set("/tmp".as_ref(), Layer::Private("/run".into()));
        layers.share("/tmp/lab/project".as_ref());
        layers.share("/dev/shm/lab/data".as_ref());
        layers.share("/dev/sda".as_ref());
        let expected = [
            "/dev/shm/lab Empty",
            "/dev/shm/lab/data Writable",
            "/tmp Private(\"/run\")",
            "/tmp/lab Empty",
            "/tmp/lab/project Writable",
        ];
        assert_eq!(listed(layers), expected);
    }
}
