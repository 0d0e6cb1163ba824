//! Pods whose node the scheduler chooses.

use super::*;
use crate::admit::{self, Halt, Live, Submission, Verdict};
use crate::objects::Name;
use crate::{RouteTo, WhenNotReady};

fn anti_affinity() -> Value {
    let term = json!({"topologyKey": "kubernetes.io/hostname"});
    json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

fn route(world: &World, object: Value) -> (String, bool) {
    let spec = &world.admit(object).unwrap()["spec"];
    (spec["schedulerName"].as_str().unwrap_or("stock").into(), spec["schedulingGates"].is_array())
}

fn fitting(world: &mut World, pod: &str, nodes: &str) -> String {
    match ask(world, pod, Question::Filter(nodes.split(' ').map(Name::from).collect())) {
        Answer::Filtered { fitting, .. } => {
            Vec::from_iter(fitting.iter().map(Name::as_str)).join(" ")
        }
        other => panic!("{other:?}"),
    }
}

/// Stores a pod that the world's own scheduler is not to see.
fn submit(world: &mut World, object: Value) {
    let object = world.admit(object).unwrap();
    world.api.create(object);
}

#[test]
fn a_routed_pod_is_gated_only_for_what_no_node_can_end() {
    let mut world =
        routed([node("n1", 2), held("idle", "n1", 1), held("busy", "n1", 1), claim("waits", 1)]);
    world.create(pod("user", "busy"));
    for (object, is_gated) in [
        (raw_pod("p", 1), false),
        (pod("p", "1"), false),
        (pod("p", "idle"), false),
        (pod("p", "busy"), true),
        (pod("p", "waits"), true),
        (raw_pod("p", 1).spec(json!({"schedulingGates": [{"name": "kueue"}]})), true),
    ] {
        assert_eq!(route(&world, object.clone()), ("gpuclaim".into(), is_gated), "{object}");
    }
    world.store([budget("tight", json!({}), json!({"total": 2}))]);
    assert_eq!(route(&world, raw_pod("p", 1)), ("gpuclaim".into(), true));
    assert_eq!(route(&world, pod("p", "idle")), ("gpuclaim".into(), false));
}

#[test]
fn the_second_pass_over_a_routed_pod_reads_its_claims_only_to_refuse_it() {
    let mut world = routed([node("n1", 4), held("a", "n1", 1)]);
    let mut object = world.admit(pod("p", "a")).unwrap();
    let validate = |world: &World, object: &Value| {
        let (username, old_object, now) = ("tenant", &Value::Null, world.api.now);
        let pod = Submission { namespace: "team", username, object, old_object, now };
        admit::admit(Hook::ValidatePod, &world.webhook, &Live::default(), &pod)
    };
    assert_eq!(validate(&world, &object), Ok(Verdict::default()));

    object["spec"]["containers"][0]["resources"] = json!({"limits": {GPU: 2}});
    assert!(matches!(validate(&world, &object), Err(Halt::Read(_))));
    let review = |world: &World| {
        world.review(Hook::ValidatePod, "tenant", &object, &Value::Null).unwrap().decision
    };
    assert!(matches!(review(&world), Decision::Refuse(_)));
    world.api.patch(Kind::Claim, &key("a"), &json!({"spec": {"count": 2}}));
    assert_eq!(review(&world), Decision::Allow);
}

#[test]
fn a_pod_prefers_the_node_in_use_on_which_it_evens_out_gpus_and_memory() {
    let sized = |name: &str, memory: &str| {
        namespaced("Pod", name, asking(json!({GPU: 1, "memory": memory})))
    };
    let on =
        |name: &str, memory| sized(&format!("on-{name}"), memory).spec(json!({"nodeName": name}));
    let nodes = ["empty", "light", "heavy"].map(|it| node(it, 4).with(offering("memory", "64Gi")));
    let mut world = routed(nodes.into_iter().chain([on("light", "1Gi"), on("heavy", "31Gi")]));
    for (name, memory, among, best) in [
        ("small", "1Gi", "empty light heavy", "heavy"),
        ("large", "31Gi", "empty light heavy", "light"),
        ("even", "16Gi", "empty light heavy", "light heavy"),
        ("worse", "1Gi", "empty light", "light"),
    ] {
        submit(&mut world, sized(name, memory));
        let names = |text: &str| Vec::from_iter(text.split(' ').map(Name::from));
        let answer = ask(&mut world, name, Question::Prioritize(names(among)));
        assert_eq!(answer, Answer::Best(names(best)), "{name}");
    }
}

#[test]
fn other_schedulers_keep_the_gate_and_are_told_which_rules_that_cancels() {
    let mut world = routed([node("n1", 2)]);
    let spread = raw_pod("p", 1).spec(anti_affinity());
    assert_eq!(warnings(&world, Hook::MutatePod, &spread), "");
    let foreign = spread.clone().spec(json!({"schedulerName": "volcano"}));
    assert_eq!(route(&world, foreign.clone()), ("volcano".into(), true));
    assert_names(&warnings(&world, Hook::MutatePod, &foreign), &["podAntiAffinity"]);
    world.set_scheduler_up(false);
    assert_eq!(route(&world, spread.clone()), ("stock".into(), true));
    assert_names(&warnings(&world, Hook::MutatePod, &spread), &["podAntiAffinity"]);
}

#[test]
fn the_setting_chooses_the_scheduler() {
    for (route_to, expected) in [
        (RouteTo::None, ("stock", true)),
        (RouteTo::DefaultScheduler, ("default-scheduler", false)),
    ] {
        let mut world = World::under(Rules { route_to, ..Rules::default() }, [node("n1", 1)]);
        world.set_scheduler_up(true);
        assert_eq!(route(&world, raw_pod("p", 1)), (expected.0.into(), expected.1));
    }
}

#[test]
fn a_launcher_on_ready_claims_is_pinned_unless_a_rule_needs_the_scheduler() {
    for (when_not_ready, rules, scheduler) in [
        (WhenNotReady::Gate, json!({}), Value::Null),
        (WhenNotReady::Gate, anti_affinity(), json!("gpuclaim")),
        (WhenNotReady::Deny, anti_affinity(), Value::Null),
    ] {
        let mut world = World::under(
            Rules { when_not_ready, ..Rules::default() },
            [node("n1", 1), node("n2", 1), held("a", "n1", 1)],
        );
        world.set_scheduler_up(true);
        submit(
            &mut world,
            vmi_of(&vm("vm", "a").guest(rules))
                .with(json!({"metadata": {"ownerReferences": null}})),
        );
        // The controller attaches the claim before KubeVirt comes to create the launcher.
        for _ in 0..2 {
            Kind::ALL.iter().for_each(|kind| world.deliver(*kind, usize::MAX));
            world.step();
            std::mem::take(&mut world.outbox).iter().for_each(|write| _ = world.send(write));
        }
        world.settle();
        assert_eq!(world.pods("vm"), "runs@n1");
        let launcher = world.pod("vm").unwrap().meta.name().to_string();
        assert_eq!(world.json(Kind::Pod, &launcher)["spec"]["schedulerName"], scheduler);
    }
}

#[test]
fn a_second_apply_cannot_undo_the_route() {
    let world = routed([]);
    let named = |name: &str| raw_pod("p", 1).spec(json!({"schedulerName": name}));
    let review = |new: &str| {
        world.review(Hook::MutatePod, "tenant", &named(new), &named("gpuclaim")).unwrap().decision
    };
    assert_eq!(review("default-scheduler"), Decision::Change(named("gpuclaim")));
    assert_eq!(review("volcano"), Decision::Allow);
}

#[test]
fn filter_leaves_out_held_units_and_bind_books_what_the_scheduler_chose() {
    let mut world = routed([node("n1", 1), node("n2", 2), node("n3", 4), held("idle", "n1", 1)]);
    submit(&mut world, raw_pod("p", 1));
    assert_eq!(fitting(&mut world, "p", "n1 n2 n3"), "n2 n3");
    assert_eq!(world.claims("p-gpu-0"), "gone");
    let nodes = vec!["n3".into(), "n2".into()];
    assert_eq!(ask(&mut world, "p", Question::Prioritize(nodes)), Answer::Best(vec!["n2".into()]));
    for _ in 0..2 {
        assert_eq!(ask(&mut world, "p", Question::Bind("n3".into())), Answer::Bound);
    }
    assert_eq!((&*world.pods("p"), &*world.claims("p-gpu-0")), ("runs@n3", "Attached@n3"));
    assert_eq!(
        world.json(Kind::Pod, "p")["metadata"]["annotations"]["gpu.cozystack.io/node"],
        "n3"
    );
    assert!(matches!(ask(&mut world, "p", Question::Bind("n2".into())), Answer::Failed(_)));
}

#[test]
fn bind_is_refused_if_the_units_or_the_memory_went_after_filter() {
    let filler = namespaced("Pod", "filler", asking(json!({"memory": "64Gi"})))
        .spec(json!({"nodeName": "n1"}));
    for rival in [held("idle", "n1", 1), filler] {
        let mut world = routed([node("n1", 1)]);
        submit(&mut world, namespaced("Pod", "p", asking(json!({GPU: 1, "memory": "1Gi"}))));
        assert_eq!(fitting(&mut world, "p", "n1"), "n1");
        world.api.create(rival);
        assert!(
            matches!(ask(&mut world, "p", Question::Bind("n1".into())), Answer::Failed(why) if why.contains("n1"))
        );
        assert_eq!(fitting(&mut world, "p", "n1"), "");
    }
}

#[test]
fn a_named_claim_stays_on_its_node_if_that_is_offered_and_else_moves() {
    let mut world = routed([node("n1", 1), node("n2", 1), held("a", "n1", 1)]);
    submit(&mut world, pod("p", "a"));
    assert_eq!(fitting(&mut world, "p", "n2 n1"), "n1");
    assert_eq!(fitting(&mut world, "p", "n2"), "n2");
    assert_eq!(ask(&mut world, "p", Question::Bind("n2".into())), Answer::Bound);
    assert_eq!(world.claims("a"), "Attached@n2");
}

#[test]
fn a_refused_pod_is_woken_and_keeps_its_place_ahead_of_a_younger_claim() {
    for blocker in [claim("first", 1), raw_pod("first", 1)] {
        let mut world = routed([node("n1", 1)]);
        let kind = if blocker["kind"] == "Pod" { Kind::Pod } else { Kind::Claim };
        [blocker, raw_pod("p", 1), claim("younger", 1)].into_iter().for_each(|it| world.create(it));
        assert_eq!(
            (&*world.pods("p"), &*world.claims("p-gpu-0")),
            ("routed/Capacity", "Pending/Capacity")
        );
        assert_eq!(world.warnings("p"), ["Capacity"]);
        world.delete(kind, "first");
        assert_eq!((&*world.pods("p"), &*world.claims("younger")), ("runs@n1", "Pending/Capacity"));
    }
}

#[test]
fn a_pod_that_the_scheduler_refuses_for_its_own_reasons_holds_nothing() {
    let mut world = routed([node("n1", 1), claim("first", 1)]);
    world.refusing.insert("n1".into());
    world.create(raw_pod("broken", 1));
    world.create(claim("younger", 1));
    world.delete(Kind::Claim, "first");
    assert_eq!(
        (&*world.pods("broken"), &*world.claims("younger")),
        ("routed/NodeRejected", "Bound@n1")
    );
}

#[test]
fn a_first_call_that_the_scheduler_does_not_use_ends_after_ten_seconds() {
    let mut world = routed([node("n1", 1), claim("first", 1)]);
    world.create(raw_pod("p", 1));
    world.create(claim("younger", 1));
    world.scheduler.is_up = false;
    world.delete(Kind::Claim, "first");
    world.wait(7);
    assert_eq!(world.claims("younger"), "Pending/Capacity");
    world.wait(4);
    assert_eq!(world.claims("younger"), "Bound@n1");
}

#[test]
fn a_pod_in_a_long_queue_of_the_scheduler_is_not_said_to_be_refused() {
    let mut world = routed([node("n1", 1)]);
    world.scheduler.is_up = false;
    world.api.create(claim("a", 1));
    world.api.create(world.admit(pod("p", "a")).unwrap());
    for _ in 0..60 {
        world.api.now += std::time::Duration::from_secs(1);
        world.run_until_quiet(|world, write| world.send(write));
    }
    assert_eq!((world.pods("p"), world.warnings("p")), ("routed/".into(), vec![]));
    world.scheduler.is_up = true;
    world.settle();
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn freed_budget_lifts_the_gate_of_one_pod_only() {
    let mut world =
        routed([node("n1", 4), budget("b", json!({}), json!({"total": 1})), claim("first", 1)]);
    ["p1", "p2", "p3"].into_iter().for_each(|name| world.create(raw_pod(name, 1)));
    world.delete(Kind::Claim, "first");
    assert_eq!(world.pods("p1 p2 p3"), "runs@n1 gated/Budget gated/Budget");
}

#[test]
fn a_pod_that_waits_for_one_of_its_claims_keeps_nobody_from_the_other() {
    let mut world = routed([node("n1", 2), held("a", "n1", 1), held("b", "n1", 1)]);
    for (name, claims) in [("first", "a"), ("second", "a b"), ("third", "b")] {
        world.create(pod(name, claims));
        world.wait(1);
    }
    assert_eq!(world.pods("first second third"), "runs@n1 gated/InUse runs@n1");
}

#[test]
fn pods_take_turns_on_one_claim() {
    let mut world = routed([node("n1", 1), held("a", "n1", 1)]);
    ["p1", "p2", "p3"].into_iter().for_each(|name| world.create(pod(name, "a")));
    world.delete(Kind::Pod, "p1");
    assert_eq!(world.pods("p2 p3"), "runs@n1 gated/InUse");
}

#[test]
fn a_node_is_kept_while_a_volume_is_made_there() {
    let volume = namespaced("PersistentVolumeClaim", "data", json!({}));
    let mut world = routed([node("n1", 1), volume]);
    submit(&mut world, raw_pod("p", 1).spec(mounting("data")));
    assert_eq!(fitting(&mut world, "p", "n1"), "n1");
    let selected =
        json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "n1"}}});
    world.scheduler.is_up = false;
    for patch in [selected, json!({"spec": {"volumeName": "local"}})] {
        world.api.patch(Kind::VolumeClaim, &key("data"), &patch);
        world.api.create(claim("rival", 1));
        world.api.now += std::time::Duration::from_mins(1);
        world.run_until_quiet(|world, write| world.send(write));
        assert_eq!(world.claims("rival"), "Pending/Capacity");
    }
    assert_eq!(ask(&mut world, "p", Question::Bind("n1".into())), Answer::Bound);
}

