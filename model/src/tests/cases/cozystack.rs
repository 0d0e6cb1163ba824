//! What a Cozystack cluster brings: SchedulingClasses, vGPUs, and KubeVirt in another namespace.

use super::*;

fn scheduling_class(spec: Value) -> Value {
    cluster_wide("SchedulingClass", "near", spec)
}

fn under_class() -> Value {
    json!({"metadata": {"labels": {"scheduler.cozystack.io/scheduling-class": "near"}}})
}

fn two_zones(class: Value) -> World {
    let mut world = World::new([node("far", 2), node("near", 3).labelled(zone("a")), class]);
    world.patch(Kind::Namespace, "team", under_class());
    world
}

#[test]
fn claims_and_pods_stay_on_the_nodes_of_the_tenants_scheduling_class() {
    let rule = json!({"key": "zone", "operator": "In", "values": ["a"]});
    let affinity = required(json!([{"matchExpressions": [rule]}]))["affinity"].clone();
    for spec in [json!({"nodeSelector": zone("a")}), affinity] {
        let mut world = two_zones(scheduling_class(spec));
        world.store([claim("a", 1), claim("b", 1)]);
        world.create(raw_pod("p", 1).spec(json!({"schedulerName": "cozystack-scheduler"})));
        world.store([claim("c", 1)]);
        assert_eq!(
            world.claims("a b p-gpu-0 c"),
            "Bound@near Bound@near Attached@near Pending/Capacity"
        );
        world.patch(Kind::Node, "far", json!({"metadata": {"labels": zone("a")}}));
        assert_eq!(world.claims("c"), "Bound@far");
    }
}

#[test]
fn a_claim_that_no_node_of_the_scheduling_class_suits_waits_until_that_is_lifted() {
    let lifts: [fn(&mut World); 2] = [
        |world| world.delete(Kind::SchedulingClass, "near"),
        |world| world.patch(Kind::Namespace, "team", json!({"metadata": {"labels": null}})),
    ];
    for lift in lifts {
        let mut world = two_zones(scheduling_class(json!({"nodeSelector": zone("b")})));
        world.create(claim("a", 1));
        assert_names(world.why("a"), &["SchedulingClass"]);
        lift(&mut world);
        assert_eq!(world.claims("a"), "Bound@far");
    }
}

#[test]
fn our_scheduler_keeps_to_the_scheduling_class_too() {
    let class = scheduling_class(json!({"nodeSelector": zone("a")}));
    let mut world = routed([node("far", 1), node("near", 1).labelled(zone("a")), class]);
    world.patch(Kind::Namespace, "team", under_class());
    world.create(raw_pod("p", 1));
    world.create(raw_pod("q", 1));
    assert_eq!(world.pods("p q"), "runs@near routed/Capacity");
    world.delete(Kind::SchedulingClass, "near");
    assert_eq!(world.pods("q"), "runs@far");
}

#[test]
fn a_start_moves_a_claim_that_is_older_than_the_scheduling_class() {
    let mut world = two_zones(held("a", "far", 1));
    world.store([scheduling_class(json!({"nodeSelector": zone("a")}))]);
    world.create(vm("v", "a"));
    assert_eq!(world.claims("a"), "Attached@near");
}

#[test]
fn a_vgpu_gets_the_options_of_its_class() {
    let options = json!({"display": {"enabled": true, "ramFB": {"enabled": false}}});
    let slices = class("gpu", GPU).spec(json!({"mode": "vgpu", "virtualGPUOptions": options}));
    let world = World::new([node("n1", 1), slices, held("a", "n1", 1)]);
    let vmi = world.admit(vmi_of(&vm("v", "a"))).unwrap();
    let entry = json!({"name": "gpuclaim-0-0", "deviceName": GPU, "virtualGPUOptions": options});
    assert_eq!(vmi["spec"]["domain"]["devices"]["gpus"], json!([entry]));
}

#[test]
fn the_launchers_of_the_oldest_kubevirt_are_believed_unless_the_setting_names_another() {
    for (setting, believed) in [("", "cozy-kubevirt"), ("later", "later")] {
        let rules = Rules { kubevirt_namespace: setting.into(), ..Rules::default() };
        let mut world = World::under(rules, [node("n1", 1)]);
        // The webhook has seen neither yet.
        world.api.create(namespaced("KubeVirt", "cozy-kubevirt/kubevirt", json!({})));
        world.api.now += std::time::Duration::from_secs(1);
        world.api.create(namespaced("KubeVirt", "later/kubevirt", json!({})));
        world.api.create(namespaced("KubeVirt", "aaa/kubevirt", json!({})));
        let launcher = launcher_of(&vmi_of(&raw_vm("v", 1)));
        for home in ["cozy-kubevirt", "later", "aaa"] {
            let user = format!("system:serviceaccount:{home}:kubevirt-controller");
            let verdict = world.review(Hook::MutatePod, &user, &launcher, &Value::Null).unwrap();
            assert_eq!(matches!(verdict.decision, Decision::Refuse(_)), home != believed, "{home}");
        }
    }
}
