//! The services while they are down, switched off, fed with nonsense, or short of other projects' kinds.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::budgets::tenant;
use crate::harness::{BARE, Build, Scenario, World, is_routed, mentions};
use crate::kinds::{CLAIM, CONFIG_MAP, CRD, HELM_RELEASE, KUBEVIRT, Kind, POD, VM, VMI, WORKLOAD};
use crate::object::{Object, blank};
use crate::scenario;
use crate::simulator::{install, kubevirt};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(each_service_works_without_the_others).alone(),
        scenario!(an_unparsable_object_stops_nothing).alone(),
        scenario!(a_time_in_the_year_9999_stops_no_notice_and_no_billing).alone(),
        scenario!(with_booking_disabled_held_claims_still_start).on(&BARE).alone(),
        scenario!(kinds_that_are_installed_later_are_picked_up).on(&BARE).alone(),
    ]
}

async fn each_service_works_without_the_others(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n1", 3)]).await?;
    w.hold("before", 1, "n1").await?;

    local.stop("webhook").await?;
    w.refused(w.raw_pod("raw", 1), &["failed calling webhook"]).await?;
    w.refused(w.vmi("vm").using("before"), &["failed calling webhook"]).await?;
    local.stop("controller").await?;
    local.stop("agent").await?;
    w.create(w.pod("no-gpus")).await?;
    w.create(w.raw_pod("zero-gpus", 0)).await?;
    w.create(w.vm("plain-vm")).await?;
    for name in ["no-gpus", "zero-gpus", "plain-vm"] {
        w.pod_runs(name, "n1").await?;
    }

    local.start("webhook").await?;
    w.create(w.vm("vm").using("before")).await?;
    w.create(w.claim("meanwhile", 2)).await?;
    w.create(w.claim("too-late", 1)).await?;
    w.until_any(POD, "waiting for the controller", is_routed).await?;
    w.never_scheduled("vm").await?;

    local.stop("webhook").await?;
    local.start("controller").await?;
    w.vm_runs("vm", "n1").await?;
    w.claim_is("meanwhile", "Bound", "n1").await?;
    w.claim_waits("too-late", "Capacity", &[]).await.map(drop)
}

/// The stand-in CRDs accept anything. The services meet these objects in a watch, and after a restart in a list.
async fn an_unparsable_object_stops_nothing(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n1", 3)]).await?;
    let kept = w.hold("kept", 1, "n1").await?.key(CLAIM);
    let name = &w.name("garbled");
    w.create(w.vmi(name).using("kept")).await?;
    w.vm_runs(name, "n1").await?;
    let nonsense =
        json!({"tolerations": "none", "nodeSelector": 7, "domain": {"devices": {"gpus": 1}}});
    w.patch(&w.key(VMI, name), json!({"spec": nonsense})).await?;
    let broken = tenant(w, None, &w.id, json!(["not", "a", "map"])).await?;
    let logged = async || {
        let logs = local.logs().into_iter().filter(|(log, _)| log.starts_with("controller"));
        let complains = |line: &str| mentions(line, &[name, "WARN"]);
        ensure!(logs.into_iter().any(|(_, text)| text.lines().any(complains)), "there is none");
        Ok(())
    };
    w.eventually("a warning about the VMI in the controller's log", logged).await?;

    for round in ["watch", "list"] {
        if round == "list" {
            local.stop("controller").await?;
            local.stop("webhook").await?;
            local.start_services().await?;
        }
        broken.create(broken.claim(round, 1)).await?;
        broken.claim_waits(round, "BudgetsUnavailable", &[&broken.namespace]).await?;
        w.hold(round, 1, "n1").await?;
        w.create(w.vm(round).using(round)).await?;
        w.vm_runs(round, "n1").await?;
    }
    ensure!(w.get(&kept).await?.phase() == "Attached", "the running VMI lost its claim");
    Ok(())
}

