//! Reads the config file, and notes the line of each key for error messages.

use std::collections::BTreeMap;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::{BadSettings, Options, Settings};

impl Options {
    /// The keys that a config file sets, such as `cores` or `labels.arch`. A bad file sets none.
    pub fn keys_in(path: &Path) -> Vec<String> {
        let keys = Settings::read(path).map(|file| file.key_locations).unwrap_or_default().into_keys();
        keys.map(|key| if key == "neighbors" { "neighbours".into() } else { key }).collect()
    }
}

impl Settings {
    pub(super) fn read(path: &Path) -> Result<Self, BadSettings> {
        let text =
            std::fs::read_to_string(path).map_err(|error| BadSettings::Unreadable(path.into(), error))?;
        let malformed = |error: toml::de::Error| match unknown_key(&error).filter(|key| is_top_level(key)) {
            Some(key) => BadSettings::Misplaced(path.into(), error.into(), key),
            None => BadSettings::Malformed(path.into(), error.into()),
        };
        let mut file: Self = toml::from_str(&text).map_err(malformed)?;
        file.key_locations =
            key_locations(path, &text, DeTable::parse(&text).map_err(malformed)?.get_ref(), "");
        let tls = file.tls.iter_mut().flat_map(|files| [&mut files.certificate, &mut files.key]);
        for named in file.share.iter_mut().chain(tls) {
            *named = path.parent().unwrap_or(path).join(&*named);
        }
        Ok(file)
    }
}

fn unknown_key(error: &toml::de::Error) -> Option<String> {
    Some(error.message().strip_prefix("unknown field `")?.split_once('`')?.0.into())
}

/// Whether `key` belongs at the top of the file. Such keys are often misplaced, since TOML puts a key in the table
/// above it, however many blank lines lie between.
fn is_top_level(key: &str) -> bool {
    let alone = toml::Table::from_iter([(key.into(), 0.into())]);
    toml::Value::Table(alone).try_into::<Settings>().err().as_ref().and_then(unknown_key).is_none()
}

/// Maps each key, such as `cores` or `labels.arch`, to its file and line.
fn key_locations(path: &Path, text: &str, table: &DeTable, prefix: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for (key, value) in table {
        let line = 1 + text.bytes().take(key.span().start).filter(|&byte| byte == b'\n').count();
        let key = format!("{prefix}{}", key.get_ref());
        if let DeValue::Table(inner) = value.get_ref() {
            found.extend(key_locations(path, text, inner, &format!("{key}.")));
        }
        found.insert(key, format!("{}, line {line}", path.display()));
    }
    found
}
