//! One tenant with all that a change of version could harm, on nodes and a class of its own.
//!
//! | Where | What |
//! |---|---|
//! | running on `n1` | a VM and a pod each with a named claim, with a template claim, and with no claim |
//! | idle on `n1` | the claim of a stopped VM, which has the last free unit |
//! | waiting | a Pending claim and its VM, a pod with a template claim, and a pod with no claim |
//! | nowhere | a Lost claim and a Released one |
//!
//! It uses only what the oldest release can do.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, CLAIMS_READY, World, is_gated, is_of, is_routed};
use crate::kinds::{BUDGET, CLAIM, GPU_NODE, Kind, NODE, POD, VMI};
use crate::object::Object;

const PHASES: [&str; 5] = ["Attached", "Bound", "Lost", "Pending", "Released"];
const RUNNING: [&str; 6] =
    ["named-vm", "template-vm", "raw-vm", "named-pod", "template-pod", "raw-pod"];
const WAITING: [&str; 3] = ["waiting-vm", "waiting-template", "waiting-raw"];
const N1_UNITS: u32 = 7;
const WAITING_UNITS: u32 = 4;
/// More than any other node has, so that the Lost claim stays Lost.
const LOST_UNITS: u32 = 8;

pub struct Tenant {
    pub world: World,
    started: Instant,
    /// Its claims, pods and VMIs, each with the [`state`] that it must keep.
    expected: Vec<Value>,
}

impl Tenant {
    pub async fn move_in(world: World) -> Result<Self> {
        let mut tenant = Self::with(world, Vec::new());
        tenant.explained(fill(&tenant.world)).await?;
        tenant.expect_the_present().await?;
        Ok(tenant)
    }

    /// A tenant that has moved in before, and had these objects then.
    pub fn with(world: World, objects: Vec<Value>) -> Self {
        Self { world, started: Instant::now(), expected: objects }
    }

    /// Fails if a booking has changed, a workload has stopped or a waiting one has started, even for a moment.
    pub async fn check(&self) -> Result<()> {
        self.explained(self.check_unchanged(|_| true)).await
    }

    /// Starts the stopped VM, and adds nodes for all that waits. Ends two workloads, which must clean up as usual.
    pub async fn start_what_waits(&mut self) -> Result<()> {
        let w = &self.world;
        let work = async {
            w.set_run_strategy("stopped-vm", "Always").await?;
            w.vm_runs("stopped-vm", "n1").await?;
            self.check_unchanged(|object| object.name() != "idle").await?;

            w.add_node(w.node("big", LOST_UNITS)).await?;
            w.claim_is("lost", "Bound", "big").await?;
            w.add_node(w.node("n2", WAITING_UNITS)).await?;
            for name in WAITING {
                w.pod_runs(name, "n2").await?;
            }
            w.vm_runs("waiting-vm", "n2").await?;
            w.claim_is("pending", "Attached", "n2").await?;
            self.check_unchanged(|object| matches!(object.phase(), "Running" | "Attached")).await?;

            w.stop_vm("named-vm").await?;
            w.claim_is("of-vm", "Bound", "n1").await?;
            w.delete(&w.key(POD, "template-pod")).await?;
            w.free(1).await?;
            settled(w).await
        };
        self.explained(work).await?;
        self.expect_the_present().await
    }

    /// Replaces each pod that waits for our scheduler, as its owner would. Returns how many there were.
    pub async fn recreate_routed_pods(&mut self) -> Result<usize> {
        let w = &self.world;
        let pods = w.list(POD).await?;
        let is_stranded = |name: &&str| pods.iter().any(|pod| is_of(pod, name) && is_routed(pod));
        let stranded: Vec<_> = WAITING.into_iter().filter(is_stranded).collect();
        if stranded.is_empty() {
            return Ok(0);
        }
        let work = async {
            for name in &stranded {
                if let Some(pod) = waiting_pods(w).into_iter().find(|pod| pod.name() == *name) {
                    w.delete(&pod.key(POD)).await?;
                    w.gone(&pod.key(POD)).await?;
                    w.create(pod).await?;
                } else {
                    w.stop_vm(name).await?;
                    w.set_run_strategy(name, "Always").await?;
                }
                waits(w, name).await?;
            }
            settled(w).await?;
            self.check_unchanged(|object| {
                object.phase() != "Pending" && object.phase() != "Scheduling"
            })
            .await
        };
        self.explained(work).await?;
        self.expect_the_present().await?;
        Ok(stranded.len())
    }

    async fn expect_the_present(&mut self) -> Result<()> {
        self.expected.clear();
        for kind in [CLAIM, POD, VMI] {
            self.expected.extend(self.world.list(kind).await?);
        }
        Ok(())
    }

    async fn check_unchanged(&self, chosen: impl Fn(&Value) -> bool) -> Result<()> {
        let w = &self.world;
        for kind in [CLAIM, POD, VMI] {
            let is_of_kind = |object: &&Value| object["kind"] == kind.name;
            for expected in self.expected.iter().filter(is_of_kind).filter(|it| chosen(it)) {
                let (key, wanted) = (expected.key(kind), state(kind, expected));
                // A template claim that holds nothing is the controller's own note, which it may drop.
                if is_template(expected) && expected.node().is_empty() {
                    continue;
                }
                ensure!(!w.get(&key).await?.is_null(), "{key} is gone");
                for version in w.versions(&key).await? {
                    let seen = state(kind, &version);
                    ensure!(
                        revision(&version) < revision(expected) || seen == wanted,
                        "{key} changed from {wanted} to {seen}"
                    );
                }
            }
        }
        Ok(())
    }

