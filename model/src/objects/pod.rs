//! Pods: every one, since all use CPU and memory, but in detail only those with devices.

use std::collections::BTreeSet;

use gpuclaim_api::conditions::POD_CLAIMS_READY;
use gpuclaim_api::names::{SCHEDULER_NAME, SCHEDULING_GATE};
use serde::Deserialize;

use super::meta::Wire;
use super::needs::{WireAffinity, WireVolume};
use super::resource_claim::WireReference;
use super::resources::WireResources;
use super::{
    Annotation, Condition, Conditions, ConsumerId, DeviceUse, Gang, Kind, Labels, Meta, Name,
    Needs, Owner, PODS, PodNeeds, Resources, Toleration,
};

/// On a launcher: the UID of its VMI.
pub const CREATED_BY_LABEL: &str = "kubevirt.io/created-by";
pub const DEFAULT_SCHEDULER: &str = "default-scheduler";
/// In every reason for which we refuse a node. The scheduler copies those to the pod.
pub(crate) const REFUSAL_MARK: &str = "by gpuclaim";
pub(crate) const DISRUPTION_TARGET: &str = "DisruptionTarget";
/// The reason of that condition on a pod that we stop.
pub(crate) const STOP_REASON: &str = "StoppedByGPUClaim";
/// Kubernetes' default, in seconds.
const DEFAULT_GRACE: i64 = 30;
const MIGRATION_LABEL: &str = "kubevirt.io/migrationJobUID";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire<WireSpec, WireStatus>")]
pub struct Pod {
    pub meta: Meta,
    pub controller: Option<Box<Owner>>,
    /// The UID of the VMI that it runs. The label stands in for the owner, which a deletion that orphans
    /// takes away: such a pod must stay on its VMI's claims.
    pub vmi: Option<Name>,
    /// Whether it has any mark of a launcher, true or forged.
    pub looks_like_launcher: bool,
    /// Until its VM has arrived in it.
    pub is_migration_target: bool,
    /// `None` for a migration target, which is a raw pod.
    pub annotation: Option<Annotation>,
    /// The claim set that it names. `None` for a migration target, too.
    pub claim_set: Option<Name>,
    pub gang: Option<Box<Gang>>,
    /// What the scheduler counts for it.
    pub requests: Resources,
    pub device_uses: Box<[DeviceUse]>,
    /// Whether it has ResourceClaims that are not ours.
    pub has_own_resource_claims: bool,
    pub node: Option<Name>,
    pub priority: i32,
    pub has_ended: bool,
    pub borrows: bool,
    /// The seconds that it gets to shut down: those of its deletion, or else its own.
    pub grace: u32,
    /// Whether it has been told that it will be stopped, by us or by another.
    pub is_disrupted: bool,
    pub placeholder: Option<Box<super::Placeholder>>,
    pub claims_ready: Option<Box<Condition>>,
    pub anti_affinity: Option<Box<AntiAffinity>>,
    /// Of a pod that can use named claims: what those are to remember of it.
    pub needs: Option<Box<PodNeeds>>,
    /// While a pod with devices has no node.
    pub pending: Option<Box<Pending>>,
}

/// Where a pod's required anti-affinity may keep other pods off. Which pods it selects is not kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AntiAffinity {
    pub topology_keys: Vec<Name>,
    pub is_cluster_wide: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pending {
    pub needs: Needs,
    pub gates: Vec<Name>,
    /// The node in our annotation, whether or not the terms agree.
    pub noted_pin: Option<Name>,
    pub is_unschedulable: bool,
    /// The condition in which the scheduler says why it has not placed the pod.
    pub refusal: Option<Box<Condition>>,
    /// Whether the scheduler found some node that suits it but for GPUs.
    pub lacks_gpus: bool,
    /// The node on which the scheduler preempts others for it.
    pub nominated: Option<Name>,
    pub scheduler: Name,
    /// The value of our last wake-up.
    pub woken: Option<Name>,
    /// The claims of its ephemeral volumes.
    pub generated_volumes: Vec<Name>,
    /// Fields that rule nodes out in a way that only the scheduler can check.
    pub hard_rules: Vec<&'static str>,
    /// Fields that only prefer some nodes.
    pub soft_rules: Vec<&'static str>,
    /// Of a launcher: the generation of the VM that it was made from.
    pub vm_generation: Option<i64>,
}

