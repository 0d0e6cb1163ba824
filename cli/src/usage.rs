//! Stored usage, as `usage` and the page read it and hand it on.

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use gpuclaim_api::names::USAGE_NAMESPACE_LABEL;
use gpuclaim_api::{GPUUsageSpec, UsageLine};
use gpuclaim_model::explain::notice;
use gpuclaim_model::objects::{Claim, Kind};
use gpuclaim_model::usage::{Dimension, Month, Period, Row, copy, record, report};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ListParams;
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::cluster::{Cluster, Failure};

/// In place of the claims or workloads that a full record has added up.
const OTHERS: &str = "(others)";
const AMOUNTS: [&str; 4] = ["heldSeconds", "inUseSeconds", "lentSeconds", "borrowedSeconds"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum By {
    Namespace,
    Class,
    Claim,
    Workload,
    Budget,
    Day,
}

impl By {
    fn describe(self) -> (&'static str, Dimension) {
        match self {
            Self::Namespace => ("namespace", Dimension::Namespace),
            Self::Class => ("class", Dimension::Class),
            Self::Claim => ("claim", Dimension::Claim),
            Self::Workload => ("workload", Dimension::Workload),
            Self::Budget => ("budget", Dimension::Budget),
            Self::Day => ("day", Dimension::Day),
        }
    }

    pub fn name(self) -> &'static str {
        self.describe().0
    }
}

/// The records that bear on a period.
pub struct Records {
    all: Vec<GPUUsageSpec>,
    period: Period,
    /// Why the sums may be short, in sentences.
    warnings: Vec<String>,
}

pub struct Sums {
    pub by: Vec<By>,
    pub rows: Vec<Row>,
    pub warnings: Vec<String>,
}

impl Records {
    /// Of all namespaces if `namespace` is empty. A user who may not read the records gets the namespace's copy.
    pub async fn read(cluster: &Cluster, namespace: &str, period: Period) -> Result<Self> {
        match originals(cluster, namespace, period).await {
            Ok(all) => Ok(Self { all, period, warnings: Vec::new() }),
            Err(failure) if !failure.is_forbidden() => Err(failure.into()),
            Err(failure) if namespace.is_empty() => bail!(
                "the usage of all namespaces takes the right to list gpuusages. Leave out -A for your own: {failure}"
            ),
            Err(_) => Self::of_copy(cluster, namespace, period).await,
        }
    }

    async fn of_copy(cluster: &Cluster, namespace: &str, period: Period) -> Result<Self> {
        let path = format!("/api/v1/namespaces/{namespace}/configmaps/{}", copy::NAME);
        let Some(map) = cluster.get::<ConfigMap>(&path).await? else {
            let holds =
                |json: &str| serde_json::from_str::<Claim>(json).map(|it| it.home().is_some());
            let is_due = cluster
                .list(Kind::Claim, namespace, holds)
                .await
                .is_ok_and(|all| all.contains(&true));
            ensure!(
                !is_due,
                "{namespace} holds units, but has no copy of its usage. The controller makes the ConfigMap {} within seconds of a booking, and again within ten minutes of its deletion, if the quota on ConfigMaps has room. An administrator can read the usage itself",
                copy::NAME
            );
            return Ok(Self { all: Vec::new(), period, warnings: Vec::new() });
        };
        ensure!(
            notice::is_ours(&map),
            "the ConfigMap {} is not gpuclaim's, and is in the way of this namespace's copy of its usage. Keep its data under another name",
            copy::NAME
        );
        let months = map.binary_data.clone().unwrap_or_default();
        let all = months.values().map(copy::unpack).collect::<Result<_, _>>().ok();

        let all = all.ok_or_else(|| anyhow!("the ConfigMap {} is not as gpuclaim writes it. Delete it, and gpuclaim makes a new copy within ten minutes", copy::NAME))?;
        let wanted = Month::of(period.first)..=Month::of(period.last);
        let is_missing = |month: &String| {
            !months.contains_key(month) && month.parse().is_ok_and(|it| wanted.contains(&it))
        };
        let missing =
            copy::versions(map.metadata.annotations.as_ref()).into_keys().filter(is_missing);
        let warnings = missing.map(|month| format!("{month} is left out, since this namespace's copy has no room for it. An administrator can read it"));
        Ok(Self { all, period, warnings: warnings.collect() })
    }

    pub fn sums(&self, cluster: &Cluster, by: &[By]) -> Sums {
        let dimensions = Vec::from_iter(by.iter().map(|it| it.describe().1));
        let report = report(&self.all, self.period, &dimensions, cluster.now());
        let damaged = report.damaged.iter().map(|name| {
            format!("GPUUsage {name} has lines that cannot be read, and they are left out")
        });
        Sums {
            by: by.into(),
            rows: report.rows,
            warnings: self.warnings.iter().cloned().chain(damaged).collect(),
        }
    }
}

