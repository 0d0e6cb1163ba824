//! Gangs, from our annotation and from the labels of Kueue and LeaderWorkerSet. Neither of those two runs here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::chaos::proxy::{Fault, Proxy, writes_in};
use crate::chaos::rig::Rig;
use crate::harness::{BARE, Build, Scenario, World, apart, is_gated, is_of, mounting};
use crate::kinds::{CLAIM, CLAIM_SET, JOB, LEASE, POD, REPLICA_SET};
use crate::object::Object;
use crate::{SYSTEM_NAMESPACE, scenario};

const SIX_NODES: [(&str, u32); 6] =
    [("n1", 8), ("n2", 8), ("n3", 8), ("n4", 8), ("n5", 8), ("n6", 8)];
/// The set, four members, the placement, four bookings and the placement's end.
const WRITES_OF_A_BOOKING: usize = 11;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(of_two_gangs_on_six_nodes_one_runs_whole_and_the_other_holds_nothing),
        scenario!(a_gang_whose_workers_appear_after_its_first_pod_runs_starts),
        scenario!(a_group_of_kueue_is_booked_once_kueue_lets_it_through),
        scenario!(a_gangs_member_moves_to_where_the_scheduler_takes_its_pod),
        scenario!(a_gang_that_disagrees_or_is_too_large_is_refused),
        scenario!(a_gang_is_booked_though_other_raw_pods_are_not).on(&BARE),
        scenario!(one_gang_runs_whole_when_the_leader_is_killed_at_each_write).alone(),
    ]
}

fn of_gang(pod: Value, size: u32) -> Value {
    pod.annotated(json!({"gpu.cozystack.io/gang-size": size.to_string()}))
}

/// Waits until all pods of one gang run, and those of the other wait and hold nothing. Returns the first and the other.
async fn one_runs_whole(w: &World) -> Result<[&'static str; 2]> {
    let names = w.eventually("one gang running and the other waiting", async || {
        let (pods, homes) = (w.list(POD).await?, w.homes().await?);
        let count = |name: &str, test: fn(&Value) -> bool| {
            pods.iter().filter(|pod| is_of(pod, name) && test(pod)).count()
        };
        let waits = |pod: &Value| {
            is_gated(pod) && pod.condition(crate::harness::CLAIMS_READY)["reason"] == "Capacity"
        };
        let is_so = |[one, other]: &[&str; 2]| {
            count(one, |pod| pod.phase() == "Running") == 4 && count(other, waits) == 4
        };
        let names = [["a", "b"], ["b", "a"]].into_iter().find(is_so);
        names
            .filter(|_| homes.len() == 4)
            .ok_or_else(|| anyhow::anyhow!("claims are held on {homes:?}"))
    });
    let names = names.await?;
    w.never_scheduled(names[1]).await?;
    w.free(16).await?;
    Ok(names)
}

async fn of_two_gangs_on_six_nodes_one_runs_whole_and_the_other_holds_nothing(
    w: &World,
) -> Result<()> {
    w.offer(&SIX_NODES).await?;
    let job = |name| w.create(w.workload(JOB, name, 4, of_gang(w.raw_pod("", 8), 4)));
    tokio::try_join!(job("a"), job("b"))?;
    let [first, second] = one_runs_whole(w).await?;

    for name in [first, second] {
        for pod in w.pods_run(name, 4).await? {
            w.complete(&pod).await?;
        }
        w.condition_is(&w.key(JOB, name), "Complete", true).await?;
    }
    w.free(48).await?;
    ensure!(w.list(CLAIM_SET).await?.is_empty(), "a set has outlived its Job's work");
    Ok(())
}

