//! What a drain does to a running VM: it is evicted, it migrates, or its eviction is refused for as long as it runs.

use serde_json::{Value, json};

use super::{KubeVirt, migration};
use crate::client::Answer;
use crate::kinds::{DISRUPTION_BUDGET, MIGRATION, NODE};
use crate::object::{Object, blank, controlled_by};

pub fn is_cordoned(node: &Value) -> bool {
    node.at("/spec/unschedulable") == true
}

impl KubeVirt {
    pub(super) fn default_eviction_strategy(&self) -> String {
        self.configuration()["evictionStrategy"].as_str().unwrap_or("None").to_owned()
    }

    fn migrates_instead_of_stopping(&self, vmi: &Value) -> bool {
        let default = self.default_eviction_strategy();
        match vmi.at("/spec/evictionStrategy").as_str().unwrap_or(&default) {
            "LiveMigrate" => true,
            "LiveMigrateIfPossible" => {
                migration::live_migratable(vmi, &self.configuration())["status"] == "True"
            }
            _ => false,
        }
    }

    /// Evictions then get 429, as they do from the real webhook, and `kubectl drain` tries for ever.
    pub(super) async fn guard_against_eviction(&self, vmi: &Value) -> Answer<()> {
        if !self.migrates_instead_of_stopping(vmi) {
            return Ok(());
        }
        let name = format!("kubevirt-disruption-budget-{}", vmi.uid());
        let budget = blank(&DISRUPTION_BUDGET.key(vmi.namespace(), &name)).with(json!({
            "metadata": {"ownerReferences": [controlled_by(vmi)]},
            // During a migration there are two launchers, and neither may go.
            "spec": {"minAvailable": 2, "selector": {"matchLabels": {"kubevirt.io/created-by": vmi.uid()}}},
        }));
        self.client.apply(&budget).await.map(drop)
    }

    /// Migrates the VMI off a cordoned node, if it should and can.
    pub(super) async fn evacuate(&self, vmi: &Value) -> Answer<()> {
        let node = self.mirror.get(&NODE.key("", vmi.node()));
        if !node.is_some_and(|node| is_cordoned(&node))
            || !vmi.is("LiveMigratable")
            || !self.migrates_instead_of_stopping(vmi)
        {
            return Ok(());
        }
        // One name for each stay on a node, so that a second call starts no second migration.
        let stay = vmi.at("/status/migrationState/migrationUid").as_str().unwrap_or(vmi.uid());
        let migration =
            blank(&MIGRATION.key(vmi.namespace(), &format!("kubevirt-evacuation-{stay}")));
        self.client.apply(&migration.with(json!({"spec": {"vmiName": vmi.name()}}))).await.map(drop)
    }
}
