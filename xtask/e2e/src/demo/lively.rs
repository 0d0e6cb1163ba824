//! `cargo xtask demo --ui`: a small cluster with three tenants at work, and its page.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use crate::browser::Page;
use crate::harness::{Build, Cluster, HOSTNAME, Place, Setup, World, lending};
use crate::kinds::POD;
use crate::object::Object;
use crate::scenarios::tenant;

const SETUP: Setup = Setup {
    name: "demo",
    values: &[
        "global.lostCapacityGrace=3s",
        "global.starvationAfter=5s",
        "global.repack.enabled=false",
    ],
    kubevirt: true,
    dra: "stock",
};
const CLASS: &str = "h100";
const PAUSE: Duration = Duration::from_secs(6);

pub async fn run(place: &Place) -> Result<()> {
    println!(
        "Starting a cluster: a real API server and scheduler, with simulated nodes and KubeVirt."
    );
    let (local, is_running) = (place.local(SETUP.name), Cell::new(false));
    let work = async {
        local.up(&SETUP, &[]).await?;
        let cluster = Rc::new(Cluster::of(place, &local).await?);
        let [research, vision, studio] =
            &tenants(&World::whole(&cluster, "default").await?).await?;
        fill(research, vision, studio).await?;
        research.user_with("view").await?;
        let (plugin, kubeconfig) = (local.path("bin/kubectl-gpu"), local.path("kubeconfig"));
        let viewer = ["-n", &research.namespace, "--as", &format!("{}-view", research.namespace)];
        let admins = Page::serve(&plugin, &kubeconfig, &[]).await?;
        let tenants = research
            .eventually("the tenant's rights", async || {
                Page::serve(&plugin, &kubeconfig, &viewer).await
            })
            .await?;
        println!(
            "\nAs the admin: {}\nAs a tenant:  {}\n\nThe usage of earlier days is made up. To try the commands that the page offers:\n  \
             export KUBECONFIG={} PATH={}:$PATH\nCtrl-C ends the cluster.",
            admins.url,
            tenants.url,
            kubeconfig.display(),
            local.path("bin").display()
        );
        is_running.set(true);
        keep_busy(research, studio).await;
        Ok(())
    };
    // Once it runs, Ctrl-C is its only end.
    local
        .ended_after(work)
        .await
        .or_else(|error| if is_running.get() { Ok(()) } else { Err(error) })
}

async fn tenants(w: &World) -> Result<[World; 3]> {
    let total = |units: u32| json!({"gpu.cozystack.io/total": units});
    let research = tenant(w, None, "research", total(32)).await?;
    let vision = tenant(w, Some(&research), "vision", total(10)).await?;
    let studio = tenant(w, None, "studio", total(16)).await?;
    w.local()?.stop("controller").await?;
    let (now, dice) = (Timestamp::now(), &mut Rng::with_seed(1));
    for (tenant, claim, units) in
        [(&research, "train", 8), (&vision, "eval", 6), (&studio, "render", 6)]
    {
        let day = |day| {
            let held = dice.u32(units - 2..=units) * 86_400;
            format!(" {day}={held},{}", held / 100 * dice.u32(15..90))
        };
        let days = String::from_iter((1..now.to_zoned(TimeZone::UTC).day()).map(day));
        tenant.store_usage(now, &[format!("{CLASS} {claim} -{days}")]).await?;
    }
    w.local()?.start("controller").await?;
    Ok([research, vision, studio])
}

fn order(w: &World, name: &str, count: u32, node: &str) -> Value {
    w.claim(name, count).spec(json!({"className": CLASS, "nodeSelector": {HOSTNAME: node}}))
}

/// With units in every state that the page can show.
async fn fill(research: &World, vision: &World, studio: &World) -> Result<()> {
    for node in ["gpu-1", "gpu-2", "gpu-3", "gpu-4"] {
        research.add_node(research.node(node, 8)).await?;
    }
    research.create(research.class(CLASS)).await?;
    let week = format!("{:.0}", Timestamp::now() + Duration::from_hours(7 * 24));
    for (tenant, claim) in [
        (research, order(research, "train", 4, "gpu-1").spec(json!({"expiresAt": week}))),
        (research, lending(order(research, "desk", 4, "gpu-1"))),
        (vision, order(vision, "eval", 4, "gpu-2").spec(json!({"releaseAfterIdle": "3d"}))),
        (studio, order(studio, "render", 4, "gpu-3")),
        (studio, order(studio, "preview", 2, "gpu-4")),
        (vision, order(vision, "label", 2, "gpu-4")),
    ] {
        let (name, node) =
            (claim.name().to_owned(), claim["spec"]["nodeSelector"][HOSTNAME].text("").to_owned());
        tenant.create(claim).await?;
        tenant.claim_is(&name, "Bound", &node).await?;
    }
    research.create(research.vm("trainer").using("train")).await?;
    studio.create(studio.vm("renderer").using("render")).await?;
    let members = json!({"template": {"className": CLASS, "nodeSelector": {HOSTNAME: "gpu-3"}}});
    research.create(research.claim_set("serve", 2, 1).spec(members)).await?;
    research.set_has("serve", 2, 0).await?;
    research.lends("desk", 0).await?;
    studio
        .create(
            studio
                .raw_pod("batch", 2)
                .borrowing()
                .spec(json!({"nodeSelector": {HOSTNAME: "gpu-1"}})),
        )
        .await?;
    research.lends("desk", 2).await?;
    research.create(order(research, "pretrain", 8, "gpu-2")).await?;
    research.claim_waits("pretrain", "Capacity", &["earmarked"]).await?;
    vision.create(order(vision, "sweep", 4, "gpu-3")).await?;
    research.set_ready("gpu-4", false).await?;
    studio.claim_is("preview", "Lost", "gpu-4").await.map(drop)
}

async fn keep_busy(research: &World, studio: &World) {
    // A visitor may have deleted or changed any of these, and that must not end the demo.
    let job = studio.raw_pod("frames", 1).spec(json!({"nodeSelector": {HOSTNAME: "gpu-3"}}));
    let server = research.pod("server").on_set("serve");
    loop {
        for (tenant, pod) in [(studio, &job), (research, &server)] {
            if tenant.client.create(pod).await.is_err() {
                let _ = tenant.client.delete(&pod.key(POD)).await;
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}
