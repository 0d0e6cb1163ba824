//! Sticky placement: pods and VMs return to where they ran.
//!
//! Each workload prefers, by its own affinity, a node that joins later. Only a record can bring it back.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, Setup, World, template};
use crate::kinds::{
    CLAIM, DEPLOYMENT, EVENT, Kind, NODE, PERSISTENT_POD_STATE, POD, STATEFUL_SET, VM,
};
use crate::object::{Object, blank, controlled_by};
use crate::scenario;
use crate::simulator::install;

pub const STICKY: Setup = Setup {
    name: "sticky",
    values: &[
        "global.persistentPodState.enabled=true",
        "global.persistentPodState.workloads[0].group=example.com",
        "global.persistentPodState.workloads[0].kind=Registry",
        "global.lostCapacityGrace=3s",
    ],
    kubevirt: true,
    dra: "stock",
};
const REGISTRY: Kind = Kind::namespaced("example.com/v1", "Registry", "registries");
const KRUISE_SET: Kind = Kind::namespaced("apps.kruise.io/v1beta1", "StatefulSet", "statefulsets");
const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const GENERATE: &str = "kruise.io/auto-generate-persistent-pod-state";
const REQUIRED: &str = "kruise.io/required-persistent-topology";
const INJECTED: &str = "kruise.io/injected-persistent-pod-state";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(sticky_kinds_from_the_settings_are_served_once_installed).on(&STICKY),
        scenario!(sticky_stateful_sets_of_kruise_are_served_once_installed).on(&STICKY),
        scenario!(sticky_gpu_pod_at_the_gate_is_freed_by_its_nodes_deletion).on(&STICKY),
        scenario!(sticky_pods_of_a_stateful_set_return_to_their_nodes).on(&STICKY),
        scenario!(sticky_pod_with_a_gpu_claim_is_pinned_to_its_old_node).on(&STICKY),
        scenario!(sticky_zone_outlasts_a_node_and_a_scale_to_zero).on(&STICKY),
        scenario!(sticky_vm_that_would_not_restart_keeps_its_stranded_pod).on(&STICKY),
        scenario!(sticky_vm_returns_to_its_node).on(&STICKY),
        scenario!(case_52_sticky_pod_is_freed_only_by_its_nodes_deletion).on(&STICKY),
        scenario!(sticky_key_that_no_node_has_is_reported).on(&STICKY),
        scenario!(sticky_example_gets_its_state).on(&STICKY),
        scenario!(sticky_states_are_validated_and_those_of_others_left_alone).on(&STICKY),
    ]
}

async fn sticky_pods_of_a_stateful_set_return_to_their_nodes(world: &World) -> Result<()> {
    let (set, state) = (world.key(STATEFUL_SET, "db"), world.key(PERSISTENT_POD_STATE, "db"));
    world.add_node(world.node("n1", 0)).await?;
    let pod = lured(world, world.pod("")).annotated(json!({"example.com/ip": "10.0.0.7"}));
    let more = json!({"kruise.io/preferred-persistent-topology": format!("rack, {HOST}"), "kruise.io/persistent-pod-annotations": "example.com/ip"});
    world.create(sticky(world.workload(STATEFUL_SET, "db", 1, pod)).annotated(more)).await?;
    let recorded = remembered(world, "db", "db-0", "n1").await?;
    ensure!(recorded["annotations"] == json!({"example.com/ip": "10.0.0.7"}), "{recorded}");

    // A pod with no record goes where it likes.
    world.add_node(world.node("lure", 0)).await?;
    world.patch(&set, json!({"spec": {"replicas": 2}})).await?;
    remembered(world, "db", "db-1", "lure").await?;
    for (name, node) in [("db-0", "n1"), ("db-1", "lure")] {
        let pod = recreate(world, name, node).await?;
        let preferred = pod
            .items("/spec/affinity/nodeAffinity/preferredDuringSchedulingIgnoredDuringExecution");
        ensure!(pod.annotation(INJECTED) == Some("db") && preferred.len() == 2, "{pod}");
    }

    world.patch(&world.key(NODE, "n1"), json!({}).labelled(json!({"rack": "7"}))).await?;
    world
        .until(&state, "aware of the label", |state| {
            state.at("/status/podStates/db-0/nodeTopologyLabels/rack") == "7"
        })
        .await?;
    world.patch(&set, json!({"spec": {"replicas": 1}})).await?;
    world
        .until(&state, "down to db-0", |state| {
            state.entries("/status/podStates").map(|(key, _)| key).eq(["db-0"])
        })
        .await?;
    world.patch(&set, json!({"metadata": {"annotations": {GENERATE: null}}})).await?;
    world.gone(&state).await
}

