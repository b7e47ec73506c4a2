//! Optimizers, and whole programs, after several steps.

use gpu_nn::functional::linear;
use gpu_nn::{
    Adam, AdamW, CrossEntropyLoss, Embedding, Group, Layer, LeakyRelu, Linear, Lstm, Mode, Module,
    Optimizer, Parameter, RmsProp, Sequential, Sgd, Tanh, clip_grad_norm, clip_grad_value,
    mse_loss,
};
use gpu_tensor::{Gradients, Result, Tensor, no_grad};

use crate::harness::Case;

cases! { "fixtures/training.safetensors";
    sgd => |case| { optimize(case, Sgd::new) }
    sgd_dampened => |case| {
        optimize(case, |weights, rate| {
            Sgd::builder(rate).momentum(0.9).dampening(0.3).weight_decay(0.1).build(weights)
        })
    }
    sgd_nesterov => |case| {
        optimize(case, |weights, rate| {
            Sgd::builder(rate).momentum(0.8).nesterov(true).build(weights)
        })
    }
    adam => |case| { optimize(case, Adam::new) }
    adam_with_a_beta_of_zero => |case| {
        optimize(case, |weights, rate| {
            Adam::builder(rate).betas(0.0, 0.9).epsilon(1e-3).weight_decay(0.1).build(weights)
        })
    }
    adam_w => |case| { optimize(case, AdamW::new) }
    rms_prop => |case| { optimize(case, RmsProp::new) }
    rms_prop_with_momentum => |case| {
        optimize(case, |weights, rate| {
            RmsProp::builder(rate).momentum(0.5).weight_decay(0.1).build(weights)
        })
    }
    rms_prop_centered => |case| {
        optimize(case, |weights, rate| {
            RmsProp::builder(rate).alpha(0.9).epsilon(1e-3).momentum(0.5).centered(true).build(weights)
        })
    }
    accumulation_and_clipping => |case| { accumulate_and_clip(case) }
    truncated_backpropagation => |case| { train_on_padded_windows(case) }
    critic => |case| { train_critic(case) }
}

fn dense(case: &Case<'_>, inputs: usize, outputs: usize) -> Result<Linear> {
    Linear::builder(inputs, outputs).dtype(case.dtype).build(case.device)
}

fn small_net(case: &Case<'_>) -> Result<Sequential> {
    let net = Sequential::new().then(dense(case, 3, 4)?).then(Tanh).then(dense(case, 4, 2)?);
    case.load(&net)?;
    Ok(net)
}

fn batch_gradients(case: &Case<'_>, net: &Sequential, step: isize) -> Result<Gradients> {
    let (x, y) = (case.get("x")?.select(0, step)?, case.get("y")?.select(0, step)?);
    mse_loss(&net.forward(&x)?, &y)?.backward()
}

/// Two groups, a change of learning rate, and steps in which a bias has no gradient.
fn optimize<O: Optimizer>(
    case: &Case<'_>,
    make: impl Fn(Vec<Parameter>, f64) -> Result<O>,
) -> Result<()> {
    let net = small_net(case)?;
    let weights = net.parameters();
    let mut optimizer = make(weights[..2].to_vec(), 0.02)?;
    optimizer.add_group(Group::new(weights[2..].to_vec(), 0.01).weight_decay(0.3))?;
    for step in 0..6 {
        let mut gradients = batch_gradients(case, &net, step)?;
        match step {
            0 | 3 => drop(gradients.remove(&weights[1])),
            4 => optimizer.set_group_learning_rate(1, 0.03)?,
            _ => {}
        }
        optimizer.step(gradients)?;
    }
    case.expect_state("trained", net.named_state())?;

    let (counts, moments): (Vec<_>, _) =
        optimizer.named_state().into_iter().partition(|(name, _)| name.ends_with(".step"));
    for (name, count) in counts {
        assert_eq!(count.tensor().item::<i64>()?, if name == "1.step" { 4 } else { 6 }, "{name}");
    }
    case.expect_state("moments", moments)
}

fn accumulate_and_clip(case: &Case<'_>) -> Result<()> {
    let net = small_net(case)?;
    let mut sgd = Sgd::new(net.parameters(), 0.5)?;
    for (step, limit) in [(1, 0.2), (3, 100.0), (5, 0.2)] {
        let mut gradients = batch_gradients(case, &net, step - 1)?;
        gradients.add(batch_gradients(case, &net, step)?)?;
        gradients.scale(0.5)?;
        case.expect(&format!("norm/{step}"), &clip_grad_norm(&mut gradients, limit)?)?;
        clip_grad_value(&mut gradients, 0.05)?;
        sgd.step(gradients)?;
    }
    case.expect_state("trained", net.named_state())
}

