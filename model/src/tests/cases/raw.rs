//! Pods and VMs that ask for a GPU by its resource name.

use super::*;
use crate::RawResourceNames;

fn under(raw_resource_names: RawResourceNames, objects: impl IntoIterator<Item = Value>) -> World {
    World::under(
        Rules { raw_resource_names, ..Rules::default() },
        [node("n1", 2)].into_iter().chain(objects),
    )
}

#[test]
fn a_raw_pod_gets_the_first_class_that_fits() {
    let in_zone = |name, of| class(name, GPU).spec(json!({"nodeSelector": zone(of)}));
    let mut world = World::new([
        in_zone("gpu", "a"),
        in_zone("second", "b"),
        node("n1", 1).labelled(zone("a")),
        node("n2", 1).labelled(zone("b")),
    ]);
    ["p", "q", "r"].into_iter().for_each(|name| world.create(raw_pod(name, 1)));
    assert_eq!(world.pods("p q r"), "runs@n1 runs@n2 gated/Capacity");
    assert_eq!(world.json(Kind::Claim, "q-gpu-0")["spec"]["className"], "second");
    world.delete(Kind::Pod, "q");
    assert_eq!((world.pods("r"), world.api.of_kind(Kind::Claim).count()), ("runs@n2".into(), 2));
}

#[test]
fn node_name_is_refused() {
    let world = World::new([node("n1", 1), claim("a", 1)]);
    for pod in [raw_pod("p", 1), pod("p", "a")] {
        assert_names(
            &world.admit(pod.spec(json!({"nodeName": "n1"}))).unwrap_err(),
            &["nodeName", "nodeSelector"],
        );
    }
}

#[test]
fn forbidden_gives_the_annotation_to_use() {
    let world = under(RawResourceNames::Forbidden, []);
    let annotation = r#"[{"claimTemplate":{"className":"gpu","count":2}}]"#;
    assert_names(&world.admit(raw_pod("p", 2)).unwrap_err(), &[GPU, annotation]);
    assert_names(&world.admit(vmi_of(&raw_vm("v", 2))).unwrap_err(), &[GPU, annotation]);
}

#[test]
fn allowed_warns_counts_and_marks_the_class() {
    let mut world = under(RawResourceNames::Allowed, []);
    assert_names(&warnings(&world, Hook::MutatePod, &raw_pod("p", 2)), &["nothing is reserved"]);
    world.create(raw_pod("p", 2));
    assert_eq!(
        (world.pods("p"), world.free("gpu"), world.holds(Kind::Class, "gpu", "Unguarded")),
        ("runs@n1".into(), 0, false)
    );
    world.create(raw_pod("q", 1));
    assert!(world.holds(Kind::Class, "gpu", "Unguarded"));
}

#[test]
fn a_claim_for_a_vm_works_under_every_rule() {
    for rule in [RawResourceNames::Booked, RawResourceNames::Forbidden, RawResourceNames::Allowed] {
        let world =
            under(rule, [node("n2", 2), held("kept", "n1", 1).spec(for_vm("v")), raw_vm("v", 2)]);
        assert_eq!(
            (world.pods("v"), world.claims("kept v-gpu-0")),
            ("runs@n1".into(), "Attached@n1 Attached@n1".into()),
            "{rule:?}"
        );
    }
}

#[test]
fn exempt_namespaces_and_names_of_no_class_pass_untouched() {
    let world = World::new([node("n1", 1)]);
    for pod in [
        raw_pod("kube-system/p", 1),
        namespaced("Pod", "p", asking(json!({"nvidia.com/nic": 1}))),
        raw_pod("p", 0),
    ] {
        assert_eq!(world.admit(pod.clone()), Ok(pod));
    }
}

#[test]
fn a_class_that_the_webhook_has_not_seen_yet_is_guarded() {
    let mut world = World::new([]);
    world.api.create(class("new", OTHER_GPU));
    let pod = world.admit(namespaced("Pod", "p", asking(json!({OTHER_GPU: 1})))).unwrap();
    assert_eq!(pod["spec"]["schedulingGates"][0]["name"], "gpu.cozystack.io/claims");
}

#[test]
fn a_gated_pod_is_let_go_when_its_class_is() {
    let mut world = World::new([node("n1", 1)]);
    world.create(raw_pod("p", 2));
    world.delete(Kind::Class, "gpu");
    world.store([node("n2", 2)]);
    assert_eq!((world.pods("p"), world.claims("p-gpu-0")), ("runs@n2".into(), "gone".into()));
}

#[test]
fn a_pod_for_nodes_outside_every_class_is_pinned_to_one_with_room() {
    let managed = class("gpu", GPU).spec(json!({"nodeSelector": zone("a")}));
    let mut world =
        World::new([managed, node("n1", 1).labelled(zone("b")), node("n2", 4).labelled(zone("a"))]);
    let pods = ["p", "q"].map(|name| {
        world.admit(raw_pod(name, 1).spec(json!({"nodeSelector": zone("b")}))).unwrap()
    });
    world.store(pods);
    assert_eq!(
        (world.pods("p q"), world.api.of_kind(Kind::Claim).count()),
        ("runs@n1 gated/Capacity".into(), 0)
    );
    world.delete(Kind::Pod, "p");
    assert_eq!(world.pods("q"), "runs@n1");
}

#[test]
fn a_waiting_pod_goes_outside_the_classes_when_their_last_node_for_it_is_removed() {
    let managed = class("gpu", GPU).spec(json!({"nodeSelector": zone("a")}));
    let limit = budget("all", json!({}), json!({"gpu": 0}));
    let nodes = [node("n1", 1).labelled(zone("b")), node("n2", 4).labelled(zone("a"))];
    let mut world = World::new([managed, limit].into_iter().chain(nodes));
    world.create(raw_pod("p", 1));
    assert_eq!(world.pods("p"), "gated/Budget");
    world.delete(Kind::Node, "n2");
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn a_migration_target_is_a_raw_pod_on_another_node() {
    let mut world = World::new([node("n1", 2), node("n2", 4), held("a", "n1", 1), vm("v", "a")]);
    let target =
        launcher_of(world.json(Kind::Vmi, "v")).with(json!({"metadata": {"name": "target"}}));
    world.create(target.labelled(json!({"kubevirt.io/migrationJobUID": "m"})));
    assert_eq!(
        (world.pods("target"), world.claims("a target-gpu-0")),
        ("runs@n2".into(), "Attached@n1 Attached@n2".into())
    );
}

#[test]
fn a_class_outside_the_prefixes_is_unguarded() {
    let world = World::new([class("odd", "example.com/gpu")]);
    assert!(
        world.holds(Kind::Class, "odd", "Unguarded")
            && !world.holds(Kind::Class, "gpu", "Unguarded")
    );
}
