//! The ways to get a tool. Downloads come from a server on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{XTASK, fails, script, succeeds};

/// A machine with an empty cache, nothing on its PATH, and a mirror of the release downloads.
struct Machine {
    home: TempDir,
    mirror: String,
    /// Whole HTTP responses, by the end of their path.
    responses: Arc<Mutex<BTreeMap<&'static str, Vec<u8>>>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Machine {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let machine = Self {
            home: tempfile::tempdir().unwrap(),
            mirror: format!("http://{}", listener.local_addr().unwrap()),
            responses: Arc::default(),
            requests: Arc::default(),
        };
        let (responses, requests) = (machine.responses.clone(), machine.requests.clone());
        thread::spawn(move || {
            for mut caller in listener.incoming().flatten() {
                let lines = BufReader::new(&caller).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let path = head[0].split(' ').nth(1).unwrap();
                requests.lock().unwrap().push(path.to_owned());
                let responses = responses.lock().unwrap();
                let found = responses.iter().find(|(end, _)| path.ends_with(*end));
                let missing = b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n";
                caller.write_all(found.map_or(missing, |(_, response)| response)).unwrap();
            }
        });
        machine
    }

    fn serve(&self, end: &'static str, body: &[u8]) {
        self.serve_part(end, body, body.len());
    }

    fn serve_part(&self, end: &'static str, body: &[u8], sent: usize) {
        let length = body.len();
        let head =
            format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n");
        self.responses.lock().unwrap().insert(end, [head.as_bytes(), &body[..sent]].concat());
    }

    fn tools(&self, name: &str) -> Command {
        let mut xtask = Command::new(XTASK);
        xtask.args(["tools", name]).env_clear().env("XTASK_TOOLS_MIRROR", &self.mirror);
        xtask.env("HOME", self.home.path()).env("PATH", self.home.path().join("bin"));
        xtask
    }

    #[track_caller]
    fn fetched(&self, name: &str) -> String {
        fs::read_to_string(succeeds(&mut self.tools(name)).trim()).unwrap()
    }
}

fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn platform() -> String {
    let os = std::env::consts::OS.replace("macos", "darwin");
    format!(
        "{os}-{}",
        std::env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64")
    )
}

#[test]
fn a_download_is_kept_only_whole_and_with_its_published_checksum() {
    let machine = Machine::new();
    fails(&mut machine.tools("kubectl"), &["kubectl.sha256", "404", "XTASK_TOOLS_DIR"]);

    machine.serve("/kubectl.sha256", b"<html>Please sign in</html>");
    fails(&mut machine.tools("kubectl"), &["has no SHA-256 checksum for kubectl"]);

    machine.serve("/kubectl.sha256", sha256(b"genuine").as_bytes());
    machine.serve("/kubectl", b"altered");
    fails(&mut machine.tools("kubectl"), &[&sha256(b"genuine"), &sha256(b"altered")]);

    machine.serve_part("/kubectl", b"genuine", 3);
    fails(&mut machine.tools("kubectl"), &["broke off"]);

    machine.serve("/kubectl", b"genuine");
    assert_eq!(machine.fetched("kubectl"), "genuine");
}

#[test]
fn fetches_at_once_and_later_download_once() {
    let machine = Machine::new();
    machine.serve("/kubectl.sha256", sha256(b"genuine").as_bytes());
    machine.serve("/kubectl", b"genuine");
    let start = |_| machine.tools("kubectl").stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    for fetch in [0; 4].map(start) {
        assert!(fetch.unwrap().wait().unwrap().success());
    }
    assert_eq!(machine.fetched("kubectl"), "genuine");

    let path = format!("/dl.k8s.io/release/v1.34.3/bin/{}/kubectl", platform().replace('-', "/"));
    assert_eq!(*machine.requests.lock().unwrap(), [format!("{path}.sha256"), path]);
}

#[test]
fn a_program_is_taken_from_its_archive_by_its_line_among_the_checksums() {
    let name = format!("etcd-v3.4.16-{}", platform());
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Default::default()));
    for file in ["etcdctl", "etcd"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(file.len() as u64);
        tar.append_data(&mut header, format!("{name}/{file}"), file.as_bytes()).unwrap();
    }
    let archive = tar.into_inner().unwrap().finish().unwrap();
    let checksums = format!("{}  other.zip\n{}  {name}.tar.gz\n", sha256(b""), sha256(&archive));

    let machine = Machine::new();
    machine.serve("/SHA256SUMS", checksums.as_bytes());
    machine.serve(".tar.gz", &archive);
    assert_eq!(machine.fetched("etcd"), "etcd");
}

#[test]
fn conda_comes_before_downloads_and_a_named_folder_before_both() {
    let machine = Machine::new();
    let home = machine.home.path();
    // Its "program" is the list of what it was asked for.
    let conda = r#"asked="$*"; until [ "$1" = --prefix ]; do shift; done
        /bin/mkdir -p "$2/bin"; echo "$asked" > "$2/bin/helm""#;
    script(&home.join("bin/mamba"), conda);
    let asked = machine.fetched("helm");
    assert!(asked.contains("--override-channels --channel conda-forge"), "{asked}");
    assert!(asked.ends_with(" kubernetes-helm==4.2.0\n"), "{asked}");

    let folder = home.join("my tools");
    let in_folder = || {
        let mut xtask = machine.tools("helm");
        xtask.env("XTASK_TOOLS_DIR", &folder);
        xtask
    };
    fails(&mut in_folder(), &["my tools", "lacks helm 4.2.0"]);
    script(&folder.join("helm"), "");
    assert_eq!(succeeds(&mut in_folder()).trim(), folder.join("helm").to_str().unwrap());
    assert!(machine.requests.lock().unwrap().is_empty());
}
