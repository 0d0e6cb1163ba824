//! `gpuclaim-agent inspect`: the inventory, for an engineer on the node. It needs no cluster.

use comfy_table::{Table, presets};
use gpuclaim_api::{Device, DeviceFunction, GPUNodeStatus};
use gpuclaim_model::Rules;
use gpuclaim_service::printable;

use crate::hardware::{BusError, Hardware};
use crate::inventory::{self, Facts, Memory};
use crate::{Sources, kubelet};

const COLUMNS: [&str; 11] = [
    "ADDRESS", "MODEL", "FUNCTION", "PROFILE", "DRIVER", "NUMA", "GROUP", "RESOURCE", "UNITS",
    "USED BY", "HEALTHY",
];

#[derive(Clone, Debug, clap::Args)]
#[group(id = "inspect")]
pub struct Args {
    /// The form of the inventory
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t = Format::Table)]
    output: Format,

    #[command(flatten)]
    sources: Sources,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    /// For people
    Table,
    /// As in a GPUNode's status
    Json,
}

/// The text to print. Without kubelet, it shows the hardware alone and warns on standard error.
pub async fn report(args: &Args) -> Result<String, BusError> {
    let hardware = Hardware::read(&args.sources.sysfs, &args.sources.procfs)?;
    let offers = kubelet::ask(&args.sources.pod_resources_socket).await.unwrap_or_else(|error| {
        eprintln!(
            "warning: resource names and users are left out: {}",
            printable(&error.to_string())
        );
        kubelet::Offers::new()
    });
    let facts = Facts {
        hardware: &hardware,
        offers: &offers,
        finished: &[],
        previous: &GPUNodeStatus::default(),
        rules: &Rules::default(),
    };
    let status = inventory::take(&facts, &mut Memory::default());
    Ok(match args.output {
        Format::Json => {
            let GPUNodeStatus { resource_names, devices, .. } = status;
            format!(
                "{:#}\n",
                serde_json::json!({"resourceNames": resource_names, "devices": devices})
            )
        }
        Format::Table => table(&status, hardware.functions.len()),
    })
}

fn table(status: &GPUNodeStatus, functions: usize) -> String {
    let mut lines = Vec::new();
    if status.devices.is_empty() {
        lines.push(format!("No NVIDIA, AMD or Intel GPU among {functions} PCI functions."));
    } else {
        let mut table = Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(COLUMNS)
            .add_rows(status.devices.iter().map(row));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        lines.extend(table.lines());
    }
    let problems = status.devices.iter().filter_map(|device| {
        device.problem.as_ref().map(|problem| format!("{}: {problem}", device.pci_address))
    });
    let untraced = (status.resource_names.iter())
        .filter(|name| {
            status.devices.iter().all(|device| device.resource_name.as_ref() != Some(name))
        })
        .map(|name| {
            format!("{name}: cannot be counted by card, so the node's allocatable stands in")
        });
    let notes: Vec<_> = problems.chain(untraced).collect();
    if !notes.is_empty() {
        lines.push(String::new());
    }
    lines.iter().chain(&notes).map(|line| format!("{}\n", printable(line.trim_end()))).collect()
}

fn row(device: &Device) -> [String; COLUMNS.len()] {
    let number = |number: Option<i32>| number.map(|number| number.to_string());
    let function = match device.function {
        DeviceFunction::Pf => format!("pf ({} vfs)", device.vfs.unwrap_or_default()),
        DeviceFunction::Vf => "vf".into(),
        DeviceFunction::Whole => "whole".into(),
    };
    let model = device.vendor.iter().chain(&device.model).cloned().collect::<Vec<_>>().join(" ");
    [
        Some(device.pci_address.clone()),
        Some(model).filter(|model| !model.is_empty()),
        Some(function),
        device.profile.clone(),
        device.driver.clone(),
        number(device.numa_node),
        number(device.iommu_group),
        device.resource_name.clone(),
        number(device.allocatable),
        device.used_by.as_ref().map(|user| format!("{}/{}", user.namespace, user.pod)),
        device.healthy.map(|is_healthy| if is_healthy { "yes" } else { "no" }.into()),
    ]
    .map(|cell| cell.map_or_else(|| "-".into(), |text| printable(&text).into_owned()))
}