#[test]
fn a_pod_says_that_its_scheduler_is_down_and_runs_when_that_returns() {
    let mut world = routed([node("n1", 1), claim("first", 1)]);
    world.create(raw_pod("p", 1));
    world.set_scheduler_up(false);
    world.delete(Kind::Claim, "first");
    assert_eq!((&*world.pods("p"), world.free("gpu")), ("routed/SchedulerDown", 1));
    world.set_scheduler_up(true);
    world.settle();
    assert_eq!(world.pods("p"), "runs@n1");
}

/// Case 34.
#[test]
fn own_tolerations_open_a_node_to_a_template_claim_and_to_a_claim_that_has_them() {
    let taint = json!({"key": "team", "value": "vision", "effect": "NoSchedule"});
    let tolerating = json!({"tolerations": [taint]});
    for is_routed in [true, false] {
        let mut world = World::new([node("n1", 4).spec(json!({"taints": [taint]}))]);
        world.set_scheduler_up(is_routed);
        world.create(raw_pod("plain", 1));
        world.create(raw_pod("tolerant", 1).spec(tolerating.clone()));
        world.create(claim("closed", 1));
        world.create(claim("open", 1).spec(tolerating.clone()));
        world.create(pod("user", "open"));
        assert_eq!(world.pods("tolerant user"), "runs@n1 runs@n1");
        assert!(world.pods("plain").ends_with("/Capacity"));
        assert_eq!(world.claims("closed"), "Pending/Capacity");
    }
}

