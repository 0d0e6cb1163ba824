//! What a waiter lacks, in a form that can be checked without planning it again.
//!
//! A want may be met when its waiter still does not fit, which costs one plan. It must never be the reverse.

use super::{Account, BudgetId, Ledger, Limit};
use crate::objects::{Name, Needs, Node, Resources};

/// Something countable, by which wants are looked up.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Supply {
    /// What repacking could at best bring together on one node of a class.
    Scattered(Name),
    Budget(BudgetId, Limit),
    /// What is left of a resource, such as memory, on a node with this label.
    Node {
        label: Option<(Name, Name)>,
        resource: Name,
    },
    /// The want is for this node to stop meeting its test.
    Loss(Name),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Want {
    pub supply: Supply,
    pub amount: u64,
    /// For the supplies that are about one node.
    pub test: Option<Box<NodeTest>>,
}

impl Want {
    pub fn at_least(supply: Supply, amount: u64) -> Self {
        Self { supply, amount, test: None }
    }

    pub fn loss(node: &Name, test: NodeTest) -> Self {
        Self { supply: Supply::Loss(node.clone()), amount: 0, test: Some(test.into()) }
    }

    /// Whether its waiters search for claims to move, which costs much more than a look at one node.
    pub fn is_for_repacking(&self) -> bool {
        matches!(self.supply, Supply::Scattered(_))
            || self.test.as_ref().is_some_and(|test| test.level == Level::Clearable)
    }
}

/// How far a node must meet a request. Each includes those before it, down to `Eligible`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    /// It offers the GPUs and matches the rules.
    #[default]
    Suitable,
    LargeEnough,
    Eligible,
    /// It would have room if its idle claims left.
    Clearable,
    Free,
    /// It has room, and no earmark.
    Open,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeTest {
    pub level: Level,
    /// With none, any node that lists the resource names will do.
    pub classes: Vec<Name>,
    pub units: Resources,
    /// Selectors, affinity, and the tolerations beside those of the classes.
    pub rules: Vec<Needs>,
    pub excluded: Vec<Name>,
    /// What must be allocatable there, used or not.
    pub size: Resources,
    /// What must be left there beside GPUs, from `Clearable` on.
    pub load: Resources,
    /// Whether units to borrow count as room. Some must then be among it.
    pub borrows: bool,
    /// For passing earmarks.
    pub priority: i32,
}

impl Ledger {
    /// For a supply that is not about one node: the largest amount that it can serve now.
    pub(crate) fn room(&self, supply: &Supply) -> u64 {
        match supply {
            Supply::Scattered(class) => self.class_nodes(class).map_or(0, |class_nodes| {
                let most_unused = class_nodes.least_used().next().map_or(0, |(_, unused)| unused);
                most_unused.min(class_nodes.free())
            }),
            Supply::Budget(budget, limit) => self.left(budget, limit),
            Supply::Node { .. } | Supply::Loss(_) => 0,
        }
    }

    /// What no pod uses, of a resource that is no GPU.
    pub(crate) fn left_on(&self, node: &Node, resource: &Name) -> u64 {
        let used = self.total(&Account::Unclaimed(node.meta.name().clone(), resource.clone()));
        node.allocatable.get(resource).saturating_sub(used)
    }

    pub(crate) fn passes(&self, name: &Name, test: &NodeTest) -> bool {
        let Some(node) = self.store.named::<Node>(name) else { return false };
        let classes: Option<Vec<_>> =
            test.classes.iter().map(|it| self.availability(it, name)).collect();
        let Some(classes) = classes else { return false };
        let has = |units_of: &dyn Fn(&Name) -> u64| {
            test.units.iter().all(|(it, units)| units <= units_of(it))
        };
        let is_offered = || {
            !classes.is_empty()
                || test.units.iter().all(|(it, _)| node.allocatable.listed(it).is_some())
        };
        let is_eligible = || {
            let own = test.rules.iter().flat_map(|rules| &rules.tolerations);
            let of_classes = test.classes.iter().filter_map(|it| self.class(it));
            classes.iter().all(|it| !it.is_conflicted)
                && node.admits(own.chain(of_classes.flat_map(|class| &class.spec.tolerations)))
        };
        let has_units = || match test.level {
            Level::Clearable => {
                classes.iter().any(|it| it.unused > it.free) && has(&|it| self.unused(node, it))
            }
            _ if test.borrows => {
                classes.iter().any(|it| it.to_borrow > 0)
                    && has(&|it| {
                        self.open_units(node, it).saturating_add(self.to_borrow(node, it, |_| true))
                    })
            }
            _ if classes.is_empty() => has(&|it| self.free(node, it)),
            _ => has(&|it| self.open_units(node, it)),
        };
        let has_load = || test.load.iter().all(|(it, amount)| amount <= self.left_on(node, it));
        (test.level < Level::Clearable || (has_units() && has_load()))
            && (test.level < Level::Open
                || !test
                    .classes
                    .iter()
                    .any(|it| self.is_earmarked_against(it, name, test.priority)))
            && (test.level < Level::Eligible || is_eligible())
            && (test.level < Level::LargeEnough || has(&|it| self.served(node, it)))
            && is_offered()
            && !test.excluded.contains(name)
            && test.size.fits_in(&node.allocatable)
            && test.rules.iter().all(|rules| rules.selects(node))
    }
}
