//! DRA in the plugin's commands.

use anyhow::{Result, ensure};
use serde_json::json;

use super::shell::Shell;
use crate::harness::{Build, Scenario, Setup, World};
use crate::kinds::{CLAIM, CLASS, DEVICE_CLASS, POD, RESOURCE_CLAIM};
use crate::object::Object;
use crate::scenario;

/// Its one scenario ends by taking gpuclaim away. The gates let a DeviceClass have a resource name.
const EJECTED: Setup = Setup { name: "dra-plugin", values: &[], kubevirt: true, dra: "alpha" };

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(plugin_discovers_explains_and_ejects_dra_devices).on(&EJECTED).alone()]
}

async fn plugin_discovers_explains_and_ejects_dra_devices(w: &World) -> Result<()> {
    w.create(w.device_class("gpu")).await?;
    w.add_node(w.dra_node("n1", Some("4"))).await?;
    let admin = Shell::admin(w)?;
    let sh = admin.tenant(w).await?;
    admin.shows("kubectl gpu discover", 0, &["DRA: gpu.nvidia.com 4"]).await?;
    admin.run("kubectl gpu discover -o yaml", 0, &["deviceClassName: @-gpu", "type: gpu"]).await?;
    admin
        .run("kubectl gpu discover -o yaml | kubectl create --dry-run=server -f -", 0, &["created"])
        .await?;
    w.create(w.dra_class("gpu")).await?;
    w.start_rival("rival", 1).await?;
    w.free(3).await?;
    sh.run("kubectl gpu claim idle --class @-gpu --wait", 0, &["@-n1"]).await?;
    sh.run("kubectl gpu claim used --class @-gpu --count 2 --wait", 0, &["@-n1"]).await?;
    w.create(w.pod("work").using("used")).await?;
    w.pod_runs("work", "n1").await?;
    w.create(w.claim("more", 1)).await?;
    w.claim_waits("more", "Capacity", &[]).await?;
    admin.shows("kubectl gpu why more", 0, &["Capacity"]).await?;
    sh.shows("kubectl gpu why idle", 0, &["gpu-1"]).await?;
    admin.shows("kubectl gpu top", 0, &["3 in use, 1 idle, 0 free"]).await?;

    w.create(w.class("plugin")).await?;
    w.patch(&w.key(DEVICE_CLASS, "gpu"), json!({"spec": {"extendedResourceName": w.resource()}}))
        .await?;
    admin
        .awaits("kubectl gpu doctor | cat; true", 0, &["DeviceClass @-gpu", "nvidia.com/@"])
        .await?;
    w.delete(&w.key(CLASS, "plugin")).await?;
    w.delete(&w.key(CLAIM, "more")).await?;

    w.local()?.stop("controller").await?;
    admin
        .run(
            "kubectl gpu eject --yes",
            0,
            &["delete ResourceClaim @/gpuclaim-idle", "leave ResourceClaim @/gpuclaim-used"],
        )
        .await?;
    ensure!(w.devices_given("work", "n1").await? == "gpu-2 gpu-3", "the pod has lost its devices");
    w.delete(&w.key(POD, "work")).await?;
    w.until(&w.key(RESOURCE_CLAIM, "gpuclaim-used"), "free", |it| {
        it.at("/status/allocation").is_null()
    })
    .await?;
    sh.matches("dra")
}
