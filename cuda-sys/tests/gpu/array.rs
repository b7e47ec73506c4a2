//! Numbers of any element type on the card, seen from the host as `f64`.

use bytemuck::{cast_slice, pod_collect_to_vec};
use cuda_sys::{DeviceBuffer, DevicePtr, Element, Result, Stream};
use half::{bf16, f16};

use crate::Failure;

/// Each element type, with and without TF32 where that matters.
pub const PRECISIONS: [(Element, bool); 5] = [
    (Element::F32, false),
    (Element::F32, true),
    (Element::F64, false),
    (Element::Bf16, false),
    (Element::F16, false),
];

/// Seeded multiples of 1/8 from -1 to 1. Every type holds them exactly, and `f32` their sums of
/// products, so only the rounding of a result to its own type is left.
pub fn eighths(count: usize, seed: u64) -> Vec<f64> {
    let mut state = seed;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) % 17
    };
    (0..count).map(|_| next() as f64 / 8.0 - 1.0).collect()
}

pub struct Array {
    stream: Stream,
    buffer: DeviceBuffer,
    element: Element,
    offset: u64,
    bytes: usize,
}

impl Array {
    /// Uploads values to an address that has the given alignment and, below 256, no more.
    pub fn new(stream: &Stream, element: Element, alignment: u32, values: &[f64]) -> Result<Self> {
        fn encode<T: bytemuck::Pod>(values: &[f64], convert: fn(f64) -> T) -> Vec<u8> {
            cast_slice(&values.iter().copied().map(convert).collect::<Vec<_>>()).to_vec()
        }
        let bytes = match element {
            Element::F32 => encode(values, |value| value as f32),
            Element::Bf16 => encode(values, bf16::from_f64),
            Element::F16 => encode(values, f16::from_f64),
            _ => encode(values, |value| value),
        };
        let buffer = DeviceBuffer::new(stream.context(), bytes.len() + 256)?;
        let offset = alignment.into();
        let array = Self { stream: stream.clone(), buffer, element, offset, bytes: bytes.len() };
        // SAFETY: the buffer has room for the bytes after any offset up to 256.
        unsafe { stream.upload(array.address(), &bytes) }?;
        Ok(array)
    }

    pub fn address(&self) -> DevicePtr {
        self.buffer.address() + self.offset
    }

    pub fn values(&self) -> Result<Vec<f64>> {
        fn decode<T: bytemuck::Pod + Into<f64>>(bytes: &[u8]) -> Vec<f64> {
            pod_collect_to_vec::<u8, T>(bytes).into_iter().map(Into::into).collect()
        }
        let mut bytes = vec![0; self.bytes];
        // SAFETY: it is the range that was uploaded.
        unsafe { self.stream.download(&mut bytes, self.address()) }?;
        Ok(match self.element {
            Element::F32 => decode::<f32>(&bytes),
            Element::Bf16 => decode::<bf16>(&bytes),
            Element::F16 => decode::<f16>(&bytes),
            _ => decode::<f64>(&bytes),
        })
    }

    /// Compares with exact values, to the type's rounding of the largest. The wide types get more,
    /// for engines that transform their operands.
    pub fn expect(&self, expected: &[f64]) -> std::result::Result<(), Failure> {
        let precision = match self.element {
            Element::F32 => 1e-5,
            Element::Bf16 => bf16::EPSILON.into(),
            Element::F16 => f16::EPSILON.into(),
            _ => 1e-13,
        };
        let tolerance = precision * expected.iter().fold(0.0, |max, value| value.abs().max(max));
        let found = self.values()?;
        let close = |&at: &usize| (found[at] - expected[at]).abs() <= tolerance;
        match (0..found.len()).find(|at| !close(at)) {
            Some(at) => Err(format!("[{at}] is {}, not {}", found[at], expected[at]).into()),
            None => Ok(()),
        }
    }
}
