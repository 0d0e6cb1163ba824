//! What a Lease means, and how it changes. Pure: every time is passed in.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use tokio::time::Instant;

/// A Lease edited to last for years must not stop all booking.
const LONGEST_LEASE: Duration = Duration::from_secs(300);

/// The Lease as a rival last saw it.
#[derive(Clone, Debug)]
pub(super) struct Sighting {
    /// The holder and its renewal time, which is only ever compared for equality.
    renewal: Option<(String, Option<MicroTime>)>,
    free_at: Instant,
    is_missing: bool,
}

impl Sighting {
    pub(super) fn after(
        last: Option<Self>,
        found: Option<&Lease>,
        now: Instant,
        ours: Duration,
    ) -> Self {
        let Some(lease) = found else {
            // Deleting the Lease does not stop its holder, which may have renewed since our last look.
            let free_at = match last {
                Some(last) if last.is_missing => last.free_at,
                Some(Self { renewal: Some(_), .. }) => now + ours,
                _ => now,
            };
            return Self { renewal: None, free_at, is_missing: true };
        };
        let spec = lease.spec.clone().unwrap_or_default();
        let renewal = spec
            .holder_identity
            .filter(|holder| !holder.is_empty())
            .map(|holder| (holder, spec.renew_time));
        let theirs = Duration::from_secs(
            spec.lease_duration_seconds.unwrap_or(0).max(0).unsigned_abs().into(),
        );
        let free_at = match last {
            _ if renewal.is_none() => now,
            Some(last) if last.renewal == renewal => last.free_at,
            _ => now + theirs.min(LONGEST_LEASE).max(ours),
        };
        Self { renewal, free_at, is_missing: false }
    }

    pub(super) fn is_free(&self, now: Instant) -> bool {
        self.free_at <= now
    }
}

/// One spell as the holder. Its start tells it from that of an earlier process with the same name.
#[derive(Clone, Debug)]
pub(super) struct Tenure {
    identity: String,
    acquired: MicroTime,
}

impl Tenure {
    pub(super) fn new(identity: &str, now: Timestamp) -> Self {
        // The API server keeps microseconds.
        let acquired = MicroTime(Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now));
        Self { identity: identity.into(), acquired }
    }

    pub(super) fn holds(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().is_some_and(|spec| {
            spec.holder_identity.as_ref() == Some(&self.identity)
                && spec.acquire_time.as_ref() == Some(&self.acquired)
        })
    }

    /// `lease` as held by us from `now` on, whoever held it before.
    pub(super) fn renew(&self, mut lease: Lease, now: Timestamp, duration: Duration) -> Lease {
        let is_transition = !self.holds(&lease);
        let spec = lease.spec.get_or_insert_default();
        if is_transition {
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.acquire_time = Some(self.acquired.clone());
        spec.renew_time = Some(MicroTime(now));
        spec.lease_duration_seconds = Some(i32::try_from(duration.as_secs()).unwrap_or(i32::MAX));
        lease
    }
}

pub(super) fn freed(mut lease: Lease) -> Lease {
    lease.spec.get_or_insert_default().holder_identity = None;
    lease
}

/// The deadline after a renewal. One that is answered too late does not bring the term back.
pub(super) fn extend(deadline: Option<Instant>, renewed: Instant, now: Instant) -> Option<Instant> {
    deadline.filter(|deadline| now < *deadline).map(|_| renewed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASE: Duration = Duration::from_secs(15);

    fn held(identity: &str, renewed: i64) -> Option<Lease> {
        let renewed = Timestamp::from_second(renewed).unwrap();
        Some(Tenure::new(identity, Timestamp::UNIX_EPOCH).renew(Lease::default(), renewed, LEASE))
    }

    /// The second at which a rival may take over, after seeing these Leases at these seconds.
    fn free_at(seen: &[(u64, Option<Lease>)]) -> u64 {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let last = seen.iter().fold(None, |last, (second, lease)| {
            Some(Sighting::after(last, lease.as_ref(), at(*second), LEASE))
        });
        (0..).find(|second| last.as_ref().unwrap().is_free(at(*second))).unwrap()
    }

    #[test]
    fn a_lease_expires_by_the_rivals_clock_from_the_last_change_seen() {
        assert_eq!(free_at(&[(3, held("a", 0))]), 18);
        assert_eq!(free_at(&[(3, held("a", 4_000_000_000)), (9, held("a", 4_000_000_000))]), 18);
        assert_eq!(free_at(&[(3, held("a", 7)), (9, held("a", 5))]), 24);
        assert_eq!(free_at(&[(3, held("a", 7)), (9, held("b", 7))]), 24);
    }

    #[test]
    fn a_new_or_released_lease_is_free_at_once() {
        assert_eq!(free_at(&[(3, None)]), 3);
        assert_eq!(free_at(&[(3, held("a", 0)), (4, held("a", 0).map(freed))]), 4);
        assert_eq!(free_at(&[(3, held("", 0))]), 3);
    }

    #[test]
    fn a_deleted_lease_is_waited_out() {
        assert_eq!(free_at(&[(3, held("a", 0)), (5, None), (9, None)]), 20);
    }

    #[test]
    fn the_holders_duration_counts_within_bounds() {
        for (seconds, expected) in [(-1, 15), (1, 15), (40, 40), (i32::MAX, 300)] {
            let mut lease = held("a", 0).unwrap();
            lease.spec.as_mut().unwrap().lease_duration_seconds = Some(seconds);
            assert_eq!(free_at(&[(0, Some(lease))]), expected);
        }
    }

    #[test]
    fn a_restarted_process_does_not_inherit_its_namesakes_lease() {
        let (lease, now) =
            (held("a", 0).unwrap(), Timestamp::from_nanosecond(1_000_000_123).unwrap());
        let restarted = Tenure::new("a", now);
        assert!(!restarted.holds(&lease));
        let renewed = restarted.renew(restarted.renew(lease, now, LEASE), now, LEASE);
        let stored: Lease = serde_json::from_value(serde_json::json!(renewed)).unwrap();
        assert!(restarted.holds(&stored));
        assert_eq!(stored.spec.unwrap().lease_transitions, Some(1));
    }

    #[test]
    fn a_late_renewal_does_not_bring_a_term_back() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        assert_eq!(extend(Some(at(10)), at(18), at(9)), Some(at(18)));
        assert_eq!(extend(Some(at(10)), at(18), at(10)), None);
        assert_eq!(extend(None, at(18), at(9)), None);
    }
}
