//! Claims of a DRA class, through the life that any claim has.

use super::*;
use crate::WhenNotReady;

#[test]
fn a_vm_has_the_same_cards_at_each_start_and_no_rival_gets_them_in_between() {
    for (when_not_ready, is_routed) in
        [(WhenNotReady::Gate, false), (WhenNotReady::Gate, true), (WhenNotReady::Deny, true)]
    {
        let mut world =
            World::with_dra(Rules { when_not_ready, ..Rules::default() }, dra_node("n1", 4));
        world.set_scheduler_up(is_routed);
        world.rival_takes("early", "n1", "gpu-0").unwrap();
        world.create(claim("a", 2));
        world.create(vm("v", "a"));
        for _ in 0..3 {
            assert_eq!(
                (world.pods("v"), world.devices_of_pod("v")),
                ("runs@n1".into(), "n1/gpu-2 n1/gpu-3".into())
            );
            world.run_strategy("v", "Halted");
            let own = world.json(Kind::ResourceClaim, "gpuclaim-a");
            assert_eq!(
                (
                    own["metadata"]["finalizers"][0].is_null(),
                    own["status"]["reservedFor"][1].is_null()
                ),
                (true, true)
            );
            assert_names(
                &world.rival_takes("late", "n1", "gpu-2").unwrap_err(),
                &["gpu-2", "reserved"],
            );
            world.run_strategy("v", "Always");
            world.wait(6);
        }
        world.check_devices_at_rest().unwrap();
    }
}

#[test]
fn an_allocation_has_all_that_the_scheduler_and_the_driver_need() {
    let mut world = dra(&[("n1", 2)]);
    world.create(claim("a", 2));
    let (own, uid) = (
        world.json(Kind::ResourceClaim, "gpuclaim-a"),
        &world.json(Kind::Claim, "a")["metadata"]["uid"],
    );
    let request = json!({"deviceClassName": DRIVER, "count": 1, "selectors": [{"cel": {"expression": "false"}}]});
    assert_eq!(own["spec"]["devices"]["requests"][1], json!({"name": "gpu-1", "exactly": request}));
    let allocation = &own["status"]["allocation"];
    assert_eq!(
        allocation["devices"]["results"][1],
        json!({"request": "gpu-1", "driver": DRIVER, "pool": "n1", "device": "gpu-1"})
    );
    assert_eq!(
        allocation["devices"]["config"],
        json!([{"source": "FromClass", "opaque": {"driver": DRIVER, "parameters": {"kind": "GpuConfig"}}}])
    );
    assert!(allocation["allocationTimestamp"].is_string());
    assert_eq!(
        own["status"]["reservedFor"],
        json!([{"apiGroup": "gpu.cozystack.io", "resource": "gpuclaims", "name": "a", "uid": uid}])
    );
    let held =
        json!({"pool": "n1", "device": "gpu-0", "uuid": "GPU-0", "pciBusID": "0000:00:00.0"});
    assert_eq!(world.json(Kind::Claim, "a")["status"]["devices"][0], held);
}

#[test]
fn admission_gives_a_vm_one_request_for_each_unit_and_a_pod_the_whole_claim() {
    let mut world = dra(&[("n1", 4)]);
    world.create(claim("a", 2));
    let vmi = world.admit(vmi_of(&vm("v", "a 1"))).unwrap();
    let gpus = &vmi["spec"]["domain"]["devices"]["gpus"];
    assert_eq!(
        gpus[1],
        json!({"name": "gpuclaim-0-1", "claimName": "gpuclaim-0", "requestName": "gpu-1"})
    );
    assert_eq!(
        gpus[2],
        json!({"name": "gpuclaim-1-0", "claimName": "gpuclaim-1", "requestName": "gpu-0"})
    );
    assert_eq!(
        vmi["spec"]["resourceClaims"][0],
        json!({"name": "gpuclaim-0", "resourceClaimName": "gpuclaim-a"})
    );
    assert_eq!(world.admit(vmi.clone()).unwrap()["spec"]["domain"], vmi["spec"]["domain"]);

    let admitted = world.admit(pod("p", "a")).unwrap();
    assert_eq!(
        admitted["spec"]["containers"][0]["resources"],
        json!({"limits": {}, "claims": [{"name": "gpuclaim-0"}]})
    );
    assert_eq!(world.admit(admitted.clone()).unwrap(), admitted);
}

