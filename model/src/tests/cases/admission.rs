//! Admission of VMIs, VMs, plain pods and claims.

use super::*;

fn vgpu(name: &str, resource: &str) -> Value {
    class(name, resource).spec(json!({"mode": "vgpu"}))
}

#[test]
fn a_vmi_gets_one_entry_for_each_unit_whatever_it_came_with() {
    let world = World::new([node("n1", 4), claim("a", 2)]);
    let forged =
        json!({"domain": {"devices": {"gpus": [{"name": "gpuclaim-7-7", "deviceName": GPU}]}}});
    let vmi = world.admit(vmi_of(&vm("v", "1 a").guest(forged))).unwrap();
    let entries = ["gpuclaim-0-0", "gpuclaim-1-0", "gpuclaim-1-1"]
        .map(|name| json!({"name": name, "deviceName": GPU}));
    assert_eq!(vmi["spec"]["domain"]["devices"]["gpus"], json!(entries));
    assert_eq!(vmi["metadata"]["labels"]["gpu.cozystack.io/claim-reference"], "true");
    assert_eq!(world.admit(vmi.clone()), Ok(vmi));
}

#[test]
fn all_faults_of_a_vmi_come_in_one_message() {
    let mut world = World::new([
        node("n1", 8),
        class("gpu", GPU).spec(json!({"maxCount": 3})),
        vgpu("small", "nvidia.com/small"),
        vgpu("large", "nvidia.com/large"),
        claim("busy", 1),
        claim("theirs", 1).spec(for_vm("other")),
        claim("leaving", 1).with(json!({"metadata": {"finalizers": ["other"]}})),
        claim("s", 1).spec(of_class("small")),
        claim("l", 1).spec(of_class("large")),
        claim("classless", 1).spec(of_class("h1000")),
        vm("w", "busy 1"),
    ]);
    world.delete(Kind::Claim, "leaving");
    world.store([kubevirt(json!({"pciHostDevices": [{"resourceName": GPU}, {"resourceName": "nvidia.com/a100", "pciVendorSelector": "10DE:20B5"}]}))]);
    let devices = json!({"gpus": [{"name": "own", "deviceName": GPU}], "hostDevices": [{"deviceName": "nvidia.com/a100"}, {"deviceName": "x.io/nic"}]});
    let vmi = vmi_of(
        &vm("v", "missing busy theirs leaving w-gpu-1 s l classless")
            .guest(json!({"domain": {"devices": devices}})),
    );
    let message = world.admit(vmi).unwrap_err();
    assert_names(
        &message,
        &[
            "no GPUClaim missing",
            "busy is in use by VMI w",
            "theirs is for VirtualMachine other",
            "leaving is being deleted",
            "w-gpu-1 is a template claim",
            "no GPUClass h1000. Choose from gpu, large and small",
            "at most 3 units of gpu",
            "one class only, not of large and small",
            "namespace.cozystack.io/vgpu",
            "does not permit nvidia.com/small",
            "spec.domain.devices.gpus",
            "hostDevices (nvidia.com/a100)",
        ],
    );
    assert!(!message.contains("x.io/nic"));
    assert!(
        world.holds(Kind::Class, "small", "ResourceNameNotPermitted")
            && !world.holds(Kind::Class, "gpu", "ResourceNameNotPermitted")
    );
}

#[test]
fn what_was_made_or_stopped_a_moment_ago_is_not_held_against_a_vmi() {
    let mut world = World::new([node("n1", 1), claim("a", 1), vm("w", "a")]);
    world.api.remove(Kind::Vmi, &key("w"));
    world.api.create(vgpu("new", OTHER_GPU));
    world.api.create(claim("b", 1).spec(of_class("new")));
    world.api.patch(
        Kind::Namespace,
        &crate::objects::Key::cluster("team"),
        &json!({"metadata": {"labels": {"namespace.cozystack.io/vgpu": "true"}}}),
    );
    assert_eq!(world.admit(vmi_of(&vm("v", "a b"))).err(), None);
}

#[test]
fn a_vm_is_warned_of_an_annotation_that_is_misplaced_or_unreadable() {
    let world = World::new([]);
    assert_names(
        &warnings(&world, Hook::ValidateVm, &raw_vm("v", 0).with(annotated("a"))),
        &["spec.template.metadata"],
    );
    assert_names(
        &warnings(&world, Hook::ValidateVm, &vm("v", "a a")),
        &["will not start", "twice"],
    );
    assert_eq!(warnings(&world, Hook::ValidateVm, &vm("v", "a")), "");
}

#[test]
fn a_plain_pod_is_given_its_units_unless_it_asks_for_some() {
    let world = World::new([node("n1", 4), claim("a", 2)]);
    let resources =
        |pod: Value| world.admit(pod).unwrap()["spec"]["containers"][0]["resources"].clone();
    assert_eq!(resources(pod("p", "a 1")), json!({"requests": {GPU: "3"}, "limits": {GPU: "3"}}));
    assert_eq!(resources(pod("p", "a").spec(asking(json!({GPU: 1})))), json!({"limits": {GPU: 1}}));
    assert_names(&world.admit(pod("p", "typo")).unwrap_err(), &["no GPUClaim typo"]);
}

#[test]
fn an_order_is_refused_for_what_waiting_cannot_mend() {
    let leaving =
        class("leaving", "nvidia.com/old").with(json!({"metadata": {"finalizers": ["other"]}}));
    let mut world = World::new([node("n1", 2), vgpu("small", OTHER_GPU), leaving]);
    world.delete(Kind::Class, "leaving");
    assert_names(
        &world.admit(claim("a", 2).spec(of_class("small"))).unwrap_err(),
        &["at most 1 unit of small", "not entitled"],
    );
    assert_names(
        &world.admit(claim("a", 1).spec(of_class("leaving"))).unwrap_err(),
        &["being deleted"],
    );
    assert_names(
        &warnings(&world, Hook::ValidateClaim, &claim("a", 1).spec(of_class("gpus"))),
        &["no GPUClass gpus", "gpu, leaving and small"],
    );
    assert_names(
        &warnings(&world, Hook::ValidateClaim, &claim("a", 3)),
        &["will wait", "most on one node is 2"],
    );
    assert_eq!(warnings(&world, Hook::ValidateClaim, &claim("a", 2)), "");
}

#[test]
fn only_a_raised_count_is_checked_again_and_a_deleted_claim_is_not_counted() {
    let mut world = World::new([
        node("n1", 8),
        held("a", "n1", 3),
        budget("b", json!({}), json!({"total": 2})),
    ]);
    let old = world.json(Kind::Claim, "a").clone();
    let recount = |count: u64| {
        world
            .review(Hook::ValidateClaim, "tenant", &old.clone().spec(json!({"count": count})), &old)
            .unwrap()
    };
    assert!(
        matches!(recount(4).decision, Decision::Refuse(message) if message.contains("GPUBudget b"))
    );
    assert_eq!(recount(2).decision, Decision::Allow);

    world.api.delete(Kind::Claim, &key("a"));
    assert_eq!(world.admit(claim("b", 2)).err(), None);
}
