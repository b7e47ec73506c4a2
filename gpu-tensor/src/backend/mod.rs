//! What every device can do with memory that is handed to it: maps, reductions, matrix products and
//! transfers. All else is a [primitive](crate::primitives), built on these or on a kernel of its own.
//!
//! A back end never allocates from the arena, and its arithmetic depends only on shapes, strides
//! and offsets: never on an address, a clock or a number of threads.
//!
//! The engine vouches for every [`RawTensor`]: its elements lie inside a live block that does not
//! move during the call, and outputs overlap nothing, unless an operation says otherwise. No
//! operation is called with an empty output or an empty input.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod dry_run;
mod loops;
pub(crate) mod philox;
pub(crate) mod program;
mod widened_matmul;

use gpu_alloc::ALIGNMENT;

use crate::base::{DType, Layout, Result, Scalar};
use cpu::Cpu;
use cuda::Cuda;
pub(crate) use loops::Loops;
use program::{Binary, Operation, Program};

/// A tensor as a kernel sees it: an address, a type and strides.
#[derive(Clone, Debug)]
pub(crate) struct RawTensor {
    /// Where the block starts: a multiple of 256.
    pub base: u64,
    pub dtype: DType,
    pub layout: Layout,
}

impl RawTensor {
    /// An input with no memory, for [`Operation::Position`].
    pub fn positions(layout: Layout) -> Self {
        Self { base: 0, dtype: DType::I64, layout }
    }

    /// Where the first element lies.
    pub fn address(&self) -> u64 {
        self.base + (self.layout.offset * self.dtype.size()) as u64
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Another view of the same block.
    pub fn view(&self, view: impl FnOnce(&Layout) -> Layout) -> Self {
        Self { base: self.base, dtype: self.dtype, layout: view(&self.layout) }
    }
}

/// Evaluates a program at every element. All operands have one shape.
///
/// An output may be exactly an input, so an element's inputs are all read before it is written.
pub(crate) struct Map<'a> {
    pub program: &'a Program,
    pub inputs: &'a [RawTensor],
    pub outputs: &'a [RawTensor],
    /// Write nothing if a [`Fault`] is waiting: this is an update of parameters.
    pub unless_faulted: bool,
}

impl Map<'_> {
    /// Loops over the inputs and then the outputs, in the first output's order in memory.
    pub fn loops(&self) -> Loops {
        let layout = &self.outputs[0].layout;
        let operands = self.inputs.iter().chain(self.outputs);
        Loops::collapse(&layout.shape, layout.memory_order().iter().copied(), operands)
    }
}

/// How a reduction combines two values. `Max` and `Min` give NaN if either is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fold {
    Sum,
    Product,
    Max,
    Min,
}

/// Evaluates a program at every element of `shape`, and folds each result over the trailing axes.
///
/// The order of folding may depend only on `along_memory`, `in_eights` and the numbers of kept and
/// folded elements, taken in row-major order. It must not depend on the program or the inputs' strides,
/// which change with what was inlined.
pub(crate) struct Reduce<'a> {
    pub program: &'a Program,
    pub fold: Fold,
    pub shape: &'a [usize],
    /// How many leading axes remain.
    pub kept: usize,
    /// Whether neighbours in memory are mostly folded together (rows), or kept apart (columns).
    pub along_memory: bool,
    /// Whether the op was given `bf16` whose neighbours come in eights, which fill 16 bytes.
    pub in_eights: bool,
    pub inputs: &'a [RawTensor],
    /// Contiguous, and never `Bool` or `Bf16`.
    pub outputs: &'a [RawTensor],
}

impl Reduce<'_> {
    /// Loops over the inputs: those that remain, and those that are folded.
    pub fn loops(&self) -> (Loops, Loops) {
        let loops = |axes| Loops::collapse(self.shape, axes, self.inputs.iter());
        (loops(0..self.kept), loops(self.kept..self.shape.len()))
    }
}

/// `output = a · b (+ output) (+ bias)` for each matrix of a batch, in floats.
///
/// Each matrix has stride 1 along one axis, and a stride that clears that axis along the other.
/// The batch stride of `a` or `b` may be 0. They have one type, and so have the output and the
/// bias: the same, or `f32` for `bf16`, whose sums are in `f32` either way.
pub(crate) struct Matmul<'a> {
    /// `[batch, m, k]`
    pub a: &'a RawTensor,
    /// `[batch, k, n]`
    pub b: &'a RawTensor,
    /// `[n]`, contiguous from the start of its block.
    pub bias: Option<&'a RawTensor>,
    /// `[batch, m, n]`, with stride 1 along `n`.
    pub output: &'a RawTensor,
    pub accumulate: bool,
    /// Whether `f32` inputs may be rounded to TF32.
    pub tf32: bool,
}

/// Names the call whose data a kernel checks. Zero asks for no report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Check(pub u32);

/// The first bad value that a kernel has met since the last [`Backend::wait`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault {
    pub check: Check,
    /// The index that was out of range, or the row whose weights were not valid.
    pub value: i64,
    /// The size that it was checked against.
    pub bound: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    ToCard,
    ToHost,
}

#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub direction: Direction,
    pub card: u64,
    pub host: u64,
    pub bytes: usize,
}

/// The part of a GPU's budget that transfers pass through: a ring of slots for each [`Direction`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Rings {
    pub bytes: usize,
}