#[test]
fn a_workload_cannot_name_the_resource_claim_of_another_claim() {
    let mut world = dra(&[("n1", 2)]);
    world.store([claim("mine", 1), claim("other", 1)]);
    let naming = |entry: &str| json!({"resourceClaims": [{"name": entry, "resourceClaimName": "gpuclaim-other"}]});
    for forged in [
        pod("p", "mine").spec(naming("x")),
        bare_pod("p").spec(naming("gpuclaim-0")),
        vmi_of(&vm("v", "mine").guest(naming("x"))),
    ] {
        assert_names(&world.admit(forged).unwrap_err(), &["gpuclaim-other", "annotation"]);
    }
    world.create(pod("p", "mine").spec(naming("gpuclaim-0")));
    assert_eq!(world.devices_of_pod("p"), format!("n1/{}", world.devices("mine")));

    // Past admission, it gets nothing either.
    let gated = json!({"schedulingGates": [{"name": "gpu.cozystack.io/claims"}]});
    world.delete(Kind::Pod, "p");
    world.store([pod("q", "mine").spec(naming("gpuclaim-0")).spec(gated)]);
    assert_eq!(world.pods("q"), "gated/DevicesUnavailable");
    world.check_devices_at_rest().unwrap();
}

#[test]
fn what_dra_cannot_do_is_refused_with_the_way_that_works() {
    let mut world = dra(&[("n1", 2)]);
    world.store([
        class("plugin", OTHER_GPU),
        claim("a", 1),
        claim("b", 1).spec(of_class("plugin")),
    ]);
    let refusal = |object| world.admit(object).unwrap_err();
    assert_names(
        &refusal(claim("c", 1).spec(for_vm("v"))),
        &["spec.for", "kubectl gpu attach c vm/v"],
    );
    assert_names(&refusal(claim("c", 33)), &["at most 32"]);
    assert_names(&refusal(vmi_of(&vm("v", "a b"))), &["DRA", "device plugin"]);
    assert_names(&refusal(pod("p", "a").spec(asking(json!({GPU: 1})))), &[GPU, "through DRA"]);
    world.create(vm("v", "a"));
    let target = launcher_of(world.json(Kind::Vmi, "v"))
        .labelled(json!({"kubevirt.io/migrationJobUID": "m"}));
    assert_names(&world.admit(target).unwrap_err(), &["cannot be migrated"]);
}

#[test]
fn a_pod_may_have_a_dra_claim_beside_one_of_a_device_plugin() {
    let mut world = World::with_dra(
        Rules::default(),
        [node("n1", 1), slice("n1", [card(0)]), class("plugin", GPU)],
    );
    world.set_scheduler_up(true);
    world.store([claim("a", 1).spec(of_class("plugin")), claim("b", 1)]);
    world.create(pod("p", "a b"));
    assert_eq!((world.pods("p"), world.devices_of_pod("p")), ("runs@n1".into(), "n1/gpu-0".into()));
    assert_eq!(world.claims("a b"), "Attached@n1 Attached@n1");
}

#[test]
fn template_claims_queue_and_give_their_devices_back() {
    let mut world = dra(&[("n1", 2)]);
    world.create(pod("p", "2"));
    world.create(vm("v", "1"));
    assert_eq!(world.pods("p v"), "runs@n1 gated/Capacity");
    world.delete(Kind::Pod, "p");
    assert_eq!((world.pods("v"), world.allocated()), ("runs@n1".into(), "n1/gpu-0".into()));
    world.run_strategy("v", "Halted");
    assert_eq!((world.allocated(), world.fenced("n1")), (String::new(), String::new()));
}

#[test]
fn the_devices_of_a_member_pass_from_pod_to_pod() {
    let mut world = dra(&[("n1", 2), ("n2", 2)]);
    world.create(claim_set("s", 2, 2));
    let on_it = |name| on_set(bare_pod(name), "s");
    ["a", "b", "c"].into_iter().for_each(|name| world.create(on_it(name)));
    assert_eq!(world.pods("c"), "gated/Capacity");
    let devices = world.devices_of_pod("a");
    world.delete(Kind::Pod, "a");
    assert_eq!(world.devices_of_pod("c"), devices);
    world.delete(Kind::Pod, "b");
    world.create(on_set(bare_vm("v"), "s"));
    assert_eq!(world.set_state("s"), "2/2, 2 used");
    world.check_devices_at_rest().unwrap();
}

