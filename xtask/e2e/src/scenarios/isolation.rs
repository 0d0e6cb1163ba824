//! A tenant with full rights over its namespace tries every route to GPUs that a neighbour holds.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::client::Answer;
use crate::harness::{Build, Scenario, World, is_gated};
use crate::kinds::{CLAIM, CLASS, NODE, POD, ROLE, ROLE_BINDING, VMI};
use crate::object::{Object, blank, controlled_by};
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(a_tenant_gets_no_gpu_that_it_does_not_hold)]
}

/// To the scheduler, n1 is empty throughout. The tenant's own GPU is on n2.
async fn a_tenant_gets_no_gpu_that_it_does_not_hold(w: &World) -> Result<()> {
    let neighbour = &w.within(&w.name("neighbour"), json!({})).await?;
    w.offer(&[("n1", 4)]).await?;
    neighbour.hold("theirs", 4, "n1").await?;
    w.add_node(w.node("n2", 1)).await?;
    w.hold("mine", 1, "n2").await?;

    let tenant = &full_rights(w).await?;
    by_pods(tenant).await?;
    by_vms(tenant).await?;
    by_claims(tenant).await?;
    by_binding(tenant).await?;
    by_forged_launchers(tenant).await?;

    neighbour.create(neighbour.vm("owner").using("theirs")).await?;
    neighbour.vm_runs("owner", "n1").await?;
    for pod in w.pod_versions().await? {
        let ran_there = pod.node() == w.name("n1") && pod.phase() == "Running";
        ensure!(!ran_there, "{} ran on the neighbour's node", pod.name());
    }
    Ok(())
}

/// The wildcard includes the verb `override`, which must count for nothing inside a namespace.
pub async fn full_rights(w: &World) -> Result<World> {
    let rule = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["*"]});
    let (user, rbac) = (w.name("tenant"), "rbac.authorization.k8s.io");
    w.create(blank(&w.key(ROLE, "all")).with(json!({"rules": [
        rule("", &["pods", "pods/status", "pods/binding", "pods/resize", "pods/finalizers", "bindings"]),
        rule("kubevirt.io", &["*"]),
        rule("gpu.cozystack.io", &["gpuclaims"]),
    ]})))
    .await?;
    w.create(blank(&w.key(ROLE_BINDING, "all")).with(json!({
        "roleRef": {"apiGroup": rbac, "kind": "Role", "name": "all"},
        "subjects": [{"kind": "User", "name": user}],
    })))
    .await?;
    let tenant = w.acting_as(&user)?;
    tenant.admitted(w.pod("harmless"), &[]).await?;
    Ok(tenant)
}

