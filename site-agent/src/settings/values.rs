//! Parses single values of the config file, such as sizes and durations, in the forms that people type.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytesize::ByteSize;
use common::{Labels, Speed};
use scheduler::sharing::QueueDiscipline;
use scheduler::{FitRule, QueueOrder};
use serde::{Deserialize, Deserializer, de};

use crate::bandwidth::PROBE_BYTES;

pub const DEFAULT_PROBE_BYTES: u64 = 1 << 20;
/// The kernel counts CPU time in hundredths of a second, so a shorter sample would be mostly rounding.
const SAMPLE_PERIODS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(600);

/// The text is not a speed in the allowed range.
#[derive(Debug, thiserror::Error)]
#[error("not a speed: write a number from {} to {}, where 1 is a typical core", Speed::RANGE.start(), Speed::RANGE.end())]
pub struct BadSpeed;

/// The text is not a whole percentage.
#[derive(Debug, thiserror::Error)]
#[error("not a percentage: write a whole number from 0 to 100, such as 80")]
pub struct BadPercentage;

/// The text is not a share of the disk.
#[derive(Debug, thiserror::Error)]
#[error("not a share of the disk: write a whole percentage from 1 to 100, such as 50")]
pub struct BadDiskShare;

/// The text is not a port's number.
#[derive(Debug, thiserror::Error)]
#[error("not a port: write a whole number from 1 to 65535, such as 5432")]
pub struct BadPort;

/// The text is neither `on` nor `off`.
#[derive(Debug, thiserror::Error)]
#[error("write on or off")]
pub struct BadSwitch;

/// Parses a core's speed, relative to a typical core.
pub fn parse_speed(text: &str) -> Result<Speed, BadSpeed> {
    match text.trim().parse() {
        Ok(factor) if Speed::RANGE.contains(&factor) => Ok(Speed::new(factor)),
        _ => Err(BadSpeed),
    }
}

/// Parses a whole number from 0 to 100, with or without a `%`.
pub fn parse_percentage(text: &str) -> Result<u32, BadPercentage> {
    match text.trim().trim_end_matches('%').parse() {
        Ok(percent @ 0..=100) => Ok(percent),
        _ => Err(BadPercentage),
    }
}

/// Parses a whole number from 1 to 100, with or without a `%`.
pub fn parse_disk_share(text: &str) -> Result<u8, BadDiskShare> {
    match parse_percentage(text) {
        Ok(percent @ 1..) => Ok(percent as u8),
        _ => Err(BadDiskShare),
    }
}

pub fn parse_port(text: &str) -> Result<u16, BadPort> {
    match text.trim().parse() {
        Ok(port @ 1..) => Ok(port),
        _ => Err(BadPort),
    }
}

/// Parses `on` or `off`, or the `true` or `false` of a config file.
pub fn parse_switch(text: &str) -> Result<bool, BadSwitch> {
    match text.trim().to_ascii_lowercase().as_str() {
        "on" | "true" => Ok(true),
        "off" | "false" => Ok(false),
        _ => Err(BadSwitch),
    }
}

/// A value that may have been typed without its quotes.
struct UnquotedText(String);

impl<'de> Deserialize<'de> for UnquotedText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Integer(number) => Ok(Self(number.to_string())),
            toml::Value::Boolean(truth) => Ok(Self(truth.to_string())),
            // As a number, 12.10 would turn into 12.1.
            _ => Err(de::Error::custom("write one value, in quotes")),
        }
    }
}

pub fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let number =
        UnquotedText::deserialize(deserializer).ok().and_then(|UnquotedText(text)| text.parse().ok());
    number.map(Some).ok_or_else(|| de::Error::custom("write a whole number, such as 0 or 8"))
}

pub fn size<'de, D: Deserializer<'de>, T: From<u64>>(deserializer: D) -> Result<T, D::Error> {
    api::size::parse(&UnquotedText::deserialize(deserializer)?.0).map(T::from).map_err(de::Error::custom)
}

pub fn byte_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ByteSize, D::Error> {
    size(deserializer).map(ByteSize)
}