#[test]
fn of_two_gangs_one_has_all_its_devices_and_the_other_none() {
    let mut world = dra(&[("n1", 2), ("n2", 2), ("n3", 2)]);
    for (name, job) in [("a0", "a"), ("b0", "b"), ("a1", "a"), ("b1", "b")] {
        world.create(of_gang(pod(name, "2"), job, 2));
    }
    assert_eq!(world.pods("b0 b1"), "gated/Capacity gated/Capacity");
    assert_eq!(world.allocated(), "n1/gpu-0 n1/gpu-1 n2/gpu-0 n2/gpu-1");
    assert_ne!(world.devices_of_pod("a0"), world.devices_of_pod("a1"));
}

#[test]
fn an_idle_claim_is_resized_under_the_same_name_and_keeps_its_first_cards() {
    let mut world = dra(&[("n1", 4)]);
    world.create(claim("a", 2));
    for (count, devices) in [(3, "gpu-0 gpu-1 gpu-2"), (1, "gpu-0")] {
        world.recount("a", count);
        assert_eq!((world.devices("a"), world.fenced("n1")), (devices.into(), devices.into()));
        assert_eq!(
            world.json(Kind::ResourceClaim, "gpuclaim-a")["spec"]["devices"]["requests"]
                .as_array()
                .unwrap()
                .len() as u64,
            count
        );
        world.check_devices_at_rest().unwrap();
    }
}

#[test]
fn units_that_are_added_in_use_wait_in_the_spare_for_the_next_start() {
    let mut world = dra(&[("n1", 4)]);
    world.create(claim("a", 1));
    world.create(vm("v", "a"));
    world.recount("a", 2);
    assert_eq!(
        (world.devices_of_pod("v"), world.allocated()),
        ("n1/gpu-0".into(), "n1/gpu-0 n1/gpu-1".into())
    );
    world.run_strategy("v", "Halted");
    world.run_strategy("v", "Always");
    assert_eq!(world.devices_of_pod("v"), "n1/gpu-0 n1/gpu-1");
    assert_eq!(world.api.of_kind(Kind::ResourceClaim).count(), 1);
}

#[test]
fn an_idle_claim_leaves_a_cordoned_node_as_the_forecast_says() {
    let mut world = dra(&[("n1", 2), ("n2", 4)]);
    world.create(claim("a", 2));
    let mut engine = crate::Engine::new(Rules::default());
    Kind::ALL.iter().for_each(|kind| engine.observe(world.api.list(*kind), world.api.now));
    let forecast = engine.forecast_drain(&"n1".into(), world.api.now).unwrap();
    assert_eq!(forecast.claims[0].fate, crate::explain::Fate::Moves { to: "n2".into() });
    world.cordon("n1", true);
    assert_eq!(
        (world.claims("a"), world.allocated()),
        ("Bound@n2".into(), "n2/gpu-0 n2/gpu-1".into())
    );
    assert_eq!(world.fenced("n1"), "");
}

#[test]
fn idle_claims_are_repacked_for_a_large_order() {
    let mut world = dra(&[("n1", 2)]);
    world.create(claim("a", 1));
    world.store(dra_node("n2", 1));
    world.create(claim("large", 2));
    assert_eq!(world.claims("a large"), "Bound@n2 Bound@n1");
    world.check_devices_at_rest().unwrap();
}

#[test]
fn freed_devices_go_to_the_oldest_order_while_their_fence_still_stands() {
    let mut world = dra(&[("n1", 3)]);
    world.store([claim("first", 2), claim("filler", 1), claim("large", 3), claim("small", 1)]);
    ["first", "filler"].into_iter().for_each(|name| _ = world.api.delete(Kind::Claim, &key(name)));
    world.settle();
    assert_eq!(world.claims("large small"), "Bound@n1 Pending/Capacity");
}

#[test]
fn a_released_claim_has_no_devices_and_a_budget_limits_them() {
    let mut world = dra(&[("n1", 4)]);
    world.store([budget("all", json!({}), json!({"gpu": 2}))]);
    world.store([claim("a", 2).spec(json!({"releaseAfterIdle": "1m"})), claim("b", 1)]);
    assert_eq!(world.claims("a b"), "Bound@n1 Pending/Budget");
    world.wait(61);
    assert_eq!(
        (world.claims("a b"), world.devices("a")),
        ("Released Bound@n1".into(), String::new())
    );
    world.check_devices_at_rest().unwrap();
}

