//! The pin webhook.

use super::*;
use crate::WhenNotReady;
use crate::objects::Pod;

/// A world in which the VMI `v` is stored and has no pod yet, and the launcher that KubeVirt would send.
fn before_the_launcher(mut world: World, entries: &str) -> (World, Value) {
    let vmi = world.admit(vmi_of(&vm("v", entries))).unwrap();
    world.api.create(vmi);
    let launcher = launcher_of(world.json(Kind::Vmi, "v"));
    (world, launcher)
}

fn attach(world: &mut World, claim: &str, phase: &str, node: &str) {
    let uid = &world.json(Kind::Vmi, "v")["metadata"]["uid"];
    let status = json!({"phase": phase, "nodeName": node, "attachedTo": {"vmi": "v", "uid": uid}});
    world.api.patch(Kind::Claim, &key(claim), &json!({"status": status}));
}

fn attached_on_n1() -> (World, Value) {
    let world = World::new([node("n1", 2).labelled(zone("a")), node("n2", 2), held("a", "n1", 2)]);
    let (mut world, launcher) = before_the_launcher(world, "a");
    attach(&mut world, "a", "Attached", "n1");
    (world, launcher)
}

fn terms(pod: &Value) -> &Value {
    &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
}

fn pin(node: &str) -> Value {
    json!({"key": "metadata.name", "operator": "In", "values": [node]})
}

fn outcome(pod: &Value) -> String {
    let pod: Pod = serde::Deserialize::deserialize(pod).unwrap();
    match (pod.is_gated(), pod.our_pin()) {
        (true, None) => "gated".into(),
        (false, Some(node)) => format!("pinned@{node}"),
        other => format!("{other:?}"),
    }
}

fn in_zone(name: &str) -> Value {
    json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [name]}]})
}

#[test]
fn case_01_the_pin_joins_every_term_that_is_not_empty() {
    let (world, launcher) = attached_on_n1();
    let only_pin = json!([{"matchFields": [pin("n1")]}]);
    assert_eq!(*terms(&world.admit(launcher.clone()).unwrap()), only_pin);

    let preferred = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": in_zone("b")}]}});
    let pod = world.admit(launcher.clone().spec(json!({"affinity": preferred}))).unwrap();
    assert_eq!(pod["spec"]["affinity"], preferred.with(required(only_pin)["affinity"].clone()));

    let pod =
        world.admit(launcher.spec(required(json!([in_zone("a"), in_zone("b"), {}])))).unwrap();
    let pinned = |name| in_zone(name).with(json!({"matchFields": [pin("n1")]}));
    assert_eq!(*terms(&pod), json!([pinned("a"), pinned("b"), {}]));
}

#[test]
fn case_01_only_empty_terms_are_gated_for_node_affinity() {
    let (world, launcher) = attached_on_n1();
    assert_eq!(outcome(&world.admit(launcher.spec(required(json!([{}])))).unwrap()), "gated");
    let world =
        World::new([node("n1", 1), held("a", "n1", 1), vm("v", "a").guest(required(json!([{}])))]);
    assert_eq!(world.pods("v"), "gated/NodeAffinity");
}

#[test]
fn case_02_a_second_call_changes_nothing_and_other_fields_stay() {
    let (world, launcher) = attached_on_n1();
    let launcher = launcher.spec(json!({"schedulerName": "other", "invented": {"field": [1]}}));
    for first in [
        launcher.clone(),
        launcher.spec(required(json!([in_zone("a"), {"matchFields": [pin("n1")]}]))),
    ] {
        let pod = world.admit(first).unwrap();
        assert_eq!(outcome(&pod), "pinned@n1");
        assert_eq!(
            (&pod["spec"]["schedulerName"], &pod["spec"]["nodeName"]),
            (&json!("other"), &Value::Null)
        );
        assert_eq!(pod["spec"]["invented"], json!({"field": [1]}));
        let again = world.review(Hook::MutatePod, &world.kubevirt_controller(), &pod, &Value::Null);
        assert_eq!(again.unwrap().decision, Decision::Allow);
    }
}

#[test]
fn case_03_the_api_server_outranks_the_cache() {
    let (mut world, launcher) = attached_on_n1();
    world.deliver_to_webhook(Kind::ALL);
    attach(&mut world, "a", "Attached", "n2");
    assert_eq!(outcome(&world.admit(launcher.clone()).unwrap()), "pinned@n2");
    world.webhook_reads_fail = true;
    assert_eq!(outcome(&world.admit(launcher).unwrap()), "gated");
}

fn denying(objects: impl IntoIterator<Item = Value>) -> World {
    let rules = Rules { when_not_ready: WhenNotReady::Deny, ..Rules::default() };
    World::under(rules, [node("n1", 2), node("n2", 2)].into_iter().chain(objects))
}

#[test]
fn case_04_deny_names_the_vmi_its_claims_their_phases_and_nodes() {
    let (mut world, launcher) =
        before_the_launcher(denying([held("d1", "n1", 1), held("d2", "n2", 1)]), "d1 d2");
    assert_names(&world.admit(launcher.clone()).unwrap_err(), &["VMI v", "Bound"]);
    attach(&mut world, "d1", "Attached", "n1");
    attach(&mut world, "d2", "Attached", "n2");
    assert_names(&world.admit(launcher.clone()).unwrap_err(), &["d1", "n1", "d2", "n2"]);
    attach(&mut world, "d1", "Lost", "n2");
    assert_names(&world.admit(launcher).unwrap_err(), &["d1 is Lost"]);
}

