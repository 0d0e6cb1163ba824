//! The moves by which tenants, administrators and hardware change the cluster.

use std::time::Duration;

use serde_json::{Value, json};

use super::moves::{ClassEdit, Move, Need, SetEdit};
use super::play::Play;
use crate::objects::{Key, Kind};
use crate::tests::world::api::{key_of, kind_of};
use crate::tests::world::objects::*;
use crate::tests::world::stored::Pod;

/// Nested tenants, a raw key, and a GPUBudget whose selector changes with its limit.
pub fn budget_source(index: usize, limit: u64) -> Value {
    match index % 4 {
        0 => tenant("a", total(limit)),
        1 => tenant("a-b", json!({"gpu.cozystack.io/gpu": limit})),
        2 => tenant("root", json!({GPU: limit + 2})),
        _ => {
            let shared = if limit.is_multiple_of(3) { "no" } else { "yes" };
            budget("shared", json!({"shared": shared}), json!({"total": limit}))
        }
    }
}

pub fn zoned_node(name: &str, units: u64) -> Value {
    node(name, units)
        .with(offering(OTHER_GPU, 2))
        .labelled(json!({"zone": if name == "n1" { "x" } else { "y" }, MILAN: (name != "n2").then_some("true")}))
}

fn volume_of(workload: &str) -> Value {
    mounting(&format!("data-{}", key(workload).name))
}

/// A patch that gives a VM this need and no other.
fn guest_with(need: Need, vm: &str) -> Value {
    let mut guest = json!({
        "nodeSelector": null,
        "volumes": null,
        "domain": {"cpu": null, "memory": {"guest": "4Gi"}, "devices": {"tpm": null}},
    });
    match need {
        Need::Nothing => {}
        Need::Zone(zone) => guest["nodeSelector"] = json!({"zone": zone}),
        Need::Memory(size) => guest["domain"]["memory"]["guest"] = json!(size),
        Need::LocalVolume => guest["volumes"] = volume_of(vm)["volumes"].take(),
        Need::CpuModel => guest["domain"]["cpu"] = json!({"model": "EPYC-Milan"}),
        Need::PersistentTpm => guest["domain"]["devices"]["tpm"] = json!({"persistent": true}),
    }
    guest
}

fn with_need(mut pod: Value, need: Need, name: &str) -> Value {
    match need {
        Need::Nothing => pod,
        Need::Zone(zone) => pod.spec(json!({"nodeSelector": {"zone": zone}})),
        Need::CpuModel => pod.spec(json!({"nodeSelector": {MILAN: "true"}})),
        Need::LocalVolume | Need::PersistentTpm => pod.spec(volume_of(name)),
        Need::Memory(size) => {
            pod["spec"]["containers"][0]["resources"]["limits"]["memory"] = json!(size);
            pod
        }
    }
}

impl Play {
    fn nth(&self, kind: Kind, index: usize) -> Key {
        let count = self.world.api.of_kind(kind).count().max(1);
        self.world
            .api
            .of_kind(kind)
            .nth(index % count)
            .map(|it| it.meta().key.clone())
            .unwrap_or_default()
    }

    /// A policy keeps tenants from editing template claims and members.
    fn edit_claim(&mut self, index: usize, spec: Value) {
        let key = self.nth(Kind::Claim, index);
        if self
            .world
            .api
            .stored
            .claims
            .get(&key)
            .is_some_and(|claim| !claim.is_template && !claim.is_member)
        {
            self.world.api.patch(Kind::Claim, &key, &json!({"spec": spec}));
        }
    }

    fn upsert(&mut self, object: Value) {
        let (kind, key) = (kind_of(&object), key_of(&object));
        let patch = if kind == Kind::Node {
            json!({"status": {"allocatable": object["status"]["allocatable"]}})
        } else {
            object.clone()
        };
        if !self.world.api.create(object) {
            self.world.api.patch(kind, &key, &patch);
        }
    }

