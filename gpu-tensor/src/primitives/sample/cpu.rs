use std::borrow::Cow;
use std::ops::Div;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Sample, units};
use crate::backend::cpu::{Cpu, Number};
use crate::backend::philox;
use crate::base::{DType, Result};
use crate::primitives::Launch;

/// The cost of a column, as the workers count it.
const COST: usize = 8;
/// The bisections that go side by side, so that their waits for memory overlap.
const SEARCHES: usize = 16;

pub(super) fn run(cpu: &mut Cpu, sample: &Sample, launch: &Launch<'_>) -> Result<()> {
    match launch.inputs[0].dtype {
        DType::F32 => draw_rows(cpu, sample, launch, |row: &[f32]| totals_of(row).into()),
        DType::F64 => draw_rows(cpu, sample, launch, |row: &[f64]| totals_of(row).into()),
        _ => draw_rows(cpu, sample, launch, |totals: &[i64]| totals.into()),
    }
    Ok(())
}

fn totals_of<T: Copy + Into<f64> + Div<Output = T> + PartialOrd>(weights: &[T]) -> Vec<i64> {
    let are_valid = weights.iter().all(|&weight| (0.0..f64::INFINITY).contains(&weight.into()));
    let largest = weights.iter().fold(weights[0], |most, &it| if it > most { it } else { most });
    let (scale, mut total) = (if are_valid { units(weights.len()) } else { 0.0 }, 0);
    Vec::from_iter(weights.iter().map(|&weight| {
        total += ((weight / largest).into() * scale) as i64;
        total
    }))
}

fn draw_rows<T: Number>(
    cpu: &mut Cpu,
    &Sample { seed, draw, first_row }: &Sample,
    launch: &Launch<'_>,
    totals_of: fn(&[T]) -> Cow<'_, [i64]>,
) {
    let [input, output] = launch.pair();
    let (columns, samples) = (input.shape()[1], output.shape()[1]);
    let first_fault = AtomicUsize::new(usize::MAX);
    cpu.for_each_row([input, output], COST, |row, input: &[T], output: &mut [i64]| {
        let totals = &*totals_of(input);
        let whole = totals[columns - 1];
        if whole == 0 {
            first_fault.fetch_min(first_row + row, Ordering::Relaxed);
        }
        for (first, found) in
            ((first_row + row) * samples..).step_by(SEARCHES).zip(output.chunks_mut(SEARCHES))
        {
            let points: [i64; SEARCHES] = std::array::from_fn(|search| {
                let share = i128::from(philox::bits((first + search) as u64, seed, draw)[0]);
                ((share * i128::from(whole)) >> 64) as i64
            });
            found.fill(0);
            let mut len = if whole > 0 { columns } else { 1 };
            while len > 1 {
                let half = len / 2;
                for (start, point) in found.iter_mut().zip(points) {
                    *start += half as i64 * i64::from(totals[*start as usize + half - 1] <= point);
                }
                len -= half;
            }
        }
    });
    let first_fault = Some(first_fault.into_inner()).filter(|&row| row < usize::MAX);
    cpu.check(launch.check, columns, || first_fault.map(|row| row as i64));
}
