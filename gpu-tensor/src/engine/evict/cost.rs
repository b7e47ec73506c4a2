//! What evicting a value would cost.
//!
//! Values with no bytes are of two kinds. Those that something is waiting for will be rebuilt, and
//! are joined in components with the absent values that they need. The rest, such as the terms of a
//! running total, may never be rebuilt: joining them would tie a whole sequence into one component.

use smallvec::SmallVec;

use super::Components;
use crate::engine::graph::{Link, Made, Recipe, ValueIds};
use crate::engine::{Engine, ValueId, Work};

/// The cost model, in nanoseconds: roughly an H100 in `f32`.
const LAUNCH_COST: f64 = 4000.0;
const BYTES_PER_NANOSECOND: f64 = 2500.0;
const FLOPS_PER_NANOSECOND: f64 = 30_000.0;
/// How many of a value's readers or inputs, and of the absent values behind them that are in no
/// component, a score looks at.
const REACH: usize = 24;

impl Engine {
    pub(in crate::engine) fn model_cost(
        &self,
        work: &Work,
        reads: &[Link],
        results: &[Made],
    ) -> f64 {
        let read = reads.iter().filter_map(|read| {
            Some(self.layouts.distinct_len(read.layout) * self.values[read.value?].dtype.size())
        });
        let bytes = read
            .chain(results.iter().map(|made| self.bytes_of(made)))
            .fold(0, usize::saturating_add);
        let flops = if let Work::Kernel(kernel) = work { kernel.flops } else { 0.0 };
        LAUNCH_COST + bytes as f64 / BYTES_PER_NANOSECOND + flops / FLOPS_PER_NANOSECOND
    }

    /// Lower is better to evict. `None` as soon as it is known to be over `limit`, since a look at
    /// the neighbours is mostly cache misses.
    pub(super) fn score(&self, id: ValueId, limit: f64) -> Option<f64> {
        let (value, components) = (&self.values[id], &self.eviction.components);
        if !self.is_expected(id) {
            return Some(0.0);
        }
        let gain = value.bytes as f64 * (self.eviction.clock - value.usage.last_used + LAUNCH_COST);
        let within_limit = |cost: f64| Some(cost / gain).filter(|&score| score <= limit);
        within_limit(LAUNCH_COST)?;

        let (mut cost, mut roots) = (0.0, SmallVec::<[u32; 8]>::new());
        let mut component_cost = |node| match components.root(node) {
            root if roots.contains(&root) => 0.0,
            root => {
                roots.push(root);
                components.cost(root)
            }
        };
        let (mut rebuilt, mut next) = (SmallVec::<[ValueId; REACH]>::from_slice(&[id]), 0);
        while let Some(recipe) = rebuilt.get(next).and_then(|&id| self.recipe_of(id)) {
            next += 1;
            cost += recipe.cost;
            for input in recipe.inputs().take(REACH).filter(|&input| !self.values[input].is_real())
            {
                match self.values[input].usage.node {
                    Some(node) => cost += component_cost(node),
                    None if rebuilt.contains(&input) => {}
                    None if rebuilt.len() < REACH => rebuilt.push(input),
                    // Take it that the chain goes all the way back.
                    None => cost += f64::from(recipe.depth) * recipe.cost,
                }
            }
            within_limit(cost)?;
        }
        let later = self.made_from(id).take(REACH).filter_map(|id| self.values[id].usage.node);
        within_limit(cost + later.map(component_cost).sum::<f64>())
    }

    fn recipe_of(&self, id: ValueId) -> Option<&Recipe> {
        Some(&self.recipes[self.values[id].recipe?])
    }

    /// The values whose recipes read this one, roughly the latest first.
    fn made_from(&self, id: ValueId) -> impl Iterator<Item = ValueId> {
        self.values[id].readers.iter().rev().flat_map(|&(reader, _)| self.recipes[reader].outputs())
    }

    /// Whether the value's bytes will be needed, for themselves or to rebuild another's.
    fn is_expected(&self, id: ValueId) -> bool {
        let value = &self.values[id];
        value.handles > 0
            || value.awaited > 0
            || self.made_from(id).any(|id| self.values[id].usage.node.is_some())
    }

    /// Puts an absent value that is expected in a component, with the absent values that it needs.
    pub(super) fn join_component(&mut self, id: ValueId) {
        let untouched = self.eviction.totals.evictions == 0;
        if untouched || self.values[id].usage.node.is_some() || !self.is_expected(id) {
            return;
        }
        let mut stack = ValueIds::from_slice(&[id]);
        while let Some(id) = stack.pop() {
            let Some(recipe) = self.recipe_of(id).filter(|_| self.values[id].usage.node.is_none())
            else {
                continue;
            };
            let (cost, inputs) =
                (recipe.cost, recipe.inputs().filter(|&input| !self.values[input].is_real()));
            let first_input = stack.len();
            stack.extend(inputs);
            let neighbours = stack[first_input..].iter().copied().chain(self.made_from(id));
            let nodes: SmallVec<[u32; 8]> =
                neighbours.filter_map(|id| self.values[id].usage.node).collect();
            let node = self.eviction.components.add(cost);
            nodes.into_iter().for_each(|other| self.eviction.components.join(node, other));
            self.values[id].usage.node = Some(node);
        }
    }

    pub(in crate::engine) fn leave_component(&mut self, id: ValueId) {
        if let Some(node) = self.values[id].usage.node.take() {
            let cost = self.recipe_of(id).map_or(0.0, |recipe| recipe.cost);
            self.eviction.components.subtract(node, cost);
        }
    }

    /// Finds the components afresh once most of their nodes are stale.
    pub(super) fn renew_components(&mut self) {
        if self.eviction.components.len() > 2 * self.values.len() + 1024 {
            self.eviction.components = Components::default();
            let members = self
                .values
                .iter_mut()
                .filter_map(|(id, value)| value.usage.node.take().map(|_| id));
            members.collect::<Vec<_>>().into_iter().for_each(|id| self.join_component(id));
        }
    }
}
