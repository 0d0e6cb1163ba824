//! Writes a state's records, and frees the pods that a deleted node has stranded.
//!
//! The mirrors only propose: before a record is dropped or a pod deleted, the API server is asked.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use gpuclaim_api::persistent_pod_state::{PersistentPodState, PersistentPodStateStatus};
use gpuclaim_model::sticky::{self, DeadEnd, Labels, Member, Target, Workload, WorkloadKind};
use gpuclaim_service::Lenient;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::core::{ObjectMeta, PartialObjectMeta, Selector};
use kube::runtime::controller::Action;
use kube::{Api, Resource, ResourceExt};

use super::workloads::Workloads;
use crate::reconciler::{Calls, Failure, Mirror, Reconciler, Warned};

pub struct Recorder {
    pub calls: Calls,
    pub states: Mirror<PersistentPodState>,
    pub pods: Mirror<Member>,
    pub nodes: Mirror<Labels>,
    pub workloads_by_kind: BTreeMap<WorkloadKind, Workloads>,
}

/// One state's workload and pods.
struct Scene<'a> {
    namespace: String,
    target: Target,
    workloads: &'a Workloads,
    members: Vec<Member>,
}

impl Scene<'_> {
    async fn live_workload(&self) -> Result<Option<Workload>, Failure> {
        self.workloads.read(&self.namespace, &self.target.name).await
    }
}

#[derive(Default)]
pub struct Warnings {
    node_gone: Warned,
    label_missing: Warned,
}

impl Reconciler for Recorder {
    type Subject = PersistentPodState;
    type Memory = Warnings;
    const JOB: &'static str = "sticky records";

    fn subjects(&self) -> &Mirror<PersistentPodState> {
        &self.states
    }

    async fn reconcile(
        &self,
        mut state: PersistentPodState,
        warnings: &mut Warnings,
    ) -> Result<Action, Failure> {
        let Some(scene) = self.scene(&state) else { return Ok(Action::await_change()) };
        let stored = state.status.clone();
        state.status = Some(self.status(&state, &scene).await?);
        self.drop_dead_ends(&mut state).await?;
        if state.status == stored {
            self.free_stranded_pods(&state, &scene, &mut warnings.node_gone).await?;
            let missing =
                sticky::missing_label(&state, &scene.members, self.nodes.view().within(None));
            if let Some(note) = missing {
                let regarding = state.object_ref(&());
                self.calls
                    .warn(&mut warnings.label_missing, &regarding, "LabelMissing", note)
                    .await?;
            }
        } else {
            // The write wakes this state again, and only then, with the record gone, is a pod deleted.
            let api = Api::<Lenient<PersistentPodState>>::namespaced(
                self.calls.client.clone(),
                &scene.namespace,
            );
            let (name, post) = (state.name_any(), Calls::post_params());
            self.calls
                .write("write the records", api.replace_status(&name, &post, &Lenient(state)))
                .await?;
        }
        Ok(Action::await_change())
    }
}

impl Recorder {
    /// `None` while too little is known. A kind that is not served is such a gap, not an absent workload.
    fn scene(&self, state: &PersistentPodState) -> Option<Scene<'_>> {
        let (namespace, target) =
            (state.namespace()?, Target::of(state).filter(|target| target.has(state))?);
        let workloads = self.workloads_by_kind.get(&target.kind)?;
        if !(workloads.mirror.view().is_listed
            && self.nodes.view().is_listed
            && self.pods.view().is_listed)
        {
            return None;
        }
        let pods = self.pods.view();
        let members = pods
            .within(Some(&namespace))
            .values()
            .filter(|it| it.place.target == target)
            .cloned()
            .collect();
        Some(Scene { namespace, target, workloads, members })
    }

    async fn status(
        &self,
        state: &PersistentPodState,
        scene: &Scene<'_>,
    ) -> Result<PersistentPodStateStatus, Failure> {
        let record = |workload: Option<Workload>| {
            sticky::record(state, workload.as_ref(), &scene.members, self.nodes.view().within(None))
        };
        let mirrored = scene
            .workloads
            .mirror
            .view()
            .within(Some(&scene.namespace))
            .get(&scene.target.name)
            .cloned();
        let status = record(mirrored);
        let mut stored_keys = state.status.iter().flat_map(|stored| stored.pod_states.keys());
        if stored_keys.all(|key| status.pod_states.contains_key(key)) {
            return Ok(status);
        }
        Ok(record(scene.live_workload().await?))
    }

    async fn drop_dead_ends(&self, state: &mut PersistentPodState) -> Result<(), Failure> {
        let dead_ends = sticky::dead_ends(state, self.nodes.view().within(None));
        for DeadEnd { key, node, required } in dead_ends {
            if self.node_is_gone(&node).await? && self.no_node_has(&required).await? {
                tracing::info!(
                    namespace = state.namespace(),
                    state = state.name_any(),
                    key,
                    node,
                    "dropping the record of a deleted node"
                );
                state.status.get_or_insert_default().pod_states.remove(&key);
            }
        }
        Ok(())
    }

    async fn free_stranded_pods(
        &self,
        state: &PersistentPodState,
        scene: &Scene<'_>,
        warned: &mut Warned,
    ) -> Result<(), Failure> {
        let stranded = sticky::stranded_pods(state, &scene.members, self.nodes.view().within(None));
        for pod in stranded {
            if !self.no_node_has(&pod.required).await? {
                continue;
            }
            let Some(workload) = scene.live_workload().await? else { break };
            let mend = if workload.replaces_pods {
                let seen = ObjectMeta {
                    uid: Some(pod.uid),
                    resource_version: Some(pod.resource_version),
                    ..ObjectMeta::default()
                };
                let api =
                    Api::<Lenient<Pod>>::namespaced(self.calls.client.clone(), &scene.namespace);
                self.calls
                    .write(
                        "delete a stranded pod",
                        api.delete(&pod.name, &Calls::if_unchanged(&seen)),
                    )
                    .await?;
                "it was deleted, so that its successor can run elsewhere"
            } else {
                "restart the VM, which then runs elsewhere"
            };
            let note =
                format!("pod {} was sent back to a node that no longer exists: {mend}", pod.name);
            self.calls.warn(warned, &state.object_ref(&()), "NodeGone", note).await?;
        }
        Ok(())
    }

    async fn node_is_gone(&self, name: &str) -> Result<bool, Failure> {
        let nodes = Api::<Lenient<PartialObjectMeta<Node>>>::all(self.calls.client.clone());
        Ok(!sticky::is_object_name(name)
            || self.calls.look_up("read a node", nodes.get(name)).await?.is_none())
    }

    async fn no_node_has(&self, labels: &Labels) -> Result<bool, Failure> {
        let nodes = Api::<Lenient<PartialObjectMeta<Node>>>::all(self.calls.client.clone());
        let matching = ListParams::default().labels_from(&Selector::from_iter(labels.clone()));
        Ok(self.calls.read("list nodes", nodes.list(&matching)).await?.items.is_empty())
    }
}
