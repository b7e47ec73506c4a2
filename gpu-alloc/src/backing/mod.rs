//! The memory behind an arena: one address range, of which a prefix is backed.

#[cfg(feature = "cuda")]
mod cuda;
mod dry_run;
mod host;
mod machine;
#[cfg(feature = "cuda")]
mod page_locked;

#[cfg(feature = "cuda")]
pub use {cuda::Cuda, page_locked::PageLocked};
pub use {dry_run::DryRun, host::Host};

use crate::{Cause, Result};

/// Memory is taken and given back in multiples of this, on every backing, so that a dry run
/// reserves and moves what a GPU would. It is CUDA's granularity.
pub const PAGE: usize = 2 << 20;

/// Memory is taken this much at a time where the bounds allow. On a GPU, single pages cost
/// fifteen times as much for each byte.
pub const PIECE: usize = 32 << 20;

/// How much memory a device has for one arena, counting what the arena has already.
#[derive(Clone, Copy)]
pub struct Supply {
    /// All of it. No budget reaches further.
    pub total: usize,
    /// What the arena could use if nothing else were running.
    pub alone: usize,
    /// What it can use now, leaving headroom for libraries.
    pub usable: usize,
}

/// Whether memory was had.
pub enum Growth {
    Granted,
    Refused(Cause),
}

/// Offsets count from [`base`](Self::base), and callers keep within the backed prefix.
/// Operations take effect in the order of the calls.
pub trait Backing: Send {
    fn base(&self) -> u64;

    /// The length of the backed prefix, a multiple of [`PAGE`].
    fn reserved(&self) -> usize;

    fn supply(&self) -> Result<Supply>;

    /// Extends the prefix to `bytes`, or leaves it as it was. The base changes only if `may_move`.
    fn grow(&mut self, bytes: usize, may_move: bool) -> Result<Growth>;

    /// Cuts the prefix to `bytes`. What lies below `pinned` may be in use meanwhile, which can
    /// leave the prefix longer, as can a full device.
    fn shrink(&mut self, bytes: usize, pinned: usize) -> Result<()>;

    /// The ranges may overlap if `to` is the lower. All three are multiples of 256.
    fn copy(&mut self, from: usize, to: usize, bytes: usize) -> Result<()>;

    fn fill(&mut self, offset: usize, bytes: usize, value: u8) -> Result<()>;

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Whether a read gives back what was written.
    fn stores_bytes(&self) -> bool {
        true
    }
}
