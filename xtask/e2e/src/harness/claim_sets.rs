//! What scenarios do with claim sets and gangs.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Build, World, is_of};
use crate::kinds::{CLAIM, CLAIM_SET, DEPLOYMENT, POD};
use crate::object::{Object, blank};

impl World {
    /// Of the class `gpu`, and `AllOrNothing`.
    pub fn claim_set(&self, name: &str, replicas: u32, count: u32) -> Value {
        let template = json!({"className": self.name("gpu"), "count": count});
        blank(&self.key(CLAIM_SET, name)).spec(json!({"replicas": replicas, "template": template}))
    }

    /// Waits until a claim set says that so many members hold their units, and so many are in use.
    pub async fn set_has(&self, name: &str, held: u32, in_use: u32) -> Result<Value> {
        let has = |set: &Value| set.at("/status/held") == held && set.at("/status/inUse") == in_use;
        self.until(
            &self.key(CLAIM_SET, name),
            &format!("with {held} held and {in_use} in use"),
            has,
        )
        .await
    }

    /// Waits until a claim set waits for `reason`, with a message that has all of `words`.
    pub async fn set_waits(&self, name: &str, reason: &str, words: &[&str]) -> Result<Value> {
        self.condition_says(&self.key(CLAIM_SET, name), "Waiting", reason, words).await
    }

    /// The nodes on which this world's claims hold units, with repeats and in order.
    pub async fn homes(&self) -> Result<Vec<String>> {
        let claims = self.list(CLAIM).await?;
        let held = claims.iter().filter(|claim| ["Bound", "Attached"].contains(&claim.phase()));
        let mut nodes: Vec<_> = held.map(|claim| claim.node().to_owned()).collect();
        nodes.sort();
        Ok(nodes)
    }

    /// Waits until exactly so many pods of that workload run, and returns them.
    pub async fn pods_run(&self, name: &str, count: usize) -> Result<Vec<Value>> {
        self.eventually(&format!("{count} pods of {name} running"), async || {
            let mut pods = self.list(POD).await?;
            pods.retain(|pod| is_of(pod, name) && pod.phase() == "Running");
            ensure!(pods.len() == count, "there are {}", pods.len());
            Ok(pods)
        })
        .await
    }

    /// Gives a Deployment's pods a new label.
    pub async fn begin_rollout(&self, name: &str, version: &str) -> Result<()> {
        let template = json!({}).labelled(json!({"version": version}));
        self.patch(&self.key(DEPLOYMENT, name), json!({"spec": {"template": template}}))
            .await
            .map(drop)
    }

    /// Waits until all pods of a Deployment are of its present template, and ready.
    pub async fn rolled_out(&self, name: &str) -> Result<()> {
        let is_done = |it: &Value| {
            it.at("/status/observedGeneration") == it.at("/metadata/generation")
                && ["replicas", "updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|field| it["status"][field] == it["spec"]["replicas"])
        };
        self.until(&self.key(DEPLOYMENT, name), "rolled out", is_done).await.map(drop)
    }
}
