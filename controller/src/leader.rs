//! One writer: leader election on a Lease, by compare-and-swap.
//!
//! The leader counts its term from the moment it *sent* its last successful renewal, and a rival counts
//! the lease from the moment it *saw* the last change. A term is shorter than a lease, so it has ended
//! before a rival may take over, and no two clocks are ever compared. A term that has ended never resumes.

mod record;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use gpuclaim_service::retry::{Backoff, CallError, within};
use gpuclaim_service::{CancellationToken, Lenient, metrics};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use kube::api::{Api, PostParams};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::record::{Sighting, Tenure};

/// On the Lease: where its holder serves the extender.
const ADDRESS_ANNOTATION: &str = "gpu.cozystack.io/extender-address";
/// On the Lease: the time up to which its holders have stored all usage.
const CHECKPOINT_ANNOTATION: &str = "gpu.cozystack.io/usage-stored-until";
const LEASE_NAME: &str = "gpuclaim-controller";

#[derive(Clone, Copy, Debug)]
struct Timing {
    /// How long rivals wait after the last renewal that they saw.
    lease: Duration,
    /// How long a renewal entitles us to write. The rest of `lease` is for writes still inside the API server.
    term: Duration,
    renew_every: Duration,
    /// A renewal that takes longer stops new writes, early enough for those in flight to end within the term.
    overdue_after: Duration,
    /// How often a rival reads the Lease. Unlike a watch, a read cannot go silent.
    look_every: Duration,
    call_deadline: Duration,
}

const TIMING: Timing = Timing {
    lease: Duration::from_secs(15),
    term: Duration::from_secs(10),
    renew_every: Duration::from_secs(2),
    overdue_after: Duration::from_secs(1),
    look_every: Duration::from_millis(400),
    call_deadline: Duration::from_secs(3),
};

/// A candidate for the leadership.
pub struct Elector {
    leases: Leases,
    identity: String,
    sighting: Option<Sighting>,
    address: Option<SocketAddr>,
    rival: watch::Sender<Option<SocketAddr>>,
}

/// The right to write, until it is lost or released. Renewals stop when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Term {
    /// `None` once the keeper has seen the term end. The sender goes when the keeper has finished.
    deadline: watch::Receiver<Option<Instant>>,
    is_overdue: watch::Receiver<bool>,
    release: CancellationToken,
    checkpoint: watch::Sender<Option<Timestamp>>,
}

impl Elector {
    /// `identity` is shown as the Lease's holder. Safety does not depend on its being unique.
    pub fn new(client: kube::Client, namespace: &str, identity: &str) -> Self {
        metrics::LEADER.gauge().record(0, &[]);
        let leases = Leases { api: Api::namespaced(client, namespace), timing: TIMING };
        Self {
            leases,
            identity: identity.into(),
            sighting: None,
            address: None,
            rival: watch::Sender::default(),
        }
    }

    /// Publishes `address` while this replica leads. The receiver has that of another replica that does.
    pub fn exchange_addresses(
        &mut self,
        address: Option<SocketAddr>,
    ) -> watch::Receiver<Option<SocketAddr>> {
        self.address = address;
        self.rival.subscribe()
    }

    /// Waits until this replica leads. Call it again after a term is lost.
    pub async fn acquire(&mut self) -> Term {
        let timing = self.leases.timing;
        let mut backoff = Backoff::new(timing.look_every, timing.renew_every);
        let mut attempt = None;
        let mut last_problem = String::new();
        loop {
            let pause = match self.try_acquire(&mut attempt).await {
                Ok(Some(term)) => return term,
                Ok(None) => {
                    backoff.reset();
                    timing.look_every
                }
                // Another replica was faster.
                Err(error) if error.code() == Some(409) => timing.look_every,
                Err(error) => {
                    let cause = error.to_string();
                    if cause != last_problem {
                        tracing::warn!(cause, "cannot read or take the lease; trying again");
                    }
                    last_problem = cause;
                    backoff.pause(error.retry_after())
                }
            };
            sleep(pause).await;
        }
    }

