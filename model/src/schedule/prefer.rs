//! Which of the nodes that fit a pod the scheduler is to prefer.

use crate::ledger::{Account, Ledger};
use crate::objects::{CPU, MEMORY, Name, Node, Pod};

/// Differences in waste below this many GPUs are no reason to pass over a fuller node.
const WASTE_STEP: f64 = 0.5;

/// Those with the fewest free GPUs, which keeps whole nodes whole. A pod that asks for CPU or memory first
/// looks for nodes in use, and among them for those where it adds the least waste.
pub(crate) fn best_fits<'a>(ledger: &Ledger, pod: &Pod, nodes: &'a [Name]) -> Vec<&'a Name> {
    let gpus = ledger.gpus(&pod.requests);
    let Some((resource, units)) = gpus.iter().next() else { return Vec::new() };
    let classes = ledger.classes_with(resource).filter_map(|it| ledger.class_nodes(it.name()));
    let classes = Vec::from_iter(classes);
    let asked = [CPU, MEMORY].map(|it| pod.requests.get(&it));
    let rank = |name: &Name| {
        let node = || ledger.store.named::<Node>(name);
        let outside = || node().map(|it| (ledger.served(it, resource), ledger.free(it, resource)));
        let of_class = classes.iter().find_map(|it| it.get(name));
        let (served, free) = of_class.map(|it| (it.served, it.free)).or_else(outside)?;
        if asked == [0, 0] {
            return Some((false, 0, free));
        }
        let node = node()?;
        let size = [CPU, MEMORY].map(|it| node.allocatable.get(&it));
        let used = [CPU, MEMORY].map(|it| ledger.total(&Account::Unclaimed(name.clone(), it)));
        let after = [0, 1].map(|index| used[index].saturating_add(asked[index]));
        let added = waste(served, free.saturating_sub(units), size, after)
            - waste(served, free, size, used);
        Some((free == served, (added / WASTE_STEP).round() as i64, free))
    };
    let all: Vec<_> = nodes.iter().filter_map(|name| Some((rank(name)?, name))).collect();
    let best = all.iter().map(|(rank, _)| *rank).min();
    all.into_iter().filter(|(rank, _)| Some(*rank) == best).map(|(_, name)| name).collect()
}

/// In GPUs: those that are free and lack their share of the node's CPU or memory, or the shares that are
/// left and lack a GPU.
fn waste(served: u64, free: u64, size: [u64; 2], used: [u64; 2]) -> f64 {
    let left = |index: usize| 1.0 - used[index] as f64 / size[index].max(1) as f64;
    (free as f64 - served as f64 * left(0).min(left(1)).max(0.0)).abs()
}
