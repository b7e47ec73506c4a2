//! Keeping values on the host, when the budget is reached and there is a host budget.
//!
//! The host's side is a second arena. A value's bytes may be in either or in both, and to all but this
//! module and eviction that makes no difference. A kernel's operands are fetched just before it runs,
//! unless they are better used [in place](in_place). A copy on the host stays until the value is written,
//! so that evicting it again moves nothing.

mod in_place;
mod timeline;

use std::collections::{BTreeMap, VecDeque};

use gpu_alloc::{Arena, Block, ByteSize, Cause, Pin, Tag};

use super::graph::Value;
use super::{Engine, ValueId};
use crate::backend::{Direction, Rings, Transfer};
use crate::base::{Error, Result};
use crate::primitives::cost::{Nanoseconds, over_link};
pub(super) use in_place::Traffic;
use timeline::Timeline;

/// How many of the latest fetches [`Engine::passing_victim`] can take back. One request may need several.
const PASSING_REMEMBERED: usize = 16;

pub(crate) struct Spill {
    pub arena: Arena,
    /// The rings, which are the first block on the card, and so split no free memory.
    rings: (Block, Pin),
    timeline: Timeline,
    /// The values that have bytes on the host, by number.
    copies: BTreeMap<u64, ValueId>,
    /// The operands of the kernel that is about to run, which stay where they are.
    running: Vec<ValueId>,
    /// What was fetched outside any graph, each with the time of its use before. The latest is last.
    passing: VecDeque<(ValueId, Nanoseconds)>,
}

impl Spill {
    /// `link_rate`, in bytes a second, only serves to estimate time.
    pub fn new(arena: Arena, rings: Block, link_rate: f64) -> Self {
        let (timeline, pin) = (Timeline::new(Rings { bytes: rings.len() }, link_rate), rings.pin());
        let (copies, running, passing) = Default::default();
        Self { arena, rings: (rings, pin), timeline, copies, running, passing }
    }

    /// How long the kernels have waited for the link, by the model.
    pub fn waiting_time(&self) -> Nanoseconds {
        self.timeline.waited
    }
}

/// A block of either arena.
pub(super) enum Room {
    Card(Block),
    Host(Block),
}

impl Room {
    pub fn block(&self) -> &Block {
        let (Self::Card(block) | Self::Host(block)) = self;
        block
    }
}

/// Whether a failure to allocate on the card leaves the host worth trying.
fn is_card_full(error: &Error) -> bool {
    matches!(error, Error::OutOfMemory(report) if report.cause != Cause::Injected)
}

impl Engine {
    pub fn host_side(&self) -> Option<&Spill> {
        self.spill.as_ref()
    }

    /// Whether a value is on the card for now, while others have had to leave it.
    pub fn may_leave_card(&self, id: ValueId) -> bool {
        self.spill.as_ref().is_some_and(|spill| !spill.copies.is_empty())
            && self.values[id].is_on_card()
    }

    /// The modelled time of sending a value that is on the card to the host and back, if it can go.
    pub(super) fn spill_cost(&self, id: ValueId) -> Option<Nanoseconds> {
        let (spill, value) = (self.spill.as_ref()?, &self.values[id]);
        let has_room =
            value.spilled.is_some() || Arena::charge(value.bytes) <= spill.arena.available();
        let is_free = !spill.running.contains(&id) && !value.block_on_card().is_pinned();
        (has_room && is_free).then(|| value.round_trip())
    }

    /// Gives a value that is on the card a copy on the host, unless it has one.
    pub(super) fn copy_to_host(&mut self, id: ValueId) -> Result<()> {
        let Value { bytes, spilled: None, .. } = self.values[id] else { return Ok(()) };
        let copy = self.allocate_on_host(bytes, self.values[id].block_on_card().tag())?;
        self.transfer(Direction::ToHost, id, &copy)?;
        self.set_host_copy(id, copy);
        Ok(())
    }

    /// Brings a value that has bytes to the card.
    pub(super) fn fetch(&mut self, id: ValueId) -> Result<()> {
        let Value { block: None, spilled: Some(copy), .. } = &self.values[id] else {
            return Ok(());
        };
        let (bytes, tag) = (copy.len(), copy.tag());
        self.values[id].locks += 1;
        let fetched = self
            .allocate(bytes, tag)
            .and_then(|block| self.transfer(Direction::ToCard, id, &block).map(|()| block));
        self.values[id].locks -= 1;
        let (block, last_used) = (fetched?, self.values[id].usage.last_used);
        self.give_bytes(id, Room::Card(block));
        let is_outside_graphs = self.leases.are_all_ended();
        if let Some(Spill { passing, .. }) = self.spill.as_mut().filter(|_| is_outside_graphs) {
            passing.drain(..passing.len().saturating_sub(PASSING_REMEMBERED));
            passing.push_back((id, last_used));
        }
        Ok(())
    }

    /// Copies a value's bytes to a block on the other side.
    fn transfer(&mut self, direction: Direction, id: ValueId, to: &Block) -> Result<()> {
        let (hold, bytes) = (self.arena.hold(), to.len());
        let [from, to] = [self.values[id].nearest_block(), to].map(|block| hold.address(block));
        let (card, host) = if direction == Direction::ToCard { (to, from) } else { (from, to) };
        self.backend.transfer(Transfer { direction, card, host, bytes })?;
        self.steps.note_crossing(direction, bytes);
        self.spill
            .iter_mut()
            .for_each(|spill| spill.timeline.transfer(direction, bytes, self.steps.clock()));
        Ok(())
    }

