//! Functions of whole rows. One thread does all of a row.

use std::cmp::Ordering;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::fold::{Combine, Max, Sum};
use super::machine::BLOCK;
use super::memory::{elements, elements_mut, pointer};
use super::number::{Float, Number};
use super::simd::vectorised;
use super::workers::Workers;
use crate::backend::{CrossEntropy, Operand, Rows, Sample, philox};

/// The costs of an element, as [`Workers`] counts them.
const EXP_COST: usize = 8;
const SERIAL_COST: usize = 8;
const RANDOM_COST: usize = 64;
const SORT_COST: usize = 256;

/// Calls `work` with each row's index, input and output. `cost` is that of an input element.
fn for_each_row<T: Number, R: Number>(
    workers: &Workers,
    Rows { input, output }: &Rows<'_>,
    cost: usize,
    work: impl Fn(usize, &[T], &mut [R]) + Sync,
) {
    let (columns, width) = (input.shape()[1], output.shape()[1]);
    // SAFETY: the output overlaps nothing.
    let (input, output) = (elements::<T>(input), unsafe { elements_mut::<R>(output) });
    workers.rows(output, width, columns.saturating_mul(cost), |row, output| {
        work(row, &input[row * columns..][..columns], output);
    });
}

/// `Σ exp(x - max)`. The terms are left in `terms`, which has the length of `row` or of a block.
#[inline(always)]
fn sum_exp<T: Float>(row: &[T], max: T, terms: &mut [T]) -> T {
    let mut sum = T::Wide::ZERO;
    for (index, block) in row.chunks(BLOCK).enumerate() {
        let start = if terms.len() == row.len() { index * BLOCK } else { 0 };
        let terms = &mut terms[start..start + block.len()];
        for (term, x) in terms.iter_mut().zip(block) {
            *term = x.sub(max).exp();
        }
        sum = sum.add(Sum::fold(terms).widen());
    }
    T::narrow(sum)
}

pub(super) fn softmax<T: Float>(workers: &Workers, rows: &Rows<'_>, log: bool) {
    for_each_row(workers, rows, EXP_COST, |_, input: &[T], output: &mut [T]| {
        vectorised(
            #[inline(always)]
            || {
                let max = Max::fold(input);
                let sum = sum_exp(input, max, output);
                if log {
                    let log_sum = sum.log();
                    for (output, x) in output.iter_mut().zip(input) {
                        *output = x.sub(max).sub(log_sum);
                    }
                } else {
                    for term in output {
                        *term = term.div(sum);
                    }
                }
            },
        );
    });
}

pub(super) fn cross_entropy<T: Float>(workers: &Workers, cross_entropy: &CrossEntropy<'_>) {
    let classes = cross_entropy.logits.shape()[1];
    let (logits, targets) =
        (elements::<T>(cross_entropy.logits), elements::<i64>(cross_entropy.targets));
    workers.ranges(targets.len(), classes * EXP_COST, |rows| {
        let mut terms = [T::ZERO; BLOCK];
        for row in rows {
            let (logits, target) = (&logits[row * classes..][..classes], targets[row]);
            let (max, log_sum) = vectorised(
                #[inline(always)]
                || {
                    let max = Max::fold(logits);
                    (max, sum_exp(logits, max, &mut terms).log())
                },
            );
            let chosen = logits[target.clamp(0, classes as i64 - 1) as usize];
            let ignored = Some(target) == cross_entropy.ignored;
            // SAFETY: each output has an element for each row, and a row is in one range only.
            let store = |output: &Operand, value| unsafe {
                *pointer::<T>(output.address()).add(row) = value
            };
            store(cross_entropy.loss, if ignored { T::ZERO } else { log_sum.sub(chosen.sub(max)) });
            store(cross_entropy.max, max);
            store(cross_entropy.log_sum, log_sum);
        }
    });
}

/// Returns the first row whose weights are not valid.
pub(super) fn sample<T: Float>(workers: &Workers, sample: &Sample<'_>) -> Option<i64> {
    let rows = Rows { input: sample.weights, output: sample.output };
    let samples = sample.output.shape()[1];
    let bad_row = AtomicUsize::new(usize::MAX);
    for_each_row(
        workers,
        &rows,
        samples * RANDOM_COST,
        |row, weights: &[T], output: &mut [i64]| {
            let in_range = weights.iter().all(|&weight| weight >= T::ZERO && weight < T::HIGHEST);
            if !in_range || weights.iter().all(|&weight| weight == T::ZERO) {
                bad_row.fetch_min(row, Relaxed);
                return output.fill(0);
            }
            for (index, output) in (row * samples..).zip(output) {
                *output =
                    race(weights, (index as u64).wrapping_mul(weights.len() as u64), sample) as i64;
            }
        },
    );
    Some(bad_row.into_inner()).filter(|&row| row != usize::MAX).map(|row| row as i64)
}

/// The winning column, with random numbers from position `first` on.
fn race<T: Float>(weights: &[T], first: u64, &Sample { seed, draw, .. }: &Sample<'_>) -> usize {
    let mut scores = [T::ZERO; 64];
    let (mut winner, mut best) = (0, T::LOWEST);
    for (start, weights) in (0..).step_by(scores.len()).zip(weights.chunks(scores.len())) {
        vectorised(
            #[inline(always)]
            || {
                for (column, (score, weight)) in scores.iter_mut().zip(weights).enumerate() {
                    let position = first.wrapping_add((start + column) as u64);
                    let u =
                        T::uniform(philox::bits(position, seed, draw)[0]).larger(T::UNIFORM_STEP);
                    *score = weight.div(u.log().neg());
                }
            },
        );
        for (column, (&score, &weight)) in (start..).zip(scores.iter().zip(weights)) {
            if score > best && weight > T::ZERO {
                (winner, best) = (column, score);
            }
        }
    }
    winner
}

pub(super) fn cumsum<T: Number>(workers: &Workers, rows: &Rows<'_>) {
    for_each_row(workers, rows, SERIAL_COST, |_, input: &[T], output: &mut [T]| {
        let mut total = T::Wide::ZERO;
        for (output, value) in output.iter_mut().zip(input) {
            total = total.add(value.widen());
            *output = T::narrow(total);
        }
    });
}

pub(super) fn argsort<T: Number>(workers: &Workers, rows: &Rows<'_>, descending: bool) {
    for_each_row(workers, rows, SORT_COST, |_, input: &[T], output: &mut [i64]| {
        (0..).zip(&mut *output).for_each(|(column, output)| *output = column);
        // Ties are broken by column, since a stable sort would allocate.
        output.sort_unstable_by(|&a, &b| {
            let order = compare(input[a as usize], input[b as usize]);
            (if descending { order.reverse() } else { order }).then(a.cmp(&b))
        });
    });
}

/// NaN is largest.
fn compare<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}