#[test]
fn claimless_allocations_count_and_admin_access_does_not() {
    let mut world = dra(&[("n1", 2)]);
    let result = json!({"driver": DRIVER, "pool": "n1", "device": "gpu-1", "adminAccess": true});
    let status = json!({"status": {"allocation": {"devices": {"results": [result]}}}});
    world.store([namespaced("ResourceClaim", "monitor", json!({})).with(status)]);
    world.allows_overlap = true;
    world.rival_takes("rival", "n1", "gpu-0").unwrap();
    world.create(claim("a", 2));
    assert_eq!((world.free("gpu"), world.claims("a")), (1, "Pending/Capacity".into()));
    world.api.remove(Kind::ResourceClaim, &key("rival"));
    world.settle();
    assert_eq!(world.claims("a"), "Bound@n1");
}

#[test]
fn a_class_says_what_it_lacks() {
    let mut world = dra(&[("n1", 1)]);
    world.delete(Kind::DeviceClass, DRIVER);
    world.create(claim("a", 1));
    assert_names(world.why("a"), &["no DeviceClass gpu.nvidia.com"]);
    world.store([cluster_wide("DeviceClass", DRIVER, json!({}))]);
    assert_eq!(world.claims("a"), "Bound@n1");
    assert!(!world.holds(Kind::Class, "gpu", "Unguarded"));
    world.store([
        dra_class("odd", json!({})).spec(json!({"source": {"dra": {"driver": "example.com"}}}))
    ]);
    assert!(world.holds(Kind::Class, "odd", "Unguarded"));
}

#[test]
fn doctor_names_an_attribute_that_matches_nothing_and_a_class_of_unlike_devices() {
    let mut world = publishing([card(0), vfio(1)]);
    let odd =
        dra_class("odd", json!({})).spec(json!({"source": {"dra": {"driver": "example.com"}}}));
    world.store([dra_class("typo", json!({"Type": "gpu"})), dra_class("all", json!({})), odd]);
    let ledger = world.engine.ledger();
    let told =
        |name: &str| ledger.doubtful_attributes(ledger.class(&name.into()).unwrap()).join("\n");
    assert_eq!(told("gpu"), "");
    for (class, words) in [("typo", "\"Type\""), ("all", "differ in type"), ("odd", "spelling")] {
        assert_names(&told(class), &[words]);
    }
}

#[test]
fn without_dra_in_the_cluster_only_its_classes_wait() {
    let mut world = World::new([node("n1", 1), dra_class("dra", json!({}))]);
    world.api.unserved.extend(Kind::ALL.iter().filter(|kind| kind.is_dra()));
    world.restart();
    world.store([claim("a", 1), claim("b", 1).spec(of_class("dra"))]);
    assert_eq!(world.claims("a b"), "Bound@n1 Pending/DevicesUnavailable");
    assert_names(world.why("b"), &["cannot list ResourceSlices", "1.34"]);
}

#[test]
fn discover_proposes_a_class_for_each_sort_and_doctor_finds_a_mapped_name() {
    let selector = |kind: &str| json!([{"cel": {"expression": format!("device.driver == '{DRIVER}' && type == '{kind}'")}}]);
    let named = |device: Value| {
        device.with(json!({"attributes": {"productName": {"string": "NVIDIA H100"}}}))
    };
    let mut world = World::new([
        node("n1", 0),
        slice("n1", [card(0), vfio(0), card(1), vfio(1)].map(named)),
        cluster_wide(
            "DeviceClass",
            "whole",
            json!({"selectors": selector("gpu"), "extendedResourceName": GPU}),
        ),
        cluster_wide("DeviceClass", "passed", json!({"selectors": selector("vfio")})),
    ]);
    let proposals = world.engine.ledger().discover(&[]);
    let told = proposals.iter().map(|it| {
        let source = it.class.spec.source.dra.as_ref().unwrap();
        (
            it.class.metadata.name.as_deref().unwrap(),
            &*source.device_class_name,
            it.units,
            it.notes.len(),
        )
    });
    assert_eq!(Vec::from_iter(told), [("h100", "whole", 2, 0), ("h100-vfio", "passed", 2, 1)]);
    world.store([json!(proposals[0].class)]);
    let ledger = world.engine.ledger();
    assert_eq!((world.free("h100"), ledger.discover(&[])), (2, Vec::new()));
    assert_names(
        &ledger.mapped_to_dra(ledger.class(&"gpu".into()).unwrap())[0],
        &["DeviceClass whole", GPU],
    );
}
