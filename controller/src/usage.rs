//! Cozystack's usage records: where Cozystack's Workload kind is served, each held claim owns one, for billing.
//!
//! The record of a deleted claim is left to the garbage collector.

mod monitor;
mod packed;
mod record;

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use gpuclaim_api::names;
use gpuclaim_service::retry::Backoff;
use gpuclaim_service::watch::{Identity, Source, Update};
use gpuclaim_service::{CancellationToken, Lenient};
use kube::Api;
use kube::runtime::controller::Action;
use tokio::time::Instant;

use self::packed::Packed;
use self::record::{Step, Usage};
use crate::leader::Term;
use crate::reconciler::{self, Calls, Change, Failure, Mirror, Reconciler, Wake, Warned, entries};

const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Keeps the records until it is dropped, which the caller does when `term` ends.
pub async fn run(client: kube::Client, term: Term) {
    let (claims, records) = (Mirror::default(), Mirror::default());
    let source = Source {
        group: names::GROUP,
        version: names::VERSION,
        plural: "gpuclaims",
        ..Source::default()
    };
    // Most clusters have no Cozystack, and need no second watch of all claims.
    let (is_served, claim_entries) =
        (CancellationToken::new(), entries(&client, source, Usage::of));
    let claim_entries =
        is_served.clone().cancelled_owned().map(|()| claim_entries).flatten_stream();
    let claim_changes = claims.follow(claim_entries.boxed());
    let source = Source {
        group: record::GROUP,
        version: record::VERSION,
        plural: record::PLURAL,
        optional: true,
        ..Source::default()
    };
    let record_entries = entries(&client, source, Packed::of).inspect(move |update| {
        if matches!(update, Update::Listed { .. }) {
            is_served.cancel();
        }
    });
    let record_changes = records.follow(record_entries.boxed());

    let owner = |packed: &Packed| Some(record::owner(&packed.unpack()?)?.name.clone());
    let record_wakes = record_changes.map(move |change| match change {
        Change::One { identity, values } => match values.iter().find_map(owner) {
            Some(name) => Wake::One(Identity { name, ..identity }),
            // A claim may be waiting for this name to be free.
            None => record::claim_name(&identity.name)
                .map_or(Wake::All, |name| Wake::One(Identity { name, ..identity })),
        },
        Change::All => Wake::All,
    });
    let wakes = vec![claim_changes.map(Wake::from).boxed(), record_wakes.boxed()];
    reconciler::run(Bookkeeper { calls: Calls { client, term }, claims, records }, wakes).await;
}

struct Bookkeeper {
    calls: Calls,
    claims: Mirror<Usage>,
    records: Mirror<Packed>,
}

#[derive(Default)]
struct Memory {
    warned: Warned,
    /// If somebody deletes every record, making it again at once would be a loop as fast as the API server. So
    /// each creation is followed by a longer pause.
    pause: Option<(Instant, Backoff)>,
}

impl Bookkeeper {
    fn step(&self, usage: &Usage) -> Step {
        let view = self.records.view();
        if !view.is_listed {
            return Step::Nothing;
        }
        let record = view.within(Some(&usage.namespace)).get(&usage.record_name());
        usage.step(record.and_then(Packed::unpack).as_ref())
    }
}

impl Reconciler for Bookkeeper {
    type Subject = Usage;
    type Memory = Memory;
    const JOB: &'static str = "usage records";

    fn subjects(&self) -> &Mirror<Usage> {
        &self.claims
    }

    fn is_settled(&self, usage: &Usage) -> bool {
        self.step(usage) == Step::Nothing
    }

    async fn reconcile(&self, usage: Usage, memory: &mut Memory) -> Result<Action, Failure> {
        let name = usage.record_name();
        let step = self.step(&usage);
        let api =
            Api::namespaced_with(self.calls.client.clone(), &usage.namespace, &record::resource());
        let post = Calls::post_params();
        match step {
            Step::Nothing => {}
            Step::Create(record) => {
                let now = Instant::now();
                let mut backoff = match &memory.pause {
                    Some((end, _)) if now < *end => return Ok(Action::requeue(*end - now)),
                    Some((end, backoff)) if now < *end + LONGEST_PAUSE => backoff.clone(),
                    _ => Backoff::new(Duration::from_secs(1), LONGEST_PAUSE),
                };
                monitor::ensure(&self.calls, &usage.namespace).await?;
                self.calls
                    .write("create a usage record", api.create(&post, &Lenient(record)))
                    .await?;
                memory.pause = Some((now + backoff.pause(None), backoff));
            }
            Step::Replace(record) => {
                monitor::ensure(&self.calls, &usage.namespace).await?;
                self.calls
                    .write("update a usage record", api.replace(&name, &post, &Lenient(record)))
                    .await?;
            }
            Step::Delete(seen) => {
                self.calls
                    .write("delete a usage record", api.delete(&name, &Calls::if_unchanged(&seen)))
                    .await?;
                memory.pause = None;
            }
            Step::NameTaken => {
                let note = format!(
                    "the Workload {name} belongs to somebody else, so this claim has no usage record: delete that \
                     Workload, or order the claim under another name"
                );
                self.calls
                    .warn(&mut memory.warned, &usage.reference(), "UsageRecordNameTaken", note)
                    .await?;
            }
        }
        Ok(Action::await_change())
    }
}
