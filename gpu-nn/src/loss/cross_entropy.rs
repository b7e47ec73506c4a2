//! The loss of a classifier.

use gpu_tensor::{DType, Purpose, Result, Tensor, attribute, fused};

use super::Reduction;

const NAME: &str = "cross_entropy";

/// The mean of `-log_softmax(logits)[target]`, for `logits` of `[batch, classes, ...]` and integer
/// `targets` of `[batch, ...]`. [`CrossEntropyLoss`] has the options.
///
/// Targets that are floats, with the shape of `logits`, give the probability of each class.
///
/// The classes are axis 1, not the last. For `[batch, steps, classes]`, pass `logits.flatten(0, 1)`
/// and `targets.flatten(0, 1)`.
///
/// A target out of range is [bad data](gpu_tensor::Error::BadData).
#[track_caller]
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
    CrossEntropyLoss::new().forward(logits, targets)
}

/// The mean [`cross_entropy`] of `linear(input, weight, bias)`, which never holds all the logits. `input`
/// is `[..., features]`, and the integer `targets` are `[...]`. Those that are `ignore_index` do not count.
///
/// The gradients are computed with the loss, so evaluate under [`no_grad`](gpu_tensor::no_grad).
#[track_caller]
pub fn linear_cross_entropy(
    input: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    targets: &Tensor,
    ignore_index: Option<i64>,
) -> Result<Tensor> {
    let (name, count) = ("linear_cross_entropy", targets.len());
    let fits = input.shape().split_last().is_some_and(|(_, rows)| rows == targets.shape());
    ensure!(
        fits,
        name,
        "it takes [..., features] and [...], not {:?} and {:?}",
        input.shape(),
        targets.shape()
    );
    attribute(Purpose::Activations, name, || {
        let (rows, targets) =
            (input.reshape(&[count, input.size(-1)?])?, targets.reshape(&[count])?);
        let sum = fused::linear_cross_entropy(&rows, weight, bias, &targets, ignore_index)?;
        match ignore_index {
            Some(ignored) => sum / targets.to_dtype(DType::I64)?.ne(ignored)?.sum(..)?.maximum(1),
            None => sum / count.max(1) as f64,
        }
    })
}

fn without_classes(shape: &[usize]) -> Vec<usize> {
    match shape {
        [batch, _, rest @ ..] => [&[*batch], rest].concat(),
        _ => Vec::new(),
    }
}

/// [`cross_entropy`] with options.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropyLoss {
    reduction: Reduction,
    ignore_index: Option<i64>,
    weight: Option<Tensor>,
    label_smoothing: f64,
}

