//! What people type: each mistake is told at once, and none costs GPUs in silence.

use super::*;
use crate::objects::Class;

const AUDIO: &str = "nvidia.com/GA102_HIGH_DEFINITION_AUDIO_CONTROLLER";
const SWITCH: &str = "nvidia.com/GH100_H100_NVSWITCH";

fn notes(world: &World, kind: Kind, name: &str) -> String {
    world.engine.ledger().why(kind, &key(name), &[], world.api.now).unwrap().notes.join("\n")
}

fn proposed(world: &World) -> Vec<Value> {
    world.engine.ledger().discover(&[]).into_iter().map(|it| json!(it.class)).collect()
}

#[test]
fn case_37_the_default_container_gets_the_units_and_a_guess_is_told() {
    let world = World::new([node("n1", 1), claim("a", 1)]);
    let two = pod("p", "a").spec(json!({"containers": [{"name": "wait"}, {"name": "main"}]}));
    let hinted = |name: &str| {
        two.clone().with(
            json!({"metadata": {"annotations": {"kubectl.kubernetes.io/default-container": name}}}),
        )
    };
    let units = |pod: Value| {
        let pod = world.admit(pod).unwrap();
        json!(
            [0, 1]
                .map(|index| pod["spec"]["containers"][index]["resources"]["limits"][GPU].clone())
        )
    };
    assert_eq!(units(hinted("main")), json!([null, "1"]));
    assert_eq!(warnings(&world, Hook::MutatePod, &hinted("main")), "");
    for pod in [two.clone(), hinted("absent")] {
        assert_names(&warnings(&world, Hook::MutatePod, &pod), &["\"wait\"", "default-container"]);
        assert_eq!(units(pod), json!(["1", null]));
    }
    assert_eq!(warnings(&world, Hook::MutatePod, &pod("p", "a")), "");
}

#[test]
fn case_38_an_audio_function_or_an_nvswitch_is_no_gpu() {
    let row = |name: &str| json!({"resourceName": name, "pciVendorSelector": "10DE:1AEF"});
    let table = kubevirt(json!({"pciHostDevices": [row(GPU), row(AUDIO), row(SWITCH)]}));
    let card = node("n1", 1).with(offering(AUDIO, 1)).with(offering(SWITCH, 1));
    for (list, device) in [("gpus", AUDIO), ("hostDevices", AUDIO), ("hostDevices", SWITCH)] {
        let devices =
            json!({"domain": {"devices": {list: [{"name": "beside", "deviceName": device}]}}});
        let world =
            World::new([card.clone(), table.clone(), claim("a", 1), vm("v", "a").guest(devices)]);
        assert_eq!(world.pods("v"), "runs@n1", "{list} {device}");
        assert_eq!(proposed(&world), [Value::Null; 0]);
    }
}

#[test]
fn case_38_agents_overrule_a_vendor_id_in_kubevirts_table() {
    let name = "nvidia.com/sound";
    let table = kubevirt(
        json!({"pciHostDevices": [{"resourceName": name, "pciVendorSelector": "10DE:1AEF"}]}),
    );
    let mut world = World::new([node("n1", 1), table]);
    assert!(world.engine.ledger().is_gpu(name));
    world.store([inventory("n1", json!([])).with(json!({"status": {"resourceNames": [GPU]}}))]);
    assert!(!world.engine.ledger().is_gpu(name));
}

#[test]
fn case_39_the_operators_validator_and_a_mirror_pod_may_name_their_node() {
    let world = World::new([node("n1", 1)]);
    let on_node = |name: &str| raw_pod(name, 1).spec(json!({"nodeName": "n1"}));
    assert_eq!(world.admit(on_node("nvidia-gpu-operator/validator")).err(), None);
    let mirror = on_node("static")
        .with(json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}}));
    for hook in [Hook::MutatePod, Hook::ValidatePod] {
        let verdict = world.review(hook, "system:node:n1", &mirror, &Value::Null).unwrap();
        assert_eq!(verdict.decision, Decision::Allow);
    }
    assert_names(&world.admit(mirror).unwrap_err(), &["nodeName", "exemptNamespaces"]);
}

#[test]
fn case_40_a_proposed_class_tolerates_the_taint_of_gpu_nodes_and_no_other() {
    let tainted = |name: &str, key: &str| {
        let taints = json!({"taints": [{"key": key, "value": "present", "effect": "NoSchedule"}]});
        node(name, 0).with(offering(OTHER_GPU, 1)).spec(taints)
    };
    let mut world = World::new([tainted("n1", OTHER_GPU), tainted("n2", "gpu-unhealthy")]);
    world.store(proposed(&world));
    world.store(["a", "b"].map(|name| claim(name, 1).spec(of_class("gpu-2"))));
    assert_eq!(world.claims("a b"), "Bound@n1 Pending/Capacity");
}

