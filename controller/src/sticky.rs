//! Sticky placement: records where the pods of a workload run, and makes the states that workloads ask for.
//!
//! The rules are in `gpuclaim_model::sticky`. Nothing here is started unless the feature is on.

mod generator;
mod recorder;
mod workloads;

use std::collections::BTreeMap;

use futures::channel::mpsc;
use futures::{Stream, StreamExt, future, stream};
use gpuclaim_api::persistent_pod_state::PersistentPodState;
use gpuclaim_model::sticky::{Member, Target};
use gpuclaim_service::settings::PersistentPodStateSettings;
use gpuclaim_service::watch::{Identity, Source};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::core::PartialObjectMeta;

use self::generator::Generator;
use self::recorder::Recorder;
use self::workloads::Workloads;
use crate::leader::Term;
use crate::reconciler::{self, Calls, Change, Mirror, Wake, entries};

/// Does the work until it is dropped, which the caller does when `term` ends.
/// With the feature off it only waits.
pub async fn run(client: kube::Client, term: Term, settings: &PersistentPodStateSettings) {
    if !settings.enabled {
        return future::pending().await;
    }
    let kinds = settings.kinds();
    let calls = Calls { client, term };
    let (states, pods, nodes) = (Mirror::default(), Mirror::default(), Mirror::default());
    let (mut recorder_wakes, mut generators, mut generator_inboxes) =
        (Vec::new(), Vec::new(), Vec::new());
    let mut workloads_by_kind = BTreeMap::new();

    for kind in kinds.all() {
        let workloads = Workloads::new(kind.clone(), calls.clone());
        let (inbox, wakes) = mpsc::unbounded();
        generator_inboxes.push(inbox.clone());
        let changes = workloads
            .follow()
            .inspect(move |change| drop(inbox.unbounded_send(change.clone().into())));
        recorder_wakes.push(states_of(&states, changes, |workload| &workload.target));
        let generator = Generator {
            calls: calls.clone(),
            workloads: workloads.mirror.clone(),
            states: states.clone(),
        };
        generators.push(reconciler::run(generator, vec![wakes.boxed()]));
        workloads_by_kind.insert(kind, workloads);
    }

    let source = Source {
        group: "apps.kruise.io",
        version: "v1alpha1",
        plural: "persistentpodstates",
        ..Source::default()
    };
    let state_changes =
        states.follow(entries(&calls.client, source, Some)).inspect(move |change| {
            for wake in workloads_affected_by(change) {
                generator_inboxes.iter().for_each(|inbox| drop(inbox.unbounded_send(wake.clone())));
            }
        });
    let core = |plural| Source { version: "v1", plural, ..Source::default() };
    let pod_changes =
        pods.follow(entries(&calls.client, core("pods"), move |pod: Pod| Member::of(pod, &kinds)));
    let node_labels =
        |node: PartialObjectMeta<Node>| Some(node.metadata.labels.unwrap_or_default());
    let node_changes = nodes.follow(entries(&calls.client, core("nodes"), node_labels));
    recorder_wakes.extend([
        state_changes.map(Wake::from).boxed(),
        states_of(&states, pod_changes, |member| &member.place.target),
        node_changes.map(|_| Wake::All).boxed(),
    ]);

    let recorder = Recorder { calls, states, pods, nodes, workloads_by_kind };
    future::join(reconciler::run(recorder, recorder_wakes), future::join_all(generators)).await;
}

/// Wakes the states of the workloads that changed objects belong to.
fn states_of<T: Send + 'static>(
    states: &Mirror<PersistentPodState>,
    changes: impl Stream<Item = Change<T>> + Send + 'static,
    target: fn(&T) -> &Target,
) -> stream::BoxStream<'static, Wake> {
    let states = states.clone();
    let wakes = move |change| {
        let Change::One { identity, values } = change else { return vec![Wake::All] };
        let view = states.view();
        let neighbours = view.within(identity.namespace.as_deref()).iter();
        neighbours
            .filter(|(_, state)| values.iter().any(|value| target(value).has(state)))
            .map(|(name, _)| Wake::One(Identity { name: name.clone(), ..identity.clone() }))
            .collect()
    };
    changes.map(wakes).flat_map(stream::iter).boxed()
}

/// A state matters to the workload that it is about, and to one whose name it has.
fn workloads_affected_by(change: &Change<PersistentPodState>) -> Vec<Wake> {
    let Change::One { identity, values } = change else { return vec![Wake::All] };
    let names = values.iter().map(|state| &state.spec.target_ref.name).chain([&identity.name]);
    names.map(|name| Wake::One(Identity { name: name.clone(), ..identity.clone() })).collect()
}

#[cfg(test)]
mod tests {
    use http::{Method, Request, Response};
    use kube::client::Body;

    use super::*;
    use crate::leader::Elector;

    /// A leader's work, and the paths that it asks for, beside its Lease, of an API server that has nothing.
    async fn start(enabled: bool) -> (impl Future<Output = ()>, impl Stream<Item = String>) {
        let (asked, paths) = mpsc::unbounded();
        let server = tower::service_fn(move |request: Request<Body>| {
            let _ = asked.unbounded_send(request.uri().path().to_owned());
            let not_found = br#"{"code": 404, "reason": "NotFound"}"#.to_vec();
            future::ready(match *request.method() {
                Method::GET => Response::builder().status(404).body(Body::from(not_found)),
                _ => Response::builder().body(request.into_body()),
            })
        });
        let client = kube::Client::new(server, "default");
        let term = Elector::new(client.clone(), "default", "me").acquire().await;
        let settings = PersistentPodStateSettings { enabled, workloads: Vec::new() };
        let work = async move { run(client, term, &settings).await };
        (work, paths.filter(|path| future::ready(!path.contains("/leases"))))
    }

    #[tokio::test]
    async fn nothing_is_watched_while_the_feature_is_off() {
        let ((off, mut asked_while_off), (on, asked_while_on)) =
            (start(false).await, start(true).await);
        // By the second try of the one, the other has had time for its first.
        let mut retries = asked_while_on
            .filter(|path| future::ready(path.ends_with("/persistentpodstates")))
            .skip(1);
        tokio::select! {
            biased;
            path = asked_while_off.next() => panic!("it asked for {path:?}"),
            () = off => panic!("the work ended before its term"),
            () = on => panic!("the work ended before its term"),
            retry = retries.next() => assert!(retry.is_some()),
        }
    }
}
