//! The watch against a server on loopback, whose every answer the test writes.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);
const LIST: &str = "limit=100";
const WATCH: &str = "watch=true";

/// Nothing is overdue or failing unless a test asks for it.
fn patient() -> Timing {
    Timing {
        page_deadline: PATIENCE,
        call_deadline: PATIENCE,
        watch_seconds: 200,
        failing_after: PATIENCE,
        steady_after: Duration::from_millis(20),
        first_pause: Duration::from_millis(1),
        longest_pause: Duration::from_millis(10),
        unserved_pause: Duration::from_millis(10),
        ..Timing::default()
    }
}

struct Bench {
    listener: TcpListener,
    updates: mpsc::UnboundedReceiver<Update<String>>,
}

struct Call {
    target: String,
    socket: TcpStream,
}

impl Bench {
    async fn start(timing: Timing, optional: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let mut config = kube::Config::new(url);
        config.default_retry = false;
        let client = kube::Client::try_from(config).unwrap();
        let source = Source {
            group: "example.io",
            version: "v1",
            plural: "things",
            optional,
            ..Source::default()
        };
        let parse = |json: &str| {
            let object: Value = serde_json::from_str(json).unwrap();
            object["metadata"]["name"]
                .as_str()
                .filter(|name| *name != "bad")
                .map(String::from)
                .ok_or("bad".into())
        };
        let (sender, updates) = mpsc::unbounded_channel();
        let stream = whole_lists(watch_with(timing, client, source, Box::new(parse)));
        tokio::spawn(stream.map(move |update| sender.send(update).is_ok()).all(std::future::ready));
        Self { listener, updates }
    }

    async fn expect(&self, part: &str) -> Call {
        let mut socket =
            BufReader::new(timeout(PATIENCE, self.listener.accept()).await.unwrap().unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(socket.read_line(&mut head).await.unwrap(), 0);
        }
        let target = head.split(' ').nth(1).unwrap().to_owned();
        assert!(target.contains(part), "expected {part}, got {target}");
        Call { target, socket: socket.into_inner() }
    }

    async fn update(&mut self) -> Update<String> {
        timeout(PATIENCE, self.updates.recv()).await.unwrap().unwrap()
    }

    /// Answers a list, which must be a consistent read, and sees it come out.
    async fn list(&mut self, names: &[&str]) {
        let call = self.expect(LIST).await;
        assert!(!call.target.contains("resourceVersion"), "{}", call.target);
        call.page(names, "").await;
        let objects = names.iter().map(|name| name.to_string()).collect();
        assert_eq!(self.update().await, Update::Listed { objects, unreadable: vec![] });
    }

    async fn confirm_unserved(&self) {
        self.expect("/readyz").await.answer(200, "", "ok").await;
        self.expect("/apis/example.io/v1").await.fail(404).await;
    }
}

impl Call {
    async fn answer(mut self, code: u16, headers: &str, body: &str) -> Self {
        let response = format!("HTTP/1.1 {code} X\r\nconnection: close\r\n{headers}\r\n{body}");
        self.socket.write_all(response.as_bytes()).await.unwrap();
        self
    }

    async fn fail(self, code: u16) {
        self.answer(code, "", "no").await;
    }

    async fn page(self, names: &[&str], next: &str) {
        let items: Vec<_> = names.iter().map(|name| object(name, "1")).collect();
        let page = json!({"metadata": {"resourceVersion": "10", "continue": next}, "items": items});
        self.answer(200, "", &page.to_string()).await;
    }

    async fn open(self) -> Self {
        self.answer(200, "", "").await
    }

