use bytemuck::{Pod, Zeroable};

use super::CrossEntropy;
use crate::backend::RawTensor;
use crate::backend::cuda::{Cuda, Grid, Reporter, Rows, WARP, Written};
use crate::base::{DType, Result};
use crate::primitives::Launch;

/// As in `softmax.cu`.
const THREADS: usize = 256;
/// The elements that a thread holds. More beat a larger block, which waits longer for its sums.
const ITEMS: usize = 8;
const MAX_ITEMS: usize = 16;
const PACK: usize = 8;
/// Fewer threads for a row would each read from a sector of their own.
const MIN_LANES: usize = 4;
/// The largest block.
const MAX_LANES: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    rows: Rows,
    // The rest are for cross-entropy.
    check: Reporter,
    targets: u64,
    max: u64,
    log_sum: u64,
    ignored: i64,
    ignores: u64,
    classes: usize,
}

pub(super) fn softmax(cuda: &mut Cuda, log: bool, launch: &Launch<'_>) -> Result<()> {
    let arguments = Arguments { rows: Rows::new(launch.pair()), ..Zeroable::zeroed() };
    run(cuda, if log { "log_softmax" } else { "softmax" }, &launch.inputs[0], &arguments)
}

pub(super) fn losses(
    cuda: &mut Cuda,
    &CrossEntropy { ignored, classes, in_place }: &CrossEntropy,
    launch: &Launch<'_>,
) -> Result<()> {
    let (entry, [logits, loss, max, log_sum]) = match in_place {
        true => ("cross_entropy_in_place", [0, 1, 1, 1].map(|index| &launch.outputs[index])),
        false => (
            "cross_entropy",
            [&launch.inputs[0], &launch.outputs[0], &launch.outputs[1], &launch.outputs[2]],
        ),
    };
    let arguments = Arguments {
        rows: Rows::new([logits, loss]),
        check: cuda.reporter(launch.check),
        targets: launch.inputs[1].address(),
        max: max.address(),
        log_sum: log_sum.address(),
        ignored: ignored.unwrap_or(0),
        ignores: ignored.is_some().into(),
        classes,
    };
    run(cuda, entry, logits, &arguments)
}

fn run(
    cuda: &mut Cuda,
    entry: &'static str,
    input: &RawTensor,
    arguments: &Arguments,
) -> Result<()> {
    let columns = arguments.rows.columns;
    let enough = |items: usize| columns.div_ceil(items).next_power_of_two();
    let lanes = enough(ITEMS)
        .clamp(enough(1).min(MIN_LANES), THREADS)
        .max(enough(MAX_ITEMS))
        .min(MAX_LANES);
    let items = columns.div_ceil(lanes).next_multiple_of(2).min(MAX_ITEMS);
    // Loads of 2 bytes cannot keep up with the memory.
    let is_packed = input.dtype == DType::Bf16
        && [columns, items, input.layout.offset].iter().all(|count| count % PACK == 0);
    let kernel = Written::new(gpu_kernels::SOFTMAX, entry, input.dtype)
        .constant("PACK", if is_packed { PACK } else { 1 })
        .constant("LANES", lanes)
        .constant("ITEMS", items);
    let grid =
        Grid::covering(arguments.rows.rows * lanes, if lanes > WARP { lanes } else { THREADS });
    // SAFETY: these are the arguments of `softmax.cu`, which clamps every class.
    unsafe { cuda.launch(kernel, grid, arguments) }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_softmax() {
    for dtype in [DType::Bf16, DType::F32, DType::F64] {
        for lanes in [1, WARP, MAX_LANES] {
            Written::new(gpu_kernels::SOFTMAX, "", dtype)
                .constant("LANES", lanes)
                .constant("PACK", if dtype == DType::Bf16 { PACK } else { 1 })
                .constant("ITEMS", ITEMS)
                .assert_compiles::<Arguments>();
        }
    }
}
