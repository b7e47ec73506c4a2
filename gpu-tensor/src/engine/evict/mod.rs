//! Making room when the budget is reached, by dropping bytes that can be rebuilt or spilling any.
//!
//! The policy is dynamic tensor rematerialisation (Kirisame et al., 2021): evict the value with the
//! lowest `cost / (bytes × staleness)`, where the cost includes that of its evicted neighbours.
//! With a host budget, a value's cost is the lesser of that and its trip over the link.
//! Costs are modelled and the clock is their sum, so every back end makes the same choices.

mod candidates;
mod components;
mod score;

use gpu_alloc::{Arena, Block, ByteSize, Cause, Tag};

use super::graph::Value;
use super::spill::Room;
use super::{Engine, RecipeId, ValueId};
use crate::base::{Error, Result};
use crate::primitives::cost::Nanoseconds;
use candidates::{Candidates, Place};
use components::Components;

/// A full arena has no holes, and must move blocks for nearly every request. So once a step has had
/// to evict, it keeps room for the largest request that did not fit, within these shares of the
/// evictable bytes. More would trade moves for recomputing: `unet` and `lora` set them.
const LEAST_MARGIN: f64 = 0.03;
const MOST_MARGIN: f64 = 0.08;

/// What eviction knows about one value.
#[derive(Default)]
pub(super) struct Usage {
    pub last_used: Nanoseconds,
    /// Set while it is a candidate.
    place: Option<Place>,
    /// Its node among the components, while it has no bytes and is expected to be rebuilt.
    node: Option<u32>,
}

/// How a value leaves the card.
#[derive(Clone, Copy)]
enum Exit {
    Drop,
    Spill,
}

type Victim = (ValueId, Exit);

#[derive(Default)]
pub(super) struct Eviction {
    pub has_budget: bool,
    /// Whether it has had to evict under the present budget. Until then it keeps no candidates and
    /// no checkpoints, so that room to spare costs neither time nor memory.
    pub is_tight: bool,
    /// Whether the arena has been packed under the present budget.
    is_packed: bool,
    candidates: Candidates,
    components: Components,
    /// How many bytes to keep free.
    margin: usize,
    /// Of those in this step that did not fit.
    largest_request: usize,
    /// At least this many are free, so that a request with room to spare need not ask the arena.
    known_free: usize,
    /// The least that has been free in this step, where there is a host budget. An eviction makes it 0.
    least_free: usize,
}

impl Eviction {
    pub fn new(has_budget: bool) -> Self {
        Self { has_budget, ..Self::default() }
    }
}

impl Engine {
    pub(super) fn may_be_short_of_memory(&self) -> bool {
        self.settings.recompute && (self.eviction.has_budget || self.eviction.is_tight)
    }

    /// Whether an unwanted value should keep its bytes as a candidate.
    ///
    /// No gradient saves a residual stream or an integrator's state, yet without them every rebuild
    /// goes back to the start. A value with one reader is no better to keep than that one's result,
    /// unless it is smaller.
    pub(super) fn is_checkpoint(&self, id: ValueId) -> bool {
        let mut value = &self.values[id];
        let bytes = value.bytes;
        if value.usage.place.is_none() && value.spilled.is_none() {
            return false;
        }
        while let Some(&(reader, _)) = value.readers.first().filter(|_| !value.is_shared) {
            let recipe = &self.recipes[reader];
            match recipe.outputs().next().filter(|_| !recipe.has_run) {
                Some(inlined) => value = &self.values[inlined],
                None => return recipe.results.iter().any(|result| self.bytes_of(result) > bytes),
            }
        }
        value.is_shared
    }

    /// Forgets all that the last step's evictions have left behind.
    pub(super) fn restart_eviction(&mut self) {
        self.renew_components();
        (self.eviction.margin, self.eviction.largest_request) = (0, 0);
    }

    /// Closes the holes among the weights after the first tight step. Else later steps would do so
    /// bit by bit, and each would get other addresses than the one before.
    pub(super) fn pack_once(&mut self) -> Result<()> {
        if self.eviction.is_tight && !std::mem::replace(&mut self.eviction.is_packed, true) {
            self.arena.pack()?;
        }
        Ok(())
    }

