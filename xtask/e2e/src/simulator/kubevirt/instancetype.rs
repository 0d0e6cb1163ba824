//! Instancetypes. A VM keeps the one that it first saw, in a ControllerRevision, and only its VMI shows the result.

use serde_json::{Value, json};

use super::{KubeVirt, not_yet};
use crate::client::{Answer, Failure, if_unchanged};
use crate::kinds::{CLUSTER_INSTANCETYPE, CONTROLLER_REVISION, INSTANCETYPE, VM};
use crate::object::{Object, blank, controlled_by};

impl KubeVirt {
    /// The `spec` of the VM's instancetype, or null if it names none.
    pub(super) async fn instancetype_of(&self, vm: &Value) -> Answer {
        let (name, known) = (vm.text("/spec/instancetype/name"), vm.at("/status/instancetypeRef"));
        if name.is_empty() {
            return Ok(Value::Null);
        }
        if known["name"] == name {
            let key =
                CONTROLLER_REVISION.key(vm.namespace(), known.text("/controllerRevisionRef/name"));
            return Ok(self.client.read(&key.path()).await?.at("/data/spec").clone());
        }
        let is_namespaced = vm.text("/spec/instancetype/kind") == INSTANCETYPE.name;
        let kind = if is_namespaced { INSTANCETYPE } else { CLUSTER_INSTANCETYPE };
        let found = self.client.read(&kind.key(vm.namespace(), name).path()).await?;
        let revision = format!(
            "{}-{name}-v1beta1-{}-{}",
            vm.name(),
            found.uid(),
            found.at("/metadata/generation")
        );
        let data = blank(&found.key(kind)).with(json!({"spec": found["spec"]}));
        let copy = blank(&CONTROLLER_REVISION.key(vm.namespace(), &revision)).with(
            json!({"metadata": {"ownerReferences": [controlled_by(vm)]}, "revision": 0, "data": data}),
        );
        self.client.apply(&copy).await?;
        let reference =
            json!({"kind": kind.name, "name": name, "controllerRevisionRef": {"name": revision}});
        let patch = if_unchanged(vm, json!({"status": {"instancetypeRef": reference}}));
        self.client.patch_status(&vm.key(VM), patch).await?;
        Err(not_yet("the VM has changed"))
    }
}

/// A VM's template with its instancetype's `spec` filled in. What both set is a conflict.
pub fn apply(instancetype: &Value, template: &Value) -> Answer {
    const FIELDS: [(&str, &str); 10] = [
        ("/cpu/guest", "/spec/domain/cpu/sockets"),
        ("/cpu/model", "/spec/domain/cpu/model"),
        ("/cpu/dedicatedCPUPlacement", "/spec/domain/cpu/dedicatedCpuPlacement"),
        ("/memory/guest", "/spec/domain/memory/guest"),
        ("/memory/hugepages", "/spec/domain/memory/hugepages"),
        ("/gpus", "/spec/domain/devices/gpus"),
        ("/hostDevices", "/spec/domain/devices/hostDevices"),
        ("/launchSecurity", "/spec/domain/launchSecurity"),
        ("/nodeSelector", "/spec/nodeSelector"),
        ("/schedulerName", "/spec/schedulerName"),
    ];
    let conflict = |field: &str| Failure {
        code: 422,
        message: format!("VM field {field} conflicts with selected instance type"),
    };
    let mut template = template.clone();
    for (from, to) in FIELDS.into_iter().filter(|(from, _)| !instancetype.at(from).is_null()) {
        if !template.at(to).is_null() {
            return Err(conflict(to));
        }
        let steps = to.rsplit('/').filter(|step| !step.is_empty());
        template = template
            .with(steps.fold(instancetype.at(from).clone(), |inner, step| json!({step: inner})));
    }
    for (key, value) in instancetype.entries("/annotations") {
        if template.annotation(key).is_some_and(|own| value != own) {
            return Err(conflict(key));
        }
        template = template.with(json!({"metadata": {"annotations": {key: value}}}));
    }
    Ok(template)
}
