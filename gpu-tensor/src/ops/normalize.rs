//! Normalising to a mean of 0 and a variance of 1: the work of BatchNorm, LayerNorm and GroupNorm.
//!
//! The elements that share their statistics are a *group*. Each pass over the input is one
//! reduction and one lazy map, so an activation or a residual sum that follows joins the map.

use super::arguments::Folded;
use super::map::Wanted;
use super::{Axes, row_norm};
use crate::autograd::{Flow, Op, Saved};
use crate::backend::Fold;
use crate::base::{Result, Scalar, broadcast_shapes, ensure, scope};
use crate::formula::{Expr, Formula, formula};
use crate::tensor::Tensor;

const NAME: &str = "normalize";

/// What [`normalize`] returns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Normalized {
    /// The result, with the input's shape, type and order in memory.
    pub output: Tensor,
    /// The mean over the axes, which remain with size 1. It has no gradient, and is `f32` for
    /// `bf16`.
    pub mean: Tensor,
    /// The variance, likewise, with no correction for bias.
    pub variance: Tensor,
}

/// `(input - mean) / sqrt(variance + epsilon) * weight + bias`, with the statistics taken over
/// `axes`. `weight` and `bias` have one shape, which broadcasts to that of `input`.
///
/// It stays accurate when the mean is far larger than the spread. Its gradient keeps only the
/// input and the statistics.
#[track_caller]
pub fn normalize(
    input: &Tensor,
    axes: impl Axes,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    epsilon: f64,
) -> Result<Normalized> {
    let _scope = scope::composite(NAME);
    let folded = input.folded(NAME, &axes)?.keeping();
    let count = folded.count(input.shape());
    ensure!(count > 0, NAME, "an axis of {:?} that it normalises over is empty", input.shape());
    Groups { folded, share: (count as f64).recip().into(), epsilon }.normalize(input, weight, bias)
}

/// [`normalize`] with statistics that are given, and broadcast to the shape of `input`.
#[track_caller]
pub fn normalize_with(
    input: &Tensor,
    mean: &Tensor,
    variance: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    epsilon: f64,
) -> Result<Tensor> {
    let _scope = scope::composite(NAME);
    let [weight, bias] = checked_affine(input, weight, bias, epsilon)?;
    check_operand("mean", mean, input)?;
    check_operand("variance", variance, input)?;
    let formula = formula!(|x, mean, variance, w, b; epsilon| {
        (x - mean) * (w / (variance + epsilon).sqrt()) + b
    });
    like_input(formula, &[input, mean, variance, &weight, &bias], &[epsilon.into()])
}

/// A result of the type of the first of `inputs`, even if the statistics or weights are wider.
fn like_input(formula: &Formula, inputs: &[&Tensor], scalars: &[Scalar]) -> Result<Tensor> {
    formula.map_as(NAME, inputs, scalars, Wanted::dtype(inputs[0].dtype()))
}

/// The weight and the bias. One that is absent is a constant, which kernels inline.
pub(super) fn checked_affine(
    input: &Tensor,
    weight: Option<&Tensor>,
    bias: Option<&Tensor>,
    epsilon: f64,
) -> Result<[Tensor; 2]> {
    input.expect_floats(NAME)?;
    let usable = epsilon.is_finite() && epsilon >= 0.0;
    ensure!(usable, NAME, "epsilon must be finite and not negative, but is {epsilon}");
    if let Some((weight, bias)) = weight.map(Tensor::shape).zip(bias.map(Tensor::shape)) {
        ensure!(weight == bias, NAME, "the weight is {weight:?}, but the bias is {bias:?}");
    }
    let shape = weight.or(bias).map_or(&[][..], Tensor::shape);
    let or_else = |role, given: Option<&Tensor>, neutral: i32| match given {
        Some(given) => check_operand(role, given, input).map(|()| given.clone()),
        None => Tensor::full(shape, neutral, input.dtype(), input.device()),
    };
    Ok([or_else("weight", weight, 1)?, or_else("bias", bias, 0)?])
}

fn check_operand(role: &str, operand: &Tensor, input: &Tensor) -> Result<()> {
    let (given, wanted) = (operand.dtype(), input.dtype());
    ensure!(
        given.widened() == wanted.widened(),
        NAME,
        "the input is {wanted}, but the {role} is {given}"
    );
    let (given, wanted) = (operand.shape(), input.shape());
    let fits = broadcast_shapes(given, wanted).is_some_and(|both| *both == *wanted);
    ensure!(fits, NAME, "the {role}, {given:?}, does not broadcast to the input, {wanted:?}");
    Ok(())
}

/// How an input divides into groups.
#[derive(Clone)]
struct Groups {
    folded: Folded,
    /// One over the size of a group.
    share: Scalar,
    epsilon: f64,
}

/// An input with the statistics of its groups.
struct Measured<T> {
    x: T,
    mean: T,
    /// One over the standard deviation.
    scale: T,
}

