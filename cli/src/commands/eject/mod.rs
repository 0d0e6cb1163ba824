//! `eject`. It needs none of our services. Standard output is a shell script, and all else goes beside it.

mod devices;
mod holds;
mod script;
mod workloads;

use anyhow::{Result, bail, ensure};
use gpuclaim_api::names::{
    CLAIM_FINALIZER, CLAIM_SET_ANNOTATION, CLAIMS_ANNOTATION, CLASS_FINALIZER, SCHEDULING_GATE,
};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, Class, Key, Kind, Name, Pod, ResourceClaim};
use serde_json::{Value, json};

use crate::cluster::{Cluster, Write, object_path};
use crate::flags::DryRunFlag;
use crate::install::{self, ADMISSION, HOOK_CONFIGURATIONS};
use crate::text::{counted, some_of};
use crate::{load, output};

#[derive(clap::Args)]
pub struct Args {
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
}

struct Step {
    title: String,
    path: String,
    change: Change,
}

enum Change {
    /// With these preconditions.
    Delete(Value),
    Patch(Value),
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let is_dry = args.dry_run_flag.is_dry();
    if let Some(home) = install::home(cluster).await?.filter(|_| !is_dry)
        && let Some(leader) = install::leader(cluster, &home).await?
    {
        bail!(
            "the controller {leader} is running, and would undo this. Uninstall the chart first, or run `kubectl scale -n {home} deployment/gpuclaim-controller --replicas=0`"
        );
    }
    let changes = load::everywhere(
        cluster,
        &[Kind::Class, Kind::Claim, Kind::ClaimSet, Kind::Pod, Kind::ResourceClaim],
    )
    .await?;
    let engine = load::engine(cluster, Default::default(), changes);
    let (ledger, script) = (engine.ledger(), script::lines(cluster, engine.ledger()).await?);
    let steps = plan(cluster, ledger).await?;
    if steps.is_empty() {
        output::aside(
            "gpuclaim has no hook, gate, finalizer, placeholder or node annotation left.",
        );
    } else {
        output::aside("The plan. Nothing that runs is stopped, and no GPU is reserved afterwards:");
        steps.iter().for_each(|step| output::aside(format!("  {}", step.title)));
        if !is_dry && !args.yes {
            output::confirm("Eject?")?;
        }
    }
    let mut failures = 0;
    for step in &steps {
        let write = match &step.change {
            Change::Delete(preconditions) => Write::Delete(preconditions),
            Change::Patch(patch) => Write::JsonPatch(patch),
        };
        match cluster.write(&step.path, write, args.dry_run_flag.dry_run).await {
            Err(failure) if !failure.is_missing() => {
                output::aside(format!("error: cannot {}: {failure}", step.title));
                failures += 1;
            }
            _ => {}
        }
    }
    if !script.is_empty() {
        output::aside("These VMs get no GPUs at their next start until you run:");
        script.into_iter().for_each(output::line);
    }
    let way = match ledger.all::<Class>().any(Class::is_dra) {
        true => "by resource name, or for a DRA class with a ResourceClaimTemplate",
        false => "by resource name",
    };
    let workloads = workloads::naming_claims(cluster).await;
    if !workloads.is_empty() {
        output::aside(format!(
            "These workloads name claims, so their next pods are refused. Replace {CLAIMS_ANNOTATION} or {CLAIM_SET_ANNOTATION} in their templates with a request for GPUs {way}:"
        ));
        workloads.iter().for_each(|name| output::aside(format!("  {name}")));
    }
    let is_annotated = |pod: &&Pod| pod.is_plain() && !pod.is_raw() && !pod.has_ended;
    let pods: Vec<_> =
        ledger.all::<Pod>().filter(is_annotated).map(|it| it.meta.key.to_string()).collect();
    if !pods.is_empty() {
        output::aside(format!(
            "These pods name claims. Their successors must ask for GPUs {way}: {}",
            some_of(&pods, 400)
        ));
    }
    let is_stranded = |pod: &&Pod| {
        (pod.awaits_our_scheduler() || awaits_devices(pod)) && pod.controller.is_none()
    };
    let pods: Vec<_> =
        ledger.all::<Pod>().filter(is_stranded).map(|it| it.meta.key.to_string()).collect();
    if !pods.is_empty() {
        output::aside(format!(
            "These Pending pods wait for gpuclaim, and have no owner to replace them. Create them anew, without the schedulerName or resourceClaims that it gave them: {}",
            some_of(&pods, 400)
        ));
    }
    ensure!(failures == 0, "{} failed. Run it again to finish", counted(failures, "step"));
    Ok(())
}

/// The hooks go first: they fail closed, and would go on gating pods if they came back.
async fn plan(cluster: &Cluster, ledger: &Ledger) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for name in HOOK_CONFIGURATIONS {
        let path = format!("{ADMISSION}/{name}");
        if cluster.get::<Value>(&path).await?.is_some() {
            steps.push(Step {
                title: format!("delete {name}"),
                path,
                change: Change::Delete(Value::Null),
            });
        }
    }
    for pod in ledger.all::<Pod>() {
        // Nobody would allocate the ResourceClaim of a DRA pod that is still at the gate.
        if (pod.awaits_our_scheduler() || awaits_devices(pod)) && !pod.meta.is_deleting {
            steps.extend(deletion(pod));
            continue;
        }
        let gates = pod.pending.as_ref().map_or(&[][..], |pending| &pending.gates);
        steps.extend(removal(Kind::Pod, &pod.meta.key, gates, SCHEDULING_GATE));
    }
    steps.extend(holds::steps(cluster).await?);
    steps.extend(ledger.all::<ResourceClaim>().flat_map(|it| devices::steps(ledger, it)));
    for claim in ledger.all::<Claim>() {
        steps.extend(removal(Kind::Claim, &claim.meta.key, &claim.finalizers, CLAIM_FINALIZER));
    }
    for class in ledger.all::<Class>() {
        steps.extend(removal(Kind::Class, &class.meta.key, &class.finalizers, CLASS_FINALIZER));
    }
    Ok(steps)
}

fn awaits_devices(pod: &Pod) -> bool {
    pod.is_gated() && !pod.device_uses.is_empty()
}

/// A pod's scheduler and ResourceClaims cannot be changed. One that nothing would replace is left to its owner.
fn deletion(pod: &Pod) -> Option<Step> {
    let (key, owner) = (&pod.meta.key, pod.controller.as_ref()?);
    Some(Step {
        title: format!(
            "delete Pod {key}, which waits for gpuclaim, for its {} to replace",
            owner.kind
        ),
        path: object_path(Kind::Pod, &key.namespace, &key.name),
        change: Change::Delete(json!({"uid": pod.meta.uid, "resourceVersion": pod.meta.version})),
    })
}

/// Takes our gate or finalizer out of a list, and fails if another's has taken its place.
fn removal(kind: Kind, key: &Key, list: &[Name], ours: &str) -> Option<Step> {
    let index = list.iter().position(|name| name == ours)?;
    let (what, field, value) = match kind {
        Kind::Pod => ("gate", "/spec/schedulingGates", json!({"name": ours})),
        _ => ("finalizer", "/metadata/finalizers", json!(ours)),
    };
    let path = format!("{field}/{index}");
    Some(Step {
        title: format!("lift the {what} of {} {key}", kind.endpoint().kind),
        path: object_path(kind, &key.namespace, &key.name),
        change: Change::Patch(
            json!([{"op": "test", "path": path, "value": value}, {"op": "remove", "path": path}]),
        ),
    })
}
