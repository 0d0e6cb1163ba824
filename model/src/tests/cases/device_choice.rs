//! Which devices of a node a DRA claim gets.

use super::*;

/// A partition of the card in slot 0 that takes these of its four memory slices.
fn partition(profile: &str, slices: std::ops::Range<u64>) -> Value {
    let name = format!("{profile}-{}", slices.start);
    let attributes =
        json!({"type": {"string": "mig"}, "profile": {"string": profile}, "uuid": null});
    card(0).with(json!({"name": name, "attributes": attributes, "consumesCounters": [{"counterSet": "gpu-0", "counters": counters(slices)}]}))
}

/// The card in slot 0, whole, and these devices beside it.
fn partitioned(devices: impl IntoIterator<Item = Value>) -> Value {
    let whole = card(0)
        .with(json!({"consumesCounters": [{"counterSet": "gpu-0", "counters": counters(0..4)}]}));
    slice("n1", [whole].into_iter().chain(devices))
        .spec(json!({"sharedCounters": [{"name": "gpu-0", "counters": counters(0..4)}]}))
}

fn counters(slices: std::ops::Range<u64>) -> Value {
    slices.map(|index| (format!("slice-{index}"), json!({"value": "1"}))).collect()
}

/// Two and four cards in a row make a partition.
fn in_fabric(slot: u64) -> Value {
    card(slot).with(
        json!({"attributes": {"partition2": {"int": slot / 2}, "partition4": {"int": slot / 4}}}),
    )
}

#[test]
fn cards_share_a_pcie_root_if_they_can_and_else_a_numa_node() {
    let mut world = dra(&[("n1", 8)]);
    world.rival_takes("r0", "n1", "gpu-0").unwrap();
    world.create(claim("pair", 2));
    world.create(claim("three", 3));
    world.create(claim("rest", 2));
    let all = ["pair", "three", "rest"].map(|name| world.devices(name));
    assert_eq!(all, ["gpu-2 gpu-3", "gpu-4 gpu-5 gpu-6", "gpu-1 gpu-7"]);
}

#[test]
fn a_single_card_leaves_whole_roots_whole() {
    let mut world = dra(&[("n1", 4)]);
    world.rival_takes("r", "n1", "gpu-2").unwrap();
    world.create(claim("a", 1));
    assert_eq!(world.devices("a"), "gpu-3");
}

#[test]
fn only_usable_devices_of_a_whole_and_newest_pool_count() {
    let waiting = card(2).with(json!({"bindingConditions": ["attached"]}));
    let harmless = card(3).with(json!({"taints": [{"key": "note", "effect": "None"}]}));
    let mut world = publishing([card(0), tainted(card(1)), waiting, harmless, vfio(5)]);
    assert_eq!(world.free("gpu"), 2);
    let newer = |name: &str, slot| {
        slice("n1", [card(slot)]).with(json!({"metadata": {"name": name}, "spec": {"pool": {"generation": 2, "resourceSliceCount": 2}}}))
    };
    world.store([newer("first", 6)]);
    assert_eq!(world.free("gpu"), 0);
    world.store([newer("second", 7), claim("a", 2)]);
    assert_eq!(world.devices("a"), "gpu-6 gpu-7");
}

#[test]
fn attributes_match_in_any_type_and_with_or_without_the_drivers_domain() {
    let qualified = card(4)
        .with(json!({"attributes": {"type": null, "gpu.nvidia.com/type": {"string": "gpu"}}}));
    let mut world = publishing([card(0), qualified]);
    world.store([dra_class(
        "far",
        json!({"gpu.nvidia.com/type": "gpu", "resource.kubernetes.io/numaNode": "1"}),
    )]);
    assert_eq!((world.free("gpu"), world.free("far")), (2, 1));
}

#[test]
fn a_card_that_is_published_twice_is_held_under_both_names() {
    let both = || [card(0), vfio(0), card(1), vfio(1)];
    let mut world = publishing(both());
    world.store([dra_class("vfio", json!({"type": "vfio"}))]);
    world.rival_takes("rival", "n1", "gpu-0").unwrap();
    world.create(claim("a", 1).spec(of_class("vfio")));
    assert_eq!((world.devices("a"), world.fenced("n1")), ("vfio-1".into(), "gpu-1 vfio-1".into()));
    assert_eq!((world.free("gpu"), world.free("vfio")), (0, 0));

    // The driver withdraws the twin while the VM runs.
    world.create(vm("v", "a"));
    world.store([slice("n1", [card(0), vfio(0), vfio(1)])]);
    assert_eq!(
        (world.devices_of_pod("v"), world.allocated()),
        ("n1/vfio-1".into(), "n1/gpu-0 n1/gpu-1 n1/vfio-1".into())
    );
    world.run_strategy("v", "Halted");
    world.store([slice("n1", both())]);
    world.rival_takes("late", "n1", "gpu-1").unwrap_err();

    world.create(claim("b", 1));
    world.delete(Kind::Claim, "a");
    assert_eq!(world.devices("b"), "gpu-1");
    world.check_devices_at_rest().unwrap();
}

#[test]
fn a_twin_that_appears_later_is_held_too() {
    let mut world = dra(&[("n1", 1)]);
    world.create(claim("a", 1));
    world.store([slice("n1", [card(0), vfio(0)])]);
    assert_eq!(
        (world.fenced("n1"), world.allocated()),
        ("gpu-0 vfio-0".into(), "n1/gpu-0 n1/vfio-0".into())
    );
}

