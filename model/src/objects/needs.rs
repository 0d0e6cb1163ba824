//! What a workload demands of its node, judged as the scheduler does.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{Labels, Name, Node, Selector, Taint};

const NAME_FIELD: &str = "metadata.name";

/// The selectors, tolerations and volumes of a pod, a VMI or a VM's template.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Needs {
    pub selector: Labels,
    /// The required node affinity, if there is one. One term must match.
    pub terms: Option<Vec<Term>>,
    pub tolerations: Vec<Toleration>,
    /// Names of PersistentVolumeClaims.
    pub volumes: Vec<Name>,
}

impl Needs {
    pub fn selects(&self, node: &Node) -> bool {
        self.selector.selects(&node.labels)
            && self.terms.as_ref().is_none_or(|terms| terms.iter().any(|term| term.matches(node)))
    }

    /// About how many comparisons it takes to match one node.
    pub(crate) fn rule_count(&self) -> usize {
        let terms = self.terms.iter().flatten();
        let rules = terms.flat_map(|term| term.match_expressions.iter().chain(&term.match_fields));
        let affinity: usize = rules.map(|rule| rule.values.len().max(1)).sum();
        let empty_terms = self.terms.iter().flatten().filter(|term| term.is_empty()).count();
        self.selector.iter().count() + affinity + empty_terms + self.volumes.len()
    }

    /// Labels that every node it selects must have.
    pub(crate) fn required_labels(&self) -> impl Iterator<Item = (&Name, &Name)> {
        let only_term = self.terms.iter().filter(|terms| terms.len() == 1).flatten();
        let rules = only_term.flat_map(|term| &term.match_expressions);
        let exact = rules.filter(|rule| rule.operator == "In" && rule.values.len() == 1);
        let selector = self.selector.iter().map(|(key, value)| (key, value));
        selector.chain(exact.map(|rule| (&rule.key, &rule.values[0])))
    }

    /// Whether every term that can match at all is limited to this node.
    pub fn is_pinned_to(&self, node: &str) -> bool {
        let mut terms = self.usable_terms().peekable();
        terms.peek().is_some() && terms.all(|term| term.pins().any(|pin| pin == node))
    }

    /// The only node that the terms allow by name.
    pub fn pin(&self) -> Option<&Name> {
        self.usable_terms().next()?.pins().find(|node| self.is_pinned_to(node))
    }

    /// The terms, limited to `node`. An empty term matches nothing, and a pin would widen it.
    pub(crate) fn terms_pinned_to(&self, node: &Name) -> Vec<Term> {
        let pin = Requirement::pin(node);
        let Some(mut terms) = self.terms.clone().filter(|terms| !terms.is_empty()) else {
            return vec![Term { match_fields: vec![pin], ..Term::default() }];
        };
        for term in terms.iter_mut().filter(|term| !term.is_empty()) {
            term.match_fields.push(pin.clone());
        }
        terms
    }

    /// What these were before [`Self::terms_pinned_to`].
    pub(crate) fn without_pin(&self, node: &Name) -> Self {
        let pin = Requirement::pin(node);
        let mut terms = self.terms.clone().unwrap_or_default();
        let was_only_pin = matches!(&*terms, [only] if only.match_expressions.is_empty() && only.match_fields == [pin.clone()]);
        for term in &mut terms {
            if let Some(last) = term.match_fields.iter().rposition(|rule| *rule == pin) {
                term.match_fields.remove(last);
            }
        }
        Self {
            terms: Some(terms).filter(|terms| !terms.is_empty() && !was_only_pin),
            ..self.clone()
        }
    }

