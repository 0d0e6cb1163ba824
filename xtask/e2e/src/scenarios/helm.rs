//! The charts as Helm installs, upgrades and removes them. The simulated kubelet reports their pods as
//! ready; where a service has work to do, its binary runs beside them under the release's account.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::harness::{Build, Scenario, Setup, World, mentions};
use crate::kinds::{
    BUDGET, CLAIM, CLAIM_SET, CLASS, CONFIG_MAP, DEPLOYMENT, GPU_NODE, Kind, LEASE,
    MUTATING_WEBHOOKS, POD, POLICY, POLICY_BINDING, SERVICE_ACCOUNT, USAGE, VALIDATING_WEBHOOKS,
    VMI,
};
use crate::object::Object;
use crate::scenario;
use crate::simulator::install::{self, definition_key};

const EMPTY: Setup = Setup {
    name: "empty",
    values: &[
        "crds.enabled=false,webhook.enabled=false,controller.enabled=false,agent.enabled=false",
        "scheduler.enabled=false",
    ],
    kubevirt: false,
    dra: "stock",
};
const CHARTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../charts");
const OURS: &str = "--selector=app.kubernetes.io/part-of=gpuclaim";
/// The policy, and its binding, that outlive an uninstall.
const KEPT: &str = "gpuclaim-no-start-without-gpus";
/// Every kind that the charts make, but for CRDs and those of other operators.
const RENDERED: &str = "deployments,daemonsets,services,serviceaccounts,configmaps,\
    resourcequotas,flowschemas,prioritylevelconfigurations,\
    poddisruptionbudgets,networkpolicies,roles,rolebindings,clusterroles,clusterrolebindings,\
    mutatingwebhookconfigurations,validatingwebhookconfigurations,\
    validatingadmissionpolicies,validatingadmissionpolicybindings";
const SERVICE: Kind = Kind::namespaced("v1", "Service", "services");

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(helm_installs_upgrades_and_removes_each_chart_alone).on(&EMPTY).alone(),
        scenario!(helm_upgrade_keeps_the_authority_that_the_webhook_has_published)
            .on(&EMPTY)
            .alone(),
        scenario!(helm_reinstall_finds_claims_bound_as_before).on(&EMPTY).alone(),
        scenario!(case_44_after_an_uninstall_nothing_starts_without_its_gpus).on(&EMPTY).alone(),
        scenario!(helm_first_install_admits_gpu_pods_until_a_webhook_has_been_ready)
            .on(&EMPTY)
            .alone(),
        scenario!(helm_installs_where_critical_pods_need_a_quota).on(&EMPTY).alone(),
        scenario!(helm_uninstall_as_documented_stops_no_pod_and_leaves_nothing).on(&EMPTY).alone(),
        scenario!(leases_and_the_webhooks_reads_have_other_priority_levels_than_workloads).local(),
    ]
}

async fn helm_installs_upgrades_and_removes_each_chart_alone(w: &World) -> Result<()> {
    prepare(w).await?;
    for (service, level, replicas, flag) in [
        ("webhook", "restricted", 2, "--log-format"),
        ("controller", "restricted", 2, "--log-format"),
        ("scheduler", "restricted", 2, "--logging-format"),
        ("agent", "privileged", 1, "--log-format"),
    ] {
        let (w, chart) = (&at_level(w, level).await?, format!("gpuclaim-{service}"));
        helm(w, &format!("install {chart} {chart}")).await?;
        pods_run(w, &chart, replicas, &format!("{flag}=json")).await?;
        let policy = if service == "scheduler" { "" } else { ",networkPolicy.enabled=true" };
        helm(w, &format!("upgrade {chart} {chart} --set=logFormat=text{policy}")).await?;
        pods_run(w, &chart, replicas, &format!("{flag}=text")).await?;
        uninstall(w, &chart).await?;
    }

    helm(w, "install gpuclaim-crds gpuclaim-crds").await?;
    w.eventually("a class", async || w.create(w.class("gpu")).await).await?;
    helm(w, "upgrade gpuclaim-crds gpuclaim-crds --set=tenantRoles.enabled=false").await?;
    ensure!(rendered(w).await?.is_empty(), "the upgrade left the tenants' roles");
    uninstall(w, "gpuclaim-crds").await?;

    // The kept definitions still name their release, so another must be told to take them.
    let refusal = helm(w, "install gpuclaim gpuclaim").await.err().context("it installs")?;
    ensure!(mentions(&refusal.to_string(), &["cannot be imported"]), "{refusal}");
    helm(w, "install gpuclaim gpuclaim --take-ownership").await?;
    ensure!(!w.get(&w.key(CLASS, "gpu")).await?.is_null(), "the class is gone");
    uninstall(w, "gpuclaim").await
}

