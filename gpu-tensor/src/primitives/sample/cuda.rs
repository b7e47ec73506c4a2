use bytemuck::{Pod, Zeroable};

use super::{Sample, units};
use crate::backend::cuda::{Cuda, Grid, Reporter, Rows, WARP, Written};
use crate::base::Result;
use crate::primitives::Launch;

const THREADS: usize = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    rows: Rows,
    check: Reporter,
    first_row: usize,
    samples: usize,
    seed: u64,
    draw: u64,
    draw_base: u64,
    units: f64,
}

pub(super) fn run(cuda: &mut Cuda, sample: &Sample, launch: &Launch<'_>) -> Result<()> {
    let [input, output] = launch.pair();
    let arguments = Arguments {
        rows: Rows::new([input, output]),
        check: cuda.reporter(launch.check),
        first_row: sample.first_row,
        samples: output.shape()[1],
        seed: sample.seed,
        draw: cuda.queue.relative_draw(sample.draw),
        draw_base: cuda.queue.draw_base(),
        units: units(input.shape()[1]),
    };
    let (entry, threads) =
        if input.dtype.is_float() { ("sample_weights", WARP) } else { ("sample", 1) };
    let kernel = Written::new(gpu_kernels::SAMPLE, entry, input.dtype);
    // SAFETY: these are the arguments of `sample.cu`, with those threads for each element of the output.
    unsafe {
        cuda.launch(kernel, Grid::covering(output.layout.len() * threads, THREADS), &arguments)
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_sampling() {
    Written::new(gpu_kernels::SAMPLE, "", crate::base::DType::F32).assert_compiles::<Arguments>();
}
