//! Gangs: the claim sets that are made for pods which must all have GPUs.

use super::*;

fn kueue(pod: Value, size: u64) -> Value {
    pod.labelled(json!({"kueue.x-k8s.io/pod-group-name": "Group_1"}))
        .with(json!({"metadata": {"annotations": {"kueue.x-k8s.io/pod-group-total-count": size.to_string()}}}))
}

fn leader_worker(pod: Value, size: u64) -> Value {
    pod.labelled(json!({"leaderworkerset.sigs.k8s.io/group-key": "0a1b", "leaderworkerset.sigs.k8s.io/name": "llm"}))
        .with(json!({"metadata": {"annotations": {"leaderworkerset.sigs.k8s.io/size": size.to_string()}}}))
}

fn nodes(count: usize) -> Vec<Value> {
    (1..=count).map(|index| node(&format!("n{index}"), 8)).collect()
}

fn running(world: &World, pods: &str) -> usize {
    world.pods(pods).matches("runs").count()
}

fn sets(world: &World) -> Vec<String> {
    world.api.stored.sets.keys().map(|key| world.set_state(&key.name)).collect()
}

fn end(world: &mut World, pods: &str, phase: &str) {
    pods.split(' ')
        .for_each(|pod| world.patch(Kind::Pod, pod, json!({"status": {"phase": phase}})));
}

#[test]
fn of_two_gangs_on_six_nodes_one_runs_whole_and_the_other_holds_nothing() {
    for mut world in [World::new(nodes(6)), routed(nodes(6))] {
        for (index, job) in (0..4).flat_map(|index| [(index, "a"), (index, "b")]) {
            world.create(of_gang(raw_pod(&format!("{job}{index}"), 8), job, 4));
        }
        assert_eq!((running(&world, "a0 a1 a2 a3"), world.free("gpu")), (4, 16));
        assert_eq!(world.pods("b0 b1 b2 b3"), ["gated/Capacity"; 4].join(" "));
        end(&mut world, "a0 a1 a2 a3", "Succeeded");
        world.wait(6);
        assert_eq!((running(&world, "b0 b1 b2 b3"), sets(&world)), (4, vec!["4/4, 4 used".into()]));
    }
}

#[test]
fn a_gang_is_booked_at_its_first_pod_by_any_of_the_three_marks() {
    let marks: [fn(Value, u64) -> Value; 3] =
        [|pod, size| of_gang(pod, "j", size), kueue, leader_worker];
    for (mark, first) in marks.into_iter().flat_map(|it| [(it, raw_pod("", 8)), (it, pod("", "8"))])
    {
        let named = |name: &str| mark(first.clone().with(json!({"metadata": {"name": name}})), 3);
        let mut world = routed(nodes(3));
        world.create(named("leader"));
        world.create(raw_pod("rival", 8));
        assert_eq!(
            (running(&world, "leader rival"), sets(&world)),
            (1, vec!["3/3, 1 used".into()])
        );
        ["w1", "w2", "w3"].into_iter().for_each(|name| world.create(named(name)));
        assert_eq!((running(&world, "w1 w2 rival"), world.pods("w3")), (2, "gated/InUse".into()));
    }
}

#[test]
fn a_gang_keeps_its_members_for_a_retry_and_then_ends() {
    let mut world = routed(nodes(2));
    let worker = |name| of_gang(raw_pod(name, 8), "j", 2);
    [worker("a"), worker("b"), raw_pod("rival", 8)].into_iter().for_each(|pod| world.create(pod));
    end(&mut world, "a b", "Failed");
    world.wait(20);
    world.create(worker("c"));
    assert_eq!(running(&world, "c rival"), 1);
    end(&mut world, "c", "Failed");
    world.wait(31);
    assert_eq!((sets(&world), running(&world, "rival")), (vec![], 1));
}

