//! The recorder, with mirrors that may be behind, before an API server that may fail.

use std::sync::{Arc, Mutex};

use futures::{StreamExt, future, stream};
use gpuclaim_model::sticky::{Place, Stage};
use gpuclaim_service::watch::{Identity, Update};
use http::{Method, Request, Response};
use kube::client::Body;
use serde_json::{Value, json};

use super::*;
use crate::leader::Elector;

const HOST: &str = "kubernetes.io/hostname";
const NODE: &str = "/api/v1/nodes/n1";
const NODES: &str = "/api/v1/nodes";
const WORKLOAD: &str = "/apis/apps/v1/namespaces/shop/statefulsets/db";
const WRITE: &str =
    "PUT /apis/apps.kruise.io/v1alpha1/namespaces/shop/persistentpodstates/db/status";
const DELETE: &str = "DELETE /api/v1/namespaces/shop/pods/db-0";

type Answer = (u16, Value);

/// What the mirrors show, beside the StatefulSet `db`.
struct Seen {
    has_record: bool,
    has_node: bool,
    has_workload: bool,
    stage: Stage,
}

impl Seen {
    fn waiting_for_a_deleted_node() -> Self {
        let stage = Stage::SentBack {
            by: "db".into(),
            node_selector: labels(),
            uid: "pod-uid".into(),
            resource_version: "7".into(),
        };
        Self { has_record: true, has_node: false, has_workload: true, stage }
    }

    fn running() -> Self {
        let stage =
            Stage::Ready { node: "n1".into(), annotations: [("ip".into(), "1".into())].into() };
        Self { has_record: true, has_node: true, has_workload: true, stage }
    }
}

fn labels() -> Labels {
    [(HOST.into(), "n1".into())].into()
}

fn stateful_set() -> Value {
    json!({"metadata": {"name": "db", "namespace": "shop", "uid": "db-uid"}, "spec": {"replicas": 1}})
}

fn gone(name: &str) -> Answer {
    (404, json!({"code": 404, "reason": "NotFound", "details": {"name": name}}))
}

fn failure(code: u16) -> Answer {
    (code, json!({"code": code, "message": "no"}))
}

fn list(items: &[Value]) -> Answer {
    (200, json!({"metadata": {}, "items": items}))
}

fn node() -> Value {
    json!({"metadata": {"name": "n1"}})
}

async fn fill<T: Clone + PartialEq + Send + Sync + 'static>(
    mirror: &Mirror<T>,
    namespace: Option<&str>,
    name: &str,
    value: Option<T>,
) {
    let identity = Identity { namespace: namespace.map(String::from), name: name.into() };
    let listed = Update::Listed { objects: vec![(identity, value)], unreadable: Vec::new() };
    mirror.follow(stream::iter([listed]).boxed()).count().await;
}