/// Helm applies on the server, as Flux does, so a field that both wrote would be a conflict.
async fn helm_upgrade_keeps_the_authority_that_the_webhook_has_published(w: &World) -> Result<()> {
    prepare(w).await?;
    let home = &at_level(w, "restricted").await?;
    let install = "gpuclaim gpuclaim --set=controller.enabled=false,agent.enabled=false";
    helm(home, &format!("install {install}")).await?;
    let webhook = Process::start(home, "webhook", &["--address=127.0.0.1:0"]).await?;
    let key = MUTATING_WEBHOOKS.key("", "cozystack-gpu");
    let bundles = |hooks: &Value| -> Vec<_> {
        let bundle = |hook: &Value| hook.text("/clientConfig/caBundle").to_owned();
        hooks.items("/webhooks").iter().map(bundle).collect()
    };
    let before = w.until(&key, "trusting", |hooks| !bundles(hooks).contains(&"".into())).await?;
    // Or it would mend what the upgrade breaks.
    webhook.stop().await?;

    helm(home, &format!("upgrade {install},webhook.timeoutSeconds=7")).await?;
    let after = w.get(&key).await?;
    ensure!(after.at("/webhooks/0/timeoutSeconds") == 7, "the upgrade has changed nothing");
    ensure!(bundles(&after) == bundles(&before), "the upgrade has changed caBundle");
    uninstall(home, "gpuclaim").await
}

async fn helm_reinstall_finds_claims_bound_as_before(w: &World) -> Result<()> {
    prepare(w).await?;
    let home = &at_level(w, "privileged").await?;
    // Nothing answers at the webhook's Service here, so claims are made while it is not installed.
    helm(home, "install gpuclaim gpuclaim --set=webhook.enabled=false").await?;
    let controller = Process::start(home, "controller", &[]).await?;
    w.offer(&[("n1", 2), ("n2", 3)]).await?;
    let held = [w.hold("first", 2, "n1").await?, w.hold("second", 2, "n2").await?];
    controller.stop().await?;
    // One unit is left, so the rival fits only if a booking is forgotten.
    w.create(w.claim("small", 1)).await?;
    w.create(w.claim("rival", 2)).await?;

    helm(home, "upgrade gpuclaim gpuclaim --reset-values").await?;
    pods_run(home, "gpuclaim-webhook", 2, "--log-format=json").await?;
    helm(home, "rollback gpuclaim 1").await?;
    home.gone(&MUTATING_WEBHOOKS.key("", "cozystack-gpu")).await?;
    uninstall(home, "gpuclaim").await?;

    helm(home, "install gpuclaim gpuclaim").await?;
    let controller = Process::start(home, "controller", &[]).await?;
    w.claim_is("small", "Bound", "n2").await?;
    w.claim_waits("rival", "Capacity", &[]).await?;
    w.free(0).await?;
    for before in held {
        let after = w.get(&before.key(CLAIM)).await?;
        ensure!(after == before, "a claim has changed from {before} to {after}");
    }
    controller.stop().await?;
    uninstall(home, "gpuclaim").await
}

async fn case_44_after_an_uninstall_nothing_starts_without_its_gpus(w: &World) -> Result<()> {
    prepare(w).await?;
    install::kinds(&w.cluster.admin, &[VMI]).await?;
    let home = &at_level(w, "privileged").await?;
    helm(home, "install gpuclaim gpuclaim").await?;
    uninstall(home, "gpuclaim").await?;
    for workload in [w.vmi("vm"), w.pod("pod")] {
        w.refused(workload.clone().using("a"), &["would start with no GPUs", "eject"]).await?;
        w.admitted(workload.asking(&w.resource(), 1), &[]).await?;
    }
    w.delete(&definition_key(VMI)).await?;
    w.gone(&definition_key(VMI)).await
}

