//! Live migration. The target pod is a consumer of its own, with a template claim, until the VM has
//! arrived. It then becomes the VMI's launcher: its template claim ends, and the VMI's claims follow it.

use gpuclaim_api::names::MIGRATED_ANNOTATION;
use serde_json::json;

use super::Planner;
use crate::ledger::Consumer;
use crate::objects::{Claim, Kind};
use crate::{Purpose, Write};

impl<'a> Planner<'a> {
    /// Hands a target pod over to its VMI, once that runs in it and the source has ended.
    pub(super) fn complete_migration(&mut self, consumer: &Consumer<'a>) {
        let (Some(id), [pod]) = (consumer.migrating_vmi(), &consumer.placed[..]) else { return };
        let has_arrived = self.ledger.consumer(&id).is_some_and(|vm| {
            vm.placed.is_empty()
                && pod.node.is_some()
                && vm.vmi.is_some_and(|it| it.node == pod.node)
        });
        if has_arrived && !pod.meta.is_deleting {
            let patch = json!({"metadata": {"annotations": {MIGRATED_ANNOTATION: pod.meta.uid}}});
            self.write(Write::patch(Kind::Pod, &pod.meta, Purpose::MarkMigrated, patch));
        }
    }

    /// The consumer's claims that are held on another node than the one that it runs on.
    pub(super) fn left_behind(&self, consumer: &Consumer<'a>) -> Vec<&'a Claim> {
        let [pod] = &consumer.placed[..] else { return Vec::new() };
        let is_elsewhere = |claim: &&Claim| {
            claim.status.attached.is_some()
                && claim.home().zip(pod.node.as_ref()).is_some_and(|(home, node)| home != node)
        };
        self.ledger.claims_of(&consumer.id()).filter(is_elsewhere).collect()
    }
}
