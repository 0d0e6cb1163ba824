//! The answers of the kubectl plugin.

use super::*;
use crate::Engine;
use crate::explain::{Fate, Keep, NotKeepable, Units, Why};
use crate::ledger::{Change, Ledger};

fn why(world: &World, kind: Kind, name: &str) -> Why {
    let ledger = world.engine.ledger();
    let budgets = ledger.budget_book().unwrap().containing(&key(name).namespace);
    ledger.why(kind, &key(name), &budgets, world.api.now).unwrap()
}

fn groups(why: &Why) -> Vec<String> {
    why.nodes.iter().map(|group| format!("{}: {}", group.nodes.join(" "), group.verdict)).collect()
}

/// All that a tenant may list.
fn tenants_ledger(world: &World) -> Ledger {
    let mut ledger = Ledger::default();
    for kind in [Kind::Class, Kind::Claim, Kind::Pod, Kind::Vmi, Kind::Vm] {
        let is_visible =
            |it: &&crate::objects::Object| matches!(&**it.meta().namespace(), "" | "team");
        let objects = world.api.of_kind(kind).filter(is_visible).cloned().collect();
        ledger.observe(Change::listed(kind, objects), world.api.now);
    }
    ledger
}

fn fates(world: &World, node: &str) -> Vec<(String, Fate)> {
    let mut engine = Engine::new(world.rules.clone());
    Kind::ALL.iter().for_each(|kind| engine.observe(world.api.list(*kind), world.api.now));
    let forecast = engine.forecast_drain(&node.into(), world.api.now).unwrap();
    forecast.claims.into_iter().map(|claim| (claim.name.to_string(), claim.fate)).collect()
}

#[test]
fn why_says_what_rules_out_each_group_of_nodes() {
    let near = |name: &str, units| node(name, units).labelled(zone("a"));
    let mut world = World::under(
        without_repacking(),
        [
            near("one", 2),
            near("tiny", 1),
            held("z", "one", 1),
            near("full-1", 2),
            near("full-2", 2),
            near("small", 2).with(offering("memory", "1Gi")),
            near("cordoned", 2).spec(json!({"unschedulable": true})),
            near("tainted", 2).spec(json!({"taints": [{"key": "spot", "effect": "NoSchedule"}]})),
            near("plain", 0).with(offering(GPU, Value::Null)),
            node("far", 2),
            held("x", "full-1", 2),
            held("y", "full-2", 2),
        ],
    );
    world.create(vm("v", "2").guest(json!({"nodeSelector": zone("a")})));
    let answer = why(&world, Kind::Vm, "v");
    assert_eq!(answer.causes[0].reason, "NodeResources");
    assert_eq!(
        groups(&answer),
        [
            "small: short of memory",
            "one: 1 free, needs 2",
            "full-1 full-2: 0 free, needs 2",
            "tiny: serves only 1, needs 2",
            "cordoned: cordoned",
            "tainted: tainted spot",
            "far: outside its selector or affinity",
            "plain: not of class gpu",
        ]
    );
    assert_eq!(groups(&why(&world, Kind::Claim, "v-gpu-0")), groups(&answer));
}

#[test]
fn a_tenant_gets_the_same_numbers_without_the_nodes() {
    let limit = budget("all", json!({}), json!({"total": 4, "other": 0}));
    let rival = held("rivals/r", "n1", 3);
    let mut world = World::new([
        node("n1", 4),
        node("n2", 2),
        namespace("rivals"),
        limit,
        rival,
        claim("c", 3),
    ]);
    let queue = crate::explain::published(
        &world.engine.ledger().queues()[&crate::objects::Name::from("gpu")],
    );
    world.patch(Kind::Class, "gpu", json!({"status": {"queue": queue}}));
    let whole = why(&world, Kind::Claim, "c");
    assert_eq!((whole.asked[0].place, whole.asked[0].queue_length), (Some(1), 1));
    let (asked, [need]) = (&whole.asked[0], &whole.budgets[..]) else { panic!("{whole:?}") };
    assert_eq!((asked.units, asked.free, asked.max_free_per_node), (3, Some(3), Some(2)));
    assert_eq!((&*need.budget, need.used, need.limit, need.over), ("gpubudget/all", 3, 4, 2));

    let budgets = world.engine.ledger().budget_book().unwrap().containing("team");
    let own = tenants_ledger(&world).why(Kind::Claim, &key("c"), &budgets, world.api.now);
    assert_eq!(own, Some(Why { nodes: Vec::new(), ..whole }));
}

