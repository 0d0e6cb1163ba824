//! Budgets of tenants and of selectors.

use super::*;
use crate::ledger::Change;

/// With plenty of GPUs, a second class `other`, and the namespace of every object.
fn tenants(objects: impl IntoIterator<Item = Value>) -> World {
    let objects: Vec<_> = objects.into_iter().collect();
    let namespaces: Vec<_> = objects
        .iter()
        .filter_map(|it| it["metadata"]["namespace"].as_str())
        .map(namespace)
        .collect();
    let base = [node("n1", 32), class("other", OTHER_GPU)];
    World::new(base.into_iter().chain(namespaces).chain(objects))
}

fn of_gpu(limit: u64) -> Value {
    json!({"gpu.cozystack.io/gpu": limit})
}

#[test]
fn case_14_a_total_counts_the_subtree_and_lost_claims() {
    let lost = in_phase("Lost", "tenant-acme-b-c/lost", "gone", 1).spec(of_class("other"));
    let mut world = tenants([
        tenant("acme", total(4)),
        held("tenant-acme-a/a", "n1", 2),
        lost,
        claim("tenant-acme-d/d", 2),
    ]);
    assert_eq!(world.claims("tenant-acme-d/d"), "Pending/Budget");
    assert_names(world.why("tenant-acme-d/d"), &["tenant-acme ", "allows 4"]);
    assert_names(
        &world.admit(claim("tenant-acme-d/e", 2)).unwrap_err(),
        &["tenant-acme ", "allows 4", "3 in use"],
    );
    world.delete(Kind::Claim, "tenant-acme-b-c/lost");
    assert_eq!(world.claims("tenant-acme-d/d"), "Bound@n1");
}

#[test]
fn case_15_pending_claims_and_lookalike_namespaces_are_free() {
    let pending = claim("tenant-acme-a/waits", 3).spec(of_class("other"));
    let world = tenants([
        tenant("acme", total(4)),
        pending,
        held("tenant-acmex/x", "n1", 4),
        claim("tenant-acme/order", 4),
    ]);
    assert_eq!(world.claims("tenant-acme/order"), "Bound@n1");
}

#[test]
fn case_16_the_tightest_level_stops_an_order() {
    for (parent, child, stopper) in [(1, 10, "tenant-acme "), (10, 1, "tenant-acme-dev ")] {
        let world = tenants([
            tenant("acme", of_gpu(parent)),
            tenant("acme-dev", of_gpu(child)),
            claim("tenant-acme-dev/a", 2),
        ]);
        assert_names(world.why("tenant-acme-dev/a"), &[stopper, "class gpu"]);
    }
}

#[test]
fn case_17_a_childs_limit_reserves_nothing() {
    let limits = ["acme", "acme-a", "acme-b"].map(|path| tenant(path, total(4)));
    let world = tenants(
        limits.into_iter().chain([held("tenant-acme-b/b", "n1", 2), claim("tenant-acme-a/a", 2)]),
    );
    assert_eq!(world.claims("tenant-acme-a/a"), "Bound@n1");
}

#[test]
fn case_18_a_raw_key_counts_sibling_classes_and_uncovered_pods() {
    let sibling = class("sibling", GPU).spec(json!({"nodeSelector": zone("nowhere")}));
    let mut world = tenants([
        tenant(
            "acme",
            json!({GPU: 9, "requests.nvidia.com/gpu": "3", "limits.nvidia.com/gpu": 5, "cpu": "much"}),
        ),
        sibling,
        in_phase("Lost", "tenant-acme/s", "gone", 1).spec(of_class("sibling")),
        raw_pod("tenant-acme/unscheduled", 1).spec(json!({"nodeSelector": zone("nowhere")})),
        claim("tenant-acme/a", 2),
    ]);
    assert_names(world.why("tenant-acme/a"), &["allows 3", GPU]);
    world.delete(Kind::Pod, "tenant-acme/unscheduled");
    assert_eq!(world.claims("tenant-acme/a"), "Bound@n1");
}

#[test]
fn case_19_a_lost_claims_pod_is_not_counted_twice() {
    let mut world = tenants([
        tenant("acme", json!({GPU: 2})),
        node("n2", 1),
        held("tenant-acme/a", "n2", 1),
        vm("tenant-acme/v", "a"),
    ]);
    world.set_ready("n2", false);
    world.wait(GRACE);
    world.create(claim("tenant-acme/b", 1));
    assert_eq!(world.claims("tenant-acme/a tenant-acme/b"), "Lost@n2/Capacity Bound@n1");
}

