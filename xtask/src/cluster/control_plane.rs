//! etcd, the API server, the controller manager and the scheduler.

use anyhow::Result;

use super::member::{Member, Ready};
use super::ports::Ports;
use super::{Folder, credentials, wait};
use crate::command::Run;
use crate::tools::{self, Tool, Tools};

/// As on GKE, a pod of a critical priority class needs a quota for that class in its namespace.
const ADMISSION: &str = "
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes:
            - scopeName: PriorityClass
              operator: In
              values: [system-node-critical, system-cluster-critical]
";

/// The file with the gates that all of Kubernetes' components share.
pub const FEATURE_GATES: &str = "run/feature-gates";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Dra {
    /// As it comes
    Stock,
    /// With the alpha gates that are on by default from 1.36
    Alpha,
    /// None
    Off,
}

impl Dra {
    pub fn feature_gates(self) -> &'static str {
        match self {
            Self::Stock => "",
            Self::Alpha => {
                "DRAConsumableCapacity=true,DRADeviceBindingConditions=true,DRADeviceTaints=true,\
                 DRAExtendedResource=true,DRAPartitionableDevices=true"
            }
            Self::Off => "DynamicResourceAllocation=false",
        }
    }

    fn runtime_config(self) -> &'static str {
        match self {
            Self::Stock => "resource.k8s.io/v1=true",
            Self::Alpha => "resource.k8s.io/v1alpha3=true",
            Self::Off => "resource.k8s.io/v1=false",
        }
    }
}

/// For a component other than the API server.
pub fn feature_gates(folder: &Folder) -> Option<String> {
    let gates = folder.read(FEATURE_GATES).ok().filter(|gates| !gates.is_empty())?;
    Some(format!("--feature-gates={gates}"))
}

pub fn start_api_server(folder: &Folder, tools: &Tools, ports: Ports, dra: Dra) -> Result<()> {
    let server = format!("https://{}", ports.api_server());
    credentials::write_certificate(folder, credentials::AUTHORITY, "pki/server", "kubernetes")?;
    credentials::write_service_account_keys(folder)?;
    // Kubernetes' own components run under their usual names, which our policies rely on.
    let mut tokens = String::new();
    for (kubeconfig, user, groups) in [
        ("kubeconfig", "admin", ",system:masters"),
        ("pki/kube-controller-manager.kubeconfig", "system:kube-controller-manager", ""),
        ("pki/kube-scheduler.kubeconfig", "system:kube-scheduler", ""),
    ] {
        let token = credentials::new_token()?;
        credentials::write_kubeconfig(folder, kubeconfig, &server, &token)?;
        tokens += &format!("{token},{user},{user}{groups}\n");
    }
    folder.write("pki/tokens.csv", &tokens)?;
    folder.write("admission.yaml", ADMISSION)?;

    let (client, peer) = (ports.etcd_client(), ports.etcd_peer());
    let args = vec![
        folder.flag("data-dir", "etcd"),
        format!("--listen-client-urls=http://{client}"),
        format!("--advertise-client-urls=http://{client}"),
        format!("--listen-peer-urls=http://{peer}"),
        format!("--initial-advertise-peer-urls=http://{peer}"),
        format!("--initial-cluster=default=http://{peer}"),
        "--unsafe-no-fsync".into(),
    ];
    let mut etcd =
        member(tools, &tools::ETCD, args, Ready::Answers(format!("http://{client}/health")));
    if tools::architecture() != "amd64" {
        etcd.env.insert("ETCD_UNSUPPORTED_ARCH".into(), tools::architecture().into());
    }

    let args = vec![
        format!("--etcd-servers=http://{client}"),
        format!("--secure-port={}", ports.api_server().port()),
        "--bind-address=127.0.0.1".into(),
        "--advertise-address=127.0.0.1".into(),
        "--endpoint-reconciler-type=none".into(),
        "--service-cluster-ip-range=10.96.0.0/16".into(),
        "--authorization-mode=Node,RBAC".into(),
        // As on OpenShift, so that our roles are tested against the stricter rule.
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement".into(),
        "--service-account-issuer=https://kubernetes.default.svc".into(),
        // etcd 3.4.16 lacks the progress notifications that streaming lists need.
        format!("--feature-gates=WatchList=false,{}", dra.feature_gates()),
        format!("--runtime-config={}", dra.runtime_config()),
        // Open watches would hold up a stop for a minute.
        "--shutdown-watch-termination-grace-period=1s".into(),
        folder.flag("admission-control-config-file", "admission.yaml"),
        folder.flag("tls-cert-file", "pki/server.crt"),
        folder.flag("tls-private-key-file", "pki/server.key"),
        folder.flag("token-auth-file", "pki/tokens.csv"),
        folder.flag("service-account-key-file", "pki/accounts.pub"),
        folder.flag("service-account-signing-key-file", "pki/accounts.key"),
    ];
    let ready = Ready::Answers(format!("{server}/readyz"));
    Member::start_all(folder, &[etcd, member(tools, &tools::API_SERVER, args, ready)])
}

/// Call it once the CRDs are in: the garbage collector looks for new kinds only every 30 s.
pub fn start_controllers(folder: &Folder, tools: &Tools) -> Result<()> {
    let client = |tool: &Tool, own_args: &[String]| {
        let mut args = vec![
            folder.flag("kubeconfig", &format!("pki/{}.kubeconfig", tool.name)),
            "--secure-port=0".into(),
            "--leader-elect=false".into(),
            "--kube-api-qps=500".into(),
            "--kube-api-burst=1000".into(),
        ];
        args.extend_from_slice(own_args);
        args.extend(feature_gates(folder));
        member(tools, tool, args, Ready::Running)
    };
    let manager_args = [
        // No kubelet sends heartbeats, so it would mark every node as down.
        "--controllers=*,-node-lifecycle-controller".into(),
        "--use-service-account-credentials".into(),
        folder.flag("service-account-private-key-file", "pki/accounts.key"),
        folder.flag("root-ca-file", credentials::AUTHORITY),
        folder.flag("flex-volume-plugin-dir", "run/volume-plugins"),
    ];
    let members =
        [client(&tools::CONTROLLER_MANAGER, &manager_args), client(&tools::SCHEDULER, &[])];
    Member::start_all(folder, &members)
}

/// Waits until pods can be created, which takes the controller manager's default account.
pub fn wait_for_controllers(folder: &Folder) -> Result<()> {
    let manager = Member::load(folder, tools::CONTROLLER_MANAGER.name)?;
    wait::until(folder, "the default service account", || {
        manager.wait_until_ready(folder)?;
        let path = "/api/v1/namespaces/default/serviceaccounts/default";
        Ok(folder.kubectl().args(["get", "--raw", path]).read().is_ok())
    })?;
    Member::load(folder, tools::SCHEDULER.name)?.wait_until_ready(folder)
}

fn member(tools: &Tools, tool: &Tool, args: Vec<String>, ready: Ready) -> Member {
    Member::new(tool.name, tools.path(tool), args, ready)
}
