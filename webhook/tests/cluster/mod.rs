//! The GPU hooks on the real server, in front of a cluster that has fixed objects.

#![allow(clippy::unwrap_used, reason = "test support")]

use std::convert::Infallible;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpuclaim_model::objects::Kind;
use gpuclaim_model::{Rules, admit};
use gpuclaim_service::watch::{Piece, Update};
use gpuclaim_webhook::gpu::Admission;
use gpuclaim_webhook::server::Hooks;
use serde_json::{Value, json};

use crate::https::TestServer;

pub const RESOURCE: &str = "nvidia.com/GH100_H100_SXM5_80GB";

pub struct Cluster {
    pub server: TestServer,
    /// The client's worker lives here.
    _runtime: tokio::runtime::Runtime,
}

impl Cluster {
    /// With two units of the claim `tenant-acme/train` on the node `n1`, attached to this VMI if one is given.
    pub fn start(vmi: Option<&Value>) -> Self {
        let labels = json!({"kubernetes.io/arch": "amd64", "kubevirt.io/schedulable": "true", "machine-type.node.kubevirt.io/q35": "true"});
        let attached_to = vmi.map(|owner| json!({"vmi": owner["name"], "uid": owner["uid"]}));
        let phase = if vmi.is_some() { "Attached" } else { "Bound" };
        let objects = [
            (
                Kind::Class,
                json!({"metadata": {"name": "h100"}, "spec": {"source": {"devicePlugin": {"resourceName": RESOURCE}}}}),
            ),
            (
                Kind::Node,
                json!({
                    "metadata": {"name": "n1", "labels": labels},
                    "status": {"allocatable": {RESOURCE: "8"}, "conditions": [{"type": "Ready", "status": "True"}]},
                }),
            ),
            (
                Kind::Claim,
                json!({
                    "metadata": {"namespace": "tenant-acme", "name": "train"},
                    "spec": {"className": "h100", "count": 2},
                    "status": {"phase": phase, "nodeName": "n1", "heldCount": 2, "attachedTo": attached_to},
                }),
            ),
        ];
        let listed = |kind: Kind| {
            let of_kind = objects.iter().filter(|(known, _)| *known == kind);
            let objects =
                of_kind.map(|(_, object)| kind.parse(&object.to_string()).unwrap()).collect();
            (kind, Piece::Update(Update::Listed { objects, unreadable: Vec::new() }))
        };
        let changes: Vec<_> = admit::kinds().into_iter().map(listed).collect();
        let api_server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let is_asked =
                |(kind, _): &&(Kind, Value)| request.uri().path().ends_with(kind.endpoint().plural);
            let items: Vec<_> = objects.iter().filter(is_asked).map(|(_, object)| object).collect();
            let body = kube::client::Body::from(json!({"items": items}).to_string().into_bytes());
            std::future::ready(Ok::<_, Infallible>(http::Response::new(body)))
        });
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let admission = runtime.block_on(async {
            let admission =
                Admission::new(kube::Client::new(api_server, "default"), Rules::default());
            admission.follow(futures::stream::iter([changes])).await;
            admission
        });
        Self { server: TestServer::start(admission.add_hooks(Hooks::default())), _runtime: runtime }
    }

    /// The review's object with the answer's patch applied, or the refusal.
    pub fn review(&self, route: &str, review: &Value) -> Result<Value, String> {
        let (status, body) = self.server.post(route, review.to_string());
        assert_eq!(status, 200, "{body}");
        let response = serde_json::from_str::<Value>(&body).unwrap()["response"].take();
        assert_eq!(response["uid"], review["request"]["uid"]);
        if response["allowed"] != true {
            return Err(response["status"]["message"].as_str().unwrap().into());
        }
        let mut object = review["request"]["object"].clone();
        if let Some(patch) = response["patch"].as_str() {
            let patch: json_patch::Patch =
                serde_json::from_slice(&BASE64_STANDARD.decode(patch).unwrap()).unwrap();
            json_patch::patch(&mut object, &patch).unwrap();
        }
        Ok(object)
    }
}
