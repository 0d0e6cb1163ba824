//! What a launcher asks of its node.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::OWN_DEVICES;
use crate::object::{Object, thousandths};

const MEBIBYTE: i128 = 1 << 20;

/// The `resources` of the container that runs the guest.
pub fn of_compute(vmi: &Value) -> Value {
    let domain = vmi.at("/spec/domain");
    let mut devices = BTreeMap::<&str, u32>::new();
    let entries = domain.items("/devices/gpus").iter().chain(domain.items("/devices/hostDevices"));
    let claim = |entry: &Value| {
        Some(json!({"name": entry["claimName"].as_str()?, "request": entry["requestName"]}))
    };
    let claims: Vec<_> = entries.clone().filter_map(claim).collect();
    for name in entries.filter_map(|entry| entry["deviceName"].as_str()) {
        *devices.entry(name).or_default() += 1;
    }
    let topology = ["cores", "sockets", "threads"]
        .map(|level| domain["cpu"][level].as_u64().unwrap_or(1).clamp(1, 4096));
    let cpus = i128::from(topology.iter().product::<u64>());
    let sizes = ["/resources/requests/memory", "/memory/guest", "/resources/limits/memory"];
    let guest = sizes.iter().find_map(|size| thousandths(domain.at(size))).unwrap_or_default()
        / 1000
        / MEBIBYTE;
    // The launcher's own processes, page tables and vCPUs, and the gibibyte that VFIO locks.
    let overhead = 132
        + guest / 512
        + 8 * cpus
        + if devices.is_empty() && claims.is_empty() { 0 } else { 1024 };

    devices.extend(OWN_DEVICES.map(|name| (name, 1)));
    if domain.at("/launchSecurity/sev").is_object() {
        devices.insert("devices.kubevirt.io/sev", 1);
    }
    let mut limits: Map<_, _> =
        devices.iter().map(|(name, count)| ((*name).into(), json!(count.to_string()))).collect();
    let mut requests = limits.clone();
    requests.insert("cpu".into(), json!(format!("{}m", cpus * 100)));
    requests.insert("ephemeral-storage".into(), json!("50M"));
    // Whatever `domain.resources` names wins over the count of device entries.
    for (target, pointer) in
        [(&mut requests, "/resources/requests"), (&mut limits, "/resources/limits")]
    {
        target.extend(domain.entries(pointer).map(|(name, amount)| (name.clone(), amount.clone())));
    }
    let mebibytes = |amount: i128| json!(format!("{amount}Mi"));
    let mut memory = guest + overhead;
    if let Some(size) = domain.at("/memory/hugepages/pageSize").as_str() {
        memory = overhead;
        for target in [&mut requests, &mut limits] {
            target.insert(format!("hugepages-{size}"), mebibytes(guest));
        }
    }
    requests.insert("memory".into(), mebibytes(memory));
    if let Some(limit) = thousandths(domain.at("/resources/limits/memory")) {
        limits.insert("memory".into(), mebibytes(limit / 1000 / MEBIBYTE + overhead));
    }
    if domain.at("/cpu/dedicatedCpuPlacement") == true {
        // The CPU manager serves only pods whose limits equal their requests.
        for target in [&mut requests, &mut limits] {
            target.insert("cpu".into(), json!(cpus.to_string()));
            target.insert("memory".into(), mebibytes(memory));
        }
    }
    json!({"requests": requests, "limits": limits, "claims": (!claims.is_empty()).then_some(claims)})
}