async fn sticky_pod_with_a_gpu_claim_is_pinned_to_its_old_node(world: &World) -> Result<()> {
    world.offer(&[("n1", 4)]).await?;
    world.hold("own-0", 1, "n1").await?;
    let templated = json!([template(&world.name("gpu"), 1)]).to_string();
    for (name, claims) in [("named", "own-{index}"), ("templated", &templated)] {
        world
            .create(sticky(world.workload(STATEFUL_SET, name, 1, world.pod("").using(claims))))
            .await?;
        remembered(world, name, &format!("{name}-0"), "n1").await?;
    }
    // Left to itself, a new template claim would take the node with the fewest free units.
    world.add_node(world.node("lure", 1)).await?;
    world.free(3).await?;
    for name in ["templated-0", "named-0"] {
        let pod = recreate(world, name, "n1").await?;
        let is_sent_back = pod.at("/spec/nodeSelector")[HOST] == world.name("n1");
        ensure!(
            is_sent_back && pod.annotation("gpu.cozystack.io/node") == Some(&world.name("n1")),
            "{pod}"
        );
    }
    let own = world.key(CLAIM, "own-0");
    world.never(&own, "moved", |claim| claim.node() == world.name("lure")).await
}

async fn sticky_gpu_pod_at_the_gate_is_freed_by_its_nodes_deletion(world: &World) -> Result<()> {
    world.offer(&[("n1", 1)]).await?;
    let pod = world.pod("").using(&world.templates(&[1]));
    world.create(sticky(world.workload(STATEFUL_SET, "db", 1, pod))).await?;
    remembered(world, "db", "db-0", "n1").await?;
    world.add_node(world.node("n2", 1)).await?;
    world.free(1).await?;
    world.set_cordoned("n1", true).await?;
    world.delete(&world.key(POD, "db-0")).await?;
    let waits = |pod: &Value| pod.condition("gpu.cozystack.io/ClaimsReady")["status"] == "False";
    world.until(&world.key(POD, "db-0"), "waiting at the gate", waits).await?;
    world.delete(&world.key(NODE, "n1")).await?;
    world.pod_runs("db-0", "n2").await.map(drop)
}

async fn sticky_zone_outlasts_a_node_and_a_scale_to_zero(world: &World) -> Result<()> {
    let in_zone = |node, zone| world.node(node, 0).labelled(json!({ZONE: world.name(zone)}));
    let (set, key) = (world.key(STATEFUL_SET, "db"), world.key(PERSISTENT_POD_STATE, "db"));
    world.add_node(in_zone("n1", "a")).await?;
    let spec = json!({
        "requiredPersistentTopology": {"nodeTopologyKeys": [ZONE]},
        "persistentPodStateRetentionPolicy": "WhenDeleted",
    });
    world.create(state(world, "db", STATEFUL_SET, "db").spec(spec)).await?;
    let workload = world.workload(STATEFUL_SET, "db", 1, lured(world, world.pod("")));
    world.create(workload.spec(json!({"ordinals": {"start": 5}}))).await?;
    remembered(world, "db", "db-5", "n1").await?;

    world.patch(&set, json!({"spec": {"replicas": 0}})).await?;
    world.gone(&world.key(POD, "db-5")).await?;
    world.add_node(in_zone("n2", "a")).await?;
    world.add_node(in_zone("lure", "b")).await?;
    world.delete(&world.key(NODE, "n1")).await?;
    world.patch(&set, json!({"spec": {"replicas": 1}})).await?;
    world.pod_runs("db-5", "n2").await?;

    // Under the other policy the record lasts while ordinal 5 is the one replica, and no longer.
    let policy = json!({"spec": {"persistentPodStateRetentionPolicy": "WhenScaled"}});
    world.patch(&key, policy).await?;
    world.until(&key, "under that policy", |it| it.at("/status/observedGeneration") == 2).await?;
    recreate(world, "db-5", "n2").await?;
    world.patch(&set, json!({"spec": {"ordinals": {"start": 6}}})).await?;
    remembered(world, "db", "db-6", "lure").await?;
    world
        .until(&key, "without db-5", |it| it.at("/status/podStates/db-5").is_null())
        .await
        .map(drop)
}

