//! The script that gives VMs and VirtualMachinePools plain `gpus` entries in place of their claims.

use anyhow::Result;
use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::names::{CLAIM_REFERENCE_LABEL, CLAIM_SET_ANNOTATION};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, ClaimSet, Class, Key, Kind};
use serde_json::{Value, json};

use crate::admission::NAMING_ANNOTATIONS;
use crate::cluster::Cluster;
use crate::kubevirt::{self, CLUSTER_INSTANCETYPES, INSTANCETYPES, POOLS};
use crate::text::quoted;

/// A command for each VM and pool that names claims, or a comment where there can be none.
pub async fn lines(cluster: &Cluster, ledger: &Ledger) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for vm in machines(cluster).await? {
        let key = key_of(&vm);
        match patch_for(cluster, ledger, &key, &vm).await {
            Ok(patch) => lines.extend(patch.map(|patch| command("virtualmachine", &key, &patch))),
            Err(why) => lines.push(format!("# Give the VM {key} its gpus yourself: {why}")),
        }
    }
    for pool in list_or_note(cluster, &POOLS, &mut lines).await {
        let key = key_of(&pool);
        match patch_for(cluster, ledger, &key, &pool["spec"]["virtualMachineTemplate"]).await {
            Ok(None) => {}
            Ok(Some(patch)) => {
                let patch = json!({"spec": {"virtualMachineTemplate": patch}});
                lines.push(format!(
                    "# KubeVirt makes the VMs of the pool {key} like its template after this, which restarts or stops them, unless its updateStrategy says otherwise"
                ));
                lines.push(command("virtualmachinepool", &key, &patch));
            }
            Err(why) => lines.push(format!("# Give the pool {key} its gpus yourself: {why}")),
        }
    }
    for collection in [&INSTANCETYPES, &CLUSTER_INSTANCETYPES] {
        for instancetype in list_or_note(cluster, collection, &mut lines).await {
            if let Some((annotation, _)) = naming(&instancetype["spec"]["annotations"]) {
                lines.push(format!(
                    "# Remove {annotation} from the {} {}, and give each new VM of it gpus of its own",
                    collection.kind,
                    key_of(&instancetype)
                ));
            }
        }
    }
    Ok(lines)
}

/// The VMs that name claims, or whose instancetype may.
async fn machines(cluster: &Cluster) -> Result<Vec<Value>> {
    let candidate = |json: &str| {
        let vm: Value = serde_json::from_str(json)?;
        Ok((own_annotation(&vm).is_some() || vm["spec"]["instancetype"].is_object()).then_some(vm))
    };
    match cluster.list(Kind::Vm, "", candidate).await {
        Err(failure) if failure.is_missing() => Ok(Vec::new()),
        found => Ok(found?.into_iter().flatten().collect()),
    }
}

/// A kind that cannot be listed must not keep an administrator from ejecting.
async fn list_or_note(
    cluster: &Cluster,
    collection: &kubevirt::Collection,
    lines: &mut Vec<String>,
) -> Vec<Value> {
    collection.list(cluster).await.unwrap_or_else(|failure| {
        lines.push(format!("# Check each {} yourself: {failure}", collection.kind));
        Vec::new()
    })
}

