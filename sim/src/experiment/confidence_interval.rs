//! A mean over seeds, with its 95% confidence interval.

use serde::Serialize;

/// A mean, and the half-width of its 95% confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ConfidenceInterval {
    pub mean: f64,
    /// The interval reaches this far to each side.
    pub ci95: f64,
}

impl ConfidenceInterval {
    /// There must be at least two samples, and they must be independent.
    pub(super) fn of(samples: impl Iterator<Item = f64>) -> Self {
        let samples: Vec<f64> = samples.collect();
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let variance = samples.iter().map(|sample| (sample - mean).powi(2)).sum::<f64>() / (count - 1.0);
        Self { mean, ci95: student(samples.len().saturating_sub(1)) * (variance / count).sqrt() }
    }
}

/// The 97.5th percentile of Student's t: from a table, and then from its series in powers of `1 / freedom`.
fn student(freedom: usize) -> f64 {
    let series = || {
        [1.5896, 2.5558, 2.8225, 2.3723, 1.96].into_iter().fold(0.0, |sum, term| sum / freedom as f64 + term)
    };
    [f64::INFINITY, 12.706, 4.303, 3.182].get(freedom).copied().unwrap_or_else(series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_are_students() {
        for (freedom, due) in [(1, 12.706), (4, 2.776), (9, 2.262), (29, 2.045), (999, 1.962)] {
            assert!((student(freedom) - due).abs() < 0.002, "{freedom}");
        }
        let ConfidenceInterval { mean, ci95 } = ConfidenceInterval::of([1.0, 2.0, 3.0, 4.0, 5.0].into_iter());
        assert!(mean == 3.0 && (ci95 - 1.963).abs() < 0.002);
    }
}
