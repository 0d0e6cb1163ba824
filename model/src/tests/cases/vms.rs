//! VMs that are refused, edited while they wait, or migrated.

use gpuclaim_api::names::RETRY_ANNOTATION;

use super::*;
use crate::WhenNotReady;

#[track_caller]
fn assert_starts_soon(world: &mut World) {
    world.wait(5);
    assert_eq!(world.pods("v"), "runs@n1");
    for kind in [Kind::Vm, Kind::Vmi] {
        assert_eq!(world.json(kind, "v")["metadata"]["annotations"][RETRY_ANNOTATION], Value::Null);
    }
}

#[test]
fn a_refused_vm_is_woken_when_its_claim_comes_or_is_free() {
    let mut world = World::new([node("n1", 1), vm("v", "a")]);
    let writes = |world: &World| world.api.history[&Kind::Vm].len();
    world.wait(100);
    let before = writes(&world);
    world.wait(200);
    assert_eq!((world.pods("v"), writes(&world)), ("none".into(), before));
    world.create(claim("a", 1));
    assert_starts_soon(&mut world);

    world.run_strategy("v", "Halted");
    world.create(pod("p", "a"));
    world.run_strategy("v", "Always");
    world.wait(200);
    assert_names(&world.last_refusal, &["in use by pod p"]);
    world.delete(Kind::Pod, "p");
    assert_starts_soon(&mut world);
}

#[test]
fn a_vm_is_woken_when_the_webhook_is_back() {
    for machine in [vm("v", "1"), raw_vm("v", 1)] {
        let mut world = World::new([node("n1", 1)]);
        world.is_webhook_down = true;
        world.store([machine]);
        world.wait(200);
        assert_eq!(world.pods("v"), "none");
        world.is_webhook_down = false;
        assert_starts_soon(&mut world);
    }
}

#[test]
fn a_vm_is_woken_again_if_its_attempt_failed_by_chance() {
    let mut world = World::new([node("n1", 1), vm("v", "a")]);
    world.wait(200);
    world.api.create(claim("a", 1));
    // The webhook answers the controller's probe, and is gone before KubeVirt calls.
    world.run_until_quiet(|world, write| {
        let outcome = world.send(write);
        world.is_webhook_down |= write.kind == Kind::Vm;
        outcome
    });
    world.wait(200);
    assert_eq!(world.pods("v"), "none");
    world.is_webhook_down = false;
    assert_starts_soon(&mut world);
}

#[test]
fn a_vmi_whose_launcher_was_refused_is_woken_when_its_claim_is_attached() {
    let rules = Rules { when_not_ready: WhenNotReady::Deny, ..Rules::default() };
    let mut world = World::under(rules, [node("n1", 1), held("other", "n1", 1), vm("v", "1")]);
    world.wait(200);
    assert_eq!(world.pods("v"), "none");
    world.delete(Kind::Claim, "other");
    assert_starts_soon(&mut world);
}

fn waiting_with_a_typo(strategy: &str) -> World {
    let mut world = World::new([node("n1", 1).labelled(zone("x")), held("a", "n1", 1)]);
    world.store([vm("v", "a").guest(json!({"nodeSelector": zone("typo")}))]);
    world.api.patch(Kind::Vm, &key("v"), &json!({"spec": {"runStrategy": strategy}}));
    world.settle();
    assert_eq!(world.pods("v"), "gated/NodeAffinity");
    world
}

#[test]
fn a_waiting_vm_says_why_for_longer_than_one_event_lasts() {
    let mut world = waiting_with_a_typo("Always");
    let told = |world: &World| {
        let on_vm = world.events.iter().filter(|event| event.regarding.kind == Kind::Vm);
        on_vm.filter(|event| event.reason == "NodeAffinity").count()
    };
    for expected in 1..4 {
        assert_eq!(told(&world), expected);
        world.wait(50 * 60);
    }
}

#[test]
fn a_vm_that_is_corrected_while_it_waits_is_restarted_or_told_to_restart() {
    let correction = json!({}).guest(json!({"nodeSelector": zone("x")}));
    let mut world = waiting_with_a_typo("Always");
    world.patch(Kind::Vm, "v", correction.clone());
    assert_eq!(world.pods("v"), "runs@n1");

    let mut world = waiting_with_a_typo("Manual");
    world.patch(Kind::Vm, "v", correction);
    assert_eq!(world.pods("v"), "gated/NodeAffinity");
    assert_names(world.why("a"), &["stop it and start it again"]);
}

