//! Deadlines for calls to the API server, and pauses between attempts.

use std::time::Duration;

use gpuclaim_model::backoff;

/// The longest pause that a server may ask for; a wild `Retry-After` must not park us for good.
pub(crate) const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Why a call to the API server gave no result.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// A write that timed out may still have been applied.
    #[error("the API server did not answer within {0:?}")]
    TimedOut(Duration),
    #[error("{}", describe(.0))]
    Failed(Box<kube::Error>),
}

impl CallError {
    /// The HTTP status, if the API server answered.
    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// The pause that the API server asked for.
    pub fn retry_after(&self) -> Option<Duration> {
        let seconds =
            self.status()?.details.as_ref().map_or(0, |details| details.retry_after_seconds);
        // Flow control answers 429 with the pause in a header alone, which the client drops. It starts at 1 s.
        let seconds = seconds.max(u32::from(self.code() == Some(429)));
        (seconds > 0).then(|| Duration::from_secs(seconds.into()).min(LONGEST_RETRY_AFTER))
    }

    fn status(&self) -> Option<&kube::core::Status> {
        let Self::Failed(error) = self else { return None };
        if let kube::Error::Api(status) = &**error { Some(status) } else { None }
    }
}

impl From<kube::Error> for CallError {
    fn from(error: kube::Error) -> Self {
        Self::Failed(Box::new(error))
    }
}

/// Gives a call to the API server a deadline.
pub async fn within<T>(
    limit: Duration,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, CallError> {
    Ok(tokio::time::timeout(limit, call).await.map_err(|_| CallError::TimedOut(limit))??)
}

/// The server's message, or the innermost cause: the client's own wording hides both.
fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return format!("{} (HTTP {})", status.message, status.code);
    }
    root_cause(error).to_string()
}

/// The error at the bottom of a chain, such as "Connection refused".
pub fn root_cause<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> &'a (dyn std::error::Error + 'static) {
    error.source().map_or(error, root_cause)
}

/// Counts failures for [`backoff::pause`].
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    failures: u32,
}

impl Backoff {
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, failures: 0 }
    }

    /// The next pause, which is never shorter than the server's `retry_after`.
    pub fn pause(&mut self, retry_after: Option<Duration>) -> Duration {
        let pause = backoff::pause(self.first, self.cap, self.failures, fastrand::u64(..));
        self.failures = self.failures.saturating_add(1);
        pause + retry_after.unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_with_jitter_up_to_the_cap() {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(500));
        for full in [100, 200, 400, 500, 500] {
            assert!((full / 2..=full).contains(&backoff.pause(None).as_millis()));
        }
        backoff.reset();
        assert!(backoff.pause(None) <= Duration::from_millis(100));
        assert!(backoff.pause(Some(Duration::from_secs(7))) >= Duration::from_secs(7));
    }

    #[test]
    fn the_servers_pause_is_kept_within_bounds() {
        let asked = |status: serde_json::Value| {
            CallError::from(kube::Error::Api(serde_json::from_value(status).unwrap())).retry_after()
        };
        assert_eq!(asked(serde_json::json!({"code": 500})), None);
        assert_eq!(asked(serde_json::json!({"code": 429})), Some(Duration::from_secs(1)));
        let after = |seconds: u32| {
            asked(serde_json::json!({"code": 503, "details": {"retryAfterSeconds": seconds}}))
        };
        assert_eq!(after(4), Some(Duration::from_secs(4)));
        assert_eq!(after(86_400), Some(LONGEST_RETRY_AFTER));
    }
}
