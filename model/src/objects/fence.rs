//! A GPUNode's `status.reserved`, the fence: the DRA devices that nobody but us may allocate.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Card, ClaimId, DeviceId, Key, Name};

/// One device that is fenced for a claim, with those that cannot be used beside it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fenced {
    pub claim: ClaimId,
    pub driver: Name,
    pub card: Card,
    /// Names in the same pool.
    pub conflicts: Vec<Name>,
    pub since: Timestamp,
    /// Differs each time that the device is fenced.
    pub serial: Name,
}

impl Fenced {
    pub fn id(&self) -> DeviceId {
        self.card.id(&self.driver)
    }

    pub fn covers(&self, id: &DeviceId) -> bool {
        (&self.driver, &self.card.pool) == (&id.driver, &id.pool)
            && (self.card.device == id.device || self.conflicts.contains(&id.device))
    }
}

/// The list has an entry of its own for each conflict, so that any reader sees all that is fenced.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WireFenced {
    driver: Name,
    #[serde(flatten)]
    card: Card,
    #[serde(rename = "claimUID")]
    claim_uid: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    conflict_of: Option<Name>,
    #[serde(skip_serializing_if = "Name::is_empty")]
    claim_namespace: Name,
    #[serde(skip_serializing_if = "Name::is_empty")]
    claim_name: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Name::is_empty")]
    serial: Name,
}

pub(super) fn read_fence(entries: Vec<WireFenced>) -> Vec<Fenced> {
    let mut fence = Vec::<Fenced>::new();
    for entry in entries {
        // Conflicts follow their device.
        match fence.last_mut().filter(|last| entry.conflict_of.as_ref() == Some(&last.card.device))
        {
            Some(last) => last.conflicts.push(entry.card.device),
            None => fence.push(Fenced {
                claim: ClaimId {
                    key: Key::new(entry.claim_namespace, entry.claim_name),
                    uid: entry.claim_uid,
                },
                driver: entry.driver,
                card: entry.card,
                conflicts: Vec::new(),
                since: entry.since.unwrap_or_default(),
                serial: entry.serial,
            }),
        }
    }
    fence
}

/// The status patch that stores this fence.
pub(crate) fn fence_patch<'a>(fence: impl IntoIterator<Item = &'a Fenced>) -> Value {
    let mut entries = Vec::new();
    for Fenced { claim, driver, card, conflicts, since, serial } in fence {
        let common = WireFenced {
            driver: driver.clone(),
            claim_uid: claim.uid.clone(),
            ..WireFenced::default()
        };
        entries.push(WireFenced {
            card: card.clone(),
            claim_namespace: claim.key.namespace.clone(),
            claim_name: claim.key.name.clone(),
            since: Some(*since),
            serial: serial.clone(),
            ..common.clone()
        });
        entries.extend(conflicts.iter().map(|device| WireFenced {
            card: Card { pool: card.pool.clone(), device: device.clone(), ..Card::default() },
            conflict_of: Some(card.device.clone()),
            ..common.clone()
        }));
    }
    json!({"reserved": Some(entries).filter(|it| !it.is_empty())})
}
