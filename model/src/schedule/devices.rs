//! Which DRA devices of a node each claim gets: its earlier cards first, then under one PCIe root, then on one
//! NUMA node.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Part;
use crate::ledger::{Ledger, Link, NodeDevices};
use crate::objects::{Card, Claim, Device, DraSource, NUMA_NODE, Name, PCIE_ROOT};

/// What one claim needs of a node's devices.
#[derive(Clone, Copy)]
pub(crate) struct Ask<'a> {
    /// `None` for one that is yet to be made.
    pub claim: Option<&'a Claim>,
    pub source: &'a DraSource,
    pub units: u64,
    /// Its class, if it may have the devices that idle claims of that offer.
    pub borrows_from: Option<&'a Name>,
}

impl<'a> Part<'a> {
    /// `None` unless its class is a DRA class.
    pub fn ask(&self) -> Option<Ask<'a>> {
        Some(Ask {
            claim: self.claim,
            source: self.class.spec.dra.as_ref()?,
            units: self.units,
            borrows_from: None,
        })
    }
}

/// The devices of one [`Ask`] so far.
#[derive(Default)]
struct Choice<'a> {
    /// Those that a pod is using, which stay whatever has become of them.
    fixed: &'a [Card],
    /// The same, as far as they are still published.
    fixed_devices: Vec<&'a Device>,
    others: Vec<&'a Device>,
}

impl<'a> Choice<'a> {
    fn devices(&self) -> impl Iterator<Item = &'a Device> {
        self.fixed_devices.iter().chain(&self.others).copied()
    }

    fn lacking(&self, ask: &Ask<'_>) -> usize {
        usize::try_from(ask.units)
            .unwrap_or(usize::MAX)
            .saturating_sub(self.fixed.len() + self.others.len())
    }
}

/// The cards for each ask, in unit order. `None` unless all get theirs.
pub(crate) fn choose_devices<'a>(
    ledger: &'a Ledger,
    node: &Name,
    asks: &[Ask<'a>],
) -> Option<Vec<Vec<Card>>> {
    if asks.is_empty() {
        return Some(Vec::new());
    }
    // Free devices come first, so lent ones are added one at a time.
    let on_offer = Vec::from_iter(
        asks.iter()
            .filter_map(|ask| ask.borrows_from)
            .flat_map(|class| cards_on_offer(ledger, node, class)),
    );
    (0..=on_offer.len()).find_map(|count| choose_beside(ledger, node, asks, &on_offer[..count]))
}

/// With those that borrowers have.
pub(super) fn cards_on_offer<'a>(
    ledger: &'a Ledger,
    node: &Name,
    class: &'a Name,
) -> impl Iterator<Item = &'a Card> + use<'a> {
    let offers = move |it: &&Claim| {
        it.class == *class
            && it.status.lent.is_some()
            && !ledger.is_being_attached(&it.meta.key)
            && ledger.booked_node(&it.meta.key).is_none_or(|to| it.home() == Some(to))
    };
    ledger
        .store
        .linked::<Claim>(Link::HeldOn(node.clone()))
        .filter(offers)
        .flat_map(|it| &it.status.devices)
}

fn choose_beside<'a>(
    ledger: &'a Ledger,
    node: &Name,
    asks: &[Ask<'a>],
    on_offer: &[&'a Card],
) -> Option<Vec<Vec<Card>>> {
    let devices = ledger.devices_on(node);
    let own = || asks.iter().filter_map(|it| it.claim);
    let is_own = |claim: &Claim| own().any(|it| it.meta.key == claim.meta.key);
    let at_home = || own().filter(|it| it.home() == Some(node));
    let borrowed = at_home().filter(|it| it.status.borrowed > 0).flat_map(|it| &it.status.devices);
    let mut of_others = ledger.taken_devices(
        node,
        &devices,
        is_own,
        &Vec::from_iter(borrowed.chain(on_offer.iter().copied())),
    );
    // A lender's cards stay its own.
    let lent = Vec::from_iter(at_home().flat_map(|it| ledger.lent_cards(it)));
    of_others.retain(|device| !lent.iter().any(|card| card.is_same(&device.card)));
    let taken_beside = |choices: &[Choice<'a>]| {
        Vec::from_iter(of_others.iter().copied().chain(choices.iter().flat_map(Choice::devices)))
    };

    // All keep what they have before any takes more, so that none takes a sibling's card.
    let mut choices = Vec::new();
    for ask in asks {
        choices.push(earlier(ledger, node, &devices, ask, &taken_beside(&choices)));
    }
    for (index, ask) in asks.iter().enumerate() {
        let own = std::mem::take(&mut choices[index]);
        choices[index] = complete(&devices, ask, own, &taken_beside(&choices))?;
    }
    let cards = |it: Choice<'_>| {
        it.fixed.iter().chain(it.others.iter().map(|it| &it.card)).cloned().collect()
    };
    Some(choices.into_iter().map(cards).collect())
}