#[test]
fn partitions_go_together_only_within_their_counters() {
    let devices = [partition("2g", 0..2), partition("2g", 2..4)]
        .into_iter()
        .chain((0..4).map(|it| partition("1g", it..it + 1)));
    let classes = ["1g", "2g"].map(|profile| dra_class(profile, json!({"profile": profile})));
    let mut world = World::with_dra(
        Rules::default(),
        [node("n1", 0), partitioned(devices)].into_iter().chain(classes),
    );
    let free = |world: &World| ["gpu", "2g", "1g"].map(|class| world.free(class));
    assert_eq!(free(&world), [1, 2, 4]);

    world.create(claim("small", 1).spec(of_class("1g")));
    assert_eq!((free(&world), world.fenced("n1")), ([0, 1, 3], "1g-0 2g-0 gpu-0".into()));
    assert_eq!(world.allocated(), "n1/1g-0", "the scheduler sees the counters itself");
    world.store([claim("half", 1).spec(of_class("2g")), claim("two", 2).spec(of_class("1g"))]);
    assert_eq!(
        (world.devices("half"), world.claims("two")),
        ("2g-2".into(), "Pending/Capacity".into())
    );
    world.delete(Kind::Claim, "half");
    assert_eq!(world.devices("two"), "1g-1 1g-2");
}

#[test]
fn a_lost_claim_that_shrinks_does_not_get_back_a_card_of_which_another_has_a_partition() {
    let both_cards = partitioned([partition("1g", 0..1), card(1)]);
    let mut world = World::with_dra(
        Rules::default(),
        [node("n1", 0), both_cards, dra_class("1g", json!({"profile": "1g"}))],
    );
    world.create(claim("a", 2));
    world.store([partitioned([partition("1g", 0..1)])]);
    world.wait(GRACE);
    world.create(claim("b", 1).spec(of_class("1g")));
    world.recount("a", 1);
    assert_eq!(world.claims("a b"), "Lost@n1/Capacity Bound@n1");
    world.create(pod("p", "b"));
    assert_eq!(world.pods("p"), "runs@n1");
    world.check_devices_at_rest().unwrap();
}

#[test]
fn with_the_fabric_manager_a_claim_is_exactly_one_partition() {
    let mut world = publishing((0..8).map(in_fabric));
    world.rival_takes("r1", "n1", "gpu-1").unwrap();
    world.rival_takes("r4", "n1", "gpu-4").unwrap();
    world.store([claim("three", 3), claim("four", 4)]);
    assert_names(world.why("three"), &["partitions have 2 and 4 cards"]);
    assert_eq!(world.claims("four"), "Pending/Capacity");
    world.api.remove(Kind::ResourceClaim, &key("r4"));
    world.store([claim("two", 2)]);
    assert_eq!(
        (world.devices("four"), world.devices("two")),
        ("gpu-4 gpu-5 gpu-6 gpu-7".into(), "gpu-2 gpu-3".into())
    );
}

#[test]
fn an_order_whose_members_do_not_go_together_is_not_begun() {
    let mut world = publishing((0..6).map(in_fabric));
    world.rival_takes("r0", "n1", "gpu-0").unwrap();
    world.rival_takes("r2", "n1", "gpu-2").unwrap();
    world.store([claim_set("s", 2, 2)]);
    assert_eq!(
        (world.set_state("s"), world.fenced("n1")),
        ("0/2, 0 used/Capacity".into(), String::new())
    );
}

/// The slices have the shape of NVIDIA's driver. Without them, the stories above stand alone.
#[test]
fn the_optional_fixtures_have_as_many_units_as_their_cards_allow() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/fixtures/dra");
    for (file, attributes, units) in [
        ("h100-whole", json!({"type": "gpu"}), 8),
        ("h100-vfio", json!({}), 8),
        ("h100-vfio-two-in-use", json!({"type": "gpu"}), 6),
        ("h100-mig-static", json!({"type": "mig"}), 36),
        ("h100-mig-dynamic-1.34", json!({"profile": "3g.40gb"}), 16),
        ("h100-mig-dynamic-1.35", json!({"type": "mig"}), 56),
    ] {
        let Ok(text) = std::fs::read_to_string(folder.join(format!("{file}.json"))) else {
            return eprintln!("skipped: there is no {file}.json");
        };
        let slices =
            serde_json::from_str::<Value>(&text).unwrap()["items"].as_array().unwrap().clone();
        let objects = [
            node(slices[0]["spec"]["nodeName"].as_str().unwrap(), 0),
            dra_class("gpu", attributes),
        ];
        let mut world = World::with_dra(Rules::default(), objects.into_iter().chain(slices));
        world.create(claim("a", 4));
        assert_eq!(world.free("gpu"), units - 4, "{file}");
    }
}

#[test]
fn an_empty_list_that_the_api_server_writes_as_null_is_read_as_empty() {
    for (kind, object) in [
        (Kind::Slice, r#"{"metadata": {"name": "a"}, "spec": {"devices": LIST}}"#),
        (
            Kind::ResourceClaim,
            r#"{"metadata": {"name": "a"}, "spec": {"devices": {"requests": LIST}}}"#,
        ),
    ] {
        let read = |list| kind.parse(&object.replace("LIST", list)).unwrap();
        assert_eq!(read("null"), read("[]"));
    }
}
