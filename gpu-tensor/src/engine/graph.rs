//! Who keeps a value alive.
//!
//! Counting tensors is not enough, since a lazy op or a rebuild may need a value whose tensors are
//! gone. A value is *wanted* while it has a handle, or a pending recipe that reads it. An unwanted
//! value gives up its bytes if it can be rebuilt, unless it is locked, reserved or a checkpoint,
//! and goes altogether once no recipe reads it.

use std::borrow::Borrow;

use gpu_alloc::{Block, Tag};
use smallvec::SmallVec;

use super::fuse::FusedSize;
use super::layouts::LayoutId;
use super::lease::Claim;
use super::{Engine, Invocation, Output, Read, RecipeId, ValueId, Work};
use crate::base::scope::Leasing;
use crate::base::{DType, Layout};
use crate::primitives::cost::Nanoseconds;

pub(super) struct Value {
    pub dtype: DType,
    pub bytes: usize,
    pub tag: Tag,
    /// Above that of every earlier value.
    pub number: u64,
    /// A value always has one at least of these three: bytes on the card, bytes on the host, a recipe.
    pub block: Option<Block>,
    pub spilled: Option<Box<Block>>,
    pub recipe: Option<RecipeId>,
    /// Tensors, whether the user's or saved for backward.
    pub handles: u32,
    /// Reads by pending recipes.
    pub awaited: u32,
    /// While above zero, its bytes are not dropped, though they may go to the host.
    pub locks: u32,
    /// Reads by recipes that are scheduled to run. While above zero, the block is evicted last.
    pub reservations: u32,
    /// Every read of it by a recipe, as the recipe and the index of the read.
    pub readers: SmallVec<[(RecipeId, u32); 2]>,
    /// Whether it has ever had two recipes among its readers.
    pub is_shared: bool,
    /// Whether its address has ever been given out.
    pub was_pinned: bool,
    /// Whether it is in the engine's list of orphans.
    pub orphaned: bool,
    pub usage: super::evict::Usage,
}

impl Value {
    /// Whether its contents exist, so that it need not be computed.
    pub fn has_bytes(&self) -> bool {
        self.block.is_some() || self.spilled.is_some()
    }

    /// Whether it takes up part of the budget.
    pub fn is_on_card(&self) -> bool {
        self.block.is_some()
    }

    /// For whoever has brought it to the card, and kept it there.
    pub fn block_on_card(&self) -> &Block {
        self.block.as_ref().expect("it was on the card, and nothing has been evicted since")
    }

    /// For whoever has realized it: the block on the card if there is one, and else that on the host.
    pub fn nearest_block(&self) -> &Block {
        self.block
            .as_ref()
            .or(self.spilled.as_deref())
            .expect("a value is read only while it has bytes")
    }

    pub fn is_wanted(&self) -> bool {
        self.handles > 0 || self.awaited > 0
    }

    /// Whether anything but a recipe refers to it.
    pub fn is_referenced(&self) -> bool {
        self.handles > 0 || self.locks > 0
    }

    /// Follows the end of any reference to it, so that [`Engine::collect`] looks at it.
    pub fn queue_if_unreferenced(&self, id: ValueId, maybe_dead: &mut Vec<ValueId>) {
        if !self.is_referenced() {
            maybe_dead.push(id);
        }
    }
}

/// A [`Read`] as a recipe keeps it.
#[derive(Clone, Copy)]
pub(crate) struct RecipeRead {
    pub value: Option<ValueId>,
    pub layout: LayoutId,
    /// Its index among its value's readers.
    place: u32,
}

pub(crate) type RecipeReads = SmallVec<[RecipeRead; 3]>;

/// An [`Output`] as a recipe keeps it.
#[derive(Clone, Copy)]
pub(super) struct RecipeOutput {
    /// Absent once the value is gone, or no longer needs the recipe.
    pub value: Option<ValueId>,
    pub layout: LayoutId,
    pub dtype: DType,
}

pub(super) struct Recipe {
    pub work: Work,
    pub reads: RecipeReads,
    pub results: SmallVec<[RecipeOutput; 1]>,
    /// Not yet run, and wanted. Until then it keeps its inputs' bytes alive.
    pub pending: bool,
    pub claim: Claim,
    /// Whether its history includes an earlier pass. It is then never [`Claim::Held`], or the
    /// history could grow with every step.
    pub follows_held: bool,
    /// Above that of every earlier recipe.
    pub number: u64,
    /// The last schedule that it was part of.
    pub schedule: u64,
    /// The time of the longest chain of recipes that leads to it.
    pub time_before: Nanoseconds,
    /// Whether it has ever run as a kernel of its own.
    pub has_run: bool,
    /// What running it again would take, with all that it inlined.
    pub time: Nanoseconds,
    pub size: FusedSize,
    /// Whether some kernel has already computed it in passing.
    pub was_inlined: bool,
}

impl Recipe {
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> {
        self.reads.iter().filter_map(|read| read.value)
    }

    pub fn outputs(&self) -> impl Iterator<Item = ValueId> {
        self.results.iter().filter_map(|result| result.value)
    }
}

pub(crate) type ValueIds = SmallVec<[ValueId; 4]>;

impl Engine {
    /// A value with one handle, which must be given bytes or a recipe next.
    pub(super) fn add_value(&mut self, dtype: DType, bytes: usize, tag: Tag) -> ValueId {
        self.numbered += 1;
        self.values.insert(Value {
            dtype,
            bytes,
            tag,
            number: self.numbered,
            block: None,
            spilled: None,
            recipe: None,
            handles: 1,
            awaited: 0,
            locks: 0,
            reservations: 0,
            readers: SmallVec::new(),
            is_shared: false,
            was_pinned: false,
            orphaned: false,
            usage: Default::default(),
        })
    }

