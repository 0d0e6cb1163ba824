//! The claims that would keep a running VM's GPUs for it.

use gpuclaim_api::annotation::Entry;

use crate::ledger::Ledger;
use crate::objects::{Claim, Class, Key, Name, Vmi};
use crate::words::listed;

/// One claim `for` the VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keep {
    pub class: Name,
    pub units: u64,
}

/// Each completes a sentence that begins with the VM's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotKeepable {
    #[error(
        "is not running, so it has no GPUs to keep. Start it, or order with `kubectl gpu claim NAME --class CLASS --for VM`"
    )]
    Stopped,
    #[error("uses no GPU of any class")]
    NoGpus,
    #[error(
        "gets GPUs from a claimTemplate, which ends with each run. Order a claim, and name that in its annotation instead"
    )]
    Template,
    #[error(
        "has no member of its claim set. Give that more replicas, with `kubectl gpu resize set/{0} --replicas N`"
    )]
    BeyondSet(Name),
    #[error(
        "uses {resource}, which the classes {classes} share. Name the one of its node with --class"
    )]
    Ambiguous { resource: Name, classes: String },
}

impl Ledger {
    /// Empty if claims keep all of them already. `preferred` settles what the ledger cannot tell.
    pub fn to_keep(&self, vm: &Key, preferred: Option<&str>) -> Result<Vec<Keep>, NotKeepable> {
        let consumer = self.get::<Vmi>(vm).and_then(|vmi| self.consumer(&vmi.id()));
        let consumer = consumer.ok_or(NotKeepable::Stopped)?;
        let requests = self.gpus(&consumer.requests());
        if requests.is_empty() && consumer.device_uses().is_empty() {
            return Err(NotKeepable::NoGpus);
        }
        if let Some(set) = consumer.claim_set {
            let has_member = self.attached_member(&consumer.id()).is_some();
            return if has_member {
                Ok(Vec::new())
            } else {
                Err(NotKeepable::BeyondSet(set.clone()))
            };
        }
        if let Some(annotation) = consumer.annotation {
            let mut entries = annotation.iter().flat_map(|claims| claims.entries());
            let has_template = entries.any(|entry| matches!(entry, Entry::Template { .. }));
            return if has_template { Err(NotKeepable::Template) } else { Ok(Vec::new()) };
        }
        if consumer.placed.iter().all(|pod| pod.node.is_none()) {
            return Err(NotKeepable::Stopped);
        }
        let mut keeps = Vec::new();
        for (resource, used) in requests.iter() {
            let has_name = |claim: &&Claim| self.resource_of(&claim.class) == Some(resource);
            let kept: u64 = self.claims_for(&consumer).filter(has_name).map(Claim::units).sum();
            if kept >= used {
                continue;
            }
            let booked = self.claims_of(&consumer.id()).find(has_name).map(|claim| &claim.class);
            let classes: Vec<_> = self.classes_with(resource).map(Class::name).collect();
            let only = classes.first().filter(|_| classes.len() == 1);
            let named = classes.iter().find(|class| Some(class.as_str()) == preferred);
            let class = booked.or(only.or(named).copied()).ok_or_else(|| {
                NotKeepable::Ambiguous { resource: resource.clone(), classes: listed(&classes) }
            })?;
            keeps.push(Keep { class: class.clone(), units: used - kept });
        }
        Ok(keeps)
    }
}
