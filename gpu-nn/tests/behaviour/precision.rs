//! Unchanged models in mixed precision.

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
