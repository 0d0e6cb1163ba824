//! What the charts' roles grant, as the API server's authorizer sees it, and that their policies are well typed.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::harness::{Scenario, World};
use crate::kinds::{CLUSTER_ROLE, Kind};
use crate::object::{Object, blank};
use crate::scenario;

const HOME: &str = "gpuclaim-system";
const CLAIMS: &str = "gpuclaims.gpu.cozystack.io";
const SETS: &str = "gpuclaimsets.gpu.cozystack.io";
const CLASSES: &str = "gpuclasses.gpu.cozystack.io";
const GPU_NODES: &str = "gpunodes.gpu.cozystack.io";
const BUDGETS: &str = "gpubudgets.gpu.cozystack.io";
const USAGES: &str = "gpuusages.gpu.cozystack.io";
const VERBS: [&str; 8] =
    ["get", "list", "watch", "create", "update", "patch", "delete", "override"];
const READ: &str = "get list watch";
const WRITE: &str = "get list watch create update patch delete";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(roles_let_tenants_order_claims_and_read_classes_and_no_more),
        scenario!(roles_give_each_service_only_the_rights_of_its_job),
        scenario!(every_policy_passes_the_type_check),
    ]
}

async fn roles_let_tenants_order_claims_and_read_classes_and_no_more(w: &World) -> Result<()> {
    let mut roles =
        vec![("view".to_owned(), READ), ("edit".into(), WRITE), ("admin".into(), WRITE)];
    // Cozystack's roles gather ours by these labels.
    for (name, verbs) in [("tenant-view", READ), ("tenant-admin", WRITE), ("tenant", WRITE)] {
        let labels = json!({format!("rbac.cozystack.io/aggregate-to-{name}"): "true"});
        let rule = json!({"aggregationRule": {"clusterRoleSelectors": [{"matchLabels": labels}]}});
        w.create(blank(&w.key(CLUSTER_ROLE, name)).with(rule)).await?;
        roles.push((w.name(name), verbs));
    }
    for (role, verbs) in roles {
        w.user_with(&role).await?;
        let user = format!("{}-{role}", w.namespace);
        may(w, &user, &w.namespace, &[(CLAIMS, verbs), (&status(CLAIMS), "")]).await?;
        may(w, &user, &w.namespace, &[(SETS, verbs), (&status(SETS), "")]).await?;
        let class_status = status(CLASSES);
        let others = [CLAIMS, GPU_NODES, BUDGETS, USAGES, &class_status].map(|kind| (kind, ""));
        may(w, &user, "", &[&others[..], &[(CLASSES, READ)]].concat()).await?;
    }
    Ok(())
}

async fn roles_give_each_service_only_the_rights_of_its_job(w: &World) -> Result<()> {
    let (follow, machines) = ("list watch", "virtualmachines.kubevirt.io");
    let (instances, leases) = ("virtualmachineinstances.kubevirt.io", "leases.coordination.k8s.io");
    let kinds = [
        // The resource, then the verbs of the webhook, the controller and the agent.
        (CLAIMS, [follow, "list watch create patch delete", ""]),
        (&status(CLAIMS), ["", "patch", ""]),
        (SETS, [follow, "list watch create delete", ""]),
        (&status(SETS), ["", "patch", ""]),
        (CLASSES, [READ, "get list watch patch", READ]),
        (BUDGETS, [follow, follow, ""]),
        (USAGES, ["", "get list create update delete", ""]),
        (GPU_NODES, [follow, "list watch create", "get create"]),
        ("resourceslices.resource.k8s.io", [follow, follow, ""]),
        ("resourceclaims.resource.k8s.io/binding", ["", "update patch", ""]),
        (&status(GPU_NODES), ["", "patch", "patch"]),
        ("pods", [follow, "list watch patch delete", "list"]),
        ("pods/binding", ["", "create", ""]),
        ("nodes", [follow, "list watch patch", "get"]),
        (instances, [follow, "list watch patch delete", ""]),
        (machines, ["list", "list watch patch", ""]),
        ("resourcequotas", ["list", "", ""]),
        (leases, ["", "", ""]),
        ("secrets", ["", "", ""]),
        ("configmaps", ["", "create", ""]),
    ];
    for (index, service) in ["webhook", "controller", "agent"].into_iter().enumerate() {
        let user = format!("system:serviceaccount:{HOME}:gpuclaim-{service}");
        may(w, &user, "", &kinds.map(|(kind, verbs)| (kind, verbs[index]))).await?;
        // At home, all but `create` is limited to one name.
        let create_if = |holds| if holds { "create" } else { "" };
        let at_home = [
            ("secrets", create_if(service != "agent")),
            (leases, create_if(service == "controller")),
        ];
        may(w, &user, HOME, &at_home).await?;
    }
    Ok(())
}

async fn every_policy_passes_the_type_check(w: &World) -> Result<()> {
    let (version, name) = ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy");
    let kind = Kind::cluster(version, name, "validatingadmissionpolicies");
    for name in [
        "claims",
        "claim-sets",
        "classes",
        "pods",
        "frozen-annotation",
        "own-node",
        "budget-notices",
        "typos",
        "no-start-without-gpus",
        "resource-claims",
        "others-resource-claims",
        "pods-name-claims",
        "node-annotations",
        "placeholders",
    ] {
        let key = kind.key("", &format!("gpuclaim-{name}"));
        let checked = |policy: &Value| policy.at("/status/typeChecking").is_object();
        let policy = w.until(&key, "type-checked", checked).await?;
        let warnings = policy.at("/status/typeChecking/expressionWarnings");
        ensure!(warnings.is_null(), "{key} has warnings: {warnings:#}");
    }
    Ok(())
}

fn status(resource: &str) -> String {
    format!("{resource}/status")
}

/// Waits until `user` has exactly these verbs on each `plural[.group][/subresource]`; cluster-wide if
/// `namespace` is empty.
async fn may(w: &World, user: &str, namespace: &str, rights: &[(&str, &str)]) -> Result<()> {
    for (kind, expected) in rights {
        let (resource, subresource) = kind.split_once('/').unwrap_or((kind, ""));
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let has_them = async || {
            let mut allowed = Vec::new();
            for verb in VERBS {
                let review = json!({"spec": {
                    "user": user, "groups": ["system:authenticated"],
                    "resourceAttributes": {
                        "namespace": namespace, "verb": verb,
                        "group": group, "resource": resource, "subresource": subresource,
                    },
                }});
                let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
                if w.client.post(path, &review).await?["status"]["allowed"] == true {
                    allowed.push(verb);
                }
            }
            ensure!(allowed.join(" ") == *expected, "it has {allowed:?}");
            Ok(())
        };
        w.eventually(&format!("{user} with {expected:?} on {kind}"), has_them).await?;
    }
    Ok(())
}
