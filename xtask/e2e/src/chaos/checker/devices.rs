//! Judges DRA: no card is given twice, and a claim and a pod keep the devices that they have.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::kinds::{CLAIM, Kind, POD, RESOURCE_CLAIM};
use crate::object::Object;
use crate::simulator::NOT_RESERVED;
use crate::simulator::driver::resource_claims;

pub const OURS_ALLOCATED: &str = "DRA allocations of ours";
pub const RIVALS_ALLOCATED: &str = "DRA allocations of claimless pods";
pub const STARTED: &str = "pods started on our DRA devices";

/// One version of an object. Devices are written as `<pool>/<name>`.
#[derive(Clone, Debug, Serialize)]
pub enum Fact {
    Allocation {
        name: String,
        held_for: Option<String>,
        is_spare: bool,
        devices: Vec<String>,
    },
    Claim {
        name: String,
        devices: Vec<String>,
    },
    /// It lists its ResourceClaims only from its binding to its end.
    Pod {
        name: String,
        resource_claims: Vec<String>,
        is_unreserved: bool,
    },
}

impl Fact {
    pub fn read(kind: Kind, object: &Value) -> Self {
        let name = format!("{}/{}", object.namespace(), object.name());
        let devices = |pointer| {
            object
                .items(pointer)
                .iter()
                .map(|it| format!("{}/{}", it.text("/pool"), it.text("/device")))
                .collect()
        };
        match kind {
            CLAIM => Self::Claim { name, devices: devices("/status/devices") },
            POD => {
                let runs =
                    !object.node().is_empty() && !object.has_ended() && !object.is_deleting();
                let resource_claims = resource_claims(object)
                    .filter(|_| runs)
                    .map(|it| format!("{}/{}", it.namespace, it.name));
                Self::Pod {
                    name,
                    resource_claims: resource_claims.collect(),
                    is_unreserved: object.at("/status/reason") == NOT_RESERVED,
                }
            }
            _ => Self::Allocation {
                name,
                held_for: object.annotation("gpu.cozystack.io/held-for").map(String::from),
                is_spare: object.namespace() == crate::SYSTEM_NAMESPACE,
                devices: devices("/status/allocation/devices/results"),
            },
        }
    }

    fn name(&self) -> &str {
        let (Self::Allocation { name, .. } | Self::Claim { name, .. } | Self::Pod { name, .. }) =
            self;
        name
    }

    fn devices(&self) -> &[String] {
        match self {
            Self::Allocation { devices, .. } | Self::Claim { devices, .. } => devices,
            Self::Pod { .. } => &[],
        }
    }

    fn is_running(&self) -> bool {
        matches!(self, Self::Pod { resource_claims, .. } if !resource_claims.is_empty())
    }

    /// Whether the two may not have the same card, under any of its names. A spare only keeps a name from the
    /// scheduler.
    fn excludes(&self, other: &Self) -> bool {
        use Fact::{Allocation, Claim};
        match (self, other) {
            (
                Allocation { held_for: a, is_spare: false, .. },
                Allocation { held_for: b, is_spare: false, .. },
            ) => a != b,
            (Claim { .. }, Allocation { held_for: None, .. })
            | (Allocation { held_for: None, .. }, Claim { .. }) => true,
            _ => false,
        }
    }
}

#[derive(Default)]
pub struct DeviceJudge {
    /// By UID.
    facts: BTreeMap<String, Fact>,
}

impl DeviceJudge {
    pub fn see_resource_claim(&mut self, uid: &str, object: Option<&Value>) {
        self.see(uid, object.map(|it| Fact::read(RESOURCE_CLAIM, it)));
    }

    /// Returns the version before.
    pub fn see(&mut self, uid: &str, fact: Option<Fact>) -> Option<Fact> {
        match fact {
            Some(fact) => self.facts.insert(uid.into(), fact),
            None => self.facts.remove(uid),
        }
    }