async fn helm_first_install_admits_gpu_pods_until_a_webhook_has_been_ready(
    w: &World,
) -> Result<()> {
    prepare(w).await?;
    let home = &at_level(w, "privileged").await?;
    // With no address to call, the API server fails at once, as it does when no pod is ready.
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "gpuclaim-webhook"},
        "spec": {"clusterIP": "None", "selector": {"app.kubernetes.io/name": "gpuclaim-webhook"}},
    });
    home.client.post(&SERVICE.path(&home.namespace), &service).await?;
    let release = "gpuclaim gpuclaim --set=scheduler.enabled=false,agent.enabled=false";
    helm(home, &format!("install {release} --take-ownership")).await?;
    w.add_node(w.node("n1", 1)).await?;
    // This shows that the API server has read the hooks.
    w.refused(w.claim("early", 1), &["failed calling webhook"]).await?;
    w.create(w.raw_pod("early", 1)).await?;
    w.pod_runs("early", "n1").await?;

    let webhook = Process::start(home, "webhook", &["--address=127.0.0.1:0"]).await?;
    w.eventually("hooks that fail closed", async || fails_closed(w).await).await?;
    // Or it would mend what an upgrade breaks.
    webhook.stop().await?;
    w.refused(w.raw_pod("late", 1), &["failed calling webhook \"pod.gpu.cozystack.io"]).await?;

    for command in [
        &format!("upgrade {release},webhook.timeoutSeconds=7"),
        &format!("upgrade {release},webhook.failOpenAtFirstInstall=false"),
        // The hooks are now as a chart without this value has left them.
        &format!("upgrade {release}"),
        "rollback gpuclaim 1",
    ] {
        helm(home, command).await?;
        fails_closed(w).await?;
    }
    w.refused(w.raw_pod("late", 1), &["failed calling webhook \"pod.gpu.cozystack.io"]).await?;
    uninstall(home, "gpuclaim").await
}

/// Fails if a hook has no rules, and so is never called.
async fn fails_closed(w: &World) -> Result<()> {
    for kind in [MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS] {
        for hook in w.get(&kind.key("", "cozystack-gpu")).await?.items("/webhooks") {
            ensure!(!hook.items("/rules").is_empty(), "{} has no rules", hook["name"]);
        }
    }
    Ok(())
}

/// The local API server has GKE's rule for these classes.
async fn helm_installs_where_critical_pods_need_a_quota(w: &World) -> Result<()> {
    prepare(w).await?;
    let home = &at_level(w, "privileged").await?;
    for class in ["system-node-critical", "system-cluster-critical"] {
        let pod = home.pod("critical").spec(json!({"priorityClassName": class}));
        home.refused(pod, &["insufficient quota to match these scopes"]).await?;
    }
    helm(home, "install gpuclaim gpuclaim --set=agent.seLinuxOptions.type=spc_t").await?;
    pods_run(home, "gpuclaim-controller", 2, "--log-format=json").await?;
    let is_agent = |pod: &Value| {
        pod.is("Ready")
            && pod.text("/spec/priorityClassName") == "system-node-critical"
            && pod.text("/spec/securityContext/seLinuxOptions/type") == "spc_t"
    };
    home.until_any(POD, "of the agent, with its class and SELinux type", is_agent).await?;
    uninstall(home, "gpuclaim").await
}

