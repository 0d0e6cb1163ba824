//! What the benchmarks need: an engine on a cluster in memory, and rows for `cargo xtask bench`.

pub mod cluster;

use serde_json::json;

/// The value below which this share of them lies.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

/// One line of the table, from a value and what it is measured beside in each run.
pub struct Row {
    pub measure: String,
    pub unit: &'static str,
    pub beside: &'static str,
    pub runs: Vec<(f64, f64)>,
}

impl Row {
    pub fn median(&self, of: impl Fn(f64, f64) -> f64) -> f64 {
        median(self.runs.iter().map(|(value, beside)| of(*value, *beside)))
    }

    pub fn ratio(&self) -> f64 {
        self.median(|value, beside| if value == beside { 1.0 } else { value / beside })
    }

    /// With a target and whether it holds, if it has one.
    pub fn print(&self, target: Option<(&str, bool)>) {
        let row = json!({
            "measure": self.measure,
            "value": self.median(|value, _| value),
            "unit": self.unit,
            "beside": self.beside,
            "besideValue": self.median(|_, beside| beside),
            "ratio": self.ratio(),
            "target": target.map(|(target, _)| target),
            "holds": target.map(|(_, holds)| holds),
        });
        println!("{row}");
    }
}

/// The number after `--runs`.
pub fn runs() -> u64 {
    let mut args = std::env::args().skip_while(|arg| arg != "--runs").skip(1);
    args.next().map_or(3, |runs| runs.parse().expect("--runs takes a number"))
}
