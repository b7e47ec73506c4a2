//! Which recipes are inlined into the kernel that reads them.
//!
//! A pointwise op spends its time on memory, so computing it inside its reader saves that time and
//! the bytes of its result. Inlining never changes a result: these rules are only about cost.

use gpu_alloc::Tag;
use smallvec::SmallVec;

use super::graph::{Recipe, RecipeRead, RecipeReads, Value, ValueIds};
use super::{Engine, Output, Pointwise, Read, Reads, RecipeId, ValueId, Work};
use crate::backend::program::{Operation, Program, Register};
use crate::base::scope::Leasing;
use crate::base::{DType, Layout, Result};

/// A pointwise result stays a recipe while, with all that it inlines, it is within these. More
/// would save passes over memory, but keep more inputs alive and compile more kernels.
const LAZY_TERMS: usize = 64;
const LAZY_OPERANDS: usize = 8;
/// A kernel inlines until it has these many. More would save passes, but take registers and time to
/// compile. They also bound the fuser's recursion.
const KERNEL_TERMS: usize = 160;
const KERNEL_OPERANDS: usize = 16;
/// A recipe with several readers is computed in each only if it is within this cost, and reads no
/// more than this many times its own bytes. Past that, storing it is quicker, though it takes
/// memory.
const DUPLICABLE_COST: u32 = 24;
const DUPLICABLE_READS: usize = 3;

/// The size of a pointwise recipe with its pending inputs inlined.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FusedSize {
    terms: usize,
    /// Reads of memory.
    operands: usize,
    bytes_read: usize,
    cost: u32,
}

/// One kernel's worth of recipes.
#[derive(Default)]
pub(super) struct Fusion {
    pub program: Program,
    pub leaves: Vec<Leaf>,
    pub inlined: Vec<RecipeId>,
    /// Reads that are already in a register.
    known: Vec<(Read, Register)>,
}

impl Fusion {
    pub fn clear(&mut self) {
        self.program.clear();
        self.leaves.clear();
        self.inlined.clear();
        self.known.clear();
    }
}

/// An input of a [`Fusion`].
pub(super) struct Leaf {
    pub read: Read,
    /// Whether the root recipe is the only way to reach it, so that its block can be reused.
    pub sole: bool,
}

impl Engine {
    /// Records a pointwise op. It runs now only if it cannot stay lazy.
    pub fn record_map(
        &mut self,
        pointwise: Pointwise,
        reads: RecipeReads,
        outputs: &[Output],
        tag: Tag,
        leasing: Leasing,
    ) -> Result<ValueIds> {
        for read in &reads {
            if let Some(id) = read
                .value
                .filter(|&id| self.is_pending(id) && self.inlinable(self.read_of(read)).is_none())
            {
                self.realize(id)?;
            }
        }
        let values = self.record(Work::Map(pointwise), reads, outputs, tag, leasing);
        let lazy = |recipe: &Recipe| {
            recipe.size.terms <= LAZY_TERMS && recipe.size.operands <= LAZY_OPERANDS
        };
        let stays_lazy = self.settings.fusion
            && values.len() == 1
            && self.values[values[0]].recipe.is_some_and(|id| lazy(&self.recipes[id]));
        if stays_lazy { Ok(values) } else { self.realize_new(values) }
    }

    pub(super) fn is_pending(&self, id: ValueId) -> bool {
        self.values[id].recipe.is_some_and(|recipe| self.recipes[recipe].pending)
    }

    /// If a value is a lazy copy of `bf16`, element for element, a new handle on that.
    pub fn before_widening(&mut self, id: ValueId) -> Option<ValueId> {
        let recipe = self.recipe_of(id).filter(|recipe| recipe.pending)?;
        let (Work::Map(Pointwise { formula, .. }), [read]) = (&recipe.work, &recipe.reads[..])
        else {
            return None;
        };
        let is_copy = formula.is_identity()
            && self.layouts[read.layout].same_elements(&self.layouts[recipe.results[0].layout]);
        let original = read.value.filter(|&id| is_copy && self.values[id].dtype == DType::Bf16)?;
        self.add_handle(original);
        Some(original)
    }

