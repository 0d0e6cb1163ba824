//! Amounts of CPU, memory and devices.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::Name;
use super::pool::Pool;
use crate::quantity::{NotAQuantity, Quantity};

pub const CPU: Name = Name(arcstr::literal!("cpu"));
pub const MEMORY: Name = Name(arcstr::literal!("memory"));
pub const PODS: Name = Name(arcstr::literal!("pods"));

/// Amounts by resource name, sorted. CPU is in thousandths.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "Option<BTreeMap<Name, Value>>")]
pub struct Resources(Option<Amounts>);

/// Never empty, and copied on write.
type Amounts = Arc<Vec<(Name, u64)>>;

/// A quantity in any of its JSON forms.
pub(super) fn quantity(value: &Value) -> Result<Quantity, NotAQuantity> {
    match value {
        Value::Null => Ok(Quantity::default()),
        Value::String(text) => text.parse(),
        Value::Number(number) => number.to_string().parse(),
        _ => Err(NotAQuantity),
    }
}

impl From<Option<BTreeMap<Name, Value>>> for Resources {
    fn from(written: Option<BTreeMap<Name, Value>>) -> Self {
        let amount = |(name, value): (Name, Value)| {
            let scale = if name == CPU { 3 } else { 0 };
            // What cannot be read is taken to be more than any node or claim has.
            (name, quantity(&value).map_or(u64::MAX, |quantity| quantity.rounded_up(scale)))
        };
        let written = written.filter(|it| !it.is_empty());
        Self(written.map(|it| Arc::new(it.into_iter().map(amount).collect())))
    }
}

impl FromIterator<(Name, u64)> for Resources {
    /// Adds up the amounts of each name.
    fn from_iter<T: IntoIterator<Item = (Name, u64)>>(amounts: T) -> Self {
        let mut resources = Self::default();
        amounts.into_iter().for_each(|(name, amount)| resources.add(&name, amount));
        resources
    }
}

impl Resources {
    /// The amount, if the name is listed, even with zero.
    pub fn listed(&self, name: &str) -> Option<u64> {
        self.position(name).ok().map(|index| self.all()[index].1)
    }

    pub fn get(&self, name: &str) -> u64 {
        self.listed(name).unwrap_or(0)
    }

    /// The amounts above zero.
    pub fn iter(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.all().iter().filter(|(_, amount)| *amount > 0).map(|(name, amount)| (name, *amount))
    }

    /// Also those whose amount is zero.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.all().iter().map(|(name, _)| name)
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// The amounts above zero whose names `keep` accepts.
    pub fn only(&self, keep: impl Fn(&Name) -> bool) -> Self {
        self.iter().filter(|(name, _)| keep(name)).map(|(name, n)| (name.clone(), n)).collect()
    }

    pub fn add(&mut self, name: &Name, amount: u64) {
        self.update(name, |old| old.saturating_add(amount));
    }

    pub fn times(&self, factor: u64) -> Self {
        self.iter().map(|(name, amount)| (name.clone(), amount.saturating_mul(factor))).collect()
    }

    pub fn fits_in(&self, other: &Self) -> bool {
        self.iter().all(|(name, amount)| amount <= other.get(name))
    }

    pub(crate) fn merge(&mut self, other: &Self, combine: impl Fn(u64, u64) -> u64) {
        other
            .all()
            .iter()
            .for_each(|(name, amount)| self.update(name, |old| combine(old, *amount)));
    }

    fn update(&mut self, name: &Name, change: impl FnOnce(u64) -> u64) {
        let position = self.position(name);
        let all = Arc::make_mut(self.0.get_or_insert_default());
        match position {
            Ok(index) => all[index].1 = change(all[index].1),
            Err(index) => all.insert(index, (name.clone(), change(0))),
        }
    }

    /// From now on it takes no more memory if an equal one is held.
    pub(super) fn share(&mut self) {
        static AMOUNTS: Pool<Amounts> = Pool::new(|it| Arc::strong_count(it) > 1);
        self.0 = self.0.take().map(|amounts| AMOUNTS.share_value(amounts));
    }

    fn all(&self) -> &[(Name, u64)] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.all().binary_search_by(|(known, _)| known.as_str().cmp(name))
    }
}

/// A `resources` field.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WireResources {
    requests: Resources,
    limits: Resources,
    pub claims: Vec<WireClaimRequest>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WireClaimRequest {
    pub name: Name,
    pub request: Name,
}

impl WireResources {
    /// A limit stands in for a missing request. For a device the larger counts, since the two must agree.
    pub fn effective(&self) -> Resources {
        let mut effective = self.requests.clone();
        for (name, limit) in self.limits.iter() {
            if name.contains('/') || self.requests.listed(name).is_none() {
                effective.update(name, |request| request.max(limit));
            }
        }
        effective
    }
}
