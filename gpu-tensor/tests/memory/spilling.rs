//! With a host budget any value can leave the card, and few bytes cross the link.

use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_tensor::{Error, Update, no_grad};

use super::*;

const SIDE: usize = 128;
const WEIGHT_BYTES: usize = SIDE * SIDE * 4;

fn spilling(device: DeviceBuilder, card: usize) -> Device {
    with_room(device.host_budget(ByteSize(64 * MIB)), card)
}

fn weights(count: usize, device: &Device) -> Result<Vec<Parameter>> {
    (0..count).map(|_| weight(SIDE, device)).collect()
}

fn step(weights: &[Parameter], x: &Tensor) -> Result<()> {
    let mut gradients =
        weights.iter().try_fold(x.clone(), |x, w| recur(&x, w))?.mean(..)?.backward()?;
    let mut update = Update::new();
    for weight in weights {
        update.assign(weight, (weight.tensor() - gradients.remove(weight).unwrap())?)?;
    }
    update.commit()
}

fn trained(device: &Device) -> Result<Vec<Vec<u8>>> {
    let (weights, x) = (weights(20, device)?, randn(&[4, SIDE], device));
    (0..3).try_for_each(|_| step(&weights, &x))?;
    weights.iter().map(|weight| weight.tensor().to_bytes()).collect()
}

/// The bytes that cross while `work` runs.
fn crossed_by(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<[usize; 2]> {
    let before = crossed(device);
    work()?;
    Ok([0, 1].map(|way| (crossed(device)[way] - before[way]) as usize))
}

fn assert_large_models_and_operands_work(builder: DeviceBuilder) -> Result<()> {
    let (free, small) = (builder.clone().open()?, spilling(builder, 4 * WEIGHT_BYTES));
    assert!(trained(&small)? == trained(&free)?);
    assert!(on_host(&small).1 > 30 * WEIGHT_BYTES);

    let beyond_the_card = |device: &Device| {
        let large = randn(&[64, SIDE, SIDE], device);
        let changed = (large.sin()? + large.select(0, 3))?.detach()?;
        Ok::<_, Error>([changed.sum(0)?.to_bytes()?, changed.to_bytes()?])
    };
    assert!(beyond_the_card(&small)? == beyond_the_card(&free)?);
    assert_eq!((live(&small), on_host(&small).0), (0, 0));
    small.trim()?;
    assert_eq!(small.memory().host.unwrap().reserved, 0);
    Ok(())
}

#[test]
fn a_model_or_an_operand_can_be_larger_than_the_budget() -> Result<()> {
    assert_large_models_and_operands_work(Device::cpu())
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_a_model_or_an_operand_can_be_larger_than_the_budget() -> Result<()> {
    assert_large_models_and_operands_work(Device::cuda(0))?;
    assert_large_models_and_operands_work(Device::cuda(0).link_stress(7))
}

#[test]
fn with_room_on_the_card_the_host_is_never_touched() -> Result<()> {
    let device = spilling(Device::cpu(), 64 * WEIGHT_BYTES);
    trained(&device)?;
    assert_eq!((crossed(&device), device.memory().host.unwrap().reserved), ([0, 0], 0));
    Ok(())
}

#[test]
fn of_weights_that_are_read_in_a_cycle_those_that_fit_stay() -> Result<()> {
    let device = spilling(Device::dry_run(), 16 * WEIGHT_BYTES);
    let (weights, x) = (weights(20, &device)?, randn(&[1, SIDE], &device));
    let pass = || no_grad(|| weights.iter().try_fold(x.clone(), |x, w| recur(&x, w))?.realize());
    (0..3).try_for_each(|_| pass())?;
    let [up, down] = crossed_by(&device, pass)?;
    assert!(up <= 7 * WEIGHT_BYTES && down == 0, "{up} up and {down} down");
    Ok(())
}

#[test]
fn a_table_on_the_host_gives_only_the_rows_that_are_asked_for() -> Result<()> {
    let device = spilling(Device::cpu(), WEIGHT_BYTES);
    let numbers = Vec::from_iter((0..64 * SIDE * SIDE).map(|at| (at / SIDE) as f32));
    let table = Tensor::from_slice(&numbers, &[64 * SIDE, SIDE], &device)?;
    let rows = Tensor::from_slice(&[5000i64, 2], &[2], &device)?;
    let crossed = crossed_by(&device, || {
        assert_eq!(values(&table.index_select(0, &rows)?.mean(1)?), [5000.0, 2.0]);
        Ok(())
    })?;
    assert!(crossed[0] <= 4 * KIB && crossed[1] == 0, "{crossed:?}");
    Ok(())
}

#[test]
fn running_out_says_what_the_host_could_do() -> Result<()> {
    let refusal = |host: usize, work: &dyn Fn(&Device) -> Result<()>| {
        let device = Device::cpu().budget(ByteSize(4 * WEIGHT_BYTES)).host_budget(ByteSize(host));
        let device = device.open().unwrap();
        let error = work(&device).unwrap_err();
        assert!(error.is_out_of_memory() && (live(&device), on_host(&device).0) == (0, 0));
        error.to_string()
    };
    let train = |device: &Device| trained(device).map(drop);
    let multiply = |device: &Device| {
        let large = randn(&[4 * SIDE, 4 * SIDE], device);
        large.matmul(&large)?.realize()
    };
    for (message, expected) in [
        (refusal(0, &train), "there is no host budget: one of 1.0 MiB"),
        (refusal(8 * WEIGHT_BYTES, &train), "out of memory on the host of cpu"),
        (refusal(8 * MIB, &multiply), "needs all of its operands on the card"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
    Ok(())
}

#[test]
fn a_host_budget_beyond_the_machine_is_refused_but_can_be_planned_for() {
    let device = Device::cpu().host_budget(ByteSize(1 << 44));
    let refusal = device.clone().open().unwrap_err().to_string();
    assert!(refusal.contains("that this process can have"), "{refusal}");
    assert_eq!(device.dry().open().unwrap().memory().host.unwrap().budget, 1 << 44);
}

#[test]
fn an_upload_that_is_read_piece_by_piece_is_still_all_or_nothing() -> Result<()> {
    let device = spilling(Device::cpu(), 2 * WEIGHT_BYTES);
    let (weights, reads) = (weights(6, &device)?, AtomicUsize::new(0));
    let write = |short_read: usize| {
        let read = || {
            let is_short = reads.fetch_add(1, Ordering::Relaxed) == short_read;
            Ok::<_, Error>(vec![0; WEIGHT_BYTES - usize::from(is_short)])
        };
        let mut update = Update::new();
        weights.iter().try_for_each(|weight| update.upload_with(weight, &read))?;
        update.commit()
    };
    let zeroed = || weights.iter().filter(|it| values(&it.tensor()) == [0.0; SIDE * SIDE]).count();
    assert!(matches!(write(5), Err(Error::Invalid { .. })) && zeroed() == 0);
    write(usize::MAX)?;
    assert_eq!(zeroed(), 6);
    Ok(())
}