#[test]
fn case_40_a_class_or_budget_that_has_no_effect_is_found() {
    let taint = json!({"taints": [{"key": GPU, "effect": "NoSchedule"}]});
    let mut world = World::new([
        node("n1", 1).spec(taint),
        class("typo", "nvidia.com/gpus"),
        budget("keys", json!({}), json!({"h1000": 1, "gpu": 1, "total": 1})),
        budget("nobody", json!({"team": "typo"}), json!({"total": 1})),
    ]);
    let unbookable = |world: &World| {
        let ledger = world.engine.ledger();
        Vec::from_iter(ledger.all::<Class>().filter_map(|class| ledger.why_unbookable(class)))
    };
    let [closed, absent] = &unbookable(&world)[..] else { panic!() };
    assert_names(closed, &["gpu cannot be booked", "tainted nvidia.com/gpu"]);
    assert_names(absent, &["No node offers nvidia.com/gpus"]);
    let [key, selector] = &world.engine.ledger().ineffective_budgets()[..] else { panic!() };
    assert_names(key, &["GPUBudget keys", "h1000"]);
    assert_names(selector, &["GPUBudget nobody", "no namespace"]);
    world.store([node("n2", 1)]);
    assert_eq!(unbookable(&world).len(), 1);
}

#[test]
fn case_41_a_class_may_not_move_onto_the_nodes_of_another() {
    let in_zone = |name: &str, at: &str| class(name, GPU).spec(json!({"nodeSelector": zone(at)}));
    let at = |name: &str, at: &str| node(name, 1).labelled(zone(at));
    let mut world = World::new([
        at("n1", "a"),
        at("n2", "b"),
        at("n3", "c"),
        in_zone("gpu", "a"),
        in_zone("second", "b"),
    ]);
    let refusal = |world: &World, new: &Value, old: &Value| match world
        .review(Hook::ValidateClass, "admin", new, old)
        .unwrap()
        .decision
    {
        Decision::Refuse(message) => Some(message),
        _ => None,
    };
    let everywhere = class("new", GPU);
    assert_names(
        &refusal(&world, &everywhere, &Value::Null).unwrap(),
        &["n1 and n2", "gpu and second"],
    );
    assert_eq!(refusal(&world, &in_zone("new", "c"), &Value::Null), None);
    assert!(refusal(&world, &in_zone("second", "a"), &in_zone("second", "b")).is_some());

    // An overlap that exists already does not stand in the way of its repair.
    world.store([everywhere.clone()]);
    assert_eq!(refusal(&world, &in_zone("new", "a"), &everywhere), None);
}

#[test]
fn case_42_a_claim_that_its_vm_would_never_use_is_warned_of() {
    let mut world = World::new([
        node("n1", 8).with(offering(OTHER_GPU, 8)),
        class("other", OTHER_GPU),
        raw_vm("raw", 1).spec(halted()),
        vm("named", "a").spec(halted()),
        raw_vm("typed", 0).spec(halted()).spec(json!({"instancetype": {"name": "gn1"}})),
    ]);
    for (name, class, vm, words) in [
        ("absent", "gpu", "typo", &["no VirtualMachine typo"][..]),
        ("wrong", "other", "raw", &["asks for nvidia.com/gpu", "amd.com/gpu"]),
        ("unnamed", "gpu", "named", &["names other claims"]),
        ("right", "gpu", "raw", &[]),
        ("second", "gpu", "raw", &["from right", "does not need claim second"]),
        ("unknown", "gpu", "typed", &[]),
    ] {
        let order = claim(name, 1).spec(of_class(class)).spec(for_vm(vm));
        let warning = warnings(&world, Hook::ValidateClaim, &order);
        assert_eq!(warning.is_empty(), words.is_empty(), "{name}: {warning}");
        assert_names(&warning, words);
        world.create(order);
        assert_eq!(notes(&world, Kind::Claim, name), warning);
    }
}

#[test]
fn case_42_an_expiry_in_the_past_is_warned_of() {
    let mut world = World::new([node("n1", 1)]);
    let until = |time: &str| claim("a", 1).spec(json!({"expiresAt": time}));
    assert_eq!(warnings(&world, Hook::ValidateClaim, &until("2999-01-01T00:00:00Z")), "");
    assert_names(
        &warnings(&world, Hook::ValidateClaim, &until("1969-01-01T00:00:00Z")),
        &["has passed"],
    );
    world.create(until("1969-01-01T00:00:00Z"));
    assert_names(&notes(&world, Kind::Claim, "a"), &["expired at 1969", "gets no GPUs"]);
}

#[test]
fn case_45_a_running_vm_is_told_what_its_next_stop_or_start_will_change() {
    let mut world =
        World::new([node("n1", 3), claim("a", 1), claim("b", 1), claim("c", 1), vm("v", "a b")]);
    assert_eq!(notes(&world, Kind::Vm, "v"), "");
    world.delete(Kind::Claim, "a");
    world.patch(Kind::Claim, "b", json!({"spec": {"expiresAt": "1969-01-01T00:00:00Z"}}));
    world.patch(Kind::Vm, "v", json!({"spec": {"template": annotated("c")}}));
    let words = ["needs a restart", "a is being deleted", "b expired", "when vm/v stops"];
    assert_names(&notes(&world, Kind::Vm, "v"), &words);
    assert_names(&notes(&world, Kind::Claim, "a"), &["being deleted"]);
}
