//! Opening an arena.

use crate::backing::{self, Backing};
use crate::{Arena, ByteSize, Result, heap::Heap, report::EventLog};

/// An arena's settings. Start with [`Arena::builder`] and finish by naming the memory.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    budget: Option<ByteSize>,
    name: Option<String>,
    guard_bytes: bool,
    event_log: usize,
}

impl Builder {
    /// The most that may be live. The pages behind the blocks add under 2 MiB to it.
    ///
    /// With no budget, the limit is what the device can give less headroom for libraries, and the
    /// arena reserves at most 1.05 times its live peak plus 32 MiB, unless pins force it further.
    pub fn budget(self, budget: ByteSize) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// What errors call the arena. The default is `host`, `dry-run` or `cuda:N`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Turns on the debug mode.
    ///
    /// Guard bytes lie directly before and after the bytes asked for, for
    /// [`Arena::check_guards`] to check. Fresh and freed bytes are set to `0xFF`, which is NaN.
    /// Guards are not live bytes: the same requests succeed, and each block reserves 512 bytes
    /// more, beyond the budget. On a GPU every free waits for the stream.
    pub fn guard_bytes(self, on: bool) -> Self {
        Self { guard_bytes: on, ..self }
    }

    /// Keeps the latest `capacity` events for [`Arena::events`].
    pub fn event_log(self, capacity: usize) -> Self {
        Self { event_log: capacity, ..self }
    }

    /// Opens an arena of host memory.
    pub fn host(self) -> Result<Arena> {
        self.open("host", backing::Host::new()?)
    }

    /// Opens an arena with no memory behind it, which keeps the accounts that a real one would.
    /// Reads give zeros, and only a budget limits it.
    pub fn dry_run(self) -> Result<Arena> {
        self.open("dry-run", backing::DryRun::default())
    }

    /// Opens an arena on the stream's card.
    ///
    /// Its moves queue on `stream`, and a freed block is reused at once, so work on its blocks
    /// must queue there too, or use a [`Pin`](crate::Pin). Outside the budget it keeps one small
    /// kernel and 256 KiB of state for it.
    #[cfg(feature = "cuda")]
    pub fn cuda(self, stream: &cuda_sys::Stream) -> Result<Arena> {
        self.open(&format!("cuda:{}", stream.context().ordinal()), backing::Cuda::new(stream)?)
    }

    /// Opens an arena of host memory that the stream's card can use in place, and that is
    /// [locked](cuda_sys::PageLocked) as it is needed. The arena waits for `stream` before it moves,
    /// reads or writes a block, so all other work on its blocks must have ended by then.
    #[cfg(feature = "cuda")]
    pub fn page_locked(self, stream: &cuda_sys::Stream) -> Result<Arena> {
        self.open("host", backing::PageLocked::new(stream)?)
    }

    fn open(self, kind: &str, backing: impl Backing + 'static) -> Result<Arena> {
        let name = self.name.unwrap_or_else(|| kind.to_owned());
        let (budget, log) = (self.budget.map(|budget| budget.0), EventLog::new(self.event_log));
        Heap::new(name, Box::new(backing), budget, self.guard_bytes, log).map(Arena::new)
    }
}
