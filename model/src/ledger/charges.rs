//! What each claim, consumer and pod is charged, and the totals of those charges.

use std::collections::{BTreeMap, BTreeSet};

use super::{BudgetId, Fact, Ledger, Limit, Link, Supply};
use crate::objects::{Claim, ConsumerId, Key, Kind, Name, Pod, Resources, Vmi};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Account {
    /// Units that claims hold, by node and resource name. Lent ones count once, for their lender.
    Held(Name, Name),
    /// The part of [`Self::Held`] that has a consumer.
    Attached(Name, Name),
    /// Units that idle claims offer to borrowers.
    Offered(Name, Name),
    /// Units that borrowers' claims have beside [`Self::Held`].
    Borrowed(Name, Name),
    /// What pods use and no claim covers, by node and resource name. CPU and memory are among it.
    Unclaimed(Name, Name),
    /// Units on which pods have first call, by node and resource name.
    Called(Name, Name),
    Namespace(Name, Limit),
    /// The sum over the budget's namespaces.
    Budget(BudgetId, Limit),
    /// How many claims of a class are charged.
    Charged(Name),
    /// How many pods wait for a resource name at the scheduler, neither gated, routed nor pinned by us.
    Ungated(Name),
}

/// Wide enough that sums of the largest quantities neither overflow nor saturate.
pub(crate) type Charge = BTreeMap<Account, i128>;

fn add(charge: &mut Charge, account: Account, amount: impl Into<i128>) {
    *charge.entry(account).or_default() += amount.into();
}

fn raise(charge: &mut Charge, other: Charge) {
    for (account, amount) in other {
        let entry = charge.entry(account).or_default();
        *entry = amount.max(*entry);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Holder {
    Claim(Key),
    /// For what its pods use beyond its claims.
    Consumer(ConsumerId),
    FirstCall(ConsumerId),
    /// A pod without devices that is in the store.
    Pod(Key),
    /// Passes its totals on to the budgets that contain it.
    Namespace(Name),
}

/// Units of one class on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Booking {
    pub class: Name,
    /// `None` for a Lost claim.
    pub node: Option<Name>,
    pub units: u64,
    /// How many of those are lent to it.
    pub borrowed: u64,
    pub is_attached: bool,
}

/// What is booked ahead of the writes that make it so.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Intent {
    pub claims: Vec<(Key, Booking)>,
    /// What a consumer will use on a node with no claim to cover it.
    pub load: Option<(ConsumerId, Name, Resources)>,
    /// A class whose finalizer is being removed, and which therefore takes no booking.
    pub unprotects: Option<Name>,
}

#[derive(Debug, Default)]
pub(super) struct Intents {
    claims: BTreeMap<Key, Booking>,
    loads: BTreeMap<ConsumerId, (Name, Resources)>,
    pub unprotected: BTreeSet<Name>,
}

impl Intent {
    /// Whether it takes anything on a node.
    pub fn books(&self) -> bool {
        !self.claims.is_empty() || self.load.is_some()
    }

    pub(super) fn holders(&self) -> BTreeSet<Holder> {
        let claims = self.claims.iter().map(|(key, _)| Holder::Claim(key.clone()));
        claims.chain(self.load.iter().map(|(id, ..)| Holder::Consumer(id.clone()))).collect()
    }
}

impl Intents {
    pub fn insert(&mut self, intent: &Intent) {
        self.claims.extend(intent.claims.iter().cloned());
        self.loads.extend(intent.load.clone().map(|(id, node, load)| (id, (node, load))));
        self.unprotected.extend(intent.unprotects.clone());
    }

    pub fn remove(&mut self, intent: &Intent) {
        intent.claims.iter().for_each(|(key, _)| drop(self.claims.remove(key)));
        intent.load.iter().for_each(|(id, ..)| drop(self.loads.remove(id)));
        intent.unprotects.iter().for_each(|class| _ = self.unprotected.remove(class));
    }

    pub fn claims_on<'a>(&'a self, node: &'a Name) -> impl Iterator<Item = &'a Key> {
        self.claims.iter().filter(move |(_, it)| it.node.as_ref() == Some(node)).map(|(key, _)| key)
    }

    pub fn is_booked_on(&self, claim: &Key, node: &Name) -> bool {
        self.claims.get(claim).is_some_and(|booking| booking.node.as_ref() == Some(node))
    }

    pub fn holders(&self) -> impl Iterator<Item = Holder> {
        let claims = self.claims.keys().cloned().map(Holder::Claim);
        claims.chain(self.loads.keys().cloned().map(Holder::Consumer))
    }
}

impl Ledger {
    pub(crate) fn total(&self, account: &Account) -> u64 {
        self.note(Fact::Total(account));
        self.totals.get(account).map_or(0, |total| u64::try_from(*total).unwrap_or(u64::MAX))
    }

    /// Whether a write that gives the claim to a consumer is under way.
    pub(crate) fn is_being_attached(&self, claim: &Key) -> bool {
        self.note(Fact::Reserved(Kind::Claim, claim));
        self.intents.claims.get(claim).is_some_and(|booking| booking.is_attached)
    }

