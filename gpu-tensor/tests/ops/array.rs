//! Tensors' values on the host: placing them on a device in various ways, and comparing them.

use gpu_tensor::{DType, Device, Element, Result, Tensor};
use half::bf16;

#[derive(Clone, Debug)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In row-major order.
    pub values: Vec<f64>,
}

/// How an array lies on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Plain,
    /// The axes are nested in reverse.
    Transposed,
    /// Each row starts one element into a longer one.
    Offset,
    /// Every second element of each row.
    Stepped,
    /// The first entry of the first axis stands for them all: see [`Array::with_equal_entries`].
    Broadcast,
    /// A recipe, which has yet to be computed from a stepped view.
    Lazy,
}

impl Array {
    pub fn from_fn(dtype: DType, shape: &[usize], value: impl FnMut(usize) -> f64) -> Self {
        let values = (0..shape.iter().product()).map(value).collect();
        Self { dtype, shape: shape.to_vec(), values }
    }

    /// Varied numbers, none of them zero, to weigh the `number`-th of some tensors by.
    pub fn pattern(like: &Tensor, number: usize) -> Self {
        Self::from_fn(like.dtype(), like.shape(), |i| {
            (((i * 7 + number * 3) % 11) as f64 - 4.5) / 4.0
        })
    }

    pub fn read(tensor: &Tensor) -> Result<Self> {
        fn widened<T: Element>(tensor: &Tensor, widen: fn(T) -> f64) -> Result<Vec<f64>> {
            Ok(tensor.to_vec()?.into_iter().map(widen).collect())
        }
        let values = match tensor.dtype() {
            DType::Bool => widened::<bool>(tensor, f64::from),
            DType::U8 => widened::<u8>(tensor, f64::from),
            DType::I32 => widened::<i32>(tensor, f64::from),
            DType::I64 => widened::<i64>(tensor, |value| value as f64),
            DType::Bf16 | DType::F32 => widened::<f32>(tensor, f64::from),
            _ => tensor.to_vec(),
        }?;
        Ok(Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), values })
    }

    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        fn narrowed<T: Element>(
            array: &Array,
            device: &Device,
            narrow: fn(f64) -> T,
        ) -> Result<Tensor> {
            let values: Vec<T> = array.values.iter().copied().map(narrow).collect();
            Tensor::from_slice(&values, &array.shape, device)
        }
        match self.dtype {
            DType::Bool => narrowed(self, device, |value| value != 0.0),
            DType::U8 => narrowed(self, device, |value| value as u8),
            DType::I32 => narrowed(self, device, |value| value as i32),
            DType::I64 => narrowed(self, device, |value| value as i64),
            DType::Bf16 => {
                let halves = self.values.iter().map(|&value| bf16::from_f64(value).to_le_bytes());
                Tensor::from_bytes(
                    &halves.flatten().collect::<Vec<_>>(),
                    self.dtype,
                    &self.shape,
                    device,
                )
            }
            DType::F32 => narrowed(self, device, |value| value as f32),
            _ => narrowed(self, device, |value| value),
        }
    }

    pub fn place(&self, view: View, device: &Device) -> Result<Tensor> {
        let Some(&columns) = self.shape.last().filter(|_| !self.values.is_empty()) else {
            return self.upload(device);
        };
        // What lies between the elements spoils any result that reads it.
        let spaced = |step: usize| {
            let width = columns * step + 3;
            let shape = [&self.shape[..self.shape.len() - 1], &[width]].concat();
            let mut wide = Self::from_fn(self.dtype, &shape, |_| f64::NAN);
            for (i, &value) in self.values.iter().enumerate() {
                wide.values[i / columns * width + 1 + i % columns * step] = value;
            }
            wide.upload(device)?.slice(-1, 1..=columns * step, step)
        };
        match view {
            View::Plain => self.upload(device),
            View::Offset => spaced(1),
            View::Stepped => spaced(2),
            View::Lazy => spaced(2)?.copy(),
            View::Broadcast => self.upload(device)?.narrow(0, 0, 1)?.expand(&self.shape),
            View::Transposed => {
                let shape: Vec<usize> = self.shape.iter().rev().copied().collect();
                let source = |i: usize| {
                    self.shape
                        .iter()
                        .fold((0, i), |(at, rest), size| (at * size + rest % size, rest / size))
                        .0
                };
                let order: Vec<isize> = (0..shape.len() as isize).rev().collect();
                Self::from_fn(self.dtype, &shape, |i| self.values[source(i)])
                    .upload(device)?
                    .permute(&order)
            }
        }
    }

    /// `f32` rounded to `bf16`. Other types stay.
    pub fn halved(&self) -> Self {
        if self.dtype != DType::F32 {
            return self.clone();
        }
        Self::from_fn(DType::Bf16, &self.shape, |i| bf16::from_f64(self.values[i]).to_f64())
    }

    /// `bf16` as `f32`. Other types stay.
    pub fn widened(&self) -> Self {
        let dtype = if self.dtype == DType::Bf16 { DType::F32 } else { self.dtype };
        Self { dtype, ..self.clone() }
    }

    /// The values that [`View::Broadcast`] shows.
    pub fn with_equal_entries(&self) -> Self {
        let entry: usize = self.shape.iter().skip(1).product();
        Self::from_fn(self.dtype, &self.shape, |i| self.values[i % entry])
    }
}

/// How far a value may be from the one expected. Any NaN equals any other.
#[derive(Clone, Copy, Debug)]
pub enum Tolerance {
    SameBits,
    /// This share of 1 plus the expected value's size.
    Within(f64),
    /// This share of the array's root mean square plus the expected value's size.
    Scaled(f64),
    /// Only shapes and types are compared.
    AnyValues,
}

/// Describes the worst element of each array that is not as expected.
pub fn differences(got: &[Array], expected: &[Array], tolerance: Tolerance) -> Option<String> {
    if got.len() != expected.len() {
        return Some(format!("{} results, not {}", got.len(), expected.len()));
    }
    let described = got.iter().zip(expected).enumerate().filter_map(|(number, (got, expected))| {
        Some(format!("#{number} {}", difference(got, expected, tolerance)?))
    });
    described.reduce(|all, next| format!("{all}; {next}"))
}

fn difference(got: &Array, expected: &Array, tolerance: Tolerance) -> Option<String> {
    let Array { dtype, shape, values } = expected;
    if (got.dtype, &got.shape) != (*dtype, shape) {
        return Some(format!("is {} {:?}, not {dtype} {shape:?}", got.dtype, got.shape));
    }
    let (limit, scale) = match tolerance {
        Tolerance::AnyValues => return None,
        Tolerance::Within(limit) if dtype.is_float() => (limit, 1.0),
        Tolerance::Scaled(limit) if dtype.is_float() => {
            let squares =
                values.iter().filter(|value| value.is_finite()).map(|value| value * value);
            (limit, (squares.sum::<f64>() / values.len() as f64).sqrt() + f64::MIN_POSITIVE)
        }
        _ => (-1.0, 1.0),
    };
    let pairs = got.values.iter().zip(values).enumerate();
    let unequal =
        pairs.filter(|(_, (a, b))| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan()));
    let errors = unequal.map(|(at, (a, b))| (at, ((a - b) / (scale + b.abs())).abs()));
    let wrong: Vec<_> = errors.filter(|(_, error)| error.is_nan() || *error > limit).collect();
    let &(at, error) = wrong.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let (count, len, got, expected) = (wrong.len(), values.len(), got.values[at], values[at]);
    Some(format!("{count}/{len} off, worst {error:.1e} at {at}: {got:.8e}, not {expected:.8e}"))
}
