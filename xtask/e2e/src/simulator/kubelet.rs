//! Every node's kubelet: admits, runs and ends the pods bound to a Ready node. A node that is not Ready does nothing.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::queue::Queue;
use super::{EXIT_CODE, NOT_RESERVED, Nodes, SLOW_STOP, driver};
use crate::client::{Answer, Client, if_unchanged};
use crate::kinds::{Key, NODE, POD};
use crate::mirror::{Change, Mirror, Objects};
use crate::object::{Amounts, Object, now, requests};

const NOT_READY: &str = "node.kubernetes.io/not-ready";

pub struct Kubelet {
    client: Client,
    mirror: Arc<Mirror>,
    queue: Queue,
    nodes: Nodes,
    /// Pods, by key and UID, that were let in but that the mirror may not show as Running yet.
    starting: Mutex<HashSet<(Key, String)>>,
}

/// The nodes and pods to look at after a change.
pub fn affected(objects: &Objects, change: &Change) -> Vec<Key> {
    let mut keys = Vec::new();
    if change.key.kind == NODE {
        keys.push(change.key.clone());
        if !change.old.as_ref().is_some_and(|node| node.is("Ready")) {
            keys.extend(objects.pods_on(&change.key.name).iter().map(|pod| pod.key(POD)));
        }
    } else if change.key.kind == POD && change.versions().any(|pod| !pod.node().is_empty()) {
        keys.push(change.key.clone());
    }
    keys
}

impl Kubelet {
    pub fn new(client: &Client, mirror: &Arc<Mirror>, queue: &Queue, nodes: Nodes) -> Self {
        Self {
            client: client.clone(),
            mirror: mirror.clone(),
            queue: queue.clone(),
            nodes,
            starting: Mutex::default(),
        }
    }

    fn served_node(&self, name: &str) -> Option<Arc<Value>> {
        let node = self.mirror.get(&NODE.key("", name))?;
        let is_real = !node.text("/status/nodeInfo/kubeletVersion").is_empty();
        (self.nodes == Nodes::All || !is_real).then_some(node)
    }

    /// Keeps the `not-ready` taint in step with the Ready condition, as the node lifecycle controller would.
    pub async fn sync_node(&self, key: &Key) -> Answer<()> {
        let Some(node) = self.served_node(&key.name) else { return Ok(()) };
        let (ours, mut taints): (Vec<_>, Vec<_>) =
            node.items("/spec/taints").iter().cloned().partition(|taint| taint["key"] == NOT_READY);
        if ours.is_empty() == node.is("Ready") {
            return Ok(());
        }
        if ours.is_empty() {
            taints.push(json!({"key": NOT_READY, "effect": "NoSchedule"}));
        }
        self.client
            .patch(key, if_unchanged(&node, json!({"spec": {"taints": taints}})))
            .await
            .map(drop)
    }

