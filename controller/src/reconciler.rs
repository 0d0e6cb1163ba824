//! The frame for work that is per object and independent of the engine: usage records and sticky placement.
//!
//! kube-runtime's `Controller` schedules that work. The objects come from [`Mirror`]s, which hold slim
//! values from the services' own watches, and so have the same deadlines and recovery as the engine's.

mod calls;
mod event;
mod mirror;
mod ticket;

use std::convert::Infallible;
use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use gpuclaim_service::watch::Identity;
use kube::runtime::controller::{Action, Config, Controller};

pub use self::calls::{Calls, Detail, Failure};
pub use self::event::{Warned, new_event};
pub use self::mirror::{Change, Mirror, entries};
use self::ticket::{Ticket, Tickets};

const CONCURRENCY: u16 = 8;

/// Brings the cluster in line with one object at a time.
pub trait Reconciler: Send + Sync + 'static {
    type Subject: Clone + Send + Sync + 'static;
    /// Kept from one pass over a subject to the next, while the subject exists.
    type Memory: Default + Send + 'static;
    /// The name of the job, for logs.
    const JOB: &'static str;

    fn subjects(&self) -> &Mirror<Self::Subject>;

    /// Whether a pass would do nothing, so that none is scheduled. A scheduled one costs a kilobyte.
    fn is_settled(&self, _subject: &Self::Subject) -> bool {
        false
    }

    fn reconcile(
        &self,
        subject: Self::Subject,
        memory: &mut Self::Memory,
    ) -> impl Future<Output = Result<Action, Failure>> + Send;
}

/// Which subjects to look at again.
#[derive(Clone, Debug)]
pub enum Wake {
    All,
    One(Identity),
}

impl<T> From<Change<T>> for Wake {
    /// Wakes the subject that has the changed object's name.
    fn from(change: Change<T>) -> Self {
        match change {
            Change::All => Self::All,
            Change::One { identity, .. } => Self::One(identity),
        }
    }
}

/// Reconciles the subjects that `wakes` name, which must include every subject that changes, until it is
/// dropped. A pass that fails is repeated after a pause, and delays no other subject.
pub async fn run<R: Reconciler>(reconciler: R, wakes: Vec<BoxStream<'static, Wake>>) {
    let reconciler = Arc::new(reconciler);
    let judge = Arc::clone(&reconciler);
    let mut tickets = Tickets::<R::Memory>::new(R::JOB);
    let store = tickets.store();
    let woken = stream::select_all(wakes).flat_map(move |wake| {
        let view = judge.subjects().view();
        let is_due =
            |identity: &Identity| view.get(identity).is_some_and(|it| !judge.is_settled(it));
        let identities = match wake {
            Wake::All => {
                tickets.retain(|identity| view.get(identity).is_some());
                view.identities().filter(is_due).collect()
            }
            Wake::One(identity) if view.get(&identity).is_some() => {
                Vec::from_iter(Some(identity).filter(is_due))
            }
            Wake::One(identity) => {
                tickets.withdraw(&identity);
                Vec::new()
            }
        };
        stream::iter(
            identities.into_iter().map(|identity| Ok(tickets.issue(identity))).collect::<Vec<_>>(),
        )
    });
    Controller::for_stream_with(woken, store, R::JOB)
        .with_config(Config::default().concurrency(CONCURRENCY))
        .run(pass, |_, never, _| match *never {}, reconciler)
        .for_each(|_| std::future::ready(()))
        .await;
}

async fn pass<R: Reconciler>(
    ticket: Arc<Ticket<R::Memory>>,
    reconciler: Arc<R>,
) -> Result<Action, Infallible> {
    let identity = ticket.identity();
    let Some(subject) = reconciler.subjects().view().get(&identity).cloned() else {
        return Ok(Action::await_change());
    };
    let mut notes = ticket.notes.lock().await;
    Ok(match reconciler.reconcile(subject, &mut notes.memory).await {
        Ok(action) => {
            notes.backoff.reset();
            action
        }
        Err(failure) => {
            if failure.is_routine() {
                tracing::debug!(job = R::JOB, object = %identity, %failure, "trying again");
            } else {
                tracing::warn!(job = R::JOB, object = %identity, %failure, "trying again");
            }
            Action::requeue(notes.backoff.pause(failure.retry_after()))
        }
    })
}
