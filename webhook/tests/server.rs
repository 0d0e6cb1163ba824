//! The server's own behaviour, over real HTTPS, with small hooks.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod https;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use gpuclaim_service::CancellationToken;
use gpuclaim_webhook::review::{Answer, BadRequest, Review};
use gpuclaim_webhook::server::{Hooks, MAX_BODY_BYTES};
use gpuclaim_webhook::tls::Folder;
use https::{PATIENCE, TestServer, new_pair, review_of};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

fn start() -> TestServer {
    let label = async |review: Review| {
        let mut changed = (*review.object).clone();
        let object = changed.as_object_mut().ok_or_else(|| BadRequest("this is no pod".into()))?;
        object.insert("seen".into(), true.into());
        Ok(Answer::change(changed))
    };
    let refuse = async |_| Ok(Answer::refuse("no").with_warnings(["two\nlines".into()]));
    TestServer::start(Hooks::default().route("/label", label).route("/refuse", refuse))
}

fn response(server: &TestServer, route: &str, object: Value) -> Value {
    let (status, body) = server.post(route, review_of(object));
    assert_eq!(status, 200, "{body}");
    let review: Value = serde_json::from_str(&body).unwrap();
    assert_eq!(
        (&review["apiVersion"], &review["kind"]),
        (&json!("admission.k8s.io/v1"), &json!("AdmissionReview"))
    );
    review["response"].clone()
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn answers_carry_a_patch_only_when_the_object_changed() {
    let server = start();
    let patch =
        BASE64_STANDARD.encode(json!([{"op": "add", "path": "/seen", "value": true}]).to_string());
    assert_eq!(
        response(&server, "/label", json!({"unknown": 1})),
        json!({"uid": "u1", "allowed": true, "patchType": "JSONPatch", "patch": patch})
    );
    assert_eq!(
        response(&server, "/label", json!({"seen": true})),
        json!({"uid": "u1", "allowed": true})
    );
    let status = json!({"code": 403, "reason": "Forbidden", "message": "no"});
    assert_eq!(
        response(&server, "/refuse", json!({})),
        json!({"uid": "u1", "allowed": false, "status": status, "warnings": [r"two\nlines"]})
    );
}

#[test]
fn a_malformed_review_gets_a_clear_400_and_the_server_goes_on() {
    let server = start();
    for (body, cause) in [
        (String::new(), "EOF while parsing"),
        (
            r#"{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}"#.into(),
            "missing field `request`",
        ),
        (
            review_of(json!({})).replace("/v1", "/v1beta1"),
            "it says that it is admission.k8s.io/v1beta1",
        ),
        (review_of(json!(7)), "this is no pod"),
    ] {
        let (status, message) = server.post("/label", body);
        assert!(status == 400 && message.contains(cause), "{status} {message}");
    }
    assert_eq!(server.post("/other", ""), (404, "no hook has this route\n".into()));
    assert_eq!(response(&server, "/label", json!({}))["allowed"], true);
}

#[test]
fn a_review_of_7_mib_is_served() {
    assert_eq!(
        response(&start(), "/label", json!({"padding": "x".repeat(7 << 20)}))["patchType"],
        "JSONPatch"
    );
}

#[test]
fn a_body_over_8_mib_is_refused_before_it_ends() {
    let server = start();
    let too_long = MAX_BODY_BYTES + 1;
    let announced = format!("content-length: {too_long}\r\n\r\n");
    let streamed =
        format!("transfer-encoding: chunked\r\n\r\n{too_long:x}\r\n{}", "x".repeat(too_long));
    for rest in [announced, streamed] {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(server.certificate.as_bytes()).unwrap()).unwrap();
        let config =
            rustls::ClientConfig::builder_with_provider(gpuclaim_webhook::tls::provider().into());
        let config =
            config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let client = rustls::ClientConnection::new(
            config.with_no_client_auth().into(),
            server.address.ip().into(),
        );
        let socket = TcpStream::connect(server.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut stream = BufReader::new(rustls::StreamOwned::new(client.unwrap(), socket));
        write!(stream.get_mut(), "POST /label HTTP/1.1\r\nhost: test\r\n{rest}").unwrap();
        let mut status = String::new();
        stream.read_line(&mut status).unwrap();
        assert!(status.starts_with("HTTP/1.1 413"), "{status}");
    }
    assert_eq!(response(&server, "/label", json!({}))["allowed"], true);
}

#[test]
fn a_review_in_flight_at_shutdown_is_answered() {
    let (entered, has_entered) = mpsc::channel();
    let go_on = CancellationToken::new();
    let gate = go_on.clone();
    let server = TestServer::start(Hooks::default().route("/slow", move |_| {
        entered.send(()).unwrap();
        let gate = gate.clone();
        async move {
            gate.cancelled().await;
            Ok(Answer::allow())
        }
    }));
    std::thread::scope(|scope| {
        let call = scope.spawn(|| response(&server, "/slow", json!({})));
        has_entered.recv_timeout(PATIENCE).unwrap();
        server.shutdown.cancel();
        wait_until(|| TcpStream::connect(server.address).is_err());
        go_on.cancel();
        assert_eq!(call.join().unwrap()["allowed"], true);
    });
}

#[test]
fn certificates_rotate_under_load_with_no_failed_call() {
    let server = start();
    let [old, new, newest] = [new_pair(), new_pair(), new_pair()];
    let files = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(files.path().join(name), text).unwrap();
    write("tls.crt", &old.0);
    write("tls.key", &old.1);
    let mut folder = Folder::load(files.path(), server.certificates.clone()).unwrap();

    let body = review_of(json!({}));
    let serves = |pair: &(String, String)| {
        server.post_trusting(&[&pair.0], "/label", body.as_bytes()).is_ok()
    };
    let (calls, failures, is_done) =
        (AtomicUsize::new(0), AtomicUsize::new(0), AtomicBool::new(false));
    let deadline = Instant::now() + PATIENCE;
    let load = || {
        while !is_done.load(SeqCst) && Instant::now() < deadline {
            let answer =
                server.post_trusting(&[&old.0, &new.0, &newest.0], "/label", body.as_bytes());
            failures.fetch_add(usize::from(!matches!(answer, Ok((200, _)))), SeqCst);
            calls.fetch_add(1, SeqCst);
        }
    };
    let some_calls = || {
        let before = calls.load(SeqCst);
        wait_until(|| calls.load(SeqCst) > before + 10);
    };
    std::thread::scope(|scope| {
        scope.spawn(load);
        scope.spawn(load);
        for (name, text, cause) in [
            ("tls.crt", "", "none was found"),
            ("tls.crt", &new.0[..200], "tls.crt does not hold a complete PEM certificate"),
            ("tls.crt", &new.0, "tls.key does not fit tls.crt"),
            ("tls.key", &new.1[..100], "tls.key does not hold a complete PEM private key"),
        ] {
            write(name, text);
            let error = folder.reload().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            some_calls();
            assert!(serves(&old));
        }
        write("tls.key", &new.1);
        folder.reload().unwrap();
        assert!(serves(&new) && !serves(&old));

        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.spawn(folder.follow());
        write("tls.key", &newest.1);
        write("tls.crt", &newest.0);
        wait_until(|| serves(&newest));
        some_calls();
        is_done.store(true, SeqCst);
    });
    assert_eq!(failures.load(SeqCst), 0, "of {calls:?} calls");
}