#[test]
fn case_04_a_template_claim_of_an_earlier_vmi_does_not_count() {
    let earlier = |name| {
        let status = json!({"status": {"attachedTo": {"vmi": "v", "uid": "earlier"}}});
        let template = in_phase("Attached", name, "n2", 1)
            .labelled(json!({"gpu.cozystack.io/template-claim": "true"}));
        template.with(status).with(owned_by("VirtualMachineInstance", "v", "earlier"))
    };
    let (mut world, launcher) = before_the_launcher(denying([]), "1");
    world.api.create(earlier("v-gpu-0"));
    assert_names(&world.admit(launcher).unwrap_err(), &["VMI v", "v-gpu-0 is not made for it yet"]);

    let (mut world, launcher) = before_the_launcher(denying([held("a", "n1", 1)]), "a");
    world.api.create(earlier("v-gpu-0"));
    attach(&mut world, "a", "Attached", "n1");
    assert_eq!(outcome(&world.admit(launcher).unwrap()), "pinned@n1");
}

#[test]
fn case_05_a_forged_launcher_is_refused_and_what_is_no_pod_is_malformed() {
    let (world, launcher) = attached_on_n1();
    let ownerless = launcher.clone().with(json!({"metadata": {"ownerReferences": null}}));
    assert_names(&world.admit(ownerless).unwrap_err(), &["no VirtualMachineInstance owns it"]);
    let unlabelled = launcher.clone().with(json!({"metadata": {"labels": null}}));
    let only_creator = raw_pod("p", 1).labelled(json!({"kubevirt.io/created-by": "uid"}));
    for (forged, hook) in [
        (&launcher, Hook::MutatePod),
        (&unlabelled, Hook::MutatePod),
        (&only_creator, Hook::ValidatePod),
    ] {
        let Decision::Refuse(message) =
            world.review(hook, "tenant", forged, &Value::Null).unwrap().decision
        else {
            panic!()
        };
        assert_names(&message, &["kubevirt-controller"]);
    }
    for body in
        [json!(7), json!({}), namespace("team"), json!({"metadata": {}, "spec": {"containers": 1}})]
    {
        assert_names(
            &world.review(Hook::MutatePod, "tenant", &body, &Value::Null).unwrap_err(),
            &["not a Pod"],
        );
    }
}

#[test]
fn case_06_a_count_overridden_in_the_domain_is_refused_twice() {
    let (world, launcher) = attached_on_n1();
    let five = json!({"domain": {"resources": {"limits": {GPU: "5"}}}});
    assert_names(
        &world.admit(vmi_of(&vm("v", "a").guest(five))).unwrap_err(),
        &["spec.domain.resources"],
    );
    assert_names(
        &world.admit(launcher.spec(asking(json!({GPU: 5})))).unwrap_err(),
        &["asks for 5", "have 2"],
    );
}

#[test]
fn case_07_a_huge_count_is_refused_before_any_expansion() {
    let world = World::new([]);
    assert_names(
        &world.admit(vmi_of(&vm("v", "2147483647"))).unwrap_err(),
        &["2147483647", "1024"],
    );
    assert_names(&world.admit(pod("p", "2147483647")).unwrap_err(), &["2147483647", "1024"]);
}

#[test]
fn a_restored_pod_loses_its_old_pin_and_keeps_its_own_terms() {
    let (mut world, launcher) = attached_on_n1();
    let own =
        json!([{"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n3"]}]}]);
    let copy = world.admit(launcher.spec(required(own.clone()))).unwrap();
    attach(&mut world, "a", "Attached", "n2");
    assert_eq!(
        terms(&world.admit(copy.clone()).unwrap())[0]["matchFields"],
        json!([own[0]["matchFields"][0], pin("n2")])
    );
    attach(&mut world, "a", "Lost", "n2");
    let gated = world.admit(copy).unwrap();
    assert_eq!((outcome(&gated), terms(&gated)), ("gated".into(), &own));
}

#[test]
fn a_pod_at_our_gate_is_never_pinned_and_gets_the_tolerations_either_way() {
    let (mut world, launcher) = attached_on_n1();
    let tolerations = json!([{"key": "gpu", "operator": "Exists"}]);
    world.api.patch(
        Kind::Class,
        &crate::objects::Key::cluster("gpu"),
        &json!({"spec": {"tolerations": tolerations}}),
    );
    world.deliver_to_webhook(Kind::ALL);
    let gated =
        launcher.clone().spec(json!({"schedulingGates": [{"name": "gpu.cozystack.io/claims"}]}));
    for (pod, expected) in [(launcher, "pinned@n1"), (gated, "gated")] {
        let pod = world.admit(pod).unwrap();
        assert_eq!((outcome(&pod).as_str(), &pod["spec"]["tolerations"]), (expected, &tolerations));
    }
}

#[test]
fn the_validating_pass_catches_what_a_later_mutator_did() {
    let (world, launcher) = attached_on_n1();
    let pinned = world.admit(launcher).unwrap();
    let widened =
        pinned.clone().spec(required(json!([{"matchFields": [pin("n1")]}, in_zone("b")])));
    let creator = world.kubevirt_controller();
    for (pod, username) in [
        (widened, &*creator),
        (pinned.spec(asking(json!({GPU: 3}))), &creator),
        (raw_pod("p", 1), "tenant"),
    ] {
        let verdict = world.review(Hook::ValidatePod, username, &pod, &Value::Null).unwrap();
        assert!(matches!(verdict.decision, Decision::Refuse(_)), "{pod}");
    }
}
