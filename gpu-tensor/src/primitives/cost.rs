//! How long work takes, by a model.
//!
//! Eviction weighs time against bytes, and a plan reports a slowdown. Neither may read a clock, or
//! a dry run could not foretell them, so both use these rates. They are roughly an H100's, and only
//! their ratios matter: the everyday workloads check them against measured slowdowns.

use crate::base::DType;

/// Modelled time. It is whole, so that equal steps add up to exactly equal sums.
pub(crate) type Nanoseconds = u64;

/// The least that a kernel takes, with the gap before the next.
pub(crate) const LAUNCH: Nanoseconds = 2500;
/// The bandwidth of the card's memory.
const BYTES_PER_NANOSECOND: usize = 3000;
/// PCIe 5 moves half of this, but kernels hide much of a transfer. More would spill what is quicker to
/// rebuild, and less the reverse: `llama-3b` and `llama-8b` set it.
const LINK_BYTES_PER_NANOSECOND: usize = 100;
const LINK_LATENCY: Nanoseconds = 20_000;

/// What a primitive does beyond one launch that passes once over its operands, and
/// writes and reads its scratch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Effort {
    pub extra: Nanoseconds,
    /// The bytes that it touches of its first input, if not all. For one that updates
    /// that input, they are those that it writes too.
    pub part: Option<usize>,
}

impl Effort {
    /// Adds the arithmetic of matrix products, whose factors are `dtype`.
    pub fn products(self, flops: f64, dtype: DType, tf32: bool) -> Self {
        let flops_per_nanosecond = match dtype {
            DType::Bf16 => 700_000.0,
            DType::F32 if tf32 => 350_000.0,
            _ => 45_000.0,
        };
        self.plus((flops / flops_per_nanosecond) as Nanoseconds)
    }

    /// Adds `count` launches, each of which reads and writes `bytes` in all.
    pub fn launches(self, count: usize, bytes: usize) -> Self {
        self.plus((count as u64).saturating_mul(LAUNCH + traffic(bytes)))
    }

    /// Says that only `bytes` of the first input are touched.
    pub fn touching(self, bytes: usize) -> Self {
        Self { part: Some(bytes), ..self }
    }

    fn plus(self, time: Nanoseconds) -> Self {
        Self { extra: self.extra.saturating_add(time), ..self }
    }
}

pub(crate) fn traffic(bytes: usize) -> Nanoseconds {
    (bytes / BYTES_PER_NANOSECOND) as Nanoseconds
}

/// What eviction charges for sending bytes one way between the card and the host.
pub(crate) fn over_link(bytes: usize) -> Nanoseconds {
    LINK_LATENCY + (bytes / LINK_BYTES_PER_NANOSECOND) as Nanoseconds
}
