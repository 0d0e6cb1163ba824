//! What a write is for.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// A claim that held nothing gets a node.
    Bind,
    Attach,
    Detach,
    Move,
    /// A move that makes room for another order.
    Repack,
    Grow,
    /// Also a template claim that gives all its units back.
    Shrink,
    Lose,
    /// A claim becomes Released.
    Release,
    Requeue,
    Earmark,
    RecordUse,
    /// Only a condition changes.
    Explain,
    /// One reason for waiting replaces another.
    Reword,
    AddFinalizer,
    RemoveFinalizer,
    CreateTemplate,
    DeleteTemplate,
    CreateMember,
    EditMember,
    DeleteMember,
    /// The nodes of an all-or-nothing order are stored, or dropped again.
    Place,
    CreateGang,
    DeleteGang,
    /// DRA devices are reserved in a GPUNode, or that is created.
    Fence,
    /// Reservations leave a GPUNode, perhaps for others to take their place.
    Unfence,
    /// A ResourceClaim of ours is created or annotated.
    Mark,
    /// Another's ResourceClaim loses Kubernetes' finalizer, so that an allocation on its way conflicts.
    Drain,
    Allocate,
    /// A ResourceClaim of ours is emptied or deleted.
    Deallocate,
    /// Its `reservedFor` changes.
    Reserve,
    /// A claim gets other devices, or their new names, on the same node.
    ReplaceDevices,
    Ungate,
    BindPod,
    WakePod,
    /// A pod that cannot be scheduled, and that nothing would replace, is marked as failed.
    FailPod,
    DeletePod,
    /// The count of a claim's lent units changes, or it begins or ceases to offer them.
    Lend,
    /// Borrowed units become the borrower's own.
    EndLoan,
    /// A pod is told that it will be stopped.
    Disrupt,
    /// A pod or VMI that has agreed to it is deleted.
    Stop,
    CreatePlaceholder,
    /// It is nominated to its node, or ungated.
    EditPlaceholder,
    DeletePlaceholder,
    /// A node's annotations against scale-down change.
    ProtectNode,
    MarkMigrated,
    WakeVm,
    ClassStatus,
    NodeStatus,
    BudgetStatus,
    ClaimSetStatus,
}

impl Purpose {
    /// Bounds a range.
    pub(crate) const FIRST: Self = Self::Bind;

    /// For logs and the metric of writes. Dashboards select by these, so they do not change.
    pub fn label(self) -> &'static str {
        match self {
            Self::Bind => "bind",
            Self::Attach => "attach",
            Self::Detach => "detach",
            Self::Move => "move",
            Self::Repack => "repack",
            Self::Grow => "grow",
            Self::Shrink => "release",
            Self::Lose => "lose",
            Self::Release => "expire",
            Self::Requeue => "requeue",
            Self::Earmark => "earmark",
            Self::RecordUse => "record-use",
            Self::Explain | Self::Reword => "explain",
            Self::AddFinalizer => "protect",
            Self::RemoveFinalizer => "unprotect",
            Self::CreateTemplate => "create-template",
            Self::DeleteTemplate => "delete-template",
            Self::CreateMember => "create-member",
            Self::EditMember => "edit-member",
            Self::DeleteMember => "delete-member",
            Self::Place => "place",
            Self::CreateGang => "create-gang",
            Self::DeleteGang => "delete-gang",
            Self::Fence => "fence",
            Self::Unfence => "unfence",
            Self::Mark => "mark",
            Self::Drain => "drain",
            Self::Allocate => "allocate",
            Self::Deallocate => "deallocate",
            Self::Reserve => "reserve",
            Self::ReplaceDevices => "replace-devices",
            Self::Ungate => "ungate",
            Self::BindPod => "bind-pod",
            Self::WakePod => "wake-pod",
            Self::FailPod => "fail-pod",
            Self::DeletePod => "delete-pod",
            Self::Lend => "lend",
            Self::EndLoan => "end-loan",
            Self::Disrupt => "disrupt",
            Self::Stop => "stop",
            Self::CreatePlaceholder => "create-placeholder",
            Self::EditPlaceholder => "edit-placeholder",
            Self::DeletePlaceholder => "delete-placeholder",
            Self::ProtectNode => "protect-node",
            Self::MarkMigrated => "migrated",
            Self::WakeVm => "retry",
            Self::ClassStatus => "class-status",
            Self::NodeStatus => "node-status",
            Self::BudgetStatus => "budget-status",
            Self::ClaimSetStatus => "claim-set-status",
        }
    }

    /// Whether it only reports on a class, a node, a budget or a claim set.
    pub fn is_report(self) -> bool {
        matches!(
            self,
            Self::ClassStatus | Self::NodeStatus | Self::BudgetStatus | Self::ClaimSetStatus
        )
    }
}
