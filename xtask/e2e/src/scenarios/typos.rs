//! Slips in what people type, as the API server answers them.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Build, Scenario, World};
use crate::kinds::{CLASS, CRON_JOB, DEPLOYMENT, JOB, ROLE_BINDING, STATEFUL_SET};
use crate::object::{Object, blank};
use crate::scenario;

const CLAIMS: &str = "gpu.cozystack.io/claims";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(case_36_a_misspelt_or_misplaced_key_is_warned_of_with_the_webhook_down).alone(),
        scenario!(case_37_the_default_container_gets_the_gpus),
        scenario!(a_deployment_that_would_wait_for_its_own_claim_is_warned_of),
        scenario!(a_gang_or_a_claim_set_that_would_get_no_pod_is_warned_of),
        scenario!(case_39_system_pods_may_name_their_node),
        scenario!(case_41_an_overlapping_class_is_refused),
        scenario!(case_42_a_claim_with_no_effect_is_warned_of),
        scenario!(case_43_a_value_in_the_wrong_format_is_refused_with_an_example),
        scenario!(a_vgpu_class_sets_the_options_of_its_vms),
    ]
}

async fn case_36_a_misspelt_or_misplaced_key_is_warned_of_with_the_webhook_down(
    w: &World,
) -> Result<()> {
    w.local()?.stop("webhook").await?;
    let cron_job = |job: Value| {
        let job = json!({"metadata": {"annotations": job["metadata"]["annotations"]}, "spec": job["spec"]});
        blank(&w.key(CRON_JOB, "c")).spec(json!({"schedule": "@daily", "jobTemplate": job}))
    };
    for (metadata, words) in [
        (
            json!({"annotations": {"gpu.cozystack.io/claim": "a"}}),
            &["gpu.cozystack.io/claim,", CLAIMS][..],
        ),
        (json!({"annotations": {"gpu.cozystack.io/Claims": "a"}}), &["/Claims", CLAIMS]),
        (json!({"annotations": {"gpu.cozystack.com/claims": "a"}}), &["cozystack.com", CLAIMS]),
        (json!({"annotations": {"gpu.cozystack.io.claims": "a"}}), &["io.claims", CLAIMS]),
        (json!({"labels": {CLAIMS: "a"}}), &["label", "under annotations"]),
        (json!({"annotations": {"example.com/claims": "a"}, "labels": {"gpu": "a"}}), &[]),
    ] {
        let metadata = json!({"metadata": metadata});
        let (pod, vm) = (w.pod("p").with(metadata.clone()), w.vm("v").running(metadata));
        let others =
            [DEPLOYMENT, STATEFUL_SET, JOB].map(|kind| w.workload(kind, "w", 1, pod.clone()));
        let timed = cron_job(w.workload(JOB, "w", 1, pod.clone()));
        for object in others.into_iter().chain([timed, w.pool(1, vm.clone()), vm, pod]) {
            w.admitted(object, words).await?;
        }
    }
    let outside = |kind| w.workload(kind, "w", 1, w.pod("")).annotated(json!({CLAIMS: "a"}));
    w.admitted(outside(DEPLOYMENT), &["Put it in spec.template.metadata"]).await?;
    w.admitted(cron_job(outside(JOB)), &["Put it in spec.jobTemplate.spec.template.metadata"])
        .await?;
    w.admitted(w.workload(STATEFUL_SET, "w", 1, w.pod("").using("a")), &[]).await.map(drop)
}

async fn a_deployment_that_would_wait_for_its_own_claim_is_warned_of(w: &World) -> Result<()> {
    let (recreate, warning) = (json!({"type": "Recreate"}), &["one pod at a time"][..]);
    let replace = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    for (claims, replicas, strategy, words) in [
        ("a", 1, json!({}), warning),
        ("a", 3, recreate.clone(), warning),
        ("a", 1, recreate, &[]),
        ("a", 1, replace, &[]),
        (&w.templates(&[1]), 3, json!({}), &[]),
    ] {
        let deployment = w.workload(DEPLOYMENT, "w", replicas, w.pod("").using(claims));
        w.admitted(deployment.spec(json!({"strategy": strategy})), words).await?;
    }
    Ok(())
}

async fn a_gang_or_a_claim_set_that_would_get_no_pod_is_warned_of(w: &World) -> Result<()> {
    let gang = |size: &str| w.pod("").annotated(json!({"gpu.cozystack.io/gang-size": size}));
    for (kind, pod, words) in [
        (JOB, gang("2"), &[][..]),
        (JOB, gang("two"), &["from 1 to 1024"]),
        (JOB, gang("3"), &["parallelism"]),
        (JOB, gang("2").on_set("s"), &["Remove one"]),
        (JOB, w.pod("").on_set("a, b"), &["one GPUClaimSet"]),
        (JOB, w.pod("").using("shard-{index}"), &["completionMode: Indexed"]),
        (DEPLOYMENT, gang("2"), &["Recreate"]),
    ] {
        w.admitted(w.workload(kind, "w", 2, pod), words).await?;
    }
    Ok(())
}

async fn case_37_the_default_container_gets_the_gpus(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let containers =
        ["wait", "main"].map(|name| json!({"name": name, "image": "registry.example/work"}));
    let pod = w.pod("step").using(&w.templates(&[1])).spec(json!({"containers": containers}));
    w.admitted(pod.clone(), &["first container", "wait"]).await?;
    w.admitted(w.workload(JOB, "steps", 1, pod.clone()), &["first container", "wait"]).await?;
    let pod = pod.annotated(json!({"kubectl.kubernetes.io/default-container": "main"}));
    w.admitted(w.workload(JOB, "steps", 1, pod.clone()), &[]).await?;
    let mut first = w.raw_pod("", 1)["spec"]["containers"][0].clone();
    first["name"] = "first".into();
    w.admitted(pod.clone().spec(json!({"initContainers": [first]})), &["only an init container"])
        .await?;
    w.create(pod).await?;
    let pod = w.pod_runs("step", "n1").await?;
    let units =
        |index| pod["spec"]["containers"][index]["resources"]["limits"][w.resource()].clone();
    ensure!((units(0), units(1)) == (Value::Null, json!("1")), "the pod is {pod}");
    Ok(())
}

