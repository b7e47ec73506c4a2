//! Attention and its gradient, in memory that is linear in the length.
//!
//! Queries are `[batch, heads, queries, size]`, and keys and values `[batch, key heads, keys, size]`.
//! Causality, padding and documents all come down to *spans*: for each query, its first key and the one
//! past its last. They are `i32` `[batch, heads, queries, 2]`, the same for every head, and never
//! decrease from one query to the next. The spans of the keys say the same the other way round.

mod blocks;
mod cuda;

use super::{Effort, Input, Launch, Needs, Primitive};
use crate::backend::{Backend, RawTensor};
use crate::base::{Result, Scalar};
use blocks::Blocks;

/// Reads the queries, keys, values and spans, and last the mask if there is one. Writes the output,
/// and the logarithm of each query's sum of exponentials, which is infinite if it has no key.
///
/// Backward, it reads the [`Back`] operands after the spans, and writes the three gradients.
#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub backward: bool,
    pub scale: f64,
    /// Whether no span goes past the query's own place, counted from the ends.
    pub causal: bool,
    pub dropout: Option<Dropout>,
    pub tf32: bool,
}

/// The mask is that of `dropout` on all the scores at once.
#[derive(Clone, Copy)]
pub(crate) struct Dropout {
    pub probability: f64,
    /// The generator's seed and draw.
    pub key: [Scalar; 2],
}

impl Dropout {
    /// The values that 24 random bits can have.
    const LEVELS: f64 = (1 << 24) as f64;

    /// A score is kept if its random bits reach this.
    fn threshold(self) -> f64 {
        (f64::from(self.probability as f32) * Self::LEVELS).ceil()
    }

    fn kept_scale(self) -> f64 {
        if self.probability < 1.0 { 1.0 / (1.0 - self.probability) } else { 0.0 }
    }
}

struct Job<'a> {
    attention: Attention,
    query: &'a RawTensor,
    key: &'a RawTensor,
    value: &'a RawTensor,
    spans: &'a RawTensor,
    /// `[batch, heads, queries, keys]`: `bool` to allow keys, or floats to add to the scores.
    mask: Option<&'a RawTensor>,
    back: Option<Back<'a>>,
    results: &'a [RawTensor],
}

#[derive(Clone, Copy)]
struct Back<'a> {
    key_spans: &'a RawTensor,
    gradient: &'a RawTensor,
    /// These two are contiguous `[batch, heads, queries, 1]`. A dot is an output times its gradient.
    log_sums: &'a RawTensor,
    dots: &'a RawTensor,
}

impl Primitive for Attention {
    fn needs(&self, inputs: &[Input<'_>]) -> Needs {
        let [query, key, value] = [0, 1, 2].map(|input| &inputs[input].layout.shape[..]);
        let scores = query[..3].iter().product::<usize>() as f64 * key[2] as f64;
        let counted = if self.causal && query[2] >= key[2] { scores / 2.0 } else { scores };
        // The softmax between them makes products take about half as long again.
        let flops =
            3.0 * counted * (query[3] + value[3]) as f64 * if self.backward { 3.5 } else { 1.0 };
        // The kernels need none, but a dry run cannot know whether the card will have them.
        let scratch_bytes = Blocks::new(self, [query, key, value], inputs[0].dtype).scratch_bytes();
        let effort = Effort::default().products(flops, inputs[0].dtype, self.tf32);
        Needs { effort, scratch_bytes, ..Needs::default() }
    }

    fn run(&self, backend: &mut dyn Backend, launch: &Launch<'_>) -> Result<()> {
        let [query, key, value, spans] = launch.inputs();
        let back = self.backward.then(|| {
            let [.., key_spans, gradient, log_sums, dots] = launch.inputs::<8>();
            Back { key_spans, gradient, log_sums, dots }
        });
        let mask = launch.inputs.get(if self.backward { 8 } else { 4 });
        let job = &Job {
            attention: *self,
            query,
            key,
            value,
            spans,
            mask,
            back,
            results: launch.outputs,
        };
        let blocks = Blocks::new(self, [query, key, value].map(RawTensor::shape), query.dtype);
        backend.dispatch(
            |on| blocks.run(on, job, launch.scratch),
            |on| {
                if cuda::can_run(on, job) {
                    cuda::run(on, job)
                } else {
                    blocks.run(on, job, launch.scratch)
                }
            },
        )
    }
}
