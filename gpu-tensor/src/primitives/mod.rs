//! The ops that are more than a formula.
//!
//! Each is one value that says what it [needs](Needs), from shapes alone, and how to run. The engine
//! allocates for it, and may run it again to rebuild its outputs. One with kernels of its own is a
//! folder of `mod.rs`, `cpu.rs` and `cuda.rs`. One that is made of the back end's calls is a file.

pub(crate) mod attention;
pub(crate) mod convolution;
pub(crate) mod cost;
pub(crate) mod custom;
pub(crate) mod indexing;
pub(crate) mod join;
pub(crate) mod matmul;
pub(crate) mod pooling;
pub(crate) mod recurrence;
pub(crate) mod region;
pub(crate) mod row_norm;
pub(crate) mod running_max;
pub(crate) mod sample;
pub(crate) mod scan;
pub(crate) mod softmax;
pub(crate) mod sort;
#[cfg(test)]
mod tests;

use crate::backend::{Backend, Check, RawTensor};
use crate::base::{DType, Layout, Result};
pub(crate) use cost::Effort;

pub(crate) trait Primitive: Send + 'static {
    fn needs(&self, _inputs: &[Input<'_>]) -> Needs {
        Needs::default()
    }

    /// It must write the same bits every time. It is skipped if every output is empty.
    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()>;
}

/// All that a dry run knows of an input.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub dtype: DType,
    pub layout: &'a Layout,
}

/// What a primitive asks of the engine. By default, nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub effort: Effort,
    pub scratch_bytes: usize,
    /// Only a GPU is given the scratch, and so a dry run of one.
    pub scratch_is_for_gpu: bool,
    /// Asks for a [`Launch::check`].
    pub checks: Option<Checked>,
    /// Starts the first output as a copy of the first input: the same block, if nothing else can
    /// read it.
    pub updates_input: bool,
    /// It must not run again, so its outputs are never evicted.
    pub runs_once: bool,
}

/// What a kernel checks in its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Checked {
    Index,
    Class,
    Weights,
}

impl Checked {
    pub fn complaint(self, value: i64, bound: i64) -> String {
        match self {
            Self::Index => format!("index {value} is out of range for an axis of size {bound}"),
            Self::Class => format!("class {value} is out of range for {bound} classes"),
            Self::Weights => format!(
                "row {value} has a weight that is negative or not finite, or has none above zero"
            ),
        }
    }
}

/// The memory of one run.
#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub inputs: &'a [RawTensor],
    pub outputs: &'a [RawTensor],
    /// Bytes, as one axis.
    pub scratch: &'a RawTensor,
    pub check: Check,
}

impl<'a> Launch<'a> {
    /// The first `N` inputs.
    pub fn inputs<const N: usize>(&self) -> [&'a RawTensor; N] {
        std::array::from_fn(|index| &self.inputs[index])
    }

    /// The first `N` outputs.
    pub fn outputs<const N: usize>(&self) -> [&'a RawTensor; N] {
        std::array::from_fn(|index| &self.outputs[index])
    }

    /// The first input and the first output.
    pub fn pair(&self) -> [&'a RawTensor; 2] {
        [&self.inputs[0], &self.outputs[0]]
    }
}