    /// `attempt` is our last try, which may have been stored although its reply was lost.
    async fn try_acquire(
        &mut self,
        attempt: &mut Option<Tenure>,
    ) -> Result<Option<Term>, CallError> {
        let timing = self.leases.timing;
        let found = self.leases.read().await?;
        let sighting =
            Sighting::after(self.sighting.take(), found.as_ref(), Instant::now(), timing.lease);
        let is_free = self.sighting.insert(sighting).is_free(Instant::now());
        let own =
            attempt.take().filter(|tenure| found.as_ref().is_some_and(|lease| tenure.holds(lease)));
        let is_taken = !is_free && own.is_none();
        let rival = found
            .as_ref()
            .filter(|_| is_taken)
            .and_then(|it| it.annotations().get(ADDRESS_ANNOTATION)?.parse().ok());
        self.rival.send_if_modified(|known| std::mem::replace(known, rival) != rival);
        if is_taken {
            return Ok(None);
        }
        let tenure =
            attempt.insert(own.unwrap_or_else(|| Tenure::new(&self.identity, Timestamp::now())));
        let mut lease = found.unwrap_or_default();
        lease.metadata.name = Some(LEASE_NAME.into());
        lease.annotations_mut().remove(ADDRESS_ANNOTATION);
        lease
            .annotations_mut()
            .extend(self.address.map(|it| (ADDRESS_ANNOTATION.into(), it.to_string())));
        let sent_at = Instant::now();
        let lease = self.leases.write(&tenure.renew(lease, Timestamp::now(), timing.lease)).await?;
        self.sighting = Some(Sighting::after(None, Some(&lease), Instant::now(), timing.lease));

        tracing::info!(identity = self.identity, "leading");
        metrics::LEADER.gauge().record(1, &[]);
        let (sender, deadline) = watch::channel(Some(sent_at + timing.term));
        let release = CancellationToken::new();
        let checkpoint = watch::Sender::new(
            lease.annotations().get(CHECKPOINT_ANNOTATION).and_then(|it| it.parse().ok()),
        );
        let keeper = Keeper {
            checkpoint: checkpoint.subscribe(),
            leases: self.leases.clone(),
            tenure: tenure.clone(),
            lease,
            deadline: sender,
            is_overdue: watch::Sender::new(false),
        };
        let is_overdue = keeper.is_overdue.subscribe();
        tokio::spawn(keeper.run(release.clone()));
        Ok(Some(Term { deadline, is_overdue, release, checkpoint }))
    }
}

impl Term {
    /// The time by which any write must have finished, or `None` once the term is over.
    pub fn deadline(&self) -> Option<Instant> {
        let deadline = self.deadline.borrow();
        // The clock is read here too: after a pause of the process, this may run before the keeper.
        deadline.filter(|deadline| Instant::now() < *deadline && !self.release.is_cancelled())
    }

    /// Waits while a renewal of the Lease is overdue, and then gives [`Self::deadline`]. Our writes and the
    /// renewals share one quota at the API server, so a write that started now could cost the term.
    pub async fn turn_to_write(&self) -> Option<Instant> {
        // An error means that the keeper has finished.
        let _ = self.is_overdue.clone().wait_for(|is_overdue| !is_overdue).await;
        self.deadline()
    }

    /// Returns once a renewal is overdue, or once none is. After the term, neither changes.
    pub async fn until_overdue_is(&self, wanted: bool) {
        if self.is_overdue.clone().wait_for(|is_overdue| *is_overdue == wanted).await.is_err() {
            std::future::pending().await
        }
    }

    /// The time up to which all usage is stored, as this or an earlier leader has set it.
    pub fn checkpoint(&self) -> Option<Timestamp> {
        *self.checkpoint.borrow()
    }

    /// It goes with the next renewal, and so costs no write of its own.
    pub fn set_checkpoint(&self, time: Timestamp) {
        self.checkpoint.send_replace(Some(time));
    }

    /// Returns once the term is over.
    pub async fn lost(&self) {
        // An error means that the keeper has finished, which ends the term too.
        let _ = self.deadline.clone().wait_for(Option::is_none).await;
    }

    /// Ends the term and frees the Lease, so that a rival takes over at once.
    ///
    /// Every write must have been answered by now. If one has not, drop the term instead and let it expire.
    pub async fn release(&self) {
        self.release.cancel();
        let mut deadline = self.deadline.clone();
        while deadline.changed().await.is_ok() {}
    }
}

/// Renews one term.
struct Keeper {
    leases: Leases,
    tenure: Tenure,
    /// As last read or written.
    lease: Lease,
    deadline: watch::Sender<Option<Instant>>,
    is_overdue: watch::Sender<bool>,
    checkpoint: watch::Receiver<Option<Timestamp>>,
}

