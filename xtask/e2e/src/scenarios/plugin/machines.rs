//! The commands that must know KubeVirt's ways: pools, instancetypes, evictions and stale errors.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::admin::QUIET;
use super::shell::Shell;
use crate::harness::{Build, Scenario, World, is_of};
use crate::kinds::{CLAIM, CLASS, CLUSTER_INSTANCETYPE, INSTANCETYPE, NODE, POD, POOL, VM, VMI};
use crate::object::{Object, blank};
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(plugin_shows_no_stale_refusal).on(&QUIET).alone(),
        scenario!(plugin_foresees_a_drain_that_hangs).on(&QUIET).alone(),
        scenario!(plugin_ejects_pools_and_instancetypes).on(&QUIET).alone(),
    ]
}

/// For the scenarios that share the cluster, whose commands would report these.
pub async fn remove_all(w: &World) -> Result<()> {
    for kind in [POOL, VM, VMI, POD, CLAIM, INSTANCETYPE] {
        for object in w.list(kind).await? {
            w.delete(&object.key(kind)).await?;
        }
        let is_empty = async || {
            ensure!(w.list(kind).await?.is_empty(), "some are left");
            Ok(())
        };
        w.eventually(&format!("no {}", kind.name), is_empty).await?;
    }
    w.delete(&w.key(NODE, "n1")).await?;
    w.delete(&w.key(CLASS, "gpu")).await?;
    w.gone(&w.key(CLASS, "gpu")).await
}

async fn plugin_shows_no_stale_refusal(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("b", 1, "n1").await?;
    w.create(w.vm("trainer").using("a, b")).await?;
    let vm = &w.key(VM, "trainer");
    w.condition_is(vm, "Failure", true).await?;
    w.create(w.pod("notebook").using("b")).await?;
    let notebook = w.pod_runs("notebook", "n1").await?;
    w.hold("a", 1, "n1").await?;
    let admin = Shell::admin(w)?;
    // The first asks the webhook, and the second may not.
    let users = [admin.tenant(w).await?, admin.reader(w).await?];
    for sh in &users {
        sh.shows("kubectl gpu why vm/trainer", 0, &["GPUClaim b is in use by"]).await?;
    }

    // With no controller, nothing wakes the VM.
    w.local()?.stop("controller").await?;
    w.exhaust_retries(vm).await?;
    w.complete(&notebook).await?;
    for sh in &users {
        sh.shows("kubectl gpu why vm/trainer", 0, &["KubeVirt is about to try again"]).await?;
    }
    let stored = w.get(vm).await?.condition("Failure").clone();
    ensure!(stored.text("/message").contains("no GPUClaim a"), "KubeVirt has stored {stored}");
    w.local()?.start("controller").await?;
    remove_all(w).await?;
    admin.matches("stale")
}

async fn plugin_foresees_a_drain_that_hangs(w: &World) -> Result<()> {
    let configuration = w.vgpu_migration().with(json!({"evictionStrategy": "LiveMigrate"}));
    let sh = Shell::admin(w)?;
    let drain = async {
        w.offer(&[("n1", 7)]).await?;
        let (one, two) = (w.templates(&[1]), w.templates(&[2]));
        let strategy = |name: &str| json!({"spec": {"evictionStrategy": name}});
        // With two vGPUs a VM cannot migrate.
        w.create(w.vm("fixed").using(&two).running(strategy("LiveMigrate"))).await?;
        w.create(w.vmi("by-default").using(&two)).await?;
        w.create(w.vm("stoppable").using(&two).running(strategy("None"))).await?;
        w.create(w.vm("mobile").using(&one)).await?;
        for vm in ["fixed", "by-default", "stoppable", "mobile"] {
            w.vm_runs(vm, "n1").await?;
        }
        let words = [
            "hang until vm/fixed",
            "hang until vm/by-default",
            "vm/mobile in @ migrates",
            "2 VMs would block",
        ];
        sh.shows("kubectl gpu drain-check @-n1", 1, &words).await?;
        let (_, printed) = sh.execute("kubectl gpu drain-check @-n1 -o json 2>/dev/null").await?;
        let report: Value = serde_json::from_str(&printed)?;
        let sizes =
            ["/running", "/claims", "/blocking", "/migrating"].map(|it| report.items(it).len());
        ensure!(sizes == [4, 4, 2, 1], "the report is {report}");

        w.stop_vm("mobile").await?;
        w.eviction_refused("fixed", "n1").await?;
        w.stop_vm("fixed").await?;
        w.delete(&w.key(VMI, "by-default")).await?;
        w.gone(&w.key(VMI, "by-default")).await?;
        sh.awaits("kubectl gpu drain-check @-n1", 0, &["vm/stoppable"]).await?;
        let drain = "kubectl drain @-n1 --delete-emptydir-data --timeout=100s";
        sh.awaits(drain, 0, &["drained"]).await.map(drop)
    };
    w.with_kubevirt_configured(configuration, drain).await?;
    remove_all(w).await?;
    sh.matches("drain")
}