impl Pod {
    /// The consumer that it is or belongs to. A pod without devices has none.
    pub fn consumer(&self) -> Option<ConsumerId> {
        let has_devices = !self.is_raw()
            || self.is_gated()
            || self.requests.iter().any(|(name, _)| name.contains('/'));
        let uid = self.vmi.as_ref().filter(|_| !self.is_plain()).unwrap_or(&self.meta.uid);
        has_devices
            .then(|| ConsumerId { namespace: self.meta.namespace().clone(), uid: uid.clone() })
    }

    /// Whether it names neither claims nor a claim set.
    pub fn is_raw(&self) -> bool {
        self.annotation.is_none() && self.claim_set.is_none()
    }

    /// Whether it is a consumer of its own.
    pub fn is_plain(&self) -> bool {
        self.vmi.is_none() || self.is_migration_target
    }

    pub fn is_gated(&self) -> bool {
        self.pending.iter().flat_map(|pending| &pending.gates).any(|gate| gate == SCHEDULING_GATE)
    }

    pub fn awaits_our_scheduler(&self) -> bool {
        !self.has_ended && self.pending.as_ref().is_some_and(|it| it.scheduler == SCHEDULER_NAME)
    }

    pub fn has_foreign_gate(&self) -> bool {
        self.pending.iter().flat_map(|pending| &pending.gates).any(|gate| gate != SCHEDULING_GATE)
    }

    /// Whether the scheduler has found no room for it, and is making none.
    pub fn is_turned_down(&self) -> bool {
        self.pending.as_ref().is_some_and(|it| it.is_unschedulable && it.nominated.is_none())
    }

    /// The node that it is bound or pinned to.
    pub fn place(&self) -> Option<&Name> {
        self.node.as_ref().or_else(|| self.our_pin()).or_else(|| self.pending.as_ref()?.needs.pin())
    }

