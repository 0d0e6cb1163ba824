//! The VirtualMachine controller: starts and stops instances as the run strategy and state change requests say.

use serde_json::{Value, json};

use super::machine_status::{self, is_waiting_after_failure};
use super::{KubeVirt, MACHINE_FINALIZER, VM_GENERATION, difference, instancetype, not_yet};
use crate::client::{Answer, if_unchanged};
use crate::kinds::{VM, VMI};
use crate::object::{Object, blank, controlled_by};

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

        let instancetype = self.instancetype_of(vm).await?;
        let strategy = run_strategy(vm);
        let mut requests = vm.items("/status/stateChangeRequests").to_vec();
        let request =
            requests.first().map(|request| request.text("/action").to_owned()).unwrap_or_default();
        let mut started = Ok(());
        match vmi {
            Some(vmi) => {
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
                    started = self.start_instance(vm, &instancetype).await;
                }
            }
        }

        if started.is_ok() {
            self.reset_backoff(&vm.key(VM));
        }
        let needs_restart = vmi.is_some_and(|vmi| self.needs_restart(vm, vmi));
        let start_failure = machine_status::start_failure(vm, vmi, strategy);
        let status = json!({
            "conditions": machine_status::conditions(vm, vmi, &started, needs_restart),
            "created": vmi.map(|_| true),
            "ready": machine_status::is_running(vmi).then_some(true),
            "printableStatus": machine_status::printable(vmi, &start_failure),
            "runStrategy": if started.is_ok() { json!(strategy) } else { vm.at("/status/runStrategy").clone() },
            "startFailure": start_failure,
            "stateChangeRequests": (!requests.is_empty()).then_some(requests),
        });
        if let Some(status) = difference(&vm["status"], status) {
            self.client
                .patch_status(&vm.key(VM), if_unchanged(vm, json!({"status": status})))
                .await?;
        }
        match vmi {
            // Only now may the instance go: what its end means is on record.
            Some(vmi) if vmi.has_ended() => {
                self.set_finalizer(VMI, vmi, MACHINE_FINALIZER, false).await.map(drop)
            }
            Some(vmi) => self.update_instance(vm, vmi, &instancetype).await,
            None => started,
        }
    }

    async fn start_instance(&self, vm: &Value, instancetype: &Value) -> Answer<()> {
        if is_waiting_after_failure(vm.at("/status/startFailure")) {
            return Err(not_yet("waiting after a failed start"));
        }
        self.with_backoff(VM, vm, async {
            // The mirror may show that the last instance is gone before it shows how that ended.
            let live = self.client.read(&vm.key(VM).path()).await?;
            if live.at("/metadata/resourceVersion") != vm.at("/metadata/resourceVersion") {
                return Err(not_yet("the VM has changed"));
            }
            let vmi = self.client.create(&self.render_instance(vm, instancetype)?).await?;
            let source = (vmi.uid().to_owned(), vm.at("/spec/template").clone());
            self.memory().started_from.insert(vm.key(VM), source);
            Ok(())
        })
        .await
    }

    fn render_instance(&self, vm: &Value, instancetype: &Value) -> Answer {
        let template = instancetype::apply(instancetype, vm.at("/spec/template"))?;
        let defaults = json!({"spec": {
            "architecture": "amd64", "domain": {"machine": {"type": "q35"}},
            "evictionStrategy": self.default_eviction_strategy(),
        }});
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
        Ok(vmi.with(json!({"metadata": {"annotations": {VM_GENERATION: generation}}})))
    }
}

fn run_strategy(vm: &Value) -> &str {
    match (vm.at("/spec/running").as_bool(), vm.text("/spec/runStrategy")) {
        (Some(true), _) => "Always",
        (Some(false), _) | (None, "") => "Halted",
        (None, strategy) => strategy,
    }
}