    /// Of the present state.
    pub fn violations(&self) -> Vec<String> {
        let (mut found, mut cards) = (Vec::new(), BTreeMap::<_, Vec<(&String, &Fact)>>::new());
        for (fact, device) in
            self.facts.values().flat_map(|it| it.devices().iter().map(move |device| (it, device)))
        {
            let others = cards.entry(device.replace("-vfio-", "-")).or_default();
            for (name, other) in others.iter() {
                let is_listed_twice = *name == device
                    && matches!((fact, other), (Fact::Allocation { .. }, Fact::Allocation { .. }));
                if is_listed_twice || fact.excludes(other) {
                    found.push(format!(
                        "promise 1: {} has {device}, and {} has {name}",
                        fact.name(),
                        other.name()
                    ));
                }
            }
            others.push((device, fact));
        }
        for fact in self.facts.values() {
            let Fact::Pod { name, resource_claims, is_unreserved } = fact else { continue };
            let is_allocated = |name: &String| {
                self.facts.values().any(|it| {
                    matches!(it, Fact::Allocation { .. })
                        && it.name() == name
                        && !it.devices().is_empty()
                })
            };
            if *is_unreserved || !resource_claims.iter().all(is_allocated) {
                found.push(format!("promise 4: pod {name} is on its node without its devices"));
            }
        }
        found
    }
}

/// What a change counts as.
pub fn event(old: Option<&Fact>, new: &Fact) -> Option<&'static str> {
    let is_first = old.is_none_or(|old| old.devices().is_empty() && !old.is_running());
    match new {
        Fact::Allocation { held_for, devices, is_spare: false, .. }
            if is_first && !devices.is_empty() =>
        {
            Some(if held_for.is_some() { OURS_ALLOCATED } else { RIVALS_ALLOCATED })
        }
        Fact::Pod { resource_claims, .. }
            if is_first && resource_claims.iter().any(|it| it.contains("/gpuclaim-")) =>
        {
            Some(STARTED)
        }
        _ => None,
    }
}

/// No device fails in a run, so a claim that stays on its node loses a card only by shrinking.
pub fn changed_cards(old: Option<&Fact>, new: &Fact) -> Option<String> {
    let (Some(Fact::Claim { devices: before, .. }), Fact::Claim { name, devices }) = (old, new)
    else {
        return None;
    };
    let pool =
        |devices: &[String]| devices.first().and_then(|it| Some(it.split_once('/')?.0.to_owned()));
    let is_kept = before.iter().zip(devices).all(|(old, new)| old == new);
    (pool(before) == pool(devices) && !is_kept)
        .then(|| format!("promise 2: claim {name} held {before:?}, and now holds {devices:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocation(name: &str, held_for: Option<&str>, device: &str) -> Fact {
        Fact::Allocation {
            name: name.into(),
            held_for: held_for.map(String::from),
            is_spare: name == "spare",
            devices: vec![device.into()],
        }
    }

    fn claim(devices: &[&str]) -> Fact {
        Fact::Claim { name: "a".into(), devices: devices.iter().map(|it| it.to_string()).collect() }
    }

    #[test]
    fn a_card_under_two_holders_and_a_pod_without_devices_are_found() {
        let ours = || allocation("ours", Some("a"), "n/gpu-vfio-0");
        let pod = |on: &str, is_unreserved| Fact::Pod {
            name: "p".into(),
            resource_claims: vec![on.into()],
            is_unreserved,
        };
        for (other, is_wrong) in [
            (allocation("rival", None, "n/gpu-vfio-0"), true),
            (allocation("rival", None, "n/gpu-0"), true),
            (allocation("rival", None, "n/gpu-1"), false),
            (allocation("spare", Some("a"), "n/gpu-0"), false),
            (allocation("spare", Some("a"), "n/gpu-vfio-0"), true),
            (claim(&["n/gpu-vfio-0"]), false),
            (pod("ours", false), false),
            (pod("ours", true), true),
            (pod("gone", false), true),
        ] {
            let judge =
                DeviceJudge { facts: [("1".into(), ours()), ("2".into(), other.clone())].into() };
            assert_eq!(!judge.violations().is_empty(), is_wrong, "{other:?}");
        }
        let facts =
            [("1".into(), claim(&["n/gpu-0"])), ("2".into(), allocation("rival", None, "n/gpu-0"))];
        assert_eq!(DeviceJudge { facts: facts.into() }.violations().len(), 1);
    }

    #[test]
    fn a_claim_may_move_and_change_its_size_but_not_swap_a_card() {
        let is_wrong = |new: &[&str]| {
            changed_cards(Some(&claim(&["n/gpu-0", "n/gpu-1"])), &claim(new)).is_some()
        };
        let changes = [&["n/gpu-0"][..], &["m/gpu-2", "m/gpu-3"], &[], &["n/gpu-0", "n/gpu-2"]];
        assert_eq!(changes.map(is_wrong), [false, false, false, true]);
    }
}
