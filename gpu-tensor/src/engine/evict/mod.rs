//! Dropping bytes that can be rebuilt, when the budget is reached.
//!
//! The policy is dynamic tensor rematerialisation (Kirisame et al., 2021): evict the value with the
//! lowest `cost / (bytes × staleness)`, where the cost includes that of its evicted neighbours.
//! Costs are modelled and the clock is their sum, so every back end makes the same choices.

mod candidates;
mod components;
mod cost;

use gpu_alloc::{Arena, Block, Tag};

use super::{Engine, RecipeId, ValueId};
use crate::error::{Error, Result};
use candidates::Candidates;
use components::Components;

/// Once a step has had to evict, it keeps this share of the evictable bytes free, since a full
/// arena has no holes and must move blocks for nearly every request.
const MARGIN: f64 = 0.03;

/// What eviction knows about one value.
#[derive(Default)]
pub(super) struct Usage {
    last_used: f64,
    /// Its index among the candidates of its size class, while it has both bytes and a recipe.
    place: Option<u32>,
    /// Its node among the components, while it has no bytes and is expected to be rebuilt.
    node: Option<u32>,
}

#[derive(Default)]
pub(super) struct Eviction {
    clock: f64,
    candidates: Candidates,
    components: Components,
    /// How many bytes to keep free.
    margin: usize,
    /// At least this many are free, so that a request with room to spare need not ask the arena.
    known_free: usize,
    totals: Totals,
    /// The totals when this step began.
    step_start: Totals,
    /// The most work of any earlier step, since its results may be rebuilt during this one.
    largest_step: f64,
}

/// Counts since the device was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub evictions: u64,
    pub evicted_bytes: u64,
    pub recomputed_ops: u64,
    /// Modelled nanoseconds of first runs.
    pub fresh_cost: f64,
    /// Modelled nanoseconds of the others.
    pub repeated_cost: f64,
}

impl Engine {
    pub fn eviction_totals(&self) -> Totals {
        self.eviction.totals
    }

    /// Starts a new allowance for recomputation.
    pub fn begin_step(&mut self) {
        self.renew_components();
        let eviction = &mut self.eviction;
        let cost = eviction.totals.fresh_cost - eviction.step_start.fresh_cost;
        eviction.largest_step = eviction.largest_step.max(cost);
        (eviction.step_start, eviction.margin) = (eviction.totals, 0);
    }

    pub(super) fn note_run(&mut self, id: RecipeId, inputs: &[ValueId]) {
        let (recipe, eviction) = (&self.recipes[id], &mut self.eviction);
        eviction.clock += recipe.cost;
        if recipe.pending {
            eviction.totals.fresh_cost += recipe.cost;
        } else {
            eviction.totals.repeated_cost += recipe.cost;
            eviction.totals.recomputed_ops += 1;
        }
        for id in inputs.iter().copied().chain(recipe.outputs()) {
            self.values[id].usage.last_used = eviction.clock;
        }
    }

    /// Allocates, evicting first if the request would not fit.
    pub(super) fn allocate(&mut self, bytes: usize, tag: Tag) -> Result<Block> {
        let charge = Arena::charge(bytes);
        loop {
            let known_free = std::mem::take(&mut self.eviction.known_free);
            let room = match known_free >= charge.saturating_add(self.eviction.margin) {
                true => Ok(known_free),
                false => self.make_room(charge),
            };
            match self.arena.allocate(bytes, tag).map_err(Error::from) {
                Ok(block) => {
                    self.eviction.known_free = room.map_or(0, |free| free - charge);
                    return Ok(block);
                }
                // The driver has just refused to grow, which lowers the limit: evict down to it.
                Err(Error::OutOfMemory(_)) if room.is_ok() && self.arena.available() < charge => {}
                Err(Error::OutOfMemory(mut report)) => {
                    report.note = room.err();
                    return Err(Error::OutOfMemory(report));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Evicts until `bytes` fit and returns how many are free, or says why it cannot.
    fn make_room(&mut self, bytes: usize) -> Result<usize, String> {
        let mut available = self.arena.available();
        if available < bytes {
            self.may_evict(bytes)?;
            self.eviction.margin = (self.eviction.candidates.bytes as f64 * MARGIN) as usize;
        }
        let margin = self.eviction.margin;
        while available < bytes.saturating_add(margin) {
            // A value larger than the margin is not worth rebuilding for the margin's sake.
            match self
                .choose_victim()
                .filter(|&id| available < bytes || self.values[id].bytes <= margin)
            {
                Some(victim) => self.evict(victim),
                None if available < bytes => return Err("nothing left to recompute".into()),
                None => break,
            }
            available = self.arena.available();
        }
        Ok(available)
    }

    fn may_evict(&self, bytes: usize) -> Result<(), String> {
        let Eviction { totals, step_start, largest_step, .. } = self.eviction;
        let (own, factor) =
            (totals.fresh_cost - step_start.fresh_cost, self.settings.max_recompute);
        if !self.settings.recompute {
            Err("recomputation is off".into())
        } else if bytes > self.arena.stats().limit {
            Err("the request alone is larger".into())
        } else if totals.repeated_cost - step_start.repeated_cost > factor * own.max(largest_step) {
            Err(format!(
                "recomputing has already taken {factor} times the step's own work, which is the limit"
            ))
        } else {
            Ok(())
        }
    }

    /// Evicts until no more than `bytes` are live, or nothing more can go.
    pub fn evict_down_to(&mut self, bytes: usize) {
        self.eviction.known_free = 0;
        while self.arena.stats().live > bytes
            && let Some(victim) = self.choose_victim()
        {
            self.evict(victim);
        }
    }

    fn evict(&mut self, id: ValueId) {
        self.eviction.totals.evictions += 1;
        self.eviction.totals.evicted_bytes += self.values[id].bytes as u64;
        if let Some(block) = self.take_block(id) {
            block.evict();
        }
    }

    pub(super) fn give_block(&mut self, id: ValueId, block: Block) {
        self.leave_component(id);
        self.values[id].block = Some(block);
        self.list(id);
    }

    pub(super) fn take_block(&mut self, id: ValueId) -> Option<Block> {
        self.unlist(id);
        let value = &mut self.values[id];
        value.spare = false;
        let block = value.block.take()?;
        self.join_component(id);
        Some(block)
    }

    /// Forgets a value that is about to lose its recipe.
    pub(super) fn forget(&mut self, id: ValueId) {
        self.unlist(id);
        self.leave_component(id);
    }
}
