//! A work queue: many objects at a time, each by one worker, and a short backoff for one that fails.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Notify;

use crate::client::Answer;
use crate::kinds::Key;

const WORKERS: usize = 24;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(3);

#[derive(Clone, Default)]
pub struct Queue {
    waiting: Arc<Mutex<Waiting>>,
    pushed: Arc<Notify>,
}

#[derive(Default)]
struct Waiting {
    order: VecDeque<Key>,
    members: HashSet<Key>,
}

impl Queue {
    pub fn push(&self, key: Key) {
        let mut waiting = self.lock();
        if waiting.members.insert(key.clone()) {
            waiting.order.push_back(key);
            self.pushed.notify_one();
        }
    }

    pub fn push_after(&self, key: Key, delay: Duration) {
        let queue = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            queue.push(key);
        });
    }

    /// Calls `sync` for each pushed key, for ever.
    pub async fn work<F: Future<Output = Answer<()>>>(&self, sync: impl Fn(Key) -> F) {
        let mut busy = HashSet::new();
        let mut failures = HashMap::<Key, u32>::new();
        let mut retrying = HashSet::new();
        let (mut calls, mut retries) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            while busy.len() < WORKERS
                && let Some(key) = self.pop(&busy)
            {
                busy.insert(key.clone());
                let call = sync(key.clone());
                calls.push(async move { (key, call.await) });
            }
            tokio::select! {
                () = self.pushed.notified() => {}
                Some(key) = retries.next() => {
                    retrying.remove(&key);
                    self.push(key);
                }
                Some((key, outcome)) = calls.next() => {
                    busy.remove(&key);
                    let Err(failure) = outcome else {
                        failures.remove(&key);
                        continue;
                    };
                    let count = failures.entry(key.clone()).or_default();
                    if !failure.is_stale() && (*count == 0 || count.is_power_of_two()) {
                        tracing::info!(%key, %failure, "retrying");
                    }
                    if retrying.insert(key.clone()) {
                        let delay = SLOWEST_RETRY.min(FIRST_RETRY * 2u32.pow(10.min(*count)));
                        retries.push(async move {
                            tokio::time::sleep(delay).await;
                            key
                        });
                    }
                    *count += 1;
                }
            }
        }
    }

    fn pop(&self, busy: &HashSet<Key>) -> Option<Key> {
        let mut waiting = self.lock();
        let position = waiting.order.iter().position(|key| !busy.contains(key))?;
        let key = waiting.order.remove(position)?;
        waiting.members.remove(&key);
        Some(key)
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
