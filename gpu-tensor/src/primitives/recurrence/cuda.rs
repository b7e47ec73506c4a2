//! A span in one kernel, with the recurrent weights in registers. `recurrence.cuh` explains the teams.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use cuda_sys::Architecture;

use super::Span;
use super::cell::{BACKWARD, FORWARD, Variants};
use crate::backend::RawTensor;
use crate::backend::cuda::{Cuda, Grid, WARP, WORKSPACE_BYTES, Written, device_function};
use crate::base::{DType, Result};
use crate::primitives::Launch;

/// As in `recurrence.cuh`.
const WARPS: usize = 8;
const UNITS: usize = 16;
const TILE: usize = 8;
const ROWS_A_CELL: usize = 16;
/// A thread has 255 registers. With more of either in them, the rest would spill.
const MAX_WEIGHTS: usize = 144;
const MAX_CELLS: usize = 4;
/// With more launches, or more rows for a team in `bf16`, the library's products win. The `recurrence`
/// benchmark sets both.
const MAX_LAUNCHES: usize = 2;
const MAX_BF16_ROWS: usize = 48;

/// For each pass.
static FORMULAS: LazyLock<[Variants<String>; 2]> = LazyLock::new(|| {
    [&FORWARD, &BACKWARD].map(|formulas| {
        Variants::new(|cell, masked| {
            let formula = formulas.get(cell, masked);
            device_function(&formula.program(
                vec![DType::F32; formula.inputs()],
                &[true.into()],
                DType::F32,
            ))
        })
    })
});

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Strided {
    data: u64,
    strides: [usize; 3],
}

impl Strided {
    /// It is the same along the leading axes that it lacks.
    fn of(tensor: &RawTensor) -> Self {
        let mut strides = [0; 3];
        strides[3 - tensor.layout.rank()..].copy_from_slice(&tensor.layout.strides);
        Self { data: tensor.address(), strides }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    published_counters: [u64; 2],
    first_end_each: [u32; 4],
    weight: u64,
    active: Strided,
    gates_c0_inner_last: [u64; 4],
    steps_batch_reverse: [u32; 4],
    biases: [Strided; 2],
    h0_hs: [u64; 2],
    d_hs_c_last: [Strided; 2],
    d_gates_h0_c0: [u64; 3],
}

/// How one pass of a span is cut up for a card.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    span: Span,
    is_backward: bool,
    /// The most that run at once.
    teams: usize,
    /// Those of a team.
    rows: usize,
    stages: usize,
}

impl Tiling {
    /// The rule: whether this kernel takes the pass. The order of its sums follows from the width alone.
    pub fn chosen(cuda: &Cuda, span: Span, weight: &RawTensor, is_backward: bool) -> Option<Self> {
        let multiprocessors = cuda.stream().context().multiprocessors() as usize;
        let tiling = Self::new(span, is_backward, cuda.architecture, multiprocessors)?;
        let rows_a_team = match span.dtype {
            DType::Bf16 => tiling.rows.min(MAX_BF16_ROWS),
            _ => tiling.rows * MAX_LAUNCHES,
        };
        let pays = span.batch <= tiling.teams * rows_a_team;
        (span.on_chip.unwrap_or(pays) && weight.layout.offset.is_multiple_of(8)).then_some(tiling)
    }

    fn new(
        span: Span,
        is_backward: bool,
        card: &Architecture,
        multiprocessors: usize,
    ) -> Option<Self> {
        let mut tiling = Self { span, is_backward, teams: 0, rows: 1, stages: 2 };
        tiling.teams = multiprocessors / tiling.team();
        let can_run = card.has_bf16_and_tf32
            && span.dtype != DType::F64
            && span.steps.max(span.batch) < 1 << 31;
        if !can_run || tiling.teams == 0 || tiling.columns() * tiling.slice() / WARP > MAX_WEIGHTS {
            return None;
        }
        let fits = |it: &Self| {
            it.shared_bytes() <= card.shared_bytes && it.published_bytes() <= WORKSPACE_BYTES
        };
        let most = (1..=MAX_CELLS)
            .rev()
            .map(|cells| Self { rows: cells * ROWS_A_CELL, ..tiling })
            .find(fits)?
            .rows;
        let launches = span.batch.div_ceil(tiling.teams * most);
        tiling.rows = span.batch.div_ceil(tiling.teams * launches);
        (2..=tiling.cells() * ROWS_A_CELL / TILE)
            .rev()
            .map(|stages| Self { stages, ..tiling })
            .find(fits)
    }

    fn team(&self) -> usize {
        self.span.hidden.div_ceil(UNITS)
    }

    fn cells(&self) -> usize {
        self.rows.div_ceil(ROWS_A_CELL)
    }

    fn has_tensor_cores(&self) -> bool {
        self.span.tf32 || self.span.dtype == DType::Bf16
    }

    /// Those of a block's product.
    fn columns(&self) -> usize {
        if self.is_backward { UNITS } else { self.span.cell.gates() * UNITS }
    }

    fn row_bytes(&self) -> usize {
        let published = if self.is_backward { self.span.cell.gates() } else { 1 };
        published * self.team() * UNITS * self.span.dtype.size()
    }

