//! Tensors and autograd within a memory budget, on CUDA, on the CPU, or on a dry run that only
//! counts bytes.
//!
//! ```
//! use gpu_tensor::{Device, Parameter, Tensor};
//!
//! let device = Device::cpu().budget("64MiB".parse()?).open()?;
//! let weight = Parameter::new(Tensor::from_slice(&[1f32, 2.0], &[2], &device)?)?;
//! let loss = (weight.tensor().square()? * 0.5)?.sum(..)?;
//! let gradients = loss.backward()?;
//! assert_eq!(gradients.get(&weight).unwrap().to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(unsafe_code)]

// The floors, lowest first. Each imports only from those before it: see `tests/floors.rs`.
mod base;

#[allow(unsafe_code)]
mod backend;

mod formula;

#[allow(unsafe_code)]
mod primitives;

mod engine;

mod device;

mod autograd;
mod tensor;

mod ops;

pub use autograd::{Backward, Flow, Gradients, Op, Saved, Variable};
pub use base::scope::{attribute, full_precision, is_grad_enabled, no_grad};
pub use base::{
    DType, DeviceKind, Element, Error, MAX_RANK, NarrowConv, ParsePrecisionError, Precision,
    Result, Scalar,
};
pub use cuda_sys::{LaunchConfig, Stream};
pub use device::{
    Activity, Device, DeviceBuilder, Generator, GeneratorState, HostMemory, Memory,
    ParseDeviceError,
};
pub use formula::{Expr, Formula, FormulaBuilder};
pub use gpu_alloc::{ByteSize, Cause, Event, Holder, OutOfMemory, ParseSizeError, Purpose, Tag};
pub use ops::{Axes, Collective, CustomKernel, Interpolation, KeepDim, Operand, fused};
pub use primitives::custom::{CpuCall, CudaCall, KernelArgument};
pub use tensor::{Parameter, Pinned, Role, Tensor, Update};
