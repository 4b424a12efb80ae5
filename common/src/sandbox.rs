//! How well a machine can confine guests.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::cause::{CauseText, NoSandbox};
use crate::{SiteName, limits};

/// The sandbox that a machine gives to guests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sandbox {
    /// A guest has a root, processes and a network of its own.
    Full,
    /// The system refused namespaces, with this error. A guest is confined by Landlock and seccomp alone.
    Plain {
        no_namespaces: CauseText,
    },
    None(NoSandbox),
}

/// The kind of sandbox in which a site runs other sites' jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SandboxKind {
    Full,
    Plain,
    None,
    /// The site has not said, as no site of release 0.1.0 does.
    #[default]
    #[serde(other)]
    Unknown,
}

/// What a site tells the grid about its sandbox. It is only shown to users: the site checks each offer itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxProfile {
    pub kind: SandboxKind,
    /// The sites whose jobs it takes although it has no sandbox. A site with a sandbox does not say whom it trusts.
    trusted: Vec<SiteName>,
}

impl Sandbox {
    pub fn kind(&self) -> SandboxKind {
        match self {
            Self::Full => SandboxKind::Full,
            Self::Plain { .. } => SandboxKind::Plain,
            Self::None(_) => SandboxKind::None,
        }
    }
}

impl SandboxProfile {
    pub fn new(kind: SandboxKind, trusted: &[SiteName]) -> Self {
        let listed = if kind == SandboxKind::None { limits::LISTED_TRUSTED_SITES } else { 0 };
        Self { kind, trusted: trusted.iter().take(listed).cloned().collect() }
    }

    /// Whether the site is sure to refuse every job of `origin`. A full list may have been cut short.
    pub fn refuses(&self, origin: &SiteName) -> bool {
        self.kind == SandboxKind::None
            && self.trusted.len() < limits::LISTED_TRUSTED_SITES
            && !self.trusted.contains(origin)
    }

    pub fn is_within_limits(&self) -> bool {
        self.trusted.len() <= limits::LISTED_TRUSTED_SITES
    }
}

impl fmt::Display for SandboxKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "full",
            Self::Plain => "plain",
            Self::None => "none",
            Self::Unknown => "unknown",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SiteProfile;

    #[test]
    fn only_a_site_without_a_sandbox_refuses_and_only_those_that_it_is_known_not_to_trust() {
        let names: Vec<SiteName> =
            (0..=limits::LISTED_TRUSTED_SITES).map(|number| format!("s{number}").parse().unwrap()).collect();
        let last = names.last().unwrap();
        let few = SandboxProfile::new(SandboxKind::None, &names[..1]);
        assert!(few.refuses(last) && !few.refuses(&names[0]));
        let many = SandboxProfile::new(SandboxKind::None, &names);
        assert!(many.is_within_limits() && !many.refuses(last));
        let plain = SandboxProfile::new(SandboxKind::Plain, &names[..1]);
        assert!(plain.trusted.is_empty() && !plain.refuses(last));
    }

    #[test]
    fn the_sandbox_of_an_earlier_or_a_later_release_is_unknown() {
        let mut stored = serde_json::to_value(SiteProfile::default()).unwrap();
        stored.as_object_mut().unwrap().remove("sandbox").unwrap();
        assert_eq!(serde_json::from_value::<SiteProfile>(stored).unwrap().sandbox.kind, SandboxKind::Unknown);
        assert_eq!(serde_json::from_str::<SandboxKind>(r#""virtual""#).unwrap(), SandboxKind::Unknown);
    }
}
