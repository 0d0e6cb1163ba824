//! What repacking would do now, found by playing it through the engine.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use crate::objects::{Claim, Name};
use crate::{Engine, Purpose};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct RepackForecast {
    /// The idle claims that make way.
    pub moves: Vec<Rebooking>,
    /// The claims that get the room.
    pub served: Vec<Rebooking>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Rebooking {
    pub namespace: Name,
    pub name: Name,
    pub class: Name,
    pub units: u64,
    pub from: Option<Name>,
    pub to: Name,
}

impl Engine {
    /// For an engine that has seen every kind, under rules that let it repack.
    pub fn forecast_repacking(mut self, now: Timestamp) -> RepackForecast {
        let home = |claim: &Claim| Some((claim.meta.key.clone(), claim.home()?.clone()));
        let homes: BTreeMap<_, _> = self.ledger().all::<Claim>().filter_map(home).collect();
        let writes = self.simulate([], now);
        let rebookings = |purposes: &[Purpose]| {
            let meant = writes.iter().filter(|write| purposes.contains(&write.purpose));
            let rebooking = |key| {
                let claim = self.ledger().get::<Claim>(key)?;
                Some(Rebooking {
                    namespace: key.namespace.clone(),
                    name: key.name.clone(),
                    class: claim.class.clone(),
                    units: claim.status.held,
                    from: homes.get(key).cloned(),
                    to: claim.home()?.clone(),
                })
            };
            meant
                .map(|write| &write.key)
                .collect::<BTreeSet<_>>()
                .into_iter()
                .filter_map(rebooking)
                .collect::<Vec<_>>()
        };
        match rebookings(&[Purpose::Repack]) {
            moves if moves.is_empty() => RepackForecast::default(),
            moves => RepackForecast {
                moves,
                served: rebookings(&[Purpose::Bind, Purpose::Grow, Purpose::Move]),
            },
        }
    }
}
