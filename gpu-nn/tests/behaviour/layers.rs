//! Initialisation, randomness, cost and refusals.

use gpu_nn::functional::{RecurrentOptions, RecurrentWeights, dropout, embedding, gru_cell, lstm};
use gpu_nn::{
    CrossEntropyLoss, Dropout, Embedding, Gru, HuberLoss, Linear, Lstm, LstmCell, LstmState,
    Module, Sequential, Sgd, Tanh, binary_cross_entropy, binary_cross_entropy_with_logits,
    cross_entropy, huber_loss, l1_loss, mse_loss,
};
use gpu_tensor::{ByteSize, DType, Device, Error, Gradients, Purpose, Result, Tensor};

use crate::{assert_refused, cpu, ones, snapshot, values};

fn gradients_of(module: &impl Module, gradients: &Gradients) -> Vec<Vec<f32>> {
    module.parameters().iter().map(|weight| values(gradients.get(weight).unwrap())).collect()
}

#[test]
fn weights_start_as_pytorchs_do() -> Result<()> {
    let device = cpu();
    let fills = |module: &dyn Module, bound: f32| {
        module.parameters().iter().all(|weight| {
            let weight = values(&weight.tensor());
            let reaches = |sign: f32| weight.iter().any(|value| sign * value > 0.9 * bound);
            reaches(1.0) && reaches(-1.0) && weight.iter().all(|value| value.abs() <= bound)
        })
    };
    assert!(fills(&Linear::new(16, 400, &device)?, 0.25));
    assert!(fills(&Lstm::new(4, 64, &device)?, 0.125));

    let table = Embedding::builder(100, 100).padding_index(7).build(&device)?.weight.tensor();
    assert_eq!(values(&table.select(0, 7)?), [0.0; 100]);
    assert!((table.square()?.mean(..)?.item::<f32>()? - 0.99).abs() < 0.05);
    Ok(())
}

#[test]
fn out_of_memory_in_a_constructor_names_the_layer_and_the_line() -> Result<()> {
    let device = Device::cpu().budget(ByteSize(1 << 20)).open()?;
    let (error, line) = (Linear::new(1024, 1024, &device).unwrap_err(), line!());
    assert!(error.to_string().contains(&format!("at {}:{line} (Linear::new)", file!())), "{error}");
    assert_refused(Lstm::new(8, 1024, &device), "(Lstm::new)");
    assert_refused(Embedding::new(1024, 1024, &device), "(Embedding::new)");
    assert_eq!(device.memory().live, device.memory().workspace);

    let _layer = Linear::builder(64, 64).bias(false).build(&device)?;
    assert_eq!(device.memory().live_for(Purpose::Parameters), 64 * 64 * 4);
    Ok(())
}

#[test]
fn dropout_keeps_the_mean_and_masks_the_gradient_alike() -> Result<()> {
    let x = ones(&[10_000], &cpu()).with_grad()?;
    let y = dropout(&x, 0.75)?;
    let output = values(&y);
    assert!(output.iter().all(|&value| value == 0.0 || value == 4.0));
    assert!((output.iter().sum::<f32>() / 10_000.0 - 1.0).abs() < 0.06);
    assert_eq!(values(y.sum(..)?.backward()?.get(&x).unwrap()), output);
    assert_ne!(values(&dropout(&x, 0.75)?), output);
    Ok(())
}

#[test]
fn recurrent_dropout_acts_between_layers_and_only_in_training() -> Result<()> {
    let device = cpu();
    let x = ones(&[3, 2, 2], &device);
    for (layers, is_random) in [(1, false), (2, true)] {
        let lstm = Lstm::builder(2, 8).layers(layers).dropout(0.5).build(&device)?;
        let output = || values(&lstm.forward(&x, None).unwrap().0);
        assert_eq!(output() != output(), is_random);
        assert!(!output().contains(&0.0));
        lstm.set_training(false);
        assert_eq!(output(), output());
    }
    Ok(())
}

#[test]
fn recomputing_spans_and_masks_changes_no_bit() -> Result<()> {
    let run = |budget: Option<usize>| -> Result<_> {
        let device = cpu();
        device.set_budget(budget.map(ByteSize))?;
        let lstm = Lstm::builder(4, 16).layers(2).dropout(0.3).build(&device)?;
        let x = Tensor::randn(&[512, 4, 4], DType::F32, &device)?;
        let loss = lstm.forward(&x, None)?.0.square()?.mean(..)?;
        let results = (gradients_of(&lstm, &loss.backward()?), device.generator().state());
        Ok((results, device.memory().peak_live, device.activity().recomputed_ops))
    };
    let (free, peak, _) = run(None)?;
    let (tight, _, recomputed) = run(Some(peak / 2))?;
    assert!(recomputed > 0);
    assert_eq!(free, tight);
    Ok(())
}

