//! Who keeps a value alive.
//!
//! A value is *wanted* while it has a handle, a lock, or a pending recipe that reads it. An
//! unwanted value gives up its bytes if it can be rebuilt, and goes altogether once no recipe
//! reads it. A real value keeps its recipe only while a node of the autograd graph leases that.

use gpu_alloc::{Block, Tag};
use smallvec::SmallVec;

use super::fuse::Weight;
use super::{Engine, Kernel, Output, Reads, RecipeId, ValueId, Work};
use crate::dtype::DType;

pub(super) struct Value {
    pub dtype: DType,
    pub bytes: usize,
    pub tag: Tag,
    /// A value always has a block, a recipe, or both.
    pub block: Option<Block>,
    pub recipe: Option<RecipeId>,
    /// Tensors, whether the user's or saved for backward.
    pub handles: u32,
    /// Reads by pending recipes.
    pub awaited: u32,
    /// While above zero, the block is not evicted.
    pub locks: u32,
    /// Every read of it by a recipe, as the recipe and the index of the read.
    pub readers: SmallVec<[(RecipeId, u32); 2]>,
    /// Rebuilt though unwanted. It stays until evicted, as its other readers may be rebuilt next.
    pub spare: bool,
    /// Whether it is in the engine's list of orphans.
    pub orphaned: bool,
    pub usage: super::evict::Usage,
}

impl Value {
    pub fn new(dtype: DType, bytes: usize, tag: Tag, recipe: Option<RecipeId>) -> Self {
        Self {
            dtype,
            bytes,
            tag,
            block: None,
            recipe,
            handles: 1,
            awaited: 0,
            locks: 0,
            readers: SmallVec::new(),
            spare: false,
            orphaned: false,
            usage: Default::default(),
        }
    }

    pub fn is_real(&self) -> bool {
        self.block.is_some()
    }

    /// Whether anything but a recipe refers to it.
    pub fn is_held(&self) -> bool {
        self.handles > 0 || self.locks > 0
    }

    /// Follows the end of any claim on it.
    fn doubt(&self, id: ValueId, doubtful: &mut Vec<ValueId>) {
        if !self.is_held() {
            doubtful.push(id);
        }
    }
}

pub(super) struct Recipe {
    pub work: Work,
    pub reads: Reads,
    /// For each read, its index among its value's readers.
    places: SmallVec<[u32; 8]>,
    /// A result has no value once that is gone, or no longer needs the recipe.
    pub results: Vec<(Option<ValueId>, Output)>,
    /// Not yet run, and wanted. Until then it keeps its inputs' bytes alive.
    pub pending: bool,
    pub leases: u32,
    /// The length of the longest chain of recipes that ended here when it was made.
    pub depth: u32,
    /// Modelled nanoseconds.
    pub cost: f64,
    pub weight: Weight,
    /// Whether some kernel has already computed it in passing.
    pub was_inlined: bool,
}

impl Recipe {
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> {
        self.reads.iter().filter_map(|read| read.value)
    }

    pub fn outputs(&self) -> impl Iterator<Item = ValueId> {
        self.results.iter().filter_map(|(value, _)| *value)
    }
}

/// The lists of a recipe that is yet to be recorded.
#[derive(Default)]
pub(crate) struct Blank {
    pub reads: Reads,
    results: Vec<(Option<ValueId>, Output)>,
}

/// Enough for the graph of a long step, in about 10 MiB.
const MAX_BLANKS: usize = 1 << 13;

pub(crate) type ValueIds = SmallVec<[ValueId; 4]>;

impl Engine {
    pub fn blank(&mut self) -> Blank {
        self.blanks.pop().unwrap_or_default()
    }

    /// Adds a pending recipe, and returns its values with one handle each. With a `lease`, the
    /// recipe and those of its pending inputs are added to it, and outlive their first run.
    pub fn record(
        &mut self,
        work: Work,
        Blank { reads, mut results }: Blank,
        outputs: &[Output],
        tag: Tag,
        mut lease: Option<&mut Vec<RecipeId>>,
    ) -> ValueIds {
        if !self.settings.recompute {
            lease = None;
        }
        let mut depth = 0;
        for source in reads.iter().filter_map(|read| self.values[read.value?].recipe) {
            let recipe = &mut self.recipes[source];
            depth = depth.max(recipe.depth.saturating_add(1));
            if let Some(lease) = lease.as_mut().filter(|_| recipe.pending && recipe.leases == 0) {
                recipe.leases = 1;
                lease.push(source);
            }
        }
        let lease = lease.filter(|_| !matches!(&work, Work::Kernel(kernel) if !kernel.replayable));
        let (weight, cost) = (self.weigh(&work, &reads), self.model_cost(&work, &reads, outputs));

        let mut values = ValueIds::new();
        self.recipes.insert_with_key(|id| {
            let mut places = SmallVec::new();
            for (index, read) in (0..).zip(&reads) {
                places.push(read.value.map_or(0, |input| {
                    let value = &mut self.values[input];
                    value.awaited += 1;
                    value.readers.push((id, index));
                    value.readers.len() as u32 - 1
                }));
            }
            for output in outputs {
                let value = Value::new(output.dtype, output.bytes(), tag, Some(id));
                let value = self.values.insert(value);
                results.push((Some(value), output.clone()));
                values.push(value);
            }
            let leases = lease.map(|lease| lease.push(id)).is_some().into();
            let (pending, was_inlined) = (true, false);
            Recipe {
                work,
                reads,
                places,
                results,
                pending,
                leases,
                depth,
                cost,
                weight,
                was_inlined,
            }
        });
        values
    }

