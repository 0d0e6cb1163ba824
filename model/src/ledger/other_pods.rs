//! What pods without devices take of their nodes. The store does not have them, since there are so many.

use std::collections::BTreeMap;
use std::mem::take;

use super::Ledger;
use super::charges::unclaimed;
use crate::objects::{Key, OtherPod, PodDigest, PodLoad};

pub(super) type OtherPods = BTreeMap<PodDigest, PodLoad>;

impl Ledger {
    pub(super) fn put_other_pod(&mut self, OtherPod { id, load }: OtherPod) {
        let old = match &load {
            Some(load) => self.other_pods.insert(id, load.clone()),
            None => self.other_pods.remove(&id),
        };
        if old != load {
            load.iter().for_each(|load| self.post_load(load, 1));
            old.iter().for_each(|load| self.post_load(load, -1));
        }
    }

    /// For a pod that is gone, or is in the store now.
    pub(super) fn remove_other_pod(&mut self, key: &Key) {
        self.put_other_pod(OtherPod { id: PodDigest::of(key), load: None });
    }

    /// Those in `kept` keep their last value.
    pub(super) fn replace_other_pods(&mut self, listed: Vec<OtherPod>, kept: &[Key]) {
        let old = take(&mut self.other_pods);
        let mut new: OtherPods =
            listed.into_iter().filter_map(|it| Some((it.id, it.load?))).collect();
        new.extend(
            kept.iter().map(PodDigest::of).filter_map(|id| Some((id, old.get(&id)?.clone()))),
        );
        for (these, those, sign) in [(&new, &old, 1), (&old, &new, -1)] {
            let differing = these.iter().filter(|(id, load)| those.get(id) != Some(load));
            differing.for_each(|(_, load)| self.post_load(load, sign));
        }
        self.other_pods = new;
    }

    /// For totals that have been cleared.
    pub(super) fn post_other_pods(&mut self) {
        let all = take(&mut self.other_pods);
        all.values().for_each(|load| self.post_load(load, 1));
        self.other_pods = all;
    }

    fn post_load(&mut self, (node, requests): &PodLoad, sign: i128) {
        for (account, amount) in unclaimed(node, requests) {
            self.post(account, sign * amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::ledger::{Account, Change};
    use crate::objects::{Kind, MEMORY, Object};

    fn pod(name: u8, (memory, has_gpu, has_ended): (u64, bool, bool)) -> Object {
        let limits = json!({"memory": memory, "a.io/gpu": u8::from(has_gpu)});
        let pod = json!({
            "metadata": {"namespace": "team", "name": name.to_string(), "uid": name.to_string()},
            "spec": {"nodeName": "n1", "containers": [{"resources": {"limits": limits}}]},
            "status": {"phase": if has_ended { "Succeeded" } else { "Running" }},
        });
        Kind::Pod.parse(&pod.to_string()).unwrap()
    }

    proptest! {
        #[test]
        fn a_node_is_charged_for_each_live_pod_once_however_the_ledger_learns_of_it(
            steps in prop::collection::vec((0..4u8, prop::option::of((1..9u64, any::<bool>(), any::<bool>())), 0..5u8), 0..20),
        ) {
            let (mut ledger, mut pods) = (Ledger::default(), BTreeMap::new());
            for (name, shape, way) in steps {
                let key = Key::new("team", name.to_string());
                let is_unreadable = way == 0;
                if !is_unreadable {
                    pods.remove(&name);
                    pods.extend(shape.map(|shape| (name, shape)));
                }
                let readable = pods.iter().filter(|it| !is_unreadable || *it.0 != name);
                let mut objects = Vec::from_iter(readable.map(|(name, shape)| pod(*name, *shape)));
                let change = match (way, shape) {
                    (0 | 1, _) => {
                        let other_pods = objects.iter().filter_map(OtherPod::of).collect();
                        objects.retain(|it| OtherPod::of(it).is_none());
                        let kept = Vec::from_iter(is_unreadable.then_some(key));
                        Change::Listed { kind: Kind::Pod, objects, kept, other_pods }
                    }
                    (2, _) => Change::listed(Kind::Pod, objects),
                    (_, Some(shape)) => Change::Applied(pod(name, shape)),
                    (_, None) => Change::Deleted(Kind::Pod, key),
                };
                ledger.needs_rebuild = way == 3;
                ledger.observe(change, Timestamp::UNIX_EPOCH);
                let live: u64 = pods.values().filter(|it| !it.2).map(|it| it.0).sum();
                prop_assert_eq!(ledger.total(&Account::Unclaimed("n1".into(), MEMORY)), live);
            }
        }
    }
}
