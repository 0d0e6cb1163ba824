//! Headless Chromium, driven through ChromeDriver, and the plugin's page to point it at.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::object::Object;

const DEADLINE: Duration = Duration::from_secs(120);
/// WebDriver's codes.
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const RIGHT: &str = "\u{e014}";

pub fn driver() -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join("chromedriver"))
        .find(|path| path.is_file())
}

/// `kubectl gpu ui`, until this is dropped.
pub struct Page {
    pub url: String,
    pub process: Child,
}

impl Page {
    pub async fn serve(plugin: &Path, kubeconfig: &Path, more: &[&str]) -> Result<Self> {
        let mut command = Command::new(plugin);
        command
            .arg("ui")
            .args(more)
            .env("KUBECONFIG", kubeconfig)
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut process = command.kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(process.stdout.take().context("it has no output")?).lines();
        let url = timeout(DEADLINE, lines.next_line())
            .await??
            .context("`kubectl gpu ui` printed no address")?;
        Ok(Self { url, process })
    }
}

/// It ends when this is dropped.
pub struct Browser {
    session: String,
    driver: Child,
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium would outlive its driver.
        if let Some(group) = self.driver.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Browser {
    /// `profile` is a new folder for its files.
    pub async fn start(profile: &Path) -> Result<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let mut command = Command::new(driver().context("chromedriver is not on PATH")?);
        command
            .arg(format!("--port={}", address.port()))
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut browser = Self {
            session: format!("http://{address}/session"),
            driver: command.process_group(0).spawn()?,
        };
        let mut lines =
            BufReader::new(browser.driver.stdout.as_mut().context("it has no output")?).lines();
        while !timeout(DEADLINE, lines.next_line())
            .await??
            .context("chromedriver has ended")?
            .contains("started successfully")
        {}

        let quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync disable-dev-shm-usage no-proxy-server";
        let mut flags = Vec::from_iter(quiet.split(' ').map(String::from));
        flags.push(format!("user-data-dir={}", profile.display()));
        // It does not start as root otherwise.
        flags.extend(rustix::process::geteuid().is_root().then(|| "no-sandbox".into()));
        let wanted =
            json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}})).await?;
        browser.session += &format!("/{}", session.text("/sessionId"));
        Ok(browser)
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value> {
        let url = format!("{}{path}", self.session);
        let send = move || -> Result<Value> {
            let config = ureq::Agent::config_builder()
                .proxy(None)
                .http_status_as_error(false)
                .timeout_global(Some(DEADLINE));
            let mut response = config.build().new_agent().post(&url).send(body.to_string())?;
            let mut answer: Value = serde_json::from_reader(response.body_mut().as_reader())?;
            ensure!(
                response.status().is_success(),
                "the browser says: {}",
                answer.text("/value/message")
            );
            Ok(answer["value"].take())
        };
        tokio::task::spawn_blocking(send).await?
    }

    pub async fn open(&self, url: &str) -> Result<()> {
        self.call("/url", json!({"url": url})).await.map(drop)
    }

    /// The value of a JavaScript expression, or of the promise that it gives.
    pub async fn value(&self, expression: &str) -> Result<Value> {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    /// What a reader sees, on one line.
    pub async fn text(&self) -> Result<String> {
        let text = self.value("document.body.innerText").await?;
        Ok(Vec::from_iter(text.text("").split_whitespace()).join(" "))
    }

    pub async fn click(&self, selector: &str) -> Result<()> {
        let found =
            self.call("/element", json!({"using": "css selector", "value": selector})).await?;
        let id = found
            .as_object()
            .and_then(|it| it.values().next()?.as_str())
            .context("it has no id")?;
        self.call(&format!("/element/{id}/click"), json!({})).await.map(drop)
    }

    pub async fn press(&self, key: &str) -> Result<()> {
        let strokes = ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        self.call(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}),
        )
        .await
        .map(drop)
    }

    /// What the console has had since the last call, such as errors and refusals by the page's policy.
    pub async fn log(&self) -> Result<Vec<String>> {
        let entries = self.call("/se/log", json!({"type": "browser"})).await?;
        Ok(entries.items("").iter().map(|it| it.text("/message").to_owned()).collect())
    }

    async fn devtools(&self, command: &str, params: Value) -> Result<Value> {
        self.call("/goog/cdp/execute", json!({"cmd": command, "params": params})).await
    }

    /// `scheme` is `light` or `dark`.
    pub async fn pretend(&self, width: u32, scheme: &str) -> Result<()> {
        let screen =
            json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await?;
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.devtools("Emulation.setEmulatedMedia", features).await.map(drop)
    }

    pub async fn screenshot(&self, file: &Path) -> Result<()> {
        let picture = self.devtools("Page.captureScreenshot", json!({})).await?;
        Ok(fs::write(file, BASE64_STANDARD.decode(picture.text("/data"))?)?)
    }
}
