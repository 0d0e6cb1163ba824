//! Flags and operands that several commands share.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, ClaimSet, Key, Kind};
pub use gpuclaim_service::flags::object_name;
use jiff::Timestamp;
use serde::Serialize;

use crate::output;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    Wide,
}

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

impl Output {
    pub fn is_wide(self) -> bool {
        self.output == Some(Format::Wide)
    }

    pub fn is_structured(self) -> bool {
        matches!(self.output, Some(Format::Json | Format::Yaml))
    }

    /// In YAML, unless JSON was asked for.
    pub fn print(self, value: &impl Serialize) -> Result<()> {
        match self.output {
            Some(Format::Json) => output::json(value),
            _ => output::yaml(value),
        }
    }
}

#[derive(Args, Clone, Copy)]
pub struct Scope {
    /// In all namespaces
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

impl Scope {
    /// The user's `own`, or empty for all.
    pub fn namespace(self, own: &str) -> &str {
        if self.all_namespaces { "" } else { own }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DryRun {
    None,
    Client,
    Server,
}

#[derive(Args, Clone, Copy)]
pub struct DryRunFlag {
    /// Change nothing, and print what would be sent. With =server, the cluster checks it too
    #[arg(long, value_name = "WHERE", num_args = 0..=1, require_equals = true, default_value = "none", default_missing_value = "client", hide_default_value = true)]
    pub dry_run: DryRun,
}

impl DryRunFlag {
    pub fn is_dry(self) -> bool {
        self.dry_run != DryRun::None
    }
}

/// An operand such as `vm/trainer`. A bare name is a claim's, or else a claim set's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub kind: Kind,
    pub name: String,
    is_bare: bool,
}

impl Target {
    /// Its kind, once it is known what there is.
    pub fn kind_in(&self, ledger: &Ledger, key: &Key) -> Kind {
        let is_set = || ledger.get::<Claim>(key).is_none() && ledger.get::<ClaimSet>(key).is_some();
        if self.is_bare && is_set() { Kind::ClaimSet } else { self.kind }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::Vm => "vm",
            Kind::Pod => "pod",
            Kind::ClaimSet => "gpuclaimset",
            _ => "gpuclaim",
        };
        write!(out, "{kind}/{}", self.name)
    }
}

/// The kind in lower case and without a last `s`, and the name.
pub fn split_operand(text: &str) -> (String, &str) {
    let (kind, name) = text.split_once('/').unwrap_or(("gpuclaim", text));
    // As `kubectl get -o name` prints it, the kind has its group.
    let kind = kind.split('.').next().unwrap_or_default().to_ascii_lowercase();
    (kind.strip_suffix('s').unwrap_or(&kind).to_owned(), name)
}

pub fn target(text: &str) -> Result<Target, &'static str> {
    let (kind, name) = split_operand(text);
    let kind = match kind.as_str() {
        "gpuclaim" | "claim" => Kind::Claim,
        "gpuclaimset" | "claimset" | "set" => Kind::ClaimSet,
        "vm" | "vmi" | "virtualmachine" | "virtualmachineinstance" => Kind::Vm,
        "po" | "pod" => Kind::Pod,
        _ => return Err("write a claim's name, set/NAME, vm/NAME or pod/NAME"),
    };
    Ok(Target { kind, name: object_name(name)?, is_bare: !text.contains('/') })
}

/// The name in `vm/NAME`, or a bare one.
pub fn vm_name(text: &str) -> Result<String, &'static str> {
    name_of(Kind::Vm, text, "write vm/NAME")
}

pub fn claim_name(text: &str) -> Result<String, &'static str> {
    name_of(Kind::Claim, text, "write a claim's name")
}

/// A claim or a claim set.
pub fn reservation(text: &str) -> Result<Target, &'static str> {
    const ADVICE: &str = "write a claim's name, or set/NAME";
    let target = target(text).map_err(|error| if text.contains('/') { ADVICE } else { error })?;
    matches!(target.kind, Kind::Claim | Kind::ClaimSet).then_some(target).ok_or(ADVICE)
}

pub fn node_name(text: &str) -> Result<String, &'static str> {
    object_name(text.strip_prefix("node/").unwrap_or(text))
}

fn name_of(kind: Kind, text: &str, advice: &'static str) -> Result<String, &'static str> {
    if !text.contains('/') {
        return object_name(text);
    }
    target(text).ok().filter(|target| target.kind == kind).map(|target| target.name).ok_or(advice)
}

/// A duration as a claim's fields take it.
#[derive(Clone)]
pub struct Span {
    pub text: String,
    length: Duration,
}

impl Span {
    /// In whole seconds, as Kubernetes stores times.
    pub fn after(&self, start: Timestamp) -> Result<Timestamp> {
        let end =
            start.checked_add(self.length).and_then(|end| Timestamp::from_second(end.as_second()));
        end.ok().with_context(|| format!("{} from {start:.0} is past the year 9999", self.text))
    }
}

pub fn span(text: &str) -> Result<Span, String> {
    let length = gpuclaim_api::parse_duration(text).map_err(|error| error.to_string())?;
    Ok(Span { text: text.into(), length })
}

/// As in kubectl, a bare number is seconds, and zero is no limit.
pub fn time_limit(text: &str) -> Result<Duration, String> {
    const NONE: Duration = Duration::from_secs(10 * 365 * 86_400);
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(0) => Ok(NONE),
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => gpuclaim_api::parse_duration(text).map_err(|error| error.to_string()),
    }
    .map(|limit| limit.min(NONE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operands_are_read_as_kubectl_prints_them() {
        for (text, expected) in [
            ("train", "gpuclaim/train"),
            ("gpuclaim.gpu.cozystack.io/train", "gpuclaim/train"),
            ("virtualmachine.kubevirt.io/a.b", "vm/a.b"),
            ("VMI/a", "vm/a"),
            ("pods/a", "pod/a"),
            ("sets/a", "gpuclaimset/a"),
            ("gpuclaimset.gpu.cozystack.io/a", "gpuclaimset/a"),
        ] {
            assert_eq!(target(text).unwrap().to_string(), expected);
        }
        for text in ["", "vm/", "job/a", "vm/../a", "pod/a?watch=1", "a,b"] {
            assert!(target(text).is_err(), "{text}");
        }
        assert_eq!((vm_name("a"), vm_name("pod/a")), (Ok("a".into()), Err("write vm/NAME")));
    }

    #[test]
    fn a_time_limit_is_seconds_a_duration_or_none() {
        let seconds = |text| time_limit(text).unwrap().as_secs();
        assert_eq!([seconds("30"), seconds("30s"), seconds("2m")], [30, 30, 120]);
        assert_eq!(seconds("0"), seconds("18446744073709551615"));
        assert!(time_limit("soon").is_err() && time_limit("-1").is_err());
    }
}
