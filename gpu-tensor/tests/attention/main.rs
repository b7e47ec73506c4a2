//! Attention against its definition, and the other fused ops of a transformer against theirs.

mod case;
mod linear_loss;
mod row_norm;

use case::{Case, Mask, cases};
use gpu_tensor::fused::{AttentionOptions, attention};
use gpu_tensor::{
    Backward, ByteSize, DType, Device, DeviceBuilder, Error, Precision, Result, Tensor,
};

fn open(device: DeviceBuilder) -> Device {
    device.guard_bytes(true).open().unwrap()
}

/// The largest difference, as a share of the largest value expected, or of 1.
fn error(found: &Tensor, expected: &Tensor) -> Result<f64> {
    assert_eq!(found.shape(), expected.shape());
    let [found, expected] = [found, expected].map(|it| it.to_dtype(DType::F64)?.to_vec::<f64>());
    let (found, expected) = (found?, expected?);
    let scale = expected.iter().fold(1f64, |scale, value| scale.max(value.abs()));
    let differences = found.iter().zip(expected).map(|(a, b)| (a - b).abs() / scale);
    Ok(differences
        .fold(0.0, |worst, next| if next.is_nan() { f64::INFINITY } else { next.max(worst) }))
}

/// Reports every case that fails. A GPU compiles kernels for most, so they share `threads`.
fn check_all(cases: &[Case], device: DeviceBuilder, dtype: DType, tolerance: f64, threads: usize) {
    let check = |case: &Case, [device, reference]: &[Device; 2]| -> Result<Option<String>> {
        let (found, expected) =
            (case.results(device, dtype, true)?, case.results(reference, DType::F64, false)?);
        let errors =
            found.iter().zip(&expected).map(|(a, b)| error(a, b)).collect::<Result<Vec<_>>>()?;
        device.check_guards()?;
        Ok(errors
            .iter()
            .any(|&error| error > tolerance)
            .then(|| format!("{errors:.3?} in {case:?}")))
    };
    let failures: Vec<String> = std::thread::scope(|scope| {
        let share = |first: usize| {
            let devices = [open(device.clone()), open(Device::cpu().threads(1))];
            let own = cases.iter().skip(first).step_by(threads);
            Vec::from_iter(own.filter_map(|case| {
                check(case, &devices).unwrap_or_else(|error| Some(format!("{error} in {case:?}")))
            }))
        };
        let workers = Vec::from_iter((0..threads).map(|first| scope.spawn(move || share(first))));
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{} of {}:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

const SMALL: [usize; 6] = [0, 1, 2, 5, 9, 17];

#[test]
fn every_option_matches_the_definition() {
    let cases = cases(400, &SMALL, &[1, 3, 8]);
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-5), (DType::Bf16, 2e-2)] {
        check_all(&cases, Device::cpu(), dtype, tolerance, 1);
    }
}

#[test]
fn several_blocks_match_the_definition() {
    let plain =
        Case { batch: 2, key_heads: 3, group: 2, queries: 130, keys: 5000, ..Case::default() };
    let long = Case {
        queries: 40,
        keys: 40_000,
        batch: 1,
        key_heads: 1,
        group: 4,
        dropout: 0.25,
        ..plain
    };
    check_all(
        &[&cases(6, &[131, 300], &[4])[..], &[plain, long]].concat(),
        Device::cpu(),
        DType::F32,
        1e-5,
        2,
    );
}

#[test]
fn gradients_of_gradients_match_the_definition() {
    let cases = Vec::from_iter(
        cases(60, &SMALL[1..], &[3]).into_iter().map(|case| Case { twice: true, ..case }),
    );
    check_all(&cases, Device::cpu(), DType::F64, 1e-11, 1);
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_kernels_match_the_definition() {
    let cases = cases(24, &[1, 7, 64, 129, 200, 333], &[8, 20, 64, 80, 128, 256]);
    check_all(&cases, Device::cuda(0), DType::Bf16, 2e-2, 4);
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_on_a_gpu_match_the_definition() {
    check_all(&cases(8, &[1, 7, 300], &[3, 264]), Device::cuda(0), DType::F32, 2e-5, 2);
}

fn assert_a_budget_changes_no_bit(device: DeviceBuilder) -> Result<()> {
    let gradient = |device: &Device| {
        let x = Tensor::randn(&[2, 2, 200, 16], DType::F32, device)?.detach()?.with_grad()?;
        let options = AttentionOptions::new().causal(true).dropout(0.1);
        let y = (0..48).try_fold(x.clone(), |x, _| &x + attention(&x, &x, &x, &options)?.tanh())?;
        y.square()?.sum(..)?.backward()?.get(&x).unwrap().to_vec::<f32>()
    };
    let free = device.clone().precision(Precision::Bf16).open()?;
    let expected = gradient(&free)?;
    let tight = device
        .precision(Precision::Bf16)
        .budget(ByteSize(free.memory().peak_live - (1 << 20)))
        .open()?;
    assert_eq!(gradient(&tight)?, expected);
    assert!(tight.activity().recomputed_ops > 0);
    Ok(())
}

#[test]
fn a_budget_changes_no_bit() -> Result<()> {
    assert_a_budget_changes_no_bit(Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn a_budget_changes_no_bit_on_a_gpu() -> Result<()> {
    assert_a_budget_changes_no_bit(Device::cuda(0))
}

#[test]
fn memory_is_linear_in_the_length_at_every_precision() -> Result<()> {
    for dtype in [DType::Bf16, DType::F32, DType::F64] {
        let peak = |length: usize| -> Result<usize> {
            let device = Device::dry_run().open()?;
            let x = Tensor::randn(&[1, 8, length, 64], dtype, &device)?.detach()?.with_grad()?;
            let options = AttentionOptions::new()
                .causal(true)
                .dropout(0.1)
                .documents(Tensor::arange(length, &device)?.unsqueeze(0)?);
            let y = attention(&x, &x, &x, &options)?;
            Backward::seeded(&y, y.detach()?).run()?.realize()?;
            Ok(device.memory().peak_live)
        };
        assert!(peak(1 << 18)? <= 8 * peak(1 << 15)?, "{dtype}");
    }
    Ok(())
}

#[test]
fn a_query_with_no_key_gives_zeros_and_no_gradient() -> Result<()> {
    let case = Case { mask: Mask::Nothing, ..Case::default() };
    for result in case.results(&open(Device::cpu()), DType::F32, true)? {
        assert!(result.to_vec::<f32>()?.iter().all(|&value| value == 0.0));
    }
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    let device = open(Device::cpu());
    let (ones, new) =
        (|shape: &[usize]| Tensor::ones(shape, DType::F32, &device), AttentionOptions::new);
    let (x, whole) = (ones(&[2, 4, 5, 8])?, |values: &[i64]| {
        Tensor::from_slice(values, &[values.len()], &device)
    });
    for (key, options, message) in [
        (ones(&[2, 3, 5, 8])?, new(), "key_heads divides heads"),
        (ones(&[2, 4, 5, 7])?, new(), "[2, 4, 5, 7]"),
        (x.to_dtype(DType::F64)?, new(), "the key or the value is f64"),
        (x.clone(), new().scale(0.0), "the scale must be"),
        (x.clone(), new().dropout(1.5), "from 0 to 1"),
        (x.clone(), new().mask(ones(&[5, 4])?), "does not broadcast"),
        (x.clone(), new().lengths(whole(&[1])?), "the lengths must be [2]"),
        (x.clone(), new().documents(whole(&[1, 2])?), "the documents must be [2, 5]"),
    ] {
        let error = attention(&x, &key, &key, &options).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    let beyond =
        attention(&x, &x, &x, &new().lengths(whole(&[5, 6])?)).and_then(|y| y.to_vec::<f32>());
    assert!(matches!(beyond, Err(Error::BadData { .. })), "{beyond:?}");
    Ok(())
}

#[test]
fn a_cache_is_written_in_place_unless_something_else_holds_it() -> Result<()> {
    let device = open(Device::cpu());
    let part = Tensor::from_slice(&[1f32, 2.0], &[2, 1], &device)?.with_grad()?;
    let first = Tensor::zeros(&[2, 1024], DType::F32, &device)?.add_at(1, 0, &part.detach()?)?;
    let second = first.add_at(1, 1, &part.detach()?)?;
    assert!(device.memory().peak_live < 2 * second.len() * 4, "{}", device.memory());

    let third = second.clone().add_at(-1, 1, &part)?;
    assert_eq!(second.narrow(1, 0, 3)?.to_vec::<f32>()?, [1.0, 1.0, 0.0, 2.0, 2.0, 0.0]);
    assert_eq!(third.narrow(1, 0, 3)?.to_vec::<f32>()?, [1.0, 2.0, 0.0, 2.0, 4.0, 0.0]);
    let gradients = third.square()?.sum(..)?.backward()?;
    assert_eq!(gradients.get(&part).unwrap().to_vec::<f32>()?, [4.0, 8.0]);
    assert!(matches!(second.add_at(1, 1024, &part), Err(Error::Invalid { .. })));
    Ok(())
}

#[test]
fn autocast_rounds_only_what_a_product_would() -> Result<()> {
    for (precision, rounded) in [(Precision::Tf32, DType::F32), (Precision::Bf16, DType::Bf16)] {
        let device = open(Device::cpu().precision(precision));
        let cast = |dtype| Ok::<_, Error>(Tensor::ones(&[2], dtype, &device)?.autocast()?.dtype());
        assert_eq!(
            [cast(DType::F32)?, cast(DType::F64)?, cast(DType::I64)?],
            [rounded, DType::F64, DType::I64]
        );
        assert_eq!(gpu_tensor::full_precision(|| cast(DType::F32))?, DType::F32);
    }
    Ok(())
}
