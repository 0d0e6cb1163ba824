//! Claim sets under Deployments, Jobs and pools.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, HOSTNAME, PINNED, STRICT, Scenario, World};
use crate::kinds::{CLAIM, CLAIM_SET, DEPLOYMENT, JOB, POD};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_deployment_rolls_over_twice_on_its_set_and_loses_no_gpu),
        scenario!(a_deployment_rolls_over_on_its_set_without_our_scheduler).on(&PINNED),
        scenario!(the_default_strategy_needs_a_spare_member_or_a_free_unit).local(),
        scenario!(a_member_whose_node_dies_is_replaced_within_its_rack),
        scenario!(a_set_is_scaled_and_shown_by_kubectl).local(),
        scenario!(members_and_annotations_of_a_set_cannot_be_tampered_with),
        scenario!(wrong_claim_sets_are_refused_in_words),
        scenario!(the_index_names_a_member_in_an_indexed_job_and_a_pool),
        scenario!(a_vm_on_a_set_is_pinned_under_deny).on(&STRICT),
    ]
}

/// Three replicas on a set of three.
async fn serve(w: &World, strategy: Value) -> Result<()> {
    w.create(w.claim_set("s", 3, 1)).await?;
    let deployment = w.workload(DEPLOYMENT, "server", 3, w.pod("").on_set("s"));
    w.create(deployment.spec(json!({"strategy": strategy}))).await?;
    w.rolled_out("server").await?;
    w.set_has("s", 3, 3).await.map(drop)
}

async fn add_waiting_rival(w: &World) -> Result<World> {
    let other = w.within(&w.name("other"), json!({})).await?;
    other.create(other.raw_pod("rival", 1)).await?;
    other.pod_waits("rival", "Capacity", &[]).await?;
    Ok(other)
}

async fn a_deployment_rolls_over_twice_on_its_set_and_loses_no_gpu(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 1)]).await?;
    serve(w, json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}})).await?;
    let other = add_waiting_rival(w).await?;
    for version in ["2", "3"] {
        w.begin_rollout("server", version).await?;
        w.rolled_out("server").await?;
    }
    w.set_has("s", 3, 3).await?;
    for member in ["s-0", "s-1", "s-2"] {
        let mut versions = w
            .versions(&w.key(CLAIM, member))
            .await?
            .into_iter()
            .skip_while(|it| it.node().is_empty());
        ensure!(versions.all(|it| it.at("/status/heldCount") == 1), "{member} gave up its unit");
    }
    other.never_scheduled("rival").await
}

async fn a_deployment_rolls_over_on_its_set_without_our_scheduler(w: &World) -> Result<()> {
    a_deployment_rolls_over_twice_on_its_set_and_loses_no_gpu(w).await
}

async fn the_default_strategy_needs_a_spare_member_or_a_free_unit(w: &World) -> Result<()> {
    let (local, set) = (w.local()?, w.key(CLAIM_SET, "s"));
    w.offer(&[("n1", 3)]).await?;
    serve(w, json!({})).await?;
    w.begin_rollout("server", "2").await?;
    w.eventually("advice from `why`", async || {
        let why = local
            .kubectl(&["gpu", "why", "deploy/server", "-n", &w.namespace, "-o", "json"])
            .await?;
        ensure!(why.contains("maxSurge: 0") && why.contains("one member more"), "it says {why}");
        Ok(())
    })
    .await?;

    // A free unit. The last member to come free takes over the first new pod where that runs.
    w.add_node(w.node("n2", 1)).await?;
    w.rolled_out("server").await?;
    w.set_has("s", 3, 3).await?;
    w.free(1).await?;
    ensure!(
        w.homes().await? == ["n1", "n1", "n2"].map(|it| w.name(it)),
        "the members are on {:?}",
        w.homes().await?
    );

    // A spare member, on a full cluster.
    w.patch(&set, json!({"spec": {"replicas": 4}})).await?;
    w.set_has("s", 4, 3).await?;
    let other = add_waiting_rival(w).await?;
    for version in ["3", "4"] {
        w.begin_rollout("server", version).await?;
        w.rolled_out("server").await?;
    }
    w.set_has("s", 4, 3).await?;
    other.never_scheduled("rival").await
}