    /// The node to which a write under way takes the claim.
    pub(crate) fn booked_node(&self, claim: &Key) -> Option<&Name> {
        self.note(Fact::Reserved(Kind::Claim, claim));
        self.intents.claims.get(claim)?.node.as_ref()
    }

    /// What a consumer is charged on one account, beside its claims.
    pub(crate) fn share(&self, id: &ConsumerId, account: &Account) -> u64 {
        let share = self.consumer_charge(id).get(account).copied().unwrap_or(0);
        u64::try_from(share).unwrap_or(u64::MAX)
    }

    /// Makes a change that can alter only these holders' charges, and moves the totals by the difference.
    pub(super) fn recharge<T>(
        &mut self,
        holders: &BTreeSet<Holder>,
        change: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut difference = Charge::new();
        for (account, amount) in holders.iter().flat_map(|holder| self.charge(holder)) {
            add(&mut difference, account, -amount);
        }
        let result = change(self);
        for (account, amount) in holders.iter().flat_map(|holder| self.charge(holder)) {
            add(&mut difference, account, amount);
        }
        difference.into_iter().for_each(|(account, amount)| self.post(account, amount));
        result
    }

    pub(super) fn charge(&self, holder: &Holder) -> Charge {
        match holder {
            Holder::Claim(key) => self.claim_charge(key),
            Holder::Consumer(id) => self.consumer_charge(id),
            Holder::FirstCall(id) => self.first_calls.charge(id),
            Holder::Pod(key) => {
                let pod = self.store.get::<Pod>(key).filter(|pod| !pod.has_ended);
                let bound = pod
                    .filter(|pod| pod.consumer().is_none())
                    .and_then(|pod| Some((pod, pod.node.as_ref()?)));
                bound.map_or_else(Charge::new, |(pod, node)| unclaimed(node, &pod.requests))
            }
            Holder::Namespace(name) => {
                let first = Account::Namespace(name.clone(), Limit::Total);
                let own = self.totals.range(first..).map_while(|(account, amount)| match account {
                    Account::Namespace(owner, limit) if owner == name => Some((limit, *amount)),
                    _ => None,
                });
                let budgets = self.budgets_containing(name);
                own.flat_map(|(limit, amount)| {
                    budgets
                        .iter()
                        .map(move |id| (Account::Budget(id.clone(), limit.clone()), amount))
                })
                .collect()
            }
        }
    }

    /// The larger of what is observed and what is intended, so that a move holds both nodes.
    fn claim_charge(&self, key: &Key) -> Charge {
        let (stored, intended) = (self.store.get::<Claim>(key), self.intents.claims.get(key));
        let observed = stored.filter(|claim| claim.is_charged()).map(|claim| Booking {
            borrowed: claim.status.borrowed,
            class: claim.class.clone(),
            node: claim.home().cloned(),
            units: claim.status.held,
            is_attached: claim.status.attached.is_some(),
        });
        let mut charge = Charge::new();
        let is_taken = intended.is_some_and(|it| it.is_attached);
        for booking in observed.iter().chain(intended) {
            raise(&mut charge, self.booking_charge(&key.namespace, booking));
            let idle = stored.filter(|_| !booking.is_attached).zip(booking.node.as_ref());
            let load = idle.and_then(|(claim, node)| {
                Some((node, claim.placeholder_load(self.class(&claim.class)?, booking.units)?))
            });
            raise(&mut charge, load.map(|(node, load)| unclaimed(node, &load)).unwrap_or_default());
        }
        let Some(resource) =
            observed.iter().chain(intended).find_map(|it| self.resource_of(&it.class))
        else {
            return charge;
        };
        for Booking { node, units, .. } in
            observed.iter().chain(intended).filter(|it| it.borrowed > 0)
        {
            let Some(node) = node else { continue };
            let own =
                charge.get(&Account::Held(node.clone(), resource.clone())).copied().unwrap_or(0);
            charge.insert(
                Account::Borrowed(node.clone(), resource.clone()),
                (i128::from(*units) - own).max(0),
            );
        }
        // An offer ends with the booking that takes the claim away, so no borrower comes between that and its write.
        let offering = stored.filter(|it| {
            it.status.lent.is_some()
                && !is_taken
                && intended.is_none_or(|to| to.node.as_ref() == it.home())
        });
        if let Some((claim, node)) = offering.and_then(|claim| Some((claim, claim.home()?))) {
            add(&mut charge, Account::Offered(node.clone(), resource.clone()), claim.status.held);
        }
        charge
    }

    fn booking_charge(&self, namespace: &Name, booking: &Booking) -> Charge {
        let mut charge = Charge::from([(Account::Charged(booking.class.clone()), 1)]);
        for limit in self.limits_on(&booking.class) {
            add(&mut charge, Account::Namespace(namespace.clone(), limit), booking.units);
        }
        if let (Some(node), Some(resource)) = (&booking.node, self.resource_of(&booking.class)) {
            let own = booking.units.saturating_sub(booking.borrowed);
            add(&mut charge, Account::Held(node.clone(), resource.clone()), own);
            if booking.is_attached {
                add(&mut charge, Account::Attached(node.clone(), resource.clone()), own);
            }
        }
        charge
    }

