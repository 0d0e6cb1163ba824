//! The hooks of sticky placement: one sends a recreated pod back, the other validates a state.
//!
//! States are read live. From a cache, the successor of a stranded pod could get the record that was
//! dropped for its sake.

use std::sync::Arc;
use std::time::Duration;

use gpuclaim_api::persistent_pod_state::PersistentPodState;
use gpuclaim_model::sticky::{self, Place, WorkloadKinds};
use gpuclaim_service::retry::{CallError, within};
use gpuclaim_service::{Lenient, Service, lenient};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ListParams;
use kube::core::{ApiResource, DynamicObject};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::review::{Answer, BadRequest, Operation, Review};
use crate::server::Hooks;

/// Well inside the hook's timeout, so that the user gets our warning instead of silence.
const READ_DEADLINE: Duration = Duration::from_secs(3);

/// Adds nothing unless the feature is on.
pub fn add_hooks(hooks: Hooks, service: &Service) -> Hooks {
    let settings = &service.settings.persistent_pod_state;
    if !settings.enabled {
        return hooks;
    }
    let for_pods = Arc::new(Sticky { client: service.client.clone(), kinds: settings.kinds() });
    let for_states = Arc::clone(&for_pods);
    hooks
        .route("/mutate/sticky", move |review| Arc::clone(&for_pods).send_back(review))
        .route("/validate/persistentpodstate", move |review| {
            Arc::clone(&for_states).validate(review)
        })
}

struct Sticky {
    client: kube::Client,
    kinds: WorkloadKinds,
}

impl Sticky {
    async fn send_back(self: Arc<Self>, review: Review) -> Result<Answer, BadRequest> {
        if review.operation != Operation::Create || review.sub_resource.is_some() {
            return Ok(Answer::allow());
        }
        let pod: Pod = parse(&review.object, "Pod")?;
        let Some(place) = Place::of(&pod.metadata, &self.kinds) else { return Ok(Answer::allow()) };
        let states = match self.states(&review.namespace).await {
            Ok(states) => states,
            Err(error) => return Ok(unread(&error, "this pod may not return to where it ran")),
        };
        let patch: json_patch::Patch =
            parse(&sticky::inject(&pod, &place, &states).into(), "patch")?;
        let mut object = Arc::unwrap_or_clone(review.object);
        json_patch::patch(&mut object, &patch)
            .map_err(|error| BadRequest(format!("the pod cannot be patched: {error}")))?;
        Ok(Answer::change(object))
    }

    async fn validate(self: Arc<Self>, review: Review) -> Result<Answer, BadRequest> {
        // A state whose kind has left the settings must still be able to shed a finalizer.
        if review.object.is_null() || review.object["spec"] == review.old_object["spec"] {
            return Ok(Answer::allow());
        }
        let state = parse(&review.object, "PersistentPodState")?;
        let neighbours = self.states(&review.namespace).await;
        let faults =
            sticky::validate(&state, neighbours.as_deref().unwrap_or_default(), &self.kinds);
        Ok(match neighbours {
            _ if !faults.is_empty() => Answer::refuse(faults.join("; ")),
            Ok(_) => Answer::allow(),
            Err(error) => unread(&error, "check that this workload has no other"),
        })
    }

    async fn states(&self, namespace: &str) -> Result<Vec<PersistentPodState>, CallError> {
        if !sticky::is_object_name(namespace) {
            return Ok(Vec::new());
        }
        // Untyped, so that one state that cannot be read does not fail the list.
        let resource = ApiResource::erase::<PersistentPodState>(&());
        let api = Api::<Lenient<DynamicObject>>::namespaced_with(
            self.client.clone(),
            namespace,
            &resource,
        );
        let list = within(READ_DEADLINE, api.list(&ListParams::default())).await?;
        let typed = |state| parse(&json!(state), "PersistentPodState").ok();
        Ok(list.items.into_iter().filter_map(typed).collect())
    }
}

