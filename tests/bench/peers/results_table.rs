//! The table's lines: one for each target, and some that only inform.

use crate::measure::{Samples, figure};

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtLeast(f64),
    AtMost(f64),
}

pub fn head() {
    println!("| Work | gridlb: median (range) | Against | Ratio | Target | Result |");
    println!("| --- | --- | --- | --- | --- | --- |");
}

/// The target is for the ratio of the medians, ours over theirs.
pub fn compare(work: &str, unit: &str, ours: &Samples, (rival, theirs): (&str, &Samples), target: Target) {
    let ratio = ours.median().zip(theirs.median()).map(|(ours, theirs)| ours / theirs);
    let (ours, theirs, shown) = (ours.show(unit), theirs.show(unit), ratio.map(figure).unwrap_or_default());
    println!("| {work} | {ours} | {rival}: {theirs} | {shown} | {} |", target.judge(ratio, ""));
}

/// The target is for the median itself.
pub fn state(work: &str, unit: &str, ours: &Samples, target: Target) {
    println!("| {work} | {} | | | {} |", ours.show(unit), target.judge(ours.median(), unit));
}

/// Growth is linear if the figure for each site, in the last grid, is little above that in the first.
pub fn growth(work: &str, unit: &str, by_size: &[(usize, Samples)]) {
    for (sites, figure) in by_size {
        state(&format!("{work}, at {sites} sites"), unit, figure, Target::None);
    }
    let each =
        |(sites, all): &(usize, Samples)| all.median().map(|all| all / *sites as f64).into_iter().collect();
    let (first, last) = (&by_size[0], &by_size[by_size.len() - 1]);
    let (work, rival) = (format!("the same for each site, at {}", last.0), format!("at {}", first.0));
    compare(&work, unit, &each(last), (&rival, &each(first)), Target::AtMost(1.25));
}

impl Target {
    fn judge(self, value: Option<f64>, unit: &str) -> String {
        let (sign, bound, met) = match self {
            Self::None => return "|".into(),
            Self::AtLeast(bound) => ('≥', bound, value.map(|value| value >= bound)),
            Self::AtMost(bound) => ('≤', bound, value.map(|value| value <= bound)),
        };
        format!("{sign} {bound}{unit} | {}", met.map_or("not run", |met| if met { "met" } else { "missed" }))
    }
}
