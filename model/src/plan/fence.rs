//! Writes a node's fence. Entries are added only for a claim that is charged there, and removed only here.

use gpuclaim_api::conditions::WaitReason;
use serde_json::json;

use super::devices::Holder;
use super::{Planner, Wait};
use crate::ledger::NodeDevices;
use crate::objects::{Card, Fenced, Inventory, Key, Kind, Name, Node, fence_patch};
use crate::{Purpose, Regarding, Write};

impl<'a> Planner<'a> {
    /// Each holder's entries in unit order, once all are stored.
    pub(super) fn fence(
        &mut self,
        node: &Name,
        granted: &[(Holder<'a>, Vec<Card>)],
    ) -> Option<Vec<Vec<Fenced>>> {
        let ledger = self.ledger;
        let Some(inventory) = ledger.store.named::<Inventory>(node) else {
            self.create_inventory(node, &granted.first()?.0);
            return None;
        };
        self.plan.relies_on.push((Kind::Inventory, inventory.meta.key.clone()));

        let devices = ledger.devices_on(node);
        let entries = |(holder, cards): &(Holder<'a>, Vec<Card>)| {
            Vec::from_iter(cards.iter().map(|card| self.entry(inventory, &devices, holder, card)))
        };
        let wanted = Vec::from_iter(granted.iter().map(entries));
        let all = || wanted.iter().flatten();
        if all().all(|entry| inventory.fence.contains(entry)) {
            return Some(wanted);
        }

        let (replaced, kept): (Vec<_>, Vec<_>) =
            inventory.fence.iter().partition(|old| all().any(|it| it.id() == old.id()));
        let takes_anothers =
            replaced.iter().any(|old| all().all(|it| it.claim != old.claim || it.id() != old.id()));
        let purpose = if takes_anothers { Purpose::Unfence } else { Purpose::Fence };
        self.write(Write::status(
            Kind::Inventory,
            &inventory.meta,
            purpose,
            fence_patch(kept.into_iter().chain(all())),
        ));
        None
    }

    /// The stored entry, if that is right.
    fn entry(
        &self,
        inventory: &Inventory,
        devices: &NodeDevices<'_>,
        holder: &Holder<'_>,
        card: &Card,
    ) -> Fenced {
        let (claim, driver) = (holder.claim.id(), &holder.source.driver);
        let id = card.id(driver);
        let old = inventory
            .fence
            .iter()
            .find(|it| it.claim == claim && it.driver == *driver && it.card == *card);
        let device = devices.get(&id).filter(|it| card.is_same(&it.card));
        let present =
            device.into_iter().flat_map(|it| devices.conflicts(it)).map(|it| &it.card.device);
        // A driver withdraws a twin while its card is in use, and it must be fenced when it comes back.
        let is_withdrawn =
            |name: &&Name| device.is_none() || devices.get(&id.sibling(name)).is_none();
        let withdrawn = old.into_iter().flat_map(|it| &it.conflicts).filter(is_withdrawn);
        let mut conflicts = Vec::from_iter(present.chain(withdrawn).cloned());
        conflicts.sort();
        old.filter(|old| old.conflicts == conflicts).cloned().unwrap_or_else(|| Fenced {
            claim,
            driver: driver.clone(),
            card: card.clone(),
            conflicts,
            since: self.stamp(),
            serial: inventory.meta.version.clone(),
        })
    }

    /// The agent makes none for a node on which it runs no device plugin's GPUs.
    fn create_inventory(&mut self, name: &Name, holder: &Holder<'_>) {
        let unlisted = self
            .ledger
            .unlisted_for_dra()
            .and(self.ledger.obstacle_to_allocate(&holder.claim.class));
        let Some(node) = self.ledger.store.named::<Node>(name).filter(|_| unlisted.is_none())
        else {
            self.hinder(Wait::new(
                WaitReason::DevicesUnavailable,
                unlisted.unwrap_or(format!("Node {name} is gone")),
            ));
            return;
        };
        let endpoint = Kind::Inventory.endpoint();
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.meta.uid});
        let object = json!({
            "apiVersion": endpoint.api_version(),
            "kind": endpoint.kind,
            "metadata": {"name": name, "ownerReferences": [owner]},
        });
        let regarding = Regarding::new(Kind::Node, &node.meta);
        self.write(Write::create(
            Kind::Inventory,
            &Key::cluster(name.clone()),
            Purpose::Fence,
            object,
            regarding,
        ));
    }

    /// Drops the entries that no claim needs any more.
    pub(super) fn unfence(&mut self, name: &Name) {
        let ledger = self.ledger;
        let is_known = !ledger.is_forecast && ledger.unlisted_for_dra().is_none();
        let Some(inventory) = ledger.store.named::<Inventory>(name).filter(|_| is_known) else {
            return;
        };
        let needed = Vec::from_iter(
            inventory.fence.iter().filter(|entry| ledger.is_fence_needed(name, entry)),
        );
        if needed.len() < inventory.fence.len() {
            self.write(Write::status(
                Kind::Inventory,
                &inventory.meta,
                Purpose::Unfence,
                fence_patch(needed),
            ));
        }
    }
}
