//! How long a recipe outlives its first run, and so how long its results can be evicted.
//!
//! A recipe keeps its inputs' history alive, so keeping them all would be a leak. The ones worth
//! keeping are those of activations, and so an op that waits for a backward pass *leases* its
//! recipes until that pass. Under a budget, [`provisional`] extends that to the ops with no gradient
//! around it, and [`left_behind`] deals with the results that are still wanted afterwards.

mod left_behind;
mod provisional;

use std::cell::RefCell;
use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::graph::{Recipe, Value};
use super::{Engine, RecipeId, ValueId};
use crate::base::scope::Leasing;

thread_local! {
    /// The recipes that the open [`Op`](crate::Op)s of this thread have leased, innermost last.
    pub(crate) static LEASED: RefCell<Vec<RecipeId>> = const { RefCell::new(Vec::new()) };
}

/// What keeps a recipe once it has run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Claim {
    Lease,
    Provisional,
    /// A backward pass has gone by, but the user holds too many such results for them all to stay.
    Held,
    /// Nothing does. It lasts only as long as one of its outputs cannot do without it.
    None,
}

#[derive(Default)]
pub(super) struct Leases {
    /// Under a budget, the recipes whose leases have not ended, even if they themselves are gone.
    open: FxHashSet<RecipeId>,
    /// Those and the provisional ones, among some that are neither any more. The oldest is first.
    claimed: VecDeque<RecipeId>,
    /// The provisional ones alone, likewise, and how many there were when they were last weighed.
    provisional: Vec<RecipeId>,
    weighed: usize,
    /// The bytes that this backward pass has gone by while the user held them.
    pub held_bytes: usize,
    /// Evicted values that were still wanted when a backward pass had gone by them.
    stranded: Vec<ValueId>,
}

impl Leases {
    pub fn are_all_ended(&self) -> bool {
        self.open.is_empty()
    }
}

impl Engine {
    /// Gives a recipe that has just been recorded its [`Claim`].
    pub(super) fn claim(&mut self, id: RecipeId, leasing: Leasing) {
        let recomputable = self.recipes[id].work.is_recomputable();
        if self.eviction.is_tight {
            let is_old = |source: &Recipe| source.claim == Claim::Held || source.follows_held;
            let follows_held =
                self.recipes[id].inputs().any(|id| self.recipe_of(id).is_some_and(is_old));
            self.recipes[id].follows_held = follows_held;
        }
        match leasing {
            Leasing::Op(_) if self.settings.recompute => {
                for index in 0..self.recipes[id].reads.len() {
                    let input = self.recipes[id].reads[index].value;
                    if let Some(source) = input.and_then(|input| self.values[input].recipe)
                        && self.recipes[source].pending
                        && self.recipes[source].claim == Claim::None
                    {
                        self.lease(source);
                    }
                }
                if recomputable {
                    self.lease(id);
                }
            }
            Leasing::Provisional if recomputable => self.keep_provisionally(id),
            _ => {}
        }
        self.weigh_if_grown();
    }

    fn lease(&mut self, id: RecipeId) {
        self.recipes[id].claim = Claim::Lease;
        LEASED.with_borrow_mut(|leased| leased.push(id));
        // With no budget, provisional recipes are not worth the inputs that they would keep alive.
        if self.may_be_short_of_memory() {
            self.leases.open.insert(id);
            self.note_claim(id);
        }
    }

    fn note_claim(&mut self, id: RecipeId) {
        let Leases { open, claimed, .. } = &mut self.leases;
        if claimed.len() > 4 * (self.recipes.len() + open.len()) {
            let has_claim = |id| self.recipes.get(id).is_some_and(|it| it.claim != Claim::None);
            claimed.retain(|&id| open.contains(&id) || has_claim(id));
        }
        claimed.push_back(id);
    }

    /// Ends an op's lease. Unless a backward pass has just gone through it, later ops may yet come
    /// to depend on it.
    pub fn end_lease(&mut self, lease: &[RecipeId], is_differentiated: bool) {
        lease.iter().for_each(|id| _ = self.leases.open.remove(id));
        for &id in lease {
            let Some(recipe) = self.recipes.get_mut(id) else { continue };
            recipe.claim = Claim::None;
            if !is_differentiated || self.is_read_under_lease(id) {
                self.keep_provisionally(id);
            } else if self.eviction.is_tight && self.recipes[id].has_run {
                self.leave_behind(id);
            }
        }
        while let Some(&oldest) = self.leases.claimed.front()
            && !self.leases.open.contains(&oldest)
        {
            self.leases.claimed.pop_front();
            self.drop_if_provisional(oldest);
        }
        lease.iter().for_each(|&id| self.retire(id));
        self.collect();
    }

    /// Whether another graph depends on a recipe, through `detach` or a branch of its own.
    fn is_read_under_lease(&self, id: RecipeId) -> bool {
        let mut readers = self.recipes[id].outputs().flat_map(|id| &self.values[id].readers);
        !self.leases.open.is_empty()
            && readers.any(|&(reader, _)| self.leases.open.contains(&reader))
    }

    /// Whether a value whose recipe nothing claims should do without it.
    fn must_own_bytes(&self, value: &Value) -> bool {
        // It would have to keep them for as long as some other value might be rebuilt from it.
        let is_history = || value.handles == 0 && value.readers.len() > value.awaited as usize;
        let stays_evictable = || is_history() || self.is_better_inlined(value);
        value.is_wanted() && !(self.eviction.is_tight && stays_evictable())
    }

    /// If nothing claims a recipe, cuts it from the outputs that have bytes and must own them.
    pub(super) fn retire(&mut self, id: RecipeId) {
        while let Some(recipe) = self.recipes.get(id).filter(|recipe| recipe.claim == Claim::None) {
            let done = |value: &Value| value.has_bytes() && self.must_own_bytes(value);
            let Some(output) = recipe.outputs().find(|&id| done(&self.values[id])) else { break };
            self.cut(output);
        }
    }
}
