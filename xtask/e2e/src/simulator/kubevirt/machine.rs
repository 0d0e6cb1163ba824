//! The VirtualMachine controller: starts and stops instances as the run strategy and state change requests say.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{KubeVirt, MACHINE_FINALIZER, difference, not_yet};
use crate::client::{Answer, if_unchanged};
use crate::kinds::{VM, VMI};
use crate::object::{Object, blank, controlled_by};

pub(super) struct Crashes {
    count: u32,
    last_uid: String,
    last_at: Instant,
}

impl KubeVirt {
    pub(super) async fn sync_machine(&self, vm: &Value) -> Answer<()> {
        let vmi = self.mirror.get(&vm.key(VMI)).filter(|vmi| vmi.controller()["uid"] == vm.uid());
        let vmi = vmi.as_deref();
        if vm.is_deleting() {
            return match vmi {
                Some(vmi)
                    if vmi.has_ended()
                        && self.set_finalizer(VMI, vmi, MACHINE_FINALIZER, false).await? =>
                {
                    Ok(())
                }
                Some(vmi) => self.delete(VMI, vmi).await,
                None => self.set_finalizer(VM, vm, MACHINE_FINALIZER, false).await.map(drop),
            };
        }
        if self.set_finalizer(VM, vm, MACHINE_FINALIZER, true).await? {
            return Ok(());
        }

        let strategy = run_strategy(vm);
        let mut requests = vm.items("/status/stateChangeRequests").to_vec();
        let request =
            requests.first().map(|request| request.text("/action").to_owned()).unwrap_or_default();
        let mut started = Ok(());
        match vmi {
            Some(vmi) => {
                self.count_crash(vm, vmi);
                let replaced = vmi.has_ended()
                    && (matches!(strategy, "Always" | "RerunOnFailure") || request == "Start");
                if strategy == "Halted" || request == "Stop" || replaced {
                    self.delete(VMI, vmi).await?;
                } else if request == "Start" && !vmi.is_deleting() && !vmi.has_ended() {
                    requests.remove(0);
                }
                let unseen_failure =
                    vmi.phase() == "Failed" && vmi.has_finalizer(MACHINE_FINALIZER);
                if strategy == "RerunOnFailure" && unseen_failure && requests.is_empty() {
                    requests.push(json!({"action": "Start"}));
                }
            }
            None if !request.is_empty() && (request != "Start" || strategy == "Halted") => {
                drop(requests.remove(0))
            }
            None => {
                // `RerunOnFailure` starts once when it is chosen; after that, only a failure asks for another run.
                let newly_chosen =
                    strategy == "RerunOnFailure" && vm.text("/status/runStrategy") != strategy;
                if matches!(strategy, "Always" | "Once") || newly_chosen || request == "Start" {
                    started = self.start_instance(vm).await;
                }
            }
        }

        let mut conditions = vec![
            json!({"type": "Ready", "status": if is_running(vmi) { "True" } else { "False" }}),
        ];
        if let Err(failure) = &started
            && !failure.is_stale()
        {
            let message = format!("Failure while starting VMI: {}", failure.message);
            conditions.push(self.failed_create(vm, "Failure", "True", message).await);
        }
        let status = json!({
            "conditions": conditions,
            "created": vmi.map(|_| true),
            "ready": is_running(vmi).then_some(true),
            "printableStatus": printable_status(vmi, started.is_err()),
            "runStrategy": if started.is_ok() { json!(strategy) } else { vm.at("/status/runStrategy").clone() },
            "stateChangeRequests": (!requests.is_empty()).then_some(requests),
        });
        if let Some(status) = difference(&vm["status"], status) {
            self.client
                .patch_status(&vm.key(VM), if_unchanged(vm, json!({"status": status})))
                .await?;
        }
        // Only now may the instance go: what its end means is on record.
        if let Some(vmi) = vmi.filter(|vmi| vmi.has_ended()) {
            self.set_finalizer(VMI, vmi, MACHINE_FINALIZER, false).await?;
        }
        started
    }

    async fn start_instance(&self, vm: &Value) -> Answer<()> {
        let backoff = |crashes: &Crashes| Duration::from_millis(200) * crashes.count.min(7).pow(2);
        if self
            .memory()
            .crashes
            .get(&vm.key(VM))
            .is_some_and(|crashes| crashes.last_at.elapsed() < backoff(crashes))
        {
            return Err(not_yet("backing off after a failed start"));
        }
        let template = vm.at("/spec/template");
        let defaults =
            json!({"spec": {"architecture": "amd64", "domain": {"machine": {"type": "q35"}}}});
        let vmi = blank(&vm.key(VMI)).with(defaults).with(json!({
            "metadata": {
                "labels": template.at("/metadata/labels"),
                "annotations": template.at("/metadata/annotations"),
                "finalizers": [MACHINE_FINALIZER],
                "ownerReferences": [controlled_by(vm)],
            },
            "spec": template["spec"],
        }));
        let generation = vm.at("/metadata/generation").to_string();
        let vmi = vmi
            .with(json!({"metadata": {"annotations": {"kubevirt.io/vm-generation": generation}}}));
        self.client.create(&vmi).await.map(drop)
    }

    fn count_crash(&self, vm: &Value, vmi: &Value) {
        let crashes = &mut self.memory().crashes;
        let key = vm.key(VM);
        if vmi
            .items("/status/phaseTransitionTimestamps")
            .iter()
            .any(|step| step["phase"] == "Running")
        {
            crashes.remove(&key);
        } else if vmi.phase() == "Failed"
            && crashes.get(&key).is_none_or(|known| known.last_uid != vmi.uid())
        {
            let count = crashes.get(&key).map_or(1, |known| known.count + 1);
            crashes.insert(
                key,
                Crashes { count, last_uid: vmi.uid().to_owned(), last_at: Instant::now() },
            );
        }
    }
}

fn run_strategy(vm: &Value) -> &str {
    match (vm.at("/spec/running").as_bool(), vm.text("/spec/runStrategy")) {
        (Some(true), _) => "Always",
        (Some(false), _) | (None, "") => "Halted",
        (None, strategy) => strategy,
    }
}

fn is_running(vmi: Option<&Value>) -> bool {
    vmi.is_some_and(|vmi| vmi.phase() == "Running" && !vmi.is_deleting())
}

fn printable_status(vmi: Option<&Value>, starting: bool) -> &'static str {
    match vmi {
        None if starting => "Starting",
        None => "Stopped",
        Some(vmi) if vmi.has_ended() => "Stopped",
        Some(vmi) if vmi.is_deleting() => "Stopping",
        Some(vmi) if vmi.phase() == "Running" => "Running",
        Some(vmi) if vmi.condition("PodScheduled")["reason"] == "Unschedulable" => {
            "ErrorUnschedulable"
        }
        Some(_) => "Starting",
    }
}
