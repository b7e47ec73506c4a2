//! Errors. None owns device memory, so any may be kept for as long as one likes.

use crate::{ByteSize, Holder, HolderTable, Tag};
use std::{fmt, sync::Arc};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request did not fit. Every block is as it was.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),

    /// The blocks do not fit in a new budget. The old one stands.
    #[error(
        "cannot set the budget of {arena} to {budget}: {} {needed}",
        match cause {
            Cause::Budget => "its live blocks hold",
            Cause::Pins => "pinned blocks keep it at",
            _ => "the device is too full to repack it below",
        }
    )]
    #[non_exhaustive]
    BudgetTooSmall {
        /// The arena's name.
        arena: String,
        /// The budget that was asked for.
        budget: ByteSize,
        /// What the blocks need.
        needed: ByteSize,
        /// [`Cause::Budget`] if they are too large, or else what keeps them from being packed.
        cause: Cause,
    },

    /// A read or a write went past the end of its block.
    #[error("{bytes} bytes at offset {offset} do not fit in a block of {len} bytes")]
    #[non_exhaustive]
    OutOfBounds {
        /// Where the access began.
        offset: usize,
        /// Its length.
        bytes: usize,
        /// The block's length.
        len: usize,
    },

    /// Something wrote outside a block.
    #[error("guard bytes were overwritten on {arena}:{}", list(overruns))]
    #[non_exhaustive]
    GuardsOverwritten {
        /// The arena's name.
        arena: String,
        /// The blocks whose guards changed.
        overruns: Vec<Overrun>,
    },

    /// [`check_guards`](crate::Arena::check_guards) was called on an arena that has none.
    #[error("{arena} has no guard bytes to check: open it with `guard_bytes(true)`")]
    #[non_exhaustive]
    NoGuards {
        /// The arena's name.
        arena: String,
    },

    /// The operating system refused a call.
    #[error("cannot {action}: {reason}")]
    #[non_exhaustive]
    System {
        /// What the arena was doing.
        action: &'static str,
        /// What the system said.
        reason: Arc<std::io::Error>,
    },

    /// The CUDA driver refused a call.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Cuda(#[from] cuda_sys::Error),

    /// While the arena was shrinking, a page that held blocks could not be replaced.
    #[error("blocks were lost while the arena was shrinking, and it must be reopened: {reason}")]
    #[non_exhaustive]
    Lost {
        /// What went wrong.
        reason: String,
    },
}

fn list(overruns: &[Overrun]) -> String {
    overruns.iter().map(|overrun| format!("\n  {overrun}")).collect()
}

/// A block whose guard bytes changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overrun {
    /// The block's tag.
    pub tag: Tag,
    /// The block's length.
    pub len: usize,
    /// The changed byte nearest to the block, counted from its start: negative, or `len` and up.
    pub offset: isize,
    /// Whether the block has been freed.
    pub freed: bool,
}

impl fmt::Display for Overrun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tag, len, offset, freed } = self;
        let side = if *offset < 0 { "before" } else { "after" };
        let state = if *freed { "freed" } else { "live" };
        write!(f, "at offset {offset}, {side} a {state} block of {len} bytes from {tag}")
    }
}

/// Why a request did not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The live bytes and the request exceed the budget.
    Budget,
    /// They exceed what the device can give.
    Capacity,
    /// They fit, but blocks that may not move split the free bytes.
    Pins,
    /// They fit the device, but something outside this arena holds the memory.
    OtherProcesses,
    /// [`fail_allocation`](crate::Arena::fail_allocation) asked for this failure.
    Injected,
    /// They fit, but the system refused to lock more of the host's memory in place.
    LockRefused,
}

/// A refused request, with who held the memory at the time.
///
/// ```text
/// out of memory on cuda:0: asked for 381.5 MiB at src/main.rs:14 (Linear::new)
///   budget 7.92 GiB, live 7.83 GiB, nothing left to recompute
///     7.82 GiB  parameters   42 blocks  src/main.rs:14
///      3.8 MiB  activations   1 block   src/main.rs:15
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The arena's name.
    pub arena: String,
    /// The bytes asked for.
    pub requested: usize,
    /// Who asked.
    pub tag: Tag,
    /// The budget, if one was set.
    pub budget: Option<usize>,
    /// The most that could be live.
    pub limit: usize,
    /// The bytes that were live.
    pub live: usize,
    /// Who held them, largest first.
    pub holders: Vec<Holder>,
    /// Why the request did not fit.
    pub cause: Cause,
    /// A remark from the layer above, printed after the totals.
    pub note: Option<String>,
    /// What that layer suggests, printed last.
    pub advice: Option<String>,
}

impl std::error::Error for OutOfMemory {}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { arena, tag, .. } = self;
        writeln!(f, "out of memory on {arena}: asked for {} at {tag}", ByteSize(self.requested))?;
        match self.budget {
            Some(budget) => write!(f, "  budget {}", ByteSize(budget))?,
            None => write!(f, "  no budget")?,
        }
        if self.budget.is_none_or(|budget| budget.saturating_sub(self.limit) >= crate::ALIGNMENT) {
            write!(f, ", limit {}", ByteSize(self.limit))?;
        }
        write!(f, ", live {}", ByteSize(self.live))?;
        if let Some(note) = &self.note {
            write!(f, ", {note}")?;
        }
        f.write_str(match self.cause {
            Cause::Budget => "",
            Cause::Capacity => "\n  the device has no more to give",
            Cause::Pins => "\n  it would fit, but pinned blocks split the free memory",
            Cause::OtherProcesses => {
                "\n  no more memory can be had for now: other processes, or other parts of this one, hold it"
            }
            Cause::Injected => "\n  this failure was injected with `fail_allocation`",
            Cause::LockRefused => "\n  the system refused to lock more memory in place: see `ulimit -l`",
        })?;
        HolderTable(&self.holders).fmt(f)?;
        self.advice.iter().try_for_each(|advice| write!(f, "\n  {advice}"))
    }
}
