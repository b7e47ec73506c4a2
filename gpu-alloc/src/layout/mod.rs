//! Where blocks lie. This is arithmetic on offsets: it touches no memory and knows no budget.
//!
//! Spans form a ring in address order, through an empty span at offset 0. A hole is not an object
//! of its own but the gap after a span, so holes merge by addition. Spans with a gap are also
//! linked into the list for the gap's size class. The space after the last span is not a gap:
//! the caller says how far it reaches.

mod classes;
mod slide;
#[cfg(test)]
mod tests;

pub use slide::{Move, Run};

use classes::{ClassSet, class_of};
use std::ops::{Index, IndexMut};

/// A span's index, which it keeps when it moves.
pub type Id = u32;

/// The empty span at offset 0.
const ORIGIN: Id = 0;
const NONE: Id = Id::MAX;

/// How many holes of a request's own class are compared. Any hole of a larger class fits.
const HOLES_COMPARED: usize = 8;

#[derive(Clone, Copy, Default)]
#[repr(align(64))] // one cache line
pub struct Span {
    pub offset: usize,
    pub size: usize,
    /// A span with pins does not move.
    pub pins: usize,
    gap: usize,
    prev: Id,
    next: Id,
    prev_in_class: Id,
    next_in_class: Id,
}

impl Span {
    fn end(&self) -> usize {
        self.offset + self.size
    }
}

pub struct Layout {
    spans: Vec<Span>,
    /// Ids to use again.
    vacant: Vec<Id>,
    first_in_class: [Id; classes::COUNT],
    classes: ClassSet,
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
            spans: vec![Span::default()],
            vacant: Vec::new(),
            first_in_class: [NONE; classes::COUNT],
            classes: ClassSet::default(),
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
        self[self.last()].end()
    }

    /// Where the last pinned span ends.
    pub fn pinned_end(&self) -> usize {
        let mut id = self.last();
        while id != ORIGIN && self[id].pins == 0 {
            id = self[id].prev;
        }
        self[id].end()
    }

    /// The span after which `size` bytes fit best without passing `ceiling`: in the smallest hole,
    /// to within a class, or else at the end.
    #[inline]
    pub fn find(&self, size: usize, ceiling: usize) -> Option<Id> {
        if size == 0 {
            return Some(ORIGIN);
        }
        let class = class_of(size);
        let mut best: Option<Id> = None;
        for id in self.holes_in(class).take(HOLES_COMPARED) {
            let gap = self[id].gap;
            if gap == size {
                return Some(id);
            }
            if gap > size && best.is_none_or(|best| gap < self[best].gap) {
                best = Some(id);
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
            self.spans.push(Span::default());
            (self.spans.len() - 1) as Id
        });
        if size == 0 {
            self[id] = Span::default();
            return id;
        }
        let (offset, next) = (self[prev].end(), self[prev].next);
        self[id] = Span { offset, size, prev, next, ..Span::default() };
        self[prev].next = id;
        self[next].prev = id;
        if next != ORIGIN {
            let gap = self.take_gap(prev);
            self.give_gap(id, gap - size);
        }
        id
    }

    #[inline]
    pub fn remove(&mut self, id: Id) {
        self.vacant.push(id);
        let Span { size, prev, next, .. } = self[id];
        if size == 0 {
            return;
        }
        self[prev].next = next;
        self[next].prev = prev;
        let gap = self.take_gap(prev) + size + self.take_gap(id);
        if next != ORIGIN {
            self.give_gap(prev, gap);
        }
    }

    /// Reads what removing these spans will read, in loops whose loads do not wait for each other.
    pub fn prefetch(&self, ids: &[Id]) {
        let touch = |links: fn(&Self, &Span) -> [Id; 2]| {
            let linked = ids.iter().flat_map(|&id| links(self, &self[id]));
            let spans = linked.filter_map(|id| self.spans.get(id as usize));
            std::hint::black_box(spans.fold(0, |bits, span| bits ^ span.offset));
        };
        touch(|_, span| [span.prev, span.next]);
        touch(|_, span| [span.prev_in_class, span.next_in_class]);
        touch(|layout, span| [layout[span.prev].prev_in_class, layout[span.prev].next_in_class]);
    }

    #[inline]
    fn holes_in(&self, class: usize) -> impl Iterator<Item = Id> {
        let some = |id: Id| (id != NONE).then_some(id);
        let first = some(self.first_in_class[class]);
        std::iter::successors(first, move |&id| some(self[id].next_in_class))
    }

    /// Zeroes a span's gap and returns what it was.
    #[inline]
    fn take_gap(&mut self, id: Id) -> usize {
        let Span { gap, prev_in_class: prev, next_in_class: next, .. } = self[id];
        if gap == 0 {
            return 0;
        }
        self[id].gap = 0;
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
        (span.gap, span.prev_in_class, span.next_in_class) = (gap, NONE, next);
        if next == NONE {
            self.classes.insert(class);
        } else {
            self[next].prev_in_class = id;
        }
    }
}