/// Whoever may write an object may set the times in its `managedFields`.
async fn a_time_in_the_year_9999_stops_no_notice_and_no_billing(w: &World) -> Result<()> {
    let local = w.local()?;
    let odd = &w.within(&w.name("odd"), json!({})).await?;
    w.offer(&[("n1", 4)]).await?;
    let notice = |w: &World| w.key(CONFIG_MAP, "gpuclaim-budget");
    let notice_says = async |w: &World, used: u32| {
        let text = format!(r#""used":{used}"#);
        w.until(&notice(w), &text, |it| it.text("/data/budgets.json").contains(&text)).await
    };
    for tenant in [w, odd] {
        tenant.create(tenant.budget(&tenant.namespace, json!({"total": 4}))).await?;
        notice_says(tenant, 0).await?;
    }
    let claim = odd.hold("billed", 1, "n1").await?.key(CLAIM);
    let record = odd.key(WORKLOAD, "gpu-billed");
    odd.until(&record, "there", |_| true).await?;
    for key in [&notice(odd), &claim] {
        odd.patch(key, json!({}).labelled(json!({"mine": "yes"}))).await?;
        let entry = json!({
            "manager": "tenant", "operation": "Update", "time": "9999-12-31T00:00:00Z",
            "apiVersion": blank(key)["apiVersion"], "fieldsType": "FieldsV1",
            "fieldsV1": {"f:metadata": {"f:labels": {"f:mine": {}}}},
        });
        let stored = odd.patch(key, json!({"metadata": {"managedFields": [entry]}})).await?;
        ensure!(stored.to_string().contains("9999-12-31"), "the API server dropped the time");
    }

    for (used, round) in [(1, "watch"), (2, "list")] {
        if round == "list" {
            local.stop("controller").await?;
            local.start("controller").await?;
        }
        w.hold(round, 1, "n1").await?;
        notice_says(w, used).await?;
        odd.delete(&record).await?;
        odd.until(&record, "made again", |_| true).await?;
    }
    odd.hold("more", 1, "n1").await?;
    notice_says(odd, 2).await.map(drop)
}

async fn with_booking_disabled_held_claims_still_start(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n1", 4)]).await?;
    w.hold("held", 1, "n1").await?;
    local.reconfigure_controller("enabled", json!(false)).await?;
    let outcome = async {
        w.create(w.claim("new", 1)).await?;
        w.claim_waits("new", "BookingDisabled", &["enabled"]).await?;
        w.create(w.pod("template").using(&w.templates(&[1]))).await?;
        w.pod_waits("template", "BookingDisabled", &["enabled"]).await?;
        w.create(w.pod("owner").using("held")).await?;
        w.complete(&w.pod_runs("owner", "n1").await?).await?;
        w.claim_is("held", "Bound", "n1").await?;
        w.delete(&w.key(CLAIM, "held")).await?;
        w.free(4).await
    }
    .await;
    local.reconfigure_controller("enabled", json!(true)).await?;
    outcome?;
    w.claim_is("new", "Bound", "n1").await?;
    w.pod_runs("template", "n1").await.map(drop)
}

async fn kinds_that_are_installed_later_are_picked_up(w: &World) -> Result<()> {
    let (local, admin) = (w.local()?, &w.client);
    local.stop("controller").await?;
    local.stop("webhook").await?;
    for kind in [HELM_RELEASE, WORKLOAD] {
        admin.delete(&install::definition_key(kind)).await?;
        w.gone(&install::definition_key(kind)).await?;
    }
    local.start_services().await?;
    w.offer(&[("n1", 4)]).await?;
    let acme = &w.within(&format!("tenant-{}", w.id), json!({})).await?;
    acme.hold("a", 1, "n1").await?;

    install::kinds(admin, &[HELM_RELEASE, WORKLOAD]).await?;
    install::kubevirt(admin).await?;
    tenant(w, None, &w.id, json!({"gpu.cozystack.io/total": 1})).await?;
    acme.refused(acme.claim("b", 1), &[&acme.namespace]).await?;
    acme.until(&acme.key(WORKLOAD, "gpu-a"), "there", |_| true).await?;
    let start = async {
        acme.create(acme.vm("vm").using("a")).await?;
        acme.vm_runs("vm", "n1").await
    };
    tokio::select! {
        started = start => started?,
        ended = kubevirt::run_alone(admin) => bail!("the simulated KubeVirt ended: {ended:?}"),
    };
    without_kubevirt_nothing_is_detached(acme).await
}

/// The VMI can no longer be seen and its pod is gone, but that is no proof that the VM has ended.
async fn without_kubevirt_nothing_is_detached(acme: &World) -> Result<()> {
    let launcher = acme.pod_runs("vm", "n1").await?;
    let kinds = [VM, VMI, KUBEVIRT];
    for kind in kinds {
        set_served(acme, kind, false).await?;
    }
    acme.delete(&launcher.key(POD)).await?;
    acme.gone(&launcher.key(POD)).await?;
    acme.local()?.stop("controller").await?;
    acme.local()?.start("controller").await?;
    let other = acme.within(&acme.id, json!({})).await?;
    other.hold("later", 1, "n1").await?;
    other.free(2).await?;
    let claim = acme.get(&acme.key(CLAIM, "a")).await?;
    ensure!(claim.phase() == "Attached", "the claim was detached");

    for kind in kinds {
        set_served(acme, kind, true).await?;
    }
    let failed = json!({"status": {"phase": "Failed"}});
    let vmi = acme.key(VMI, "vm");
    acme.eventually("the VMI ended", async || Ok(acme.client.patch(&vmi, failed.clone()).await?))
        .await?;
    acme.claim_is("a", "Bound", "n1").await.map(drop)
}

pub async fn set_served(w: &World, kind: Kind, served: bool) -> Result<Value> {
    let definition = w.get(&install::definition_key(kind)).await?;
    let version = definition.at("/spec/versions/0").clone().with(json!({"served": served}));
    w.patch(&definition.key(CRD), json!({"spec": {"versions": [version]}})).await
}
