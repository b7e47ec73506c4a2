use gpu_tensor::fused::{cross_entropy, linear, linear_cross_entropy};
use gpu_tensor::{
    Backward, DType, Device, DeviceBuilder, Error, Generator, Precision, Result, Tensor, no_grad,
};

use crate::{error, open};

/// The loss, its gradients, and theirs if `twice`.
fn results(
    device: &Device,
    [rows, classes]: [usize; 2],
    has_bias: bool,
    twice: bool,
    fused: bool,
) -> Result<Vec<Tensor>> {
    let generator = Generator::new(1);
    let random =
        |shape: &[usize]| generator.randn(shape, DType::F32, device)?.detach()?.with_grad();
    let mut inputs = vec![random(&[rows, 8])?, random(&[classes, 8])?];
    inputs.extend(has_bias.then(|| random(&[classes])).transpose()?);
    let targets = generator.randint(-1..classes as i64, &[rows], device)?;
    let loss = match fused {
        true => linear_cross_entropy(&inputs[0], &inputs[1], inputs.get(2), &targets, Some(-1))?,
        false => {
            cross_entropy(&linear(&inputs[0], &inputs[1], inputs.get(2))?, &targets, Some(-1))?
                .sum(..)?
        }
    };
    let mut gradients = Backward::of(&(&loss * 0.3)?).record(twice).run()?;
    if twice {
        gradients = gradients.get(&inputs[0]).unwrap().square()?.sum(..)?.backward()?;
    }
    Ok([loss]
        .into_iter()
        .chain(inputs.iter().map(|input| gradients.remove(input).unwrap()))
        .collect())
}

fn assert_blocks_match_the_whole(device: DeviceBuilder) -> Result<()> {
    for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::Bf16, 2e-2)] {
        let device = open(device.clone().precision(precision));
        for (sizes, has_bias, twice) in [
            ([0, 37], true, false),
            ([2049, 37], true, false),
            ([5003, 301], false, false),
            ([2050, 17_001], false, false),
            ([2100, 37], true, true),
        ] {
            let [found, expected] =
                [true, false].map(|fused| results(&device, sizes, has_bias, twice, fused));
            for (found, expected) in found?.iter().zip(&expected?) {
                assert!(error(found, expected)? < tolerance, "{sizes:?} at {precision}");
            }
        }
    }
    Ok(())
}

#[test]
fn blocks_of_logits_match_the_whole() -> Result<()> {
    assert_blocks_match_the_whole(Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_of_logits_match_the_whole_on_a_gpu() -> Result<()> {
    assert_blocks_match_the_whole(Device::cuda(0))
}

#[test]
fn only_one_block_of_logits_is_held() -> Result<()> {
    let device = Device::dry_run().precision(Precision::Bf16).open()?;
    let random = |shape: &[usize]| Tensor::randn(shape, DType::F32, &device)?.detach()?.with_grad();
    let (input, weight) = (random(&[65_536, 16])?, random(&[50_257, 16])?);
    let targets = Tensor::randint(0..50_257, &[65_536], &device)?;
    linear_cross_entropy(&input, &weight, None, &targets, None)?.backward()?.realize()?;
    assert!(device.memory().peak_live < 2048 * 50_304 * 2 * 5 / 4, "{}", device.memory());
    Ok(())
}

#[test]
fn a_class_that_only_fills_out_a_row_is_bad_data() -> Result<()> {
    let device = Device::cpu().precision(Precision::Bf16).open()?;
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &device);
    let targets = Tensor::full(&[3000], 37, DType::I64, &device)?;
    let loss = no_grad(|| {
        linear_cross_entropy(&ones(&[3000, 8])?, &ones(&[37, 8])?, None, &targets, None)?
            .item::<f32>()
    });
    assert!(matches!(loss, Err(Error::BadData { .. })), "{loss:?}");
    Ok(())
}
