//! Pods and VMs that take any member of a claim set.

use super::*;
use crate::WhenNotReady;

fn replica(name: &str) -> Value {
    on_set(bare_pod(name), "s").with(owned_by("ReplicaSet", "r", "r"))
}

/// With and without our scheduler.
fn both(objects: impl IntoIterator<Item = Value> + Clone) -> [World; 2] {
    [World::new(objects.clone()), routed(objects)]
}

fn reason_of(world: &World, pod: &str) -> String {
    world.pod(pod).unwrap().claims_ready.as_ref().unwrap().message.to_string()
}

#[test]
fn a_pod_beyond_the_set_queues_and_takes_the_next_idle_member() {
    for mut world in both([node("n1", 2), claim_set("s", 2, 1)]) {
        world.create(raw_pod("rival", 1));
        ["a", "b", "c"].into_iter().for_each(|name| world.create(replica(name)));
        assert_eq!(world.pods("a b"), "runs@n1 runs@n1");
        assert_eq!(world.claims("c-gpu-0"), "Pending/Capacity");
        assert_names(&reason_of(&world, "c"), &["GPUClaimSet s", "maxSurge: 0", "one member more"]);
        world.delete(Kind::Pod, "a");
        assert_eq!((world.pods("c"), world.claims("c-gpu-0")), ("runs@n1".into(), "gone".into()));
        assert!(world.pods("rival").ends_with("/Capacity"));
    }
}

#[test]
fn an_idle_member_takes_over_a_pod_beyond_the_set_in_place() {
    for mut world in both([node("n1", 1), claim_set("s", 1, 1), node("n2", 1)]) {
        world.create(replica("a"));
        world.create(replica("b"));
        world.create(raw_pod("rival", 1));
        assert_eq!(world.claims("s-0 b-gpu-0"), "Attached@n1 Attached@n2");
        world.delete(Kind::Pod, "a");
        world.wait(6);
        assert_eq!(world.claims("s-0 b-gpu-0"), "Attached@n2 gone");
        assert_eq!(world.pods("b rival"), "runs@n2 runs@n1");
    }
}

#[test]
fn a_rollout_that_began_on_a_free_unit_keeps_it_to_the_end() {
    for mut world in both([node("n1", 3), claim_set("s", 2, 1)]) {
        ["old1", "old2", "new1"].into_iter().for_each(|name| world.create(replica(name)));
        world.create(raw_pod("rival", 1));
        world.delete(Kind::Pod, "old1");
        world.create(replica("new2"));
        assert_eq!(world.pods("new1 new2"), "runs@n1 runs@n1");
        world.delete(Kind::Pod, "old2");
        world.wait(6);
        assert_eq!(
            (world.set_state("s"), world.pods("rival")),
            ("2/2, 2 used".into(), "runs@n1".into())
        );
    }
}

#[test]
fn more_replicas_take_over_the_pods_that_run_beyond_on_a_full_cluster() {
    for booking in [json!({}), each()] {
        let mut world = routed([node("n1", 3), claim_set("s", 1, 1).spec(booking)]);
        ["a", "b", "c"].into_iter().for_each(|name| world.create(replica(name)));
        world.create(raw_pod("rival", 1));
        world.scale("s", 3);
        assert_eq!(
            (world.set_state("s"), world.claims("b-gpu-0 c-gpu-0")),
            ("3/3, 3 used".into(), "gone gone".into())
        );
    }
}

#[test]
fn a_takeover_keeps_a_member_in_its_rack() {
    let racked = |name, units, rack| node(name, units).labelled(json!({"rack": rack}));
    let set = claim_set("s", 2, 1).spec(json!({"sameTopologyKey": "rack"}));
    let mut world = routed([racked("n1", 2, "a"), racked("n2", 1, "b"), set]);
    ["a", "b", "c"].into_iter().for_each(|name| world.create(replica(name)));
    world.delete(Kind::Pod, "a");
    world.wait(60);
    assert_eq!(
        (world.set_state("s"), world.claims("c-gpu-0")),
        ("2/2, 1 used".into(), "Attached@n2".into())
    );
}

#[test]
fn pods_of_an_order_that_is_not_booked_wait_at_the_gate() {
    for mut world in both([node("n1", 1), claim_set("s", 2, 1)]) {
        world.create(replica("a"));
        world.create(pod("b", "s-1"));
        assert_eq!(
            (world.pods("a b"), world.free("gpu")),
            ("gated/Capacity gated/Capacity".into(), 1)
        );
        assert_names(&reason_of(&world, "a"), &["GPUClaimSet s waits", "2 members"]);
        world.delete(Kind::Pod, "a");
        world.store([node("n2", 1)]);
        assert_eq!(world.pods("b"), "runs@n2");
    }
}

#[test]
fn a_pod_takes_the_member_that_suits_it_and_else_one_moves() {
    let zoned = |name, value| node(name, 1).labelled(zone(value));
    let needing = |name, value| replica(name).spec(json!({"nodeSelector": zone(value)}));
    for mut world in
        both([zoned("n1", "x"), zoned("n2", "y"), claim_set("s", 2, 1), zoned("n3", "z")])
    {
        world.create(needing("a", "y"));
        assert_eq!(world.members("s"), "Bound@n1 Attached@n2");
        world.create(needing("b", "z"));
        assert_eq!(
            (world.members("s"), world.claims("b-gpu-0")),
            ("Attached@n3 Attached@n2".into(), "gone".into())
        );
    }
}

