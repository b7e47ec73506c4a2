//! Asking a run to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::error::{Error, Result};

/// Programs such as `timeout` send one signal twice, to the process and then to its group.
const ECHO: Duration = Duration::from_secs(1);

/// A request that a [`Trainer`](crate::Trainer) save and stop after its current step. Clones share
/// it.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// One that only [`Interrupt::raise`] raises.
    pub fn new() -> Self {
        Self::default()
    }

    /// One that Ctrl-C or `SIGTERM` raises from now on. Either signal, over a second after the first,
    /// ends the process at once.
    pub fn on_signals() -> Result<Self> {
        Self::listen().map_err(|error| Error::Signals(error.to_string()))
    }

    fn listen() -> io::Result<Self> {
        let (mut signals, interrupt) = (Signals::new([SIGINT, SIGTERM])?, Self::new());
        let raised = interrupt.clone();
        thread::Builder::new().name("signals".into()).spawn(move || {
            let mut first = None;
            for signal in &mut signals {
                raised.raise();
                if first.get_or_insert_with(Instant::now).elapsed() > ECHO {
                    let _ = emulate_default_handler(signal);
                }
            }
        })?;
        Ok(interrupt)
    }

    /// Makes the request.
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it has been made.
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