async fn originals(
    cluster: &Cluster,
    namespace: &str,
    period: Period,
) -> Result<Vec<GPUUsageSpec>, Failure> {
    let list = async |mut selector: String| {
        if !namespace.is_empty() {
            selector += &format!(",{USAGE_NAMESPACE_LABEL}={namespace}");
        }
        let read = |json: &str| serde_json::from_str::<record::Stored>(json).map(|it| it.spec);
        // From the API server's cache. To select from etcd, it would decode the records of every month.
        let params = ListParams::default().labels(&selector).match_any();
        cluster.list_with(record::PATH, "GPUUsage", params, read).await?.ok_or_else(|| Failure {
            code: 404,
            message:
                "the cluster has no gpuusages. Install or upgrade gpuclaim's CRDs and controller"
                    .into(),
        })
    };
    let current = Month::at(cluster.now());
    let (first, last) = (Month::of(period.first).min(current), Month::of(period.last).min(current));
    let left_open = list(record::left_open_before(first, current)).await?;
    list(record::bearing_on(first, last, &left_open)).await
}

/// `None` for a key that the row has no value for.
pub fn names(row: &Row) -> impl Iterator<Item = Option<&str>> {
    row.keys.iter().map(|key| match key.as_str() {
        "" => None,
        UsageLine::MANY => Some(OTHERS),
        name => Some(name),
    })
}

pub fn amounts(Row { seconds, .. }: &Row) -> [u64; 4] {
    [seconds.held, seconds.in_use, seconds.lent, seconds.borrowed]
}

impl Sums {
    pub fn csv(&self) -> Result<String> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(self.by.iter().map(|it| it.name()).chain(AMOUNTS))?;
        for row in &self.rows {
            let names =
                self.by.iter().zip(names(row)).map(|(by, name)| match name.unwrap_or_default() {
                    name if *by == By::Day || stays_text(name) => name.to_owned(),
                    name => format!("'{name}"),
                });
            csv.write_record(names.chain(amounts(row).map(|it| it.to_string())))?;
        }
        String::from_utf8(csv.into_inner()?).context("the CSV is no text")
    }
}

/// Whether a spreadsheet takes it for no formula, number, date or truth value.
fn stays_text(name: &str) -> bool {
    const MONTHS: &str =
        "january february march april may june july august september october november december";
    let lower = name.to_ascii_lowercase();
    let (word, rest) =
        lower.split_at(lower.find(|it: char| !it.is_ascii_alphabetic()).unwrap_or(lower.len()));
    let is_month = word.len() >= 3 && MONTHS.split(' ').any(|month| month.starts_with(word));
    let is_date = is_month && !rest.is_empty() && !rest.contains(char::is_alphabetic);
    ["", OTHERS].contains(&name)
        || !(word.is_empty() || is_date || ["true", "false"].contains(&&*lower))
}

/// A list of objects, each with the keys in the order that was asked for.
impl Serialize for Sums {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        struct Object<'a>(&'a [By], &'a Row);

        impl Serialize for Object<'_> {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let mut map = out.serialize_map(None)?;
                self.0
                    .iter()
                    .zip(names(self.1))
                    .try_for_each(|(by, name)| map.serialize_entry(by.name(), &name))?;
                AMOUNTS
                    .iter()
                    .zip(amounts(self.1))
                    .try_for_each(|(key, it)| map.serialize_entry(key, &it))?;
                map.end()
            }
        }

        out.collect_seq(self.rows.iter().map(|row| Object(&self.by, row)))
    }
}

#[cfg(test)]
mod tests {
    use gpuclaim_api::UsageAmounts;

    use super::*;

    #[test]
    fn a_name_stays_text_in_a_spreadsheet() {
        let cell = |name: &str| {
            let row = Row {
                keys: vec![name.into(), "2030-01-31".into()],
                seconds: UsageAmounts { held: 7, ..Default::default() },
            };
            let csv = Sums { by: vec![By::Claim, By::Day], rows: vec![row], warnings: Vec::new() }
                .csv()
                .unwrap();
            let header = "claim,day,heldSeconds,inUseSeconds,lentSeconds,borrowedSeconds\n";
            csv.strip_prefix(header)
                .unwrap()
                .strip_suffix(",2030-01-31,7,0,0,0\n")
                .unwrap()
                .to_owned()
        };
        for name in
            ["=1+1", "+1", "-1", "@a", "\tx", "007", "1e5", "2030-01", "mar-1", "June7", "TRUE"]
        {
            assert_eq!(cell(name), format!("'{name}"));
        }
        for name in ["train", "vm/a", "march", "marketing-1", "may-1-b", "h100", ""] {
            assert_eq!(cell(name), name);
        }
        assert_eq!([cell("a,=\"b\""), cell("*")], ["\"a,=\"\"b\"\"\"", OTHERS]);
    }
}
