//! From when a claim takes no new consumer, and gives up its units once it is idle.

use std::time::Duration;

use jiff::Timestamp;

use crate::ledger::Ledger;
use crate::objects::Claim;

impl Claim {
    /// `None` if it never expires.
    pub fn expiry(&self) -> Option<Timestamp> {
        self.expires_at
    }

    /// Whatever its phase says yet.
    pub fn is_past_expiry(&self, now: Timestamp) -> bool {
        self.expiry().is_some_and(|time| time <= now)
    }
}

impl Ledger {
    /// For how long the claim may be idle. `None` if for ever.
    pub fn idle_span(&self, claim: &Claim) -> Option<Duration> {
        let class = self.class(&claim.class).map(|class| &class.spec);
        let chosen = claim.release_after_idle.or(class.and_then(|class| class.default_idle));
        chosen.into_iter().chain(class.and_then(|class| class.max_idle)).min()
    }
}
