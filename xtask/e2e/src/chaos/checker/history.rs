//! Records every version of every claim, pod, GPUNode and ResourceClaim.
//!
//! The watches lag independently, so the order in which events arrive means nothing. The local cluster
//! keeps all kinds in one etcd, where a `resourceVersion` is that store's revision: sorted by it, the
//! events are what really happened.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use kube::api::{Api, DynamicObject, WatchEvent, WatchParams};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::cards::Inventory;
use super::devices::Fact;
use super::facts::{Claim, Pod};
use super::usage::{self, Sighting};
use crate::chaos::dra;
use crate::client::Client;
use crate::kinds::{CLAIM, GPU_NODE, Kind, POD, RESOURCE_CLAIM};
use crate::object::Object;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub revision: u64,
    pub uid: String,
    pub version: Version,
}

#[derive(Clone, Debug, Serialize)]
pub enum Version {
    Claim(Claim),
    Pod(Pod),
    Inventory(Inventory),
    /// Of a ResourceClaim, or of a claim or a pod of the tenant that uses DRA.
    Dra(Fact),
    Gone,
}

#[derive(Default)]
pub struct History {
    /// In any order.
    pub events: Vec<Event>,
    /// Revisions at which claims or pods are unknown: a restarted API server cannot resume a watch.
    pub gaps: Vec<Range<u64>>,
    /// The versions of claims, in the order and at the time in which they arrived.
    pub sightings: Vec<Sighting>,
}

pub struct Recorder {
    stop: watch::Sender<bool>,
    tracks: JoinSet<History>,
}

impl Recorder {
    pub async fn start(client: &Client) -> Self {
        let (stop, mut tracks) = (watch::Sender::new(false), JoinSet::new());
        for kind in [CLAIM, POD, GPU_NODE, RESOURCE_CLAIM] {
            let mut track = Track {
                client: client.clone(),
                kind,
                revision: 0,
                uids: BTreeSet::new(),
                history: History::default(),
            };
            track.list().await;
            let mut stop = stop.subscribe();
            tracks.spawn(async move {
                tokio::select! {
                    () = track.follow() => {}
                    _ = stop.wait_for(|stop| *stop) => {}
                }
                // The other watch may be ahead of this one.
                track.history.gaps.push(track.revision + 1..u64::MAX);
                if kind == GPU_NODE {
                    // Each changes too seldom for a gap to hide a whole version.
                    track.history.gaps.clear();
                }
                track.history
            });
        }
        Self { stop, tracks }
    }

    pub async fn finish(self) -> History {
        self.stop.send_replace(true);
        let mut all = History::default();
        for track in self.tracks.join_all().await {
            all.events.extend(track.events);
            all.gaps.extend(track.gaps);
            all.sightings.extend(track.sightings);
        }
        all
    }
}

struct Track {
    client: Client,
    kind: Kind,
    /// Everything up to here is recorded.
    revision: u64,
    uids: BTreeSet<String>,
    history: History,
}

impl Track {
    async fn follow(&mut self) {
        loop {
            if let Err(kube::Error::Api(status)) = self.watch().await
                && status.code == 410
            {
                self.list().await;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn watch(&mut self) -> kube::Result<()> {
        let api = Api::<DynamicObject>::all_with(self.client.kube(), &self.kind.api_resource());
        let mut events =
            api.watch(&WatchParams::default(), &self.revision.to_string()).await?.boxed();
        while let Some(event) = events.try_next().await? {
            let (object, is_gone) = match event {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => (json!(object), false),
                WatchEvent::Deleted(object) => (json!(object), true),
                WatchEvent::Bookmark(_) => continue,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            };
            self.revision = revision(&object);
            self.record(object.uid(), (!is_gone).then_some(&object));
        }
        Ok(())
    }

    async fn list(&mut self) {
        let list = loop {
            match self.client.read(&self.kind.path("")).await {
                Ok(list) => break list,
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        };
        self.history.gaps.push(self.revision + 1..revision(&list));
        self.revision = revision(&list);
        let mut missing = self.uids.clone();
        for object in list.items("/items") {
            missing.remove(object.uid());
            self.record(object.uid(), Some(object));
        }
        missing.iter().for_each(|uid| self.record(uid, None));
    }

    fn record(&mut self, uid: &str, object: Option<&Value>) {
        let revision = object.filter(|_| self.kind == GPU_NODE).map_or(self.revision, revision);
        self.history.sightings.extend(
            (self.kind == CLAIM).then(|| Sighting::new(usage::now(), revision, uid, object)),
        );
        let version = match object {
            Some(node) if self.kind == GPU_NODE => match Inventory::read(node) {
                Some(inventory) => Version::Inventory(inventory),
                None => return,
            },
            Some(it) if self.kind == RESOURCE_CLAIM || it.namespace() == dra::NAMESPACE => {
                Version::Dra(Fact::read(self.kind, it))
            }
            Some(claim) if self.kind == CLAIM => Version::Claim(Claim::read(claim)),
            Some(pod) => Version::Pod(Pod::read(pod)),
            None => Version::Gone,
        };
        if object.is_some() {
            self.uids.insert(uid.into())
        } else {
            self.uids.remove(uid)
        };
        self.history.events.push(Event { revision, uid: uid.into(), version });
    }
}

fn revision(object: &Value) -> u64 {
    object
        .text("/metadata/resourceVersion")
        .parse()
        .expect("the local cluster's versions are etcd's revisions")
}
