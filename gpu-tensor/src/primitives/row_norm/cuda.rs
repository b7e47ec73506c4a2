use bytemuck::{Pod, Zeroable};

use super::{PACK, earlier, run_length};
use crate::backend::RawTensor;
use crate::backend::cuda::{Cuda, Grid, WARP, Written};
use crate::base::{DType, Result};
use crate::primitives::Launch;

/// A thread takes further packs only beyond this, and then further threads come only beyond that.
const THREADS: usize = 256;
const MAX_PACKS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    input_gradient_weight_means_scales: [u64; 5],
    earlier: u64,
    outputs: [u64; 3],
    rows: usize,
    rows_per_block: usize,
    packs: usize,
}

/// With its threads.
fn kernel([input, gradient]: [DType; 2], is_centred: bool, packs: usize) -> (Written, usize) {
    let each = packs.div_ceil(THREADS).min(MAX_PACKS);
    let threads = packs.div_ceil(each).next_multiple_of(WARP);
    let kernel = Written::new(gpu_kernels::ROW_NORM, "row_norm_back", input)
        .constant("NARROW", (gradient == DType::Bf16).into())
        .constant("CENTRED", is_centred.into())
        .constant("THREADS", threads)
        .constant("PACKS", each)
        .constant("PACK", PACK);
    (kernel, threads)
}

pub(super) fn run(cuda: &mut Cuda, is_centred: bool, launch: &Launch<'_>) -> Result<()> {
    let [input, gradient, weight, scales, means] = launch.inputs();
    let (rows, packs) = (input.shape()[0], input.shape()[1] / PACK);
    let arguments = Arguments {
        input_gradient_weight_means_scales: [input, gradient, weight, means, scales]
            .map(RawTensor::address),
        earlier: earlier(launch).map_or(0, RawTensor::address),
        outputs: std::array::from_fn(|index| {
            launch.outputs.get(index).map_or(0, RawTensor::address)
        }),
        rows,
        rows_per_block: run_length(rows),
        packs,
    };
    let (kernel, threads) = kernel([input.dtype, gradient.dtype], is_centred, packs);
    // SAFETY: these are the arguments of `row_norm.cu`, and the op has aligned the rows.
    unsafe { cuda.launch(kernel, Grid::new(rows.div_ceil(run_length(rows)), threads), &arguments) }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_row_norms() {
    kernel([DType::F32, DType::Bf16], true, 192).0.assert_compiles::<Arguments>();
    kernel([DType::Bf16, DType::F32], false, 2048).0.assert_compiles::<Arguments>();
}
