//! The volumes that a launcher waits for, and the one that KubeVirt adds by itself.

use serde_json::{Value, json};

use super::{KubeVirt, launcher, not_yet};
use crate::client::Answer;
use crate::kinds::{STORAGE_CLASS, VOLUME_CLAIM};
use crate::object::{Object, blank, controlled_by};

const STATE_OF: &str = "persistent-state-for";

impl KubeVirt {
    /// Whether a DataVolume of the instance binds only once a pod uses it. Fails while any volume is missing.
    pub(super) async fn waits_for_data_volumes(&self, vmi: &Value) -> Answer<bool> {
        let mut waits = false;
        for volume in vmi.items("/spec/volumes") {
            let Some(name) = launcher::volume_claim(volume) else { continue };
            let claim = self.client.read(&VOLUME_CLAIM.key(vmi.namespace(), name).path()).await?;
            waits |= volume["dataVolume"].is_object() && self.waits_for_a_pod(&claim).await?;
        }
        Ok(waits)
    }

    /// The PersistentVolumeClaim for a persistent TPM or EFI, which outlives the VMI and is in no manifest.
    pub(super) async fn persistent_state(&self, vmi: &Value) -> Answer<Option<String>> {
        let devices = ["/devices/tpm/persistent", "/firmware/bootloader/efi/persistent"];
        if devices.iter().all(|device| vmi.at("/spec/domain").at(device) != true) {
            return Ok(None);
        }
        let claims = self.client.list(VOLUME_CLAIM, vmi.namespace()).await?;
        let claim = match claims.into_iter().find(|it| it.label(STATE_OF) == Some(vmi.name())) {
            Some(claim) => claim,
            None => self.client.create(&state_claim(vmi, &self.configuration())).await?,
        };
        if claim.phase() != "Bound" && !self.waits_for_a_pod(&claim).await? {
            return Err(not_yet("the volume for the VM's state is not bound"));
        }
        Ok(Some(claim.name().to_owned()))
    }

    async fn waits_for_a_pod(&self, claim: &Value) -> Answer<bool> {
        let class = claim.text("/spec/storageClassName");
        if !claim.text("/spec/volumeName").is_empty() || class.is_empty() {
            return Ok(false);
        }
        let class = self.client.get(&STORAGE_CLASS.key("", class)).await?;
        Ok(class.is_some_and(|class| class["volumeBindingMode"] == "WaitForFirstConsumer"))
    }
}

fn state_claim(vmi: &Value, configuration: &Value) -> Value {
    let owner = Some(vmi.controller()).filter(|vm| !vm.is_null()).cloned();
    blank(&VOLUME_CLAIM.key(vmi.namespace(), "")).with(json!({
        "metadata": {
            "name": null, "generateName": format!("{STATE_OF}-{}-", vmi.name()),
            "labels": {STATE_OF: vmi.name()},
            "ownerReferences": [owner.unwrap_or_else(|| controlled_by(vmi))],
        },
        "spec": {
            "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Mi"}},
            "storageClassName": configuration["vmStateStorageClass"],
        },
    }))
}
