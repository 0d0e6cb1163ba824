//! After the faults: the cluster must come to rest, and then be emptied without a remainder.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::Value;

use super::checker::{self, Site, State};
use super::rig::Rig;
use super::{card, dra, residents, site};
use crate::client::JSON;
use crate::kinds::{
    BUDGET, CLAIM, CLAIM_SET, CLASS, EVENT, GPU_NODE, Kind, NODE, POD, REPLICA_SET, RESOURCE_CLAIM,
    VM, VMI, WORKLOAD,
};
use crate::object::Object;

/// Comes to rest twice: without the card, and with it.
pub async fn come_to_rest(rig: &Rig) -> Result<()> {
    rig.until("the nodes to be mended", async || Ok(site::mend_nodes(&rig.admin).await?)).await?;
    card::set_present(rig, false)?;
    at_rest(rig, &card::site_without_it(), Some(site::FAILING))
        .await
        .context("without the card")?;
    card::set_present(rig, true)?;
    dra::come_to_rest(rig).await?;
    residents::start_the_owners(rig).await.context("promise 2")?;
    let state = at_rest(rig, &site::site(), Some(site::FAILING)).await?;
    let gated = state
        .pods
        .values()
        .filter(|pod| pod.waits_for_us() && pod.namespace != site::FAILING)
        .count();
    let running = state.pods.values().filter(|pod| pod.phase == "Running").count();
    println!("at rest: {running} pods run, and {gated} cannot and say why");
    Ok(())
}

/// Waits until the leader has planned everything once more, which must find nothing to write.
pub async fn see_a_whole_replan(rig: &Rig) -> Result<()> {
    let leader = rig.leader().await?;
    let read = async |metric: &str| -> Result<f64> {
        let (_, page) = rig.local.probe(&leader, "/metrics").await?;
        let line = page.lines().find(|line| line.starts_with(metric));
        Ok(line
            .and_then(|line| line.rsplit(' ').next())
            .with_context(|| format!("{leader} lacks {metric}"))?
            .parse()?)
    };
    let before = read("cozystack_gpu_replans_total").await?;
    // One begins only when the last has ended.
    rig.until("two more replans to begin", async || {
        let begun = read("cozystack_gpu_replans_total").await? - before;
        ensure!(begun >= 2.0, "{begun} have");
        Ok(())
    })
    .await?;
    let found = read("cozystack_gpu_replan_writes_total").await?;
    ensure!(found == 0.0, "replans found {found} writes, which the log of {leader} names");
    Ok(())
}

pub async fn empty(rig: &Rig) -> Result<()> {
    for kind in [REPLICA_SET, VM, POD] {
        delete_all(rig, kind).await?;
    }
    none_left(rig, &[VM, VMI]).await?;
    rig.until("the tenants' pods to go", async || {
        let pods = rig.admin.list(POD, "").await?;
        let left = pods.iter().find(|pod| pod.namespace() != crate::SYSTEM_NAMESPACE);
        ensure!(left.is_none(), "{:?} is left", left.map(|pod| pod.key(POD)));
        Ok(())
    })
    .await?;
    // With no pod left, this finds every template claim, attachment and finalizer.
    at_rest(rig, &site::site(), None).await?;
    delete_all(rig, CLAIM_SET).await?;
    delete_all(rig, CLAIM).await?;
    none_left(rig, &[CLAIM_SET, CLAIM, POD, WORKLOAD, RESOURCE_CLAIM]).await?;
    rig.until("the annotations against scale-down to go", async || {
        ensure!(
            !rig.admin.list(NODE, "").await?.iter().any(crate::harness::is_protected),
            "a node has them"
        );
        Ok(())
    })
    .await?;
    dra::come_to_rest(rig).await?;
    delete_all(rig, CLASS).await?;
    none_left(rig, &[CLASS]).await
}

/// For the report of a failure.
pub async fn objects(rig: &Rig) -> Value {
    let mut objects = Vec::new();
    for kind in
        [NODE, GPU_NODE, CLASS, BUDGET, CLAIM_SET, CLAIM, VM, VMI, POD, WORKLOAD, RESOURCE_CLAIM]
    {
        objects.extend(rig.admin.list(kind, "").await.unwrap_or_default());
    }
    objects.into()
}

/// Nothing is expected of the objects in the namespace that is `unwritable`.
async fn at_rest(rig: &Rig, site: &Site, unwritable: Option<&str>) -> Result<State> {
    rig.until("the cluster to come to rest", async || {
        restart_oversized_vms(rig).await?;
        let state = State::read(&rig.admin.list(CLAIM, "").await?, &rig.admin.list(POD, "").await?);
        let mut of_plugins = state.clone();
        of_plugins.claims.retain(|_, claim| claim.namespace != dra::NAMESPACE);
        of_plugins.pods.retain(|_, pod| pod.namespace != dra::NAMESPACE);
        let mut faults = checker::unsettled(site, &of_plugins, unwritable);
        faults.extend(checker::misreported(site, &rig.admin.list(GPU_NODE, "").await?));
        ensure!(faults.is_empty(), "\n  {}", faults.join("\n  "));

        let mut records = rig.admin.list(WORKLOAD, "").await?;
        records.retain(|record| Some(record.namespace()) != unwritable);
        let billed: BTreeSet<_> =
            records.iter().map(|record| record.controller().text("/uid")).collect();
        let held = state
            .claims
            .iter()
            .filter(|(_, claim)| claim.is_held() && Some(claim.namespace.as_str()) != unwritable)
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
        // The VMI's condition keeps the first refusal, and this event has the latest.
        let event = EVENT.key(vmi.namespace(), &format!("{}.refused", vmi.uid()));
        let refusal = rig.admin.get(&event).await?.unwrap_or_default();
        if refusal.text("/message").contains("Ask for no more than that")
            && vmi.phase() == "Pending"
        {
            rig.admin.delete(&vmi.key(VMI)).await?;
        }
    }
    Ok(())
}

async fn delete_all(rig: &Rig, kind: Kind) -> Result<()> {
    let namespaces = if kind.namespaced {
        [&site::NAMESPACES[..], &[dra::NAMESPACE]].concat()
    } else {
        vec![""]
    };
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