    async fn send(&mut self, kind: &str, object: Value) {
        self.socket
            .write_all(format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n").as_bytes())
            .await
            .unwrap();
    }
}

fn object(name: &str, version: &str) -> Value {
    json!({"metadata": {"namespace": "team", "name": name, "resourceVersion": version}})
}

fn identity(name: &str) -> Identity {
    Identity { namespace: Some("team".into()), name: name.into() }
}

#[tokio::test]
async fn lists_in_pages_then_watches_and_skips_what_it_cannot_read() {
    let mut bench = Bench::start(patient(), false).await;
    bench.expect("/apis/example.io/v1/things?").await.page(&["a", "bad"], "more").await;
    bench.expect("continue=more").await.page(&["b"], "").await;
    let objects = vec!["a".into(), "b".into()];
    assert_eq!(bench.update().await, Update::Listed { objects, unreadable: vec![identity("bad")] });

    let mut watch = bench.expect("resourceVersion=10").await.open().await;
    watch.send("MODIFIED", object("bad", "11")).await;
    watch.send("ADDED", object("c", "12")).await;
    watch.send("DELETED", object("bad", "13")).await;
    assert_eq!(bench.update().await, Update::Applied("c".into()));
    assert_eq!(bench.update().await, Update::Deleted(identity("bad")));
    drop(watch);
    bench.expect("resourceVersion=13").await;
}

#[tokio::test]
async fn pages_have_fewer_objects_for_as_long_as_those_are_large() {
    let page = |name, bytes: usize| {
        let mut object = object(name, "1");
        object["spec"] = "x".repeat(bytes).into();
        json!({"metadata": {"resourceVersion": "10", "continue": format!("after-{name}")}, "items": [object]})
    };
    let mut bench = Bench::start(patient(), false).await;
    bench.expect(LIST).await.page(&["a"], "after-a").await;
    for limit in [100, 13, 2] {
        let mut call = bench.expect(&format!("limit={limit}&continue=after-a")).await.open().await;
        // The client hangs up before the end.
        let _ = call.socket.write_all(page("b", 4 << 20).to_string().as_bytes()).await;
    }
    bench
        .expect("limit=1&continue=after-a")
        .await
        .answer(200, "", &page("b", 4 << 20).to_string())
        .await;
    bench
        .expect("limit=1&continue=after-b")
        .await
        .answer(200, "", &page("c", 25_000).to_string())
        .await;
    bench.expect("limit=10&continue=after-c").await.page(&["d"], "").await;
    let objects = ["a", "b", "c", "d"].map(String::from).into();
    assert_eq!(bench.update().await, Update::Listed { objects, unreadable: vec![] });
}

#[tokio::test]
async fn a_list_that_breaks_off_leaves_nothing_behind() {
    let mut bench = Bench::start(patient(), false).await;
    bench.expect(LIST).await.page(&["gone"], "more").await;
    bench.expect("continue=more").await.fail(410).await;
    bench.list(&["a"]).await;
}

#[tokio::test]
async fn an_expired_version_or_a_garbled_event_leads_to_a_new_list() {
    let mut bench = Bench::start(patient(), false).await;
    bench.list(&["a"]).await;
    bench.expect(WATCH).await.fail(410).await;
    bench.list(&["b"]).await;
    bench.expect(WATCH).await.open().await.send("ERROR", json!({"code": 410})).await;
    bench.list(&["c"]).await;
    bench.expect(WATCH).await.open().await.send("ADDED", json!(7)).await;
    bench.list(&["d"]).await;
}

#[tokio::test]
async fn retry_after_is_respected() {
    let mut bench = Bench::start(patient(), false).await;
    let call = bench.expect(LIST).await;
    let refused_at = Instant::now();
    call.answer(429, "retry-after: 2\r\n", "slow down").await;
    bench.list(&[]).await;
    assert!(refused_at.elapsed() >= Duration::from_secs(2));
}

#[tokio::test]
async fn a_broken_watch_is_reported_and_resumes_where_it_was() {
    let mut bench =
        Bench::start(Timing { failing_after: Duration::from_secs(1), ..patient() }, false).await;
    bench.list(&["a"]).await;
    bench.expect(WATCH).await.fail(500).await;
    let retry = bench.expect("resourceVersion=10").await;
    assert!(matches!(bench.update().await, Update::Failing(_)));
    let _watch = retry.open().await;
    assert_eq!(bench.update().await, Update::Recovered);
}

/// A real API server accepts a watch from a version in its future, and then sends nothing.
#[tokio::test]
async fn after_an_outage_it_lists_again_since_etcd_may_have_been_restored() {
    let mut bench = Bench::start(patient(), false).await;
    bench.list(&["newer"]).await;
    drop(bench.expect(WATCH).await);
    bench.list(&["older"]).await;
    for gateway_error in [502, 503] {
        bench.expect(WATCH).await.fail(gateway_error).await;
        bench.list(&["oldest"]).await;
    }
}

#[tokio::test]
async fn a_silent_watch_is_reported_and_given_up() {
    let timing = Timing { watch_seconds: 1, slack: Duration::from_millis(10), ..patient() };
    let mut bench =
        Bench::start(Timing { failing_after: Duration::from_secs(5), ..timing }, false).await;
    bench.list(&["a"]).await;
    let _silent = bench.expect("timeoutSeconds=1&").await.open().await;
    assert_eq!(bench.update().await, Update::Failing("the watch went silent".into()));
    bench.list(&["b"]).await;
}

#[tokio::test]
async fn a_list_that_hangs_is_reported_and_sent_again() {
    let timing = Timing {
        page_deadline: Duration::from_secs(1),
        failing_after: Duration::ZERO,
        ..patient()
    };
    let mut bench = Bench::start(timing, false).await;
    let _hanging = bench.expect(LIST).await.answer(200, "", r#"{"items": ["#).await;
    assert_eq!(
        bench.update().await,
        Update::Failing("the API server did not answer a list in time".into())
    );
    bench.expect(LIST).await;
}

#[tokio::test]
async fn an_optional_kind_may_come_and_go() {
    let mut bench = Bench::start(patient(), true).await;
    bench.expect(LIST).await.fail(404).await;
    bench.confirm_unserved().await;
    assert_eq!(bench.update().await, Update::Unserved);
    bench.expect(LIST).await.fail(404).await;
    bench.list(&["a"]).await;
    bench.expect(WATCH).await.fail(404).await;
    bench.confirm_unserved().await;
    assert_eq!(bench.update().await, Update::Unserved);
    bench.list(&[]).await;
}

#[tokio::test]
async fn a_404_from_a_starting_server_is_not_believed() {
    let mut bench = Bench::start(patient(), true).await;
    bench.expect(LIST).await.fail(404).await;
    bench.expect("/readyz").await.fail(500).await;
    bench.expect(LIST).await.fail(404).await;
    bench.expect("/readyz").await.answer(200, "", "ok").await;
    let discovery = json!({"groupVersion": "example.io/v1", "resources": [{"name": "things"}]});
    bench.expect("/apis/example.io/v1").await.answer(200, "", &discovery.to_string()).await;
    bench.list(&["a"]).await;
}

#[tokio::test]
async fn a_missing_required_kind_is_a_failure() {
    let mut bench =
        Bench::start(Timing { failing_after: Duration::ZERO, ..patient() }, false).await;
    bench.expect(LIST).await.fail(404).await;
    assert_eq!(bench.update().await, Update::Failing("no (HTTP 404)".into()));
    bench.list(&[]).await;
}
