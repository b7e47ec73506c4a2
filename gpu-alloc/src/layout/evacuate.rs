//! Opening room by copying a few large spans into holes elsewhere.
//!
//! In a nearly full arena the holes are far apart, and sliding them together moves all that lies
//! between. Emptying a window moves about as much as was asked for, if its spans fit in the holes.
//! Those that do not, and the small ones, stay in the window and slide to its start.

use std::cmp::Reverse;

use super::{Id, Layout, Move, ORIGIN, Run};

/// Starting a move takes a GPU about as long as moving this many bytes.
const MOVE_OVERHEAD: usize = 4 << 20;
/// A GPU moves this much in about the time that the host takes to search.
const WORTH_A_SEARCH: usize = 32 << 20;
/// A smaller span slides with its neighbours, which saves a move.
const MIN_EVACUATED: usize = 512 << 10;
/// Spans go to this many of the largest holes, and windows are tried around the first few of those.
/// More would find slightly cheaper plans for the everyday workloads, and take longer about it.
const DESTINATIONS: usize = 32;
const HOLES_WIDENED: usize = 8;
/// How many places a window around a hole may start at, about.
const STARTS: usize = 4;
/// A window is given up once what stays in it is this many times the room that is needed.
const MOST_STAYING: usize = 2;

/// The spans that leave a run before it slides.
pub struct Evacuation {
    run: Run,
    /// Each with the index of its destination.
    leaving: Vec<(Id, usize)>,
    destinations: Vec<Hole>,
}

#[derive(Clone, Copy)]
struct Hole {
    after: Id,
    start: usize,
    size: usize,
}

struct Search<'a> {
    layout: &'a Layout,
    size: usize,
    ceiling: usize,
    destinations: Vec<Hole>,
    /// In bytes, overheads included.
    cost_to_beat: usize,
    best: Option<(Run, Vec<(Id, usize)>)>,
}

impl Search<'_> {
    /// Where the room after a span ends.
    fn reach(&self, id: Id) -> usize {
        let next = self.layout[id].next;
        if next == ORIGIN { self.ceiling } else { self.layout[next].offset }
    }

    /// Tries some windows that include `hole`.
    fn widen(&mut self, hole: Hole) {
        let (layout, end) = (self.layout, self.reach(hole.after));
        let (mut first, mut tried) = (hole.after, hole.start);
        self.try_window(first);
        while layout.can_slide(first) && end - layout.end_of(first) < self.size {
            first = layout[first].prev;
            let start = layout.end_of(first);
            if tried - start >= self.size / STARTS || end - start >= self.size {
                tried = start;
                self.try_window(first);
            }
        }
    }

    /// The window starts after `first`, and grows by whatever has to stay in it.
    fn try_window(&mut self, first: Id) {
        let (layout, start) = (self.layout, self.layout.end_of(first));
        let (mut last, mut large, mut bytes, mut staying) = (first, Vec::new(), 0, 0);
        loop {
            while self.reach(last) - start < self.size + staying {
                last = layout[last].next;
                if !layout.can_slide(last)
                    || bytes >= self.cost_to_beat
                    || large.len() > DESTINATIONS
                {
                    return;
                }
                bytes += layout.size(last);
                large.extend(Some(last).filter(|&id| {
                    layout.size(id) >= MIN_EVACUATED && layout[id].offset >= layout.packed_end
                }));
            }
            large.sort_by_key(|&id| Reverse(layout.size(id)));
            let leaving = self.assign(&large, start, self.reach(last));
            staying = bytes - leaving.iter().map(|&(id, _)| layout.size(id)).sum::<usize>();
            let least_cost = bytes + (leaving.len() + usize::from(staying > 0)) * MOVE_OVERHEAD;
            if staying / MOST_STAYING > self.size || least_cost >= self.cost_to_beat {
                return;
            }
            if self.reach(last) - start >= self.size + staying {
                let run = Run { first, last, cost: bytes };
                let cost = layout.cost_of(run, &leaving);
                if cost < self.cost_to_beat {
                    (self.cost_to_beat, self.best) = (cost, Some((run, leaving)));
                }
                return;
            }
        }
    }

    /// Gives each span in turn the smallest destination that holds it, outside `start..end`.
    fn assign(&self, spans: &[Id], start: usize, end: usize) -> Vec<(Id, usize)> {
        let mut left = [0; DESTINATIONS];
        for (left, hole) in left.iter_mut().zip(&self.destinations) {
            *left = if (start..end).contains(&hole.start) { 0 } else { hole.size };
        }
        let assigned = spans.iter().filter_map(|&id| {
            let size = self.layout.size(id);
            let index = (0..self.destinations.len())
                .filter(|&i| left[i] >= size)
                .min_by_key(|&i| left[i])?;
            left[index] -= size;
            Some((id, index))
        });
        assigned.collect()
    }
}

impl Layout {
    /// A cheaper way than `slide` to open `size` bytes below `ceiling`. No span goes above `backed`.
    pub fn cheaper_evacuation(
        &self,
        slide: Run,
        size: usize,
        ceiling: usize,
        backed: usize,
    ) -> Option<Evacuation> {
        if slide.cost < WORTH_A_SEARCH {
            return None;
        }
        let cost_to_beat = self.cost_of(slide, &[]);
        let hole = |after, size| Hole { after, start: self.end_of(after), size };
        let mut destinations = vec![hole(self.last(), backed.min(ceiling) - self.end())];
        let largest = self
            .largest_holes()
            .take_while(|&id| self[id].gap >= MIN_EVACUATED)
            .take(DESTINATIONS - 1);
        destinations.extend(largest.map(|id| hole(id, self[id].gap)));

        let mut search =
            Search { layout: self, size, ceiling, destinations, cost_to_beat, best: None };
        for index in 0..search.destinations.len().min(HOLES_WIDENED) {
            search.widen(search.destinations[index]);
        }
        let (run, leaving) = search.best?;
        Some(Evacuation { run, leaving, destinations: search.destinations })
    }

    /// The bytes of a run, and an overhead for each span that leaves and each group that slides.
    fn cost_of(&self, run: Run, leaving: &[(Id, usize)]) -> usize {
        let (mut id, mut moves, mut is_sliding) = (run.first, 0, false);
        while id != run.last {
            let follows_on = is_sliding && self[id].gap == 0;
            id = self[id].next;
            is_sliding = leaving.iter().all(|&(other, _)| other != id);
            moves += usize::from(!(follows_on && is_sliding));
        }
        run.cost + moves * MOVE_OVERHEAD
    }

    /// Calls `copy` for each span that leaves, and returns the run that is still to slide. If a copy
    /// fails, the layout describes the memory as the copies before it left it.
    pub fn evacuate<E>(
        &mut self,
        Evacuation { mut run, leaving, mut destinations }: Evacuation,
        mut copy: impl FnMut(Move) -> Result<(), E>,
    ) -> Result<Run, E> {
        for (id, destination) in leaving {
            let (after, bytes) = (&mut destinations[destination].after, self.size(id));
            copy(Move { from: self[id].offset, to: self.end_of(*after), bytes })?;
            if id == run.last {
                run.last = self[id].prev;
            }
            self.remove(id);
            // It gets its id back, as the one last vacated.
            *after = self.insert(*after, bytes);
        }
        Ok(run)
    }
}
