//! Dropping bytes that can be rebuilt, when the budget is reached.
//!
//! The policy is dynamic tensor rematerialisation (Kirisame et al., 2021): evict the value with the
//! lowest `cost / (bytes × staleness)`, where the cost includes that of its evicted neighbours.
//! Costs are modelled and the clock is their sum, so every back end makes the same choices.

use gpu_alloc::{Arena, Block, Tag};
use smallvec::SmallVec;

use super::components::Components;
use super::graph::{Recipe, ValueIds};
use super::{Engine, RecipeId, ValueId, Work};
use crate::backend::philox;
use crate::error::{Error, Result};

/// The cost model, in nanoseconds: roughly an H100 in `f32`.
const LAUNCH_COST: f64 = 4000.0;
const BYTES_PER_NANOSECOND: f64 = 2500.0;
const FLOPS_PER_NANOSECOND: f64 = 30_000.0;

/// How many candidates of each size class are scored for one eviction.
const SAMPLES: usize = 16;

/// What eviction knows about one value.
#[derive(Default)]
pub(super) struct Usage {
    last_used: f64,
    /// Its index among the candidates of its size class, while it has both bytes and a recipe.
    place: Option<u32>,
    /// Its node among the components, while it has no bytes and they are being kept.
    node: Option<u32>,
}

#[derive(Default)]
pub(super) struct Eviction {
    clock: f64,
    /// By the logarithm of their size, so that many small values cannot hide a few large ones.
    candidates: Vec<Vec<ValueId>>,
    /// Kept only from the first eviction of a step, so that room to spare costs nothing.
    components: Option<Components>,
    draws: u64,
    /// The cost of this step's first runs, and of its reruns.
    fresh_cost: f64,
    repeated_cost: f64,
    /// The cost of the last step's first runs, since its results may be read during this one.
    previous_cost: f64,
    totals: Totals,
}

/// Counts since the device was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub evictions: u64,
    pub evicted_bytes: u64,
    pub recomputed_ops: u64,
    pub fresh_cost: f64,
    pub repeated_cost: f64,
}

fn size_class(bytes: usize) -> usize {
    bytes.max(1).ilog2() as usize / 2
}

impl Engine {
    pub fn eviction_totals(&self) -> Totals {
        self.eviction.totals
    }

    /// Starts a new allowance for recomputation.
    pub fn begin_step(&mut self) {
        let eviction = &mut self.eviction;
        if eviction.fresh_cost > 0.0 {
            eviction.previous_cost = std::mem::take(&mut eviction.fresh_cost);
        }
        eviction.repeated_cost = 0.0;
        if self.eviction.components.take().is_some() {
            self.values.values_mut().for_each(|value| value.usage.node = None);
        }
    }

    pub(super) fn model_cost(&self, recipe: &Recipe) -> f64 {
        let read = recipe.reads.iter().filter_map(|read| {
            Some(read.layout.distinct_len() as f64 * self.values[read.value?].dtype.size() as f64)
        });
        let written = recipe.results.iter().map(|(_, output)| output.bytes() as f64);
        let flops = if let Work::Kernel(kernel) = &recipe.work { kernel.flops } else { 0.0 };
        LAUNCH_COST
            + read.chain(written).sum::<f64>() / BYTES_PER_NANOSECOND
            + flops / FLOPS_PER_NANOSECOND
    }

    pub(super) fn note_run(&mut self, id: RecipeId, inputs: &[ValueId]) {
        let (recipe, eviction) = (&self.recipes[id], &mut self.eviction);
        eviction.clock += recipe.cost;
        if recipe.pending {
            eviction.fresh_cost += recipe.cost;
            eviction.totals.fresh_cost += recipe.cost;
        } else {
            eviction.repeated_cost += recipe.cost;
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
            let refusal =
                if self.arena.available() < charge { self.make_room(charge).err() } else { None };
            match self.arena.allocate(bytes, tag).map_err(Error::from) {
                // The driver has just refused to grow, which lowers the limit: evict down to it.
                Err(Error::OutOfMemory(_))
                    if refusal.is_none() && self.arena.available() < charge => {}
                Err(Error::OutOfMemory(mut report)) => {
                    report.note = refusal;
                    return Err(Error::OutOfMemory(report));
                }
                result => return result,
            }
        }
    }

    /// Evicts until `bytes` fit, or says why it cannot.
    fn make_room(&mut self, bytes: usize) -> Result<(), String> {
        let Eviction { fresh_cost, repeated_cost, previous_cost, .. } = self.eviction;
        let factor = self.settings.max_recompute;
        if !self.settings.recompute {
            return Err("recomputation is off".into());
        } else if bytes > self.arena.stats().limit {
            return Err("the request alone is larger".into());
        } else if repeated_cost > factor * fresh_cost.max(previous_cost) {
            return Err(format!(
                "recomputing has already taken {factor} times the step's own work, which is the limit"
            ));
        }
        while self.arena.available() < bytes {
            self.evict().ok_or("nothing left to recompute")?;
        }
        Ok(())
    }

