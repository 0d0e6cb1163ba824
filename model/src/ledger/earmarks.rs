//! Who has waited too long, and which nodes are saved for them.
//!
//! An earmark is in a claim's status. The queue for it is not: planning every waiter once rebuilds it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{Ledger, Link, Subject};
use crate::objects::{Claim, Name};
use crate::policy;

/// A waiter's place in the queue for an earmark: Lost claims first, then by priority, then by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Turn {
    Lost(Timestamp),
    Order(Reverse<i32>, Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Starving {
    pub turn: Turn,
    pub classes: BTreeSet<Name>,
}

#[derive(Debug, Default)]
pub(super) struct StarvingQueues {
    by_subject: BTreeMap<Subject, Starving>,
    by_class: BTreeSet<(Name, Turn, Subject)>,
}

impl StarvingQueues {
    fn oldest_first(&self, class: &Name) -> impl Iterator<Item = (Turn, &Subject)> {
        let first =
            (class.clone(), Turn::Lost(Timestamp::MIN), Subject::Consumer(Default::default()));
        let queue = self.by_class.range(first..).take_while(move |(known, ..)| known == class);
        queue.map(|(_, turn, subject)| (*turn, subject))
    }
}

impl Ledger {
    /// A claim to which writes fail can neither use its earmark nor give it up, so that one does not count.
    pub(crate) fn earmark_holders(&self, class: &Name) -> impl Iterator<Item = &Claim> + use<'_> {
        let holders = self.store.linked::<Claim>(Link::Earmarks(class.clone()));
        holders.filter(|claim| self.write_failure(&claim.meta.key).is_none())
    }

    pub(crate) fn is_earmarked(&self, class: &Name, node: &Name) -> bool {
        self.earmarks_on(class, node).next().is_some()
    }

    pub(crate) fn earmarks_on<'a>(
        &'a self,
        class: &'a Name,
        node: &Name,
    ) -> impl Iterator<Item = &'a Claim> + use<'a> {
        let holders = self.store.linked::<Claim>(Link::EarmarksNode(node.clone()));
        holders.filter(move |claim| {
            claim.class == *class && self.write_failure(&claim.meta.key).is_none()
        })
    }

    /// An order of a higher priority passes the earmark of any claim but a Lost one.
    pub(crate) fn is_earmarked_against(&self, class: &Name, node: &Name, priority: i32) -> bool {
        self.earmarks_on(class, node)
            .any(|claim| claim.is_lost() || policy::claim_priority(self, claim) >= priority)
    }

    pub(crate) fn is_starving(&self, subject: &Subject) -> bool {
        self.starving.by_subject.contains_key(subject)
    }

    /// Whether nobody has starved longer in any of its classes.
    pub(crate) fn is_first_to_starve(&self, subject: &Subject, starving: &Starving) -> bool {
        starving.classes.iter().all(|class| {
            let rival = self.starving.oldest_first(class).find(|(_, other)| *other != subject);
            rival.is_none_or(|rival| (starving.turn, subject) < rival)
        })
    }

    /// Returns the others that have thereby become, or ceased to be, the first of a class.
    pub(crate) fn note_starving(
        &mut self,
        subject: &Subject,
        new: Option<Starving>,
    ) -> Vec<Subject> {
        let queues = &mut self.starving;
        if queues.by_subject.get(subject) == new.as_ref() {
            return Vec::new();
        }
        let old = queues.by_subject.remove(subject);
        let mut affected = Vec::new();
        for class in old.iter().chain(&new).flat_map(|it| &it.classes).collect::<BTreeSet<_>>() {
            let first = |queues: &StarvingQueues| {
                queues.oldest_first(class).next().map(|(_, first)| first.clone())
            };
            let entry = |starving: &Option<Starving>| {
                let starving = starving.as_ref().filter(|it| it.classes.contains(class))?;
                Some((class.clone(), starving.turn, subject.clone()))
            };
            let before = first(queues);
            entry(&old).map(|entry| queues.by_class.remove(&entry));
            queues.by_class.extend(entry(&new));
            let after = first(queues);
            if before != after {
                affected.extend(before.into_iter().chain(after).filter(|other| other != subject));
            }
        }
        queues.by_subject.extend(new.map(|new| (subject.clone(), new)));
        affected
    }
}
