#![doc = include_str!("../README.md")]

mod arena;
mod backing;
mod block;
mod builder;
mod cache;
mod error;
mod heap;
mod layout;
mod report;
mod size;
mod tag;

pub use arena::{Arena, Hold};
pub use block::{Block, Pin};
pub use builder::Builder;
pub use error::{Cause, Error, OutOfMemory, Overrun, Result};
pub use report::{Event, Holder, HolderTable, Stats};
pub use size::{ByteSize, ParseSizeError};
pub use tag::{Purpose, Tag};

/// Every block's address is a multiple of this, and so is what it counts against the budget.
pub const ALIGNMENT: usize = 256;
