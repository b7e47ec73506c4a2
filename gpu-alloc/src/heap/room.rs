//! The slow paths: what the limit is, and when to grow, move and shrink.

use super::{Heap, Refusal, guards::POISON};
use crate::backing::{Growth, PAGE, PIECE};
use crate::layout::{Id, Layout, Move, Run};
use crate::{ALIGNMENT, ByteSize, Cause, Error, Event, Result};

/// During a shortage, the device is asked again once in this many requests.
const SHORTAGE_RECHECK: u64 = 1024;

fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(PAGE)
}

impl Heap {
    /// The limit when there is no shortage.
    fn full_limit(&self) -> usize {
        self.stats.budget.map_or(self.supply.usable, |budget| budget.min(self.supply.total))
    }

    pub(super) fn update_limit(&mut self) {
        let limit = self.full_limit().min(self.shortage.unwrap_or(usize::MAX));
        self.stats.limit = limit.max(self.stats.live) / ALIGNMENT * ALIGNMENT;
    }

    /// Takes note of memory that others have given up. The limit never falls here: libraries
    /// are meant to eat into their headroom, and a program must fail at the same point each time.
    fn recheck_supply(&mut self) -> Result<()> {
        let usable = self.backing.supply()?.usable;
        self.supply.usable = self.supply.usable.max(usable);
        let full = self.full_limit();
        self.shortage = self.shortage.map(|had| had.max(usable)).filter(|&had| had < full);
        self.update_limit();
        Ok(())
    }

    /// Decides on a request that the limit does not plainly allow. One that only a shortage
    /// stands against is admitted, and the backing has the last word.
    #[cold]
    pub(super) fn admit(&mut self, charge: usize) -> Result<(), Refusal> {
        if self.layout.is_full() {
            return Err(Refusal::NoRoom(Cause::Capacity));
        }
        let wanted = self.stats.live.saturating_add(charge);
        if self.stats.budget.is_some_and(|budget| wanted > budget) {
            return Err(Refusal::NoRoom(Cause::Budget));
        }
        if charge > self.available() || self.stats.allocations.is_multiple_of(SHORTAGE_RECHECK) {
            self.recheck_supply()?;
        }
        if charge == 0 || wanted <= self.full_limit() {
            return Ok(());
        }
        let crowded = wanted <= self.supply.alone;
        Err(Refusal::NoRoom(if crowded { Cause::OtherProcesses } else { Cause::Capacity }))
    }

    /// The guard bytes of `blocks` blocks, which take room but are not live.
    fn overhead(&self, blocks: usize) -> usize {
        2 * self.guard * blocks
    }

    /// The room that the live blocks would take if packed.
    fn packed(&self) -> usize {
        self.stats.live + self.overhead(self.stats.blocks)
    }

    /// The gap to leave before a large block at the end, if the memory is there anyway. Its place
    /// can then go to a slightly larger one, as a gradient's often is, with nothing moved.
    #[inline]
    pub(super) fn elbow_room(&self, prev: Id, size: usize) -> usize {
        if size < PIECE || prev != self.layout.last() {
            return 0;
        }
        let gap = size / 128 / ALIGNMENT * ALIGNMENT;
        if self.layout.end() + gap + size <= self.stats.reserved { gap } else { 0 }
    }

    /// Opens `size` bytes and returns the span that they follow.
    #[cold]
    pub(super) fn make_room(&mut self, size: usize) -> Result<Id, Refusal> {
        self.settle();
        if let Some(prev) = self.layout.find(size, self.stats.reserved) {
            return Ok(prev);
        }
        let overhead = self.overhead(self.stats.blocks + 1);
        let needed = self.packed() + size;
        let least = whole_pages(needed).max(self.stats.reserved);
        let most = whole_pages(self.stats.limit + overhead).max(least);
        let preferred = match self.stats.budget {
            Some(_) => most,
            None => {
                let peak = self.stats.peak_live.max(needed - overhead);
                ((peak + peak / 20 + PIECE + overhead) / PAGE * PAGE).clamp(least, most)
            }
        };
        match self.make_room_below(size, preferred) {
            // Passing the preferred size is better than failing with memory to spare.
            Err(Refusal::NoRoom(Cause::Pins)) if most > preferred => {
                self.make_room_below(size, most)
            }
            Err(Refusal::NoRoom(cause)) if cause != Cause::Pins && least < preferred => {
                self.make_room_below(size, least)
            }
            outcome => outcome,
        }
    }

    fn make_room_below(&mut self, size: usize, ceiling: usize) -> Result<Id, Refusal> {
        let prev = if size <= ceiling - self.layout.end() {
            self.layout.last()
        } else {
            let run = (self.holds == 0).then(|| self.layout.cheapest_run(size, ceiling));
            let run = run.flatten().ok_or(Refusal::NoRoom(Cause::Pins))?;
            self.open(run, size, ceiling)?
        };
        if prev == self.layout.last() && self.layout.end() + size > self.stats.reserved {
            self.grow(whole_pages(self.layout.end() + size), ceiling)?;
        }
        Ok(prev)
    }

