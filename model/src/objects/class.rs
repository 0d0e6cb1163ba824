//! GPUClass.

use std::time::Duration;

use gpuclaim_api::names::{CLASS_FINALIZER, MAX_DRA_UNITS, MAX_UNITS};
use gpuclaim_api::{Mode, OnCordon, Queue, VirtualGPUOptions, WhenIdle};
use serde::Deserialize;
use serde_json::{Value, json};

use super::claim::duration;
use super::meta::Wire;
use super::slice::bare_key;
use super::{Conditions, Device, Labels, Meta, Name, Resources, Toleration};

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
    /// A DRA class has none of its own, and gets one that no pod can ask for. So both kinds are counted alike.
    pub resource: Name,
    pub dra: Option<DraSource>,
    pub is_vgpu: bool,
    pub max_count: u64,
    pub stays_on_cordon: bool,
    pub selector: Labels,
    pub tolerations: Vec<Toleration>,
    pub default_idle: Option<Duration>,
    pub max_idle: Option<Duration>,
    pub vgpu_options: Option<VirtualGPUOptions>,
    pub lends_by_default: bool,
    pub reclaim_grace: Duration,
    /// What a placeholder asks for with each unit, if the class has them.
    pub placeholder: Option<Resources>,
}

const DEFAULT_RECLAIM_GRACE: Duration = Duration::from_secs(30);
const DRA_RESOURCE_PREFIX: &str = "dra:";

pub(crate) fn is_dra_resource(resource: &str) -> bool {
    resource.starts_with(DRA_RESOURCE_PREFIX)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DraSource {
    pub driver: Name,
    pub device_class: Name,
    pub attributes: Vec<(Name, Name)>,
}

impl DraSource {
    pub fn selects(&self, device: &Device) -> bool {
        device.driver == self.driver
            && self.attributes.iter().all(|(key, value)| device.attribute(key) == Some(value))
    }
}

impl From<gpuclaim_api::DraSource> for DraSource {
    fn from(source: gpuclaim_api::DraSource) -> Self {
        let attribute = |(key, value): (&String, &String)| {
            (bare_key(key.into(), &source.driver), Name::shared(value))
        };
        Self {
            attributes: source.attributes.iter().map(attribute).collect(),
            driver: Name::shared(&source.driver),
            device_class: Name::shared(&source.device_class_name),
        }
    }
}

impl Class {
    pub fn is_dra(&self) -> bool {
        self.spec.dra.is_some()
    }

    pub fn name(&self) -> &Name {
        self.meta.name()
    }

    /// One unit, as an entry of a VMI's `gpus`. That of a DRA class is yet to get its claim and request.
    pub fn gpu_entry(&self, name: &str) -> Value {
        let mut entry = json!({"name": name});
        if !self.is_dra() {
            entry["deviceName"] = json!(self.spec.resource);
        }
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
    default_when_idle: WhenIdle,
    reclaim_grace: Option<Name>,
    placeholder: Option<WirePlaceholder>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WirePlaceholder {
    resources_per_unit: Resources,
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
        let (resource, dra, most) = match (spec.source.device_plugin, spec.source.dra) {
            (Some(plugin), _) => (plugin.resource_name, None, MAX_UNITS),
            (None, Some(dra)) => {
                (format!("{DRA_RESOURCE_PREFIX}{}", metadata.name), Some(dra.into()), MAX_DRA_UNITS)
            }
            (None, None) => return Err("spec.source has neither devicePlugin nor dra"),
        };
        let is_vgpu = spec.mode == Mode::Vgpu;
        let count = |written: Option<i64>| u64::try_from(written?).ok();
        Ok(Self {
            meta: metadata.versioned(),
            spec: ClassSpec {
                resource: resource.into(),
                dra,
                is_vgpu,
                max_count: spec.max_count.unwrap_or(if is_vgpu { 1 } else { most.into() }),
                stays_on_cordon: spec.on_cordon == OnCordon::Stay,
                selector: spec.node_selector,
                tolerations: spec.tolerations,
                default_idle: duration(spec.default_release_after_idle),
                max_idle: duration(spec.max_release_after_idle),
                vgpu_options: spec.virtual_gpu_options,
                lends_by_default: spec.default_when_idle == WhenIdle::Lend,
                reclaim_grace: duration(spec.reclaim_grace).unwrap_or(DEFAULT_RECLAIM_GRACE),
                placeholder: spec.placeholder.map(|it| it.resources_per_unit),
            },
            finalizers: metadata.finalizers,
            free: count(status.free),
            max_free_per_node: count(status.max_free_per_node),
            queue: status.queue,
            conditions: status.conditions,
        })
    }
}
