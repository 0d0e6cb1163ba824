//! Keeps the GPUUsage records. The engine's task tells the book what is held, and other tasks write what it says.

mod copies;
mod records;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpuclaim_api::GPUUsageSpec;
use gpuclaim_model::ledger::{Change, Ledger, Source};
use gpuclaim_model::objects::{Kind, Name};
use gpuclaim_model::usage::{Book, Meter};
use gpuclaim_service::CancellationToken;
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::leader::Term;
use crate::reconciler::Calls;

/// How often changes are taken into the book.
pub(super) const PERIOD: Duration = Duration::from_millis(250);
/// For what no change in a namespace announces, such as an edit to a budget's selector.
const WHOLE_READING_PERIOD: Duration = Duration::from_secs(10);
const LAST_WRITES_DEADLINE: Duration = Duration::from_secs(2);

/// Works until it is dropped.
pub(super) struct StoredUsage {
    term: Term,
    meter: Meter,
    shared: Shared,
    loaded: oneshot::Receiver<Vec<GPUUsageSpec>>,
    checkpoint: Option<Timestamp>,
    read_whole_at: Instant,
    finish: CancellationToken,
    writer: JoinSet<()>,
    _copier: JoinSet<()>,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// `None` until the records and the cluster have been read.
    book: Option<Book>,
    /// The UID of each namespace.
    namespaces: BTreeMap<Name, Name>,
    /// The namespaces whose copy may be behind, each with the records that have just been written for it.
    outdated: BTreeMap<Name, RecordVersions>,
}

/// The `resourceVersion`s of records, by name.
type RecordVersions = BTreeMap<String, String>;

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StoredUsage {
    pub fn start(client: kube::Client, term: Term, retention: Duration) -> Self {
        let (calls, shared) = (Calls { client, term: term.clone() }, Shared::default());
        let checkpoint = term.checkpoint();
        let ((load, loaded), finish) = (oneshot::channel(), CancellationToken::new());
        let (mut writer, mut copier) = (JoinSet::new(), JoinSet::new());
        writer.spawn(records::keep(
            calls.clone(),
            shared.clone(),
            checkpoint,
            load,
            finish.clone(),
        ));
        copier.spawn(copies::keep(calls, shared.clone(), retention));
        Self {
            term,
            meter: Meter::default(),
            shared,
            loaded,
            checkpoint,
            read_whole_at: Instant::now(),
            finish,
            writer,
            _copier: copier,
        }
    }

    /// Call it before the ledger observes the change.
    pub fn notice(&mut self, change: &Change, ledger: &Ledger) {
        self.meter.notice(change, ledger);
    }

    /// The ledger must know every kind.
    pub fn update(&mut self, ledger: &Ledger) {
        let (now, loaded) = (Timestamp::now(), self.loaded.try_recv().ok());
        if loaded.is_some() || self.read_whole_at.elapsed() > WHOLE_READING_PERIOD {
            self.meter.notice_all();
            self.read_whole_at = Instant::now();
        }
        let changed = self.meter.read(ledger);
        let state = &mut *self.shared.lock();
        for (namespace, present) in &changed {
            match present {
                Some(it) => state.namespaces.insert(namespace.clone(), it.payer.uid.clone()),
                None => state.namespaces.remove(namespace),
            };
        }
        if let Some(records) = loaded {
            let present = changed.into_iter().filter_map(|(_, present)| present).collect();
            state.book = Some(Book::resume(&records, self.checkpoint, present, now));
        } else if let Some(book) = &mut state.book {
            changed.into_iter().for_each(|(namespace, present)| book.set(&namespace, present, now));
            book.pass(now);
            // A stale view may miss a deletion, and the next leader would bill that claim up to the checkpoint.
            if ledger.source(Kind::Claim) == Source::Listed {
                self.term.set_checkpoint(book.stored_until());
            }
        }
    }

    /// Writes what is left, if that is quick, so that an orderly handover loses nothing.
    pub async fn finish(mut self, ledger: &Ledger) {
        self.update(ledger);
        self.finish.cancel();
        let _ = timeout(LAST_WRITES_DEADLINE, self.writer.join_next()).await;
        self.update(ledger);
    }
}
