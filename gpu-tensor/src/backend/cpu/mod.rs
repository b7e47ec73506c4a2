//! The back end that computes on the host. Addresses are pointers, and every call finishes its
//! work before it returns.
//!
//! How work is cut into pieces that round differently depends on shapes alone. Threads only decide
//! who runs each piece.

mod convolution;
mod custom;
mod fold;
mod indexed;
mod instructions;
mod machine;
mod map;
mod math;
mod matmul;
mod memory;
mod number;
mod plan;
mod pooling;
mod reduce;
mod rows;
mod simd;
mod staged;
mod stream;
#[cfg(test)]
mod tests;
mod workers;

use super::convolution::{Convolution, ConvolutionOperands};
use super::pooling::Pool;
use super::widened::Widened;
use super::{
    Backend, Check, Counters, CrossEntropy, Fault, Indexed, Map, Matmul, Operand, Reduce, Rows,
    Sample,
};
use crate::dtype::DType;
use crate::error::Result;
pub(super) use convolution::needs as convolution_needs;
pub use custom::CpuCall;
use machine::Machines;
use number::{with_bits, with_float, with_number};
use plan::Plan;
use workers::Workers;

pub(crate) struct Cpu {
    workers: Workers,
    /// Kept between launches for their buffers, so that a small launch allocates nothing.
    plan: Plan,
    machines: Machines,
    fault: Option<Fault>,
    counters: Counters,
}

impl Cpu {
    /// With `None`, takes `RAYON_NUM_THREADS` threads, or else one for each available core.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        Ok(Self {
            workers: Workers::new(threads)?,
            plan: Plan::default(),
            machines: Machines::default(),
            fault: None,
            counters: Counters::default(),
        })
    }

    /// The most threads that work on one call, the caller's included.
    pub fn threads(&self) -> usize {
        self.workers.threads()
    }

    /// Keeps the bad value that `find` finds, unless none is asked for or one is already waiting.
    fn check(&mut self, check: Check, bound: usize, find: impl FnOnce() -> Option<i64>) {
        if check != Check(0) && self.fault.is_none() {
            self.fault = find().map(|value| Fault { check, value, bound: bound as i64 });
        }
    }

    fn check_indices(&mut self, indexed: &Indexed<'_>) {
        let bound = indexed.sparse.shape()[indexed.axis];
        self.check(indexed.check, bound, || {
            indexed::first_out_of_range(indexed.index, bound, None)
        });
    }

    fn launched(&mut self) -> Result<()> {
        self.counters.launches += 1;
        Ok(())
    }
}

impl Backend for Cpu {
    fn map(&mut self, map: &Map<'_>) -> Result<()> {
        if !(map.unless_faulted && self.fault.is_some()) {
            map::run(self, map);
        }
        self.launched()
    }

    fn reduce(&mut self, reduce: &Reduce<'_>) -> Result<()> {
        reduce::run(self, reduce);
        self.launched()
    }

    fn matmul(&mut self, matmul: &Matmul<'_>) -> Result<()> {
        if matmul.a.dtype == DType::Bf16 {
            return staged::matmul(self, matmul);
        }
        with_float!(matmul.output.dtype, T => matmul::run::<T>(&self.workers, matmul));
        self.launched()
    }

    fn convolve(&mut self, convolution: &Convolution, on: &ConvolutionOperands<'_>) -> Result<()> {
        if convolution.dtype == DType::Bf16 {
            return Widened::for_cpu(convolution).convolve(self, on, Self::convolve);
        }
        super::unfolded::convolve(self, convolution, on)
    }

    fn pool(&mut self, pool: &Pool<'_>) -> Result<()> {
        if pool.x.dtype == DType::Bf16 {
            return staged::pool(self, pool);
        }
        with_float!(pool.x.dtype, T => pooling::run::<T>(&self.workers, pool));
        self.launched()
    }

    fn join(&mut self, parts: &[Operand], axis: usize, whole: &Operand) -> Result<()> {
        <dyn Backend>::join_by_copies(self, parts, axis, whole)
    }

    fn gather(&mut self, indexed: &Indexed<'_>) -> Result<()> {
        self.check_indices(indexed);
        with_bits!(indexed.dense.dtype, T => indexed::gather::<T>(&self.workers, indexed));
        self.launched()
    }

    fn scatter_add(&mut self, indexed: &Indexed<'_>) -> Result<()> {
        self.check_indices(indexed);
        with_number!(indexed.dense.dtype, T => indexed::scatter_add::<T>(&self.workers, indexed));
        self.launched()
    }

    fn softmax(&mut self, rows: &Rows<'_>, log: bool) -> Result<()> {
        if rows.input.dtype == DType::Bf16 {
            return staged::softmax(self, rows, log);
        }
        with_float!(rows.input.dtype, T => rows::softmax::<T>(&self.workers, rows, log));
        self.launched()
    }

    fn custom(&mut self, custom: &super::custom::Custom<'_>) -> Result<()> {
        self.counters.launches += 1;
        custom::run(custom)
    }

    fn cross_entropy(&mut self, cross_entropy: &CrossEntropy<'_>) -> Result<()> {
        let CrossEntropy { logits, targets, ignored, check, .. } = *cross_entropy;
        if logits.dtype == DType::Bf16 {
            return staged::cross_entropy(self, cross_entropy);
        }
        let classes = logits.shape()[1];
        self.check(check, classes, || indexed::first_out_of_range(targets, classes, ignored));
        with_float!(logits.dtype, T => rows::cross_entropy::<T>(&self.workers, cross_entropy));
        self.launched()
    }

    fn sample(&mut self, sample: &Sample<'_>) -> Result<()> {
        let weights = sample.weights;
        let bad_row = with_float!(weights.dtype, T => rows::sample::<T>(&self.workers, sample));
        self.check(sample.check, weights.shape()[1], || bad_row);
        self.launched()
    }

    fn cumsum(&mut self, rows: &Rows<'_>) -> Result<()> {
        with_number!(rows.input.dtype, T => rows::cumsum::<T>(&self.workers, rows));
        self.launched()
    }

    fn argsort(&mut self, rows: &Rows<'_>, descending: bool) -> Result<()> {
        with_number!(rows.input.dtype, T => rows::argsort::<T>(&self.workers, rows, descending));
        self.launched()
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

    fn wait(&mut self) -> Result<Option<Fault>> {
        Ok(self.fault.take())
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
