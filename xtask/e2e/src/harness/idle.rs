//! What scenarios do with placeholders and loans.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Build, World};
use crate::SYSTEM_NAMESPACE;
use crate::kinds::{CLAIM, CLASS, POD};
use crate::object::Object;

impl World {
    /// Gives the class `gpu` placeholders with so much memory for each unit.
    pub async fn back_with(&self, memory: &str) -> Result<()> {
        let each = json!({"cpu": 1, "memory": memory});
        let patch = json!({"spec": {"placeholder": {"resourcesPerUnit": each}}});
        self.patch(&self.key(CLASS, "gpu"), patch).await.map(drop)
    }

    async fn placeholders(&self, claim: &str) -> Result<Vec<Value>> {
        let mut pods = self.cluster.admin.list(POD, SYSTEM_NAMESPACE).await?;
        let start = format!("{}/{claim}/", self.namespace);
        pods.retain(|pod| {
            pod.annotation("gpu.cozystack.io/held-for").is_some_and(|it| it.starts_with(&start))
        });
        Ok(pods)
    }

    /// Waits until a claim has one placeholder, and that `holds`.
    pub async fn placeholder_is(
        &self,
        claim: &str,
        what: &str,
        holds: fn(&Value) -> bool,
    ) -> Result<Value> {
        self.eventually(&format!("the placeholder of {claim} {what}"), async || {
            let mut pods = self.placeholders(claim).await?;
            ensure!(pods.len() == 1, "it has {}", pods.len());
            pods.pop().filter(holds).context("it is not")
        })
        .await
    }

    pub async fn placeholder_runs(&self, claim: &str, node: &str) -> Result<Value> {
        self.claim_is(claim, "Bound", node).await?;
        let runs = |pod: &Value| pod.phase() == "Running" && !pod.is_deleting();
        let pod = self.placeholder_is(claim, "running", runs).await?;
        ensure!(pod.node() == self.name(node), "it runs on {}", pod.node());
        Ok(pod)
    }

    pub async fn no_placeholder(&self, claim: &str) -> Result<()> {
        self.eventually(&format!("{claim} without a placeholder"), async || {
            ensure!(self.placeholders(claim).await?.is_empty(), "it has one");
            Ok(())
        })
        .await
    }

    /// Waits until a claim's `ResourcesHeld` has this reason, and a message with all of `words`.
    pub async fn resources_are(&self, claim: &str, reason: &str, words: &[&str]) -> Result<Value> {
        self.condition_says(&self.key(CLAIM, claim), "ResourcesHeld", reason, words).await
    }

    /// Waits until a claim offers its units, and so many of them are borrowed.
    pub async fn lends(&self, claim: &str, units: u32) -> Result<Value> {
        let lends = |claim: &Value| claim.at("/status/lentCount") == units;
        self.until(&self.key(CLAIM, claim), &format!("lending {units}"), lends).await
    }
}

pub fn lending(claim: Value) -> Value {
    claim.spec(json!({"whenIdle": "Lend"}))
}

/// Whether the node has the annotation of either autoscaler.
pub fn is_protected(node: &Value) -> bool {
    let keys =
        ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
    keys.iter().any(|key| node.annotation(key).is_some())
}
