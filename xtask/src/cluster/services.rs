//! Our services as processes, with their charts' accounts, settings, arguments and variables.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::chart::Chart;
use super::member::{Member, Ready};
use super::ports::Ports;
use super::{Folder, NAMESPACE, REPLICAS, credentials};
use crate::command::Run;

pub struct Services<'a> {
    pub folder: &'a Folder,
    pub chart: &'a Chart,
    pub ports: Ports,
    pub binaries: &'a Path,
    /// Where they reach the API server.
    pub server: String,
}

impl Services<'_> {
    /// Starts the webhook and the controller, as far as the chart has them.
    pub fn start(&self) -> Result<()> {
        let mut members = Vec::new();
        if self.prepare("webhook")? {
            for replica in REPLICAS {
                members.push(self.webhook(replica)?);
            }
        }
        if self.prepare("controller")? {
            for replica in REPLICAS {
                members.push(self.replica(
                    "controller",
                    replica,
                    self.ports.controller_probes(replica),
                )?);
            }
        }
        Member::start_all(self.folder, &members)?;
        self.chart.managed_secret().map_or(Ok(()), |secret| self.write_authority(secret))
    }

    /// For those who call a webhook directly.
    fn write_authority(&self, secret: &str) -> Result<()> {
        let authority = (self.folder.kubectl())
            .args(["get", "secret", secret, "--namespace", NAMESPACE])
            .arg(r#"--template={{index .data "ca.crt" | base64decode}}"#)
            .read()?;
        self.folder.write("ca.crt", &authority)
    }

    /// Writes a service's settings and kubeconfig. False if it is switched off.
    fn prepare(&self, service: &str) -> Result<bool> {
        if self.chart.container(service).is_none() {
            return Ok(false);
        }
        self.folder.write(&format!("{service}.yaml"), self.chart.settings(service)?)?;
        let token = (self.folder.kubectl())
            .args(["create", "token", &format!("gpuclaim-{service}")])
            .args(["--namespace", NAMESPACE, "--duration=8760h"])
            .read()?;
        let file = format!("{service}.kubeconfig");
        credentials::write_kubeconfig(self.folder, &file, &self.server, token.trim())?;
        Ok(true)
    }

    fn webhook(&self, replica: u16) -> Result<Member> {
        let mut member = self.replica("webhook", replica, self.ports.webhook_probes(replica))?;
        let address = self.ports.webhook(replica);
        self.folder.write(&format!("{}.url", member.name), &format!("https://{address}"))?;
        set_flag(&mut member, format!("--address={address}"));
        match self.chart.managed_secret() {
            Some(_) => member.args.push(format!("--tls-dns-name={}", address.ip())),
            None => set_flag(&mut member, self.folder.flag("tls-dir", "tls")),
        }
        Ok(member)
    }

    fn replica(&self, service: &str, replica: u16, probes: SocketAddr) -> Result<Member> {
        let name = format!("{service}-{replica}");
        let container = self.chart.container(service).context("the service is switched off")?;
        let list = |field| container[field].as_array().into_iter().flatten();
        let args = list("args").filter_map(Value::as_str).map(String::from).collect();
        let program = self.binaries.join(format!("gpuclaim-{service}"));
        let ready = Ready::Answers(format!("http://{probes}/readyz"));
        let mut member = Member::new(&name, &program, args, ready);

        for variable in list("env") {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                Some("metadata.name") => Some(name.as_str()),
                Some("metadata.namespace") => Some(NAMESPACE),
                _ => variable["value"].as_str(),
            };
            if let (Some(key), Some(value)) = (variable["name"].as_str(), value) {
                member.env.insert(key.into(), value.into());
            }
        }
        set_flag(&mut member, self.folder.flag("config", &format!("{service}.yaml")));
        set_flag(&mut member, self.folder.flag("kubeconfig", &format!("{service}.kubeconfig")));
        set_flag(&mut member, format!("--probe-address={probes}"));
        self.folder.write(&format!("{name}.probe"), &probes.to_string())?;
        Ok(member)
    }
}

/// Adds `--flag=value`, in the place of the chart's own value for that flag.
fn set_flag(member: &mut Member, flag: String) {
    member.args.retain(|arg| arg.split('=').next() != flag.split('=').next());
    member.args.push(flag);
}