#[test]
fn padding_reaches_nothing_even_when_it_is_nan() -> Result<()> {
    let device = cpu();
    let lstm = Lstm::builder(1, 2).bidirectional(true).build(&device)?;
    let run = |padding: f32| -> Result<_> {
        let x = Tensor::from_slice(
            &[1.0, padding, 2.0, padding, padding, padding],
            &[3, 2, 1],
            &device,
        )?;
        let (output, LstmState { h, c }) = lstm.forward_padded(&x, &[2, 0], None)?;
        let results = [&output, &h, &c].map(values);
        Ok((results, gradients_of(&lstm, &(output.sum(..)? + c.sum(..))?.backward()?)))
    };
    assert_eq!(run(f32::NAN)?, run(0.0)?);
    Ok(())
}

#[test]
fn a_sequence_of_one_step_costs_what_the_cell_costs() -> Result<()> {
    let device = Device::dry_run().open()?;
    let (lstm, cell) = (Lstm::new(8, 16, &device)?, LstmCell::new(8, 16, &device)?);
    let x = ones(&[1, 4, 8], &device).detach()?;
    let cost = |step: &dyn Fn(Option<&LstmState>) -> Result<LstmState>| -> Result<_> {
        let (before, mut state) = (device.activity(), None);
        for _ in 0..10 {
            state = Some(step(state.as_ref())?);
        }
        state.unwrap().h.sum(..)?.backward()?.realize()?;
        let after = device.activity();
        Ok((after.launches - before.launches, after.allocations - before.allocations))
    };
    let of_cell = cost(&|state| cell.forward(&x.squeeze(0)?, state))?;
    assert_eq!(cost(&|state| Ok(lstm.forward(&x, state)?.1))?, of_cell);
    Ok(())
}

#[test]
fn a_detached_state_does_not_hold_the_sequence() -> Result<()> {
    let device = cpu();
    let lstm = Lstm::new(8, 16, &device)?;
    let before = device.memory().live;
    let _state = lstm.forward(&ones(&[40, 4, 8], &device), None)?.1.detach()?;
    assert_eq!(device.memory().live - before, 2 * 4 * 16 * 4);
    Ok(())
}

#[test]
fn the_loss_functions_take_the_mean() -> Result<()> {
    let device = cpu();
    let (x, y) = (Tensor::from_slice(&[0f32, 4.0], &[2], &device)?, ones(&[2], &device));
    let losses = [mse_loss, l1_loss, huber_loss].map(|loss| values(&loss(&x, &y).unwrap())[0]);
    assert_eq!(losses, [5.0, 2.0, 1.5]);
    let (of_logits, of_sigmoid) =
        (binary_cross_entropy_with_logits(&x, &y)?, binary_cross_entropy(&x.sigmoid()?, &y)?);
    assert!((of_logits - of_sigmoid)?.item::<f32>()?.abs() < 1e-6);
    Ok(())
}

#[test]
fn a_masked_class_with_no_probability_costs_nothing() -> Result<()> {
    let device = cpu();
    let row = |values: [f32; 3]| Tensor::from_slice(&values, &[1, 3], &device);
    let (logits, targets) =
        (row([0.0, f32::NEG_INFINITY, 0.0])?.with_grad()?, row([0.5, 0.0, 0.5])?);
    let losses =
        [cross_entropy(&logits, &targets)?, gpu_nn::kl_div(&logits.log_softmax(1)?, &targets)?];
    for (loss, expected) in losses.iter().zip([2f32.ln(), 0.0]) {
        assert!((values(loss)[0] - expected).abs() < 1e-6);
        assert_eq!(values(loss.backward()?.get(&logits).unwrap()), [0.0; 3]);
    }
    Ok(())
}

#[test]
fn binary_cross_entropy_is_finite_when_it_is_sure() -> Result<()> {
    let device = cpu();
    let p = Tensor::from_slice(&[0f32, 1.0, 0.0, 1.0], &[4], &device)?.with_grad()?;
    let loss =
        binary_cross_entropy(&p, &Tensor::from_slice(&[0f32, 1.0, 1.0, 0.0], &[4], &device)?)?;
    assert_eq!(values(&loss), [50.0]);
    assert_eq!(values(loss.backward()?.get(&p).unwrap()), [0.0, 0.0, -2.5e11, 2.5e11]);
    Ok(())
}

