//! Pods that say that they belong to a gang.

use gpuclaim_api::names::{CLAIM_SET_ANNOTATION, GANG_SIZE_ANNOTATION, MAX_MEMBERS};
use serde_json::Value;

use super::view::View;
use super::{Halt, raw};
use crate::objects::{Pod, gang_size};
use crate::wait::MIXED_GROUP;

const GROUP_SIZES: [&str; 2] =
    ["kueue.x-k8s.io/pod-group-total-count", "leaderworkerset.sigs.k8s.io/size"];

/// A gang is made of pods, and each VM's pod has an owner of its own.
pub(super) fn fault_of_vm(object: &Value) -> Option<String> {
    declared_size(object).map(|_| {
        format!("The annotation {GANG_SIZE_ANNOTATION} is for pods. For VMs, create a GPUClaimSet and name it in {CLAIM_SET_ANNOTATION}")
    })
}

fn declared_size(object: &Value) -> Option<&str> {
    object["metadata"]["annotations"][GANG_SIZE_ANNOTATION].as_str()
}

/// Why a pod with our annotation cannot be in a gang.
pub(super) fn fault(view: &View<'_>, pod: &Pod, object: &Value) -> Result<Option<String>, Halt> {
    let (ledger, Some(size)) = (view.ledger, declared_size(object)) else { return Ok(None) };
    if gang_size(size).is_none() {
        let size: String = size.chars().take(40).collect();
        return Ok(Some(format!(
            "The annotation {GANG_SIZE_ANNOTATION} is {size:?}, but a gang has from 1 to {MAX_MEMBERS} members. Write the number of pods that must run together, such as \"4\""
        )));
    }
    if pod.vmi.is_some() {
        return Ok(fault_of_vm(object));
    }
    if pod.claim_set.is_some() {
        return Ok(Some(format!(
            "A pod cannot have both {GANG_SIZE_ANNOTATION}, which makes a claim set, and {CLAIM_SET_ANNOTATION}, which names one. Remove one"
        )));
    }
    let Some((gang, owner)) = pod.gang.as_ref().and_then(|it| Some((it, it.owner.as_ref()?)))
    else {
        return Ok(Some(format!(
            "The annotation {GANG_SIZE_ANNOTATION} makes a gang of the pods of one owner, and this pod has none. Put it on the pod template of a Job or the like. For pods with no owner, create a GPUClaimSet and name it in {CLAIM_SET_ANNOTATION}"
        )));
    };
    let Some(shape) = ledger.shape_of(pod) else {
        let asked = if pod.annotation.is_none() && raw::gpus(view, &pod.requests)?.is_empty() {
            "no GPU"
        } else {
            "something else"
        };
        return Ok(matches!(pod.annotation, None | Some(Ok(_))).then(|| format!(
            "Each pod of a gang must ask for GPUs of one GPUClass, by resource name or with one claimTemplate, and this pod asks for {asked}. Change that, or take {GANG_SIZE_ANNOTATION} off it and count only the pods with GPUs"
        )));
    };
    Ok(ledger.unlike_pod(pod).map(|other| {
        let (size, asked) = (other.gang.as_ref().map_or(0, |it| it.size), ledger.shape_of(other));
        let asked = asked.map_or("other GPUs".into(), |it| it.to_string());
        format!(
            "The pods of {} {} must agree on {GANG_SIZE_ANNOTATION} and on their GPUs. Pod {} has size {size} and asks for {asked}; this one has size {} and asks for {shape}. Give all the same, or delete the older pods",
            owner.kind, owner.name, other.meta.name(), gang.size
        )
    }))
}

/// For a group of Kueue or LeaderWorkerSet that cannot be booked as a whole.
pub(super) fn warning(view: &View<'_>, pod: &Pod, object: &Value) -> Option<String> {
    let size = |key| object["metadata"]["annotations"][key].as_str()?.parse::<u64>().ok();
    match &pod.gang {
        _ if pod.claim_set.is_some() || crate::objects::named_claims(pod.annotation.as_ref()).next().is_some() => None,
        Some(gang) if gang.owner.is_some() => None,
        Some(_) => (view.ledger.shape_of(pod).is_none() || view.ledger.unlike_pod(pod).is_some()).then(|| MIXED_GROUP.into()),
        None => GROUP_SIZES.into_iter().filter_map(size).find(|size| *size > MAX_MEMBERS.into()).map(|size| {
            format!("The pod's group has {size} pods, and a gang has {MAX_MEMBERS} at most. So GPUs are booked pod by pod, and some pods may run while others wait")
        }),
    }
}