pub fn labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Labels, D::Error> {
    Ok(BTreeMap::deserialize(deserializer)?
        .into_iter()
        .map(|(key, UnquotedText(value))| (key, value))
        .collect())
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    api::duration::parse(&UnquotedText::deserialize(deserializer)?.0).map_err(de::Error::custom)
}

pub fn speed<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Speed>, D::Error> {
    parse_speed(&text_or_fraction(deserializer)?).map(Some).map_err(de::Error::custom)
}

pub fn percentage<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    parse_percentage(&text_or_fraction(deserializer)?).map_err(de::Error::custom)
}

pub fn disk_share<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u8, D::Error> {
    parse_disk_share(&text_or_fraction(deserializer)?).map_err(de::Error::custom)
}

pub fn switch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    parse_switch(&text_or_fraction(deserializer)?).map_err(de::Error::custom)
}

pub fn ports<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u16>, D::Error> {
    let list = Vec::<UnquotedText>::deserialize(deserializer)
        .map_err(|_| de::Error::custom("write a list of ports, such as [5432, 27000]"))?;
    list.iter().map(|UnquotedText(text)| parse_port(text).map_err(de::Error::custom)).collect()
}

pub fn order<'de, D: Deserializer<'de>>(deserializer: D) -> Result<QueueOrder, D::Error> {
    enum_variant(deserializer, "order", "shortest or arrival")
}

pub fn discipline<'de, D: Deserializer<'de>>(deserializer: D) -> Result<QueueDiscipline, D::Error> {
    enum_variant(deserializer, "policy", "fifo, capacity, fair or deadline")
}

pub fn fit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<FitRule, D::Error> {
    let name = text_or_fraction(deserializer)?;
    let plain = |name: &str| name.to_ascii_lowercase().replace(['-', '_', ' '], "");
    FitRule::ALL.into_iter().find(|fit| plain(&fit.to_string()) == plain(&name)).ok_or_else(|| {
        de::Error::custom(format!(
            "there is no fit named {name:?}: use one of {}",
            FitRule::ALL.map(|fit| fit.to_string()).join(", ")
        ))
    })
}

pub fn period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let period = duration(deserializer)?;
    if !SAMPLE_PERIODS.contains(&period) {
        return Err(de::Error::custom("samples are from 100ms to 10m apart: write a time in that range"));
    }
    Ok(period)
}

pub fn time_limit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let limit = duration(deserializer)?;
    if limit.as_secs() < 60 {
        return Err(de::Error::custom("Slurm's shortest limit is a minute: write a time such as \"4h\""));
    }
    Ok(Some(limit))
}

pub fn probe<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let bytes = match text_or_fraction(deserializer)?.to_ascii_lowercase().as_str() {
        "off" | "false" => Ok(0),
        "on" | "true" => Ok(DEFAULT_PROBE_BYTES),
        size => api::size::parse(size),
    };
    match bytes {
        Ok(0) => Ok(None),
        Ok(bytes) if PROBE_BYTES.contains(&bytes) => Ok(Some(bytes)),
        _ => {
            let (least, most) = (PROBE_BYTES.start() >> 10, PROBE_BYTES.end() >> 20);
            Err(de::Error::custom(format!(
                "a probe sends from {least}K to {most}M: write a size such as \"1M\", or \"off\""
            )))
        }
    }
}

/// Reads the name of one of an enum's variants, in upper or lower case.
fn enum_variant<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    what: &str,
    choices: &str,
) -> Result<T, D::Error> {
    let name = text_or_fraction(deserializer)?;
    let chosen = toml::Value::String(name.to_ascii_lowercase()).try_into();
    chosen.map_err(|_| de::Error::custom(format!("there is no {what} named {name:?}: use {choices}")))
}

/// Like [`UnquotedText`], but also accepts an unquoted fraction. Use it only where trailing zeros do not matter.
fn text_or_fraction<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::Float(number) => Ok(number.to_string()),
        other => {
            other.try_into().map(|UnquotedText(text)| text).map_err(|_| de::Error::custom("write one value"))
        }
    }
}
