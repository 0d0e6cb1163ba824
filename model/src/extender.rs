//! What the scheduler asks its extender, and the answers. [`crate::Engine::ask`] takes the questions.

use std::collections::BTreeMap;

use crate::objects::{Key, Name};

/// One question about one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub pod: Key,
    pub uid: Name,
    pub question: Question,
}

/// For each node, the UIDs of the pods to preempt there.
pub type Victims = BTreeMap<Name, Vec<Name>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Question {
    Filter(Vec<Name>),
    Prioritize(Vec<Name>),
    Preempt(Victims),
    Bind(Name),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Filtered {
        fitting: Vec<Name>,
        refused: Vec<(Name, Refusal)>,
    },
    /// The nodes that are preferred.
    Best(Vec<Name>),
    Victims(Victims),
    Bound,
    /// We book nothing for this pod, so the scheduler's own choice stands.
    NotOurs,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// It is the same at each attempt: the scheduler writes it to the pod, and tries a changed pod again.
    pub reason: Name,
    /// Whether preempting pods there could help.
    pub is_resolvable: bool,
}
