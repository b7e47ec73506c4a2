//! The table in `bf16` and in mixed precision, and the rules for types.

use std::sync::LazyLock;

use gpu_tensor::DType::{Bf16, F32, F64};
use gpu_tensor::fused::{ConvOptions, conv, cross_entropy, linear, normalize};
use gpu_tensor::{
    Backward, CustomKernel, Device, Error, Parameter, Precision, Result, Tensor, full_precision,
};

use crate::array::{Array, Tolerance, View, differences};
use crate::case::{Case, Order, ROWS};
use crate::checks::compare;
use crate::runner::{cpu, run};

/// Every case with all its `f32` inputs rounded, and with only the first.
static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let has_f32 = |case: &&Case| case.inputs.iter().any(|input| input.dtype == F32);
    let cases = ROWS.iter().flat_map(|row| &row.narrow).filter(has_f32);
    let halved = |case: &Case, count: usize| {
        let mut case = Case { name: format!("{} with {count} in bf16", case.name), ..case.clone() };
        let floats = case.inputs.iter_mut().filter(|input| input.dtype == F32);
        floats.take(count).for_each(|input| *input = input.halved());
        case
    };
    let both = cases.flat_map(|case| {
        let floats = case.inputs.iter().filter(|input| input.dtype == F32).count();
        [Some(halved(case, floats)), (floats > 1).then(|| halved(case, 1))]
    });
    both.flatten().collect()
});

fn widened(arrays: &[Array]) -> Vec<Array> {
    arrays.iter().map(Array::widened).collect()
}

#[test]
fn every_op_is_close_to_f32_to_the_second_order() {
    for precision in [Precision::F32, Precision::Bf16] {
        run(&CASES, [cpu().precision(precision), cpu()], |bench, case| {
            bench.check(&case.name, || {
                let exact = Case { inputs: widened(&case.inputs), ..case.clone() };
                let expected = exact.evaluate(View::Plain, Order::Second, &bench.reference)?;
                let got = case.evaluate(View::Plain, Order::Second, &bench.device)?;
                Ok(differences(&widened(&got), &expected, Tolerance::Scaled(4e-2)))
            });
        });
    }
}

#[test]
fn fusion_changes_no_bit() {
    let mixed = || cpu().precision(Precision::Bf16);
    run(&CASES, [mixed(), mixed().fusion(false)], |bench, case| {
        for view in [View::Plain, View::Transposed, View::Lazy, View::Broadcast] {
            compare(bench, case, [view; 2], Order::Second, Tolerance::SameBits);
        }
    });
}

#[test]
fn the_dry_run_gives_the_same_shapes_and_types() {
    let devices = [Device::dry_run(), cpu()].map(|device| device.precision(Precision::Bf16));
    run(&CASES, devices, |bench, case| {
        compare(bench, case, [View::Plain; 2], Order::Second, Tolerance::AnyValues);
    });
}

#[test]
fn values_round_to_the_nearest_and_ties_to_even() -> Result<()> {
    let values = [257.0, 259.0, 257.01, -0.1, f32::MAX, 1e-45, f32::NAN];
    let halves = Tensor::from_slice(&values, &[7], &cpu().open()?)?.to_dtype(Bf16)?;
    let rounded = halves.to_vec::<f32>()?;
    assert_eq!(rounded[..6], [256.0, 260.0, 258.0, -205.0 / 2048.0, f32::INFINITY, 0.0]);
    assert!(rounded[6].is_nan());
    assert_eq!(halves.to_bytes()?[..2], [0x80, 0x43]);
    assert!(halves.narrow(0, 0, 1)?.to_string().starts_with("[256.0000]\nTensor([1], bf16"));
    assert!(halves.to_vec::<f64>().is_err());
    // An inlined result is rounded too.
    assert_eq!(((halves.select(0, 0)? + 1)? - 256)?.item::<f32>()?, 0.0);
    Ok(())
}

#[test]
fn uniform_numbers_stay_below_1() -> Result<()> {
    let numbers = Tensor::rand(&[10_000], Bf16, &cpu().open()?)?;
    assert_eq!(numbers.max(..)?.item::<f32>()?, 255.0 / 256.0);
    assert!((numbers.mean(..)?.item::<f32>()? - 0.5).abs() < 0.02);
    Ok(())
}

