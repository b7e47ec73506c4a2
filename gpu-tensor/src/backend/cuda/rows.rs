//! Launching the kernels that work row by row.

use super::Cuda;
use super::arguments::Arguments;
use super::kernels::Written;
use super::queue::Grid;
use crate::backend::program::{Operation, Program};
use crate::backend::{Backend, CrossEntropy, Operand, Rows, Sample};
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::Layout;

const THREADS: usize = 256;
const WARP: usize = 32;
/// Longer rows are sorted by the whole card, a launch for each pass.
const MAX_SORTED_BY_BLOCK: usize = 4096;

/// The first fields of these kernels' arguments, and the numbers of rows and columns.
fn begin(Rows { input, output }: &Rows<'_>) -> (Arguments, usize, usize) {
    let (mut arguments, rows, columns) = (Arguments::default(), input.shape()[0], input.shape()[1]);
    arguments.words([input.address(), output.address()]).sizes([rows, columns]);
    (arguments, rows, columns)
}

impl Cuda {
    /// `rest` are the arguments that only cross-entropy reads.
    pub(super) fn launch_softmax(
        &mut self,
        entry: &'static str,
        rows: &Rows<'_>,
        rest: [u64; 7],
    ) -> Result<()> {
        let (mut arguments, count, columns) = begin(rows);
        let lanes = match columns {
            ..=1024 => WARP,
            1025..=16384 => THREADS,
            _ => 1024,
        };
        let kernel =
            Written::new(gpu_kernels::SOFTMAX, entry, rows.input.dtype).constant("LANES", lanes);
        let grid = Grid::covering(count * lanes, lanes.max(THREADS));
        // SAFETY: these are the arguments of `softmax.cu`, which clamps every class.
        unsafe { self.queue.launch(self.kernels.written(kernel)?, grid, arguments.words(rest)) }
    }

    pub(super) fn launch_cross_entropy(&mut self, cross_entropy: &CrossEntropy<'_>) -> Result<()> {
        let CrossEntropy { logits, targets, ignored, loss, max, log_sum, check } = *cross_entropy;
        let ([fault, check], [targets, max, log_sum]) =
            (self.check(check), [targets, max, log_sum].map(Operand::address));
        let rest = [
            fault,
            check,
            targets,
            max,
            log_sum,
            ignored.unwrap_or(0) as u64,
            ignored.is_some().into(),
        ];
        self.launch_softmax("cross_entropy", &Rows { input: logits, output: loss }, rest)
    }

    pub(super) fn launch_sample(&mut self, sample: &Sample<'_>) -> Result<()> {
        let Sample { weights, output, seed, draw, check } = *sample;
        let mut arguments = Arguments::default();
        arguments.words(self.check(check)).words([weights.address(), output.address()]);
        arguments.sizes([weights.shape()[0], weights.shape()[1], output.shape()[1]]).words([
            seed,
            self.queue.relative_draw(draw),
            self.queue.draw_base(),
        ]);
        let function =
            self.kernels.written(Written::new(gpu_kernels::SAMPLE, "sample", weights.dtype))?;
        // SAFETY: these are the arguments of `sample.cu`, with a warp for each element of the output.
        unsafe {
            self.queue.launch(
                function,
                Grid::covering(output.layout.len() * WARP, THREADS),
                &mut arguments,
            )
        }
    }

    pub(super) fn launch_cumsum(&mut self, rows: &Rows<'_>) -> Result<()> {
        let (mut arguments, count, _) = begin(rows);
        let function =
            self.kernels.written(Written::new(gpu_kernels::CUMSUM, "cumsum", rows.input.dtype))?;
        // SAFETY: these are the arguments of `cumsum.cu`, with a block for each row.
        unsafe { self.queue.launch(function, Grid::new(count, THREADS), &mut arguments) }
    }

    pub(super) fn launch_argsort(&mut self, rows: &Rows<'_>, descending: bool) -> Result<()> {
        let (_, count, columns) = begin(rows);
        let mut numbering = Program::default();
        let column = numbering.push(Operation::Position(0), DType::I64);
        numbering.output(column, DType::I64);
        let places = Operand {
            base: 0,
            dtype: DType::I64,
            layout: Layout::line(columns).broadcast(&[count, columns]),
        };
        <dyn Backend>::evaluate(self, &numbering, &[places], std::slice::from_ref(rows.output))?;

        let pairs = columns.next_power_of_two() / 2;
        let mut launch = |entry, grid, run, gap| {
            let function =
                self.kernels.written(Written::new(gpu_kernels::SORT, entry, rows.input.dtype))?;
            let (mut arguments, ..) = begin(rows);
            // SAFETY: these are the arguments of `sort.cu`, and the order holds only valid columns.
            unsafe {
                self.queue.launch(
                    function,
                    grid,
                    arguments.sizes([descending.into(), pairs, run, gap]),
                )
            }
        };
        if columns <= MAX_SORTED_BY_BLOCK {
            return launch("sort_rows", Grid::new(count, THREADS), 0, 0);
        }
        let mut passes = (0..=pairs.ilog2())
            .flat_map(|run| (0..=run).rev().map(move |gap| (1 << run, 1 << gap)));
        passes.try_for_each(|(run, gap)| {
            launch("sort_pass", Grid::covering(count * pairs, THREADS), run, gap)
        })
    }
}