    pub(super) fn fused_size(&self, work: &Work, reads: &[RecipeRead]) -> FusedSize {
        let Work::Map(Pointwise { formula, .. }) = work else { return FusedSize::default() };
        let mut size =
            FusedSize { terms: formula.terms(), cost: formula.cost(), ..FusedSize::default() };
        for read in reads {
            let Some(value) = read.value.map(|id| &self.values[id]) else { continue };
            let part = match value.recipe.map(|id| &self.recipes[id]) {
                Some(recipe) if recipe.pending => recipe.size,
                _ => {
                    let bytes_read = self.layouts.distinct_len(read.layout) * value.dtype.size();
                    FusedSize { operands: 1, bytes_read, ..FusedSize::default() }
                }
            };
            size.terms += part.terms;
            size.operands += part.operands;
            size.bytes_read = size.bytes_read.saturating_add(part.bytes_read);
            size.cost += part.cost;
        }
        size
    }

    pub(super) fn reads_of(&self, recipe: &Recipe) -> SmallVec<[Read<&Layout>; 8]> {
        let mut reads = SmallVec::new();
        recipe.reads.iter().for_each(|read| reads.push(self.read_of(read)));
        reads
    }

    /// The recipe behind `read`, if computing it in passing beats storing it.
    fn inlinable(&self, read: Read<&Layout>) -> Option<(RecipeId, &Recipe, &Pointwise)> {
        let value = &self.values[read.value?];
        let id = value.recipe.filter(|_| self.settings.fusion && !value.has_bytes())?;
        let recipe = &self.recipes[id];
        let (Work::Map(pointwise), 1) = (&recipe.work, recipe.results.len()) else { return None };

        let size = recipe.size;
        let cheap = size.cost <= DUPLICABLE_COST;
        let worthwhile = if read.layout.distinct_len() < read.layout.len() {
            // Broadcasting would repeat it at every element.
            cheap && size.operands == 0
        } else if recipe.pending {
            let light = size.bytes_read <= value.bytes.saturating_mul(DUPLICABLE_READS);
            !recipe.was_inlined || (cheap && light)
        } else {
            // A rebuild stores just what the first run did. So it finds the same checkpoints, and
            // needs no kernel that the first run did not.
            !recipe.has_run || self.is_better_inlined(value)
        };
        worthwhile.then_some((id, recipe, pointwise))
    }

    /// Whether only lazy ops still read a stored value, and they can compute it in passing from
    /// values that are wanted anyway: as a ReLU's gradient can, from the input of the norm before it.
    pub(super) fn is_better_inlined(&self, value: &Value) -> bool {
        let is_map = |id: &RecipeId| matches!(self.recipes[*id].work, Work::Map(_));
        let is_lazy = |(id, _): &(RecipeId, u32)| self.recipes[*id].pending && is_map(id);
        let may = self.settings.fusion && value.handles == 0 && value.readers.iter().all(is_lazy);
        let Some(id) = value.recipe.filter(|id| may && is_map(id)) else { return false };
        let mut inputs = Vec::new();
        self.stored_inputs(id, &mut inputs);
        self.recipes[id].results.len() == 1 && inputs.iter().all(|&id| self.values[id].is_wanted())
    }

    /// Overwrites `inputs` with the values that a recipe would read from memory. It is quicker than
    /// fusing, and differs from that only where a kernel would grow too large or a view is awkward.
    pub(super) fn stored_inputs(&self, id: RecipeId, inputs: &mut Vec<ValueId>) {
        inputs.clear();
        let mut readers = SmallVec::<[&Recipe; 8]>::from_slice(&[&self.recipes[id]]);
        while let Some(reader) = readers.pop() {
            for read in &reader.reads {
                match reader.work.pointwise().and_then(|_| self.inlinable(self.read_of(read))) {
                    Some((_, recipe, _)) => readers.push(recipe),
                    None => inputs.extend(read.value),
                }
            }
        }
    }

