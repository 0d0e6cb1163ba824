//! The moves that we choose, to repack or to leave a cordoned node. An idle claim makes one only to a node
//! on which its owner is known to be able to start.

use gpuclaim_api::conditions::WaitReason;

use super::{Planner, Wait, Wake};
use crate::ledger::{Signal, Source};
use crate::objects::{Claim, Kind, LastUse, Name, Volume, VolumeClaim};
use crate::placement::Demand;

/// The kinds that say where an owner can run.
const CONSULTED: [Kind; 5] = [Kind::Node, Kind::Pod, Kind::Vm, Kind::VolumeClaim, Kind::Volume];

impl<'a> Planner<'a> {
    /// What the claim and its group need of another node, or why they stay where they are.
    pub(super) fn move_demand(&mut self, claim: &'a Claim) -> Result<Demand<'a>, Wait> {
        let demand = self.group_demand(claim)?;
        self.wake_on_volumes(&demand);
        if let Some(why) = demand.claims().find_map(|member| self.why_it_stays(member, &demand)) {
            let node = claim.home().map_or("", |node| node);
            return Err(Wait::new(
                WaitReason::Cordoned,
                format!(
                    "Node {node} is cordoned, and the claim stays there because {why}. This ends when the node is uncordoned; a start moves the claim if another node suits it"
                ),
            ));
        }
        // The last pod has shown what is only expected of a VM that has not run.
        let mut demand = Demand { expected: None, ..self.with_owners_load(demand) };
        if demand.has_owner() {
            demand.avoided_labels = self.ledger.repelling_labels(claim);
            self.wake_on(Signal::AntiAffinity);
        }
        for rejected in
            claim.status.rejected.iter().filter(|it| self.ledger.is_in_force(it, self.now))
        {
            demand.rejected.push(rejected.node_name.clone());
            self.plan.wakes.push(Wake::At(rejected.until));
        }
        Ok(demand)
    }

    /// The demand, with the CPU and memory that its owner's next start will ask for.
    pub(super) fn with_owners_load(&self, mut demand: Demand<'a>) -> Demand<'a> {
        let owning_vm = demand.claims().next().and_then(|claim| self.ledger.owning_vm(claim));
        demand.load = owning_vm.map(|vm| vm.generous_load()).unwrap_or_default();
        for last_use in &demand.remembered {
            demand.load.merge(&last_use.requests, u64::max);
        }
        demand
    }

    fn why_it_stays(&self, claim: &Claim, group: &Demand<'a>) -> Option<String> {
        let (ledger, name) = (self.ledger, claim.name());
        if CONSULTED
            .iter()
            .any(|kind| !matches!(ledger.source(*kind), Source::Listed | Source::Unserved))
        {
            return Some("gpuclaim's view of the cluster is out of date".into());
        }
        let Some(last_use) = claim.status.last_use.as_deref() else {
            return Some(format!("{name} has no record of what its last pod needed"));
        };
        for vm in ledger.owning_vms(claim) {
            let has_run = last_use.user == Some((Kind::Vmi, vm.meta.name().clone()));
            if !has_run || last_use.template.as_ref() != Some(&vm.digest) {
                let vm = vm.meta.name();
                return Some(format!(
                    "VirtualMachine {vm} was not the last to run on {name}, or had other settings then"
                ));
            }
        }
        if let Some(what) = &last_use.needs.unrecorded {
            return Some(format!(
                "not all that the last pod on {name} needed is recorded ({what})"
            ));
        }
        if let Some(volume) = self.unknown_volume(claim, last_use) {
            return Some(format!(
                "it is not known which nodes reach PersistentVolumeClaim {volume}"
            ));
        }
        let is_left_behind = |other: &&Claim| {
            other.home() == claim.home() && !other.meta.is_deleting && !group.has(other)
        };
        let other = ledger.companions(claim).find(is_left_behind)?;
        Some(format!("{}, which is used together with {name}, cannot move now", other.name()))
    }

    /// One that is gone ties its pod to no node.
    fn unknown_volume<'b>(&self, claim: &Claim, last_use: &'b LastUse) -> Option<&'b Name> {
        let is_unknown = |it: &VolumeClaim| {
            it.volume.as_ref().is_none_or(|name| self.ledger.store.named::<Volume>(name).is_none())
        };
        let volume_claim = |name: &Name| self.ledger.get(&claim.meta.key.sibling(name.clone()));
        last_use.needs.volumes.iter().find(|name| volume_claim(name).is_some_and(is_unknown))
    }
}
