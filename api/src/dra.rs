//! The fields for GPUs that come from a DRA driver.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube_derive::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::formats;

/// Devices in the ResourceSlices of a DRA driver.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct DraSource {
    /// The driver's name, such as gpu.nvidia.com. It must be in the setting draDrivers.
    #[schemars(length(min = 1, max = 63))]
    #[x_kube(validation = formats::dra_name())]
    pub driver: String,

    /// The DeviceClass whose config the devices get, and whose quota they count against. Its selectors are not
    /// evaluated: say in attributes which devices are meant.
    #[schemars(length(min = 1, max = 253))]
    #[x_kube(validation = formats::dra_name())]
    pub device_class_name: String,

    /// Attributes that a device must all have, such as type: vfio. A key with no domain is in the driver's. Write
    /// numbers and booleans in quotes. Empty selects all devices of the driver.
    #[schemars(extend("maxProperties" = 32))]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
}

/// One DRA device that a claim holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct HeldDevice {
    /// Its pool in the driver's ResourceSlices.
    pub pool: String,

    /// Its name in that pool. A driver may give it another after a reboot.
    pub device: String,

    /// Its UUID, if the driver publishes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,

    /// The PCI address of its card, if the driver publishes one.
    #[serde(rename = "pciBusID", skip_serializing_if = "Option::is_none")]
    pub pci_bus_id: Option<String>,
}

/// One DRA device that only gpuclaim's controller may allocate.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReservedDevice {
    /// Its driver.
    pub driver: String,

    /// Its pool.
    pub pool: String,

    /// Its name in that pool.
    pub device: String,

    /// The UID of the GPUClaim that it is reserved for.
    #[serde(rename = "claimUID")]
    pub claim_uid: String,

    /// Set if the claim holds another device, of this name, that cannot be used beside this one. The fields below
    /// are then absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub conflict_of: Option<String>,

    /// The claim's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_namespace: Option<String>,

    /// The claim's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim_name: Option<String>,

    /// The device's UUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,

    /// The PCI address of its card.
    #[serde(rename = "pciBusID", skip_serializing_if = "Option::is_none")]
    pub pci_bus_id: Option<String>,

    /// When it was reserved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,

    /// Tells this reservation from earlier ones of the same device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial: Option<String>,
}