    pub async fn sync_pod(&self, key: &Key) -> Answer<()> {
        let pod = self.mirror.get(key);
        let pending = pod.as_ref().filter(|pod| pod.phase() == "Pending").map(|pod| pod.uid());
        self.starting().retain(|(other, uid)| other != key || Some(uid.as_str()) == pending);

        let Some(pod) = pod else { return Ok(()) };
        let Some(node) = self.served_node(pod.node()).filter(|node| node.is("Ready")) else {
            return Ok(());
        };
        if let Some(left) = time_to_stop(&pod) {
            self.queue.push_after(key.clone(), left);
            return Ok(());
        }
        let exit_code = pod.annotation(EXIT_CODE).and_then(|code| code.parse().ok());
        let status = if pod.is_deleting() {
            // A finalizer keeps the object, and its holder (the Job controller, say) waits for a final phase.
            if pod.has_ended() || pod.items("/metadata/finalizers").is_empty() {
                return self.finish_deletion(&pod).await;
            }
            ended(&pod, 143)
        } else if pod.has_ended() {
            if !pod.is("Ready") {
                return Ok(());
            }
            ended(&pod, i32::from(pod.phase() == "Failed"))
        } else if pod.phase() == "Running" {
            let Some(exit_code) = exit_code else { return Ok(()) };
            ended(&pod, exit_code)
        } else if is_pinned_elsewhere(&pod) {
            let message = "Pod was rejected: Predicate NodeAffinity failed";
            json!({"phase": "Failed", "reason": "NodeAffinity", "message": message})
        } else if let Some(claim) = self.unreserved_claim(&pod).await? {
            // A real kubelet would try again for ever. A failure cannot be overlooked.
            let message = format!("The pod is not in the reservedFor of {claim}");
            json!({"phase": "Failed", "reason": NOT_RESERVED, "message": message})
        } else if let Err(message) = self.admit(&node, &pod) {
            tracing::warn!(%key, message, "pod rejected");
            json!({"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message})
        } else {
            running(&pod)
        };
        self.client.patch_status(key, if_unchanged(&pod, json!({"status": status}))).await.map(drop)
    }

    async fn unreserved_claim(&self, pod: &Value) -> Answer<Option<Key>> {
        for key in driver::resource_claims(pod) {
            let claim = self.client.get(&key).await?.unwrap_or_default();
            if claim.items("/status/reservedFor").iter().all(|entry| entry["uid"] != pod.uid()) {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    async fn finish_deletion(&self, pod: &Value) -> Answer<()> {
        if pod.at("/metadata/deletionGracePeriodSeconds") == 0
            && !pod.items("/metadata/finalizers").is_empty()
        {
            return Ok(());
        }
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}});
        self.client.delete_with(&pod.key(POD), options).await
    }

    fn starting(&self) -> MutexGuard<'_, HashSet<(Key, String)>> {
        self.starting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn admit(&self, node: &Value, pod: &Value) -> Result<(), String> {
        let mut starting = self.starting();
        let identity = |pod: &Value| (pod.key(POD), pod.uid().to_owned());
        if starting.contains(&identity(pod)) {
            return Ok(());
        }
        let mut left = node.amounts("/status/allocatable");
        for other in self.mirror.read().pods_on(node.name()) {
            if other.phase() == "Running"
                || (!other.has_ended() && starting.contains(&identity(&other)))
            {
                subtract(&mut left, &requests(&other));
            }
        }
        let of_dra = pod.items("/status/extendedResourceClaimStatus/requestMappings");
        for (name, wanted) in requests(pod)
            .into_iter()
            .filter(|(name, _)| of_dra.iter().all(|it| it["resourceName"] != *name))
        {
            let available = left.get(&name).copied().unwrap_or_default().max(0);
            if wanted > available {
                let [wanted, available] = [wanted, available].map(|amount| amount as f64 / 1000.0);
                return Err(format!(
                    "Pod was rejected: {name} requested: {wanted}, available: {available}"
                ));
            }
        }
        starting.insert(identity(pod));
        Ok(())
    }
}

/// For how much longer a deleted pod runs. The API server has rounded its deadline down to a second.
fn time_to_stop(pod: &Value) -> Option<Duration> {
    pod.annotation(SLOW_STOP).filter(|_| pod.phase() == "Running")?;
    let deadline: Timestamp = pod.text("/metadata/deletionTimestamp").parse().ok()?;
    (deadline + Duration::from_secs(1)).duration_since(Timestamp::now()).try_into().ok()
}

/// Kubelet checks a pod's node affinity again, whoever bound it. Of that check, this is the part about node names.
fn is_pinned_elsewhere(pod: &Value) -> bool {
    let terms = pod.items(
        "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms",
    );
    let fails =
        |field: &Value| (field["operator"] == "In") != (field.text("/values/0") == pod.node());
    !terms.is_empty() && terms.iter().all(|term| term.items("/matchFields").iter().any(fails))
}

fn subtract(left: &mut Amounts, taken: &Amounts) {
    for (name, amount) in left {
        *amount = amount.saturating_sub(taken.get(name).copied().unwrap_or_default());
    }
}

fn running(pod: &Value) -> Value {
    let gates = pod.items("/spec/readinessGates").iter().map(|gate| gate.text("/conditionType"));
    let conditions = ["Initialized", "ContainersReady", "Ready"].into_iter().chain(gates);
    let conditions: Vec<_> = conditions
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now()}))
        .collect();
    let containers = containers(pod, true, &json!({"running": {"startedAt": now()}}));
    containers.with(json!({"phase": "Running", "startTime": now(), "conditions": conditions}))
}

fn ended(pod: &Value, exit_code: i32) -> Value {
    let (phase, reason) =
        if exit_code == 0 { ("Succeeded", "Completed") } else { ("Failed", "Error") };
    let conditions = ["ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "False", "reason": "PodCompleted", "lastTransitionTime": now()}));
    let state =
        json!({"terminated": {"exitCode": exit_code, "reason": reason, "finishedAt": now()}});
    containers(pod, false, &state).with(json!({"phase": phase, "conditions": conditions}))
}

/// The part of a pod's status about its containers and sidecars.
fn containers(pod: &Value, ready: bool, state: &Value) -> Value {
    let status = |container: &Value| {
        json!({
            "name": container["name"], "image": container["image"], "imageID": "",
            "ready": ready, "started": ready, "restartCount": 0, "state": state,
        })
    };
    let sidecars =
        pod.items("/spec/initContainers").iter().filter(|it| it["restartPolicy"] == "Always");
    json!({
        "containerStatuses": pod.items("/spec/containers").iter().map(status).collect::<Value>(),
        "initContainerStatuses": sidecars.map(status).collect::<Value>(),
    })
}
