//! Unchanged models in mixed precision.

use gpu_nn::functional::{RecurrentOptions, RecurrentWeights, gru};
use gpu_nn::{
    Adam, BatchNorm1d, Conv1d, ConvTranspose1d, CrossEntropyLoss, Dropout, Embedding, Gelu,
    GroupNorm, Gru, LayerNorm, Linear, Lstm, Module, Sequential, binary_cross_entropy_with_logits,
    cross_entropy, huber_loss, mse_loss,
};
use gpu_tensor::{Backward, DType, Device, Precision, Result, Tensor};

use crate::{ones, values};

fn open(precision: Precision) -> Result<Device> {
    Device::cpu().threads(1).precision(precision).open()
}

/// Every kind of loss, and then the gradients of their sum with a penalty on the input's gradient.
fn results(precision: Precision) -> Result<Vec<Tensor>> {
    let device = &open(precision)?;
    let body = Sequential::new()
        .then(Conv1d::builder(3, 8, 3).bias(false).build(device)?)
        .then(BatchNorm1d::new(8, device)?)
        .then(Gelu)
        .then(ConvTranspose1d::new(8, 8, 3, device)?)
        .then(GroupNorm::new(2, 8, device)?)
        .then(Dropout::new(0.2)?)
        .then(Linear::new(10, 10, device)?)
        .then(LayerNorm::new(&[10], device)?);
    let (gru, lstm) = (Gru::new(10, 8, device)?, Lstm::new(8, 8, device)?);
    let head = Linear::new(8, 4, device)?;

    let input = Tensor::randn(&[5, 3, 10], DType::F32, device)?.with_grad()?;
    let features = body.forward(&input)?;
    let (hidden, _) = gru.forward_padded(&features, &[5, 4, 3, 2, 1, 5, 5, 5], None)?;
    let (output, state) = lstm.forward(&hidden, None)?;
    let logits = head.forward(&output)?.flatten(0, 1)?;
    for activation in [&features, &hidden, &output, &state.h, &logits] {
        assert_eq!(activation.dtype() == DType::Bf16, precision == Precision::Bf16);
    }

    let classes = Tensor::randint(0..4, &[40], device)?;
    let targets = classes.one_hot(4, logits.dtype())?;
    let smoothed = CrossEntropyLoss::new().weight(ones(&[4], device)).label_smoothing(0.1);
    let mut results = vec![
        smoothed.forward(&logits, &classes)?,
        mse_loss(&logits, &targets)?,
        huber_loss(&logits, &targets)?,
        binary_cross_entropy_with_logits(&logits, &targets)?,
    ];
    let total = Tensor::stack(&results, 0)?.sum(..)?;
    let slopes = Backward::of(&total).wanting([&input]).record(true).run()?;
    let gradients = (total + slopes.get(&input).unwrap().norm(2, ..))?.backward()?;
    let weights = [body.parameters(), gru.parameters(), lstm.parameters(), head.parameters()];
    results.extend(weights.concat().iter().map(|weight| gradients.get(weight).unwrap().clone()));
    results.push(state.c);
    body.set_training(false);
    results.push(body.forward(&input)?.var(.., 0)?);
    Ok(results)
}

#[test]
fn losses_and_gradients_are_f32_and_close_to_those_of_full_precision() -> Result<()> {
    let (mixed, full) = (results(Precision::Bf16)?, results(Precision::F32)?);
    assert_eq!(mixed.len(), full.len());
    for (number, (mixed, full)) in mixed.iter().zip(&full).enumerate() {
        assert_eq!(mixed.dtype(), DType::F32, "{number}");
        let error = (values(mixed).iter().zip(values(full)))
            .map(|(mixed, full)| (mixed - full).powi(2))
            .sum::<f32>();
        let share = error.sqrt() / full.norm(2, ..)?.item::<f32>()?;
        assert!(share < 0.03, "{number}: {share}");
    }
    Ok(())
}

#[test]
fn a_language_model_ends_within_3_percent_of_its_f32_loss() -> Result<()> {
    let final_loss = |precision| -> Result<f32> {
        let device = &open(precision)?;
        let text = (0..)
            .flat_map(|n: u32| format!("{n} squared is {}. ", n * n).into_bytes())
            .map(i64::from);
        let text = Tensor::from_slice(&text.take(21 * 24).collect::<Vec<_>>(), &[24, 21], device)?;
        let (input, targets) = (text.narrow(1, 0, 20)?.t()?, text.narrow(1, 1, 20)?.t()?);
        let (embedding, lstm) = (Embedding::new(128, 16, device)?, Lstm::new(16, 32, device)?);
        let head = Linear::new(32, 128, device)?;
        let weights = [embedding.parameters(), lstm.parameters(), head.parameters()].concat();
        let (mut adam, mut last) = (Adam::new(weights, 0.01)?, f32::NAN);
        for _ in 0..40 {
            let logits = head.forward(&lstm.forward(&embedding.forward(&input)?, None)?.0)?;
            let loss = cross_entropy(&logits.flatten(0, 1)?, &targets.flatten(0, 1)?)?;
            adam.step(loss.backward()?)?;
            last = loss.item()?;
        }
        Ok(last)
    };
    let (mixed, full) = (final_loss(Precision::Bf16)?, final_loss(Precision::F32)?);
    assert!(full < 2.5 && mixed != full && (mixed / full - 1.0).abs() < 0.03, "{mixed}, {full}");
    Ok(())
}

/// A GRU's outputs and final state from an input of `features`, with the input's side and the state's side in these
/// types. Then the gradient of `weight_hh`.
fn gru_results(device: &Device, features: usize, [of_x, of_h]: [DType; 2]) -> Result<[Tensor; 3]> {
    let draw = |shape: &[usize], dtype| {
        Tensor::randn(shape, DType::F32, device)?.to_dtype(dtype)?.with_grad()
    };
    let (h, weight_hh) = (draw(&[1, 3, 2], of_h)?, draw(&[6, 2], of_h)?);
    let biases = Some([draw(&[6], of_x)?, draw(&[6], of_h)?]);
    let x = Tensor::zeros(&[40, 3, features], of_x, device)?;
    let weights = [RecurrentWeights { weight_ih: draw(&[6, features], of_x)?, weight_hh, biases }];
    let (output, h) = gru(&x, None, Some(&h), &weights, RecurrentOptions::new())?;
    let gradients = output.sum(..)?.backward()?;
    Ok([output, h, gradients.get(&weights[0].weight_hh).unwrap().clone()])
}

fn odd_grus_agree(open: impl Fn() -> Result<Device>) -> Result<()> {
    let expected = gru_results(&open()?, 4, [DType::F64; 2])?;
    for (features, of_h) in [(4, DType::F64), (0, DType::F64), (0, DType::F32)] {
        let results = gru_results(&open()?, features, [DType::F32, of_h])?;
        assert_eq!(results.each_ref().map(Tensor::dtype), [DType::F32, of_h, of_h]);
        for (result, expected) in results.iter().zip(&expected) {
            let (result, expected) = (values(result), values(expected));
            let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-4 * b.abs().max(1.0);
            assert!(result.iter().zip(&expected).all(is_near), "{result:?}, {expected:?}");
        }
    }
    Ok(())
}

#[test]
fn a_gru_takes_an_f64_state_beside_f32_inputs_and_inputs_of_no_features() -> Result<()> {
    odd_grus_agree(|| open(Precision::F32))
}

#[test]
#[ignore = "needs a GPU"]
fn a_gru_takes_an_f64_state_and_inputs_of_no_features_on_a_gpu() -> Result<()> {
    odd_grus_agree(|| Device::cuda(0).open())
}
