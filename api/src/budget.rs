//! GPUBudget: a limit on what a group of namespaces may hold.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube_derive::{CustomResource, KubeSchema};
use schemars::{Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// Which namespaces share the budget, and how much they may hold.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[kube(
    crates(kube_core = "::kube_core"),
    group = "gpu.cozystack.io",
    version = "v1alpha1",
    kind = "GPUBudget",
    doc = "A limit on the GPU units that a group of namespaces may hold together. A claim must fit every budget that contains its namespace.",
    status = "GPUBudgetStatus",
    category = "gpu",
    derive = "PartialEq",
    annotation("helm.sh/resource-policy", "keep"),
    printcolumn(name = "Limits", type_ = "string", json_path = ".spec.limits"),
    printcolumn(name = "Used", type_ = "string", json_path = ".status.used"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct GPUBudgetSpec {
    /// The namespaces that share this budget. An empty selector selects all.
    #[schemars(schema_with = "selector_schema")]
    pub namespace_selector: LabelSelector,

    /// The most units that they may hold, by class name, or as "total" for all classes together. A class with
    /// no key has no limit of its own. Lowering a limit takes nothing away.
    #[schemars(schema_with = "limits_schema")]
    pub limits: BTreeMap<String, i64>,

    /// The highest priority with which these namespaces' claims and pods queue for GPUs. A higher one counts as
    /// this. It does not limit whom the scheduler preempts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<i32>,
}

/// How much of a budget is taken.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[x_kube(crates(kube_core = "::kube_core"))]
#[serde(rename_all = "camelCase")]
pub struct GPUBudgetStatus {
    /// The units of Bound, Attached and Lost claims, under the keys of spec.limits.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub used: BTreeMap<String, i64>,

    /// Ready is False when the budget cannot be read or one of its keys names no class.
    #[x_kube(merge_strategy = ListMerge::Map(vec!["type".into()]))]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

/// Stricter than the built-in schema, which would store a selector that cannot be evaluated.
fn selector_schema(_: &mut SchemaGenerator) -> Schema {
    let requirement = json_schema!({
        "type": "object",
        "required": ["key", "operator"],
        "properties": {
            "key": { "type": "string", "minLength": 1, "maxLength": 317, "description": "The label's key." },
            "operator": {
                "type": "string",
                "enum": ["In", "NotIn", "Exists", "DoesNotExist"],
                "description": "How the label is compared with values.",
            },
            "values": {
                "type": "array",
                "items": { "type": "string", "maxLength": 63 },
                "description": "The values for In and NotIn.",
            },
        },
        "x-kubernetes-validations": [{
            "rule": "(self.operator == 'In' || self.operator == 'NotIn') == (has(self.values) && size(self.values) > 0)",
            "message": "give values for In and NotIn, and none for Exists and DoesNotExist",
        }],
    });
    json_schema!({
        "type": "object",
        "x-kubernetes-map-type": "atomic",
        "properties": {
            "matchLabels": {
                "type": "object",
                "additionalProperties": { "type": "string", "maxLength": 63 },
                "description": "Labels that a namespace must have.",
            },
            "matchExpressions": {
                "type": "array",
                "maxItems": 64,
                "items": requirement,
                "description": "Requirements that a namespace's labels must all meet.",
            },
        },
    })
}

fn limits_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "maxProperties": 256,
        "additionalProperties": { "type": "integer", "format": "int64", "minimum": 0 },
        "x-kubernetes-validations": [{
            "rule": "self.all(key, key.matches('^[a-z0-9][-a-z0-9]{0,62}$'))",
            "message": "each key is a class's name or 'total', with no prefix",
        }],
    })
}
