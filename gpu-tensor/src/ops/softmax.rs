//! Softmax and cross-entropy.

use super::KeepDim;
use crate::autograd::Op;
use crate::backend::Fold;
use crate::base::{DType, Layout, Result, Scalar, ensure};
use crate::engine::Output;
use crate::formula::formula;
use crate::primitives::Primitive;
use crate::primitives::softmax::{CrossEntropy, Softmax};
use crate::tensor::{Tensor, launch};

/// How many times as many columns as rows the row kernel takes.
const MAX_SKEW: usize = 4096;

impl Tensor {
    /// Exponentials that sum to 1 along `axis`. Those of `bf16` are `f32`.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.normalized("softmax", axis, false)
    }

    /// The logarithm of [`Tensor::softmax`], computed without underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.normalized("log_softmax", axis, true)
    }

    #[track_caller]
    fn normalized(&self, name: &'static str, axis: isize, log: bool) -> Result<Self> {
        let op = Op::new(name, &[self])?;
        self.expect_floats(name)?;
        let y = if self.suits_row_kernel(self.axis(name, axis)?) {
            self.along_rows(name, axis, self.dtype().widened(), Softmax { log })?
        } else {
            let x = &self.widened()?;
            let max = &x.max(KeepDim(axis))?;
            let sum = &(x - max)?.exp()?.sum(KeepDim(axis))?;
            match log {
                true => formula!(|x, max, log_sum| x - max - log_sum).map(
                    name,
                    &[x, max, &sum.log()?],
                    &[],
                )?,
                false => {
                    formula!(|x, max, sum| (x - max).exp() / sum).map(name, &[x, max, sum], &[])?
                }
            }
        };
        let saved = op.save_output(0, &y);
        op.finish(y, move |flow| {
            let (y, gradient) = (flow.saved(&saved)?, flow.gradient()?);
            let (formula, total) = match log {
                true => (formula!(|y, g, total| g - y.exp() * total), gradient.sum(KeepDim(axis))?),
                false => {
                    (formula!(|y, g, total| y * (g - total)), (&gradient * &y)?.sum(KeepDim(axis))?)
                }
            };
            flow.add(0, formula.map(name, &[&y, &gradient, &total], &[])?)
        })
    }

    /// The kernel gives each row one block. Reductions are quicker for lines that do not lie along
    /// memory, or are too few and long for that.
    fn suits_row_kernel(&self, axis: usize) -> bool {
        let len = self.shape()[axis];
        len == 1
            || self.is_empty()
            || self.strides()[axis] == 1 && len <= MAX_SKEW * (self.len() / len).max(4)
    }

    /// Runs a primitive on each line along `axis`, for a result of this shape, with no gradient.
    pub(crate) fn along_rows(
        &self,
        name: &'static str,
        axis: isize,
        dtype: DType,
        primitive: impl Primitive,
    ) -> Result<Self> {
        let (axis, mut order) = (self.axis(name, axis)?, self.layout.memory_order());
        order.sort_by_key(|&other| other == axis);
        let lines = self.with_layout(self.layout.permute(&order));
        let (others, len) = lines.shape().split_at(self.rank() - 1);
        let matrix = [others.iter().product(), len[0]];
        let output = Output::contiguous(dtype, &matrix);
        let [result] = launch(name, primitive, &[&lines.in_rows()?.reshape(&matrix)?], [output])?;
        Ok(result.with_layout(Layout::dense(self.shape(), &order)))
    }
}

/// `-log_softmax(logits)[target]` for each row of `logits`, `[rows, classes]`, and each of the
/// integer `targets`, `[rows]`.
///
/// A row whose target is `ignored` has no loss and no gradient. Any other target out of range is
/// [bad data](crate::Error::BadData).
#[track_caller]
pub fn cross_entropy(logits: &Tensor, targets: &Tensor, ignored: Option<i64>) -> Result<Tensor> {
    row_losses(logits, targets, ignored, false)
}

/// The mean of [`cross_entropy`] as one op, or 0 if there are no rows. It is for `gpu-nn`.
#[doc(hidden)]
#[track_caller]
pub fn mean_cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    row_losses(logits, targets, None, true)
}

#[track_caller]
fn row_losses(
    logits: &Tensor,
    targets: &Tensor,
    ignored: Option<i64>,
    averages: bool,
) -> Result<Tensor> {
    let name = "cross_entropy";
    let op = Op::new(name, &[logits, targets])?;
    logits.expect_floats(name)?;
    let fits = matches!((logits.shape(), targets.shape()), (&[rows, classes], &[count]) if rows == count && classes > 0);
    ensure!(
        fits,
        name,
        "it takes [rows, classes] and [rows], not {:?} and {:?}",
        logits.shape(),
        targets.shape()
    );

    let targets = targets.as_indices(name)?;
    let targets = targets.in_rows()?;
    let output = Output::contiguous(logits.dtype().widened(), targets.shape());
    let outputs = [output.clone(), output.clone(), output];
    let [mut loss, max, log_sum] = launch(
        name,
        CrossEntropy { ignored, classes: logits.shape()[1], in_place: false },
        &[&*logits.in_rows()?, &targets],
        outputs,
    )?;

    let share = [Scalar::from(if averages { 1.0 / loss.len().max(1) as f64 } else { 1.0 })];
    if averages {
        let (part, rows) = (formula!(|loss; share| loss * share), loss.folded(name, &..)?);
        loss = part.fold(name, Fold::Sum, &[&loss], &share, &rows)?.swap_remove(0);
    }

    let logits = op.save_input(0, logits);
    let column = |rows: &Tensor| op.save(&rows.with_layout(rows.layout.unsqueeze(1)));
    let (targets, max, log_sum) = (column(&targets), column(&max), column(&log_sum));
    op.finish(loss, move |flow| {
        let logits = flow.saved(&logits)?;
        let (max, log_sum) = (flow.saved(&max)?, flow.saved(&log_sum)?);
        let targets = flow.saved(&targets)?;
        let is_target = targets.is_own_column(logits.shape()[1])?;
        let gradient = if averages { flow.gradient()? } else { flow.gradient()?.unsqueeze(1)? };
        let gradient = if flow.is_recorded() {
            let formula = formula!(|p, is_target, g; share| (p - is_target) * (g * share));
            formula.map(name, &[&logits.softmax(1)?, &is_target, &gradient], &share)?
        } else {
            let formula = formula!(|x, max, log_sum, is_target, g; share| {
                ((x - max - log_sum).exp() - is_target) * (g * share)
            });
            formula.map(name, &[&logits, &max, &log_sum, &is_target, &gradient], &share)?
        };
        flow.add(
            0,
            match ignored {
                Some(ignored) => {
                    targets.expand(logits.shape())?.eq(ignored)?.if_else(0, gradient)?
                }
                None => gradient,
            },
        )
    })
}