    /// The node that we pinned it to, while it waits for the scheduler.
    pub fn our_pin(&self) -> Option<&Name> {
        let pending = self.pending.as_ref()?;
        pending.noted_pin.as_ref().filter(|node| pending.needs.is_pinned_to(node))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    overhead: Resources,
    resources: WireResources,
    node_name: Option<Name>,
    node_selector: Labels,
    affinity: WireAffinity,
    tolerations: Vec<Toleration>,
    volumes: Vec<WireVolume>,
    scheduling_gates: Vec<Gate>,
    scheduler_name: Name,
    priority: i32,
    termination_grace_period_seconds: Option<i64>,
    topology_spread_constraints: Vec<Spread>,
    resource_claims: Vec<WireReference>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spread {
    when_unsatisfiable: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    host_port: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    resources: WireResources,
    restart_policy: Name,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Gate {
    name: Name,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    phase: Name,
    conditions: Conditions,
    nominated_node_name: Name,
    reason: Option<Name>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: ContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: Option<ContainerWait>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerWait {
    reason: Name,
}

impl WireStatus {
    /// Why the kubelet has rejected the pod, or cannot start a container of it.
    fn fault(&self) -> Option<Name> {
        let waits = self
            .container_statuses
            .iter()
            .filter_map(|it| Some(&it.state.waiting.as_ref()?.reason));
        self.reason.iter().chain(waits).find(|reason| *reason != "ContainerCreating").cloned()
    }
}

fn those_set<const N: usize>(fields: [(&'static str, bool); N]) -> Vec<&'static str> {
    fields.into_iter().filter(|(_, is_set)| *is_set).map(|(field, _)| field).collect()
}

impl WireSpec {
    fn anti_affinity(&self) -> Option<Box<AntiAffinity>> {
        let terms = Some(&self.affinity.pod_anti_affinity.required).filter(|it| !it.is_empty())?;
        let keys: BTreeSet<_> = terms.iter().map(|term| term.topology_key.clone()).collect();
        Some(Box::new(AntiAffinity {
            topology_keys: keys.into_iter().collect(),
            is_cluster_wide: terms
                .iter()
                .any(|it| !it.namespaces.is_empty() || it.namespace_selector.is_some()),
        }))
    }

    /// A node label under each value of which only one pod like this can run.
    fn apart_by(&self, labels: &Labels) -> Option<Name> {
        let mut terms = self.affinity.pod_anti_affinity.required.iter();
        let own =
            terms.find(|term| term.label_selector.as_ref().is_some_and(|it| it.selects(labels)));
        let host = || self.has_host_port().then(|| Name::shared("kubernetes.io/hostname"));
        own.map(|term| term.topology_key.clone()).or_else(host)
    }

    fn device_uses(&self) -> Box<[DeviceUse]> {
        let requests = || {
            self.containers
                .iter()
                .flat_map(|it| &it.resources.claims)
                .map(|it| (&it.name, &it.request))
        };
        self.resource_claims.iter().filter_map(|it| it.device_use(requests())).collect()
    }

    fn has_host_port(&self) -> bool {
        let mut ports =
            self.containers.iter().chain(&self.init_containers).flat_map(|it| &it.ports);
        ports.any(|port| port.host_port > 0)
    }

    fn hard_rules(&self) -> Vec<&'static str> {
        let mut spreads = self.topology_spread_constraints.iter();
        those_set([
            ("podAffinity", !self.affinity.pod_affinity.required.is_empty()),
            ("podAntiAffinity", !self.affinity.pod_anti_affinity.required.is_empty()),
            (
                "topologySpreadConstraints",
                spreads.any(|it| it.when_unsatisfiable == "DoNotSchedule"),
            ),
            ("hostPort", self.has_host_port()),
            ("resourceClaims", self.resource_claims.len() > self.device_uses().len()),
        ])
    }

    fn soft_rules(&self) -> Vec<&'static str> {
        let mut spreads = self.topology_spread_constraints.iter();
        those_set([
            ("preferred nodeAffinity", !self.affinity.node_affinity.preferred.is_empty()),
            ("preferred podAffinity", !self.affinity.pod_affinity.preferred.is_empty()),
            ("preferred podAntiAffinity", !self.affinity.pod_anti_affinity.preferred.is_empty()),
            (
                "topologySpreadConstraints with ScheduleAnyway",
                spreads.any(|it| it.when_unsatisfiable == "ScheduleAnyway"),
            ),
        ])
    }

    /// A field that limits its nodes in a way that [`Needs`] does not hold.
    fn other_rule(&self) -> Option<&'static str> {
        let stock = ["", DEFAULT_SCHEDULER, SCHEDULER_NAME];
        let others = those_set([
            ("hostPath", self.volumes.iter().any(|volume| volume.host_path.is_some())),
            ("schedulerName", !stock.contains(&self.scheduler_name.as_str())),
        ]);
        self.hard_rules().into_iter().chain(others).next()
    }

    /// The most that it needs at any time: sidecars run beside all that starts after them.
    fn requests(&self) -> Resources {
        let (mut running, mut peak) = (Resources::default(), Resources::default());
        for container in &self.init_containers {
            let mut during = running.clone();
            during.merge(&container.resources.effective(), u64::saturating_add);
            peak.merge(&during, u64::max);
            if container.restart_policy == "Always" {
                running = during;
            }
        }
        for container in &self.containers {
            running.merge(&container.resources.effective(), u64::saturating_add);
        }
        peak.merge(&running, u64::max);
        peak.merge(&self.resources.effective(), u64::max);
        peak.merge(&self.overhead, u64::saturating_add);
        peak.add(&PODS, 1);
        peak.only(|_| true)
    }
}

impl From<Wire<WireSpec, WireStatus>> for Pod {
    fn from(Wire { metadata, spec, status }: Wire<WireSpec, WireStatus>) -> Self {
        let is_vmi = |owner: &&Owner| owner.kind == Kind::Vmi.endpoint().kind;
        let controller = metadata.controller();
        let created_by = metadata.labels.get(CREATED_BY_LABEL);
        let vmi = controller.filter(is_vmi).map(|owner| &owner.uid).or(created_by).cloned();
        let was_migration_target = vmi.is_some() && metadata.labels.get(MIGRATION_LABEL).is_some();
        // A new pod has no UID yet, so it cannot be created with this mark.
        let has_arrived = metadata
            .annotations
            .migrated
            .as_ref()
            .is_some_and(|uid| !uid.is_empty() && *uid == metadata.uid);
        let is_migration_target = was_migration_target && !has_arrived;
        let fault = status.fault();
        let placeholder = super::Placeholder::read(
            &metadata,
            status.phase == "Running" && fault.is_none(),
            fault,
        );
        let grace =
            metadata.deletion_grace_period_seconds.or(spec.termination_grace_period_seconds);
        let scheduled = status.conditions.get("PodScheduled");
        let annotation = metadata.claims(metadata.ordinal()).filter(|_| !is_migration_target);
        let claim_set = metadata.claim_set().filter(|_| !is_migration_target);
        let gang = Gang::read(&metadata).filter(|_| vmi.is_none()).map(|gang| {
            let has_succeeded = status.phase == "Succeeded";
            Box::new(Gang { apart_by: spec.apart_by(&metadata.labels), has_succeeded, ..gang })
        });
        let (anti_affinity, device_uses) = (spec.anti_affinity(), spec.device_uses());
        let (requests, other_rule) = (spec.requests(), spec.other_rule());
        let (hard_rules, soft_rules) = (spec.hard_rules(), spec.soft_rules());
        let generated = spec.volumes.iter().filter_map(|it| it.generated_claim(&metadata.name));
        let generated_volumes = generated.collect();
        let refusal = scheduled.filter(|it| it.reason == "Unschedulable").map(|it| &it.message);
        let lacks_gpus = refusal.is_some_and(|message| {
            let mut devices = requests.iter().filter(|(name, _)| name.contains('/'));
            message.contains(REFUSAL_MARK)
                || devices.any(|(name, _)| message.contains(&format!("Insufficient {name}")))
        });
        let node = spec.node_name.filter(|name| !name.is_empty());
        let needs = Needs::new(spec.node_selector, spec.affinity, spec.tolerations, spec.volumes);
        // A migration's target has rules that the VM's next launcher will not have.
        let may_use_named =
            annotation.is_some() || claim_set.is_some() || gang.is_some() || vmi.is_some();
        let recorded = (may_use_named && !was_migration_target).then(|| {
            let pin = metadata
                .annotations
                .node
                .as_ref()
                .filter(|_| spec.scheduler_name != SCHEDULER_NAME);
            let own = pin.map_or_else(|| needs.clone(), |node| needs.without_pin(node));
            Box::new(PodNeeds::new(own, other_rule.map(Name::shared)))
        });
        let pending = node.is_none().then(|| Pending {
            needs,
            vm_generation: metadata.vm_generation(),
            gates: spec.scheduling_gates.into_iter().map(|gate| gate.name).collect(),
            noted_pin: metadata.annotations.node.clone(),
            is_unschedulable: refusal.is_some(),
            refusal: scheduled.filter(|it| !it.holds()).cloned().map(Box::new),
            lacks_gpus,
            nominated: Some(status.nominated_node_name).filter(|name| !name.is_empty()),
            scheduler: Some(spec.scheduler_name)
                .filter(|it| !it.is_empty())
                .unwrap_or_else(|| Name::shared(DEFAULT_SCHEDULER)),
            woken: metadata.annotations.retry.clone(),
            generated_volumes,
            hard_rules,
            soft_rules,
        });
        let mut pod = Self {
            meta: metadata.versioned(),
            controller: controller.cloned().map(Box::new),
            looks_like_launcher: vmi.is_some()
                || metadata.owner_references.iter().any(|owner| is_vmi(&owner))
                || metadata.labels.get("kubevirt.io").is_some_and(|role| role == "virt-launcher"),
            vmi,
            is_migration_target,
            annotation,
            claim_set,
            gang,
            anti_affinity,
            needs: recorded,
            requests,
            has_own_resource_claims: spec.resource_claims.len() > device_uses.len(),
            device_uses,
            node,
            priority: spec.priority,
            borrows: metadata.borrows() && !was_migration_target,
            grace: grace.unwrap_or(DEFAULT_GRACE).max(0).try_into().unwrap_or(u32::MAX),
            is_disrupted: status.conditions.get(DISRUPTION_TARGET).is_some_and(Condition::holds),
            placeholder,
            has_ended: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
            claims_ready: status.conditions.get(POD_CLAIMS_READY).cloned().map(Box::new),
            pending: pending.map(Box::new),
        };
        if pod.consumer().is_none() && pod.placeholder.is_none() {
            pod.meta = metadata.unversioned();
            (pod.controller, pod.needs, pod.pending) = (None, None, None);
        }
        pod
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn requests_are_the_peak_of_init_containers_sidecars_and_containers() {
        let asks = |units: u32| json!({"resources": {"limits": {"a.io/gpu": units}}});
        let sidecar =
            json!({"restartPolicy": "Always", "resources": {"requests": {"a.io/gpu": "1"}}});
        let units = |init: serde_json::Value| {
            let spec = json!({"initContainers": init, "containers": [asks(1), asks(1)], "overhead": {"a.io/gpu": 10}});
            Pod::deserialize(json!({"metadata": {}, "spec": spec}))
                .unwrap()
                .requests
                .get("a.io/gpu")
        };
        assert_eq!(units(json!([])), 12);
        assert_eq!(units(json!([sidecar])), 13);
        assert_eq!(units(json!([asks(5), sidecar])), 15);
        assert_eq!(units(json!([sidecar, asks(5)])), 16);
    }
}
