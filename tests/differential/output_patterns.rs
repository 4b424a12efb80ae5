//! Seeded `--output` patterns. Each knows what it should match, so the test does not share gridlb's matcher.

use std::path::Path;

use fastrand::Rng;

use crate::case::pick;

pub enum Output {
    Path(String),
    /// `FOLDER/*`
    AllIn(String),
    /// `*.EXTENSION`
    AtTop {
        extension: String,
    },
    /// `**/*.EXTENSION`
    Anywhere {
        extension: String,
    },
}

/// Patterns for some of the paths that a command has `written`, with a rare typing mistake. Most seeds give none.
pub fn choose(seed: u64, written: &[&Path]) -> Vec<Output> {
    let mut rng = Rng::with_seed(seed);
    let paths: Vec<&str> = written.iter().filter_map(|path| path.to_str()).collect();
    if paths.is_empty() || rng.u8(..3) > 0 {
        return Vec::new();
    }
    let mut outputs = Vec::new();
    for _ in 0..rng.u8(1..=3) {
        let path = pick(&mut rng, &paths);
        let extension = Path::new(path).extension().map(|extension| extension.to_string_lossy().into_owned());
        outputs.push(match (rng.u8(..8), extension, path.split_once('/')) {
            (0, ..) => Output::Path("mistyped.out".into()),
            (1 | 2, Some(extension), _) => Output::Anywhere { extension },
            (3, Some(extension), None) => Output::AtTop { extension },
            (3 | 4, _, Some((folder, _))) => Output::Path(folder.into()),
            (5, _, Some((folder, _))) => Output::AllIn(folder.into()),
            _ => Output::Path(path.into()),
        });
    }
    outputs
}

impl Output {
    pub fn text(&self) -> String {
        let escape = |name: &str| name.replace('[', "[[]").replace('*', "[*]").replace('?', "[?]");
        match self {
            Self::Path(path) => escape(path),
            Self::AllIn(folder) => format!("{}/*", escape(folder)),
            Self::AtTop { extension } => format!("*.{}", escape(extension)),
            Self::Anywhere { extension } => format!("**/*.{}", escape(extension)),
        }
    }

    pub fn matches(&self, path: &Path) -> bool {
        let has = |extension| path.to_string_lossy().ends_with(&format!(".{extension}"));
        match self {
            Self::Path(own) => path == Path::new(own),
            Self::AllIn(folder) => path.parent() == Some(Path::new(folder)),
            Self::AtTop { extension } => has(extension) && path.iter().count() == 1,
            Self::Anywhere { extension } => has(extension),
        }
    }
}
