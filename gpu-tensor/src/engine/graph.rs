//! Who keeps a value alive.
//!
//! A value is *wanted* while it has a handle, a lock, or a pending recipe that reads it. An
//! unwanted value gives up its bytes if it can be rebuilt, and goes altogether once no recipe
//! reads it. A real value keeps its recipe only while a node of the autograd graph leases that.

use gpu_alloc::{Block, Tag};
use smallvec::SmallVec;

use super::fuse::Weight;
use super::{Engine, Output, Reads, RecipeId, ValueId, Work};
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
}

pub(super) struct Recipe {
    pub work: Work,
    pub reads: Reads,
    /// For each read, its index among its value's readers.
    places: SmallVec<[u32; 4]>,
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

pub(crate) type ValueIds = SmallVec<[ValueId; 4]>;

impl Engine {
    /// Adds a pending recipe, and returns its values with one handle each. With a `lease`, the
    /// recipe and those of its pending inputs are added to it, and outlive their first run.
    pub fn record(
        &mut self,
        work: Work,
        reads: Reads,
        outputs: &[Output],
        tag: Tag,
        mut lease: Option<&mut Vec<RecipeId>>,
    ) -> ValueIds {
        if !self.settings.recompute {
            lease = None;
        }
        let weight = self.weigh(&work, &reads);
        let replayable = !matches!(&work, Work::Kernel(kernel) if !kernel.replayable);
        let id = self.recipes.insert(Recipe {
            work,
            reads,
            places: SmallVec::new(),
            results: Vec::with_capacity(outputs.len()),
            pending: true,
            leases: 0,
            depth: 0,
            cost: 0.0,
            weight,
            was_inlined: false,
        });

        let (mut places, mut depth) = (SmallVec::new(), 0);
        for index in 0..self.recipes[id].reads.len() {
            let Some(value) =
                self.recipes[id].reads[index].value.map(|value| &mut self.values[value])
            else {
                places.push(0);
                continue;
            };
            places.push(value.readers.len() as u32);
            value.readers.push((id, index as u32));
            value.awaited += 1;
            let Some(source) = value.recipe else { continue };
            let recipe = &mut self.recipes[source];
            depth = depth.max(recipe.depth.saturating_add(1));
            if let Some(lease) = lease.as_mut().filter(|_| recipe.pending && recipe.leases == 0) {
                recipe.leases = 1;
                lease.push(source);
            }
        }

        let (recipe, mut values) = (&mut self.recipes[id], ValueIds::new());
        for output in outputs {
            let value = self.values.insert(Value::new(output.dtype, output.bytes(), tag, Some(id)));
            recipe.results.push((Some(value), output.clone()));
            values.push(value);
        }
        (recipe.places, recipe.depth) = (places, depth);
        if let Some(lease) = lease.filter(|_| replayable) {
            recipe.leases = 1;
            lease.push(id);
        }
        self.recipes[id].cost = self.model_cost(&self.recipes[id]);
        values
    }

    pub fn add_handle(&mut self, id: ValueId) {
        self.values[id].handles += 1;
    }

    pub fn release_handle(&mut self, id: ValueId) {
        self.values[id].handles -= 1;
        self.doubtful.push(id);
        self.collect();
    }

    pub fn unlock(&mut self, ids: impl IntoIterator<Item = ValueId>) {
        for id in ids {
            self.values[id].locks -= 1;
            self.doubtful.push(id);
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
                self.values[input].awaited -= 1;
                self.doubtful.push(input);
            }
        }
    }

    fn remove_recipe(&mut self, id: RecipeId) {
        self.stop_pending(id);
        for index in 0..self.recipes[id].reads.len() {
            let recipe = &self.recipes[id];
            let Some(input) = recipe.reads[index].value else { continue };
            let (readers, place) = (&mut self.values[input].readers, recipe.places[index]);
            readers.swap_remove(place as usize);
            if let Some(&(moved, index)) = readers.get(place as usize) {
                self.recipes[moved].places[index as usize] = place;
            }
            self.doubtful.push(input);
        }
        if let Some(Recipe { work: Work::Kernel(kernel), .. }) = self.recipes.remove(id) {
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
