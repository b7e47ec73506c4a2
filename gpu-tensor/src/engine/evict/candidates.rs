//! Finding the value with the lowest score without scoring them all.
//!
//! A true cost walks the graph. But evicting only ever makes the other values dearer, so the cost
//! that a value last had is a lower bound. Candidates queue by that, in classes of about equal cost
//! for each byte, and within a class the stalest has the lowest score. So only the heads of the
//! queues compete, and only the winner is costed afresh. If it has become dearer it changes queue.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Exit, Victim};
use crate::engine::graph::{Recipe, ValueIds};
use crate::engine::{Engine, ValueId};
use crate::primitives::cost::{LAUNCH, Nanoseconds};

/// Each doubling of cost is cut into 2^this classes. Finer ones choose better, as a long `lstm` in a
/// small budget shows, and have more heads to compare.
const CLASS_BITS: u32 = 2;

/// The values that could leave the card, once the device has had to evict.
///
/// Most of them are used and gone before they could win. So a use or a departure leaves the value's
/// entry where it is, and the entry is checked only if it does win.
#[derive(Default)]
pub(super) struct Candidates {
    /// In order of class.
    queues: Vec<(Class, BinaryHeap<Reverse<Entry>>)>,
    entries: usize,
    /// Those that won while they were reserved, or had no way out.
    set_aside: Vec<Entry>,
    count: usize,
    pub bytes: usize,
    tickets: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    last_used: Nanoseconds,
    /// Breaks ties alike in every step, which an id would not.
    ticket: u64,
    value: ValueId,
}

/// A cost for each byte, rounded down to a few bits.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Class(f32);

impl Class {
    const SET_ASIDE: Self = Self(f32::INFINITY);

    fn of(time: f32, bytes: usize) -> Self {
        let kept = u32::MAX << (f32::MANTISSA_DIGITS - 1 - CLASS_BITS);
        Self(f32::from_bits((time / bytes as f32).to_bits() & kept))
    }

    fn score(self, last_used: Nanoseconds, now: Nanoseconds) -> f32 {
        self.0 / (now.wrapping_sub(last_used) as f32 + LAUNCH as f32)
    }
}

/// Which entry stands for a candidate.
#[derive(Clone, Copy)]
pub(super) struct Place {
    class: Class,
    ticket: u64,
    /// The class that it has if all its neighbours have their bytes.
    least: Class,
}

impl Engine {
    /// Makes a value on the card a candidate, if it can be one.
    pub(super) fn list(&mut self, id: ValueId) {
        let value = &self.values[id];
        if !self.eviction.is_tight || !value.is_on_card() || value.bytes == 0 {
            return;
        }
        let rebuilding = value.recipe.map(|recipe| self.recipes[recipe].time);
        if let Some(time) =
            rebuilding.into_iter().chain(self.spill.as_ref().map(|_| value.round_trip())).min()
        {
            self.eviction.candidates.count += 1;
            self.eviction.candidates.bytes += value.bytes;
            let least = Class::of(time as f32, value.bytes);
            self.enqueue(id, least, least);
        }
    }

    /// Queues a candidate afresh, such as a victim that did not go.
    pub(super) fn requeue(&mut self, id: ValueId) {
        if let Some(Place { least, .. }) = self.values[id].usage.place {
            self.enqueue(id, least, least);
        }
    }

    pub(super) fn unlist(&mut self, id: ValueId) {
        let value = &mut self.values[id];
        if value.usage.place.take().is_some() {
            self.eviction.candidates.count -= 1;
            self.eviction.candidates.bytes -= value.bytes;
        }
    }

    fn enqueue(&mut self, id: ValueId, class: Class, least: Class) {
        if self.eviction.candidates.entries > 4 * self.eviction.candidates.count + 1024 {
            self.drop_stale_entries();
        }
        let (usage, candidates) = (&mut self.values[id].usage, &mut self.eviction.candidates);
        let Candidates { queues, entries, set_aside, tickets, .. } = candidates;
        (*entries, *tickets) = (*entries + 1, *tickets + 1);
        usage.place = Some(Place { class, ticket: *tickets, least });
        let entry = Entry { last_used: usage.last_used, ticket: *tickets, value: id };
        if class == Class::SET_ASIDE {
            return set_aside.push(entry);
        }
        let index = queues.partition_point(|(other, _)| *other < class);
        if queues.get(index).is_none_or(|(other, _)| *other != class) {
            queues.insert(index, (class, BinaryHeap::new()));
        }
        queues[index].1.push(Reverse(entry));
    }

    /// The place of the entry's value, if the entry still stands for it.
    fn place_of(&self, entry: &Entry) -> Option<Place> {
        self.values.get(entry.value)?.usage.place.filter(|place| place.ticket == entry.ticket)
    }

