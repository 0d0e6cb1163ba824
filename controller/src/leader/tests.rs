//! Electors against one stored Lease that is swapped by version, as the API server does it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use http::{Method, Request, Response};
use kube::client::Body;
use serde_json::{Value, json};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

/// Nothing expires while a test runs.
const LASTING: Timing = Timing {
    lease: Duration::from_secs(280),
    term: Duration::from_secs(200),
    renew_every: Duration::from_millis(10),
    overdue_after: Duration::from_millis(10),
    look_every: Duration::from_millis(10),
    call_deadline: PATIENCE,
};

#[derive(Default)]
struct Store {
    lease: Value,
    version: u64,
    /// How many of the next writes are stored but answered with an error.
    lost_replies: u32,
    cut_off: Option<&'static str>,
}

impl Store {
    fn answer(
        &mut self,
        caller: &str,
        method: &Method,
        mut sent: Value,
    ) -> Result<Value, (u16, &'static str)> {
        if self.cut_off == Some(caller) {
            return Err((500, "InternalError"));
        }
        if method == Method::GET {
            return Some(self.lease.clone()).filter(Value::is_object).ok_or((404, "NotFound"));
        }
        if sent["metadata"]["resourceVersion"] != self.lease["metadata"]["resourceVersion"] {
            return Err((409, "Conflict"));
        }
        self.version += 1;
        sent["metadata"]["resourceVersion"] = self.version.to_string().into();
        self.lease = sent.clone();
        let is_lost = self.lost_replies > 0;
        self.lost_replies -= u32::from(is_lost);
        if is_lost { Err((504, "Timeout")) } else { Ok(sent) }
    }
}

fn elector(store: &Arc<Mutex<Store>>, identity: &'static str, timing: Timing) -> Elector {
    let store = Arc::clone(store);
    let server = tower::service_fn(move |request: Request<Body>| {
        let store = Arc::clone(&store);
        async move {
            let (head, body) = request.into_parts();
            let sent =
                serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
            let (code, body) = match store.lock().unwrap().answer(identity, &head.method, sent) {
                Ok(lease) => (200, lease),
                Err((code, reason)) => (code, json!({"code": code, "reason": reason})),
            };
            Ok::<_, Infallible>(
                Response::builder()
                    .status(code)
                    .body(Body::from(body.to_string().into_bytes()))
                    .unwrap(),
            )
        }
    });
    let mut elector = Elector::new(kube::Client::new(server, "ours"), "ours", identity);
    elector.leases.timing = timing;
    elector
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap()
}

async fn renewals(term: &Term, count: usize) {
    let mut deadline = term.deadline.clone();
    deadline.mark_unchanged();
    for _ in 0..count {
        soon(deadline.changed()).await.unwrap();
    }
}

#[tokio::test]
async fn a_rival_waits_until_the_lease_is_released() {
    let store = Arc::default();
    let term = soon(elector(&store, "a", LASTING).acquire()).await;
    let mut rival = elector(&store, "b", LASTING);
    let rival = tokio::spawn(async move { rival.acquire().await });
    renewals(&term, 10).await;
    assert!(!rival.is_finished());

    soon(term.release()).await;
    assert_eq!(term.deadline(), None);
    assert!(soon(rival).await.unwrap().deadline().is_some());
    assert_eq!(store.lock().unwrap().lease["spec"]["holderIdentity"], "b");
}

#[tokio::test]
async fn lost_replies_cost_neither_the_election_nor_the_term() {
    let store = Arc::new(Mutex::new(Store { lost_replies: 2, ..Store::default() }));
    let term = soon(elector(&store, "a", LASTING).acquire()).await;
    store.lock().unwrap().lost_replies = 3;
    renewals(&term, 3).await;
    assert!(term.deadline().is_some());
    assert_eq!(store.lock().unwrap().lease["spec"]["leaseTransitions"], 0);
}

#[tokio::test]
async fn writes_wait_while_a_renewal_is_overdue() {
    let store = Arc::default();
    let term = soon(elector(&store, "a", LASTING).acquire()).await;
    assert!(term.turn_to_write().now_or_never().is_some_and(|deadline| deadline.is_some()));
    store.lock().unwrap().cut_off = Some("a");
    soon(term.until_overdue_is(true)).await;
    assert_eq!(term.turn_to_write().now_or_never(), None);
    store.lock().unwrap().cut_off = None;
    assert!(soon(term.turn_to_write()).await.is_some());

    store.lock().unwrap().cut_off = Some("a");
    soon(term.until_overdue_is(true)).await;
    soon(term.release()).await;
    assert_eq!(soon(term.turn_to_write()).await, None);
}

#[tokio::test]
async fn a_lease_that_was_taken_ends_the_term_and_is_left_alone() {
    let store = Arc::default();
    let term = soon(elector(&store, "a", LASTING).acquire()).await;
    let theirs = json!({"metadata": {"resourceVersion": "other"}, "spec": {"holderIdentity": "b"}});
    store.lock().unwrap().lease = theirs.clone();
    soon(term.lost()).await;
    soon(term.release()).await;
    assert_eq!((term.deadline(), &store.lock().unwrap().lease), (None, &theirs));
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_a_rival_starts() {
    let store = Arc::default();
    let brief =
        Timing { lease: Duration::from_millis(600), term: Duration::from_millis(400), ..LASTING };
    let term = soon(elector(&store, "a", brief).acquire()).await;
    store.lock().unwrap().cut_off = Some("a");
    let _rival = soon(elector(&store, "b", brief).acquire()).await;
    assert_eq!(term.deadline(), None);
    soon(term.lost()).await;
}
