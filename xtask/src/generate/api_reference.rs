//! docs/api.md, from the CRDs' schemas.

use serde_json::Value;

const INTRODUCTION: &str = include_str!("api_introduction.md");

pub fn render(definitions: &[Value]) -> String {
    let mut page = INTRODUCTION.to_owned();
    for crd in definitions {
        let (spec, version) = (&crd["spec"], &crd["spec"]["versions"][0]);
        let schema = &version["schema"]["openAPIV3Schema"];
        let scope = if spec["scope"] == "Cluster" { "cluster-scoped" } else { "namespaced" };
        page += &format!(
            "\n## {}\n\n`{}/{}`, {scope}. {}\n",
            text(&spec["names"]["kind"]),
            text(&spec["group"]),
            text(&version["name"]),
            prose(&schema["description"]),
        );
        let selectable: Vec<_> = items(&version["selectableFields"])
            .map(|field| format!("`{}`", text(&field["jsonPath"]).trim_start_matches('.')))
            .collect();
        if !selectable.is_empty() {
            page += &format!("\nField selectors: {}.\n", selectable.join(", "));
        }

        let mut tables = Tables::default();
        tables.add("", schema);
        page += "\n| Field | Type | Limits | Meaning |\n|---|---|---|---|\n";
        page += &tables.fields;
        if !tables.rules.is_empty() {
            page += "\n| Checked on | The API server refuses with |\n|---|---|\n";
            page += &tables.rules;
        }
    }
    page
}

#[derive(Default)]
struct Tables {
    fields: String,
    rules: String,
}

impl Tables {
    fn add(&mut self, path: &str, schema: &Value) {
        for rule in items(&schema["x-kubernetes-validations"]) {
            let subject = if path.is_empty() { "the object".into() } else { format!("`{path}`") };
            let message = rule.get("message").unwrap_or(&rule["rule"]);
            self.rules += &format!("| {subject} | {} |\n", prose(message));
        }
        // These are Kubernetes' usual conditions.
        if schema["items"].is_object() && !path.ends_with(".conditions") {
            self.add(&format!("{path}[]"), &schema["items"]);
        }
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let inner = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
            if !path.is_empty() {
                let required = items(&schema["required"]).any(|required| required == name);
                let limits = required.then(|| "required".into()).into_iter().chain(limits(field));
                let (kind, limits) = (type_of(field), limits.collect::<Vec<_>>().join("; "));
                let meaning = prose(&field["description"]);
                self.fields += &format!("| `{inner}` | {kind} | {limits} | {meaning} |\n");
            }
            self.add(&inner, field);
        }
    }
}

fn type_of(schema: &Value) -> String {
    match text(&schema["type"]) {
        "array" => format!("list of {}", type_of(&schema["items"])),
        "object" if schema["additionalProperties"].is_object() => {
            format!("map of {}", type_of(&schema["additionalProperties"]))
        }
        "string" if schema["format"] == "date-time" => "time".into(),
        "" if schema["x-kubernetes-int-or-string"] == true => "integer or string".into(),
        other => other.into(),
    }
}

fn limits(schema: &Value) -> Vec<String> {
    let code =
        |value: &Value| format!("`{}`", value.as_str().map_or(value.to_string(), Into::into));
    let choices: Vec<_> = items(&schema["enum"]).filter(|it| !it.is_null()).map(code).collect();
    let mut limits: Vec<_> =
        (!choices.is_empty()).then(|| choices.join(", ")).into_iter().collect();
    for (least, most, unit) in [
        ("minimum", "maximum", ""),
        ("minLength", "maxLength", " characters"),
        ("minItems", "maxItems", " items"),
        ("minProperties", "maxProperties", " keys"),
    ] {
        limits.extend(match (schema[least].as_f64(), schema[most].as_f64()) {
            (Some(least), Some(most)) => Some(format!("{least} to {most}{unit}")),
            (Some(least), None) => Some(format!("{least} or more{unit}")),
            (None, Some(most)) => Some(format!("up to {most}{unit}")),
            (None, None) => None,
        });
    }
    limits.extend(schema.get("default").map(|value| format!("default {}", code(value))));
    limits
}

/// On one line, and safe in a table. Outside code, `<name>` would vanish as an HTML tag.
fn prose(value: &Value) -> String {
    let line = text(value).split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|");
    let escape = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('<', "&lt;"),
        _ => part.to_owned(),
    };
    line.split('`').enumerate().map(escape).collect::<Vec<_>>().join("`")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nested_fields_get_a_row_each_with_their_limits() {
        let count = json!({
            "type": "integer", "minimum": 1.0, "maximum": 8.0, "default": 1,
            "description": "a|b,\nas <n> or `<n>`",
        });
        let item = json!({"type": "object", "required": ["count"], "properties": {"count": count}});
        let list = json!({
            "type": "array", "maxItems": 4, "items": item,
            "x-kubernetes-validations": [{"rule": "false", "message": "never"}],
        });
        let mut tables = Tables::default();
        tables.add("", &json!({"properties": {"spec": {"properties": {"parts": list}}}}));

        assert_eq!(
            tables.fields,
            "| `spec.parts` | list of object | up to 4 items |  |\n\
             | `spec.parts[].count` | integer | required; 1 to 8; default `1` | a\\|b, as &lt;n> or `<n>` |\n"
        );
        assert_eq!(tables.rules, "| `spec.parts` | never |\n");
    }
}
