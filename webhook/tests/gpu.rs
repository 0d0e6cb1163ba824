//! The GPU hooks over real HTTPS. Their rules are tested in the model.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod cluster;
mod https;

use std::path::Path;

use cluster::{Cluster, RESOURCE};
use serde_json::{Value, json};

const GATE: &str = "gpu.cozystack.io/claims";

fn raw_pod_review() -> Value {
    let pod = json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [{"resources": {"limits": {RESOURCE: "1"}}}]}});
    serde_json::from_str(&https::review_of(pod)).unwrap()
}

#[test]
fn case_05_only_a_creation_is_judged_and_a_body_that_is_no_pod_is_a_bad_request() {
    let cluster = Cluster::start(None);
    for other in [
        json!({"operation": "UPDATE", "oldObject": raw_pod_review()["request"]["object"]}),
        json!({"operation": "DELETE"}),
        json!({"subResource": "binding"}),
    ] {
        let mut review = raw_pod_review();
        json_patch::merge(&mut review["request"], &other);
        for route in ["/mutate/pod", "/validate/pod"] {
            assert_eq!(
                cluster.review(route, &review).as_ref(),
                Ok(&review["request"]["object"]),
                "{other}"
            );
        }
    }
    let (status, body) =
        cluster.server.post("/mutate/pod", https::review_of(json!({"kind": "Secret"})));
    assert!(status == 400 && body.contains("not a Pod"), "{status} {body}");
    assert_eq!(
        cluster.review("/mutate/pod", &raw_pod_review()).unwrap()["spec"]["schedulingGates"][0]["name"],
        GATE
    );
}

#[test]
fn a_pod_of_seven_mebibytes_is_gated_whole() {
    let mut review = raw_pod_review();
    review["request"]["object"]["spec"]["padding"] = "x".repeat(7 << 20).into();
    let mut expected = review["request"]["object"].clone();
    expected["spec"]["schedulingGates"] = json!([{"name": GATE}]);
    assert!(Cluster::start(None).review("/mutate/pod", &review) == Ok(expected));
}

/// Reviews recorded from a real KubeVirt. They are not part of the repository, so this passes without them.
#[test]
fn recorded_reviews_get_the_right_answers() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/fixtures");
    if !folder.is_dir() {
        return println!("skipped: there are no recordings");
    }
    let recording = |name| -> Value {
        serde_json::from_slice(&std::fs::read(folder.join(format!("review-{name}.json"))).unwrap())
            .unwrap()
    };
    let idle = Cluster::start(None);

    let vmi = idle.review("/mutate/vmi", &recording("vmi")).unwrap();
    let entries =
        ["gpuclaim-0-0", "gpuclaim-0-1"].map(|name| json!({"name": name, "deviceName": RESOURCE}));
    assert_eq!(vmi["spec"]["domain"]["devices"]["gpus"], json!(entries));
    assert!(
        idle.review("/mutate/vmi", &recording("vmi-overridden-count"))
            .unwrap_err()
            .contains("spec.domain.resources")
    );
    assert!(
        idle.review("/mutate/pod", &recording("launcher-pod-overridden-count"))
            .unwrap_err()
            .contains("asks for 5")
    );

    let pod = idle.review("/mutate/pod", &recording("statefulset-pod")).unwrap();
    assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"], json!({RESOURCE: "2"}));
    assert_eq!(pod["spec"]["schedulingGates"], json!([{"name": GATE}]));

    for name in ["launcher-pod", "volume-binding-pod"] {
        let mut review = recording(name);
        let mut expected = review["request"]["object"].clone();
        expected["metadata"]["labels"]["gpu.cozystack.io/claim-reference"] = "true".into();
        let mut gated = expected.clone();
        gated["spec"]["schedulingGates"] = json!([{"name": GATE}]);
        assert_eq!(idle.review("/mutate/pod", &review), Ok(gated));

        let attached = Cluster::start(Some(&expected["metadata"]["ownerReferences"][0]));
        expected["metadata"]["annotations"]["gpu.cozystack.io/node"] = "n1".into();
        let required = &mut expected["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        required["nodeSelectorTerms"][0]["matchFields"] =
            json!([{"key": "metadata.name", "operator": "In", "values": ["n1"]}]);
        assert_eq!(attached.review("/mutate/pod", &review).as_ref(), Ok(&expected));
        review["request"]["object"] = expected.clone();
        for route in ["/mutate/pod", "/validate/pod"] {
            assert_eq!(attached.review(route, &review).as_ref(), Ok(&expected));
        }
    }
}
