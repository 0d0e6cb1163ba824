//! When a view counts as stale, and when a list or watch is overdue. Pure: the time is passed in.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    /// For one page of a list.
    pub page_deadline: Duration,
    /// For the headers of a watch, and for small calls.
    pub call_deadline: Duration,
    /// The server is asked to end each watch after this. One that outlives it by `slack` has gone silent.
    pub watch_seconds: u32,
    pub slack: Duration,
    /// A watch has to stay open this long to count as working; an error may follow its headers.
    pub steady_after: Duration,
    /// Trouble shorter than this is not reported.
    pub failing_after: Duration,
    pub first_pause: Duration,
    pub longest_pause: Duration,
    pub unserved_pause: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            page_deadline: Duration::from_secs(30),
            call_deadline: Duration::from_secs(10),
            watch_seconds: 20,
            slack: Duration::from_secs(3),
            steady_after: Duration::from_millis(500),
            failing_after: Duration::from_secs(5),
            first_pause: Duration::from_millis(100),
            longest_pause: Duration::from_secs(3),
            unserved_pause: Duration::from_secs(2),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Due {
    Failing(String),
    Steady {
        was_failing: bool,
    },
    /// The request in flight must be given up.
    Overdue(&'static str),
}

pub(super) struct Health {
    timing: Timing,
    trouble: Option<Trouble>,
    /// When the request in flight is given up, and why.
    deadline: Option<(Instant, &'static str)>,
    steady_at: Option<Instant>,
}

struct Trouble {
    since: Instant,
    cause: String,
    is_reported: bool,
}

impl Health {
    pub(super) fn new(timing: Timing) -> Self {
        Self { timing, trouble: None, deadline: None, steady_at: None }
    }

    pub(super) fn is_troubled(&self) -> bool {
        self.trouble.is_some()
    }

    /// A consumer that was busy has not read what the server sent, which is no fault of the server's.
    pub(super) fn polled(&mut self, now: Instant) {
        if let Some((deadline, _)) = &mut self.deadline {
            *deadline = (*deadline).max(now + self.timing.slack);
        }
    }

    pub(super) fn listing(&mut self, now: Instant) {
        self.deadline =
            Some((now + self.timing.page_deadline, "the API server did not answer a list in time"));
    }

    pub(super) fn opening(&mut self, now: Instant) {
        self.steady_at = None;
        self.deadline = Some((
            now + self.timing.call_deadline,
            "the API server did not answer a watch in time",
        ));
        let cause = || "the watch does not stay open".into();
        self.trouble.get_or_insert_with(|| Trouble {
            since: now,
            cause: cause(),
            is_reported: false,
        });
    }

    pub(super) fn opened(&mut self, now: Instant) {
        let life = Duration::from_secs(self.timing.watch_seconds.into()) + self.timing.slack;
        self.deadline = Some((now + life, "the watch went silent"));
        self.steady_at = Some(now + self.timing.steady_after);
    }

    pub(super) fn failed(&mut self, now: Instant, cause: String) {
        (self.deadline, self.steady_at) = (None, None);
        match &mut self.trouble {
            Some(trouble) => trouble.cause = cause,
            None => self.trouble = Some(Trouble { since: now, cause, is_reported: false }),
        }
    }

    /// The server has told the whole truth about the kind. Returns whether a failure had been reported.
    pub(super) fn settled(&mut self) -> bool {
        (self.deadline, self.steady_at) = (None, None);
        self.trouble.take().is_some_and(|trouble| trouble.is_reported)
    }

    /// When to call [`Self::due`].
    pub(super) fn alarm(&self) -> Instant {
        let times =
            [self.steady_at, self.failing_at(), self.deadline.map(|(deadline, _)| deadline)];
        times
            .into_iter()
            .flatten()
            .min()
            .unwrap_or_else(|| Instant::now() + self.timing.page_deadline)
    }

    pub(super) fn due(&mut self, now: Instant) -> Option<Due> {
        if self.steady_at.take_if(|at| *at <= now).is_some() {
            return Some(Due::Steady {
                was_failing: self.trouble.take().is_some_and(|trouble| trouble.is_reported),
            });
        }
        if let Some((_, cause)) = self.deadline.take_if(|(at, _)| *at <= now) {
            // By now the view has been stale for long enough, so it is reported without more delay.
            let since = now.checked_sub(self.timing.failing_after).unwrap_or(now);
            self.failed(since, cause.into());
            return Some(Due::Overdue(cause));
        }
        self.failing_at().filter(|at| *at <= now)?;
        let trouble = self.trouble.as_mut()?;
        trouble.is_reported = true;
        Some(Due::Failing(trouble.cause.clone()))
    }

    fn failing_at(&self) -> Option<Instant> {
        let trouble = self.trouble.as_ref().filter(|trouble| !trouble.is_reported)?;
        Some(trouble.since + self.timing.failing_after)
    }
}
