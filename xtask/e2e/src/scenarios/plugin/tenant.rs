//! The commands of those who have rights in one namespace.

use anyhow::{Result, ensure};
use serde_json::json;

use super::shell::Shell;
use crate::harness::{Build, Scenario, World};
use crate::kinds::{CLAIM, CLASS};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(plugin_orders_lists_and_releases).local(),
        scenario!(plugin_attaches_and_detaches).local(),
        scenario!(plugin_keeps_a_running_vms_gpus).local(),
        scenario!(plugin_says_why).local(),
        scenario!(plugin_behaves_as_kubectl_does).local(),
    ]
}

async fn plugin_orders_lists_and_releases(w: &World) -> Result<()> {
    w.offer(&[("n1", 2), ("n2", 1)]).await?;
    let sh = Shell::admin(w)?.tenant(w).await?;
    sh.run("kubectl gpu classes @-gpu", 0, &["passthrough - 3 2"]).await?;
    sh.run("kubectl gpu claim train --class @-gpu --count 2 --dry-run", 0, &["count: 2"]).await?;
    sh.run("kubectl gpu claim train --class @-gpv", 1, &["Did you mean @-gpu?"]).await?;
    sh.run("kubectl gpu list", 0, &["No claims"]).await?;
    // A webhook that has not seen the nodes yet would add a warning.
    sh.run(
        "kubectl gpu claim train --class @-gpu --count 2 --wait 2>/dev/null",
        0,
        &["2 of @-gpu on @-n1"],
    )
    .await?;
    w.create(w.pod("job").using("train")).await?;
    w.pod_runs("job", "n1").await?;
    w.hold("spare", 1, "n2").await?;
    w.free(0).await?;

    let late = "kubectl gpu claim late --class @-gpu --wait";
    let once_it_waits = async {
        w.claim_waits("late", "Capacity", &[]).await?;
        sh.run("kubectl gpu list", 0, &["Attached @-n1 pod/job", "Pending - - - Capacity"]).await?;
        sh.run("kubectl gpu release spare --dry-run=server", 0, &["(dry run)"]).await?;
        w.claim_is("spare", "Bound", "n2").await?;
        sh.run("kubectl gpu release spare", 0, &["released"]).await
    };
    let ((code, waited), ()) = tokio::try_join!(sh.execute(late), once_it_waits)?;
    ensure!(code == 0 && waited.contains("Waiting (Capacity): No node has 1 unit"), "{waited}");
    ensure!(waited.trim_end().ends_with(&w.name("n2")), "{waited}");
    let hopeless =
        "kubectl gpu claim big --class @-gpu --count 9 --wait --timeout 1 2>&1 | tail -1";
    sh.run(hopeless, 1, &["stays in the queue"]).await?;

    sh.run("kubectl gpu release train", 1, &["in use by pod/job", "--yes"]).await?;
    sh.run("echo n | kubectl gpu release train", 1, &["cancelled"]).await?;
    ensure!(!w.get(&w.key(CLAIM, "train")).await?.is_deleting(), "it was released without a yes");
    sh.run("echo y | kubectl gpu release train", 0, &["when pod/job stops"]).await?;
    ensure!(w.get(&w.key(CLAIM, "train")).await?.is_deleting(), "it was not released");
    sh.matches("claim")
}

async fn plugin_attaches_and_detaches(w: &World) -> Result<()> {
    w.offer(&[("n1", 3)]).await?;
    w.hold("train", 2, "n1").await?;
    w.create(w.vm("trainer")).await?;
    w.create(w.vm("raw").asking(&w.resource(), 1).spec(json!({"runStrategy": "Halted"}))).await?;
    w.vm_runs("trainer", "n1").await?;
    let sh = Shell::admin(w)?.tenant(w).await?;
    sh.run("kubectl gpu attach trian vm/trainer", 1, &["Did you mean train?"]).await?;
    sh.run("kubectl gpu attach train vm/raw", 1, &["spec.domain.devices.gpus"]).await?;
    sh.run("kubectl gpu attach train vm/trainer --dry-run", 0, &["claims: train"]).await?;
    sh.run("kubectl gpu detach train vm/trainer", 1, &["It names no claim"]).await?;
    sh.run("kubectl gpu attach train vm/trainer", 0, &["takes a restart"]).await?;
    w.stop_vm("trainer").await?;
    sh.run("kubectl gpu release train", 1, &["cannot start without it"]).await?;
    w.set_run_strategy("trainer", "Always").await?;
    w.vm_runs("trainer", "n1").await?;
    w.claim_is("train", "Attached", "n1").await?;
    sh.run("kubectl gpu attach train vm/trainer", 0, &["names train"]).await?;
    w.stop_vm("trainer").await?;
    sh.run("kubectl gpu detach train vm/trainer", 0, &["names no claim"]).await?;
    w.claim_is("train", "Bound", "n1").await?;
    sh.run("kubectl gpu release train", 0, &["released"]).await?;
    sh.matches("attach")
}

