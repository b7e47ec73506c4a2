//! Temporaries that never exist, and laziness that stays bounded.

use super::*;

/// The launches and allocations of `work`.
fn cost<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> (u64, u64) {
    let before = device.activity();
    work().unwrap();
    let after = device.activity();
    (after.launches - before.launches, after.allocations - before.allocations)
}

#[test]
fn a_chain_with_views_and_broadcasts_is_one_kernel() {
    let device = cpu();
    let (x, row) = (randn(&[32, 48], &device), randn(&[48], &device));
    let chain =
        || ((&x * &row)?.relu()?.t()?.narrow(0, 8, 16)? + 1.0)?.to_dtype(DType::F64)?.sqrt();
    assert_eq!(cost(&device, || chain()?.realize()), (1, 1));
    assert_eq!(cost(&device, || chain()?.sum(0)), (1, 1));
}

#[test]
fn a_result_takes_the_block_of_an_input_that_nothing_else_reads() -> Result<()> {
    let device = cpu();
    let (x, kept) = (randn(&[KIB], &device), randn(&[KIB], &device));
    let expected: Vec<f32> =
        values(&x).iter().zip(values(&kept)).map(|(x, kept)| 2.0 * x + kept).collect();
    let y = ((x * 2.0)? + &kept)?;
    assert_eq!(cost(&device, || y.realize()), (1, 0));
    assert_eq!(values(&y), expected);

    // Read in another order, it cannot be overwritten.
    let square = randn(&[32, 32], &device);
    let symmetric = (&square + square.t())?;
    drop(square);
    assert_eq!(cost(&device, || symmetric.realize()), (1, 1));
    Ok(())
}

#[test]
fn a_running_total_holds_no_more_than_it_would_eagerly() -> Result<()> {
    let [lazy, eager] = [true, false].map(|fusion| {
        let device = Device::cpu().fusion(fusion).open().unwrap();
        let zeros = Tensor::zeros(&[16 * KIB], DType::F32, &device).unwrap();
        let total =
            (0..100).try_fold(zeros, |total, _| total + randn(&[16 * KIB], &device)).unwrap();
        (values(&total), peak(&device))
    });
    assert_eq!(lazy.0, eager.0);
    assert!(lazy.1 <= eager.1);
    Ok(())
}

#[test]
fn a_small_lazy_view_lets_a_large_input_go() -> Result<()> {
    let device = cpu();
    let corner = (randn(&[MIB], &device).narrow(0, 0, 4)? + 1.0)?;
    let _next = randn(&[MIB], &device);
    assert!(peak(&device) < 5 * MIB);
    corner.realize()
}

#[test]
fn a_costly_recipe_is_stored_for_its_second_reader() -> Result<()> {
    let device = cpu();
    let x = randn(&[KIB], &device);
    let (costly, cheap) = (x.sin()?.exp()?.tanh()?.erf()?, (&x + 1.0)?);
    assert_eq!(cost(&device, || (0..4).try_for_each(|_| cheap.sum(..).map(drop))), (4, 4));
    assert_eq!(cost(&device, || (0..4).try_for_each(|_| costly.sum(..).map(drop))), (5, 5));
    Ok(())
}

#[test]
fn an_outer_product_gradient_reaches_its_update_without_being_stored() -> Result<()> {
    let device = cpu();
    let (a, b, x) = (weight(256, &device)?, weight(256, &device)?, randn(&[256], &device));
    let baseline = live(&device);
    device.reset_peak();
    let error = (a.tensor() + b.tensor() * 0.5)?.matmul(&x)?.square()?.sum(..)?;
    let loss = (error + b.tensor().abs()?.sum(..)? * 1e-3)?;
    let mut gradients = loss.backward()?;
    let mut update = gpu_tensor::Update::new();
    for weight in [&a, &b] {
        update.assign(weight, (weight.tensor() - gradients.remove(weight).unwrap() * 0.1)?)?;
    }
    update.commit()?;
    assert!(peak(&device) < baseline + 16 * KIB, "{}", device.memory());
    Ok(())
}

#[test]
fn a_shared_weights_gradient_is_summed_in_one_block() -> Result<()> {
    let device = cpu();
    let w = weight(256, &device)?;
    let last = (0..8).try_fold(randn(&[2, 256], &device), |state, _| recur(&state, &w))?;
    last.sum(..)?.backward()?.realize()?;
    assert!(peak(&device) < 2 * 256 * KIB + 64 * KIB);
    Ok(())
}

#[test]
fn a_store_that_only_saves_memory_never_fails_another_request() -> Result<()> {
    let device = with_room(Device::cpu(), 1100 * KIB);
    let narrow = Tensor::ones(&[125 * KIB], DType::F64, &device)?.detach()?.to_dtype(DType::F32)?;
    assert_eq!(values(&floats(&[1.0], &device)), [1.0]);
    assert_eq!(values(&narrow.sum(..)?), [128_000.0]);
    Ok(())
}
