//! Modelled time follows precision, the bytes that are really touched, and moves.

use gpu_tensor::Precision;

use super::*;

fn seconds(device: DeviceBuilder, work: impl Fn(&Device) -> Result<()>) -> f64 {
    let device = device.open().unwrap();
    work(&device).unwrap();
    device.activity().modelled_seconds
}

#[test]
fn large_products_take_about_what_an_h100_does_at_each_precision() {
    // Its measured rates for squares of 4096, in TFLOP/s.
    for (precision, rate) in
        [(Precision::F32, 52.0), (Precision::Tf32, 361.0), (Precision::Bf16, 700.0)]
    {
        let modelled = seconds(Device::dry_run().precision(precision), |device| {
            let w = weight(4096, device)?.tensor().detach()?;
            let w = if precision == Precision::Bf16 { w.to_dtype(DType::Bf16)? } else { w };
            (0..100).try_fold(w.clone(), |x, _| x.matmul(&w)).map(drop)
        });
        let ratio = modelled / (100.0 * 2.0 * 4096f64.powi(3) / (rate * 1e12));
        assert!((0.8..1.25).contains(&ratio), "{precision}: {ratio}");
    }
}

#[test]
fn the_gradient_of_one_row_costs_one_row() {
    let [short, long] = [1000, 10_000].map(|rows| {
        seconds(Device::dry_run(), |device| {
            let x = Parameter::new(randn(&[rows, 4096], device))?.tensor().tanh()?;
            let scan = |h: Tensor, row| (h * x.select(0, row as isize))?.tanh();
            (0..rows).try_fold(randn(&[4096], device), scan)?.sum(..)?.backward()?.realize()
        })
    });
    assert!(long < 11.0 * short, "{short} and {long}");
}

#[test]
fn a_look_up_costs_the_rows_that_it_reads() -> Result<()> {
    let [small, large] = [1000, 1_000_000].map(|entries| {
        let device = Device::dry_run().open()?;
        let (table, rows) =
            (randn(&[entries, 64], &device), Tensor::from_slice(&[0i64; 100], &[100], &device)?);
        let before = device.activity().modelled_seconds;
        table.index_select(0, &rows)?;
        Ok::<_, gpu_tensor::Error>(device.activity().modelled_seconds - before)
    });
    assert!((small? - large?).abs() < 1e-9);
    Ok(())
}

#[test]
fn a_steady_slowdown_counts_moves_with_nothing_recomputed() -> Result<()> {
    let device = with_room(Device::dry_run(), 66 * MIB);
    let w = weight(4, &device)?;
    for step in 0..3 {
        assert_eq!(device.activity().steady_slowdown, None, "{step}");
        let mut blocks: Vec<_> = (0..16).map(|_| Some(randn(&[MIB], &device))).collect();
        blocks.iter_mut().step_by(2).for_each(|block| *block = None);
        drop((randn(&[8 * MIB], &device), blocks));
        w.assign((w.tensor() * 0.5)?)?;
    }
    let activity = device.activity();
    assert!(activity.recomputed_ops == 0 && activity.moved_seconds > 0.0);
    assert!(activity.steady_slowdown.unwrap() > 1.1, "{activity:?}");
    Ok(())
}
