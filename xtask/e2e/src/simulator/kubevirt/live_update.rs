//! Which edits of a VM reach its VMI. None of them reaches a launcher that exists.

use serde_json::{Value, json};

use super::{KubeVirt, VM_GENERATION, instancetype};
use crate::client::Answer;
use crate::kinds::{VM, VMI};
use crate::object::Object;

const LIVE_FIELDS: [&str; 3] = ["nodeSelector", "affinity", "tolerations"];

impl KubeVirt {
    pub(super) async fn update_instance(
        &self,
        vm: &Value,
        vmi: &Value,
        instancetype: &Value,
    ) -> Answer<()> {
        let Some(original) = self.template_of(vmi).filter(|_| !vmi.is_deleting()) else {
            return Ok(());
        };
        let (template, mut updated) = (vm.at("/spec/template"), vmi.clone());
        if *template == original {
            let generation = vm.at("/metadata/generation").to_string();
            updated =
                updated.with(json!({"metadata": {"annotations": {VM_GENERATION: generation}}}));
        }
        if self.updates_live() && !self.needs_restart(vm, vmi) {
            let wanted = instancetype::apply(instancetype, template)?;
            for field in LIVE_FIELDS {
                updated = updated
                    .with(json!({"spec": {field: null}}))
                    .with(json!({"spec": {field: wanted["spec"][field]}}));
            }
        }
        if updated == *vmi { Ok(()) } else { self.replace(VMI, &updated).await }
    }

    /// Whether the template's `spec` has changed in a way that cannot reach the VMI.
    pub(super) fn needs_restart(&self, vm: &Value, vmi: &Value) -> bool {
        let live_fields = if self.updates_live() { &LIVE_FIELDS[..] } else { &[] };
        let fixed_part = |template: &Value| {
            let removals = live_fields.iter().map(|field| (*field, Value::Null));
            template["spec"].clone().with(removals.collect())
        };
        self.template_of(vmi)
            .is_some_and(|original| fixed_part(&original) != fixed_part(vm.at("/spec/template")))
    }

    fn updates_live(&self) -> bool {
        self.configuration()["vmRolloutStrategy"] != "Stage"
    }

    /// `None` for a VMI that is older than this process.
    fn template_of(&self, vmi: &Value) -> Option<Value> {
        let memory = self.memory();
        let (uid, template) = memory.started_from.get(&vmi.key(VM))?;
        (uid == vmi.uid()).then(|| template.clone())
    }
}
