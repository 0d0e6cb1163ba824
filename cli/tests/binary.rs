//! What the plugin does with no cluster. With one, see the scenarios in `xtask/e2e`.

use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

fn plugin(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-gpu"));
    command.args(args).env_clear().env("KUBECONFIG", "/absent/kubeconfig");
    command
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn complete(words: &[&str]) -> Vec<String> {
    let mut completer = Command::new(env!("CARGO_BIN_EXE_kubectl_complete-gpu"));
    completer.args(words).env_clear().env("KUBECONFIG", "/absent/kubeconfig");
    text(&completer.output().expect("it runs").stdout).lines().map(String::from).collect()
}

#[test]
fn every_command_has_examples_that_parse() {
    let mut commands = complete(&[""]);
    commands.retain(|command| command != ":4" && command != "help");
    assert_eq!(commands.len(), 20);
    for command in commands {
        let help = text(&plugin(&[&command, "--help"]).output().unwrap().stdout);
        let (_, examples) = help.split_once("Examples:\n").unwrap();
        for example in examples.lines() {
            let words = example.split_whitespace().skip(2);
            let words: Vec<_> = words.take_while(|word| !["|", ">", "&&"].contains(word)).collect();
            let complaint = text(&plugin(&words).output().unwrap().stderr);
            assert!(complaint.contains("cannot read the kubeconfig"), "{example}: {complaint}");
        }
    }
}

#[test]
fn bad_input_ends_with_1_and_names_the_cause() {
    for (args, cause) in [
        (&["clam"][..], "'claim'"),
        (&["claim", "a", "--class=b", "--count=1025"], "1..=1024"),
        (&["claim", "../a", "--class=b"], "claim's name"),
        (&["why", "service/a"], "vm/NAME, pod/NAME, deploy/NAME"),
        (&["list", "-n", "a/b"], "as `kubectl get` shows it"),
        (&["list", "-o", "\u{9b}2J"], r"\u009b2J"),
        (&["keep"], "<VM>"),
        (&["resize", "a", "--count=0"], "1..=1024"),
        (&["extend", "a"], "--by"),
        (&["extend", "a", "--by=1w"], "such as 30m, 7d"),
        (&["extend", "a", "--until=tomorrow"], "such as 2030"),
    ] {
        let Output { status, stdout, stderr } = plugin(args).output().unwrap();
        assert!(text(&stderr).contains(cause), "{args:?}: {}", text(&stderr));
        assert_eq!((status.code(), text(&stdout)), (Some(1), String::new()), "{args:?}");
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = plugin(&["--help"]).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), String::new()));
}

#[test]
fn a_silent_server_is_named_when_the_time_is_up() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    let kubeconfig = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("silent.kubeconfig");
    let config = serde_json::json!({
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    });
    std::fs::write(&kubeconfig, config.to_string()).unwrap();
    let mut command = plugin(&["list", "--request-timeout=1"]);
    let output = command.env("KUBECONFIG", kubeconfig).output().unwrap();
    let complaint = text(&output.stderr);
    assert!(complaint.contains(&format!("no answer from the API server at {url}")), "{complaint}");
}

#[test]
fn commands_flags_and_values_are_completed() {
    assert_eq!(complete(&["cl"]), ["classes", "claim", ":4"]);
    assert_eq!(complete(&["-n", "team", "claim", "--co"]), ["--count", "--context", ":4"]);
    assert_eq!(complete(&["list", "-o", "j"]), ["json", ":4"]);
    assert_eq!(complete(&["claim", "--dry-run=s"]), ["server", ":4"]);
    assert_eq!(complete(&["list", "--kubeconfig", ""]), [":0"]);
    assert_eq!(complete(&["release", ""]), [":4"]);
}
