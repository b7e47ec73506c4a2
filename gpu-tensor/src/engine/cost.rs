//! How long work takes, by a model.
//!
//! Eviction weighs time against bytes, and a plan reports a slowdown. Neither may read a clock, or
//! a dry run could not foretell them, so both use these rates. They are roughly an H100's, and only
//! their ratios matter: the everyday workloads check them against measured slowdowns.

use super::fuse::Plan;
use super::graph::Recipe;
use super::{Engine, ValueId, Work};
use crate::dtype::DType;

/// Modelled time. It is whole, so that equal steps add up to exactly equal sums.
pub(crate) type Nanoseconds = u64;

/// The least that a kernel takes, with the gap before the next.
pub(super) const LAUNCH: Nanoseconds = 2500;
/// What the host spends on evicting and rebuilding one op. It is not counted as time on the card, but
/// keeps a step of small ops, which waits for the host, from rebuilding many cheap ones: see `lstm`.
pub(super) const REBUILD_OVERHEAD: Nanoseconds = 15_000;
const BYTES_PER_NANOSECOND: usize = 3000;
/// A load from memory that one thread must wait for before it can go on.
const DEPENDENT_LOAD: Nanoseconds = 135;

/// What a [`Kernel`](super::Kernel) does beyond one launch that passes once over its operands, and
/// writes and reads its scratch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Effort {
    extra: Nanoseconds,
    /// The bytes that it touches of its first input, if not all. For a kernel that starts from
    /// that input, they are those that it writes too.
    part: Option<usize>,
}

impl Effort {
    /// Adds the arithmetic of matrix products, whose factors are `dtype`.
    pub fn products(self, flops: f64, dtype: DType, tf32: bool) -> Self {
        let flops_per_nanosecond = match dtype {
            DType::Bf16 => 700_000.0,
            DType::F32 if tf32 => 350_000.0,
            _ => 45_000.0,
        };
        self.plus((flops / flops_per_nanosecond) as Nanoseconds)
    }

    /// Adds `count` launches, each of which reads and writes `bytes` in all.
    pub fn launches(self, count: usize, bytes: usize) -> Self {
        self.plus((count as u64).saturating_mul(LAUNCH + traffic(bytes)))
    }

    /// Adds a walk over `count` elements that cannot be shared among threads.
    pub fn in_sequence(self, count: usize) -> Self {
        self.plus((count as u64).saturating_mul(DEPENDENT_LOAD))
    }

    /// Says that only `bytes` of the first input are touched.
    pub fn touching(self, bytes: usize) -> Self {
        Self { part: Some(bytes), ..self }
    }

    fn plus(self, time: Nanoseconds) -> Self {
        Self { extra: self.extra.saturating_add(time), ..self }
    }
}

fn traffic(bytes: usize) -> Nanoseconds {
    (bytes / BYTES_PER_NANOSECOND) as Nanoseconds
}

/// No run is taken to last longer than an hour, so that sums of them cannot overflow.
const LONGEST: Nanoseconds = 3_600_000_000_000;

impl Engine {
    /// One run of a recipe. `in_place` says whether its first output took over an input's block.
    pub(super) fn run_time(&self, recipe: &Recipe, plan: &Plan, in_place: bool) -> Nanoseconds {
        let written = recipe.results.iter().map(|made| self.bytes_of(made));
        let Work::Kernel(kernel) = &recipe.work else {
            return self.pass_time(plan, written);
        };
        let (Effort { extra, part }, based) = (kernel.effort, usize::from(kernel.has_base));
        let mut read = recipe
            .reads
            .iter()
            .map(|link| self.bytes_read(link.value, self.layouts.distinct_len(link.layout)));
        let whole = read.next().unwrap_or(0);
        let copied = if kernel.has_base && !in_place { whole.saturating_mul(2) } else { 0 };
        let first = part.unwrap_or(whole).saturating_mul(1 + based);
        let bytes = read.chain(written.skip(based)).chain([
            first,
            copied,
            kernel.scratch_bytes.saturating_mul(2),
        ]);
        (LAUNCH + traffic(bytes.fold(0, usize::saturating_add))).saturating_add(extra).min(LONGEST)
    }

    /// One generated kernel, with outputs of these sizes.
    pub(super) fn pass_time(
        &self,
        plan: &Plan,
        written: impl Iterator<Item = usize>,
    ) -> Nanoseconds {
        let read = plan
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

    fn bytes_read(&self, value: Option<ValueId>, elements: usize) -> usize {
        value.map_or(0, |id| elements * self.values[id].dtype.size())
    }
}
