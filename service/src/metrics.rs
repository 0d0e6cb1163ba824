//! The catalogue of metrics.
//!
//! Every instrument is made from an entry here, so the reference, the alerts and the dashboard can be
//! checked against one list. No label carries an object's name other than a namespace, class or budget.

use opentelemetry::metrics::{Counter, Gauge, Histogram, Meter};

/// One metric, under the name that Prometheus sees.
#[derive(Debug)]
pub struct Metric {
    pub name: &'static str,
    pub kind: Kind,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Counter,
    Gauge,
    /// With the upper bounds of its buckets.
    Histogram(&'static [f64]),
}

/// For instruments that [`Metric`] has no method for, such as observable ones.
pub fn meter() -> Meter {
    opentelemetry::global::meter("gpuclaim")
}

impl Metric {
    /// The name in OpenTelemetry, to which the Prometheus exporter adds a counter's `_total`.
    pub fn instrument_name(&self) -> &'static str {
        self.name.strip_suffix("_total").unwrap_or(self.name)
    }

    pub fn counter(&self) -> Counter<u64> {
        debug_assert_eq!(self.kind, Kind::Counter);
        meter().u64_counter(self.instrument_name()).with_description(self.help).build()
    }

    /// A counter of amounts that are not whole, such as seconds.
    pub fn fractional_counter(&self) -> Counter<f64> {
        debug_assert_eq!(self.kind, Kind::Counter);
        meter().f64_counter(self.instrument_name()).with_description(self.help).build()
    }

    pub fn gauge(&self) -> Gauge<i64> {
        debug_assert_eq!(self.kind, Kind::Gauge);
        meter().i64_gauge(self.name).with_description(self.help).build()
    }

    pub fn histogram(&self) -> Histogram<f64> {
        let bounds = if let Kind::Histogram(bounds) = self.kind { bounds } else { &[] };
        debug_assert!(!bounds.is_empty());
        meter()
            .f64_histogram(self.name)
            .with_description(self.help)
            .with_boundaries(bounds.to_vec())
            .build()
    }
}

