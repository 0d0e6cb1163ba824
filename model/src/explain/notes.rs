//! What `why` adds about a claim or a VM that may wait for nothing, and still not do what its owner expects.

use jiff::Timestamp;

use super::reference;
use crate::ledger::{Ledger, Link, Source};
use crate::objects::{Claim, Key, Kind, Pod, Vm, Vmi};
use crate::policy;
use crate::wait::device_fault;
use crate::words::listed;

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
        let named = claims.into_iter().filter(|it| !it.is_template);
        beyond.into_iter().chain(named.flat_map(|claim| self.claim_notes(claim, now))).collect()
    }

    fn claim_notes(&self, claim: &Claim, now: Timestamp) -> Vec<String> {
        let name = claim.name();
        let end = match claim.consumer() {
            Some(user) => format!("when {} stops", reference(user)),
            None => "now".into(),
        };
        let mut notes = Vec::new();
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
        notes.extend(
            claims
                .into_iter()
                .filter(|it| !it.is_template)
                .flat_map(|claim| self.claim_notes(claim, now)),
        );
        notes
    }
}