    /// Whether `reader` is all that refers to the value, locks apart.
    pub(super) fn is_sole_reader(&self, reader: Option<RecipeId>, id: ValueId) -> bool {
        let value = &self.values[id];
        value.handles == 0 && value.readers.iter().all(|&(recipe, _)| Some(recipe) == reader)
    }

    /// Overwrites `fusion` with one for `pointwise`, the work of `recipe` if it has one, with results
    /// of the types `outputs`.
    pub(super) fn fuse(
        &self,
        fusion: &mut Fusion,
        recipe: Option<RecipeId>,
        pointwise: &Pointwise,
        reads: &[Read<&Layout>],
        outputs: impl Iterator<Item = DType>,
    ) {
        fusion.clear();
        let (terms, operands) = (pointwise.formula.terms(), reads.len());
        let mut fuser = Fuser { engine: self, fusion, terms, operands };
        let results = fuser.evaluate(recipe, pointwise, reads);
        for (result, dtype) in results.into_iter().zip(outputs) {
            fuser.fusion.program.output(result, dtype);
        }
    }
}

struct Fuser<'a> {
    engine: &'a Engine,
    fusion: &'a mut Fusion,
    terms: usize,
    operands: usize,
}

impl Fuser<'_> {
    /// `sole_path` is the recipe being evaluated, if only the root leads to it.
    fn evaluate(
        &mut self,
        sole_path: Option<RecipeId>,
        pointwise: &Pointwise,
        reads: &[Read<&Layout>],
    ) -> SmallVec<[Register; 8]> {
        let inputs: SmallVec<[Register; 8]> =
            reads.iter().map(|&read| self.read(sole_path, read)).collect();
        let Pointwise { formula, scalars, arithmetic } = pointwise;
        formula.lower(&mut self.fusion.program, *arithmetic, &inputs, scalars)
    }

    fn read(&mut self, reader: Option<RecipeId>, read: Read<&Layout>) -> Register {
        let same =
            |known: &Read| known.value == read.value && known.layout.same_elements(read.layout);
        if let Some(&(_, register)) = self.fusion.known.iter().find(|(known, _)| same(known)) {
            return register;
        }
        let sole =
            reader.is_some() && read.value.is_some_and(|id| self.engine.is_sole_reader(reader, id));
        let register = self.inline(read, sole).unwrap_or_else(|| {
            let input = self.fusion.leaves.len() as u16;
            self.fusion.leaves.push(Leaf { read: read.owned(), sole });
            match read.value {
                Some(id) => {
                    self.fusion.program.push(Operation::Load(input), self.engine.values[id].dtype)
                }
                None => self.fusion.program.push(Operation::Position(input), DType::I64),
            }
        });
        self.fusion.known.push((read.owned(), register));
        register
    }

    fn inline(&mut self, read: Read<&Layout>, sole: bool) -> Option<Register> {
        let (id, recipe, pointwise) = self.engine.inlinable(read)?;
        let terms = self.terms + pointwise.formula.terms();
        let operands = self.operands + recipe.reads.len() - 1;
        if terms > KERNEL_TERMS || operands > KERNEL_OPERANDS {
            return None;
        }
        let (engine, output) = (self.engine, recipe.results[0]);
        let composed: Reads;
        let mut reads = engine.reads_of(recipe);
        if !read.layout.same_elements(&engine.layouts[output.layout]) {
            let through = |inner: &Read<&Layout>| {
                Some(Read { value: inner.value, layout: inner.layout.through(read.layout)? })
            };
            composed = reads.iter().map(through).collect::<Option<_>>()?;
            reads = composed.iter().map(Read::borrowed).collect();
        }
        (self.terms, self.operands) = (terms, operands);
        self.fusion.inlined.push(id);
        let result = self.evaluate(sole.then_some(id), pointwise, &reads)[0];
        Some(self.fusion.program.cast(result, output.dtype))
    }
}
