//! The modelled time of a recipe, at the rates of [`crate::primitives::cost`].

use super::fuse::Fusion;
use super::graph::Recipe;
use super::{Engine, Invocation, ValueId, Work};
use crate::primitives::Effort;
use crate::primitives::cost::{LAUNCH, Nanoseconds, traffic};

/// What the host spends on evicting and rebuilding one op. It is not counted as time on the card, but
/// keeps a step of small ops, which waits for the host, from rebuilding many cheap ones: see `lstm`.
pub(super) const REBUILD_OVERHEAD: Nanoseconds = 15_000;
/// No run is taken to last longer than an hour, so that sums of them cannot overflow.
const LONGEST: Nanoseconds = 3_600_000_000_000;

impl Engine {
    /// One run of a recipe. `in_place` says whether its first output took over an input's block.
    pub(super) fn run_time(&self, recipe: &Recipe, fusion: &Fusion, in_place: bool) -> Nanoseconds {
        let written = recipe.results.iter().map(|result| self.bytes_of(result));
        let Work::Primitive(Invocation { needs, .. }) = &recipe.work else {
            return self.pass_time(fusion, written);
        };
        let (Effort { extra, part }, updated) = (needs.effort, usize::from(needs.updates_input));
        let mut read = recipe
            .reads
            .iter()
            .map(|read| self.bytes_read(read.value, self.layouts.distinct_len(read.layout)));
        let whole = read.next().unwrap_or(0);
        let copied = if needs.updates_input && !in_place { whole.saturating_mul(2) } else { 0 };
        let first = part.unwrap_or(whole).saturating_mul(1 + updated);
        let bytes = read.chain(written.skip(updated)).chain([
            first,
            copied,
            needs.scratch_bytes.saturating_mul(2),
        ]);
        (LAUNCH + traffic(bytes.fold(0, usize::saturating_add))).saturating_add(extra).min(LONGEST)
    }

    /// One generated kernel, with outputs of these sizes.
    pub(super) fn pass_time(
        &self,
        fusion: &Fusion,
        written: impl Iterator<Item = usize>,
    ) -> Nanoseconds {
        let read = fusion
            .leaves
            .iter()
            .map(|leaf| self.bytes_read(leaf.read.value, leaf.read.layout.distinct_len()));
        (LAUNCH + traffic(read.chain(written).fold(0, usize::saturating_add))).min(LONGEST)
    }

    /// The time of the longest chain of recipes that ends in one of `values`.
    pub(super) fn time_to_make(&self, values: impl Iterator<Item = ValueId>) -> Nanoseconds {
        let recipes = values.filter_map(|id| self.recipe_of(id));
        recipes.map(|recipe| recipe.time_before.saturating_add(recipe.time)).max().unwrap_or(0)
    }

    /// All the moves that the arena has made. Each reads its bytes and writes them.
    pub fn moving_time(&self) -> Nanoseconds {
        let stats = self.arena.stats();
        stats.moves * LAUNCH + traffic((stats.moved_bytes as usize).saturating_mul(2))
    }

    pub(super) fn bytes_read(&self, value: Option<ValueId>, elements: usize) -> usize {
        value.map_or(0, |id| elements * self.values[id].dtype.size())
    }
}
