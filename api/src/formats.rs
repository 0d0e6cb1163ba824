//! The formats of the fields that users type.
//!
//! They are rules and not the schema's `pattern`, whose error would show a user the regular expression.

use kube_core::Rule;

const LABEL: &str = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?";
const KEY_NAME: &str = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
const QUANTITY: &str = r"\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?";

fn matching(pattern: &str, advice: &str) -> Rule {
    Rule::new(format!("self.matches(r'^{pattern}$')")).message(advice)
}

pub(crate) fn class_name() -> Rule {
    matching(
        LABEL,
        "write a class's name in lower-case letters, digits and dashes, such as h100; `kubectl get gpuclasses` lists them",
    )
}

pub(crate) fn vm_name() -> Rule {
    matching(
        r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?",
        "write the VirtualMachine's name alone, in lower-case letters, digits, dashes and dots, such as trainer",
    )
}

pub(crate) fn duration() -> Rule {
    matching(
        crate::duration::PATTERN,
        "write whole numbers of up to 6 digits, each with the unit ms, s, m, h or d, such as 30m, 1h30m or 7d",
    )
}

pub(crate) fn time() -> Rule {
    Rule::new("!format.datetime().validate(self).hasValue()")
        .message("write a date, a time and its zone, such as 2030-01-31T18:00:00Z")
}

pub(crate) fn memory() -> Rule {
    Rule::new(format!("type(self) == int || self.matches(r'^{QUANTITY}$')"))
        .message("write a number and a unit with no B and no space, such as 80Gi")
}

pub(crate) fn resource_name() -> Rule {
    matching(
        &format!(r"{LABEL}(\.{LABEL})*/{KEY_NAME}"),
        "write the name that a node's allocatable shows, with its domain, such as nvidia.com/gpu",
    )
}

pub(crate) fn taint_key() -> Rule {
    matching(
        &format!(r"(({LABEL}(\.{LABEL})*/)?{KEY_NAME})?"),
        "write the taint's key alone, with no value or effect, such as nvidia.com/gpu",
    )
}

pub(crate) fn taint_value() -> Rule {
    matching(
        &format!("({KEY_NAME})?"),
        "write the taint's value alone, in letters, digits, dashes, dots and underscores, such as present",
    )
}

pub(crate) fn label_key() -> Rule {
    matching(
        &format!(r"({LABEL}(\.{LABEL})*/)?{KEY_NAME}"),
        "write the key of a node label alone, with no value, such as topology.kubernetes.io/zone",
    )
}

pub(crate) fn priority_class_name() -> Rule {
    Rule::new("!self.startsWith('system-') && self != 'gpuclaim-placeholder'")
.message("the system- classes and gpuclaim-placeholder are for the cluster's own pods: name another PriorityClass")
}

pub(crate) fn dra_name() -> Rule {
    matching(
        r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?",
        "write the name alone, in lower-case letters, digits, dashes and dots, such as gpu.nvidia.com",
    )
}

pub(crate) fn resources_per_unit(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let amount = Rule::new(format!("type(self) == int || self.matches(r'^{QUANTITY}$')"))
        .message("write a number and a unit with no B and no space, such as 500m or 120Gi");
    let keys = Rule::new(
        "self.all(key, key in ['cpu', 'memory', 'ephemeral-storage', 'hugepages-2Mi', 'hugepages-32Mi', 'hugepages-512Mi', 'hugepages-1Gi', 'hugepages-16Gi'])",
    )
    .message("name only cpu, memory, ephemeral-storage or hugepages, such as hugepages-1Gi: a placeholder asks for its GPUs by itself");
    let memory = Rule::new("!('memory' in self) || !isQuantity(string(self['memory'])) || quantity(string(self['memory'])).compareTo(quantity('1Mi')) >= 0 && quantity(string(self['memory'])).compareTo(quantity('1Pi')) <= 0")
        .message("memory must be between 1Mi and 1Pi: write a unit, such as 120Gi");
    let huge_pages = Rule::new(
        "'cpu' in self || 'memory' in self || self.all(key, !key.startsWith('hugepages-'))",
    )
    .message("a pod with hugepages must ask for cpu or memory too, so add one of those");
    schemars::json_schema!({
        "type": "object",
        "maxProperties": 8,
        "additionalProperties": {
            "x-kubernetes-int-or-string": true,
            "maxLength": 64,
            "minimum": 0,
            "x-kubernetes-validations": [amount],
        },
        "x-kubernetes-validations": [keys, memory, huge_pages],
    })
}