    /// The value that was fetched last, if it should go before one that was `last_used` then.
    ///
    /// Inference reads the weights in a cycle. The stalest is then the next to be needed, and evicting
    /// it would bring them all over the link at every pass. So a newcomer displaces only what has been
    /// idle since the newcomer's own last use. Training goes back the way that it came, which staleness suits.
    pub(super) fn passing_victim(&mut self, last_used: Nanoseconds) -> Option<ValueId> {
        let Spill { passing, running, .. } = self.spill.as_mut()?;
        let values = &self.values;
        passing.retain(|&(id, _)| {
            values.get(id).is_some_and(|it| it.is_on_card() && it.spilled.is_some())
        });
        let index = passing.iter().rposition(|&(id, used_before)| {
            used_before <= last_used
                && !running.contains(&id)
                && !values[id].block_on_card().is_pinned()
        })?;
        passing.remove(index).map(|(id, _)| id)
    }

    /// Allocates for something that kernels can write on either side: on the card, if it can be made to fit.
    pub(super) fn allocate_anywhere(&mut self, bytes: usize, tag: Tag) -> Result<Room> {
        if self.spill.is_none() || bytes <= self.card_room() {
            match self.allocate(bytes, tag) {
                Err(error) if self.spill.is_some() && is_card_full(&error) => {}
                allocated => return allocated.map(Room::Card),
            }
        }
        while self.spill.as_ref().is_some_and(|spill| spill.arena.available() < bytes)
            && self.free_host_memory()
        {}
        self.allocate_on_host(bytes, tag).map(Room::Host)
    }

    /// What the card has for values.
    fn card_room(&self) -> usize {
        let rings = self.spill.as_ref().map_or(0, |spill| spill.rings.0.len());
        self.arena.stats().limit.saturating_sub(rings + self.workspace.len())
    }

    fn allocate_on_host(&mut self, bytes: usize, tag: Tag) -> Result<Block> {
        // The card's arena counts the device's requests, and injects their failures.
        self.arena.allocate(0, tag)?;
        let spill = self.spill.as_ref().expect("only a device with a host budget spills");
        Ok(spill.arena.allocate(bytes, tag)?)
    }

    /// For when the host budget is reached: drops the copies of what is on the card too, or else one
    /// value that can be rebuilt. Returns whether there was any.
    pub(super) fn free_host_memory(&mut self) -> bool {
        let spilled = || self.spill.iter().flat_map(|spill| spill.copies.values().copied());
        let doubled = Vec::from_iter(spilled().filter(|&id| self.values[id].is_on_card()));
        let rebuildable = spilled()
            .filter(|&id| self.can_drop(id))
            .min_by_key(|&id| self.values[id].reservations);
        if !doubled.is_empty() {
            doubled.into_iter().for_each(|id| drop(self.take_host_copy(id)));
            return true;
        }
        rebuildable.map(|id| self.drop_bytes(id)).is_some()
    }

    pub(super) fn set_host_copy(&mut self, id: ValueId, copy: Block) {
        let value = &mut self.values[id];
        value.spilled = Some(Box::new(copy));
        self.spill.iter_mut().for_each(|spill| _ = spill.copies.insert(value.number, id));
    }

    pub(super) fn take_host_copy(&mut self, id: ValueId) -> Option<Block> {
        let value = &mut self.values[id];
        let copy = value.spilled.take()?;
        self.spill.as_mut()?.copies.remove(&value.number);
        Some(*copy)
    }

    /// Comes before a value is written where it is.
    pub(super) fn drop_second_copy(&mut self, id: ValueId) {
        if self.values[id].is_on_card() {
            self.take_host_copy(id);
        }
    }

    /// What a host budget has done, or would do, for a request that does not fit the card.
    pub(super) fn host_advice(&self, request: usize) -> Option<String> {
        let Some(spill) = &self.spill else {
            let all = self
                .arena
                .stats()
                .live
                .saturating_add(request)
                .checked_next_multiple_of(1 << 20)?;
            let is_card = self.eviction.has_budget || !self.workspace.is_empty();
            return is_card.then(|| {
                format!("there is no host budget: one of {} would hold all of this", ByteSize(all))
            });
        };
        let (host, is_movable) = (spill.arena.stats(), |(id, value): (ValueId, &Value)| {
            !spill.running.contains(&id)
                && value.block.as_ref().is_some_and(|it| !it.is_empty() && !it.is_pinned())
        });
        Some(match request <= self.card_room() && self.values.iter().any(is_movable) {
            true => format!(
                "the host can take no more: it holds {} of {}",
                ByteSize(host.live),
                ByteSize(host.limit)
            ),
            false => "the host cannot help: this op needs all of its operands on the card".into(),
        })
    }
}

impl Value {
    /// The modelled time over the link that evicting it to the host would cause.
    pub(super) fn round_trip(&self) -> Nanoseconds {
        over_link(self.bytes) * if self.spilled.is_some() { 1 } else { 2 }
    }
}
