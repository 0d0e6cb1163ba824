//! `cargo xtask demo`: the stop-and-start story, told while it happens. Each sentence is printed once it is seen to be true.

pub mod lively;

use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Cluster, Place, Setup, World};
use crate::kinds::{CLAIM, CLASS, POD};
use crate::object::Object;
use crate::simulator::hardware::CARDS;
use crate::simulator::ready_node;

const DEFAULTS: Setup = Setup { name: "demo", values: &[], kubevirt: true, dra: "stock" };
/// Those of `examples/class.yaml`.
const GPU: &str = "nvidia.com/AD102GL_L40S";
const NODE: &str = "gpu-1";

pub async fn run(place: &Place) -> Result<()> {
    println!(
        "In Kubernetes a GPU belongs to a pod. Stop a VM and its GPUs go to whoever waits, so it may\n\
         never start again. This is the same story with gpuclaim.\n\n\
         Starting a cluster: a real API server and scheduler, with a simulated node and KubeVirt."
    );
    let local = place.local(DEFAULTS.name);
    let work = async {
        local.up(&DEFAULTS, &[]).await?;
        let cluster = Rc::new(Cluster::of(place, &local).await?);
        let (alice, started) = (World::whole(&cluster, "alice").await?, Instant::now());
        let outcome = tell(&alice).await;
        if outcome.is_err() {
            println!("\nThat did not come true.\n{}", alice.explain(started).await);
        }
        outcome
    };
    local.ended_after(work).await?;
    println!("\nThe cluster is gone. To try this by hand, see examples/README.md.");
    Ok(())
}

async fn tell(alice: &World) -> Result<()> {
    let bob = &alice.within("bob", json!({})).await?;

    println!("\n1. The cluster has one node with two GPUs, on offer as the class l40s.");
    let gpus = json!({GPU: "2"});
    let node =
        ready_node(NODE).labelled(alice.selector()).annotated(json!({CARDS: format!("{GPU}=2")}));
    alice.add_node(node.with(json!({"status": {"capacity": gpus, "allocatable": gpus}}))).await?;
    alice.apply_example("class.yaml").await?;
    free(alice, 2).await?;
    show(alice, "gpu classes").await?;

    println!("\n2. Alice orders both with a GPUClaim, as she would order a disk.");
    show(alice, "gpu claim train --class l40s --count 2 --wait -n alice").await?;
    alice.claim_is("train", "Bound", NODE).await?;
    free(alice, 0).await?;
    println!("   The GPUs are booked for her, though nothing runs yet.");

    println!("\n3. She starts a VM that names the claim.");
    alice.apply_example("vm.yaml").await?;
    runs_with_both_gpus(alice, "trainer").await?;
    alice.claim_is("train", "Attached", NODE).await?;
    show(alice, "gpu list -n alice").await?;
    println!("   Attached: the VM runs on {NODE}, with both GPUs.");

    println!("\n4. She stops the VM for the night.");
    alice.stop_vm("trainer").await?;
    alice.claim_is("train", "Bound", NODE).await?;
    show(alice, "gpu list -n alice").await?;
    println!(
        "   Its pod is gone, so the scheduler sees two free GPUs. The claim still holds them."
    );

    println!("\n5. Bob asks for GPUs the ordinary way, with a VM and with a pod.");
    bob.create(bob.vm("rival").asking(GPU, 2)).await?;
    bob.create(bob.pod("notebook").asking(GPU, 1)).await?;
    bob.pod_waits("rival", "Capacity", &[]).await?;
    bob.pod_waits("notebook", "Capacity", &[]).await?;
    show(bob, "get pods -n bob").await?;
    println!("   Both must wait, and are told why:");
    show(bob, "gpu why vm/rival -n bob").await?;

    println!("\n6. In the morning Alice starts her VM again.");
    alice.set_run_strategy("trainer", "Always").await?;
    runs_with_both_gpus(alice, "trainer").await?;
    bob.never_scheduled("rival").await?;
    bob.never_scheduled("notebook").await?;
    show(alice, "get pods -A").await?;
    println!("   It runs with both GPUs, although Bob asked first.");

    println!("\n7. When her work is done, she stops the VM and deletes the claim.");
    bob.delete(&bob.key(POD, "notebook")).await?;
    alice.stop_vm("trainer").await?;
    alice.delete(&alice.key(CLAIM, "train")).await?;
    runs_with_both_gpus(bob, "rival").await?;
    show(bob, "get pods -A").await?;
    println!("   Only now does Bob's VM get the GPUs. (He has given up on the pod.)");
    Ok(())
}

async fn free(world: &World, units: u32) -> Result<()> {
    let has = |class: &Value| class.at("/status/free") == units;
    world.until(&world.key(CLASS, "l40s"), &format!("with {units} free"), has).await.map(drop)
}

async fn runs_with_both_gpus(world: &World, vm: &str) -> Result<()> {
    world.vm_runs(vm, NODE).await?;
    let launcher = world.pod_runs(vm, NODE).await?;
    let gpus = &launcher.at("/spec/containers/0/resources/limits")[GPU];
    ensure!(gpus == "2", "the VM {vm} has {gpus} GPUs");
    Ok(())
}

async fn show(world: &World, command: &str) -> Result<()> {
    let output = world.local()?.kubectl(&command.split(' ').collect::<Vec<_>>()).await?;
    println!("\n     $ kubectl {command}");
    output.lines().for_each(|line| println!("     {}", line.trim_end()));
    println!();
    Ok(())
}