async fn helm_uninstall_as_documented_stops_no_pod_and_leaves_nothing(w: &World) -> Result<()> {
    prepare(w).await?;
    let home = &at_level(w, "privileged").await?;
    helm(home, "install gpuclaim gpuclaim --set=webhook.enabled=false").await?;
    let controller = Process::start(home, "controller", &[]).await?;
    w.offer(&[("n1", 2)]).await?;
    w.hold("idle", 1, "n1").await?;
    w.create(w.raw_pod("running", 1)).await?;
    let running = w.pod_runs("running", "n1").await?;
    // It would hold up the deletion of its CRD for ever, were the steps in another order.
    w.until(&w.key(CLASS, "gpu"), "protected", |it| !it.items("/metadata/finalizers").is_empty())
        .await?;
    controller.stop().await?;
    helm(home, "upgrade gpuclaim gpuclaim --reset-values").await?;

    let manual = fs::read_to_string(format!("{CHARTS}/../docs/install.md"))?;
    let (_, section) = manual.split_once("## Uninstall").context("there is no such section")?;
    let steps = section.split("```").nth(1).and_then(|block| block.strip_prefix("sh"));
    let steps = steps.context("it has no commands")?.replace("gpuclaim-system", &home.namespace);
    let local = w.local()?;
    let (bin, folder) = (local.path("bin"), local.path("run"));
    let mut shell = Command::new("bash");
    // The answer is for `eject`, which asks.
    shell.args(["-ec", &format!("PATH=\"$0:$PATH\"; {{ {steps} }} <<< y")]).arg(bin);
    output(w, shell.current_dir(folder), "the documented steps").await?;

    let left = run(w, "kubectl", &format!("get crds,{RENDERED} -A {OURS} --output=name")).await?;
    ensure!(left.is_empty(), "the steps have left:\n{left}");
    w.gone(&definition_key(CLASS)).await?;
    ensure!(w.pod_runs("running", "n1").await?.uid() == running.uid(), "the pod was replaced");
    w.create(w.raw_pod("after", 1)).await?;
    w.pod_runs("after", "n1").await.map(drop)
}

