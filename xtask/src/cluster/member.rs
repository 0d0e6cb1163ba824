//! One process of the cluster: how to run it, and how to tell that it is ready.
//!
//! `run/<name>.json` describes it. Creating `run/<name>.start` asks the keeper to run it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::process::Process;
use super::{Folder, credentials, wait};

#[derive(Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub program: PathBuf,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub ready: Ready,
    /// Whether the keeper starts it again when it exits with an error, as a kubelet would.
    pub restarts: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Ready {
    Running,
    /// This URL answers 200.
    Answers(String),
    /// This file is in the cluster's folder.
    Wrote(String),
}

impl Member {
    pub fn new(name: &str, program: &Path, args: Vec<String>, ready: Ready) -> Self {
        Self {
            name: name.into(),
            program: program.into(),
            args,
            env: BTreeMap::new(),
            ready,
            restarts: false,
        }
    }

    pub fn names(folder: &Folder) -> Vec<String> {
        folder.stems("run", ".json")
    }

    pub fn load(folder: &Folder, name: &str) -> Result<Self> {
        Ok(serde_json::from_str(&folder.read(&format!("run/{name}.json"))?)?)
    }

    /// Starts those that are not running, and waits until all are ready.
    pub fn start_all(folder: &Folder, members: &[Self]) -> Result<()> {
        for member in members.iter().filter(|member| Process::named(folder, &member.name).is_none())
        {
            if let Ready::Wrote(file) = &member.ready {
                folder.remove(file);
            }
            let description = serde_json::to_string_pretty(member)?;
            folder.write(&format!("run/{}.json", member.name), &description)?;
            folder.write(&format!("run/{}.start", member.name), "")?;
        }
        members.iter().try_for_each(|member| member.wait_until_ready(folder))
    }

    pub fn wait_until_ready(&self, folder: &Folder) -> Result<()> {
        let name = &self.name;
        let outcome = wait::until(folder, &format!("{name} to be ready"), || {
            if folder.has(&format!("run/{name}.start")) {
                return Ok(false);
            }
            if Process::named(folder, name).is_none() {
                bail!("{name} ended before it was ready");
            }
            Ok(match &self.ready {
                Ready::Running => true,
                Ready::Answers(url) => answers(folder, url),
                Ready::Wrote(file) => folder.has(file),
            })
        });
        outcome.map_err(|error| wait::with_log(error, folder, name))
    }
}

/// Whether a probe of the cluster answers 200.
pub fn answers(folder: &Folder, url: &str) -> bool {
    let authority = folder.read(credentials::AUTHORITY).unwrap_or_default();
    let roots = RootCerts::from(Certificate::from_pem(authority.as_bytes()));
    let config = ureq::get(url)
        .config()
        .proxy(None)
        .tls_config(TlsConfig::builder().root_certs(roots).build())
        .timeout_global(Some(Duration::from_secs(3)));
    config.build().call().is_ok()
}