async fn a_member_whose_node_dies_is_replaced_within_its_rack(w: &World) -> Result<()> {
    let racked = |name, rack: &str| w.node(name, 8).labelled(json!({"example.com/rack": rack}));
    w.offer(&[]).await?;
    for node in [racked("a1", "a"), racked("a2", "a"), racked("b1", "b")] {
        w.add_node(node).await?;
    }
    w.free(24).await?;
    w.create(w.claim_set("s", 2, 8).spec(json!({"sameTopologyKey": "example.com/rack"}))).await?;
    w.create(w.workload(DEPLOYMENT, "worker", 2, w.pod("").on_set("s"))).await?;
    let doomed = w.pod_runs("worker", "a1").await?;
    w.pod_runs("worker", "a2").await?;

    w.set_ready("a1", false).await?;
    w.claim_is("s-0", "Lost", "a1").await?;
    w.add_node(racked("a3", "a")).await?;
    w.set_cordoned("b1", true).await?;
    w.delete(&doomed.key(POD)).await?;
    w.pod_runs("worker", "a3").await?;
    w.claim_is("s-0", "Attached", "a3").await?;

    // An idle member waits for its rack, though another has room.
    w.set_cordoned("b1", false).await?;
    w.patch(&w.key(DEPLOYMENT, "worker"), json!({"spec": {"replicas": 0}})).await?;
    w.set_has("s", 2, 0).await?;
    w.set_ready("a2", false).await?;
    w.set_waits("s", "Capacity", &["s-1", "example.com/rack=a"]).await?;
    w.add_node(racked("a4", "a")).await?;
    w.claim_is("s-1", "Bound", "a4").await?;
    for member in ["s-0", "s-1"] {
        w.never(&w.key(CLAIM, member), "in the other rack", |it| it.node() == w.name("b1")).await?;
    }
    Ok(())
}

async fn a_set_is_scaled_and_shown_by_kubectl(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 2)]).await?;
    w.user_with("edit").await?;
    let (local, tenant) = (w.local()?, format!("--as={}-edit", w.namespace));
    let kubectl = async |line: &str| {
        let args: Vec<_> = line.split(' ').chain(["-n", &w.namespace, &tenant]).collect();
        local.kubectl(&args).await
    };
    w.create(w.claim_set("s", 1, 1).spec(json!({"spreadTopologyKey": HOSTNAME}))).await?;
    w.eventually("the tenant's rights", async || kubectl("scale gpuclaimset s --replicas=2").await)
        .await?;
    kubectl("wait gpuclaimset/s --for=condition=Ready --timeout=60s").await?;
    ensure!(w.homes().await? == ["n1", "n2"].map(|it| w.name(it)), "the members are not spread");
    w.create(w.pod("p").using("s-1")).await?;

    kubectl("scale gpuclaimset s --replicas=5").await?;
    w.set_waits("s", "Capacity", &["could never hold more than 4"]).await?;
    w.set_has("s", 2, 1).await?;
    let table = kubectl("get gpuclaimsets").await?.split_whitespace().collect::<Vec<_>>().join(" ");
    let expected = format!(
        "NAME CLASS COUNT REPLICAS HELD IN-USE REASON AGE s {} 1 5 2 1 Capacity",
        w.name("gpu")
    );
    ensure!(table.starts_with(&expected), "kubectl prints {table}");
    let refusal = kubectl("scale gpuclaimset s --replicas=1025").await;
    ensure!(
        refusal.is_err_and(|it| it.to_string().contains("1024")),
        "1025 replicas were not refused"
    );

    kubectl("scale gpuclaimset s --replicas=0").await?;
    w.free(3).await?;
    w.claim_is("s-1", "Attached", "n2").await?;
    w.delete(&w.key(POD, "p")).await?;
    w.gone(&w.key(CLAIM, "s-1")).await
}