    /// Those of `wanted` that the workload does not have yet.
    pub(crate) fn missing<'a>(
        &self,
        wanted: impl IntoIterator<Item = &'a Toleration>,
    ) -> Vec<Toleration> {
        let mut missing = Vec::new();
        for toleration in wanted {
            if !self.tolerations.iter().chain(&missing).any(|known| known.is_same(toleration)) {
                missing.push(toleration.clone());
            }
        }
        missing
    }

    /// About how many bytes these take as JSON.
    pub(super) fn size(&self) -> usize {
        const PER_TEXT: usize = 12;
        let terms = || self.terms.iter().flatten();
        let rules =
            terms().flat_map(|term| term.match_expressions.iter().chain(&term.match_fields));
        let texts = (self.selector.iter().flat_map(|(key, value)| [key, value]))
            .chain(
                rules.flat_map(|rule| [&rule.key, &rule.operator].into_iter().chain(&rule.values)),
            )
            .chain(
                self.tolerations
                    .iter()
                    .flat_map(|it| [&it.key, &it.operator, &it.value, &it.effect]),
            )
            .chain(&self.volumes);
        texts.map(|text| text.len() + PER_TEXT).sum::<usize>() + terms().count() * 2 * PER_TEXT
    }

    fn usable_terms(&self) -> impl Iterator<Item = &Term> {
        self.terms.iter().flatten().filter(|term| !term.is_empty())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Term {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_fields: Vec<Requirement>,
}

impl Term {
    pub fn is_empty(&self) -> bool {
        self.match_expressions.is_empty() && self.match_fields.is_empty()
    }

    pub fn matches(&self, node: &Node) -> bool {
        let field = |key: &str| (key == NAME_FIELD).then(|| node.meta.name());
        !self.is_empty()
            && self.match_expressions.iter().all(|rule| rule.accepts(node.labels.get(&rule.key)))
            && self.match_fields.iter().all(|rule| rule.accepts(field(&rule.key)))
    }

    pub(super) fn pins(&self) -> impl Iterator<Item = &Name> {
        (self.match_fields.iter())
            .filter(|rule| {
                rule.key == NAME_FIELD && rule.operator == "In" && rule.values.len() == 1
            })
            .flat_map(|rule| &rule.values)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(default)]
pub struct Requirement {
    pub key: Name,
    pub operator: Name,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Name>,
}

impl Requirement {
    pub(crate) fn pin(node: &Name) -> Self {
        Self { key: NAME_FIELD.into(), operator: "In".into(), values: vec![node.clone()] }
    }

    /// Whether the key's value, or its absence, meets this.
    pub fn accepts(&self, value: Option<&Name>) -> bool {
        let is_listed = || value.is_some_and(|value| self.values.contains(value));
        let order = || {
            let number = |text: &Name| text.parse::<i64>().ok();
            Some(number(value?)?.cmp(&number(self.values.first()?)?))
        };
        match self.operator.as_str() {
            "In" => is_listed(),
            "NotIn" => !is_listed(),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Toleration {
    #[serde(skip_serializing_if = "Name::is_empty")]
    pub key: Name,
    #[serde(skip_serializing_if = "Name::is_empty")]
    pub operator: Name,
    #[serde(skip_serializing_if = "Name::is_empty")]
    pub value: Name,
    #[serde(skip_serializing_if = "Name::is_empty")]
    pub effect: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub toleration_seconds: Option<i64>,
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        (self.effect.is_empty() || self.effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && match self.operator() {
                "Exists" => true,
                "Equal" => self.value == taint.value,
                _ => false,
            }
    }

    fn operator(&self) -> &str {
        if self.operator.is_empty() { "Equal" } else { &self.operator }
    }

    fn is_same(&self, other: &Self) -> bool {
        (&self.key, self.operator(), &self.value, &self.effect)
            == (&other.key, other.operator(), &other.value, &other.effect)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireAffinity {
    pub node_affinity: WireNodeAffinity,
    pub pod_affinity: WirePodAffinity,
    pub pod_anti_affinity: WirePodAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct WirePodAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Vec<WirePodTerm>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WirePodTerm {
    pub topology_key: Name,
    pub label_selector: Option<Selector>,
    pub namespaces: Vec<IgnoredAny>,
    pub namespace_selector: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireNodeAffinity {
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Vec<IgnoredAny>,
    required_during_scheduling_ignored_during_execution: Option<WireTerms>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireTerms {
    pub node_selector_terms: Option<Vec<Term>>,
}

/// A volume of a pod or a VMI.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireVolume {
    persistent_volume_claim: Option<Box<WireVolume>>,
    ephemeral: Option<Box<WireVolume>>,
    data_volume: Option<Box<WireVolume>>,
    pub host_path: Option<IgnoredAny>,
    claim_name: Option<Name>,
    name: Option<Name>,
}

impl WireVolume {
    /// The name of the PersistentVolumeClaim that Kubernetes makes for an ephemeral volume of this pod.
    pub fn generated_claim(&self, pod: &str) -> Option<Name> {
        self.ephemeral.as_ref().and(self.name.as_ref()).map(|name| format!("{pod}-{name}").into())
    }

    fn claim(self) -> Option<Name> {
        match (self.persistent_volume_claim, self.data_volume) {
            (Some(source), _) => source.claim_name,
            (_, Some(source)) => source.name,
            _ => self.ephemeral?.persistent_volume_claim?.claim_name,
        }
    }
}

impl Needs {
    pub(super) fn new(
        selector: Labels,
        affinity: WireAffinity,
        tolerations: Vec<Toleration>,
        volumes: Vec<WireVolume>,
    ) -> Self {
        let required = affinity.node_affinity.required_during_scheduling_ignored_during_execution;
        Self {
            selector,
            terms: required.and_then(|terms| terms.node_selector_terms).filter(|t| !t.is_empty()),
            tolerations,
            volumes: volumes.into_iter().filter_map(WireVolume::claim).collect(),
        }
    }
}
