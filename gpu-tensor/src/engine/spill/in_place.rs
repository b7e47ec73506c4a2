//! Which operands come to the card, and which a kernel uses where they lie on the host.
//!
//! A generated kernel passes over each operand once, so it runs in place at the link's full rate. That
//! is how an update works on state that never comes back, and how an operand can be larger than the card.
//! But the card does nothing else meanwhile, whereas a fetch hides behind earlier kernels.

use smallvec::SmallVec;

use super::is_card_full;
use crate::backend::Direction;
use crate::base::Result;
use crate::engine::fuse::Fusion;
use crate::engine::graph::ValueIds;
use crate::engine::{Engine, ValueId};

/// An operand that can stay on the host does, if it would take over one part in this many of the card.
/// Fetching it would evict much, and the ring could hide little of it.
const LARGE_SHARE: usize = 8;

/// The values that a kernel reads, each once, with how many of its bytes.
#[derive(Default)]
pub(in crate::engine) struct Traffic(SmallVec<[(ValueId, usize); 8]>);

impl Traffic {
    pub fn add(&mut self, id: ValueId, bytes: usize) {
        match self.0.iter_mut().find(|(other, _)| *other == id) {
            Some((_, total)) => *total = total.saturating_add(bytes),
            None => self.0.push((id, bytes)),
        }
    }
}

impl Engine {
    pub(in crate::engine) fn traffic_of(&self, fusion: &Fusion) -> Traffic {
        let mut traffic = Traffic::default();
        for read in fusion.leaves.iter().map(|leaf| &leaf.read) {
            read.value.into_iter().for_each(|id| {
                traffic.add(id, read.layout.distinct_len() * self.values[id].dtype.size())
            });
        }
        traffic
    }

    /// Says which values must stay where they are, until it is next called.
    pub(in crate::engine) fn set_running(&mut self, operands: &[ValueId]) {
        if let Some(spill) = &mut self.spill {
            spill.running.clear();
            spill.running.extend(operands);
        }
    }

    pub(in crate::engine) fn is_any_spilled(&self, ids: &[ValueId]) -> bool {
        self.spill.as_ref().is_some_and(|spill| !spill.copies.is_empty())
            && ids.iter().any(|&id| !self.values[id].is_on_card())
    }

    /// Fetches the inputs that a kernel should not read in place. One that is not `generated` may read an
    /// element many times, so it can leave only a value of which it needs little, such as a table.
    pub(in crate::engine) fn fetch_inputs(
        &mut self,
        traffic: &Traffic,
        is_generated: bool,
    ) -> Result<()> {
        for &(id, read) in &traffic.0 {
            let bytes = self.values[id].bytes;
            let may_stay = is_generated || read < bytes / 2;
            if !may_stay {
                self.fetch(id)?;
            } else if bytes <= self.arena.available().max(self.card_room() / LARGE_SHARE) {
                self.fetch_if_it_fits(id)?;
            }
        }
        Ok(())
    }

    fn fetch_if_it_fits(&mut self, id: ValueId) -> Result<()> {
        self.fetch(id).or_else(|error| if is_card_full(&error) { Ok(()) } else { Err(error) })
    }

    /// An update works in place, but for two kinds of input. A broadcast one would cross the link many times.
    /// And one that the step had room for comes back, or a passing shortage would slow every later step.
    pub(in crate::engine) fn fetch_for_update<'a>(
        &mut self,
        kernels: impl Iterator<Item = &'a Fusion>,
    ) -> Result<()> {
        let (mut spare, mut wanted) = (self.spare_in_step(), ValueIds::new());
        for read in kernels.flat_map(|fusion| &fusion.leaves).map(|leaf| &leaf.read) {
            let Some(id) = read.value.filter(|&id| !self.values[id].is_on_card()) else { continue };
            let left = spare.checked_sub(gpu_alloc::Arena::charge(self.values[id].bytes));
            if left.is_some() || read.layout.distinct_len() < read.layout.len() {
                spare = left.unwrap_or(0);
                wanted.push(id);
            }
        }
        wanted.into_iter().try_for_each(|id| self.fetch_if_it_fits(id))
    }

    /// Comes before a kernel, with the bytes that it writes on the host.
    pub(in crate::engine) fn reach_host(
        &mut self,
        traffic: &Traffic,
        written: usize,
    ) -> Result<()> {
        let on_host = traffic.0.iter().filter(|&&(id, _)| !self.values[id].is_on_card());
        let read = on_host.map(|&(id, bytes)| bytes.min(self.values[id].bytes)).sum();
        let Some(spill) = self.spill.as_mut().filter(|_| read > 0 || written > 0) else {
            return Ok(());
        };
        spill.timeline.work_in_place([read, written], self.steps.clock());
        self.steps.note_crossing(Direction::ToCard, read);
        self.steps.note_crossing(Direction::ToHost, written);
        self.backend.reach_host(written > 0)
    }

    /// Follows a step, after which nothing is under way.
    pub(in crate::engine) fn drain_link(&mut self) {
        self.spill.iter_mut().for_each(|spill| spill.timeline.drain(self.steps.clock()));
    }
}