    /// The reads of the recipe that is recorded next.
    pub fn intern_reads(
        &mut self,
        reads: impl Iterator<Item = Read<impl Borrow<Layout>>>,
    ) -> RecipeReads {
        self.sweep_layouts();
        let mut interned = RecipeReads::with_capacity(reads.size_hint().0);
        for Read { value, layout } in reads {
            interned.push(RecipeRead {
                value,
                layout: self.layouts.intern(layout.borrow()),
                place: 0,
            });
        }
        interned
    }

    pub(super) fn read_of(&self, read: &RecipeRead) -> Read<&Layout> {
        Read { value: read.value, layout: &self.layouts[read.layout] }
    }

    /// An output is dense, so its elements are distinct. This saturates, since the arena refuses
    /// such a size anyway.
    pub(super) fn bytes_of(&self, result: &RecipeOutput) -> usize {
        self.layouts.distinct_len(result.layout).saturating_mul(result.dtype.size())
    }

    /// Adds a pending recipe, and returns its values with one handle each.
    pub fn record(
        &mut self,
        work: Work,
        mut reads: RecipeReads,
        outputs: &[Output],
        tag: Tag,
        leasing: Leasing,
    ) -> ValueIds {
        let time_before = self.time_to_make(reads.iter().filter_map(|read| read.value));
        let mut results = SmallVec::<[RecipeOutput; 1]>::with_capacity(outputs.len());
        for &Output { dtype, ref layout } in outputs {
            results.push(RecipeOutput { value: None, layout: self.layouts.intern(layout), dtype });
        }
        let size = self.fused_size(&work, &reads);
        let mut values = ValueIds::new();
        for result in &mut results {
            let value = self.add_value(result.dtype, self.bytes_of(result), tag);
            result.value = Some(value);
            values.push(value);
        }

        self.numbered += 1;
        let id = self.recipes.insert_with_key(|id| {
            for (index, read) in (0..).zip(&mut reads) {
                let Some(value) = read.value.map(|input| &mut self.values[input]) else { continue };
                read.place = value.readers.len() as u32;
                value.is_shared |= value.readers.last().is_some_and(|&(other, _)| other != id);
                value.readers.push((id, index));
                value.awaited += 1;
            }
            values.iter().for_each(|&value| self.values[value].recipe = Some(id));
            Recipe {
                work,
                reads,
                results,
                pending: true,
                claim: Claim::None,
                follows_held: false,
                number: self.numbered,
                schedule: 0,
                time_before,
                has_run: false,
                time: 0,
                size,
                was_inlined: false,
            }
        });
        self.claim(id, leasing);
        values
    }

    pub fn add_handle(&mut self, id: ValueId) {
        self.values[id].handles += 1;
    }

    pub fn release_handle(&mut self, id: ValueId) {
        let value = &mut self.values[id];
        value.handles -= 1;
        value.queue_if_unreferenced(id, &mut self.maybe_dead);
        self.collect();
    }

    pub fn unlock(&mut self, ids: impl IntoIterator<Item = ValueId>) {
        for id in ids {
            let value = &mut self.values[id];
            value.locks -= 1;
            value.queue_if_unreferenced(id, &mut self.maybe_dead);
            self.reconsider(id);
        }
        self.collect();
    }

    /// A reservation does not keep a value from going altogether.
    pub(super) fn unreserve(&mut self, id: ValueId) {
        if let Some(value) = self.values.get_mut(id) {
            value.reservations -= 1;
            value.queue_if_unreferenced(id, &mut self.maybe_dead);
            self.reconsider(id);
            self.collect();
        }
    }

    pub(super) fn recipe_of(&self, id: ValueId) -> Option<&Recipe> {
        Some(&self.recipes[self.values[id].recipe?])
    }

    /// Separates a value from its recipe, which goes with its last output.
    pub(super) fn cut(&mut self, id: ValueId) {
        let Some(source) = self.take_recipe(id) else { return };
        let recipe = &mut self.recipes[source];
        recipe.results.iter_mut().for_each(|result| _ = result.value.take_if(|value| *value == id));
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
                value.queue_if_unreferenced(input, &mut self.maybe_dead);
            }
        }
    }

    fn remove_recipe(&mut self, id: RecipeId) {
        self.stop_pending(id);
        let Some(Recipe { work, mut reads, .. }) = self.recipes.remove(id) else { return };
        let reads = reads.as_mut_slice();
        for index in 0..reads.len() {
            let RecipeRead { value: Some(input), place, .. } = reads[index] else { continue };
            let value = &mut self.values[input];
            value.readers.swap_remove(place as usize);
            match value.readers.get(place as usize) {
                Some(&(moved, index)) if moved == id => reads[index as usize].place = place,
                Some(&(moved, index)) => self.recipes[moved].reads[index as usize].place = place,
                None => {}
            }
            value.queue_if_unreferenced(input, &mut self.maybe_dead);
        }
        if let Work::Primitive(owner @ Invocation { owns_anything: true, .. }) = work {
            self.discarded.push(owner);
        }
    }

    /// Frees whatever the queued values no longer need.
    pub(super) fn collect(&mut self) {
        while let Some(id) = self.maybe_dead.pop() {
            let Some(value) = self.values.get(id).filter(|value| !value.is_referenced()) else {
                continue;
            };
            if value.readers.is_empty() {
                self.forget(id);
                self.cut(id);
                self.values.remove(id);
            } else if let Some(recipe) = value.recipe.filter(|_| value.awaited == 0) {
                if value.reservations == 0 && !self.is_checkpoint(id) {
                    self.take_bytes(id);
                }
                self.stop_pending(recipe);
            } else if self.takes_memory(value) {
                self.note_orphan(id);
            }
        }
    }
}