async fn sticky_vm_that_would_not_restart_keeps_its_stranded_pod(world: &World) -> Result<()> {
    world.add_node(world.node("n1", 0)).await?;
    world.create(sticky(world.vm("desk"))).await?;
    remembered(world, "desk", "desk", "n1").await?;
    world.stop_vm("desk").await?;
    world.set_cordoned("n1", true).await?;
    world.add_node(world.node("n2", 0)).await?;
    world.set_run_strategy("desk", "Once").await?;
    let is_waiting = |pod: &Value| pod.condition("PodScheduled")["reason"] == "Unschedulable";
    let waiting = world.until_any(POD, "that is unschedulable", is_waiting).await?;

    world.delete(&world.key(NODE, "n1")).await?;
    let asks = |event: &Value| event.text("/message").contains("restart the VM");
    world.until_any(EVENT, "that asks for a restart", asks).await?;
    let pod = world.get(&waiting.key(POD)).await?;
    ensure!(pod.uid() == waiting.uid() && !pod.is_deleting(), "its pod was deleted");

    world.stop_vm("desk").await?;
    world.set_run_strategy("desk", "Once").await?;
    world.vm_runs("desk", "n2").await.map(drop)
}

async fn sticky_vm_returns_to_its_node(world: &World) -> Result<()> {
    world.add_node(world.node("n1", 0)).await?;
    world.create(lured(world, world.vm("desk"))).await?;
    world.create(state(world, "desk", VM, "desk")).await?;
    remembered(world, "desk", "desk", "n1").await?;
    world.add_node(world.node("lure", 0)).await?;
    world.stop_vm("desk").await?;
    world.set_run_strategy("desk", "Always").await?;
    world.vm_runs("desk", "n1").await?;

    world.delete(&world.key(VM, "desk")).await?;
    let state = world.key(PERSISTENT_POD_STATE, "desk");
    world
        .until(&state, "without records", |state| state.at("/status/podStates").is_null())
        .await
        .map(drop)
}

async fn case_52_sticky_pod_is_freed_only_by_its_nodes_deletion(world: &World) -> Result<()> {
    world.add_node(world.node("n1", 0)).await?;
    world.create(sticky(world.workload(STATEFUL_SET, "db", 1, world.pod("")))).await?;
    remembered(world, "db", "db-0", "n1").await?;
    world.add_node(world.node("n2", 0)).await?;
    world.set_cordoned("n1", true).await?;
    let (pod, state) = (world.key(POD, "db-0"), world.key(PERSISTENT_POD_STATE, "db"));
    world.delete(&pod).await?;
    let waiting = world
        .until(&pod, "unschedulable", |pod| {
            pod.condition("PodScheduled")["reason"] == "Unschedulable"
        })
        .await?;
    world.set_ready("n1", false).await?;

    // A new generation shows that the recorder has had another look.
    world
        .patch(
            &world.key(STATEFUL_SET, "db"),
            json!({}).annotated(json!({"kruise.io/persistent-pod-annotations": "a"})),
        )
        .await?;
    let seen = world
        .until(&state, "looked at again", |state| state.at("/status/observedGeneration") == 2)
        .await?;
    ensure!(
        seen.text("/status/podStates/db-0/nodeName") == world.name("n1"),
        "the record was dropped: {seen}"
    );
    ensure!(world.get(&pod).await?.uid() == waiting.uid(), "the waiting pod was deleted");

    world.delete(&world.key(NODE, "n1")).await?;
    world.pod_runs("db-0", "n2").await?;
    remembered(world, "db", "db-0", "n2").await?;
    world.until_any(EVENT, "about the node", |event| event["reason"] == "NodeGone").await.map(drop)
}

async fn sticky_key_that_no_node_has_is_reported(world: &World) -> Result<()> {
    world.add_node(world.node("n1", 0)).await?;
    let set = sticky(world.workload(STATEFUL_SET, "db", 1, world.pod("")));
    world.create(set.annotated(json!({REQUIRED: "kubernetes.io/host"}))).await?;
    let names_it = |event: &Value| event.text("/message").contains("no label kubernetes.io/host,");
    world.until_any(EVENT, "about the key", names_it).await.map(drop)
}

async fn sticky_example_gets_its_state(world: &World) -> Result<()> {
    world.apply_example("sticky/statefulset.yaml").await?;
    let key = world.key(PERSISTENT_POD_STATE, "db");
    let is_as_asked = |state: &Value| {
        state.at("/spec/requiredPersistentTopology/nodeTopologyKeys") == &json!([ZONE])
            && state.at("/spec/preferredPersistentTopology/0/preference/nodeTopologyKeys")
                == &json!([HOST])
    };
    world.until(&key, "as the annotations ask", is_as_asked).await?;
    world.delete(&world.key(STATEFUL_SET, "db")).await?;
    world.gone(&key).await
}

