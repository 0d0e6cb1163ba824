//! The ledger's totals, added up anew from its own objects.

use std::collections::BTreeSet;

use crate::ledger::{BudgetId, Ledger, Limit};
use crate::objects::{Budget, Claim, Class, Inventory, Name, Namespace, Node, Pod};

fn class_of<'a>(objects: &'a Ledger, name: &Name) -> Option<&'a Class> {
    objects.all::<Class>().find(|class| class.name() == name)
}

fn claims_with<'a>(objects: &'a Ledger, resource: &Name) -> impl Iterator<Item = &'a Claim> {
    objects.all::<Claim>().filter(move |claim| {
        class_of(objects, &claim.class).is_some_and(|it| it.spec.resource == *resource)
    })
}

fn served(objects: &Ledger, node: &Node, resource: &Name) -> u64 {
    let inventory = objects.all::<Inventory>().find(|it| it.meta.key == node.meta.key);
    inventory
        .and_then(|it| it.units.listed(resource))
        .unwrap_or(u64::MAX)
        .min(node.allocatable.get(resource))
}

fn held(objects: &Ledger, node: &Name, resource: &Name) -> u64 {
    let sum = |of: fn(&Claim) -> u64| {
        claims_with(objects, resource)
            .filter(|claim| claim.home() == Some(node))
            .map(of)
            .sum::<u64>()
    };
    sum(|it| it.status.held)
        - sum(|it| it.status.borrowed).min(sum(|it| it.status.lent.map_or(0, |_| it.status.held)))
}

/// Each live pod past the gate with the units of it that no held claim covers, and that no Lost one does either.
fn uncovered<'a>(objects: &'a Ledger, resource: &Name) -> Vec<(&'a Pod, u64, u64)> {
    let mut covers: Vec<_> =
        claims_with(objects, resource).map(|claim| (claim, claim.status.held)).collect();
    let pods = objects.all::<Pod>().filter(|pod| {
        !pod.has_ended && !objects.waits_for_us(pod) && pod.requests.get(resource) > 0
    });
    let mut pods: Vec<_> = pods.map(|pod| (pod, pod.requests.get(resource), 0)).collect();
    let mut cover = |pod: &Pod, mut units: u64, counts: &dyn Fn(&Claim) -> bool| {
        for (_, left) in covers
            .iter_mut()
            .filter(|(claim, _)| claim.is_attached_to(&pod.consumer().unwrap()) && counts(claim))
        {
            let covered = units.min(*left);
            (units, *left) = (units - covered, *left - covered);
        }
        units
    };
    pods.iter_mut().for_each(|(pod, units, _)| {
        *units = cover(pod, *units, &|claim| claim.home().is_some() && claim.home() == pod.place())
    });
    pods.iter_mut().for_each(|(pod, units, unpaid)| *unpaid = cover(pod, *units, &Claim::is_lost));
    pods
}

fn free(objects: &Ledger, node: &Node, resource: &Name) -> u64 {
    let name = node.meta.name();
    let unclaimed: u64 = uncovered(objects, resource)
        .iter()
        .filter(|(pod, ..)| pod.place() == Some(name))
        .map(|it| it.1)
        .sum();
    let called = objects.called(name, resource, |_, _| true);
    served(objects, node, resource)
        .saturating_sub(held(objects, name, resource) + unclaimed + called)
}

fn is_eligible(objects: &Ledger, class: &Class, node: &Node) -> bool {
    let rivals = objects.all::<Class>().filter(|it| {
        it.spec.resource == class.spec.resource && it.spec.selector.selects(&node.labels)
    });
    rivals.map(Class::name).eq([class.name()]) && node.admits(class.spec.tolerations.iter())
}

fn contains(objects: &Ledger, budget: &BudgetId, namespace: &str) -> bool {
    match budget {
        BudgetId::Tenant(root) if root == "tenant-root" => namespace.starts_with("tenant-"),
        BudgetId::Tenant(top) => namespace
            .strip_prefix(top.as_str())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('-')),
        BudgetId::Selector(name) => {
            let budget = objects.all::<Budget>().find(|it| it.meta.name() == name).unwrap();
            objects
                .all::<Namespace>()
                .any(|it| it.meta.name() == namespace && budget.selector.selects(&it.labels))
        }
    }
}

fn counts(objects: &Ledger, limit: &Limit, class: &Name) -> bool {
    match limit {
        Limit::Total => true,
        Limit::Class(name) => name == class,
        Limit::Raw(resource) => {
            class_of(objects, class).is_some_and(|it| it.spec.resource == *resource)
        }
    }
}

fn claimed(objects: &Ledger, budget: &BudgetId, limit: &Limit) -> u64 {
    let claims = objects.all::<Claim>().filter(|claim| counts(objects, limit, &claim.class));
    claims
        .filter(|claim| contains(objects, budget, claim.meta.namespace()))
        .map(|claim| claim.status.held)
        .sum()
}

fn used(objects: &Ledger, budget: &BudgetId, limit: &Limit) -> u64 {
    let pods =
        if let Limit::Raw(resource) = limit { uncovered(objects, resource) } else { Vec::new() };
    let unpaid = pods
        .iter()
        .filter(|(pod, ..)| contains(objects, budget, pod.meta.namespace()))
        .map(|it| it.2);
    let waiting =
        objects.all::<Pod>().filter(|pod| contains(objects, budget, pod.meta.namespace()));
    let consumers: BTreeSet<_> = waiting.filter_map(Pod::consumer).collect();
    let called = consumers.iter().filter_map(|id| objects.first_call(id)?.cost.get(limit));
    claimed(objects, budget, limit) + unpaid.sum::<u64>() + called.sum::<u64>()
}

/// Holds a ledger with no write under way against the sums over its own objects.
pub fn compare(ledger: &Ledger) -> Result<(), String> {
    let same = |what: std::fmt::Arguments<'_>, kept: u64, summed: u64| {
        if kept == summed {
            Ok(())
        } else {
            Err(format!("the ledger has {kept} for {what}, but the objects add up to {summed}"))
        }
    };
    // DRA devices are judged one by one, in `devices.rs`.
    for class in ledger.all::<Class>().filter(|class| !class.is_dra()) {
        let (resource, mut frees) = (&class.spec.resource, vec![0]);
        for node in ledger.all::<Node>() {
            let (name, free) = (node.meta.name(), free(ledger, node, resource));
            same(
                format_args!("{resource} held on {name}"),
                ledger.held(name, resource),
                held(ledger, name, resource),
            )?;
            same(format_args!("{resource} free on {name}"), ledger.free(node, resource), free)?;
            frees.extend(is_eligible(ledger, class, node).then_some(free));
        }
        let kept =
            ledger.class_nodes(class.name()).map_or((0, 0), |it| (it.free(), it.most_free()));
        same(format_args!("free units of {}", class.name()), kept.0, frees.iter().sum())?;
        same(
            format_args!("most free of {}", class.name()),
            kept.1,
            frees.into_iter().max().unwrap(),
        )?;
    }
    for (budget, terms) in ledger.budgets() {
        for limit in terms.limits.keys() {
            same(
                format_args!("{limit} in {budget}"),
                ledger.used(budget, limit),
                used(ledger, budget, limit),
            )?;
        }
    }
    Ok(())
}
