//! Reading and editing Kubernetes objects held as JSON. What is absent or of the wrong type reads as empty.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::kinds::{Key, Kind};

/// Amounts per resource name, in thousandths.
pub type Amounts = BTreeMap<String, i128>;

pub trait Object {
    /// The value at a JSON pointer, or null.
    fn at(&self, pointer: &str) -> &Value;

    /// The object with a JSON merge patch applied.
    fn with(self, patch: Value) -> Value;

    fn text(&self, pointer: &str) -> &str {
        self.at(pointer).as_str().unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.at(pointer).as_array().map_or(&[], Vec::as_slice)
    }

    fn entries(&self, pointer: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.at(pointer).as_object().into_iter().flatten()
    }

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn namespace(&self) -> &str {
        self.text("/metadata/namespace")
    }

    fn uid(&self) -> &str {
        self.text("/metadata/uid")
    }

    fn key(&self, kind: Kind) -> Key {
        kind.key(self.namespace(), self.name())
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.at("/metadata/labels")[key].as_str()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.at("/metadata/annotations")[key].as_str()
    }

    fn has_finalizer(&self, finalizer: &str) -> bool {
        self.items("/metadata/finalizers").iter().any(|name| name == finalizer)
    }

    fn is_deleting(&self) -> bool {
        !self.at("/metadata/deletionTimestamp").is_null()
    }

    /// The controller's owner reference, or null.
    fn controller(&self) -> &Value {
        self.items("/metadata/ownerReferences")
            .iter()
            .find(|owner| owner["controller"] == true)
            .unwrap_or(&Value::Null)
    }

    fn phase(&self) -> &str {
        self.text("/status/phase")
    }

    fn has_ended(&self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed")
    }

    /// The status condition of that type, or null.
    fn condition(&self, kind: &str) -> &Value {
        self.items("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == kind)
            .unwrap_or(&Value::Null)
    }

    fn is(&self, condition: &str) -> bool {
        self.condition(condition)["status"] == "True"
    }

    /// Where a pod is bound, or where a claim or a VMI is.
    fn node(&self) -> &str {
        self.at("/spec/nodeName").as_str().unwrap_or_else(|| self.text("/status/nodeName"))
    }

    /// A map of quantities, such as a node's allocatable.
    fn amounts(&self, pointer: &str) -> Amounts {
        self.entries(pointer)
            .filter_map(|(name, amount)| Some((name.clone(), thousandths(amount)?)))
            .collect()
    }
}

impl Object for Value {
    fn at(&self, pointer: &str) -> &Value {
        // `Value::pointer` allocates for every step, which shows in a debug build that serves thousands of pods.
        pointer.split('/').skip(1).fold(self, |value, step| match value {
            Value::Array(_) => step.parse::<usize>().map_or(&Value::Null, |index| &value[index]),
            _ => &value[step],
        })
    }

    fn with(mut self, patch: Value) -> Value {
        json_patch::merge(&mut self, &patch);
        self
    }
}

/// An object with nothing but its kind and name.
pub fn blank(key: &Key) -> Value {
    let namespace = (!key.namespace.is_empty()).then_some(&key.namespace);
    json!({"apiVersion": key.kind.api_version, "kind": key.kind.name})
        .with(json!({"metadata": {"name": key.name, "namespace": namespace}}))
}

/// An owner reference that makes `owner` the controller.
pub fn controlled_by(owner: &Value) -> Value {
    json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner.uid(),
        "controller": true, "blockOwnerDeletion": true,
    })
}

/// The present, in the API's format.
pub fn now() -> String {
    jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

/// What a pod needs of its node: its containers and sidecars, or its hungriest init step, plus overhead.
pub fn requests(pod: &Value) -> Amounts {
    fn add(mut sum: Amounts, more: &Amounts) -> Amounts {
        for (name, amount) in more {
            let total = sum.entry(name.clone()).or_default();
            *total = total.saturating_add(*amount);
        }
        sum
    }
    let mut sidecars = Amounts::new();
    let mut steps = Vec::new();
    for container in pod.items("/spec/initContainers") {
        let step = add(container.amounts("/resources/requests"), &sidecars);
        if container["restartPolicy"] == "Always" {
            sidecars = step;
        } else {
            steps.push(step);
        }
    }
    let containers = pod.items("/spec/containers").iter();
    let mut peak = containers
        .fold(sidecars, |sum, container| add(sum, &container.amounts("/resources/requests")));
    for (name, amount) in steps.into_iter().flatten() {
        let most = peak.entry(name).or_default();
        *most = amount.max(*most);
    }
    add(peak, &pod.amounts("/spec/overhead"))
}

/// A Kubernetes quantity in thousandths, to the precision of an `f64`.
pub fn thousandths(quantity: &Value) -> Option<i128> {
    let number = match quantity {
        Value::String(text) => text.parse().ok().or_else(|| {
            let (digits, suffix) = text.split_at(text.find(char::is_alphabetic)?);
            let position = |suffixes: &[&str]| {
                suffixes.iter().position(|known| *known == suffix).map(|at| at as i32)
            };
            let binary =
                position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|at| 1024f64.powi(at + 1));
            let decimal = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"])
                .map(|at| 1000f64.powi(at - 3));
            Some(digits.parse::<f64>().ok()? * binary.or(decimal)?)
        }),
        other => other.as_f64(),
    };
    number.filter(|number| number.is_finite()).map(|number| (number * 1000.0).round() as i128)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_read_in_every_notation() {
        for (quantity, expected) in [
            (json!(2), Some(2_000)),
            (json!("800m"), Some(800)),
            (json!("1Ki"), Some(1_024_000)),
            (json!("1.5k"), Some(1_500_000)),
            (json!("1e3"), Some(1_000_000)),
            (json!("many"), None),
            (json!("inf"), None),
            (json!([]), None),
        ] {
            assert_eq!(thousandths(&quantity), expected, "{quantity}");
        }
    }

    #[test]
    fn an_init_step_counts_beside_the_sidecars_before_it() {
        let asks = |cpu: u32| json!({"resources": {"requests": {"cpu": cpu}}});
        let sidecar = asks(1).with(json!({"restartPolicy": "Always"}));
        let pod = json!({"spec": {"initContainers": [sidecar, asks(5)], "containers": [asks(2), asks(2)]}});
        assert_eq!(requests(&pod)["cpu"], 6_000);
    }
}
