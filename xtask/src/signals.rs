//! Puts off Ctrl-C and its like while there is something to clean up.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static END_AT_ONCE: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

pub fn install() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register_conditional_default(signal, END_AT_ONCE.clone())?;
        flag::register(signal, INTERRUPTED.clone())?;
    }
    Ok(())
}

/// While it lives, a signal to end only sets [`interrupted`].
pub struct Deferral {
    outermost: bool,
}

pub fn defer() -> Deferral {
    Deferral { outermost: END_AT_ONCE.swap(false, Ordering::SeqCst) }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        END_AT_ONCE.store(self.outermost, Ordering::SeqCst);
    }
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::SeqCst)
}