    /// What more could have stayed on the card throughout this step.
    pub(super) fn spare_in_step(&self) -> usize {
        self.eviction.least_free
    }

    pub(super) fn restart_spare(&mut self) {
        self.eviction.least_free = self.arena.available();
    }

    /// Makes what a whole step has not used the first to spill. Else it would grow staler until it
    /// left in some late step, which no short dry run could foretell.
    pub(super) fn age_values_idle_since(&mut self, start: Nanoseconds) {
        if self.spill.is_some() && self.eviction.is_tight {
            for id in self.oldest_first(|it| (1..start).contains(&it.usage.last_used)) {
                self.values[id].usage.last_used = 0;
                self.requeue(id);
            }
        }
    }

    /// The values that are `chosen`, in an order that ids have no say in.
    fn oldest_first(&mut self, chosen: impl Fn(&mut Value) -> bool) -> Vec<ValueId> {
        let mut found = Vec::from_iter(
            self.values
                .iter_mut()
                .filter_map(|(id, value)| chosen(value).then_some((value.number, id))),
        );
        found.sort_unstable();
        found.into_iter().map(|(_, id)| id).collect()
    }

    fn set_tight(&mut self, is_tight: bool) {
        if std::mem::replace(&mut self.eviction.is_tight, is_tight) != is_tight {
            for id in self.oldest_first(|value| value.is_on_card()) {
                if is_tight {
                    self.list(id)
                } else {
                    self.unlist(id)
                }
                self.values[id].queue_if_unreferenced(id, &mut self.maybe_dead);
            }
            self.collect();
        }
    }

    /// Evicts until `budget` holds what is live, or nothing more can go, and hands it to the arena.
    pub fn set_budget(&mut self, budget: Option<ByteSize>) -> Result<()> {
        let was_tight = self.eviction.is_tight;
        self.set_tight(false);
        (self.eviction.is_packed, self.eviction.known_free) = (false, 0);
        let mut fit = || -> Result<()> {
            while budget.is_some_and(|budget| self.arena.stats().live > budget.0)
                && self.evict_best()?
            {}
            Ok(self.arena.set_budget(budget)?)
        };
        fit().inspect_err(|_| self.set_tight(was_tight))?;
        self.restart_spare();
        self.eviction.has_budget = budget.is_some();
        Ok(())
    }

