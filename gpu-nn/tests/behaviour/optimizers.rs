//! The memory, atomicity and bookkeeping of a step.

use gpu_nn::{
    Adam, AdamW, Dropout, Group, Linear, Module, Optimizer, Parameter, RmsProp, Sequential, Sgd,
    Tanh, clip_grad_norm, clip_grad_value, cross_entropy,
};
use gpu_tensor::{
    ByteSize, DType, Device, Error, Gradients, Purpose, Result, Role, Tensor, Update,
};

use crate::{assert_refused, cpu, names, ones, snapshot, values, weight};

/// The gradient of each weight is 1 everywhere, and is stored.
fn unit_gradients(weights: &[Parameter]) -> Result<Gradients> {
    let mut gradients = Gradients::new();
    for weight in weights {
        gradients.insert(weight, weight.tensor().full_like(1)?)?;
    }
    gradients.realize()?;
    Ok(gradients)
}

fn steps_with_no_free_memory(device: &Device) -> Result<()> {
    // More weights than one pass over the step counts takes.
    let weights: Vec<_> = (0..20).map(|_| weight(&[1.0; 1000], device)).collect();
    let mut adam = Adam::new(weights.clone(), 0.25)?;
    let gradients = [unit_gradients(&weights)?, unit_gradients(&weights)?];
    device.set_budget(Some(ByteSize(device.memory().live)))?;
    let allocations = device.activity().allocations;
    gradients.into_iter().try_for_each(|gradients| adam.step(gradients))?;
    assert_eq!(device.activity().allocations, allocations);

    let weights = weights.iter().flat_map(|weight| values(&weight.tensor()));
    assert!(weights.into_iter().all(|value| (value - 0.5).abs() < 1e-6));
    let mut counts = adam.named_state();
    counts.retain(|(name, _)| name.ends_with("step"));
    assert_eq!(snapshot(counts), [[2.0]; 20]);
    Ok(())
}