/// What the claim holds there, or has had fenced.
fn earlier<'a>(
    ledger: &'a Ledger,
    node: &Name,
    devices: &NodeDevices<'a>,
    ask: &Ask<'a>,
    taken: &[&'a Device],
) -> Choice<'a> {
    let (Some(claim), source, mut choice) = (ask.claim, ask.source, Choice::default()) else {
        return Choice::default();
    };
    let held =
        if claim.status.node.as_ref() == Some(node) { &claim.status.devices[..] } else { &[] };
    let by_name = |card: &Card| devices.get(&card.id(&source.driver));
    if !held.is_empty() && ledger.has_devices_in_use(claim) {
        (choice.fixed, choice.fixed_devices) = (held, held.iter().filter_map(by_name).collect());
    }
    let fenced =
        ledger.fence_of(node).iter().filter(|it| it.claim.uid == claim.meta.uid).map(|it| &it.card);
    // If a rival has got a renamed card, the one that now has its old name is still ours.
    let candidates = (held.iter().filter_map(|card| devices.find(source, card)))
        .chain(held.iter().filter_map(by_name))
        .chain(fenced.filter_map(|card| devices.find(source, card)))
        .filter(|device| device.is_usable && source.selects(device));
    let lacking = choice.lacking(ask);
    choice.others = devices.pack(candidates, &[taken, &choice.fixed_devices].concat());
    choice.others.truncate(lacking);
    choice
}

fn complete<'a>(
    devices: &NodeDevices<'a>,
    ask: &Ask<'a>,
    mut choice: Choice<'a>,
    taken: &[&'a Device],
) -> Option<Choice<'a>> {
    let (lacking, usable) = (choice.lacking(ask), devices.usable(ask.source));
    if lacking == 0 && !choice.fixed.is_empty() {
        return Some(choice);
    }
    let sizes: BTreeSet<_> =
        usable.clone().flat_map(Device::partitions).map(|(size, _)| size).collect();
    if sizes.contains(&ask.units) || (!sizes.is_empty() && ask.units > 1) {
        return one_partition(devices, ask, choice, taken);
    }
    if lacking == 0 {
        return Some(choice);
    }

    let taken = Vec::from_iter(taken.iter().copied().chain(choice.devices()));
    // The smallest group that will do, which keeps large ones whole.
    let within_one = |keys: &[&str]| {
        let values: BTreeSet<_> = usable.clone().filter_map(|it| it.any_attribute(keys)).collect();
        let is_ours =
            |value: &&Name| choice.devices().all(|it| it.any_attribute(keys) == Some(*value));
        let group = |value| {
            devices.pack(usable.clone().filter(|it| it.any_attribute(keys) == Some(value)), &taken)
        };
        values
            .into_iter()
            .filter(is_ours)
            .map(group)
            .filter(|it| it.len() >= lacking)
            .min_by_key(Vec::len)
    };
    let more = within_one(PCIE_ROOT).or_else(|| within_one(NUMA_NODE));
    let more = more.unwrap_or_else(|| devices.pack(usable.clone(), &taken));
    choice.others.extend(more.get(..lacking)?);
    Some(choice)
}

/// With the Fabric Manager's partitioning, a claim's cards must be exactly one partition.
fn one_partition<'a>(
    devices: &NodeDevices<'a>,
    ask: &Ask<'a>,
    choice: Choice<'a>,
    taken: &[&'a Device],
) -> Option<Choice<'a>> {
    let id = |device: &'a Device| {
        device.partitions().find(|(size, _)| *size == ask.units).map(|(_, id)| id)
    };
    let taken = [taken, &choice.fixed_devices].concat();
    let place = |device: &Device| choice.others.iter().position(|own| std::ptr::eq(*own, device));
    let partition = |wanted| {
        let mut others =
            devices.pack(devices.usable(ask.source).filter(|it| id(it) == Some(wanted)), &taken);
        others.sort_by_key(|device| place(device).unwrap_or(usize::MAX));
        let is_whole = (choice.fixed.len() + others.len()) as u64 == ask.units;
        (is_whole && choice.fixed_devices.iter().all(|it| id(it) == Some(wanted))).then_some(others)
    };
    let ids: BTreeSet<_> = devices.usable(ask.source).filter_map(id).collect();
    let kept =
        |others: &Vec<&Device>| Reverse(others.iter().filter(|it| place(it).is_some()).count());
    let others = ids.into_iter().filter_map(partition).min_by_key(kept)?;
    Some(Choice { others, ..choice })
}