/// Declares each metric as a constant, and a list of them all.
macro_rules! catalogue {
    ($list:ident: $($id:ident = $kind:expr, $name:literal, $labels:expr, $help:literal;)*) => {
        $(#[doc = $help] pub const $id: Metric = Metric { name: $name, kind: $kind, labels: &$labels, help: $help };)*
        pub const $list: &[Metric] = &[$($id),*];
    };
}

const CALL_SECONDS: Kind =
    Kind::Histogram(&[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0]);
const WAIT_SECONDS: Kind =
    Kind::Histogram(&[0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0, 21600.0]);

const RECLAIM_SECONDS: Kind =
    Kind::Histogram(&[1.0, 2.5, 5.0, 10.0, 20.0, 35.0, 60.0, 120.0, 300.0, 900.0]);

/// Every metric, by who exports it.
pub const BY_SOURCE: [(&str, &[Metric]); 5] = [
    ("The leading controller", LEDGER),
    ("Every controller", CONTROLLER),
    ("The webhook", WEBHOOK),
    ("The controller and the webhook", WATCHES),
    ("The agent", AGENT),
];

catalogue! { WATCHES:
    WATCH_FAILING = Kind::Gauge, "cozystack_gpu_watch_failing", ["resource"],
        "1 while the view of a kind is stale because its list or watch fails, else 0.";
    WATCH_LISTS = Kind::Counter, "cozystack_gpu_watch_lists_total", ["resource"],
        "Complete lists of a kind.";
    WATCH_UNREADABLE = Kind::Counter, "cozystack_gpu_watch_unreadable_objects_total", ["resource"],
        "Objects that were skipped because they could not be parsed.";
}

catalogue! { WEBHOOK:
    ADMISSION_DURATION = CALL_SECONDS, "cozystack_gpu_admission_duration_seconds", ["hook"],
        "Time from the first byte of a review to its answer.";
    ADMISSION_VERDICTS = Kind::Counter, "cozystack_gpu_admission_verdicts_total", ["hook", "verdict"],
        "Reviews by verdict: allowed, patched, refused, malformed or too_large.";
    CERTIFICATE_EXPIRY = Kind::Gauge, "cozystack_gpu_certificate_expiry_timestamp_seconds", [],
        "When the certificate being served expires, in Unix time.";
}

catalogue! { CONTROLLER:
    LEADER = Kind::Gauge, "cozystack_gpu_leader", [],
        "1 on the replica that holds the lease, else 0.";
    EXTENDER_CALLS = Kind::Counter, "cozystack_gpu_extender_calls_total", ["verb", "outcome"],
        "The scheduler's calls by outcome: answered, forwarded (to the leader), failed, malformed or too_large.";
    EXTENDER_DURATION = CALL_SECONDS, "cozystack_gpu_extender_duration_seconds", ["verb"],
        "Time from the first byte of the scheduler's call to its answer.";
}

catalogue! { LEDGER:
    CLASS_CAPACITY = Kind::Gauge, "cozystack_gpu_class_capacity_units", ["class"],
        "Units that the class's nodes serve.";
    CLASS_BOUND = Kind::Gauge, "cozystack_gpu_class_bound_units", ["class"],
        "Units held by Bound and Attached claims. Lent ones count once.";
    CLASS_LOST = Kind::Gauge, "cozystack_gpu_class_lost_units", ["class"],
        "Units of Lost claims.";
    CLASS_WAITING = Kind::Gauge, "cozystack_gpu_class_waiting_units", ["class"],
        "Units that Pending claims wait for.";
    EXPIRING = Kind::Gauge, "cozystack_gpu_expiring_units", ["namespace", "class"],
        "Units of claims that have been warned that they will be released.";
    UNIT_SECONDS = Kind::Counter, "cozystack_gpu_unit_seconds_total", ["namespace", "class", "phase"],
        "Units of claims, multiplied by the seconds that they spent in a phase.";
    LENT = Kind::Gauge, "cozystack_gpu_lent_units", ["namespace", "class"],
        "Units of a namespace's idle claims that borrowers use.";
    BORROWED = Kind::Gauge, "cozystack_gpu_borrowed_units", ["namespace", "class"],
        "Lent units that a namespace's pods and VMs use.";
    LENT_SECONDS = Kind::Counter, "cozystack_gpu_lent_unit_seconds_total", ["namespace", "class"],
        "The part of a namespace's unit-seconds in the phase Bound during which borrowers used the units.";
    BORROWED_SECONDS = Kind::Counter, "cozystack_gpu_borrowed_unit_seconds_total", ["namespace", "class"],
        "The part of a namespace's unit-seconds in the phase Attached that was on lent units.";
    RECLAIM_DURATION = RECLAIM_SECONDS, "cozystack_gpu_reclaim_duration_seconds", ["class"],
        "Time that an owner waited for the borrowers of its claim to end.";
    BUDGET_USED = Kind::Gauge, "cozystack_gpu_budget_used_units", ["budget", "key"],
        "Units that count against one limit of a budget, which is `tenant/<namespace>` or a GPUBudget's name.";
    BUDGET_LIMIT = Kind::Gauge, "cozystack_gpu_budget_limit_units", ["budget", "key"],
        "One limit of a budget.";
    BIND_DURATION = WAIT_SECONDS, "cozystack_gpu_bind_duration_seconds", ["class"],
        "Time from the creation of a claim to its first booking.";
    GATE_DURATION = WAIT_SECONDS, "cozystack_gpu_gate_duration_seconds", [],
        "Time from the creation of a gated pod to its release.";
    GATED_PODS = Kind::Gauge, "cozystack_gpu_gated_pods", [],
        "Pods at gpuclaim's scheduling gate.";
    ROUTED_PODS = Kind::Gauge, "cozystack_gpu_routed_pods", [],
        "GPU pods past the gate that wait for a scheduler to place them through the extender.";
    SCHEDULER_UP = Kind::Gauge, "cozystack_gpu_scheduler_up", [],
        "1 if gpuclaim's scheduler has renewed its Lease within a minute, else 0.";
    WRITES = Kind::Counter, "cozystack_gpu_writes_total", ["write", "outcome"],
        "Writes to the API server by outcome: applied, conflict, refused or unknown.";
    REPLANS = Kind::Counter, "cozystack_gpu_replans_total", [],
        "Periodic replans of everything that have begun.";
    REPLAN_WRITES = Kind::Counter, "cozystack_gpu_replan_writes_total", [],
        "Writes that only a periodic replan found, and so came late. The log names each. One reason for waiting that replaces another does not count.";
}

catalogue! { AGENT:
    AGENT_DEVICES = Kind::Gauge, "cozystack_gpu_agent_devices", ["health"],
        "Devices on the node: healthy or unhealthy.";
    AGENT_SYNCS = Kind::Counter, "cozystack_gpu_agent_syncs_total", ["outcome"],
        "Syncs by outcome: unchanged, written or failed.";
    AGENT_SYNC_DURATION = CALL_SECONDS, "cozystack_gpu_agent_sync_duration_seconds", [],
        "Time for one sync: sysfs, kubelet and the API server.";
}
