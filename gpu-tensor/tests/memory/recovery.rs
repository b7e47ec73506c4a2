//! Out of memory is a value, and nothing is lost.

use gpu_tensor::{Error, Generator, Update};

use super::*;

#[test]
fn the_error_names_the_request_and_who_holds_the_rest() -> Result<()> {
    let device = with_room(Device::cpu(), MIB);
    let (_held, holder) =
        (Parameter::new(Tensor::zeros(&[200 * KIB], DType::F32, &device)?)?, line!());
    let (lazy, asker) = (Tensor::ones(&[100 * KIB], DType::F32, &device)?, line!());
    let message = lazy.realize().unwrap_err().to_string();
    let expected = [
        "out of memory on cpu: asked for 400",
        &format!("recovery.rs:{asker} (ones)"),
        "nothing left to recompute",
        &format!("recovery.rs:{holder}"),
    ];
    assert!(expected.iter().all(|part| message.contains(part)), "{message}");
    Ok(())
}

#[test]
fn a_tensor_that_did_not_fit_is_still_good_once_there_is_room() -> Result<()> {
    let device = with_room(Device::cpu(), 6 * KIB);
    let blocker = randn(&[KIB], &device);
    let lazy = Tensor::ones(&[KIB], DType::F32, &device)?;
    assert!(lazy.realize().unwrap_err().is_out_of_memory());
    drop(blocker);
    assert_eq!(values(&lazy), [1.0; KIB]);
    Ok(())
}

#[test]
fn sizes_beyond_any_memory_are_errors() -> Result<()> {
    let device = cpu();
    assert!(
        Tensor::zeros(&[1 << 50], DType::F32, &device)?.realize().unwrap_err().is_out_of_memory()
    );
    assert!(matches!(
        Tensor::zeros(&[usize::MAX, 2], DType::F32, &device),
        Err(Error::Invalid { .. })
    ));
    assert!(floats(&[1.0], &device).expand(&[1 << 50])?.to_vec::<f32>().is_err());
    assert_eq!(live(&device), 0);
    Ok(())
}

#[test]
fn a_large_freed_buffer_can_be_had_again() -> Result<()> {
    let device = with_room(Device::cpu(), 10 * MIB);
    let large = || Tensor::ones(&[7 * MIB / 4], DType::F32, &device)?.detach();
    drop(large()?);
    let mut small: Vec<_> = (0..40).map(|_| randn(&[MIB / 16], &device)).collect();
    let kept: Vec<_> = small.drain(..).step_by(4).map(|tensor| (values(&tensor), tensor)).collect();
    large()?;
    assert!(kept.iter().all(|(before, tensor)| *before == values(tensor)));
    Ok(())
}

/// A step with dropout, a running statistic and two weights. Returns all that it changes.
fn noisy_step(device: Device, fail_after: Option<u64>) -> Result<Option<Vec<Vec<f32>>>> {
    let weights = [weight(8, &device)?, weight(8, &device)?];
    let (x, running) = (randn(&[4, 8], &device), Parameter::buffer(randn(&[8], &device))?);
    let step = || {
        device.attempt(|| {
            let hidden = recur(&x, &weights[0])?;
            running.assign((running.tensor() * 0.9)?.maximum(hidden.mean(0))?)?;
            let dropped = (hidden * Tensor::rand(&[4, 8], DType::F32, &device)?.lt(0.5))?;
            let mut gradients = recur(&dropped, &weights[1])?.sum(..)?.backward()?;
            let mut update = Update::new();
            for weight in &weights {
                update.assign(weight, (weight.tensor() - gradients.remove(weight).unwrap())?)?;
            }
            update.commit()
        })
    };
    // A failed step may leave a value on either side, or on both.
    let held = || if device.memory().host.is_some() { 0 } else { live(&device) };
    let baseline = held();
    device.fail_allocation(fail_after);
    match step() {
        Ok(()) if fail_after.is_some() => return Ok(None),
        Ok(()) => {}
        Err(error) => {
            assert!(error.is_out_of_memory(), "{error}");
            assert_eq!((held(), device.activity().recipes), (baseline, 0));
            step()?;
        }
    }
    let changed =
        weights.iter().chain([&running]).map(Parameter::tensor).chain([randn(&[2], &device)]);
    Ok(Some(changed.map(|tensor| values(&tensor)).collect()))
}

#[test]
fn a_retry_after_any_failed_allocation_equals_a_clean_run() -> Result<()> {
    let clean = noisy_step(cpu(), None)?.unwrap();
    let spilling = || with_room(Device::cpu().host_budget(ByteSize(MIB)), KIB);
    for open in [cpu, spilling] {
        let retry = |after| {
            let device = open();
            let changed = noisy_step(device.clone(), Some(after)).unwrap();
            assert_eq!((live(&device), on_host(&device).0), (0, 0));
            changed
        };
        let retries: Vec<_> = (0..).map_while(retry).collect();
        assert!(retries.len() > 8);
        assert!(retries.iter().all(|retry| *retry == clean));
    }
    Ok(())
}

#[test]
fn a_move_that_does_not_fit_moves_nothing() -> Result<()> {
    let (home, small) = (cpu(), with_room(Device::cpu(), 40 * KIB));
    let weights = [weight(64, &home)?, weight(64, &home)?, weight(64, &home)?];
    assert!(Parameter::move_all(&weights, &small).unwrap_err().is_out_of_memory());
    assert!(weights.iter().all(|weight| weight.device() == home));
    assert_eq!(live(&small), 0);

    let before = values(&weights[1].tensor());
    Parameter::move_all(&weights[..2], &small)?;
    assert_eq!((weights[1].device(), values(&weights[1].tensor())), (small, before));
    assert_eq!(live(&home), 16 * KIB);
    Ok(())
}

#[test]
fn a_draw_that_does_not_fit_leaves_the_generator_where_it_was() -> Result<()> {
    let device = with_room(Device::cpu().fusion(false), KIB);
    let (weights, before) = (floats(&[1.0, 2.0], &device), device.generator().state());
    let draws = [
        weights.multinomial(KIB),
        Tensor::randperm(KIB, &device),
        Tensor::randint(0..9, &[KIB], &device),
        Tensor::randn(&[KIB], DType::F32, &device),
    ];
    assert!(draws.into_iter().all(|draw| draw.unwrap_err().is_out_of_memory()));
    assert_eq!(device.generator().state(), before);
    Ok(())
}

#[test]
fn an_attempt_takes_time_in_proportion_to_the_buffers_and_generators_that_it_changes() -> Result<()>
{
    let device = Device::dry_run().open()?;
    let parts = (0..30_000)
        .map(|seed| Ok((Parameter::buffer(randn(&[1], &device))?, Generator::new(seed))));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let step = || -> Result<_> {
        let start = std::time::Instant::now();
        for (buffer, generator) in &parts {
            buffer.assign(generator.rand(&[1], DType::F32, &device)?)?;
        }
        Ok(start.elapsed())
    };
    // The least of a few, since other tests share the machine.
    let [plain, attempted] = [false, true].map(|attempts| {
        (0..3).map(|_| if attempts { device.attempt(step) } else { step() }.unwrap()).min().unwrap()
    });
    assert!(attempted < 5 * plain, "{attempted:?} against {plain:?}");
    Ok(())
}