    pub fn add_handle(&mut self, id: ValueId) {
        self.values[id].handles += 1;
    }

    pub fn release_handle(&mut self, id: ValueId) {
        let value = &mut self.values[id];
        value.handles -= 1;
        value.doubt(id, &mut self.doubtful);
        self.collect();
    }

    pub fn unlock(&mut self, ids: impl IntoIterator<Item = ValueId>) {
        for id in ids {
            let value = &mut self.values[id];
            value.locks -= 1;
            value.doubt(id, &mut self.doubtful);
        }
        self.collect();
    }

    pub fn has_recipe(&self, id: ValueId) -> bool {
        self.values[id].recipe.is_some()
    }

    pub fn end_lease(&mut self, lease: &[RecipeId]) {
        for &id in lease {
            if let Some(recipe) = self.recipes.get_mut(id) {
                recipe.leases -= 1;
                self.retire(id);
            }
        }
        self.collect();
    }

    /// If no lease is left on a recipe, cuts it from the wanted outputs that are real.
    pub(super) fn retire(&mut self, id: RecipeId) {
        let recipe = &self.recipes[id];
        if recipe.leases == 0 {
            let done = |value: &Value| value.is_real() && (value.handles > 0 || value.awaited > 0);
            for index in 0..recipe.results.len() {
                let Some(recipe) = self.recipes.get(id) else { break };
                if let Some(output) = recipe.results[index].0.filter(|&id| done(&self.values[id])) {
                    self.cut(output);
                }
            }
        }
    }

    /// Separates a value from its recipe, which goes with its last output.
    pub(super) fn cut(&mut self, id: ValueId) {
        self.forget(id);
        let Some(source) = self.values[id].recipe.take() else { return };
        let recipe = &mut self.recipes[source];
        recipe.results.iter_mut().for_each(|(value, _)| _ = value.take_if(|value| *value == id));
        if recipe.outputs().next().is_none() {
            self.remove_recipe(source);
        }
    }

    /// Ends a recipe's claim on the bytes of its inputs.
    pub(super) fn stop_pending(&mut self, id: RecipeId) {
        let recipe = &mut self.recipes[id];
        if std::mem::take(&mut recipe.pending) {
            for input in recipe.inputs() {
                let value = &mut self.values[input];
                value.awaited -= 1;
                value.doubt(input, &mut self.doubtful);
            }
        }
    }

    fn remove_recipe(&mut self, id: RecipeId) {
        self.stop_pending(id);
        let Some(Recipe { work, mut reads, mut places, mut results, .. }) = self.recipes.remove(id)
        else {
            return;
        };
        for (index, read) in reads.iter().enumerate() {
            let Some(input) = read.value else { continue };
            let (value, place) = (&mut self.values[input], places[index]);
            value.readers.swap_remove(place as usize);
            match value.readers.get(place as usize) {
                Some(&(moved, index)) if moved == id => places[index as usize] = place,
                Some(&(moved, index)) => self.recipes[moved].places[index as usize] = place,
                None => {}
            }
            value.doubt(input, &mut self.doubtful);
        }
        if self.blanks.len() < MAX_BLANKS && reads.capacity().max(results.capacity()) <= 8 {
            reads.clear();
            results.clear();
            self.blanks.push(Blank { reads, results });
        }
        if let Work::Kernel(kernel @ Kernel { owns_anything: true, .. }) = work {
            self.discarded.push(kernel);
        }
    }

    /// Frees whatever the doubtful values no longer need.
    pub(super) fn collect(&mut self) {
        while let Some(id) = self.doubtful.pop() {
            let Some(value) = self.values.get(id).filter(|value| !value.is_held()) else {
                continue;
            };
            if value.readers.is_empty() {
                self.cut(id);
                self.values.remove(id);
            } else if let Some(recipe) = value.recipe.filter(|_| value.awaited == 0) {
                if !value.spare {
                    self.stop_pending(recipe);
                    self.take_block(id);
                }
            } else if value.is_real() {
                self.note_orphan(id);
            }
        }
    }
}
