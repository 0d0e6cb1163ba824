//! A restless tenant: orders, resizes, starts, stops and deletes at random, and never waits for a result.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::checker::Site;
use super::site::{self, CLASSES};
use crate::client::{Answer, Client};
use crate::harness::{Build, template};
use crate::kinds::{CLAIM, CLAIM_SET, Key, POD, REPLICA_SET, VM, VMI};
use crate::object::{Object, blank};
use crate::simulator::EXIT_CODE;

/// Each with its class and its first count.
const CLAIMS: [(&str, &str, u32); 3] =
    [("small", "a100", 1), ("large", "a100", 2), ("other", "l40", 1)];
/// No workload names these, so they are there to be repacked.
const SPARE_CLAIMS: [&str; 2] = ["spare-a", "spare-b"];
const VMS: [&str; 3] = ["vm-a", PARTICULAR_VM, LEGACY_VM];
/// Runs only on nodes with its CPU model.
const PARTICULAR_VM: &str = "vm-b";
/// Asks by resource name, and may have a claim `for` it.
const LEGACY_VM: &str = "legacy";
/// The checker tells by its name that a set is `AllOrNothing`.
const SETS: [&str; 2] = [Site::WHOLE_SET, "each"];
const GANG: &str = "gang";
const MOST_PODS: usize = 3;

pub struct Tenant {
    client: Client,
    namespace: &'static str,
    dice: Rng,
    /// Oldest first.
    pods: VecDeque<Key>,
    pub tried: u64,
    pub done: u64,
}

impl Tenant {
    pub fn new(client: &Client, namespace: &'static str, dice: Rng) -> Self {
        Self { client: client.clone(), namespace, dice, pods: VecDeque::new(), tried: 0, done: 0 }
    }

    /// Never returns.
    pub async fn work(&mut self) {
        loop {
            let outcome = self.act().await;
            self.tried += 1;
            self.done += u64::from(outcome.is_ok());
            tokio::time::sleep(Duration::from_millis(self.dice.u64(..1_000))).await;
        }
    }

    async fn act(&mut self) -> Answer<()> {
        let (claim, class, count) = self.pick(&CLAIMS);
        let (claim, vm) =
            (CLAIM.key(self.namespace, claim), VM.key(self.namespace, self.pick(&VMS)));
        let legacy_claim = CLAIM.key(self.namespace, LEGACY_VM);
        let run = |strategy| json!({"spec": {"runStrategy": strategy}});
        let spare = CLAIM.key(self.namespace, self.pick(&SPARE_CLAIMS));
        let created = match self.dice.u8(..42) {
            0..4 => {
                blank(&claim).spec(json!({"className": class, "count": count})).spec(self.terms())
            }
            4 => blank(&legacy_claim)
                .spec(json!({"className": CLASSES[0], "for": {"virtualMachine": LEGACY_VM}})),
            5..9 => self.vm(&vm),
            9..14 if self.pods.len() < MOST_PODS => self.new_pod(),
            9..15 => return self.delete_oldest_pod().await,
            15..17 => return self.client.delete(&claim).await,
            17 => return self.client.delete(&legacy_claim).await,
            18..20 => return self.client.patch(&vm, run("Always")).await.map(drop),
            20..22 => return self.client.patch(&vm, run("Halted")).await.map(drop),
            22..24 => return self.client.delete(&VMI.key(self.namespace, &vm.name)).await,
            24..26 => return self.client.delete(&vm).await,
            26..28 => blank(&spare).spec(json!({"className": class})).spec(self.terms()),
            28..30 => return self.client.delete(&spare).await,
            35.. => return self.act_on_sets().await,
            _ => {
                let edit = json!({"spec": self.edit()});
                return self.client.patch(&claim, edit).await.map(drop);
            }
        };
        self.client.create(&created).await.map(drop)
    }

