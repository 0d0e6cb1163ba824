//! Pods with a claim scheduled per second, beside pods with a claim of Kubernetes' own DRA.
//!
//! The time runs from the first create until the last pod has a node. Each pod has one GPU of its own.

use std::time::Instant;

use anyhow::{Result, ensure};
use gpuclaim_e2e::client::Answer;
use gpuclaim_e2e::harness::{Build, template};
use gpuclaim_e2e::kinds::{CLAIM, Kind, POD};
use gpuclaim_e2e::object::{Object, blank};
use serde_json::{Value, json};

use crate::row::Row;
use crate::site::{self, BACKLOG, BASELINE, CLASS_NAME, GPUS_PER_NODE, NODES, OURS, Site, each};
use crate::{Options, side_by_side};

const DRA: &str = "resource.k8s.io/v1";
const DEVICE_CLASS: Kind = Kind::cluster(DRA, "DeviceClass", "deviceclasses");
const SLICE: Kind = Kind::cluster(DRA, "ResourceSlice", "resourceslices");
const DRA_CLAIM: Kind = Kind::namespaced(DRA, "ResourceClaim", "resourceclaims");
const DRA_TEMPLATE: Kind = Kind::namespaced(DRA, "ResourceClaimTemplate", "resourceclaimtemplates");
const DRIVER: &str = "gpu.example.com";

/// Where a pod's claim comes from.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// It is created just before the pod.
    Named,
    Template,
}

pub async fn measure(options: &Options, claim: Claim) -> Result<Vec<Row>> {
    let (measure, beside, target) = match claim {
        Claim::Named => ("Pods scheduled, each with a claim", "with a DRA ResourceClaim", 1.1),
        Claim::Template => {
            ("Pods scheduled, each with a claimTemplate", "with a DRA ResourceClaimTemplate", 1.4)
        }
    };
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let both = async |site: &Site| {
            offer_devices(site).await?;
            side_by_side(run, async || ours(site, claim).await, async || dra(site, claim).await)
                .await
        };
        let (ours, dra) = Site::with(options, both).await?;
        eprintln!("pods: {ours:.0} a second, {dra:.0} {beside}");
        runs.push((ours, dra));
    }
    Ok(vec![Row::compared(measure, "/s", beside, runs).at_least(target)])
}

async fn ours(site: &Site, claim: Claim) -> Result<f64> {
    let (admin, local) = (&site.rig.admin, &site.rig.local);
    site.start_services().await?;
    let submit = async |name: &str| {
        let entry = match claim {
            Claim::Named => json!({"claim": admin.create(&site::claim(OURS, name)).await?.name()}),
            Claim::Template => template(CLASS_NAME, 1),
        };
        admin.create(&pod(OURS, name).using(&json!([entry]).to_string())).await
    };
    let rate = site.profiled("ours", rate(site, OURS, submit)).await?;
    local.stop("controller").await?;
    count(site, CLAIM, OURS, |claim| claim.phase() == "Attached").await?;
    Ok(rate)
}

/// None of our services runs meanwhile.
pub async fn dra(site: &Site, claim: Claim) -> Result<f64> {
    let admin = &site.rig.admin;
    site.stop_services().await?;
    let submit = async |name: &str| {
        let source = match claim {
            Claim::Named => {
                create(site, DRA_CLAIM, name, one_device()).await?;
                json!({"name": "gpu", "resourceClaimName": name})
            }
            Claim::Template => json!({"name": "gpu", "resourceClaimTemplateName": "gpu"}),
        };
        let mut pod = pod(BASELINE, name).spec(json!({"resourceClaims": [source]}));
        pod["spec"]["containers"][0]["resources"] = json!({"claims": [{"name": "gpu"}]});
        admin.create(&pod).await
    };
    let rate = site.profiled("DRA", rate(site, BASELINE, submit)).await?;
    count(site, DRA_CLAIM, BASELINE, |claim| claim.at("/status/allocation").is_object()).await?;
    Ok(rate)
}

pub async fn rate(
    site: &Site,
    namespace: &str,
    submit: impl AsyncFn(&str) -> Answer,
) -> Result<f64> {
    let mut scheduled = site.watch(POD, namespace).await?;
    let started = Instant::now();
    let submitted = each(BACKLOG, async |index| submit(&format!("job-{index}")).await.map(drop));
    let (_, (_, last)) = tokio::try_join!(submitted, scheduled.span(BACKLOG))?;
    Ok(BACKLOG as f64 / (last - started).as_secs_f64())
}

/// A pod that got a node without a GPU must not count.
pub async fn count(
    site: &Site,
    kind: Kind,
    namespace: &str,
    holds: fn(&Value) -> bool,
) -> Result<()> {
    let holding = site.rig.admin.list(kind, namespace).await?.into_iter().filter(holds).count();
    ensure!(holding == BACKLOG, "only {holding} {} hold a GPU for their pod", kind.plural);
    Ok(())
}

/// What a DRA driver would publish for the same nodes.
pub async fn offer_devices(site: &Site) -> Result<()> {
    let selector = json!({"cel": {"expression": format!("device.driver == '{DRIVER}'")}});
    create(site, DEVICE_CLASS, CLASS_NAME, json!({"selectors": [selector]})).await?;
    create(site, DRA_TEMPLATE, "gpu", json!({"spec": one_device()})).await?;
    let devices: Value =
        (0..GPUS_PER_NODE).map(|index| json!({"name": format!("gpu-{index}")})).collect();
    let slice = async |index| {
        let node = site::node_name(index);
        let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": DRIVER, "nodeName": node, "pool": pool, "devices": devices});
        create(site, SLICE, &node, spec).await
    };
    each(NODES, slice).await.map(drop)
}

async fn create(site: &Site, kind: Kind, name: &str, spec: Value) -> Answer {
    site.rig.admin.post(&kind.path(BASELINE), &blank(&kind.key(BASELINE, name)).spec(spec)).await
}

fn one_device() -> Value {
    json!({"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": CLASS_NAME}}]}})
}

pub fn pod(namespace: &str, name: &str) -> Value {
    blank(&POD.key(namespace, name))
        .spec(json!({"containers": [{"name": "main", "image": "registry.example/work"}]}))
}
