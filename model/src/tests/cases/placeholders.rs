//! Placeholders, and the annotations against scale-down.

use gpuclaim_api::names::SCALE_DOWN_ANNOTATIONS;
use serde_json::{Value, json};

use super::{assert_names, dra, routed};
use crate::objects::Kind;
use crate::rules::Rules;
use crate::tests::world::World;
use crate::tests::world::objects::*;
use crate::tests::world::stored::{Pod, items};
use crate::{Outcome, Purpose};

fn backed() -> Value {
    class("gpu", GPU).spec(with_placeholders("24Gi"))
}

fn placeholders(world: &World) -> Vec<&Pod> {
    world.api.stored.live_pods().filter(|pod| pod.is_placeholder()).collect()
}

/// Such as `n1 -`: the node of each.
fn places(world: &World) -> String {
    Vec::from_iter(placeholders(world).iter().map(|pod| pod.node.as_deref().unwrap_or("-")))
        .join(" ")
}

/// The status, reason and message.
fn resources_held(world: &World, claim: &str) -> String {
    let condition = items(&world.json(Kind::Claim, claim)["status"]["conditions"])
        .find(|it| it["type"] == "ResourcesHeld");
    condition.map_or_else(String::new, |it| {
        ["status", "reason", "message"].map(|field| it[field].as_str().unwrap()).join(" ")
    })
}

fn filler(name: &str, memory: &str) -> Value {
    namespaced("Pod", name, asking(json!({"memory": memory})))
}

#[test]
fn an_idle_claim_keeps_its_memory_and_its_owner_waits_for_the_kubelet() {
    for mut world in [World::new([backed(), node("n1", 2)]), routed([backed(), node("n1", 2)])] {
        world.store([claim("a", 2)]);
        world.store([vm("v", "a").guest(json!({"domain": {"memory": {"guest": "40Gi"}}}))]);
        assert_eq!((world.pods("v"), places(&world)), ("runs@n1".into(), String::new()));
        world.run_strategy("v", "Halted");
        let [pod] = placeholders(&world)[..] else { panic!("{}", world.sketch()) };
        assert_eq!((pod.asks(GPU), pod.asks("memory")), (2, 48 << 30));
        assert_names(&resources_held(&world, "a"), &["True Held"]);

        world.store([filler("large", "30Gi"), filler("small", "10Gi")]);
        assert_eq!(world.pods("large small"), "pending runs@n1");
        world.delete(Kind::Pod, "large");
        world.are_kubelets_slow = true;
        world.run_strategy("v", "Always");
        assert_eq!(world.pods("v"), "gated/PlaceholderEnding");
        world.are_kubelets_slow = false;
        world.settle();
        assert_eq!(
            (world.pods("v"), resources_held(&world, "a")),
            ("runs@n1".into(), String::new())
        );
        assert_eq!(world.warnings("v"), [""; 0]);
    }
}

#[test]
fn booking_counts_the_placeholders_resources() {
    let mut world = World::new([backed(), node("n1", 4), claim("a", 2), claim("b", 1)]);
    assert_eq!(world.claims("a b"), "Bound@n1 Pending/NodeResources");
    world.recount("a", 1);
    assert_eq!((world.claims("b"), places(&world)), ("Bound@n1".into(), "n1 n1".into()));
    world.delete(Kind::Claim, "b");
    world.recount("a", 2);
    assert_eq!(placeholders(&world).iter().map(|pod| pod.asks(GPU)).collect::<Vec<_>>(), [2]);
}

#[test]
fn a_claim_that_has_lost_its_memory_says_so_and_moves_if_it_can() {
    let mut world = World::new([backed(), node("n1", 1), claim("a", 1)]);
    world.create(pod("p", "a"));
    world.store([filler("large", "50Gi")]);
    world.delete(Kind::Pod, "p");
    assert_names(&resources_held(&world, "a"), &["False NodeFull", "memory"]);
    assert_eq!(world.claims("a"), "Bound@n1");
    world.store([node("n2", 1)]);
    assert_eq!((world.claims("a"), places(&world)), ("Bound@n2".into(), "n2".into()));
    assert_names(&resources_held(&world, "a"), &["True"]);
}

