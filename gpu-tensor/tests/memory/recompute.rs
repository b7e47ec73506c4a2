//! Over budget, activations are dropped and rebuilt, and the results are the same.

use gpu_tensor::Error;

use super::*;

const STATE_BYTES: usize = 16 * 16 * 4;

/// The bits of the gradient of a recurrence of `steps` steps.
fn scan(device: &Device, steps: usize) -> Result<Vec<u8>> {
    let w = weight(16, device)?;
    let pushed = randn(&[16, 16], device);
    let last =
        (0..steps).try_fold(pushed.clone(), |state, _| recur(&(state * 0.5)?, &w)? + &pushed)?;
    last.sum(..)?.backward()?.get(&w).unwrap().to_bytes()
}

#[test]
fn a_scan_of_any_length_fits_one_budget() -> Result<()> {
    for steps in [100, 1000, 10_000] {
        let device = with_room(Device::cpu(), 128 * STATE_BYTES);
        assert_eq!(scan(&device, steps)?, scan(&cpu(), steps)?);
        assert!(device.activity().evictions > 0);
        assert_eq!((live(&device), device.activity().recipes), (0, 0));
    }
    Ok(())
}

#[test]
fn the_dry_run_makes_the_same_choices() -> Result<()> {
    let [real, dry] = [Device::cpu(), Device::dry_run()].map(|builder| {
        let device = with_room(builder, 40 * STATE_BYTES);
        scan(&device, 300).unwrap();
        let activity = device.activity();
        (peak(&device), activity.evictions, activity.recomputed_ops, activity.allocations)
    });
    assert_eq!(real, dry);
    Ok(())
}

#[test]
fn without_recomputation_the_error_says_so() {
    let error =
        scan(&with_room(Device::cpu().recompute(false), 40 * STATE_BYTES), 100).unwrap_err();
    assert!(
        error.is_out_of_memory() && error.to_string().contains("recomputation is off"),
        "{error}"
    );
}

#[test]
fn thrashing_ends_in_an_error_that_says_so() {
    let device = with_room(Device::cpu().max_recompute(0.5), 42 * STATE_BYTES);
    let error = scan(&device, 2000).unwrap_err();
    assert!(
        error.is_out_of_memory() && error.to_string().contains("0.5 times the step's own work"),
        "{error}"
    );
    assert_eq!((live(&device), device.activity().recipes), (0, 0));
    scan(&device, 4).unwrap();
}

/// The bits of the loss, the gradients and the next random draw of a residual model with dropout.
fn residual(device: &Device) -> Result<Vec<Vec<u8>>> {
    let weights = (0..24).map(|_| weight(16, device)).collect::<Result<Vec<_>>>()?;
    let output = weights.iter().try_fold(randn(&[128, 16], device), |x, weight| {
        let keep = Tensor::rand(x.shape(), DType::F32, device)?.lt(0.8)?;
        (recur(&x, weight)? * keep) + &x
    })?;
    let loss = output.square()?.mean(..)?;
    drop(output);
    let gradients = loss.backward()?;
    let all = weights.iter().map(|weight| gradients.get(weight).unwrap().clone());
    all.chain([loss, randn(&[4], device)]).map(|tensor| tensor.to_bytes()).collect()
}

#[test]
fn every_budget_well_above_the_floor_works_and_gives_the_same_bits() -> Result<()> {
    let free = cpu();
    let expected = residual(&free)?;
    let mut floor = None;
    for budget in (48 * KIB..peak(&free)).step_by(3 * KIB) {
        let device = with_room(Device::cpu(), budget);
        match residual(&device) {
            Ok(bits) => {
                assert_eq!(bits, expected, "at {budget}");
                floor.get_or_insert(budget);
            }
            Err(error) => assert!(
                error.is_out_of_memory() && floor.is_none_or(|floor| budget < floor * 3 / 2),
                "{error}"
            ),
        }
        assert!(peak(&device) <= budget);
        assert_eq!(live(&device), 0);
    }
    assert!(floor.unwrap() < peak(&free) / 3);
    Ok(())
}

#[test]
fn with_room_to_spare_recomputation_costs_no_memory() -> Result<()> {
    let [on, off] =
        [true, false].map(|recompute| Device::cpu().recompute(recompute).open().unwrap());
    for device in [&on, &off] {
        // The input is dropped once it has been read, and only a recipe could keep it.
        let w = weight(128, device)?;
        let mut x = (randn(&[256, 128], device) + w.tensor().select(0, 0))?.exp()?;
        for _ in 0..4 {
            x = recur(&x, &w)?;
        }
        x.sum(..)?.backward()?;
    }
    assert_eq!(peak(&on), peak(&off));
    assert_eq!(on.activity().recomputed_ops, 0);
    Ok(())
}