impl Measured<Tensor> {
    /// `x` must be the op's first input.
    fn save(&self, op: &Op) -> Measured<Saved> {
        let (mean, scale) = (op.save(&self.mean), op.save(&self.scale));
        Measured { x: op.save_input(0, &self.x), mean, scale }
    }
}

impl Measured<Saved> {
    fn restore(&self, flow: &Flow<'_>) -> Result<Measured<Tensor>> {
        let (mean, scale) = (flow.saved(&self.mean)?, flow.saved(&self.scale)?);
        Ok(Measured { x: flow.saved(&self.x)?, mean, scale })
    }
}

fn median<'a>(a: Expr<'a>, b: Expr<'a>, c: Expr<'a>) -> Expr<'a> {
    a.minimum(b).maximum(a.maximum(b).minimum(c))
}

/// What is left of `v` without its parts along a constant and along `unit`, the normalised input,
/// given the means of `v` and of `v * unit`. Times `scale`, this is the Jacobian, which is symmetric.
fn project<'a>(v: Expr<'a>, unit: Expr<'a>, mean: Expr<'a>, along: Expr<'a>) -> Expr<'a> {
    v - mean - unit * along
}

fn sums<const N: usize>(
    formula: &Formula,
    inputs: &[&Tensor],
    folded: &Folded,
) -> Result<[Tensor; N]> {
    let sums = formula.fold(NAME, Fold::Sum, inputs, &[], folded)?;
    Ok(std::array::from_fn(|index| sums[index].clone()))
}

/// The sums of `v` and of `v` times the normalised input.
fn moments(input: &Measured<Tensor>, v: &Tensor, folded: &Folded) -> Result<[Tensor; 2]> {
    let formula = formula!(|x, mean, scale, v| [v, v * ((x - mean) * scale)]);
    sums(formula, &[&input.x, &input.mean, &input.scale, v], folded)
}

impl Groups {
    fn normalize(
        self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
    ) -> Result<Normalized> {
        let [weight, bias] = checked_affine(x, weight, bias, self.epsilon)?;
        let op = Op::new(NAME, &[x, &weight, &bias])?;
        let [mean, variance, scale] = self.statistics(x)?;
        let formula = formula!(|x, mean, scale, w, b| (x - mean) * (scale * w) + b);
        let output = like_input(formula, &[x, &mean, &scale, &weight, &bias], &[])?;

        let input = Measured { x: x.clone(), mean: mean.clone(), scale }.save(&op);
        let weight = op.save_input(1, &weight);
        let output = op.finish(output, move |flow| {
            let (input, weight) = (input.restore(flow)?, flow.saved(&weight)?);
            match flow.is_recorded() {
                true => self.recorded_backward(flow, &input, &weight),
                false => self.backward(flow, &input, &weight),
            }
        })?;
        Ok(Normalized { output, mean, variance })
    }

