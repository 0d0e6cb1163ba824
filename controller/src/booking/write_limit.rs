//! How many writes may be in flight. Pure: the time is passed in.
//!
//! The limit halves when the API server is overloaded, and grows again with each answer once it is not.
//! Trouble that is confined to one namespace leaves it alone: with a small limit, that namespace's slow
//! writes would take all the room from the other tenants.

use std::time::Duration;

use gpuclaim_model::Outcome;
use gpuclaim_model::objects::Name;
use tokio::time::Instant;

const MOST: usize = 64;
const LEAST: usize = 4;
/// A write that has taken this long without a result has timed out, here or in the API server.
const SLOW: Duration = Duration::from_secs(3);
/// How long a sign of overload counts.
const MEMORY: Duration = Duration::from_secs(5);

pub(super) struct WriteLimit {
    limit: usize,
    halved_at: Option<Instant>,
    overloaded_at: Option<Instant>,
    /// The last write that timed out: when, and in which namespace.
    last_timeout: Option<(Instant, Name)>,
}

impl WriteLimit {
    pub fn new() -> Self {
        Self { limit: MOST, halved_at: None, overloaded_at: None, last_timeout: None }
    }

    pub fn get(&self) -> usize {
        self.limit
    }

    pub fn finished(&mut self, namespace: &Name, sent: Instant, outcome: &Outcome, now: Instant) {
        match outcome {
            Outcome::Unknown { retry_after: Some(_), .. } if now - sent < SLOW => {
                self.overloaded(sent, now)
            }
            // A withheld write is slow if the live read before it is.
            Outcome::Unknown { .. } | Outcome::Withheld if now - sent >= SLOW => {
                let last = self.last_timeout.replace((now, namespace.clone()));
                if last.is_some_and(|(at, other)| now - at <= MEMORY && other != *namespace) {
                    self.overloaded(sent, now);
                }
            }
            Outcome::Applied | Outcome::Unchanged | Outcome::Conflict
                if self.overloaded_at.is_none_or(|at| now - at > MEMORY) =>
            {
                self.limit = MOST.min(self.limit + 1);
            }
            _ => {}
        }
    }

    /// A call that was sent at `sent` has met an overloaded API server. All those that were sent under one
    /// limit halve it only once.
    pub fn overloaded(&mut self, sent: Instant, now: Instant) {
        self.overloaded_at = Some(now);
        if self.halved_at.is_none_or(|at| at <= sent) {
            self.limit = LEAST.max(self.limit / 2);
            self.halved_at = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNANSWERED: Outcome = Outcome::Unknown { retry_after: None };
    const THROTTLED: Outcome = Outcome::Unknown { retry_after: Some(Duration::from_secs(1)) };

    /// The limit after each round. A round's writes leave together, one in each namespace that its text has
    /// a letter for, and end so many seconds later.
    fn limits(rounds: &[(&str, u64, Outcome)]) -> Vec<usize> {
        let (mut limit, mut now) = (WriteLimit::new(), Instant::now());
        let mut limits = Vec::new();
        for (namespaces, seconds, outcome) in rounds {
            let sent = now;
            now += Duration::from_secs(*seconds);
            for namespace in namespaces.chars() {
                limit.finished(&namespace.to_string().as_str().into(), sent, outcome, now);
            }
            limits.push(limit.get());
        }
        limits
    }

    #[test]
    fn each_round_of_timeouts_or_throttling_halves_the_limit_down_to_a_floor() {
        assert_eq!(limits(&vec![("abab", 5, UNANSWERED); 5]), [32, 16, 8, 4, 4]);
        assert_eq!(limits(&vec![("aaa", 1, THROTTLED); 2]), [32, 16]);
        assert_eq!(limits(&[("ab", 5, Outcome::Withheld)]), [32]);
    }

    #[test]
    fn it_grows_once_the_overload_is_over_and_never_past_64() {
        let many = "a".repeat(100);
        let rounds = [
            ("a", 1, THROTTLED),
            ("aaa", 5, Outcome::Applied),
            ("aaa", 1, Outcome::Applied),
            ("aaa", 1, UNANSWERED),
            (&many, 1, Outcome::Applied),
        ];
        assert_eq!(limits(&rounds), [32, 32, 35, 35, 64]);
    }

    #[test]
    fn quick_failures_and_the_timeouts_of_one_namespace_leave_it_alone() {
        let rounds = [
            ("abab", 0, UNANSWERED),
            ("abab", 0, Outcome::Refused("forbidden".into())),
            ("abab", 0, Outcome::Withheld),
            ("aaaa", 5, UNANSWERED),
            ("aaaa", 5, UNANSWERED),
            ("b", 6, UNANSWERED),
        ];
        assert_eq!(limits(&rounds), [64; 6]);
    }
}
