//! Keeps a new or edited class off the nodes of another with its resource name.
//!
//! Such a node takes no new booking of either class, so one slip would stop the orders of every tenant.

use std::collections::BTreeSet;

use super::view::View;
use super::{Halt, Submission, Verdict, parse};
use crate::Read;
use crate::objects::{Class, Kind, Node};
use crate::words::listed;

pub(super) fn validate(view: &View<'_>, submission: &Submission<'_>) -> Result<Verdict, Halt> {
    let class: Class = parse(submission.object)?;
    let old = submission.old::<Class>()?;
    // The other class may have been narrowed a moment ago, to make room for this one.
    view.fetch([Read::all(Kind::Class, "")])?;
    let resource = &class.spec.resource;
    let serves = |class: &Class, node: &Node| {
        class.spec.resource == *resource
            && node.allocatable.listed(resource).is_some()
            && class.spec.selector.selects(&node.labels)
    };
    let is_gained =
        |node: &&Node| serves(&class, node) && !old.as_ref().is_some_and(|old| serves(old, node));
    let others =
        Vec::from_iter(view.classes().into_iter().filter(|other| other.name() != class.name()));
    let (mut rivals, mut nodes) = (BTreeSet::new(), BTreeSet::new());
    for node in view.ledger.all::<Node>().filter(is_gained) {
        for rival in others.iter().filter(|other| serves(other, node)) {
            rivals.insert(rival.name());
            nodes.insert(node.meta.name());
        }
    }
    if rivals.is_empty() {
        return Ok(Verdict::default());
    }
    Ok(Verdict::refuse(format!(
        "The {resource} of {} is already offered by {}. Nothing can be booked on a node that two classes select. Give this class a nodeSelector that leaves those nodes out, or first narrow the other's",
        listed(nodes),
        listed(rivals)
    )))
}
