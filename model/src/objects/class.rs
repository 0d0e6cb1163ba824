//! GPUClass.

use std::time::Duration;

use gpuclaim_api::names::{CLASS_FINALIZER, MAX_UNITS};
use gpuclaim_api::{Mode, OnCordon, Queue, VirtualGPUOptions};
use serde::Deserialize;
use serde_json::{Value, json};

use super::claim::duration;
use super::meta::Wire;
use super::{Conditions, Labels, Meta, Name, Toleration};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Wire<WireSpec, WireStatus>")]
pub struct Class {
    pub meta: Meta,
    pub spec: ClassSpec,
    pub finalizers: Vec<Name>,
    pub free: Option<u64>,
    pub max_free_per_node: Option<u64>,
    pub queue: Option<Box<Queue>>,
    pub conditions: Conditions,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClassSpec {
    pub resource: Name,
    pub is_vgpu: bool,
    pub max_count: u64,
    pub stays_on_cordon: bool,
    pub selector: Labels,
    pub tolerations: Vec<Toleration>,
    pub default_idle: Option<Duration>,
    pub max_idle: Option<Duration>,
    pub vgpu_options: Option<VirtualGPUOptions>,
}

impl Class {
    pub fn name(&self) -> &Name {
        self.meta.name()
    }

    /// One unit, as an entry of a VMI's `gpus`.
    pub fn gpu_entry(&self, name: &str) -> Value {
        let mut entry = json!({"name": name, "deviceName": self.spec.resource});
        if let Some(options) = &self.spec.vgpu_options {
            entry["virtualGPUOptions"] = json!(options);
        }
        entry
    }

    pub fn is_protected(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == CLASS_FINALIZER)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireSpec {
    mode: Mode,
    max_count: Option<u64>,
    on_cordon: OnCordon,
    node_selector: Labels,
    tolerations: Vec<Toleration>,
    source: gpuclaim_api::ClassSource,
    default_release_after_idle: Option<Name>,
    max_release_after_idle: Option<Name>,
    #[serde(rename = "virtualGPUOptions")]
    virtual_gpu_options: Option<VirtualGPUOptions>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireStatus {
    free: Option<i64>,
    max_free_per_node: Option<i64>,
    queue: Option<Box<Queue>>,
    conditions: Conditions,
}

impl TryFrom<Wire<WireSpec, WireStatus>> for Class {
    type Error = &'static str;

    fn try_from(wire: Wire<WireSpec, WireStatus>) -> Result<Self, Self::Error> {
        let Wire { metadata, spec, status } = wire;
        let source = spec.source.device_plugin.ok_or("spec.source.devicePlugin is missing")?;
        let is_vgpu = spec.mode == Mode::Vgpu;
        let count = |written: Option<i64>| u64::try_from(written?).ok();
        Ok(Self {
            meta: metadata.versioned(),
            spec: ClassSpec {
                resource: source.resource_name.into(),
                is_vgpu,
                max_count: spec.max_count.unwrap_or(if is_vgpu { 1 } else { MAX_UNITS.into() }),
                stays_on_cordon: spec.on_cordon == OnCordon::Stay,
                selector: spec.node_selector,
                tolerations: spec.tolerations,
                default_idle: duration(spec.default_release_after_idle),
                max_idle: duration(spec.max_release_after_idle),
                vgpu_options: spec.virtual_gpu_options,
            },
            finalizers: metadata.finalizers,
            free: count(status.free),
            max_free_per_node: count(status.max_free_per_node),
            queue: status.queue,
            conditions: status.conditions,
        })
    }
}