#[test]
fn why_tells_apart_the_states_that_are_no_wait_of_ours() {
    let queued = json!({"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]});
    let mut world = World::new([node("n1", 2), held("c", "n1", 1), vm("off", "c").spec(halted())]);
    world.store([
        vm("broken", "absent").spec(halted()),
        namespaced("Pod", "cpu", asking(json!({}))),
    ]);
    world.create(raw_pod("queued", 1).spec(queued));
    world.create(raw_pod("runs", 1));
    for (kind, name, words) in [
        (Kind::Claim, "c", "holds 1 unit of gpu on n1"),
        (Kind::Vm, "off", "not running. Claim c holds"),
        (Kind::Vm, "broken", "no GPUClaim absent"),
        (Kind::Pod, "queued", "kueue.x-k8s.io/admission"),
        (Kind::Pod, "runs", "is on n1"),
    ] {
        let answer = why(&world, kind, name);
        assert!(!answer.waits && answer.state.contains(words), "{answer:?}");
    }
    let cpu = tenants_ledger(&world).why(Kind::Pod, &key("cpu"), &[], world.api.now).unwrap();
    assert!(!cpu.waits && cpu.state.contains("no GPU"), "{cpu:?}");
    assert_eq!(world.engine.ledger().why(Kind::Vm, &key("none"), &[], world.api.now), None);
}

#[test]
fn a_namespace_is_told_of_the_budgets_above_it_and_of_no_sibling() {
    let world = World::new([
        node("n1", 8),
        tenant("acme", total(6)),
        tenant("acme-dev", json!({"cpu": 4})),
        tenant("acme-dev-ml", total(1)),
        tenant("acme-prod", total(5)),
        namespace("tenant-acme-dev-ml"),
        namespace("tenant-acme-prod"),
        claim("tenant-acme-prod/secret", 4),
    ]);
    let book = world.engine.ledger().budget_book().unwrap();
    assert_eq!(
        json!(book.containing("tenant-acme-dev-ml")),
        json!([
            {"kind": "Tenant", "name": "tenant-acme-dev-ml", "parent": "tenant-acme", "limits": {"total": {"limit": 1, "used": 0}}},
            {"kind": "Tenant", "name": "tenant-acme", "limits": {"total": {"limit": 6, "used": 4}}},
        ])
    );
    assert_eq!(Vec::from_iter(book.namespaces()), ["tenant-acme-dev-ml", "tenant-acme-prod"]);
    assert_eq!(tenants_ledger(&world).budget_book(), None);
}

#[test]
fn the_map_counts_each_unit_once() {
    let mut world = World::new([node("n1", 4), node("n2", 4), held("idle", "n1", 1)]);
    world.store([held("busy", "n1", 2), held("a", "n2", 2), held("b", "n2", 1), claim("big", 5)]);
    world.store([vm("v", "busy"), vm("w", "a")]);
    world.patch(Kind::Node, "n1", offering(GPU, 3));
    world.set_ready("n2", false);
    world.wait(GRACE);
    world.store([node("n3", 0)]);
    let usage = &world.engine.ledger().usage()[0];
    let rows: Vec<_> = usage.nodes.iter().map(|it| (it.units, it.note.as_deref())).collect();
    assert_eq!(
        rows,
        [
            (Units { in_use: 2, idle: 1, ..Units::default() }, None),
            (Units { lost: 3, closed: 1, ..Units::default() }, Some("not Ready")),
            (Units::default(), None),
        ]
    );
    assert_eq!((usage.units.free, usage.waiting), (world.free("gpu"), 5));
}

#[test]
fn a_drain_goes_as_it_was_forecast() {
    let staying = class("fixed", OTHER_GPU).spec(json!({"onCordon": "Stay"}));
    let mut world = World::new([staying, node("n1", 8).with(offering(OTHER_GPU, 1))]);
    world.store([held("a-used", "n1", 2), held("b-idle", "n1", 2), held("c-small", "n1", 1)]);
    world.store([held("d-fixed", "n1", 1).spec(of_class("fixed"))]);
    world.store([vm("v", "a-used"), raw_vm("raw", 1)]);
    world.store([node("n2", 3)]);

    // Room for one claim of two units: the idle one takes it at the cordon, although it is younger.
    let forecast = fates(&world, "n1");
    let moves = Fate::Moves { to: "n2".into() };
    assert!(
        matches!(&forecast[0].1, Fate::Lost { why } if why.contains("2 units")),
        "{forecast:?}"
    );
    let rest: Vec<_> = forecast[1..].iter().map(|(_, fate)| fate.clone()).collect();
    assert_eq!(rest, [moves.clone(), moves, Fate::Stays, Fate::Ends]);

    world.cordon("n1", true);
    ["v", "raw"].into_iter().for_each(|vm| world.run_strategy(vm, "Halted"));
    world.set_ready("n1", false);
    world.wait(GRACE);
    assert_eq!(
        world.claims("a-used b-idle c-small d-fixed raw-gpu-0"),
        "Lost@n1/Capacity Bound@n2 Bound@n2 Bound@n1 gone"
    );
}

#[test]
fn keep_orders_what_no_claim_keeps_yet() {
    let mut world = World::new([node("n1", 8), held("c", "n1", 1)]);
    world.store([
        raw_vm("raw", 3),
        raw_vm("off", 1).spec(halted()),
        vm("named", "c"),
        vm("t", "1"),
    ]);
    world.store([claim("part", 1).spec(for_vm("raw"))]);
    let keep = |world: &World, vm| tenants_ledger(world).to_keep(&key(vm), None);
    assert_eq!(keep(&world, "raw"), Ok(vec![Keep { class: "gpu".into(), units: 2 }]));
    assert_eq!(keep(&world, "named"), Ok(Vec::new()));
    assert_eq!(keep(&world, "off"), Err(NotKeepable::Stopped));
    assert_eq!(keep(&world, "t"), Err(NotKeepable::Template));
    world.store([claim("rest", 2).spec(for_vm("raw"))]);
    assert_eq!((keep(&world, "raw"), &*world.claims("rest")), (Ok(Vec::new()), "Attached@n1"));
}

#[test]
fn discovered_classes_offer_every_card_once() {
    let shared = "nvidia.com/shared";
    let product = |name: &str| json!({"nvidia.com/gpu.product": name});
    let card = |model: &str, resource: &str| json!({"pciAddress": "0000:01:00.0", "function": "whole", "model": model, "resourceName": resource, "healthy": true});
    let vgpu = card("AD102GL [L40S]", "nvidia.com/q").with(json!({"profile": "NVIDIA L40S-24Q"}));
    let reports = [
        inventory("a", json!([card("GH100 [H100 SXM5 80GB]", shared)])),
        inventory("q", json!([vgpu])),
    ]
    .map(|it| {
        let names = json!([it["status"]["devices"][0]["resourceName"]]);
        it.with(json!({"status": {"resourceNames": names}}))
    });
    let mut world = World::new(reports.clone());
    world.store([
        node("a", 0).with(offering(shared, 1)).labelled(product("NVIDIA-H100")),
        node("b", 0).with(offering(shared, 2)).labelled(product("NVIDIA-A10")),
        node("q", 0).with(offering("nvidia.com/q", 1)).with(offering("nvidia.com/nvswitch", 4)),
        node("classed", 8).with(offering("example.com/nic", 2)),
    ]);
    let reports: Vec<_> =
        reports.into_iter().map(|it| serde_json::from_value(it).unwrap()).collect();
    let proposals = world.engine.ledger().discover(&reports);
    let summary: Vec<_> = (proposals.iter().map(|it| (json!(it.class), it.notes.len())))
        .map(|(it, notes)| {
            json!([it["metadata"]["name"], it["spec"]["mode"], it["spec"]["nodeSelector"], notes])
        })
        .collect();
    assert_eq!(
        json!(summary),
        json!([
            ["l40s-24q", "vgpu", null, 0],
            ["a10", "passthrough", product("NVIDIA-A10"), 1],
            ["h100-sxm5-80gb", "passthrough", product("NVIDIA-H100"), 0],
        ])
    );
    world.store(proposals.iter().map(|it| json!(it.class)));
    assert_eq!(["l40s-24q", "a10", "h100-sxm5-80gb"].map(|class| world.free(class)), [1, 2, 1]);
    assert_eq!(world.engine.ledger().discover(&reports), []);
}
