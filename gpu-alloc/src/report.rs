//! What an arena tells about itself: totals, holders and events.

use crate::{ByteSize, Purpose, Tag};
use std::{collections::VecDeque, fmt, panic::Location};

/// An arena's totals. Sizes are in bytes, with each block rounded up to 256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes in blocks.
    pub live: usize,
    /// The most that `live` has been since [`reset_peak`](crate::Arena::reset_peak).
    pub peak_live: usize,
    /// Bytes taken from the driver or the system.
    pub reserved: usize,
    /// The most that `reserved` has been since [`reset_peak`](crate::Arena::reset_peak).
    pub peak_reserved: usize,
    /// The budget, if one is set.
    pub budget: Option<usize>,
    /// The most that `live` can be for now: the budget, or what the device can give.
    pub limit: usize,
    /// Live blocks.
    pub blocks: usize,
    /// Requests granted since the arena opened.
    pub allocations: u64,
    /// The bytes of those requests.
    pub allocated_bytes: u64,
    /// Requests refused.
    pub failures: u64,
    /// Copies made to close holes. One copy moves a whole run of adjacent blocks.
    pub moves: u64,
    /// The bytes of those copies.
    pub moved_bytes: u64,
}

/// The live blocks that share one [`Tag`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// What the blocks are for.
    pub purpose: Purpose,
    /// The line that asked for them.
    pub site: &'static Location<'static>,
    /// The call made on that line, or `""`.
    pub label: &'static str,
    /// What they count against the budget.
    pub bytes: usize,
    /// How many there are.
    pub blocks: usize,
}

impl Holder {
    /// The tag that the blocks share.
    pub fn tag(&self) -> Tag {
        Tag { purpose: self.purpose, site: self.site, label: self.label }
    }
}

/// Displays the first few holders as indented rows, each after a line break, and sums up the rest.
#[derive(Clone, Copy, Debug)]
pub struct HolderTable<'a>(pub &'a [Holder]);

impl fmt::Display for HolderTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let (shown, rest) = self.0.split_at(self.0.len().min(SHOWN));
        let widest = |cell: fn(&Holder) -> String| shown.iter().map(|h| cell(h).len()).max();
        let purpose_width = widest(|holder| holder.purpose.to_string()).unwrap_or(0);
        let count_width = widest(|holder| holder.blocks.to_string()).unwrap_or(0);
        for Holder { purpose, site, bytes, blocks, .. } in shown {
            let (bytes, noun) = (ByteSize(*bytes), if *blocks == 1 { "block" } else { "blocks" });
            write!(f, "\n  {bytes:>10}  {purpose:purpose_width$}  {blocks:count_width$} {noun:6}")?;
            write!(f, "  {}:{}", site.file(), site.line())?;
        }
        if !rest.is_empty() {
            let bytes = ByteSize(rest.iter().map(|holder| holder.bytes).sum());
            write!(f, "\n  {bytes:>10}  in {} more", rest.len())?;
        }
        Ok(())
    }
}

/// An entry in the [event log](crate::Builder::event_log). Offsets count from the arena's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Event {
    /// A request for `bytes` was placed at `offset`.
    Allocated { offset: usize, bytes: usize, tag: Tag },
    /// The block of `bytes` at `offset` was freed.
    Freed { offset: usize, bytes: usize, tag: Tag },
    /// A block of `bytes` was [given another tag](crate::Block::retag).
    Retagged { bytes: usize, from: Tag, to: Tag },
    /// A block of `bytes` is being [given up to make room](crate::Block::evict).
    Evicted { bytes: usize, tag: Tag },
    /// A request for `bytes` was refused.
    Refused { bytes: usize, tag: Tag },
    /// A run of adjacent blocks, `bytes` in all, moved. Its two places overlap only if it went down.
    Moved { from: usize, to: usize, bytes: usize },
    /// The reserved memory grew or shrank to `bytes`.
    Reserved { bytes: usize },
    /// The budget changed.
    BudgetSet { budget: Option<usize> },
}

/// The latest events, up to a fixed number.
pub(crate) struct EventLog {
    events: VecDeque<Event>,
    capacity: usize,
}

impl EventLog {
    pub fn new(capacity: usize) -> Self {
        Self { events: VecDeque::new(), capacity }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.capacity > 0
    }

    #[inline]
    pub fn record(&mut self, event: impl FnOnce() -> Event) {
        if self.is_on() {
            if self.events.len() == self.capacity {
                self.events.pop_front();
            }
            self.events.push_back(event());
        }
    }

    pub fn take(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events).into()
    }

    pub fn to_vec(&self) -> Vec<Event> {
        self.events.iter().copied().collect()
    }
}
