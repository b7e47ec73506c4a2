//! The CUDA C++ sources of `gpu-tensor`, one family a file, compiled at run time by NVRTC.
//!
//! They include no headers, so that NVRTC alone can build them. A program is [`PRELUDE`], then the
//! types and constants that its family's comment lists, then the family. Every kernel takes one
//! struct. That is `Arguments`, which has a twin in Rust, or a `Parameter` that adds arrays to it.
//!
//! This crate is a part of `gpu-tensor`, and has no stable interface of its own.

/// Types, scalar functions, random numbers and fault reports.
pub const PRELUDE: &str = include_str!("prelude.cuh");
/// Turning an element's number into offsets in strided operands.
pub const LOOPS: &str = include_str!("loops.cuh");
/// Loading and storing a few elements at a time, for generated code.
pub const GROUP: &str = include_str!("group.cuh");
/// The kernel around a generated pointwise function.
pub const MAP: &str = include_str!("map.cu");
/// The kernel that folds a generated pointwise function.
pub const REDUCE: &str = include_str!("reduce.cu");
/// Gathering and scattering.
pub const INDEXED: &str =
    concat!(include_str!("loops.cuh"), include_str!("pack.cuh"), include_str!("indexed.cu"));
/// Scattering at sorted indices.
pub const SCATTER: &str =
    concat!(include_str!("loops.cuh"), include_str!("pack.cuh"), include_str!("scatter.cu"));
/// Attention in `bf16`, and its gradients.
pub const ATTENTION: &str = concat!(include_str!("tensor_cores.cuh"), include_str!("attention.cu"));
/// Convolving in small groups of channels.
pub const GROUPED: &str =
    concat!(include_str!("loops.cuh"), include_str!("pack.cuh"), include_str!("grouped.cu"));
/// Maxima and averages over windows, and their gradients.
pub const POOL: &str = concat!(include_str!("loops.cuh"), include_str!("pool.cu"));
/// Copying many runs of memory in one launch.
pub const JOIN: &str = include_str!("join.cu");
/// Small matrix products with one very short side.
pub const THIN_MATMUL: &str = include_str!("thin_matmul.cu");
/// Products of a few rows and a large matrix.
pub const FEW_ROWS: &str = concat!(include_str!("ampere.cuh"), include_str!("few_rows.cu"));
/// Unfolding images into their windows, and back.
pub const WINDOWS: &str = concat!(include_str!("loops.cuh"), include_str!("windows.cu"));
/// Softmax and cross-entropy.
pub const SOFTMAX: &str = concat!(include_str!("pack.cuh"), include_str!("softmax.cu"));
/// The gradients of normalising rows.
pub const ROW_NORM: &str = concat!(include_str!("pack.cuh"), include_str!("row_norm.cu"));
/// Sampling in proportion to weights.
pub const SAMPLE: &str = include_str!("sample.cu");
/// Running maxima.
pub const RUNNING_MAX: &str =
    concat!(include_str!("running_max.cu"), include_str!("scan_rows.cuh"));
/// Running totals and products.
pub const SCAN: &str = concat!(include_str!("scan.cu"), include_str!("scan_rows.cuh"));
/// Sorting, and choosing the largest.
pub const SORT: &str = include_str!("sort.cu");
/// A Conv1d with few channels, and its input's gradient.
pub const NARROW_CONV: &str = concat!(
    include_str!("ampere.cuh"),
    include_str!("narrow_conv.cuh"),
    include_str!("narrow_conv.cu")
);
/// The gradients of such a convolution's weight and bias.
pub const NARROW_CONV_WEIGHT: &str = concat!(
    include_str!("ampere.cuh"),
    include_str!("narrow_conv.cuh"),
    include_str!("narrow_conv_weight.cu")
);
/// A span of LSTM or GRU steps, with the weights in registers.
pub const RECURRENCE: &str = concat!(
    include_str!("ampere.cuh"),
    include_str!("recurrence.cuh"),
    include_str!("recurrence.cu")
);
/// Keeping a stream busy, for tests.
pub const SPIN: &str = include_str!("spin.cu");
