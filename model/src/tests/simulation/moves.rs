//! The things that can happen in a history.

use crate::objects::Kind;

/// What becomes of a write.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Answered,
    /// Stored if it can be, with the reply lost.
    Unanswered,
    Lost,
    /// Timed out, and still on its way.
    Late,
    /// Answered, with a copy still on its way.
    Duplicated,
    Refused,
}

/// What a workload needs beside GPUs.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Nothing,
    Zone(&'static str),
    Memory(&'static str),
    LocalVolume,
    /// Of a VM, these two show only on its launcher.
    CpuModel,
    PersistentTpm,
}

#[derive(Clone, Copy, Debug)]
pub enum ClassEdit {
    Selects(Option<&'static str>),
    Tolerates(bool),
    Stays(bool),
    Lends(bool),
    HasPlaceholders(bool),
}

#[derive(Clone, Copy, Debug)]
pub enum SetEdit {
    Replicas(u64),
    Count(u64),
    /// In so many seconds from now.
    Expire(u64),
    ReleaseAfterIdle(&'static str),
}

#[derive(Clone, Debug)]
pub enum Move {
    Order {
        name: String,
        class: &'static str,
        count: u64,
        for_vm: Option<&'static str>,
    },
    Recount(usize, u64),
    /// In so many seconds from now.
    Expire(usize, u64),
    ReleaseAfterIdle(usize, &'static str),
    /// With the entries of its annotation, or else raw.
    StartVm {
        name: String,
        entries: Option<String>,
        need: Need,
    },
    /// Replaces the need in its template.
    EditVm(usize, Need),
    StopVm(String),
    CreatePod {
        name: String,
        entries: Option<String>,
        is_replicated: bool,
        need: Need,
    },
    OrderSet {
        name: String,
        replicas: u64,
        count: u64,
        is_each: bool,
        /// The field that is given the label `zone`.
        topology: Option<&'static str>,
    },
    EditSet(usize, SetEdit),
    /// A pod or a VM that takes any member of this set.
    UseSet {
        name: String,
        set: &'static str,
        is_vm: bool,
        need: Need,
    },
    GangPod {
        name: String,
        size: u64,
        need: Need,
    },
    Lend(usize, bool),
    /// With onExpiry Stop, in so many seconds from now.
    ExpireAndStop(usize, u64),
    Borrow {
        name: String,
        units: u64,
        is_vm: bool,
        need: Need,
    },
    /// While it is on, no deleted pod ends.
    SlowKubelets(bool),
    Delete(Kind, usize),
    /// Past its finalizers and its kubelet.
    Remove(Kind, usize),
    EndPod(usize),
    /// Another writer's change, which makes ours conflict.
    Relabel(Kind, usize),
    Node {
        name: &'static str,
        units: u64,
    },
    Ready(&'static str, bool),
    Cordon(&'static str, bool),
    Taint(&'static str, bool),
    /// The node's agent reports so many of four cards as healthy.
    Inventory(&'static str, u64),
    /// A pod without GPUs takes most of the node's memory, if that is free.
    Fill(&'static str),
    EditClass(ClassEdit),
    /// Another party's finalizer, which is never removed.
    Finalize(usize),
    /// Every write to the namespace meets this fate, until the history has ended.
    Break(&'static str, Fate),
    Refuse(&'static str),
    Limit(usize, u64),
    Wait(u64),
    Deliver(Kind, usize),
    Relist(Kind),
    /// Until it is resumed, no round delivers this kind to the controller.
    Stall(Kind),
    StallWebhook(Kind),
    Resume,
    Step,
    Send(usize, Fate),
    /// One of the writes still on their way arrives.
    Arrive(usize),
    /// Of its writes on the way, those with a bit set in this arrive first.
    Crash(u64),
    KubeVirt,
    Persist,
    Scheduler,
    /// So many rounds in which everything that is not stalled takes its turn.
    Rounds(u8),
}
