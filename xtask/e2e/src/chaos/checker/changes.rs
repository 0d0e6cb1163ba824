//! What one version of a claim may become in the next.

use super::facts::Claim;

const REST_SECONDS: i64 = 3600;

/// The promise that the change breaks, and how.
pub fn fault(old: &Claim, new: &Claim) -> Option<(u8, String)> {
    let is_idle = old.consumer.is_empty();
    // The template claims of a half-written set may be released, and those under a takeover shrink.
    if new.is_template || new.is_deleting {
        None
    } else if new.phase == "Released" && old.phase != "Released" {
        let is_due = old.due_at.is_some_and(|due| due <= new.seen_at);
        (!is_idle || !is_due).then(|| (6, "was released in use, or before its time".into()))
    } else if old.is_of_order && is_idle && !old.was_used && new.phase == "Pending" {
        // An order is undone.
        None
    } else if old.is_charged() && !new.is_charged() {
        Some((6, format!("became {:?}", new.phase)))
    } else if new.is_charged() && new.held != old.held && new.held != new.count {
        Some((6, format!("of {} says that it holds {}", new.count, new.held)))
    } else if new.held < old.held && !is_idle {
        Some((4, "shrank while it was in use".into()))
    } else if new.repacked_at > old.repacked_at {
        let is_early =
            old.repacked_at.zip(new.repacked_at).is_some_and(|(a, b)| b < a + REST_SECONDS);
        (!is_idle || is_early || !new.is_held())
            .then(|| (4, "was repacked in use, or twice in an hour".into()))
    } else {
        None
    }
}

/// The kinds of change that a long run must have seen.
pub const EXPECTED: [&str; 6] = [
    "claims grown",
    "claims shrunk",
    "claims released",
    "claims queued again",
    "claims repacked",
    "earmarks",
];

pub fn kinds(old: &Claim, new: &Claim) -> impl Iterator<Item = (&'static str, bool)> {
    let is_resized = old.is_charged() && new.is_charged() && !new.is_template;
    EXPECTED.into_iter().zip([
        is_resized && new.held > old.held,
        is_resized && new.held < old.held,
        old.is_charged() && new.phase == "Released",
        old.phase == "Released" && new.phase != "Released",
        new.repacked_at > old.repacked_at,
        !new.earmark.is_empty() && new.earmark != old.earmark,
    ])
}
