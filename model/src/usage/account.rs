//! One namespace's usage, as it is read from its records and written to them.

use std::collections::BTreeMap;
use std::ops::Range;

use gpuclaim_api::{GPUUsage, GPUUsageSpec, UsageAmounts, UsageBudget, UsageLine};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::lines::{Item, Lines, NOW};
use super::month::{DAY, at};
use super::{Month, Payer, day_of, record};

/// With these, a record stays under a quarter of what etcd takes.
const MOST_BYTES_OF_DAYS: usize = 256 << 10;
const MOST_BYTES_OF_UNITS: usize = 64 << 10;

/// Times are Unix seconds.
#[derive(Debug, Default)]
pub(super) struct Account {
    /// What has been held since `as_of`.
    pub units: Lines,
    /// Those that contain the namespace.
    pub budgets: Vec<String>,
    pub as_of: i64,
    pub sheets: BTreeMap<Month, Sheet>,
}

/// One month.
#[derive(Debug, Default)]
pub(super) struct Sheet {
    pub lines: Lines,
    /// With the first and the last day of each.
    pub budgets: BTreeMap<String, (u8, u8)>,
    /// Somebody's edit, which is kept as it is.
    pub unreadable: Vec<String>,
    /// Whether its stored record has all of it, and is not open.
    pub is_settled: bool,
}

/// Each is counted up to the time of its last record.
pub(super) fn accounts(records: &[GPUUsageSpec]) -> BTreeMap<Payer, Account> {
    let mut records = Vec::from_iter(records);
    records.sort_by(|a, b| a.month.cmp(&b.month));
    let mut accounts = BTreeMap::<_, Account>::new();
    for record in records {
        let Ok(month) = record.month.parse() else { continue };
        let payer = Payer {
            namespace: record.namespace.as_str().into(),
            uid: record.namespace_uid.as_str().into(),
        };
        accounts.entry(payer).or_default().read(month, record);
    }
    accounts
}

fn day_at(second: i64) -> u8 {
    day_of(at(second)).day().unsigned_abs()
}

impl Account {
    fn read(&mut self, month: Month, record: &GPUUsageSpec) {
        // The record before this one is still open if a leader died between writing the two.
        self.count_until(month.start().as_second());
        self.as_of = record.as_of.0.clamp(month.start(), month.end()).as_second();
        (self.units, self.budgets) = Default::default();
        let mut sheet = Sheet::default();
        for text in &record.lines {
            let Ok(UsageLine { class, claim, workload, now, days }) = text.parse() else {
                sheet.unreadable.push(text.clone());
                continue;
            };
            let item = Item { class: class.into(), claim: claim.into(), workload: workload.into() };
            days.into_iter().for_each(|(day, amounts)| sheet.lines.add(&item, day, amounts, 1));
            if now != UsageAmounts::default() {
                self.units.add(&item, NOW, now, 1);
            }
        }
        for UsageBudget { name, first_day, last_day } in record.budgets.iter().cloned() {
            self.budgets.extend(last_day.is_none().then(|| name.clone()));
            sheet.budgets.insert(name, (first_day, last_day.unwrap_or(day_at(self.as_of))));
        }
        sheet.is_settled = self.units.is_empty();
        self.sheets.insert(month, sheet);
    }

    pub fn count_until(&mut self, time: i64) {
        let units = std::mem::take(&mut self.units);
        self.count(&units, self.as_of..time);
        (self.units, self.as_of) = (units, self.as_of.max(time));
    }

    pub fn count(&mut self, units: &Lines, Range { mut start, end }: Range<i64>) {
        while start < end && !units.is_empty() {
            let (day, until) = (day_at(start), end.min((start.div_euclid(DAY) + 1) * DAY));
            let sheet = self.sheet_at(start);
            for (item, _, amounts) in units.entries() {
                sheet.lines.add(item, day, amounts, until.abs_diff(start));
            }
            start = until;
        }
    }

    /// For a time at which units are held.
    fn sheet_at(&mut self, second: i64) -> &mut Sheet {
        let (sheet, day) = (self.sheets.entry(Month::at(at(second))).or_default(), day_at(second));
        for budget in &self.budgets {
            let (first, last) = sheet.budgets.entry(budget.clone()).or_insert((day, day));
            (*first, *last) = (day.min(*first), day.max(*last));
        }
        sheet.is_settled = false;
        sheet
    }

    pub fn written_units(&self) -> Vec<String> {
        self.units.clone().written(MOST_BYTES_OF_UNITS)
    }

    /// Those that differ from what is stored, the newest first: the units must always be in some record.
    pub fn records(&mut self, payer: &Payer) -> Vec<(Month, GPUUsage)> {
        if !self.units.is_empty() {
            self.sheet_at(self.as_of);
        }
        let mut units = self.written_units();
        let unsettled = self.sheets.iter_mut().rev().filter(|(_, sheet)| !sheet.is_settled);
        let mut records = Vec::new();
        for (month, sheet) in unsettled {
            let mut lines = std::mem::take(&mut units);
            let is_open = !lines.is_empty();
            lines.extend(sheet.lines.written(MOST_BYTES_OF_DAYS));
            lines.extend(sheet.unreadable.iter().cloned());
            let budgets = sheet.budgets.iter().map(|(name, (first, last))| UsageBudget {
                name: name.clone(),
                first_day: *first,
                last_day: (!is_open || !self.budgets.contains(name)).then_some(*last),
            });
            let spec = GPUUsageSpec {
                namespace: payer.namespace.to_string(),
                namespace_uid: payer.uid.to_string(),
                month: month.to_string(),
                as_of: Time(at(self.as_of).min(month.end())),
                budgets: budgets.collect(),
                lines,
            };
            records.push((*month, record::object(payer, spec, is_open)));
        }
        records
    }
}