async fn members_and_annotations_of_a_set_cannot_be_tampered_with(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    let tenant = w.user_with("admin").await?;
    w.create(w.claim_set("s", 1, 1)).await?;
    let pod = w.create(w.pod("p").on_set("s")).await?.key(POD);
    let member = w.claim_is("s-0", "Attached", "n1").await?;
    let key = member.key(CLAIM);
    let label = |name: &str| json!({}).labelled(json!({format!("gpu.cozystack.io/{name}"): "x"}));
    let annotation =
        |name: &str| json!({}).annotated(json!({format!("gpu.cozystack.io/{name}"): "2"}));

    tenant.patch_refused(&key, "", json!({"spec": {"count": 2}}), &["spec.template"]).await?;
    for patch in [label("gang"), label("claim-set"), json!({"metadata": {"ownerReferences": null}})]
    {
        tenant.patch_refused(&key, "", patch, &["makes a claim a member"]).await?;
    }
    let owners = json!({"metadata": {"ownerReferences": member.at("/metadata/ownerReferences")}});
    tenant.refused(w.claim("forged", 1).with(owners), &["makes a claim a member"]).await?;
    tenant.refused(w.claim_set("t", 1, 1).with(label("gang")), &["gang-size"]).await?;
    tenant
        .patch_refused(
            &w.key(CLAIM_SET, "s"),
            "/status",
            json!({"status": {"held": 9}}),
            &["forbidden"],
        )
        .await?;
    for name in ["claim-set", "gang-size"] {
        tenant
            .patch_refused(&pod, "", annotation(name), &[name, "cannot be added, changed"])
            .await?;
    }

    // A member in use outlives its set until its pod has stopped.
    tenant.delete(&w.key(CLAIM_SET, "s")).await?;
    w.until(&key, "being deleted", Object::is_deleting).await?;
    w.pod_runs("p", "n1").await?;
    w.delete(&pod).await?;
    w.free(2).await
}

async fn wrong_claim_sets_are_refused_in_words(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    let set = |spec: Value| w.claim_set("s", 2, 1).spec(spec);
    for (object, words) in [
        (set(json!({"replicas": 1025})), "1024"),
        (set(json!({"booking": "all"})), "AllOrNothing"),
        (set(json!({"sameTopologyKey": "rack=a"})), "topology.kubernetes.io/zone"),
        (set(json!({"sameTopologyKey": "rack", "spreadTopologyKey": "rack"})), "finer label"),
        (set(json!({"template": {"releaseAfterIdle": "1w"}})), "7d"),
        (w.claim_set(&"s".repeat(64), 1, 1), "63 characters"),
        (w.pod("p").on_set("missing"), "no GPUClaimSet missing"),
    ] {
        w.refused(object, &[words]).await?;
    }
    w.admitted(w.claim_set("s", 3, 1), &["could never hold more than 2"]).await?;
    let misplaced = json!({"gpu.cozystack.io/claim-set": "s"});
    w.admitted(
        w.workload(DEPLOYMENT, "d", 1, w.pod("")).annotated(misplaced),
        &["claim-set has no effect"],
    )
    .await?;
    w.admitted(w.pod("p").annotated(json!({"gpu.cozystack.io/claimset": "s"})), &["does not know"])
        .await?;

    let key = w.create(set(json!({}))).await?.key(CLAIM_SET);
    w.patch_refused(
        &key,
        "",
        json!({"spec": {"template": {"className": "other"}}}),
        &["cannot be changed"],
    )
    .await?;
    w.patch_refused(&key, "", json!({"spec": {"sameTopologyKey": "rack"}}), &["cannot be added"])
        .await
        .map(drop)
}

async fn the_index_names_a_member_in_an_indexed_job_and_a_pool(w: &World) -> Result<()> {
    w.offer(&[("n1", 4)]).await?;
    w.create(w.claim_set("job", 2, 1)).await?;
    w.create(w.claim_set("desk", 2, 1)).await?;
    w.free(0).await?;
    let job = w.workload(JOB, "shards", 2, w.pod("").using("job-{index}"));
    w.create(job.spec(json!({"completionMode": "Indexed", "completions": 2}))).await?;
    w.create(w.pool(2, w.vm("class").using("desk-{index}"))).await?;
    for index in 0..2 {
        w.vm_runs(&format!("class-{index}"), "n1").await?;
        let desk = w.claim_is(&format!("desk-{index}"), "Attached", "n1").await?;
        let shard = w.claim_is(&format!("job-{index}"), "Attached", "n1").await?;
        let (vmi, pod) =
            (desk.text("/status/attachedTo/vmi"), shard.text("/status/attachedTo/pod"));
        ensure!(
            vmi == format!("class-{index}") && pod.starts_with(&format!("shards-{index}-")),
            "{vmi} and {pod} have index {index}"
        );
    }
    Ok(())
}

async fn a_vm_on_a_set_is_pinned_under_deny(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.create(w.claim_set("s", 1, 2)).await?;
    w.create(w.vm("desk").on_set("s")).await?;
    let launcher = w.pod_runs("desk", "n1").await?;
    ensure!(launcher.text("/spec/schedulerName") == "default-scheduler", "the launcher was routed");
    w.claim_is("s-0", "Attached", "n1").await.map(drop)
}
