//! What `why` adds about a claim or a VM that may wait for nothing, and still not do what its owner expects.

use jiff::Timestamp;

use super::reference;
use crate::ledger::{Ledger, Link, Source};
use crate::objects::{Claim, Key, Kind, Pod, Vm, Vmi};
use crate::policy;
use crate::wait::device_fault;
use crate::words::{duration, listed, units};
use gpuclaim_api::conditions::RESOURCES_HELD;

impl Ledger {
    pub(super) fn notes(&self, kind: Kind, key: &Key, now: Timestamp) -> Vec<String> {
        match kind {
            Kind::Claim => {
                self.get(key).map(|claim| self.claim_notes(claim, now)).unwrap_or_default()
            }
            Kind::ClaimSet => self.get(key).map(|set| self.set_notes(set)).unwrap_or_default(),
            Kind::Pod => self.get(key).map(|pod| self.pod_notes(pod, now)).unwrap_or_default(),
            _ => self.vm_notes(key, now),
        }
    }

    fn pod_notes(&self, pod: &Pod, now: Timestamp) -> Vec<String> {
        let claims = Vec::from_iter(pod.consumer().into_iter().flat_map(|id| self.claims_of(&id)));
        let is_beyond = pod.node.is_some() && claims.iter().any(|it| it.is_template);
        let beyond = pod.claim_set.as_ref().filter(|_| is_beyond).map(|set| {
       format!("It found no member of claim set {set} that it could use. So its GPUs are not kept when it ends, and the set's topology keys do not apply to it")
   });
        beyond
            .into_iter()
            .chain(claims.into_iter().flat_map(|claim| self.notes_for_user(claim, now)))
            .collect()
    }

    /// Nobody named a template claim, so only its loan is worth a note.
    fn notes_for_user(&self, claim: &Claim, now: Timestamp) -> Vec<String> {
        if claim.is_template {
            Vec::from_iter(self.loan_note(claim))
        } else {
            self.claim_notes(claim, now)
        }
    }

    fn loan_note(&self, claim: &Claim) -> Option<String> {
        let (name, grace) = (claim.name(), duration(self.class(&claim.class)?.spec.reclaim_grace));
        Some(match (claim.status.lent, claim.status.borrowed) {
            (None, 0) => return None,
            (None, borrowed) => format!(
                "It has borrowed {}. When their owner starts, it may be stopped, with at most {grace} to shut down",
                units(borrowed, &claim.class)
            ),
            (Some(0), _) => format!(
                "Claim {name} offers its units while it is idle, and no borrower uses them now"
            ),
            (Some(lent), _) => format!(
                "Claim {name} has lent {}. A start takes them back, and waits up to {grace} for the borrowers to shut down",
                units(lent, &claim.class)
            ),
        })
    }

    fn claim_notes(&self, claim: &Claim, now: Timestamp) -> Vec<String> {
        let name = claim.name();
        let end = match claim.consumer() {
            Some(user) => format!("when {} stops", reference(user)),
            None => "now".into(),
        };
        let mut notes = Vec::from_iter(self.loan_note(claim));
        notes.extend(
            claim
                .status
                .conditions
                .get(RESOURCES_HELD)
                .filter(|it| it.reason != "Held")
                .map(|it| format!("About claim {name}: {}", it.message)),
        );
        if claim.home().is_some() && !claim.status.devices.is_empty() {
            notes.push(format!(
                "Claim {name} has {}",
                listed(claim.status.devices.iter().map(|card| &card.device))
            ));
            let fault =
                self.device_fault(claim).filter(|_| self.source(Kind::Slice) == Source::Listed);
            notes.extend(fault.map(|(card, fault)| device_fault(claim, card, fault)));
        }
        if claim.meta.is_deleting {
            notes.push(format!(
                "Claim {name} is being deleted, and gives up its GPUs {end}. That cannot be undone: order another for the next start"
            ));
        } else if let Some(time) = claim.expiry().filter(|_| claim.is_past_expiry(now)) {
            let effect = if claim.is_charged() {
                format!("gives up its GPUs {end}")
            } else {
                "gets no GPUs".into()
            };
            notes.push(format!(
                "Claim {name} expired at {time:.0}, and {effect}. To go on using it, run `kubectl gpu extend {} --by 7d`", claim.operand() ));
        }
        if let Some(vm) = claim.for_vm.as_ref().filter(|_| self.source(Kind::Vm) == Source::Listed)
        {
            let key = claim.meta.key.sibling(vm.clone());
            notes.extend(policy::obstacle_to_tie(
                claim,
                self.class(&claim.class),
                self.get(&key),
                self.get(&key),
                self.store.linked(Link::For(key.clone())),
            ));
        }
        notes
    }

    fn vm_notes(&self, key: &Key, now: Timestamp) -> Vec<String> {
        let (vm, vmi) = (self.get::<Vm>(key), self.get::<Vmi>(key).filter(|vmi| !vmi.has_ended));
        let mut notes = Vec::new();
        if vm.zip(vmi).is_some_and(|(vm, vmi)| vm.has_other_claims_than(vmi)) {
            notes.push(
                "Its claims were changed after it started. It needs a restart to get them".into(),
            );
        }
        if let Some(key) = vm.filter(|vm| vm.is_raw()).and_then(|vm| vm.own_annotation.as_ref()) {
            notes.push(format!("{key} has no effect on the VirtualMachine itself. Put it in spec.template.metadata.annotations"));
        }
        let named = vm
            .into_iter()
            .flat_map(Vm::named_claims)
            .filter_map(|name| self.get(&key.sibling(name)));
        let attached = vmi.map(Vmi::id).into_iter().flat_map(|id| self.claims_of(&id));
        let mut claims: Vec<&Claim> =
            named.chain(attached).chain(self.store.linked(Link::For(key.clone()))).collect();
        claims.sort_by_key(|claim| claim.name());
        claims.dedup_by_key(|claim| claim.name());
        notes.extend(claims.into_iter().flat_map(|claim| self.notes_for_user(claim, now)));
        notes
    }
}
