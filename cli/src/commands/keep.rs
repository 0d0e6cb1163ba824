//! `keep`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpuclaim_model::explain::NotKeepable;
use gpuclaim_model::ledger::{Ledger, Source};
use gpuclaim_model::objects::{Class, Key, Kind, Vm, Vmi};
use gpuclaim_service::feed;
use serde_json::Value;
use tokio::time::Instant;

use super::claim::manifest;
use crate::cluster::{Cluster, Write};
use crate::flags::{DryRunFlag, Output, Scope, time_limit, vm_name};
use crate::text::counted;
use crate::{held, load, output};

/// Leaves room for a suffix within the 253 characters of a name.
const LONGEST_STEM: usize = 240;

#[derive(clap::Args)]
pub struct Args {
    /// The VMs, as vm/NAME
    #[arg(value_name = "VM", value_parser = vm_name, required_unless_present = "all", conflicts_with_all = ["all", "all_namespaces"])]
    vms: Vec<String>,
    /// Every running VM with GPUs
    #[arg(long)]
    all: bool,
    /// The class, if several have the VM's resource name
    #[arg(long)]
    class: Option<String>,
    /// How long to wait until the GPUs are booked; 0 is for ever
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = time_limit)]
    timeout: Duration,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    dry_run_flag: DryRunFlag,
    #[command(flatten)]
    output: Output,
}

/// One VM that fails does not stop the others.
pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let (namespace, kinds) =
        (args.scope.namespace(&cluster.namespace), [Kind::Claim, Kind::Vmi, Kind::Pod]);
    let ledger = load::namespace(cluster, namespace, &kinds, &[Kind::Vm]).await?;
    let (orders, mut failures) = orders(&ledger, namespace, &args)?;
    let mut fail = |message: String| {
        output::aside(format!("error: {message}"));
        failures += 1;
    };
    let (mut placed, mut objects) = (Vec::new(), Vec::new());
    for (key, order) in orders {
        let path = feed::path(Kind::Claim, &key.namespace);
        match cluster.write(&path, Write::Create(&order), args.dry_run_flag.dry_run).await {
            Ok(_) if args.dry_run_flag.is_dry() => objects.push(order),
            Ok(_) => placed.push((key, order)),
            Err(failure) => fail(format!("cannot create the claim {key}: {failure}")),
        }
    }
    let deadline = Instant::now() + args.timeout;
    for (key, order) in placed {
        let vm = order["spec"]["for"]["virtualMachine"].as_str().unwrap_or_default();
        let place = if namespace.is_empty() { format!("{}: ", key.namespace) } else { "".into() };
        match held::until(cluster, Kind::Claim, &key, deadline).await {
            Ok(claim) if args.output.is_structured() => objects.push(claim),
            Ok(claim) => output::line(format!("{place}{} for vm/{vm}", held::sentence(&claim))),
            Err(error) => fail(format!("{error:#}")),
        }
    }
    if args.dry_run_flag.is_dry() || args.output.is_structured() {
        args.output.print(&match <[Value; 1]>::try_from(objects) {
            Ok([only]) if !args.all => super::tidied(only),
            objects => super::list_of(objects.map_or_else(|all| all, Vec::from)),
        })?;
    }
    ensure!(failures == 0, "not all GPUs are kept: {} above", counted(failures, "error"));
    Ok(())
}

/// The claims to create, and for how many VMs there can be none.
fn orders(ledger: &Ledger, namespace: &str, args: &Args) -> Result<(Vec<(Key, Value)>, usize)> {
    if let Some(class) = &args.class {
        load::find::<Class>(ledger, &Key::cluster(class))?;
    }
    let mut vms = BTreeSet::new();
    for name in &args.vms {
        let key = Key::new(namespace, name);
        let meta = match ledger.source(Kind::Vm) {
            Source::Unknown => &load::find::<Vmi>(ledger, &key)?.meta,
            _ => &load::find::<Vm>(ledger, &key)?.meta,
        };
        vms.insert(&meta.key);
    }
    vms.extend(ledger.all::<Vmi>().filter(|it| args.all && it.vm.is_some()).map(|it| &it.meta.key));
    let mut taken: BTreeSet<_> = ledger.keys(Kind::Claim).cloned().collect();
    let (mut orders, mut failures) = (Vec::new(), 0);
    for vm in vms {
        let title = if namespace.is_empty() { vm.to_string() } else { format!("vm/{}", vm.name) };
        match ledger.to_keep(vm, args.class.as_deref()) {
            Ok(keeps) if keeps.is_empty() => {
                output::aside(format!("{title} has claims for all its GPUs"))
            }
            Ok(keeps) => {
                for keep in keeps {
                    let key = free_name(vm, &taken);
                    taken.insert(key.clone());
                    orders.push((
                        key.clone(),
                        manifest(&key, &keep.class, keep.units, Some(&vm.name)),
                    ));
                }
            }
            Err(NotKeepable::Stopped | NotKeepable::NoGpus) if args.all => {}
            Err(obstacle) if args.vms.len() == 1 => anyhow::bail!("{title} {obstacle}"),
            Err(obstacle) => {
                output::aside(format!("error: {title} {obstacle}"));
                failures += 1;
            }
        }
    }
    if args.all && orders.is_empty() && failures == 0 {
        output::aside("No running VM has GPUs that are not kept.");
    }
    Ok((orders, failures))
}

/// The VM's own name, if no claim has it.
fn free_name(vm: &Key, taken: &BTreeSet<Key>) -> Key {
    let stem = vm.name[..vm.name.floor_char_boundary(LONGEST_STEM)].trim_end_matches(['.', '-']);
    let numbered = (2..).map(|number| vm.sibling(format!("{stem}-{number}")));
    std::iter::once(vm.clone()).chain(numbered).find(|key| !taken.contains(key)).unwrap_or_default()
}
