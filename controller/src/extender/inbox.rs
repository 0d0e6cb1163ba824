//! Takes calls from the server's threads to the task that owns the engine.

use gpuclaim_model::extender::{Answer, Call};
use tokio::sync::{mpsc, oneshot, watch};

/// The scheduler binds many pods at once, and asks all else for one pod at a time.
const CAPACITY: usize = 1024;

pub type Asked = (Call, oneshot::Sender<Answer>);

#[derive(Clone, Default)]
pub struct Inbox(watch::Sender<Option<mpsc::Sender<Asked>>>);

impl Inbox {
    /// This replica answers until the receiver is dropped.
    pub fn open(&self) -> mpsc::Receiver<Asked> {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        self.0.send_replace(Some(sender));
        receiver
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.borrow().as_ref().is_some_and(|sender| !sender.is_closed())
    }

    /// `None` if the term has ended first.
    pub(super) async fn ask(&self, call: Call) -> Option<Answer> {
        let (reply, answer) = oneshot::channel();
        let sender = self.0.borrow().clone()?;
        sender.send((call, reply)).await.ok()?;
        answer.await.ok()
    }
}
