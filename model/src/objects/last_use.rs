//! What a claim remembers of the pod that used it last.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::pool::Pool;
use super::{CPU, Kind, Labels, Name, Needs, Resources, Term, Toleration};

/// A launcher's rules take about 500 bytes.
const MOST_BYTES: usize = 4096;
const MOST_REQUESTS: usize = 32;

/// What a pod needs of its node, in a bounded size. Only [`Self::new`] makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodNeeds {
    /// Many pods have the same, so these are shared, and the volumes are kept apart.
    pub rules: Arc<Needs>,
    pub volumes: Vec<Name>,
    /// What else decides the pod's node, or why that is not known.
    pub unrecorded: Option<Name>,
}

impl PodNeeds {
    pub(super) fn new(mut needs: Needs, unrecorded: Option<Name>) -> Self {
        static RULES: Pool<Arc<Needs>> = Pool::new(|rules| Arc::strong_count(rules) > 1);
        if needs.size() > MOST_BYTES {
            return Self::unknown("TooLarge");
        }
        let volumes = std::mem::take(&mut needs.volumes);
        Self { rules: RULES.share_value(needs.into()), volumes, unrecorded }
    }

    /// Whether it has a rule by which it may not share a node with a pod like itself.
    pub fn keeps_apart(&self) -> bool {
        let rules = ["podAntiAffinity", "topologySpreadConstraints", "hostPort"];
        self.unrecorded.as_ref().is_some_and(|rule| rules.contains(&rule.as_str()))
    }

    pub(crate) fn unknown(why: &str) -> Self {
        Self::new(Needs::default(), Some(why.into()))
    }
}

impl Default for PodNeeds {
    fn default() -> Self {
        Self::new(Needs::default(), None)
    }
}

/// The default is that of a claim that has never been used.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "WireLastUse")]
pub struct LastUse {
    /// The VMI or the plain pod.
    pub user: Option<(Kind, Name)>,
    /// [`super::Vm::digest`] of the template that the pod was made from.
    pub template: Option<Name>,
    pub needs: PodNeeds,
    /// Without the GPUs.
    pub requests: Resources,
}

impl LastUse {
    /// With no more requests than it may store.
    pub(crate) fn bounded(self) -> Self {
        if self.requests.iter().count() <= MOST_REQUESTS {
            return self;
        }
        Self { needs: PodNeeds::unknown("TooLarge"), requests: Resources::default(), ..self }
    }

    /// A merge patch that makes this of `old`.
    pub(crate) fn patch(&self, old: Option<&Self>) -> Value {
        let mut patch = self.fields();
        // A merge patch keeps the keys of a map unless it gives them null.
        for (field, old) in old.map(Self::fields).unwrap_or_default() {
            let keys = old.as_object().into_iter().flat_map(|map| map.keys());
            if let Value::Object(new) = patch.entry(field).or_default() {
                keys.for_each(|key| _ = new.entry(key).or_insert(Value::Null));
            }
        }
        json!(patch)
    }

    /// Those that have a value.
    fn fields(&self) -> BTreeMap<&'static str, Value> {
        let (needs, rules) = (&self.needs, &self.needs.rules);
        let user = |kind| self.user.as_ref().filter(|it| it.0 == kind).map(|it| &it.1);
        let unit = |name: &Name| if *name == CPU { "m" } else { "" };
        let requests =
            self.requests.iter().map(|(name, amount)| (name, format!("{amount}{}", unit(name))));
        let fields = [
            ("vmi", json!(user(Kind::Vmi))),
            ("pod", json!(user(Kind::Pod))),
            ("templateDigest", json!(self.template)),
            ("nodeSelector", json!(BTreeMap::from_iter(rules.selector.iter().cloned()))),
            ("nodeSelectorTerms", json!(rules.terms)),
            ("tolerations", json!(rules.tolerations)),
            ("volumeClaims", json!(needs.volumes)),
            ("requests", json!(BTreeMap::from_iter(requests))),
            ("unrecorded", json!(needs.unrecorded)),
        ];
        let empty = [Value::Null, json!([]), json!({})];
        fields.into_iter().filter(|(_, value)| !empty.contains(value)).collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireLastUse {
    vmi: Option<Name>,
    pod: Option<Name>,
    template_digest: Option<Name>,
    node_selector: Labels,
    node_selector_terms: Option<Vec<Term>>,
    tolerations: Vec<Toleration>,
    volume_claims: Vec<Name>,
    requests: Resources,
    unrecorded: Option<Name>,
}

impl From<WireLastUse> for LastUse {
    fn from(mut wire: WireLastUse) -> Self {
        wire.requests.share();
        let needs = Needs {
            selector: wire.node_selector,
            terms: wire.node_selector_terms.filter(|terms| !terms.is_empty()),
            tolerations: wire.tolerations,
            volumes: wire.volume_claims,
        };
        Self {
            user: wire.vmi.map(|name| (Kind::Vmi, name)).or(wire.pod.map(|name| (Kind::Pod, name))),
            template: wire.template_digest,
            needs: PodNeeds::new(needs, wire.unrecorded),
            requests: wire.requests,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_leaves_nothing_of_the_use_before() {
        let uses = [
            json!({}),
            json!({"vmi": "v", "templateDigest": "d", "nodeSelector": {"a": "1", "b": "2"}, "requests": {"cpu": "1500m"}}),
            json!({"pod": "p", "nodeSelector": {"b": "3"}, "volumeClaims": ["data"], "requests": {"memory": "1024"}}),
            json!({"pod": "p", "nodeSelectorTerms": [{}], "tolerations": [{"operator": "Exists"}], "unrecorded": "hostPort"}),
        ];
        for (old, new) in uses.iter().flat_map(|old| uses.iter().map(move |new| (old, new))) {
            let parse = |json| LastUse::deserialize(json).unwrap();
            let mut stored = old.clone();
            json_patch::merge(&mut stored, &parse(new).patch(Some(&parse(old))));
            assert_eq!(stored, *new);
        }
    }
}