    /// Allocates, evicting first if the request would not fit.
    pub(super) fn allocate(&mut self, bytes: usize, tag: Tag) -> Result<Block> {
        let charge = Arena::charge(bytes);
        loop {
            let known_free = std::mem::take(&mut self.eviction.known_free);
            let room = match known_free >= charge.saturating_add(self.eviction.margin) {
                true => Ok(known_free),
                false => self.make_room(charge)?,
            };
            match self.arena.allocate(bytes, tag).map_err(Error::from) {
                Ok(block) => {
                    self.steps.note_allocation(bytes);
                    self.eviction.known_free = room.map_or(0, |free| free - charge);
                    if self.spill.is_some() {
                        self.eviction.least_free =
                            self.eviction.least_free.min(self.arena.available());
                    }
                    return Ok(block);
                }
                // The driver has just refused to grow, which lowers the limit: evict down to it.
                Err(Error::OutOfMemory(_)) if room.is_ok() && self.arena.available() < charge => {}
                Err(Error::OutOfMemory(mut report)) => {
                    report.note = room.err();
                    report.advice =
                        self.host_advice(charge).filter(|_| report.cause != Cause::Injected);
                    return Err(Error::OutOfMemory(report));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Evicts until `bytes` fit and returns how many are free, or says why it cannot.
    fn make_room(&mut self, bytes: usize) -> Result<Result<usize, String>> {
        if self.arena.available() < bytes {
            if let Some(reason) = self.why_not_evict(bytes) {
                return Ok(Err(reason));
            }
            self.weigh_if_quick();
            while self.arena.available() < bytes {
                if !self.evict_best()? && !self.drop_resident_provisional_recipes() {
                    return Ok(Err(self
                        .why_not_recompute()
                        .unwrap_or("nothing left to recompute".into())));
                }
            }
            let Eviction { candidates, margin, largest_request, .. } = &mut self.eviction;
            *largest_request = bytes.max(*largest_request);
            let [least, most] =
                [LEAST_MARGIN, MOST_MARGIN].map(|share| (candidates.bytes as f64 * share) as usize);
            *margin = (*largest_request).clamp(least, most);
        }
        let margin = self.eviction.margin;
        // A value larger than the margin is not worth rebuilding for the margin's sake.
        while self.arena.available() < bytes.saturating_add(margin)
            && self.why_not_evict(0).is_none()
            && let Some(victim) = self.choose_victim(margin)
        {
            self.evict(victim)?;
        }
        Ok(Ok(self.arena.available()))
    }

    fn why_not_evict(&self, bytes: usize) -> Option<String> {
        let cannot_recompute = self.why_not_recompute().filter(|_| self.spill.is_none());
        cannot_recompute.or_else(|| {
            (bytes > self.arena.stats().limit).then(|| "the request alone is larger".into())
        })
    }

    fn why_not_recompute(&self) -> Option<String> {
        let factor = self.settings.max_recompute;
        match self.settings.recompute {
            false => Some("recomputation is off".into()),
            true if self.may_recompute() => None,
            true => Some(format!(
                "recomputing has already taken {factor} times the step's own work, which is the limit"
            )),
        }
    }

    fn may_recompute(&self) -> bool {
        self.settings.recompute && !self.steps.has_recomputed_over(self.settings.max_recompute)
    }

    /// Whether a value can do without its bytes.
    pub(super) fn can_drop(&self, id: ValueId) -> bool {
        let value = &self.values[id];
        value.recipe.is_some() && value.locks == 0 && (self.spill.is_none() || self.may_recompute())
    }

    /// Evicts whatever is least missed. Returns false if nothing is left to evict.
    fn evict_best(&mut self) -> Result<bool> {
        self.set_tight(true);
        loop {
            if let Some(victim) =
                self.choose_victim(usize::MAX).or_else(|| self.choose_set_aside_victim())
            {
                return self.evict(victim).map(|()| true);
            }
            if !self.free_host_memory() {
                return Ok(false);
            }
        }
    }

    fn evict(&mut self, (id, exit): Victim) -> Result<()> {
        self.eviction.least_free = 0;
        if let Exit::Drop = exit {
            self.drop_bytes(id);
            return Ok(());
        }
        self.copy_to_host(id).inspect_err(|_| self.requeue(id))?;
        self.steps.note_eviction(self.values[id].bytes);
        self.unlist(id);
        self.values[id].block.take().into_iter().for_each(Block::evict);
        Ok(())
    }

    /// Evicts a value that has a recipe from both sides.
    pub(super) fn drop_bytes(&mut self, id: ValueId) {
        self.steps.note_eviction(self.values[id].bytes);
        if let Some(Room::Card(block) | Room::Host(block)) = self.take_bytes(id) {
            block.evict();
        }
        self.reconsider_siblings(id);
    }

    pub(super) fn give_bytes(&mut self, id: ValueId, room: Room) {
        self.leave_component(id);
        self.touch(id);
        match room {
            Room::Card(block) => {
                self.values[id].block = Some(block);
                self.list(id);
            }
            Room::Host(block) => self.set_host_copy(id, block),
        }
    }

    /// Leaves a value with no bytes, and returns its nearest block.
    pub(super) fn take_bytes(&mut self, id: ValueId) -> Option<Room> {
        self.unlist(id);
        let on_host = self.take_host_copy(id).map(Room::Host);
        let room = self.values[id].block.take().map(Room::Card).or(on_host)?;
        self.join_component(id);
        Some(room)
    }

    /// From here on a value can only be spilled.
    pub(super) fn take_recipe(&mut self, id: ValueId) -> Option<RecipeId> {
        self.values[id].recipe?;
        self.unlist(id);
        self.leave_component(id);
        let recipe = self.values[id].recipe.take();
        self.list(id);
        recipe
    }

    /// Forgets a value that is about to go.
    pub(super) fn forget(&mut self, id: ValueId) {
        self.unlist(id);
        self.take_host_copy(id);
        self.values[id].block = None;
    }
}
