//! The real binary as a child process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::Node;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_gpuclaim-agent");
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Agent {
    pub process: Child,
    probes: String,
    log: Receiver<String>,
}

impl Agent {
    pub fn start(node: &Node, variables: &[(&str, &str)]) -> Self {
        let mut process = Command::new(PROGRAM)
            .env_clear()
            .envs(variables.iter().copied())
            .args(node.flags())
            .args(["--node-name=n1", "--interval=100ms", "--probe-address=127.0.0.1:0"])
            .arg("--kubeconfig")
            .arg(node.path("kubeconfig"))
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let (sender, log) = mpsc::channel();
        std::thread::spawn(move || {
            lines.inspect(|line| eprintln!("{line}")).try_for_each(|line| sender.send(line))
        });
        let mut agent = Self { process, probes: String::new(), log };
        agent.probes = agent.logged("gpuclaim-agent started")["probes"].as_str().unwrap().into();
        agent
    }

    /// Waits for the next log line with this message.
    pub fn logged(&self, message: &str) -> Value {
        loop {
            let line: Value =
                serde_json::from_str(&self.log.recv_timeout(PATIENCE).unwrap()).unwrap();
            if line["message"] == message {
                return line;
            }
        }
    }

    /// Sends SIGTERM, and sees a clean exit.
    pub fn terminate(&mut self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        wait_until(|| self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success());
    }

    pub fn get(&self, path: &str) -> String {
        let request = ureq::get(format!("http://{}{path}", self.probes)).config();
        let request =
            request.proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        request.build().call().unwrap().body_mut().read_to_string().unwrap()
    }

    /// The value of the series `cozystack_gpu_agent_<series>`.
    pub fn metric(&self, series: &str) -> f64 {
        let (text, start) = (self.get("/metrics"), format!("cozystack_gpu_agent_{series} "));
        text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok()).unwrap_or_default()
    }

    pub fn syncs(&self, outcome: &str) -> f64 {
        self.metric(&format!(r#"syncs_total{{outcome="{outcome}"}}"#))
    }

    /// Waits for `count` more syncs with this outcome.
    pub fn await_syncs(&self, outcome: &str, count: f64) {
        let before = self.syncs(outcome);
        wait_until(|| self.syncs(outcome) >= before + count);
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_millis(50));
    }
}
