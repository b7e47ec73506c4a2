//! An arena's state: the accounts, the layout and the memory, kept in step under one lock.

mod guards;
mod record;
mod room;

use crate::backing::{Backing, Supply};
use crate::cache::prefetch;
use crate::layout::{Id, Layout};
use crate::report::EventLog;
use crate::{Arena, Cause, Error, Event, Holder, OutOfMemory, Overrun, Result, Stats, Tag};
use record::Record;
use std::{cmp::Reverse, collections::HashMap};

/// Beyond this many blocks their bookkeeping outgrows the processor's cache, and a free would wait
/// for one miss after another. Frees then reach the layout in batches, and what they will touch
/// loads while they wait.
const BLOCKS_IN_CACHE: usize = 8192;
const FREE_BATCH: usize = 32;

/// Why there is no room. It becomes an [`Error`] where the request is known.
enum Refusal {
    NoRoom(Cause),
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Heap {
    pub name: String,
    pub stats: Stats,
    pub log: EventLog,
    /// Live `Hold`s. They all belong to the thread that has the lock.
    pub holds: usize,
    /// How many more requests are granted before an injected failure.
    pub fail_after: Option<u64>,
    backing: Box<dyn Backing>,
    supply: Supply,
    /// What could be had when the backing last refused to grow, until more can.
    shortage: Option<usize>,
    layout: Layout,
    /// Indexed by span.
    records: Vec<Option<Record>>,
    /// Blocks that are off the accounts but still in the layout. Every slow path settles them first.
    freed: Vec<Id>,
    pins: usize,
    /// The guard bytes on each side of a block: none, except in debug mode.
    guard: usize,
    freed_overruns: Vec<Overrun>,
}

impl Heap {
    pub fn new(
        name: String,
        backing: Box<dyn Backing>,
        budget: Option<usize>,
        guard_bytes: bool,
        log: EventLog,
    ) -> Result<Self> {
        let mut heap = Self {
            name,
            stats: Stats { budget, ..Stats::default() },
            log,
            holds: 0,
            fail_after: None,
            supply: backing.supply()?,
            backing,
            shortage: None,
            layout: Layout::new(),
            records: vec![None],
            freed: Vec::with_capacity(FREE_BATCH),
            pins: 0,
            guard: if guard_bytes { guards::WIDTH } else { 0 },
            freed_overruns: Vec::new(),
        };
        heap.update_limit();
        Ok(heap)
    }

    #[inline]
    pub fn available(&self) -> usize {
        self.stats.limit.saturating_sub(self.stats.live)
    }

    #[inline]
    pub fn allocate(&mut self, len: usize, tag: Tag) -> Result<Id> {
        let charge = Arena::charge(len);
        let id = self.place(len, charge).map_err(|refusal| self.refuse(refusal, len, tag))?;

        let record = Some(Record::new(tag, len));
        match self.records.get_mut(id as usize) {
            Some(slot) => *slot = record,
            None => self.records.push(record),
        }
        let stats = &mut self.stats;
        stats.live += charge;
        stats.peak_live = stats.peak_live.max(stats.live);
        stats.blocks += 1;
        stats.allocations += 1;
        stats.allocated_bytes = stats.allocated_bytes.saturating_add(charge as u64);
        if self.log.is_on() {
            let offset = self.offset(id);
            self.log.record(|| Event::Allocated { offset, bytes: len, tag });
        }
        Ok(id)
    }

    #[inline]
    fn place(&mut self, len: usize, charge: usize) -> Result<Id, Refusal> {
        if let Some(left) = self.fail_after {
            self.fail_after = left.checked_sub(1);
            if left == 0 {
                return Err(Refusal::NoRoom(Cause::Injected));
            }
        }
        if charge > self.available() || self.shortage.is_some() || self.layout.is_full() {
            self.admit(charge)?;
        }
        let size = charge + 2 * self.guard;
        let prev = match self.layout.find(size, self.stats.reserved) {
            Some(prev) => prev,
            None => self.make_room(size)?,
        };
        if self.stats.blocks > BLOCKS_IN_CACHE {
            self.layout.prepare_next_hole(prev);
        }
        let id = match self.elbow_room(prev, size) {
            0 => self.layout.insert(prev, size),
            gap => self.layout.append_after_gap(gap, size),
        };
        if self.guard > 0 {
            self.write_guards(id, len).inspect_err(|_| self.layout.remove(id))?;
        }
        Ok(id)
    }

    #[cold]
    fn refuse(&mut self, refusal: Refusal, requested: usize, tag: Tag) -> Error {
        self.stats.failures += 1;
        self.log.record(|| Event::Refused { bytes: requested, tag });
        let Stats { budget, limit, live, .. } = self.stats;
        match refusal {
            Refusal::Failed(error) => error,
            Refusal::NoRoom(cause) => Error::OutOfMemory(Box::new(OutOfMemory {
                arena: self.name.clone(),
                requested,
                tag,
                budget,
                limit,
                live,
                holders: self.holders(),
                cause,
                note: None,
                advice: None,
            })),
        }
    }

