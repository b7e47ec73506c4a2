//! What evicting a value would cost.
//!
//! Values with no bytes are of two kinds. Those that something is waiting for will be rebuilt, and
//! are joined in components with the absent values that they need. The rest, such as the terms of a
//! running total, may never be rebuilt: joining them would tie a whole sequence into one component.

use smallvec::SmallVec;

use crate::engine::graph::ValueIds;
use crate::engine::lease::Claim;
use crate::engine::{Engine, ValueId};

/// How many of a value's readers or inputs, and of the absent values behind them that are in no
/// component, a score looks at. More would choose better victims, and take longer over each.
const REACH: usize = 24;
/// The share of its recipe's time that an output costs if that will run again anyway. It is not
/// nothing, since a fresh output may be read before then.
const SIBLING_SHARE: f64 = 1.0 / 16.0;

impl Engine {
    /// The modelled time that dropping a value puts at risk: that of rebuilding it, and of
    /// rebuilding the evicted neighbours that it links.
    pub(super) fn eviction_cost(&self, id: ValueId) -> f64 {
        let components = &self.eviction.components;
        let Some(own) = self.recipe_of(id) else { return 0.0 };
        if matches!(own.claim, Claim::None | Claim::Held) && !self.is_expected(id) {
            return 0.0;
        }
        if self.is_rebuilt_anyway(id) {
            return own.time as f64 * SIBLING_SHARE;
        }
        let (mut cost, mut unseen, mut roots) = (0.0, 0, SmallVec::<[u32; 8]>::new());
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
            cost += recipe.time as f64;
            for input in
                recipe.inputs().take(REACH).filter(|&input| !self.values[input].is_on_card())
            {
                match self.values[input].usage.node {
                    _ if self.values[input].has_bytes() => {
                        cost += self.values[input].round_trip() as f64
                    }
                    Some(node) => cost += component_cost(node),
                    None if rebuilt.contains(&input) => {}
                    None if rebuilt.len() < REACH => rebuilt.push(input),
                    // Take it that the chain goes all the way back.
                    None => unseen = unseen.max(recipe.time_before),
                }
            }
        }
        let later = self.made_from(id).take(REACH).filter_map(|id| self.values[id].usage.node);
        cost + unseen as f64 + later.map(component_cost).sum::<f64>()
    }

    /// Whether no recipe reads it, and its own must run again for the sake of another output. A first
    /// output is the op's result, which the forward pass will read sooner than that.
    pub(super) fn is_rebuilt_anyway(&self, id: ValueId) -> bool {
        let is_awaited = |other| self.values[other].usage.node.is_some();
        let Some(recipe) = self.recipe_of(id) else { return false };
        self.values[id].readers.is_empty()
            && recipe.results[0].value != Some(id)
            && recipe.outputs().any(is_awaited)
    }

    /// The values whose recipes read this one, roughly the latest first.
    fn made_from(&self, id: ValueId) -> impl Iterator<Item = ValueId> {
        self.values[id].readers.iter().rev().flat_map(|&(reader, _)| self.recipes[reader].outputs())
    }

    /// Whether the value's bytes will be needed, for themselves or to rebuild another's.
    fn is_expected(&self, id: ValueId) -> bool {
        let value = &self.values[id];
        value.is_wanted() && !self.is_left_behind(value)
            || self.made_from(id).any(|id| self.values[id].usage.node.is_some())
    }

    /// Puts an absent value that is expected in a component, with the absent values that it needs.
    pub(super) fn join_component(&mut self, id: ValueId) {
        if !self.eviction.is_tight || self.values[id].usage.node.is_some() || !self.is_expected(id)
        {
            return;
        }
        let mut stack = ValueIds::from_slice(&[id]);
        while let Some(id) = stack.pop() {
            let Some(recipe) = self.recipe_of(id).filter(|_| self.values[id].usage.node.is_none())
            else {
                continue;
            };
            let (cost, inputs) = (
                recipe.time as f64,
                recipe.inputs().filter(|&input| !self.values[input].has_bytes()),
            );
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
            let cost = self.recipe_of(id).map_or(0.0, |recipe| recipe.time as f64);
            self.eviction.components.subtract(node, cost);
        }
    }

    /// Finds the components afresh once most of their nodes are stale.
    pub(super) fn renew_stale_components(&mut self) {
        if self.eviction.components.len() > 2 * self.values.len() + 1024 {
            self.renew_components();
        }
    }

    pub(super) fn renew_components(&mut self) {
        if std::mem::take(&mut self.eviction.components).len() > 0 {
            for id in self.oldest_first(|value| value.usage.node.take().is_some()) {
                self.join_component(id);
            }
        }
    }
}