async fn plugin_ejects_pools_and_instancetypes(w: &World) -> Result<()> {
    w.offer(&[("n1", 8)]).await?;
    let annotated = json!({"annotations": {"gpu.cozystack.io/claims": w.templates(&[1])}});
    let own = w.create(w.instancetype("own").spec(annotated)).await?;
    let shared = blank(&w.key(CLUSTER_INSTANCETYPE, "shared")).spec(own["spec"].clone());
    let shared = w.create(shared).await?;
    let pools = [
        w.create(w.pool(1, w.vm("desk").using(&w.templates(&[1])))).await?,
        w.create(w.pool(1, w.vm_of("typed", &shared))).await?,
    ];
    w.create(w.vm_of("single", &own)).await?;
    for vm in ["desk-0", "typed-0", "single"] {
        w.vm_runs(vm, "n1").await?;
    }
    // The VM's copy still has the annotation.
    w.patch(&own.key(INSTANCETYPE), json!({"spec": {"annotations": null}})).await?;

    let sh = Shell::admin(w)?;
    let hooks = "mutatingwebhookconfigurations,validatingwebhookconfigurations cozystack-gpu";
    sh.awaits(&format!("kubectl get {hooks} -o json > $KUBECONFIG.hooks"), 0, &[]).await?;
    w.local()?.stop("controller").await?;
    w.local()?.stop("webhook").await?;
    // An earlier scenario may have left a VM of its own.
    let script = "kubectl gpu eject --dry-run 2>/dev/null | grep @";
    sh.run(script, 0, &["virtualmachinepool desk", "VirtualMachineClusterInstancetype @-shared"])
        .await?;
    sh.awaits("kubectl gpu eject --yes 2>/dev/null | sh -e", 0, &["typed patched"]).await?;
    sh.run(script, 0, &["Remove"]).await?;

    for pool in &pools {
        w.patch(&pool.key(POOL), json!({"spec": {"replicas": 2}})).await?;
    }
    w.delete(&w.key(VMI, "single")).await?;
    for vm in ["desk-0", "desk-1", "typed-0", "typed-1", "single"] {
        let has_gpu = |pod: &Value| {
            is_of(pod, vm)
                && pod.phase() == "Running"
                && pod.annotation("gpu.cozystack.io/node").is_none()
                && pod.at("/spec/containers/0/resources/limits")[w.resource()] == "1"
        };
        w.until_any(POD, &format!("of {vm} running with a GPU, unaided"), has_gpu).await?;
    }
    w.delete(&shared.key(CLUSTER_INSTANCETYPE)).await?;
    remove_all(w).await?;
    // The harness starts the services again, and the webhook is not ready without its configurations.
    sh.awaits("kubectl create -f $KUBECONFIG.hooks", 0, &[]).await?;
    sh.matches("eject-pools")
}