#[test]
fn sums_and_the_gradients_of_weights_count_past_256() -> Result<()> {
    let device = cpu().precision(Precision::Bf16).open()?;
    let ones = |shape: &[usize]| Tensor::ones(shape, F32, &device)?.with_grad();
    let halves = Tensor::ones(&[1001], Bf16, &device)?;
    assert_eq!(halves.sum(..)?.item::<f32>()?, 1001.0);
    assert_eq!(halves.cumsum(0)?.select(0, -1)?.item::<f32>()?, 1001.0);
    let first = Tensor::zeros(&[1001], gpu_tensor::DType::I64, &device)?;
    let total = Tensor::zeros(&[1], Bf16, &device)?.index_add(0, &first, &halves)?;
    assert_eq!((total.dtype(), total.item::<f32>()?), (Bf16, 1000.0));

    let (matrix, kernel, bias) = (ones(&[2, 2])?, ones(&[2, 2, 1])?, ones(&[2])?);
    let outputs = [
        (linear(&ones(&[1001, 2])?, &matrix, Some(&bias))?, &matrix),
        (conv(&ones(&[7, 2, 143])?, &kernel, Some(&bias), ConvOptions::<1>::new())?, &kernel),
    ];
    for (output, weight) in outputs {
        assert_eq!(output.dtype(), Bf16);
        let gradients = Backward::seeded(&output, ones(output.shape())?).run()?;
        for gradient in [weight, &bias].map(|of| gradients.get(of).unwrap()) {
            assert_eq!(gradient.dtype(), F32);
            assert_eq!(gradient.to_vec::<f32>()?, vec![1001.0; gradient.len()]);
        }
    }
    Ok(())
}

#[test]
fn activations_are_halved_and_statistics_and_losses_are_not() -> Result<()> {
    let device = cpu().precision(Precision::Bf16).open()?;
    let (x, scale) = (Tensor::randn(&[4, 4], F32, &device)?, Tensor::ones(&[4], F32, &device)?);
    let y = x.matmul(&x)?;
    let normalized = normalize(&y, 0, Some(&scale), None, 1e-5)?;
    for half in [&y, &normalized.output, &(y.relu()? * 0.5)?, &y.max(0)?] {
        assert_eq!(half.dtype(), Bf16);
    }
    let loss = cross_entropy(&y, &Tensor::arange(4, &device)?, None)?;
    for full in [normalized.variance, loss, y.softmax(1)?, y.norm(2, ..)?, (&y + &x)?] {
        assert_eq!(full.dtype(), F32);
    }
    let wide = x.to_dtype(F64)?;
    assert_eq!(wide.matmul(&wide)?.dtype(), F64);
    assert!(wide.matmul(&y).unwrap_err().to_string().contains("f64 and bf16 differ"));
    Ok(())
}

#[test]
fn a_full_precision_scope_and_its_gradients_give_the_bits_of_f32() -> Result<()> {
    let results = |precision| -> Result<_> {
        let device = cpu().precision(precision).open()?;
        let weight = Tensor::randn(&[5, 5], F32, &device)?.with_grad()?;
        let x = Tensor::randn(&[3, 5], Bf16, &device)?;
        let y = match precision {
            Precision::Bf16 => full_precision(|| linear(&x, &weight, None))?,
            _ => linear(&x.to_dtype(F32)?, &weight, None)?,
        };
        let gradients = y.square()?.sum(..)?.backward()?;
        Ok((y.dtype(), y.to_bytes()?, gradients.get(&weight).unwrap().to_bytes()?))
    };
    assert_eq!(results(Precision::Bf16)?, results(Precision::F32)?);
    Ok(())
}

#[test]
fn products_share_a_rounded_weight_until_it_changes_or_their_graph_goes() -> Result<()> {
    let device = Device::cpu().precision(Precision::Bf16).open()?;
    let weight = Parameter::new(Tensor::ones(&[64, 64], F32, &device)?)?;
    let x = Tensor::ones(&[2, 64], Bf16, &device)?.detach()?.with_grad()?;
    let (before, output_bytes, copy_bytes) = (device.memory().live, 2 * 64 * 2, 64 * 64 * 2);
    let outputs = [linear(&x, &weight.tensor(), None)?, x.matmul(&weight.tensor())?];
    assert_eq!(device.memory().live, before + 2 * output_bytes + copy_bytes);

    weight.assign(Tensor::full(&[], 2, F32, &device)?)?;
    assert_eq!(linear(&x, &weight.tensor(), None)?.to_vec::<f32>()?, [128.0; 128]);
    assert_eq!(outputs[0].to_vec::<f32>()?, [64.0; 128]);
    let stale = Backward::of(&outputs[0].sum(..)?).wanting([&x]).run();
    assert!(matches!(stale, Err(Error::ParameterChanged { .. })));
    drop(outputs);
    assert_eq!(device.memory().live, before);
    Ok(())
}

#[test]
fn a_custom_kernel_for_f32_takes_bf16() -> Result<()> {
    let x = Tensor::full(&[2], 256, Bf16, &cpu().open()?)?;
    let add_three = CustomKernel::new("add_three").output(x.dtype(), x.shape()).cpu(|call| {
        let (x, y) = (call.input::<f32>(0)?, call.output::<f32>(0)?);
        y.iter_mut().zip(x).for_each(|(y, x)| *y = x + 3.0);
        Ok(())
    });
    let [y] = add_three.run(&[&x])?;
    assert_eq!((y.dtype(), y.to_vec::<f32>()?), (Bf16, vec![260.0; 2]));
    Ok(())
}
