use gpu_tensor::fused::{normalize, rms_norm};
use gpu_tensor::{Backward, DType, Device, DeviceBuilder, Generator, Result, Tensor};

use crate::{error, open};

/// The output of `x + norm(x)` and its gradients, or theirs if `twice`. The norm's result is read as `read_as`.
fn results(
    device: &Device,
    shape: [usize; 3],
    [dtype, read_as]: [DType; 2],
    is_centred: bool,
    twice: bool,
) -> Result<Vec<Tensor>> {
    let generator = Generator::new(3);
    let random = |shape: &[usize]| {
        generator.rand(shape, DType::F32, device)?.to_dtype(DType::Bf16)?.to_dtype(dtype)?.detach()
    };
    // The input starts at an odd place in its storage.
    let x = random(&[shape.iter().product::<usize>() + 1])?
        .slice(0, 1.., 1)?
        .reshape(&shape)?
        .with_grad()?;
    let (weight, bias) = (random(&shape[2..])?.with_grad()?, random(&shape[2..])?.with_grad()?);
    let normalised = match is_centred {
        true => normalize(&x, -1, Some(&weight), Some(&bias), 1e-5)?.output,
        false => (rms_norm(&x, &weight, 1e-5)? + &bias)?,
    };
    let y = (&x + (normalised.to_dtype(read_as)? * 2)?)?;
    let mut gradients = Backward::seeded(&y, random(&shape)?).record(twice).run()?;
    if twice {
        gradients = (gradients.get(&x).unwrap().square()? + &bias)?.sum(..)?.backward()?;
    }
    Ok([y]
        .into_iter()
        .chain([x, weight, bias].map(|input| gradients.remove(&input).unwrap()))
        .collect())
}

/// `f64` never takes the kernel.
fn assert_the_kernel_matches_the_formulas(device: DeviceBuilder) -> Result<()> {
    let (fused, unfused, reference) =
        (open(device.clone()), open(device.fusion(false)), open(Device::cpu()));
    let types =
        [([DType::F32; 2], 1e-4), ([DType::F32, DType::Bf16], 2e-2), ([DType::Bf16; 2], 3e-2)];
    for (turn, shape) in
        [[1, 1, 128], [3, 7, 132], [2, 4200, 128], [1, 90, 3000], [9, 1, 8192], [2, 5, 130]]
            .into_iter()
            .enumerate()
    {
        for is_centred in [true, false] {
            let ((types, tolerance), twice) =
                (types[(turn + usize::from(is_centred)) % 3], turn == 1 && !is_centred);
            let expected = results(&reference, shape, [DType::F64; 2], is_centred, twice)?;
            let [found, again] =
                [&fused, &unfused].map(|device| results(device, shape, types, is_centred, twice));
            for ((found, again), expected) in found?.iter().zip(&again?).zip(&expected) {
                assert!(error(found, expected)? < tolerance, "{shape:?} {types:?} {is_centred}");
                assert_eq!(error(found, again)?, 0.0);
            }
        }
    }
    fused.check_guards()
}

#[test]
fn gradients_of_norms_match_the_formulas() -> Result<()> {
    assert_the_kernel_matches_the_formulas(Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_of_norms_match_the_formulas_on_a_gpu() -> Result<()> {
    assert_the_kernel_matches_the_formulas(Device::cuda(0))
}
