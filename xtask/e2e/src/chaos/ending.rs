//! After the storm: the cluster must come to rest, and then be emptied without a remainder.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use http::Method;
use serde_json::Value;

use super::checker::{self, State};
use super::rig::Rig;
use super::site;
use crate::client::JSON;
use crate::kinds::{BUDGET, CLAIM, CLASS, Kind, NODE, POD, VM, VMI, WORKLOAD};
use crate::object::Object;

pub async fn calm(rig: &Rig) -> Result<()> {
    rig.until("the nodes to be mended", async || Ok(site::mend_nodes(&rig.admin).await?)).await?;
    let state = at_rest(rig).await?;
    let gated = state.pods.values().filter(|pod| pod.is_gated).count();
    let running = state.pods.values().filter(|pod| pod.phase == "Running").count();
    println!("at rest: {running} pods run, and {gated} cannot and say why");
    Ok(())
}

pub async fn empty(rig: &Rig) -> Result<()> {
    for kind in [VM, POD] {
        delete_all(rig, kind).await?;
    }
    none_left(rig, &[VM, VMI, POD]).await?;
    // With no pod left, this finds every template claim, attachment and finalizer.
    at_rest(rig).await?;
    delete_all(rig, CLAIM).await?;
    none_left(rig, &[CLAIM, WORKLOAD]).await?;
    delete_all(rig, CLASS).await?;
    none_left(rig, &[CLASS]).await
}

/// For the report of a failure.
pub async fn objects(rig: &Rig) -> Value {
    let mut objects = Vec::new();
    for kind in [NODE, CLASS, BUDGET, CLAIM, VM, VMI, POD, WORKLOAD] {
        objects.extend(rig.admin.list(kind, "").await.unwrap_or_default());
    }
    objects.into()
}

async fn at_rest(rig: &Rig) -> Result<State> {
    rig.until("the cluster to come to rest", async || {
        restart_oversized_vms(rig).await?;
        let state = State::read(&rig.admin.list(CLAIM, "").await?, &rig.admin.list(POD, "").await?);
        let faults = checker::unsettled(&site::site(), &state);
        ensure!(faults.is_empty(), "\n  {}", faults.join("\n  "));

        let records = rig.admin.list(WORKLOAD, "").await?;
        let billed: BTreeSet<_> =
            records.iter().map(|record| record.controller().text("/uid")).collect();
        let held = state
            .claims
            .iter()
            .filter(|(_, claim)| claim.is_held())
            .map(|(uid, _)| uid.as_str())
            .collect();
        let wrong: Vec<_> = billed.symmetric_difference(&held).collect();
        ensure!(
            wrong.is_empty(),
            "these claims are held without a usage record, or billed and not held: {wrong:?}"
        );
        Ok(state)
    })
    .await
}

/// A VM whose claim was made smaller just as it started is told to start again, and a tenant would.
async fn restart_oversized_vms(rig: &Rig) -> Result<()> {
    for vmi in rig.admin.list(VMI, "").await? {
        if vmi.condition("Synchronized").text("/message").contains("Ask for no more than that") {
            rig.admin.delete(&vmi.key(VMI)).await?;
        }
    }
    Ok(())
}

async fn delete_all(rig: &Rig, kind: Kind) -> Result<()> {
    let namespaces: &[_] = if kind.namespaced { &site::NAMESPACES } else { &[""] };
    for namespace in namespaces {
        rig.admin.call(Method::DELETE, &kind.path(namespace), JSON, &Value::Null).await?;
    }
    Ok(())
}

async fn none_left(rig: &Rig, kinds: &[Kind]) -> Result<()> {
    rig.until("deletions to finish", async || {
        for kind in kinds {
            if let Some(left) = rig.admin.list(*kind, "").await?.first() {
                anyhow::bail!(
                    "{} is left, with the finalizers {}",
                    left.key(*kind),
                    left.at("/metadata/finalizers")
                );
            }
        }
        Ok(())
    })
    .await
}
