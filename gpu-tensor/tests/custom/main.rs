//! Users' own ops and kernels, and pinned tensors.

#[path = "../../examples/custom_gradient.rs"]
#[expect(dead_code, reason = "its main")]
mod custom_gradient;
#[path = "../../examples/custom_kernel.rs"]
#[expect(dead_code, reason = "its main")]
mod custom_kernel;

mod examples;
mod memory;
mod misuse;

use gpu_tensor::{CustomKernel, DType, Device, Tensor};

fn cpu() -> Device {
    Device::cpu().guard_bytes(true).open().unwrap()
}

/// Live bytes, less the device's own.
fn live(device: &Device) -> usize {
    let memory = device.memory();
    memory.live - memory.workspace
}

fn floats(values: &[f32], device: &Device) -> Tensor {
    Tensor::from_slice(values, &[values.len()], device).unwrap()
}

/// A kernel with no body yet, whose output is like `x`.
fn like(x: &Tensor) -> CustomKernel {
    CustomKernel::new("mine").output(DType::F32, x.shape())
}
