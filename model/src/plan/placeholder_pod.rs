//! What a placeholder pod looks like.

use std::collections::BTreeMap;

use gpuclaim_api::names::{
    EXCLUDE_FROM_BACKUP_LABEL, HELD_FOR_ANNOTATION, PLACEHOLDER_LABEL, PLACEHOLDER_NAME,
};
use serde_json::{Value, json};

use crate::objects::{CPU, Claim, Class, Key, Kind, Name, Requirement, digest};
use crate::rules::Rules;

/// That of the image.
const USER: u32 = 65532;

/// For an idle claim it is pinned to the claim's node, and waits there for room like any pod. For one that waits it names a
/// scheduler that does not exist, and selects by labels, since Karpenter skips a pod that names a node.
pub(super) fn spec(rules: &Rules, class: &Class, claim: &Claim) -> Value {
    let mut load =
        class.spec.placeholder.as_ref().map(|each| each.times(claim.units())).unwrap_or_default();
    if !class.is_dra() {
        load.add(&class.spec.resource, claim.units());
    }
    let amounts = || {
        load.iter().map(|(name, amount)| {
            (name, format!("{amount}{}", if *name == CPU { "m" } else { "" }))
        })
    };
    // Devices and huge pages must have a limit, and the others need none.
    let limits = amounts().filter(|(name, _)| name.contains('/') || name.starts_with("hugepages-"));
    let mut spec = json!({
        "containers": [{
            "name": "placeholder",
            "image": rules.placeholder_image,
            "args": ["--placeholder"],
            "resources": {"requests": BTreeMap::from_iter(amounts()), "limits": BTreeMap::from_iter(limits)},
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        }],
        "securityContext": {"runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "seccompProfile": {"type": "RuntimeDefault"}},
        "imagePullSecrets": Value::from_iter(rules.image_pull_secrets.iter().map(|name| json!({"name": name}))),
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "priorityClassName": PLACEHOLDER_NAME,
        "terminationGracePeriodSeconds": 1,
        "tolerations": Vec::from_iter(class.spec.tolerations.iter().chain(claim.tolerations())),
    });
    if let Some(node) = claim.home() {
        let required = json!({"nodeSelectorTerms": [{"matchFields": [Requirement::pin(node)]}]});
        spec["affinity"] =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    } else {
        let own = claim.needs.iter().flat_map(|needs| needs.selector.iter());
        spec["nodeSelector"] =
            json!(BTreeMap::from_iter(own.chain(class.spec.selector.iter()).cloned()));
        spec["schedulerName"] = PLACEHOLDER_NAME.into();
    }
    spec
}

pub(super) fn digest_of(spec: &Value) -> Name {
    digest(&spec.to_string())
}

/// `kubectl drain` asks for `--force` for a pod that has no controller, and a claim in another namespace cannot be one.
pub(super) fn pod(key: &Key, class: &Class, claim: &Claim, spec: &Value) -> Value {
    let owner = Kind::Class.endpoint();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": key.namespace,
            "name": key.name,
            "labels": {PLACEHOLDER_LABEL: digest_of(spec), EXCLUDE_FROM_BACKUP_LABEL: "true"},
            "annotations": {HELD_FOR_ANNOTATION: format!("{}/{}", claim.meta.key, claim.meta.uid)},
            "ownerReferences": [{"apiVersion": owner.api_version(), "kind": owner.kind, "name": class.name(), "uid": class.meta.uid, "controller": true}],
        },
        "spec": spec,
    })
}
