//! Loans of idle claims' units, and work that is stopped because it has agreed to that.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::harness::{Build, PINNED, Scenario, World, is_of, lending};
use crate::kinds::{CLAIM, CLASS, DISRUPTION_BUDGET, EVENT, POD, VM, VMI};
use crate::object::{Object, blank};
use crate::scenario;

const GRACE: Duration = Duration::from_secs(3);
const THEIRS: &str = "example.com/theirs";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(loan_ends_within_the_grace_whatever_the_borrower_does),
        scenario!(loan_ends_within_the_grace_without_our_scheduler).on(&PINNED),
        scenario!(loan_to_a_vm_ends_with_its_vmi_and_begins_again),
        scenario!(loan_of_dra_devices_gives_the_owner_its_own_back),
        scenario!(loan_becomes_a_hold_when_the_lender_is_deleted),
        scenario!(expiry_stops_only_work_that_has_agreed),
    ]
}

async fn shorten_grace(w: &World) -> Result<()> {
    let patch = json!({"spec": {"reclaimGrace": format!("{}s", GRACE.as_secs())}});
    w.patch(&w.key(CLASS, "gpu"), patch).await.map(drop)
}

async fn ensure_none_rejected(w: &World) -> Result<()> {
    let pods = w.pod_versions().await?;
    let rejected = pods.iter().find(|pod| pod.at("/status/reason").is_string());
    ensure!(rejected.is_none(), "the kubelet rejected {rejected:?}");
    Ok(())
}

async fn loan_ends_within_the_grace_whatever_the_borrower_does(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    shorten_grace(w).await?;
    w.create(lending(w.claim("a", 1))).await?;
    w.lends("a", 0).await?;
    w.create(w.raw_pod("bystander", 1)).await?;
    let bystander = w.pod_runs("bystander", "n1").await?;
    w.create(w.raw_pod("unwilling", 1)).await?;
    w.pod_waits("unwilling", "Capacity", &[]).await?;

    let app = json!({"app": "stubborn"});
    let budget = json!({"maxUnavailable": 0, "selector": {"matchLabels": app}});
    w.create(blank(&w.key(DISRUPTION_BUDGET, "none")).spec(budget)).await?;
    let stubborn = w.raw_pod("stubborn", 1).borrowing().slow_to_stop(3600).labelled(app);
    let key =
        &w.create(stubborn.with(json!({"metadata": {"finalizers": [THEIRS]}}))).await?.key(POD);
    w.pod_runs("stubborn", "n1").await?;
    w.lends("a", 1).await?;
    w.create(w.raw_pod("next", 1).borrowing()).await?;
    w.pod_waits("next", "Capacity", &[]).await?;

    let owner = w.create(w.pod("owner").using("a")).await?;
    w.pod_runs("owner", "n1").await?;
    let stopped = w.get(key).await?;
    ensure!(
        stopped.has_ended() && stopped.has_finalizer(THEIRS) && stopped.is("DisruptionTarget"),
        "it is {stopped}"
    );
    // The grace is judged, and not the clock, so that a busy machine does not fail this.
    let graces = Vec::from_iter(
        w.versions(key)
            .await?
            .iter()
            .filter_map(|it| it.at("/metadata/deletionGracePeriodSeconds").as_u64()),
    );
    ensure!(graces.first() == Some(&GRACE.as_secs()), "it was given {graces:?}");
    let time = |it: &Value, path| it.text(path).parse::<Timestamp>().context("no time");
    let took = time(&stopped, "/status/containerStatuses/0/state/terminated/finishedAt")?
        .duration_since(time(&owner, "/metadata/creationTimestamp")?);
    w.note(format!("the borrower ended {took:#} after the owner's pod was created"));

    let claim = w.versions(&w.key(CLAIM, "a")).await?;
    ensure!(
        claim.iter().any(|it| it.condition("Waiting")["reason"] == "Reclaiming"),
        "the owner gave no reason"
    );
    let is_told =
        |it: &Value| it["reason"] == "Reclaimed" && it["involvedObject"]["name"] == "stubborn";
    w.until_any(EVENT, "that tells the borrower", is_told).await?;
    w.never_scheduled("next").await?;
    ensure_none_rejected(w).await?;

    w.complete(&owner).await?;
    w.pod_runs("next", "n1").await?;
    w.never_scheduled("unwilling").await?;
    w.never(&bystander.key(POD), "stopped", Object::is_deleting).await?;
    w.patch(key, json!({"metadata": {"finalizers": null}})).await.map(drop)
}

async fn loan_ends_within_the_grace_without_our_scheduler(w: &World) -> Result<()> {
    loan_ends_within_the_grace_whatever_the_borrower_does(w).await
}

