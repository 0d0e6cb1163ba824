//! The kinds of object that the simulator and the scenarios handle, and where the API serves them.

use kube::core::{ApiResource, GroupVersionKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind {
    pub name: &'static str,
    pub api_version: &'static str,
    pub plural: &'static str,
    pub namespaced: bool,
}

impl Kind {
    pub const fn namespaced(
        api_version: &'static str,
        name: &'static str,
        plural: &'static str,
    ) -> Self {
        Self { name, api_version, plural, namespaced: true }
    }

    pub const fn cluster(
        api_version: &'static str,
        name: &'static str,
        plural: &'static str,
    ) -> Self {
        Self { name, api_version, plural, namespaced: false }
    }

    pub fn named(name: &str) -> Option<Self> {
        ALL.iter().copied().find(|kind| kind.name == name)
    }

    pub fn group_and_version(self) -> (&'static str, &'static str) {
        self.api_version.split_once('/').unwrap_or(("", self.api_version))
    }

    /// The URL path of the collection; of all namespaces if `namespace` is empty.
    pub fn path(self, namespace: &str) -> String {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        if self.namespaced && !namespace.is_empty() {
            format!("/{root}/{}/namespaces/{namespace}/{}", self.api_version, self.plural)
        } else {
            format!("/{root}/{}/{}", self.api_version, self.plural)
        }
    }

    pub fn api_resource(self) -> ApiResource {
        let (group, version) = self.group_and_version();
        ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(group, version, self.name),
            self.plural,
        )
    }

    pub fn key(self, namespace: &str, name: &str) -> Key {
        let namespace = if self.namespaced { namespace } else { "" };
        Key { kind: self, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

/// Names one object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn path(&self) -> String {
        format!("{}/{}", self.kind.path(&self.namespace), self.name)
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slash = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.kind.name, self.namespace, self.name)
    }
}

macro_rules! kinds {
    ($($constant:ident = $scope:ident($api_version:expr, $name:expr, $plural:expr);)*) => {
        $(pub const $constant: Kind = Kind::$scope($api_version, $name, $plural);)*
        const ALL: &[Kind] = &[$($constant),*];
    };
}

const GPU: &str = "gpu.cozystack.io/v1alpha1";
const RBAC: &str = "rbac.authorization.k8s.io/v1";
const INSTANCETYPES: &str = "instancetype.kubevirt.io/v1beta1";
const DRA: &str = "resource.k8s.io/v1";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

kinds! {
    BUDGET = cluster(GPU, "GPUBudget", "gpubudgets");
    CLAIM = namespaced(GPU, "GPUClaim", "gpuclaims");
    CLAIM_SET = namespaced(GPU, "GPUClaimSet", "gpuclaimsets");
    CLASS = cluster(GPU, "GPUClass", "gpuclasses");
    CLUSTER_INSTANCETYPE = cluster(INSTANCETYPES, "VirtualMachineClusterInstancetype", "virtualmachineclusterinstancetypes");
    CLUSTER_ROLE = cluster(RBAC, "ClusterRole", "clusterroles");
    CLUSTER_ROLE_BINDING = cluster(RBAC, "ClusterRoleBinding", "clusterrolebindings");
    CONFIG_MAP = namespaced("v1", "ConfigMap", "configmaps");
    CONTROLLER_REVISION = namespaced("apps/v1", "ControllerRevision", "controllerrevisions");
    CRD = cluster("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
    CRON_JOB = namespaced("batch/v1", "CronJob", "cronjobs");
    DEPLOYMENT = namespaced("apps/v1", "Deployment", "deployments");
    DEVICE_CLASS = cluster(DRA, "DeviceClass", "deviceclasses");
    DISRUPTION_BUDGET = namespaced("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets");
    EVENT = namespaced("v1", "Event", "events");
    GPU_NODE = cluster(GPU, "GPUNode", "gpunodes");
    HELM_RELEASE = namespaced("helm.toolkit.fluxcd.io/v2", "HelmRelease", "helmreleases");
    INSTANCETYPE = namespaced(INSTANCETYPES, "VirtualMachineInstancetype", "virtualmachineinstancetypes");
    JOB = namespaced("batch/v1", "Job", "jobs");
    KUBEVIRT = namespaced("kubevirt.io/v1", "KubeVirt", "kubevirts");
    LEASE = namespaced("coordination.k8s.io/v1", "Lease", "leases");
    LIMIT_RANGE = namespaced("v1", "LimitRange", "limitranges");
    MIGRATION = namespaced("kubevirt.io/v1", "VirtualMachineInstanceMigration", "virtualmachineinstancemigrations");
    MUTATING_WEBHOOKS = cluster(ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations");
    NAMESPACE = cluster("v1", "Namespace", "namespaces");
    NODE = cluster("v1", "Node", "nodes");
    PERSISTENT_POD_STATE = namespaced("apps.kruise.io/v1alpha1", "PersistentPodState", "persistentpodstates");
    POD = namespaced("v1", "Pod", "pods");
    POLICY = cluster(ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies");
    POLICY_BINDING = cluster(ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");
    POOL = namespaced("pool.kubevirt.io/v1beta1", "VirtualMachinePool", "virtualmachinepools");
    PRIORITY_CLASS = cluster("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses");
    REPLICA_SET = namespaced("apps/v1", "ReplicaSet", "replicasets");
    RESOURCE_CLAIM = namespaced(DRA, "ResourceClaim", "resourceclaims");
    RESOURCE_CLAIM_TEMPLATE = namespaced(DRA, "ResourceClaimTemplate", "resourceclaimtemplates");
    RESOURCE_QUOTA = namespaced("v1", "ResourceQuota", "resourcequotas");
    ROLE = namespaced(RBAC, "Role", "roles");
    ROLE_BINDING = namespaced(RBAC, "RoleBinding", "rolebindings");
    SCHEDULING_CLASS = cluster("cozystack.io/v1alpha1", "SchedulingClass", "schedulingclasses");
    SERVICE = namespaced("v1", "Service", "services");
    SERVICE_ACCOUNT = namespaced("v1", "ServiceAccount", "serviceaccounts");
    SLICE = cluster(DRA, "ResourceSlice", "resourceslices");
    STATEFUL_SET = namespaced("apps/v1", "StatefulSet", "statefulsets");
    STORAGE_CLASS = cluster("storage.k8s.io/v1", "StorageClass", "storageclasses");
    USAGE = cluster(GPU, "GPUUsage", "gpuusages");
    VALIDATING_WEBHOOKS = cluster(ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations");
    VM = namespaced("kubevirt.io/v1", "VirtualMachine", "virtualmachines");
    VMI = namespaced("kubevirt.io/v1", "VirtualMachineInstance", "virtualmachineinstances");
    VOLUME = cluster("v1", "PersistentVolume", "persistentvolumes");
    VOLUME_CLAIM = namespaced("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
    WORKLOAD = namespaced("cozystack.io/v1alpha1", "Workload", "workloads");
    WORKLOAD_MONITOR = namespaced("cozystack.io/v1alpha1", "WorkloadMonitor", "workloadmonitors");
}