async fn plugin_keeps_a_running_vms_gpus(w: &World) -> Result<()> {
    w.offer(&[("n1", 3)]).await?;
    w.create(w.vm("desktop").asking(&w.resource(), 2)).await?;
    w.create(w.vm("render").asking(&w.resource(), 1)).await?;
    w.create(w.vm("plain")).await?;
    let vmi = w.vm_runs("desktop", "n1").await?;
    w.vm_runs("render", "n1").await?;
    w.vm_runs("plain", "n1").await?;
    w.create(w.raw_pod("rival", 2)).await?;
    w.pod_waits("rival", "Capacity", &[]).await?;
    let sh = Shell::admin(w)?.tenant(w).await?;
    sh.run("kubectl gpu keep vm/plain", 1, &["uses no GPU"]).await?;
    sh.run("kubectl gpu keep vm/desktop --dry-run", 0, &["virtualMachine: desktop"]).await?;
    sh.run("kubectl gpu keep vm/desktop", 0, &["holds 2"]).await?;
    sh.run("kubectl gpu keep --all", 0, &["desktop has claims", "render holds 1"]).await?;
    ensure!(w.vm_runs("desktop", "n1").await?.uid() == vmi.uid(), "the VM was restarted");

    w.stop_vm("desktop").await?;
    w.claim_is("desktop", "Bound", "n1").await?;
    sh.run("kubectl gpu why vm/desktop", 0, &["not running", "holds 2 units"]).await?;
    w.set_run_strategy("desktop", "Always").await?;
    w.vm_runs("desktop", "n1").await?;
    w.never_scheduled("rival").await?;
    sh.matches("keep")
}

async fn plugin_says_why(w: &World) -> Result<()> {
    w.offer(&[("n1", 4), ("n2", 1), ("n3", 1), ("n4", 4)]).await?;
    w.set_cordoned("n4", true).await?;
    w.free(6).await?;
    let others = w.within(&w.name("others"), json!({})).await?;
    others.hold("secret", 4, "n1").await?;
    w.create(w.budget("team", json!({"total": 2}))).await?;
    let admin = Shell::admin(w)?;
    let sh = admin.tenant(w).await?;
    sh.awaits("kubectl gpu budget", 0, &["total 2"]).await?;
    w.create(w.raw_pod("greedy", 3)).await?;
    w.create(w.vm("trainer").using(&w.templates(&[2]))).await?;
    w.create(w.vm("broken").using("absent")).await?;
    w.pod_waits("trainer", "Capacity", &[]).await?;
    w.pod_waits("greedy", "Budget", &[]).await?;
    w.free(2).await?;

    // The scheduler's own words count the other scenarios' nodes, so they stay out of the transcript.
    sh.awaits("kubectl gpu why vm/trainer", 0, &["Unschedulable", "refused by gpuclaim"]).await?;
    let ours = "kubectl gpu why vm/trainer | sed '/^Unschedulable/,/^$/d'";
    sh.shows(ours, 0, &["Capacity", "@-gpu 2 0 2 1 2 of 2", "fits"]).await?;
    sh.shows("kubectl gpu why pod/greedy", 0, &["Budget", "1 of 2", "total 2 0 3 1 over"]).await?;
    sh.shows("kubectl gpu why vm/broken", 0, &["FailedCreate", "Create it first"]).await?;
    sh.run("kubectl gpu why vm/traner", 1, &["Did you mean trainer?"]).await?;
    // The other scenarios' nodes come and go.
    let nodes = ["serves only 1, needs 2 @-n2, @-n3", "0 free, needs 2 @-n1", "cordoned @-n4"];
    admin
        .shows("kubectl gpu why trainer-gpu-0 | grep -v 'not of class' | tr -s ' '", 0, &nodes)
        .await?;
    w.set_cordoned("n4", false).await?;
    w.vm_runs("trainer", "n4").await?;
    sh.shows("kubectl gpu why vm/trainer", 0, &["is on @-n4"]).await?;
    sh.matches("why")
}

async fn plugin_behaves_as_kubectl_does(w: &World) -> Result<()> {
    w.offer(&[("n1", 1)]).await?;
    w.hold("train", 1, "n1").await?;
    w.free(0).await?;
    let hostile = json!({"spec": {"displayName": "\u{1b}[2J\u{9b}31m\u{202e}red"}});
    w.patch(&w.key(CLASS, "gpu"), hostile).await?;
    let admin = Shell::admin(w)?;
    let sh = admin.tenant(w).await?;
    sh.run("kubectl gpu classes @-gpu -o wide", 0, &[r"\u001b[2J\u009b31m\u202ered"]).await?;
    sh.run("kubectl gpu classes @-gpu -o json | grep displayName", 0, &[r"\u009b"]).await?;
    for (ours, kubectls) in [("list", "gpuclaims"), ("classes @-gpu", "gpuclasses @-gpu")] {
        let specs = "-o go-template='{{range .items}}{{.spec}}{{else}}{{.spec}}{{end}}'";
        for form in ["json", "yaml"] {
            let read = format!(
                "kubectl gpu {ours} -o {form} | kubectl create --dry-run=client --validate=false -f - {specs}"
            );
            let (ours, theirs) = (
                sh.execute(&read).await?,
                sh.execute(&format!("kubectl get {kubectls} {specs}")).await?,
            );
            ensure!(
                ours == theirs && ours.0 == 0,
                "-o {form} gives {ours:?}, and kubectl {theirs:?}"
            );
        }
    }
    sh.run("kubectl gpu list -A", 1, &["cannot list"]).await?;
    admin.run("kubectl gpu list -A | grep -c '^@ .* train '", 0, &["1"]).await?;
    admin.run("kubectl gpu list -n kube-public", 0, &["No claims in kube-public"]).await?;
    admin.run("kubectl gpu list --as nobody", 1, &["User \"nobody\" cannot list"]).await?;
    admin.run("kubectl gpu list --context nowhere", 1, &["no context nowhere"]).await?;
    admin
        .run(
            "file=$KUBECONFIG; KUBECONFIG=/absent kubectl gpu why train --kubeconfig $file",
            0,
            &["holds 1 unit"],
        )
        .await?;
    sh.awaits("kubectl gpu top", 1, &["the right to read the whole cluster"]).await?;
    sh.run("kubectl __complete gpu release tr 2>/dev/null", 0, &["train"]).await?;
    sh.run("kubectl __complete gpu claim x --class @ 2>/dev/null", 0, &["@-gpu"]).await?;
    sh.matches("manners")
}
