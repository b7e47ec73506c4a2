//! A CUDA kernel of your own, with a twin for the CPU and a gradient: discounted running sums.
//!
//! Run it with `cargo run -p gpu-tensor --example custom_kernel [cpu|cuda:0|dry-run]`.

use gpu_tensor::{CustomKernel, DType, DeviceBuilder, Error, LaunchConfig, Op, Result, Tensor};

pub(crate) const SOURCE: &str = r#"
extern "C" __global__ void discounted_sums(
    const float* x, float* y, size_t rows, size_t length, float discount, int reversed) {
    size_t row = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (row >= rows) return;
    float sum = 0;
    for (size_t step = 0; step < length; step++) {
        size_t at = row * length + (reversed ? length - 1 - step : step);
        sum = discount * sum + x[at];
        y[at] = sum;
    }
}
"#;

/// `y[t] = discount * y[t - 1] + x[t]` along each row of a matrix, or the same from its end.
#[track_caller]
pub(crate) fn discounted_sums(x: &Tensor, discount: f32, reversed: bool) -> Result<Tensor> {
    let name = "discounted_sums";
    let op = Op::new(name, &[x])?;
    let [rows, length] = x.dims()?;
    if x.dtype() != DType::F32 {
        return Err(Error::invalid(name, format!("it takes f32, not {}", x.dtype())));
    }

    let [y] = CustomKernel::new(name)
        .output(DType::F32, &[rows, length])
        .replayable(true)
        .cpu(move |call| {
            let (x, y) = (call.input::<f32>(0)?, call.output::<f32>(0)?);
            for (x, y) in x.chunks(length).zip(y.chunks_mut(length)) {
                let mut sum = 0.0;
                for step in 0..length {
                    let at = if reversed { length - 1 - step } else { step };
                    sum = discount * sum + x[at];
                    y[at] = sum;
                }
            }
            Ok(())
        })
        .cuda(move |call| {
            let grid = [rows.div_ceil(128) as u32, 1, 1];
            let config = LaunchConfig { grid, block: [128, 1, 1], shared_bytes: 0 };
            let (x, y, reversed) = (call.input(0)?, call.output(0)?, i32::from(reversed));
            let arguments =
                [x.into(), y.into(), rows.into(), length.into(), discount.into(), reversed.into()];
            // SAFETY: these are the kernel's parameters, and `x` and `y` each hold `rows` times
            // `length` floats, which are all that it touches.
            unsafe { call.launch(SOURCE, name, config, &arguments) }
        })
        .run(&[x])?;

    // The gradient is the same op in the other direction, so it has a gradient too.
    op.finish(y, move |flow| {
        let gradient = discounted_sums(&flow.gradient()?, discount, !reversed)?;
        flow.add(0, gradient)
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let builder: DeviceBuilder = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let device = builder.open()?;
    let rewards = Tensor::from_slice(&[1f32, 0.0, 0.0, 8.0], &[1, 4], &device)?.with_grad()?;
    let returns = discounted_sums(&rewards, 0.5, true)?;
    let gradients = returns.sum(..)?.backward()?;
    let gradient = gradients.get(&rewards).ok_or("the rewards have no gradient")?;
    println!("returns {:?} on {device}", returns.to_vec::<f32>()?);
    println!("gradient {:?}", gradient.to_vec::<f32>()?);
    Ok(())
}