#[test]
fn a_claims_own_selector_chooses_its_node_and_an_edit_moves_it() {
    let mut world =
        World::new([node("n1", 1).labelled(zone("a")), node("n2", 2).labelled(zone("b"))]);
    world.create(claim("c", 1).spec(json!({"nodeSelector": zone("typo")})));
    assert_eq!(world.claims("c"), "Pending/NodeAffinity");
    for (name, state) in [("b", "Bound@n2"), ("a", "Bound@n1"), ("typo", "Bound@n1/NodeAffinity")] {
        world.patch(Kind::Claim, "c", json!({"spec": {"nodeSelector": zone(name)}}));
        assert_eq!(world.claims("c"), state);
    }
}

#[test]
fn a_waiting_pod_gets_a_toleration_that_is_added_to_its_class() {
    let taints = json!([{"key": "gpu", "effect": "NoSchedule"}]);
    let mut world = routed([node("n1", 1).spec(json!({"taints": taints}))]);
    world.create(raw_pod("p", 1));
    world.patch(Kind::Class, "gpu", json!({"spec": {"tolerations": taints}}));
    assert_eq!(world.pods("p"), "runs@n1");
}

#[test]
fn a_refused_pod_is_woken_when_its_class_is_deleted() {
    let mut world = routed([node("n1", 1), budget("b", json!({}), json!({"total": 1}))]);
    submit(&mut world, raw_pod("p", 1));
    world.patch(Kind::Budget, "b", json!({"spec": {"limits": {"total": 0}}}));
    assert_eq!(world.pods("p"), "routed/Budget");
    world.delete(Kind::Class, "gpu");
    assert_eq!((&*world.pods("p"), &*world.claims("p-gpu-0")), ("runs@n1", "gone"));
}

