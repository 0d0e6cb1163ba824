//! Gated raw pods that no class will serve.

use gpuclaim_api::conditions::WaitReason;

use super::booking::Member;
use super::{Planner, Wait};
use crate::Guard;
use crate::ledger::{Consumer, Limit, Purchase, Signal};
use crate::objects::{Name, Needs, Node, Pod, Resources};
use crate::words::listed;

impl<'a> Planner<'a> {
    /// False if the consumer is to start on claims.
    pub(super) fn start_unclaimed(
        &mut self,
        consumer: &Consumer<'a>,
        members: &[Member<'a>],
    ) -> bool {
        let has_claims = members
            .iter()
            .filter_map(|member| member.claim)
            .any(|it| !it.is_template || it.is_charged());
        let (Some(pod), Some(needs)) = (consumer.gated, consumer.needs()) else {
            return members.is_empty();
        };
        if consumer.annotation.is_some() || has_claims {
            return false;
        }
        if members.is_empty() {
            let names = pod.requests.iter().map(|(name, _)| name.clone()).collect();
            self.write(
                self.ungate_pod(pod, None, Vec::new())
                    .map(|write| write.guarded(Guard::Unclassed(names))),
            );
            self.warn(consumer, None);
            return true;
        }
        let gpus = pod.requests.only(|name| self.ledger.is_class_resource(name));
        let nodes = self.nodes_outside_classes(pod, needs, &gpus);
        if nodes.is_empty() {
            return false;
        }
        match self.assign_outside_classes(pod, needs, &gpus, nodes) {
            Ok(node) => {
                self.plan.intent.load = Some((consumer.id(), node.clone(), pod.requests.clone()));
                self.write(self.ungate_pod(pod, Some(node), Vec::new()));
                self.warn(consumer, None);
            }
            Err(wait) => self.keep_waiting(consumer, &[], false, &wait),
        }
        true
    }

    /// The nodes that offer the GPUs and suit the pod, unless a class selects one of them.
    fn nodes_outside_classes(
        &mut self,
        pod: &Pod,
        needs: &Needs,
        gpus: &Resources,
    ) -> Vec<&'a Node> {
        let ledger = self.ledger;
        let suits = |node: &&Node| {
            gpus.iter().all(|(name, _)| node.allocatable.listed(name).is_some())
                && ledger.suits(needs, pod.meta.namespace(), node)
        };
        let classes = || gpus.iter().flat_map(|(name, _)| ledger.classes_with(name));
        let selected =
            classes().filter_map(|class| ledger.class_nodes(class.name())).flat_map(|it| it.iter());
        self.wake_on_volume_claims(pod.meta.namespace(), &needs.volumes);
        if let Some(node) = selected.filter_map(|(name, _)| ledger.store.named(name)).find(suits) {
            // It may be the last such node.
            self.wake_on(Signal::Health(node.meta.name().clone()));
            return Vec::new();
        }
        self.wake_on(Signal::AnyNode);
        ledger.all::<Node>().filter(suits).collect()
    }

    fn assign_outside_classes(
        &mut self,
        pod: &Pod,
        needs: &Needs,
        gpus: &Resources,
        nodes: Vec<&'a Node>,
    ) -> Result<&'a Name, Wait> {
        let ledger = self.ledger;
        let mut purchase = Purchase::default();
        gpus.iter().for_each(|(name, units)| purchase.ask([Limit::Raw(name.clone())], units));
        self.may_buy(pod.meta.namespace(), &purchase)?;
        let load = pod.requests.only(|name| !ledger.is_class_resource(name));
        let has_room = |node: &&Node| {
            node.admits(needs.tolerations.iter())
                && gpus.iter().all(|(name, units)| ledger.free(node, name) >= units)
                && ledger.lacking(node, &load, None).is_none()
        };
        let fullest = nodes
            .into_iter()
            .filter(has_room)
            .min_by_key(|node| gpus.iter().next().map(|(name, _)| ledger.free(node, name)));
        fullest.map(|node| node.meta.name()).ok_or_else(|| {
            let asked = listed(gpus.iter().map(|(name, units)| format!("{units} of {name}")));
            Wait::new(WaitReason::Capacity, format!("The pod selects only nodes outside every GPUClass, and none of those is open and has room for it with {asked}. This ends when other pods leave one"))
        })
    }
}
