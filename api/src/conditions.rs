//! Condition types, and the reasons for which a claim or its consumer waits.

use std::fmt;

/// On a claim: True while it holds its units. On a claim set: while all its replicas do.
pub const READY: &str = "Ready";
/// On a claim or claim set: True, with a [`WaitReason`], while it or its consumer waits. Removed afterwards.
pub const WAITING: &str = "Waiting";
/// On a claim: True, with a [`WaitReason`], while it holds another number of units than its `count`.
pub const RESIZING: &str = "Resizing";
/// On a claim: True, with the reason [`EXPIRED`] or [`IDLE`], shortly before it is released.
pub const EXPIRING: &str = "Expiring";
/// On an idle claim whose class has a `placeholder`: whether that pod holds CPU and memory on the claim's node.
pub const RESOURCES_HELD: &str = "ResourcesHeld";
/// The reason of [`READY`] on a claim that was released by its `expiresAt`.
pub const EXPIRED: &str = "Expired";
/// The reason of [`READY`] on a claim that was released by its `releaseAfterIdle`.
pub const IDLE: &str = "Idle";
/// On a GPU pod: False, with a [`WaitReason`], while it waits.
pub const POD_CLAIMS_READY: &str = "gpu.cozystack.io/ClaimsReady";
/// On a class or GPUNode: a node has been down, or short of held units, for the whole grace period.
pub const LOST_CAPACITY: &str = "LostCapacity";
/// On a class or GPUNode: two classes with one resource name select the same node.
pub const RESOURCE_NAME_CONFLICT: &str = "ResourceNameConflict";
/// On a class: KubeVirt's `permittedHostDevices` lacks its resource name.
pub const RESOURCE_NAME_NOT_PERMITTED: &str = "ResourceNameNotPermitted";
/// On a class: pods can take its GPUs without passing the webhook.
pub const UNGUARDED: &str = "Unguarded";

macro_rules! wait_reasons {
    ($($(#[$doc:meta])* $reason:ident,)*) => {
        /// Why a claim or its consumer waits.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum WaitReason {
            $($(#[$doc])* $reason,)*
        }

        impl WaitReason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$reason,)*];

            /// The reason as conditions and events spell it.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$reason => stringify!($reason),)*
                }
            }
        }
    };
}

wait_reasons! {
    /// No eligible node has enough free units.
    Capacity,
    /// A budget that contains the namespace has no room.
    Budget,
    /// The class is a `vgpu` class and the namespace lacks the entitlement label.
    NotEntitled,
    /// A budget that may apply cannot be read.
    BudgetsUnavailable,
    /// The class does not exist.
    ClassNotFound,
    /// The class is being deleted.
    ClassDeleted,
    /// The node that holds the claim is cordoned.
    Cordoned,
    /// A named claim or claim set does not exist, is being deleted or has expired.
    ClaimMissing,
    /// Another claim has the name that a template claim or a member needs.
    NameTaken,
    /// The scheduler does not place the pod, for a reason other than GPUs.
    NodeRejected,
    /// No node of the class suits the consumer's selectors, affinity or volumes.
    NodeAffinity,
    /// The nodes with free units lack CPU, memory or another resource.
    NodeResources,
    /// Another consumer has the claim.
    InUse,
    /// The setting `enabled` is false.
    BookingDisabled,
    /// The API server refuses, or fails to store, a write that the booking needs.
    WriteRefused,
    /// The pod or VM asks for more than its claims hold.
    ClaimTooSmall,
    /// The pod names gpuclaim's scheduler, which is not running.
    SchedulerDown,
    /// The pod differs from the others of its gang in size or in GPUs.
    GangMismatch,
    /// DRA devices cannot be allocated or used: something that they need is missing, or one has failed.
    DevicesUnavailable,
    /// Borrowers are being stopped, to give the owner its units back.
    Reclaiming,
    /// The kubelet has yet to confirm the end of the claim's placeholder.
    PlaceholderEnding,
}

impl fmt::Display for WaitReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}
