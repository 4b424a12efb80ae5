//! Parses the values of a grid's file, such as `100Mbit/s` or `80%`, and checks that each is within its range.

use std::ops::RangeInclusive;
use std::time::Duration;

use policy::sharing::QueueDiscipline;
use serde::Deserialize;
use toml::Value;

use super::limits;

/// Why a value is refused. The message says what to write instead.
#[derive(Debug, PartialEq, thiserror::Error)]
enum ValueError {
    #[error("write a whole number from {0} to {1}")]
    NotWholeInRange(u64, u64),
    #[error("write a number from {0} to {1}")]
    NotInRange(f64, f64),
    #[error("{0}, or \"unknown\" for no estimates")]
    EstimateError(Box<Self>),
    /// The parser of times or sizes has refused the text, with this message.
    #[error("{0}")]
    BadTimeOrSize(String),
    #[error("the most is {}: check the unit", api::duration::show(.0.as_secs_f64()))]
    TooLong(Duration),
    #[error("the most is {}T: check the unit", limits::INPUT_BYTES >> 40)]
    InputTooLarge,
    #[error("'b' may be bits or bytes: write it like 100Mbit/s or 12MB/s")]
    BitsOrBytes,
    #[error("write a rate above zero, like 100Mbit/s or 12MB/s")]
    BadBandwidth,
    #[error("write jobs for each length of time, like 30/h or 1/90s")]
    BadRate,
}

/// Declares a value that is read from its text, whether or not it was typed in quotes.
macro_rules! value {
    ($(#[$doc:meta])* $name:ident($inner:ty), $parse:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Deserialize)]
        #[serde(try_from = "Value")]
        pub struct $name(pub $inner);

        impl TryFrom<Value> for $name {
            type Error = String;

            fn try_from(value: Value) -> Result<Self, String> {
                let text = match value {
                    Value::String(text) => text,
                    Value::Integer(number) => number.to_string(),
                    Value::Float(number) => number.to_string(),
                    Value::Boolean(truth) => truth.to_string(),
                    Value::Datetime(time) => time.to_string(),
                    Value::Array(_) | Value::Table(_) => return Err("write one value here, without brackets".into()),
                };
                $parse(text.trim()).map(Self).map_err(|problem| format!("cannot use \"{text:.40}\": {problem}"))
            }
        }
    };
}

value!(CoreCount(u32), |text| whole(text, 0..=common::limits::CORES));
value!(JobWidth(u32), |text| whole(text, 1..=common::limits::CORES));
value!(UserCount(u32), |text| whole(text, 1..=limits::USERS));
value!(JobCount(u64), |text| whole(text, 1..=limits::JOBS));
value!(Seed(u64), |text| whole(text, 0..=u64::MAX));
value!(CoreSpeed(f64), |text| number(text, 0.01..=100.0));
value!(OfferedLoad(f64), load);
value!(RunTimeSpread(f64), |text| number(text, 0.0..=3.0));
value!(EstimateError(Option<f64>), estimate_error);
value!(LinkDelay(Duration), |text| time_or_zero(text, limits::DELAY));
value!(TraceTime(Duration), |text| time_or_zero(text, limits::CLOCK));
value!(TimeSpan(Duration), |text| time(text, limits::SPAN));
value!(InputSize(u64), input);
value!(QueueMember(u32), |text| whole(text, 0..=u32::MAX)
    .map_err(|advice| format!("a member is a user's number: {advice}")));
value!(Percent(u32), |text: &str| whole(text.trim_end_matches('%'), 0..=100));
value!(QueuePolicy(QueueDiscipline), |text: &str| {
    Value::String(text.to_ascii_lowercase()).try_into().map_err(|_| "write fifo, capacity, fair or deadline")
});
value!(
    /// A bandwidth, in bytes a second.
    LinkBandwidth(u64),
    bandwidth
);
value!(
    /// A rate of arrival, in jobs a second.
    ArrivalRate(f64),
    rate
);

fn whole<T>(text: &str, range: RangeInclusive<T>) -> Result<T, ValueError>
where
    T: std::str::FromStr + Copy + Into<u64> + PartialOrd,
{
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| ValueError::NotWholeInRange((*range.start()).into(), (*range.end()).into()))
}

