//! Unfolding images into windows and folding them back, in one launch for all the taps.

use super::Cuda;
use super::arguments::{Arguments, IndexType};
use super::kernels::Written;
use super::queue::Grid;
use crate::backend::Operand;
use crate::backend::convolution::Steps;
use crate::backend::unfolded::{Unfolds, Windows};
use crate::error::Result;

const THREADS: usize = 256;
/// The axes that the images and the columns share, of which the last two are down and across.
const SHARED: usize = 5;

impl Unfolds for Cuda {
    fn unfold(&mut self, windows: &Windows) -> Result<()> {
        self.launch_windows("unfold", windows)
    }

    fn fold(&mut self, windows: &Windows) -> Result<()> {
        self.launch_windows("fold", windows)
    }
}

impl Cuda {
    fn launch_windows(&mut self, entry: &'static str, windows: &Windows) -> Result<()> {
        let Windows { images, columns, steps, first } = windows;
        let (mut images, mut origins, mut farthest) = (images.clone(), [0; 2], 0);
        for (axis, Steps { stride, dilation, pad_before, .. }) in steps.iter().enumerate() {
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
        let mut arguments = Arguments::default();
        arguments.words([&images, columns].map(Operand::address));
        for (axis, steps) in steps.iter().enumerate() {
            let (place, tap) = (3 + axis, 5 + axis);
            let sizes = [images.shape()[place], columns.shape()[place], columns.shape()[tap]];
            let apart = &columns.layout.strides;
            arguments.sizes([origins[axis]]).indices(index, sizes).indices(index, [steps.dilation]);
            arguments.indices(index, [images.layout.strides[place], apart[place], apart[tap]]);
            arguments.divisors(index, [steps.stride]);
        }
        let order = written.layout.memory_order();
        let loops = || order.iter().copied().filter(|&axis| axis < SHARED);
        arguments.sizes([count]).divisors(index, loops().map(|axis| shape[axis]));
        for (operand, is_written) in [(&images, !writes_columns), (columns, writes_columns)] {
            let stride =
                |axis| if axis < 3 || is_written { operand.layout.strides[axis] } else { 0 };
            arguments.indices(index, loops().map(stride));
        }
        for counted in [3, 4] {
            arguments.indices(index, loops().map(|axis| usize::from(axis == counted)));
        }
        let kernel = Written::new(gpu_kernels::WINDOWS, entry, columns.dtype).index(index);
        let grid = Grid::covering(count, THREADS);
        // SAFETY: these are the arguments of `windows.cu`, which checks each place against the sizes.
        unsafe { self.queue.launch(self.kernels.written(kernel)?, grid, &mut arguments) }
    }
}