async fn a_gang_whose_workers_appear_after_its_first_pod_runs_starts(w: &World) -> Result<()> {
    w.offer(&SIX_NODES[..3]).await?;
    let pod = |name| {
        let labels = json!({"app": "llm", "leaderworkerset.sigs.k8s.io/name": "llm", "leaderworkerset.sigs.k8s.io/group-key": "5e9c"});
        w.raw_pod(name, 8)
            .labelled(labels)
            .annotated(json!({"leaderworkerset.sigs.k8s.io/size": "3"}))
    };
    w.create(pod("llm-0")).await?;
    w.pods_run("llm", 1).await?;
    w.create(w.raw_pod("rival", 8)).await?;
    w.pod_waits("rival", "Capacity", &[]).await?;
    w.create(pod("llm-0-1")).await?;
    w.create(pod("llm-0-2")).await?;
    w.pods_run("llm", 3).await?;
    w.never_scheduled("rival").await
}

async fn a_group_of_kueue_is_booked_once_kueue_lets_it_through(w: &World) -> Result<()> {
    w.offer(&SIX_NODES[..2]).await?;
    let pod = |name, units| {
        w.raw_pod(name, units)
            .labelled(json!({"app": "group", "kueue.x-k8s.io/pod-group-name": "group"}))
            .annotated(json!({"kueue.x-k8s.io/pod-group-total-count": "3"}))
            .spec(json!({"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}))
    };
    let names = ["p0", "p1", "p2"];
    try_join_all(names.map(|name| w.create(pod(name, 8)))).await?;
    w.admitted(pod("odd", 1), &["pod by pod"]).await?;
    w.hold("probe", 1, "n1").await?;
    ensure!(w.list(CLAIM_SET).await?.is_empty(), "a set was made behind Kueue's gate");

    let ours_alone = json!({"spec": {"schedulingGates": [{"name": "gpu.cozystack.io/claims"}]}});
    for name in names {
        w.patch(&w.key(POD, name), ours_alone.clone()).await?;
    }
    w.pod_waits("p0", "Capacity", &["could never hold more than 2"]).await?;
    w.delete(&w.key(CLAIM, "probe")).await?;
    w.add_node(w.node("n3", 8)).await?;
    w.pods_run("group", 3).await.map(drop)
}

/// Only the scheduler knows where an unbound volume can be.
async fn a_gangs_member_moves_to_where_the_scheduler_takes_its_pod(w: &World) -> Result<()> {
    w.offer(&[("n1", 1), ("n2", 2)]).await?;
    for object in [w.storage_class(), w.local_volume("disk", "n2"), w.volume_claim("data")] {
        w.create(object).await?;
    }
    w.create(w.workload(JOB, "tied", 2, of_gang(w.raw_pod("", 1), 2).spec(mounting("data"))))
        .await?;
    w.pods_run("tied", 2).await?;
    ensure!(
        w.homes().await? == ["n2", "n2"].map(|it| w.name(it)),
        "claims are held on {:?}",
        w.homes().await?
    );

    // Packed, both members would be on n3.
    w.add_node(w.node("n3", 2)).await?;
    w.set_allocatable("n1", 4).await?;
    w.free(6).await?;
    w.create(w.workload(JOB, "apart", 2, of_gang(w.raw_pod("", 1), 2).spec(apart("apart"))))
        .await?;
    w.pods_run("apart", 2).await.map(drop)
}

async fn a_gang_that_disagrees_or_is_too_large_is_refused(w: &World) -> Result<()> {
    w.offer(&SIX_NODES[..1]).await?;
    let owner = w.create(w.workload(REPLICA_SET, "a", 1, of_gang(w.raw_pod("", 2), 2))).await?;
    let first = w.pod_runs("a", "n1").await?;
    let sibling = |units, size| {
        let owners =
            json!({"metadata": {"ownerReferences": first.at("/metadata/ownerReferences")}});
        of_gang(w.raw_pod("p", units), size).with(owners)
    };
    w.refused(sibling(1, 2), &["must agree", first.name(), "2 units", "1 unit"]).await?;
    w.refused(sibling(2, 3), &["must agree", "size 2", "size 3"]).await?;
    w.refused(sibling(2, 1025), &["1025", "1024"]).await?;
    w.refused(of_gang(w.raw_pod("p", 1), 2), &["has none"]).await?;

    w.delete(&owner.key(REPLICA_SET)).await?;
    w.free(8).await
}

async fn a_gang_is_booked_though_other_raw_pods_are_not(w: &World) -> Result<()> {
    w.offer(&SIX_NODES[..1]).await?;
    w.create(w.workload(JOB, "a", 2, of_gang(w.raw_pod("", 8), 2))).await?;
    w.pod_waits("a", "Capacity", &["2 members"]).await?;
    w.add_node(w.node("n2", 8)).await?;
    w.pods_run("a", 2).await.map(drop)
}

/// One tenant for each write. From that write on nothing of its namespace is stored, until the leader is dead.
async fn one_gang_runs_whole_when_the_leader_is_killed_at_each_write(w: &World) -> Result<()> {
    let local = w.local()?;
    let body = async |proxy: &Proxy| {
        let tenants = try_join_all((0..=WRITES_OF_A_BOOKING).map(async |writes| {
            let mut tenant = w.within(&w.name(&format!("after{writes}")), json!({})).await?;
            tenant.id = tenant.namespace.clone();
            tenant.offer(&SIX_NODES).await.map(|()| tenant)
        }))
        .await?;
        let seen: Arc<BTreeMap<_, _>> = Arc::new(
            tenants
                .iter()
                .enumerate()
                .map(|(most, it)| (it.namespace.clone(), (most, AtomicUsize::new(0))))
                .collect(),
        );
        let counts = Arc::clone(&seen);
        proxy.set_rule(move |call| {
            let (_, (most, count)) =
                counts.iter().find(|(namespace, _)| writes_in(call, namespace))?;
            let is_tally = String::from_utf8_lossy(call.body()).contains("inUse");
            let books = call.uri().path().contains("/gpuclaim") && !is_tally;
            // The numbers in the set's status are no part of the booking, and a conflict with them would count twice.
            (is_tally || count.fetch_add(books.into(), SeqCst) >= *most)
                .then_some(Fault::Refuse(403))
        });
        let gang = |w: &World, name| w.workload(REPLICA_SET, name, 4, of_gang(w.raw_pod("", 8), 4));
        let booked = try_join_all(tenants.iter().map(async |tenant| {
            tenant.create(gang(tenant, "a")).await?;
            let (most, count) = &seen[&tenant.namespace];
            let expected = most.saturating_sub(6).min(4);
            tenant
                .eventually(&format!("{most} writes, and {expected} members booked"), async || {
                    let (count, booked) = (count.load(SeqCst), tenant.homes().await?.len());
                    ensure!(count >= *most && booked == expected, "there are {count} and {booked}");
                    Ok(())
                })
                .await?;
            tenant.create(gang(tenant, "b")).await.map(|_| expected)
        }))
        .await?;
        w.note(format!("members booked when the leader dies: {booked:?}"));

        let rig = Rig::new(local, Duration::from_secs(60)).await?;
        let leader = rig.leader().await?;
        rig.kill(&leader).await?;
        proxy.set_rule(|_| None);
        // Its successor need not wait for the Lease to run out, since it is known to be dead.
        w.patch(
            &LEASE.key(SYSTEM_NAMESPACE, "gpuclaim-controller"),
            json!({"spec": {"holderIdentity": null}}),
        )
        .await?;
        try_join_all(tenants.iter().map(one_runs_whole)).await?;
        for tenant in &tenants {
            try_join_all(
                ["a", "b"].map(async |name| tenant.delete(&tenant.key(REPLICA_SET, name)).await),
            )
            .await?;
        }
        try_join_all(tenants.iter().map(|tenant| tenant.free(48))).await.map(drop)
    };
    local.behind_proxy("controller", body).await
}