    /// Adds the tenant's timeline, objects and log lines to a failure.
    async fn explained(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let Err(error) = work.await else { return Ok(()) };
        let story = self.world.explain(self.started).await;
        Err(anyhow!("tenant {}: {error:#}\n{story}", self.world.id))
    }
}

async fn fill(w: &World) -> Result<()> {
    w.offer(&[("big", LOST_UNITS)]).await?;
    w.create(w.budget("budget", json!({"total": 100}))).await?;
    w.hold("lost", LOST_UNITS, "big").await?;
    w.add_node(w.node_with_agent("n1", N1_UNITS)).await?;
    w.delete(&w.key(NODE, "big")).await?;
    w.create(w.claim("released", 1).spec(json!({"releaseAfterIdle": "1s"}))).await?;
    let has_cards = |node: &Value| node.items("/status/devices").len() == N1_UNITS as usize;
    w.until(&w.key(GPU_NODE, "n1"), "reported", has_cards).await?;
    w.until(&w.key(CLAIM, "released"), "Released", |claim| claim.phase() == "Released").await?;

    for claim in ["idle", "of-vm", "of-pod"] {
        w.hold(claim, 1, "n1").await?;
    }
    w.create(w.vm("stopped-vm").using("idle")).await?;
    for workload in [
        w.vm("named-vm").using("of-vm"),
        w.vm("template-vm").using(&w.templates(&[1])),
        w.vm("raw-vm").asking(&w.resource(), 1),
        w.pod("named-pod").using("of-pod"),
        w.pod("template-pod").using(&w.templates(&[1])),
        w.raw_pod("raw-pod", 1),
    ] {
        w.create(workload).await?;
    }
    w.vm_runs("stopped-vm", "n1").await?;
    w.stop_vm("stopped-vm").await?;
    w.claim_is("idle", "Bound", "n1").await?;
    for name in RUNNING {
        w.pod_runs(name, "n1").await?;
        if name.ends_with("-vm") {
            w.vm_runs(name, "n1").await?;
        }
    }
    w.claim_is("lost", "Lost", "big").await?;

    w.create(w.claim("pending", 2)).await?;
    w.claim_waits("pending", "Capacity", &[]).await?;
    w.create(w.vm("waiting-vm").using("pending")).await?;
    for pod in waiting_pods(w) {
        w.create(pod).await?;
    }
    for name in WAITING {
        waits(w, name).await?;
    }
    w.free(0).await?;
    settled(w).await?;
    let claims = w.list(CLAIM).await?;
    let phases: BTreeSet<_> = claims.iter().map(Object::phase).collect();
    ensure!(PHASES.iter().all(|phase| phases.contains(phase)), "the phases are {phases:?}");
    Ok(())
}

/// Either would fit into the idle claim's unit, if that were forgotten.
fn waiting_pods(w: &World) -> [Value; 2] {
    [w.pod("waiting-template").using(&w.templates(&[1])), w.raw_pod("waiting-raw", 1)]
}

async fn waits(w: &World, name: &str) -> Result<()> {
    let waits = |pod: &Value| {
        is_of(pod, name)
            && (is_gated(pod) || is_routed(pod))
            && pod.condition(CLAIMS_READY)["status"] == "False"
    };
    w.until_any(POD, &format!("of {name} waiting"), waits).await.map(drop)
}

/// Waits until nothing is on its way in or out, and the budget is charged for each claim once.
async fn settled(w: &World) -> Result<()> {
    w.eventually("all at rest", async || {
        let (claims, pods, vmis) = (w.list(CLAIM).await?, w.list(POD).await?, w.list(VMI).await?);
        let consumers = || pods.iter().chain(&vmis);
        for object in claims.iter().chain(consumers()) {
            let is_orphan = object.items("/metadata/ownerReferences").iter().any(|owner| {
                owner["kind"] != "VirtualMachine" && !consumers().any(|it| owner["uid"] == it.uid())
            });
            ensure!(!object.is_deleting() && !is_orphan, "{} is on its way out", object.name());
        }
        let running = pods.iter().filter(|pod| pod.phase() == "Running").count();
        let attached = claims.iter().filter(|claim| claim.phase() == "Attached").count();
        ensure!(running == attached, "{running} pods run, and {attached} claims are Attached");
        let held: u64 = claims.iter().filter_map(|it| it.at("/status/heldCount").as_u64()).sum();
        let budget = w.get(&w.key(BUDGET, "budget")).await?;
        let used = budget.at("/status/used/total");
        ensure!(used == held, "claims hold {held} units, and the budget counts {used}");
        Ok(())
    })
    .await
}

/// What must outlast a change of version.
fn state(kind: Kind, object: &Value) -> Value {
    let mut state =
        json!({"uid": object.uid(), "node": object.node(), "deleting": object.is_deleting()});
    // KubeVirt and the kubelet move what has no node through phases of their own.
    if kind == CLAIM || !object.node().is_empty() {
        for field in ["phase", "heldCount", "boundAt", "attachedTo"] {
            state[field] = object["status"][field].clone();
        }
    }
    state
}

fn is_template(claim: &Value) -> bool {
    claim.label("gpu.cozystack.io/template-claim").is_some()
}

/// A restored object has none, so all its versions count.
fn revision(object: &Value) -> u64 {
    object.text("/metadata/resourceVersion").parse().unwrap_or(0)
}
