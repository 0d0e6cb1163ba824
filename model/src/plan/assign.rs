//! Finds a set its node, or says why it must wait and what would end that.

use std::collections::BTreeMap;

use gpuclaim_api::conditions::WaitReason;

use super::{Planner, Wait, Wake};
use crate::ledger::{Purchase, Shortfall, Signal, Supply};
use crate::objects::{Class, Key, Kind, Name, Namespace, Node, VolumeClaim};
use crate::placement::{Demand, Fault};
use crate::words::{above_max_count, capital, listed, not_entitled, units};

impl<'a> Planner<'a> {
    pub(super) fn class_of(&self, name: &Name) -> Result<&'a Class, Wait> {
        let message = || {
            format!(
                "There is no GPUClass {name}. Choose one from `kubectl get gpuclasses`, or ask an administrator to create it"
            )
        };
        self.ledger.class(name).ok_or_else(|| Wait::new(WaitReason::ClassNotFound, message()))
    }

    /// Checks what is not charged yet, and then places all of it.
    pub(super) fn assign(&mut self, demand: &Demand<'a>) -> Result<Name, Wait> {
        let mut purchase = Purchase::default();
        for part in demand.parts.iter().filter(|part| part.unpaid() > 0) {
            let together =
                demand.parts.iter().filter(|other| other.class.name() == part.class.name());
            let asked = together.fold(0, |sum: u64, other| sum.saturating_add(other.units));
            self.may_order(
                &demand.namespace,
                part.class,
                if demand.consumer.is_some() { asked } else { part.units },
            )?;
            purchase.ask(self.ledger.limits_on(part.class.name()), part.unpaid());
        }
        if demand.parts.iter().any(|part| part.unpaid() > 0) {
            self.may_buy(&demand.namespace, &purchase)?;
        }
        self.place(demand)
    }

    pub(super) fn may_order(
        &mut self,
        namespace: &Name,
        class: &Class,
        asked: u64,
    ) -> Result<(), Wait> {
        let name = class.name();
        self.wake_on_object(Kind::Namespace, &Key::cluster(namespace.clone()));
        let is_unentitled = self
            .ledger
            .store
            .named::<Namespace>(namespace)
            .is_some_and(|it| !it.is_entitled_to_vgpu());
        if class.meta.is_deleting {
            Err(Wait::new(
                WaitReason::ClassDeleted,
                format!("GPUClass {name} is being deleted. Order another class"),
            ))
        } else if !self.ledger.rules.enabled {
            Err(disabled())
        } else if class.spec.is_vgpu && is_unentitled {
            Err(Wait::new(WaitReason::NotEntitled, not_entitled(namespace, name)))
        } else if asked > class.spec.max_count {
            Err(Wait::new(WaitReason::Capacity, above_max_count(class, asked)))
        } else {
            Ok(())
        }
    }

    pub(super) fn may_buy(&mut self, namespace: &Name, purchase: &Purchase) -> Result<(), Wait> {
        self.wake_on_object(Kind::Namespace, &Key::cluster(namespace.clone()));
        match self.ledger.afford(namespace, purchase) {
            Ok(()) => Ok(()),
            Err(Shortfall::Unreadable(why)) => {
                Err(Wait::new(WaitReason::BudgetsUnavailable, capital(why)))
            }
            Err(Shortfall::Exceeded { budget, limit, most, asked, .. }) => {
                let message = format!(
                    "{} allows {most} of {limit}, and has no room for {asked} more. Delete a claim under it, or ask for a higher limit",
                    capital(&budget)
                );
                let need = asked.saturating_sub(purchase.returned(&limit));
                self.plan.wakes.push(Wake::Supply(Supply::Budget(budget, limit), need));
                Err(Wait::new(WaitReason::Budget, message))
            }
        }
    }

    pub(super) fn place(&mut self, demand: &Demand<'_>) -> Result<Name, Wait> {
        let ledger = self.ledger;
        let homes = || {
            demand
                .parts
                .iter()
                .filter_map(|part| Some((part.class, ledger.store.named::<Node>(part.home()?)?)))
        };
        demand
            .parts
            .iter()
            .filter_map(|part| part.home())
            .for_each(|home| self.wake_on(Signal::Node(home.clone())));
        if let Some((class, node)) =
            homes().find(|(class, node)| class.spec.stays_on_cordon && node.is_cordoned)
        {
            let (class, node) = (class.name(), node.meta.name());
            return Err(Wait::new(
                WaitReason::Cordoned,
                format!(
                    "Node {node} is cordoned, and claims of class {class} stay where they are. This ends when the node is uncordoned"
                ),
            ));
        }
        let placed = if ledger.rules.enabled {
            ledger.place(demand)
        } else {
            let home =
                demand.common_home().filter(|_| demand.consumer.is_some()).ok_or_else(disabled)?;
            ledger.fit(demand, home).map(|()| home.clone())
        };
        placed.map_err(|fault| {
            self.wake_on_room(demand, &fault);
            let mut wait = match homes().find(|(_, node)| node.is_cordoned) {
                Some((_, node)) => Wait::new(WaitReason::Cordoned, format!("Node {} is cordoned, and no other node can take {}. This ends when it is uncordoned or another has room", node.meta.name(), asked(demand))),
                None => explain(demand, &fault),
            };
            if !demand.remembered.is_empty() {
                wait.message += ". Only nodes that suit its last pod count: see status.lastUse";
            }
            Wait { fault: Some(fault), ..wait }
        })
    }

    pub(super) fn wake_on_room(&mut self, demand: &Demand<'_>, fault: &Fault) {
        let all = demand.units(|_| true);
        for class in demand.parts.iter().map(|part| part.class) {
            let name = class.name();
            let supply = if demand.is_repair { Supply::Units } else { Supply::OpenUnits };
            if demand.confined_to.is_none() {
                self.plan
                    .wakes
                    .push(Wake::Supply(supply(name.clone()), all.get(&class.spec.resource)));
            }
            match fault {
                Fault::Units | Fault::Earmarked => {}
                Fault::Resource(_) => [Signal::Room, Signal::Nodes]
                    .into_iter()
                    .for_each(|it| self.wake_on(it(name.clone()))),
                _ => self.wake_on(Signal::Nodes(name.clone())),
            }
        }
        demand
            .claims()
            .flat_map(|claim| claim.earmark().into_iter().chain(claim.lost_on()))
            .for_each(|it| self.wake_on(Signal::Node(it.clone())));
        self.wake_on_volumes(demand);
    }

    pub(super) fn wake_on_volumes(&mut self, demand: &Demand<'_>) {
        let remembered = demand.remembered.iter().map(|it| &it.needs.volumes);
        for names in demand.needs.map(|needs| &needs.volumes).into_iter().chain(remembered) {
            self.wake_on_volume_claims(&demand.namespace, names);
        }
    }

    pub(super) fn wake_on_volume_claims(&mut self, namespace: &Name, names: &[Name]) {
        for name in names {
            let key = Key::new(namespace.clone(), name.clone());
            self.wake_on_object(Kind::VolumeClaim, &key);
            if let Some(volume) =
                self.ledger.get::<VolumeClaim>(&key).and_then(|claim| claim.volume.clone())
            {
                self.wake_on_object(Kind::Volume, &Key::cluster(volume));
            }
        }
    }
}