impl CrossEntropyLoss {
    /// The mean over all targets.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// How the losses are combined. The mean is over the targets that are not ignored, each
        /// counted by the weight of its class. If none counts, it is 0, and so is its gradient.
        reduction: Reduction,
        /// A target that has no loss and no gradient. By default there is none, whereas PyTorch
        /// ignores -100.
        ignore_index: i64,
        /// A factor for each class, `[classes]`.
        weight: Tensor,
        /// The share of each target, from 0 to 1, that is spread evenly over all classes.
        label_smoothing: f64,
    }

    /// The loss for `logits` of `[batch, classes, ...]` and `targets` of `[batch, ...]`, or for
    /// `[classes]` and one target.
    #[track_caller]
    pub fn forward(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        attribute(Purpose::Activations, NAME, || {
            if self.is_plain_mean() && logits.rank() == 2 && !targets.dtype().is_float() {
                self.check(logits, targets)?;
                return fused::mean_cross_entropy(logits, targets);
            }
            match (self.by_target(logits, targets)?, self.reduction) {
                ((losses, _), Reduction::None) => losses.reshape(&without_classes(logits.shape())),
                ((losses, Some(shares)), Reduction::Mean) => {
                    let count = shares.sum(..)?;
                    losses.sum(..)? / count.ne(0)?.if_else(count, 1)
                }
                ((losses, _), reduction) => reduction.apply(losses),
            }
        })
    }

    /// The sum of the losses, and what their mean would divide it by, whatever the reduction.
    /// Batches that count different numbers of targets can be combined only through these.
    #[track_caller]
    pub fn sum_and_count(&self, logits: &Tensor, targets: &Tensor) -> Result<(Tensor, Tensor)> {
        attribute(Purpose::Activations, NAME, || {
            let (losses, shares) = self.by_target(logits, targets)?;
            let count = match shares {
                Some(shares) => shares.sum(..)?.to_dtype(losses.dtype())?,
                None => Tensor::full(&[], losses.len() as f64, losses.dtype(), losses.device())?,
            };
            Ok((losses.sum(..)?, count))
        })
    }

    fn is_plain_mean(&self) -> bool {
        let Self { reduction, ignore_index, weight, label_smoothing } = self;
        matches!(
            (reduction, ignore_index, weight, label_smoothing),
            (Reduction::Mean, None, None, 0.0)
        )
    }

    /// In one axis: each target's loss and, unless all count as 1, its share of the mean.
    fn by_target(&self, logits: &Tensor, targets: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let classes = self.check(logits, targets)?;
        if targets.dtype().is_float() {
            return Ok((self.of_probabilities(logits, targets, classes)?, None));
        }
        let rows = match logits.rank() as isize {
            2 => return self.of_rows(logits, targets),
            1 => logits.clone(),
            rank => {
                logits.permute(&[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>())?
            }
        };
        let count = targets.len();
        self.of_rows(&rows.reshape(&[count, classes])?, &targets.reshape(&[count])?)
    }

    /// Returns the number of classes.
    fn check(&self, logits: &Tensor, targets: &Tensor) -> Result<usize> {
        let are_floats = targets.dtype().is_float();
        let classes = match (logits.shape(), targets.shape()) {
            (&[classes] | &[_, classes, ..], shape) if are_floats => {
                let fits = shape == logits.shape();
                ensure!(
                    fits,
                    NAME,
                    "the targets must be integers, or probabilities of the shape {:?}, not {targets:?}",
                    logits.shape()
                );
                ensure!(self.ignore_index.is_none(), NAME, "probabilities have no index to ignore");
                classes
            }
            (&[classes], []) => classes,
            ([batch, classes, rest @ ..], [count, others @ ..])
                if (batch, rest) == (count, others) =>
            {
                *classes
            }
            _ => 0,
        };
        let are_last = logits.rank() > 2 && logits.shape()[..logits.rank() - 1] == *targets.shape();
        let hint = if are_last { ": flatten the axes that come before the classes" } else { "" };
        ensure!(
            classes > 0,
            NAME,
            "it takes [batch, classes, ...] and [batch, ...], not {:?} and {:?}{hint}",
            logits.shape(),
            targets.shape()
        );
        let (smoothing, dtype) = (self.label_smoothing, logits.dtype().widened());
        let valid = (0.0..=1.0).contains(&smoothing);
        ensure!(valid, NAME, "the label smoothing must be from 0 to 1, not {smoothing}");
        if let Some(weight) = &self.weight {
            let fits = weight.shape() == [classes] && weight.dtype().widened() == dtype;
            ensure!(fits, NAME, "the weight must be {dtype} [{classes}], not {weight:?}");
        }
        Ok(classes)
    }

    fn of_probabilities(
        &self,
        logits: &Tensor,
        targets: &Tensor,
        classes: usize,
    ) -> Result<Tensor> {
        let (axis, smoothing) = (logits.rank().min(2) - 1, self.label_smoothing);
        // A masked class costs nothing while it has no probability.
        let formula = formula!(|log, p; kept, spread| {
            let p = p * kept + spread;
            -(p * (p.eq(0.0) * log.eq(f64::NEG_INFINITY)).if_else(0.0, log))
        });
        let scalars = [1.0 - smoothing, smoothing / classes as f64].map(Into::into);
        let [mut terms] =
            formula.apply(&[&logits.log_softmax(axis as isize)?, targets], &scalars)?;
        if let Some(weight) = &self.weight {
            terms = (terms
                * weight.reshape(&[&[classes], &vec![1; logits.rank() - 1 - axis][..]].concat()))?;
        }
        terms.sum(axis as isize)?.flatten(0, -1)
    }

    fn of_rows(&self, logits: &Tensor, targets: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let mut losses = fused::cross_entropy(logits, targets, self.ignore_index)?;
        let counted =
            self.ignore_index.map(|index| targets.to_dtype(DType::I64)?.ne(index)).transpose()?;
        let unless_ignored = |values: Tensor| match &counted {
            Some(counted) => counted.if_else(values, 0),
            None => Ok(values),
        };

        let mut shares = counted.clone();
        if let Some(weight) = &self.weight {
            let weights = weight.index_select(0, &unless_ignored(targets.clone())?)?;
            losses = (losses * &weights)?;
            shares = Some(unless_ignored(weights)?);
        }
        if self.label_smoothing > 0.0 {
            // An ignored row may be masked whole, and its NaN would reach the gradient.
            let mut logs = match &counted {
                Some(counted) => counted.unsqueeze(1)?.if_else(logits, 0)?.log_softmax(1)?,
                None => logits.log_softmax(1)?,
            };
            if let Some(weight) = &self.weight {
                logs = (logs * weight)?;
            }
            let spread = (unless_ignored(logs.mean(1)?)? * self.label_smoothing)?;
            losses = ((losses * (1.0 - self.label_smoothing))? - spread)?;
        }
        Ok((losses, shares))
    }
}
