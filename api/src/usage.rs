//! GPUUsage: what one namespace held in one month.

use std::fmt;
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube_derive::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The units that a namespace held, by day.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Deserialize, Serialize)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpu.cozystack.io",
    version = "v1alpha1",
    kind = "GPUUsage",
    plural = "gpuusages",
    doc = "What one namespace held in one UTC month. Only the controller writes it, and it outlives the namespace. `kubectl gpu usage` adds these up.",
    derive = "PartialEq",
    annotation("helm.sh/resource-policy", "keep"),
    printcolumn(name = "Of", type_ = "string", json_path = ".spec.namespace"),
    printcolumn(name = "Month", type_ = "string", json_path = ".spec.month"),
    printcolumn(name = "As-Of", type_ = "string", json_path = ".spec.asOf")
)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct GPUUsageSpec {
    /// The namespace.
    pub namespace: String,

    /// Its UID. A later namespace of the same name has records of its own.
    pub namespace_uid: String,

    /// Such as 2030-01.
    #[schemars(regex(pattern = "^2[0-9]{3}-(0[1-9]|1[0-2])$"))]
    pub month: String,

    /// The days in lines are counted up to this time.
    pub as_of: Time,

    /// The budgets that contained the namespace while it held units.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<UsageBudget>,

    /// Each is `CLASS CLAIM WORKLOAD`, with `-` for none and `*` for many, and then entries such as `17=7200,3600`: a
    /// day of the month, and its unit-seconds held, in use, lent and borrowed, without the zeros at the end. `now` in
    /// place of a day gives the units from asOf on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<String>,
}

impl Default for GPUUsageSpec {
    fn default() -> Self {
        let (namespace, namespace_uid, month, budgets, lines) = Default::default();
        Self { namespace, namespace_uid, month, as_of: Time(Default::default()), budgets, lines }
    }
}

/// The days of a month on which a budget contained a namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UsageBudget {
    /// Such as gpubudget/research or tenant/tenant-acme.
    pub name: String,

    /// The first of those days.
    pub first_day: u8,

    /// The last. Absent while that goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_day: Option<u8>,
}

/// Units, or unit-seconds. The other three are parts of `held`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UsageAmounts {
    /// On a node, whether idle or in use.
    pub held: u64,
    /// With a VM or pod of the claim's own.
    pub in_use: u64,
    /// Idle, and in use by borrowers.
    pub lent: u64,
    /// Lent to this claim by others.
    pub borrowed: u64,
}

/// One of [`GPUUsageSpec::lines`]. Lines with the same names add up.
///
/// ```
/// let line: gpuclaim_api::UsageLine = "h100 train vm/trainer 17=7200,3600".parse()?;
/// assert_eq!((line.days[0].0, line.days[0].1.in_use), (17, 3600));
/// # Ok::<(), gpuclaim_api::UsageLineError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UsageLine {
    /// The GPUClass. Like the next two, it has no white space.
    pub class: String,
    /// Empty for a claim that was made for its workload, and for a pod that has none.
    pub claim: String,
    /// Such as `vm/trainer` or `job/nightly`. Empty while a claim is idle.
    pub workload: String,
    /// The units from [`GPUUsageSpec::as_of`] on, until now or until the namespace's next record begins.
    pub now: UsageAmounts,
    /// Unit-seconds by day of the month.
    pub days: Vec<(u8, UsageAmounts)>,
}

/// A line that is not as [`GPUUsageSpec::lines`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsageLineError;

impl fmt::Display for UsageLineError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(
            "write a class, a claim and a workload, and then entries such as 17=7200,3600",
        )
    }
}

impl std::error::Error for UsageLineError {}

const NONE: &str = "-";
const NOW: &str = "now";

impl UsageLine {
    /// In place of the claims or workloads that a full record has added up.
    pub const MANY: &str = "*";
}

impl fmt::Display for UsageLine {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [&self.class, &self.claim, &self.workload];
        out.write_str(&names.map(|name| if name.is_empty() { NONE } else { name }).join(" "))?;
        if self.now != UsageAmounts::default() {
            write!(out, " {NOW}={}", self.now)?;
        }
        self.days.iter().try_for_each(|(day, amounts)| write!(out, " {day}={amounts}"))
    }
}

impl FromStr for UsageLine {
    type Err = UsageLineError;

    fn from_str(text: &str) -> Result<Self, UsageLineError> {
        let mut words = text.split_ascii_whitespace();
        let mut name = || {
            words
                .next()
                .map(|word| if word == NONE { "" } else { word }.to_owned())
                .ok_or(UsageLineError)
        };
        let mut line =
            Self { class: name()?, claim: name()?, workload: name()?, ..Self::default() };
        for entry in words {
            match entry.split_once('=').ok_or(UsageLineError)? {
                (NOW, amounts) => line.now = amounts.parse()?,
                (day, amounts) => {
                    let day = day.parse().ok().filter(|day| (1..=31).contains(day));
                    line.days.push((day.ok_or(UsageLineError)?, amounts.parse()?));
                }
            }
        }
        Ok(line)
    }
}

impl fmt::Display for UsageAmounts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.held)?;
        let parts = [self.in_use, self.lent, self.borrowed];
        let shown = parts.iter().rposition(|part| *part > 0).map_or(0, |last| last + 1);
        parts[..shown].iter().try_for_each(|part| write!(out, ",{part}"))
    }
}

impl FromStr for UsageAmounts {
    type Err = UsageLineError;

    fn from_str(text: &str) -> Result<Self, UsageLineError> {
        let mut parts = text.split(',');
        let mut next = || parts.next().map_or(Ok(0), str::parse).map_err(|_| UsageLineError);
        let amounts = Self { held: next()?, in_use: next()?, lent: next()?, borrowed: next()? };
        parts.next().map_or(Ok(amounts), |_| Err(UsageLineError))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_written_as_it_was_read_and_nonsense_is_refused() {
        for text in ["a b - now=2,0,1 1=5 31=7,7,0,3", "a - job/x 2=1,1", "a * * now=1"] {
            assert_eq!(text.parse::<UsageLine>().map(|it| it.to_string()).as_deref(), Ok(text));
        }
        for text in [
            "",
            "a b",
            "a b c 0=1",
            "a b c 32=1",
            "a b c 1=",
            "a b c 1=-1",
            "a b c 1=1,1,1,1,1",
            "a b c d",
        ] {
            assert_eq!(text.parse::<UsageLine>(), Err(UsageLineError), "{text}");
        }
    }
}
