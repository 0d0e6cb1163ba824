//! What is billed to a namespace, and how the page's map shows it.

use serde_json::{Value, json};

use super::dra;
use crate::explain::UnitState::*;
use crate::ledger::Change;
use crate::objects::Kind;
use crate::tests::world::World;
use crate::tests::world::devices::{card, dra_class, slice};
use crate::tests::world::objects::*;
use crate::usage::{Holding, Meter};

fn billed(meter: &mut Meter, world: &World) -> Vec<String> {
    meter.notice_all();
    let text = |Holding { item, units, .. }| format!("{}|{}|{units}", item.claim, item.workload);
    let all = meter.read(world.engine.ledger()).into_iter().filter_map(|(_, it)| it);
    let mut all = Vec::from_iter(all.flat_map(|it| it.holdings).map(text));
    all.sort();
    all
}

fn running(pod: Value, node: &str) -> Value {
    pod.spec(json!({"nodeName": node})).with(json!({"status": {"phase": "Running"}}))
}

#[test]
fn a_claim_is_billed_while_it_holds_units_and_names_who_uses_them() {
    for mut world in [World::new([node("n1", 4)]), dra(&[("n1", 4)])] {
        let meter = &mut Meter::default();
        world.store([claim("a", 2), claim("too-large", 5)]);
        assert_eq!(billed(meter, &world), ["a||2"]);
        world.create(pod("p", "a"));
        assert_eq!(billed(meter, &world), ["a|pod/p|2,2"]);
        world.delete(Kind::Pod, "p");
        world.create(vm("v", "a"));
        assert_eq!(billed(meter, &world), ["a|vm/v|2,2"]);
        world.run_strategy("v", "Halted");
        world.delete(Kind::Node, "n1");
        world.wait(3600);
        assert_eq!(billed(meter, &world), [""; 0]);
    }
}

#[test]
fn template_claims_add_up_under_their_workload_whatever_its_name() {
    let mut world = World::new([node("n1", 8)]);
    let minute = world.api.now.as_second() / 60;
    let owners = [
        ("ReplicaSet", "web-5d4f8b7c9".into(), "deployment/web"),
        ("ReplicaSet", "plain-alone".into(), "replicaset/plain-alone"),
        ("Job", format!("nightly-{minute}"), "cronjob/nightly"),
        ("Job", "run-19991231".into(), "job/run-19991231"),
        ("=Odd Kind", "a\n<b> 1=9".into(), "_odd_kind/a__b__1_9"),
    ];
    for (kind, name, expected) in owners {
        world.create(pod("p", "1").with(owned_by(kind, &name, "owner")));
        assert_eq!(billed(&mut Meter::default(), &world), [format!("|{expected}|1,1")]);
        world.delete(Kind::Pod, "p");
    }
}

#[test]
fn a_pod_from_before_adoption_is_billed_until_it_ends() {
    let mut world = World::new([node("n1", 4), running(raw_pod("old", 3), "n1")]);
    let meter = &mut Meter::default();
    assert_eq!(billed(meter, &world), ["|pod/old|3,3"]);
    world.patch(
        Kind::Node,
        "n1",
        json!({"status": {"allocatable": {GPU: null}, "capacity": null}}),
    );
    assert_eq!(billed(meter, &world), ["|pod/old|3,3"]);
    world.patch(Kind::Pod, "old", json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(billed(meter, &world), [""; 0]);
}

#[test]
fn a_claimless_dra_device_is_billed_also_when_its_driver_withdraws_it() {
    let (mut world, meter) = (dra(&[("n1", 2)]), &mut Meter::default());
    world.store([dra_class("vfio", json!({"type": "vfio"}))]);
    world.rival_takes("rival", "n1", "gpu-0").unwrap();
    world.settle();
    let all = ["|resourceclaim/rival|1,1"];
    assert_eq!(billed(meter, &world), all);
    world.store([slice("n1", [card(1)])]);
    assert_eq!(billed(meter, &world), all);
    world.delete(Kind::Class, "vfio");
    assert_eq!(billed(&mut Meter::default(), &world), all);
}

#[test]
fn a_gang_is_billed_to_its_job_also_for_the_members_that_wait_for_their_pod() {
    let mut world = World::new([node("n1", 4)]);
    world.create(of_gang(raw_pod("first", 2), "train", 2));
    assert_eq!(billed(&mut Meter::default(), &world), ["|job/train|2", "|job/train|2,2"]);
}

#[test]
fn a_pod_whose_end_is_seen_after_its_claims_is_not_billed_as_claimless() {
    let (mut world, meter) = (World::new([node("n1", 4)]), &mut Meter::default());
    world.create(pod("p", "2"));
    assert_eq!(billed(meter, &world), ["|pod/p|2,2"]);
    world.engine.observe(Change::Deleted(Kind::Claim, key("p-gpu-0")), world.api.now);
    assert_eq!([billed(meter, &world), billed(meter, &world)], [[""; 0], []]);
}

#[test]
fn a_loan_is_billed_to_both_and_drawn_once() {
    let mut world = World::new([node("n1", 4), claim("a", 3).spec(lend())]);
    world.create(pod("own", "1"));
    world.wait(60);
    world.create(borrowing(pod("b", "2")));
    assert_eq!(
        billed(&mut Meter::default(), &world),
        ["a||3,0,2", "|pod/b|2,2,0,2", "|pod/own|1,1"]
    );

    let (ledger, name) = (world.engine.ledger(), |it: &crate::objects::Key| it.name.to_string());
    let class = &ledger.usage()[0];
    let drawn = ledger.stretches(&class.class, &class.nodes[0]).into_iter();
    let drawn = Vec::from_iter(
        drawn.map(|it| (it.state, it.units, it.claim.map(name).unwrap_or_default())),
    );
    assert_eq!(
        drawn,
        [(InUse, 1, "own-gpu-0".into()), (Lent, 2, "a".into()), (Idle, 1, "a".into())]
    );
}

#[test]
fn free_units_on_an_earmarked_node_are_drawn_as_its_orders() {
    let mut world =
        World::new([node("n1", 4), running(raw_pod("old", 1), "n1"), claim("large", 4)]);
    world.wait(24 * 3600);
    let ledger = world.engine.ledger();
    let class = &ledger.usage()[0];
    let drawn = ledger.stretches(&class.class, &class.nodes[0]).into_iter();
    assert_eq!(
        Vec::from_iter(drawn.map(|it| (it.state, it.units, it.claim.cloned()))),
        [(InUse, 1, None), (Earmarked, 3, Some(key("large")))]
    );
}