fn parse<T: DeserializeOwned>(object: &Value, kind: &str) -> Result<T, BadRequest> {
    lenient::parse(&object.to_string(), |json| serde_json::from_str(json))
        .map_err(|error| BadRequest(format!("the object is no {kind}: {:.300}", error.to_string())))
}

fn unread(error: &CallError, consequence: &str) -> Answer {
    tracing::warn!(cause = %error, "cannot list PersistentPodStates");
    Answer::allow()
        .with_warnings([format!("cannot list PersistentPodStates ({error}): {consequence}")])
}

#[cfg(test)]
mod tests {
    use kube::client::Body;

    use super::*;
    use crate::review::Verdict;

    /// The hooks, before an API server that answers every call with this.
    fn hooks(code: u16, body: Value) -> Arc<Sticky> {
        let answer = move |_| {
            std::future::ready(
                http::Response::builder()
                    .status(code)
                    .body(Body::from(body.to_string().into_bytes())),
            )
        };
        let client = kube::Client::new(tower::service_fn(answer), "default");
        Arc::new(Sticky { client, kinds: WorkloadKinds::default() })
    }

    fn listing(states: &[Value]) -> Arc<Sticky> {
        hooks(200, json!({"metadata": {}, "items": states}))
    }

    fn failing() -> Arc<Sticky> {
        hooks(500, json!({"code": 500, "message": "etcd is down"}))
    }

    fn state(name: &str, key: &str) -> Value {
        json!({
            "metadata": {"name": name, "managedFields": [{"time": "9999-12-31T00:00:00Z"}]},
            "spec": {
                "targetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db"},
                "requiredPersistentTopology": {"nodeTopologyKeys": [key]},
            },
            "status": {"observedGeneration": 1, "podStates": {"db-0": {"nodeTopologyLabels": {"rack": "7"}}}},
        })
    }

    fn creation(object: Value) -> Review {
        Review { namespace: "shop".into(), object: object.into(), ..Review::default() }
    }

    fn new_pod() -> Review {
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "u", "controller": true});
        creation(
            json!({"metadata": {"name": "db-0", "ownerReferences": [owner]}, "spec": {"containers": []}}),
        )
    }

    #[tokio::test]
    async fn a_pod_is_sent_back_on_create_only_whatever_else_the_namespace_holds() {
        let hooks = listing(&[json!({"metadata": {"name": "a"}, "spec": 1}), state("db", "rack")]);
        let answer = Arc::clone(&hooks).send_back(new_pod()).await.unwrap();
        let Verdict::Change(pod) = answer.verdict else { panic!("{answer:?}") };
        assert_eq!(pod["spec"]["nodeSelector"], json!({"rack": "7"}));
        let update = Review { operation: Operation::Update, ..new_pod() };
        assert_eq!(hooks.send_back(update).await, Ok(Answer::allow()));
    }

    #[tokio::test]
    async fn a_failed_read_lets_the_pod_start_with_a_warning() {
        let answer = failing().send_back(new_pod()).await.unwrap();
        assert_eq!(answer.verdict, Verdict::Allow);
        assert!(answer.warnings[0].contains("etcd is down"), "{answer:?}");
    }

    #[tokio::test]
    async fn a_body_of_another_kind_is_a_bad_request() {
        assert!(failing().send_back(creation(json!({"kind": "Node"}))).await.is_err());
        assert!(failing().validate(new_pod()).await.is_err());
    }

    #[tokio::test]
    async fn a_bad_key_is_refused_even_if_the_read_fails_but_not_when_the_spec_is_unchanged() {
        let bad = creation(state("db", "a rack"));
        assert!(matches!(
            failing().validate(bad.clone()).await.unwrap().verdict,
            Verdict::Refuse(_)
        ));
        let relabelled =
            Review { operation: Operation::Update, old_object: (*bad.object).clone(), ..bad };
        assert_eq!(failing().validate(relabelled).await, Ok(Answer::allow()));
    }
}
