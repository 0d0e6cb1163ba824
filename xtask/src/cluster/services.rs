//! Our services as processes, with their charts' accounts, settings, arguments and variables.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::chart::Chart;
use super::member::{Member, Ready};
use super::ports::Ports;
use super::{Folder, NAMESPACE, REPLICAS, credentials, wait};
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
                members.push(self.controller(replica)?);
            }
        }
        Member::start_all(self.folder, &members)?;
        if self.chart.has_extender() {
            self.copy_secret(
                "gpuclaim-extender",
                "extender/",
                &["ca.crt", "client.crt", "client.key"],
            )?;
            self.folder
                .write("extender.url", &format!("https://{}", self.ports.extender_balancer()))?;
        }
        // For those who call a webhook directly.
        self.chart
            .managed_secret()
            .map_or(Ok(()), |secret| self.copy_secret(secret, "", &["ca.crt"]))
    }

    /// Starts our scheduler, and waits until one replica leads. As in a cluster, it needs the controller's Secret.
    pub fn start_scheduler(&self, program: &Path) -> Result<()> {
        let (folder, container) = (self.folder, self.chart.container("scheduler"));
        let Some(container) = container.filter(|_| folder.has("extender.url")) else {
            return Ok(());
        };
        self.write_kubeconfig("scheduler", &format!("https://{}", self.ports.api_server()))?;
        let mut config = self.chart.scheduler_config()?;
        config["clientConnection"]["kubeconfig"] = json!(folder.path("scheduler.kubeconfig"));
        let extender = &mut config["extenders"][0];
        extender["urlPrefix"] = folder.read("extender.url")?.into();
        for (field, file) in
            [("caFile", "ca.crt"), ("certFile", "client.crt"), ("keyFile", "client.key")]
        {
            extender["tlsConfig"][field] = json!(folder.path("extender").join(file));
        }
        folder.write("scheduler.yaml", &serde_saphyr::to_string(&config)?)?;
        let members = REPLICAS.map(|replica| {
            let args = container["args"].as_array().into_iter().flatten();
            let args = args.filter_map(Value::as_str).map(String::from).collect();
            let port = self.ports.scheduler_probes(replica).port();
            let ready = Ready::Answers(format!("https://127.0.0.1:{port}/livez"));
            let mut member = Member::new(&format!("scheduler-{replica}"), program, args, ready);
            // kube-scheduler exits when it cannot renew its Lease.
            member.restarts = true;
            member.args.extend(super::control_plane::feature_gates(folder));
            for flag in [
                folder.flag("config", "scheduler.yaml"),
                format!("--secure-port={port}"),
                "--bind-address=127.0.0.1".into(),
                folder.flag("tls-cert-file", "pki/server.crt"),
                folder.flag("tls-private-key-file", "pki/server.key"),
            ] {
                set_flag(&mut member, flag);
            }
            member
        });
        Member::start_all(folder, &members)?;
        wait::until(folder, "the scheduler to lead", || {
            Ok(folder
                .kubectl()
                .args(["get", "lease", "gpuclaim-scheduler", "--namespace", NAMESPACE])
                .read()
                .is_ok())
        })
    }

    fn copy_secret(&self, secret: &str, prefix: &str, keys: &[&str]) -> Result<()> {
        keys.iter().try_for_each(|key| {
            let text = (self.folder.kubectl())
                .args(["get", "secret", secret, "--namespace", NAMESPACE])
                .arg(format!(r#"--template={{{{index .data "{key}" | base64decode}}}}"#))
                .read()?;
            self.folder.write(&format!("{prefix}{key}"), &text)
        })
    }

    /// Writes a service's settings and kubeconfig. False if it is switched off.
    fn prepare(&self, service: &str) -> Result<bool> {
        if self.chart.container(service).is_none() {
            return Ok(false);
        }
        self.folder.write(&format!("{service}.yaml"), self.chart.settings(service)?)?;
        self.write_kubeconfig(service, &self.server).map(|()| true)
    }

    fn write_kubeconfig(&self, service: &str, server: &str) -> Result<()> {
        let token = (self.folder.kubectl())
            .args(["create", "token", &format!("gpuclaim-{service}")])
            .args(["--namespace", NAMESPACE, "--duration=8760h"])
            .read()?;
        let file = format!("{service}.kubeconfig");
        credentials::write_kubeconfig(self.folder, &file, server, token.trim())
    }

    fn controller(&self, replica: u16) -> Result<Member> {
        let mut member =
            self.replica("controller", replica, self.ports.controller_probes(replica))?;
        if self.chart.has_extender() {
            set_flag(&mut member, format!("--extender-address={}", self.ports.extender(replica)));
        }
        Ok(member)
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
