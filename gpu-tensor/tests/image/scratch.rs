//! A convolution takes its operands and its declared scratch, and nothing more.

use gpu_tensor::fused::{ConvOptions, Padding, conv};
use gpu_tensor::{Backward, ByteSize, DType, Device, DeviceBuilder, DeviceKind, Result, Tensor};

use crate::Outcome;

const MIB: usize = 1 << 20;

/// What `conv` documents for `f32` with channels first.
fn declared(device: &Device, operands: &[&Tensor; 3], weight_gradient: bool) -> usize {
    let bytes = 4 * operands.iter().map(|operand| operand.len()).sum::<usize>();
    let copies = if weight_gradient { bytes } else { 0 };
    let [_, weight, output] = operands.map(Tensor::shape);
    let window: usize = weight[1..].iter().product();
    let unfolded = 4 * (window + output[1]) * operands[2].len() / output[1];
    match device.kind() {
        DeviceKind::Cpu => 8 * MIB,
        _ if unfolded <= 32 * MIB => unfolded,
        _ => ((4 * bytes).clamp(MIB, 32 * MIB) + copies).min(256 * MIB).next_multiple_of(256),
    }
}

fn ones(shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(&vec![1f32; shape.iter().product()], shape, device)
}

/// Unfolded whole, the image would take up to 81 times its size.
fn sweep_kernel_sizes(device: DeviceBuilder, side: usize) -> Outcome {
    let device = device.open()?;
    let image = ones(&[1, 4, side, side], &device)?.with_grad()?;
    for size in 3..=9 {
        let weight = ones(&[4, 4, size, size], &device)?.with_grad()?;
        // The output and the two gradients, of which the image's comes last.
        let results = 4 * (2 * image.len() + weight.len().next_multiple_of(64));
        let scratch = declared(&device, &[&image, &weight, &image], true);
        let budget = device.memory().live + results + scratch;
        device.set_budget(Some(ByteSize(budget)))?;
        device.reset_peak();
        let output = conv::<2>(&image, &weight, None, ConvOptions::new().padding(Padding::Same))?;
        let gradients = Backward::seeded(&output, image.detach()?).run()?;
        assert!(device.memory().peak_live <= budget);
        device.set_budget(None)?;

        if device.kind() != DeviceKind::DryRun {
            // Each of the three sums to the number of products.
            let inside = (0..size).map(|tap| side - tap.abs_diff((size - 1) / 2)).sum::<usize>();
            let products = 16.0 * (inside * inside) as f64;
            for result in [&output, gradients.get(&image).unwrap(), gradients.get(&weight).unwrap()]
            {
                let sum = result.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>();
                assert!((sum / products - 1.0).abs() < 1e-5, "{sum} is not {products} at {size}");
            }
        }
    }
    Ok(())
}

fn run_in_exactly_the_declared_room(device: DeviceBuilder) -> Outcome {
    let device = device.open()?;
    let (image, weight) = (ones(&[2, 8, 128, 128], &device)?, ones(&[8, 8, 5, 5], &device)?);
    let run = || conv::<2>(&image, &weight, None, ConvOptions::new().padding(2));
    let baseline = device.memory().live;
    let enough = baseline + 4 * image.len() + declared(&device, &[&image, &weight, &image], false);

    device.set_budget(Some(ByteSize(enough - 256)))?;
    assert!(run().unwrap_err().is_out_of_memory());
    assert_eq!(device.memory().live, baseline);

    device.set_budget(Some(ByteSize(enough)))?;
    let centre = run()?.to_vec::<f32>()?[64 * 128 + 64];
    assert_eq!(device.memory().peak_live, enough);
    assert_eq!(centre.round(), if device.kind() == DeviceKind::DryRun { 0.0 } else { 200.0 });
    Ok(())
}

#[test]
fn large_kernels_on_a_large_image_stay_within_the_declared_scratch() -> Outcome {
    sweep_kernel_sizes(Device::cpu(), 256)?;
    sweep_kernel_sizes(Device::dry_run(), 1024)
}

#[test]
fn the_declared_room_is_enough_and_less_is_a_typed_error() -> Outcome {
    run_in_exactly_the_declared_room(Device::cpu())?;
    run_in_exactly_the_declared_room(Device::dry_run())
}

#[test]
fn scratch_is_capped_however_large_the_batch() -> Outcome {
    let device = Device::dry_run().open()?;
    let random = |shape: &[usize]| Tensor::randn(shape, DType::F32, &device)?.to_channels_last();
    let (images, weight) = (random(&[512, 3, 224, 224])?, random(&[64, 3, 7, 7])?);
    let _output = conv::<2>(&images, &weight, None, ConvOptions::new())?;
    let memory = device.memory();
    assert_eq!(memory.peak_live - memory.live, 256 * MIB);
    Ok(())
}

#[test]
fn a_wide_layer_unfolds_within_the_size_of_its_operands() -> Outcome {
    let device = Device::dry_run().open()?;
    let random = |shape: &[usize]| Tensor::randn(shape, DType::F32, &device)?.detach();
    let (images, weight) = (random(&[128, 256, 16, 16])?, random(&[256, 256, 3, 3])?);
    let output = conv::<2>(&images, &weight, None, ConvOptions::new().padding(1))?;
    let memory = device.memory();
    assert_eq!(memory.peak_live - memory.live, 4 * (images.len() + weight.len() + output.len()));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_stays_within_the_declared_scratch_with_and_without_cudnn() -> Outcome {
    for cudnn in [true, false] {
        sweep_kernel_sizes(Device::cuda(0).cudnn(cudnn), 512)?;
        run_in_exactly_the_declared_room(Device::cuda(0).cudnn(cudnn))?;
    }
    Ok(())
}
