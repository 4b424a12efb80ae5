//! Chooses the sites at which a reservation holds cores.

use std::collections::BTreeSet;

use common::{SiteId, SiteName};

use crate::Site;

/// Why a site that a reservation names cannot take part.
pub enum SiteChoiceError {
    /// The grid has no site of this name.
    Unknown(SiteName),
    Unreachable(SiteName),
}

/// The sites in `names`, or this site if there are none. Another site's cores are held only if it is named.
pub fn choose_sites(site: &Site, names: &[SiteName]) -> Result<BTreeSet<SiteId>, SiteChoiceError> {
    if names.is_empty() {
        return Ok([site.id()].into());
    }
    let mut chosen = BTreeSet::new();
    for name in names {
        chosen.insert(site.roster().find(name).ok_or_else(|| SiteChoiceError::Unknown(name.clone()))?);
    }
    if let Some(down) = site.members().find(|view| !view.up && chosen.contains(&view.site)) {
        return Err(SiteChoiceError::Unreachable(down.member.name.clone()));
    }
    Ok(chosen)
}
