//! Well-known keys, names and limits.

/// The API group of every gpuclaim kind.
pub const GROUP: &str = "gpu.cozystack.io";
/// The API version of every gpuclaim kind.
pub const VERSION: &str = "v1alpha1";
/// What every key of ours starts with.
pub const KEY_PREFIX: &str = "gpu.cozystack.io/";

/// On a VM's template, a VMI or a pod: the claims it uses. See [`crate::annotation`].
pub const CLAIMS_ANNOTATION: &str = "gpu.cozystack.io/claims";
/// On a VM's template, a VMI or a pod: the GPUClaimSet of which it takes any idle member.
pub const CLAIM_SET_ANNOTATION: &str = "gpu.cozystack.io/claim-set";
/// On a pod: how many pods of its owner must all have GPUs before any gets some.
pub const GANG_SIZE_ANNOTATION: &str = "gpu.cozystack.io/gang-size";
/// Set to `"true"` on a VM's template, a VMI or a pod: it may run on lent units, and be stopped for their owner.
pub const BORROW_ANNOTATION: &str = "gpu.cozystack.io/borrow";
/// On a node that holds a claim: those of [`SCALE_DOWN_ANNOTATIONS`] that the controller has set, with commas between.
pub const PROTECTED_ANNOTATION: &str = "gpu.cozystack.io/protected";
/// Set to `"true"`, these keep Cluster Autoscaler and Karpenter from removing a node.
pub const SCALE_DOWN_ANNOTATIONS: [&str; 2] =
    ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
/// Marks a placeholder pod in gpuclaim's namespace. [`HELD_FOR_ANNOTATION`] names its claim.
pub const PLACEHOLDER_LABEL: &str = "gpu.cozystack.io/placeholder";
/// The PriorityClass of placeholders, and the `schedulerName` of those that are never to be bound.
pub const PLACEHOLDER_NAME: &str = "gpuclaim-placeholder";
/// On a pod: the node that gpuclaim pinned or bound it to.
pub const NODE_ANNOTATION: &str = "gpu.cozystack.io/node";
/// On the target pod of a live migration, once its VM runs in it: the pod's own UID.
pub const MIGRATED_ANNOTATION: &str = "gpu.cozystack.io/migrated";
/// On a VM or VMI that admission refuses, or a pod that the scheduler has turned down. Each new value makes
/// KubeVirt or the scheduler try again at once.
pub const RETRY_ANNOTATION: &str = "gpu.cozystack.io/retry";
/// Set to `"true"` on every object that has [`CLAIMS_ANNOTATION`] or [`CLAIM_SET_ANNOTATION`], so that they can be
/// listed.
pub const CLAIM_REFERENCE_LABEL: &str = "gpu.cozystack.io/claim-reference";
/// Marks a claim that the controller made for one consumer. The key alone counts.
pub const TEMPLATE_CLAIM_LABEL: &str = "gpu.cozystack.io/template-claim";
/// On a member of a GPUClaimSet: the set's name.
pub const CLAIM_SET_LABEL: &str = "gpu.cozystack.io/claim-set";
/// Marks a GPUClaimSet that the controller made for a gang, and its members. The key alone counts.
pub const GANG_LABEL: &str = "gpu.cozystack.io/gang";
/// On a GPUUsage: its month, such as `2030-01`.
pub const USAGE_MONTH_LABEL: &str = "gpu.cozystack.io/month";
/// On a GPUUsage: its namespace.
pub const USAGE_NAMESPACE_LABEL: &str = "gpu.cozystack.io/namespace";
/// Marks a GPUUsage with units that are still being counted. The key alone counts.
pub const USAGE_OPEN_LABEL: &str = "gpu.cozystack.io/open";
/// Keeps what the controller makes out of backups, since it is made anew after a restore.
pub const EXCLUDE_FROM_BACKUP_LABEL: &str = "velero.io/exclude-from-backup";
/// Set to `"true"` on a namespace, entitles it to `vgpu` classes. It is not inherited.
pub const VGPU_ENTITLEMENT_LABEL: &str = "namespace.cozystack.io/vgpu";

/// Holds a pod back from the scheduler until its claims are ready.
pub const SCHEDULING_GATE: &str = "gpu.cozystack.io/claims";
/// The `schedulerName` of the pods that gpuclaim's scheduler places.
pub const SCHEDULER_NAME: &str = "gpuclaim";
/// The Lease of that scheduler, in gpuclaim's namespace.
pub const SCHEDULER_LEASE: &str = "gpuclaim-scheduler";
/// What the name of each ResourceClaim that the controller makes starts with.
pub const RESOURCE_CLAIM_PREFIX: &str = "gpuclaim-";

/// On such a ResourceClaim, or on a placeholder: the GPUClaim that it is for, as `namespace/name/uid`.
pub const HELD_FOR_ANNOTATION: &str = "gpu.cozystack.io/held-for";

/// On such a ResourceClaim: which reservations in the GPUNode it was last written after.
pub const FENCE_ANNOTATION: &str = "gpu.cozystack.io/fence";

/// On a claim while it is attached, and then on its ResourceClaim too.
pub const CLAIM_FINALIZER: &str = "gpu.cozystack.io/claim-protection";
/// On a class while one of its claims is held or Lost.
pub const CLASS_FINALIZER: &str = "gpu.cozystack.io/class-protection";

/// The budget key that limits all classes together. No class may have this name.
pub const TOTAL: &str = "total";
/// The most units in one claim, and in all claims of one consumer.
pub const MAX_UNITS: u32 = 1024;
/// The most units in one claim of a DRA class, which is the most devices in a ResourceClaim.
pub const MAX_DRA_UNITS: u32 = 32;

/// The most members of a GPUClaimSet, and so the most pods in a gang.
pub const MAX_MEMBERS: u32 = 1024;

const GPU_ENTRY_PREFIX: &str = "gpuclaim-";

/// The name of the `gpus` entry of a VMI for one unit of one entry of the annotation. Both count from 0.
pub fn gpu_entry_name(entry: usize, unit: u32) -> String {
    format!("{GPU_ENTRY_PREFIX}{entry}-{unit}")
}

/// Whether [`gpu_entry_name`] could have made this name.
pub fn is_gpu_entry_name(name: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    name.strip_prefix(GPU_ENTRY_PREFIX)
        .and_then(|numbers| numbers.split_once('-'))
        .is_some_and(|(entry, unit)| is_number(entry) && is_number(unit))
}