    /// It is a multiple of what a warp reads at once.
    fn slice(&self) -> usize {
        let at_once = if self.is_backward && !self.has_tensor_cores() { 64 } else { 16 };
        self.row_bytes().div_ceil(4 * WARPS).next_multiple_of(at_once)
    }

    fn shared_bytes(&self) -> u32 {
        let sums = self.cells() * ROWS_A_CELL * (self.columns() + 4);
        (4 * WARPS * (sums + self.stages * TILE * (self.slice() | 16))) as u32
    }

    fn published_bytes(&self) -> usize {
        self.teams * 2 * self.cells() * ROWS_A_CELL * self.row_bytes()
    }

    fn kernel(&self) -> Written {
        let Span { cell, hidden, dtype, masked, .. } = self.span;
        Written::new(gpu_kernels::RECURRENCE, "recur", dtype)
            .constant("HIDDEN", hidden)
            .constant("GATES", cell.gates())
            .constant("BACKWARD", self.is_backward.into())
            .constant("TENSOR_CORES", self.has_tensor_cores().into())
            .constant("CELLS", self.cells())
            .constant("SLICE", self.slice())
            .constant("STAGES", self.stages)
            .constant("MERGES", cell.merges().into())
            .constant("MASKED", masked.into())
            .calling(FORMULAS[usize::from(self.is_backward)].get(cell, masked))
            .shared_bytes(self.shared_bytes())
            .cooperative()
    }

    pub fn forward(&self, cuda: &mut Cuda, launch: &Launch<'_>) -> Result<()> {
        let [_, h0, c0, _, weight, bias_ih, bias_hh] = launch.inputs();
        let [hs, c_last, c_inner, gates] = launch.outputs();
        let arguments = Arguments {
            weight: weight.address(),
            gates_c0_inner_last: [gates, c0, c_inner, c_last].map(RawTensor::address),
            biases: [bias_ih, bias_hh].map(Strided::of),
            h0_hs: [h0, hs].map(RawTensor::address),
            ..Zeroable::zeroed()
        };
        self.launch(cuda, launch.inputs.get(7), arguments)
    }

    pub fn backward(&self, cuda: &mut Cuda, launch: &Launch<'_>) -> Result<()> {
        let [gates, c_inner, c_last, c0, weight, d_hs, d_c_last] = launch.inputs();
        let [d_gates, d_c0, d_h0] = launch.outputs();
        let arguments = Arguments {
            weight: weight.address(),
            gates_c0_inner_last: [gates, c0, c_inner, c_last].map(RawTensor::address),
            d_hs_c_last: [d_hs, d_c_last].map(Strided::of),
            d_gates_h0_c0: [d_gates, d_h0, d_c0].map(RawTensor::address),
            ..Zeroable::zeroed()
        };
        self.launch(cuda, launch.inputs.get(7), arguments)
    }

    fn launch(
        &self,
        cuda: &mut Cuda,
        active: Option<&RawTensor>,
        mut arguments: Arguments,
    ) -> Result<()> {
        let Span { steps, batch, reverse, .. } = self.span;
        arguments.published_counters = [cuda.workspace, cuda.counters.address()];
        arguments.steps_batch_reverse = [steps as u32, batch as u32, reverse.into(), 0];
        if let Some(active) = active {
            arguments.active =
                Strided::of(&active.view(|it| it.unsqueeze(2).broadcast(&[steps, batch, 2])));
        }
        for first in (0..batch).step_by(self.teams * self.rows) {
            let end = batch.min(first + self.teams * self.rows);
            arguments.first_end_each = [first, end, self.rows, 0].map(|rows| rows as u32);
            let blocks = (end - first).div_ceil(self.rows) * self.team();
            let grid =
                Grid { shared_bytes: self.shared_bytes(), ..Grid::new(blocks, WARPS * WARP) };
            // SAFETY: these are the arguments of `recurrence.cu`, which keeps within its rows and units. The
            // op has made dense what it takes to be, and what is published fits in the workspace.
            unsafe { cuda.launch(self.kernel(), grid, &arguments) }?;
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_recurrent_spans_for_each_card_that_takes_them() {
    use super::Cell::{Gru, Lstm};
    let cases = [
        (Lstm, DType::F32, false, 200, false),
        (Gru, DType::Bf16, false, 129, true),
        (Gru, DType::F32, true, 256, false),
    ];
    let archs = cuda_sys::testing::architectures().into_iter();
    for (arch, case) in archs.flat_map(|arch| cases.map(|case| (arch, case))) {
        let (card, (cell, dtype, tf32, hidden, masked)) = (Architecture::of(arch), case);
        let span = Span {
            cell,
            steps: 2,
            batch: 100,
            hidden,
            dtype,
            masked,
            reverse: false,
            tf32,
            on_chip: None,
        };
        for is_backward in [false, true] {
            let tiling = Tiling::new(span, is_backward, card, 80);
            assert_eq!(tiling.is_some(), arch >= 80);
            tiling.inspect(|tiling| tiling.kernel().assert_compiles_for::<Arguments>(arch));
        }
    }
}
