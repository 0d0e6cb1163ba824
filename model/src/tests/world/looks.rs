//! What a user would see, in few words.

use gpuclaim_api::conditions::WAITING;
use serde_json::Value;

use super::World;
use super::objects::{GPU, key};
use crate::objects::{Claim, ClaimSet, Key, Kind, Node, Pod, Vmi};

pub(super) fn key_in(kind: Kind, name: &str) -> Key {
    match kind {
        Kind::Class
        | Kind::Inventory
        | Kind::Budget
        | Kind::Node
        | Kind::Namespace
        | Kind::PriorityClass
        | Kind::SchedulingClass
        | Kind::Slice
        | Kind::DeviceClass
        | Kind::Volume => Key::cluster(name),
        _ => key(name),
    }
}

impl World {
    /// Such as `Bound@n1`, `Pending/Capacity` or `gone`, for each of the names.
    pub fn claims(&self, names: &str) -> String {
        let state = |name| {
            let Some(claim) = self.api.get::<Claim>(&key(name)) else { return "gone".into() };
            let node = claim.status.node.as_ref().map(|node| format!("@{node}"));
            let reason = claim.status.conditions.get(WAITING).map(|it| format!("/{}", it.reason));
            format!(
                "{:?}{}{}",
                claim.status.phase,
                node.unwrap_or_default(),
                reason.unwrap_or_default()
            )
        };
        names.split(' ').map(state).collect::<Vec<_>>().join(" ")
    }

    /// As [`Self::claims`], for all members of a set.
    pub fn members(&self, set: &str) -> String {
        let stored = &self.api.stored;
        let members = stored.members(&stored.sets[&key(set)]).map(|it| it.key.to_string());
        self.claims(&members.collect::<Vec<_>>().join(" "))
    }

    /// Such as `4/4, 1 used` or `0/4, 0 used/Capacity`: what its status counts as held, existing and in use.
    pub fn set_state(&self, name: &str) -> String {
        let set = &self.api.stored.sets[&key(name)];
        let ([all, held, used], reason) =
            (set.counts, set.reason.as_ref().map(|it| format!("/{it}")));
        format!("{held}/{all}, {used} used{}", reason.unwrap_or_default())
    }

    /// The message of a claim set's `Waiting` condition.
    pub fn why_set(&self, name: &str) -> &str {
        &self
            .api
            .get::<ClaimSet>(&key(name))
            .unwrap()
            .status
            .conditions
            .get(WAITING)
            .unwrap()
            .message
    }

    /// Such as `runs@n1`, `pinned@n1`, `gated/Capacity`, `routed/Capacity` or `none`, for each pod or VM.
    pub fn pods(&self, names: &str) -> String {
        let state = |name| match self.pod(name) {
            None => "none".into(),
            Some(pod) if pod.has_ended => "ended".into(),
            Some(Pod { node: Some(node), .. }) => format!("runs@{node}"),
            Some(pod) if self.webhook.waits_for_us(pod) => {
                let place = if pod.is_gated() { "gated" } else { "routed" };
                format!("{place}/{}", pod.claims_ready.as_ref().map_or("", |it| &it.reason))
            }
            Some(pod) => pod.our_pin().map_or("pending".into(), |node| format!("pinned@{node}")),
        };
        names.split(' ').map(state).collect::<Vec<_>>().join(" ")
    }

    /// A line for each node, claim and pod, for the report of a failure.
    pub fn sketch(&self) -> String {
        let nodes = self.api.all::<Node>().map(|node| {
            let (name, units) = (node.meta.name(), node.allocatable.get(GPU));
            format!(
                "node {name}: {units}, cordoned: {}, down: {:?}",
                node.is_cordoned, node.down_since
            )
        });
        let claims = self.api.all::<Claim>().map(|it| {
            let (key, status) = (it.meta.key.to_string(), &it.status);
            let why = status.conditions.get(WAITING).map(|it| &it.message);
            format!(
                "claim {key}: {} of {} {}, {}, earmark: {:?}, {why:?}",
                status.held,
                it.count,
                it.class,
                self.claims(&key),
                status.earmarked
            )
        });
        let pods = self
            .api
            .all::<Pod>()
            .map(|it| format!("pod {}: {}", it.meta.key, self.pods(&it.meta.key.to_string())));
        let sets = self.api.all::<ClaimSet>().map(|it| {
            let (key, why) =
                (it.meta.key.to_string(), it.status.conditions.get(WAITING).map(|it| &it.message));
            format!("set {key}: {} replicas, {}, {why:?}", it.replicas, self.set_state(&key))
        });
        nodes.chain(sets).chain(claims).chain(pods).collect::<Vec<_>>().join("\n")
    }

    /// What each of the claims holds, or is charged for.
    pub fn held(&self, names: &str) -> Vec<u64> {
        names
            .split(' ')
            .map(|name| self.api.get::<Claim>(&key(name)).unwrap().status.held)
            .collect()
    }

    /// Each earmark, such as `large@n1`.
    pub fn earmarks(&self) -> String {
        let earmark =
            |claim: &Claim| Some(format!("{}@{}", claim.name(), claim.status.earmarked.as_ref()?));
        self.api.all::<Claim>().filter_map(earmark).collect::<Vec<_>>().join(" ")
    }

    /// The pod of this name, or the launcher of this VMI.
    pub fn pod(&self, name: &str) -> Option<&Pod> {
        let launcher = || {
            let vmi = self.api.get::<Vmi>(&key(name))?;
            self.api.all::<Pod>().find(|pod| pod.vmi.as_ref() == Some(&vmi.meta.uid))
        };
        self.api.get(&key(name)).or_else(launcher)
    }

    pub fn json(&self, kind: Kind, name: &str) -> &Value {
        self.api.json(kind, &key_in(kind, name)).unwrap_or(&Value::Null)
    }

    /// The message of a claim's `Waiting` condition.
    pub fn why(&self, claim: &str) -> &str {
        &self.api.get::<Claim>(&key(claim)).unwrap().status.conditions.get(WAITING).unwrap().message
    }

    pub fn holds(&self, kind: Kind, name: &str, condition: &str) -> bool {
        let conditions = self.json(kind, name)["status"]["conditions"].as_array().unwrap();
        conditions.iter().find(|it| it["type"] == condition).unwrap()["status"] == "True"
    }

    pub fn free(&self, class: &str) -> u64 {
        self.json(Kind::Class, class)["status"]["free"].as_u64().unwrap()
    }

    /// The reasons of the Warning events about objects of this name, VirtualMachines aside.
    pub fn warnings(&self, name: &str) -> Vec<&str> {
        let about = self.events.iter().filter(|event| {
            event.is_warning && event.regarding.key.name == name && event.regarding.kind != Kind::Vm
        });
        about.map(|event| event.reason).collect()
    }
}
