//! Whether the GPUs are guarded and well. The model judges, so this works while the controller is down.

use std::collections::BTreeMap;

use gpuclaim_api::GPUNode;
use gpuclaim_api::conditions::{LOST_CAPACITY, RESOURCE_NAME_NOT_PERMITTED, RESOURCES_HELD};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, Class, Inventory, Key, Kind, KubeVirt, Quota};
use gpuclaim_model::{RawResourceNames, Rules};
use kube::ResourceExt;

use super::Level::{self, Fault, Warning};
use super::Report;
use crate::cluster::Cluster;
use crate::text::some_of;
use crate::{install, load};

const NAMES_WIDTH: usize = 120;

pub(super) async fn check(cluster: &Cluster, report: &mut Report) {
    let settings = install::settings(cluster).await;
    let rules = settings.as_ref().cloned().unwrap_or_default();
    report.add(
        "settings",
        "Booking is on, and covers pods with no claim",
        settings.map(|it| lax(&it)),
    );
    let lists = async {
        let reports = cluster.list(Kind::Inventory, "", |json| serde_json::from_str(json)).await?;
        anyhow::Ok((load::everywhere(cluster, Kind::ALL).await?, reports))
    };
    let (changes, reports): (_, Vec<GPUNode>) = match lists.await {
        Ok(lists) => lists,
        Err(error) => return report.add("classes", "", Err(error)),
    };
    let engine = load::engine(cluster, rules.clone(), changes);
    let ledger = engine.ledger();

    let (mut classes, mut table) = (Vec::new(), misplaced_kubevirt(ledger, &rules));
    for class in ledger.all::<Class>() {
        classes.extend(ledger.why_unbookable(class).map(|message| (Warning, message)));
        classes.extend(
            ledger.doubtful_attributes(class).into_iter().map(|message| (Warning, message)),
        );
        classes.extend(ledger.mapped_to_dra(class).into_iter().map(|message| (Fault, message)));
        for alarm in ledger.alarms(class, cluster.now()) {
            let level = if alarm.kind == LOST_CAPACITY { Warning } else { Fault };
            let list =
                if alarm.kind == RESOURCE_NAME_NOT_PERMITTED { &mut table } else { &mut classes };
            list.push((level, format!("{} is {}. {}", class.name(), alarm.kind, alarm.message)));
        }
    }
    let unclassed: Vec<_> = ledger.discover(&reports).into_iter().flat_map(|it| it.nodes).collect();
    if !unclassed.is_empty() {
        let nodes = some_of(&unclassed, NAMES_WIDTH);
        classes.push((Warning, format!("No class has the GPUs of {nodes}, so nobody can reserve them. See `kubectl gpu discover`")));
    }
    report.add("classes", "Each is guarded and can be booked, and every GPU has one", Ok(classes));
    report.add("pods", "None waits for a class's GPUs without a gate", Ok(ungated(ledger)));
    if ledger.all::<KubeVirt>().next().is_some() {
        report.add("kubevirt", "It permits every class", Ok(table));
    }
    report.add("agents", "Each node of a class reports healthy GPUs", Ok(agents(ledger, &reports)));
    let budgets = ledger.budgets().filter_map(|(id, terms)| {
        Some((Fault, format!("Orders wait, since {id} {}. Correct that", terms.fault.as_ref()?)))
    });
    let ineffective = ledger.ineffective_budgets().into_iter().map(|message| (Warning, message));
    report.add(
        "budgets",
        "All can be read, and each limits something",
        Ok(budgets.chain(ineffective).collect()),
    );
    let sets: Vec<_> = ledger.keys(Kind::ClaimSet).map(Key::to_string).collect();
    if !sets.is_empty() {
        let message = format!(
            "These must be gone before a rollback to a release without them: {}",
            some_of(&sets, NAMES_WIDTH)
        );
        report.add("sets", "", Ok(vec![(Level::Ok, message)]));
    }
    let of_dra = Vec::from_iter(ledger.all::<Class>().filter(|it| it.is_dra()).map(Class::name));
    if !of_dra.is_empty() {
        let message = format!(
            "These classes must be gone before a rollback to a release without DRA: {}",
            some_of(&of_dra, NAMES_WIDTH)
        );
        report.add("dra", "", Ok(vec![(Level::Ok, message)]));
    }
    idle_claims(ledger, report);
    report.add("quotas", "No ResourceQuota counts a class's GPUs", quotas(cluster, ledger).await);
}

fn idle_claims(ledger: &Ledger, report: &mut Report) {
    let names = |test: &dyn Fn(&Claim) -> bool| {
        let names = Vec::from_iter(
            ledger.all::<Claim>().filter(|it| test(it)).map(|it| it.meta.key.to_string()),
        );
        (!names.is_empty()).then(|| some_of(&names, NAMES_WIDTH))
    };
    if let Some(claims) = names(&|it| it.status.borrowed > 0) {
        let message = format!(
            "These have borrowed units, and must be gone before a rollback to a release without lending: {claims}"
        );
        report.add("loans", "", Ok(vec![(Level::Ok, message)]));
    }
    let classes = Vec::from_iter(
        ledger.all::<Class>().filter(|it| it.spec.placeholder.is_some()).map(Class::name),
    );
    if !classes.is_empty() {
        let if_well = format!(
            "Take spec.placeholder off these classes before a rollback to a release without it: {}",
            some_of(&classes, NAMES_WIDTH)
        );
        let troubled = names(&|it| {
            it.status.conditions.get(RESOURCES_HELD).is_some_and(|it| it.reason != "Held")
        });
        let trouble = troubled.map(|claims| (Warning, format!("Those of these claims do not run: {claims}. `kubectl gpu why` on a claim says why")));
        report.add(
            "placeholders",
            "",
            Ok(trouble.into_iter().chain([(Level::Ok, if_well)]).collect()),
        );
    }
}