async fn sticky_states_are_validated_and_those_of_others_left_alone(world: &World) -> Result<()> {
    let tenant = world.user_with("edit").await?;
    let with = |spec| state(world, "new", STATEFUL_SET, "web").spec(spec);
    let preferring = |weight| json!({"preferredPersistentTopology": [{"weight": weight, "preference": {"nodeTopologyKeys": [HOST]}}]});
    tenant.admitted(with(preferring(100)), &[]).await?;
    tenant.refused(with(preferring(101)), &["weight", "100"]).await?;
    tenant
        .refused(
            with(json!({"requiredPersistentTopology": null})),
            &["set requiredPersistentTopology"],
        )
        .await?;
    tenant
        .refused(
            with(json!({"requiredPersistentTopology": {"nodeTopologyKeys": ["a zone"]}})),
            &["a zone", "no key"],
        )
        .await?;
    tenant
        .refused(
            state(world, "new", DEPLOYMENT, "web"),
            &["Deployment.apps", "persistentPodState.workloads"],
        )
        .await?;

    let own = tenant.create(state(world, "db", STATEFUL_SET, "db").spec(preferring(5))).await?;
    let key = own.key(PERSISTENT_POD_STATE);
    tenant.refused(state(world, "second", STATEFUL_SET, "db"), &["already has"]).await?;
    tenant
        .patch_refused(&key, "", json!({"spec": {"targetRef": {"name": "web"}}}), &["immutable"])
        .await?;
    tenant
        .patch_refused(
            &key,
            "/status",
            json!({"status": {"observedGeneration": 1}}),
            &["forbidden"],
        )
        .await?;

    world.create(sticky(world.workload(STATEFUL_SET, "db", 0, world.pod("")))).await?;
    world
        .until_any(EVENT, "about the state", |event| event["reason"] == "StateNotGenerated")
        .await?;
    ensure!(
        world.get(&key).await?["spec"] == own["spec"],
        "the tenant's own state was overwritten"
    );
    Ok(())
}

async fn sticky_kinds_from_the_settings_are_served_once_installed(world: &World) -> Result<()> {
    pod_of_a_new_kind_returns(world, REGISTRY).await
}

async fn sticky_stateful_sets_of_kruise_are_served_once_installed(world: &World) -> Result<()> {
    pod_of_a_new_kind_returns(world, KRUISE_SET).await
}

/// Nothing runs the kind, so this plays its controller.
async fn pod_of_a_new_kind_returns(world: &World, kind: Kind) -> Result<()> {
    let admin = &world.cluster.admin;
    install::kinds(admin, &[kind]).await?;
    world.add_node(world.node("n1", 0)).await?;
    let owner = sticky(blank(&world.key(kind, "images")));
    let owner = admin.post(&kind.path(&world.namespace), &owner).await?;
    let pod = lured(world, world.pod("images-main"))
        .with(json!({"metadata": {"ownerReferences": [controlled_by(&owner)]}}));
    world.create(pod.clone()).await?;
    remembered(world, "images", "images-main", "n1").await?;
    world.add_node(world.node("lure", 0)).await?;
    world.delete(&pod.key(POD)).await?;
    world.gone(&pod.key(POD)).await?;
    world.create(pod).await?;
    world.pod_runs("images-main", "n1").await.map(drop)
}

/// Asks for a state that keeps the workload's pods on their hosts.
fn sticky(workload: Value) -> Value {
    workload.annotated(json!({GENERATE: "true", REQUIRED: HOST}))
}

fn state(world: &World, name: &str, kind: Kind, target: &str) -> Value {
    blank(&world.key(PERSISTENT_POD_STATE, name)).spec(json!({
        "targetRef": {"apiVersion": kind.api_version, "kind": kind.name, "name": target},
        "requiredPersistentTopology": {"nodeTopologyKeys": [HOST]},
    }))
}

/// Makes a pod or VM prefer the node `lure`.
fn lured(world: &World, workload: Value) -> Value {
    let term = json!({"weight": 90, "preference": {"matchExpressions": [{"key": HOST, "operator": "In", "values": [world.name("lure")]}]}});
    workload.running(json!({"spec": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}}))
}

/// Waits until a state has `node` on record under `key`, and returns the record.
async fn remembered(world: &World, state: &str, key: &str, node: &str) -> Result<Value> {
    let is_there =
        |state: &Value| state.at("/status/podStates")[key]["nodeName"] == world.name(node);
    let state = world
        .until(&world.key(PERSISTENT_POD_STATE, state), &format!("with {key} on {node}"), is_there)
        .await?;
    Ok(state.at("/status/podStates")[key].clone())
}

/// Deletes a pod, and waits until its successor runs on `node`.
async fn recreate(world: &World, name: &str, node: &str) -> Result<Value> {
    let key = world.key(POD, name);
    let old = world.get(&key).await?;
    world.delete(&key).await?;
    world.until(&key, "replaced", |pod| pod.uid() != old.uid()).await?;
    world.pod_runs(name, node).await
}