#[test]
fn a_vm_returns_to_its_member_and_others_leave_that_for_last() {
    let deny = Rules { when_not_ready: WhenNotReady::Deny, ..Rules::default() };
    let objects = [node("n1", 2), node("n2", 2), node("n3", 2), claim_set("s", 3, 2)];
    for mut world in both(objects.clone()).into_iter().chain([World::under(deny, objects)]) {
        world.create(on_set(bare_vm("v"), "s"));
        assert_eq!(world.pod("v").unwrap().requests.get(GPU), 2);
        let home = world.pods("v");
        world.run_strategy("v", "Halted");
        ["w", "x"].into_iter().for_each(|name| world.create(on_set(bare_vm(name), "s")));
        world.run_strategy("v", "Always");
        assert_eq!((world.pods("v"), world.set_state("s")), (home, "3/3, 3 used".into()));
    }
}

#[test]
fn a_spare_member_does_not_move_to_where_the_sets_pods_cannot_run() {
    let mut world =
        routed([node("n1", 2).labelled(zone("x")), claim_set("s", 2, 1), node("n2", 2)]);
    world.create(replica("a").spec(json!({"nodeSelector": zone("x")})));
    world.cordon("n1", true);
    assert_eq!(world.members("s").matches("@n1").count(), 2);
}

#[test]
fn a_vm_starts_once_its_set_exists() {
    let mut world = World::new([node("n1", 1)]);
    world.create(on_set(bare_vm("v"), "s"));
    assert_names(&world.last_refusal, &["no GPUClaimSet s"]);
    world.create(claim_set("s", 0, 1));
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn what_cannot_use_a_set_is_refused_with_the_cause() {
    let world = World::new([node("n1", 4), claim_set("s", 1, 2)]);
    for (object, words) in [
        (on_set(bare_pod("p"), "missing"), "no GPUClaimSet missing"),
        (on_set(raw_pod("p", 1), "a, b"), "not the name of one GPUClaimSet"),
        (on_set(raw_pod("p", 1), "s-{index}"), "not the name of one GPUClaimSet"),
        (on_set(pod("p", "1"), "s"), "cannot have both"),
        (on_set(raw_pod("p", 3), "s"), "asks for 3"),
        (on_set(bare_pod("p"), "s").spec(json!({"nodeName": "n1"})), "nodeName"),
        (vmi_of(&on_set(raw_vm("v", 1), "s")), "Remove those in spec.domain.devices.gpus"),
    ] {
        assert_names(&world.admit(object).unwrap_err(), &[words]);
    }
}

#[test]
fn the_index_has_a_value_in_an_indexed_job_and_in_a_pool() {
    let mut world = World::new([node("n1", 1), node("n2", 1), node("n3", 1), claim_set("s", 3, 1)]);
    let of_job = pod("j-1-abcde", "s-{index}").with(owned_by("Job", "j", "j"));
    assert_names(&world.admit(of_job.clone()).unwrap_err(), &["Indexed Job"]);
    world.create(of_job.with(
        json!({"metadata": {"annotations": {"batch.kubernetes.io/job-completion-index": "1"}}}),
    ));
    let revision = json!({"metadata": {"labels": {"kubevirt.io/vm-pool-revision-name": "c-1"}}});
    world.create(
        vm("c-2", "s-{index}")
            .with(owned_by("VirtualMachinePool", "c", "c"))
            .spec(json!({"template": revision})),
    );
    assert_eq!(world.pods("j-1-abcde c-2"), "runs@n2 runs@n3");
    assert_names(
        &world.admit(vmi_of(&vm("lone-0", "s-{index}"))).unwrap_err(),
        &["VirtualMachinePool"],
    );
}

#[test]
fn jobs_take_turns_on_an_all_or_nothing_set() {
    for mut world in both([node("n1", 2), claim_set("s", 2, 1)]) {
        let worker =
            |name: &str| on_set(bare_pod(name), "s").with(owned_by("Job", &name[..1], &name[..1]));
        ["a0", "a1", "b0", "c0", "b1", "c1"]
            .into_iter()
            .for_each(|name| world.create(worker(name)));
        for ended in ["a0", "a1"] {
            world.delete(Kind::Pod, ended);
        }
        assert_eq!(world.pods("b0 b1"), "runs@n1 runs@n1");
        ["b0", "b1"].into_iter().for_each(|name| world.delete(Kind::Pod, name));
        assert_eq!(world.pods("c0 c1"), "runs@n1 runs@n1");
    }
}

#[test]
fn fewer_replicas_leave_no_gap_among_members_that_are_named() {
    let mut world = World::new([node("n1", 3), claim_set("s", 3, 1)]);
    world.create(pod("last", "s-2"));
    world.scale("s", 2);
    assert_eq!(world.claims("s-0 s-1 s-2"), "Bound@n1 Bound@n1 Attached@n1");
    world.delete(Kind::Pod, "last");
    assert_eq!(world.claims("s-0 s-1 s-2"), "Bound@n1 Bound@n1 gone");
}

#[test]
fn slips_about_a_set_get_advice_that_works() {
    let mut world = World::new([node("n1", 2), claim_set("s", 1, 1)]);
    assert_names(
        &world.admit(pod("p", "s")).unwrap_err(),
        &["GPUClaimSet", "gpu.cozystack.io/claim-set"],
    );
    world.create(replica("a"));
    world.delete(Kind::ClaimSet, "s");
    world.create(claim_set("s", 1, 1));
    assert_names(world.why_set("s"), &["pod a", "restart the workload"]);
    world.delete(Kind::Pod, "a");
    world.patch(
        Kind::ClaimSet,
        "s",
        json!({"spec": {"template": {"expiresAt": world.api.stamp()}}}),
    );
    assert_names(&world.admit(pod("p", "s-0")).unwrap_err(), &["kubectl gpu extend set/s"]);
}