#[derive(Module)]
struct LanguageModel {
    embedding: Embedding,
    lstm: Lstm,
    head: Linear,
}

fn train_on_padded_windows(case: &Case<'_>) -> Result<()> {
    let model = LanguageModel {
        embedding: Embedding::builder(6, 3)
            .padding_index(0)
            .dtype(case.dtype)
            .build(case.device)?,
        lstm: Lstm::builder(3, 4).layers(2).dtype(case.dtype).build(case.device)?,
        head: dense(case, 4, 6)?,
    };
    case.load(&model)?;
    let mut adam = Adam::new(model.parameters(), 0.01)?;

    let (inputs, targets, window) = (case.get("inputs")?, case.get("targets")?, 4);
    let mut state = None;
    for start in (0..12).step_by(window) {
        let left = [7usize, 12, 2].map(|length| length.saturating_sub(start).min(window));
        let x = model.embedding.forward(&inputs.narrow(0, start, window)?)?;
        let (output, last) = model.lstm.forward_padded(&x, &left, state.as_ref())?;
        state = Some(last.detach()?);
        let logits = model.head.forward(&output)?.transpose(1, 2)?;
        let targets = targets.narrow(0, start, window)?;
        let loss = CrossEntropyLoss::new().ignore_index(0).forward(&logits, &targets)?;
        case.expect(&format!("loss/{start}"), &loss)?;
        let mut gradients = loss.backward()?;
        clip_grad_norm(&mut gradients, 0.25)?;
        adam.step(gradients)?;
    }
    let state = state.unwrap();
    case.expect("last/h", &state.h)?;
    case.expect("last/c", &state.c)?;
    case.expect_state("trained", model.named_state())
}

/// A linear layer whose weight is divided by its largest singular value, as power iteration has it.
#[derive(Clone, Module)]
struct SpectralLinear {
    #[module(rename = "weight_orig")]
    weight: Parameter,
    bias: Parameter,
    #[module(rename = "weight_u")]
    u: Parameter,
    #[module(rename = "weight_v")]
    v: Parameter,
    mode: Mode,
}

impl SpectralLinear {
    fn new(Linear { weight, bias }: Linear) -> Result<Self> {
        let vector =
            |len| Parameter::buffer(Tensor::randn(&[len], weight.dtype(), &weight.device())?);
        let (u, v) = (vector(weight.shape()[0])?, vector(weight.shape()[1])?);
        Ok(Self { weight, bias: bias.unwrap(), u, v, mode: Mode::default() })
    }
}

impl Layer for SpectralLinear {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let weight = self.weight.tensor();
        if self.mode.is_training() {
            let unit = |vector: Tensor| &vector / vector.square()?.sum(..)?.sqrt();
            no_grad(|| {
                self.v.assign(unit(weight.t()?.matmul(&self.u.tensor())?)?)?;
                self.u.assign(unit(weight.matmul(&self.v.tensor())?)?)
            })?;
        }
        let sigma = self.u.tensor().matmul(&weight.matmul(&self.v.tensor())?)?;
        linear(input, &(weight / sigma)?, Some(&self.bias.tensor()))
    }
}

fn train_critic(case: &Case<'_>) -> Result<()> {
    let second = dense(case, 4, 4)?;
    let third = Linear { weight: second.weight.clone(), ..dense(case, 4, 4)? };
    let critic = Sequential::new()
        .then(SpectralLinear::new(dense(case, 3, 4)?)?)
        .then(LeakyRelu::new(0.2))
        .then(second)
        .then(Tanh)
        .then(third)
        .then(Tanh)
        .then(Linear { bias: None, ..dense(case, 4, 1)? });
    case.load(&critic)?;
    let mut optimizer = RmsProp::new(critic.parameters(), 0.01)?;

    for step in 0..4 {
        let score = |name| critic.forward(&case.get(name)?.select(0, step)?)?.mean(..);
        let loss = (score("fake")? - score("real"))?;
        case.expect(&format!("loss/{step}"), &loss)?;
        optimizer.step(loss.backward()?)?;
        for weight in critic.parameters() {
            let clipped = weight.tensor().clamp(-0.4, 0.4)?;
            weight.assign(clipped)?;
        }
    }
    case.expect_state("trained", critic.named_state())
}