impl Keeper {
    async fn run(mut self, release: CancellationToken) {
        let deadline = self.deadline.clone();
        let lost_because = tokio::select! {
            biased;
            () = expiry(&deadline) => Some("the lease could not be renewed in time"),
            () = release.cancelled() => None,
            () = deadline.closed() => Some("the term was given up"),
            () = self.renew_until_taken() => Some("the lease was taken or deleted"),
        };
        deadline.send_replace(None);
        metrics::LEADER.gauge().record(0, &[]);
        match lost_because {
            Some(cause) => tracing::warn!(cause, "no longer leading"),
            None => self.hand_over().await,
        }
    }

    async fn renew_until_taken(&mut self) {
        let (timing, is_overdue) = (self.leases.timing, self.is_overdue.clone());
        loop {
            sleep(timing.renew_every).await;
            let mut renewal = pin!(self.renew());
            let is_ours = match timeout(timing.overdue_after, &mut renewal).await {
                Ok(is_ours) => is_ours,
                Err(_) => {
                    tracing::warn!("a renewal of the lease is overdue; no new write starts");
                    is_overdue.send_replace(true);
                    renewal.await
                }
            };
            if !is_ours {
                return;
            }
            is_overdue.send_replace(false);
        }
    }

    /// Tries until the API server answers, and says whether the Lease is still ours.
    async fn renew(&mut self) -> bool {
        let timing = self.leases.timing;
        let mut backoff = Backoff::new(timing.look_every / 4, timing.renew_every / 2);
        loop {
            let sent_at = Instant::now();
            match self
                .swap(|tenure, lease| tenure.renew(lease, Timestamp::now(), timing.lease))
                .await
            {
                Ok(false) => return false,
                Ok(true) => {
                    self.deadline.send_modify(|deadline| {
                        *deadline =
                            record::extend(*deadline, sent_at + timing.term, Instant::now());
                    });
                    return true;
                }
                Err(error) => {
                    tracing::warn!(cause = %error, "cannot renew the lease; trying again");
                    sleep(backoff.pause(error.retry_after())).await;
                }
            }
        }
    }

    async fn hand_over(&mut self) {
        let limit = self.leases.timing.call_deadline;
        let freed = timeout(limit, self.swap(|_, lease| record::freed(lease))).await;
        match freed.unwrap_or(Err(CallError::TimedOut(limit))) {
            Ok(_) => tracing::info!("handed the lease over"),
            Err(error) => {
                tracing::warn!(cause = %error, "cannot hand the lease over; it will expire")
            }
        }
    }

    /// Changes the Lease if it is still ours, and says whether it was.
    async fn swap(&mut self, change: impl Fn(&Tenure, Lease) -> Lease) -> Result<bool, CallError> {
        let checkpoint = *self.checkpoint.borrow();
        let change = |tenure, mut lease: Lease| {
            lease
                .annotations_mut()
                .extend(checkpoint.map(|it| (CHECKPOINT_ANNOTATION.into(), it.to_string())));
            change(tenure, lease)
        };
        match self.leases.write(&change(&self.tenure, self.lease.clone())).await {
            Ok(lease) => self.lease = lease,
            // The conflict may be with a renewal of our own whose reply was lost.
            Err(error) if matches!(error.code(), Some(404 | 409)) => {
                let Some(lease) =
                    self.leases.read().await?.filter(|lease| self.tenure.holds(lease))
                else {
                    return Ok(false);
                };
                self.lease = self.leases.write(&change(&self.tenure, lease)).await?;
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

/// Returns when the deadline has passed without being moved.
async fn expiry(deadline: &watch::Sender<Option<Instant>>) {
    let ahead = || deadline.borrow().filter(|at| Instant::now() < *at);
    while let Some(at) = ahead() {
        sleep_until(at).await;
    }
}

#[derive(Clone)]
struct Leases {
    api: Api<Lenient<Lease>>,
    timing: Timing,
}

impl Leases {
    async fn read(&self) -> Result<Option<Lease>, CallError> {
        let found = within(self.timing.call_deadline, self.api.get_opt(LEASE_NAME)).await?;
        Ok(found.map(|lease| lease.0))
    }

    /// Fails with 409 unless the stored Lease is the one that `lease` was made from.
    async fn write(&self, lease: &Lease) -> Result<Lease, CallError> {
        let (limit, params) = (self.timing.call_deadline, PostParams::default());
        let lease = &Lenient(lease.clone());
        let stored = match lease.metadata.resource_version {
            Some(_) => within(limit, self.api.replace(LEASE_NAME, &params, lease)).await?,
            None => within(limit, self.api.create(&params, lease)).await?,
        };
        Ok(stored.0)
    }
}
