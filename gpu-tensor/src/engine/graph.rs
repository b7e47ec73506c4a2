//! Who keeps a value alive.
//!
//! A value is *wanted* while it has a handle, a lock, or a pending recipe that reads it. An
//! unwanted value gives up its bytes if it can be rebuilt, and goes altogether once no recipe
//! reads it. A real value keeps its recipe only while a node of the autograd graph leases that.

use std::borrow::Borrow;

use gpu_alloc::{Block, Tag};
use smallvec::SmallVec;

use super::fuse::Weight;
use super::layouts::LayoutId;
use super::{Engine, Kernel, Output, Read, RecipeId, ValueId, Work};
use crate::dtype::DType;
use crate::layout::Layout;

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
    pub fn new(dtype: DType, bytes: usize, tag: Tag) -> Self {
        Self {
            dtype,
            bytes,
            tag,
            block: None,
            recipe: None,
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

/// A [`Read`] as a recipe keeps it.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub value: Option<ValueId>,
    pub layout: LayoutId,
    /// Its index among its value's readers.
    place: u32,
}

pub(crate) type Links = SmallVec<[Link; 3]>;

/// An [`Output`] as a recipe keeps it.
#[derive(Clone, Copy)]
pub(super) struct Made {
    /// Absent once the value is gone, or no longer needs the recipe.
    pub value: Option<ValueId>,
    pub layout: LayoutId,
    pub dtype: DType,
}

pub(super) struct Recipe {
    pub work: Work,
    pub reads: Links,
    pub results: SmallVec<[Made; 1]>,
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
        self.results.iter().filter_map(|made| made.value)
    }
}

pub(crate) type ValueIds = SmallVec<[ValueId; 4]>;

impl Engine {
    /// The reads of the recipe that is recorded next.
    pub fn link(&mut self, reads: impl Iterator<Item = Read<impl Borrow<Layout>>>) -> Links {
        self.sweep_layouts();
        let mut links = Links::with_capacity(reads.size_hint().0);
        for Read { value, layout } in reads {
            links.push(Link { value, layout: self.layouts.intern(layout.borrow()), place: 0 });
        }
        links
    }

    pub(super) fn read_of(&self, link: &Link) -> Read<&Layout> {
        Read { value: link.value, layout: &self.layouts[link.layout] }
    }

    /// An output is dense, so its elements are distinct. This saturates, since the arena refuses
    /// such a size anyway.
    pub(super) fn bytes_of(&self, made: &Made) -> usize {
        self.layouts.distinct_len(made.layout).saturating_mul(made.dtype.size())
    }

    /// Adds a pending recipe, and returns its values with one handle each. With a `lease`, the
    /// recipe and those of its pending inputs are added to it, and outlive their first run.
    pub fn record(
        &mut self,
        work: Work,
        mut reads: Links,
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
        let mut results = SmallVec::<[Made; 1]>::with_capacity(outputs.len());
        for &Output { dtype, ref layout } in outputs {
            results.push(Made { value: None, layout: self.layouts.intern(layout), dtype });
        }
        let (weight, cost) = (self.weigh(&work, &reads), self.model_cost(&work, &reads, &results));
        let mut values = ValueIds::new();
        for made in &mut results {
            let value = self.values.insert(Value::new(made.dtype, self.bytes_of(made), tag));
            made.value = Some(value);
            values.push(value);
        }

        self.recipes.insert_with_key(|id| {
            for (index, read) in (0..).zip(&mut reads) {
                let Some(value) = read.value.map(|input| &mut self.values[input]) else { continue };
                read.place = value.readers.len() as u32;
                value.readers.push((id, index));
                value.awaited += 1;
            }
            values.iter().for_each(|&value| self.values[value].recipe = Some(id));
            let leases = lease.map(|lease| lease.push(id)).is_some().into();
            Recipe {
                work,
                reads,
                results,
                pending: true,
                leases,
                depth,
                cost,
                weight,
                was_inlined: false,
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
                if let Some(output) =
                    recipe.results[index].value.filter(|&id| done(&self.values[id]))
                {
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
        recipe.results.iter_mut().for_each(|made| _ = made.value.take_if(|value| *value == id));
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
        for index in 0..self.recipes[id].reads.len() {
            let Link { value: Some(input), place, .. } = self.recipes[id].reads[index] else {
                continue;
            };
            let value = &mut self.values[input];
            value.readers.swap_remove(place as usize);
            if let Some(&(moved, index)) = value.readers.get(place as usize) {
                self.recipes[moved].reads[index as usize].place = place;
            }
            value.doubt(input, &mut self.doubtful);
        }
        if let Some(Work::Kernel(kernel @ Kernel { owns_anything: true, .. })) =
            self.recipes.remove(id).map(|recipe| recipe.work)
        {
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