/// The API server names the priority level of each request in its answer.
async fn leases_and_the_webhooks_reads_have_other_priority_levels_than_workloads(
    w: &World,
) -> Result<()> {
    let lease = |name| LEASE.key("gpuclaim-system", name).path();
    for (service, path, level) in [
        ("controller", lease("gpuclaim-controller"), "leader-election"),
        ("scheduler", lease("gpuclaim-scheduler"), "leader-election"),
        ("webhook", CLAIM.path(&w.namespace), "gpuclaim-webhook"),
        ("controller", CLAIM.path(&w.namespace), "workload-low"),
    ] {
        let levels = "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations";
        let expected = w.client.read(&format!("{levels}/{level}")).await?;
        let user = format!("system:serviceaccount:gpuclaim-system:gpuclaim-{service}");
        let client = w.client.acting_as(&user)?.kube();
        w.eventually(&format!("the {service}'s read of {path} at {level}"), async || {
            let request = http::Request::get(&path).body(Vec::new().into())?;
            let answer =
                tokio::time::timeout(Duration::from_mins(1), client.send(request)).await??;
            let uid = answer.headers().get("x-kubernetes-pf-prioritylevel-uid");
            ensure!(uid.is_some_and(|uid| uid == expected.uid()), "its level has the UID {uid:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Removes what another scenario has kept, as docs/install.md says, and adds a node for the releases' pods.
async fn prepare(w: &World) -> Result<()> {
    for kind in [CLAIM, CLASS] {
        for object in w.cluster.admin.list(kind, "").await.unwrap_or_default() {
            w.patch(&object.key(kind), json!({"metadata": {"finalizers": null}})).await?;
        }
    }
    for kind in [CLAIM_SET, CLAIM, CLASS, GPU_NODE, BUDGET, USAGE] {
        w.delete(&definition_key(kind)).await?;
        w.gone(&definition_key(kind)).await?;
    }
    for kind in [POLICY_BINDING, POLICY] {
        w.delete(&kind.key("", KEPT)).await?;
    }
    run(w, "kubectl", "delete nodes --all").await?;
    w.add_node(w.node("system", 0).labelled(json!({"kubernetes.io/os": "linux"}))).await
}

/// A namespace that enforces this Pod Security level.
async fn at_level(w: &World, level: &str) -> Result<World> {
    w.within(&w.name(level), json!({"pod-security.kubernetes.io/enforce": level})).await
}

/// Waits until a service has exactly so many pods, all running with this argument.
async fn pods_run(w: &World, service: &str, count: usize, argument: &str) -> Result<()> {
    w.eventually(&format!("{count} pods of {service} with {argument}"), async || {
        let mut pods = w.list(POD).await?;
        pods.retain(|pod| pod.label("app.kubernetes.io/name") == Some(service));
        let is_current = |pod: &Value| {
            pod.is("Ready") && pod.items("/spec/containers/0/args").contains(&json!(argument))
        };
        ensure!(pods.len() == count && pods.iter().all(is_current), "there are {}", pods.len());
        Ok(())
    })
    .await
}

async fn uninstall(w: &World, release: &str) -> Result<()> {
    helm(w, &format!("uninstall {release}")).await?;
    let left = rendered(w).await?;
    ensure!(left.is_empty(), "{release} has left:\n{left}");
    Ok(())
}

async fn rendered(w: &World) -> Result<String> {
    let others = format!("--field-selector=metadata.name!={KEPT}");
    run(w, "kubectl", &format!("get {RENDERED} --all-namespaces {OURS} {others} --output=name"))
        .await
}

async fn helm(w: &World, args: &str) -> Result<String> {
    run(w, "helm", &format!("{args} --namespace={} --wait --timeout=3m", w.namespace)).await
}

async fn run(w: &World, program: &str, args: &str) -> Result<String> {
    let mut command = Command::new(w.local()?.path(&format!("bin/{program}")));
    output(w, command.args(args.split(' ')).current_dir(CHARTS), &format!("{program} {args}")).await
}

async fn output(w: &World, command: &mut Command, title: &str) -> Result<String> {
    w.note(title.into());
    let local = w.local()?;
    let output = command
        .env("KUBECONFIG", local.path("kubeconfig"))
        .env("KUBECACHEDIR", local.path("run/kubectl-cache"))
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = tokio::time::timeout(Duration::from_mins(4), output).await??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let complaint: Vec<_> = complaint.lines().filter(|it| !it.contains("symbolic link")).collect();
    ensure!(output.status.success(), "`{title}` failed: {}", complaint.join("\n"));
    Ok(String::from_utf8(output.stdout)?)
}

/// A service with the account, settings and arguments that its release gave it.
struct Process(Child);

impl Process {
    /// `flags` take the place of the chart's of the same name.
    async fn start(home: &World, service: &str, flags: &[&str]) -> Result<Self> {
        let (local, name) = (home.local()?, format!("gpuclaim-{service}"));
        let request = format!("{}/token", home.key(SERVICE_ACCOUNT, &name).path());
        let token = home.client.post(&request, &json!({"spec": {}})).await?;
        let mut kubeconfig: Value = serde_json::from_slice(&fs::read(local.path("kubeconfig"))?)?;
        kubeconfig["users"][0]["user"]["token"] = token.at("/status/token").clone();
        let settings = home.get(&home.key(CONFIG_MAP, &name)).await?;
        let file = |flag: &str, text: &str| {
            let path = local.path(&format!("run/{service}.{flag}"));
            fs::write(&path, text).map(|()| format!("--{flag}={}", path.display()))
        };
        let mut args = vec![
            file("kubeconfig", &kubeconfig.to_string())?,
            file("config", settings.text("/data/settings.yaml"))?,
            "--probe-address=127.0.0.1:0".into(),
        ];
        args.extend(flags.iter().map(|flag| flag.to_string()));
        let deployment = home.get(&home.key(DEPLOYMENT, &name)).await?;
        let of_chart = deployment.items("/spec/template/spec/containers/0/args");
        for arg in of_chart.iter().filter_map(Value::as_str) {
            if !args.iter().any(|own| own.split('=').next() == arg.split('=').next()) {
                args.push(arg.into());
            }
        }
        let log = local.path(&format!("{service}-helm.log"));
        let log = File::options().create(true).append(true).open(log)?;
        let child = Command::new(std::env::current_exe()?.with_file_name(name))
            .args(args)
            .env("POD_NAMESPACE", &home.namespace)
            .stdout(log.try_clone()?)
            .stderr(log)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self(child))
    }

    async fn stop(mut self) -> Result<()> {
        let pid = self.0.id().and_then(|pid| Pid::from_raw(pid as i32)).context("it has ended")?;
        kill_process(pid, Signal::TERM)?;
        let status = tokio::time::timeout(Duration::from_mins(1), self.0.wait()).await??;
        ensure!(status.success(), "the service ended with {status}");
        Ok(())
    }
}
