//! Running a strategy, and unfolding images into windows and back in one launch for all the taps.

use bytemuck::{Pod, Zeroable};

use super::strategy::least_scratch;
use super::unfolded::{self, Unfolds, Windows};
use super::widened::Widened;
use super::{ConvAxis, Job, Strategy, cudnn, grouped, narrow};
use crate::backend::cuda::{Cuda, Divisor, Grid, IndexType, Written};
use crate::backend::{Loops, RawTensor};
use crate::base::{DType, Dims, Result};

const THREADS: usize = 256;
/// The axes that the images and the columns share, of which the last two are down and across.
const SHARED: usize = 5;
/// Along each axis, the most taps whose loads a thread of `fold` has in flight.
const MAX_TAPS_AT_ONCE: usize = 8;

pub(super) fn run(cuda: &mut Cuda, strategy: Strategy, job: &Job<'_>) -> Result<()> {
    match strategy {
        Strategy::Narrow => narrow::convolve(cuda, job),
        Strategy::Grouped => grouped::convolve(cuda, job),
        Strategy::Cudnn if cudnn::convolve(cuda, job)? => Ok(()),
        _ if job.convolution.dtype == DType::Bf16 => {
            let spare_bytes = job.scratch.layout.len() - least_scratch(job.convolution);
            let widened = Widened::new(job.convolution, spare_bytes / 4);
            widened.convolve(cuda, job, |cuda, part| unfolded::convolve(cuda, part))
        }
        _ => unfolded::convolve(cuda, job),
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Axis {
    origin: usize,
    len_windows_taps: [usize; 3],
    dilation: usize,
    image_window_tap_steps: [usize; 3],
    stride: Divisor,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Arguments {
    images_columns: [u64; 2],
    down_across: [Axis; 2],
    count: usize,
}

impl Unfolds for Cuda {
    fn unfold(&mut self, windows: &Windows) -> Result<()> {
        move_windows(self, "unfold", windows)
    }

    fn fold(&mut self, windows: &Windows) -> Result<()> {
        move_windows(self, "fold", windows)
    }
}

fn move_windows(cuda: &mut Cuda, entry: &'static str, windows: &Windows) -> Result<()> {
    let Windows { images, columns, steps, first } = windows;
    let (mut images, mut origins, mut farthest) = (images.clone(), [0; 2], 0);
    for (axis, ConvAxis { stride, dilation, pad_before, .. }) in steps.iter().enumerate() {
        // Only the part that the windows reach, so that many pieces cost no more than one.
        let [len, count, taps] =
            [images.shape()[3 + axis], columns.shape()[3 + axis], columns.shape()[5 + axis]];
        let start = first[axis] * stride;
        let end = start + (count - 1) * stride + (taps - 1) * dilation + 1;
        let [from, to] = [start, end].map(|place| place.saturating_sub(*pad_before).min(len));
        images.layout = images.layout.narrow(3 + axis, from, to - from);
        origins[axis] = start.wrapping_sub(pad_before + from);
        farthest = farthest.max(end + pad_before).max(*stride).max(*dilation);
    }

    let writes_columns = entry == "unfold";
    let written = if writes_columns { columns } else { &images };
    let (shape, count) = (written.shape(), written.shape()[..SHARED].iter().product());
    if count == 0 {
        return Ok(());
    }
    let index = IndexType::for_operands(farthest.max(count), [&images, columns].into_iter());
    let down_across = [0, 1].map(|axis| {
        let (place, tap, apart) = (3 + axis, 5 + axis, &columns.layout.strides);
        Axis {
            origin: origins[axis],
            len_windows_taps: [images.shape()[place], columns.shape()[place], columns.shape()[tap]],
            dilation: steps[axis].dilation,
            image_window_tap_steps: [images.layout.strides[place], apart[place], apart[tap]],
            stride: Divisor::new(steps[axis].stride),
        }
    });
    let images_columns = [&images, columns].map(RawTensor::address);

    // The loops find a thread's offset in each operand, and its place down and across.
    let order = written.layout.memory_order();
    let by_loop = |number: &dyn Fn(usize) -> usize| -> Dims {
        order.iter().copied().filter(|&axis| axis < SHARED).map(number).collect()
    };
    let offsets =
        [(&images, !writes_columns), (columns, writes_columns)].map(|(of, is_written)| {
            by_loop(&|axis| if axis < 3 || is_written { of.layout.strides[axis] } else { 0 })
        });
    let places = [3, 4].map(|counted| by_loop(&|axis| usize::from(axis == counted)));
    let loops = Loops {
        sizes: by_loop(&|axis| shape[axis]),
        strides: offsets.into_iter().chain(places).collect(),
    };

    let taps = [5, 6].map(|axis| if writes_columns { 1 } else { columns.shape()[axis] });
    let kernel = kernel(entry, columns.dtype, taps).index(index);
    let arguments = &Arguments { images_columns, down_across, count };
    // SAFETY: these are the arguments of `windows.cu`, which checks each place against the sizes.
    unsafe { cuda.launch_looping(kernel, Grid::covering(count, THREADS), arguments, &loops) }
}

fn kernel(entry: &'static str, dtype: DType, [down, across]: [usize; 2]) -> Written {
    Written::new(gpu_kernels::WINDOWS, entry, dtype)
        .constant("TAPS_DOWN", down.min(MAX_TAPS_AT_ONCE))
        .constant("TAPS_ACROSS", across.min(MAX_TAPS_AT_ONCE))
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_unfolding() {
    for (dtype, index) in [(DType::F32, IndexType::U32), (DType::F64, IndexType::U64)] {
        kernel("", dtype, [3, 11]).index(index).assert_compiles::<Arguments>();
    }
}
