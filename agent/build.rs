//! Cuts the PCI ID database down to the GPU vendors' device names; all of it would cost megabytes of memory.

#[path = "src/hardware/vendors.rs"]
mod vendors;

use std::error::Error;
use std::path::Path;

use pci_ids::{FromId, Vendor};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let known = vendors::VENDORS.iter().filter_map(|(id, _)| Vendor::from_id(*id));
    let mut models: Vec<_> = known
        .flat_map(|vendor| {
            vendor.devices().map(|device| ((vendor.id(), device.id()), device.name()))
        })
        .collect();
    models.sort_unstable();
    let file = Path::new(&std::env::var("OUT_DIR")?).join("models.rs");
    Ok(std::fs::write(file, format!("&{models:?}"))?)
}
