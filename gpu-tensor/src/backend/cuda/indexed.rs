//! Launching gathers and scatters.

use super::Cuda;
use super::arguments::{Arguments, IndexType};
use super::kernels::Written;
use super::queue::Grid;
use crate::backend::axes::Axes;
use crate::backend::{Indexed, Operand};
use crate::error::Result;

const THREADS: usize = 256;
/// A scatter shares out its lines until it has about this many threads.
const BUSY_THREADS: usize = 1 << 16;

impl Cuda {
    pub(super) fn launch_gather(&mut self, indexed: &Indexed<'_>) -> Result<()> {
        let Indexed { sparse, dense, index, axis, .. } = *indexed;
        let mut first_entry = sparse.clone();
        first_entry.layout.strides[axis] = 0;
        let axes = Axes::collapse(
            dense.shape(),
            dense.layout.memory_order().iter().copied(),
            [&first_entry, dense, index].into_iter(),
        );
        self.launch_indexed("gather", indexed, &axes, 1)
    }

    pub(super) fn launch_scatter_add(&mut self, indexed: &Indexed<'_>) -> Result<()> {
        let Indexed { sparse, dense, index, axis, .. } = *indexed;
        let order = dense.layout.memory_order();
        let others = order.iter().copied().filter(|&other| other != axis);
        let lines = Axes::collapse(dense.shape(), others, [sparse, dense, index].into_iter());
        let useful = sparse.shape()[axis].min(dense.shape()[axis].div_ceil(8));
        let partitions = useful.min(BUSY_THREADS / lines.len()).next_power_of_two();
        self.launch_indexed("scatter_add", indexed, &lines, partitions)
    }

    fn launch_indexed(
        &mut self,
        entry: &'static str,
        indexed: &Indexed<'_>,
        axes: &Axes,
        partitions: usize,
    ) -> Result<()> {
        let Indexed { sparse, dense, index, axis, check } = *indexed;
        let operands = [sparse, dense, index];
        let width = IndexType::for_operands(axes.len(), operands.into_iter());
        let mut arguments = Arguments::default();
        arguments.words(self.check(check)).words(operands.map(Operand::address));
        arguments
            .sizes([sparse.shape()[axis], dense.shape()[axis]])
            .sizes(operands.map(|operand| operand.layout.strides[axis]));
        arguments.sizes([partitions, axes.len()]).loops(width, axes);
        let kernel = Written::new(gpu_kernels::INDEXED, entry, dense.dtype)
            .index(width)
            .constant("RANK", axes.rank());
        let grid = Grid::covering(axes.len() * partitions, THREADS);
        // SAFETY: these are the arguments of `indexed.cu`, which clamps every index.
        unsafe { self.queue.launch(self.kernels.written(kernel)?, grid, &mut arguments) }
    }
}
