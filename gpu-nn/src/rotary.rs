//! Rotary position embedding (Su et al., 2021).

use gpu_tensor::{DType, Op, Purpose, Result, Tensor, attribute};

const NAME: &str = "Rotary";

/// The angles for some positions, which every layer of a model can share. As in transformers, element
/// `i` of a head is rotated with element `i + size / 2`.
///
/// ```
/// # use gpu_tensor::{DType, Device, Tensor};
/// # let device = Device::cpu().open()?;
/// let rotary = gpu_nn::Rotary::new(&Tensor::arange(10, &device)?, 16, 10_000.0)?;
/// let query = rotary.forward(&Tensor::randn(&[2, 4, 10, 16], DType::F32, &device)?)?;
/// # Ok::<(), gpu_tensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    /// These are `[batch or 1, 1, length, 1, size / 2]`.
    cos: Tensor,
    sin: Tensor,
}

impl Rotary {
    /// For `positions` of `[length]` or `[batch, length]`, and heads of an even `size`. Pair `i` turns by
    /// `theta^(-2i / size)` for each position.
    #[track_caller]
    pub fn new(positions: &Tensor, size: usize, theta: f64) -> Result<Self> {
        Self::with_frequencies(positions, &frequencies(size, theta, positions)?)
    }

    /// The same with any `frequencies`, `[size / 2]`. The angles are `f32`.
    #[track_caller]
    pub fn with_frequencies(positions: &Tensor, frequencies: &Tensor) -> Result<Self> {
        attribute(Purpose::Activations, NAME, || {
            let shapes = [positions.shape(), frequencies.shape()];
            let ([&[length], &[_]] | [&[_, length], &[_]]) = shapes else {
                return Err(gpu_tensor::Error::invalid(
                    NAME,
                    format!("it takes [length] or [batch, length], and [size / 2], not {shapes:?}"),
                ));
            };
            let batch = if positions.rank() == 2 { shapes[0][0] } else { 1 };
            let positions = positions.to_dtype(DType::F32)?.reshape(&[batch, 1, length, 1, 1])?;
            let angles = (positions * frequencies.to_dtype(DType::F32)?)?;
            Ok(Self { cos: angles.cos()?.detach()?, sin: angles.sin()?.detach()? })
        })
    }

    /// Rotates queries or keys, `[batch, heads, length, size]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (op, shape) = (Op::new(NAME, &[input])?, input.shape());
        let [batch, _, length, _, half] = self.cos.dims()?;
        let fits = matches!(*shape, [own, _, ..] if shape[2..] == [length, 2 * half] && (batch == 1 || batch == own));
        ensure!(
            fits,
            NAME,
            "its angles are for [{batch}, heads, {length}, {}], not {shape:?}",
            2 * half
        );
        let output = rotate(input, &self.cos, &self.sin, 1.0)?;
        let angles = [&self.cos, &self.sin].map(|table| op.save(table));
        op.finish(output, move |flow| {
            let gradient = rotate(
                &flow.gradient()?,
                &flow.saved(&angles[0])?,
                &flow.saved(&angles[1])?,
                -1.0,
            )?;
            flow.add(0, gradient)
        })
    }
}

/// In `f64`, on the device of `like`.
pub(crate) fn frequencies(size: usize, theta: f64, like: &Tensor) -> Result<Tensor> {
    ensure!(
        size > 0 && size.is_multiple_of(2),
        NAME,
        "the size must be even and above 0, not {size}"
    );
    ensure!(
        theta > 0.0 && theta.is_finite(),
        NAME,
        "theta must be finite and above 0, not {theta}"
    );
    (Tensor::arange(size / 2, like.device())?.to_dtype(DType::F64)?
        * (-2.0 * theta.ln() / size as f64))?
        .exp()
}

/// One pass, in which each half of the result reads both halves of the input.
fn rotate(input: &Tensor, cos: &Tensor, sin: &Tensor, direction: f64) -> Result<Tensor> {
    let ([batch, heads, length, size], dtype) = (input.dims()?, input.dtype());
    let halves = input.reshape(&[batch, heads, length, 2, size / 2])?.chunk(2, 3)?;
    let is_second = Tensor::arange(2, input.device())?.unsqueeze(1)?;
    let formula = formula!(|a, b, cos, sin, is_second; direction| {
        is_second.if_else(b * cos + a * (sin * direction), a * cos - b * (sin * direction))
    });
    let [rotated] =
        formula.apply(&[&halves[0], &halves[1], cos, sin, &is_second], &[direction.into()])?;
    rotated.to_dtype(dtype)?.reshape(input.shape())
}
