//! Adds records up.

use std::collections::BTreeMap;

use gpuclaim_api::{GPUUsageSpec, UsageAmounts};
use jiff::Timestamp;
use jiff::civil::Date;

use super::account::accounts;
use super::lines::add;
use super::{Item, Month};
use crate::objects::Name;

/// What rows can be told apart by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Namespace,
    Class,
    /// Or the workload, of units that have no claim with a name of its own.
    Claim,
    Workload,
    /// A namespace counts in each budget that contains it.
    Budget,
    Day,
}

/// UTC days, with both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    pub first: Date,
    pub last: Date,
}

impl From<Month> for Period {
    fn from(month: Month) -> Self {
        Self { first: month.first_day(), last: month.last_day() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// One for each dimension, and empty where there is none.
    pub keys: Vec<Name>,
    pub seconds: UsageAmounts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// In the order of their keys.
    pub rows: Vec<Row>,
    /// The names of the records with lines that cannot be read, and are left out.
    pub damaged: Vec<String>,
}

pub fn report(
    records: &[GPUUsageSpec],
    period: Period,
    by: &[Dimension],
    now: Timestamp,
) -> Report {
    let (mut sums, mut damaged) = (BTreeMap::<Vec<Name>, UsageAmounts>::new(), Vec::new());
    let months = Month::of(period.first)..=Month::of(period.last);
    for (payer, mut account) in accounts(records) {
        account.count_until(now.min(months.end().end()).as_second());
        for (month, sheet) in account.sheets.iter().filter(|(month, _)| months.contains(month)) {
            damaged.extend(sheet.unreadable.first().map(|_| format!("{}{month}", payer.prefix())));
            let days = Vec::from_iter((0..=31).map(|number| {
                let day =
                    month.day(number).filter(|it| (period.first..=period.last).contains(it))?;
                let under = sheet.budgets.iter().filter(|(_, (first, last))| {
                    by.contains(&Dimension::Budget) && (*first..=*last).contains(&number)
                });
                let mut budgets = Vec::from_iter(under.map(|(name, _)| Name::from(name.as_str())));
                budgets.resize(budgets.len().max(1), Name::default());
                Some((Name::from(day.to_string()), budgets))
            }));
            for (item, number, seconds) in sheet.lines.entries() {
                let Some((day, budgets)) = &days[usize::from(number)] else { continue };
                for budget in budgets {
                    let keys =
                        by.iter().map(|it| key(*it, &payer.namespace, item, budget, day).clone());
                    add(sums.entry(keys.collect()).or_default(), seconds, 1);
                }
            }
        }
    }
    Report {
        rows: sums.into_iter().map(|(keys, seconds)| Row { keys, seconds }).collect(),
        damaged,
    }
}

fn key<'a>(
    dimension: Dimension,
    namespace: &'a Name,
    item: &'a Item,
    budget: &'a Name,
    day: &'a Name,
) -> &'a Name {
    match dimension {
        Dimension::Namespace => namespace,
        Dimension::Class => &item.class,
        Dimension::Claim if !item.claim.is_empty() => &item.claim,
        Dimension::Claim | Dimension::Workload => &item.workload,
        Dimension::Budget => budget,
        Dimension::Day => day,
    }
}