#[test]
fn an_adam_step_on_stored_gradients_allocates_nothing() -> Result<()> {
    steps_with_no_free_memory(&cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn an_adam_step_on_stored_gradients_allocates_nothing_on_a_gpu() -> Result<()> {
    steps_with_no_free_memory(&Device::cuda(0).open()?)
}

#[test]
fn a_gradient_that_is_a_recipe_is_never_stored() -> Result<()> {
    let device = cpu();
    let weight = weight(&[3.0; 4096], &device);
    let mut sgd = Sgd::builder(0.25).momentum(0.9).build([weight.clone()])?;
    let before = device.memory().live;
    device.reset_peak();
    let gradients = weight.tensor().square()?.sum(..)?.backward()?;
    sgd.step(gradients)?;
    assert!(device.memory().peak_live - before < 4096, "{}", device.memory());
    assert_eq!(values(&weight.tensor()), [1.5; 4096]);
    Ok(())
}

#[test]
fn clipping_reads_nothing_back_stores_no_copy_and_counts_a_tied_weight_once() -> Result<()> {
    let device = cpu();
    let weight = weight(&[0.0; 4096], &device);
    let tied = [weight.clone(), weight.clone()];
    let (mut sgd, mut gradients) = (Sgd::new(tied.clone(), 1.0)?, unit_gradients(&tied)?);
    let before = device.memory().live;
    device.reset_peak();
    let norm = clip_grad_norm(&mut gradients, 32.0)?;
    clip_grad_value(&mut gradients, 0.75)?;
    sgd.step(gradients)?;
    assert!(device.reads().is_empty());
    assert!(device.memory().peak_live - before < 4096);
    assert_eq!((values(&norm), values(&weight.tensor())), (vec![64.0], vec![-0.5; 4096]));
    Ok(())
}

#[test]
fn state_is_allocated_at_construction_or_not_at_all() -> Result<()> {
    let device = cpu();
    let (first, second) = (weight(&[0.0; 64], &device), weight(&[0.0; 64], &device));
    let state_bytes = || device.memory().live_for(Purpose::OptimizerState);
    let mut adam = Adam::new([first], 0.1)?;
    assert_eq!(state_bytes(), 3 * 256);

    device.fail_allocation(Some(2));
    assert_refused(adam.add_group(Group::new([second.clone()], 0.1)), "(Adam::add_group)");
    assert_eq!((state_bytes(), adam.groups().len()), (3 * 256, 1));
    adam.add_group(Group::new([second], 0.2))?;
    let expected = ["0.step", "0.exp_avg", "0.exp_avg_sq", "1.step", "1.exp_avg", "1.exp_avg_sq"];
    assert_eq!(names(adam.named_state()), expected);
    adam.set_learning_rate(0.5)?;
    assert!(adam.groups().iter().all(|group| group.learning_rate == 0.5));
    Ok(())
}

#[test]
fn a_weight_with_no_gradient_or_a_frozen_one_is_skipped() -> Result<()> {
    let device = cpu();
    let weights = [(); 3].map(|()| weight(&[1.0], &device));
    let mut adam = AdamW::builder(0.5).weight_decay(1.0).build(weights.clone())?;
    let gradients = unit_gradients(&weights[1..])?;
    weights[1].set_frozen(true);
    adam.step(gradients)?;
    let after = snapshot(weights.named_state()).concat();
    assert!(after[..2] == [1.0, 1.0] && after[2].abs() < 1e-6, "{after:?}");
    assert_eq!(snapshot(adam.named_state())[..7].concat(), [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]);

    let foreign = unit_gradients(&[weight(&[1.0], &device)])?;
    assert_refused(adam.step(foreign), "none of its parameters has a gradient");
    Ok(())
}

#[test]
fn two_optimizers_share_one_backward_pass() -> Result<()> {
    let device = cpu();
    let (a, b) = (weight(&[2.0], &device), weight(&[3.0], &device));
    let mut gradients = (a.tensor() * b.tensor())?.sum(..)?.backward()?;
    Sgd::new([a.clone()], 1.0)?.step(gradients.split_off([&a]))?;
    Sgd::new([b.clone()], 1.0)?.step(gradients)?;
    assert_eq!(snapshot([a, b].named_state()), [[-1.0], [1.0]]);
    Ok(())
}

#[test]
fn a_step_that_bad_data_suppressed_is_not_counted() -> Result<()> {
    let device = cpu();
    let layer = Linear::new(2, 2, &device)?;
    let mut adam = Adam::new(layer.parameters(), 0.1)?;
    let labels = Tensor::from_slice(&[0i64, 2], &[2], &device)?;
    adam.step(cross_entropy(&layer.forward(&ones(&[2, 2], &device))?, &labels)?.backward()?)?;
    assert!(matches!(device.synchronize(), Err(Error::BadData { .. })));
    assert!(snapshot(adam.named_state()).concat().iter().all(|&value| value == 0.0));
    Ok(())
}

#[test]
fn a_step_that_fails_anywhere_changes_nothing_and_its_retry_is_a_clean_run() -> Result<()> {
    let run = |failing: Option<u64>| -> Result<_> {
        let device = Device::cpu().threads(1).recompute(false).open()?;
        let net = Sequential::new().then(Linear::new(3, 4, &device)?).then(Tanh);
        let net = net.then(Dropout::new(0.5)?).then(Linear::new(4, 2, &device)?);
        let mut adam = Adam::new(net.parameters(), 0.1)?;
        let state = [net.named_state(), adam.named_state()].concat();
        // Holding the weights makes the update itself allocate.
        let _held: Vec<_> = net.parameters().iter().map(Parameter::tensor).collect();
        let before = (snapshot(state.clone()), device.memory().live);
        let mut step = || {
            let loss = net.forward(&ones(&[5, 3], &device))?.square()?.mean(..)?;
            adam.step(loss.backward()?)
        };
        device.fail_allocation(failing);
        let failed = device.attempt(&mut step).is_err();
        device.fail_allocation(None);
        if failed {
            assert_eq!((snapshot(state.clone()), device.memory().live), before);
            step()?;
        }
        Ok((failed == failing.is_some()).then(|| snapshot(state)))
    };
    let clean = run(None)?.unwrap();
    let retries: Vec<_> = (0..).map_while(|after| run(Some(after)).unwrap()).collect();
    assert!(retries.len() > 8 && retries.iter().all(|retry| *retry == clean));
    Ok(())
}

fn state_follows_to(away: &Device) -> Result<()> {
    let home = cpu();
    let weights = [weight(&[1.0], &home)];
    let mut sgd = Sgd::builder(1.0).momentum(0.5).dampening(0.5).build(weights.clone())?;
    sgd.step(unit_gradients(&weights)?)?;
    weights.to_device(away)?;
    sgd.step(unit_gradients(&weights)?)?;
    assert_eq!(values(&weights[0].tensor()), [-1.0]);
    assert_eq!(home.memory().live, home.memory().workspace);

    sgd.to_device(&home)?;
    assert_eq!(away.memory().live_for(Purpose::OptimizerState), 0);
    Ok(())
}

#[test]
fn state_follows_a_model_to_another_device() -> Result<()> {
    state_follows_to(&cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn state_follows_a_model_to_a_gpu() -> Result<()> {
    state_follows_to(&Device::cuda(0).open()?)
}

#[test]
fn one_optimizer_steps_weights_of_any_type_shape_and_device() -> Result<()> {
    let (here, there) = (cpu(), cpu());
    let new = |shape: &[usize], dtype, device| Parameter::new(Tensor::ones(shape, dtype, device)?);
    let weights = [
        new(&[], DType::F32, &here)?,
        new(&[1], DType::F64, &there)?,
        new(&[0], DType::F32, &here)?,
    ];
    Adam::new(weights.clone(), 0.5)?.step(unit_gradients(&weights)?)?;
    let after = snapshot(weights.named_state()).concat();
    assert!(after.len() == 2 && after.iter().all(|value| (value - 0.5).abs() < 1e-6), "{after:?}");
    Ok(())
}

#[test]
fn bad_settings_are_refused() -> Result<()> {
    let device = cpu();
    let first = weight(&[1.0], &device);
    let one = || [first.clone()];
    assert_refused(Adam::new([], 0.1), "no parameters");
    assert_refused(Adam::new(one(), f64::NAN), "learning rate");
    assert_refused(Adam::builder(0.1).betas(0.9, 1.0).build(one()), "less than 1");
    assert_refused(AdamW::builder(0.1).weight_decay(-1.0).build(one()), "weight decay");
    assert_refused(Sgd::builder(0.1).nesterov(true).build(one()), "needs momentum");
    assert_refused(RmsProp::builder(0.1).alpha(2.0).build(one()), "alpha");
    assert_refused(Sgd::new([Parameter::buffer(ones(&[], &device))?], 0.1), "not a weight");
    assert_refused(clip_grad_norm(&mut unit_gradients(&one())?, -1.0), "0 or more");

    let optimizer: &mut dyn Optimizer = &mut Sgd::new(one(), 0.1)?;
    assert_refused(optimizer.add_group(Group::new(one(), 0.1)), "in a group already");
    assert_refused(optimizer.set_group_learning_rate(1, 0.1), "no group 1");
    assert_refused(optimizer.set_learning_rate(-0.1), "learning rate");
    Ok(())
}

#[derive(Default)]
struct Adagrad {
    groups: Vec<Group>,
    sums: Vec<Parameter>,
}

impl Optimizer for Adagrad {
    fn step(&mut self, mut gradients: Gradients) -> Result<()> {
        let (mut update, mut sums) = (Update::new(), self.sums.iter());
        for group in &self.groups {
            for (weight, sum) in group.parameters.iter().zip(&mut sums) {
                let Some(gradient) = gradients.remove(weight) else { continue };
                let total = (sum.tensor() + gradient.square())?;
                let change = (gradient * group.learning_rate)? / total.sqrt();
                update.assign(weight, (weight.tensor() - change)?)?;
                update.assign(sum, total)?;
            }
        }
        update.commit()
    }

    fn groups(&self) -> &[Group] {
        &self.groups
    }

    fn add_group(&mut self, group: Group) -> Result<()> {
        for weight in &group.parameters {
            self.sums
                .push(Parameter::with_role(weight.tensor().zeros_like()?, Role::OptimizerState)?);
        }
        self.groups.push(group);
        Ok(())
    }

    fn set_group_learning_rate(&mut self, group: usize, learning_rate: f64) -> Result<()> {
        self.groups[group].learning_rate = learning_rate;
        Ok(())
    }

    fn named_state(&self) -> Vec<(String, Parameter)> {
        self.sums.named_state()
    }
}

#[test]
fn users_can_write_an_optimizer() -> Result<()> {
    let weights = [weight(&[1.0], &cpu())];
    let mut adagrad = Adagrad::default();
    adagrad.add_group(Group::new(weights.clone(), 0.1))?;
    adagrad.set_learning_rate(0.25)?;
    adagrad.step((weights[0].tensor() * 2.0)?.sum(..)?.backward()?)?;
    assert_eq!(snapshot([weights.named_state(), adagrad.named_state()].concat()), [[0.75], [4.0]]);
    Ok(())
}
