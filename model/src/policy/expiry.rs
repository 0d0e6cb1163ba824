//! From when a claim takes no new consumer, and gives up its units once it is idle.

use jiff::Timestamp;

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
