use super::CrossEntropy;
use crate::backend::cpu::fold::{Combine, Max, Sum};
use crate::backend::cpu::{
    BLOCK, Cpu, Float, Number, Staged, elements, elements_mut, first_out_of_range, pieces, pointer,
    vectorised, with_float,
};
use crate::backend::{Backend, RawTensor};
use crate::base::{DType, Result};
use crate::primitives::Launch;

/// The cost of an element, as the workers count it.
const EXP_COST: usize = 8;

/// Calls `work` with the rows as they are, or those of `bf16` a widened piece at a time.
fn in_wide_pieces(
    cpu: &mut Cpu,
    whole: &Launch<'_>,
    work: impl Fn(&mut Cpu, &Launch<'_>),
) -> Result<()> {
    if whole.inputs[0].dtype != DType::Bf16 {
        work(cpu, whole);
        return Ok(());
    }
    pieces(&whole.inputs[0]).try_for_each(|rows| {
        let cut = |all: &[RawTensor]| {
            Vec::from_iter(all.iter().map(|one| Staged::output(one, &rows).piece))
        };
        let first = Staged::input(cpu, &whole.inputs[0], &rows)?;
        let inputs = &[vec![first.wide.clone()], cut(&whole.inputs[1..])].concat();
        work(cpu, &Launch { inputs, outputs: &cut(whole.outputs), ..*whole });
        Ok(())
    })
}

pub(super) fn softmax(cpu: &mut Cpu, log: bool, launch: &Launch<'_>) -> Result<()> {
    in_wide_pieces(cpu, launch, |cpu, rows| {
        with_float!(rows.inputs[0].dtype, T => normalize::<T>(cpu, rows.pair(), log));
    })
}

pub(super) fn losses(cpu: &mut Cpu, loss: &CrossEntropy, launch: &Launch<'_>) -> Result<()> {
    let (&CrossEntropy { ignored, classes, in_place }, targets) = (loss, &launch.inputs[1]);
    cpu.check(launch.check, classes, || first_out_of_range(targets, classes, ignored));
    if in_place {
        let [logits, losses] = launch.outputs();
        return pieces(logits).try_for_each(|rows| {
            let logits = Staged::input(cpu, logits, &rows)?;
            let [targets, losses] = [targets, losses].map(|all| Staged::output(all, &rows).piece);
            with_float!(losses.dtype, T => into_gradient::<T>(cpu, [&logits.wide, &targets, &losses], ignored));
            cpu.copy(&logits.wide, &logits.piece)
        });
    }
    in_wide_pieces(cpu, launch, |cpu, rows| {
        with_float!(rows.inputs[0].dtype, T => losses_of::<T>(cpu, rows, ignored));
    })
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

fn normalize<T: Float>(cpu: &Cpu, rows: [&RawTensor; 2], log: bool) {
    cpu.for_each_row(rows, EXP_COST, |_, input: &[T], output: &mut [T]| {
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

/// A row's loss, `max` and `log_sum`.
fn measure<T: Float>(logits: &[T], target: i64, ignored: Option<i64>) -> [T; 3] {
    let (max, log_sum) = vectorised(
        #[inline(always)]
        || {
            let max = Max::fold(logits);
            (max, sum_exp(logits, max, &mut [T::ZERO; BLOCK][..BLOCK.min(logits.len())]).log())
        },
    );
    let chosen = logits[target.clamp(0, logits.len() as i64 - 1) as usize];
    [if Some(target) == ignored { T::ZERO } else { log_sum.sub(chosen.sub(max)) }, max, log_sum]
}

fn into_gradient<T: Float>(
    cpu: &Cpu,
    [logits, targets, losses]: [&RawTensor; 3],
    ignored: Option<i64>,
) {
    let (classes, targets) = (logits.shape()[1], elements::<i64>(targets));
    // SAFETY: the output overlaps nothing.
    cpu.workers.rows(
        unsafe { elements_mut::<T>(logits) },
        classes,
        2 * classes * EXP_COST,
        |row, logits| {
            let [loss, max, log_sum] = measure(logits, targets[row], ignored);
            // SAFETY: there is a loss for each row, and a row comes once.
            unsafe { *pointer::<T>(losses.address()).add(row) = loss };
            if Some(targets[row]) == ignored {
                return logits.fill(T::ZERO);
            }
            vectorised(
                #[inline(always)]
                || logits.iter_mut().for_each(|x| *x = x.sub(max).sub(log_sum).exp()),
            );
            let chosen = &mut logits[targets[row].clamp(0, classes as i64 - 1) as usize];
            *chosen = chosen.sub(T::ONE);
        },
    );
}

fn losses_of<T: Float>(cpu: &Cpu, launch: &Launch<'_>, ignored: Option<i64>) {
    let [logits, targets] = launch.inputs();
    let classes = logits.shape()[1];
    let (logits, targets) = (elements::<T>(logits), elements::<i64>(targets));
    cpu.workers.ranges(targets.len(), classes * EXP_COST, |rows| {
        for row in rows {
            let measured = measure(&logits[row * classes..][..classes], targets[row], ignored);
            for (output, value) in launch.outputs.iter().zip(measured) {
                // SAFETY: each output has an element for each row, and a row is in one range only.
                unsafe { *pointer::<T>(output.address()).add(row) = value };
            }
        }
    });
}
