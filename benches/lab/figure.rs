//! A measured value beside its target.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub value: f64,
    /// `at most` or `at least`.
    pub bound: String,
    pub target: f64,
    pub met: bool,
    /// Spread, and what it was measured beside.
    pub detail: String,
}

impl Figure {
    pub fn new(name: &str, value: f64, target: Target, detail: String) -> Self {
        let (bound, target, met) = match target {
            Target::AtMost(target) => ("at most", target, value <= target),
            Target::AtLeast(target) => ("at least", target, value >= target),
        };
        eprintln!("{name}: {value:.2}; {detail}");
        Self { name: name.into(), value, bound: bound.into(), target, met, detail }
    }

    /// The median over the rounds of the first side's value divided by the second's. Further sides are only shown.
    pub fn ratio(name: &str, target: Target, unit: &str, sides: &[(&str, Vec<f64>)]) -> Self {
        let ratios: Vec<_> = sides[0].1.iter().zip(&sides[1].1).map(|(ours, theirs)| ours / theirs).collect();
        let medians: Vec<_> = sides.iter().map(|(side, values)| format!("{side} {}", short(median(values)))).collect();
        Self::new(name, median(&ratios), target, format!("{}; {unit}: {}", spread(&ratios), medians.join(", ")))
    }
}

pub fn short(value: f64) -> String {
    format!("{value:.*}", if value.abs() >= 100.0 || value.fract() == 0.0 { 0 } else { 2 })
}

pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share) as usize).min(sorted.len() - 1)]
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

pub fn spread(values: &[f64]) -> String {
    format!("{} to {} in {} rounds", short(quantile(values, 0.0)), short(quantile(values, 1.0)), values.len())
}

/// Each side's results, with the sides taking turns so that the machine's moods hit them alike.
pub fn interleave<S, T>(rounds: usize, sides: &[S], mut run: impl FnMut(&S) -> T) -> Vec<Vec<T>> {
    let mut results: Vec<_> = sides.iter().map(|_| Vec::new()).collect();
    for _ in 0..rounds {
        sides.iter().zip(&mut results).for_each(|(side, results)| results.push(run(side)));
    }
    results
}
