//! Batches with no examples, or with none that counts.

use gpu_nn::*;
use gpu_tensor::{DType, Device, DeviceBuilder, Precision, Result, Tensor};

use crate::{snapshot, values};

/// The output is as for two examples but for its first axis, the gradients are zeros, and no
/// buffer changes.
#[track_caller]
fn assert_passes(
    module: &impl Module,
    example: &[usize],
    device: &Device,
    forward: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let input = |len| Tensor::randn(&[&[len], example].concat(), DType::F32, device)?.with_grad();
    let shape = forward(&input(2)?)?.shape().to_vec();
    for is_training in [true, false] {
        module.set_training(is_training);
        let before = snapshot(module.named_state());
        let output = forward(&input(0)?)?;
        assert_eq!(output.shape(), [&[0], &shape[1..]].concat());
        let loss = mse_loss(&output, &output.zeros_like()?)?;
        let gradients = loss.backward()?;
        assert_eq!(values(&loss), [0.0]);
        for weight in module.parameters() {
            let gradient = values(gradients.get(&weight).unwrap());
            assert!(gradient.iter().all(|&value| value == 0.0), "{weight}: {gradient:?}");
        }
        assert_eq!(snapshot(module.named_state()), before);
    }
    Ok(())
}

/// After pytorch#12013.
fn every_layer_passes(builder: DeviceBuilder) -> Result<()> {
    for precision in [Precision::F32, Precision::Bf16] {
        let device = &builder.clone().precision(precision).guard_bytes(true).open()?;
        macro_rules! layers {
            ($($example:expr => [$($layer:expr),* $(,)?])*) => {$($(
                let layer = $layer;
                assert_passes(&layer, $example, device, |x| layer.forward(x))?;
            )*)*};
        }
        layers! {
            &[4] => [
                Linear::new(4, 3, device)?,
                BatchNorm1d::new(4, device)?,
                BatchNorm1d::builder(4).cumulative().build(device)?,
                BatchNorm1d::builder(4).track_running_stats(false).build(device)?,
                LayerNorm::new(&[4], device)?,
                Dropout::new(0.5)?,
                Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh,
            ]
            &[4, 6] => [
                Linear::new(6, 3, device)?,
                Conv1d::new(4, 2, 3, device)?,
                ConvTranspose1d::new(4, 2, 3, device)?,
                BatchNorm1d::new(4, device)?,
                GroupNorm::new(2, 4, device)?,
                MaxPool1d::new(2), AvgPool1d::new(2),
                AdaptiveMaxPool1d::new(4), AdaptiveAvgPool1d::new(4),
            ]
            &[4, 6, 5] => [
                Conv2d::builder(4, 8, 3).padding(1).groups(2).build(device)?,
                Conv2d::new(4, 64, 1, device)?,
                ConvTranspose2d::new(4, 2, 3, device)?,
                BatchNorm2d::new(4, device)?,
                GroupNorm::new(2, 4, device)?,
                LayerNorm::new(&[6, 5], device)?,
                MaxPool2d::new(2), AvgPool2d::new(2),
                AdaptiveMaxPool2d::new(4), AdaptiveAvgPool2d::new(1),
                Flatten::new(1, -1),
            ]
        }
        let table = Embedding::new(5, 3, device)?;
        let indices = |x: &Tensor| x.zeros_like()?.to_dtype(DType::I64);
        assert_passes(&table, &[2], device, |x| table.forward(&indices(x)?))?;
        let lstm =
            Lstm::builder(4, 3).layers(2).bidirectional(true).batch_first(true).build(device)?;
        assert_passes(&lstm, &[5, 4], device, |x| Ok(lstm.forward(x, None)?.0))?;
        let gru =
            Gru::builder(4, 3).layers(2).bidirectional(true).batch_first(true).build(device)?;
        assert_passes(&gru, &[5, 4], device, |x| Ok(gru.forward(x, None)?.0))?;
        let cell = LstmCell::new(4, 3, device)?;
        assert_passes(&cell, &[4], device, |x| Ok(cell.forward(x, None)?.h))?;
        let cell = GruCell::new(4, 3, device)?;
        assert_passes(&cell, &[4], device, |x| cell.forward(x, None))?;
        device.check_guards()?;
    }
    Ok(())
}