async fn quotas(cluster: &Cluster, ledger: &Ledger) -> anyhow::Result<Vec<(Level, String)>> {
    let quotas = cluster.list(Kind::Quota, "", |json| serde_json::from_str::<Quota>(json)).await?;
    let counts_gpus = |quota: &&Quota| {
        ledger.all::<Class>().any(|class| quota.on(&class.spec.resource).is_some())
    };
    let names: Vec<_> =
        quotas.iter().filter(counts_gpus).map(|quota| quota.meta.key.to_string()).collect();
    let message = format!(
        "These ResourceQuotas limit GPUs: {}. They count waiting pods but not idle claims, so they can keep a VM or pod from starting on its own claim. Use a GPUBudget instead, or keep the claims within them",
        some_of(&names, NAMES_WIDTH)
    );
    let sources = || ledger.all::<Class>().filter_map(|class| class.spec.dra.as_ref());
    let counts_devices =
        |quota: &&Quota| sources().any(|it| quota.limits_devices_of(&it.device_class));
    let of_dra = Vec::from_iter(
        quotas.iter().filter(counts_devices).map(|quota| quota.meta.key.to_string()),
    );
    let of_devices = format!(
        "These ResourceQuotas limit the devices of a DRA class: {}. An order beyond one is accepted, and then waits with WriteRefused. A GPUBudget refuses it at once",
        some_of(&of_dra, NAMES_WIDTH)
    );
    let found =
        [(names, message), (of_dra, of_devices)].into_iter().filter(|(names, _)| !names.is_empty());
    Ok(found.map(|(_, message)| (Warning, message)).collect())
}

fn lax(rules: &Rules) -> Vec<(Level, String)> {
    let paused = (!rules.enabled).then_some("Nothing new is booked. Set global.enabled=true");
    let open = (rules.raw_resource_names == RawResourceNames::Allowed).then_some(
        "A pod with no claim can take a stopped VM's GPUs. Set global.rawResourceNames=booked",
    );
    paused.into_iter().chain(open).map(|message| (Warning, message.into())).collect()
}

fn ungated(ledger: &Ledger) -> Vec<(Level, String)> {
    let pods: Vec<_> = ledger.ungated_pods().into_iter().map(Key::to_string).collect();
    let message = format!(
        "These wait for GPUs with no gate, and can take those of an idle claim: {}. Recreate them, outside the exempt namespaces",
        some_of(&pods, NAMES_WIDTH)
    );
    Vec::from_iter((!pods.is_empty()).then_some((Fault, message)))
}

fn misplaced_kubevirt(ledger: &Ledger, rules: &Rules) -> Vec<(Level, String)> {
    let other = ledger.all::<KubeVirt>().next().filter(|_| rules.kubevirt(ledger.all()).is_none());
    Vec::from_iter(other.map(|it| it.meta.namespace()).map(|home| {
        (Fault, format!("It runs in {home}, but gpuclaim expects it in {} and refuses its pods. Leave global.kubevirt.namespace empty", rules.kubevirt_namespace))
    }))
}

fn agents(ledger: &Ledger, reports: &[GPUNode]) -> Vec<(Level, String)> {
    // A DRA driver reports on its devices itself.
    let class_nodes = ledger
        .all::<Class>()
        .filter(|it| !it.is_dra())
        .filter_map(|class| ledger.class_nodes(class.name()));
    let mut silent: Vec<_> = class_nodes.flat_map(|it| it.iter()).map(|(node, _)| node).collect();
    silent.retain(|node| ledger.get::<Inventory>(&Key::cluster((*node).clone())).is_none());
    silent.sort();
    silent.dedup();
    let silent = (!silent.is_empty()).then(|| {
        format!("No agent reports on {}, so a failed card there goes unseen. See the DaemonSet gpuclaim-agent", some_of(&silent, NAMES_WIDTH))
    });
    let mut problems = BTreeMap::<_, Vec<_>>::new();
    for report in reports {
        for device in report.status.iter().flat_map(|status| &status.devices) {
            let Some(problem) = &device.problem else { continue };
            problems.entry(problem).or_default().push(format!(
                "{}/{}",
                report.name_any(),
                device.pci_address
            ));
        }
    }
    let problems = problems.into_iter().map(|(problem, devices)| {
        format!("{}: {}", some_of(&devices, NAMES_WIDTH), problem.trim_end_matches('.'))
    });
    silent.into_iter().chain(problems).map(|message| (Warning, message)).collect()
}