#[test]
fn a_bad_index_or_label_is_reported_with_its_line_and_changes_nothing() -> Result<()> {
    let device = cpu();
    let table = Embedding::new(3, 3, &device)?;
    let (mut sgd, before) = (Sgd::new(table.parameters(), 0.1)?, snapshot(table.named_state()));
    let index = |index: i64| Tensor::from_slice(&[index, 0], &[2], &device);
    for (input, label, op) in [(3, 0, "Embedding::forward"), (0, -100, "cross_entropy")] {
        sgd.step(cross_entropy(&table.forward(&index(input)?)?, &index(label)?)?.backward()?)?;
        let reported = device.synchronize();
        assert!(matches!(reported, Err(Error::BadData { .. })));
        assert_refused(reported, op);
        assert_eq!(snapshot(table.named_state()), before);
    }
    Ok(())
}

#[test]
fn bad_options_are_refused() {
    let device = cpu();
    assert_refused(Linear::builder(2, 2).dtype(DType::I64).build(&device), "floats");
    assert_refused(Embedding::builder(2, 2).padding_index(2).build(&device), "padding index 2");
    assert_refused(Dropout::new(f64::NAN), "from 0 to 1");
    assert_refused(Lstm::builder(2, 2).layers(0).build(&device), "one layer");
    assert_refused(Lstm::builder(2, 2).dropout(1.5).build(&device), "from 0 to 1");
    assert_refused(LstmCell::new(2, 0, &device), "one hidden unit");
    assert_refused(Gru::new(2, usize::MAX, &device), "too many elements");
}

#[test]
fn inputs_that_do_not_fit_are_refused() -> Result<()> {
    let device = cpu();
    let x = |shape: &[usize]| ones(shape, &device);
    let net = Sequential::new().then(Tanh).then(Linear::new(3, 2, &device)?);
    assert_refused(net.forward(&x(&[5, 4])), "[5, 4] does not suit the weight [2, 3]");
    assert_refused(embedding(&x(&[2]), &x(&[2, 2]), None), "must be integers");
    assert_refused(Embedding::new(2, 2, &device)?.forward(&x(&[2])), "Embedding::forward at");

    let (layer, gru) = (Lstm::new(3, 2, &device)?, Gru::new(3, 2, &device)?);
    let (sequence, state) = (x(&[5, 4, 3]), LstmState { h: x(&[4, 2]), c: x(&[4, 2]) });
    assert_refused(layer.forward(&x(&[4, 3]), None), "[steps, batch, features]");
    assert_refused(layer.forward(&x(&[0, 4, 3]), None), "a step or more");
    assert_refused(layer.forward(&x(&[40, 4, 7]), None), "[40, 4, 7] does not suit");
    assert_refused(layer.forward(&sequence, Some(&state)), "[1, 4, 2], not [4, 2]");
    assert_refused(layer.forward_padded(&sequence, &[5], None), "1 lengths for 4 sequences");
    assert_refused(gru.forward_padded(&sequence, &[1, 6, 1, 1], None), "a length is 6");
    assert_refused(lstm(&sequence, None, None, &[], RecurrentOptions::new()), "sets of weights");
    let weights = RecurrentWeights { weight_ih: x(&[2, 3]), weight_hh: x(&[2, 2]), biases: None };
    assert_refused(gru_cell(&x(&[4, 3]), None, &weights), "weight_ih must be f32 [6, 3]");

    let labels = Tensor::zeros(&[4], DType::I64, &device)?;
    assert_refused(mse_loss(&x(&[4, 1]), &x(&[4])), "[4, 1], but the target is [4]");
    assert_refused(HuberLoss::new().delta(0.0).forward(&x(&[4]), &x(&[4])), "delta");
    assert_refused(cross_entropy(&x(&[3, 4]), &labels), "not [3, 4] and [4]");
    assert_refused(cross_entropy(&x(&[4, 1, 3]), &labels.unsqueeze(1)?), "flatten the axes");
    let loss = CrossEntropyLoss::new();
    assert_refused(loss.clone().weight(x(&[2])).forward(&x(&[4, 3]), &labels), "must be f32 [3]");
    assert_refused(loss.label_smoothing(2.0).forward(&x(&[4, 3]), &labels), "from 0 to 1");
    Ok(())
}