    async fn act_on_sets(&mut self) -> Answer<()> {
        let (set, gang) = (
            CLAIM_SET.key(self.namespace, self.pick(&SETS)),
            REPLICA_SET.key(self.namespace, GANG),
        );
        let (class, is_whole) = (self.pick(&CLASSES), set.name == Site::WHOLE_SET);
        let created = match self.dice.u8(..14) {
            0..4 if is_whole => blank(&set).spec(json!({"replicas": 2, "sameTopologyKey": Site::RACK, "template": {"className": class}})),
            0..4 => blank(&set).spec(json!({"replicas": 1, "booking": "Each", "template": {"className": class}})),
            4..8 => return self.client.delete(&set).await,
            8 => {
                let replicas = json!({"spec": {"replicas": self.dice.u8(..3)}});
                return self.client.patch(&CLAIM_SET.key(self.namespace, SETS[1]), replicas).await.map(drop);
            }
            9..11 => {
                let (labels, size) = (json!({"app": GANG}), json!({"gpu.cozystack.io/gang-size": "2"}));
                let spec = pod(&POD.key("", "")).asking(&site::resource(class), 1)["spec"].take();
                let template = json!({"metadata": {"labels": labels, "annotations": size}, "spec": spec});
                blank(&gang).spec(json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template}))
            }
            _ => return self.client.delete(&gang).await,
        };
        self.client.create(&created).await.map(drop)
    }

    /// They are not edited later, so the checker knows what held at each write.
    fn terms(&mut self) -> Value {
        json!({"whenIdle": self.pick(&["Keep", "Lend"]), "onExpiry": self.pick(&["Wait", "Stop"])})
    }

    fn edit(&mut self) -> Value {
        let soon = Timestamp::now() + SignedDuration::from_secs(self.dice.i64(0..5));
        match self.dice.u8(..8) {
            0 => json!({"expiresAt": format!("{soon:.0}")}),
            1 | 2 => json!({"expiresAt": null}),
            3 => json!({"releaseAfterIdle": format!("{}s", self.dice.u8(1..6))}),
            _ => json!({"count": self.dice.u8(1..=3)}),
        }
    }

    async fn delete_oldest_pod(&mut self) -> Answer<()> {
        if let Some(oldest) = self.pods.front() {
            self.client.delete(oldest).await?;
            self.pods.pop_front();
        }
        Ok(())
    }

    fn vm(&mut self, key: &Key) -> Value {
        let vm = vm(key, (key.name == PARTICULAR_VM).then_some(site::CPU_MODEL));
        if key.name == LEGACY_VM {
            return vm.asking(&site::resource(CLASSES[0]), self.dice.u32(1..=2));
        }
        let (claim, template) = (self.named_claim(), self.template());
        vm.using(
            &self
                .pick(&[
                    json!([claim]),
                    json!([claim]),
                    json!([template]),
                    json!([claim, template]),
                ])
                .to_string(),
        )
    }

    fn new_pod(&mut self) -> Value {
        let key = POD.key(self.namespace, &format!("pod-{}", self.tried));
        let ends_at_once = self.dice.u8(..4) == 0;
        let pod = pod(&key).annotated(json!({EXIT_CODE: ends_at_once.then_some("0")}));
        self.pods.push_back(key);
        let claims = match self.dice.u8(..11) {
            8.. => {
                return pod
                    .using(&json!([self.template()]).to_string())
                    .borrowing()
                    .slow_to_stop(3);
            }
            6.. => return pod.on_set(self.pick(&SETS)),
            0 => return pod.asking(&site::resource(self.pick(&CLASSES)), self.dice.u32(1..=2)),
            1 => json!([self.named_claim()]),
            2 => json!([{"claim": CLAIMS[0].0}, {"claim": CLAIMS[2].0}]),
            3 => json!([self.named_claim(), self.template()]),
            4 => json!([self.template(), self.template()]),
            _ => json!([self.template()]),
        };
        pod.using(&claims.to_string())
    }

    fn named_claim(&mut self) -> Value {
        json!({"claim": self.pick(&CLAIMS).0})
    }

    fn template(&mut self) -> Value {
        template(self.pick(&CLASSES), self.pick(&[1, 1, 2]))
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.dice.usize(..choices.len())].clone()
    }
}

/// With no GPUs.
pub fn vm(key: &Key, cpu_model: Option<&str>) -> Value {
    let cpu = cpu_model.map(|model| json!({"model": model}));
    let domain = json!({"cpu": cpu, "memory": {"guest": "256Mi"}, "devices": {}});
    blank(key).spec(json!({"runStrategy": "Always", "template": {"spec": {"domain": domain}}}))
}

/// With no GPUs.
pub fn pod(key: &Key) -> Value {
    blank(key)
        .with(json!({"spec": {"containers": [{"name": "main", "image": "registry.example/work"}]}}))
}
