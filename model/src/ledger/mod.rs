//! Who holds and uses what.
//!
//! ```text
//! Change → observe → store (objects and indexes) → charges (totals) → availability (per node and class)
//! ```
//!
//! Totals change only by taking off a holder's old charge and adding its new one; [`edits`] says which rare
//! changes rebuild them. Every accessor notes what it reads ([`reads`]), and every change what it has
//! altered ([`touched`]). A new accessor of a new field needs both.

mod allocations;
mod availability;
mod budgets;
mod census;
mod charges;
mod claim_sets;
mod consumer;
mod device_counts;
mod devices;
mod earmarks;
mod edits;
mod first_calls;
mod gangs;
mod idle;
mod loans;
mod node_devices;
mod observe;
mod other_pods;
mod placeholders;
mod reads;
mod rejections;
mod routing;
mod selections;
mod store;
mod subject;
mod touched;
mod unwritable;
mod want;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use self::availability::NodeHistory;
pub use self::availability::{ClassNodes, NodeAvailability};
pub use self::budgets::{BudgetId, Limit, Terms};
pub(crate) use self::budgets::{Purchase, Shortfall};
pub use self::census::{Census, ClassCensus};
pub(crate) use self::charges::{Account, Booking, Intent};
use self::charges::{Charge, Intents};
pub(crate) use self::consumer::Consumer;
use self::device_counts::DeviceCount;
pub(crate) use self::device_counts::Fault;
use self::earmarks::StarvingQueues;
pub(crate) use self::earmarks::{Starving, Turn};
pub(crate) use self::first_calls::FirstCall;
use self::first_calls::FirstCalls;
pub(crate) use self::gangs::Shape;
pub(crate) use self::loans::common_cards;
pub(crate) use self::node_devices::NodeDevices;
pub use self::observe::Change;
use self::other_pods::OtherPods;
pub(crate) use self::reads::{Fact, Reads, Signal};
pub(crate) use self::rejections::{REJECTION_SPAN, Rejection};
pub(crate) use self::routing::{Attempt, Stage};
use self::selections::Selections;
pub(crate) use self::store::{Link, Store};
pub(crate) use self::subject::Subject;
pub(crate) use self::touched::Touched;
pub(crate) use self::want::{Level, NodeTest, Supply, Want};
use crate::Rules;
use crate::objects::{
    Class, ConsumerId, Key, Kind, Name, Namespace, Needs, Resources, SchedulingClass, Typed,
};

/// How well a kind is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Unknown,
    /// It has never been listed, and attempts fail.
    Unreachable,
    Listed,
    /// It was listed, but its watch fails now.
    Stale,
    Unserved,
}

#[derive(Debug, Default)]
pub struct Ledger {
    pub(crate) rules: Rules,
    pub(crate) store: Store,
    other_pods: OtherPods,
    sources: BTreeMap<Kind, Source>,
    intents: Intents,
    totals: Charge,
    classes_by_resource: BTreeMap<Name, Vec<Name>>,
    /// How many GPUNodes report each resource name.
    reported_names: BTreeMap<Name, usize>,
    /// How many nodes list each device as allocatable.
    listed_names: BTreeMap<Name, usize>,
    budgets: BTreeMap<BudgetId, Terms>,
    selections: Selections,
    class_nodes: BTreeMap<Name, ClassNodes>,
    histories: BTreeMap<Name, NodeHistory>,
    /// By node, each with the resource name of its class.
    device_counts: BTreeMap<Name, Vec<(Name, DeviceCount)>>,
    /// By the pod's key.
    unschedulable_since: BTreeMap<Key, Timestamp>,
    /// By node: when its fence was last seen to gain an entry.
    fenced_at: BTreeMap<Name, Timestamp>,
    rejections: Vec<Rejection>,
    starving: StarvingQueues,
    is_scheduler_up: bool,
    attempts: BTreeMap<ConsumerId, Attempt>,
    first_calls: FirstCalls,
    /// Claims, claim sets, ResourceClaims and placeholders to which writes fail, each with the message about that.
    unwritable: BTreeMap<(Kind, Key), Name>,
    /// The namespaces in which writes to pods fail.
    unwakeable: BTreeSet<Name>,
    stale_nodes: BTreeSet<Name>,
    needs_rebuild: bool,
    /// Set where only writes to claims are played through, so that no ResourceClaim would ever come.
    pub(crate) is_forecast: bool,
    touched: Touched,
}

impl Ledger {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    pub fn source(&self, kind: Kind) -> Source {
        self.sources.get(&kind).copied().unwrap_or(Source::Unknown)
    }

    /// Whether enough has been listed to decide anything.
    pub fn knows(&self, kinds: &[Kind]) -> bool {
        kinds.iter().all(|kind| match self.source(*kind) {
            Source::Unknown => false,
            Source::Unreachable | Source::Unserved => kind.is_optional(),
            Source::Listed | Source::Stale => true,
        })
    }

    pub fn get<T: Typed>(&self, key: &Key) -> Option<&T> {
        self.store.get(key)
    }

    pub fn all<T: Typed>(&self) -> impl Iterator<Item = &T> {
        self.store.all()
    }

    pub fn class(&self, name: &Name) -> Option<&Class> {
        self.store.named(name)
    }

    /// All classes, for a decision that depends on more than their names.
    pub(crate) fn class_specs(&self) -> impl Iterator<Item = &Class> {
        self.all::<Class>().inspect(|class| self.note(Fact::ClassSpec(class.name())))
    }

    pub(crate) fn resource_of(&self, class: &Name) -> Option<&Name> {
        self.class(class).map(|class| &class.spec.resource)
    }

    /// By name.
    pub(crate) fn classes_with(&self, resource: &Name) -> impl Iterator<Item = &Class> + use<'_> {
        self.classes_by_resource
            .get(resource)
            .into_iter()
            .flatten()
            .filter_map(|name| self.class(name))
    }

    pub(crate) fn is_class_resource(&self, name: &str) -> bool {
        self.classes_by_resource.contains_key(name)
    }

    /// Those of the requests that some class serves.
    pub(crate) fn gpus(&self, requests: &Resources) -> Resources {
        requests.only(|name| self.is_class_resource(name))
    }

    /// The rest: CPU, memory and the like. A device that no node lists is left to the scheduler that serves it.
    pub(crate) fn load(&self, requests: &Resources) -> Resources {
        let is_known = |name: &Name| !name.contains('/') || self.listed_names.contains_key(name);
        requests.only(|name| !self.is_class_resource(name) && is_known(name))
    }

    /// Whether a booking may rely on the class staying as it is.
    pub(crate) fn is_protected(&self, class: &Class) -> bool {
        class.is_protected() && !self.intents.unprotected.contains(class.name())
    }

    /// The rules of the Cozystack SchedulingClass that the namespace is under.
    pub(crate) fn tenant_needs(&self, namespace: &Name) -> Option<&Needs> {
        // Most clusters have none, and their decisions need not depend on the namespace.
        self.store.all::<SchedulingClass>().next()?;
        let name = self.store.named::<Namespace>(namespace)?.scheduling_class()?;
        Some(&self.store.named::<SchedulingClass>(name)?.needs)
    }

    pub(crate) fn unschedulable_since(&self, pod: &Key) -> Option<Timestamp> {
        self.note(Fact::Object(Kind::Pod, pod));
        self.unschedulable_since.get(pod).copied()
    }
}
