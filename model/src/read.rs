//! Live reads, for when absent from a cache is not absent.

use crate::objects::{
    CREATED_BY_LABEL, Claim, Class, ConsumerId, ConsumerRef, Key, Kind, Meta, Name, Node, Object,
    Pod, Vmi, of_type,
};

/// A list of objects, to be fetched past every cache.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Read {
    pub kind: Kind,
    /// Empty for all namespaces, or a kind that has none.
    pub namespace: Name,
    pub name: Option<Name>,
    /// A key and its value.
    pub label: Option<(&'static str, Name)>,
}

impl Read {
    pub fn all(kind: Kind, namespace: impl Into<Name>) -> Self {
        Self { kind, namespace: namespace.into(), name: None, label: None }
    }

    pub fn one(kind: Kind, key: &Key) -> Self {
        Self { name: Some(key.name.clone()), ..Self::all(kind, key.namespace.clone()) }
    }

    fn pods_of(consumer: &ConsumerRef) -> Self {
        let launchers = Self::all(Kind::Pod, consumer.key.namespace.clone());
        match consumer.kind {
            Kind::Vmi => {
                Self { label: Some((CREATED_BY_LABEL, consumer.uid.clone())), ..launchers }
            }
            _ => Self::one(Kind::Pod, &consumer.key),
        }
    }
}

/// What must be confirmed live before a write goes out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Guard {
    /// It has ended or is gone, and none of its pods is live.
    Ended(ConsumerRef),
    /// None of its live pods is bound, or pinned and past our gate.
    NotStarted(ConsumerRef),
    /// It is gone or not Ready.
    NodeFailed(Name),
    Unchanged {
        kind: Kind,
        key: Key,
        version: Name,
    },
    /// Admission in this namespace gets an answer from our webhook. No read shows that: the caller must try.
    WebhookAnswers(Name),
    /// No class has any of these resource names.
    Unclassed(Vec<Name>),
    /// No more than so many of its claims are held on the node.
    Uncovered {
        consumer: ConsumerId,
        node: Name,
        claims: usize,
    },
}

impl Guard {
    pub(crate) fn unchanged(kind: Kind, meta: &Meta) -> Self {
        Self::Unchanged { kind, key: meta.key.clone(), version: meta.version.clone() }
    }

    /// To be made in this order: a VMI that has ended gets no further pod.
    pub fn reads(&self) -> Vec<Read> {
        match self {
            Self::Ended(consumer) if consumer.kind == Kind::Vmi => {
                vec![Read::one(Kind::Vmi, &consumer.key), Read::pods_of(consumer)]
            }
            Self::Ended(consumer) | Self::NotStarted(consumer) => vec![Read::pods_of(consumer)],
            Self::WebhookAnswers(_) => Vec::new(),
            Self::Unchanged { kind, key, .. } => vec![Read::one(*kind, key)],
            Self::NodeFailed(node) => vec![Read::one(Kind::Node, &Key::cluster(node.clone()))],
            Self::Unclassed(_) => vec![Read::all(Kind::Class, "")],
            Self::Uncovered { consumer, .. } => {
                vec![Read::all(Kind::Claim, consumer.namespace.clone())]
            }
        }
    }

    /// Judges all that the reads found.
    pub fn holds(&self, found: &[Object]) -> bool {
        let live_pods = |consumer: &ConsumerRef| {
            let id = Some(consumer.id());
            of_type::<Pod>(found).filter(move |pod| !pod.has_ended && pod.consumer() == id)
        };
        match self {
            Self::Ended(consumer) => {
                of_type::<Vmi>(found).all(|vmi| vmi.meta.uid != consumer.uid || vmi.has_ended)
                    && live_pods(consumer).next().is_none()
            }
            Self::NotStarted(consumer) => live_pods(consumer)
                .all(|pod| pod.is_gated() || (pod.node.is_none() && pod.our_pin().is_none())),
            Self::NodeFailed(_) => of_type::<Node>(found).all(|node| node.down_since.is_some()),
            Self::Unchanged { version, .. } => found.iter().any(|it| it.meta().version == *version),
            Self::WebhookAnswers(_) => true,
            Self::Unclassed(names) => {
                of_type::<Class>(found).all(|class| !names.contains(&class.spec.resource))
            }
            Self::Uncovered { consumer, node, claims } => {
                let covers =
                    |claim: &&Claim| claim.is_attached_to(consumer) && claim.home() == Some(node);
                of_type::<Claim>(found).filter(covers).count() <= *claims
            }
        }
    }
}