    /// The mean, the variance and the scale, in one pass.
    ///
    /// Sums of squares cancel unless they are taken about a point near the mean. The median of
    /// three of a group's own elements is one, even if one of them is an outlier.
    fn statistics(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        let [a, b, c] = [1, 3, 5].map(|sixths| {
            let axes = (0..x.rank()).filter(|&axis| self.folded.mask[axis]);
            x.with_layout(axes.fold(x.layout.clone(), |layout, axis| {
                layout.narrow(axis, x.shape()[axis] * sixths / 6, 1)
            }))
        });
        let about_median = formula!(|x, a, b, c| [
            x - median(a, b, c),
            (x - median(a, b, c)) * (x - median(a, b, c))
        ]);
        let [sum, squares] = sums(about_median, &[x, &a, &b, &c], &self.folded)?;

        fn variance<'a>(sum: Expr<'a>, squares: Expr<'a>, share: Expr<'a>) -> Expr<'a> {
            ((squares - sum * (sum * share)) * share).maximum(0.0)
        }
        formula!(|sum, squares, a, b, c; share, epsilon| [
            median(a, b, c) + sum * share,
            variance(sum, squares, share),
            1.0 / (variance(sum, squares, share) + epsilon).sqrt(),
        ])
        .apply(&[&sum, &squares, &a, &b, &c], &[self.share, self.epsilon.into()])
    }

    fn backward(&self, flow: &mut Flow<'_>, input: &Measured<Tensor>, w: &Tensor) -> Result<()> {
        let Measured { x, mean, scale } = input;
        if row_norm::suits_kernel(x, w)
            && self.folded.mask.iter().position(|&folded| folded) == Some(x.rank() - 1)
        {
            return row_norm::add_gradients(flow, x, w, scale, Some(mean));
        }
        let (g, added) = (flow.gradient()?, x.rank() - w.rank());
        let mask = (0..x.rank()).map(|axis| axis < added || w.shape()[axis - added] == 1).collect();
        let repeats = Folded { mask, keep: true };
        // With one weight for each group, as in BatchNorm, the same sums serve every gradient.
        let shared = repeats.kept_shape(x.shape()) == self.folded.kept_shape(x.shape());

        if shared || flow.wants(1) || flow.wants(2) {
            let [sum, along] = moments(input, &g, &repeats)?;
            flow.add(1, along.reshape(w.shape())?)?;
            flow.add(2, sum.reshape(w.shape())?)?;
            if shared && flow.wants(0) {
                let formula = formula!(|x, mean, scale, g, w, sum, along; share| {
                    project(g, (x - mean) * scale, sum * share, along * share) * (scale * w)
                });
                let inputs = [x, mean, scale, &g, w, &sum, &along];
                return flow.add(0, like_input(formula, &inputs, &[self.share])?);
            }
        }
        if flow.wants(0) {
            flow.add(0, self.clone().input_gradient(input, &(g * w)?)?)?;
        }
        Ok(())
    }

    fn recorded_backward(
        &self,
        flow: &mut Flow<'_>,
        input: &Measured<Tensor>,
        w: &Tensor,
    ) -> Result<()> {
        let g = flow.gradient()?;
        if flow.wants(0) {
            flow.add(0, self.clone().input_gradient(input, &(&g * w)?)?)?;
        }
        if flow.wants(1) {
            flow.add(1, (self.clone().normalize(&input.x, None, None)?.output * &g)?)?;
        }
        flow.add(2, g)
    }

    /// The gradient of the input, from `h`, that of the normalised input. It is an op of its own,
    /// so that a gradient penalty also costs one reduction.
    fn input_gradient(self, input: &Measured<Tensor>, h: &Tensor) -> Result<Tensor> {
        let Measured { x, mean, scale } = input;
        let op = Op::new(NAME, &[x, h])?;
        let [h_sum, h_along] = moments(input, h, &self.folded)?;
        let jacobian_times = formula!(|x, mean, scale, v, sum, along; share| {
            project(v, (x - mean) * scale, sum * share, along * share) * scale
        });
        let dx = like_input(jacobian_times, &[x, mean, scale, h, &h_sum, &h_along], &[self.share])?;

        let Measured { x, mean, scale } = input.save(&op);
        let inputs = [x, op.save_input(1, h)];
        let (h_sum, h_along) = (op.save(&h_sum), op.save(&h_along));
        op.finish(dx, move |flow| {
            if flow.is_recorded() {
                return flow.add_by_composing(&inputs, |inputs| {
                    Ok(vec![self.composed_gradient(&inputs[0], &inputs[1].widened()?)?])
                });
            }
            let (x, h, u) = (&flow.saved(&inputs[0])?, &flow.saved(&inputs[1])?, &flow.gradient()?);
            let (mean, scale) = (&flow.saved(&mean)?, &flow.saved(&scale)?);
            let formula = formula!(|x, mean, scale, u, h| [u, u * ((x - mean) * scale), u * h]);
            let [u_sum, u_along, product] = &sums(formula, &[x, mean, scale, u, h], &self.folded)?;
            if flow.wants(1) {
                let inputs = [x, mean, scale, u, u_sum, u_along];
                flow.add(1, like_input(jacobian_times, &inputs, &[self.share])?)?;
            }
            if flow.wants(0) {
                let formula =
                    formula!(|x, mean, scale, u, u_sum, u_along, h, h_sum, h_along, product; share| {
                        let unit = (x - mean) * scale;
                        let [u_mean, u_along, h_mean, h_along, product] =
                            [u_sum, u_along, h_sum, h_along, product].map(|sum| sum * share);
                        let through_scale = unit * (product - u_mean * h_mean - u_along * h_along);
                        let through_unit = h_along * project(u, unit, u_mean, u_along)
                            + u_along * project(h, unit, h_mean, h_along);
                        -(scale * scale) * (through_scale + through_unit)
                    });
                let (h_sum, h_along) = (&flow.saved(&h_sum)?, &flow.saved(&h_along)?);
                let inputs = [x, mean, scale, u, u_sum, u_along, h, h_sum, h_along, product];
                flow.add(0, like_input(formula, &inputs, &[self.share])?)?;
            }
            Ok(())
        })
    }

    /// [`Self::input_gradient`] in differentiable ops, for gradients of the third order and above.
    fn composed_gradient(&self, x: &Tensor, h: &Tensor) -> Result<Tensor> {
        let mean = |values: &Tensor| values.sum_over(&self.folded)? * self.share.to_f64();
        let centred = (x - mean(x)?)?;
        let deviation = (mean(&centred.square()?)? + self.epsilon)?.sqrt()?;
        let unit = (centred / &deviation)?;
        let along = mean(&(h * &unit)?)?;
        ((h - mean(h)?)? - (unit * along)?)? / deviation
    }
}
