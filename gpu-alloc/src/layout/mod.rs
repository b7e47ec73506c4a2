//! Where blocks lie. This is arithmetic on offsets: it touches no memory and knows no budget.
//!
//! Spans form a ring in address order, through an empty span that joins the end to offset 0. A
//! hole is not an object of its own but the gap after a span, so holes merge by addition. Spans
//! with a gap are also linked into the list for the gap's size class. The space after the last
//! span is not a gap: the caller says how far it reaches.

mod classes;
mod evacuate;
mod slide;
#[cfg(test)]
mod tests;

pub use slide::{Move, Run};

use crate::cache::prefetch;
use classes::{ClassSet, class_of};
use std::ops::{Index, IndexMut};

/// A span's index, which it keeps when it moves.
pub type Id = u32;

/// The empty span that closes the ring. It starts where the last span ends, and ends at offset 0.
const ORIGIN: Id = 0;
const NONE: Id = Id::MAX;

/// How many holes of a request's own class are compared. Any hole of a larger class fits.
const HOLES_COMPARED: usize = 8;

/// Half a cache line. The size is not stored: it follows from the gap and the next span's offset.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub struct Span {
    pub offset: usize,
    gap: usize,
    prev: Id,
    next: Id,
    prev_in_class: Id,
    next_in_class: Id,
}

const _: () = assert!(size_of::<Span>() == 32);

impl Span {
    /// A span of no bytes, which is in neither the ring nor a list.
    const EMPTY: Self = Self {
        offset: 0,
        gap: 0,
        prev: ORIGIN,
        next: NONE,
        prev_in_class: NONE,
        next_in_class: NONE,
    };
}

pub struct Layout {
    spans: Vec<Span>,
    /// Indexed like `spans`. A span with pins does not move, and is not removed.
    pins: Vec<usize>,
    /// Ids to use again.
    vacant: Vec<Id>,
    first_in_class: [Id; classes::COUNT],
    classes: ClassSet,
    /// Where the spans ended when they were last packed. Those below it are never evacuated.
    pub packed_end: usize,
}

impl Index<Id> for Layout {
    type Output = Span;

    #[inline]
    fn index(&self, id: Id) -> &Span {
        &self.spans[id as usize]
    }
}

impl IndexMut<Id> for Layout {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut Span {
        &mut self.spans[id as usize]
    }
}

impl Layout {
    pub fn new() -> Self {
        Self {
            spans: vec![Span { next: ORIGIN, ..Span::EMPTY }],
            pins: vec![0],
            vacant: Vec::new(),
            first_in_class: [NONE; classes::COUNT],
            classes: ClassSet::default(),
            packed_end: 0,
        }
    }