impl Rings {
    /// A transfer runs ahead of the kernels, or behind them, by at most its ring. Weights come up in
    /// both passes, so theirs is the longer. `llama-3b` and `llama-8b` set these.
    pub const SLOTS: [usize; 2] = [20, 12];
    const SHARE_OF_BUDGET: usize = 12;
    const MOST_BYTES: usize = 768 << 20;

    pub fn within(budget: usize) -> Self {
        Self {
            bytes: (budget / Self::SHARE_OF_BUDGET).min(Self::MOST_BYTES) / ALIGNMENT * ALIGNMENT,
        }
    }

    pub fn slot_bytes(self) -> usize {
        self.bytes / Self::SLOTS.iter().sum::<usize>() / ALIGNMENT * ALIGNMENT
    }
}

/// What a device can do. Calls take effect in order, but may return before they have.
pub(crate) trait Backend: Send {
    fn map(&mut self, map: &Map<'_>) -> Result<()>;
    /// Does all that can fail of a map, and launches nothing.
    fn load_map(&mut self, _map: &Map<'_>) -> Result<()> {
        Ok(())
    }
    fn reduce(&mut self, reduce: &Reduce<'_>) -> Result<()>;
    fn matmul(&mut self, matmul: &Matmul<'_>) -> Result<()>;
    fn hardware(&mut self) -> Hardware<'_>;

    fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()>;
    fn download(&mut self, address: u64, bytes: &mut [u8]) -> Result<()>;
    /// Waits for all work so far, and takes the fault if there was one.
    fn wait(&mut self) -> Result<Option<Fault>>;

    /// Copies between a block on the card and one in the host's arena.
    fn transfer(&mut self, transfer: Transfer) -> Result<()>;
    /// Comes before work that uses the host's arena in place.
    fn reach_host(&mut self, _writes: bool) -> Result<()> {
        Ok(())
    }

    /// Says where the device's workspace lies now, since it can move like any block.
    fn bind_workspace(&mut self, _address: u64) {}
    /// The stream, for foreign code that will queue work behind all work so far.
    fn share_stream(&mut self) -> Result<Option<cuda_sys::Stream>> {
        Ok(None)
    }
    /// Starts any work that is being held back: this is the end of a step.
    fn submit(&mut self) -> Result<()> {
        Ok(())
    }
    /// The bytes in use on the whole card.
    fn card_used(&self) -> Option<usize> {
        None
    }
    fn counters(&self) -> Counters;

    /// Copies and converts between operands of one shape, unless they are already the same memory.
    fn copy(&mut self, from: &RawTensor, to: &RawTensor) -> Result<()> {
        if to.layout.is_empty() || (from.base == to.base && from.layout.same_elements(&to.layout)) {
            return Ok(());
        }
        self.evaluate(
            &Program::identity([from.dtype]).stored_as([to.dtype]),
            std::slice::from_ref(from),
            std::slice::from_ref(to),
        )
    }

    /// `to += from`, for operands of one shape.
    fn add(&mut self, from: &RawTensor, to: &RawTensor) -> Result<()> {
        let (mut program, wide) = (Program::identity([to.dtype, from.dtype]), to.dtype.widened());
        let loaded = std::mem::take(&mut program.code.results);
        let [a, b] = [0, 1].map(|input| program.cast(loaded[input], wide));
        let sum = program.push(Operation::Binary(Binary::Add, a, b), wide);
        program.output(sum, to.dtype);
        self.evaluate(&program, &[to.clone(), from.clone()], std::slice::from_ref(to))
    }

    fn fill(&mut self, value: Scalar, to: &RawTensor) -> Result<()> {
        self.evaluate(&Program::fill(value, to.dtype), &[], std::slice::from_ref(to))
    }

    /// A [`Map`] that may be empty.
    fn evaluate(
        &mut self,
        program: &Program,
        inputs: &[RawTensor],
        outputs: &[RawTensor],
    ) -> Result<()> {
        if outputs[0].layout.is_empty() {
            return Ok(());
        }
        self.map(&Map { program, inputs, outputs, unless_faulted: false })
    }
}

/// What a back end has done since it was opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    pub launches: u64,
    pub kernels_loaded: u64,
    /// Launches that went as part of a graph.
    pub replayed: u64,
    /// Launches that the graphs hold now.
    pub in_graphs: usize,
}

impl Counters {
    fn count_launch(&mut self) -> Result<()> {
        self.launches += 1;
        Ok(())
    }
}

/// Which back end a `dyn Backend` is.
pub(crate) enum Hardware<'a> {
    Cpu(&'a mut Cpu),
    Cuda(&'a mut Cuda),
    /// A dry run, which only counts.
    None(&'a mut Counters),
}

impl dyn Backend + '_ {
    /// Runs whichever implementation suits this back end. A dry run runs neither.
    pub fn dispatch(
        &mut self,
        on_cpu: impl FnOnce(&mut Cpu) -> Result<()>,
        on_cuda: impl FnOnce(&mut Cuda) -> Result<()>,
    ) -> Result<()> {
        match self.hardware() {
            Hardware::Cpu(cpu) => cpu.as_one_launch(on_cpu),
            Hardware::Cuda(cuda) => on_cuda(cuda),
            Hardware::None(counters) => counters.count_launch(),
        }
    }
}
