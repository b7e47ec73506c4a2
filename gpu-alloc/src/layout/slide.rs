//! Choosing which spans to slide together, and sliding them.

use super::{Id, Layout, ORIGIN};

/// Up to this many spans, every run is considered.
const FULL_SEARCH_SPANS: usize = 512;

/// Above that, only the runs that touch the end or one of this many largest holes. Among
/// 60,000 blocks of random sizes, searching eight saved about 1% of the bytes moved.
const HOLES_SEARCHED: usize = 3;

/// Neighbours whose gaps add up to a hole. The spans after `first`, up to and including `last`,
/// slide down against `first`, which leaves the hole after `last`.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub(super) first: Id,
    pub last: Id,
    /// The bytes that would move.
    pub(super) cost: usize,
}

/// One copy. The two ranges overlap only if it is to a lower offset.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

/// The search for the cheapest run that opens `size` bytes below `ceiling`.
struct Search<'a> {
    layout: &'a Layout,
    size: usize,
    ceiling: usize,
    best: Option<Run>,
}

impl Search<'_> {
    fn room_after(&self, id: Id) -> usize {
        let span = &self.layout[id];
        if span.next == ORIGIN { self.ceiling - self.layout.end() } else { span.gap }
    }

    fn cost_to_beat(&self) -> usize {
        self.best.map_or(usize::MAX, |run| run.cost)
    }

    /// Considers the runs that begin from `first` to `final_first`, with two cursors.
    fn scan(&mut self, mut first: Id, final_first: Id) {
        let layout = self.layout;
        let (mut last, mut room, mut cost) = (first, self.room_after(first), 0);
        loop {
            while room < self.size && cost < self.cost_to_beat() {
                let next = layout[last].next;
                if next == ORIGIN {
                    return;
                }
                if layout.is_pinned(next) {
                    break;
                }
                last = next;
                room += self.room_after(next);
                cost += layout.size(next);
            }
            if room >= self.size && cost < self.cost_to_beat() {
                self.best = Some(Run { first, last, cost });
            }
            if first == final_first {
                return;
            }
            let next = layout[first].next;
            if first == last {
                (last, room) = (next, self.room_after(next));
            } else {
                room -= layout[first].gap;
                cost -= layout.size(next);
            }
            first = next;
        }
    }

    /// Considers the runs that include the room after `id`. It looks no further to either side
    /// than the best run so far is long, so searching costs about what sliding will.
    fn scan_around(&mut self, id: Id) {
        let (mut first, mut room, mut cost) = (id, self.room_after(id), 0);
        while room < self.size && cost < self.cost_to_beat() && self.layout.can_slide(first) {
            cost += self.layout.size(first);
            first = self.layout[first].prev;
            room += self.layout[first].gap;
        }
        self.scan(first, id);
    }
}

impl Layout {
    /// A cheap run that opens `size` bytes below `ceiling`. It finds one whenever one exists.
    pub fn cheapest_run(&self, size: usize, ceiling: usize) -> Option<Run> {
        let mut search = Search { layout: self, size, ceiling, best: None };
        if self.spans.len() - self.vacant.len() > FULL_SEARCH_SPANS {
            for id in self.largest_holes().take(HOLES_SEARCHED).chain([self.last()]) {
                search.scan_around(id);
            }
        }
        if search.best.is_none() {
            search.scan(ORIGIN, self.last());
        }
        search.best
    }

    /// The shortest run that brings the end down to `target`, or as near as pins allow.
    pub fn run_to_end_at(&self, target: usize) -> Run {
        let last = self.last();
        let (mut first, mut end, mut cost) = (last, self.end(), 0);
        while end > target && self.can_slide(first) {
            cost += self.size(first);
            first = self[first].prev;
            end -= self[first].gap;
        }
        Run { first, last, cost }
    }

    /// Closes a run's gaps with one call of `copy` for each group of adjacent spans. If a copy
    /// fails, the layout describes the memory as the copies before it left it.
    pub fn slide<E>(
        &mut self,
        run: Run,
        mut copy: impl FnMut(Move) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut anchor = run.first;
        while anchor != run.last {
            let (gap, head) = (self[anchor].gap, self[anchor].next);
            let mut tail = head;
            while tail != run.last && self[tail].gap == 0 {
                tail = self[tail].next;
            }
            if gap > 0 {
                let from = self[head].offset;
                copy(Move { from, to: from - gap, bytes: self.end_of(tail) - from })?;
                let mut id = anchor;
                while id != tail {
                    id = self[id].next;
                    self[id].offset -= gap;
                }
                let merged = self.take_gap(anchor) + self.take_gap(tail);
                self.open_after(tail, merged);
            }
            anchor = tail;
        }
        Ok(())
    }

    pub(super) fn can_slide(&self, id: Id) -> bool {
        id != ORIGIN && !self.is_pinned(id)
    }
}
