//! A panic on any task ends a service's process.

use std::net::TcpListener;
use std::process::Command;

use clap::Parser;
use gpuclaim_service::Service;
use serde_json::json;

const KUBECONFIG: &str = "PANIC_TEST_KUBECONFIG";

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    service: gpuclaim_service::Args,
}

/// The test runs itself again as a child process, which is the service.
#[tokio::test]
async fn a_task_that_panics_ends_the_process() {
    if let Ok(kubeconfig) = std::env::var(KUBECONFIG) {
        let flags =
            Flags::parse_from(["", "--probe-address=127.0.0.1:0", "--kubeconfig", &kubeconfig]);
        let _service = Service::start("test", &flags.service).await.unwrap();
        let _ = tokio::spawn(async { panic!("a broken invariant") }).await;
        return;
    }
    let (server, folder) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", server.local_addr().unwrap())}}],
    });
    let file = folder.path().join("kubeconfig");
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.arg("--nocapture").env_clear().env(KUBECONFIG, file).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(70), "{log}");
    assert!(log.contains("panicked at") && log.contains("a broken invariant"), "{log}");
}
