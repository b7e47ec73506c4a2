//! Converting a file's elements to a tensor's.

use gpu_tensor::DType;
use half::{bf16, f16};
use safetensors::Dtype;

/// How a file holds elements of `dtype` unchanged.
pub(super) fn stored_as(dtype: DType) -> Option<Dtype> {
    Some(match dtype {
        DType::Bool => Dtype::BOOL,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::Bf16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        _ => return None,
    })
}

/// The narrowest type of tensor for elements that are stored as `stored`.
pub(super) fn holding(stored: Dtype) -> DType {
    match stored {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::I8 | Dtype::I16 | Dtype::U16 | Dtype::I32 => DType::I32,
        Dtype::U32 | Dtype::I64 | Dtype::U64 => DType::I64,
        Dtype::BF16 => DType::Bf16,
        Dtype::F64 => DType::F64,
        _ => DType::F32,
    }
}

/// Any element, exactly.
#[derive(Clone, Copy)]
enum Number {
    Whole(i128),
    Real(f64),
}

impl Number {
    fn real(self) -> f64 {
        match self {
            Self::Whole(value) => value as f64,
            Self::Real(value) => value,
        }
    }

    fn single(self) -> Option<f32> {
        Some(self.real() as f32).filter(|single| single.is_finite() == self.real().is_finite())
    }

    fn halved(self) -> Option<bf16> {
        self.single().map(bf16::from_f32).filter(|half| half.is_finite() == self.real().is_finite())
    }

    fn whole<T: TryFrom<i128>>(self) -> Option<T> {
        match self {
            Self::Whole(value) => value.try_into().ok(),
            Self::Real(value) if value.fract() == 0.0 => (value as i128).try_into().ok(),
            Self::Real(_) => None,
        }
    }
}

/// Floats are rounded. Any other loss is an error, which completes "the entry ...".
pub(super) fn convert(bytes: Vec<u8>, from: Dtype, to: DType) -> Result<Vec<u8>, String> {
    if stored_as(to) == Some(from) && to != DType::Bool {
        return Ok(bytes);
    }
    macro_rules! decode {
        ($($stored:ident: $type:ty => $kind:ident,)*) => {
            match from {
                $(Dtype::$stored => {
                    let values = bytes.as_chunks().0.iter().map(|&one| <$type>::from_le_bytes(one));
                    encode(values.map(|value| Number::$kind(value.into())), to)
                })*
                _ => Err(format!("has elements of the type {from}, which cannot be read")),
            }
        };
    }
    decode! {
        F16: f16 => Real,
        BF16: bf16 => Real,
        F32: f32 => Real,
        F64: f64 => Real,
        BOOL: u8 => Whole,
        U8: u8 => Whole,
        I8: i8 => Whole,
        U16: u16 => Whole,
        I16: i16 => Whole,
        U32: u32 => Whole,
        I32: i32 => Whole,
        U64: u64 => Whole,
        I64: i64 => Whole,
    }
}

fn encode(numbers: impl ExactSizeIterator<Item = Number>, to: DType) -> Result<Vec<u8>, String> {
    let mut bytes = reserve(numbers.len() * to.size())?;
    for number in numbers {
        let mut push = |element: &[u8]| bytes.extend_from_slice(element);
        let pushed = match to {
            DType::Bf16 => number.halved().map(|value| push(&value.to_le_bytes())),
            DType::F32 => number.single().map(|value| push(&value.to_le_bytes())),
            DType::F64 => Some(number.real()).map(|value| push(&value.to_le_bytes())),
            DType::I64 => number.whole().map(|value: i64| push(&value.to_le_bytes())),
            DType::I32 => number.whole().map(|value: i32| push(&value.to_le_bytes())),
            DType::U8 => number.whole().map(|value| push(&[value])),
            DType::Bool => number.whole().filter(|&value| value <= 1).map(|value| push(&[value])),
            _ => None,
        };
        pushed.ok_or_else(|| format!("holds {:?}, which {to} cannot", number.real()))?;
    }
    Ok(bytes)
}

/// Room for `len` bytes, or an error where `Vec` would abort.
pub(super) fn reserve(len: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| format!("needs {len} bytes, which the host lacks"))?;
    Ok(bytes)
}
