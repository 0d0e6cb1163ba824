//! A VM that waits, and whose template has been corrected since it was started. KubeVirt passes no edit on
//! to a pod, so only a new start can take it in.

use super::booking::regarding;
use super::{Planner, Wait};
use crate::Write;
use crate::ledger::Consumer;
use crate::objects::{Kind, Pod, Vm};
use crate::placement::Demand;

impl<'a> Planner<'a> {
    /// Deletes the launcher if the VM will then start again by itself, and else adds to the wait's message.
    pub(super) fn restart_if_corrected(
        &mut self,
        consumer: &Consumer<'a>,
        demand: &Demand<'a>,
        wait: &mut Wait,
    ) {
        let Some(vm) = self.corrected_vm(consumer, demand, wait) else { return };
        let has_run = consumer.vmi.is_some_and(|vmi| vmi.node.is_some());
        let Some(pod) = launcher(consumer).filter(|_| vm.restarts && !has_run) else {
            wait.message += ". The VirtualMachine has been edited since this start, and that takes effect only when you stop it and start it again";
            return;
        };
        let message = format!(
            "The VirtualMachine has been edited, and pod {} waits for what it asked for before. The pod is deleted, so that the VM starts again as it is now",
            pod.meta.name()
        );
        let event = Some(regarding(&consumer.reference).notice("Restarted", message));
        self.write(Write { event, ..Write::delete(Kind::Pod, &pod.meta, "delete-pod") });
    }

    /// The consumer's VM, if its template is newer and would come nearer to a node.
    fn corrected_vm(
        &mut self,
        consumer: &Consumer<'a>,
        demand: &Demand<'a>,
        wait: &Wait,
    ) -> Option<&'a Vm> {
        let (key, fault) = (consumer.vm()?, wait.fault.as_ref()?);
        self.wake_on_object(Kind::Vm, &key);
        let started_from = match launcher(consumer) {
            Some(pod) => pod.pending.as_ref()?.vm_generation?,
            None => consumer.vmi?.vm_generation?,
        };
        let vm = self.ledger.get::<Vm>(&key).filter(|vm| vm.generation > started_from)?;
        let corrected =
            Demand { needs: Some(&vm.needs), load: vm.generous_load(), ..demand.clone() };
        match self.place(&corrected) {
            Ok(_) => Some(vm),
            Err(other) => {
                other.fault.is_some_and(|other| other.is_nearer_than(fault)).then_some(vm)
            }
        }
    }
}

fn launcher<'a>(consumer: &Consumer<'a>) -> Option<&'a Pod> {
    consumer.released.first().copied().or(consumer.gated)
}
