//! Random tensors. Each is a pure function of a generator's state, so it can be drawn again.
//! Each draws inside an attempt, so one that fails leaves its generator where it was.

use std::f64::consts::TAU;
use std::ops::Range;
use std::sync::LazyLock;

use super::KeepDim;
use crate::autograd::Op;
use crate::base::{DType, Result, Scalar, check_shape, ensure, scope};
use crate::device::{Device, Generator, GeneratorState};
use crate::engine::Output;
use crate::formula::{Formula, formula};
use crate::primitives::sample::{Sample, units};
use crate::tensor::{Tensor, launch};

/// `multinomial` takes 16 bytes for each weight, so it takes as many rows at a time as have this many.
const SAMPLED_AT_ONCE: usize = 1 << 21;
/// Up to this many columns times samples, each sample reads its whole row, in one launch. Past it, the three more
/// launches that make running totals are quicker.
const READ_FOR_EACH_SAMPLE: usize = 512;

pub(super) static UNIFORM: LazyLock<Formula> =
    LazyLock::new(|| Formula::new(|f| vec![f.uniforms()[0]]));

/// With the 8 bits that `bf16` holds, so that none rounds up to 1.
static COARSE_UNIFORM: LazyLock<Formula> =
    LazyLock::new(|| Formula::new(|f| vec![(f.uniforms()[0] * 256.0).floor() / 256.0]));

/// Box and Muller's transform.
static NORMAL: LazyLock<Formula> = LazyLock::new(|| {
    Formula::new(|f| {
        let [radius, angle] = f.uniforms();
        vec![(-2.0 * (1.0 - radius).log()).sqrt() * (TAU * angle).cos()]
    })
});

/// Whole numbers of 31 and of 32 random bits.
static WORDS: LazyLock<[Formula; 2]> = LazyLock::new(|| {
    [(0, 31), (1, 32)]
        .map(|(lane, bits)| Formula::new(|f| vec![f.uniforms()[lane] * 2f64.powi(bits)]))
});

impl Generator {
    /// Floats drawn uniformly from `[0, 1)`.
    #[track_caller]
    pub fn rand(&self, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        let formula = if dtype == DType::Bf16 { &COARSE_UNIFORM } else { &UNIFORM };
        self.floats("rand", formula, shape, dtype, device)
    }

    /// Floats drawn from the standard normal distribution.
    #[track_caller]
    pub fn randn(&self, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
        self.floats("randn", &NORMAL, shape, dtype, device)
    }

    #[track_caller]
    fn floats(
        &self,
        name: &'static str,
        formula: &Formula,
        shape: &[usize],
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        ensure!(dtype.is_float(), name, "it draws floats, not {dtype}");
        check_shape(name, shape)?;
        let _scope = scope::composite(name);
        device.attempt(|| {
            formula.generate(name, shape, &self.next_key(), dtype.arithmetic(), dtype, device)
        })
    }

    /// The scalars of a random formula.
    pub(super) fn next_key(&self) -> [Scalar; 2] {
        let GeneratorState { seed, draws } = self.draw();
        [seed, draws].map(|word| Scalar::Int(word as i64))
    }

    /// `i64` drawn uniformly from `range`. Each is the remainder of 63 random bits, so the chances
    /// differ by one part in `2^63 / range.len()` at most.
    #[track_caller]
    pub fn randint(&self, range: Range<i64>, shape: &[usize], device: &Device) -> Result<Tensor> {
        let name = "randint";
        let _scope = scope::composite(name);
        let count = range.end.checked_sub(range.start).unwrap_or(0);
        ensure!(count > 0, name, "{range:?} must hold from 1 to 2^63 - 1 numbers");
        check_shape(name, shape)?;
        let within = formula!(|high, low; count, start| {
            (high * 2f64.powi(32) + low).remainder(count) + start
        });
        device.attempt(|| {
            let key = self.next_key();
            let word = |lane: usize| {
                WORDS[lane].generate(name, shape, &key, DType::F64, DType::I64, device)
            };
            within.map(name, &[&word(0)?, &word(1)?], &[count.into(), range.start.into()])
        })
    }

