//! Sizes, clocks and samples.

use std::time::Instant;

/// `full`, or less in a trial.
pub fn scaled(full: usize) -> usize {
    let scale = std::env::var("GRIDLB_BENCH_SCALE")
        .map_or(1.0, |text| text.parse().expect("GRIDLB_BENCH_SCALE is a number, such as 0.05"));
    ((full as f64 * scale).ceil() as usize).max(1)
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn milliseconds<T>(work: impl FnOnce() -> T) -> f64 {
    1e3 * seconds(|| drop(work()))
}

/// Empty for a contender that is absent.
#[derive(Clone, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|&other| other < value), value);
    }

    pub fn median(&self) -> Option<f64> {
        let middle = self.0.get(self.0.len() / 2)?;
        Some((middle + self.0[(self.0.len() - 1) / 2]) / 2.0)
    }

    pub fn worst(&self) -> Self {
        self.0.last().copied().into_iter().collect()
    }

    /// The median, with the least and the most.
    pub fn show(&self, unit: &str) -> String {
        match (self.median(), &self.0[..]) {
            (None, _) => "absent".into(),
            (Some(median), &[least, .., most]) => {
                format!("{}{unit} ({} to {})", figure(median), figure(least), figure(most))
            }
            (Some(only), _) => format!("{}{unit}", figure(only)),
        }
    }
}

impl Extend<f64> for Samples {
    fn extend<T: IntoIterator<Item = f64>>(&mut self, values: T) {
        values.into_iter().for_each(|value| self.push(value));
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        let mut samples = Self::default();
        samples.extend(values);
        samples
    }
}

/// To three digits, or to the unit.
pub fn figure(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) };
    format!("{value:.*}", decimals as usize)
}