    /// Evicts until no more than `bytes` are live, or nothing more can go.
    pub fn evict_down_to(&mut self, bytes: usize) {
        while self.arena.stats().live > bytes && self.evict().is_some() {}
    }

    fn evict(&mut self) -> Option<()> {
        let victim = self.choose_victim()?;
        self.eviction.totals.evictions += 1;
        self.eviction.totals.evicted_bytes += self.values[victim].bytes as u64;
        self.take_block(victim).map(drop)
    }

    fn choose_victim(&mut self) -> Option<ValueId> {
        let stale = |components: &Components| components.len() > 2 * self.values.len() + 1024;
        if self.eviction.components.as_ref().is_none_or(stale) {
            self.find_components();
        }
        self.eviction.draws += 1;
        let draw = self.eviction.draws;
        let sampled = self.eviction.candidates.iter().flat_map(|class| {
            let [start, _] = philox::bits(class.len() as u64, 0, draw);
            let step = (class.len() / SAMPLES).max(1);
            (0..class.len().min(SAMPLES))
                .map(move |index| class[(start as u32 as usize + index * step) % class.len()])
        });
        // A sample can be all locked values while others remain.
        self.cheapest(sampled)
            .or_else(|| self.cheapest(self.eviction.candidates.iter().flatten().copied()))
    }

    fn cheapest(&self, candidates: impl Iterator<Item = ValueId>) -> Option<ValueId> {
        let unlocked = candidates.filter(|&id| self.values[id].locks == 0);
        unlocked.map(|id| (self.score(id), id)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, id)| id)
    }

    fn score(&self, id: ValueId) -> f64 {
        let value = &self.values[id];
        let mut cost = self.rebuild_cost(id);
        if let Some(components) = &self.eviction.components {
            let mut roots: SmallVec<[u32; 8]> = SmallVec::new();
            for node in self.neighbours(id).filter_map(|id| self.values[id].usage.node) {
                let root = components.root(node);
                if !roots.contains(&root) {
                    roots.push(root);
                    cost += components.cost(root);
                }
            }
        }
        cost / (value.bytes as f64 * (self.eviction.clock - value.usage.last_used + LAUNCH_COST))
    }

    fn rebuild_cost(&self, id: ValueId) -> f64 {
        self.values[id].recipe.map_or(0.0, |recipe| self.recipes[recipe].cost)
    }

    /// What the value is made from, and what is made from it.
    fn neighbours(&self, id: ValueId) -> impl Iterator<Item = ValueId> {
        let value = &self.values[id];
        let inputs = value.recipe.into_iter().flat_map(|recipe| self.recipes[recipe].inputs());
        inputs.chain(value.readers.iter().flat_map(|&(reader, _)| self.recipes[reader].outputs()))
    }

    fn find_components(&mut self) {
        self.eviction.components = Some(Components::default());
        self.values.values_mut().for_each(|value| value.usage.node = None);
        let absent: Vec<_> = self.values.keys().filter(|&id| !self.values[id].is_real()).collect();
        absent.into_iter().for_each(|id| self.join_component(id));
    }

    fn join_component(&mut self, id: ValueId) {
        let value = &self.values[id];
        if self.eviction.components.is_none()
            || value.usage.node.is_some()
            || value.recipe.is_none()
        {
            return;
        }
        let cost = self.rebuild_cost(id);
        let neighbours: ValueIds = self.neighbours(id).collect();
        if let Some(components) = &mut self.eviction.components {
            let node = components.add(cost);
            for other in neighbours.into_iter().filter_map(|id| self.values[id].usage.node) {
                components.join(node, other);
            }
            self.values[id].usage.node = Some(node);
        }
    }

    pub(super) fn give_block(&mut self, id: ValueId, block: Block) {
        self.unlist(id);
        let value = &mut self.values[id];
        value.block = Some(block);
        if value.recipe.is_some() && value.bytes > 0 {
            let (classes, class) = (&mut self.eviction.candidates, size_class(value.bytes));
            classes.resize_with(classes.len().max(class + 1), Vec::new);
            value.usage.place = Some(classes[class].len() as u32);
            classes[class].push(id);
        }
    }

    pub(super) fn take_block(&mut self, id: ValueId) -> Option<Block> {
        if self.values[id].is_real() {
            self.unlist(id);
        }
        self.join_component(id);
        let value = &mut self.values[id];
        value.spare = false;
        value.block.take()
    }

    /// Takes a value out of the candidates or out of its component, whichever it is in.
    pub(super) fn unlist(&mut self, id: ValueId) {
        let value = &mut self.values[id];
        if let Some(place) = value.usage.place.take() {
            let class = &mut self.eviction.candidates[size_class(value.bytes)];
            class.swap_remove(place as usize);
            if let Some(&moved) = class.get(place as usize) {
                self.values[moved].usage.place = Some(place);
            }
        } else if let Some(node) = value.usage.node.take() {
            let cost = self.rebuild_cost(id);
            self.eviction
                .components
                .iter_mut()
                .for_each(|components| components.subtract(node, cost));
        }
    }
}
