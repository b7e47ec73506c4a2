//! Convolution and pooling against their definitions, and the scratch that they take.

mod convolution;
mod errors;
mod pooling;
mod scratch;

use std::error::Error;
use std::fmt::Debug;

use gpu_tensor::{DType, Device, DeviceBuilder, Result, Tensor};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};

type Outcome = std::result::Result<(), Box<dyn Error>>;

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { rng_seed, cases, failure_persistence: None, ..Default::default() }
}

fn guarded(device: DeviceBuilder) -> Device {
    device.guard_bytes(true).open().unwrap()
}

/// The first `count` cases that a property test would try.
fn sample<C: Debug>(cases: impl Strategy<Value = C>, count: u32) -> Vec<C> {
    let mut runner = TestRunner::new(config(count));
    (0..count).map(|_| cases.new_tree(&mut runner).unwrap().current()).collect()
}

/// Reports every case that fails, and not only the first.
fn check_all<C: Debug>(cases: &[C], check: impl Fn(&C) -> Outcome) {
    let failure = |case| check(case).err().map(|error| format!("{error}\n  in {case:?}"));
    let failures: Vec<_> = cases.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {}:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

/// Numbers from -1 to 1 that `f32` holds exactly.
fn noise(shape: &[usize], mut state: u64) -> Vec<f64> {
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f64 / f64::from(1 << 23) - 1.0
    };
    std::iter::repeat_with(next).skip(1).take(shape.iter().product()).collect()
}

/// How a tensor lies in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stored {
    ChannelsFirst,
    ChannelsLast,
    /// Channels first, from an odd address.
    Misaligned,
    /// With a gap after each element.
    Strided,
}

impl Stored {
    fn any() -> impl Strategy<Value = Self> {
        use Stored::*;
        prop::sample::select(&[ChannelsFirst, ChannelsFirst, ChannelsLast, Misaligned, Strided])
    }

    fn tensor(self, data: &[f64], shape: &[usize], dtype: DType, on: &Device) -> Result<Tensor> {
        let upload = |data: &[f64]| match dtype {
            DType::F64 => Tensor::from_slice(data, &[data.len()], on),
            _ => {
                let data: Vec<_> = data.iter().map(|&value| value as f32).collect();
                Tensor::from_slice(&data, &[data.len()], on)
            }
        };
        match self {
            Self::ChannelsFirst => upload(data)?.reshape(shape),
            Self::ChannelsLast => upload(data)?.reshape(shape)?.to_channels_last(),
            Self::Misaligned => {
                upload(&[&[f64::NAN], data].concat())?.slice(0, 1.., 1)?.reshape(shape)
            }
            Self::Strided => {
                let spaced: Vec<_> = data.iter().flat_map(|&value| [value, f64::NAN]).collect();
                upload(&spaced)?.slice(0, .., 2)?.reshape(shape)
            }
        }
    }
}

/// `tolerance` is a share of the largest finite value that is expected, or of 1.
fn compare(what: &str, found: &Tensor, expected: &[f64], tolerance: f64) -> Outcome {
    let found = match found.dtype() {
        DType::F64 => found.to_vec()?,
        _ => found.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
    };
    if found.len() != expected.len() {
        return Err(format!("{what} has {} elements, not {}", found.len(), expected.len()).into());
    }
    let finite = expected.iter().filter(|value| value.is_finite());
    let allowed = tolerance * finite.fold(1f64, |scale, value| scale.max(value.abs()));
    let agree = |a: f64, b: f64| a == b || (a - b).abs() <= allowed || (a.is_nan() && b.is_nan());
    match (0..found.len()).find(|&at| !agree(found[at], expected[at])) {
        Some(at) => Err(format!("{what}[{at}] is {}, not {}", found[at], expected[at]).into()),
        None => Ok(()),
    }
}

fn check_layout(what: &str, tensor: &Tensor, channels_last: bool) -> Outcome {
    let order: Vec<isize> = [0].into_iter().chain(2..tensor.rank() as isize).chain([1]).collect();
    let nested = if channels_last { tensor.permute(&order)? } else { tensor.clone() };
    if nested.is_contiguous() {
        return Ok(());
    }
    Err(format!("{what} of {:?} has the strides {:?}", tensor.shape(), tensor.strides()).into())
}
