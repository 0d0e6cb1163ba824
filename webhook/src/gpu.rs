//! The GPU hooks: a ledger kept by watches, the model's rules, and the live reads that they ask for.

mod admitted;

use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;

use futures::{Stream, StreamExt, future};
use gpuclaim_model::admit::{self, Decision, Halt, Hook, Live, Submission, Verdict};
use gpuclaim_model::ledger::{Change, Ledger};
use gpuclaim_model::objects::{Kind, Pod};
use gpuclaim_model::{Read, Rules};
use gpuclaim_service::feed::{self, Lists, News};
use jiff::Timestamp;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::Instant;

use self::admitted::Admitted;
use crate::review::{Answer, BadRequest, Operation, Review};
use crate::server::Hooks;

/// For all reads of one review together. Well inside the hook's timeout, so that a pod is gated and not refused.
const READ_DEADLINE: Duration = Duration::from_secs(3);

const ROUTES: [(&str, Hook); 9] = [
    ("/mutate/vmi", Hook::MutateVmi),
    ("/mutate/pod", Hook::MutatePod),
    ("/validate/pod", Hook::ValidatePod),
    ("/validate/binding", Hook::ValidateBinding),
    ("/validate/claim", Hook::ValidateClaim),
    ("/validate/claim-set", Hook::ValidateClaimSet),
    ("/validate/class", Hook::ValidateClass),
    ("/validate/allocation", Hook::ValidateAllocation),
    ("/validate/vm", Hook::ValidateVm),
];

/// Whether a replica with a stale view of this kind must take no reviews. With no replica ready, all GPU
/// workloads are refused, so this holds only for classes: they say which resource names are GPUs. Claims
/// are read live, and a pod that cannot be judged without another kind is gated.
pub fn is_essential(kind: Kind) -> bool {
    kind == Kind::Class
}

pub struct Admission {
    client: kube::Client,
    ledger: RwLock<Ledger>,
    admitted: Mutex<Admitted>,
}

impl Admission {
    pub fn new(client: kube::Client, rules: Rules) -> Arc<Self> {
        Arc::new(Self {
            client,
            ledger: RwLock::new(Ledger::new(rules)),
            admitted: Mutex::default(),
        })
    }

    pub fn add_hooks(self: &Arc<Self>, hooks: Hooks) -> Hooks {
        ROUTES.into_iter().fold(hooks, |hooks, (route, hook)| {
            let admission = Arc::clone(self);
            hooks.route(route, move |review| Arc::clone(&admission).answer(hook, review))
        })
    }

    /// Keeps the ledger in step, for as long as there is news.
    pub async fn follow(&self, mut news: impl Stream<Item = Vec<News>> + Unpin) {
        let mut lists = Lists::default();
        while let Some(batch) = news.next().await {
            let mut ledger = self.ledger.write().unwrap_or_else(PoisonError::into_inner);
            for news in batch {
                if let Some(change) = lists.change(news, &ledger) {
                    ledger.observe(change, Timestamp::now());
                }
            }
        }
    }

    /// Keeps the ledger told whether our scheduler runs.
    pub async fn follow_scheduler(&self, mut is_up: watch::Receiver<bool>) {
        is_up.mark_changed();
        while is_up.changed().await.is_ok() {
            let change = Change::SchedulerUp(*is_up.borrow_and_update());
            self.ledger
                .write()
                .unwrap_or_else(PoisonError::into_inner)
                .observe(change, Timestamp::now());
        }
    }

    async fn answer(self: Arc<Self>, hook: Hook, review: Review) -> Result<Answer, BadRequest> {
        let judges_updates = matches!(
            hook,
            Hook::MutatePod
                | Hook::ValidateAllocation
                | Hook::ValidateClaimSet
                | Hook::ValidateClaim
                | Hook::ValidateClass
                | Hook::ValidateVm
        );
        let is_judged = review.operation == Operation::Create
            || (review.operation == Operation::Update && judges_updates);
        let judges_subresources = matches!(hook, Hook::ValidateBinding | Hook::ValidateAllocation);
        if !is_judged || (review.sub_resource.is_some() && !judges_subresources) {
            return Ok(Answer::allow());
        }
        let (mut live, deadline) = (Live::default(), Instant::now() + READ_DEADLINE);
        let verdict = loop {
            match self.judge(hook, &review, &mut live) {
                Ok(verdict) => break verdict,
                Err(Halt::Malformed(why)) => return Err(BadRequest(why)),
                Err(Halt::Read(reads)) => self.fetch(reads, deadline, &mut live).await,
            }
        };
        let answer = match verdict.decision {
            Decision::Allow => Answer::allow(),
            Decision::Change(object) => Answer::change(object),
            Decision::Refuse(message) => Answer::refuse(message),
        };
        Ok(answer.with_warnings(verdict.warnings))
    }

    fn judge(&self, hook: Hook, review: &Review, live: &mut Live) -> Result<Verdict, Halt> {
        let Review { namespace, username, object, old_object, .. } = review;
        let request = Submission { namespace, username, object, old_object, now: Timestamp::now() };
        let ledger = self.ledger.read().unwrap_or_else(PoisonError::into_inner);
        if !live.has_quota() {
            return admit::admit(hook, &ledger, live, &request);
        }
        // One at a time, so that each of many pods is judged with those before it.
        let mut admitted = self.admitted.lock().unwrap_or_else(PoisonError::into_inner);
        live.admitted = admitted.within(namespace);
        let verdict = admit::admit(hook, &ledger, live, &request)?;
        if hook == Hook::ValidatePod && verdict.decision == Decision::Allow && !review.dry_run {
            Pod::deserialize(request.object).into_iter().for_each(|pod| admitted.add(pod));
        }
        Ok(verdict)
    }

    async fn fetch(&self, reads: Vec<Read>, deadline: Instant, live: &mut Live) {
        let left = deadline.saturating_duration_since(Instant::now());
        let results =
            future::join_all(reads.iter().map(|read| feed::read(&self.client, read, left))).await;
        for (read, result) in reads.into_iter().zip(results) {
            if let Err(error) = &result {
                tracing::warn!(resource = read.kind.endpoint().plural, %error, "a live read failed");
            }
            live.insert(read, result.ok());
        }
    }
}