    pub fn change_cluster(&mut self, next: &Move) {
        let patch = |play: &mut Self, kind, key: Key, patch: Value| {
            _ = play.world.api.patch(kind, &key, &patch)
        };
        match next {
            Move::Order { name, class, count, for_vm: vm } => {
                let order = claim(name, *count)
                    .spec(json!({"className": class}))
                    .spec(vm.map_or(json!({}), for_vm));
                self.world.admit(order).map(|order| self.world.api.create(order)).ok();
            }
            Move::Recount(index, count) => self.edit_claim(*index, json!({"count": count})),
            Move::Expire(index, seconds) => {
                let time = self.world.api.stamp() + Duration::from_secs(*seconds);
                self.edit_claim(*index, json!({"expiresAt": time}))
            }
            Move::ReleaseAfterIdle(index, span) => {
                self.edit_claim(*index, json!({"releaseAfterIdle": span}))
            }
            Move::StartVm { name, .. } if self.world.api.json(Kind::Vm, &key(name)).is_some() => {
                patch(self, Kind::Vm, key(name), json!({"spec": {"runStrategy": "Always"}}));
            }
            Move::StartVm { name, entries, need } => {
                let machine =
                    entries.as_ref().map_or_else(|| raw_vm(name, 2), |entries| vm(name, entries));
                self.world.api.create(machine.guest(guest_with(*need, name)));
            }
            Move::StopVm(name) => patch(self, Kind::Vm, key(name), json!({"spec": halted()})),
            Move::CreatePod { name, entries, is_replicated, need } => {
                let object =
                    entries.as_ref().map_or_else(|| raw_pod(name, 1), |entries| pod(name, entries));
                self.world.submit(with_need(object, *need, name).with(owned_by(
                    if *is_replicated { "ReplicaSet" } else { "Job" },
                    "owner",
                    "owner",
                )));
            }
            Move::OrderSet { name, replicas, count, is_each, topology } => {
                let booking = if *is_each { each() } else { json!({}) };
                let order = claim_set(name, *replicas, *count)
                    .spec(booking)
                    .spec(topology.map_or(json!({}), |field| json!({field: "zone"})));
                self.world.admit(order).map(|order| self.world.api.create(order)).ok();
            }
            Move::EditSet(index, edit) => {
                let key = self.nth(Kind::ClaimSet, *index);
                let spec = match edit {
                    SetEdit::Replicas(replicas) => json!({"replicas": replicas}),
                    SetEdit::Count(count) => json!({"template": {"count": count}}),
                    SetEdit::Expire(seconds) => {
                        json!({"template": {"expiresAt": self.world.api.stamp() + Duration::from_secs(*seconds)}})
                    }
                    SetEdit::ReleaseAfterIdle(span) => {
                        json!({"template": {"releaseAfterIdle": span}})
                    }
                };
                if self.world.api.stored.sets.get(&key).is_some_and(|set| !set.is_for_gang) {
                    patch(self, Kind::ClaimSet, key, json!({"spec": spec}));
                }
            }
            Move::UseSet { name, set, is_vm: true, need } => {
                self.world.api.create(on_set(bare_vm(name), set).guest(guest_with(*need, name)));
            }
            Move::UseSet { name, set, need, .. } => {
                let pod = on_set(with_need(bare_pod(name), *need, name), set);
                self.world.submit(pod.with(owned_by("ReplicaSet", "owner", "owner")));
            }
            Move::GangPod { name, size, need } => {
                self.world.submit(of_gang(with_need(raw_pod(name, 1), *need, name), "gang", *size));
            }
            Move::Lend(index, lends) => {
                self.edit_claim(*index, json!({"whenIdle": if *lends { "Lend" } else { "Keep" }}))
            }
            Move::ExpireAndStop(index, seconds) => {
                let time = self.world.api.stamp() + Duration::from_secs(*seconds);
                self.edit_claim(*index, json!({"expiresAt": time, "onExpiry": "Stop"}))
            }
            Move::Borrow { name, units, is_vm: true, need } => {
                self.world
                    .api
                    .create(borrowing(vm(name, &units.to_string())).guest(guest_with(*need, name)));
            }
            Move::Borrow { name, units, need, .. } => {
                let pod = with_need(borrowing(raw_pod(name, *units)), *need, name);
                self.world.submit(pod.with(owned_by("Job", "owner", "owner")));
            }
            Move::SlowKubelets(are_slow) => self.world.are_kubelets_slow = *are_slow,
            Move::Delete(kind, index) => _ = self.world.api.delete(*kind, &self.nth(*kind, *index)),
            // A stated limit of promise 2: no read shows a launcher that is admitted and not yet stored.
            Move::Remove(Kind::Vmi, index)
                if self.world.is_admitting(&self.nth(Kind::Vmi, *index)) => {}
            Move::Remove(kind, index) => self.world.api.remove(*kind, &self.nth(*kind, *index)),
            Move::EndPod(index) => patch(
                self,
                Kind::Pod,
                self.nth(Kind::Pod, *index),
                json!({"status": {"phase": "Failed"}}),
            ),
            Move::Relabel(kind, index) => {
                let labels = json!({"metadata": {"labels": {"touched": self.world.api.revision.to_string()}}});
                patch(self, *kind, self.nth(*kind, *index), labels);
            }
            Move::Node { name, units } => self.upsert(zoned_node(name, *units)),
            Move::Ready(name, is_ready) => {
                patch(self, Kind::Node, Key::cluster(*name), self.world.readiness(*is_ready))
            }
            Move::Cordon(name, is_on) => patch(
                self,
                Kind::Node,
                Key::cluster(*name),
                json!({"spec": {"unschedulable": is_on}}),
            ),
            Move::EditVm(index, need) => {
                let key = self.nth(Kind::Vm, *index);
                let guest = guest_with(*need, &key.name);
                patch(self, Kind::Vm, key, json!({"spec": {"template": {"spec": guest}}}));
            }
            Move::Taint(name, is_on) => {
                let taints = is_on.then(|| json!([{"key": "repair", "effect": "NoSchedule"}]));
                patch(self, Kind::Node, Key::cluster(*name), json!({"spec": {"taints": taints}}));
            }
            Move::Inventory(name, healthy) => {
                let card = |index| json!({"resourceName": GPU, "healthy": index < *healthy});
                self.upsert(inventory(name, (0..4).map(card).collect()));
            }
            Move::Fill(name) => {
                let filler =
                    namespaced("Pod", &format!("team/z-{name}"), asking(json!({"memory": "50Gi"})));
                let (stored, pod) = (&self.world.api.stored, Pod::of(&filler));
                if stored.node(name).is_some_and(|node| stored.has_room_beside_gpus(&pod, node)) {
                    self.world.api.create(filler.spec(json!({"nodeName": name})));
                }
            }
            Move::EditClass(edit) => {
                let spec = match edit {
                    ClassEdit::Selects(zone) => json!({"nodeSelector": {"zone": zone}}),
                    ClassEdit::Tolerates(is_on) => {
                        json!({"tolerations": is_on.then(|| json!([{"key": "repair", "operator": "Exists"}]))})
                    }
                    ClassEdit::Lends(is_on) => {
                        json!({"defaultWhenIdle": if *is_on { "Lend" } else { "Keep" }})
                    }
                    ClassEdit::HasPlaceholders(true) => with_placeholders("4Gi"),
                    ClassEdit::HasPlaceholders(false) => json!({"placeholder": null}),
                    ClassEdit::Stays(is_on) => {
                        json!({"onCordon": if *is_on { "Stay" } else { "Move" }})
                    }
                };
                patch(self, Kind::Class, Key::cluster("gpu"), json!({"spec": spec}));
            }
            Move::Finalize(index) => {
                let key = self.nth(Kind::Claim, *index);
                let claim = self.world.api.stored.claims.get(&key);
                if claim.is_some_and(|it| !it.is_template && !it.has_our_finalizer) {
                    patch(
                        self,
                        Kind::Claim,
                        key,
                        json!({"metadata": {"finalizers": ["example.com/keep"]}}),
                    );
                }
            }
            Move::Break(namespace, fate) => self.broken = Some((*namespace, *fate)),
            Move::Refuse(name) => _ = self.world.refusing.insert((*name).into()),
            Move::Limit(index, limit) => self.upsert(budget_source(*index, *limit)),
            Move::Wait(seconds) => self.world.api.now += Duration::from_secs(*seconds),
            _ => unreachable!("{next:?} is no change to the cluster"),
        }
    }
}