/// The merge patch for a VM, or for a pool's template of one. `None` if it needs none.
///
/// A VM keeps the copy of its instancetype that it first saw, so it is the VM that gets the entries.
async fn patch_for(
    cluster: &Cluster,
    ledger: &Ledger,
    key: &Key,
    vm: &Value,
) -> Result<Option<Value>, String> {
    let instancetype = kubevirt::instancetype_of(cluster, &key.namespace, vm).await;
    let instancetype =
        instancetype.map_err(|failure| format!("its instancetype cannot be read: {failure}"))?;
    let inherited = naming(&instancetype["annotations"]);
    let Some((annotation, value)) = own_annotation(vm).or(inherited) else { return Ok(None) };
    let entries = if annotation == CLAIM_SET_ANNOTATION {
        let set = ledger
            .get::<ClaimSet>(&key.sibling(value.trim()))
            .ok_or("its GPUClaimSet does not exist")?;
        let count = set.template.count.try_into().unwrap_or(1);
        vec![Entry::Template { class_name: set.template.class.to_string(), count }]
    } else {
        // A pool's template is like its first VM.
        let index = key
            .name
            .rsplit_once('-')
            .and_then(|(_, it)| it.parse().ok())
            .filter(|_| vm["kind"].is_string());
        let claims =
            value.parse::<Claims>().and_then(|claims| claims.with_ordinal(index.or(Some(0))));
        claims.map_err(|_| "its annotation cannot be read")?.entries().to_vec()
    };
    let units = units_of(ledger, key, &entries)?;

    if let Some(source) = units.iter().find_map(|class| class.spec.dra.as_ref()) {
        return Err(format!(
            "it needs a ResourceClaimTemplate with one request of the DeviceClass {} for each of its {} GPUs, named in resourceClaims and gpus in place of {annotation}",
            source.device_class,
            units.len()
        ));
    }
    let template = &vm["spec"]["template"];
    let mut gpus =
        template["spec"]["domain"]["devices"]["gpus"].as_array().cloned().unwrap_or_default();
    let has_one =
        |class: &&Class| gpus.iter().any(|gpu| gpu["deviceName"] == class.spec.resource.as_str());
    if own_annotation(vm).is_none() && units.iter().any(has_one) {
        // An earlier run's script has given it these.
        return Ok(None);
    }
    if instancetype["gpus"].as_array().is_some_and(|gpus| !gpus.is_empty()) {
        return Err("its instancetype lists gpus, and KubeVirt refuses a second list".into());
    }
    let mut names = (0..).map(|index| format!("gpu{index}"));
    for class in units {
        let name = names.find(|name| gpus.iter().all(|gpu| gpu["name"] != *name));
        gpus.push(class.gpu_entry(&name.unwrap_or_default()));
    }
    let mut patch = json!({"spec": {"domain": {"devices": {"gpus": gpus}}}});
    if own_annotation(vm).is_some() {
        patch["metadata"]["annotations"] = json!({annotation: null});
    }
    if template["metadata"]["labels"].get(CLAIM_REFERENCE_LABEL).is_some() {
        patch["metadata"]["labels"] = json!({CLAIM_REFERENCE_LABEL: null});
    }
    Ok(Some(json!({"spec": {"template": patch}})))
}

/// The class of each unit of the claims.
fn units_of<'a>(ledger: &'a Ledger, vm: &Key, entries: &[Entry]) -> Result<Vec<&'a Class>, String> {
    let mut classes = Vec::new();
    for entry in entries {
        let (class, units) = match entry {
            Entry::Template { class_name, count } => (class_name.into(), u64::from(*count)),
            Entry::Claim(name) => (ledger.get::<Claim>(&vm.sibling(name)))
                .map(|claim| (claim.class.clone(), claim.units()))
                .ok_or_else(|| format!("there is no GPUClaim {name}"))?,
        };
        let class = ledger.class(&class).ok_or_else(|| format!("there is no GPUClass {class}"))?;
        classes.extend((0..units).map(|_| class));
    }
    Ok(classes)
}

fn own_annotation(vm: &Value) -> Option<(&'static str, &str)> {
    naming(&vm["spec"]["template"]["metadata"]["annotations"])
}

/// The annotation that names claims or a claim set, with its value.
pub(super) fn naming(annotations: &Value) -> Option<(&'static str, &str)> {
    NAMING_ANNOTATIONS.into_iter().find_map(|key| Some((key, annotations[key].as_str()?)))
}

pub(super) fn key_of(object: &Value) -> Key {
    let text = |field: &str| object["metadata"][field].as_str().unwrap_or_default();
    Key::new(text("namespace"), text("name"))
}

fn command(resource: &str, key: &Key, patch: &Value) -> String {
    let (name, namespace, patch) = (&key.name, &key.namespace, quoted(&patch.to_string()));
    format!("kubectl patch {resource} {name} -n {namespace} --type=merge -p {patch}")
}

/// As one word of a POSIX shell. The patch repeats entries that a tenant wrote.
#[cfg(test)]
mod tests {
    #[test]
    fn a_tenants_text_stays_one_word_of_the_script() {
        let text = r#"{"name":"a'; echo b; '$(echo c)`echo d`\\"}"#;
        let script = format!("printf %s {}", super::quoted(text));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), text);
    }
}