#[test]
fn nodes_with_the_same_numbers_differ_by_what_they_keep() {
    let lost = in_phase("Lost", "lost", "n2", 2).spec(json!({"nodeSelector": zone("none")}));
    let mut world = routed([node("n1", 2), node("n2", 2), node("n3", 2), lost]);
    submit(&mut world, raw_pod("p", 1));
    assert_eq!(fitting(&mut world, "p", "n1 n2 n3"), "n1 n3");
}

/// Case 35.
#[test]
fn a_request_that_no_node_lists_does_not_keep_a_pod_at_the_gate() {
    let mut world = routed([node("n1", 1)]);
    let requests = asking(json!({GPU: 1, "nvidia.com/gpumem": 3000}));
    world.create(namespaced("Pod", "p", requests).spec(json!({"schedulerName": "hami-scheduler"})));
    assert_eq!(world.pods("p"), "pinned@n1");
}

#[test]
fn a_pinned_pod_that_cannot_be_scheduled_gives_its_template_claim_back() {
    for (owner, end) in [(json!({}), "ended"), (owned_by("Job", "job", "job"), "none")] {
        let mut world = World::new([node("n1", 1)]);
        world.refusing.insert("n1".into());
        world.create(raw_pod("p", 1).with(owner));
        world.create(claim("rival", 1));
        world.wait(290);
        assert_eq!(world.pods("p"), "pinned@n1");
        world.wait(20);
        assert_eq!((&*world.pods("p"), &*world.claims("rival")), (end, "Bound@n1"));
    }
}

