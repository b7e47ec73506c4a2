//! Launching the pooling kernels.

use super::Cuda;
use super::arguments::{Arguments, IndexType};
use super::kernels::Written;
use super::queue::Grid;
use crate::backend::Operand;
use crate::backend::pooling::{Pool, PoolPass, Windows};
use crate::dtype::DType;
use crate::error::Result;

const THREADS: usize = 256;
/// The channels that a thread takes: 16 bytes of `f32`, or of `bf16`.
const LANES: usize = 4;
const BF16_LANES: usize = 8;

impl Cuda {
    pub(super) fn launch_pool(&mut self, pool: &Pool<'_>) -> Result<()> {
        let Pool { pass, windows, x, y, taps } = *pool;
        let operands = || [x, y].into_iter().chain(taps);
        let (outer, inner) = (x.shape()[0], x.shape()[3]);
        let packs = |lanes: usize| {
            inner % lanes == 0 && operands().all(|operand| operand.layout.offset % lanes == 0)
        };
        let packed = packs(LANES);
        let lanes = match x.dtype {
            DType::Bf16 if packs(BF16_LANES) => BF16_LANES,
            _ if packed || outer % LANES == 0 => LANES,
            _ => 1,
        };
        let threads = if pass.writes_x() { x } else { y }.layout.len() / lanes;
        let largest = largest_number(&windows[0]).max(largest_number(&windows[1]));
        let index = IndexType::for_operands(largest, operands());

        let mut arguments = Arguments::default();
        arguments.words([x.address(), y.address(), taps.map_or(0, Operand::address)]);
        arguments.sizes([threads]);
        for axis in &windows {
            arguments.divisors(index, [axis.len, axis.count, axis.stride, axis.dilation]);
            arguments.indices(
                index,
                [axis.size, axis.reach(), axis.padding, axis.counts_padding.into()],
            );
        }
        arguments.divisors(index, [if packed { inner / lanes } else { inner }]);

        let entry = match pass {
            PoolPass::Max => "pool_max",
            PoolPass::Pick => "pool_pick",
            PoolPass::Place => "pool_place",
            PoolPass::Average => "pool_average",
            PoolPass::Spread => "pool_spread",
        };
        let kernel = Written::new(gpu_kernels::POOL, entry, x.dtype)
            .index(index)
            .constant("LANES", lanes)
            .constant("PACKED", packed.into())
            .constant("ADAPTIVE", windows[0].adaptive.into())
            .constant("WIDE_TAPS", taps.is_some_and(|taps| taps.dtype == DType::I32).into());
        let grid = Grid::covering(threads, THREADS);
        // SAFETY: these are the arguments of `pool.cu`, which checks each place against its axis.
        unsafe { self.queue.launch(self.kernels.written(kernel)?, grid, &mut arguments) }
    }
}

/// A bound on what a kernel computes along an axis.
fn largest_number(axis: &Windows) -> usize {
    match axis.adaptive {
        true => axis.len * axis.count,
        false => axis.len + 2 * axis.padding + axis.stride + axis.dilation,
    }
}
