//! The samplers. Seeds are fixed, and each bound is one that a sound sampler passes 999 times in 1,000.

use gpu_tensor::DType::{F32, F64};
use gpu_tensor::{Device, Generator, Result, Tensor};

use crate::array::{Array, Tolerance, differences};
use crate::runner::{cpu, gpu};

const COUNT: usize = 100_000;

fn values(tensor: Result<Tensor>) -> Vec<f64> {
    Array::read(&tensor.unwrap()).unwrap().values
}

/// Kolmogorov and Smirnov's test.
fn assert_distributed(mut samples: Vec<f64>, cumulative: impl Fn(f64) -> f64) {
    samples.sort_by(f64::total_cmp);
    let count = samples.len() as f64;
    let gaps =
        samples.iter().zip(0..).map(|(&x, below)| (cumulative(x) - f64::from(below) / count).abs());
    let statistic = gaps.fold(0.0, f64::max) * count.sqrt();
    assert!(statistic < 1.95, "the distribution is off by {statistic}");
}

/// Pearson's test, of whole numbers that should come up in proportion to `weights`.
fn assert_proportional(samples: &[f64], weights: &[f64]) {
    let mut counts = vec![0.0; weights.len()];
    samples.iter().for_each(|&sample| counts[sample as usize] += 1.0);
    let scale = samples.len() as f64 / weights.iter().sum::<f64>();
    let (possible, impossible): (Vec<_>, Vec<_>) =
        counts.iter().zip(weights).partition(|(_, weight)| **weight > 0.0);
    assert!(impossible.iter().all(|(count, _)| **count == 0.0), "a weight of 0 was drawn");
    let statistic: f64 = possible
        .iter()
        .map(|&(count, weight)| (count - weight * scale).powi(2) / (weight * scale))
        .sum();
    // Wilson and Hilferty's approximation of the quantile.
    let freedom = possible.len() as f64 - 1.0;
    let spread = 2.0 / (9.0 * freedom);
    let bound = freedom * (1.0 - spread + 3.09 * spread.sqrt()).powi(3);
    assert!(statistic < bound, "{counts:?} do not follow {weights:?}");
}

#[test]
fn rand_is_uniform_and_randn_is_normal() -> Result<()> {
    let device = cpu().open()?;
    for dtype in [F32, F64] {
        let uniform = values(Tensor::rand(&[COUNT], dtype, &device));
        assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
        assert_distributed(uniform, |x| x);
        let normal = values(Tensor::randn(&[COUNT], dtype, &device));
        assert!(normal.iter().all(|x| x.abs() < 6.0));
        assert_distributed(normal, |x| 0.5 + 0.5 * libm::erf(x / 2f64.sqrt()));
    }
    Ok(())
}

#[test]
fn neighbours_successive_draws_and_seeds_are_uncorrelated() -> Result<()> {
    let device = cpu().open()?;
    let (one, other) = (Generator::new(1), Generator::new(2));
    let [first, second, third] =
        [&one, &one, &other].map(|source| values(source.randn(&[COUNT], F64, &device)));
    for partner in [&first[1..], &first[4..], &second, &second[1..], &third] {
        let score =
            first.iter().zip(partner).map(|(a, b)| a * b).sum::<f64>() / (COUNT as f64).sqrt();
        assert!(score.abs() < 3.3, "the correlation is {score} standard errors");
    }
    Ok(())
}

#[test]
fn multinomial_follows_each_rows_weights() -> Result<()> {
    let weights = [1.0, 0.0, 5.0, 0.25, 2.0, 0.0, 3e-3, 1e-3, 1e-3, 0.0];
    let rows = Tensor::from_slice(&weights, &[2, 5], &cpu().open()?)?;
    for dtype in [F32, F64] {
        let drawn = values(rows.to_dtype(dtype)?.multinomial(COUNT / 4));
        drawn
            .chunks(COUNT / 4)
            .zip(weights.chunks(5))
            .for_each(|(row, weights)| assert_proportional(row, weights));
    }
    Ok(())
}

#[test]
fn randint_is_uniform_over_small_and_vast_ranges() -> Result<()> {
    let device = cpu().open()?;
    assert_proportional(&values(Tensor::randint(-3..4, &[COUNT], &device)? + 3), &[1.0; 7]);
    let vast = Tensor::randint(0..i64::MAX, &[COUNT], &device)?;
    assert_proportional(&values(vast.remainder(16)), &[1.0; 16]);
    assert_distributed(values(Ok(vast)), |x| x / i64::MAX as f64);
    Ok(())
}

#[test]
fn randperm_gives_every_order_equally_often() -> Result<()> {
    let device = Device::cpu().threads(1).open()?;
    let sorted = Tensor::randperm(5001, &device)?.sort(0, false)?.0;
    assert_eq!(sorted.to_vec::<i64>()?, Vec::from_iter(0..5001));
    assert!(Tensor::randperm(0, &device)?.is_empty());
    let first_two = |_| {
        let order = values(Tensor::randperm(3, &device));
        order[0] * 3.0 + order[1]
    };
    let possible = [0.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1.0, 1.0, 0.0];
    assert_proportional(&Vec::from_iter((0..3000).map(first_two)), &possible);
    Ok(())
}

#[test]
fn a_view_of_a_draw_shows_the_same_numbers_however_it_is_computed() -> Result<()> {
    let corner =
        |device: Device| Tensor::randn(&[9, 7], F32, &device)?.t()?.slice(1, 2.., 3)?.copy();
    assert_eq!(values(corner(cpu().open()?)), values(corner(cpu().fusion(false).open()?)));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_draws_what_the_cpu_draws() -> Result<()> {
    let devices = [gpu().seed(u64::MAX - 5).open()?, cpu().seed(u64::MAX - 5).open()?];
    let mut failures = Vec::new();
    let mut compare = |name: &str, tolerance, draw: &dyn Fn(&Device) -> Result<Tensor>| {
        let [got, expected] =
            devices.each_ref().map(|device| Array::read(&draw(device).unwrap()).unwrap());
        failures.extend(
            differences(&[got], &[expected], tolerance).map(|wrong| format!("{name}: {wrong}")),
        );
    };
    for (dtype, rounding) in [(F32, 1e-5), (F64, 1e-13)] {
        compare("rand", Tolerance::SameBits, &|device| Tensor::rand(&[1001, 303], dtype, device));
        compare("randn", Tolerance::Within(rounding), &|device| {
            Tensor::randn(&[COUNT], dtype, device)
        });
        for shape in [[301, 7], [3, 5000]] {
            compare("multinomial", Tolerance::SameBits, &|device| {
                Tensor::rand(&shape, dtype, device)?.multinomial(9)
            });
        }
    }
    compare("randint", Tolerance::SameBits, &|device| {
        Tensor::randint(-5..1 << 50, &[COUNT], device)
    });
    compare("randperm", Tolerance::SameBits, &|device| Tensor::randperm(COUNT, device));
    assert!(failures.is_empty(), "{failures:#?}");
    devices[0].check_guards()
}