#[test]
fn a_vm_that_is_pinned_with_too_much_memory_is_restarted_when_that_is_corrected() {
    let memory = |size: &str| json!({"domain": {"memory": {"guest": size}}});
    let filler = namespaced("Pod", "filler", asking(json!({"memory": "30Gi"})));
    let mut world =
        World::new([node("n1", 1), held("a", "n1", 1), filler.spec(json!({"nodeName": "n1"}))]);
    world.store([vm("v", "a").guest(memory("60Gi"))]);
    assert_eq!(world.pods("v"), "pinned@n1");
    world.patch(Kind::Vm, "v", json!({}).guest(memory("4Gi")));
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn a_vm_that_the_scheduler_turns_down_is_restarted_when_it_is_corrected() {
    let guest = |place: &str, memory: &str| json!({"nodeSelector": zone(place), "domain": {"memory": {"guest": memory}}});
    let nodes = [node("n1", 1).labelled(zone("x")), node("n2", 1).labelled(zone("y"))];
    let mut world = routed(nodes.into_iter().chain([held("idle", "n1", 1)]));
    world.store([vm("v", "1").guest(guest("x", "64Ti"))]);
    assert_eq!(world.pods("v"), "routed/NodeRejected");
    world.patch(Kind::Vm, "v", json!({}).guest(guest("y", "4Gi")));
    assert_eq!(world.pods("v"), "runs@n2");
}

#[test]
fn a_corrected_vm_may_have_a_node_that_the_scheduler_passed_over_for_its_memory() {
    let memory = |size: &str| json!({"domain": {"memory": {"guest": size}}});
    let filler = namespaced("Pod", "filler", asking(json!({"memory": "30Gi"})));
    let filler = filler.spec(json!({"nodeName": "n1"}));
    let mut world = routed([node("n1", 1), filler, node("n2", 2), held("idle", "n2", 2)]);
    world.store([vm("v", "1").guest(memory("60Gi"))]);
    assert_eq!(world.pods("v"), "routed/Capacity");
    world.patch(Kind::Vm, "v", json!({}).guest(memory("4Gi")));
    assert_eq!(world.pods("v"), "runs@n1");
}

#[test]
fn a_vm_keeps_its_earmark_when_units_come_free_on_a_node_without_the_memory() {
    let filler = namespaced("Pod", "filler", asking(json!({"memory": "30Gi"})));
    let filler = filler.spec(json!({"nodeName": "n1"}));
    let mut world = World::new([node("n1", 2), filler, node("n2", 3)]);
    world.store([held("first", "n1", 2), held("second", "n2", 2)].map(|mut claim| {
        claim["status"]["lastUse"].take();
        claim
    }));
    world.store([vm("v", "2").guest(json!({"domain": {"memory": {"guest": "60Gi"}}}))]);
    world.wait(1000);
    assert_names(world.why("v-gpu-0"), &["n2 is earmarked"]);
    world.patch(Kind::Node, "n1", offering(GPU, 4));
    assert_names(world.why("v-gpu-0"), &["n2 is earmarked"]);
}

#[test]
fn a_vm_that_waits_is_restarted_when_it_asks_for_other_gpus() {
    for (wrong, right) in [(vm("v", "5"), vm("v", "1")), (raw_vm("v", 5), raw_vm("v", 1))] {
        let mut world = World::new([node("n1", 4), wrong]);
        assert_eq!(world.pods("v"), "gated/Capacity");
        world.patch(Kind::Vm, "v", right);
        assert_eq!(world.pods("v"), "runs@n1");
    }
}

#[test]
fn why_tells_of_a_migration_that_waits() {
    let mut world = World::new([node("n1", 1), claim("a", 1), vm("v", "a"), node("n2", 0)]);
    let pod = launcher_of(world.json(Kind::Vmi, "v")).with(json!({"metadata": {"name": "target"}}));
    world.create(pod.labelled(json!({"kubevirt.io/migrationJobUID": "m"})));
    let why = world.engine.ledger().why(Kind::Vm, &key("v"), &[], world.api.now).unwrap();
    assert_eq!((why.waits, why.causes[0].reason.as_str()), (true, "Capacity"));
}

#[test]
fn an_edit_that_does_not_help_restarts_nothing() {
    let mut world = waiting_with_a_typo("Always");
    let before = world.pod("v").unwrap().meta.uid.clone();
    world.patch(Kind::Vm, "v", json!({}).guest(json!({"nodeSelector": zone("another-typo")})));
    assert_eq!(world.pod("v").unwrap().meta.uid, before);
}

/// Creates the target pod, and returns the node that it runs on.
fn begin_migration(world: &mut World, target: &str) -> String {
    let pod = launcher_of(world.json(Kind::Vmi, "v")).with(json!({"metadata": {"name": target}}));
    world.create(pod.labelled(json!({"kubevirt.io/migrationJobUID": target})));
    world.pod(target).unwrap().node.as_ref().unwrap().to_string()
}

fn migrate(world: &mut World, source: &str, target: &str) {
    let node = begin_migration(world, target);
    world.api.patch(Kind::Vmi, &key("v"), &json!({"status": {"nodeName": node}}));
    world.patch(Kind::Pod, source, json!({"status": {"phase": "Succeeded"}}));
}

#[test]
fn a_claim_follows_its_vm_through_a_migration_and_back() {
    for (machine, name) in [(vm("v", "a"), "a"), (raw_vm("v", 1), "v-gpu-0")] {
        let mut world = World::new([node("n1", 1)]);
        world.store(
            (name == "a").then(|| claim("a", 1)).into_iter().chain([machine, node("n2", 1)]),
        );
        let first = world.pod("v").unwrap().meta.name().to_string();
        for (source, target, state) in
            [(&*first, "second", "Attached@n2"), ("second", "third", "Attached@n1")]
        {
            migrate(&mut world, source, target);
            assert_eq!((world.claims(name), world.free("gpu")), (state.into(), 1));
            assert_eq!(world.json(Kind::Claim, name)["status"]["attachedTo"]["vmi"], "v");
            assert_eq!(world.claims(&format!("{target}-gpu-0")), "gone");
        }
    }
}

#[test]
fn a_claim_stays_when_a_migration_fails() {
    let mut world = World::new([node("n1", 1), claim("a", 1), vm("v", "a"), node("n2", 1)]);
    assert_eq!(begin_migration(&mut world, "target"), "n2");
    world.patch(Kind::Pod, "target", json!({"status": {"phase": "Failed"}}));
    assert_eq!((world.claims("a"), world.free("gpu")), ("Attached@n1".into(), 1));
}
