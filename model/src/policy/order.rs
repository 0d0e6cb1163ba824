//! Whether a namespace may order units of a class.

use crate::Rules;
use crate::objects::{Class, Name};

pub(crate) struct Order<'a> {
    pub namespace: &'a Name,
    pub class: &'a Class,
    /// For one claim, or for all claims of the class that one workload has.
    pub units: u64,
    pub is_entitled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Unorderable {
    ClassDeleted(Name),
    Disabled,
    NotEntitled { namespace: Name, class: Name },
    AboveMaxCount { class: Name, most: u64, asked: u64 },
}

/// The one to tell first comes first.
pub(crate) fn obstacles_to_order(
    rules: &Rules,
    order: &Order<'_>,
) -> impl Iterator<Item = Unorderable> + use<> {
    let (class, spec) = (order.class.name(), &order.class.spec);
    let mut obstacles = Vec::new();
    if order.class.meta.is_deleting {
        obstacles.push(Unorderable::ClassDeleted(class.clone()));
    }
    if !rules.enabled {
        obstacles.push(Unorderable::Disabled);
    }
    if spec.is_vgpu && !order.is_entitled {
        let namespace = order.namespace.clone();
        obstacles.push(Unorderable::NotEntitled { namespace, class: class.clone() });
    }
    if order.units > spec.max_count {
        let (most, asked) = (spec.max_count, order.units);
        obstacles.push(Unorderable::AboveMaxCount { class: class.clone(), most, asked });
    }
    obstacles.into_iter()
}