#[test]
fn case_20_an_unreadable_budget_stops_its_own_subtree_only() {
    for value in [json!("many"), json!(-1), json!("1500m"), json!(0.5), json!([1])] {
        let orders =
            ["tenant-bad/a", "tenant-bad-team/a", "tenant-acme/a"].map(|name| claim(name, 1));
        let mut world = tenants(
            [tenant("bad", total(value.clone())), tenant("acme", total("1k"))]
                .into_iter()
                .chain(orders),
        );
        assert_eq!(
            world.claims("tenant-bad/a tenant-bad-team/a tenant-acme/a"),
            "Pending/BudgetsUnavailable Pending/BudgetsUnavailable Bound@n1"
        );
        assert_names(
            world.why("tenant-bad-team/a"),
            &["tenant-bad ", "gpu.cozystack.io/total", &value.to_string()],
        );
        assert_names(
            &warnings(&world, Hook::ValidateClaim, &claim("tenant-bad/b", 1)),
            &["will wait", "tenant-bad"],
        );
        world.store([tenant("bad", total("2000m"))]);
        assert_eq!(world.claims("tenant-bad/a tenant-bad-team/a"), "Bound@n1 Bound@n1");
    }
}

#[test]
fn case_21_a_set_is_charged_whole_or_not_at_all() {
    let world = tenants([tenant("acme", total(1)), vm("tenant-acme/v", "1 1")]);
    assert_eq!(
        world.claims("tenant-acme/v-gpu-0 tenant-acme/v-gpu-1"),
        "Pending/Budget Pending/Budget"
    );
    let world =
        tenants([tenant("acme", total(2)), vm("tenant-acme/v", "1 1"), vm("tenant-acme/w", "1 1")]);
    assert_eq!(
        (world.pods("tenant-acme/v tenant-acme/w"), world.free("gpu")),
        ("runs@n1 gated/Budget".into(), 30)
    );
}

#[test]
fn a_selector_budget_follows_labels_and_shows_its_use() {
    let limits = budget("lab", json!({"lab": "yes"}), json!({"total": 2, "gpu": 5}));
    let mut world = tenants([limits, held("a", "n1", 3)]);
    let used = |world: &World| world.json(Kind::Budget, "lab")["status"]["used"].clone();
    assert_eq!(used(&world), json!({"total": 0, "gpu": 0}));
    world.patch(Kind::Namespace, "team", json!({"metadata": {"labels": {"lab": "yes"}}}));
    world.store([claim("b", 1)]);
    assert_eq!(
        (used(&world), world.claims("a b")),
        (json!({"total": 3, "gpu": 3}), "Bound@n1 Pending/Budget".into())
    );
    world.patch(Kind::Budget, "lab", json!({"spec": {"limits": {"total": null}}}));
    assert_eq!((used(&world), world.claims("b")), (json!({"gpu": 4}), "Bound@n1".into()));
}

#[test]
fn a_key_that_names_no_class_gets_one_warning() {
    let world = tenants([
        tenant("acme", json!({"gpu.cozystack.io/h1000": 1})),
        budget("lab", json!({}), json!({"gpus": 1})),
        claim("a", 2),
    ]);
    assert_eq!(
        (world.warnings("tenant-acme"), world.warnings("lab")),
        (vec!["UnknownClass"], vec!["UnknownClass"])
    );
    assert_names(
        &world.events.iter().find(|it| it.regarding.kind == Kind::Tenant).unwrap().message,
        &["h1000"],
    );
}

#[test]
fn all_orders_wait_while_releases_cannot_be_listed_or_the_namespace_is_unseen() {
    let mut world = World::new([node("n1", 4), claim("unseen/a", 1)]);
    world.engine.observe(Change::Failing(Kind::Tenant), world.api.now);
    world.store([claim("b", 1)]);
    assert_eq!(world.claims("unseen/a b"), "Pending/BudgetsUnavailable Pending/BudgetsUnavailable");
    world.engine.observe(Change::Recovered(Kind::Tenant), world.api.now);
    world.settle();
    assert_eq!(world.claims("unseen/a b"), "Pending/BudgetsUnavailable Bound@n1");
    world.store([namespace("unseen")]);
    assert_eq!(world.claims("unseen/a"), "Bound@n1");
}

#[test]
fn a_vgpu_class_needs_the_entitlement_only_to_bind() {
    let mut world =
        World::new([node("n1", 4), class("gpu", GPU).spec(json!({"mode": "vgpu"})), claim("a", 1)]);
    assert_eq!(world.claims("a"), "Pending/NotEntitled");
    let label =
        |value: Value| json!({"metadata": {"labels": {"namespace.cozystack.io/vgpu": value}}});
    world.patch(Kind::Namespace, "team", label(json!("true")));
    world.patch(Kind::Namespace, "team", label(Value::Null));
    world.store([vm("v", "a")]);
    assert_eq!(world.pods("v"), "runs@n1");
}
