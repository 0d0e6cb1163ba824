//! Makes the hooks on GPU pods and VMs fail closed, once a replica is able to serve.
//!
//! The chart installs each such hook without `rules`, beside a copy that has them and fails open (see its
//! `_first-install.tpl`). One write gives the hook its rules and switches the copy off. Nothing here undoes that.

use std::time::Duration;

use gpuclaim_service::retry::Backoff;
use gpuclaim_service::{Check, Readiness, Service};
use kube::Client;
use serde_json::{Value, json};

use crate::configurations::{Configuration, FailedCall, HookChange};

/// What the chart puts before a hook's name to name its copy.
const COPY_PREFIX: &str = "first-install.";
const CHECK: &str = "hooks";
const READINESS_POLL: Duration = Duration::from_millis(50);
/// An upgrade may change the rules, and the configurations may be created anew.
const POLL: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(100);

/// Adds the readiness check `hooks`, so that an install whose webhook is ready is known to fail closed.
/// It acts once all other checks pass, so add those first.
pub(crate) fn start(service: &Service, configuration: String) {
    let check = service.readiness.check(CHECK);
    tokio::spawn(run(service.client.clone(), configuration, service.readiness.clone(), check));
}

async fn run(client: Client, configuration: String, readiness: Readiness, check: Check) {
    check.not_ready("waiting for the other checks");
    while !readiness.obstacles().iter().all(|obstacle| obstacle.starts_with(CHECK)) {
        tokio::time::sleep(READINESS_POLL).await;
    }
    let mut backoff = Backoff::new(FIRST_RETRY, POLL);
    let (mut has_closed, mut last_problem) = (false, None);
    loop {
        let pause = match close(&client, &configuration).await {
            Ok(()) => {
                (has_closed, last_problem) = (true, None);
                check.ready();
                backoff.reset();
                POLL
            }
            // Another replica was faster.
            Err(failure) if failure.cause.code() == Some(409) => backoff.pause(None),
            Err(failure) => {
                let cause = failure.to_string();
                if !has_closed {
                    check.not_ready(&cause);
                }
                if last_problem.as_ref() != Some(&cause) {
                    tracing::warn!(cause, "cannot check that the hooks fail closed; trying again");
                }
                last_problem = Some(cause);
                backoff.pause(failure.cause.retry_after())
            }
        };
        tokio::time::sleep(pause).await;
    }
}

async fn close(client: &Client, name: &str) -> Result<(), FailedCall> {
    for configuration in Configuration::read_both(client, name).await? {
        let changes = changes(configuration.hooks());
        if !changes.is_empty() {
            configuration.write("the rules that fail closed", changes).await?;
        }
    }
    Ok(())
}

fn changes(hooks: &[Value]) -> Vec<HookChange> {
    let mut changes = Vec::new();
    for (copy_index, copy) in hooks.iter().enumerate() {
        let Some(name) = copy["name"].as_str().and_then(|name| name.strip_prefix(COPY_PREFIX))
        else {
            continue;
        };
        let Some(index) = hooks.iter().position(|hook| hook["name"] == name) else { continue };
        if hooks[index]["rules"] != copy["rules"] {
            changes.push(HookChange {
                hook: index,
                field: &["rules"],
                value: copy["rules"].clone(),
            });
        }
        if copy["objectSelector"] != no_object() {
            changes.push(HookChange {
                hook: copy_index,
                field: &["objectSelector"],
                value: no_object(),
            });
        }
    }
    changes
}

/// A selector that contradicts itself. The API server tests it before a hook's CEL, so the copy costs nothing.
fn no_object() -> Value {
    let key = "gpu.cozystack.io/first-install";
    json!({"matchExpressions": [{"key": key, "operator": "Exists"}, {"key": key, "operator": "DoesNotExist"}]})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(hook: usize, value: &str) -> HookChange {
        HookChange { hook, field: &["rules"], value: json!([value]) }
    }

    #[test]
    fn a_hook_gets_the_rules_of_its_copy_and_the_copy_is_switched_off() {
        let hooks = [
            json!({"name": "claim", "rules": ["claims"]}),
            json!({"name": "pod"}),
            json!({"name": "first-install.pod", "rules": ["pods"], "objectSelector": {}}),
        ];
        let off = HookChange { hook: 2, field: &["objectSelector"], value: no_object() };
        assert_eq!(changes(&hooks), [rules(1, "pods"), off]);
    }

    #[test]
    fn a_closed_hook_is_written_again_only_if_an_upgrade_has_changed_the_rules() {
        let copy =
            json!({"name": "first-install.pod", "rules": ["new"], "objectSelector": no_object()});
        let with = |rule| changes(&[json!({"name": "pod", "rules": [rule]}), copy.clone()]);
        assert_eq!(with("new"), []);
        assert_eq!(with("old"), [rules(0, "new")]);
    }

    #[test]
    fn a_copy_whose_hook_is_missing_stays_on() {
        assert_eq!(changes(&[json!({"name": "first-install.pod", "rules": ["pods"]})]), []);
    }
}
