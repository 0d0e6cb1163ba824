//! `attach` and `detach`.

use anyhow::{Context, Result, bail};
use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::names::{CLAIM_REFERENCE_LABEL, CLAIM_SET_ANNOTATION, CLAIMS_ANNOTATION};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, Key, Kind, Vm, Vmi};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Write, again_on_conflict, object_path};
use crate::flags::{DryRunFlag, Output, claim_name, vm_name};
use crate::{admission, kubevirt, load, output};

#[derive(clap::Args)]
pub struct Args {
    /// The claim's name
    #[arg(value_parser = claim_name)]
    claim: String,
    /// The VM, as vm/NAME
    #[arg(value_parser = vm_name)]
    vm: String,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct AttachArgs {
    #[command(flatten)]
    args: Args,
    /// Even if the VM could not start with the claim now
    #[arg(long)]
    force: bool,
}

/// A VirtualMachine and its surroundings.
struct Machine {
    ledger: Ledger,
    key: Key,
    object: Value,
    entries: Vec<Entry>,
}

pub async fn attach(cluster: &Cluster, AttachArgs { args, force }: AttachArgs) -> Result<()> {
    again_on_conflict(async || add(cluster, &args, force).await).await
}

pub async fn detach(cluster: &Cluster, args: Args) -> Result<()> {
    again_on_conflict(async || remove(cluster, &args).await).await
}

async fn add(cluster: &Cluster, args: &Args, force: bool) -> Result<()> {
    let mut vm = Machine::read(cluster, &args.vm).await?;
    let entry = Entry::Claim(args.claim.clone());
    if !vm.entries.contains(&entry) {
        vm.entries.push(entry);
    }
    if !force {
        load::find::<Claim>(&vm.ledger, &vm.key.sibling(&args.claim))?;
        if let Some(refusal) = vm.refusal(cluster).await? {
            bail!("vm/{} could not start. {refusal} (--force attaches it anyway)", args.vm);
        }
    }
    vm.save(cluster, args).await
}

async fn remove(cluster: &Cluster, args: &Args) -> Result<()> {
    let mut vm = Machine::read(cluster, &args.vm).await?;
    let (claim, name) = (&args.claim, &args.vm);
    let Some(index) = vm.entries.iter().position(|it| *it == Entry::Claim(claim.clone())) else {
        let tied = vm.ledger.get::<Claim>(&vm.key.sibling(claim)).and_then(|it| it.for_vm.as_ref());
        if tied.is_some_and(|tied| tied == name) {
            bail!(
                "gpuclaim/{claim} is for vm/{name} alone, and cannot be detached. Release it instead"
            );
        }
        bail!(
            "vm/{name} does not name {claim}. It names {}",
            vm.annotation()?.as_deref().unwrap_or("no claim")
        );
    };
    vm.entries.remove(index);
    vm.save(cluster, args).await
}

impl Machine {
    async fn read(cluster: &Cluster, name: &str) -> Result<Self> {
        let (namespace, helpful) = (&cluster.namespace, [Kind::Vmi, Kind::Pod]);
        let ledger =
            load::namespace(cluster, namespace, &[Kind::Claim, Kind::Vm], &helpful).await?;
        let key = Key::new(namespace, name);
        let object: Value = (cluster.get(&object_path(Kind::Vm, namespace, name)).await?)
            .ok_or_else(|| load::missing(&ledger, Kind::Vm, &key))?;
        let Vm { annotation, claim_set, .. } = Vm::deserialize(&object)?;
        if let Some(set) = claim_set {
            bail!(
                "vm/{name} uses the claim set {set}, and cannot name claims too. Remove {CLAIM_SET_ANNOTATION} from its template first"
            );
        }
        let claims = annotation.transpose();
        let claims = claims.with_context(|| format!("mend the template of vm/{name} first"))?;
        let entries = claims.map(|claims| claims.entries().to_vec()).unwrap_or_default();
        Ok(Self { ledger, key, object, entries })
    }

    fn claims(&self) -> Result<Option<Claims>> {
        Ok((!self.entries.is_empty()).then(|| Claims::new(self.entries.clone())).transpose()?)
    }

    /// As plain names where it can be.
    fn annotation(&self) -> Result<Option<String>> {
        let name =
            |entry: &Entry| if let Entry::Claim(name) = entry { Some(name.clone()) } else { None };
        let names: Option<Vec<_>> = self.entries.iter().map(name).collect();
        Ok(self.claims()?.map(|claims| names.map_or(claims.to_string(), |names| names.join(", "))))
    }

    /// What admission would say to the VM's next VMI.
    async fn refusal(&mut self, cluster: &Cluster) -> Result<Option<String>> {
        let mut template = self.object["spec"]["template"].clone();
        template["metadata"] = json!({"annotations": {CLAIMS_ANNOTATION: self.annotation()?}});
        let vmi = kubevirt::instance_of(&self.object, &template);
        admission::of_instance(cluster, &mut self.ledger, &vmi).await
    }

    async fn save(&self, cluster: &Cluster, args: &Args) -> Result<()> {
        let (annotation, name) = (self.annotation()?, &args.vm);
        let mut metadata = json!({"annotations": {CLAIMS_ANNOTATION: annotation}});
        let labels = &self.object["spec"]["template"]["metadata"]["labels"];
        if annotation.is_none() && labels.get(CLAIM_REFERENCE_LABEL).is_some() {
            metadata["labels"] = json!({CLAIM_REFERENCE_LABEL: null});
        }
        let patch = json!({"spec": {"template": {"metadata": metadata}}});
        let mut conditional = patch.clone();
        conditional["metadata"]["resourceVersion"] =
            self.object["metadata"]["resourceVersion"].clone();
        let path = object_path(Kind::Vm, &cluster.namespace, name);
        let vm = cluster
            .write(&path, Write::MergePatch(&conditional), args.dry_run_flag.dry_run)
            .await?;
        if args.dry_run_flag.is_dry() {
            return args.output.print(&patch);
        }
        if args.output.is_structured() {
            args.output.print(&super::tidied(vm))?;
        } else {
            output::line(format!(
                "vm/{name} names {}",
                annotation.as_deref().unwrap_or("no claim")
            ));
        }
        let wanted = self.claims()?.map(Ok);
        let running = self.ledger.get::<Vmi>(&self.key).filter(|vmi| !vmi.has_ended);
        if running.is_some_and(|vmi| vmi.annotation != wanted) {
            output::aside(format!(
                "It is running, so this takes a restart: virtctl restart {name} -n {}",
                cluster.namespace
            ));
        }
        Ok(())
    }
}
