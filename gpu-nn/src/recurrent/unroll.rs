//! Running cells over layers, directions and time.

use gpu_tensor::{Error, Result, Tensor};

use super::RecurrentWeights;
use crate::dropout::{check_probability, dropout};

/// The steps in a span. A span is evicted and rebuilt as a whole, and is long enough that its
/// input projection and weight gradients are large matrix products.
const SPAN: usize = 32;

/// How a recurrent function treats its sequences and its list of weights.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RecurrentOptions {
    pub(super) bidirectional: bool,
    pub(super) batch_first: bool,
    pub(super) dropout: f64,
}

impl RecurrentOptions {
    /// One direction, time first, and no dropout.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether each layer has two sets of weights, of which the second runs from the end.
        bidirectional: bool,
        /// Whether the input and the output are `[batch, steps, features]`. States never are.
        batch_first: bool,
        /// The probability of dropout between layers.
        dropout: f64,
    }

    pub(super) fn directions(self) -> usize {
        1 + usize::from(self.bidirectional)
    }
}

/// Consecutive steps for one cell to run.
pub(super) struct Span<'a> {
    /// `[steps, batch, features]`
    pub input: &'a Tensor,
    pub weights: &'a RecurrentWeights,
    /// `bool` `[steps, batch]`, false at padding, where the state must pass through.
    pub active: Option<&'a Tensor>,
    pub reverse: bool,
}

/// A checked call of a recurrent function.
pub(super) struct Sequence<'a> {
    name: &'static str,
    input: &'a Tensor,
    weights: &'a [RecurrentWeights],
    options: RecurrentOptions,
    steps: usize,
    batch: usize,
    hidden: usize,
}

impl<'a> Sequence<'a> {
    pub fn new(
        name: &'static str,
        input: &'a Tensor,
        weights: &'a [RecurrentWeights],
        options: RecurrentOptions,
    ) -> Result<Self> {
        let (shape, sets, directions) = (input.shape(), weights.len(), options.directions());
        let (steps, batch) = match (shape, options.batch_first) {
            (&[steps, batch, _], false) | (&[batch, steps, _], true) if steps > 0 => (steps, batch),
            (_, batch_first) => {
                let axes = if batch_first { "batch, steps" } else { "steps, batch" };
                let reason = format!(
                    "the input must be [{axes}, features] with a step or more, not {shape:?}"
                );
                return Err(Error::invalid(name, reason));
            }
        };
        ensure!(
            sets > 0 && sets % directions == 0,
            name,
            "each layer takes {directions} sets of weights, but there are {sets} in all"
        );
        check_probability(name, options.dropout)?;
        let hidden = hidden_size(name, input, &weights[0])?;
        Ok(Self { name, input, weights, options, steps, batch, hidden })
    }

    /// Each cell's share, `[1, batch, hidden]`, of one part of the state, which is zeros if absent.
    pub fn initial(&self, part: &str, given: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let (cells, input) = (self.weights.len(), self.input);
        let Some(given) = given else {
            let zeros =
                Tensor::zeros(&[1, self.batch, self.hidden], input.dtype(), input.device())?;
            return Ok(vec![zeros; cells]);
        };
        let (needed, shape) = ([cells, self.batch, self.hidden], given.shape());
        ensure!(
            shape == needed,
            self.name,
            "{part} must be [layers * directions, batch, hidden] = {needed:?}, not {shape:?}"
        );
        if cells == 1 { Ok(vec![given.clone()]) } else { given.chunk(cells, 0) }
    }

    /// Returns the last layer's output. `advance` runs a span from a cell's state, which it
    /// replaces, and returns `h` after every step.
    pub fn unroll<S>(
        &self,
        lengths: Option<&[usize]>,
        states: &mut [S],
        advance: impl Fn(&Span<'_>, &mut S) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let Self { input, weights, options, .. } = *self;
        let swap = |x: &Tensor| if options.batch_first { x.transpose(0, 1) } else { Ok(x.clone()) };
        let active = lengths.map(|lengths| self.spans(self.active(lengths)?)).transpose()?;
        let active = |span: usize| active.as_ref().map(|active| &active[span]);
        let without_padding = |span: usize, x: Tensor| match active(span) {
            Some(active) => active.unsqueeze(2)?.if_else(x, 0),
            None => Ok(x),
        };

        // A NaN in the padding would reach the weights' gradients even when multiplied by zero.
        let spans = self.spans(swap(input)?)?.into_iter().enumerate();
        let mut spans =
            spans.map(|(span, x)| without_padding(span, x)).collect::<Result<Vec<_>>>()?;
        let layers =
            weights.chunks(options.directions()).zip(states.chunks_mut(options.directions()));
        for (layer, (weights, states)) in layers.enumerate() {
            if layer > 0 {
                spans = spans.iter().map(|x| dropout(x, options.dropout)).collect::<Result<_>>()?;
            }
            let mut run = |direction: usize, span: usize, input: &Tensor| {
                let (weights, active, reverse) =
                    (&weights[direction], active(span), direction == 1);
                advance(&Span { input, weights, active, reverse }, &mut states[direction])
            };
            let mut reversed = Vec::new();
            if options.bidirectional {
                let from_the_end = spans.iter().enumerate().rev();
                reversed = from_the_end.map(|(span, x)| run(1, span, x)).collect::<Result<_>>()?;
            }
            for (span, x) in spans.iter_mut().enumerate() {
                let mut hs = run(0, span, x)?;
                if let Some(reversed) = reversed.pop() {
                    hs = Tensor::cat(&[hs, reversed], 2)?;
                }
                *x = without_padding(span, hs)?;
            }
        }
        swap(&join(spans)?)
    }

    /// Cuts the first axis into spans.
    fn spans(&self, whole: Tensor) -> Result<Vec<Tensor>> {
        if self.steps <= SPAN {
            return Ok(vec![whole]);
        }
        let sizes = (0..self.steps).step_by(SPAN).map(|start| SPAN.min(self.steps - start));
        whole.split(&sizes.collect::<Vec<_>>(), 0)
    }

    /// Whether each step of each sequence comes before its end.
    fn active(&self, lengths: &[usize]) -> Result<Tensor> {
        let Self { name, steps, batch, .. } = *self;
        let (count, longest) = (lengths.len(), lengths.iter().copied().max().unwrap_or(0));
        ensure!(count == batch, name, "there are {count} lengths for {batch} sequences");
        ensure!(longest <= steps, name, "a length is {longest}, but the input has {steps} steps");
        let active = (0..steps).flat_map(|step| lengths.iter().map(move |&length| step < length));
        Tensor::from_slice(&active.collect::<Vec<_>>(), &[steps, batch], self.input.device())
    }
}

/// Joins along the first axis, and spends no op on a single part.
pub(super) fn join(parts: Vec<Tensor>) -> Result<Tensor> {
    match <[Tensor; 1]>::try_from(parts) {
        Ok([whole]) => Ok(whole),
        Err(parts) => Tensor::cat(&parts, 0),
    }
}

/// The number of hidden units of a cell, which must suit the features of `input`.
pub(super) fn hidden_size(
    name: &'static str,
    input: &Tensor,
    weights: &RecurrentWeights,
) -> Result<usize> {
    let (x, ih, hh) = (input.shape(), weights.weight_ih.shape(), weights.weight_hh.shape());
    let fits = ih.len() == 2 && hh.len() == 2 && x.last() == ih.last();
    ensure!(fits, name, "the input {x:?} does not suit weight_ih {ih:?} and weight_hh {hh:?}");
    Ok(hh[1])
}
