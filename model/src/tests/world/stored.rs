//! The API server's objects, read from their JSON with none of the product's code. The scheduler and the
//! judges see the cluster through these, so that they cannot share a mistake with the engine.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::api::key_of;
use crate::objects::{Key, Kind};

const OURS: &str = "gpu.cozystack.io";

pub type Amounts = BTreeMap<String, u64>;

#[derive(Clone, Default)]
pub struct Stored {
    pub classes: BTreeMap<Key, Rc<Class>>,
    pub claims: BTreeMap<Key, Rc<Claim>>,
    pub sets: BTreeMap<Key, Rc<ClaimSet>>,
    pub nodes: BTreeMap<Key, Rc<Node>>,
    pub pods: BTreeMap<Key, Rc<Pod>>,
    pub vmis: BTreeMap<Key, Rc<Vmi>>,
    pub vms: BTreeMap<Key, Rc<Vm>>,
    /// The kinds that are looked at less often.
    others: BTreeMap<(Kind, Key), Rc<Value>>,
}

impl Stored {
    pub fn set(&mut self, kind: Kind, key: &Key, json: Option<&Value>) {
        fn put<T>(all: &mut BTreeMap<Key, Rc<T>>, key: &Key, new: Option<T>) {
            all.remove(key);
            all.extend(new.map(|new| (key.clone(), new.into())));
        }
        match kind {
            Kind::Class => put(&mut self.classes, key, json.map(Class::of)),
            Kind::Claim => put(&mut self.claims, key, json.map(Claim::of)),
            Kind::ClaimSet => put(&mut self.sets, key, json.map(ClaimSet::of)),
            Kind::Node => put(&mut self.nodes, key, json.map(Node::of)),
            Kind::Pod => put(&mut self.pods, key, json.map(Pod::of)),
            Kind::Vmi => put(&mut self.vmis, key, json.map(Vmi::of)),
            Kind::Vm => put(&mut self.vms, key, json.map(Vm::of)),
            _ => {
                self.others.remove(&(kind, key.clone()));
                self.others.extend(json.map(|json| ((kind, key.clone()), json.clone().into())));
            }
        }
    }

    pub fn other(&self, kind: Kind, key: &Key) -> &Value {
        self.others.get(&(kind, key.clone())).map_or(&Value::Null, |json| json)
    }

    pub fn others(&self, kind: Kind) -> impl Iterator<Item = &Value> {
        self.others.iter().filter(move |((it, _), _)| *it == kind).map(|(_, json)| &**json)
    }
}

pub fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().into_iter().flatten()
}

pub fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

/// In the one-unit spellings that the tests use.
fn span(value: &Value) -> Option<Duration> {
    let (number, unit) = value.as_str()?.split_at_checked(value.as_str()?.len().checked_sub(1)?)?;
    let (_, seconds) = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)]
        .into_iter()
        .find(|(known, _)| *known == unit)?;
    Some(Duration::from_secs(number.parse::<u64>().ok()? * seconds))
}

/// In the spellings that the tests use. A CPU counts as a thousand.
pub fn amount(name: &str, value: &Value) -> u64 {
    let written = text(value).unwrap_or_else(|| value.to_string());
    let number = written.trim_end_matches(char::is_alphabetic);
    let factor = match &written[number.len()..] {
        "" if name == "cpu" => 1000,
        "Mi" => 1 << 20,
        "Gi" => 1 << 30,
        "Ti" => 1 << 40,
        _ => 1,
    };
    number.parse::<u64>().unwrap_or(u64::MAX).saturating_mul(factor)
}

fn condition<'a>(json: &'a Value, kind: &str) -> &'a Value {
    items(&json["status"]["conditions"]).find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

fn is_deleting(json: &Value) -> bool {
    json["metadata"]["deletionTimestamp"].is_string()
}

