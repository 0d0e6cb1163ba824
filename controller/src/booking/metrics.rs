//! The leader's metrics.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpuclaim_model::ledger::{BudgetId, Census, ClassCensus};
use gpuclaim_model::objects::Name;
use gpuclaim_model::{Outcome, Waited, Write};
use gpuclaim_service::metrics::{self, Metric};
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram};

/// Made once for the process. The gauges are observed from the last census, so that the series of a
/// deleted class or budget, or of a term that has ended, vanish.
#[derive(Clone)]
pub struct Metrics {
    census: Arc<Mutex<Census>>,
    unit_seconds: Counter<f64>,
    lent_seconds: Counter<f64>,
    borrowed_seconds: Counter<f64>,
    writes: Counter<u64>,
    replans: Counter<u64>,
    replan_writes: Counter<u64>,
    bind_duration: Histogram<f64>,
    gate_duration: Histogram<f64>,
    reclaim_duration: Histogram<f64>,
}

type Series = Vec<(u64, Vec<KeyValue>)>;

impl Metrics {
    pub fn register() -> Self {
        let this = Self {
            census: Arc::default(),
            unit_seconds: metrics::UNIT_SECONDS.fractional_counter(),
            lent_seconds: metrics::LENT_SECONDS.fractional_counter(),
            borrowed_seconds: metrics::BORROWED_SECONDS.fractional_counter(),
            reclaim_duration: metrics::RECLAIM_DURATION.histogram(),
            writes: metrics::WRITES.counter(),
            replans: metrics::REPLANS.counter(),
            replan_writes: metrics::REPLAN_WRITES.counter(),
            bind_duration: metrics::BIND_DURATION.histogram(),
            gate_duration: metrics::GATE_DURATION.histogram(),
        };
        // An increase shows only in a series that was there before.
        this.replans.add(0, &[]);
        this.replan_writes.add(0, &[]);
        this.observe(&metrics::CLASS_CAPACITY, |census| by_class(census, |class| class.capacity));
        this.observe(&metrics::CLASS_BOUND, |census| by_class(census, |class| class.bound));
        this.observe(&metrics::CLASS_LOST, |census| by_class(census, |class| class.lost));
        this.observe(&metrics::CLASS_WAITING, |census| by_class(census, |class| class.waiting));
        this.observe(&metrics::BUDGET_USED, |census| by_budget(census, |(used, _)| used));
        this.observe(&metrics::BUDGET_LIMIT, |census| by_budget(census, |(_, limit)| limit));
        this.observe(&metrics::EXPIRING, |census| by_namespace(&census.expiring));
        this.observe(&metrics::LENT, |census| by_namespace(&census.lent));
        this.observe(&metrics::BORROWED, |census| by_namespace(&census.borrowed));
        this.observe(&metrics::GATED_PODS, |census| single(census.gated_pods));
        this.observe(&metrics::ROUTED_PODS, |census| single(census.routed_pods));
        this.observe(&metrics::SCHEDULER_UP, |census| {
            single(census.is_scheduler_up.map(u64::from))
        });
        this
    }

    /// `span` is the time since the last census.
    pub(super) fn count(&self, census: Census, span: Duration) {
        for ((namespace, class, phase), units) in &census.charged {
            let labels =
                [label("namespace", namespace), label("class", class), label("phase", phase)];
            self.unit_seconds.add(*units as f64 * span.as_secs_f64(), &labels);
        }
        for (counter, units) in
            [(&self.lent_seconds, &census.lent), (&self.borrowed_seconds, &census.borrowed)]
        {
            for (units, labels) in by_namespace(units) {
                counter.add(units as f64 * span.as_secs_f64(), &labels);
            }
        }
        *locked(&self.census) = census;
    }

    pub(super) fn forget(&self) {
        *locked(&self.census) = Census::default();
    }

    pub(super) fn replanned(&self) {
        self.replans.add(1, &[]);
    }

    pub(super) fn found_by_replan(&self) {
        self.replan_writes.add(1, &[]);
    }

    pub(super) fn wrote(&self, write: &Write, outcome: &Outcome) {
        let word = match outcome {
            Outcome::Applied | Outcome::Unchanged => "applied",
            Outcome::Conflict => "conflict",
            Outcome::Refused(_) => "refused",
            Outcome::Unknown { .. } => "unknown",
            Outcome::Withheld => return,
        };
        self.writes.add(1, &[label("write", write.purpose.label()), label("outcome", word)]);
        match write.waited.as_ref().filter(|_| *outcome == Outcome::Applied) {
            Some(Waited::ToBind { class, time }) => {
                self.bind_duration.record(time.as_secs_f64(), &[label("class", class)])
            }
            Some(Waited::ToReclaim { class, time }) => {
                self.reclaim_duration.record(time.as_secs_f64(), &[label("class", class)])
            }
            Some(Waited::AtGate(time)) => self.gate_duration.record(time.as_secs_f64(), &[]),
            None => {}
        }
    }

    fn observe(&self, metric: &Metric, series: fn(&Census) -> Series) {
        let census = Arc::clone(&self.census);
        let meter = metrics::meter();
        let gauge = meter.u64_observable_gauge(metric.name).with_description(metric.help);
        gauge
            .with_callback(move |gauge| {
                series(&locked(&census))
                    .iter()
                    .for_each(|(value, labels)| gauge.observe(*value, labels))
            })
            .build();
    }
}

fn locked(census: &Mutex<Census>) -> MutexGuard<'_, Census> {
    census.lock().unwrap_or_else(PoisonError::into_inner)
}

fn label(key: &'static str, value: &str) -> KeyValue {
    KeyValue::new(key, value.to_owned())
}

fn single(value: Option<u64>) -> Series {
    value.map(|value| (value, Vec::new())).into_iter().collect()
}

fn by_namespace(units: &BTreeMap<(Name, Name), u64>) -> Series {
    units
        .iter()
        .map(|((namespace, class), units)| {
            (*units, vec![label("namespace", namespace), label("class", class)])
        })
        .collect()
}

fn by_class(census: &Census, value: fn(&ClassCensus) -> u64) -> Series {
    census.classes.iter().map(|(name, class)| (value(class), vec![label("class", name)])).collect()
}

fn by_budget(census: &Census, value: fn((u64, u64)) -> u64) -> Series {
    let name = |id: &BudgetId| match id {
        BudgetId::Tenant(namespace) => format!("tenant/{namespace}"),
        BudgetId::Selector(name) => name.to_string(),
    };
    let series =
        |((id, limit), numbers): (&(BudgetId, gpuclaim_model::ledger::Limit), &(u64, u64))| {
            (value(*numbers), vec![label("budget", &name(id)), label("key", limit.key())])
        };
    census.budgets.iter().map(series).collect()
}
