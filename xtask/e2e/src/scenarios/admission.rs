//! What the webhook refuses and warns of, as it reaches a user through the API server and the chart's hooks.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, STRICT, Scenario, World, mentions, template};
use crate::kinds::{CLAIM, CLASS, KUBEVIRT, POD, VM, VMI};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(orders_are_refused_or_warned_of),
        scenario!(a_vm_is_told_all_its_faults_at_once),
        scenario!(kubevirts_table_of_devices_is_honoured).alone(),
        scenario!(under_deny_a_launcher_is_refused_until_its_claims_are_ready).on(&STRICT),
    ]
}

async fn orders_are_refused_or_warned_of(w: &World) -> Result<()> {
    w.create(w.class("gpu").spec(json!({"maxCount": 4}))).await?;
    w.add_node(w.node("n1", 2)).await?;
    w.free(2).await?;
    w.admitted(w.claim("a", 2), &[]).await?;
    w.admitted(w.claim("a", 3), &[&w.name("gpu")]).await?;
    w.refused(w.claim("a", 5), &["maxCount", "at most 4"]).await?;
    w.refused(w.claim("a", 0), &["spec.count"]).await?;

    let held = w.hold("a", 1, "n1").await?.key(CLAIM);
    w.patch_refused(&held, "", json!({"spec": {"count": 5}}), &["maxCount"]).await?;
    w.patch_refused(&held, "", json!({"spec": {"className": "other"}}), &["className"]).await?;

    let early = w.claim("early", 1).spec(json!({"className": w.name("gpu2")}));
    w.admitted(early.clone(), &[&w.name("gpu2")]).await?;
    w.create(early).await?;
    w.claim_waits("early", "ClassNotFound", &[&w.name("gpu2")]).await.map(drop)
}

async fn a_vm_is_told_all_its_faults_at_once(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.hold("a", 1, "n1").await?;
    w.refused(w.vmi("vm").using(r#"[{"claim": "a"}] x"#), &["gpu.cozystack.io/claims"]).await?;
    w.refused(w.vmi("vm").using(&w.templates(&[i32::MAX as u32])), &["1024"]).await?;
    // A lack of capacity is no fault.
    let waits = w.admitted(w.vmi("vm").using(&w.templates(&[8])), &[]).await?;
    ensure!(waits.items("/spec/domain/devices/gpus").len() == 8, "it was admitted as {waits}");
    let misplaced = w.vm("vm").annotated(json!({"gpu.cozystack.io/claims": "a"}));
    w.admitted(misplaced, &["template"]).await?;

    let set = json!([{"claim": "absent"}, template("unheard-of", 1)]).to_string();
    w.create(w.vm("vm").using(&set).asking(&w.resource(), 1)).await?;
    let told = |vm: &Value| {
        mentions(vm.condition("Failure").text("/message"), &["absent", "unheard-of", "gpus"])
    };
    w.until(&w.key(VM, "vm"), "told of all three faults", told).await.map(drop)
}

async fn kubevirts_table_of_devices_is_honoured(w: &World) -> Result<()> {
    let permit = async |table: Value| {
        let patch = json!({"spec": {"configuration": {"permittedHostDevices": table}}});
        w.patch(&KUBEVIRT.key("kubevirt", "kubevirt"), patch).await
    };
    let (class, vmi) = (&w.key(CLASS, "gpu"), w.vmi("vm").using(&w.templates(&[1])));
    w.offer(&[("n1", 1)]).await?;
    let outcome = async {
        permit(json!({})).await?;
        w.refused(vmi.clone(), &["permittedHostDevices", &w.resource()]).await?;
        w.condition_is(class, "ResourceNameNotPermitted", true).await?;
        let card = json!({"pciVendorSelector": "10DE:26B9", "resourceName": w.resource()});
        permit(json!({"pciHostDevices": [card]})).await?;
        w.admitted(vmi, &[]).await?;
        w.until(class, "permitted", |class| !class.is("ResourceNameNotPermitted")).await.map(drop)
    }
    .await;
    permit(Value::Null).await?;
    outcome
}

async fn under_deny_a_launcher_is_refused_until_its_claims_are_ready(w: &World) -> Result<()> {
    w.offer(&[("n1", 0)]).await?;
    w.create(w.claim("late", 1)).await?;
    w.claim_waits("late", "Capacity", &[]).await?;
    w.create(w.vm("owner").using("late")).await?;
    let told =
        |vmi: &Value| mentions(vmi.condition("Synchronized").text("/message"), &["owner", "late"]);
    w.until(&w.key(VMI, "owner"), "refused a pod", told).await?;
    ensure!(w.list(POD).await?.is_empty(), "a launcher was let in");

    w.set_allocatable("n1", 1).await?;
    w.vm_runs("owner", "n1").await?;
    let pods = w.pod_versions().await?;
    let pinned = pods.iter().all(|pod| pod.annotation("gpu.cozystack.io/node").is_some());
    ensure!(pinned, "the launcher was not pinned from the start");
    Ok(())
}