    /// `0, 1, ..., len - 1` in a random order, as `i64`.
    #[track_caller]
    pub fn randperm(&self, len: usize, device: &Device) -> Result<Tensor> {
        let name = "randperm";
        let _scope = scope::composite(name);
        device
            .attempt(|| self.floats(name, &UNIFORM, &[len], DType::F64, device)?.argsort(0, false))
    }

    /// Draws `samples` indices along the last axis, with replacement, in proportion to `weights`.
    /// They need not sum to 1; a negative or non-finite one, or a row of zeros, is bad data.
    #[track_caller]
    pub fn multinomial(&self, weights: &Tensor, samples: usize) -> Result<Tensor> {
        let name = "multinomial";
        let _op = Op::new(name, &[&weights.untracked()])?;
        weights.expect_floats(name)?;
        let mut shape = weights.layout.shape.clone();
        let columns = shape.pop().unwrap_or(0);
        ensure!(columns > 0, name, "the shape {:?} has nothing to choose from", weights.shape());
        let rows = shape.iter().product();
        shape.push(samples);
        check_shape(name, &shape)?;

        let weights = weights.reshape(&[rows, columns])?;
        weights.device().attempt(|| {
            let GeneratorState { seed, draws: draw } = self.draw();
            let sample = |first_row, input: Tensor| {
                let output = Output::contiguous(DType::I64, &[input.shape()[0], samples]);
                launch(name, Sample { seed, draw, first_row }, &[&*input.in_rows()?], [output])
                    .map(|[drawn]| drawn)
            };
            if columns.saturating_mul(samples) <= READ_FOR_EACH_SAMPLE {
                return sample(0, weights.widened()?)?.into_shape(&shape);
            }
            let step = (SAMPLED_AT_ONCE / columns).max(1);
            let parts = (0..rows.max(1)).step_by(step).map(|first_row| {
                sample(
                    first_row,
                    running_shares(&weights.narrow(0, first_row, step.min(rows - first_row))?)?,
                )
            });
            Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?.into_shape(&shape)
        })
    }
}

/// The running totals of each row, as whole numbers, which add up exactly. A row with a bad weight is
/// all NaN on the way, and so 0.
fn running_shares(weights: &Tensor) -> Result<Tensor> {
    let checked = formula!(|w| (w.ge(0.0) * (w * 0.0).eq(0.0)).if_else(w, f64::NAN));
    let largest = checked.map("multinomial", &[weights], &[])?.max(KeepDim(1))?.widened()?;
    ((weights / largest)? * units(weights.shape()[1]))?.to_dtype(DType::I64)?.cumsum(1)
}

impl Tensor {
    /// [`Generator::rand`] with the device's generator.
    #[track_caller]
    pub fn rand(shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        device.generator().rand(shape, dtype, device)
    }

    /// [`Generator::randn`] with the device's generator.
    #[track_caller]
    pub fn randn(shape: &[usize], dtype: DType, device: &Device) -> Result<Self> {
        device.generator().randn(shape, dtype, device)
    }

    /// [`Generator::randint`] with the device's generator.
    #[track_caller]
    pub fn randint(range: Range<i64>, shape: &[usize], device: &Device) -> Result<Self> {
        device.generator().randint(range, shape, device)
    }

    /// [`Generator::randperm`] with the device's generator.
    #[track_caller]
    pub fn randperm(len: usize, device: &Device) -> Result<Self> {
        device.generator().randperm(len, device)
    }

    /// [`Generator::multinomial`] with the device's generator.
    #[track_caller]
    pub fn multinomial(&self, samples: usize) -> Result<Self> {
        self.device().generator().multinomial(self, samples)
    }
}
