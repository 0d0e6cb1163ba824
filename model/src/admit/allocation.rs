//! The guard: judges an allocation of DRA GPUs that somebody other than our controller writes.

use std::collections::BTreeSet;

use super::view::View;
use super::{Halt, Submission, Verdict, parse};
use crate::ledger::{Limit, Link};
use crate::objects::{
    Class, DELETE_PROTECTION, DeviceId, Inventory, Key, Kind, Name, Node, ResourceClaim, Slice,
};
use crate::words::capital;
use crate::{RawResourceNames, Read};
use gpuclaim_api::names::CLAIMS_ANNOTATION;

pub(super) fn validate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let ledger = view.ledger;
    let (new, old) =
        (parse::<ResourceClaim>(submission.object)?, submission.old::<ResourceClaim>()?);
    let gpus = Vec::from_iter(
        new.devices.iter().filter(|it| ledger.rules.dra_drivers.contains(it.driver.as_str())),
    );
    let Some(old) = old.filter(|old| !old.is_allocated && !gpus.is_empty()) else {
        return Ok(Verdict::default());
    };
    // The controller finds the allocations that are on their way by this finalizer.
    if !old.has_finalizer(DELETE_PROTECTION) {
        return Ok(Verdict::refuse(format!(
            "A ResourceClaim gets GPUs only once it has the finalizer {DELETE_PROTECTION}. Add that first, as kube-scheduler does when it tries again"
        )));
    }

    let slices =
        gpus.iter().flat_map(|it| ledger.store.linked::<Slice>(Link::InPool(it.pool_key())));
    let nodes: BTreeSet<_> = slices.filter_map(|it| it.node.as_ref()).chain(&new.node).collect();
    let keys = Vec::from_iter(nodes.iter().map(|node| Key::cluster((*node).clone())));
    view.fetch(keys.iter().map(|key| Read::one(Kind::Inventory, key)))?;
    if view.live.has_failure() {
        return Ok(Verdict::refuse(
            "gpuclaim could not read which devices are reserved. The scheduler tries again by itself",
        ));
    }
    let fence =
        || keys.iter().filter_map(|key| view.get::<Inventory>(key)).flat_map(|it| &it.fence);
    if let Some(DeviceId { pool, device, .. }) =
        gpus.iter().find(|id| fence().any(|entry| entry.covers(id)))
    {
        return Ok(Verdict::refuse(format!(
            "Device {device} of {pool} is reserved by a GPUClaim. The scheduler tries again by itself, with the devices that are left"
        )));
    }
    let refusal = nodes.into_iter().find_map(|node| needs_a_claim(view, node, &gpus));
    Ok(refusal.map_or_else(Verdict::default, Verdict::refuse))
}

/// Claimless DRA workloads pass neither our queue nor a budget, so they are refused where either must hold.
fn needs_a_claim(view: &View<'_>, node: &Name, gpus: &[&DeviceId]) -> Option<String> {
    let (ledger, setting) = (view.ledger, view.ledger.rules.raw_resource_names);
    if setting == RawResourceNames::Allowed || ledger.rules.exempts(&view.namespace) {
        return None;
    }
    let (labels, devices) = (&ledger.store.named::<Node>(node)?.labels, ledger.devices_on(node));
    let asked = Vec::from_iter(gpus.iter().filter_map(|id| devices.get(id)));
    let offers = |class: &&Class| {
        class.spec.selector.selects(labels)
            && class.spec.dra.iter().any(|it| asked.iter().any(|device| it.selects(device)))
    };
    ledger.all::<Class>().filter(offers).find_map(|class| {
        let name = class.name();
        let limits_it = |id: &_| {
            let limits = [Limit::Total, Limit::Class(name.clone())];
            ledger.terms(id).is_some_and(|terms| limits.iter().any(|it| terms.limits.contains_key(it)))
        };
        let why = match setting {
            RawResourceNames::Forbidden => "This cluster forbids that".into(),
            _ => format!("{} limits that class", capital(ledger.budgets_containing(&view.namespace).into_iter().find(limits_it)?)),
        };
        Some(format!(
            "The ResourceClaim would take devices of GPUClass {name} with no GPUClaim. {why}. Give the pod or VM the annotation {CLAIMS_ANNOTATION}: '[{{\"claimTemplate\": {{\"className\": \"{name}\", \"count\": {}}}}}]' in place of its own request for them",
            gpus.len()
        ))
    })
}