    fn drop_stale_entries(&mut self) {
        let mut candidates = std::mem::take(&mut self.eviction.candidates);
        let Candidates { queues, set_aside, .. } = &mut candidates;
        set_aside.retain(|entry| self.place_of(entry).is_some());
        queues
            .iter_mut()
            .for_each(|(_, queue)| queue.retain(|entry| self.place_of(&entry.0).is_some()));
        candidates.entries =
            set_aside.len() + queues.iter().map(|(_, queue)| queue.len()).sum::<usize>();
        self.eviction.candidates = candidates;
    }

    /// Notes a use of a value. It may have been to rebuild a neighbour, which makes it cheaper.
    pub(in crate::engine) fn touch(&mut self, id: ValueId) {
        let usage = &mut self.values[id].usage;
        usage.last_used = self.steps.clock();
        if let Some(Place { least, .. }) = usage.place.filter(|place| place.class > place.least) {
            self.enqueue(id, least, least);
        }
    }

    /// Follows the end of a lock or a reservation.
    pub(in crate::engine) fn reconsider(&mut self, id: ValueId) {
        if let Some(Place { class, least, .. }) = self.values[id].usage.place
            && class == Class::SET_ASIDE
        {
            self.enqueue(id, least, least);
        }
    }

    /// Follows an eviction, which can make the other outputs of its recipe cheaper.
    pub(super) fn reconsider_siblings(&mut self, id: ValueId) {
        let outputs: ValueIds = self.recipe_of(id).into_iter().flat_map(Recipe::outputs).collect();
        for id in outputs {
            if let Some(place) = self.values[id].usage.place.filter(|_| self.is_rebuilt_anyway(id))
            {
                let class = Class::of(self.eviction_cost(id) as f32, self.values[id].bytes);
                self.enqueue(id, class, place.least);
            }
        }
    }

    /// The cheaper of the ways in which a candidate can leave now.
    fn best_exit(&self, id: ValueId) -> Option<(Class, Exit)> {
        let dropping = self.can_drop(id).then(|| (self.eviction_cost(id), Exit::Drop));
        let spilling = self.spill_cost(id).map(|time| (time as f64, Exit::Spill));
        let (time, exit) =
            dropping.into_iter().chain(spilling).min_by(|a, b| a.0.total_cmp(&b.0))?;
        Some((Class::of(time as f32, self.values[id].bytes), exit))
    }

    /// Takes out the head with the lowest score. It may be stale.
    fn pop_best(&mut self) -> Option<Entry> {
        let (now, queues) = (self.steps.clock(), &mut self.eviction.candidates.queues);
        let heads = queues.iter_mut().filter_map(|(class, queue)| {
            Some((class.score(queue.peek()?.0.last_used, now).to_bits(), queue))
        });
        let Reverse(entry) = heads.min_by_key(|&(score, _)| score)?.1.pop()?;
        self.eviction.candidates.entries -= 1;
        Some(entry)
    }

    /// The best value to evict of those that are not reserved, unless it is over `most_bytes`.
    pub(super) fn choose_victim(&mut self, most_bytes: usize) -> Option<Victim> {
        self.renew_stale_components();
        loop {
            let entry = self.pop_best()?;
            let Some(Place { class, least, .. }) = self.place_of(&entry) else { continue };
            let (id, value) = (entry.value, &self.values[entry.value]);
            if value.usage.last_used != entry.last_used {
                self.enqueue(id, class, least);
                continue;
            }
            match (value.reservations == 0).then(|| self.best_exit(id)).flatten() {
                None => self.enqueue(id, Class::SET_ASIDE, least),
                Some((dearer, _)) if dearer > class => self.enqueue(id, dearer, least),
                Some(_) if value.bytes > most_bytes => {
                    self.enqueue(id, class, least);
                    return None;
                }
                Some((_, exit)) => {
                    let Some(passing) = self.passing_victim(entry.last_used) else {
                        return Some((id, exit));
                    };
                    self.enqueue(id, class, least);
                    return Some((passing, Exit::Spill));
                }
            }
        }
    }

    /// The same among those that were set aside, for when there is no other.
    pub(super) fn choose_set_aside_victim(&mut self) -> Option<Victim> {
        self.drop_stale_entries();
        let exits = self.eviction.candidates.set_aside.iter().filter_map(|entry| {
            let (class, exit) = self.best_exit(entry.value)?;
            Some((class.score(entry.last_used, self.steps.clock()).to_bits(), (entry.value, exit)))
        });
        exits.min_by_key(|&(score, _)| score).map(|(_, victim)| victim)
    }
}