async fn case_39_system_pods_may_name_their_node(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let on_node = |w: &World| w.raw_pod("check", 1).spec(json!({"nodeName": w.name("n1")}));
    w.refused(on_node(w), &["nodeName", "exemptNamespaces"]).await?;
    let operator = &w.within("nvidia-gpu-operator", json!({})).await?;
    operator.admitted(on_node(operator), &[]).await?;

    let kubelet = format!("system:node:{}", w.name("n1"));
    w.create(blank(&w.key(ROLE_BINDING, "kubelet")).with(json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"kind": "User", "name": kubelet}],
    })))
    .await?;
    let mirror = on_node(w).annotated(json!({"kubernetes.io/config.mirror": "1"}));
    w.acting_as(&kubelet)?.admitted(mirror.clone(), &[]).await?;
    w.refused(mirror, &["nodeName"]).await.map(drop)
}

async fn case_41_an_overlapping_class_is_refused(w: &World) -> Result<()> {
    for model in ["gpu", "other"] {
        w.create(w.class(model).spec(json!({"nodeSelector": {"model": model}}))).await?;
        w.add_node(w.node(model, 1).labelled(json!({"model": model}))).await?;
    }
    w.refused(w.class("all"), &[&w.name("gpu"), &w.name("other"), "nodeSelector"]).await?;
    let wider = json!({"spec": {"nodeSelector": {"model": null}}});
    w.patch_refused(&w.key(CLASS, "other"), "", wider, &["already offered"]).await?;
    w.hold("a", 1, "gpu").await.map(drop)
}

async fn case_42_a_claim_with_no_effect_is_warned_of(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    for (name, resource) in [("right", w.resource()), ("other", "amd.com/gpu".into())] {
        w.create(w.vm(name).asking(&resource, 1).spec(json!({"runStrategy": "Halted"}))).await?;
    }
    w.admitted(w.claim_for("a", 1, "right"), &[]).await?;
    w.admitted(w.claim_for("a", 1, "typo"), &["no VirtualMachine typo"]).await?;
    w.admitted(w.claim_for("a", 1, "other"), &["asks for amd.com/gpu"]).await?;
    let late = w.claim("a", 1).spec(json!({"expiresAt": "2020-01-31T00:00:00Z"}));
    w.admitted(late, &["has passed"]).await.map(drop)
}

async fn case_43_a_value_in_the_wrong_format_is_refused_with_an_example(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    let claim = |spec: Value| w.claim("a", 1).spec(spec);
    let class =
        |spec: Value| w.class("new").spec(json!({"nodeSelector": {"no": "node"}})).spec(spec);
    for (object, example) in [
        (claim(json!({"releaseAfterIdle": "1w"})), "7d"),
        (claim(json!({"releaseAfterIdle": "30min"})), "30m"),
        (claim(json!({"releaseAfterIdle": "1.5h"})), "1h30m"),
        (claim(json!({"className": "H100"})), "h100"),
        (claim(json!({"expiresAt": "2027-01-31"})), "2030-01-31T18:00:00Z"),
        (claim(json!({"expiresAt": "2027-02-30T00:00:00Z"})), "2030-01-31T18:00:00Z"),
        (claim(json!({"for": {"virtualMachine": "vm/a"}})), "trainer"),
        (claim(json!({"tolerations": [{"key": "a=b:NoSchedule"}]})), "nvidia.com/gpu"),
        (claim(json!({"tolerations": [{"key": "a", "value": "b:NoSchedule"}]})), "present"),
        (class(json!({"memory": "80GB"})), "80Gi"),
        (class(json!({"maxReleaseAfterIdle": "1 month"})), "7d"),
        (class(json!({"source": {"devicePlugin": {"resourceName": "gpu"}}})), "nvidia.com/gpu"),
    ] {
        let message = w.refused(object, &["such as", example]).await?;
        ensure!(!message.contains(['^', '$']), "it shows a pattern: {message}");
    }
    for object in [
        claim(json!({"releaseAfterIdle": "1h30m", "expiresAt": "2999-01-31T18:00:00.5+02:00"})),
        class(json!({"memory": "80Gi"})),
        class(json!({"memory": 1024})),
    ] {
        w.admitted(object, &[]).await?;
    }
    Ok(())
}

async fn a_vgpu_class_sets_the_options_of_its_vms(w: &World) -> Result<()> {
    let w = &w.within(&w.namespace, json!({"namespace.cozystack.io/vgpu": "true"})).await?;
    let options = json!({"display": {"enabled": false}});
    let class = w.class("gpu").spec(json!({"virtualGPUOptions": options}));
    w.refused(class.clone(), &["only when mode is vgpu"]).await?;
    w.create(class.spec(json!({"mode": "vgpu", "profile": "L40S-24C"}))).await?;
    w.add_node(w.node("n1", 1)).await?;
    w.create(w.vm("vm").using(&w.templates(&[1]))).await?;
    let vmi = w.vm_runs("vm", "n1").await?;
    ensure!(
        *vmi.at("/spec/domain/devices/gpus/0/virtualGPUOptions") == options,
        "the VMI is {vmi}"
    );
    Ok(())
}