    /// Reserves at least `needed` bytes, in whole pieces if they stay under `ceiling`.
    fn grow(&mut self, needed: usize, ceiling: usize) -> Result<(), Refusal> {
        let reserved = self.stats.reserved;
        let generous = (reserved + (needed - reserved).next_multiple_of(PIECE)).min(ceiling);
        let may_move = self.pins == 0 && self.holds == 0;
        let mut growth = self.backing.grow(generous, may_move)?;
        if matches!(growth, Growth::Refused(_)) && needed < generous {
            growth = self.backing.grow(needed, may_move)?;
        }
        self.note_reserved();
        match growth {
            Growth::Granted => self.shortage = self.shortage.filter(|&had| had >= needed),
            Growth::Refused(Cause::Pins) => {}
            Growth::Refused(_) => {
                let usable = self.backing.supply()?.usable;
                self.shortage = Some(usable.clamp(reserved, needed - PAGE));
            }
        }
        self.update_limit();
        match growth {
            Growth::Granted => Ok(()),
            Growth::Refused(cause) => Err(Refusal::NoRoom(cause)),
        }
    }

    fn note_reserved(&mut self) {
        let bytes = self.backing.reserved();
        if bytes != self.stats.reserved {
            self.stats.reserved = bytes;
            self.stats.peak_reserved = self.stats.peak_reserved.max(bytes);
            self.log.record(|| Event::Reserved { bytes });
        }
    }

    /// Opens `size` bytes by sliding `run`, or in some cheaper way, and returns the span before them.
    fn open(&mut self, mut run: Run, size: usize, ceiling: usize) -> Result<Id> {
        let evacuation = self.layout.cheaper_evacuation(run, size, ceiling, self.stats.reserved);
        let (layout, mut copy) = self.layout_and_mover();
        if let Some(evacuation) = evacuation {
            run = layout.evacuate(evacuation, &mut copy)?;
        }
        layout.slide(run, copy)?;
        Ok(run.last)
    }

    /// The layout, and what does to the memory the moves that are made in it.
    fn layout_and_mover(&mut self) -> (&mut Layout, impl FnMut(Move) -> Result<()>) {
        let Self { layout, backing, stats, log, guard, .. } = self;
        let copy = move |Move { from, to, bytes }| {
            backing.copy(from, to, bytes)?;
            stats.moves += 1;
            stats.moved_bytes = stats.moved_bytes.saturating_add(bytes as u64);
            log.record(|| Event::Moved { from, to, bytes });
            if *guard > 0 {
                let vacated = bytes.min(from.abs_diff(to));
                // The move has happened and must be recorded. A lasting fault will show again.
                let _ = backing.fill(from + bytes - vacated, vacated, POISON);
            }
            Ok(())
        };
        (layout, copy)
    }

    /// Brings the reserved memory down to `target`, or as near as pins allow.
    fn shrink(&mut self, target: usize) -> Result<()> {
        if self.stats.reserved <= target {
            return Ok(());
        }
        self.settle();
        let pinned = if self.holds > 0 { self.layout.end() } else { self.layout.pinned_end() };
        let target = target.max(whole_pages(pinned));
        let (layout, copy) = self.layout_and_mover();
        layout.slide(layout.run_to_end_at(target), copy)?;
        let target = target.max(whole_pages(self.layout.end()));
        if target < self.stats.reserved {
            let outcome = self.backing.shrink(target, pinned);
            self.note_reserved();
            outcome?;
        }
        Ok(())
    }

    pub fn pack(&mut self) -> Result<()> {
        self.settle();
        if self.holds == 0 {
            let (layout, copy) = self.layout_and_mover();
            layout.slide(layout.run_to_end_at(0), copy)?;
            layout.packed_end = layout.end();
        }
        Ok(())
    }

    pub fn trim(&mut self) -> Result<()> {
        self.shrink(whole_pages(self.packed()))?;
        self.recheck_supply()
    }

    pub fn set_budget(&mut self, budget: Option<usize>) -> Result<()> {
        if let Some(budget) = budget {
            if self.stats.live > budget {
                return Err(self.budget_too_small(budget, self.stats.live, Cause::Budget));
            }
            let room = budget.min(self.supply.total) / ALIGNMENT * ALIGNMENT;
            let target = whole_pages(room + self.overhead(self.stats.blocks));
            self.shrink(target)?;
            if self.stats.reserved > target {
                let pinned = self.pins > 0 || self.holds > 0;
                let cause = if pinned { Cause::Pins } else { Cause::OtherProcesses };
                return Err(self.budget_too_small(budget, self.stats.reserved, cause));
            }
        }
        self.stats.budget = budget;
        self.update_limit();
        self.log.record(|| Event::BudgetSet { budget });
        Ok(())
    }

    fn budget_too_small(&self, budget: usize, needed: usize, cause: Cause) -> Error {
        let (budget, needed) = (ByteSize(budget), ByteSize(needed));
        Error::BudgetTooSmall { arena: self.name.clone(), budget, needed, cause }
    }
}