fn disabled() -> Wait {
    Wait::new(
        WaitReason::BookingDisabled,
        "Booking is switched off. This ends when an administrator sets gpuclaim's `enabled` to true",
    )
}

pub(super) fn asked(demand: &Demand<'_>) -> String {
    let mut by_class = BTreeMap::<&Name, u64>::new();
    for part in &demand.parts {
        let sum = by_class.entry(part.class.name()).or_default();
        *sum = sum.saturating_add(part.units);
    }
    listed(by_class.into_iter().map(|(class, count)| units(count, class)))
}

fn explain(demand: &Demand<'_>, fault: &Fault) -> Wait {
    let asked = asked(demand);
    let (reason, message) = match fault {
        Fault::Unselected => (
            WaitReason::Capacity,
            format!(
                "No node offers {asked}, which must all be on one. This ends when such a node joins"
            ),
        ),
        Fault::Affinity => (
            WaitReason::NodeAffinity,
            format!(
                "No node that offers {asked} suits the workload's node selector, required affinity and volumes. Change those, or add such a node"
            ),
        ),
        Fault::Closed => (
            WaitReason::Capacity,
            format!(
                "Every node that could hold {asked} is down, cordoned, tainted or selected by two classes. This ends when one is back in service"
            ),
        ),
        Fault::Units => (
            WaitReason::Capacity,
            format!(
                "No node has {asked} free. This ends when other claims or pods give units back, or a node joins"
            ),
        ),
        Fault::Earmarked => (
            WaitReason::Capacity,
            format!(
                "The only node with {asked} free is earmarked for an order that has waited longer, or for a Lost claim. This ends when that is served, or units come free elsewhere"
            ),
        ),
        Fault::Rejected => (
            WaitReason::NodeRejected,
            format!(
                "The scheduler refused this workload on every node that has {asked} free. Each is tried again after ten minutes, or when it changes"
            ),
        ),
        Fault::Resource(name) => (
            WaitReason::NodeResources,
            format!(
                "The nodes that have {asked} free are short of {name}. Ask for less, or wait until other pods leave one"
            ),
        ),
    };
    Wait::new(reason, message)
}
