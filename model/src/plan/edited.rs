//! A VM that waits, and whose template has been corrected since it was started. KubeVirt passes no edit on
//! to a pod, so only a new start can take it in.

use super::booking::regarding;
use super::{Planner, Wait};
use crate::ledger::Consumer;
use crate::objects::{Kind, Pod, Vm, Vmi};
use crate::schedule::{self, Blocked, Misfit, Request};
use crate::{Purpose, Write};

impl<'a> Planner<'a> {
    /// Deletes the launcher if the VM will then start again by itself, and else adds to the wait's message.
    pub(super) fn restart_if_corrected(
        &mut self,
        consumer: &Consumer<'a>,
        request: Option<&Request<'a>>,
        wait: &mut Wait,
    ) {
        let (Some(vm), Some(vmi)) = (self.edited_vm(consumer), consumer.vmi) else { return };
        if !asks_for_other_gpus(vm, vmi)
            && !request.is_some_and(|it| self.comes_nearer(vm, it, wait))
        {
            return;
        }
        let Some(pod) = launcher(consumer).filter(|_| vm.restarts && vmi.node.is_none()) else {
            wait.message += ". The VirtualMachine has been edited since this start, and that takes effect only when you stop it and start it again";
            return;
        };
        let message = format!(
            "The VirtualMachine has been edited, and pod {} waits for what it asked for before. The pod is deleted, so that the VM starts again as it is now",
            pod.meta.name()
        );
        let event = Some(regarding(&consumer.reference).notice("Restarted", message));
        self.write(Write { event, ..Write::delete(Kind::Pod, &pod.meta, Purpose::DeletePod) });
    }

    /// The consumer's VM, if that is newer than this start.
    fn edited_vm(&mut self, consumer: &Consumer<'a>) -> Option<&'a Vm> {
        let key = consumer.vm()?;
        let started_from = match launcher(consumer) {
            Some(pod) => pod.pending.as_ref()?.vm_generation?,
            None => consumer.vmi?.vm_generation?,
        };
        let vm = self.ledger.get::<Vm>(&key).filter(|vm| vm.generation > started_from);
        vm.filter(|vm| consumer.vmi.is_none_or(|vmi| vmi.may_be_of(vm)))
    }

    /// Whether the template would fit a node, or at least get past what the start waits for.
    fn comes_nearer(&mut self, vm: &'a Vm, request: &Request<'a>, wait: &Wait) -> bool {
        let Some(misfit) = &wait.misfit else { return false };
        let corrected =
            Request { needs: Some(&vm.needs), load: vm.generous_load(), ..request.clone() };
        match schedule::place(self.ledger, &corrected) {
            Ok(_) => true,
            Err(Blocked::NoNode { nearest, .. }) => {
                // A node that leaves or shrinks can make the start's own miss worse, and no want tells of that.
                self.ledger.depend_on_capacity();
                (*misfit < Misfit::Units && nearest.is_nearer_than(misfit))
                    || self.opens_a_node(request, &corrected)
            }
            Err(_) => false,
        }
    }

    /// Whether the template fits a node that the scheduler passed over because the pod is too large for it.
    fn opens_a_node(&self, started: &Request<'a>, corrected: &Request<'a>) -> bool {
        let [started, corrected] =
            [started, corrected].map(|it| Request { avoided: Vec::new(), ..it.clone() });
        self.passed_over().iter().any(|node| {
            matches!(schedule::fit(self.ledger, &started, node), Err(Misfit::Resource(_)))
                && schedule::fit(self.ledger, &corrected, node).is_ok()
        })
    }
}

/// A template that lists no claims or devices may get them from its instancetype.
fn asks_for_other_gpus(vm: &Vm, vmi: &Vmi) -> bool {
    match &vm.annotation {
        None if vm.claim_set.is_some() => vm.claim_set != vmi.claim_set,
        Some(annotation) => annotation.is_ok() && vm.annotation != vmi.annotation,
        None => !vm.devices.is_empty() && (vmi.annotation.is_some() || vm.devices != vmi.devices),
    }
}

fn launcher<'a>(consumer: &Consumer<'a>) -> Option<&'a Pod> {
    consumer.placed.first().copied().or(consumer.waiting)
}