fn number(text: &str, range: RangeInclusive<f64>) -> Result<f64, ValueError> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or(ValueError::NotInRange(*range.start(), *range.end()))
}

fn load(text: &str) -> Result<f64, ValueError> {
    match text.strip_suffix('%') {
        Some(percent) => number(percent.trim(), 0.01..=10_000.0).map(|percent| percent / 100.0),
        None => number(text, 0.0001..=100.0),
    }
}

fn estimate_error(text: &str) -> Result<Option<f64>, ValueError> {
    if text == "unknown" {
        return Ok(None);
    }
    number(text, 0.0..=1000.0).map(Some).map_err(|error| ValueError::EstimateError(error.into()))
}

fn time(text: &str, most: Duration) -> Result<Duration, ValueError> {
    let time = api::duration::parse(text).map_err(|error| ValueError::BadTimeOrSize(error.to_string()))?;
    if time > most {
        return Err(ValueError::TooLong(most));
    }
    Ok(time)
}

fn time_or_zero(text: &str, most: Duration) -> Result<Duration, ValueError> {
    let is_zero = text.trim_end_matches(char::is_alphabetic).trim().parse() == Ok(0.0);
    if is_zero { Ok(Duration::ZERO) } else { time(text, most) }
}

fn input(text: &str) -> Result<u64, ValueError> {
    match api::size::parse(text).map_err(|error| ValueError::BadTimeOrSize(error.to_string()))? {
        bytes if bytes > limits::INPUT_BYTES => Err(ValueError::InputTooLarge),
        bytes => Ok(bytes),
    }
}

fn bandwidth(text: &str) -> Result<u64, ValueError> {
    let amount = text.strip_suffix("/s").unwrap_or(text);
    let bytes = if let Some(bits) = amount.strip_suffix("bit").or(amount.strip_suffix("bps")) {
        // Networks count in powers of 1000.
        let digits = bits.trim_end_matches(char::is_alphabetic);
        let power =
            ["", "k", "m", "g", "t"].iter().position(|unit| unit.eq_ignore_ascii_case(&bits[digits.len()..]));
        let bits = number(digits.trim(), 0.0..=1e15).ok().zip(power);
        bits.map(|(bits, power)| (bits * 1000f64.powi(power as i32) / 8.0) as u64)
    } else if amount.ends_with('b') {
        return Err(ValueError::BitsOrBytes);
    } else {
        api::size::parse(amount).ok()
    };
    bytes.filter(|&bytes| bytes > 0).ok_or(ValueError::BadBandwidth)
}

fn rate(text: &str) -> Result<f64, ValueError> {
    let parse = || {
        let (jobs, per) = text.split_once('/')?;
        let one = if per.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        let per = api::duration::parse(&format!("{one}{}", per.trim()));
        Some(number(jobs.trim(), 1e-6..=1e9).ok()? / per.ok()?.as_secs_f64())
    };
    parse().ok_or(ValueError::BadRate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_never_taken_for_bytes() {
        for text in ["100Mbit/s", "100 Mbps", "0.1gbit"] {
            assert_eq!(bandwidth(text), Ok(12_500_000), "{text}");
        }
        for text in ["12M", "12MB/s", "12 MiB/s"] {
            assert_eq!(bandwidth(text), Ok(12 << 20), "{text}");
        }
        for text in ["100Mb/s", "100", "0", "1bit", "fast", "-1Mbit", "1ébit"] {
            assert!(bandwidth(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_rate_has_a_unit() {
        assert_eq!(["2/s", "120 / min", "7200/h", "20/10s"].map(rate), [const { Ok(2.0) }; 4]);
        assert!(["2", "0/s", "2/", "nan/s", "2/0s"].map(rate).iter().all(Result::is_err));
    }

    #[test]
    fn only_zero_needs_no_unit() {
        assert_eq!(
            ["0", "0s", "0.0 ms"].map(|text| time_or_zero(text, limits::DELAY)),
            [const { Ok(Duration::ZERO) }; 3]
        );
        assert!(["5", "11s", "-1s", "s"].iter().all(|text| time_or_zero(text, limits::DELAY).is_err()));
    }
}
