//! The standing warnings that `gridlb status` shows to the site's owner.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::lock;

/// At most one warning on each subject, such as `disk` or a peer's id.
#[derive(Default)]
pub struct Notices(Mutex<BTreeMap<String, String>>);

impl Notices {
    /// Replaces the notice on a subject. A new text is also logged.
    pub fn set(&self, subject: &str, text: String) {
        let mut notices = lock(&self.0);
        if notices.get(subject) != Some(&text) {
            tracing::warn!("{text}");
            notices.insert(subject.into(), text);
        }
    }

    pub fn clear(&self, subject: &str) {
        lock(&self.0).remove(subject);
    }

    /// Each subject with its text, in the order of the subjects.
    pub fn list(&self) -> Vec<(String, String)> {
        lock(&self.0).clone().into_iter().collect()
    }
}
