//! One line of the table, from the figures of several runs.

use serde::Serialize;

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    measure: String,
    value: f64,
    unit: &'static str,
    beside: Option<&'static str>,
    beside_value: Option<f64>,
    ratio: Option<f64>,
    target: Option<String>,
    holds: Option<bool>,
}

impl Row {
    pub fn alone(measure: &str, unit: &'static str, runs: impl IntoIterator<Item = f64>) -> Self {
        Self { measure: measure.into(), unit, value: quantile(runs, 0.5), ..Self::default() }
    }

    /// The ratio is the median of each run's own, since only figures of one run can be compared.
    pub fn compared(
        measure: &str,
        unit: &'static str,
        beside: &'static str,
        runs: impl IntoIterator<Item = (f64, f64)>,
    ) -> Self {
        let runs: Vec<_> = runs.into_iter().collect();
        Self {
            beside: Some(beside),
            beside_value: Some(quantile(runs.iter().map(|run| run.1), 0.5)),
            ratio: Some(quantile(runs.iter().map(|run| run.0 / run.1), 0.5)),
            ..Self::alone(measure, unit, runs.iter().map(|run| run.0))
        }
    }

    pub fn at_least(self, least: f64) -> Self {
        self.judged(least, "or more", f64::ge)
    }

    pub fn at_most(self, most: f64) -> Self {
        self.judged(most, "or less", f64::le)
    }

    /// By the ratio if there is one, else by the value.
    fn judged(self, bound: f64, side: &str, holds: fn(&f64, &f64) -> bool) -> Self {
        let (figure, target) = match self.ratio {
            Some(ratio) => (ratio, format!("{bound}× {side}")),
            None if bound == 0.0 => (self.value, "none".into()),
            None => (self.value, format!("{bound} {} {side}", self.unit)),
        };
        Self { target: Some(target), holds: Some(holds(&figure, &bound)), ..self }
    }
}

/// Between the two nearest values. With no values it is NaN, which meets no target.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    let rank = last as f64 * share;
    let (below, above) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_by_the_median_of_the_ratios_within_runs() {
        let row = || Row::compared("a", "/s", "b", [(1.0, 4.0), (2.0, 1.0), (9.0, 3.0)]);
        assert_eq!((row().value, row().beside_value, row().ratio), (2.0, Some(3.0), Some(2.0)));
        assert_eq!([row().at_least(2.0).holds, row().at_least(2.1).holds], [true, false].map(Some));
        assert_eq!([row().at_most(2.0).holds, row().at_most(1.9).holds], [true, false].map(Some));
        assert_eq!(Row::alone("a", "MB", [1.0, 2.0]).at_most(1.4).holds, Some(false));
        assert_eq!(Row::alone("a", "MB", []).at_most(1.0).holds, Some(false));
    }
}
