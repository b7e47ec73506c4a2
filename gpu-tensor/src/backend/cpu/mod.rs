//! The back end that computes on the host. Addresses are pointers, and every call finishes its
//! work before it returns.
//!
//! How work is cut into pieces that round differently depends on shapes alone. Threads only decide
//! who runs each piece.

mod compiled;
mod faults;
pub(crate) mod fold;
mod instructions;
mod machine;
mod map;
mod math;
mod matmul;
mod memory;
pub(crate) mod number;
mod reduce;
mod simd;
mod staged;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod workers;

use super::{
    Backend, Counters, Direction, Fault, Hardware, Map, Matmul, RawTensor, Reduce, Transfer,
};
use crate::base::{DType, Result};
use compiled::Compiled;
pub(crate) use faults::first_out_of_range;
pub(crate) use machine::BLOCK;
use machine::Machines;
pub(crate) use memory::{elements, elements_mut, pointer};
pub(crate) use number::{Float, Number, with_bits, with_float, with_number};
pub(crate) use simd::vectorised;
pub(crate) use staged::{Staged, pieces};
pub(crate) use stream::for_each_run;
pub(crate) use workers::Workers;

pub(crate) struct Cpu {
    pub workers: Workers,
    /// Kept between launches for their buffers, so that a small launch allocates nothing.
    compiled: Compiled,
    machines: Machines,
    fault: Option<Fault>,
    counters: Counters,
}

impl Cpu {
    /// With `None`, takes `RAYON_NUM_THREADS` threads, or else one for each available core.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        Ok(Self {
            workers: Workers::new(threads)?,
            compiled: Compiled::default(),
            machines: Machines::default(),
            fault: None,
            counters: Counters::default(),
        })
    }

    /// The most threads that work on one call, the caller's included.
    pub fn threads(&self) -> usize {
        self.workers.threads()
    }

    /// Calls `work` with each row's index, input and output. Both are contiguous matrices, and
    /// `cost` is that of an input element, as [`Workers`] counts it.
    pub fn for_each_row<T: Number, R: Number>(
        &self,
        [input, output]: [&RawTensor; 2],
        cost: usize,
        work: impl Fn(usize, &[T], &mut [R]) + Sync,
    ) {
        let (columns, width) = (input.shape()[1], output.shape()[1]);
        // SAFETY: the output overlaps nothing.
        let (input, output) = (elements::<T>(input), unsafe { elements_mut::<R>(output) });
        self.workers.rows(output, width, columns.saturating_mul(cost), |row, output| {
            work(row, &input[row * columns..][..columns], output);
        });
    }

    /// Counts `work` as a dry run does, whatever it is made of.
    pub(super) fn as_one_launch(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let launches = self.counters.launches + 1;
        work(self).inspect(|()| self.counters.launches = launches)
    }
}

impl Backend for Cpu {
    fn map(&mut self, map: &Map<'_>) -> Result<()> {
        if !(map.unless_faulted && self.fault.is_some()) {
            map::run(self, map);
        }
        self.counters.count_launch()
    }

    fn reduce(&mut self, reduce: &Reduce<'_>) -> Result<()> {
        reduce::run(self, reduce);
        self.counters.count_launch()
    }

    fn matmul(&mut self, matmul: &Matmul<'_>) -> Result<()> {
        if matmul.a.dtype == DType::Bf16 {
            return staged::matmul(self, matmul);
        }
        with_float!(matmul.output.dtype, T => matmul::run::<T>(&self.workers, matmul));
        self.counters.count_launch()
    }

    fn hardware(&mut self) -> Hardware<'_> {
        Hardware::Cpu(self)
    }

    fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the engine vouches for a live block of that size, which nothing else is using.
        unsafe { memory::pointer::<u8>(address).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn download(&mut self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the engine vouches for a live block of that size.
        unsafe { memory::pointer::<u8>(address).copy_to(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn transfer(&mut self, Transfer { direction, card, host, bytes }: Transfer) -> Result<()> {
        let (from, to) = if direction == Direction::ToCard { (host, card) } else { (card, host) };
        // SAFETY: the engine vouches for two live blocks of that size.
        unsafe { pointer::<u8>(to).copy_from_nonoverlapping(pointer(from), bytes) };
        Ok(())
    }

    fn wait(&mut self) -> Result<Option<Fault>> {
        Ok(self.fault.take())
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