async fn loan_to_a_vm_ends_with_its_vmi_and_begins_again(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    shorten_grace(w).await?;
    w.create(lending(w.claim("a", 1))).await?;
    w.lends("a", 0).await?;
    let vm =
        w.create(w.vm("guest").using(&w.templates(&[1])).borrowing().slow_to_stop(3600)).await?;
    let first = w.vm_runs("guest", "n1").await?;

    w.create(w.vm("owner").using("a")).await?;
    w.vm_runs("owner", "n1").await?;
    w.pod_waits("guest", "Capacity", &[]).await?;
    ensure!(w.get(&vm.key(VM)).await?["spec"] == vm["spec"], "the borrower's VM has changed");

    w.stop_vm("owner").await?;
    w.vm_runs_anew(&first, "n1").await?;
    ensure_none_rejected(w).await
}

async fn loan_of_dra_devices_gives_the_owner_its_own_back(w: &World) -> Result<()> {
    w.offer_dra("gpu", &[("n1", 2)]).await?;
    shorten_grace(w).await?;
    for name in ["a", "b"] {
        w.create(lending(w.claim(name, 1))).await?;
        w.lends(name, 0).await?;
    }
    w.start_rival("rival", 1).await?;
    w.unschedulable("rival").await?;
    let own = crate::harness::devices_of(&w.get(&w.key(CLAIM, "a")).await?);
    let mut borrowers = Vec::new();
    for name in ["one", "two"] {
        w.create(w.pod(name).using(&w.templates(&[1])).borrowing().slow_to_stop(3600)).await?;
        borrowers.push((w.devices_given(name, "n1").await? == own, w.key(POD, name)));
    }
    borrowers.sort();

    w.create(w.pod("owner").using("a")).await?;
    let given = w.devices_given("owner", "n1").await?;
    ensure!(given == own, "the owner has {given}, and had {own}");
    ensure!(w.get(&borrowers[1].1).await?.is_null(), "the owner runs beside its borrower");
    w.never(&borrowers[0].1, "stopped", Object::is_deleting).await?;
    w.never_scheduled("rival").await?;
    w.no_device_twice().await
}

async fn loan_becomes_a_hold_when_the_lender_is_deleted(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    w.create(lending(w.claim("a", 2))).await?;
    w.lends("a", 0).await?;
    let pod = w.create(w.raw_pod("guest", 1).borrowing()).await?;
    w.pod_runs("guest", "n1").await?;
    w.lends("a", 1).await?;
    w.free(0).await?;

    w.delete(&w.key(CLAIM, "a")).await?;
    let is_own = |it: &Value| it.phase() == "Attached" && it.at("/status/borrowedCount").is_null();
    w.until(&w.key(CLAIM, "guest-gpu-0"), "an ordinary holder", is_own).await?;
    w.free(1).await?;
    w.never(&pod.key(POD), "stopped", Object::is_deleting).await
}

async fn expiry_stops_only_work_that_has_agreed(w: &World) -> Result<()> {
    w.offer(&[("n1", 3)]).await?;
    shorten_grace(w).await?;
    for (name, on_expiry) in [("waits", "Wait"), ("of-pod", "Stop"), ("of-vm", "Stop")] {
        w.create(w.claim(name, 1).spec(json!({"onExpiry": on_expiry}))).await?;
    }
    w.create(w.pod("stays").using("waits")).await?;
    w.create(w.pod("pod").using("of-pod").slow_to_stop(3600)).await?;
    w.create(w.vm("vm").using("of-vm")).await?;
    for name in ["stays", "pod"] {
        w.pod_runs(name, "n1").await?;
    }
    let first = w.vm_runs("vm", "n1").await?;

    for name in ["waits", "of-pod", "of-vm"] {
        w.patch(&w.key(CLAIM, name), json!({"spec": {"expiresAt": "2001-01-01T00:00:00Z"}}))
            .await?;
    }
    w.gone(&w.key(POD, "pod")).await?;
    w.free(2).await?;
    w.never(&w.key(POD, "stays"), "stopped", Object::is_deleting).await?;
    let running =
        w.list(POD).await?.into_iter().find(|it| is_of(it, "vm") && it.phase() == "Running");
    ensure!(
        running.is_none() && w.get(&w.key(VMI, "vm")).await?.phase() != "Running",
        "the VM runs again"
    );

    w.patch(&w.key(CLAIM, "of-vm"), json!({"spec": {"expiresAt": null}})).await?;
    w.vm_runs_anew(&first, "n1").await.map(drop)
}
