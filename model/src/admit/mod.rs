//! Admission rules.
//!
//! A rule that needs a live read stops with [`Halt::Read`]. The caller makes the reads, adds them to
//! [`Live`], and asks again.

mod allocation;
mod claim;
mod claim_set;
mod class;
mod devices;
mod edit;
mod gang;
mod launcher;
mod pod;
mod quota;
mod raw;
mod route;
mod set;
mod view;
mod vmi;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::view::Live;
use self::view::View;
use crate::Read;
use crate::ledger::Ledger;
use crate::objects::{Kind, Typed};

/// The kinds that admission reads from its ledger.
pub fn kinds() -> Vec<Kind> {
    Kind::ALL.iter().copied().filter(|kind| *kind != Kind::Vm).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// Adds the `gpus` entries.
    MutateVmi,
    /// Routes, pins or gates.
    MutatePod,
    /// Judges the pod as all mutators have left it.
    ValidatePod,
    /// Asked only about those who are not schedulers.
    ValidateBinding,
    ValidateClaim,
    ValidateClaimSet,
    ValidateClass,
    /// Asked about the status of a ResourceClaim, in every namespace.
    ValidateAllocation,
    /// Only warns.
    ValidateVm,
}

#[derive(Clone, Copy, Debug)]
pub struct Submission<'a> {
    pub namespace: &'a str,
    pub username: &'a str,
    pub object: &'a Value,
    /// Null on create.
    pub old_object: &'a Value,
    pub now: Timestamp,
}

impl Submission<'_> {
    fn old<T: Typed + DeserializeOwned>(&self) -> Result<Option<T>, Halt> {
        (!self.old_object.is_null()).then(|| parse(self.old_object)).transpose()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict {
    pub decision: Decision,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Decision {
    #[default]
    Allow,
    /// Allow it in this form.
    Change(Value),
    Refuse(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Halt {
    Read(Vec<Read>),
    /// The object is not of the hook's kind.
    Malformed(String),
}

impl Verdict {
    fn refuse(message: impl Into<String>) -> Self {
        Self { decision: Decision::Refuse(message.into()), warnings: Vec::new() }
    }

    /// All faults in one message, so that they can be mended in one go.
    fn refuse_all(mut faults: Vec<String>) -> Self {
        let mut seen = std::collections::BTreeSet::new();
        faults.retain(|fault| seen.insert(fault.clone()));
        Self::refuse(match &*faults {
            [only] => only.clone(),
            _ => (faults.iter().zip(1..).map(|(fault, n)| format!("({n}) {fault}.")))
                .collect::<Vec<_>>()
                .join(" "),
        })
    }

    fn change(old: &Value, new: Value) -> Self {
        let decision = if new == *old { Decision::Allow } else { Decision::Change(new) };
        Self { decision, warnings: Vec::new() }
    }

    fn warning(mut self, warning: impl Into<Option<String>>) -> Self {
        self.warnings.extend(warning.into());
        self
    }
}

pub fn admit(
    hook: Hook,
    ledger: &Ledger,
    live: &Live,
    submission: &Submission<'_>,
) -> Result<Verdict, Halt> {
    let view = View { ledger, live, namespace: submission.namespace.into(), trusts_claims: false };
    match hook {
        Hook::ValidateClaim => claim::validate(&view, submission),
        Hook::ValidateClaimSet => claim_set::validate(&view, submission),
        Hook::ValidateClass => class::validate(&view, submission),
        Hook::ValidateAllocation => allocation::validate(&view, submission),
        _ if ledger.rules.exempts(submission.namespace) => Ok(Verdict::default()),
        Hook::MutateVmi => vmi::mutate(&view, submission),
        Hook::MutatePod if !submission.old_object.is_null() => {
            Ok(route::restore_scheduler(submission.object, submission.old_object))
        }
        Hook::MutatePod => pod::mutate(&view, submission),
        Hook::ValidatePod => pod::validate(&view, submission),
        Hook::ValidateBinding => route::validate_binding(&view, submission.object),
        Hook::ValidateVm => vmi::validate_vm(submission),
    }
}

fn parse<T: Typed + DeserializeOwned>(object: &Value) -> Result<T, Halt> {
    let kind = T::KIND.endpoint().kind;
    let malformed =
        |why: String| Halt::Malformed(format!("the review's object is not a {kind}: {why:.300}"));
    if object["kind"].as_str().is_some_and(|other| other != kind) {
        return Err(malformed(format!("its kind is {}", object["kind"])));
    }
    if !object["spec"].is_object() || !object["metadata"].is_object() {
        return Err(malformed("it needs metadata and a spec".into()));
    }
    T::deserialize(object).map_err(|error| malformed(error.to_string()))
}
