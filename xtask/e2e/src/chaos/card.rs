//! The card that leaves the PCI bus and returns. Kubelet goes on offering it, so only the agent can tell.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::time::sleep;

use super::checker::{LONGEST_LAG_SECONDS, Site};
use super::rig::Rig;
use super::site::{self, CLASSES, STEADY_NODE};
use crate::simulator::hardware::Card;

const CARD: Card = Card(3);

/// Returns only with an error.
pub async fn lose_again_and_again(rig: &Rig, mut dice: Rng) -> Result<()> {
    // By turns, it is back before the controller must have noticed, and long after.
    let lag = LONGEST_LAG_SECONDS.unsigned_abs();
    for absence in [2..20, lag + 15..lag + 45].into_iter().cycle() {
        sleep(Duration::from_secs(dice.u64(10..40))).await;
        set_present(rig, false)?;
        sleep(Duration::from_secs(dice.u64(absence))).await;
        set_present(rig, true)?;
    }
    Ok(())
}

pub fn set_present(rig: &Rig, is_present: bool) -> Result<()> {
    let sysfs = rig.local.sysfs(STEADY_NODE);
    match (sysfs.has(CARD), is_present) {
        (false, true) => sysfs.plug(CARD)?,
        (true, false) => sysfs.unplug(CARD)?,
        _ => {}
    }
    Ok(())
}

pub fn site_without_it() -> Site {
    let mut site = site::site();
    if let Some(units) = site.nodes.get_mut(STEADY_NODE).and_then(|it| it.get_mut(CLASSES[0])) {
        *units -= 1;
    }
    site
}
