//! Claim sets in the plugin's commands.

use anyhow::Result;
use serde_json::json;

use super::admin::QUIET;
use super::machines::remove_all;
use super::shell::Shell;
use crate::harness::{Build, Scenario, World};
use crate::kinds::{NODE, STATEFUL_SET};
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(plugin_orders_explains_resizes_and_ejects_claim_sets).on(&QUIET).alone()]
}

async fn plugin_orders_explains_resizes_and_ejects_claim_sets(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 2)]).await?;
    let admin = Shell::admin(w)?;
    let sh = admin.tenant(w).await?;
    let order = "kubectl gpu claim serve --class @-gpu --replicas 1 --booking each --spread-topology-key kubernetes.io/hostname";
    sh.run(&format!("{order} --dry-run"), 0, &["kind: GPUClaimSet", "booking: Each"]).await?;
    // One at a time, so that each member's node is known.
    sh.run(&format!("{order} --wait"), 0, &["holds 1 member"]).await?;
    sh.run("kubectl gpu resize serve --replicas 2 --wait", 0, &["holds 2 members"]).await?;
    w.create(w.vm("desk").using("serve-0")).await?;
    w.vm_runs("desk", "n1").await?;
    w.create(w.workload(STATEFUL_SET, "api", 1, w.pod("").on_set("serve"))).await?;
    w.set_has("serve", 2, 2).await?;

    sh.run("kubectl gpu claim train --class @-gpu --replicas 2 --count 2", 0, &["created"]).await?;
    w.set_waits("train", "Capacity", &[]).await?;
    w.until(&w.key(crate::kinds::CLASS, "gpu"), "with a queue", |it| {
        it["status"]["queue"]["length"] == 2
    })
    .await?;
    sh.shows(
        "kubectl gpu list",
        0,
        &["train @-gpu 2x2 0/2 0 Capacity", "train-1 @-gpu 2 Pending - - - Capacity"],
    )
    .await?;
    sh.shows("kubectl gpu queue @-gpu", 0, &["1-2 of 2 @/set/train 2x2"]).await?;
    sh.shows(
        "kubectl gpu why train",
        0,
        &["holds 0 of 2 members", "room for 2 members", "@-gpu 4 0 2"],
    )
    .await?;
    sh.run("kubectl gpu why set/serve", 0, &["holds 2 of 2", "In use: 2"]).await?;
    admin.shows("kubectl gpu top @-gpu", 0, &["@/train 2x2 0/2"]).await?;
    admin
        .awaits("kubectl gpu drain-check @-n2", 0, &["serve-1 serve @-gpu 1 in use moves to @-n1"])
        .await?;
    admin.awaits("kubectl gpu doctor | cat; true", 0, &["before a rollback", "@/serve"]).await?;

    sh.run("kubectl gpu resize train-0 --count 1", 1, &["Name set/train instead"]).await?;
    sh.run("kubectl gpu release serve-1", 1, &["resize set/serve"]).await?;
    sh.awaits("kubectl gpu resize train --count 1 --wait", 0, &["each with 1 of"]).await?;
    sh.run("kubectl gpu resize set/train --replicas 1 --wait", 0, &["from 2 to 1"]).await?;
    sh.run("kubectl gpu extend set/train --until 2040-01-31T18:00:00Z", 0, &["expires at"]).await?;
    sh.run("kubectl gpu list --sets -o json | grep -c '\"kind\": \"GPUClaimSet\",$'", 0, &["2"])
        .await?;

    w.create(w.pool(0, w.vm("class").on_set("train"))).await?;
    w.create(w.pool(0, w.vm("numbered").using("serve-{index}"))).await?;
    let eject =
        "kubectl gpu eject --dry-run 2>&1 | grep -E 'pool (class|numbered) -n|StatefulSet @'";
    admin
        .run(eject, 0, &["gpu.cozystack.io/claim-set\":null", "pool numbered", "StatefulSet @/api"])
        .await?;

    sh.run("echo n | kubectl gpu release serve", 1, &["in use by vm/desk, pod/api-0"]).await?;
    sh.run("kubectl gpu release serve set/train --yes", 0, &["gpuclaimset/train released"]).await?;
    w.patch(&w.key(STATEFUL_SET, "api"), json!({"spec": {"replicas": 0}})).await?;
    w.delete(&w.key(STATEFUL_SET, "api")).await?;
    w.delete(&w.key(NODE, "n2")).await?;
    remove_all(w).await?;
    sh.matches("claim-sets")
}
