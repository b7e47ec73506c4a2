//! Small computations that each prove one part of a machine to work.

use std::time::{Duration, Instant};

use cuda_sys::nvrtc::Compiler;
use cuda_sys::{Context, Module};
use gpu_nn::functional::{ConvOptions, conv2d};
use gpu_tensor::{
    Backward, ByteSize, Collective, DType, Device, DeviceBuilder, Generator, Parameter, Tensor,
};

/// Room for a GPU's workspace, and for any trial.
pub const BUDGET: ByteSize = ByteSize(128 << 20);
/// How far two results in `f32` may differ. They sum in different orders, or through an FFT.
pub const F32_TOLERANCE: f64 = 1e-3;
const NCCL_LIMIT: Duration = Duration::from_secs(30);

/// What a trial has shown, or why it failed.
pub type Outcome<T = String> = Result<T, Box<dyn std::error::Error>>;

/// The values of some tensors.
pub type Results = Vec<Vec<f32>>;

pub fn nvrtc(card: &Context) -> Outcome {
    // Tensors' own kernels may come from the cache on disk, which would prove nothing of NVRTC.
    let (compiler, arch) = Compiler::load_for_card(card)?;
    let cubin = compiler.compile(r#"extern "C" __global__ void nothing() {}"#, arch, &[])?;
    Module::load(card, &cubin)?.function("nothing")?;
    against_the_cpu(Device::cuda(card.ordinal()), |device| {
        Ok(vec![random(&[300, 1000], 1, device)?.tanh()?.sum(1)?.to_vec()?])
    })?;
    Ok(format!("kernels compiled for sm_{arch} agree with the CPU"))
}

pub fn cublaslt(device: DeviceBuilder) -> Outcome {
    // Too large on every side for the kernels that take thin products.
    against_the_cpu(device, |device| {
        let (a, b) = (random(&[256, 384], 1, device)?, random(&[384, 320], 2, device)?);
        Ok(vec![a.matmul(&b)?.to_vec()?])
    })?;
    Ok("a matrix product agrees with the CPU".into())
}

pub fn cudnn(device: DeviceBuilder) -> Outcome {
    let launches = std::cell::Cell::new(0);
    // Its windows take over 32 MiB, so it goes to cuDNN if that can be had.
    against_the_cpu(device, |device| {
        let image = random(&[1, 4, 324, 324], 1, device)?.with_grad()?;
        let kernel = random(&[4, 4, 5, 5], 2, device)?.with_grad()?;
        let before = device.activity().launches;
        let features = conv2d(&image, &kernel, None, ConvOptions::default())?;
        launches.set(device.activity().launches - before);
        let gradients = Backward::seeded(&features, random(features.shape(), 3, device)?).run()?;
        let results = [Some(&features), gradients.get(&image), gradients.get(&kernel)];
        results.into_iter().flatten().map(Tensor::to_vec).collect()
    })?;
    // Without cuDNN, unfolding the windows and multiplying them are a launch each.
    let how = if launches.get() == 1 { "" } else { "not used; without it, " };
    Ok(format!("{how}a convolution and its gradients agree with the CPU"))
}

pub fn nccl(device: DeviceBuilder) -> Outcome {
    let (device, start) = (device.budget(BUDGET).open()?, Instant::now());
    let keep_waiting = || start.elapsed() < NCCL_LIMIT;
    let mut group = Collective::join(&device, Collective::new_id()?, 0, 1, keep_waiting)?;
    let sent = [1.5f32, -2.0, 3.25];
    let mean = group.average(Tensor::from_slice(&sent, &[sent.len()], &device)?, keep_waiting)?;
    compare(&vec![mean.to_vec()?], &vec![sent.into()], 0.0)?;
    Ok("a group of one rank averages a tensor".into())
}

/// Times a sum over more than the budget, which is read where it lies on the host.
pub fn link(device: DeviceBuilder) -> Outcome {
    let device = device.budget(BUDGET).host_budget(ByteSize(4 * BUDGET.0)).open()?;
    let len = 2 * BUDGET.0 / size_of::<i64>();
    let ones = Parameter::buffer(Tensor::ones(&[len], DType::I64, &device)?)?;
    let mut least = Duration::MAX;
    for _ in 0..3 {
        let start = Instant::now();
        let sum = ones.tensor().sum(..)?.item::<i64>()?;
        least = least.min(start.elapsed());
        if sum != len as i64 {
            return Err(format!("a sum of {len} ones on the host is {sum}").into());
        }
    }
    let gib = (2 * BUDGET.0) as f64 / least.as_secs_f64() / f64::from(1 << 30);
    Ok(format!("a host budget works; to plan for it, give --link-rate {gib:.1}GiB"))
}

/// Normal numbers that are drawn on the CPU, and so are the same for every device.
pub fn random(shape: &[usize], seed: u64, device: &Device) -> gpu_tensor::Result<Tensor> {
    let drawn = Generator::new(seed).randn(shape, DType::F32, &Device::cpu().threads(1).open()?)?;
    Tensor::from_slice(&drawn.to_vec::<f32>()?, shape, device)
}

/// Computes on the CPU, and then on `device`.
fn against_the_cpu(
    device: DeviceBuilder,
    compute: impl Fn(&Device) -> gpu_tensor::Result<Results>,
) -> Outcome<f64> {
    let device = device.budget(BUDGET).open()?;
    let right = compute(&Device::cpu().open()?)?;
    compare(&compute(&device)?, &right, F32_TOLERANCE)
}

/// The largest error of any tensor, relative to the norm of the right one.
pub fn compare(found: &Results, right: &Results, tolerance: f64) -> Outcome<f64> {
    let mut largest = 0f64;
    for (found, right) in found.iter().zip(right) {
        let square = |value: f32| f64::from(value).powi(2);
        let off: f64 = found.iter().zip(right).map(|(found, right)| square(found - right)).sum();
        let error = (off / right.iter().copied().map(square).sum::<f64>()).sqrt();
        if error.is_nan() || error > tolerance {
            return Err(format!("a result is wrong by {error:.1e} of its size").into());
        }
        largest = largest.max(error);
    }
    Ok(largest)
}

/// Goes forward and backward through sums that can be checked by hand, and then past the budget.
pub fn self_test(device: DeviceBuilder) -> Outcome<()> {
    let device = device.budget(BUDGET).open()?;
    let check = |what: &str, tensor: Option<&Tensor>, right: &[f32]| {
        let values = tensor.map_or(Ok(Vec::new()), Tensor::to_vec::<f32>)?;
        let close = values.iter().zip(right).filter(|&(value, right)| (value - right).abs() < 1e-3);
        if close.count() == right.len() {
            return Outcome::Ok(());
        }
        Err(format!("{what} is {values:?}, and should be {right:?}").into())
    };
    let before = device.memory().live;
    {
        let counting = |shape: &[usize]| {
            let values: Vec<_> = (1..=shape.iter().product()).map(|n: usize| n as f32).collect();
            Tensor::from_slice(&values, shape, &device)
        };
        let kernel = Parameter::new(counting(&[1, 1, 2, 2])?)?;
        let image = counting(&[1, 1, 3, 3])?;
        let features = conv2d(&image, &kernel.tensor(), None, ConvOptions::default())?;
        check("a convolution", Some(&features), &[37.0, 47.0, 67.0, 77.0])?;
        let product = features.reshape(&[2, 2])?.matmul(&counting(&[2, 2])?)?;
        check("a matrix product", Some(&product), &[178.0, 262.0, 298.0, 442.0])?;
        let gradients = product.sum(..)?.backward()?;
        check("a gradient", gradients.get(&kernel), &[64.0, 84.0, 124.0, 144.0])?;
    }
    let too_large = Tensor::zeros(&[BUDGET.0], DType::F32, &device).and_then(Parameter::new);
    if !too_large.is_err_and(|error| error.is_out_of_memory()) {
        return Err("a tensor larger than the budget was not refused".into());
    }
    match device.memory().live {
        after if after == before => Ok(()),
        after => Err(format!("{after} bytes are live afterwards, and {before} were before").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_computes_passes_and_one_that_does_not_fails() {
        for trial in [cublaslt, cudnn] {
            assert!(trial(Device::cpu()).unwrap().contains("agree"));
            assert!(trial(Device::dry_run()).unwrap_err().to_string().contains("wrong by 1.0e0"));
        }
        assert!(link(Device::cpu()).unwrap().contains("--link-rate"));
        assert!(link(Device::dry_run()).unwrap_err().to_string().ends_with("on the host is 0"));
        assert!(compare(&vec![vec![f32::NAN]], &vec![vec![1.0]], 1.0).is_err());
    }
}
