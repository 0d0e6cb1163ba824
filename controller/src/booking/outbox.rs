//! The engine's writes on their way: it starts as many as the limit and the Lease allow, and keeps the rest.

use std::collections::VecDeque;

use gpuclaim_model::objects::Name;
use gpuclaim_model::{Outcome, Write};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::write_limit::WriteLimit;
use super::writer::Writer;

pub(super) struct Outbox {
    writer: Writer,
    limit: WriteLimit,
    /// A plan comes whole, so a step can give more writes than there is room for.
    waiting: VecDeque<Write>,
    in_flight: JoinSet<Finished>,
    /// While a renewal of the Lease is overdue, no write starts.
    is_paused: bool,
}

struct Finished {
    id: u64,
    outcome: Outcome,
    namespace: Name,
    sent: Instant,
}

impl Outbox {
    pub fn new(writer: Writer) -> Self {
        let (waiting, in_flight) = Default::default();
        Self { writer, limit: WriteLimit::new(), waiting, in_flight, is_paused: false }
    }

    /// How many more writes would start now.
    pub fn room(&self) -> usize {
        self.allowed().saturating_sub(self.in_flight.len() + self.waiting.len())
    }

    /// Starts the oldest writes that there is room for.
    pub fn send(&mut self, writes: Vec<Write>) {
        self.waiting.extend(writes);
        while self.in_flight.len() < self.allowed()
            && let Some(write) = self.waiting.pop_front()
        {
            let (namespace, sent) = (write.key.namespace.clone(), Instant::now());
            let call = self.writer.clone().send(write);
            self.in_flight.spawn(async move {
                let (id, outcome) = call.await;
                Finished { id, outcome, namespace, sent }
            });
        }
    }

    /// Waits until the room changes, and returns the write whose end changed it, if one did. Cancelling it
    /// loses nothing.
    pub async fn next(&mut self) -> Option<(u64, Outcome)> {
        tokio::select! {
            biased;
            () = self.writer.term.until_overdue_is(!self.is_paused) => {
                self.is_paused = !self.is_paused;
                if self.is_paused {
                    self.limit.overloaded(Instant::now(), Instant::now());
                }
                None
            }
            // A task that panics ends the process, and none is aborted.
            Some(Ok(Finished { id, outcome, namespace, sent })) = self.in_flight.join_next() => {
                self.limit.finished(&namespace, sent, &outcome, Instant::now());
                Some((id, outcome))
            }
        }
    }

    /// The outcomes of the writes in flight. Those that have not started never will.
    pub async fn drain(self) -> Vec<Outcome> {
        self.in_flight.join_all().await.into_iter().map(|finished| finished.outcome).collect()
    }

    fn allowed(&self) -> usize {
        if self.is_paused { 0 } else { self.limit.get() }
    }
}