#[test]
fn a_refused_placeholder_costs_the_claim_nothing_else() {
    let mut world = World::new([backed(), node("n1", 1)]);
    world.fault = Some(|write| {
        (write.purpose == Purpose::CreatePlaceholder)
            .then(|| Outcome::Refused("exceeded quota".into()))
    });
    world.store([claim("a", 1), claim("b", 1)]);
    assert_eq!(world.claims("a b"), "Bound@n1 Pending/Capacity");
    assert_names(&resources_held(&world, "a"), &["False PlaceholderRefused", "exceeded quota"]);
    world.create(pod("p", "a"));
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn one_that_cannot_run_is_reported_and_one_that_has_failed_is_made_anew() {
    let mut world = World::new([backed(), node("n1", 1), claim("a", 1)]);
    let name = placeholders(&world)[0].key.to_string();
    world.patch(Kind::Pod, &name, json!({"status": {"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]}}));
    assert_names(&resources_held(&world, "a"), &["True PlaceholderNotRunning", "ImagePullBackOff"]);
    world.patch(Kind::Pod, &name, json!({"status": {"phase": "Failed", "reason": "OutOfmemory"}}));
    assert_names(&resources_held(&world, "a"), &["False PlaceholderFailed", "OutOfmemory"]);
    world.wait(31);
    assert_names(&resources_held(&world, "a"), &["True Held"]);
}

#[test]
fn none_returns_to_a_node_that_is_being_drained() {
    let mut world = World::new([backed(), node("n1", 1), claim("a", 1)]);
    world.cordon("n1", true);
    world.delete(Kind::Pod, &placeholders(&world)[0].key.to_string());
    assert_eq!(places(&world), "");
    assert_names(&resources_held(&world, "a"), &["False NodeClosed"]);
    world.cordon("n1", false);
    assert_eq!(places(&world), "n1");
}

#[test]
fn an_order_that_lacks_only_a_node_shows_an_unschedulable_pod_until_one_joins() {
    let selected = json!({"nodeSelector": {"pool": "gpu"}});
    let mut world = World::new([
        backed().spec(selected.clone()),
        claim("a", 1),
        namespace("tenant-a"),
        tenant("a", total(0)),
        claim("tenant-a/poor", 1),
    ]);
    let [pod] = placeholders(&world)[..] else { panic!("{}", world.sketch()) };
    let json = world.api.json(Kind::Pod, &pod.key).unwrap();
    assert_eq!(
        (&json["status"]["conditions"][0]["reason"], &pod.spec["nodeSelector"]),
        (&json!("Unschedulable"), &selected["nodeSelector"])
    );
    assert!(pod.spec["affinity"].is_null());
    world.store([node("n1", 1).labelled(json!({"pool": "gpu"}))]);
    assert_eq!((world.claims("a"), places(&world)), ("Bound@n1".into(), "n1".into()));
}

#[test]
fn a_claim_that_lends_has_none_and_one_of_a_dra_class_asks_for_no_gpus() {
    let mut world = dra(&[("n1", 1)]);
    world.patch(Kind::Class, "gpu", json!({"spec": with_placeholders("1Gi")}));
    world.store([claim("a", 1)]);
    assert_eq!(Vec::from_iter(placeholders(&world)[0].requests.keys()), ["memory", "pods"]);
    world.patch(Kind::Claim, "a", json!({"spec": lend()}));
    assert_eq!((places(&world), resources_held(&world, "a")), Default::default());
}

#[test]
fn idle_claims_with_placeholders_are_repacked() {
    let mut world = World::new([
        backed(),
        node("n1", 2),
        node("n2", 2),
        held("a", "n1", 1),
        held("b", "n2", 1),
    ]);
    world.store([claim("large", 2)]);
    assert_eq!(world.claims("large a b"), "Bound@n2 Bound@n1 Bound@n1");
}

#[test]
fn a_tenants_pod_that_calls_itself_a_placeholder_is_counted_like_any_other() {
    let marks = json!({"metadata": {"labels": {"gpu.cozystack.io/placeholder": "x"}, "annotations": {"gpu.cozystack.io/held-for": "team/a/x"}}});
    let mut world = World::new([node("n1", 1)]);
    world.create(raw_pod("p", 1).with(marks));
    assert_eq!((world.pods("p"), world.free("gpu")), ("runs@n1".into(), 0));
}

#[test]
fn a_node_is_protected_while_it_holds_a_claim_and_we_remove_only_what_we_set() {
    let [autoscaler, karpenter] = SCALE_DOWN_ANNOTATIONS;
    let annotations =
        |world: &World| world.json(Kind::Node, "n1")["metadata"]["annotations"].clone();
    let own = json!({karpenter: "true"});
    let mut world =
        World::new([node("n1", 1).with(json!({"metadata": {"annotations": own}})), claim("a", 1)]);
    let protected =
        own.clone().with(json!({autoscaler: "true", "gpu.cozystack.io/protected": autoscaler}));
    assert_eq!(annotations(&world), protected);
    world.delete(Kind::Claim, "a");
    assert_eq!(annotations(&world), own);

    world.store([claim("a", 1)]);
    world.patch(
        Kind::Node,
        "n1",
        json!({"metadata": {"annotations": {autoscaler: "false", karpenter: null}}}),
    );
    assert_eq!(
        annotations(&world),
        json!({autoscaler: "false", karpenter: "true", "gpu.cozystack.io/protected": karpenter})
    );
    world.rules = Rules { protects_nodes: false, ..Rules::default() };
    world.restart();
    world.settle();
    assert_eq!(annotations(&world), json!({autoscaler: "false"}));
}

#[test]
fn a_pod_that_waits_for_memory_gets_none_at_a_start_or_a_new_size() {
    let large = json!({"domain": {"memory": {"guest": "40Gi"}}});
    let mut world = routed([backed(), node("n1", 2), claim("a", 2)]);
    world.store([filler("waiting", "30Gi")]);
    world.api.patch(
        Kind::Class,
        &crate::objects::Key::cluster("gpu"),
        &json!({"spec": with_placeholders("25Gi")}),
    );
    world.settle();
    assert_eq!(Vec::from_iter(placeholders(&world).iter().map(|it| it.asks("memory"))), [50 << 30]);
    assert_eq!((places(&world), world.pods("waiting")), ("n1".into(), "pending".into()));
    world.store([vm("v", "a").guest(large)]);
    assert_eq!(
        (world.pods("v waiting"), places(&world)),
        ("runs@n1 pending".into(), String::new())
    );
}

#[test]
fn an_owner_starts_though_no_pod_can_be_made_to_keep_its_room() {
    let mut world = routed([backed(), node("n1", 2), claim("a", 2)]);
    for purpose in [Purpose::CreatePlaceholder, Purpose::EditPlaceholder] {
        world.fault = match purpose {
            Purpose::CreatePlaceholder => Some(|it| {
                (it.purpose == Purpose::CreatePlaceholder).then(|| Outcome::Refused("no".into()))
            }),
            _ => Some(|it| {
                (it.purpose == Purpose::EditPlaceholder).then(|| Outcome::Refused("no".into()))
            }),
        };
        world.create(pod("p", "a"));
        world.wait(2);
        assert_eq!(world.pods("p"), "runs@n1", "{purpose:?}");
        world.fault = None;
        world.delete(Kind::Pod, "p");
        world.wait(15);
        assert_eq!(places(&world), "n1");
    }
}

#[test]
fn a_placeholder_that_is_larger_than_its_node_blames_the_class() {
    let mut world = World::new([backed(), node("n1", 2), claim("a", 2)]);
    world.api.patch(
        Kind::Class,
        &crate::objects::Key::cluster("gpu"),
        &json!({"spec": with_placeholders("1Ti")}),
    );
    world.settle();
    assert_names(&resources_held(&world, "a"), &["False NodeFull", "lower spec.placeholder"]);
    world.store([filler("other", "30Gi")]);
    assert_eq!(world.pods("other"), "runs@n1");
}