#[test]
fn a_refusal_is_remembered_for_a_pod_that_we_do_not_delete() {
    for owner in [json!({}), owned_by("Job", "job", "job")] {
        let mut world = World::new([node("n1", 1), node("n2", 2), held("a", "n1", 1)]);
        world.refusing.insert("n1".into());
        world.create(pod("p", "a").with(owner.clone()));
        world.wait(3600);
        world.delete(Kind::Pod, "p");
        world.create(pod("p", "a").with(owner));
        assert_eq!(world.pods("p"), "runs@n2");
    }
}

#[test]
fn only_a_routed_pod_with_gpus_cannot_be_bound_by_hand() {
    let mut world = routed([node("n1", 2), held("idle", "n1", 2)]);
    submit(&mut world, raw_pod("routed", 1));
    submit(&mut world, raw_pod("plain", 0));
    for (name, is_refused) in [("routed", true), ("plain", false), ("missing", false)] {
        let binding =
            json!({"metadata": {"name": name, "namespace": "team"}, "target": {"name": "n1"}});
        let verdict =
            world.review(Hook::ValidateBinding, "tenant", &binding, &Value::Null).unwrap();
        assert_eq!(matches!(verdict.decision, Decision::Refuse(_)), is_refused, "{name}");
    }
}

#[test]
fn a_pod_takes_a_node_that_is_uncordoned_and_moves_no_claim() {
    let closed = node("n2", 2).spec(json!({"unschedulable": true}));
    let mut world = routed([node("n1", 2), closed, held("idle", "n1", 1)]);
    world.create(raw_pod("p", 2));
    world.patch(Kind::Node, "n2", json!({"spec": {"unschedulable": false}}));
    assert_eq!((&*world.claims("idle"), &*world.pods("p")), ("Bound@n1", "runs@n2"));
}