    fn consumer_charge(&self, id: &ConsumerId) -> Charge {
        let (waiting, placed): (Vec<_>, Vec<_>) =
            self.live_pods(id).partition(|pod| self.waits_for_us(pod));
        let mut charge = Charge::new();
        for pod in &placed {
            let gpus = self.gpus(&pod.requests);
            // Others' pins are not believed for pods that we would not have to keep a place for.
            let place = if gpus.is_empty() && pod.device_uses.is_empty() {
                pod.node.as_ref()
            } else {
                pod.place()
            };
            // A pod that asks for more CPU or memory than there is must not keep others from what there is.
            let counted = if pod.is_turned_down() { &gpus } else { &pod.requests };
            for (account, amount) in place.iter().flat_map(|node| unclaimed(node, counted)) {
                add(&mut charge, account, amount);
            }
            for (resource, units) in gpus.iter() {
                add(&mut charge, raw(id, resource), units);
                if pod.node.is_none() && pod.our_pin().is_none() {
                    add(&mut charge, Account::Ungated(resource.clone()), 1);
                }
            }
        }
        for claim in self.attached_claims(id).filter(|claim| claim.is_charged()) {
            let Some(resource) = self.resource_of(&claim.class) else { continue };
            let mut cover = |account, most: i128| {
                charge.get_mut(&account).map_or(0, |used| {
                    let covered = most.min(*used);
                    *used -= covered;
                    covered
                })
            };
            let held = claim.status.held.into();
            let on_node = claim
                .home()
                .map(|node| cover(Account::Unclaimed(node.clone(), resource.clone()), held));
            cover(raw(id, resource), on_node.unwrap_or(held));
        }
        if placed.is_empty() {
            charge = self.expected_load(id, waiting.first().copied());
        }
        if let Some((node, load)) = self.intents.loads.get(id) {
            let mut intended = unclaimed(node, load);
            for (resource, units) in load.iter().filter(|(name, _)| self.is_class_resource(name)) {
                add(&mut intended, raw(id, resource), units);
            }
            raise(&mut charge, intended);
        }
        charge
    }

    /// Keeps CPU and memory in view between attaching a set and its pod's arrival, so that a burst of
    /// starts is not sent to one node that has the GPUs for all and the memory for one. A start that is
    /// held up keeps none, unless it only waits for a hand-over.
    fn expected_load(&self, id: &ConsumerId, waiting: Option<&Pod>) -> Charge {
        let is_changing_hands =
            self.attached_claims(id).any(|claim| claim.status.is_changing_hands());
        let is_held_up = !is_changing_hands
            && self.attached_claims(id).any(|claim| claim.status.has_other_wait());
        let Some(node) = self.attached_claims(id).find_map(Claim::home).filter(|_| !is_held_up)
        else {
            return Charge::new();
        };
        let mut vmis = self.store.linked::<Vmi>(Link::Consumer(id.clone()));
        let load = match waiting {
            Some(pod) if is_changing_hands => Some(self.load(&pod.requests)),
            Some(pod)
                if pod.claims_ready.is_some() || pod.has_foreign_gate() || !pod.is_gated() =>
            {
                None
            }
            Some(pod) => Some(self.load(&pod.requests)),
            None => vmis
                .find(|vmi| is_changing_hands || vmi.awaits_its_launcher())
                .map(Vmi::generous_load),
        };
        load.map_or_else(Charge::new, |load| unclaimed(node, &load))
    }

    pub(super) fn post(&mut self, account: Account, amount: i128) {
        if amount == 0 {
            return;
        }
        match &account {
            Account::Namespace(namespace, limit) => {
                for id in self.budgets_containing(namespace) {
                    self.post(Account::Budget(id, limit.clone()), amount);
                }
            }
            Account::Budget(id, limit) if amount < 0 => {
                self.touched.supplies.insert(Supply::Budget(id.clone(), limit.clone()));
            }
            Account::Unclaimed(_, resource) if !self.is_class_resource(resource) && amount > 0 => {}
            Account::Unclaimed(node, resource) if !self.is_class_resource(resource) => {
                self.note_room(node)
            }
            Account::Held(node, _)
            | Account::Attached(node, _)
            | Account::Offered(node, _)
            | Account::Borrowed(node, _)
            | Account::Unclaimed(node, _)
            | Account::Called(node, _) => {
                self.stale_nodes.insert(node.clone());
            }
            _ => {}
        }
        self.touched.announce(Fact::Total(&account));
        let total = self.totals.get(&account).unwrap_or(&0) + amount;
        if total == 0 {
            self.totals.remove(&account);
        } else {
            self.totals.insert(account, total);
        }
    }
}

pub(super) fn unclaimed(node: &Name, requests: &Resources) -> Charge {
    let account = |resource: &Name| Account::Unclaimed(node.clone(), resource.clone());
    requests.iter().map(|(resource, amount)| (account(resource), amount.into())).collect()
}

fn raw(consumer: &ConsumerId, resource: &Name) -> Account {
    Account::Namespace(consumer.namespace.clone(), Limit::Raw(resource.clone()))
}