#[test]
fn a_batch_of_no_examples_passes_through_every_layer() -> Result<()> {
    every_layer_passes(Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn a_batch_of_no_examples_passes_through_every_layer_on_a_gpu() -> Result<()> {
    every_layer_passes(Device::cuda(0))
}

/// After pytorch#70348.
fn nothing_counts(device: &Device) -> Result<()> {
    let ignoring = CrossEntropyLoss::new().ignore_index(-100);
    let weights = Tensor::from_slice(&[0f32, 2.0, 1.0], &[3], device)?;
    for (loss, targets) in [
        (ignoring.clone(), &[-100i64, -100][..]),
        (ignoring.clone().label_smoothing(0.1).weight(weights.clone()), &[-100, -100]),
        (ignoring.clone().weight(weights), &[0, -100]),
        (ignoring.label_smoothing(0.1), &[]),
        (CrossEntropyLoss::new(), &[]),
    ] {
        for dtype in [DType::F32, DType::Bf16] {
            let logits = Tensor::randn(&[targets.len(), 3], dtype, device)?.with_grad()?;
            let targets = Tensor::from_slice(targets, &[targets.len()], device)?;
            let mean = loss.forward(&logits, &targets)?;
            assert_eq!(values(mean.backward()?.get(&logits).unwrap()), vec![0.0; logits.len()]);
            assert_eq!(values(&mean), [0.0]);
            assert_eq!(values(&loss.sum_and_count(&logits, &targets)?.1), [0.0]);
        }
    }
    Ok(())
}

#[test]
fn a_batch_in_which_no_target_counts_has_a_loss_and_a_gradient_of_zero() -> Result<()> {
    nothing_counts(&crate::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn a_batch_in_which_no_target_counts_has_no_loss_on_a_gpu() -> Result<()> {
    nothing_counts(&Device::cuda(0).open()?)
}

#[test]
fn an_ignored_row_that_is_masked_whole_has_no_gradient_with_smoothing_either() -> Result<()> {
    let device = crate::cpu();
    let logits = Tensor::full(&[1, 3], f64::NEG_INFINITY, DType::F32, &device)?.with_grad()?;
    let loss = CrossEntropyLoss::new().ignore_index(-100).label_smoothing(0.1);
    let loss = loss.forward(&logits, &Tensor::from_slice(&[-100i64], &[1], &device)?)?;
    assert_eq!(loss.backward()?.get(&logits).unwrap().to_vec::<f32>()?, [0.0; 3]);
    Ok(())
}

#[test]
fn an_lstm_takes_an_input_of_no_features_for_one_of_zeros() -> Result<()> {
    let device = &crate::cpu();
    let weight_hh = Tensor::randn(&[8, 2], DType::F32, device)?.with_grad()?;
    let bias = Tensor::randn(&[8], DType::F32, device)?;
    let results = |features| -> Result<_> {
        let weights = [functional::RecurrentWeights {
            weight_ih: Tensor::ones(&[8, features], DType::F32, device)?.with_grad()?,
            weight_hh: weight_hh.clone(),
            biases: Some([bias.clone(), bias.clone()]),
        }];
        let input = Tensor::zeros(&[40, 3, features], DType::F32, device)?;
        let (output, _) = functional::lstm(&input, None, None, &weights, Default::default())?;
        let gradients = output.sum(..)?.backward()?;
        Ok([values(&output), values(gradients.get(&weight_hh).unwrap())])
    };
    assert_eq!(results(0)?, results(1)?);
    Ok(())
}
