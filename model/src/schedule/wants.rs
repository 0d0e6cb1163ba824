//! From a search that has failed to the [`Want`] that says which node would be worth another try.

use super::fit::volume_terms;
use super::{Misfit, Request, Topology};
use crate::ledger::{Ledger, Level, NodeTest, Supply, Want};
use crate::objects::{MEMORY, Name, Needs, Node, Resources};

/// How many nodes are looked at to guess which of a workload's labels is the rarest.
const SAMPLE: usize = 32;

/// A node that gets past the nearest miss either fits, or changes the reason for waiting.
pub(super) fn past(ledger: &Ledger, request: &Request<'_>, nearest: &Misfit) -> Want {
    let level = match nearest {
        Misfit::TooManyRules | Misfit::Unselected => {
            return on_any_node(
                ledger,
                NodeTest { classes: classes(request), ..NodeTest::default() },
                None,
            );
        }
        Misfit::Affinity => Level::Suitable,
        Misfit::TooSmall(_) | Misfit::NoPartition(_) => Level::LargeEnough,
        Misfit::Closed => Level::Eligible,
        _ if request.is_repair => Level::Free,
        _ => Level::Open,
    };
    on_any_node(ledger, test_of(ledger, request, level), nearest.lacking())
}

/// It is looked up by the label and the resource that most likely keep it from a node.
pub(super) fn on_any_node(ledger: &Ledger, test: NodeTest, lacking: Option<&Name>) -> Want {
    let matches = |(key, value): &(&Name, &Name)| {
        let sample = ledger.all::<Node>().take(SAMPLE);
        sample.filter(|node| node.labels.get(key) == Some(value)).count()
    };
    let labels = test.rules.iter().flat_map(Needs::required_labels);
    let label = ledger.unrecorded(|| labels.min_by_key(matches));
    let label = label.map(|(key, value)| (key.clone(), value.clone()));
    let resource = lacking.cloned().unwrap_or(MEMORY);
    // The largest number bounds a range.
    let amount = test.load.get(&resource).min(u64::MAX - 1);
    Want { supply: Supply::Node { label, resource }, amount, test: Some(test.into()) }
}

pub(super) fn test_of(ledger: &Ledger, request: &Request<'_>, level: Level) -> NodeTest {
    let (mut rules, mut size) = (Vec::new(), Resources::default());
    match request.needs {
        Some(needs) => rules.extend(rules_of(ledger, needs, &needs.volumes, &request.namespace)),
        None => rules.extend(ledger.tenant_needs(&request.namespace).cloned()),
    }
    rules.extend(request.claims().filter_map(|claim| claim.needs.as_deref().cloned()));
    rules.extend(request.topologies.iter().filter_map(Topology::rule));
    for last_use in &request.remembered {
        rules.extend(rules_of(
            ledger,
            &last_use.needs.rules,
            &last_use.needs.volumes,
            &request.namespace,
        ));
        size.merge(&last_use.requests, u64::max);
    }
    if let Some(vm) = request.expected {
        rules.push(Needs { selector: vm.derived_selector.clone(), ..Needs::default() });
        size.merge(&vm.load, u64::max);
    }
    let (classes, units) = (classes(request), request.units(|_| true));
    let mut test = NodeTest {
        level,
        classes,
        units,
        rules,
        size,
        excluded: request.avoided.clone(),
        ..NodeTest::default()
    };
    if level >= Level::Clearable {
        test.excluded.extend_from_slice(&request.rejected);
        (test.load, test.priority) = (request.whole_load().into_owned(), request.priority);
        // The claims that leave take their placeholders with them.
        if level == Level::Clearable
            && request.parts.iter().any(|part| part.class.spec.placeholder.is_some())
        {
            test.load = Resources::default();
        }
    }
    test
}

/// Without names, so that the wants of replicas are equal and are checked once for all.
pub(super) fn rules_of(
    ledger: &Ledger,
    needs: &Needs,
    volumes: &[Name],
    namespace: &Name,
) -> Vec<Needs> {
    let of_volumes = volume_terms(ledger, volumes, namespace);
    let of_volumes =
        of_volumes.map(|terms| Needs { terms: Some(terms.to_vec()), ..Needs::default() });
    let own = Needs { volumes: Vec::new(), ..needs.clone() };
    of_volumes.chain([own]).chain(ledger.tenant_needs(namespace).cloned()).collect()
}

fn classes(request: &Request<'_>) -> Vec<Name> {
    request.units_by_class().into_keys().collect()
}