/// One pass. Returns its writes, events aside. Reads get `answers` by path, and otherwise the truth about a
/// cluster that has the StatefulSet and no node.
async fn writes(seen: Seen, answers: &[(&str, Answer)]) -> Vec<String> {
    let resource = json!({"name": "statefulsets", "singularName": "", "kind": "StatefulSet", "namespaced": true, "verbs": []});
    let version = json!({"groupVersion": "apps/v1", "version": "v1"});
    let usual = [
        (NODE, gone("n1")),
        (NODES, list(&[])),
        (WORKLOAD, (200, stateful_set())),
        ("/apis", (200, json!({"groups": [{"name": "apps", "versions": [version]}]}))),
        ("/apis/apps/v1", (200, json!({"groupVersion": "apps/v1", "resources": [resource]}))),
    ];
    let answers: BTreeMap<_, _> = usual
        .iter()
        .chain(answers)
        .map(|(path, answer)| (path.to_string(), answer.clone()))
        .collect();
    let written = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&written);
    let server = tower::service_fn(move |request: Request<Body>| {
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        future::ready(if method == Method::GET {
            let (code, body) = answers.get(&path).cloned().unwrap_or(failure(404));
            Response::builder().status(code).body(Body::from(body.to_string().into_bytes()))
        } else {
            if !path.contains("/leases") && !path.ends_with("/events") {
                log.lock().unwrap().push(format!("{method} {path}"));
            }
            Response::builder().body(request.into_body())
        })
    });
    let client = kube::Client::new(server, "default");
    let term = Elector::new(client.clone(), "default", "me").acquire().await;
    let calls = Calls { client, term };

    let kind = WorkloadKind::new("apps", "StatefulSet");
    let workloads = Workloads::new(kind.clone(), calls.clone());
    workloads.discover().await.unwrap();
    let set = stateful_set();
    let metadata = serde_json::from_value(set["metadata"].clone()).unwrap();
    let workload = Workload::of("apps/v1", "StatefulSet", &metadata, &set["spec"]).unwrap();
    let place = Place { target: workload.target.clone(), key: "db-0".into() };
    let member = Member { place, name: "db-0".into(), created: None, stage: seen.stage };
    let (pods, nodes) = (Mirror::default(), Mirror::default());
    fill(&workloads.mirror, Some("shop"), "db", seen.has_workload.then_some(workload)).await;
    fill(&pods, Some("shop"), "db-0", Some(member)).await;
    fill(&nodes, None, "n1", seen.has_node.then(labels)).await;

    let record =
        json!({"nodeName": "n1", "nodeTopologyLabels": labels(), "annotations": {"ip": "1"}});
    let state = json!({
        "metadata": {"name": "db", "namespace": "shop", "generation": 1},
        "spec": {
            "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db"},
            "requiredPersistentTopology": {"nodeTopologyKeys": [HOST]},
            "persistentPodAnnotations": [{"key": "ip"}],
        },
        "status": {"observedGeneration": 1, "podStates": if seen.has_record { json!({"db-0": record}) } else { json!({}) }},
    });
    let workloads_by_kind = [(kind, workloads)].into();
    let recorder = Recorder { calls, states: Mirror::default(), pods, nodes, workloads_by_kind };
    // Only what was sent matters: a failed pass is repeated.
    let _ =
        recorder.reconcile(serde_json::from_value(state).unwrap(), &mut Warnings::default()).await;
    written.lock().unwrap().clone()
}

#[tokio::test]
async fn nothing_is_written_when_nothing_changed() {
    assert_eq!(writes(Seen { has_record: false, ..Seen::running() }, &[]).await, [WRITE]);
    assert!(writes(Seen::running(), &[]).await.is_empty());
}

#[tokio::test]
async fn case_52_a_record_is_dropped_only_if_the_api_server_confirms_that_its_node_is_gone() {
    assert_eq!(writes(Seen::waiting_for_a_deleted_node(), &[]).await, [WRITE]);
    for doubt in [
        (NODE, failure(500)),
        (NODE, failure(404)),
        (NODE, (200, node())),
        (NODES, failure(429)),
        (NODES, list(&[node()])),
    ] {
        let written =
            writes(Seen::waiting_for_a_deleted_node(), std::slice::from_ref(&doubt)).await;
        assert!(written.is_empty(), "{doubt:?}: {written:?}");
    }
}

#[tokio::test]
async fn case_52_a_pod_is_deleted_only_if_no_node_fits_and_its_workload_is_there_to_replace_it() {
    let stranded = || Seen { has_record: false, ..Seen::waiting_for_a_deleted_node() };
    assert_eq!(writes(stranded(), &[]).await, [DELETE]);
    for doubt in [
        (NODES, failure(500)),
        (NODES, list(&[node()])),
        (WORKLOAD, failure(500)),
        (WORKLOAD, gone("db")),
    ] {
        let written = writes(stranded(), std::slice::from_ref(&doubt)).await;
        assert!(written.is_empty(), "{doubt:?}: {written:?}");
    }
}

#[tokio::test]
async fn records_go_with_their_workload_only_if_the_api_server_confirms_it() {
    let unseen = || Seen { has_workload: false, ..Seen::running() };
    assert_eq!(writes(unseen(), &[(WORKLOAD, gone("db"))]).await, [WRITE]);
    for doubt in [(200, stateful_set()), failure(500), failure(404)] {
        let written = writes(unseen(), &[(WORKLOAD, doubt.clone())]).await;
        assert!(written.is_empty(), "{doubt:?}: {written:?}");
    }
}