#[test]
fn the_pods_selectors_tolerations_and_requests_decide_where_a_gang_goes() {
    let tainted = json!({"taints": [{"key": "team", "effect": "NoSchedule"}]});
    let good = |name| node(name, 8).labelled(zone("x")).spec(tainted.clone());
    let small = node("n2", 8).labelled(zone("x")).with(offering("memory", "8Gi"));
    let worker = |name| {
        let pod = namespaced("Pod", name, asking(json!({GPU: 8, "memory": "32Gi"})));
        of_gang(pod, "j", 2).spec(json!({"nodeSelector": zone("x"), "tolerations": [{"key": "team", "operator": "Exists"}]}))
    };
    let mut world = routed([node("n1", 8), small, good("n3")]);
    world.create(worker("a"));
    assert_eq!(sets(&world), ["0/2, 0 used/Capacity"]);
    world.store([good("n4")]);
    let homes: Vec<_> = world.api.stored.all_claims().filter_map(|it| it.home.as_deref()).collect();
    assert_eq!((homes, running(&world, "a")), (vec!["n3", "n4"], 1));
}

#[test]
fn a_leader_and_its_workers_may_need_different_nodes() {
    let zoned = |name, value| node(name, 8).labelled(zone(value));
    let mut world = routed([zoned("n1", "x"), zoned("n2", "y")]);
    for (name, value) in [("leader", "x"), ("w1", "y"), ("w2", "y")] {
        world.create(leader_worker(raw_pod(name, 8), 3).spec(json!({"nodeSelector": zone(value)})));
    }
    assert_eq!(running(&world, "leader w1 w2"), 0);
    world.store([zoned("n3", "y")]);
    assert_eq!(running(&world, "leader w1 w2"), 3);
}

#[test]
fn a_pod_of_a_gang_leaves_another_the_only_node_that_suits_it() {
    let mut world = routed([node("small", 1).labelled(zone("x")), node("large", 3)]);
    let pods = [raw_pod("any", 1), raw_pod("zoned", 1).spec(json!({"nodeSelector": zone("x")}))];
    let pods = pods.map(|pod| world.admit(of_gang(pod, "j", 2)).unwrap());
    world.store(pods);
    assert_eq!(world.pods("any zoned"), "runs@large runs@small");
}

#[test]
fn pods_that_keep_apart_get_a_node_each() {
    let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "j"}}});
    let anti = json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}});
    let mut with_port = raw_pod("a", 1);
    with_port["spec"]["containers"][0]["ports"] = json!([{"hostPort": 29500}]);
    for pod in [raw_pod("a", 1).labelled(json!({"app": "j"})).spec(anti), with_port] {
        let mut world = routed(nodes(2));
        world.create(of_gang(pod, "j", 3));
        assert_eq!(sets(&world), ["0/3, 0 used/Capacity"]);
        world.store([node("n3", 8)]);
        let homes: Vec<_> =
            world.api.stored.all_claims().filter_map(|it| it.home.as_deref()).collect();
        assert_eq!(homes, ["n1", "n2", "n3"]);
    }
}

#[test]
fn a_member_moves_if_the_scheduler_will_not_take_its_pod_there() {
    let mut world = routed(nodes(3));
    world.refusing.insert("n1".into());
    ["a", "b"].into_iter().for_each(|name| world.create(of_gang(raw_pod(name, 8), "j", 2)));
    assert_eq!(
        (world.pods("a b"), sets(&world)),
        ("runs@n2 runs@n3".into(), vec!["2/2, 2 used".into()])
    );
}

#[test]
fn a_raw_gang_gets_the_class_that_has_room() {
    let of_zone = |name: &str, value| class(name, GPU).spec(json!({"nodeSelector": zone(value)}));
    let zoned = |name, value| node(name, 8).labelled(zone(value));
    let mut world =
        routed([of_zone("gpu", "x"), of_zone("other", "y"), zoned("n1", "x"), zoned("n2", "y")]);
    ["a", "b"].into_iter().for_each(|name| world.create(of_gang(raw_pod(name, 8), "j", 2)));
    world.store([zoned("n3", "y")]);
    assert_eq!((running(&world, "a b"), world.free("gpu")), (2, 8));
}

#[test]
fn a_gang_has_its_pods_priority() {
    let mut world = routed([node("n1", 8), held("a", "n1", 8), claim("older", 8)]);
    world.create(of_gang(raw_pod("p", 4), "j", 2).spec(urgent()));
    world.delete(Kind::Claim, "a");
    assert_eq!(
        (world.pods("p"), world.claims("older")),
        ("runs@n1".into(), "Pending/Capacity".into())
    );
}

