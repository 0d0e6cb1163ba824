//! The VirtualMachinePool controller: keeps the VMs `<pool>-<i>`, and restarts them when its template changes.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::{KubeVirt, not_yet};
use crate::client::Answer;
use crate::kinds::{VM, VMI};
use crate::object::{Object, blank, controlled_by};

const REVISION: &str = "kubevirt.io/vm-pool-revision-name";

impl KubeVirt {
    pub(super) async fn sync_pool(&self, pool: &Value) -> Answer<()> {
        if pool.is_deleting() {
            return Ok(());
        }
        let replicas = pool.at("/spec/replicas").as_u64().unwrap_or(1).min(1000);
        let wanted: Vec<_> = (0..replicas).map(|index| member(pool, index)).collect();
        let present = self.mirror.read().list(VM, pool.namespace());
        for vm in present.iter().filter(|vm| vm.controller()["uid"] == pool.uid()) {
            if wanted.iter().all(|member| member.name() != vm.name()) {
                self.delete(VM, vm).await?;
            }
        }
        for member in &wanted {
            match present.iter().find(|vm| vm.name() == member.name()) {
                Some(vm) if vm.controller()["uid"] == pool.uid() => {
                    self.update_member(vm, member).await?;
                }
                Some(_) => return Err(not_yet("another VM has the name")),
                None => drop(self.client.create(member).await?),
            }
        }
        Ok(())
    }

    async fn update_member(&self, vm: &Value, wanted: &Value) -> Answer<()> {
        if vm.label(REVISION) != wanted.label(REVISION) {
            let mut updated = vm.clone().with(json!({"metadata": wanted["metadata"]}));
            updated["spec"] = wanted["spec"].clone();
            return self.replace(VM, &updated).await;
        }
        match self.mirror.get(&vm.key(VMI)) {
            Some(vmi) if vmi.label(REVISION) != wanted.label(REVISION) => {
                self.delete(VMI, &vmi).await
            }
            _ => Ok(()),
        }
    }
}

fn member(pool: &Value, index: u64) -> Value {
    let template = pool.at("/spec/virtualMachineTemplate");
    let mut hasher = DefaultHasher::new();
    template.hash(&mut hasher);
    let revision = json!({"metadata": {"labels": {REVISION: format!("{:x}", hasher.finish())}}});
    template
        .clone()
        .with(blank(&VM.key(pool.namespace(), &format!("{}-{index}", pool.name()))))
        .with(json!({"metadata": {"ownerReferences": [controlled_by(pool)]}, "spec": {"template": revision}}))
        .with(revision)
}