    /// Whether every id is taken.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.vacant.is_empty() && self.spans.len() == NONE as usize
    }

    #[inline]
    pub fn last(&self) -> Id {
        self[ORIGIN].prev
    }

    /// Where the last span ends.
    #[inline]
    pub fn end(&self) -> usize {
        self[ORIGIN].offset
    }

    /// Where a span of the ring ends.
    fn end_of(&self, id: Id) -> usize {
        self[self[id].next].offset - self[id].gap
    }

    pub fn size(&self, id: Id) -> usize {
        if self[id].next == NONE { 0 } else { self.end_of(id) - self[id].offset }
    }

    #[inline]
    pub fn is_pinned(&self, id: Id) -> bool {
        self.pins[id as usize] > 0
    }

    pub fn pin(&mut self, id: Id) {
        self.pins[id as usize] += 1;
    }

    pub fn unpin(&mut self, id: Id) {
        self.pins[id as usize] -= 1;
    }

    /// Where the last pinned span ends.
    pub fn pinned_end(&self) -> usize {
        let mut id = self.last();
        while id != ORIGIN && !self.is_pinned(id) {
            id = self[id].prev;
        }
        self.end_of(id)
    }

    /// The span after which `size` bytes fit best without passing `ceiling`: in the smallest hole,
    /// to within a class, or else at the end.
    #[inline]
    pub fn find(&self, size: usize, ceiling: usize) -> Option<Id> {
        if size == 0 {
            return Some(ORIGIN);
        }
        let class = class_of(size);
        let (mut best, mut best_gap) = (None, usize::MAX);
        for id in self.holes_in(class).take(HOLES_COMPARED) {
            let gap = self[id].gap;
            if gap == size {
                return Some(id);
            }
            if gap > size && gap < best_gap {
                (best, best_gap) = (Some(id), gap);
            }
        }
        best.or_else(|| self.classes.above(class).map(|class| self.first_in_class[class]))
            .or_else(|| (size <= ceiling - self.end()).then(|| self.last()))
    }

    /// Puts a span directly after `prev`, where there must be room. An empty span gets an id but
    /// no place in the ring.
    #[inline]
    pub fn insert(&mut self, prev: Id, size: usize) -> Id {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.spans.push(Span::EMPTY);
            self.pins.push(0);
            (self.spans.len() - 1) as Id
        });
        if size == 0 {
            self[id] = Span::EMPTY;
            return id;
        }
        let (next, gap) = (self[prev].next, self.take_gap(prev));
        self[id] = Span { offset: self[next].offset - gap, prev, next, ..Span::EMPTY };
        self[prev].next = id;
        self[next].prev = id;
        if next == ORIGIN {
            self[ORIGIN].offset += size;
        } else {
            self.give_gap(id, gap - size);
        }
        id
    }

    /// Puts a span that is not empty at the end, `gap` bytes after the last.
    pub fn append_after_gap(&mut self, gap: usize, size: usize) -> Id {
        let prev = self.last();
        self[ORIGIN].offset += gap;
        let id = self.insert(prev, size);
        self.give_gap(prev, gap);
        id
    }

    #[inline]
    pub fn remove(&mut self, id: Id) {
        self.vacant.push(id);
        let Span { offset, prev, next, .. } = self[id];
        if next == NONE {
            return;
        }
        self[prev].next = next;
        self[next].prev = prev;
        let room = self.take_gap(prev) + (self[next].offset - offset);
        self.take_gap(id);
        self.open_after(prev, room);
    }

    /// Frees the bytes after a span that has no gap: they become its gap, or the end comes down.
    #[inline]
    fn open_after(&mut self, id: Id, bytes: usize) {
        if self[id].next == ORIGIN {
            self[ORIGIN].offset -= bytes;
        } else {
            self.give_gap(id, bytes);
        }
    }

    /// Starts to load what removing these spans will touch. Call it each time one joins the end
    /// of `queue`: each call follows one more link, out of spans that earlier calls asked for.
    #[inline]
    pub fn prepare_removal(&self, queue: &[Id]) {
        let earlier = |calls: usize| queue.iter().nth_back(calls).map(|&id| &self[id]);
        if let Some(&id) = queue.last() {
            self.prefetch([id]);
        }
        if let Some(span) = earlier(1) {
            self.prefetch([span.prev, span.next, span.prev_in_class, span.next_in_class]);
        }
        if let Some(prev) = earlier(2).map(|span| &self[span.prev]) {
            self.prefetch([prev.prev_in_class, prev.next_in_class]);
        }
    }

    /// Starts to load what filling the hole that is next in line after `id`'s will touch.
    #[inline]
    pub fn prepare_next_hole(&self, id: Id) {
        if let Some(span) = self.spans.get(self[id].next_in_class as usize) {
            self.prefetch([span.next, span.next_in_class]);
        }
    }

    /// `NONE` stands for the highest id, which is cheaper than a branch that cannot be predicted.
    #[inline]
    fn prefetch<const N: usize>(&self, ids: [Id; N]) {
        for id in ids {
            prefetch(&self.spans[(id as usize).min(self.spans.len() - 1)]);
        }
    }

    #[inline]
    fn holes_in(&self, class: usize) -> impl Iterator<Item = Id> {
        let some = |id: Id| (id != NONE).then_some(id);
        let first = some(self.first_in_class[class]);
        std::iter::successors(first, move |&id| some(self[id].next_in_class))
    }

    /// The spans that have a gap, those of the largest class first.
    fn largest_holes(&self) -> impl Iterator<Item = Id> {
        self.classes.descending().flat_map(|class| self.holes_in(class))
    }

    /// Zeroes a span's gap and returns what it was.
    #[inline(always)]
    fn take_gap(&mut self, id: Id) -> usize {
        let Span { gap, prev_in_class: prev, next_in_class: next, .. } = self[id];
        if gap == 0 {
            return 0;
        }
        let span = &mut self[id];
        (span.gap, span.prev_in_class, span.next_in_class) = (0, NONE, NONE);
        if next != NONE {
            self[next].prev_in_class = prev;
        }
        if prev != NONE {
            self[prev].next_in_class = next;
        } else {
            let class = class_of(gap);
            self.first_in_class[class] = next;
            if next == NONE {
                self.classes.remove(class);
            }
        }
        gap
    }

    /// Sets the gap of a span that has none.
    #[inline]
    fn give_gap(&mut self, id: Id, gap: usize) {
        if gap == 0 {
            return;
        }
        let class = class_of(gap);
        let next = std::mem::replace(&mut self.first_in_class[class], id);
        let span = &mut self[id];
        (span.gap, span.next_in_class) = (gap, next);
        if next == NONE {
            self.classes.insert(class);
        } else {
            self[next].prev_in_class = id;
        }
    }
}