#[test]
fn summing_detached_losses_is_flat() -> Result<()> {
    let device = cpu();
    let (w, x) = (weight(8, &device)?, randn(&[4, 8], &device));
    let mut total = Tensor::zeros(&[], DType::F32, &device)?;
    let mut highest = [(0, 0); 2];
    for step in 0..10_000 {
        total = (total + recur(&x, &w)?.sum(..)?.detach())?;
        let highest = &mut highest[usize::from(step >= 100)];
        *highest = (highest.0.max(live(&device)), highest.1.max(device.activity().recipes));
    }
    assert!(highest[1].0 <= highest[0].0 && highest[1].1 <= highest[0].1, "{highest:?}");
    Ok(())
}

#[test]
fn summing_tracked_losses_stays_in_the_budget_and_ends_at_the_line() -> Result<()> {
    let device = with_room(Device::cpu().max_graph_ops(5000), 64 * KIB);
    let (w, x) = (weight(8, &device)?, randn(&[4, 8], &device));
    let step = |total: Tensor, _| total + fused::linear(&x, &w.tensor(), None)?.tanh()?.sum(..)?;
    let line = line!() - 1;
    let error = (0..10_000).try_fold(Tensor::zeros(&[], DType::F32, &device)?, step).unwrap_err();
    assert!(
        matches!(error, Error::GraphTooLarge { site, limit: 5000, .. } if site.line() == line),
        "{error}"
    );
    assert!(device.activity().evictions > 0);
    recur(&x, &w)?.sum(..)?.backward().map(drop)
}

#[test]
fn a_carried_state_is_flat_if_detached_or_untracked_and_else_recoverable() -> Result<()> {
    let device = with_room(Device::cpu().max_graph_ops(1000), 32 * KIB);
    let w = weight(16, &device)?;
    let carry = |next: &dyn Fn(&Tensor) -> Result<Tensor>| {
        (0..5000).try_fold(randn(&[16, 16], &device), |state, _| next(&state))?;
        assert!(peak(&device) <= 4 * STATE_BYTES);
        Ok::<_, Error>(())
    };
    carry(&|state| recur(state, &w)?.detach())?;
    carry(&|state| gpu_tensor::no_grad(|| recur(state, &w)))?;
    assert!(matches!(carry(&|state| recur(state, &w)), Err(Error::GraphTooLarge { .. })));
    assert_eq!((live(&device), device.activity().recipes), (STATE_BYTES, 0));
    Ok(())
}

#[test]
fn an_evicted_tensor_keeps_its_value_when_its_weight_changes() -> Result<()> {
    for rows in [2, 64] {
        let device = cpu();
        let (w, x) = (weight(16, &device)?, randn(&[rows, 16], &device));
        let baseline = live(&device);
        let y = recur(&recur(&x, &w)?, &w)?;
        let before = values(&y);
        device.set_budget(Some(ByteSize(baseline)))?;
        device.set_budget(None)?;
        w.assign((w.tensor() * 2.0)?)?;
        assert_eq!(values(&y), before);
        drop(y);
        assert_eq!(live(&device), baseline);
    }
    Ok(())
}

#[test]
fn an_evicted_output_is_rebuilt_rather_than_every_weight_copied() -> Result<()> {
    let device = cpu();
    let weights = (0..16).map(|_| weight(16, &device)).collect::<Result<Vec<_>>>()?;
    let x = randn(&[32, 16], &device);
    let baseline = live(&device);
    let y = weights.iter().try_fold(x.clone(), |x, weight| recur(&x, weight))?;
    let before = values(&y);
    device.set_budget(Some(ByteSize(baseline)))?;
    device.set_budget(Some(ByteSize(baseline + 6 * STATE_BYTES)))?;
    let mut update = gpu_tensor::Update::new();
    weights.iter().try_for_each(|weight| update.assign(weight, weight.tensor().zeros_like()?))?;
    let untracked = gpu_tensor::no_grad(|| y.t())?;
    drop(y);
    update.commit()?;
    assert_eq!(values(&untracked.t()?), before);
    Ok(())
}

#[test]
fn small_steps_do_not_shrink_the_allowance_for_rebuilding_a_large_one() -> Result<()> {
    let device = with_room(Device::cpu(), 8 * STATE_BYTES);
    let (w, other) = (weight(16, &device)?, Parameter::new(floats(&[1.0], &device))?);
    let y = (0..200).try_fold(randn(&[16, 16], &device), |state, _| recur(&state, &w))?;
    let before = values(&y);
    for _ in 0..2 {
        other.assign(randn(&[1], &device))?;
    }
    drop(Tensor::from_slice(&[0u8; 5 * STATE_BYTES], &[5 * STATE_BYTES], &device)?);
    assert_eq!(values(&y), before);
    Ok(())
}
