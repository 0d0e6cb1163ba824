//! The leader's count of usage.
//!
//! It reads the records once, and from then on writes whole records from its own count. So a write that is
//! repeated, or whose answer is lost, bills nothing twice.

use std::collections::BTreeMap;

use gpuclaim_api::{GPUUsage, GPUUsageSpec};
use jiff::Timestamp;

use super::account::{Account, accounts};
use super::lines::{Lines, NOW};
use super::month::at;
use super::{Holding, Holdings, Month, Payer};
use crate::objects::Name;

#[derive(Debug, Default)]
pub struct Book {
    entries: BTreeMap<Payer, Entry>,
    /// The latest time that it was told, in Unix seconds. A clock that is set back counts nothing twice.
    now: i64,
}

#[derive(Debug, Default)]
struct Entry {
    account: Account,
    /// The time of the first change that no stored record has.
    unstored_since: Option<i64>,
    /// That of the first change after the last draft.
    undrafted_since: Option<i64>,
}

/// What is to be written for one namespace, in this order.
#[derive(Debug)]
pub struct Draft {
    pub payer: Payer,
    pub records: Vec<(Month, GPUUsage)>,
}

fn units_of<'a>(holdings: impl IntoIterator<Item = &'a Holding>) -> Lines {
    let mut units = Lines::default();
    holdings.into_iter().for_each(|it| units.add(&it.item, NOW, it.units, 1));
    units
}

impl Entry {
    fn note_change(&mut self, time: i64) {
        self.unstored_since.get_or_insert(time);
        self.undrafted_since.get_or_insert(time);
        // Its record may be open, with units that are gone now.
        self.account.sheets.entry(Month::at(at(self.account.as_of))).or_default().is_settled =
            false;
    }
}

impl Book {
    /// `checkpoint` is the last leader's [`Self::stored_until`], and `records` are those that bear on the time since.
    ///
    /// What they have is counted up to the checkpoint, and what is `present` from there, or from its own start.
    pub fn resume(
        records: &[GPUUsageSpec],
        checkpoint: Option<Timestamp>,
        present: Vec<Holdings>,
        now: Timestamp,
    ) -> Self {
        let (now, checkpoint) = (now.as_second(), checkpoint.map(|it| it.min(now).as_second()));
        let mut accounts = accounts(records);
        let mut present = BTreeMap::from_iter(present.into_iter().map(|it| (it.payer.clone(), it)));
        for payer in
            present.iter().filter(|(_, it)| !it.holdings.is_empty()).map(|(payer, _)| payer)
        {
            accounts.entry(payer.clone()).or_insert_with(|| Account {
                as_of: checkpoint.unwrap_or(now),
                ..Account::default()
            });
        }
        let entries = accounts.into_iter().map(|(payer, mut account)| {
            account.count_until(checkpoint.unwrap_or(account.as_of));
            let (before, known_until) =
                ((account.written_units(), account.budgets.clone()), account.as_of);
            let Holdings { budgets, holdings, .. } = present.remove(&payer).unwrap_or_default();
            account.budgets = if holdings.is_empty() { Vec::new() } else { budgets };
            for holding in &holdings {
                account
                    .count(&units_of([holding]), holding.since.as_second().max(known_until)..now);
            }
            (account.units, account.as_of) = (units_of(&holdings), known_until.max(now));
            let is_changed = before != (account.written_units(), account.budgets.clone());
            let mut entry = Entry { account, ..Entry::default() };
            if is_changed {
                entry.note_change(known_until);
            }
            (payer, entry)
        });
        Self { entries: entries.collect(), now }
    }

    /// Notes what a namespace holds from now on. `None` if it is gone.
    pub fn set(&mut self, namespace: &Name, present: Option<Holdings>, now: Timestamp) {
        self.pass(now);
        let first = Payer { namespace: namespace.clone(), uid: Name::default() };
        let namesakes = self
            .entries
            .range(first..)
            .map(|(payer, _)| payer)
            .take_while(|it| it.namespace == *namespace);
        let gone = Vec::from_iter(
            namesakes.filter(|it| present.as_ref().is_none_or(|now| now.payer != **it)).cloned(),
        );
        for payer in gone {
            self.hold(Holdings { payer, ..Holdings::default() });
        }
        present.into_iter().for_each(|it| self.hold(it));
    }

    fn hold(&mut self, Holdings { payer, budgets, holdings }: Holdings) {
        let units = units_of(&holdings);
        let budgets = if units.is_empty() { Vec::new() } else { budgets };
        let known = self.entries.get(&payer).map(|it| &it.account);
        if known.map_or(units.is_empty(), |it| it.units == units && it.budgets == budgets) {
            return;
        }
        let entry = self.entries.entry(payer).or_default();
        entry.account.count_until(self.now);
        (entry.account.units, entry.account.budgets) = (units, budgets);
        entry.note_change(self.now);
    }

    /// Call it once every namespace's changes up to that time are [`Self::set`].
    pub fn pass(&mut self, now: Timestamp) {
        self.now = self.now.max(now.as_second());
    }

    /// Those with a change to store, or with a month that has ended.
    pub fn due(&mut self) -> Vec<Payer> {
        let (current, mut due) = (Month::at(at(self.now)), Vec::new());
        self.entries.retain(|payer, Entry { account, unstored_since, .. }| {
            account.sheets.retain(|month, sheet| *month >= current || !sheet.is_settled);
            if unstored_since.is_some() || account.sheets.keys().any(|month| *month < current) {
                due.push(payer.clone());
            }
            !account.sheets.is_empty()
        });
        due
    }

    pub fn draft(&mut self, payer: Payer) -> Draft {
        let records = self.entries.get_mut(&payer).map(|entry| {
            entry.undrafted_since = None;
            entry.account.count_until(self.now);
            entry.account.records(&payer)
        });
        Draft { records: records.unwrap_or_default(), payer }
    }

    /// For the last draft of its namespace.
    pub fn mark_stored(&mut self, draft: &Draft) {
        let Some(entry) = self.entries.get_mut(&draft.payer) else { return };
        entry.unstored_since = entry.undrafted_since;
        let is_at_rest = entry.unstored_since.is_none() && entry.account.units.is_empty();
        for (month, record) in &draft.records {
            let Some(sheet) = entry.account.sheets.get_mut(month) else { continue };
            sheet.is_settled = is_at_rest || record.spec.as_of.0 >= month.end();
        }
    }

    /// The time up to which every change is in a stored record.
    pub fn stored_until(&self) -> Timestamp {
        at(self.entries.values().filter_map(|it| it.unstored_since).fold(self.now, i64::min))
    }
}
