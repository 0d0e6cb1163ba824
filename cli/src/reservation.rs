//! A claim or a claim set, for the commands that take either.

use anyhow::{Result, bail};
use gpuclaim_model::explain::reference;
use gpuclaim_model::ledger::Ledger;
use gpuclaim_model::objects::{Claim, ClaimSet, Key, Kind, Meta};
use serde_json::{Value, json};

use crate::cluster::{Cluster, object_path};
use crate::flags::Target;
use crate::load;

#[derive(Clone)]
pub enum Reservation {
    Claim(Box<Claim>),
    Set(Box<ClaimSet>),
}

impl Reservation {
    /// One that the tenant made, and so may edit.
    pub async fn own(cluster: &Cluster, target: &Target) -> Result<Self> {
        let ledger =
            load::namespace(cluster, &cluster.namespace, &[Kind::Claim], &[Kind::ClaimSet]).await?;
        let found = Self::find(&ledger, &cluster.namespace, target)?;
        let claim = found.spec();
        if let Some(owner) = claim.owner.as_deref() {
            bail!(
                "{found} is a template claim of {}, and cannot be resized. Change the workload's GPU count instead",
                reference(owner)
            );
        }
        match (&found, &claim.membership) {
            _ if claim.is_of_gang() => bail!(
                "{found} was made for a gang, and follows its pods. Change their template instead"
            ),
            (Self::Claim(_), Some(it)) => bail!(
                "{found} is a member of a claim set, and follows its template. Name set/{} instead",
                it.set.name
            ),
            _ => Ok(found),
        }
    }

    pub fn find(ledger: &Ledger, namespace: &str, target: &Target) -> Result<Self> {
        let key = Key::new(namespace, &target.name);
        Ok(match target.kind_in(ledger, &key) {
            Kind::ClaimSet => Self::Set(load::find::<ClaimSet>(ledger, &key)?.clone().into()),
            _ => Self::Claim(load::find::<Claim>(ledger, &key)?.clone().into()),
        })
    }

    pub fn kind(&self) -> Kind {
        if let Self::Set(_) = self { Kind::ClaimSet } else { Kind::Claim }
    }

    pub fn meta(&self) -> &Meta {
        match self {
            Self::Claim(claim) => &claim.meta,
            Self::Set(set) => &set.meta,
        }
    }

    /// The claim, or the set's template.
    pub fn spec(&self) -> &Claim {
        match self {
            Self::Claim(claim) => claim,
            Self::Set(set) => &set.template,
        }
    }

    pub fn path(&self) -> String {
        object_path(self.kind(), self.meta().namespace(), self.meta().name())
    }

    /// The merge patch that gives [`Self::spec`] these fields.
    pub fn patch(&self, fields: Value) -> Value {
        match self {
            Self::Claim(_) => json!({"spec": fields}),
            Self::Set(_) => json!({"spec": {"template": fields}}),
        }
    }
}

impl std::fmt::Display for Reservation {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}", self.kind().endpoint().kind.to_lowercase(), self.meta().name())
    }
}
