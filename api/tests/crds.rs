//! What every definition promises. The API server's verdict on the rules is in the scenarios.

use serde_json::Value;

fn undescribed(path: &str, schema: &Value, found: &mut Vec<String>) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        if property["description"].as_str().is_none_or(str::is_empty) && name != "metadata" {
            found.push(path.clone());
        }
        undescribed(&path, property, found);
        undescribed(&path, &property["items"], found);
    }
}

#[test]
fn every_kind_is_explained_kept_and_has_keyed_conditions() {
    for crd in gpuclaim_api::crds() {
        let crd = serde_json::to_value(crd).unwrap();
        let version = &crd["spec"]["versions"][0];
        let schema = &version["schema"]["openAPIV3Schema"];
        let mut missing = Vec::new();
        undescribed(crd["metadata"]["name"].as_str().unwrap(), schema, &mut missing);

        assert_eq!(missing, [""; 0]);
        assert_eq!(crd["metadata"]["annotations"]["helm.sh/resource-policy"], "keep");
        // Thousands of these would bury the rest in `kubectl get gpu`, and nothing acts on one.
        if crd["spec"]["names"]["kind"] == "GPUUsage" {
            assert!(crd["spec"]["names"]["categories"][0].is_null());
            continue;
        }
        assert_eq!(crd["spec"]["names"]["categories"][0], "gpu");
        assert!(version["subresources"]["status"].is_object());
        assert_eq!(
            schema["properties"]["status"]["properties"]["conditions"]["x-kubernetes-list-map-keys"]
                [0],
            "type"
        );
    }
}
