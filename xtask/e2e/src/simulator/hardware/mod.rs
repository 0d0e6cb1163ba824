//! Gives each node that has the annotation [`CARDS`] a sysfs tree, a pod-resources socket and the real agent.
//!
//! The socket and the agent are there while the node is Ready. The tree lasts as long as the Node object, so a card
//! that a scenario takes out stays out through a reboot.

mod agent;
mod pod_resources;
mod sysfs;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use self::agent::Agent;
use self::pod_resources::DeviceManager;
pub use self::sysfs::{Card, Sysfs};
use crate::client::Client;
use crate::kinds::Key;
use crate::mirror::Mirror;
use crate::object::Object;

/// On a Node, from its creation: `<resource name>=<number of cards>`, or several with commas between. The cards
/// take the slots in that order.
pub const CARDS: &str = "simulator.gpu.cozystack.io/cards";

pub struct Hardware {
    client: Client,
    mirror: Arc<Mirror>,
    cluster_dir: PathBuf,
    machines: Mutex<HashMap<String, Machine>>,
}

struct Machine {
    uid: String,
    /// Empty while the node is down.
    daemons: JoinSet<()>,
}

impl Hardware {
    pub fn new(client: &Client, mirror: &Arc<Mirror>, cluster_dir: &Path) -> Self {
        Self {
            client: client.clone(),
            mirror: mirror.clone(),
            cluster_dir: cluster_dir.to_owned(),
            machines: Mutex::default(),
        }
    }

    pub async fn sync(&self, key: &Key) {
        if let Err(error) = self.follow(key).await {
            tracing::error!(%key, "cannot simulate the node's cards: {error:#}");
        }
    }

    async fn follow(&self, key: &Key) -> Result<()> {
        let node = self.mirror.get(key).filter(|node| node.annotation(CARDS).is_some());
        let folder = folder(&self.cluster_dir, &key.name);
        let mut machines = self.machines.lock().await;
        if let Some(machine) = machines.get_mut(&key.name) {
            let same = node.as_ref().filter(|node| node.uid() == machine.uid);
            if !same.is_some_and(|node| node.is("Ready")) {
                machine.daemons.shutdown().await;
            }
            if same.is_none() {
                machines.remove(&key.name);
                fs::remove_dir_all(&folder)?;
            }
        }
        let Some(node) = node else { return Ok(()) };
        let slots = cards(&node)?;
        if !folder.exists() {
            let sysfs = Sysfs::of(&self.cluster_dir, &key.name);
            (0..=u8::MAX).take(slots.len()).try_for_each(|slot| sysfs.plug(Card(slot)))?;
            fs::create_dir_all(folder.join("proc"))?;
        }
        let machine = machines
            .entry(key.name.clone())
            .or_insert_with(|| Machine { uid: node.uid().to_owned(), daemons: JoinSet::new() });
        if node.is("Ready") && machine.daemons.is_empty() {
            let devices = DeviceManager::new(&self.mirror, key, slots);
            machine.daemons.spawn(pod_resources::serve(&folder, devices)?);
            machine.daemons.spawn(Agent::new(&self.client, &self.cluster_dir, &node).keep());
        }
        Ok(())
    }
}

fn folder(cluster_dir: &Path, node: &str) -> PathBuf {
    cluster_dir.join("nodes").join(node)
}

/// The resource name of the card in each slot.
fn cards(node: &Value) -> Result<Vec<String>> {
    let text = node.annotation(CARDS).unwrap_or_default();
    let group = |text: &str| {
        let (resource, count) = text.split_once('=')?;
        Some(vec![resource.trim().to_owned(); count.trim().parse::<u8>().ok()?.into()])
    };
    let groups: Option<Vec<_>> = text.split(',').map(group).collect();
    groups.map(|groups| groups.concat()).filter(|slots| slots.len() <= 255).with_context(|| {
        format!("{CARDS} is {text:?}: write a resource name and up to 255, as nvidia.com/gpu=2")
    })
}