    /// Ends a `Block`'s ownership. Its bytes return now, or when its last pin ends.
    #[inline]
    pub fn release(&mut self, id: Id, len: usize) {
        if self.pins == 0 || !self.layout.is_pinned(id) {
            self.free(id, len);
        } else {
            self.record(id).owned = false;
        }
    }

    #[inline]
    fn free(&mut self, id: Id, len: usize) {
        if self.log.is_on() {
            let (offset, tag) = (self.offset(id), self.tag(id));
            self.log.record(|| Event::Freed { offset, bytes: len, tag });
        }
        self.stats.live -= Arena::charge(len);
        self.stats.blocks -= 1;
        if self.guard > 0 {
            self.retire_guards(id);
        } else if self.stats.blocks > BLOCKS_IN_CACHE {
            self.freed.push(id);
            prefetch(&self.records[id as usize]);
            self.layout.prepare_removal(&self.freed);
            if self.freed.len() == FREE_BATCH {
                self.settle();
            }
            return;
        }
        self.forget(id);
    }

    #[inline]
    fn forget(&mut self, id: Id) {
        self.records[id as usize] = None;
        self.layout.remove(id);
    }

    /// Turns the waiting freed blocks into holes.
    fn settle(&mut self) {
        while let Some(id) = self.freed.pop() {
            self.forget(id);
        }
    }

    pub fn pin(&mut self, id: Id) {
        self.layout.pin(id);
        self.pins += 1;
    }

    pub fn is_pinned(&self, id: Id) -> bool {
        self.layout.is_pinned(id)
    }

    pub fn unpin(&mut self, id: Id) {
        self.layout.unpin(id);
        self.pins -= 1;
        let record = *self.record(id);
        if !self.layout.is_pinned(id) && !record.owned {
            self.free(id, self.len(id, record));
        }
    }

    /// What a block counts against the budget.
    fn charge(&self, id: Id) -> usize {
        self.layout.size(id) - 2 * self.guard
    }

    /// The bytes that were asked for.
    fn len(&self, id: Id, record: Record) -> usize {
        self.charge(id) - usize::from(record.rounding)
    }

    /// Where a block's own bytes start.
    #[inline]
    fn offset(&self, id: Id) -> usize {
        self.layout[id].offset + self.guard
    }

    #[inline]
    pub fn address(&self, id: Id) -> u64 {
        self.backing.base() + self.offset(id) as u64
    }

    fn record(&mut self, id: Id) -> &mut Record {
        self.records[id as usize].as_mut().expect("a handle keeps its record")
    }

    pub fn tag(&mut self, id: Id) -> Tag {
        self.record(id).tag()
    }

    pub fn retag(&mut self, id: Id, tag: Tag) {
        if self.log.is_on() {
            let record = *self.record(id);
            let (bytes, from) = (self.len(id, record), record.tag());
            self.log.record(|| Event::Retagged { bytes, from, to: tag });
        }
        self.record(id).retag(tag);
    }

    pub fn log_eviction(&mut self, id: Id, bytes: usize) {
        if self.log.is_on() {
            let tag = self.tag(id);
            self.log.record(|| Event::Evicted { bytes, tag });
        }
    }

    pub fn restart_log(&mut self, capacity: usize) {
        self.settle();
        let mut log = EventLog::new(capacity);
        log.record(|| Event::BudgetSet { budget: self.stats.budget });
        for (id, record) in (0..).zip(&self.records).filter_map(|(id, r)| Some((id, (*r)?))) {
            let (offset, bytes) = (self.offset(id), self.len(id, record));
            log.record(|| Event::Allocated { offset, bytes, tag: record.tag() });
        }
        self.log = log;
    }

    /// The caller has checked the range against the block's length.
    pub fn write(&mut self, id: Id, offset: usize, bytes: &[u8]) -> Result<()> {
        self.backing.write(self.offset(id) + offset, bytes)
    }

    /// The caller has checked the range against the block's length.
    pub fn read(&self, id: Id, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.backing.read(self.offset(id) + offset, bytes)
    }

    pub fn holders(&self) -> Vec<Holder> {
        let mut by_tag = HashMap::new();
        let live = (0..).zip(&self.records).filter(|(id, _)| !self.freed.contains(id));
        for (id, tag) in live.filter_map(|(id, record)| Some((id, record.as_ref()?.tag()))) {
            let Tag { purpose, site, label } = tag;
            let holder =
                by_tag.entry(tag).or_insert(Holder { purpose, site, label, bytes: 0, blocks: 0 });
            holder.bytes += self.charge(id);
            holder.blocks += 1;
        }
        let mut holders: Vec<_> = by_tag.into_values().collect();
        holders.sort_unstable_by_key(|h| (Reverse(h.bytes), h.site, h.purpose, h.label));
        holders
    }
}