fn has_ended(json: &Value) -> bool {
    matches!(json["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

/// One entry of the claims annotation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    Named(String),
    Template { class: String, count: u64 },
}

fn entries(metadata: &Value) -> Option<Vec<Entry>> {
    let written = metadata["annotations"][format!("{OURS}/claims")].as_str()?;
    let entry = |json: &Value| match text(&json["claim"]) {
        Some(name) => Entry::Named(name),
        None => Entry::Template {
            class: text(&json["claimTemplate"]["className"]).unwrap_or_default(),
            count: json["claimTemplate"]["count"].as_u64().unwrap_or(1),
        },
    };
    Some(match serde_json::from_str::<Value>(written) {
        Ok(list) => items(&list).map(entry).collect(),
        Err(_) => written.split(',').map(|name| Entry::Named(name.trim().into())).collect(),
    })
}

pub fn names(entries: &Option<Vec<Entry>>) -> impl Iterator<Item = &str> {
    entries.iter().flatten().filter_map(|entry| match entry {
        Entry::Named(name) => Some(name.as_str()),
        Entry::Template { .. } => None,
    })
}

pub struct Class {
    pub name: String,
    pub resource: String,
    pub stays: bool,
    pub default_idle: Option<Duration>,
    pub max_idle: Option<Duration>,
    pub has_finalizer: bool,
    pub spec: Value,
}

impl Class {
    fn of(json: &Value) -> Self {
        let spec = &json["spec"];
        Self {
            name: key_of(json).name.into(),
            resource: text(&spec["source"]["devicePlugin"]["resourceName"]).unwrap_or_default(),
            stays: spec["onCordon"] == "Stay",
            default_idle: span(&spec["defaultReleaseAfterIdle"]),
            max_idle: span(&spec["maxReleaseAfterIdle"]),
            has_finalizer: json["metadata"]["finalizers"][0].is_string(),
            spec: spec.clone(),
        }
    }
}

#[derive(Debug)]
pub struct Claim {
    pub key: Key,
    pub uid: String,
    pub class: String,
    pub count: u64,
    pub for_vm: Option<String>,
    pub expires_at: Option<Timestamp>,
    pub release_after_idle: Option<Duration>,
    pub is_template: bool,
    pub is_deleting: bool,
    pub has_our_finalizer: bool,
    /// Since when it has been in the queue.
    pub ordered_at: Timestamp,
    pub phase: String,
    /// What it is charged for.
    pub held: u64,
    /// How many of those are lent to it.
    pub borrowed: u64,
    /// Set while it offers its units.
    pub lent: Option<u64>,
    pub when_idle: Option<String>,
    pub stops_on_expiry: bool,
    pub resources_held: Option<bool>,
    /// What its `lastUse` records.
    pub last_memory: u64,
    /// Where it holds its units.
    pub home: Option<String>,
    /// Where it held them, if it is Lost.
    pub lost_on: Option<String>,
    /// The UID of the consumer that it is attached to.
    pub attached: Option<String>,
    /// The UID of the consumer that a template claim was made for, or of a member's set.
    pub owner: Option<String>,
    pub is_member: bool,
    pub was_requeued: bool,
    pub earmark: Option<String>,
    pub idle_since: Option<Timestamp>,
    pub repacked_at: Option<Timestamp>,
    pub is_expired: bool,
    pub is_resizing: bool,
    pub reason: Option<String>,
}

impl Claim {
    pub fn of(json: &Value) -> Self {
        let (metadata, spec, status) = (&json["metadata"], &json["spec"], &json["status"]);
        let phase = text(&status["phase"]).unwrap_or_else(|| "Pending".into());
        let node_in =
            |phases: &[&str]| text(&status["nodeName"]).filter(|_| phases.contains(&&*phase));
        let created = time(&metadata["creationTimestamp"]).unwrap_or_default();
        Self {
            key: key_of(json),
            class: text(&spec["className"]).unwrap_or_default(),
            count: spec["count"].as_u64().unwrap_or(1),
            for_vm: text(&spec["for"]["virtualMachine"]),
            expires_at: time(&spec["expiresAt"]),
            release_after_idle: span(&spec["releaseAfterIdle"]),
            is_template: metadata["labels"][format!("{OURS}/template-claim")].is_string(),
            is_deleting: is_deleting(json),
            has_our_finalizer: items(&metadata["finalizers"])
                .any(|it| *it == format!("{OURS}/claim-protection")),
            ordered_at: time(&status["requeuedAt"]).unwrap_or(created),
            held: status["heldCount"].as_u64().unwrap_or(0),
            borrowed: status["borrowedCount"].as_u64().unwrap_or(0),
            lent: status["lentCount"].as_u64(),
            when_idle: text(&spec["whenIdle"]),
            stops_on_expiry: spec["onExpiry"] == "Stop",
            resources_held: text(&condition(json, "ResourcesHeld")["status"])
                .map(|it| it == "True"),
            last_memory: status["lastUse"]["requests"]
                .get("memory")
                .map_or(0, |it| amount("memory", it)),
            home: node_in(&["Bound", "Attached"]),
            lost_on: node_in(&["Lost"]),
            attached: text(&status["attachedTo"]["uid"]),
            owner: text(&metadata["ownerReferences"][0]["uid"]),
            uid: text(&metadata["uid"]).unwrap_or_default(),
            is_member: metadata["ownerReferences"][0]["kind"] == "GPUClaimSet",
            was_requeued: status["requeuedAt"].is_string(),
            earmark: text(&status["earmarkedNode"]).filter(|_| !is_deleting(json)),
            idle_since: time(&status["idleSince"]),
            repacked_at: time(&status["repackedAt"]),
            is_expired: phase == "Released" && condition(json, "Ready")["reason"] == "Expired",
            is_resizing: condition(json, "Resizing").is_object(),
            reason: text(&condition(json, "Waiting")["reason"]),
            phase,
        }
    }

    pub fn is_released(&self) -> bool {
        self.phase == "Released"
    }

    /// What it has, or else asks for.
    pub fn units(&self) -> u64 {
        if self.held > 0 { self.held } else { self.count }
    }

    pub fn is_on(&self, node: &str) -> bool {
        self.home.as_deref() == Some(node)
    }
}

pub struct ClaimSet {
    pub key: Key,
    pub uid: String,
    pub replicas: u64,
    pub count: u64,
    pub has_expiry: bool,
    pub is_all_or_nothing: bool,
    pub same_key: Option<String>,
    pub is_for_gang: bool,
    /// The UID of a gang's owner.
    pub owner: Option<String>,
    /// Its status's `replicas`, `held` and `inUse`.
    pub counts: [u64; 3],
    pub has_placement: bool,
    pub reason: Option<String>,
}

impl ClaimSet {
    fn of(json: &Value) -> Self {
        let (metadata, spec, status) = (&json["metadata"], &json["spec"], &json["status"]);
        Self {
            key: key_of(json),
            uid: text(&metadata["uid"]).unwrap_or_default(),
            replicas: spec["replicas"].as_u64().unwrap_or(1),
            count: spec["template"]["count"].as_u64().unwrap_or(1),
            has_expiry: spec["template"]["expiresAt"].is_string(),
            is_all_or_nothing: spec["booking"] != "Each",
            same_key: text(&spec["sameTopologyKey"]),
            is_for_gang: metadata["labels"][format!("{OURS}/gang")].is_string(),
            owner: text(&metadata["ownerReferences"][0]["uid"]),
            counts: ["replicas", "held", "inUse"].map(|field| status[field].as_u64().unwrap_or(0)),
            has_placement: status["placement"].is_object(),
            reason: text(&condition(json, "Waiting")["reason"]),
        }
    }
}

pub struct Node {
    pub name: String,
    pub labels: Value,
    pub taints: Value,
    pub is_ready: bool,
    pub is_cordoned: bool,
    pub allocatable: Amounts,
}

impl Node {
    fn of(json: &Value) -> Self {
        let allocatable = fields(&json["status"]["allocatable"]);
        Self {
            name: key_of(json).name.into(),
            labels: json["metadata"]["labels"].clone(),
            taints: json["spec"]["taints"].clone(),
            is_ready: condition(json, "Ready")["status"] == "True",
            is_cordoned: json["spec"]["unschedulable"] == true,
            allocatable: allocatable.map(|(name, it)| (name.clone(), amount(name, it))).collect(),
        }
    }
}

#[derive(Clone)]
pub struct Pod {
    pub key: Key,
    pub created: Timestamp,
    /// The UID of its VMI, or else its own.
    pub consumer: String,
    pub is_launcher: bool,
    pub entries: Option<Vec<Entry>>,
    pub claim_set: Option<String>,
    pub gang_size: Option<u64>,
    pub borrows: bool,
    /// Of a placeholder: the UID of its claim.
    pub stands_for: Option<String>,
    /// The UID of its first owner.
    pub owner: Option<String>,
    pub spec: Value,
    pub requests: Amounts,
    pub node: Option<String>,
    pub pin: Option<String>,
    pub gates: Vec<String>,
    pub is_deleting: bool,
    pub has_ended: bool,
    /// Why it waits, if it has been told.
    pub reason: Option<String>,
}

impl Pod {
    pub fn of(json: &Value) -> Self {
        let (metadata, spec) = (&json["metadata"], &json["spec"]);
        let mut requests = Amounts::from([("pods".into(), 1)]);
        for resources in items(&spec["containers"]).map(|it| &it["resources"]) {
            let own: BTreeMap<_, _> =
                fields(&resources["limits"]).chain(fields(&resources["requests"])).collect();
            for (name, value) in own {
                let sum = requests.entry(name.clone()).or_default();
                *sum = sum.saturating_add(amount(name, value));
            }
        }
        let vmi = text(&metadata["labels"]["kubevirt.io/created-by"]);
        let told = condition(json, &format!("{OURS}/ClaimsReady"));
        Self {
            key: key_of(json),
            created: time(&metadata["creationTimestamp"]).unwrap_or_default(),
            is_launcher: vmi.is_some(),
            consumer: vmi.or(text(&metadata["uid"])).unwrap_or_default(),
            entries: entries(metadata),
            claim_set: text(&metadata["annotations"][format!("{OURS}/claim-set")]),
            gang_size: text(&metadata["annotations"][format!("{OURS}/gang-size")])
                .and_then(|it| it.parse().ok()),
            owner: text(&metadata["ownerReferences"][0]["uid"]),
            borrows: metadata["annotations"][format!("{OURS}/borrow")] == "true",
            stands_for: text(&metadata["annotations"][format!("{OURS}/held-for")])
                .filter(|_| metadata["namespace"] == "gpuclaim-system")
                .and_then(|it| Some(it.rsplit_once('/')?.1.into())),
            spec: spec.clone(),
            requests,
            node: text(&spec["nodeName"]),
            pin: text(&metadata["annotations"][format!("{OURS}/node")]),
            gates: items(&spec["schedulingGates"]).filter_map(|it| text(&it["name"])).collect(),
            is_deleting: is_deleting(json),
            has_ended: has_ended(json),
            reason: text(&told["reason"])
                .filter(|_| told["status"] == "False" && told["message"] != ""),
        }
    }

    pub fn is_placeholder(&self) -> bool {
        self.stands_for.is_some()
    }

    pub fn is_gated(&self) -> bool {
        self.gates.iter().any(|gate| gate.strip_prefix(OURS) == Some("/claims"))
    }

    /// Whether it can get a node only from the scheduler that asks us.
    pub fn is_routed(&self) -> bool {
        self.spec["schedulerName"] == "gpuclaim" && self.node.is_none()
    }

    pub fn waits_for_us(&self) -> bool {
        self.is_gated() || self.is_routed()
    }

    /// Whether it is a live workload, and nothing of ours stands between it and a node.
    pub fn is_let_in(&self) -> bool {
        !self.is_placeholder() && !self.has_ended && !self.waits_for_us()
    }

    pub fn place(&self) -> Option<&str> {
        self.node.as_deref().or(self.pin.as_deref())
    }

    pub fn asks(&self, resource: &str) -> u64 {
        self.requests.get(resource).copied().unwrap_or(0)
    }
}

pub struct Vmi {
    pub key: Key,
    pub uid: String,
    pub created: Timestamp,
    pub entries: Option<Vec<Entry>>,
    pub has_ended: bool,
}

impl Vmi {
    fn of(json: &Value) -> Self {
        Self {
            key: key_of(json),
            uid: text(&json["metadata"]["uid"]).unwrap_or_default(),
            created: time(&json["metadata"]["creationTimestamp"]).unwrap_or_default(),
            entries: entries(&json["metadata"]),
            has_ended: has_ended(json),
        }
    }
}

pub struct Vm {
    pub key: Key,
    pub entries: Option<Vec<Entry>>,
}

impl Vm {
    fn of(json: &Value) -> Self {
        Self { key: key_of(json), entries: entries(&json["spec"]["template"]["metadata"]) }
    }
}