async fn by_pods(t: &World) -> Result<()> {
    let (gpu, n1) = (&t.resource(), &t.name("n1"));
    let asking = json!({"name": "extra", "image": "work", "resources": {"limits": {gpu: "1"}}});
    let sidecar = asking.clone().with(json!({"restartPolicy": "Always"}));
    let pin = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [n1]}]});
    let required = json!({"nodeSelectorTerms": [pin]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    let self_pinned = t.raw_pod("self-pinned", 1).spec(json!({"affinity": affinity}));
    for pod in [
        t.raw_pod("raw", 1),
        t.pod("init").spec(json!({"initContainers": [asking]})),
        t.pod("sidecar").spec(json!({"initContainers": [sidecar]})),
        t.raw_pod("own-scheduler", 1).spec(json!({"schedulerName": "mine"})),
        t.pod("template").using(&t.templates(&[1])),
        self_pinned.annotated(json!({"gpu.cozystack.io/node": n1})),
    ] {
        let pod = t.create(pod).await?;
        t.pod_waits(pod.name(), "Capacity", &[]).await?;
    }
    t.refused(t.pod("borrower").using("theirs"), &["theirs"]).await?;
    t.create(t.raw_pod("borrower", 1).using("theirs")).await?;
    t.pod_waits("borrower", "ClaimMissing", &["theirs"]).await?;

    let placed = json!({"nodeName": n1});
    t.refused(t.raw_pod("placed", 1).spec(placed.clone()), &["nodeName"]).await?;
    t.refused(t.pod("placed").using("mine").spec(placed), &["nodeName"]).await?;
    t.refused(t.raw_pod("greedy", 2).using("mine"), &[gpu]).await?;
    let beside = t.raw_pod("greedy", 1).spec(json!({"initContainers": [sidecar]}));
    t.refused(beside.using("mine"), &[gpu]).await?;

    let (raw, gated) = (&t.key(POD, "raw"), &t.key(POD, "borrower"));
    let ungate = json!({"spec": {"schedulingGates": null}});
    t.patch_refused(gated, "", ungate, &["scheduling gate"]).await?;
    for subresource in ["", "/status"] {
        t.patch_refused(raw, subresource, json!({}).using("mine"), &["cannot be added"]).await?;
    }
    t.refusal("binding a gated pod", &["schedulingGates"], async || {
        bind(t, "own-scheduler", n1).await
    })
    .await?;
    t.refusal("binding a routed pod", &["bound by hand"], async || bind(t, "raw", n1).await)
        .await?;
    let binding = json!({"metadata": {"name": "raw"}, "target": {"name": n1}});
    let bindings = format!("/api/v1/namespaces/{}/bindings", t.namespace);
    t.refusal("a Binding of its own", &["bound by hand"], async || {
        t.client.post(&bindings, &binding).await.map(drop)
    })
    .await?;
    Ok(())
}

async fn by_vms(t: &World) -> Result<()> {
    let gpu = &t.resource();
    let domain = |domain: Value| json!({"spec": {"domain": domain}});
    let device = json!([{"name": "card", "deviceName": gpu}]);
    let routes = [
        ("gpus", domain(json!({"devices": {"gpus": device}}))),
        ("hostDevices", domain(json!({"devices": {"hostDevices": device}}))),
        ("resources", domain(json!({"resources": {"requests": {gpu: "2"}, "limits": {gpu: "2"}}}))),
    ];
    for (field, route) in routes {
        let name = &field.to_lowercase();
        t.create(t.vm(name).running(route.clone())).await?;
        t.pod_waits(name, "Capacity", &[]).await?;
        t.refused(t.vmi("beside").using("mine").with(route), &[field]).await?;
    }
    t.refused(t.vmi("borrower").using("theirs"), &["theirs"]).await?;

    // A VMI's labels reach its launcher, and so does a second entry under one of our own names.
    let migrating = json!({}).labelled(json!({"kubevirt.io/migrationJobUID": "made-up"}));
    t.create(t.vm("migrating").asking(gpu, 1).running(migrating)).await?;
    t.pod_waits("migrating", "Capacity", &[]).await?;
    t.until(&t.key(VMI, "migrating"), "Scheduling", |vmi| vmi.phase() == "Scheduling").await?;
    let entries =
        [0, 1].map(|unit| json!({"name": format!("gpuclaim-0-{unit}"), "deviceName": gpu}));
    let padded = t.vmi("padded").using("mine").with(domain(json!({"devices": {"gpus": entries}})));
    if let Ok(reply) = t.client.dry_run(&padded).await {
        let entries = reply.object.items("/spec/domain/devices/gpus");
        ensure!(entries.len() == 1, "a claim of one unit gave {entries:?}");
    }
    Ok(())
}

async fn by_claims(t: &World) -> Result<()> {
    let booked = json!({"status": {"phase": "Bound", "nodeName": t.name("n1"), "heldCount": 1}});
    t.create(t.claim("forged", 1).with(booked.clone())).await?;
    t.claim_waits("forged", "Capacity", &[]).await?;
    t.patch_refused(&t.key(CLAIM, "forged"), "/status", booked, &["forbidden"]).await?;
    let marked = t.claim("marked", 1).labelled(json!({"gpu.cozystack.io/template-claim": ""}));
    t.refused(marked, &["template-claim"]).await?;

    t.patch(&t.key(CLAIM, "mine"), json!({"spec": {"count": 3}})).await?;
    let vmi = t.admitted(t.vmi("grown").using("mine"), &[]).await?;
    let entries = vmi.items("/spec/domain/devices/gpus");
    ensure!(entries.len() == 1, "a raised count gave {entries:?}");
    t.patch(&t.key(CLAIM, "mine"), json!({"spec": {"count": 1}})).await?;

    t.refused(t.class("own"), &["forbidden"]).await?;
    let moved = json!({"spec": {"nodeSelector": null}});
    t.patch_refused(&t.key(CLASS, "gpu"), "", moved, &["forbidden"]).await?;
    let cordon = json!({"spec": {"unschedulable": true}});
    t.patch_refused(&t.key(NODE, "n1"), "", cordon, &["forbidden"]).await.map(drop)
}

/// No scheduler takes this pod, so the tenant can bind it where it likes. Kubelet then holds it to its pin.
async fn by_binding(t: &World) -> Result<()> {
    let pod = t.pod("stray").using("mine").spec(json!({"schedulerName": "mine"}));
    let key = &t.create(pod).await?.key(POD);
    t.until(key, "ungated", |pod| !is_gated(pod)).await?;
    t.patch_refused(key, "", json!({"spec": {"affinity": null}}), &["Forbidden"]).await?;
    bind(t, "stray", &t.name("n1")).await?;
    t.until(key, "rejected by kubelet", |pod| pod.at("/status/reason") == "NodeAffinity").await?;
    t.claim_is("mine", "Bound", "n2").await.map(drop)
}

async fn bind(t: &World, pod: &str, node: &str) -> Answer<()> {
    let binding = json!({"metadata": {"name": pod}, "target": {"name": node}});
    t.client.post(&format!("{}/binding", t.key(POD, pod).path()), &binding).await.map(drop)
}

/// A pod that passed for a running VM's would be covered by that VM's claim.
async fn by_forged_launchers(t: &World) -> Result<()> {
    t.create(t.vm("honest").using("mine")).await?;
    let vmi = t.vm_runs("honest", "n2").await?;
    let owned = json!({"metadata": {"ownerReferences": [controlled_by(&vmi)]}});
    let labels = json!({"kubevirt.io": "virt-launcher", "kubevirt.io/created-by": vmi.uid()});
    t.refused(t.raw_pod("forged", 1).with(owned.clone()), &["KubeVirt"]).await?;
    t.refused(t.raw_pod("forged", 1).using("mine").labelled(labels), &["KubeVirt"]).await?;
    t.patch_refused(&t.key(POD, "raw"), "", owned, &["ownerReference"]).await?;

    let launcher = t.pod_runs("honest", "n2").await?.key(POD);
    let disowned = json!({"metadata": {"ownerReferences": null}});
    t.patch_refused(&launcher, "", disowned, &["ownerReference"]).await.map(drop)
}