#[test]
fn a_gang_that_is_too_large_or_disagrees_is_refused_with_the_cause() {
    let mut world = routed(nodes(2));
    world.create(of_gang(raw_pod("first", 8), "j", 2));
    let sized =
        |text: &str| json!({"metadata": {"annotations": {"gpu.cozystack.io/gang-size": text}}});
    for (object, words) in [
        (of_gang(raw_pod("p", 4), "j", 2), "Pod first has size 2 and asks for 8 units"),
        (of_gang(raw_pod("p", 8), "j", 3), "this one has size 3"),
        (of_gang(raw_pod("p", 8), "k", 1025), "from 1 to 1024"),
        (of_gang(raw_pod("p", 8), "k", 0), "from 1 to 1024"),
        (of_gang(raw_pod("p", 8), "k", 2).with(sized("four")), "\"four\""),
        (raw_pod("p", 8).with(sized("2")), "this pod has none"),
        (of_gang(bare_pod("p"), "k", 2), "asks for no GPU"),
        (of_gang(pod("p", "1 1"), "k", 2), "one claimTemplate"),
        (of_gang(on_set(raw_pod("p", 1), "s"), "k", 2), "cannot have both"),
        (vmi_of(&raw_vm("v", 1)).with(sized("2")), "is for pods"),
    ] {
        assert_names(&world.admit(object).unwrap_err(), &[words]);
    }
}

#[test]
fn a_pod_that_disagrees_and_slips_past_admission_waits() {
    let mut world = routed(nodes(3));
    let pods = [("a", 8), ("b", 4)]
        .map(|(name, units)| world.admit(of_gang(raw_pod(name, units), "j", 2)).unwrap());
    world.store(pods);
    assert_eq!((running(&world, "a"), world.pods("b")), (1, "gated/GangMismatch".into()));
}

#[test]
fn a_mixed_group_is_booked_pod_by_pod_with_a_warning() {
    for mark in [kueue, leader_worker] {
        let mut world = routed(nodes(1));
        world.store([mark(bare_pod("driver"), 3)]);
        let worker = |name| mark(raw_pod(name, 8), 3);
        assert_names(&warnings(&world, Hook::MutatePod, &worker("a")), &["pod by pod"]);
        ["a", "b"].into_iter().for_each(|name| world.create(worker(name)));
        assert_eq!((running(&world, "a b"), sets(&world)), (1, vec![]));
        assert!(world.warnings("a").contains(&"GangMismatch"));

        let mut world = routed(nodes(3));
        world.create(mark(raw_pod("leader", 8), 3));
        world.create(mark(raw_pod("worker", 2), 3));
        assert_eq!((running(&world, "leader worker"), world.free("gpu")), (2, 14));
        assert_names(
            &warnings(&world, Hook::MutatePod, &mark(raw_pod("other/p", 1), 2000)),
            &["2000", "pod by pod"],
        );
    }
}

#[test]
fn a_group_that_runs_without_a_set_goes_on_pod_by_pod() {
    let mut world = routed(nodes(2));
    world.create(raw_pod("a", 8));
    world.patch(Kind::Pod, "a", leader_worker(json!({}), 2));
    world.create(leader_worker(raw_pod("b", 8), 2));
    assert_eq!((running(&world, "a b"), sets(&world)), (2, vec![]));
}

#[test]
fn nothing_is_booked_for_a_group_behind_kueues_gate_or_for_another_job() {
    let mut world = routed(nodes(2));
    world.create(
        kueue(raw_pod("a", 8), 2)
            .spec(json!({"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]})),
    );
    world.create(raw_pod("plain", 1).with(owned_by("Job", "j", "j")));
    assert_eq!((sets(&world), world.free("gpu")), (vec![], 15));
}

#[test]
fn a_large_leader_shares_its_node_with_small_workers() {
    let mut world = World::new([]);
    let mut leader = raw_pod("leader", 1);
    leader["spec"]["containers"][0]["resources"]["limits"]["memory"] = json!("40Gi");
    for pod in [leader, raw_pod("w1", 1), raw_pod("w2", 1)] {
        world.create(of_gang(pod, "j", 3));
    }
    world.store(nodes(1));
    assert_eq!(running(&world, "leader w1 w2"), 3);
}
