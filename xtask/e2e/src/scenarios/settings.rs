//! What the services make of the settings that their charts render.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use crate::harness::{Scenario, World, mentions};
use crate::scenario;
use crate::upgrade::SETUP;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(each_service_prints_the_settings_in_force).on(&SETUP).local()]
}

async fn each_service_prints_the_settings_in_force(w: &World) -> Result<()> {
    for service in ["webhook", "controller", "agent"] {
        let program = std::env::current_exe()?.with_file_name(format!("gpuclaim-{service}"));
        let mut command = Command::new(program);
        command
            .args(["--print-settings", "--set=repack.enabled=false", "--config"])
            .arg(w.local()?.path(&format!("{service}.yaml")))
            .env_clear()
            .envs([("GPUCLAIM_WHEN_NOT_READY", "deny"), ("POD_NAMESPACE", "home")])
            .kill_on_drop(true);
        let output = tokio::time::timeout(Duration::from_mins(1), command.output()).await??;
        ensure!(output.status.success(), "{service}: {}", String::from_utf8_lossy(&output.stderr));
        let shown: Value = serde_json::from_slice(&output.stdout)?;
        ensure!(
            shown["lostCapacityGrace"] == "3s"
                && shown["whenNotReady"] == "deny"
                && shown["repack"]["enabled"] == false
                && mentions(&shown["exemptNamespaces"].to_string(), &["kube-system", "home"]),
            "the {service} shows {shown}"
        );

        command.arg("--set=whenNotRedy=deny");
        let output = tokio::time::timeout(Duration::from_mins(1), command.output()).await??;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.code() == Some(1) && complaint.contains("did you mean `whenNotReady`?"),
            "after a typo, the {service} says: {complaint}"
        );
    }
    Ok(())
}
